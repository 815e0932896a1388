"""Block-causal masks and predicates, against plain loops, in every array library."""

import itertools

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from torch.nn.attention.flex_attention import flex_attention
from typer.testing import CliRunner

import agnostic_data as ad
import agnostic_torch
from agnostic_data.adapting import mask_rule
from command import app

LENGTH, BLOCK = 12, 3
CORPUS = ad.Corpus.from_tokens([range(1, size) for size in (8, 5, 6, 3, 9)], conditions=[[20]] * 5)
PACKED = ad.Batches(ad.pack(CORPUS, LENGTH), 4)[0]
DOUBLED = {name: np.tile(PACKED[name], 2) for name in ("segment_ids", "positions")}


def bd3(query, key):
    query_is_clean, key_is_clean = query.column >= LENGTH, key.column >= LENGTH
    query_block, key_block = query["positions"] // BLOCK, key["positions"] // BLOCK
    own_block = (key_block == query_block) & (key_is_clean == query_is_clean)
    return own_block | (key_is_clean & (key_block < query_block))


def by_loops(batch, sees):
    """`sees` takes the query and the key, each as (is in the second half, block)."""
    segments = batch["segment_ids"].tolist()
    mask = np.zeros((len(segments), len(segments[0]), len(segments[0])), bool)
    for row, ids in enumerate(segments):
        places = [(column >= LENGTH, (column % LENGTH - ids.index(own)) // BLOCK) for column, own in enumerate(ids)]
        for query in range(len(ids)):
            for key in range(len(ids)):
                if ids[query] == ids[key]:
                    mask[row, query, key] = ids[query] == 0 or sees(*places[query], *places[key])
    return mask


def bd3_by_definition(query_is_clean, query_block, key_is_clean, key_block):
    if query_is_clean:
        return key_is_clean and key_block <= query_block
    return key_block < query_block if key_is_clean else key_block == query_block


BLOCK_CAUSAL = by_loops(PACKED, lambda _, query_block, __, key_block: key_block <= query_block)
ONLY_ITSELF = by_loops(PACKED, lambda *_: False) | np.eye(LENGTH, dtype=bool)
CASES = {
    "block_causal": (PACKED, "block_causal", {"block": BLOCK}, BLOCK_CAUSAL),
    "no positions": ({"segment_ids": PACKED["segment_ids"]}, "block_causal", {"block": BLOCK}, BLOCK_CAUSAL),
    "bd3": (DOUBLED, bd3, {}, by_loops(DOUBLED, bd3_by_definition)),
    "everything": (PACKED, lambda query, key: True, {}, by_loops(PACKED, lambda *_: True)),
    "nothing": (PACKED, lambda query, key: key.column < 0, {}, ONLY_ITSELF),
}


@pytest.mark.parametrize("name", CASES)
def test_numpy_torch_and_the_rule_agree_with_loops(name):
    batch, kind, options, expected = CASES[name]
    np.testing.assert_array_equal(ad.attention_mask(batch, kind, **options), expected)
    tensors = {name: torch.tensor(field) for name, field in batch.items()}
    np.testing.assert_array_equal(ad.attention_mask(tensors, kind, additive=True, **options) == 0, expected)
    allows, _ = mask_rule(batch, kind, **options)
    np.testing.assert_array_equal(allows(*np.indices(expected.shape)), expected)


@pytest.mark.parametrize("name", ["no positions", "bd3"])
def test_jit_agrees_with_loops_on_a_sharded_batch(name):
    batch, kind, options, expected = CASES[name]
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "sequence"), axis_types=(AxisType.Explicit,) * 2)
    batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data", "sequence")))
    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
        mask = jax.jit(lambda batch: ad.attention_mask(batch, kind, **options))(batch)
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize("name", ["block_causal", "bd3"])
def test_flex_attention_agrees_with_loops(name):
    batch, kind, options, expected = CASES[name]
    mask = agnostic_torch.block_mask({name: torch.tensor(field) for name, field in batch.items()}, kind, **options)
    x = torch.randn(4, 1, expected.shape[1], 16, generator=torch.Generator().manual_seed(0))
    right = torch.nn.functional.scaled_dot_product_attention(x, x, x, torch.tensor(expected)[:, None])
    torch.testing.assert_close(flex_attention(x, x, x, block_mask=mask), right)


def test_only_a_query_with_no_key_is_made_to_see_itself():
    batch = {"segment_ids": np.repeat([[1, 2]], 520, axis=1)}

    def earlier(query, key):
        return key.column < query.column

    mask = ad.attention_mask(batch, earlier)
    assert np.flatnonzero(mask[0].diagonal()).tolist() == [0, 520]
    np.testing.assert_array_equal(mask_rule(batch, earlier)[0](*np.indices(mask.shape, sparse=True)), mask)


def test_blocks_and_conditions_are_the_same_in_other_formats():
    for side, format in itertools.product(("left", "right"), ("transformers", "maxtext", "conditional_flat")):
        rows = ad.pad(CORPUS, LENGTH, side=side)
        plain, batch = ad.Batches(rows, 4)[0], ad.Batches(rows, 4, format=format)[0]
        expected = by_loops(plain, lambda _, query_block, __, key_block: key_block <= query_block)
        np.testing.assert_array_equal(ad.attention_mask(batch, "block_causal", block=BLOCK), expected)
    prefix = ad.attention_mask(batch, lambda query, key: (key.column <= query.column) | key["condition_mask"])
    is_token = plain["segment_ids"] > 0
    np.testing.assert_array_equal(prefix[is_token], ad.attention_mask(plain, "prefix")[is_token])


@pytest.mark.parametrize(
    ("kind", "options", "says"),
    [
        ("block_causal", {}, "such as block=32"),
        ("block_causal", {"block": 0}, "block is 0"),
        ("causal", {"block": 4}, "Leave block out"),
        (lambda query, key: query["position"] > 0, {}, "reads 'position'.*'positions'"),
        (lambda query, key: query.column - key.column, {}, "not booleans"),
        (lambda query, key: query.column > 0 and key.column > 0, {}, "with &"),
        (lambda row, query, key: True, {}, r"take \(query, key\)"),
    ],
)
def test_bad_masks_are_refused(kind, options, says):
    for make in (ad.attention_mask, mask_rule):
        with pytest.raises(ad.DataError, match=says):
            make(PACKED, kind, **options)


def test_the_inspector_draws_the_mask_that_is_asked_for(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abcde"}')
    command = ["inspect", str(tmp_path / "a.jsonl"), "--tokenizer", "bytes", "--length", "6"]

    def picture(*options):
        assert CliRunner().invoke(app, [*command, "--html", str(tmp_path / "a.html"), *options]).exit_code == 0
        return (tmp_path / "a.html").read_text().split('aria-label="attention mask"')[1].split("</svg>")[0]

    assert picture("--mask", "block_causal", "--block", "1") == picture()
    assert picture("--mask", "block_causal", "--block", "6") == picture("--mask", "bidirectional") != picture()
    for options, says in (("--mask block_causal", "--block 32"), ("--mask prefix", "--html"), ("--mask x", "one of")):
        result = CliRunner().invoke(app, [*command, *options.split()])
        assert result.exit_code and says in result.output + str(result.exception)
