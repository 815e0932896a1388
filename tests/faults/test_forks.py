"""After a real fork, the child and the parent each go on with the right batches."""

import json
import os
import sys

from helpers import ROOT, run

ALL = [[number] for number in range(1, 31)]
REST = ALL[5:]


def after_forks(kind, folder, **env):
    """For each case, what the child got and what the parent got."""
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    return json.loads(run([sys.executable, ROOT / "tests/workers/forking.py", kind, folder], env=env).stdout)


def test_numpy_batches_and_prefetched_items_go_on_in_both_processes(tmp_path):
    found = after_forks("numpy", tmp_path)
    in_child, in_parent = found.pop("stuck items")
    assert "Start iterating after the fork" in in_child and in_parent == REST
    assert found.pop("property") == [[2], [2]]
    assert found == {case: [REST, REST] for case in ("run", "items", "nested", "stuck pass", "remote")}


def test_a_torch_loader_goes_on_in_both_processes_and_the_parent_keeps_its_workers(tmp_path):
    two_passes = [REST + ALL] * 2
    assert after_forks("torch", tmp_path) == {"0 workers": two_passes, "1 workers": two_passes, "daemon": [ALL, ALL]}


def test_jax_refuses_in_the_child_and_goes_on_in_the_parent(tmp_path):
    in_child, in_parent = after_forks("jax", tmp_path)["jax"]
    assert 'get_context("spawn")' in in_child and in_parent == REST


def test_a_child_tokenizes_after_its_parent_has_used_the_tokenizers_threads(tmp_path):
    assert after_forks("tokenizer", tmp_path, TOKENIZERS_PARALLELISM="true") == {"tokenize": [1500, 1500]}
