"""Tokenize and pack some text, then train one tiny model on it twice: in PyTorch and in JAX."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import agnostic_data as ad
import agnostic_jax
import agnostic_torch

LENGTH, WIDTH, BATCH_SIZE, TOLERANCE = 128, 64, 16, 1e-4
Weights = dict[str, Any]


def initial_weights(vocab_size: int) -> Weights:
    random = np.random.default_rng(0)
    shapes = {"tokens": (vocab_size, WIDTH), "places": (LENGTH, WIDTH), "out": (WIDTH, vocab_size)}
    shapes |= dict.fromkeys(("query", "key", "value", "hidden"), (WIDTH, WIDTH))
    return {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def loss(weights: Weights, batch: Any, xp: Any, log_softmax: Callable[..., Any]) -> Any:
    """One attention layer and a small MLP. `xp` is torch or jax.numpy."""
    x = weights["tokens"][batch["input_ids"]] + weights["places"][batch["positions"]]
    scores = (x @ weights["query"]) @ (x @ weights["key"]).mT + ad.attention_mask(batch, "causal", additive=True)
    x = x + xp.exp(log_softmax(scores, -1)) @ x @ weights["value"]
    log_probabilities = log_softmax((x + xp.tanh(x @ weights["hidden"])) @ weights["out"], -1)
    of_targets = (torch.take_along_dim if xp is torch else jnp.take_along_axis)(
        log_probabilities, batch["targets"][..., None], -1
    )
    return -(of_targets[..., 0] * batch["loss_weights"]).sum() / batch["loss_weights"].sum()


def train(weights: Weights, batches: Iterable[Any], gradients_and_loss: Callable[..., Any]) -> Iterator[float]:
    """RMSProp, in operators that both frameworks have."""
    squares = dict.fromkeys(weights, 0.0)
    for batch in batches:
        gradients, value = gradients_and_loss(weights, batch)
        squares = {name: 0.9 * squares[name] + 0.1 * gradients[name] ** 2 for name in weights}
        weights = {name: weights[name] - 4e-3 * gradients[name] / (squares[name] + 1e-8) ** 0.5 for name in weights}
        yield float(value)


def in_torch(weights: Weights, batches: ad.Batches) -> Iterator[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = {name: torch.tensor(array, device=device) for name, array in weights.items()}
    step = torch.func.grad_and_value(lambda weights, batch: loss(weights, batch, torch, torch.log_softmax))
    return train(tensors, agnostic_torch.dataloader(batches, device=device), step)


def in_jax(weights: Weights, batches: ad.Batches) -> Iterator[float]:
    jax.config.update("jax_default_matmul_precision", "highest")
    step = jax.value_and_grad(lambda weights, batch: loss(weights, batch, jnp, jax.nn.log_softmax))
    return train(weights, agnostic_jax.dataset(batches), jax.jit(lambda *arguments: step(*arguments)[::-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="by default, the text of Python's own documentation")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    source = arguments.path or [{"text": text} for text in topics.values()]

    corpus = ad.tokenize(source, ad.train_tokenizer(source, vocab_size=512))
    rows = ad.pack(corpus, LENGTH)
    batches = ad.Batches(rows, BATCH_SIZE, seed=0, epochs=None)
    print(corpus, rows, "\n step  PyTorch       JAX", sep="\n")

    weights, gap = initial_weights(corpus.vocab_size), 0.0
    for step, one, other in zip(
        range(arguments.steps + 1), in_torch(weights, batches), in_jax(weights, batches), strict=False
    ):
        gap = max(gap, abs(one - other))
        if step % max(arguments.steps // 10, 1) == 0:
            print(f"{step:5}  {one:7.5f}   {other:7.5f}  {'#' * round(6 * one)}")
    print(f"\nThe two losses differ by at most {gap:.1e}.")
    sys.exit(0 if gap <= TOLERANCE else f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    try:
        main()
    except ad.DataError as error:
        sys.exit(f"error: {error}")
