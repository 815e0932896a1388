"""T5's span corruption, and UL2's mixture of several settings of it."""

import bisect
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.adapting import MAX_ID, Batch, DataError, Random, RowFacts, check_int, check_number

_IGNORED = -100
_ROW_FIELDS = ("input_ids", "targets", "loss_weights", "segment_ids", "positions", "condition_mask")


class _Counts(NamedTuple):
    """What each row has, ``[rows]``. These follow from its setting and size, wherever its spans fall."""

    clean: np.ndarray
    noise: np.ndarray
    spans: np.ndarray
    inputs: np.ndarray
    labels: np.ndarray


class SpanCorruption:
    """T5's noise, for `blocks`. The batch becomes a model's `input_ids`, `attention_mask` and `labels`.

    In the inputs, a sentinel stands for each span. The labels are each sentinel and its span. Both end with EOS.
    Spans keep clear of the corpus's special tokens, unless a row's spans don't fit between them. Extras stay
    lined up with the inputs, where a sentinel has the value of its span's first token.

    Args:
        sentinel_ids: The sentinels, in the order of use. T5's are ``range(32099, 31999, -1)``. Nothing checks that
            your text lacks them.
        eos_id: The id that ends the inputs and the labels.
        density: The share of a row's tokens that are in spans.
        mean_span: The mean length of a span. None gives one span at the row's end, as for a prefix LM.
        settings: Dicts, of which each row draws one by its `weight`. Each may have its own `density` and `mean_span`,
            and a `mode_id` that starts the inputs. Every batch is as wide as the widest of them needs.

    >>> import agnostic_data as ad
    >>> rows = ad.blocks(ad.Corpus.from_tokens([[5, 6, 7, 8, 9]]), 4)
    >>> batch = ad.Batches(rows, 1, transform=SpanCorruption([99], 1, density=0.5))[0]
    >>> batch["input_ids"].tolist(), batch["labels"].tolist()
    ([[5, 6, 99, 1]], [[99, 7, 8, 1]])
    """

    adds = ("attention_mask", "labels")
    model_arguments = True  # The batch needs no format.

    def __init__(
        self,
        sentinel_ids: Sequence[int],
        eos_id: int,
        density: float = 0.15,
        mean_span: float | None = 3,
        *,
        settings: Sequence[Mapping[str, int | float | None]] | None = None,
    ) -> None:
        if not isinstance(sentinel_ids, Iterable):
            raise DataError(f"sentinel_ids is {sentinel_ids!r}. Pass a list of ids.")
        sentinels = [check_int("An id in sentinel_ids", token, 0, MAX_ID) for token in sentinel_ids]
        self._eos_id = check_int("eos_id", eos_id, 0, MAX_ID)
        settings = [{}] if settings is None else settings
        if not isinstance(settings, Sequence) or not settings or not all(isinstance(s, Mapping) for s in settings):
            raise DataError(f'settings is {settings!r:.60}. Pass a list of dicts, such as [{{"density": 0.5}}].')
        defaults = {"weight": 1, "density": density, "mean_span": mean_span, "mode_id": None}
        checked = [_checked_setting(setting, defaults) for setting in settings]
        weights, self._densities, self._mean_spans, self._mode_ids = map(np.array, zip(*checked, strict=True))
        if not weights.any():
            raise DataError("Every weight in settings is 0. Raise one.")
        if len(set(sentinels) - {self._eos_id, *self._mode_ids.tolist()}) < len(sentinels):
            raise DataError("sentinel_ids repeats an id, or holds eos_id or a mode_id. Give each sentinel its own id.")
        self._sentinels = np.array(sentinels, np.int32)
        self._thresholds = weights.cumsum()[:-1] / weights.sum()
        self._special_ids = {self._eos_id}
        self._pad_id = self._eos_id

    def raw_length(self, input_length: int) -> int:
        """The length to give `blocks`: that of the longest row whose inputs fit in `input_length` tokens.

        Args:
            input_length: The width that `input_ids` should have.

        >>> SpanCorruption(range(32099, 31999, -1), 1).raw_length(512)
        568
        """
        input_length = check_int("input_length", input_length, int(self._counts_of_settings(2).inputs.max()), MAX_ID)
        return bisect.bisect(range(2**40), input_length, key=lambda n: self._counts_of_settings(n).inputs.max()) - 1

    def check(self, rows: RowFacts) -> "SpanCorruption":
        """Refuse rows that can't be served, and return a copy that knows their special ids.

        Args:
            rows: What `Batches` knows of its rows.
        """
        if rows.layout != "blocks" or rows.packed:
            raise DataError("SpanCorruption needs rows of one unbroken text. Use ad.blocks, and leave isolate out.")
        if rows.conditioned:
            raise DataError("SpanCorruption would corrupt these documents' conditions. Tokenize them as ad.Text.")
        if rows.length < 2:
            raise DataError("SpanCorruption needs a clean token and a corrupted one in each row. Raise length.")
        self._most_spans(rows.length)
        special = rows.special
        knowing = copy.copy(self)
        own = {token for token in (special.bos, special.eos, special.pad) if token is not None}
        knowing._special_ids = self._special_ids | own
        knowing._pad_id = self._eos_id if special.pad is None else special.pad
        if shared := knowing._special_ids.intersection(self._sentinels.tolist()):
            raise DataError(f"sentinel_ids has {min(shared)}, which is the corpus's BOS, EOS or padding. Leave it out.")
        return knowing

    def num_targets(self, batch: Batch, random: Random) -> int:
        """How many labels are learned. It reads no tokens.

        Args:
            batch: The rows, before the noise.
            random: Their random numbers.
        """
        return int(self._counts(*self._settings_and_sizes(batch, random)).labels.sum())

    def __call__(self, batch: Batch, random: Random) -> Batch:
        if "noise_mask" in batch:
            raise DataError("SpanCorruption needs clean tokens, and an earlier transform added noise. Keep only one.")
        if taken := next((name for name in ("attention_mask", "labels") if name in batch), None):
            raise DataError(f"SpanCorruption makes {taken!r}, and the batch has a field of that name. Rename that one.")
        ids = batch["input_ids"]
        num_rows, length = ids.shape
        settings, sizes = self._settings_and_sizes(batch, random)
        counts = self._counts(settings, sizes)

        # These have an entry for each span of the batch: its row, its number in that row, and where it lies.
        is_span = np.arange(self._most_spans(length)) < counts.spans[:, None]
        rows, numbers = is_span.nonzero()
        draws = np.concatenate([random.uniform(name, is_span.shape) for name in ("clean runs", "noise runs")])
        edges = _run_edges(np.concatenate([counts.clean, counts.noise]), np.tile(counts.spans, 2), draws)
        noise_before = edges[num_rows:, :-1][is_span]
        lengths = edges[num_rows:, 1:][is_span] - noise_before
        starts = edges[:num_rows, 1:][is_span] + noise_before
        avoided = np.logical_or.reduce([ids == token for token in self._special_ids]) & (batch["segment_ids"] > 0)
        avoided[np.isinf(self._mean_spans[settings])] = False  # A prefix LM's span stays at the row's end.
        starts = _clear_of(avoided, sizes, rows, starts, lengths)

        # Each noise token's index in the flattened batch. Those tokens then leave the inputs, and become the labels.
        noise_before_in_batch = lengths.cumsum() - lengths
        noise_cells = (rows * length + starts - noise_before_in_batch).repeat(lengths) + np.arange(lengths.sum())
        is_kept = batch["segment_ids"] > 0
        is_kept.put(noise_cells, False)
        is_kept[rows, starts] = True  # A sentinel takes the place of each span's first token.
        marked = ids.copy()
        marked[rows, starts] = sentinels = self._sentinels[numbers]

        widest = self._counts_of_settings(length)
        # A row of the inputs is its mode id if it has one, the kept tokens, EOS and padding.
        has_mode = self._mode_ids[settings] >= 0
        attention_mask = np.arange(widest.inputs.max()) < counts.inputs[:, None]
        is_text = attention_mask.copy()
        is_text[has_mode, 0] = is_text[np.arange(num_rows), counts.inputs - 1] = False

        def as_inputs(field: np.ndarray, elsewhere: int) -> np.ndarray:
            moved = np.full(is_text.shape, elsewhere, field.dtype)
            moved[is_text] = field[is_kept]
            return moved

        inputs = as_inputs(marked, self._pad_id)
        inputs[has_mode, 0] = self._mode_ids[settings[has_mode]]
        inputs[np.arange(num_rows), counts.inputs - 1] = self._eos_id

        # A row of the labels is each sentinel followed by its span, and then EOS.
        labels = np.full((num_rows, widest.labels.max()), _IGNORED, np.int64)
        is_noise = np.arange(labels.shape[1]) < counts.labels[:, None] - 1
        is_noise[rows, noise_before + numbers] = False
        labels[is_noise] = ids.take(noise_cells)
        labels[rows, noise_before + numbers] = sentinels
        labels[counts.spans > 0, counts.labels[counts.spans > 0] - 1] = self._eos_id

        # An extra with a value for each token moves with the inputs.
        extras = {name: batch[name] for name in batch if name not in _ROW_FIELDS}
        for name, extra in extras.items():
            if np.shape(extra) == ids.shape:
                extras[name] = as_inputs(extra, -1 if name in ("document", "source") else 0)
        return {"input_ids": inputs, "attention_mask": attention_mask.astype(np.int32), "labels": labels, **extras}

    def _settings_and_sizes(self, batch: Batch, random: Random) -> tuple[np.ndarray, np.ndarray]:
        sizes = (batch["segment_ids"] > 0).sum(axis=1, dtype=np.int32).astype(np.int64)
        return self._thresholds.searchsorted(random.uniform("span setting", len(sizes)), "right"), sizes

    def _counts(self, settings: np.ndarray, sizes: np.ndarray) -> _Counts:
        """A row of fewer than two tokens has no span, and so no labels."""
        noise = np.rint(sizes * self._densities[settings]).astype(np.int64)
        noise = np.minimum(np.maximum(noise, 1), np.maximum(sizes - 1, 0))
        clean = sizes - noise
        spans = np.rint(noise / self._mean_spans[settings]).astype(np.int64)
        spans = np.minimum(np.maximum(spans, 1), np.minimum(noise, clean))
        inputs = (self._mode_ids[settings] >= 0) + clean + spans + 1
        return _Counts(clean, noise, spans, inputs, noise + spans + (spans > 0))

    def _counts_of_settings(self, length: int) -> _Counts:
        """The counts of a full row under each setting. No shorter row has more of anything."""
        return self._counts(np.arange(len(self._densities)), np.array(length))

    def _most_spans(self, length: int) -> int:
        most = int(self._counts_of_settings(length).spans.max())
        if most > len(self._sentinels):
            raise DataError(
                f"A row of {length:,} tokens has up to {most:,} spans, and sentinel_ids has {len(self._sentinels):,}. "
                "Add sentinels, raise mean_span, or lower length."
            )
        return most


def _checked_setting(setting: Mapping[str, Any], defaults: dict[str, Any]) -> tuple[float, float, float, int]:
    """The weight, density, mean span (infinite for a prefix LM) and mode id (-1 for none)."""
    for key in setting:
        if key not in defaults:
            raise DataError(f"A key in settings is {key!r}. Pass one of {', '.join(map(repr, defaults))}.")
    weight, density, mean_span, mode_id = {**defaults, **setting}.values()
    if check_number("density", density, maximum=1) in (0, 1):
        raise DataError(f"density is {density!r}. Pass a number above 0 and below 1.")
    if mean_span is not None and check_number("mean_span", mean_span) < 1:
        raise DataError(f"mean_span is {mean_span!r}. Pass a number of at least 1.")
    mode_id = -1 if mode_id is None else check_int("mode_id", mode_id, 0, MAX_ID)
    return check_number("weight", weight), float(density), float(mean_span or np.inf), mode_id


def _run_edges(totals: np.ndarray, counts: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Cut each total uniformly into its count of runs. A row of the result is 0, the cuts, and then the total.

    This is Floyd's sampling, which needs one draw for each cut and not one for each token.
    """
    steps = np.arange(draws.shape[1])[:, None]
    highest = np.minimum(totals - counts + 1 + steps, totals)
    cuts = np.where(steps < counts - 1, 1 + (draws.T * highest).astype(np.int64), totals)
    firsts = np.arange(len(totals)) * (totals.max() + 1)  # Each row has its own stretch of `taken`.
    taken = np.zeros(firsts[-1] + totals[-1] + 1, bool)
    cuts += firsts
    for cut, instead in zip(cuts, highest + firsts, strict=True):
        np.putmask(cut, taken[cut], instead)
        taken[cut] = True
    return np.column_stack([np.zeros_like(totals), np.sort((cuts - firsts).T)])


def _clear_of(
    avoided: np.ndarray, sizes: np.ndarray, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """The spans' starts, moved off the avoided tokens. A row whose spans don't fit between those is left as it was."""
    # To move all spans at once, put the rows on one number line, 2**34 apart. Spans of different rows never meet.
    avoided_rows, columns = np.divmod(np.flatnonzero(avoided), avoided.shape[1])
    obstacles = np.concatenate([[-(2**62)], (avoided_rows << 34) + columns, [2**62]])
    origins = rows << 34
    stops = np.minimum(_pushed_right(origins + starts, lengths, obstacles) + lengths, origins + sizes[rows])
    # Spans that went past their row's end are pushed back left: negate the places, and push right again.
    moved = -_pushed_right(-stops[::-1], lengths[::-1], -1 - obstacles[::-1])[::-1] - lengths - origins
    fits = np.ones(len(sizes), bool)
    fits[rows[moved < 0]] = False
    return np.where(fits[rows], moved, starts)


def _pushed_right(starts: np.ndarray, lengths: np.ndarray, obstacles: np.ndarray) -> np.ndarray:
    """Move spans as little as it takes for none to cover an obstacle or touch the span before it."""
    room_before = (lengths + 1).cumsum() - lengths
    while True:
        starts = np.maximum.accumulate(starts - room_before) + room_before
        nearest = obstacles[obstacles.searchsorted(starts + lengths) - 1]
        if (nearest < starts).all():
            return starts
        starts = np.maximum(starts, nearest + 1)
