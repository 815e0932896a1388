"""Tokenizers made from a `tiktoken.Encoding`."""

import base64
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from agnostic_data.errors import require
from agnostic_data.store.tokenized import Definition, Encoded, Special, Vocabulary
from agnostic_data.tokenizers.tokenizer import Tokenizer


class TiktokenTokenizer(Tokenizer):
    """Runs the `tiktoken` library. The definition's data is JSON with the pattern, ranks and special tokens."""

    @staticmethod
    def define(encoding: Any) -> Definition:
        """The definition of a `tiktoken.Encoding`, from which an equal encoding can be built with no download."""
        ranks = {base64.b64encode(token).decode(): rank for token, rank in encoding._mergeable_ranks.items()}
        data = {"pattern": encoding._pat_str, "ranks": ranks, "special": encoding._special_tokens}
        return Definition("tiktoken", json.dumps(data, sort_keys=True).encode())

    @cached_property
    def _data(self) -> dict[str, Any]:
        return json.loads(self.definition.data)

    @cached_property
    def _encoding(self) -> Any:
        ranks = {base64.b64decode(token): rank for token, rank in self._data["ranks"].items()}
        return require("tiktoken", "tiktoken").Encoding(
            "stored", pat_str=self._data["pattern"], mergeable_ranks=ranks, special_tokens=self.special_tokens
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        special = Special(eos=self.special_tokens.get("<|endoftext|>"))
        return Vocabulary(self._encoding.max_token_value + 1, special)

    @property
    def special_tokens(self) -> dict[str, int]:
        return self._data["special"]

    def encode(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of([self._encoding.encode(text, allowed_special="all") for text in texts])

    def encode_ordinary(self, text: str) -> Sequence[int]:
        return self._encoding.encode_ordinary(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return self._encoding.decode_single_token_bytes(token)
