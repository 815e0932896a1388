"""Encode texts so that the spelling of a special token stays text, unless that token is allowed."""

import itertools
import re
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary, proxy

import numpy as np

from agnostic_data.errors import DataError, excerpt
from agnostic_data.store.tokenized import Encoded
from agnostic_data.tokenizers.tokenizer import Tokenizer, encoded_again, texts_with

_MADE: "WeakKeyDictionary[Tokenizer, dict[tuple[str, ...], Allowing]]" = WeakKeyDictionary()


class SpellingSearch:
    """Finds any of some tokens' spellings in a text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # A pattern is many times as quick if all of its alternatives start with one character.
        groups = itertools.groupby(sorted(tokens, reverse=True), lambda token: token[0])
        self._by_first = {first: re.compile("|".join(map(re.escape, group))) for first, group in groups}

    def is_in(self, text: str) -> bool:
        """Whether the text spells any token. Looking for one character is far quicker than any pattern."""
        for first, pattern in self._by_first.items():  # noqa: SIM110 (twice as fast)
            if first in text and pattern.search(text):
                return True
        return False

    def all_in(self, text: str) -> list[str]:
        """Each token that the text spells, once."""
        return list(dict.fromkeys(token for pattern in self._by_first.values() for token in pattern.findall(text)))


def spellable(tokenizer: Tokenizer) -> list[str]:
    """The special tokens that may be meant as text. One that is only white space, such as a newline, is not."""
    return [token for token in tokenizer.special_tokens if token.strip()]


def check_allowed(tokenizer: Tokenizer, allowed: Iterable[str]) -> None:
    for name in allowed:
        if name not in tokenizer.added_tokens:  # An added token that is not special becomes its id in any case.
            raise DataError(
                f"allow_special has {name!r}, which is not a special token of this tokenizer. "
                f"Leave it out. The special tokens are {excerpt(list(tokenizer.special_tokens))}."
            )


class Allowing:
    """Has a tokenizer's `encode`. Only the few texts that spell a token which it would get wrong take the slow way."""

    def __init__(self, tokenizer: Tokenizer, allowed: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        hidden = {token for token in spellable(tokenizer) if token not in allowed}
        self._allowed = tuple(token for token in tokenizer.special_tokens if token not in hidden)
        self._misread = SpellingSearch(hidden if tokenizer.reads_spellings else self._allowed)
        self._hidden_ids = np.array([tokenizer.special_tokens[token] for token in hidden], np.int64)

    def encode(self, texts: Sequence[str]) -> Encoded:
        encoded = self._tokenizer.encode(texts)
        suspects: Iterable[int] = ()
        if self._tokenizer.reads_spellings:  # It is far quicker to search the ids than the texts.
            suspects = texts_with(encoded, self._hidden_ids)
        elif self._allowed and self._misread.is_in("".join(texts)):
            suspects = range(len(texts))
        slow = [number for number in suspects if self._misread.is_in(texts[number])]
        return encoded_again(encoded, texts, slow, lambda some: self._tokenizer.encode_allowing(some, self._allowed))


def allowing(tokenizer: Tokenizer, allowed: tuple[str, ...]) -> Allowing:
    """What encodes texts in which only these special tokens become their ids. It lives as long as the tokenizer."""
    made = _MADE.setdefault(tokenizer, {})
    if allowed not in made:
        made[allowed] = Allowing(proxy(tokenizer), allowed)
    return made[allowed]
