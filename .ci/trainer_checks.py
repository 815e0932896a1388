"""What `.ci/trainers` checks. Each trainer runs in processes of its own, since the stand-ins for a GPU are global."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import agnostic_data as ad
import agnostic_torch
import without_gpu

DATA = Path(os.environ["TRAINERS_DATA"])
WEB = DATA / "c4_sample.jsonl"
EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, *arguments, **environment):
    """What an example prints, and the losses in that."""
    command = [sys.executable, EXAMPLES / f"{name}_pretraining.py", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    printed = done.stdout + done.stderr
    assert done.returncode == 0, printed
    losses = [float(loss) for loss in re.findall(r"loss:? +(\d+\.\d+)", printed)]
    print(f"\n{name}: loss {losses[0]} to {losses[-1]}")
    return printed, losses


def _as_rank(rank, world_size, folder, function):
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=world_size)
    torch.save(function(), f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def on_ranks(tmp_path_factory):
    """Calls a function in each process of a new group, and gives what they return."""

    def call(world_size, function):
        folder = tmp_path_factory.mktemp("ranks")
        torch.multiprocessing.spawn(_as_rank, (world_size, folder, function), world_size)
        return [torch.load(folder / str(rank)) for rank in range(world_size)]

    return call


def web(vocab_size=1024):
    return ad.tokenize(WEB, ad.train_tokenizer(WEB, vocab_size=vocab_size))


def short_documents(vocab_size=1024):
    """Some that fit in a row of 512, as a corpus and as tensors that end with EOS."""
    corpus = web(vocab_size)
    documents = [ids.tolist() for ids in map(corpus.__getitem__, range(len(corpus))) if len(ids) < 300][:24]
    eos = corpus.special.eos
    return ad.Corpus.from_tokens(documents, eos=eos), [torch.tensor([[*ids, eos]]) for ids in documents]


@pytest.mark.parametrize(("backend", "first"), [("jax", 0), ("torch", 0), ("jax", 1)])
def test_keras_trains_on_each_epochs_own_batches(backend, first):
    options = ["--epochs", 3, "--initial-epoch", first]
    printed, losses = example("keras", DATA / "the_verdict.txt", *options, KERAS_BACKEND=backend)
    assert "in order" in printed and losses[-1] < losses[0] - 0.1


def test_torchtitan_learns_and_resumes(tmp_path):
    _, unbroken = example("torchtitan", WEB, "--out", tmp_path)
    shutil.rmtree(tmp_path / "checkpoint" / "step-20")
    _, resumed = example("torchtitan", WEB, "--out", tmp_path)
    assert len(unbroken) == 20 and unbroken[-1] < unbroken[0] - 0.2 and resumed == unbroken[10:]


def torchtitan_losses():
    """The summed loss of one batch, of its documents one by one, and of the batch with no breaks between them."""
    import torchtitan_pretraining

    config = torchtitan_pretraining.configure(str(WEB), "losses", 1)
    config.training.seq_len, config.training.local_batch_size = 512, 4
    config.debug.seed = 0
    trainer = config.build()
    with torch.no_grad():
        for parameter in trainer.model_parts[0].parameters():
            parameter.mul_(2)  # So that a token's context matters.

    def loss(ids, positions, labels):
        inputs = {"input": ids, "positions": positions}
        step = trainer.forward_backward_step(input_dict=inputs, labels=labels, global_valid_tokens=torch.tensor(1))
        return step.item()

    inputs, labels = next(iter(trainer.dataloader))
    rows = ad.pack(web(2048), 512)
    segments = torch.from_numpy(ad.Batches(rows, 4, epochs=None, last="drop")[0]["segment_ids"])
    alone, straight = 0, torch.arange(512)[None]
    for row, numbers in enumerate(segments):
        for number in range(1, numbers.max() + 1):
            ids, targets, at = torch.zeros_like(straight), torch.full_like(straight, -100), numbers == number
            ids[0, : at.sum()], targets[0, : at.sum()] = inputs["input"][row, at], labels[row, at]
            alone += loss(ids, straight, targets)
    return loss(*inputs.values(), labels), alone, loss(inputs["input"], straight.repeat(4, 1), labels)


def test_torchtitans_packed_loss_is_that_of_the_documents_alone(on_ranks):
    [(packed, alone, leaking)] = on_ranks(1, torchtitan_losses)
    print(f"\ntorchtitan: packed {packed}, alone {alone}, without breaks {leaking}")
    assert packed == pytest.approx(alone, rel=2e-6) and leaking != pytest.approx(alone, rel=2e-5)


def test_megatron_learns():
    _, losses = example("megatron", WEB)
    assert losses[-1] < losses[0] - 0.5


def share_of(edges, num_tokens, size, rank):
    """Transformer Engine's rule: each document is cut in 2 * size, and a rank takes one part from either end."""
    parts = [torch.arange(*ends).tensor_split(2 * size) for ends in itertools.pairwise(edges.tolist())]
    return torch.cat([one[index] for one in parts for index in (rank, -1 - rank)])


def rope_failures():
    """For each `multiple_of`, the number of batches, and on how many RoPE raises or misplaces a token."""
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
    from megatron.core.transformer import TransformerConfig

    without_gpu.for_megatron()
    group, config = dist.group.WORLD, TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    rope, queries, counts = RotaryEmbedding(8, 1.0, cp_group=group), torch.randn(2048, 1, 8), {}
    for multiple in (4, 1):
        batches = ad.Batches(ad.pack(web(), 2048, multiple_of=multiple), 1, format="megatron")
        failed = 0
        for batch in agnostic_torch.dataloader(batches, rank=0, world_size=1):
            edges, angles = batch["cu_seqlens_padded"][0], rope(batch["max_seqlen"].item(), packed_seq=True)
            own = share_of(edges, 2048, 2, dist.get_rank())
            expected = apply_rotary_pos_emb(
                queries[own, None], angles[batch["position_ids"][0, own]], config, cp_group=group
            )
            try:
                found = apply_rotary_pos_emb(queries[own], angles, config, edges, cp_group=group)
                failed += not torch.allclose(found, expected[:, 0])
            except RuntimeError:
                failed += 1
        counts[multiple] = len(batches), failed
    return counts


def test_megatrons_rope_takes_every_batch_on_two_context_parallel_ranks(on_ranks):
    for counts in on_ranks(2, rope_failures):
        print(f"\nRoPE, as multiple_of: (batches, failures) {counts}")
        assert counts[4][0] > 100 and counts[4][1] == 0 and counts[1][1] > 0


class GatheredAttention(without_gpu.PackedAttention):
    """Attends over the tokens of all context-parallel ranks, and keeps this rank's."""

    def forward(self, q, k, v, mask, *, packed_seq_params, **_):
        size, edges = dist.get_world_size(), packed_seq_params.cu_seqlens_q_padded
        shares = [share_of(edges, None, size, rank) for rank in range(size)]
        dist.all_gather_object(found := [None] * size, torch.stack([q, k, v]))
        whole = torch.cat(found, dim=1)[:, torch.cat(shares).argsort()]
        return super().forward(*whole, mask, packed_seq_params=packed_seq_params)[shares[dist.get_rank()]]


def megatron_model():
    """The same weights in every process. They are large, so that a token's context matters."""
    from megatron.core import parallel_state

    import megatron_pretraining

    without_gpu.for_megatron()
    parallel_state.initialize_model_parallel(context_parallel_size=dist.get_world_size())
    model = megatron_pretraining.gpt(1024, 512).eval().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    return model


def megatron_loss_alone():
    """With Megatron's own attention, and no row or batch of ours."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    without_gpu.PackedAttention = DotProductAttention
    model, total = megatron_model(), 0
    for ids in short_documents()[1]:
        positions = torch.arange(ids.size(1) - 1)[None]
        total += model(ids[:, :-1], positions, (positions > positions.T)[None, None], labels=ids[:, 1:]).sum().item()
    return total


def megatron_losses_packed():
    """This rank's part of the summed loss, and of that with no breaks between a row's documents."""
    from megatron.core import utils

    from megatron_pretraining import forward_step

    utils.tex, utils.is_te_min_version = SimpleNamespace(thd_get_partitioned_indices=share_of), lambda _: True
    without_gpu.PackedAttention = GatheredAttention
    model, totals = megatron_model(), torch.zeros(2, dtype=torch.float64)
    batches = ad.Batches(ad.pack(short_documents()[0], 512, multiple_of=4), 1, format="megatron")
    whole = torch.tensor([[0, 512]], dtype=torch.int32)
    no_breaks = {"cu_seqlens": whole, "cu_seqlens_padded": whole, "max_seqlen": whole[:, 1]}
    for batch in agnostic_torch.dataloader(batches, rank=0, world_size=1):
        for index, changes in enumerate([{}, no_breaks]):
            losses, summed = forward_step(iter([batch | changes]), model)
            totals[index] += summed(losses)[0]
    return totals


def test_megatrons_packed_loss_is_that_of_the_documents_alone(on_ranks):
    [alone] = on_ranks(1, megatron_loss_alone)
    for size in (1, 2):
        packed, leaking = sum(on_ranks(size, megatron_losses_packed)).tolist()
        print(f"\nmegatron-core on {size} ranks: packed {packed}, alone {alone}, without breaks {leaking}")
        assert packed == pytest.approx(alone, rel=1e-6) and leaking != pytest.approx(alone, rel=2e-5)


def newer_megatron(*names):
    """These functions of its utils.py, without the rest of the package."""
    tree = ast.parse((Path(os.environ["NEWER_MEGATRON"]) / "megatron/core/utils.py").read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    exec(f"from __future__ import annotations\n{ast.unparse(tree)}", found := {"torch": torch})
    return [found[name] for name in names]


def broadcast_and_join():
    """Rank 0 reads each micro-batch, and sends it into the shapes and types that Megatron makes ready on rank 1."""
    torch.cuda.current_device = lambda: "cpu"
    share, flatten, _ = newer_megatron(
        "get_batch_on_this_tp_rank", "flatten_batch_for_packed_sequences", "_merge_cu_seqlens_across_micro_batch"
    )
    rows, rank, count = ad.pack(web(), 2048, multiple_of=4), dist.get_rank(), 0
    for num_rows, accumulate in itertools.product((1, 3), (None, 2)):
        batches = ad.Batches(rows, 2 * num_rows * (accumulate or 1), accumulate=accumulate, format="megatron")
        for batch in agnostic_torch.dataloader(batches, rank=1, world_size=2):
            for index in range(accumulate or 1):
                sent = {key: value[index] if accumulate else value for key, value in batch.items()}
                got = share({} if rank else dict(sent), True, False, False, 0, None, 2, rank, num_rows, 2048, False)
                for key, value in sent.items():
                    torch.testing.assert_close(got[key], value, rtol=0, atol=0)
                got = flatten(got)
                edges = [*(got["position_ids"][0] == 0).nonzero()[:, 0].tolist(), num_rows * 2048]
                assert got["cu_seqlens"].tolist() == got["cu_seqlens_padded"].tolist() == [edges]
                assert got["max_seqlen"].tolist() == [got["position_ids"].max() + 1]
                count += 1
    return count


def test_megatron_broadcasts_and_joins_rows_with_and_without_accumulate(on_ranks):
    counts = on_ranks(2, broadcast_and_join)
    print(f"\nmicro-batches: {counts[0]}")
    assert counts[0] == counts[1] > 100
