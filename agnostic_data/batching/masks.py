"""Attention masks and per-segment sums, in whichever array library holds the batch."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from agnostic_data.errors import DataError, check_choice, check_int, listing

Kind = Literal["causal", "prefix", "condition", "bidirectional"]
Predicate = Callable[[Any, Any, Any, Any], Any]

# Written with operators alone, so the same line runs in numpy, in torch, under jax.jit and in FlexAttention.
_KINDS: dict[str, Predicate] = {
    "causal": lambda q, k, condition_q, condition_k: k <= q,
    "prefix": lambda q, k, condition_q, condition_k: (k <= q) | condition_k,
    "condition": lambda q, k, condition_q, condition_k: ~condition_q | condition_k,
    "bidirectional": lambda q, k, condition_q, condition_k: k == k,
}


def rule(kind: Kind, window: int | None) -> Callable[..., Any]:
    """Whether query q may see key k, given the segment id and the condition flag at each."""
    check_choice("kind", kind, _KINDS)
    reach = None if window is None else check_int("window", window)

    def allowed(q: Any, k: Any, segment_q: Any, segment_k: Any, condition_q: Any, condition_k: Any) -> Any:
        seen = (segment_q == segment_k) & _KINDS[kind](q, k, condition_q, condition_k)
        return seen if reach is None else seen & (q - k < reach) & (k - q < reach)

    return allowed


def segments_and_conditions(batch: Mapping[str, Any], kind: Kind) -> tuple[Any, Any]:
    segments = _field(batch, "segment_ids", "inputs_segmentation", "attention_mask")
    if kind not in ("prefix", "condition"):
        return segments, segments < 0
    return segments, _field(batch, "condition_mask", "cond_seq_mask") != 0


def attention_mask(
    batch: Mapping[str, Any],
    kind: Kind,
    *,
    window: int | None = None,
    additive: bool = False,
    dtype: Any = None,
    padding_sees_tokens: bool = False,
) -> Any:
    """Boolean ``[rows, query, key]``, True where attention is allowed, in the library and on the device of `batch`.

    Query and key always share a segment, so padding sees only padding; with `padding_sees_tokens` it sees the real
    tokens instead, as in ``format="conditional"``. `window` keeps keys that are fewer than that many places away.
    The `additive` form holds 0 and the lowest value of `dtype`, which defaults to float32.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(ad.pad(ad.Corpus.from_tokens([[7]], conditions=[[5, 6]]), 4), 1)[0]
    >>> attention_mask(batch, "prefix")[0].astype(int).tolist()
    [[1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1]]
    """
    allowed = rule(kind, window)
    segments, conditions = segments_and_conditions(batch, kind)
    library, places = _library(segments), _arange(segments, segments.shape[-1])
    segment_q, segment_k = segments[..., :, None], _on_every_device(segments)[..., None, :]
    condition_q, condition_k = conditions[..., :, None], _on_every_device(conditions)[..., None, :]
    mask = allowed(places[:, None], places[None, :], segment_q, segment_k, condition_q, condition_k)
    if padding_sees_tokens:
        mask = _opened_to_padding(mask, segment_q, segment_k)
    if not additive:
        if dtype is not None:
            raise DataError("dtype applies only to the additive form. Pass additive=True, or leave dtype out.")
        return mask
    dtype = library.float32 if dtype is None else dtype
    return library.where(mask, library.asarray(0, dtype=dtype), library.asarray(library.finfo(dtype).min, dtype=dtype))


def _opened_to_padding(mask: Any, segment_q: Any, segment_k: Any) -> Any:
    real = segment_k != 0
    moved = (segment_q == 0) & real.any(-1)[..., None]  # In a row with no tokens, padding keeps its keys.
    return (mask & ~moved) | (real & moved)


def conditional_square(batch: Mapping[str, np.ndarray]) -> np.ndarray:
    """The "condition" mask with `padding_sees_tokens`, as float32. Like queries see alike, so one stands for a run."""
    segments, conditions = segments_and_conditions(batch, "condition")
    firsts = np.flatnonzero(np.diff(2 * segments + conditions, prepend=-1))
    rows, columns = np.divmod(firsts, segments.shape[1])
    segment_q, condition_q = segments[rows, columns, None], conditions[rows, columns, None]
    seen = rule("condition", None)(0, 0, segment_q, segments[rows], condition_q, conditions[rows])
    keys = _opened_to_padding(seen, segment_q, segments[rows]).astype(np.float32)
    return keys.repeat(np.diff(firsts, append=segments.size), axis=0).reshape(*segments.shape, -1)


def segment_sums(values: Any, batch: Mapping[str, Any], num_segments: int | None = None) -> Any:
    """The sum of `values` over the learned targets of each segment: ``[rows, length]`` to ``[rows, num_segments]``.

    With packed preferences, even columns are chosen and odd ones rejected. Segments that a row lacks give 0.
    Under `jax.jit` the shape must be known, so pass ``rows.stats.max_segments``.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4, 5]]), 6), 1)[0]
    >>> segment_sums(batch["targets"], batch).tolist()
    [[5, 5]]
    """
    segments, library = _field(batch, "segment_ids"), _library(values)
    count = int(segments.max()) if num_segments is None else check_int("num_segments", num_segments)
    learned = segments * (_field(batch, "loss_weights") != 0)
    return library.where(learned[..., None] == _arange(segments, count) + 1, values[..., None], 0).sum(-2)


def _field(batch: Mapping[str, Any], *names: str) -> Any:
    for name in names if isinstance(batch, Mapping) else ():
        if name in batch:
            return batch[name]
    found = f"its fields are {listing(batch)}" if isinstance(batch, Mapping) else f"it is a {type(batch).__name__}"
    raise DataError(f"This batch has no {names[0]}; {found}. Leave format= out, or use a format that keeps it.")


def _is_torch(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _library(array: Any) -> Any:
    return sys.modules["torch"] if _is_torch(array) else array.__array_namespace__()


def _arange(like: Any, count: int) -> Any:
    library = _library(like)
    return library.arange(count, dtype=library.int32, **({"device": like.device} if _is_torch(like) else {}))


def _on_every_device(array: Any) -> Any:
    """On an explicit JAX mesh, an axis that splits the queries can't split the keys as well."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(array, jax.Array):
        return array
    sharding = jax.typeof(array).sharding
    if len(sharding.spec) < array.ndim or sharding.spec[-1] is None:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec(*sharding.spec[:-1])))
