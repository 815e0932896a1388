"""Encode a long document in *passages*, and get the same ids as if it were encoded whole.

Encoding a text whole takes 150 to 200 times its size in memory. But simply cutting it, even at newlines, changes the
ids of most tokenizers. So each passage is encoded together with its *context*, the characters just before it. The
context's ids are checked against the end of the previous passage, and then dropped.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from agnostic_data.errors import DataError, RecordError, advise
from agnostic_data.store.tokenized import Encoded
from agnostic_data.tokenizers.tokenizer import encoded_again

# These four count characters.
PASSAGE = 1 << 14
CONTEXT = 256
LONG = 1 << 17  # Shorter texts are encoded whole.
LONGEST_PASSAGE = 1 << 24  # A longer stretch with no safe cut is refused, since it would take gigabytes.

_PASSAGES_AT_ONCE = 32
# Where to try a cut, best first: between two words, at the end of a word, between any two different characters.
_SEAMS = [re.compile(pattern, re.DOTALL) for pattern in (r"\w(?= \w)", r"\w(?=\W)", r"(.)(?!\1)")]
_TRIES_PER_SEAM = 4


class Encodes(Protocol):
    """A tokenizer, or what stands in for one."""

    def encode(self, texts: Sequence[str]) -> Encoded: ...


class _Cut(NamedTuple):
    """The start of a passage."""

    at: int  # The index of its first character.
    context_ids: np.ndarray  # The ids of its context, encoded alone.


def encode_long(tokenizer: Encodes, chunks: Iterable[str]) -> Iterator[tuple[np.ndarray, str]]:
    """Yield the ids and the text of each passage of one document, whose text comes in `chunks` of any length."""
    text = ""  # What has not been yielded yet, after its context.
    start = _Cut(0, np.zeros(0, np.uint32))
    window = PASSAGE * _PASSAGES_AT_ONCE
    enough = window
    for chunk in chunks:
        for at in range(0, len(chunk), window):
            text += chunk[at : at + window]
            if len(text) < enough:
                continue
            cuts, ids = _encode_passages(tokenizer, text, start, is_last=False)
            # More text may follow the last passage, so it is kept, and encoded again in the next round.
            yield from _with_texts(text, cuts, ids[:-1])
            last_cut = cuts[-1]
            kept_from = _context_start(last_cut.at)
            text = text[kept_from:]
            start = _Cut(last_cut.at - kept_from, last_cut.context_ids)
            # If no safe cut was found, wait until the text has doubled, so that it is not encoded over and over.
            enough = max(window, min(2 * len(text), LONGEST_PASSAGE + window))
    cuts, ids = _encode_passages(tokenizer, text, start, is_last=True)
    yield from _with_texts(text, cuts, ids)


def check_cuts(tokenizer: Encodes, text: str) -> None:
    """Refuse a text that `encode_long` would refuse for lack of cuts, while its record can still be skipped."""
    at = 0
    while len(text) - at > LONGEST_PASSAGE:
        cuts = _find_cuts(tokenizer, text[at : at + LONGEST_PASSAGE + PASSAGE], 0)
        if not cuts:
            raise _no_safe_cut(text, at)
        at += cuts[-1].at


def _no_safe_cut(text: str, at: int) -> RecordError:
    sample = text[at + LONGEST_PASSAGE // 2 :][:20]
    return RecordError(
        f"this text goes on for over {LONGEST_PASSAGE:,} characters like {sample!r}, with no place where the "
        "tokenizer can cut it safely. Encoding that would take gigabytes. Split it into shorter documents."
    )


def _context_start(at: int) -> int:
    return max(at - CONTEXT, 0)


def _stops(text: str, cuts: list[_Cut]) -> list[int]:
    """Where each passage ends."""
    return [*(cut.at for cut in cuts[1:]), len(text)]


def _with_texts(text: str, cuts: list[_Cut], ids: list[np.ndarray]) -> Iterator[tuple[np.ndarray, str]]:
    """Pair the ids of the first ``len(ids)`` passages with their texts."""
    for passage_ids, cut, stop in zip(ids, cuts, _stops(text, cuts), strict=False):
        yield passage_ids, text[cut.at : stop]


def _find_cuts(tokenizer: Encodes, text: str, start: int) -> list[_Cut]:
    """Look for a safe cut about every `PASSAGE` characters.

    A cut is safe if the text after it does not change the ids before it. Each round tries one candidate for every
    goal that still needs a cut, in one call to the tokenizer. A goal that runs out of candidates gets no cut.
    """
    goals = range(start + PASSAGE, len(text) - PASSAGE, PASSAGE)
    candidates = {goal: _candidates(text, goal) for goal in goals}
    cuts = []
    while tries := _next_tries(candidates):
        probes = []
        for at in tries.values():
            left = _context_start(at)
            probes += [text[left:at], text[left : at + CONTEXT], text[left + 1 : at]]
        ids = tokenizer.encode(probes).split()
        for number, (goal, at) in enumerate(tries.items()):
            context, across_cut, shifted_context = ids[3 * number : 3 * number + 3]
            # In repeating text, such as "ababab", the tokens depend on where the repeats began, which may be before
            # the context. Starting the context one character later shows whether that is so.
            if len(context) > 1 and _starts_with(across_cut, context) and _ends_alike(context, shifted_context):
                cuts.append(_Cut(at, context))
                del candidates[goal]
    return sorted(cuts, key=lambda cut: cut.at)


def _candidates(text: str, start: int) -> Iterator[int]:
    """Where to try a cut within half a passage after `start`, best first."""
    for seam in _SEAMS:
        at = start
        for _ in range(_TRIES_PER_SEAM):
            match = seam.search(text, at, start + PASSAGE // 2)
            if not match:
                break
            yield match.end()
            at = match.end() + 1


def _next_tries(candidates: dict[int, Iterator[int]]) -> dict[int, int]:
    """Take the next candidate of each goal that has one left."""
    return {goal: at for goal, remaining in candidates.items() if (at := next(remaining, None)) is not None}


def _encode_passages(tokenizer: Encodes, text: str, start: _Cut, is_last: bool) -> tuple[list[_Cut], list[np.ndarray]]:
    """Cut the text after `start` into passages. Returns the cut at which each starts, and its ids.

    If the ids on the two sides of a cut turn out not to match, that cut is given up and the text is encoded again.
    Unless the text `is_last`, one with no cut gets no ids yet.
    """
    cuts = [start, *_find_cuts(tokenizer, text, start.at)]
    while True:
        for cut, stop in zip(cuts, _stops(text, cuts), strict=True):
            if stop - cut.at > LONGEST_PASSAGE:
                raise _no_safe_cut(text, cut.at)
        if len(cuts) == 1 and not is_last:
            return cuts, []
        texts = [text[_context_start(cut.at) : stop] for cut, stop in zip(cuts, _stops(text, cuts), strict=True)]
        encoded = tokenizer.encode(texts).split()
        if not _starts_with(encoded[0], start.context_ids):  # What came before this cut has been yielded already.
            raise DataError(
                f"The ids near {text[start.at : start.at + 40]!r} depend on text that is far away, so this document "
                f"can't be encoded in pieces. Split it. In a text file, {advise('ad.Text', per='paragraph')} does."
            )
        confirmed = [
            cut
            for cut, before, after in zip(cuts[1:], encoded, encoded[1:], strict=False)
            if _starts_with(after, cut.context_ids) and _ends_alike(cut.context_ids, before)
        ]
        if len(confirmed) == len(cuts) - 1:
            return cuts, [ids[len(cut.context_ids) :] for cut, ids in zip(cuts, encoded, strict=True)]
        cuts = [start, *confirmed]


def _starts_with(ids: np.ndarray, prefix: np.ndarray) -> bool:
    return ids[: len(prefix)].tolist() == prefix.tolist()


def _ends_alike(context_ids: np.ndarray, other: np.ndarray) -> bool:
    """Whether both end with the same few ids. A context may start inside a word, so its first ids can differ."""
    count = min(len(context_ids) // 2, 8)
    return context_ids[-count:].tolist() == other[-count:].tolist()


def encode_texts(tokenizer: Encodes, texts: Sequence[str]) -> Encoded:
    """Like `tokenizer.encode`, in bounded memory however long a text is."""
    if max(map(len, texts), default=0) <= LONG:
        return tokenizer.encode(texts)
    long = [number for number, text in enumerate(texts) if len(text) > LONG]

    def in_passages(texts: Sequence[str]) -> Encoded:
        return Encoded.of([np.concatenate([ids for ids, _ in encode_long(tokenizer, [text])]) for text in texts])

    short = tokenizer.encode([text if len(text) <= LONG else "" for text in texts])
    return encoded_again(short, texts, long, in_passages)
