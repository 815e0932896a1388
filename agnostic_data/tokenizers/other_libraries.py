"""Tokenizers that run on the `sentencepiece` and `tiktoken` libraries."""

import base64
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from agnostic_data.errors import DataError, require
from agnostic_data.store.tokenized import Definition, Encoded, Special, Vocabulary
from agnostic_data.tokenizers.tokenizer import Tokenizer, spelled_bytes

# A model file is a protocol buffer, in which later fields win. These bytes set normalizer_spec.add_dummy_prefix to 0.
_NO_PREFIX = b"\x1a\x02\x18\x00"


class SentencePieceTokenizer(Tokenizer):
    """Runs the `sentencepiece` library. The definition's data is the model file, which is parsed on first use."""

    @cached_property
    def _model(self) -> Any:
        return _parse(self.definition.data)

    @cached_property
    def _model_without_prefix(self) -> Any:
        """A copy that puts no space in front of a text."""
        return _parse(self.definition.data + _NO_PREFIX)

    @cached_property
    def _keeps_spaces(self) -> bool:
        """True of models such as Llama's. Those such as T5's see only words, and mark the start of each."""
        return self._model.normalize("a  b") != self._model.normalize("a b")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        ids = {role: getattr(self._model, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
        special = Special(**{role: token for role, token in ids.items() if token >= 0})  # -1 means none.
        return Vocabulary(len(self._model), special, adds_bos=bool(self.definition.roles.get("adds_bos")))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        controls = filter(self._model.is_control, range(len(self._model)))
        return {self._model.id_to_piece(token): token for token in controls}

    @property
    def reads_spellings(self) -> bool:
        return False

    def encode(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of(self._model.encode(list(texts)))

    def encode_between_specials(self, text: str, is_first: bool) -> Sequence[int]:
        """As in transformers, a space is put only in front of the whole chat, and only if it has none."""
        if self._keeps_spaces and (not is_first or text.startswith(" ")):
            return self._model_without_prefix.encode(text)
        return self._model.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def token_bytes(self, token: int) -> bytes:
        return spelled_bytes(self._model.id_to_piece(token))


def _parse(data: bytes) -> Any:
    try:
        return require("sentencepiece", "sentencepiece").SentencePieceProcessor(model_proto=data)
    except RuntimeError:
        raise DataError(
            "The tokenizer is neither a tokenizer.json nor a SentencePiece model. Check the path."
        ) from None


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
