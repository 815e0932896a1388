"""Where a text can be cut into *words*, whose ids, one after another, are those of the whole text.

`tokenizers` takes out the added tokens, normalizes each stretch between them, splits it with the pre-tokenizer, and
gives each split to the model. A cut is sound if none of these four steps looks across it. Each function here admits
one kind of definition, and says why its cuts are sound. Any other definition gets no cuts.
"""

import itertools
import re
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from agnostic_data.ragged import offsets_of
from agnostic_data.store.tokenized import Encoded
from agnostic_data.tokenizers.spot_checks import Encode

Step = dict[str, Any]

_MARK = "\u2581"  # SentencePiece's spelling of a space.
_VISIBLE = string.ascii_letters + string.digits + string.punctuation
# These change a character, or one with its marks. None joins an ASCII space or punctuation mark to what is before it.
_LOCAL = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
# Precompiled changes a grapheme at a time. Only these characters, or some of them, make one with a space after them.
_JOINS_NEXT = re.compile("[\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\U00011000-\U00011fff]")
_STRIP_RIGHT = {"type": "Strip", "strip_left": False, "strip_right": True}
_RUN_TO_SPACE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_RUN_TO_MARK = {**_RUN_TO_SPACE, "content": _MARK}
_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": _MARK}
_SPLIT_AT_SPACE = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


class WordCuts(NamedTuple):
    """How to cut the texts of one tokenizer, and how to encode the words."""

    between: np.ndarray  # bool [256, 256]: whether to cut between these two bytes of UTF-8.
    encode: Encode  # Gives the ids of words.
    covers: Callable[[str], bool] = lambda word: True  # If not, a text with this word must be encoded whole.
    prepare: Callable[[str], str] = lambda text: text  # Applied to a text before it is cut.
    ignored: bytes = b""  # Whitespace that can be left out where more of it follows.


def find_cuts(
    library: Any, reference: Any, sections: dict[str, Any], encode: Callable[..., Encoded]
) -> WordCuts | None:
    """The cuts that are sound for a tokenizer. None if we know of none.

    Args:
        library: The `tokenizers` module.
        reference: The `tokenizers.Tokenizer`.
        sections: The parsed sections of its `tokenizer.json`.
        encode: Encodes texts with the reference, or with the `tokenizers.Tokenizer` that is its second argument.
    """
    normalizers = _steps(sections.get("normalizer"), "normalizers")
    splitters = _steps(sections.get("pre_tokenizer"), "pretokenizers")
    added = list(reference.get_added_tokens_decoder().values())
    if any(token.single_word for token in added):  # Such a token depends on the characters beside it.
        return None
    cuts = _at_spaces(library, reference, normalizers, splitters, added, encode) or _between_merges(
        library, reference, normalizers, splitters, added, encode
    )
    if cuts:
        cuts.between[_pairs_in(token.content for token in added)] = False  # So each added token lies in one word.
        cuts.between[:, 0x80:0xC0] = False  # These bytes continue a character.
    return cuts


def _at_spaces(
    library: Any,
    reference: Any,
    normalizers: list[Step],
    splitters: list[Step],
    added: list[Any],
    encode: Callable[..., Encoded],
) -> WordCuts | None:
    """Cut before each run of spaces, if the pre-tokenizer splits there too. This admits BERT, T5 and XLM-R.

    The model sees one split at a time, so any model will do. What is left to show is that the splits are the same.

    - The local normalizers treat the two sides of a cut separately. So does Precompiled, since a grapheme ends there.
    - After them, the right side starts with a space and the left side does not end with one. So a run of spaces, which
      Replace shortens and Strip or an added token's `lstrip` removes, lies in one word.
    - The pre-tokenizer starts a split at that space. Metaspace adds no second mark before it.

    The first two points are checked here for visible ASCII, and by `covers` for each word that has anything else.
    """
    kinds = [step.get("type") for step in splitters]
    drops_spaces = kinds in (["BertPreTokenizer"], ["WhitespaceSplit"], ["WhitespaceSplit", "Metaspace"])
    if not drops_spaces and not (kinds == ["Metaspace"] and splitters[0].get("split", True)):
        return None
    if kinds[-1] == "Metaspace" and _prepend_scheme(splitters[-1]) != "always":
        return None  # "first" would take every word for the start of a text.
    on_runs = [_STRIP_RIGHT, _RUN_TO_SPACE] + ([] if drops_spaces else [_RUN_TO_MARK])
    local = list(normalizers)
    while local and local[-1] in on_runs:
        local.pop()
    by_grapheme = bool(local) and local[0].get("type") == "Precompiled"
    if not all(step.get("type") in _LOCAL for step in local[by_grapheme:]):
        return None
    normalize = _normalizer(library, local)
    if not all(re.fullmatch("[!-~]+", normalize(character)) for character in _VISIBLE) or normalize(" ") != " ":
        return None
    for token in added:
        spelled = token.content + (normalize(token.content) if token.normalized else "")
        if re.search(rf"[\s{_MARK}]", spelled) or (token.rstrip and not drops_spaces):
            return None  # The token could take in the space after a cut.
    breaks = [normalize(space) for space in ("\t", "\n", "\r", "\r\n")]
    are_spaces = all(re.fullmatch("[ \t\n\r]+" if drops_spaces else " +", text) for text in breaks)
    spaces = " \t\n\r" if are_spaces else " "
    between = np.zeros((256, 256), bool)
    between[:, list(spaces.encode())] = True
    between[list(spaces.encode())] = False
    if kinds == ["BertPreTokenizer"] and all(step["type"] == "BertNormalizer" for step in normalizers):
        # BERT also makes a split of each punctuation mark, and its normalizer leaves those of ASCII as they are.
        # An added token that is matched in normalized text has many spellings, which such a cut might cross.
        may_cross = any(token.normalized and not normalize(token.content).isalnum() for token in added)
        between[0x21:, list(string.punctuation.encode())] = not may_cross
    ignored = spaces.encode() if drops_spaces else b""
    if drops_spaces and not by_grapheme:  # A space then stays a space, and it doesn't matter how many there are.
        return WordCuts(between, encode, ignored=ignored)
    is_plain, has_added = re.compile(f"[{spaces}!-~]*").fullmatch, _finder(added)

    def covers(word: str) -> bool:
        if is_plain(word):
            return True
        if word[-1].isspace() or _JOINS_NEXT.match(word[-1]) or has_added(word):
            return False
        normalized = normalize(word)
        starts_well = word[0] not in spaces or normalized.startswith(" ")
        return starts_well and (drops_spaces or bool(normalized[-1:].strip()))

    one_mark = kinds[-1] == "Metaspace" and splitters[-1]["replacement"] == _MARK
    one_mark &= drops_spaces or normalizers[len(local) :] == [_RUN_TO_SPACE]
    if one_mark and normalize(_VISIBLE) == _VISIBLE and not any(token.normalized for token in added):
        is_visible, bare = re.compile(f"[{spaces}]*[!-~]+").fullmatch, library.Tokenizer(reference.model)
        encode = _with_shortcut(encode, bare, lambda word: is_visible(word) and not has_added(word))
    return WordCuts(between, encode, covers, ignored=ignored)


def _with_shortcut(encode: Callable[..., Encoded], bare: Any, is_simple: Callable[[str], Any]) -> Encode:
    """Give simple words straight to the model. The steps before it would only turn their spaces into one mark."""

    def encode_words(words: Sequence[str]) -> Encoded:
        simple = np.fromiter(map(bool, map(is_simple, words)), bool, len(words))
        quick = encode([_MARK + word.lstrip() for word in itertools.compress(words, simple)], bare)
        slow = encode(list(itertools.compress(words, ~simple)))
        counts = np.zeros(len(words), np.int64)
        counts[simple], counts[~simple] = np.diff(quick.offsets), np.diff(slow.offsets)
        ids, is_quick = np.zeros(counts.sum(), np.uint32), np.repeat(simple, counts)
        ids[is_quick], ids[~is_quick] = quick.ids, slow.ids
        return Encoded(ids, offsets_of(counts))

    return encode_words


def _between_merges(
    library: Any,
    reference: Any,
    normalizers: list[Step],
    splitters: list[Step],
    added: list[Any],
    encode: Callable[..., Encoded],
) -> WordCuts | None:
    """Cut between two bytes that are side by side in no token. This admits Llama 2, Mistral and Gemma.

    These only spell each space as a mark, perhaps put one in front, and give the whole text to a BPE. Every merge
    makes a token of the vocabulary, so none crosses such a cut, and the merges on one side don't affect the other's.
    Unknown characters would be fused across it, so every byte must have a token to fall back on.
    """
    scheme = "never"
    if normalizers == [_PREPEND_MARK, _SPACE_TO_MARK] and not splitters:
        scheme = "even before a space"
    elif not normalizers and [step.get("type") for step in splitters] == ["Metaspace"]:
        if splitters[0].get("split", True) or splitters[0]["replacement"] != _MARK:
            return None
        scheme = _prepend_scheme(splitters[0])
    elif normalizers != [_SPACE_TO_MARK] or splitters not in ([], [_SPLIT_AT_SPACE]):  # It finds no space to split at.
        return None
    model = reference.model
    if not isinstance(model, library.models.BPE) or not model.byte_fallback:
        return None
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None  # These treat the whole of a split, its start or its end in a special way.
    tokens = set(reference.get_vocab(with_added_tokens=False))
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    if not all(name in tokens or (byte < 0x80 and chr(byte) in tokens) for byte, name in enumerate(fallbacks)):
        return None
    tokens.difference_update(fallbacks)
    if _MARK not in tokens or any("<0x" in token for token in tokens):  # A fallback might be merged.
        return None
    if any(token.normalized and re.search(f"[ {_MARK}]", token.content) for token in added):
        return None  # It would match other text than its own.
    joined = _pairs_in(token.replace(_MARK, " ") for token in tokens)
    joined[:, 0x80:] = True  # Cuts inside Chinese or Japanese would be sound, but such words cost more than they save.
    joined[_MARK.encode()[-1]] |= joined[ord(" ")]  # A text may have the mark itself, which then counts as a space.
    if scheme == "never":  # The reference can encode a word alone, with its added tokens, unless they take in spaces.
        strips = _finder(token for token in added if token.lstrip or token.rstrip)
        return WordCuts(~joined, encode, lambda word: not strips(word))
    # The reference would put a mark before every word. So we put one before the text, and use the model alone.
    bare, has_added = library.Tokenizer(model), _finder(added)
    marked: tuple[str, ...] = () if scheme == "even before a space" else (" ", _MARK)
    # An added token can change where marks go, so a text that has one is not covered. But under "first" no mark follows
    # a token, and none precedes one that starts the text. The model can then be given the tokens, if they are plain.
    are_plain = not any(token.lstrip or token.rstrip or re.search(f"[ {_MARK}]", token.content) for token in added)
    if scheme == "first" and are_plain and not reference.encode_special_tokens:
        bare.add_tokens(added)
        if all(bare.token_to_id(token.content) == reference.token_to_id(token.content) for token in added):
            has_added = _finder([])
            marked += tuple(token.content for token in added)
    return WordCuts(
        ~joined,
        lambda words: encode([word.replace(" ", _MARK) for word in words], bare),
        covers=lambda word: not has_added(word),
        prepare=lambda text: text if not text or text.startswith(marked) else " " + text,
    )


def _steps(section: Step | None, key: str) -> list[Step]:
    """A normalizer or a pre-tokenizer as a list of steps."""
    return [] if section is None else section.get(key, [section])


def _prepend_scheme(metaspace: Step) -> str:
    return metaspace.get("prepend_scheme", "always") if metaspace.get("add_prefix_space", True) else "never"


def _normalizer(library: Any, steps: list[Step]) -> Callable[[str], str]:
    """A function that applies these steps. The library reads steps only as part of a tokenizer."""
    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    definition = {"normalizer": {"type": "Sequence", "normalizers": steps}, "model": model}
    return library.Tokenizer.from_buffer(msgspec.json.encode(definition)).normalizer.normalize_str


def _finder(added: Iterable[Any]) -> Callable[[str], Any]:
    """A function that searches a word for any of these added tokens."""
    return re.compile("|".join(re.escape(token.content) for token in added) or "(?!)").search


def _pairs_in(texts: Iterable[str]) -> np.ndarray:
    """bool ``[256, 256]``: whether one byte comes just before the other in any of the texts."""
    data = np.frombuffer(b"\xff".join(map(str.encode, texts)), np.uint8)
    pairs = np.zeros((256, 256), bool)
    pairs[data[:-1], data[1:]] = True
    return pairs
