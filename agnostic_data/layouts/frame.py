"""A document as a row sees it: BOS, its prompt (perhaps cut short), the rest, and EOS.

A `Frame` has the special ids, and a `Trim` says what is taken off a prompt and a response before overflow is
considered. A chat's response is its last learned reply here, and its prompt is all that comes before.
"""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, advise, check_choice, check_int
from agnostic_data.ragged import owners
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.tokenized import MAX_ID, PLAIN, PairForm

Auto = bool | Literal["auto"]
Cut = Literal["end", "start"]
_LEAST_PROMPT_SHARE = 16  # However long the response is, its prompt keeps one slot in this many.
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
    pair: PairForm = PairForm()  # A pair gets room for this separator, which a classifier's format puts in.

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


def where(chosen: np.ndarray, starts: np.ndarray | int, stops: np.ndarray | int) -> Intervals:
    """An interval in each document for which `chosen` is true."""
    chosen, starts, stops = np.broadcast_arrays(chosen, starts, stops)
    return Intervals(np.flatnonzero(chosen), starts[chosen], stops[chosen])


def frame_for(
    info: CorpusInfo, bos: Auto, eos: Auto, pad_id: int | None, max_prompt: int | None = None, cut: str = "end"
) -> Frame:
    """Check a layout's options for special tokens, and settle "auto" and the defaults for this corpus."""
    vocabulary, corpus_type = info.vocabulary, info.corpus_type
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
                "max_prompt does nothing to plain text. Leave it out, and choose what happens with "
                f"{advise('overflow=')}."
            )
        if corpus_type.templated and cut == "end":
            raise DataError(
                "max_prompt would cut through the chat template. To keep each prompt's end, pass "
                f"{advise(cut='start')}."
            )
    auto = bos == "auto" and bos_id is not None, eos == "auto" and eos_id is not None
    return Frame(bos_id, eos_id, check_int("pad_id", pad_id, 0, MAX_ID), max_prompt, *auto)


def _special_id(role: str, wanted: Auto, token: int | None, by_default: bool) -> int | None:
    """The id to add as BOS or EOS, or None to add nothing."""
    check_choice(role, wanted, ("auto", True, False))
    if wanted is True and token is None:
        raise DataError(
            f"{advise(f'{role}=True')}, but this corpus has no {role.upper()} id. Pass {advise(f'{role}=False')}, "
            "or use a tokenizer that has one"
            f"{advise(' (from_tokens and open_corpus take it', elsewhere=' (a corpus of token files takes it')} as "
            f"{advise(f'{role}=')})."
        )
    added = by_default if wanted == "auto" else wanted
    return token if added else None


class Framed:
    """Some documents as they are once BOS and EOS are added and their prompts are cut to `max_prompt`.

    Arrays are ``[documents]``. Slots are numbered from a document's BOS, or from its first token if it has no BOS.
    `held` has the `HOLDS_BOS` and `HOLDS_EOS` of all the corpus's documents, if any has one. `kept` has how many
    tokens each prompt keeps, in place of `max_prompt`.
    """

    def __init__(
        self,
        documents: Documents,
        frame: Frame,
        numbers: np.ndarray,
        lengths: np.ndarray,
        held: np.ndarray | None = None,
        kept: np.ndarray | None = None,
    ) -> None:
        self._corpus_type = documents.info.corpus_type
        self.lengths = lengths  # As stored: without the BOS and EOS that are added, and before any cut.
        self.masks = documents.masks(numbers)
        # These three are 0 or 1: how many of each are added, and whether the first stored token is the BOS.
        flags = 0 if held is None else held[numbers]
        self.num_bos, self.num_eos = frame.num_added(flags)
        self.own_bos = flags & HOLDS_BOS
        # A document keeps its first `seam` tokens, and then `cut` tokens are left out. `seam` is None without a cut.
        self.seam: np.ndarray | int | None = None
        self.cut: np.ndarray | int = 0
        self._num_between: np.ndarray | int = 0
        if frame.pair.separator and self.masks is not None:
            self._num_between = len(frame.pair.separator) * ((self.masks.conditions != PLAIN) | (frame.bos is None))
        if self.masks is not None and (kept is not None or frame.max_prompt is not None):
            self.seam = min(frame.max_prompt or 0, documents.num_tokens) + self.own_bos if kept is None else kept
            self.cut = np.maximum(self.masks.conditions - self.seam, 0)

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many slots each document needs. An empty one needs none, since it gets no BOS or EOS."""
        return np.where(
            self.lengths > 0, self.lengths - self.cut + (self.num_bos + self.num_eos + self._num_between), 0
        )

    def runs(
        self, documents: np.ndarray | slice, starts: np.ndarray, stops: np.ndarray, with_eos: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The stored tokens in a range of slots of each document: the first's index, their count, and the first's slot.

        If prompts may be cut, each range gives two runs, since the response is stored beyond the cut tokens.
        `with_eos` counts the EOS that is added as one more token.
        """
        num_bos, cut = _of(self.num_bos, documents), _of(self.cut, documents)
        starts = np.maximum(starts - num_bos, 0)
        stops = np.maximum(np.minimum(stops - num_bos, self.lengths[documents] - cut + with_eos), starts)
        if self.seam is None:
            return starts, stops - starts, starts + num_bos
        seams = np.clip(_of(self.seam, documents), starts, stops)
        prompts, responses = (starts, seams - starts, starts + num_bos), (seams + cut, stops - seams, seams + num_bos)
        tokens, counts, slots = (np.stack(both, axis=1).reshape(-1) for both in zip(prompts, responses, strict=True))
        return tokens, counts, slots

    def _slots(self, tokens: np.ndarray, documents: np.ndarray | slice) -> np.ndarray:
        """The slots of the stored tokens at these indices. A token that was cut gets the first slot after the cut."""
        if self.seam is not None:
            tokens = tokens - np.clip(tokens - _of(self.seam, documents), 0, _of(self.cut, documents))
        return tokens + _of(self.num_bos, documents)

    def slots_of(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots of a range of each document's stored tokens. They are empty if the whole range was cut."""
        return self._slots(starts, slice(None)), self._slots(np.minimum(stops, self.lengths), slice(None))

    def prompt_lengths(self) -> np.ndarray:
        """How many stored tokens come before each document's response."""
        masks = self.masks
        assert masks is not None
        prompts = np.maximum(masks.conditions, 0)
        if self._corpus_type.sides == 1:
            has_span = masks.span_counts > 0
            last_spans = np.cumsum(masks.span_counts)[has_span] - 1
            prompts[has_span] = np.maximum(prompts[has_span], masks.spans[last_spans, 0])
        return prompts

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
        num_learned_eos = 0 if self._corpus_type.kind == "prompt" else _of(self.num_eos, documents)
        return Intervals(
            documents,
            np.where(is_plain, 0, self._slots(starts, documents)),
            self._slots(stops, documents) + num_learned_eos * reaches_end,
        )


def _of(values: np.ndarray | int, documents: np.ndarray | slice) -> np.ndarray | int:
    """Some documents' values, where a single number stands for all."""
    return values[documents] if isinstance(values, np.ndarray) else values


class Trim(NamedTuple):
    """How documents are shortened. Saved state holds the first three values, unless all are the defaults."""

    cut: Cut | Literal["longest"] = "end"  # "longest" is for a classifier's pairs, whose longer text loses its end.
    max_response: int | None = None
    num_described: int = 0  # What saved state has for `num_protected`. For a stream, it is 1 only if BOS is id 0.
    num_protected: int = 0  # How many of a prompt's first tokens are never cut: 1 if a template writes BOS there.

    def framed(
        self,
        documents: Documents,
        frame: Frame,
        numbers: np.ndarray,
        lengths: np.ndarray,
        length: int,
        packed: bool,
        held: np.ndarray | None = None,
    ) -> Framed:
        """These documents, with their prompts cut for rows of this `length`."""
        framed = Framed(documents, frame, numbers, lengths, held)
        if self.cut == "end":
            return framed
        if self.cut == "longest":  # This gives what the tokenizers library calls "longest_first".
            firsts = framed.prompt_lengths()
            seconds, room = lengths - firsts, length - (framed.sizes - lengths)
            kept = np.minimum(firsts, np.maximum(room - seconds, (room + (firsts > seconds)) // 2).clip(0))
            return Framed(documents, frame, numbers, lengths, held, kept)
        sides = [framed]
        if documents.info.corpus_type.sides == 2:  # Both sides of a preference must be left with the same prompt.
            others = numbers ^ 1
            sides.append(Framed(documents, frame, others, documents.locate(others)[1], held))
        own_prompts = [side.prompt_lengths() for side in sides]
        prompts = np.minimum.reduce(own_prompts)  # What one side's prompt has beyond this counts with its response.
        responses = [
            own - prompts + np.minimum(side.lengths - own + side.num_eos, self.max_response or length)
            for side, own in zip(sides, own_prompts, strict=True)
        ]
        copies = len(sides) if packed else 1  # How many times a row holds the prompt.
        # The prompt gets the slots that the responses leave, but no fewer than `least`.
        taken = np.add.reduce(responses) if packed else np.maximum.reduce(responses)
        least = max(length // copies // _LEAST_PROMPT_SHARE, self.num_protected + 1)
        kept = np.maximum((length - taken) // copies - framed.num_bos, least + framed.own_bos)
        if frame.max_prompt is not None:
            most = max(min(frame.max_prompt, documents.num_tokens), self.num_protected)
            kept = np.minimum(kept, most + framed.own_bos)
        framed.seam, framed.cut = self.num_protected + framed.own_bos, np.maximum(prompts - kept, 0)
        return framed

    def sizes(self, framed: Framed) -> np.ndarray:
        """How many slots each document needs once its response is capped."""
        if self.max_response is None:
            return framed.sizes
        assert framed.masks is not None
        response_starts = framed.prompt_lengths() - framed.cut + framed.num_bos
        capped = np.minimum(framed.sizes, response_starts + self.max_response)
        return np.where(framed.masks.conditions == PLAIN, framed.sizes, capped)


NO_TRIM = Trim()
UNSEEN = -1  # In place of a stream's first id.


def trim_for(info: CorpusInfo, cut: Cut, max_response: int | None, first_token: Callable[[], int | None]) -> Trim:
    """Check a layout's `cut` and `max_response` for this corpus.

    `first_token` gives the corpus's first id. It is called only to learn whether a chat template writes BOS.
    A stream gives `UNSEEN`, and is taken to start with BOS, as every chat then does.
    """
    check_choice("cut", cut, ("end", "start"))
    kind = info.corpus_type.kind
    if cut == "start" and kind == "text":
        raise DataError(
            f"{advise(cut='start')} shortens prompts, and plain text has none. Leave it out, and use "
            f"{advise('overflow=')}."
        )
    if max_response is not None:
        max_response = check_int("max_response", max_response, 1, 2**31 - 1)
        if kind in ("text", "prompt"):
            raise DataError("max_response caps responses, and this corpus has none. Leave it out.")
    has_own_bos = info.corpus_type.templated and info.vocabulary.adds_bos
    if cut != "start" or not has_own_bos or (first := first_token()) is None:
        return Trim(cut, max_response)
    bos = info.vocabulary.special.bos
    return Trim(cut, max_response, int(max(first, 0) == bos), int(first in (bos, UNSEEN)))


def first_token(documents: Documents) -> int | None:
    """The first id of the first document, or None if that is empty."""
    addresses, lengths = documents.locate(np.array([0]))
    return int(documents.read(int(addresses[0]), 1)[0]) if lengths[0] else None
