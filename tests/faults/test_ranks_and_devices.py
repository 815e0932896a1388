"""Ranks serve shares of the same batches or are refused, and a batch has the device and types that were asked for."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest

import agnostic_data as ad
from helpers import ROOT, numbered_rows, numbers

BOTH = pytest.mark.parametrize("framework", ["torch", "jax"])


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What each of a framework's two processes got in a case."""

    @functools.cache
    def results(framework):
        folder = tmp_path_factory.mktemp(framework)
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address, number = f"127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
            if framework == "jax":
                listener.close()
            command = [sys.executable, ROOT / "tests/workers/comparing_ranks.py", framework, folder, address]
            first, second = (
                subprocess.Popen([*command, str(rank), str(number)], env=environment, pass_fds=passed)
                for rank, passed in enumerate([[number] if framework == "torch" else [], []])
            )
        try:
            assert first.wait(120) == 0
            (folder / "after rank 0 has ended").touch()
            assert second.wait(120) == 0
        finally:
            first.kill()
            second.kill()
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    return lambda framework, case: [rank.get(case) for rank in results(framework)]


@BOTH
@pytest.mark.parametrize(
    ("case", "difference"),
    [
        ("seed", "From rank 0 to rank 1: seed was 42 and is 43."),
        ("data", "rank 1: the corpus has other tokens"),
        ("layout", "rank 1: the layout's length was 1 and is 2."),
        ("batch size", "rank 1: batch_size was 4 and is 8."),
        ("sharded twice", "rank 1: the shard was"),
        ("position", "Rank 0 began at row 0 of epoch 0, but rank 1 is at row 4 of epoch 0"),
    ],
)
def test_a_rank_with_other_batches_is_refused_and_told_what_differs(seen, framework, case, difference):
    assert difference in seen(framework, case)[1]


@pytest.mark.parametrize(
    ("framework", "case"), [("torch", "explicit ranks"), ("torch", "group"), ("torch", "mesh"), ("jax", "pmap")]
)
def test_ranks_are_compared_however_they_are_given(seen, framework, case):
    assert "seed was 42 and is 43" in seen(framework, case)[1]


@BOTH
@pytest.mark.parametrize(
    ("case", "num_rows"),
    [
        ("same", 8),
        ("a look", 8),
        ("own batches", 16),
        ("another order", 16),
        ("made in another order", 16),
        ("rank 0 only", 12),
    ],
)
def test_ranks_that_rightly_differ_neither_wait_nor_repeat_a_row(seen, framework, case, num_rows):
    first, second = seen(framework, case)
    assert len({*first, *second}) == len(first + second) == num_rows and {*first, *second} >= set(range(8))


@BOTH
def test_one_rank_may_look_at_a_batch_before_all_resume(seen, framework):
    first, second = seen(framework, "a look before a resume")
    assert len(set(first + second)) == 4


def test_pipeline_stages_may_have_different_data(seen):
    first, second = seen("torch", "stages")
    assert sorted(first + second) == list(range(16))


def test_a_store_that_is_older_than_the_process_or_has_ended_refuses_nothing(seen):
    assert len(seen("torch", "restarted")[1]) == 2
    assert len(seen("torch", "after rank 0 has ended")[1]) == 4


def test_a_rank_of_torch_xla_gets_its_share(monkeypatch):
    from agnostic_torch import dataloader

    runtime = types.SimpleNamespace(world_size=lambda: 4, global_ordinal=lambda: 3)
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)
    batches = ad.Batches(numbered_rows(16), 8)
    assert numbers(dataloader(batches)) == [step[6:] for step in numbers(batches)]


def slowly(batches):
    """Prefetching starts only beside a slow consumer."""
    for batch in batches:
        time.sleep(0.003)
        yield batch


def test_the_prefetch_thread_uses_only_the_loaders_gpu(monkeypatch):
    import torch

    from agnostic_torch import dataloader

    current, used = threading.local(), set()
    current.device = caller_device = torch.device("cuda:1")

    def stream(device):
        return types.SimpleNamespace(device=device, record_event=lambda: None, wait_event=lambda event: None)

    def entered(_):
        used.add(getattr(current, "device", torch.device("cuda:0")))
        return contextlib.nullcontext()

    for name, mock in {
        "device_count": lambda: 4,
        "set_device": lambda device: setattr(current, "device", device),
        "Stream": stream,
        "current_stream": stream,
        "stream": entered,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    for name in ("pin_memory", "to", "record_stream"):
        monkeypatch.setattr(torch.Tensor, name, lambda self, *_, **__: self)
    batches = ad.Batches(numbered_rows(8), 1)
    assert numbers(slowly(dataloader(batches, device="cuda:3"))) == numbers(batches)
    assert used == {caller_device, torch.device("cuda:3")} and current.device == caller_device


def test_copies_to_mps_are_made_on_the_callers_thread(monkeypatch):
    import torch

    from agnostic_torch import dataloader

    threads = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: threads.add(threading.current_thread()) or self)
    batches = ad.Batches(numbered_rows(8), 1)
    assert numbers(slowly(dataloader(batches, device="mps"))) == numbers(batches)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("starts_ahead", [False, True])
def test_jaxs_default_device_and_x64_hold_throughout_their_block_and_no_longer(starts_ahead):
    import jax

    from agnostic_jax import dataset

    enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
    batches = ad.Batches(numbered_rows(24), 1, format=lambda batch: {"input_ids": batch["input_ids"].astype(np.int64)})
    iterator, usual, other = iter(dataset(batches)), jax.devices()[0], jax.devices("cpu")[-1]
    if starts_ahead:
        iterator.start_prefetch()
    drawn = slowly(iterator)
    with jax.default_device(other), enable_x64(True):
        inside = [next(drawn) for _ in range(8)]
    outside = list(drawn)
    assert {(batch["input_ids"].device, batch["input_ids"].dtype.name) for batch in inside} == {(other, "int64")}
    assert {(batch["input_ids"].device, batch["input_ids"].dtype.name) for batch in outside} == {(usual, "int32")}
    assert other != usual and numbers(inside + outside) == numbers(batches)


@pytest.mark.parametrize("transform", [None, lambda batch, random: batch])
def test_a_formats_own_types_are_kept_and_its_ids_are_fit_for_torchs_losses(transform):
    from agnostic_torch import dataloader

    def format(batch):
        offsets = np.arange(0, batch["input_ids"].size + 1, 2, dtype=np.int32)
        return {"cu_seqlens": offsets, "offsets": offsets, "pair": (batch["targets"].ravel(), offsets)}

    (batch,) = dataloader(ad.Batches(numbered_rows(4), 4, transform=transform, format=format))
    types = [tensor.numpy().dtype for tensor in (batch["cu_seqlens"], batch["offsets"], *batch["pair"])]
    assert types == [np.int32, np.int32, np.int64, np.int32]
