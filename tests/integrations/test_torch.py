import gc
import itertools
import json
import pickle
import time

import numpy as np
import psutil
import pytest
import torch

import agnostic_data as ad
import agnostic_torch
from agnostic_data.conformance import CASES
from agnostic_data.conformance.adapters import torch_adapter
from agnostic_torch import dataloader
from helpers import assert_same, numbered_rows, numbers, random_corpus

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:flex_attention called without")


def test_it_is_a_real_dataloader_with_torchs_types():
    loader = dataloader(ad.Batches(ad.pack(random_corpus(), 16), 4))
    assert isinstance(loader, torch.utils.data.DataLoader) and isinstance(
        loader.sampler, torch.utils.data.DistributedSampler
    )
    assert {name: tensor.dtype for name, tensor in next(iter(loader)).items()} == {
        **dict.fromkeys(("input_ids", "targets"), torch.int64),
        **dict.fromkeys(("segment_ids", "positions"), torch.int32),
        "loss_weights": torch.float32,
        "condition_mask": torch.bool,
    }
    custom = ad.Batches(numbered_rows(4), 4, format=lambda batch: {"x": batch["input_ids"][:, ::-1], "note": "kept"})
    assert [(batch["x"].dtype, batch["note"]) for batch in dataloader(custom)] == [(torch.int64, "kept")]


def test_each_pass_is_a_new_epoch_with_or_without_workers():
    expected = numbers(ad.Batches(numbered_rows(50), 10, epochs=3))
    for workers in (0, 2):
        loader = dataloader(ad.Batches(numbered_rows(50), 10), num_workers=workers)
        assert [batch for _ in range(3) for batch in numbers(loader)] == expected
        loader.set_epoch(1)
        assert numbers(loader) == expected[5:10]
    assert len({str(expected[at : at + 5]) for at in (0, 5, 10)}) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_reading_ahead_does_not_shift_the_saved_position(workers):
    batches = ad.Batches(numbered_rows(40), 4)
    for rank in range(2):
        first, second = (dataloader(batches, rank=rank, world_size=2, num_workers=workers) for _ in range(2))
        iterator = iter(first)
        seen = numbers(time.sleep(0.02) or next(iterator) for _ in range(3))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert (first.state_dict()["rows"], len(second)) == (12, 10)
        assert seen + numbers(second) == numbers(batches.shard(rank, 2))


def test_workers_follow_a_state_that_was_saved_at_another_batch_size():
    small, large = (dataloader(ad.Batches(numbered_rows(20), size, shuffle=False), num_workers=1) for size in (3, 8))
    list(large)
    next(iter(small))
    large.load_state_dict(small.state_dict())
    assert numbers(large) == [list(range(4, 12)), list(range(12, 20)), [20]]


def test_a_peek_or_set_epoch_does_not_lose_a_loaded_place():
    batches = ad.Batches(numbered_rows(12), 2)
    first, second = dataloader(batches), dataloader(batches)
    list(first)
    list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    iterator = iter(second)
    second.set_epoch(1)
    assert numbers(iterator) == numbers(ad.Batches(batches.rows, 2, epochs=2))[8:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffled_pass_that_is_left_gives_way_to_the_next(workers):
    rows = numbered_rows(20)
    expected, loader = numbers(ad.Batches(rows, 2, epochs=3)), dataloader(ad.Batches(rows, 2), num_workers=workers)
    assert numbers([next(iter(loader)), next(iter(loader))]) == [expected[0]] * 2
    assert numbers(itertools.islice(loader, 3)) == expected[:3]
    assert numbers(itertools.islice(loader, 3)) == expected[10:13]
    loader.set_epoch(1)
    assert numbers(itertools.islice(loader, 3)) == expected[10:13]
    assert numbers(loader) == expected[20:]


def test_a_look_at_the_last_batch_of_a_pass_does_not_use_it_up():
    batches = ad.Batches(numbered_rows(6), 2)
    loader = dataloader(batches)
    loader.load_state_dict(batches.state_at(2))
    next(iter(loader))
    assert numbers(loader) + numbers(loader) == numbers(ad.Batches(batches.rows, 2, epochs=2))[2:]


def test_an_unshuffled_pass_starts_again_but_an_endless_one_goes_on():
    once, endless = (dataloader(ad.Batches(numbered_rows(4), 1, shuffle=False, epochs=epochs)) for epochs in (1, None))
    assert [numbers(itertools.islice(once, 2)) for _ in range(2)] == [[[1], [2]]] * 2
    assert numbers(next(iter(endless)) for _ in range(5)) == [[1], [2], [3], [4], [1]]
    assert len(endless) > 10**9


def test_the_global_generator_is_left_alone():
    before = torch.get_rng_state()
    list(dataloader(ad.Batches(numbered_rows(4), 2), num_workers=1))
    assert torch.equal(before, torch.get_rng_state())


def test_num_targets_follows_the_loop_across_passes():
    batches = ad.Batches(ad.pack(random_corpus(pairs=True), 32, overflow="truncate"), 8)
    loader = dataloader(batches, rank=1, world_size=4)
    found = [loader.num_targets() for _ in range(2) for _ in loader]
    assert found == [batch["loss_weights"].sum() for batch in ad.Batches(batches.rows, 8, epochs=2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rank": 0, "world_size": 3}, "among 3 ranks"), ({"rank": 1}, "both rank and"), ({"device": "cuda:99"}, "GPUs")],
)
def test_bad_arguments_fail_at_once(options, message):
    with pytest.raises(ad.DataError, match=message):
        dataloader(ad.Batches(numbered_rows(8), 4), **options)


def test_a_world_size_without_a_process_group_is_refused_until_the_rank_is_given(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    batches = ad.Batches(numbered_rows(8), 4)
    loader = dataloader(batches)  # The group may yet start.
    with pytest.raises(ad.DataError, match="init_process_group first, or pass rank= and world_size="):
        next(iter(loader))
    assert numbers(dataloader(batches, rank=1, world_size=2)) == numbers(batches.shard(1, 2))


def test_workers_hold_no_copy_of_the_corpus(tmp_path, cache):
    ad.Corpus.from_tokens(np.arange(3_000_000).reshape(-1, 3) % 999, eos=0).save(tmp_path / "store")
    gc.collect()
    others = set(psutil.Process().children())
    loader = dataloader(
        ad.Batches(ad.pad(ad.open_corpus(tmp_path / "store"), 4), 4096, format="transformers"), num_workers=2
    )
    assert len(pickle.dumps(loader.dataset)) < 4000
    sizes = []
    for step, _ in enumerate(loader):
        if step in (20, len(loader) - 1):
            # Private pages would also count the reuse of whatever heap earlier tests left to the fork.
            memories = [worker.memory_info() for worker in sorted(set(psutil.Process().children()) - others, key=str)]
            sizes.append([one.rss - one.shared for one in memories])  # Without the mapped store.
    assert np.shape(sizes) == (2, 2) and (np.diff(sizes, axis=0) < 8e6).all()


@pytest.mark.parametrize("kind", ["causal", "prefix", "condition", "bidirectional"])
def test_flex_attention_agrees_with_the_dense_and_additive_masks(kind):
    from torch.nn.attention.flex_attention import flex_attention

    batch = next(iter(dataloader(ad.Batches(ad.pack(random_corpus(pairs=True), 48), 2))))
    x = torch.randn(2, 1, 48, 16, generator=torch.Generator().manual_seed(0))
    flexible = flex_attention(x, x, x, block_mask=agnostic_torch.block_mask(batch, kind, window=5))
    for form in ({}, {"additive": True}):
        mask = ad.attention_mask(batch, kind, window=5, **form)[:, None]
        torch.testing.assert_close(flexible, torch.nn.functional.scaled_dot_product_attention(x, x, x, mask))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
class TestCuda:
    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_the_suite(self, case):
        case.check(lambda *arguments: torch_adapter(*arguments, device="cuda"))

    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize("pause", [0, 0.002])
    def test_batches_stay_intact_while_the_gpu_lags_behind(self, workers, pause):
        batches = ad.Batches(ad.pack(random_corpus(4000, longest=900), 1024), 16)
        copies = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in dataloader(batches, device="cuda", num_workers=workers):
                assert all(tensor.is_cuda for tensor in batch.values())
                torch.cuda._sleep(20_000_000)  # The loop has let go of the batch long before the GPU reads it.
                copies.append({name: tensor.clone() for name, tensor in batch.items()})
                time.sleep(pause)
        torch.cuda.synchronize()
        assert_same(copies, batches)

    @pytest.mark.parametrize("kind", ["causal", "prefix", "condition", "bidirectional"])
    def test_compiled_flex_attention_agrees_with_the_dense_mask(self, kind):
        from torch.nn.attention.flex_attention import flex_attention

        batch = next(iter(dataloader(ad.Batches(ad.pack(random_corpus(pairs=True), 200), 2), device="cuda")))
        x = torch.randn(2, 1, 200, 64, device="cuda")
        mask = ad.attention_mask(batch, kind, additive=True)
        found = torch.compile(flex_attention)(x, x, x, block_mask=agnostic_torch.block_mask(batch, kind))
        assert mask.is_cuda
        expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None])
        torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)
