"""Check a quick way of encoding against the *reference*, which is the library that defines the ids."""

from collections.abc import Callable, Sequence

import numpy as np

from agnostic_data.errors import warn
from agnostic_data.store.tokenized import Encoded

Encode = Callable[[Sequence[str]], Encoded]

# Texts on which tokenizers tend to differ: odd spaces, digits, accents, other scripts and long repeats.
PROBES = (
    "",
    " ",
    "Hello,  world!\n\n\tIt's 12345.678 o'clock; WE'LL see.  \n",
    "a   1  22\n\n333 \r\n\r\n x \u00bd \u0663\u0664 \u2167",
    "e\u0301 \u00e9 \ufb01 \u212b \u00a0\u2028\u0085\u3000 \u200b\ufeff \x00\x7f",
    "\u543e\u8f29\u306f\u732b\u3067\u3042\u308b\u3002\ud55c\uad6d\uc5b4 \u0939\u093f\u0928\u094d\u0926\u0940",
    "\U0001f469\u200d\U0001f467 \U0001d400" + "=" * 70 + " " * 70 + "a" * 70,
)
_SAMPLE_CHARACTERS = 384


class SpotCheck:
    """Compares a sample of each batch with the reference. After one disagreement, the reference does all the work.

    Args:
        reference: Encodes texts with `tokenizers`.
        name: What the warning calls the quick way.
    """

    def __init__(self, reference: Encode, name: str) -> None:
        self._reference = reference
        self._name = name
        self.trusted = True

    def encode(self, quick: Encode, texts: Sequence[str]) -> Encoded:
        """Encode texts with `quick`, if it has agreed with the reference so far and does so on a sample of these."""
        if self.trusted and texts:
            sample = _sample_of(texts)
            ids, offsets = quick([*texts, sample])
            sample_start = offsets[-2]
            if np.array_equal(ids[sample_start:], self._reference([sample]).ids):
                return Encoded(ids[:sample_start], offsets[:-1])
            self.trusted = False
            warn(f"{self._name} and tokenizers disagree on {sample[:80]!r}, so the rest is encoded by tokenizers.")
        return self._reference(texts)


def _sample_of(texts: Sequence[str]) -> str:
    """An excerpt to check, from text that is not ASCII if there is some, since that is where engines differ."""
    middle = texts[len(texts) // 2]
    text = next((text for text in texts if not text.isascii()), middle)
    start = max(len(text) - _SAMPLE_CHARACTERS, 0) // 2
    return text[start : start + _SAMPLE_CHARACTERS // 2] + middle[: _SAMPLE_CHARACTERS // 2]
