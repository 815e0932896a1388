"""Odd and huge arguments get a DataError, and filler is never taken for data in silence."""

import inspect
import itertools
import subprocess
import sys
from collections.abc import Hashable

import pytest

import agnostic_data as ad

ODD = [
    None,
    2**70,
    2**63 - 1,
    10**400,
    -1,
    0,
    True,
    "x",
    b"x",
    1.5,
    float("nan"),
    float("inf"),
    [],
    [None],
    {},
    {0: None},
]


def calls():
    """Each function, with arguments that work."""
    text = ad.tokenize([{"text": "to be or not"}] * 9, "bytes")
    pairs = ad.Corpus.from_tokens([[7, 8]] * 4, conditions=[[5, 6]] * 4)
    rows = ad.pad(text, 16)
    batch = ad.Batches(rows, 2)[0]
    yield ad.blocks, {"corpus": text, "length": 4}
    for layout, cut in itertools.product((ad.pack, ad.pad), ("end", "start")):
        yield layout, {"corpus": pairs, "length": 8, "cut": cut}
    yield ad.mix, {"sources": {"a": rows}}
    yield (
        (lambda weight, row_key: ad.mix({"a": rows}, {0: {"a": weight}, row_key: {"a": 1}})),
        {"weight": 1, "row_key": 4},
    )
    for source in (rows, ad.mix({"a": rows})):
        yield ad.Batches, {"rows": source, "batch_size": 2}

        def nested(step_key=3, size=2, start=1, stop=2, width=8, source=source):
            return ad.Batches(source, {0: 2, step_key: size}, skip=[(start, stop)], width=[width])

        yield nested, {}
        batches = ad.Batches(source, 2, epochs=None)
        yield batches.shard, {"index": 0, "count": 2}
        yield batches.usage, {"steps": 1}
        yield iter(batches).set_state, {"state": iter(batches).get_state()}
        for method in (batches.__getitem__, batches.num_targets, batches.explain):
            yield method, {"step": 0}
    yield ad.Corpus.from_tokens, {"documents": [[1, 2]]}
    for method in (text.__getitem__, text.origin, text.record):
        yield method, {"document": 0}
    yield text.decode, {"ids": [97]}
    yield text.chunk, {"size": 2}
    yield text.split, {"shares": {"a": 1}}
    yield (lambda share: text.split({"a": share})), {"share": 1}
    yield text.save, {"path": "saved"}
    yield text.export, {"prefix": "exported", "format": "megatron"}
    yield ad.MaskedDiffusion, {"mask_id": 3}
    yield ad.LabelDrop, {"probability": 0.5}
    yield ad.MaskedLM, {"mask_id": 3, "vocab_size": 10}

    def drawing(purpose, shape, axis):
        def draw(batch, random):
            return {"one": random.uniform(purpose, shape), "two": random.uniform("two", (2, axis))}

        return ad.Batches(rows, 2, transform=draw)

    yield drawing, {"purpose": "one", "shape": 2, "axis": 1}
    for additive in (False, True):
        yield ad.attention_mask, {"batch": batch, "kind": "prefix", "additive": additive}
    yield (lambda ids: ad.attention_mask({"segment_ids": ids}, "causal")), {"ids": batch["segment_ids"]}
    yield ad.segment_sums, {"values": batch["targets"], "batch": batch}


def use(result):
    """Draw a batch from whatever a call made, since some arguments matter only then."""
    if isinstance(result, ad.LabelDrop | ad.MaskedDiffusion | ad.MaskedLM):
        result = ad.Batches(ad.pad(ad.Corpus.from_tokens([[1, 2]]), 2), 1, transform=result)
    if isinstance(result, ad.Corpus):
        result = ad.pad(result, 4)
    if isinstance(result, ad.Rows | ad.Mix):
        result = ad.Batches(result, 2)
    if isinstance(result, ad.Batches):
        next(iter(result))


def test_every_odd_argument_works_or_is_a_data_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw = []
    for function, good in calls():
        use(function(**good))
        for name, value in itertools.product(inspect.signature(function).parameters, ODD):
            if name.endswith("_key") and not isinstance(value, Hashable):
                continue
            try:
                use(function(**{**good, name: value}))
            except ad.DataError:
                pass
            except Exception as error:
                if not (isinstance(error, IndexError) and str(error).startswith("There is no")):
                    raw.append(f"{function.__name__}({name}={value!r:.30}): {error!r:.100}")
    assert not raw, "\n".join(raw)


def test_skip_may_be_none():
    assert len(ad.Batches(ad.pad(ad.Corpus.from_tokens([[1]] * 4), 2), 2, skip=None)) == 2


def test_a_field_that_a_transform_drops_is_named_where_it_is_needed():
    def drop(batch, random):
        return {"input_ids": batch["input_ids"]}

    rows = ad.pad(ad.Corpus.from_tokens([[1, 2]]), 2)
    batches = ad.Batches(rows, 1, transform=drop)
    assert list(batches[0]) == ["input_ids"]
    with pytest.raises(ad.DataError, match="dropped 'loss_weights', which num_targets needs"):
        batches.num_targets(0)
    with pytest.raises(ad.DataError, match="dropped 'positions', which the format needs"):
        ad.Batches(rows, 1, transform=drop, format="maxtext")[0]
    with pytest.raises(ad.DataError, match="dropped 'segment_ids', which a later transform needs"):
        ad.Batches(rows, 1, transform=[drop, ad.MaskedLM(3, 10)])[0]
    with pytest.raises(KeyError, match="mine"):
        ad.Batches(rows, 1, transform=lambda batch, random: batch["mine"])[0]


HUGE = """
import resource
import agnostic_data as ad

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
corpus = ad.Corpus.from_tokens([[1] * (1 + at % 7) for at in range(2000)])
short, long = ad.pad(corpus, 8), ad.pad(corpus, 32768)
sizes = ad.Batches(short, 2000, group_by_length=10**9)[0]["segment_ids"].sum(1).tolist()
assert sizes == sorted(corpus.lengths.tolist(), reverse=True)
assert ad.Batches(long, 2**16).shard(0, 2**13)[0]["input_ids"].shape == (8, 32768)
assert ad.Batches(long, 2**16).num_targets(0) == corpus.num_tokens - 2000
assert ad.Batches(long, 8, width="longest", format="conditional")[0]["encoder_attention_mask"].shape[0] == 8
for call in (
    lambda: ad.Batches(short, 10**9),
    lambda: ad.Batches(long, 2**16)[0],
    lambda: ad.Batches(ad.mix({"a": short}), 8, group_by_length=10**9),
    lambda: ad.Batches(long, 8, format="conditional")[0],
    lambda: ad.attention_mask(ad.Batches(long, 32)[0], "causal"),
    lambda: ad.attention_mask(ad.Batches(long, 8)[0], "causal", additive=True),
):
    try:
        call()
    except ad.DataError as error:
        print(error)
"""


def test_huge_sizes_work_or_are_refused_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", HUGE], capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    limits = ["16,777,216 rows", "268,435,456 tokens", "may have 67,108,864", *["32 GiB, and the limit is 16 GiB"] * 3]
    assert all(limit in line for limit, line in zip(limits, done.stdout.splitlines(), strict=True))
