"""Encode each distinct word once, and look it up after that. This serves BERT, T5 and XLM-R.

`tokenizers` takes out the added tokens, normalizes each stretch between them, splits it with the pre-tokenizer, and
gives each split to the model. A text can be cut into *words*, whose ids, one after another, are those of the whole
text, wherever none of these four steps looks across the cut. `find_cuts` says why its cuts are sound.
"""

import functools
import itertools
import re
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from agnostic_data import forks
from agnostic_data.ragged import offsets_of, ranges
from agnostic_data.store.tokenized import Encoded
from agnostic_data.tokenizers.fast_engine import MARK, SpotCheck, Step, prepend_scheme, steps_of
from agnostic_data.tokenizers.tokenizer import Encode, encoded_again, texts_with

_VISIBLE = string.ascii_letters + string.digits + string.punctuation
# These change a character, or one with its marks. None joins an ASCII space or punctuation mark to what is before it.
_LOCAL = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
# Precompiled changes a grapheme at a time. Only these characters, or some of them, make one with a space after them.
_JOINS_NEXT = re.compile("[\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\U00011000-\U00011fff]")
_STRIP_RIGHT = {"type": "Strip", "strip_left": False, "strip_right": True}
_RUN_TO_SPACE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_RUN_TO_MARK = {**_RUN_TO_SPACE, "content": MARK}
_SEPARATOR = "\U0010fffe"  # Unicode keeps this code point free for a program's own use.

_END = b"\xfe"  # A word that ends each text. UTF-8 never has this byte.
# No vocabulary has these ids. They stand for the end of a text, and for a word that the cuts don't cover.
_END_ID, _UNCOVERED_ID = 0xFFFFFFFE, 0xFFFFFFFF

_MEMO_BYTES = 96 << 20  # A memo that grows past this is started afresh.
_FEWEST_CHARACTERS = 1 << 12  # A smaller batch is quicker without the memo.
_LONGEST_MEAN_WORD = 48  # In bytes. Longer words seldom come again, as in text without spaces.
_BATCHES_OF_REST = 8  # After a batch that the memo made no quicker, this many are left to the reference.

# A word's *key* is its bytes, filled up to this width with 0xFF, which UTF-8 never has. So no two words share a key.
_WIDTH = 32
_FILLS = np.triu(np.full((_WIDTH + 1, _WIDTH), 0xFF, np.uint8)).view(np.uint64)  # By a word's length.
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93, 0xA0761D6478BD642F], np.uint64)
_SLOT_BITS = 18
_EFFORT_PER_WORD = 10  # A word that is encoded alone takes as long as this many more bytes would.
_ENTRY_BYTES = 110  # What Python needs for an entry of the dict, beyond its word.


class WordCuts(NamedTuple):
    """How to cut the texts of one tokenizer, and how to encode the words."""

    between: np.ndarray  # bool [256, 256]: whether to cut between these two bytes of UTF-8.
    ignored: bytes  # Whitespace that can be left out where more of it follows.
    covers: Callable[[str], bool]  # If not, a text with this word must be encoded whole.
    encode: Encode  # Gives the ids of words.
    encode_simple: Encode  # Quicker, for words that are visible ASCII after their spaces, and have no added token.
    is_simple: Callable[[bytes], Any]


def find_cuts(
    library: Any, reference: Any, sections: dict[str, Any], encode: Callable[..., Encoded]
) -> WordCuts | None:
    """Cut before each run of spaces, if the pre-tokenizer splits there too. None if such cuts may be unsound.

    `library` is the `tokenizers` module, `reference` its tokenizer, and `sections` those of its `tokenizer.json`.
    `encode` encodes texts with the reference, or with the tokenizer that is its second argument.

    The model sees one split at a time, so any model will do. What is left to show is that the splits are the same.

    - The local normalizers treat the two sides of a cut separately. So does Precompiled, since a grapheme ends there.
    - After them, the right side starts with a space and the left side does not end with one. So a run of spaces, which
      Replace shortens and Strip or an added token's `lstrip` removes, lies in one word.
    - The pre-tokenizer starts a split at that space. Metaspace adds no second mark before it.

    The first two points are checked here for visible ASCII, and by `covers` for each word that has anything else.
    """
    normalizers, splitters = steps_of(sections.get("normalizer")), steps_of(sections.get("pre_tokenizer"))
    added = list(reference.get_added_tokens_decoder().values())
    kinds = [step.get("type") for step in splitters]
    drops_spaces = kinds in (["BertPreTokenizer"], ["WhitespaceSplit"], ["WhitespaceSplit", "Metaspace"])
    if not drops_spaces and not (kinds == ["Metaspace"] and splitters[0].get("split", True)):
        return None
    if kinds[-1] == "Metaspace" and prepend_scheme(splitters[-1]) != "always":
        return None  # "first" would take every word for the start of a text.
    on_runs = [_STRIP_RIGHT, _RUN_TO_SPACE] + ([] if drops_spaces else [_RUN_TO_MARK])
    local = list(normalizers)
    while local and local[-1] in on_runs:
        local.pop()
    by_grapheme = bool(local) and local[0].get("type") == "Precompiled"
    if not all(step.get("type") in _LOCAL for step in local[by_grapheme:]):
        return None
    normalize = _normalizer(library, local)
    if not all(re.fullmatch("[!-~]+", normalize(character)) for character in _VISIBLE) or normalize(" ") != " ":
        return None
    for token in added:
        spelled = token.content + (normalize(token.content) if token.normalized else "")
        if token.single_word or re.search(rf"[\s{MARK}]", spelled) or (token.rstrip and not drops_spaces):
            return None  # The token could depend on what lies across a cut.
    breaks = [normalize(space) for space in ("\t", "\n", "\r", "\r\n")]
    are_spaces = all(re.fullmatch("[ \t\n\r]+" if drops_spaces else " +", text) for text in breaks)
    spaces = " \t\n\r" if are_spaces else " "
    between = np.zeros((256, 256), bool)
    between[:, list(spaces.encode())] = True
    between[list(spaces.encode())] = False
    if kinds == ["BertPreTokenizer"] and all(step["type"] == "BertNormalizer" for step in normalizers):
        # BERT also makes a split of each punctuation mark, and its normalizer leaves those of ASCII as they are.
        # An added token that is matched in normalized text has many spellings, which such a cut might cross.
        may_cross = any(token.normalized and not normalize(token.content).isalnum() for token in added)
        between[0x21:, list(string.punctuation.encode())] = not may_cross
    between[_pairs_in(token.content for token in added)] = False  # So each added token lies in one word.
    any_added = "|".join(re.escape(token.content) for token in added) or "(?!)"
    is_plain, has_added = re.compile(f"[{spaces}!-~]*").fullmatch, re.compile(any_added).search

    def covers(word: str) -> bool:
        if _SEPARATOR in word:
            return False
        if is_plain(word) or (drops_spaces and not by_grapheme):  # A space then stays a space, whatever follows it.
            return True
        if word[-1].isspace() or _JOINS_NEXT.match(word[-1]) or has_added(word):
            return False
        normalized = normalize(word)
        starts_well = word[0] not in spaces or normalized.startswith(" ")
        return starts_well and (drops_spaces or bool(normalized[-1:].strip()))

    simple = f"[{spaces}]*+(?!.*?(?:{any_added}))[!-~]+"
    cuts = WordCuts(
        between, spaces.encode() if drops_spaces else b"", covers, encode, encode, re.compile(simple.encode()).fullmatch
    )
    copy = library.Tokenizer(reference.model)
    # Only the reference can find a token in normalized text. And if the ids have gaps, the separator's may be taken.
    if any(token.normalized for token in added) or copy.id_to_token(copy.get_vocab_size()) is not None:
        return cuts
    copy.normalizer, copy.pre_tokenizer = reference.normalizer, reference.pre_tokenizer
    by_copy = _together(library, copy, encode)

    def encode_words(words: Sequence[str]) -> Encoded:
        with_added = list(itertools.compress(range(len(words)), map(has_added, words)))
        return encoded_again(by_copy(words), words, with_added, encode)

    one_mark = kinds[-1] == "Metaspace" and splitters[-1]["replacement"] == MARK
    one_mark &= drops_spaces or normalizers[len(local) :] == [_RUN_TO_SPACE]
    if not one_mark or normalize(_VISIBLE) != _VISIBLE:
        return cuts._replace(encode=encode_words, encode_simple=by_copy)
    # The steps before the model would only turn the spaces of a simple word into one mark.
    by_model = _together(library, library.Tokenizer(reference.model), encode)
    return cuts._replace(encode=encode_words, encode_simple=lambda words: by_model([MARK + w.lstrip() for w in words]))


def _together(library: Any, stand_in: Any, encode: Callable[..., Encoded]) -> Encode:
    """Encodes words as one text, parted by an added token. That takes half as long as a text for each word."""
    stand_in.add_tokens([library.AddedToken(_SEPARATOR, normalized=False)])
    separator = stand_in.token_to_id(_SEPARATOR)

    def encode_words(words: Sequence[str]) -> Encoded:
        return _parted(encode([_SEPARATOR.join([*words, ""])], stand_in).ids, separator)

    return encode_words


def _parted(ids: np.ndarray, end: int) -> Encoded:
    """The stretches of `ids` that `end` closes."""
    is_end = ids == end
    ends = np.flatnonzero(is_end)
    return Encoded(ids[~is_end], np.append(0, ends - np.arange(len(ends))))


def _normalizer(library: Any, steps: list[Step]) -> Callable[[str], str]:
    """A function that applies these steps. The library reads steps only as part of a tokenizer."""
    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    definition = {"normalizer": {"type": "Sequence", "normalizers": steps}, "model": model}
    return library.Tokenizer.from_buffer(msgspec.json.encode(definition)).normalizer.normalize_str


def _pairs_in(texts: Iterable[str]) -> np.ndarray:
    """bool ``[256, 256]``: whether one byte comes just before the other in any of the texts."""
    data = np.frombuffer(b"\xff".join(map(str.encode, texts)), np.uint8)
    pairs = np.zeros((256, 256), bool)
    pairs[data[:-1], data[1:]] = True
    return pairs


class WordMemo:
    """Remembers the ids of words, and checks itself against the reference. Threads can share it.

    Args:
        cuts: How to cut texts into words, and how to encode those.
        reference: Encodes whole texts with `tokenizers`.
    """

    def __init__(self, cuts: WordCuts, reference: Encode) -> None:
        self._cuts = cuts
        self._reference = reference
        between = cuts.between.copy()
        between[ord(_END)] = between[:, ord(_END)] = True
        self._between = between.T.ravel()  # By a pair of bytes, read as a little-endian number.
        self._table = WordTable(self._cuts)
        self._resting = 0  # How many more batches go to the reference. Only speed depends on it, so it has no lock.
        self.spot_check = SpotCheck(reference, "Word-by-word encoding")

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Encode texts word by word, or leave them to the reference where that is likely to be quicker."""
        if self._resting > 0:
            self._resting -= 1
        elif sum(map(len, texts)) >= _FEWEST_CHARACTERS:
            return self.spot_check.encode(self._encode, texts)
        return self._reference(texts)

    def _encode(self, texts: Sequence[str]) -> Encoded:
        words = self._words(texts)
        if words is None:
            return self._reference(texts)
        # A fork may have caught another thread halfway through a change to the table.
        if self._table.size > _MEMO_BYTES or self._table.generation != forks.generation():
            self._table = WordTable(self._cuts)
        data, starts = words
        ids, effort = self._table.look_up(data, starts)
        encoded = _parted(ids, _END_ID)
        uncovered = texts_with(encoded, np.array([_UNCOVERED_ID]))
        # The work done on new words and on uncovered texts, as a share of what the reference alone would have done.
        if effort / len(data) + len(uncovered) / len(texts) > 0.9:
            self._resting = _BATCHES_OF_REST
        return encoded_again(encoded, texts, uncovered, self._reference)

    def _words(self, texts: Sequence[str]) -> tuple[bytes, np.ndarray] | None:
        """The texts, with `_END` after each, and where their words start. None if they are better left whole."""
        try:
            data = _END.join([*map(str.encode, texts), b""])
        except UnicodeEncodeError:  # The reference reports it.
            return None
        if self._cuts.ignored:
            array = np.frombuffer(data, np.uint8)
            is_space = functools.reduce(np.logical_or, (array == byte for byte in self._cuts.ignored))
            data = array[np.append(~(is_space[:-1] & is_space[1:]), True)].tobytes()
        pairs = np.ndarray(len(data) - 1, "<u2", data, strides=(1,))
        starts = np.flatnonzero(np.append(True, self._between.take(pairs)))
        return (data, starts) if len(starts) * _LONGEST_MEAN_WORD >= len(data) else None


def _encode_words(cuts: WordCuts, words: list[bytes]) -> tuple[list[bytes], Encoded]:
    """The words in another order, and their ids. A word that is not covered gets the one id that stands for that."""
    simple = list(filter(cuts.is_simple, words))
    others = [word.decode() for word in set(words).difference(simple)]
    covered = list(filter(cuts.covers, others))
    uncovered = list(set(others).difference(covered))
    first, second = cuts.encode_simple(list(map(bytes.decode, simple))), cuts.encode(covered)
    ids = np.concatenate([first.ids, second.ids, np.full(len(uncovered), _UNCOVERED_ID, np.uint32)])
    counts = np.concatenate([np.diff(first.offsets), np.diff(second.offsets), np.ones(len(uncovered), np.int64)])
    return [*simple, *map(str.encode, covered + uncovered)], Encoded(ids, offsets_of(counts))


class WordTable:
    """The ids of words, in which numpy looks up a whole batch at once, without the GIL. Threads can share it.

    A word's *place* says where its ids are in one long array: their start in the high 32 bits, their count in the low.
    A dict has every word's place. In front of it are *slots*, each with the latest short word whose key hashed to it.
    """

    def __init__(self, cuts: WordCuts) -> None:
        self._cuts = cuts
        self._lock = forks.Lock()
        self._ids = np.zeros(0, np.uint32)
        self._num_ids = 0
        self._places: dict[bytes, int] = {}
        self._slot_keys = np.zeros((1 << _SLOT_BITS, _WIDTH // 8), np.uint64)
        self._slot_places = np.zeros(1 << _SLOT_BITS, np.int64)
        self.generation = forks.generation()
        self.size = 0  # About how many bytes the words and their ids take.
        self._add([_END], Encoded.of([[_END_ID]]))

    def look_up(self, data: bytes, starts: np.ndarray) -> tuple[np.ndarray, int]:
        """Look up the words of `data`, each of which goes from its start to the next one's.

        Returns:
            Their ids, joined, and about how many bytes of whole text take as long to encode as the new words did.
        """
        lengths = np.diff(starts, append=len(data))
        windows = np.ndarray(len(data), f"V{_WIDTH}", data + bytes(_WIDTH), strides=(1,))
        keys = windows[starts].view(np.uint64).reshape(len(starts), -1)
        keys |= _FILLS.take(lengths, axis=0, mode="clip")
        slots = ((keys @ _MULTIPLIERS) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        with self._lock.here():
            held, places = self._slot_keys.take(slots, axis=0), self._slot_places.take(slots)
        differs = (held != keys).view(np.uint32).ravel()  # The four answers for a key, read as one number.
        missed = np.flatnonzero(np.logical_or(differs, lengths >= _WIDTH))
        bounds = zip(starts[missed].tolist(), (starts[missed] + lengths[missed]).tolist(), strict=True)
        words = [data[start:stop] for start, stop in bounds]
        if new := list(set(words).difference(self._places)):
            self._add(*_encode_words(self._cuts, new))
        places[missed] = list(map(self._places.__getitem__, words))
        short = missed[lengths[missed] < _WIDTH]
        short = short[np.unique(slots[short], return_index=True)[1]]  # One word for each slot.
        with self._lock.here():
            self._slot_keys[slots[short]], self._slot_places[slots[short]] = keys[short], places[short]
        effort = sum(map(len, new)) + _EFFORT_PER_WORD * len(new)
        return self._ids.take(ranges(places >> 32, places & 0xFFFFFFFF)), effort

    def _add(self, words: list[bytes], encoded: Encoded) -> None:
        ids, offsets = encoded
        with self._lock.here():
            start, stop = self._num_ids, self._num_ids + len(ids)
            if stop > len(self._ids):
                self._ids = np.pad(self._ids, (0, stop))
            self._ids[start:stop] = ids
            self._num_ids = stop
            self._places.update(zip(words, ((start + offsets[:-1]) << 32 | np.diff(offsets)).tolist(), strict=True))
            self.size += len(words) * _ENTRY_BYTES + sum(map(len, words)) + 2 * ids.nbytes
