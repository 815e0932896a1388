"""Accelerate on two real ranks, which meet through a file."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import ROOT, run, run_python


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    loopback = socket.if_indextoname(1)

    def launch(rank):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        env = {**place, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        run([sys.executable, ROOT / "tests" / "workers" / "accelerate_ranks.py", folder], env=env)
        return json.loads((folder / f"{rank}.json").read_text())

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(launch, range(2)))


@pytest.fixture(params=range(2))
def seen(ranks, request):
    return ranks[request.param]


def test_with_split_batches_the_schedule_takes_one_step_for_each_update(seen):
    assert seen["recipe"]["updates"] == [[step, 1 - step / 8] for step in range(8)]


def test_a_schedule_that_would_run_too_fast_is_refused(seen):
    assert "2 times" in seen["usual"] and "split_batches" in seen["usual"]
    refused, remedied = seen["deepspeed schedule"]
    assert "schedule by 2" in refused and "split_batches" in refused and remedied == [2, 4]


def test_deepspeed_is_told_the_real_batch_sizes_with_and_without_split_batches(seen):
    assert seen["deepspeed"] == [[2, 4], [2, 4]]


def test_each_pass_ends_its_short_accumulation(seen):
    assert seen["two epochs"]["updates"] == [[step, 1 - at / 8] for at, step in enumerate([2, 5, 7, 2, 5, 7])]


def test_a_resumed_pass_ends_as_an_unbroken_one_does(seen):
    assert seen["resumed"]["updates"] == [[5, 0.875], [7, 0.75]]
    assert seen["resumed"]["weight"] == seen["unbroken"]["weight"]


def test_gather_for_metrics_gives_each_example_once_and_in_order(seen):
    assert seen["gathered"] == {str(count): list(range(1, count + 1)) for count in (1, 8, 9, 10, 11)}
    assert seen["with a worker"] == seen["nested"] == list(range(1, 11))


def test_nothing_is_trimmed_outside_a_prepared_loader(seen):
    assert seen["not prepared"] == [*range(1, 11), 0, 0]
    assert seen["after a break"] == [0, 1]


@pytest.mark.parametrize("dimension", ["tp", "cp"])
def test_peers_get_the_same_rows(seen, dimension):
    assert seen[dimension] == [list(range(1, 9))] * 3


def test_context_parallelism_refuses_packed_rows_and_takes_padded_ones(seen):
    assert "ad.pad" in seen["packed cp"] and seen["padded cp"] == 4


def test_data_parallel_ranks_of_a_mesh_share_out_the_rows(ranks):
    assert [rank["dp_replicate"] for rank in ranks] == [[[1, 2, 5, 6]] * 3, [[3, 4, 7, 8]] * 3]


def test_a_loader_runs_without_importing_accelerate():
    code = """
import sys, agnostic_data as ad, agnostic_torch
list(agnostic_torch.dataloader(ad.Batches(ad.pad(ad.Corpus.from_tokens([[1, 2]]), 2), 1)))
print("accelerate" in sys.modules)
"""
    assert run_python(code).stdout.strip() == "False"
