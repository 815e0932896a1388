"""A document as a row sees it: BOS, its prompt (perhaps cut short), the rest, and EOS."""

import sys
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, check_choice, check_int
from agnostic_data.ragged import owners
from agnostic_data.store.documents import Table
from agnostic_data.store.tokenized import MAX_ID, PLAIN

Auto = bool | Literal["auto"]
HOLDS_BOS, HOLDS_EOS = 1, 2  # The bits that say which special tokens a document holds already.


class Frame(NamedTuple):
    """The ids that a layout puts around each document. Saved state holds these field names, so they can't change."""

    bos: int | None
    eos: int | None
    pad: int
    max_prompt: int | None = None  # How many of a prompt's tokens are kept.
    # Whether each is added only to the documents that lack it. Saved state leaves these two out.
    auto_bos: bool = False
    auto_eos: bool = False

    @property
    def num_bos(self) -> int:
        """How many slots come before a document's own tokens: 0 or 1."""
        return int(self.bos is not None)

    @property
    def num_eos(self) -> int:
        """How many slots come after a document's own tokens: 0 or 1."""
        return int(self.eos is not None)

    def num_added(self, flags: np.ndarray | int) -> tuple[np.ndarray | int, np.ndarray | int]:
        """How many BOS and how many EOS go to documents that have these `HOLDS_BOS` and `HOLDS_EOS`."""
        return self.num_bos - (flags & HOLDS_BOS), self.num_eos - flags // HOLDS_EOS


class Intervals(NamedTuple):
    """Half-open intervals, as three arrays ``[intervals]``. `owners` has the document or sequence that each lies in."""

    owners: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def nonempty(self) -> "Intervals":
        kept = self.stops > self.starts
        return self if kept.all() else Intervals(self.owners[kept], self.starts[kept], self.stops[kept])


def frame_for(
    table: Table, bos: Auto, eos: Auto, pad_id: int | None, max_prompt: int | None = None, cut: str = "end"
) -> Frame:
    """Check a layout's options for special tokens, and settle "auto" and the defaults for this corpus."""
    vocabulary = table.parts.vocabulary
    corpus_type = table.parts.corpus_type
    special = vocabulary.special
    plain = not corpus_type.templated  # A chat template writes its own special tokens.
    bos_id = _special_id("bos", bos, special.bos, by_default=plain and vocabulary.adds_bos)
    eos_id = _special_id("eos", eos, special.eos, by_default=plain and corpus_type.kind != "prompt")
    if pad_id is None:
        pad_id = next(token for token in (special.pad, special.eos, 0) if token is not None)
    if max_prompt is not None:
        max_prompt = check_int("max_prompt", max_prompt, 0, sys.maxsize)
        if corpus_type.kind == "text":
            raise DataError(
                "max_prompt does nothing to plain text. Leave it out, and choose what happens with overflow=."
            )
        if corpus_type.templated and cut == "end":
            raise DataError(
                'max_prompt would cut through the chat template. To keep each prompt\'s end, pass cut="start".'
            )
    auto = bos == "auto" and bos_id is not None, eos == "auto" and eos_id is not None
    return Frame(bos_id, eos_id, check_int("pad_id", pad_id, 0, MAX_ID), max_prompt, *auto)


def _special_id(role: str, wanted: Auto, token: int | None, by_default: bool) -> int | None:
    """The id to add as BOS or EOS, or None to add nothing."""
    check_choice(role, wanted, ("auto", True, False))
    if wanted is True and token is None:
        raise DataError(
            f"{role}=True, but this corpus has no {role.upper()} id. Pass {role}=False, or use a tokenizer that "
            f"has one (from_tokens and open_corpus take it as {role}=)."
        )
    added = by_default if wanted == "auto" else wanted
    return token if added else None


class Framed:
    """Some documents as they are once BOS and EOS are added and their prompts are cut to `max_prompt`.

    Arrays are ``[documents]``. Slots are numbered from a document's BOS, or from its first token if it has no BOS.
    `held` has the `HOLDS_BOS` and `HOLDS_EOS` of all the table's documents, if any has one.
    """

    def __init__(
        self, table: Table, frame: Frame, documents: np.ndarray, lengths: np.ndarray, held: np.ndarray | None = None
    ) -> None:
        self._table = table
        self.lengths = lengths  # As stored: without the BOS and EOS that are added, and before any cut.
        self.masks = table.masks(documents)
        # These three are 0 or 1: how many of each are added, and whether the first stored token is the BOS.
        flags = 0 if held is None else held[documents]
        self.num_bos, self.num_eos = frame.num_added(flags)
        self.own_bos = flags & HOLDS_BOS
        # A document keeps its first `seam` tokens, and then `cut` tokens are left out. `seam` is None without a cut.
        self.seam: np.ndarray | int | None = None
        self.cut: np.ndarray | int = 0
        if frame.max_prompt is not None and self.masks is not None:
            self.seam = min(frame.max_prompt, table.num_tokens) + self.own_bos
            self.cut = np.maximum(self.masks.conditions - self.seam, 0)

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many slots each document needs. An empty one needs none, since it gets no BOS or EOS."""
        return np.where(self.lengths > 0, self.lengths - self.cut + (self.num_bos + self.num_eos), 0)

    def _slots(self, tokens: np.ndarray, documents: np.ndarray | slice) -> np.ndarray:
        """The slots of the stored tokens at these indices. A token that was cut gets the first slot after the cut."""
        if self.seam is not None:
            tokens = tokens - np.clip(tokens - _of(self.seam, documents), 0, _of(self.cut, documents))
        return tokens + _of(self.num_bos, documents)

    def slots_of(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots of a range of each document's stored tokens. They are empty if the whole range was cut."""
        return self._slots(starts, slice(None)), self._slots(np.minimum(stops, self.lengths), slice(None))

    def condition_stops(self) -> np.ndarray:
        """The slot at which each document's condition ends. It is 0 for plain text."""
        if self.masks is None:
            return np.zeros_like(self.lengths)
        return np.where(self.masks.conditions == PLAIN, 0, self._slots(self.masks.conditions, slice(None)))

    def learned(self) -> Intervals:
        """The learned spans, as slots of their documents. EOS is learned if the token before it is."""
        masks = self.masks
        if masks is None:
            return Intervals(np.arange(len(self.lengths)), np.zeros_like(self.lengths), self.sizes)
        documents = owners(masks.span_counts)
        starts, stops = masks.spans.T
        is_plain = masks.conditions[documents] == PLAIN  # Plain text is learned from its first slot, BOS included.
        reaches_end = stops == self.lengths[documents]
        num_learned_eos = 0 if self._table.parts.corpus_type.kind == "prompt" else _of(self.num_eos, documents)
        return Intervals(
            documents,
            np.where(is_plain, 0, self._slots(starts, documents)),
            self._slots(stops, documents) + num_learned_eos * reaches_end,
        )


def _of(values: np.ndarray | int, documents: np.ndarray | slice) -> np.ndarray | int:
    """Some documents' values, where a single number stands for all."""
    return values[documents] if isinstance(values, np.ndarray) else values
