"""Offline distillation: one pass stores a teacher's top 8, and a student learns from them in any order and layout.

python distillation.py data/reviews.csv --backend jax

The ranks take turns in this one process. In a real run, each process takes only its own shard.
"""

from typing import Any

import numpy as np

import agnostic_data as ad
from backends import load, parser_for

TOP, LENGTH, EPOCHS, LEARNING_RATE = 8, 128, 4, 100.0
TEACHER_RANKS, STUDENT_RANKS = 3, 2
arguments = parser_for(__doc__).parse_args()

if arguments.backend == "torch":
    import torch as xp
    from torch import log_softmax
    from torch import take_along_dim as take_along_axis
    from torch.func import grad
else:
    import jax.numpy as xp
    from jax import grad
    from jax.nn import log_softmax
    from jax.numpy import take_along_axis


def predict(model: Any, batch: Any) -> Any:
    """The next token's log-probabilities. A model is a table of logits, to which the document so far adds its mean."""
    logits, mask = model[batch["input_ids"]], ad.attention_mask(batch, "causal") * 1.0
    return log_softmax(logits + mask @ logits / (batch["positions"][..., None] + 1), -1)


corpus = ad.tokenize(arguments.path, "bytes")
teacher = xp.asarray(np.random.default_rng(0).normal(0, 4, (corpus.vocab_size,) * 2).astype(np.float32))

# The teacher's pass. Each token has a place in these files, and so has the EOS after each document.
shape = (corpus.num_tokens + len(corpus), TOP)
top_ids = np.lib.format.open_memmap("top_ids.npy", "w+", np.int32, shape)
top_logps = np.lib.format.open_memmap("top_logps.npy", "w+", np.float16, shape)
batches = ad.Batches(ad.pad(corpus, LENGTH), 12, seed=1, extras=["target_index"])
for rank in range(TEACHER_RANKS):
    for batch in load(batches.shard(rank, TEACHER_RANKS), arguments.backend):
        places = np.asarray(batch["target_index"])
        has_target = places != -1
        logps = np.asarray(predict(teacher, batch))[has_target]
        best = np.argsort(-logps)[:, :TOP]
        top_ids[places[has_target]] = best
        top_logps[places[has_target]] = np.take_along_axis(logps, best, -1)
top_ids.flush()
top_logps.flush()

# The student's run needs only the corpus and the two files.
taught = corpus.with_token_column("top_ids", "top_ids.npy").with_token_column("top_logps", "top_logps.npy")
batches = ad.Batches(ad.pack(taught, LENGTH), 4, seed=2, epochs=EPOCHS, extras=["top_ids", "top_logps"])


def loss(model: Any, batch: Any) -> Any:
    """The summed cross-entropy from the teacher's top 8."""
    logps = take_along_axis(predict(model, batch), batch["top_ids"], -1)
    return -((xp.exp(batch["top_logps"]) * logps).sum(-1) * batch["loss_weights"]).sum()


def mean_loss(model: Any) -> float:
    total = sum(float(loss(model, batch)) for batch in load(batches, arguments.backend))
    return total / sum(map(batches.num_targets, range(len(batches))))


student = xp.zeros_like(teacher)
print(f"loss before: {mean_loss(student):.5f}")
loaders = [load(batches.shard(rank, STUDENT_RANKS), arguments.backend) for rank in range(STUDENT_RANKS)]
for step, shards in enumerate(zip(*loaders, strict=True)):
    student -= LEARNING_RATE * sum(grad(loss)(student, shard) for shard in shards) / batches.num_targets(step)
print(f"loss after: {mean_loss(student):.5f}")
