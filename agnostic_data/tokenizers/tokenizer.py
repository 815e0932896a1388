"""The interface that every kind of tokenizer implements, and the helpers that several kinds share."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of
from agnostic_data.store.tokenized import ROLES, Definition, Encoded, PairForm, Vocabulary

SPLITS_SPECIAL = "splits_special"  # Among the roles, this says that text never becomes a special token.
# An *alias* is a private-use character that stands for a special token in a rendered chat. The special tokens that the
# template writes become aliases, which tells them apart from the same text inside a message.
FIRST_ALIAS = 0x100000
LAST_ALIAS = 0x10FFFD
RARE_CHARACTERS = ("\U00013000", "\U00012000")  # A hieroglyph and a cuneiform sign.

Encode = Callable[[Sequence[str]], Encoded]


class Tokenizer(ABC):
    """Turns text into ids and back, whichever library does the work.

    It never adds BOS or EOS, since layouts do that. It never changes the user's object that it was made from.
    """

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._newlines: dict[int, int] = {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the definition, for cache keys."""
        return digest(self.definition.kind, self.definition.data, self.definition.roles)

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """The number of ids, and which of them are special."""

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Encoded:
        """The ids of each text, with no special tokens added."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """The text of one token in UTF-8. It may be only part of a character."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def newlines_in(self, token: int) -> int:
        """How many newlines the text of a token has."""
        if token not in self._newlines:
            self._newlines[token] = self.token_bytes(token).count(b"\n")
        return self._newlines[token]

    @cached_property
    def unknown(self) -> int | None:
        """The id that stands for unknown text. Configs can't be trusted: GPT-2's names one that it never uses."""
        try:
            ids, other_ids = self.encode(RARE_CHARACTERS).split()
        except DataError:  # It has no such token, and fails on unknown text.
            return None
        is_one = len(ids) and np.array_equal(ids, other_ids) and self.token_bytes(int(ids[-1])).strip(b" ")
        return int(ids[-1]) if is_one else None

    @property
    def closes_texts(self) -> bool:
        """Whether the tokenizer, left to itself, would put a special token after a text, as T5's and BERT's do."""
        return False

    @cached_property
    def invents_spaces(self) -> bool:
        """Whether two texts that are encoded apart get a space between them, though one text would keep its spacing."""
        try:
            return not self.closes_texts and self.decode(self.encode(["a\n", "b"]).ids.tolist()).endswith("a\n b")
        except DataError:
            return False

    def pair_form(self, eos: int) -> PairForm:
        """What goes between the two texts of a pair. Only a tokenizer.json says; else it is `eos`."""
        return PairForm((eos,), (0, 0, 1))

    def warm_up(self) -> None:
        """Load whatever `encode` will need."""
        self.encode(["a"])

    def chat_template(self, with_tools: bool = False) -> str | None:
        """The Jinja source of the template for chats with tools or without. None if there is no template."""
        return None

    @cached_property
    def template_variables(self) -> dict[str, str]:
        """The text of each special token that a chat template can name, as in ``{{ sep_token }}``."""
        by_role = {
            f"{role}_token": self.token_bytes(token).decode(errors="replace")
            for role in ROLES
            if (token := getattr(self.vocabulary.special, role)) is not None
        }
        variables = {name: text for name, text in {**by_role, **self.definition.names}.items() if text is not None}
        if "eos_token" in by_role:  # Replies need an end, even if no config names one.
            variables.setdefault("eos_token", by_role["eos_token"])
        return variables

    @property
    @abstractmethod
    def special_tokens(self) -> dict[str, int]:
        """The id of each special token, by its text. In a chat, only the template may produce these ids."""

    @cached_property
    def aliases(self) -> dict[int, str]:
        """The alias of each special token, by its id."""
        return {token: chr(alias) for alias, token in enumerate(self.special_tokens.values(), FIRST_ALIAS)}

    @property
    def added_tokens(self) -> list[str]:
        """The text of each token that was added on top of the trained vocabulary, whether special or not."""
        return list(self.special_tokens)

    @property
    def reads_spellings(self) -> bool:
        """Whether `encode` turns the spelling of a special token into that token."""
        return True

    def encode_allowing(self, texts: Sequence[str], allowed: tuple[str, ...]) -> Encoded:
        """The ids of texts in which only these special tokens become their ids."""
        pattern = "|".join(map(re.escape, sorted(allowed, reverse=True))) or "(?!)"
        documents: list[list[int]] = []
        for text in texts:
            ids: list[int] = []
            documents.append(ids)
            for number, stretch in enumerate(re.split(f"({pattern})", text)):
                if stretch:
                    is_token = number % 2
                    ids += (
                        [self.special_tokens[stretch]] if is_token else self.encode_between_specials(stretch, not ids)
                    )
        return Encoded.of(documents)

    def encode_ordinary(self, text: str) -> Sequence[int]:
        """Encode a text, treating anything in it that spells a special token as ordinary text."""
        return self.encode([text]).ids.tolist()

    def encode_between_specials(self, text: str, is_first: bool) -> Sequence[int]:
        """Encode a stretch of a chat that has no special token. Unless it `is_first`, one stands just before it."""
        return self.encode_ordinary(text)

    def encode_aliased(self, text: str, places: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """Encode a rendered chat, in which only aliases become special tokens, and find characters among its tokens.

        Args:
            text: The chat, with aliases where the template wrote special tokens.
            places: Indices into `text`, such as where each reply starts and ends.

        Returns:
            The ids, and two counts for each of `places`: the tokens that end at or before it, and the tokens that
            start before it. They differ where a token lies across it.
        """
        real_ids = {alias: token for token, alias in self.aliases.items()}

        def encode(prefix: str) -> list[int]:
            ids: list[int] = []
            for is_alias, characters in itertools.groupby(prefix, real_ids.__contains__):
                if is_alias:
                    ids += [real_ids[alias] for alias in characters]
                else:
                    ids += self.encode_between_specials("".join(characters), is_first=not ids)
            return ids

        # Not every library says where its tokens lie. So encode the text up to each place, and compare the ids.
        ids = encode(text)
        counts = []
        for place in places:
            prefix_ids = encode(text[:place])
            num_ended = len(os.path.commonprefix([prefix_ids, ids]))
            on_boundary = num_ended == len(prefix_ids)
            num_started = num_ended if on_boundary else min(len(prefix_ids), len(ids))
            counts.append((num_ended, num_started))
        return ids, counts

    @property
    def token_sizes(self) -> np.ndarray | None:
        """``[vocabulary.size]``: each token's length in bytes. None unless tokens spell a normalized text exactly."""
        return None

    @property
    def has_normalizer(self) -> bool:
        """Whether some texts are changed before they are encoded. It matters only where there are `token_sizes`."""
        return False

    def is_normalized(self, text: str) -> bool:
        """Whether the normalizer surely leaves this text as it is. If not, `token_sizes` don't hold for it."""
        return True


def texts_with(encoded: Encoded, tokens: np.ndarray) -> list[int]:
    """The numbers of the texts that have any of these ids.

    >>> texts_with(Encoded.of([[1, 2], [], [3], [2, 2]]), np.array([2, 9]))
    [0, 3]
    """
    ids, offsets = encoded
    # Special ids mostly lie beyond all others, so the extremes rule them out.
    if len(ids) and len(tokens):
        tokens = tokens[tokens <= ids.max()]
    if len(ids) and len(tokens):
        tokens = tokens[ids.min() <= tokens]
    if not len(ids) or not len(tokens):
        return []
    return np.unique(offsets.searchsorted(np.flatnonzero(np.isin(ids, tokens)), "right") - 1).tolist()


def encoded_again(encoded: Encoded, texts: Sequence[str], numbers: list[int], encode: Encode) -> Encoded:
    """The ids of `texts`, with `encode` having the last word on those with these numbers, which ascend."""
    if not numbers:
        return encoded
    again = encode([texts[number] for number in numbers])
    counts = np.diff(encoded.offsets)
    counts[numbers] = np.diff(again.offsets)
    pieces, start = [], 0
    for number, ids in zip(numbers, again.split(), strict=True):
        pieces += [encoded.ids[start : encoded.offsets[number]], ids]
        start = encoded.offsets[number + 1]
    return Encoded(np.concatenate([*pieces, encoded.ids[start:]]), offsets_of(counts))


def spelled_bytes(spelling: str) -> bytes:
    """The text of a token that is spelled as SentencePiece does it, with U+2581 for a space and <0x41> for a byte."""
    if len(spelling) == 6 and spelling.startswith("<0x") and spelling.endswith(">"):
        return bytes.fromhex(spelling[3:5])
    return spelling.replace("\u2581", " ").encode()


def names_of(live: Any) -> dict[str, str | None]:
    """The `Definition.names` of a transformers tokenizer."""
    named = {name: text for name, text in live.special_tokens_map.items() if isinstance(text, str)}
    return {**dict.fromkeys(f"{role}_token" for role in ROLES), **named}


def named_templates(template: Any) -> dict[str, str]:
    """Chat templates by name. transformers keeps one template as a string, and several as a list or a dict."""
    if isinstance(template, str):
        return {"default": template}
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return dict(template or {})


def choose_template(templates: dict[str, str], with_tools: bool) -> str | None:
    """The template named "tool_use" for a chat with tools, if there is one, and otherwise the default."""
    if with_tools and templates.get("tool_use"):
        return templates["tool_use"]
    return templates.get("default")
