"""Tokenizers whose ids come from Python code, which no file can define."""

import contextlib
import inspect
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from agnostic_data.hashing import digest
from agnostic_data.store.tokenized import ROLES, Definition, Encoded, Special, Vocabulary
from agnostic_data.tokenizers.fast_engine import PROBES
from agnostic_data.tokenizers.tokenizer import Tokenizer, choose_template, named_templates, names_of, spelled_bytes

# Attributes with these words in their names differ from run to run, or between machines, while the ids do not.
_INCIDENTAL = ("cache", "path", "file", "init_kwargs", "warnings")


class PythonTokenizer(Tokenizer):
    """A slow or custom transformers tokenizer.

    `live` is the transformers object. Code is never stored, so a tokenizer that is loaded from a store has only the
    vocabulary, and its `live` is None. It can decode, but not encode.
    """

    def __init__(self, definition: Definition, live: Any = None) -> None:
        super().__init__(definition)
        self.live = live

    @classmethod
    def of(cls, live: Any) -> "PythonTokenizer":
        """Wrap a transformers tokenizer. The ids that it puts around a text tell us its BOS and EOS."""
        plain = live.encode("a", add_special_tokens=False)
        framed = live.encode("a", add_special_tokens=True)
        roles = {role: getattr(live, f"{role}_token_id", None) for role in ROLES}
        adds_bos = framed[:1] != plain[:1] and len(framed) > len(plain)
        if adds_bos:
            roles["bos"] = framed[0]
        if roles["eos"] is None and framed[-1:] != plain[-1:]:
            roles["eos"] = framed[-1]
        data = {
            "vocab": live.get_vocab(),
            "special": {text: live.convert_tokens_to_ids(text) for text in live.all_special_tokens},
            "adds_bos": adds_bos,
            "behaviour": _behaviour_hash(live),
        }
        known_roles = {role: token for role, token in roles.items() if token is not None}
        return cls(Definition("python", json.dumps(data, sort_keys=True).encode(), known_roles, names_of(live)), live)

    @cached_property
    def _data(self) -> dict[str, Any]:
        return json.loads(self.definition.data)

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self._data["vocab"].items()}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        special = Special(**{role: int(token) for role, token in self.definition.roles.items()})
        return Vocabulary(max(self._spellings) + 1, special, self._data["adds_bos"])

    @property
    def special_tokens(self) -> dict[str, int]:
        return self._data["special"]

    @property
    def closes_texts(self) -> bool:
        return bool(self.live.encode("a")[-1:] != self.live.encode("a", add_special_tokens=False)[-1:])

    def chat_template(self, with_tools: bool = False) -> str | None:
        templates = named_templates(getattr(self.live, "chat_template", None))
        return choose_template(templates, with_tools)

    def encode(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of([self.live.encode(text, add_special_tokens=False, verbose=False) for text in texts])

    def encode_ordinary(self, text: str) -> Sequence[int]:
        return self.live.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return super().decode(ids) if self.live is None else self.live.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return spelled_bytes(self._spellings.get(token, ""))


def _behaviour_hash(live: Any) -> str:
    """A hash that changes when the tokenizer is edited, so that the cache does not serve its old ids.

    It covers the ids of some sample texts, the source of the classes that are not transformers' own, and the settings.
    """
    facts: list[Any] = [[live.encode(probe, add_special_tokens=False) for probe in PROBES]]
    for cls in type(live).__mro__:
        facts.append(cls.__qualname__)
        if not cls.__module__.startswith(("transformers.", "builtins")):
            with contextlib.suppress(OSError, TypeError):
                facts.append(inspect.getsource(cls))
    for name, value in sorted(vars(live).items()):
        if hasattr(value, "serialized_model_proto"):
            facts.append(digest(value.serialized_model_proto()))
        elif hasattr(value, "to_str"):
            facts.append(value.to_str())
        elif not any(word in name for word in _INCIDENTAL):
            with contextlib.suppress(TypeError, ValueError):  # Leave out what JSON can't hold.
                setting = list(value.items()) if isinstance(value, dict) else value
                facts.append(json.dumps([name, setting]))
    return digest(facts)
