"""What tokens spell, and the pattern that a text leaves in it however it was tokenized.

A *spelling* is the bytes of some tokens, joined. It is kept as a Latin-1 string, with a character for each byte, since
Python joins strings several times as fast as bytes. What a tokenizer loses, such as case, is learned by trying it on
short texts, so the same code serves every kind.
"""

import re
import weakref
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from agnostic_data.errors import DataError, excerpt
from agnostic_data.tokenizers.python_tokenizer import PythonTokenizer
from agnostic_data.tokenizers.tokenizer import RARE_CHARACTERS, Tokenizer

# UTF-8 never has these two bytes, so they are free to mean something else.
BORDER = "\xfe"  # Stands between documents.
_UNSURE = "\xff"  # The tokenizer may have added or removed spaces here.
_SPACES = " \t\r\n"
_BLANKS = _SPACES + _UNSURE
_UNSURE_GAP = f"(?: ?{_UNSURE}[ {_UNSURE}]{{0,2}})"
_WORD_EDGE = f"[{_BLANKS}{BORDER}]"
_MOST_BYTES_FOR_A_BYTE = 16  # The most that one byte of a text can match, with the unsure gaps beside it.
_RARE_CHARACTER = RARE_CHARACTERS[0]
_WORDS = ("a", "the", "etnhsrdaoi")  # The last takes several tokens in any vocabulary.
# Spaces, and the marks with which some vocabularies say where a word goes on or ends.
_WORD_MARKS = re.compile(f"^##(?=.)|(?<=.)@@$|</w>$|[{_SPACES}]")
_KNOWN: "weakref.WeakKeyDictionary[Tokenizer, Spellings]" = weakref.WeakKeyDictionary()


class Spellings:
    """The spelling of each token, and what the tokenizer loses of a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.border = tokenizer.vocabulary.size or 0  # One more id, to put between documents.
        self._table = np.array([*(_spelling(tokenizer, token) for token in range(self.border)), BORDER], object)
        self.unknown = tokenizer.unknown

        def tried(text: str) -> str:
            return self.of(tokenizer.encode([text]).ids)

        # WordPiece gives up on a whole word for one unknown character. BPE and Unigram lose that character alone.
        self.hides_words = self.unknown is not None and tried(f"a{_RARE_CHARACTER}") == tried(_RARE_CHARACTER)
        self.keeps_spaces = tried(" a  a\r\n\ta ").endswith(" a  a\r\n\ta ")
        self.ignores_spaces = any(
            self.of(ids).strip(" ").lower() != word and self.unknown not in ids.tolist()
            for word, ids in zip(_WORDS, tokenizer.encode(_WORDS).split(), strict=True)
        )
        self._mark_added_tokens(tokenizer, lowers=tried("A") == tried("a"), parts_words="a," not in tried("a,"))
        if self.ignores_spaces:  # These tokens don't show which spaces were in the text.
            self._table[:] = [_WORD_MARKS.sub("", spelling) for spelling in self._table]
        self.sizes = np.fromiter(map(len, self._table), np.int64)

    def of(self, ids: np.ndarray) -> str:
        """The spelling of some ids."""
        return "".join(self._table.take(ids).tolist())

    def _mark_added_tokens(self, tokenizer: Tokenizer, lowers: bool, parts_words: bool) -> None:
        """Mark the added tokens that swallow the spaces beside them, or cause new ones.

        They also escape the normalizer, while a part of one, in the text that is sought, does not.
        """
        for text in tokenizer.added_tokens:
            probes = [f"a{text}a", f"a {text} a"]
            encoded = tokenizer.encode(probes).split()
            spelled = [self.of(ids).lstrip(" ") for ids in encoded]
            if spelled == [_as_spelling(probe) for probe in probes] and not (lowers or parts_words):
                continue
            own = _as_spelling(text.lower() if lowers else text)
            parts = re.findall(r"[A-Za-z0-9]+|.", own, re.DOTALL) if parts_words else [own]
            for token in {*encoded[1].tolist(), tokenizer.special_tokens.get(text)} - {None}:
                if self._table[token] == _as_spelling(text):
                    self._table[token] = _UNSURE + _UNSURE.join(parts) + _UNSURE


class Sought:
    """A text to search for, as a pattern over spellings."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        if isinstance(tokenizer, PythonTokenizer) and tokenizer.live is None:
            raise DataError(
                "find must encode the text, but this corpus's tokenizer is Python code, which a store does not keep. "
                "Call ad.tokenize with the tokenizer, and search the corpus that it returns."
            )
        if tokenizer not in _KNOWN:
            _KNOWN[tokenizer] = Spellings(tokenizer)
        self.spellings = spellings = _KNOWN[tokenizer]
        # Tokenizers add and remove spaces at the ends of a text, so the ends are not left to them.
        core = text.strip(_SPACES)
        before, after = text.split(core, 1) if core else (text, "")
        ids = tokenizer.encode([core]).ids
        self._spelling = spellings.of(ids).strip(_BLANKS)
        self._starts_word = self._ends_word = False
        if spellings.keeps_spaces and not spellings.ignores_spaces:
            self._spelling = before + self._spelling + after
        elif not spellings.ignores_spaces:
            self._starts_word, self._ends_word = bool(before), bool(after)
        if not self._spelling:
            raise DataError(f"find: the tokenizer keeps nothing of {excerpt(text)}. Search for some words beside it.")
        self.reach = (len(self._spelling) + 2) * _MOST_BYTES_FOR_A_BYTE  # No match needs more bytes than this.
        if spellings.unknown in ids.tolist():
            raise DataError(
                f"find: the tokenizer does not know all of {excerpt(text)}, so the tokens can't show where it is. "
                "Search for some words beside it."
            )
        if not self._is_found_in(tokenizer, [f"a{text}a", f"a {text} a"]):
            raise DataError(
                f"find: the tokenizer changes {excerpt(text)} by what stands beside it, so a match could be missed. "
                "Search for whole words."
            )

    def pattern_for(self, spelling: str) -> re.Pattern[str]:
        """The pattern to search this spelling with. Most have no unsure spaces, and take a much quicker one."""
        return self._tolerant if _UNSURE in spelling else self._plain

    def _is_found_in(self, tokenizer: Tokenizer, texts: Sequence[str]) -> bool:
        known = (ids for ids in tokenizer.encode(texts).split() if self.spellings.unknown not in ids.tolist())
        spellings = (BORDER + self.spellings.of(ids) + BORDER for ids in known)
        return all(self.pattern_for(spelling).search(spelling) for spelling in spellings)

    @cached_property
    def _plain(self) -> re.Pattern[str]:
        return self._compiled("")

    @cached_property
    def _tolerant(self) -> re.Pattern[str]:
        return self._compiled(_UNSURE_GAP)

    def _compiled(self, gap: str) -> re.Pattern[str]:
        """The pattern in which `gap` may stand between any two bytes, or in place of any spaces."""
        pattern = [f"(?<={_WORD_EDGE})"] if self._starts_word else []
        for number, (blanks, byte) in enumerate(re.findall(f"({_any_blank()}*)(.?)", self._spelling, re.DOTALL)):
            if _UNSURE in blanks:
                pattern.append(f"{_any_blank()}{{0,{len(blanks) + 4}}}")
            elif not gap:
                pattern.append(blanks)
            elif blanks:
                pattern.append(f"(?:{gap}?{blanks}{gap}?|{gap})")
            elif number and byte:
                pattern.append(f"{gap}?")
            pattern.append(re.escape(byte))
        return re.compile("".join(pattern) + (f"(?={_WORD_EDGE})" if self._ends_word else ""))


@cache
def _any_blank() -> str:
    """A pattern for one space or unsure gap. An added token may swallow any of Unicode's spaces, up to U+3000."""
    spaces = [_as_spelling(space) for space in map(chr, range(0x3001)) if space.isspace()]
    return f"(?:{'|'.join([*spaces, _UNSURE])})"


def _as_spelling(text: str) -> str:
    return text.encode().decode("latin-1")


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    try:
        return tokenizer.token_bytes(token).decode("latin-1")
    except KeyError:  # tiktoken's ids have gaps.
        return ""
