"""Real processes, all on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import agnostic_data as ad
import agnostic_jax
import agnostic_torch
from helpers import ROOT, T5, cli, files_in, hub, run, write_jsonl
from workers import pipeline

WORKERS = ROOT / "tests" / "workers"
UNBROKEN = [batch["input_ids"].tolist() for batch in pipeline.batches()]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::agnostic_data.DataWarning")


def joined(ranks, key):
    return [first + second for first, second in zip(ranks[0][key], ranks[1][key], strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("distributed")


@pytest.fixture(scope="module")
def torch_ranks(folder):
    # torchrun's own TCP store would listen on every interface, so the ranks meet through files.
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/meeting",
        "--rdzv-id=test",
    ]
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    run([sys.executable, *command, WORKERS / "torch_ranks.py", folder], env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    return [json.loads((folder / f"torch{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def jax_processes(folder, torch_ranks):
    import torch.distributed.checkpoint as dcp

    loader = agnostic_torch.dataloader(pipeline.batches())
    dcp.load({"data": loader}, checkpoint_id=folder / "dcp")
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, WORKERS / "jax_process.py", folder, address]
    processes = [subprocess.Popen([*command, str(number)], env=environment) for number in range(2)]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"jax{number}.json").read_text()) for number in range(2)]


@pytest.mark.parametrize("key", ["data parallel", "accelerate", "trainer", "lightning"])
def test_two_ranks_share_out_each_batch_once(torch_ranks, key):
    assert joined(torch_ranks, key) == UNBROKEN


@pytest.mark.parametrize("key", ["tensor parallel", "own group"])
def test_tensor_parallel_peers_get_the_same_rows(torch_ranks, key):
    assert torch_ranks[0][key] == torch_ranks[1][key] == UNBROKEN


def test_a_trainer_with_a_seed_for_each_rank_is_refused_on_the_later_one(torch_ranks):
    (refusal,) = (rank["refusal"] for rank in torch_ranks if "refusal" in rank)
    assert "seed was 4" in refusal


def test_gradients_on_one_and_on_two_ranks_agree(torch_ranks):
    alone = pipeline.gradients(agnostic_torch.dataloader(pipeline.batches()))
    np.testing.assert_allclose([rank["gradients"] for rank in torch_ranks], [alone, alone], atol=1e-6)
    assert np.isfinite([rank["losses"] for rank in torch_ranks]).all()


@pytest.mark.parametrize(
    ("mesh", "own_rows"),
    [
        *((mesh, [0, 1, 2, 3]) for mesh in ("default", "data", "model inside")),
        *((mesh, list(range(8))) for mesh in ("model across", "sequence across")),
        ("interleaved", [0, 2, 4, 6]),
    ],
)
def test_each_jax_process_builds_only_its_own_rows_of_the_global_batch(jax_processes, mesh, own_rows):
    assert jax_processes[0][mesh] == {"batches": UNBROKEN, "built": own_rows}
    assert jax_processes[1][mesh]["batches"] == UNBROKEN


def test_a_dataclass_holds_global_arrays_in_each_process(jax_processes):
    assert [process["pytree"] for process in jax_processes] == [[[[number] for number in range(8)], [8, 1]]] * 2


def test_pmap_over_two_processes(jax_processes):
    assert np.reshape([process["pmap"] for process in jax_processes], (8, 16)).tolist() == UNBROKEN[0]


def test_a_run_goes_from_two_torch_ranks_to_two_jax_processes_to_one(folder, torch_ranks, jax_processes):
    import orbax.checkpoint as ocp

    assert torch_ranks[0]["state"] == torch_ranks[1]["state"]
    iterator = iter(agnostic_jax.dataset(pipeline.batches()))
    with ocp.CheckpointManager(folder / "orbax") as checkpoints:
        iterator.set_state(checkpoints.restore(0, args=ocp.args.JsonRestore()))
    rest = [batch["input_ids"].tolist() for batch in iterator]
    assert joined(torch_ranks, "first") + jax_processes[0]["resumed"] + rest == UNBROKEN


def test_dask_with_a_worker_killed_midway_writes_the_store_of_one_thread(tmp_path):
    from distributed import Client, LocalCluster

    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"Line {number} of many. " * 40} for number in range(6000)])
    alone = files_in(ad.tokenize(path, hub(T5), threads=1, cache_dir=tmp_path / "alone").path)
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        pids, unfinished = list(client.run(os.getpid).values()), []

        def kill_one_midway():
            for _ in range(6000):
                for pid in pids:
                    if any(Path(file.path).match("*.tokens.*.tmp") for file in psutil.Process(pid).open_files()):
                        unfinished.append(os.kill(pid, signal.SIGKILL))
                        return
                time.sleep(0.005)

        killer = threading.Thread(target=kill_one_midway)
        killer.start()
        options = ["--tokenizer", T5, "--dask", cluster.scheduler_address, "--cache-dir", tmp_path / "dask", "--json"]
        store = json.loads(cli("prepare", path, *options).stdout)["path"]
        killer.join()
    assert unfinished and files_in(store) == alone
