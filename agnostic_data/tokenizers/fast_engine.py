"""Encode with fastokens, which is faster than `tokenizers` but does not always give the same ids.

`tokenizers` is the *reference*. fastokens is used only for the kinds of tokenizer that it is known to get right, and
only for as long as spot checks agree with the reference.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np

from agnostic_data import forks
from agnostic_data.errors import warn
from agnostic_data.store.tokenized import Encoded
from agnostic_data.tokenizers.tokenizer import Encode, encoded_again, texts_with

Step = dict[str, Any]  # A normalizer or a pre-tokenizer, as a tokenizer.json has it.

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
# fastokens remembers every word that it has seen, with no limit. So it is loaded afresh after this many tokens.
_TOKENS_PER_LOAD = 160 << 20
# Does the work of two steps, a cut at every digit and then GPT-2's pattern, and is four times as fast as they are.
_DIGITS_THEN_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
# Regex engines disagree on which of these characters are letters or spaces. U+180E was once a space, and new versions
# of Unicode add scripts in these ranges.
_DISPUTED = (slice(0x180E, 0x180F), slice(0x10000, 0x1D000), slice(0x1E000, 0x1F000))
# Every character outside ASCII that has ASCII letters alone as its folded form. The last two do so only in Turkish.
FOLDS = {
    character: character.casefold() for character in "\xdf\u017f\u1e9e\u212a\ufb00\ufb01\ufb02\ufb03\ufb04\ufb05\ufb06"
}
FOLDS |= {"\u0130": "i", "\u0131": "i"}

_WORD = r"(?:[A-Za-z']+|\[[A-Za-z]+\])"  # Or one letter out of several.
_CASELESS_WORDS = re.compile(rf"\(\?i:({_WORD}(?:\|{_WORD})*)\)")
_FLAGS = re.compile(r"\(\?[-^A-Za-z]")

MARK = "\u2581"  # SentencePiece's spelling of a space.
_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": MARK}
_SPLIT_AT_SPACE = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_FLAGS_OF_TOKENS = ("single_word", "lstrip", "rstrip", "normalized")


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
    text = next(itertools.filterfalse(str.isascii, texts), middle)
    start = max(len(text) - _SAMPLE_CHARACTERS, 0) // 2
    return text[start : start + _SAMPLE_CHARACTERS // 2] + middle[: _SAMPLE_CHARACTERS // 2]


class _Model(msgspec.Struct):
    """The settings of a model, without the cost of parsing its vocabulary."""

    type: str | None = None
    merges: msgspec.Raw = msgspec.Raw()
    vocab: msgspec.Raw = msgspec.Raw()
    dropout: float | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Plan(NamedTuple):
    """How fastokens is to run a tokenizer, and which texts it must leave to the reference."""

    changes: dict[str, Any]  # The sections of the tokenizer.json that it gets in another form.
    disputed: np.ndarray | None = None  # bool, by code point: a text with such a character is left.
    doubtful: np.ndarray = np.zeros(0, np.int64)  # So is a text that gets one of these ids.
    prepare: Callable[[Sequence[str]], Sequence[str]] = lambda texts: texts


class FastEngine:
    """A fastokens tokenizer that checks itself against the reference. Get one from `load`."""

    def __init__(self, engine: Any, reload: Callable[[], Any], plan: _Plan, reference: Encode) -> None:
        self._engine = engine
        self._reload = reload
        self._plan = plan
        self._reference = reference
        self._num_tokens = 0  # Since the engine was loaded.
        self._loading = forks.Lock()
        self.spot_check = SpotCheck(reference, "fastokens")

    @classmethod
    def load(cls, tokenizer_json: bytes, reference: Encode, meanwhile: Callable[[], Any]) -> "FastEngine | None":
        """Load a definition. None if fastokens is missing, is not known to be safe for it, or fails the probes.

        fastokens loads slowly but without the GIL, so the reference loads at the same time, and `meanwhile` is called.
        """
        sections: dict[str, Any] = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(sections.get("added_tokens", b"null")) or []
        model = msgspec.json.decode(sections["model"], type=_Model)
        plan = _plan(model, sections, added)
        if plan is None:
            return None
        if model.type is None:  # As in GPT-2's file. fastokens would take a quarter longer to find it out.
            sections["model"] = msgspec.Raw(b'{"type":"BPE",' + bytes(sections["model"])[1:])
        probes = [*PROBES, *("{0}a {0} {0}{0}\n b{0}".format(token["content"]) for token in added)]
        try:
            import fastokens

            definition = msgspec.json.encode({**sections, "post_processor": None, "decoder": None, **plan.changes})
            load = functools.partial(fastokens.Tokenizer.from_json_str, definition.decode())
            with ThreadPoolExecutor(1) as pool:
                loading = pool.submit(load)
                expected = reference(probes)
                meanwhile()
                engine = cls(loading.result(), load, plan, reference)
        except Exception:
            return None
        return engine if all(map(np.array_equal, engine._encode(probes), expected)) else None

    def encode(self, texts: Sequence[str]) -> Encoded:
        return self.spot_check.encode(self._encode, texts)

    def _encode(self, texts: Sequence[str]) -> Encoded:
        """Encode with fastokens, and then with the reference the few texts that need it."""
        encoded = self._unchecked(texts)
        left = {*texts_with(encoded, self._plan.doubtful), *self._disputed_among(texts)}
        return encoded_again(encoded, texts, sorted(left), self._reference)

    def _disputed_among(self, texts: Sequence[str]) -> list[int]:
        """The numbers of the texts that have a disputed character. A regex would take as long as the encoding does."""
        disputed = self._plan.disputed
        if disputed is None or not (joined := "".join(itertools.filterfalse(str.isascii, texts))):
            return []
        codes = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
        codes = codes[codes > 0x7F]
        if not (found := "".join(map(chr, np.unique(codes[disputed[codes]]).tolist()))):
            return []
        return list(itertools.compress(range(len(texts)), map(re.compile(f"[{found}]").search, texts)))

    def _unchecked(self, texts: Sequence[str]) -> Encoded:
        """fastokens fails on some texts, as on a byte that has no token. Halving the batch finds them."""
        with self._loading.here():
            if self._num_tokens > _TOKENS_PER_LOAD:
                self._engine = None  # Free the old one first, so that the two are never in memory together.
                self._engine = self._reload()
                self._num_tokens = 0
            engine = self._engine
        try:
            ids, offsets = engine.encode_batch_flat(self._plan.prepare(texts))
            self._num_tokens += len(ids) // 4
            return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in Rust is raised as a BaseException.
            pass
        if len(texts) <= 1:
            return self._reference(texts)
        middle = len(texts) // 2
        left, right = self._unchecked(texts[:middle]), self._unchecked(texts[middle:])
        offsets = np.concatenate([left.offsets, right.offsets[1:] + left.offsets[-1]])
        return Encoded(np.concatenate([left.ids, right.ids]), offsets)


def steps_of(section: Step | None) -> list[Step]:
    """A normalizer or a pre-tokenizer as a list of steps."""
    if section is None:
        return []
    return section.get("normalizers" if "normalizers" in section else "pretokenizers", [section])


def prepend_scheme(metaspace: Step) -> str:
    return metaspace.get("prepend_scheme", "always") if metaspace.get("add_prefix_space", True) else "never"


def _plan(model: _Model, sections: dict[str, msgspec.Raw], added: list[dict[str, Any]]) -> _Plan | None:
    if not len(model.merges) or model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    normalizers, splitters = (
        steps_of(msgspec.json.decode(sections.get(name, b"null"))) for name in ("normalizer", "pre_tokenizer")
    )
    return (_plan_with_marks if model.byte_fallback else _plan_byte_level)(model, normalizers, splitters, added)


def _plan_byte_level(
    model: _Model, normalizers: list[Step], splitters: list[Step], added: list[dict[str, Any]]
) -> _Plan | None:
    """For a plain byte-level BPE, such as GPT-2's, Llama 3's or Qwen's."""
    if normalizers not in ([], [{"type": "NFC"}]) or not splitters or splitters[-1]["type"] != "ByteLevel":
        return None
    ordinary = [token["content"] for token in added if not token["special"]]
    if ordinary and not msgspec.json.decode(model.vocab).keys().isdisjoint(ordinary):
        return None  # fastokens gets an added token wrong when it is also a word of the vocabulary.
    *splits, byte_level = splitters
    if not splits:
        return _Plan({"pre_tokenizer": byte_level})
    if byte_level.get("add_prefix_space"):
        return None
    if splits == [{"type": "Digits", "individual_digits": True}] and byte_level.get("use_regex", True):
        splits = [{"type": "Split", "pattern": {"Regex": _DIGITS_THEN_GPT2}, "behavior": "Isolated", "invert": False}]
        byte_level = {**byte_level, "use_regex": False}
    disputed = np.zeros(0x110000, bool)
    for codes in _DISPUTED:
        disputed[codes] = True
    for step in splits:
        if step["type"] != "Split" or step["behavior"] != "Isolated":
            return None
        if (by_case := _disputed_by_case(step["pattern"].get("Regex", ""))) is None:
            return None
        disputed[by_case] = True
    return _Plan({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]}}, disputed)


def _disputed_by_case(pattern: str) -> list[int] | None:
    """The code points that regex engines may match differently where `pattern` ignores case. None if that is unknown.

    All agree on ASCII. Beyond it, some match the long s as "s", some also match a ligature as its two letters, and
    some do neither. So we accept only patterns that ignore case in lists of plain ASCII words, as in ``(?i:'s|'ll)``.
    A character outside ASCII can match there only if it folds to a stretch of one of the words.
    """
    if _FLAGS.search(_CASELESS_WORDS.sub("", pattern)):
        return None
    words = "|".join(_CASELESS_WORDS.findall(pattern)).lower()
    return [ord(character) for character, folded in FOLDS.items() if folded in words]


def _plan_with_marks(
    model: _Model, normalizers: list[Step], splitters: list[Step], added: list[dict[str, Any]]
) -> _Plan | None:
    """For a BPE that gets the whole text, with a mark for each space, such as Llama 2's, Mistral's or Gemma's.

    fastokens has no Metaspace step. So it only turns spaces into marks, and we put the space in front of a text.
    """
    unless: tuple[str, ...] | None = None  # A text gets that space unless it starts with one of these.
    if normalizers == [_PREPEND_MARK, _SPACE_TO_MARK] and not splitters:
        unless = ()
    elif not normalizers and [step["type"] for step in splitters] == ["Metaspace"]:
        if splitters[0].get("split", True) or splitters[0]["replacement"] != MARK:
            return None
        unless = None if prepend_scheme(splitters[0]) == "never" else (" ", MARK)
    elif normalizers != [_SPACE_TO_MARK] or splitters not in ([], [_SPLIT_AT_SPACE]):  # It finds no space to split at.
        return None
    vocab = msgspec.json.decode(model.vocab)
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    if model.ignore_merges or not all(n in vocab or (b < 0x80 and chr(b) in vocab) for b, n in enumerate(fallbacks)):
        return None  # Without a token for each byte, some text would be unknown.
    spellings = MARK.join(vocab)
    if spellings.count("<0x") > sum(name in vocab for name in fallbacks):
        return None  # fastokens would not merge the token of a byte.
    if any(token["normalized"] and re.search(f"[ {MARK}]", token["content"]) for token in added):
        return None  # It would match other text than its own.
    # An added token changes where the reference puts a space in front, and its flags change what it matches. fastokens
    # need only find such a token, and the text then goes to the reference.
    doubtful = [token["id"] for token in added if unless is not None or any(map(token.get, _FLAGS_OF_TOKENS))]
    if lacking := {character for character in set(spellings) if character not in vocab}:
        # No merge can make a token with a character that is not one itself, but fastokens matches it whole.
        doubtful += [token for spelling, token in vocab.items() if not lacking.isdisjoint(spelling)]
    plain = [token | dict.fromkeys(_FLAGS_OF_TOKENS, False) for token in added]

    def prepare(texts: Sequence[str]) -> Sequence[str]:
        if unless is None:
            return texts
        return [" " + text if text and not text.startswith(unless) else text for text in texts]

    changes = {"normalizer": _SPACE_TO_MARK, "pre_tokenizer": None, "added_tokens": plain}
    return _Plan(changes, None, np.array(doubtful, np.int64), prepare)
