"""Attention masks and per-segment sums, in whichever array library holds the batch.

A *rule* says whether a query may attend to a key. Rules use only operators, so the same line runs in numpy, in torch,
under jax.jit and in FlexAttention.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from agnostic_data.errors import DataError, advise, check_choice, check_int, excerpt, listing
from agnostic_data.formats.arrays import (
    arange,
    check_fits,
    checked_array,
    field_of,
    is_array,
    library_of,
    on_every_device,
    running_max,
)
from agnostic_data.layouts.layout import MAX_LENGTH

Kind = Literal["causal", "prefix", "condition", "bidirectional", "block_causal"]

# What the formats call each field.
_SEGMENTS = ("segment_ids", "inputs_segmentation", "attention_mask")
_CONDITIONS = ("condition_mask", "cond_seq_mask")
_POSITIONS = ("positions", "inputs_position")

_QUERIES_AT_ONCE = 512


class Cells:
    """The queries or the keys of a mask. `column` is where they are, and ``cells[name]`` is a field's value there."""

    def __init__(self, fields: dict[str, Any], column: Any, pick: Callable[[Any], Any]) -> None:
        self.column = column
        self._fields = fields
        self._pick = pick

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            raise DataError(
                f"The predicate reads {name!r}. The fields with a value per token: {listing(self._fields)}."
            )
        return self._pick(self._fields[name])


Predicate = Callable[[Cells, Cells], Any]

_KINDS: dict[str, Callable[[Cells, Cells, Any], Any]] = {
    "causal": lambda q, k, block: k.column <= q.column,
    "prefix": lambda q, k, block: (k.column <= q.column) | k["condition_mask"],
    "condition": lambda q, k, block: ~q["condition_mask"] | k["condition_mask"],
    "bidirectional": lambda q, k, block: k.column == k.column,  # Always true, as an array.
    "block_causal": lambda q, k, block: k["positions"] // block <= q["positions"] // block,
}


def rule(kind: Kind | Predicate, window: int | None = None, block: int | None = None) -> Predicate:
    """``allowed(query, key)`` for the arguments of `attention_mask`. It keeps the segments apart."""
    if not callable(kind):
        check_choice("kind", kind, _KINDS)
    if kind == "block_causal":
        if block is None:
            raise DataError('A "block_causal" mask needs the number of tokens in a block. Pass one, such as block=32.')
        block = min(check_int("block", block), MAX_LENGTH)
    elif block is not None:
        raise DataError('block applies only to a "block_causal" mask. Leave block out.')
    reach = None if window is None else min(check_int("window", window), MAX_LENGTH)

    def allowed(q: Cells, k: Cells) -> Any:
        wanted = _ask(kind, q, k) if callable(kind) else _KINDS[kind](q, k, block)
        seen = (q["segment_ids"] == k["segment_ids"]) & wanted
        return seen if reach is None else seen & (q.column - k.column < reach) & (k.column - q.column < reach)

    return allowed


def _ask(predicate: Predicate, q: Cells, k: Cells) -> Any:
    """What a user's predicate says about the real tokens. For padding, the answer is always yes."""
    advice = "It must take (query, key) and compare arrays. Join the comparisons with &, | and ~, each in brackets."
    try:
        wanted = predicate(q, k)
    except DataError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"The predicate failed ({error}). {advice}") from error
    if not isinstance(wanted, bool) and "bool" not in str(getattr(wanted, "dtype", None)):
        raise DataError(f"The predicate gave {excerpt(getattr(wanted, 'dtype', wanted))}, not booleans. {advice}")
    return (q["segment_ids"] == 0) | wanted


def fields_for(batch: Mapping[str, Any], kind: Kind | Predicate) -> dict[str, Any]:
    """The arrays ``[rows, length]`` that this kind of mask may read, under their usual names, whatever the format."""
    segments = field_of(batch, *_SEGMENTS)
    is_attention_mask = segments is batch.get("attention_mask")
    if is_attention_mask and segments.ndim > getattr(batch.get("input_ids"), "ndim", 3):
        raise DataError(
            "This batch has no segment_ids, and its attention_mask is a square mask already. Leave "
            f"{advise('format=')} out, or make your mask in a transform and return it as attention_mask."
        )
    fields = {}
    if callable(kind):
        fields = {name: field for name, field in batch.items() if is_array(field) and field.shape == segments.shape}
    fields["segment_ids"] = segments
    if kind in ("prefix", "condition") or any(name in fields for name in _CONDITIONS):
        fields["condition_mask"] = field_of(batch, *_CONDITIONS) != 0
    if kind == "block_causal" or callable(kind):
        has_positions = any(name in batch for name in _POSITIONS)
        fields["positions"] = field_of(batch, *_POSITIONS) if has_positions else _positions_in(segments)
    return fields


def _positions_in(segments: Any) -> Any:
    """Each token's distance from its segment's start, for the formats that leave it out."""
    segments = on_every_device(segments)
    columns = arange(segments, segments.shape[-1])
    is_start = segments != library_of(segments).roll(segments, 1, -1)
    return (columns - running_max(columns * is_start)) * (segments != 0)


def pair_by_pair(allowed: Predicate, fields: dict[str, Any]) -> Callable[[Any, Any, Any], Any]:
    """A rule as a function of row, query and key, which are indices or arrays of them."""

    def allows(row: Any, query: Any, key: Any) -> Any:
        queries = Cells(fields, query, lambda field: field[row, query])
        return allowed(queries, Cells(fields, key, lambda field: field[row, key]))

    return allows


def _with_a_key_for_each_query(allows: Callable[..., Any], segments: Any) -> Callable[[Any, Any, Any], Any]:
    """The same function, except that a query with no key sees itself. It finds those without the whole mask."""
    rows, columns = arange(segments, segments.shape[0]), arange(segments, segments.shape[1])
    stretches = (columns[start : start + _QUERIES_AT_ONCE] for start in range(0, len(columns), _QUERIES_AT_ONCE))
    found = [allows(rows[:, None, None], queries[:, None], columns[None, :]).any(-1) for queries in stretches]
    has_no_key = ~library_of(segments).concatenate(found, -1)
    return lambda row, query, key: allows(row, query, key) | (has_no_key[row, query] & (query == key))


def attention_mask(
    batch: Mapping[str, Any],
    kind: Kind | Predicate,
    *,
    window: int | None = None,
    block: int | None = None,
    additive: bool = False,
    dtype: Any = None,
    padding_sees_tokens: bool = False,
) -> Any:
    """Boolean ``[rows, query, key]``, True where attention is allowed, in the library and on the device of `batch`.

    A query sees only keys of its own segment, so padding sees only padding.

    Args:
        batch: A batch that has segment ids. For "prefix" and "condition" it must also mark the conditions.
        kind: "causal" sees itself and earlier tokens. "prefix" also sees the whole condition. With "condition", the
            condition sees only itself and the rest sees everything. "bidirectional" sees everything.
            "block_causal" sees its own block and earlier ones. Or pass a predicate, ``kind(query, key)``, that gives
            booleans. ``query.column`` is the place in the row, and ``query["positions"]`` is that field's value there,
            as for any field with a value per token. Padding ignores it, and a query that it gives no key sees itself.
        window: If given, a query sees only keys that are fewer than this many columns away.
        block: For "block_causal", how many tokens a block has. Blocks are counted from each segment's start.
        additive: Whether to give numbers to add to attention scores: 0 where allowed, else the lowest value of `dtype`.
        dtype: The type of the additive mask, from the batch's library. It defaults to float32.
        padding_sees_tokens: Whether padding sees its row's real tokens instead, as in ``format="conditional"``.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(ad.pad(ad.Corpus.from_tokens([[7]], conditions=[[5, 6]]), 4), 1)[0]
    >>> attention_mask(batch, "prefix")[0].astype(int).tolist()
    [[1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1]]
    """
    allowed = rule(kind, window, block)
    fields = fields_for(batch, kind)
    segments = fields["segment_ids"]
    library = library_of(segments)
    lowest = _lowest(library, dtype) if additive else None
    if lowest is None and dtype is not None:
        raise DataError("dtype applies only to the additive form. Pass additive=True, or leave dtype out.")
    _check_square_fits(segments, 1 if lowest is None else lowest.dtype.itemsize)
    columns = arange(segments, segments.shape[-1])
    queries = Cells(fields, columns[:, None], lambda field: field[..., :, None])
    keys = Cells(fields, columns[None, :], lambda field: on_every_device(field)[..., None, :])
    is_plain = library is np and window is None and kind in ("causal", "prefix", "condition", "bidirectional")
    is_long = segments.shape[-1] > _QUERIES_AT_ONCE
    mask: Any = _by_runs(allowed, fields) if is_plain and is_long else allowed(queries, keys)
    if callable(kind):  # A softmax over no keys gives NaN or, with an additive mask, attends to every document.
        mask = mask | (~mask.any(-1)[..., None] & (queries.column == keys.column))
    if padding_sees_tokens:
        mask = _let_padding_see_tokens(mask, queries["segment_ids"], keys["segment_ids"])
    return mask if lowest is None else library.where(mask, library.zeros_like(lowest), lowest)


def _by_runs(allowed: Predicate, fields: dict[str, Any]) -> np.ndarray:
    """The same mask in numpy, for a rule that asks of columns only whether the key comes after the query.

    Neighbouring queries with equal fields see the same keys, except among themselves. So their row is worked out once.
    """
    *leading, length = fields["segment_ids"].shape
    mask, columns = np.zeros((*leading, length, length), bool), np.arange(length)
    # Row i of this view is true up to column i. Copying from it is much quicker than comparing.
    triangle = np.lib.stride_tricks.sliding_window_view(np.arange(2 * length) < length, length)[length - 1 :: -1]
    for row in np.ndindex(*leading):
        own, square = {name: field[row] for name, field in fields.items()}, mask[row]
        starts = np.flatnonzero(np.any([np.diff(field, prepend=-1) for field in own.values()], axis=0))
        firsts = Cells(own, starts[:, None], operator.itemgetter((starts, None)))
        seen = allowed(firsts, Cells(own, columns, lambda field: field))
        edges = np.stack([starts, np.append(starts[1:], length), seen.argmax(1), length - seen[:, ::-1].argmax(1)], 1)
        for keys, (start, stop, first_key, stop_key) in zip(seen, edges.tolist(), strict=True):
            square[start:stop, first_key:stop_key] = keys[first_key:stop_key]
            if not keys[stop - 1]:
                square[start:stop, start:stop] = triangle[: stop - start, : stop - start]
    return mask


def mask_rule(
    batch: Mapping[str, Any], kind: Kind | Predicate, *, window: int | None = None, block: int | None = None
) -> tuple[Callable[..., Any], Any]:
    """`ad.attention_mask` as a function, for kernels that never build the whole mask.

    Args:
        batch: A batch or micro-batch of ``[rows, length]`` arrays, in any array library.
        kind: The name of a mask, or a predicate, as for `ad.attention_mask`.
        window: Allow only the keys that are fewer than this many columns from the query.
        block: For "block_causal", how many tokens a block has.

    Returns:
        ``allows(row, query, key)``, which takes indices or arrays of them and uses only indexing and operators, and
        the batch's segment ids, which have the shape and the device that the mask is for.

    >>> import agnostic_data as ad
    >>> allows, segments = mask_rule(ad.Batches(ad.pack(ad.Corpus.from_tokens([[1, 2], [3]]), 3), 1)[0], "causal")
    >>> segments.tolist(), bool(allows(0, 1, 0)), bool(allows(0, 2, 0))
    ([[1, 1, 2]], True, False)
    """
    allowed = rule(kind, window, block)
    fields = fields_for(batch, kind)
    segments = fields["segment_ids"]
    if segments.ndim != 2:
        raise DataError(f"The batch's shape is {tuple(segments.shape)}. Pass one micro-batch, [rows, length].")
    allows = pair_by_pair(allowed, fields)
    if callable(kind):
        allows = _with_a_key_for_each_query(allows, segments)
    return allows, segments


def _lowest(library: Any, dtype: Any) -> Any:
    """The lowest value of `dtype`, as an array with no axes."""
    dtype = library.float32 if dtype is None else dtype
    try:
        return library.asarray(library.finfo(dtype).min, dtype=dtype)
    except (TypeError, ValueError):
        raise DataError(f"dtype is {excerpt(dtype)}. Pass a floating-point type of {library.__name__}.") from None


def _check_square_fits(segments: Any, item_size: int) -> None:
    shape = (*segments.shape, segments.shape[-1])
    remedy = "Lower batch_size or length, or give the model the segment ids in place of a mask."
    check_fits(segments, "square mask", shape, item_size, remedy)


def _let_padding_see_tokens(mask: Any, segment_q: Any, segment_k: Any) -> Any:
    """The mask, with each padding query attending to its row's real tokens instead of to the padding."""
    key_is_token = segment_k != 0
    redirected = (segment_q == 0) & key_is_token.any(-1)[..., None]  # In a row with no tokens, padding keeps its keys.
    return (mask & ~redirected) | (key_is_token & redirected)


def conditional_square(batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """The "condition" mask with `padding_sees_tokens`, as float32 ``[rows, query, key]``.

    Neighbouring queries with the same segment and condition flag see the same keys. So this works out the keys once
    for each such group and repeats them, which is much faster than `attention_mask`.
    """
    fields = fields_for(batch, "condition")
    segments, conditions = fields["segment_ids"], fields["condition_mask"]
    _check_square_fits(segments, 4)
    group_starts = np.flatnonzero(np.diff(2 * segments + conditions, prepend=-1))
    group_sizes = np.diff(group_starts, append=segments.size)
    rows, columns = np.divmod(group_starts, segments.shape[1])
    queries = Cells(fields, None, lambda field: field[rows, columns, None])  # This rule doesn't look at columns.
    keys = Cells(fields, None, lambda field: field[rows])
    seen = _let_padding_see_tokens(rule("condition")(queries, keys), queries["segment_ids"], keys["segment_ids"])
    return seen.astype(np.float32).repeat(group_sizes, axis=0).reshape(*segments.shape, -1)


def segment_sums(values: Any, batch: Mapping[str, Any], num_segments: int | None = None) -> Any:
    """The sum of `values` over the learned targets of each segment: ``[rows, length]`` to ``[rows, num_segments]``.

    With packed preferences, even columns are chosen and odd ones rejected. Segments that a row lacks give 0.

    Args:
        values: A number for each target, such as its log-probability. It may be in numpy, torch or JAX.
        batch: The batch that the values came from, with `segment_ids` and `loss_weights`.
        num_segments: How many columns the result has. It defaults to the most segments in any of the batch's rows.
            Under `jax.jit` the shape must be known beforehand, so pass ``rows.stats.max_segments``.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4, 5]]), 6), 1)[0]
    >>> segment_sums(batch["targets"], batch).tolist()
    [[5, 5]]
    """
    segments = field_of(batch, "segment_ids")
    library = library_of(checked_array("values", values))
    sizes = zip(reversed(values.shape), reversed(segments.shape), strict=False)
    if any(own != wanted and 1 not in (own, wanted) for own, wanted in sizes):
        raise DataError(
            f"values has the shape {tuple(values.shape)}. Pass one for each target: {tuple(segments.shape)}."
        )
    count = int(segments.max()) if num_segments is None else check_int("num_segments", num_segments, 1, MAX_LENGTH)
    check_fits(segments, "terms of the sums", (*segments.shape, count), values.dtype.itemsize, "Lower num_segments.")
    learned_segments = segments * (field_of(batch, "loss_weights") != 0)  # 0 where the target is not learned.
    in_segment = learned_segments[..., None] == arange(segments, count) + 1
    return library.where(in_segment, values[..., None], 0).sum(-2)
