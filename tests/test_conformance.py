import itertools

import pytest
from hypothesis import given

from agnostic_data import conformance
from agnostic_data.conformance import checks
from agnostic_data.conformance.adapters import _Stateful, find_adapter, numpy_adapter
from helpers import ROOT, cli, run_python
from strategies import scenarios, sources

ADAPTERS = ["numpy", "torch", "jax"]


@pytest.mark.parametrize("case", conformance.CASES, ids=str)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_suite(adapter, case):
    case.check(find_adapter(adapter))


@pytest.mark.parametrize("adapter", ADAPTERS)
@given(scenarios())
def test_any_pipeline_matches_the_reference_on_any_shard_and_after_any_resume(adapter, scenario):
    checks.check_shards(find_adapter(adapter), scenario, (1, 2))
    checks.check_resume(find_adapter(adapter), scenario)


@given(sources())
def test_a_layout_has_no_rows_exactly_when_the_reference_has_none(source):
    if expected := source.expected_rows():
        assert len(source.rows()) == len(expected)
    else:
        with pytest.raises(ValueError, match="gives no rows"):
            source.rows()


def repeats_a_row(batches, rank, world_size, state):
    iterator = numpy_adapter(batches, rank, world_size, state)

    def repeated(batch):
        for array in batch.values() if isinstance(batch, dict) else batch:
            array[-1] = array[0]
        return batch

    return _Stateful(map(repeated, iterator), iterator.get_state)


def swaps_two_shards(batches, rank, world_size, state):
    return numpy_adapter(batches, {2: 3, 3: 2}.get(rank, rank) if world_size == 8 else rank, world_size, state)


def resumes_a_step_late(batches, rank, world_size, state):
    iterator = numpy_adapter(batches, rank, world_size, state)
    return _Stateful(itertools.islice(iterator, state is not None, None), iterator.get_state)


@pytest.mark.parametrize(
    ("adapter", "failing"),
    [(repeats_a_row, "shards"), (swaps_two_shards, "shards: pack"), (resumes_a_step_late, "resume: two")],
)
def test_the_suite_fails_for_a_wrong_adapter(adapter, failing):
    for case in (case for case in conformance.CASES if case.name.startswith(failing)):
        with pytest.raises(AssertionError, match="step"):
            case.check(adapter)


def test_the_command_prints_a_table_and_its_status_says_the_result():
    count = len(conformance.CASES)
    assert (
        f"jax: {count} of {count} cases pass"
        in cli("conformance", "--adapter", "jax", env={"JAX_NUM_CPU_DEVICES": "-1"}).stdout
    )
    failed = cli("conformance", "--adapter", "test_conformance:resumes_a_step_late", cwd=ROOT / "tests", check=False)
    assert failed.returncode == 1
    assert [line.split()[0] for line in failed.stdout.splitlines() if " FAIL " in line] == ["resume:"] * 7


def test_the_suite_needs_no_framework_and_no_pytest():
    code = """
        sys.modules.update(dict.fromkeys(["torch", "jax", "grain", "pytest", "tokenizers"]))
        from agnostic_data import conformance
        print(len([case.check(conformance.numpy_adapter) for case in conformance.CASES]))
    """
    assert int(run_python(code).stdout) == len(conformance.CASES)
