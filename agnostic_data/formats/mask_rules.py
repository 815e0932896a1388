"""Whether a query may attend to a key.

The rules use only operators, so the same line runs in numpy, in torch, under jax.jit and in FlexAttention.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from agnostic_data.errors import DataError, check_choice, check_int, excerpt, listing
from agnostic_data.formats.arrays import arange, field_of, is_array, library_of, on_every_device, running_max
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
            "This batch has no segment_ids, and its attention_mask is a square mask already. "
            "Leave format= out, or make your mask in a transform and return it as attention_mask."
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


def with_a_key_for_each_query(allows: Callable[..., Any], segments: Any) -> Callable[[Any, Any, Any], Any]:
    """The same function, except that a query with no key sees itself. It finds those without the whole mask."""
    rows, columns = arange(segments, segments.shape[0]), arange(segments, segments.shape[1])
    stretches = (columns[start : start + _QUERIES_AT_ONCE] for start in range(0, len(columns), _QUERIES_AT_ONCE))
    found = [allows(rows[:, None, None], queries[:, None], columns[None, :]).any(-1) for queries in stretches]
    has_no_key = ~library_of(segments).concatenate(found, -1)
    return lambda row, query, key: allows(row, query, key) | (has_no_key[row, query] & (query == key))
