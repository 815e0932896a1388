"""How records fall into blocks changes neither documents nor errors."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.build.columns import Column, as_arrays
from agnostic_data.build.examples import ExampleReader
from agnostic_data.build.filters import RecordFilter, parse_filters
from agnostic_data.errors import RecordError
from agnostic_data.schemas.detection import make_encoder
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.file_formats import WHOLE_FILE, read_blocks
from agnostic_data.sources.types import ReadOptions
from agnostic_data.store.origins import SourceFile
from agnostic_data.tokenizers.loading import load_tokenizer

BYTES = load_tokenizer("bytes")
QUICK = settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
TEXT = st.sampled_from(["a", "a b", "a c", "é€", "", " "])
ODD = st.sampled_from([None, "\ud800", 0, 0.0, 2, True, False, "no", float("nan"), [], ["a"], [True], [1.5, 2], {}])
TEXTS = st.fixed_dictionaries(
    {"text": TEXT, "instruction": TEXT, "output": TEXT, "n": st.integers(0, 3), "meta": st.builds(dict, a=TEXT)},
    optional={"input": TEXT, "masked": st.booleans(), "weight": st.sampled_from([0, 1, 1.0])},
)
TEMPLATE = {"user": "U:", "assistant": "A:"}
PAIR = {"instruction": "a", "output": "b"}
TEXT_CASES = [
    (ad.Text(), None),
    (ad.Text("{meta.a}: {N}"), None),
    (ad.Text(1), None),
    (ad.Pair(), PAIR),
    (ad.Pair("text", "output", join=" ", joined=True), None),
    (ad.Preference(chosen="text", rejected="output"), {}),
    (ad.Prompt("text"), {"text": "a"}),
    (ad.Chat(template=TEMPLATE), PAIR),
]
ID_CASES = [
    (ad.Tokens(), {"input_ids": [1]}),
    (ad.Tokens(), {"input_ids": [1], "labels": [1]}),
    (ad.Tokens("input_ids"), {"input_ids": [1]}),
    (ad.Tokens(labels="labels", mask="n"), {"input_ids": [1]}),
]


@st.composite
def id_records(draw):
    ids = draw(st.lists(st.integers(0, 3), max_size=4))
    flags = st.lists(st.integers(0, 1), min_size=len(ids), max_size=len(ids))
    mask, cut = draw(flags), draw(st.integers(0, len(ids)))
    others = {
        "labels": [id if on else -100 for id, on in zip(ids, mask, strict=True)],
        "loss_mask": list(map(bool, mask)),
        "attention_mask": draw(flags),
        "position_ids": draw(flags),
        "seq_lengths": [cut, len(ids) - cut],
        "condition_input_ids": [9] * cut,
        "weights": [1.0] * len(ids),
        "tool_mask": mask,
    }
    return {"input_ids": ids, "n": cut, **others}


@st.composite
def sources(draw, records, spoiled=True):
    """Records with much the same keys, of which a few may be spoiled or spelled in another way."""
    found = draw(st.lists(records, min_size=2, max_size=7))
    absent = draw(st.sets(st.sampled_from(list(found[0])[2:])))
    found = [{key: value for key, value in record.items() if key not in absent} for record in found]
    for _ in range(draw(st.integers(0, 3)) if spoiled else 0):
        record = draw(st.sampled_from(found))
        key = draw(st.sampled_from([*record, "label", "system", "prompt_len"]))
        value = record.pop(key, None)
        record.update(draw(st.sampled_from([{}, {key: value}, {key.title(): value}, {key: draw(ODD)}])))
    return found


def outcome(encoder, blocks, filters=None, columns=()):
    """All that a build makes of these blocks. One that is refused is tried again, a record at a time."""
    reader, sieve = ExampleReader(encoder, BYTES, columns), RecordFilter(parse_filters(filters), ReadOptions())
    batch, events, places, waiting = [], [], [], list(blocks)
    while waiting:
        block = waiting.pop(0)
        try:
            kept = block.take(sieve.keeps(block))
            examples = reader.read(kept)
        except RecordError as error:
            if len(block) == 1:
                events.append((block.lines[0], repr(error)))
            else:
                waiting[:0] = apart(block, range(len(block)))
            continue
        events += [(kept.lines[at], notice) for at, notice in examples.notices]
        places += zip(kept.lines[examples.records], examples.sizes, strict=True)
        batch += [examples.cut(0, 1), examples.cut(1, len(examples))] if len(examples) else []
    if not batch:
        return events
    tokens, masks, _ = encoder.encode(batch, BYTES)
    arrays = [*tokens, *(masks or ()), *as_arrays(columns, batch).values()]
    return events, places, [array.tolist() for array in arrays], encoder.are_finished(batch)


def apart(block, cuts):
    edges = sorted({0, len(block), *(cut for cut in cuts if cut < len(block))})
    return [block.take(slice(start, stop)) for start, stop in itertools.pairwise(edges)]


def singly(records):
    return [Block([record], np.array([line])) for line, record in enumerate(records, 1)]


def together(records):
    return Block(records, np.arange(len(records)) + 1)


@pytest.mark.parametrize(("schema", "first"), TEXT_CASES)
@seed(1)
@QUICK
@given(
    records=sources(TEXTS),
    cuts=st.sets(st.integers(1, 6), max_size=2),
    filters=st.sampled_from([None, [[("n", ">", 0), ("text", "!=", "a")], [("meta.a", "in", ["a", None])]]]),
    columns=st.sampled_from([(), (Column("n", "number"), Column("text", "string"))]),
)
def test_blocks_of_text_give_what_single_records_do(schema, first, records, cuts, filters, columns):
    encoder, blocks = make_encoder(schema, first, BYTES), apart(together(records), cuts)
    assert outcome(encoder, blocks, filters, columns) == outcome(encoder, singly(records), filters, columns)


@pytest.mark.parametrize(("schema", "first"), ID_CASES)
@seed(2)
@QUICK
@given(records=sources(id_records()), cuts=st.sets(st.integers(1, 6), max_size=2))
def test_blocks_of_ids_give_what_single_records_do(schema, first, records, cuts):
    encoder = make_encoder(schema, first, BYTES)
    assert outcome(encoder, apart(together(records), cuts)) == outcome(encoder, singly(records))


@pytest.mark.parametrize(("schema", "first"), ID_CASES)
@seed(3)
@QUICK
@given(records=sources(id_records(), spoiled=False), cuts=st.sets(st.integers(1, 6), max_size=2))
def test_arrow_lists_of_ids_give_what_python_lists_do(schema, first, tmp_path, records, cuts):
    pq.write_table(pa.Table.from_pylist(records), path := tmp_path / "a.parquet")
    [block] = read_blocks(SourceFile(str(path), "a", ".parquet"), WHOLE_FILE, ReadOptions(whole_records=True))
    encoder = make_encoder(schema, first, BYTES)
    assert outcome(encoder, apart(block, cuts)) == outcome(encoder, singly(records))
