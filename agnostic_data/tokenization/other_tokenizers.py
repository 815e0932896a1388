"""Tokenizers that have no `tokenizer.json`: bytes, SentencePiece, tiktoken and those written in Python."""

import base64
import contextlib
import inspect
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from agnostic_data.errors import DataError, require
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of
from agnostic_data.tokenization.fast_engine import PROBES
from agnostic_data.tokenization.huggingface import piece_bytes
from agnostic_data.tokenization.tokenizer import ROLES, Definition, Encoded, Special, Tokenizer, Vocabulary


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8."""

    _SPECIAL = ("<eos>", "<bos>", "<pad>", "<mask>")

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(260, Special(eos=256, bos=257, pad=258, mask=259))

    @property
    def special_tokens(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self._SPECIAL, 256)}

    def encode(self, texts: Sequence[str]) -> Encoded:
        encoded = [text.encode() for text in texts]
        return Encoded(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded))))

    def token_bytes(self, token: int) -> bytes:
        return bytes([token]) if token < 256 else "".join(self._SPECIAL[token - 256 : token - 255]).encode()

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")


class SentencePieceTokenizer(Tokenizer):
    @cached_property
    def _model(self) -> Any:
        try:
            return require("sentencepiece", "sentencepiece").SentencePieceProcessor(model_proto=self.definition.data)
        except RuntimeError:
            raise DataError(
                "The tokenizer is neither a tokenizer.json nor a SentencePiece model. Check the path."
            ) from None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        ids = {role: getattr(self._model, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
        special = Special(**{role: token for role, token in ids.items() if token >= 0})
        return Vocabulary(len(self._model), special, adds_bos=bool(self.definition.roles.get("adds_bos")))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        controls = filter(self._model.is_control, range(len(self._model)))
        return {self._model.id_to_piece(token): token for token in controls}

    def encode(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of(self._model.encode(list(texts)))

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))

    def token_bytes(self, token: int) -> bytes:
        return piece_bytes(self._model.id_to_piece(token))


class TiktokenTokenizer(Tokenizer):
    @staticmethod
    def define(encoding: Any) -> Definition:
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
        return Vocabulary(self._encoding.max_token_value + 1, Special(eos=self.special_tokens.get("<|endoftext|>")))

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


class PythonTokenizer(Tokenizer):
    """A slow or custom transformers tokenizer. A store keeps only its vocabulary, since code is never stored."""

    def __init__(self, definition: Definition, live: Any = None) -> None:
        super().__init__(definition)
        self.live = live

    @classmethod
    def of(cls, live: Any) -> "PythonTokenizer":
        plain, framed = live.encode("a", add_special_tokens=False), live.encode("a", add_special_tokens=True)
        roles = {role: getattr(live, f"{role}_token_id", None) for role in ROLES}
        if adds_bos := framed[:1] != plain[:1] and len(framed) > len(plain):
            roles["bos"] = framed[0]
        if roles["eos"] is None and framed[-1:] != plain[-1:]:
            roles["eos"] = framed[-1]
        data = {
            "vocab": live.get_vocab(),
            "special": {text: live.convert_tokens_to_ids(text) for text in live.all_special_tokens},
            "adds_bos": adds_bos,
            "behaviour": _behaviour(live),
        }
        known = {role: token for role, token in roles.items() if token is not None}
        return cls(Definition("python", json.dumps(data, sort_keys=True).encode(), known), live)

    @cached_property
    def _data(self) -> dict[str, Any]:
        return json.loads(self.definition.data)

    @cached_property
    def _pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._data["vocab"].items()}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        special = Special(**{role: int(token) for role, token in self.definition.roles.items()})
        return Vocabulary(max(self._pieces) + 1, special, self._data["adds_bos"])

    @property
    def special_tokens(self) -> dict[str, int]:
        return self._data["special"]

    def chat_template(self, with_tools: bool = False) -> str | None:
        templates = named_templates(getattr(self.live, "chat_template", None))
        return (with_tools and templates.get("tool_use")) or templates.get("default")

    def encode(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of([self.live.encode(text, add_special_tokens=False, verbose=False) for text in texts])

    def encode_ordinary(self, text: str) -> Sequence[int]:
        return self.live.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        if self.live is not None:
            return self.live.decode(ids)
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        return piece_bytes(self._pieces.get(token, ""))


def named_templates(template: Any) -> dict[str, str]:
    """transformers keeps one chat template as a string, and several as a list or a dict."""
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return {"default": template} if isinstance(template, str) else dict(template or {})


def _behaviour(live: Any) -> str:
    """A hash of all that can be seen of a tokenizer written in Python: its code, its settings and some answers."""
    facts: list[Any] = [[live.encode(probe, add_special_tokens=False) for probe in PROBES]]
    for kind in type(live).__mro__:
        facts.append(kind.__qualname__)
        if not kind.__module__.startswith(("transformers.", "builtins")):
            with contextlib.suppress(OSError, TypeError):
                facts.append(inspect.getsource(kind))
    for name, value in sorted(vars(live).items()):
        if hasattr(value, "serialized_model_proto"):
            facts.append(digest(value.serialized_model_proto()))
        elif hasattr(value, "to_str"):
            facts.append(value.to_str())
        elif not any(word in name for word in ("cache", "path", "file", "init_kwargs", "warnings")):
            with contextlib.suppress(TypeError, ValueError):
                facts.append(json.dumps([name, list(value.items()) if isinstance(value, dict) else value]))
    return digest(facts)
