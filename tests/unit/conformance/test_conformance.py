import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data import conformance
from agnostic_data.conformance import checks, corpora, reference
from agnostic_data.conformance.adapters import _Stateful, find_adapter, numpy_adapter
from agnostic_data.conformance.corpora import Chats, Ids, Preferences, Texts, WithValues
from agnostic_data.conformance.reference import Document
from agnostic_data.conformance.reference_formats import FORMATS, stacked
from agnostic_data.conformance.reference_transforms import LabelDrop, MaskedLM
from agnostic_data.conformance.scenarios import Scenario
from agnostic_data.conformance.sources import Source
from helpers import ROOT, assert_same, cli, run_python
from strategies import (
    chat_corpora,
    formatted_scenarios,
    preference_corpora,
    prompt_corpora,
    reasoning_corpora,
    scenarios,
    sources,
)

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


@pytest.mark.parametrize("corpora", [chat_corpora, reasoning_corpora, preference_corpora, prompt_corpora])
@settings(max_examples=25)
@given(st.data())
def test_tokenized_records_match_the_reference_in_any_layout(corpora, data):
    scenario = data.draw(scenarios(sources(corpora())))
    checks.check_shards(numpy_adapter, scenario, (1, 2))


@given(sources() | sources(chat_corpora() | preference_corpora()), st.booleans())
def test_token_values_and_weights_match_the_reference_in_any_layout(source, weighted):
    weighted &= "train_on_padding" not in source.options  # The reference gives learned padding the weight 1.
    source = replace(source, corpus=WithValues(source.corpus, weighted))
    assume(source.expected_rows())
    checks.check_shards(numpy_adapter, Scenario({"": source}, 4, {"extras": ["advantage", "top", "target_index"]}), [1])


@st.composite
def xy_scenarios(draw):
    """Full blocks of plain text, with no filler."""
    ids = draw(st.lists(st.lists(st.integers(3, 99), min_size=7, max_size=12), min_size=4, max_size=8))
    source = Source(
        Ids(list(map(Document, ids))), "blocks", draw(st.integers(1, 5)), {"stride": draw(st.integers(1, 5))}
    )
    options = {"format": "xy", "last": "drop", "accumulate": draw(st.sampled_from([None, 2]))}
    return Scenario({"": source}, 4, options, transforms=draw(st.sampled_from([[], [], [LabelDrop(0.5)]])))


def can_be_expressed(scenario):
    """Whether the scenario's format has a place for all that its model must know."""
    format, sources = scenario.options["format"], scenario.sources.values()
    has_noise = any(isinstance(transform, MaskedLM) for transform in scenario.transforms)
    if format == "xy":
        return not scenario.transforms
    if format == "megatron":
        return not has_noise and not any(source.side == "left" or source.has_two_sequences for source in sources)
    if format in ("conditional", "conditional_flat", "encoder_decoder"):
        return not has_noise and not any(getattr(source.corpus, "templated", False) for source in sources)
    return not (format == "transformers" and has_noise and any(source.side == "left" for source in sources))


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=20)
@given(st.data())
def test_each_format_matches_the_reference_after_any_transform(format, data):
    scenario = data.draw(xy_scenarios() if format == "xy" else formatted_scenarios(format))
    if format == "classification":  # Batches would lay out again what is split by default.
        assume(all("overflow" in source.options or not source.continues for source in scenario.sources.values()))
    if not can_be_expressed(scenario):
        with pytest.raises(ad.DataError, match="Leave format= out|leave format= out|side=|Use ad.pack"):
            scenario.batches()
    elif has_flash_keys(scenario):
        assert_each_rank_has_exactly_the_references_batches(scenario)
    else:
        checks.check_shards(numpy_adapter, scenario, (1, 2))


@given(scenarios(), st.integers(1, 3), st.sampled_from([None, 2]))
def test_any_balanced_pipeline_keeps_its_pools_on_any_shard_and_after_any_resume(scenario, balance, accumulate):
    scenario = replace(scenario, options={**scenario.options, "balance": balance})
    checks.check_resume(numpy_adapter, scenario)
    checks.check_shards(numpy_adapter, replace(scenario, options={**scenario.options, "accumulate": accumulate}), [2])


@given(sources(layouts=["pack"]), st.integers(1, 4), st.integers(1, 4), st.data())
def test_pack_matches_the_reference_at_multiples_and_with_few_segments(source, multiple, most, data):
    options = {**source.options, "multiple_of": multiple, "max_segments": most}
    scenario = data.draw(scenarios(st.just(replace(source, length=source.length * multiple, options=options))))
    scenario.options.update(format=data.draw(st.sampled_from([None, "transformers", "megatron"])))
    if "width" in scenario.options:
        scenario.options["width"] = "longest"
    assert_each_rank_has_exactly_the_references_batches(scenario)


@pytest.mark.parametrize("format", ["transformers", "megatron"])
@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize(
    "source",
    [
        Source(Chats(corpora.chat_records(21)), "pack", 32),
        Source(Ids(corpora.documents(41)), "pack", 8),
        Source(Ids(corpora.documents(41)), "pack", 16, {"multiple_of": 4}),
        Source(Ids(corpora.documents(41)), "blocks", 8, {"isolate": True, "tail": "pad"}),
    ],
    ids=["chats", "split text", "at multiples", "isolated blocks"],
)
def test_packed_rows_match_the_reference_with_their_flash_keys(source, accumulate, format):
    scenario = Scenario({"": source}, 8, {"format": format, "accumulate": accumulate})
    assert expected_with_flash_keys(scenario, 0, 1)[0].keys() & {"cu_seq_lens_q", "cu_seqlens"}
    assert_each_rank_has_exactly_the_references_batches(scenario)
    if format == "megatron" and not accumulate:
        for rank in range(2):
            found = find_adapter("torch")(scenario.batches(), rank, 2, None)
            checks.compare(found, expected_with_flash_keys(scenario, rank, 2), f"rank {rank}")


def assert_each_rank_has_exactly_the_references_batches(scenario):
    """Unlike the suite's own comparison, this goes into the lists that `accumulate` makes of the flash keys."""
    for rank, world_size in [(0, 1), (0, 2), (1, 2)]:
        found = list(scenario.batches().shard(rank, world_size))
        np.testing.assert_equal(found, expected_with_flash_keys(scenario, rank, world_size))


def has_flash_keys(scenario):
    """Whether batches have `cu_seq_lens_q` and the like. Those vary in shape, so the suite's cases avoid them."""
    return scenario.packed and scenario.options.get("format") in ("transformers", "megatron")


def expected_with_flash_keys(scenario, rank, world_size):
    batches = scenario.expected(rank, world_size)
    for batch in batches if has_flash_keys(scenario) else ():
        keys_of, positions = megatron_keys if "tokens" in batch else flash_keys, batch["position_ids"].tolist()
        if scenario.options.get("accumulate"):
            passes = list(map(keys_of, positions))
            batch.update({name: [keys[name] for keys in passes] for name in passes[0]})
        else:
            batch.update(keys_of(positions))
    return batches


def megatron_keys(position_ids):
    """What packed "megatron" batches add: each sequence's own edges, filled up with copies of its last."""
    rows = [flash_keys([positions]) for positions in position_ids]
    width = max(len(row["cu_seq_lens_q"]) for row in rows)
    edges = stacked([reference.padded(list(row["cu_seq_lens_q"]), width, len(position_ids[0])) for row in rows])
    longest = stacked([row["max_length_q"] for row in rows])
    return {"cu_seqlens": edges, "cu_seqlens_padded": edges, "max_seqlen": longest}


def flash_keys(position_ids):
    """What packed "transformers" batches add for one forward pass, whose sequences count as laid end to end."""
    sizes = []
    for position in itertools.chain.from_iterable(position_ids):
        if position == 0:
            sizes.append(0)
        sizes[-1] += 1
    edges = np.array([0, *itertools.accumulate(sizes)], np.int32)
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": max(sizes),
        "max_length_k": max(sizes),
        "use_cache": False,
    }


@pytest.mark.parametrize(("kind", "layout"), [(Texts, ad.blocks), (Texts, ad.pack), (Preferences, ad.pad)])
def test_a_view_of_views_gives_the_batches_and_extras_of_its_own_records(kind, layout):
    sizes = {"text": 14} if kind is Texts else {"prompt": 9, "chosen": 9, "rejected": 9}
    records, columns = corpora.with_columns(corpora.string_records(20, **sizes)), ["label", "score", "checked"]
    few, many = (kind(some, columns=columns).build() for some in (records[::-3], records))
    view = ad.concat([few, many[4:]]).unique().shuffle(7)
    kept = [view.record(number) for number in range(0, len(view), len(many) // len(records))]
    options = {"tail": "pad"} if layout is ad.blocks else {}
    copy = kind(kept, columns=columns).build()
    assert_same(*(ad.Batches(layout(one, 32, **options), 4, extras=["document", *columns]) for one in (view, copy)))


def test_the_reference_learns_the_replies_of_a_chat_as_worked_out_by_hand():
    turns = [("user", "é", 1), ("assistant", "a", 0), ("user", "b", 1), ("assistant", "cd", 1), ("assistant", "e", 1)]
    messages = [{"role": role, "content": content, "weight": weight} for role, content, weight in turns]
    ids = [*"U:éA:a".encode(), 256, *b"U:bA:cd", 256, *b"A:e", 256]
    assert Chats([{"messages": messages}]).documents() == [Document(ids, 13, [(13, 16), (18, 20)])]


def test_a_described_store_has_the_parts_that_the_reference_assumes():
    described = Texts(corpora.string_records(7, text=5), records_per_part=3)
    token_files = Path(described.build().path).glob("*.tokens")
    expected = [[token for document in part for token in document.ids] for part in described.parts()]
    assert len(expected) == 3
    assert sorted(np.fromfile(path, "<u2").tolist() for path in token_files) == sorted(expected)


def test_pack_matches_the_reference_in_rows_of_one_slot():
    corpus = Ids([Document([1, 2]), Document([5]), Document([1, 7, 2], 1)], bos=1)
    checks.check_shards(numpy_adapter, Scenario({"": Source(corpus, "pack", 1, {"overflow": "split"})}, 4), [1])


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
    failed = cli(
        "conformance",
        "--adapter",
        "unit.conformance.test_conformance:resumes_a_step_late",
        cwd=ROOT / "tests",
        check=False,
    )
    assert failed.returncode == 1 and "warning" not in failed.stderr
    kinds = [line.split()[0] for line in failed.stdout.splitlines() if " FAIL " in line]
    assert set(kinds) == {"resume:"} and f"{count - len(kinds)} of {count} cases pass" in failed.stdout


def test_the_suite_needs_no_framework_and_no_pytest_and_leaves_no_files(tmp_path, cache, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    code = """
        sys.modules.update(dict.fromkeys(["torch", "jax", "grain", "pytest", "tokenizers"]))
        from agnostic_data import conformance
        print(len([case.check(conformance.numpy_adapter) for case in conformance.CASES]))
    """
    assert int(run_python(code).stdout) == len(conformance.CASES)
    assert list(tmp_path.rglob("*")) == [tmp_path / "temporary"]
