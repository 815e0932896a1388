"""Encode with fastokens, which is faster than `tokenizers` but does not always give the same ids.

`tokenizers` is the *reference*. fastokens is used only for the kinds of tokenizer that it is known to get right, and
only for as long as spot checks agree with the reference.
"""

import functools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np

from agnostic_data import forks
from agnostic_data.store.tokenized import Encoded
from agnostic_data.tokenizers.case_folding import disputed_by_case
from agnostic_data.tokenizers.spot_checks import PROBES, Encode, SpotCheck

# fastokens remembers every word that it has seen, with no limit. So it is loaded afresh after this much text.
_CHARACTERS_PER_LOAD = 640 << 20
# Does the work of two steps, a cut at every digit and then GPT-2's pattern, and is four times as fast as they are.
_DIGITS_THEN_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
# Regex engines disagree on which of these characters are letters or spaces. U+180E was once a space, and new versions
# of Unicode add scripts in these ranges.
_DISPUTED = "\u180e\U00010000-\U0001cfff\U0001e000-\U0001efff"


class _Model(msgspec.Struct):
    """The settings of a model, without the cost of parsing its vocabulary."""

    merges: msgspec.Raw = msgspec.Raw()
    vocab: msgspec.Raw = msgspec.Raw()
    dropout: float | None = None
    byte_fallback: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class FastEngine:
    """A fastokens tokenizer that checks itself against the reference. Get one from `load`.

    Args:
        engine: The fastokens tokenizer.
        reload: Loads another like it.
        reference: Encodes texts with `tokenizers`.
        disputed: Finds the characters that send a text to the reference. None if there are none.
    """

    def __init__(
        self, engine: Any, reload: Callable[[], Any], reference: Encode, disputed: re.Pattern[str] | None
    ) -> None:
        self._engine = engine
        self._reload = reload
        self._characters = 0  # Since the engine was loaded.
        self._loading = forks.Lock()
        self._reference = reference
        self._disputed = disputed
        self.spot_check = SpotCheck(reference, "fastokens")

    @classmethod
    def load(cls, tokenizer_json: bytes, reference: Encode) -> "FastEngine | None":
        """Load a definition. None if fastokens is missing, is not known to be safe for it, or fails the probes."""
        sections: dict[str, Any] = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
        steps = _safe_steps(sections)
        if steps is None:
            return None
        by_case = [disputed_by_case(step["pattern"].get("Regex", "")) for step in steps[:-1]]
        if None in by_case:
            return None
        disputed = re.compile(f"[{_DISPUTED}{''.join(filter(None, by_case))}]") if by_case else None
        pre_tokenizer = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
        definition = msgspec.json.encode({**sections, "post_processor": None, "pre_tokenizer": pre_tokenizer})
        added = [token["content"] for token in msgspec.json.decode(sections.get("added_tokens", b"[]"))]
        probes = [*PROBES, *(f"{token}a {token} {token}{token}\n b{token}" for token in added)]
        try:
            import fastokens

            load = functools.partial(fastokens.Tokenizer.from_json_str, definition.decode())
            with ThreadPoolExecutor(1) as pool:  # fastokens loads without the GIL, so the reference can load meanwhile.
                loading = pool.submit(load)
                expected = reference(probes)
                engine = cls(loading.result(), load, reference, disputed)
        except Exception:
            return None
        actual = engine._encode(probes)
        return engine if all(map(np.array_equal, actual, expected)) else None

    def encode(self, texts: Sequence[str]) -> Encoded:
        return self.spot_check.encode(self._encode, texts)

    def _engine_for(self, texts: Sequence[str]) -> Any:
        with self._loading.here():
            if self._characters > _CHARACTERS_PER_LOAD:
                self._engine = None  # Free the old one first, so that the two are never in memory together.
                self._engine = self._reload()
                self._characters = 0
            self._characters += sum(map(len, texts))
            return self._engine

    def _encode(self, texts: Sequence[str]) -> Encoded:
        """Encode with fastokens, except for the texts that need the reference.

        A text needs it if it has a disputed character, or if fastokens fails on it, as it does on a byte that has no
        token. We find such texts by halving the batch, so that the others are still encoded quickly.
        """
        disputed = self._disputed and any(not text.isascii() and self._disputed.search(text) for text in texts)
        if not disputed:
            try:
                ids, offsets = self._engine_for(texts).encode_batch_flat(list(texts))
                return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException:  # A panic in Rust is raised as a BaseException.
                pass
        if len(texts) == 1:
            return self._reference(texts)
        middle = len(texts) // 2
        left = self._encode(texts[:middle])
        right = self._encode(texts[middle:])
        offsets = np.concatenate([left.offsets, right.offsets[1:] + left.offsets[-1]])
        return Encoded(np.concatenate([left.ids, right.ids]), offsets)


def _safe_steps(sections: dict[str, msgspec.Raw]) -> list[dict[str, Any]] | None:
    """The pre-tokenizer's steps as fastokens should run them. None unless this is a plain byte-level BPE."""
    model = msgspec.json.decode(sections["model"], type=_Model)
    normalizer = msgspec.json.decode(sections.get("normalizer", b"null"))
    pre_tokenizer = msgspec.json.decode(sections.get("pre_tokenizer", b"null"))
    added_tokens = msgspec.json.decode(sections.get("added_tokens", b"null")) or []
    is_bpe = len(model.merges) > 0
    unusual = model.dropout or model.byte_fallback or model.continuing_subword_prefix or model.end_of_word_suffix
    if not is_bpe or unusual or normalizer not in (None, {"type": "NFC"}) or not pre_tokenizer:
        return None
    *splits, byte_level = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    if byte_level["type"] != "ByteLevel":
        return None
    ordinary = [token["content"] for token in added_tokens if not token["special"]]
    if ordinary and not msgspec.json.decode(model.vocab).keys().isdisjoint(ordinary):
        return None  # fastokens gets an added token wrong when it is also a word of the vocabulary.
    if splits == [{"type": "Digits", "individual_digits": True}]:
        if byte_level.get("add_prefix_space") or not byte_level.get("use_regex", True):
            return None
        split = {"type": "Split", "pattern": {"Regex": _DIGITS_THEN_GPT2}, "behavior": "Isolated", "invert": False}
        return [split, {**byte_level, "use_regex": False}]
    if not all(step["type"] == "Split" and step["behavior"] == "Isolated" for step in splits):
        return None
    if splits and byte_level.get("add_prefix_space"):
        return None
    return [*splits, byte_level]
