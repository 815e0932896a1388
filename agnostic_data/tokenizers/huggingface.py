"""Tokenizers defined by a `tokenizer.json`. The `tokenizers` library defines their ids."""

import unicodedata
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import numpy as np

from agnostic_data import forks
from agnostic_data.errors import DataError
from agnostic_data.hashing import digest
from agnostic_data.store.tokenized import ROLES, Definition, Encoded, PairForm, Special, Vocabulary
from agnostic_data.tokenizers.fast_engine import FastEngine
from agnostic_data.tokenizers.tokenizer import SPLITS_SPECIAL, Tokenizer, spelled_bytes
from agnostic_data.tokenizers.word_memo import WordMemo, find_cuts

# If nothing says which token has a role, we look for an added token with one of these names.
_USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "unk": ("<unk>", "[UNK]"),
    "mask": ("<mask>", "[MASK]"),
}
# Byte-level BPE writes printable bytes as themselves, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(code): byte for code, byte in enumerate(_UNPRINTABLE, 256)}
_NFC = {"type": "NFC"}
_WORTH_THREADS = 1 << 10  # For fewer characters, such as a spot check's, waking the threads costs more than the work.
_WORTH_LOADING = 1 << 18  # The reference encodes this many characters sooner than a quicker way would load.

T = TypeVar("T")
Templates = Callable[[bool], str | None]  # Gives the template for chats with tools or without, once one is needed.


def import_tokenizers() -> Any:
    """Import `tokenizers` and check its version.

    Installing another package can replace the version that we ask for. Its errors would then look as if the user's
    tokenizer were at fault.
    """
    import tokenizers

    if not tokenizers.__version__.startswith("0."):
        raise ImportError(f'tokenizers {tokenizers.__version__} is not supported. Run: pip install "tokenizers<1"')
    return tokenizers


def parse(tokenizer_json: bytes) -> Any:
    """The `tokenizers.Tokenizer` that a `tokenizer.json` defines."""
    tokenizers = import_tokenizers()
    try:
        return tokenizers.Tokenizer.from_buffer(tokenizer_json)
    except Exception as error:  # The library raises bare Exception.
        raise DataError(f"The tokenizer's definition can't be loaded ({error}). Save it again.") from None


def without_batching(tokenizer_json: bytes | str) -> bytes:
    """Drop the truncation and padding settings, which would silently cut or pad documents."""
    sections = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    if "model" not in sections:
        raise msgspec.ValidationError("it has no 'model'")
    return msgspec.json.encode({**sections, "truncation": None, "padding": None})


class Engine:
    """All that is loaded from one `tokenizer.json`. Equal tokenizers share one, which `shared_engine` gives.

    It encodes with fastokens or a memo of words where that is safe, or else with `tokenizers`, the reference. Each
    part is loaded only when it is first needed, so that a cache hit stays quick.
    """

    def __init__(self, data: bytes, splits_special: bool) -> None:
        self.data = data
        self._splits_special = splits_special
        self._loading = forks.Lock()  # Reentrant, since loading the fast engine loads the reference too.
        self._loaded: dict[Hashable, Any] = {}
        self._characters = 0  # How many have been encoded, until they are `_WORTH_LOADING`.

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_engine, (self.data, self._splits_special)

    def once(self, name: Hashable, load: Callable[[], T]) -> T:
        """Return what `load` gives, calling it only once however many threads and tokenizers ask for `name`."""
        if name not in self._loaded:
            with self._loading.here():
                if name not in self._loaded:
                    self._loaded[name] = load()
        return self._loaded[name]

    def parse(self, data: bytes | None = None) -> Any:
        """A new `tokenizers.Tokenizer`."""
        parsed = parse(data or self.data)
        parsed.encode_special_tokens = self._splits_special
        if getattr(parsed.model, "dropout", None):
            raise DataError("This tokenizer has BPE dropout, so its ids are random. Set its dropout to null.")
        return parsed

    @property
    def reference(self) -> Any:
        return self.once("reference", self.parse)

    @property
    def fast(self) -> FastEngine | None:
        if self._splits_special:
            return None
        return self.once("fast", lambda: FastEngine.load(self.data, self.encode_by_reference, lambda: self.size))

    @property
    def memo(self) -> WordMemo | None:
        def load() -> WordMemo | None:
            cuts = find_cuts(import_tokenizers(), self.reference, self.sections, self.encode_by_reference)
            return WordMemo(cuts, self.encode_by_reference) if cuts else None

        return self.once("memo", load)

    @cached_property
    def sections(self) -> dict[str, Any]:
        """The parsed sections of the `tokenizer.json`, except for the model, which is large."""
        raw = msgspec.json.decode(self.data, type=dict[str, msgspec.Raw])
        return {name: msgspec.json.decode(section) for name, section in raw.items() if name != "model"}

    @property
    def size(self) -> int:
        """One more than the largest id."""

        def find() -> int:
            count = self.reference.get_vocab_size()
            has_gaps = not all(map(self.reference.id_to_token, range(count)))
            return max(self.reference.get_vocab().values()) + 1 if has_gaps else count

        return self.once("size", find)

    def encode(self, texts: Sequence[str]) -> Encoded:
        if self._characters < _WORTH_LOADING:
            self._characters += sum(map(len, texts))
        quick = (self.fast or self.memo) if self._characters >= _WORTH_LOADING else self._loaded.get("fast")
        return quick.encode(texts) if quick else self.encode_by_reference(texts)

    def encode_by_reference(self, texts: Sequence[str], stand_in: Any = None) -> Encoded:
        reference = self.reference if stand_in is None else stand_in
        try:
            if len(texts) == 1 and len(texts[0]) < _WORTH_THREADS:
                encodings = [reference.encode(texts[0], add_special_tokens=False)]
            else:
                encodings = reference.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise DataError(f"The tokenizer failed on this text ({error}). Give it an unknown token.") from None
        return Encoded.of([encoding.ids for encoding in encodings])


_ENGINES: "weakref.WeakValueDictionary[str, Engine]" = weakref.WeakValueDictionary()
_RECENT: dict[str, Engine] = {}  # Kept though no tokenizer has them, so that the next call loads nothing.
_NUM_RECENT = 2
_SHARING = forks.Lock()


def shared_engine(data: bytes, splits_special: bool = False) -> Engine:
    """This process's engine for a `tokenizer.json`."""
    key = digest(data, splits_special)
    with _SHARING.here():
        engine = _ENGINES.setdefault(key, Engine(data, splits_special))
        _RECENT[key] = _RECENT.pop(key, engine)  # It moves to the end.
        if len(_RECENT) > _NUM_RECENT:
            del _RECENT[next(iter(_RECENT))]
    return engine


class HuggingFaceTokenizer(Tokenizer):
    """An `Engine`, with the special tokens' roles and the chat templates that came with it."""

    def __init__(self, definition: Definition, templates: Templates | None = None) -> None:
        self.engine = shared_engine(definition.data, SPLITS_SPECIAL in definition.roles)
        super().__init__(msgspec.structs.replace(definition, data=self.engine.data))  # One copy of that serves all.
        self._templates = templates

    @cached_property
    def _added(self) -> dict[int, Any]:
        """The `AddedToken` objects, by id."""
        return self.engine.reference.get_added_tokens_decoder()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        reference = self.engine.reference
        added_ids = {token.content: token_id for token_id, token in self._added.items()}
        before, after = _framing(self.engine.sections.get("post_processor"))
        special_ids: dict[str, int | None] = {}
        for role in ROLES:
            # The first candidate that exists wins. What the tokenizer itself adds outranks its config for BOS, but
            # not for EOS. The usual names are the last resort.
            configured = self.definition.roles.get(role)
            candidates = [reference.token_to_id(configured) if isinstance(configured, str) else configured]
            if role == "bos" and before:
                candidates.insert(0, before[-1])
            if role == "eos" and after:
                candidates.append(after[0])
            candidates += [added_ids.get(name) for name in _USUAL_NAMES[role]]
            special_ids[role] = next((token for token in candidates if token is not None), None)
        return Vocabulary(self.engine.size, Special(**special_ids), adds_bos=bool(before))

    def warm_up(self) -> None:
        import_tokenizers()
        _ = self.engine.fast, self.vocabulary

    def encode(self, texts: Sequence[str]) -> Encoded:
        return self.engine.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self.engine.reference.decode(ids, skip_special_tokens=False)

    @cached_property
    def _is_byte_level(self) -> bool:
        return (self.engine.sections.get("decoder") or {}).get("type") == "ByteLevel"

    def token_bytes(self, token: int) -> bytes:
        spelling = self.engine.reference.id_to_token(token) or ""
        if token in self._added:
            return spelling.encode()
        if self._is_byte_level and all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        decoder = self.engine.sections.get("decoder") or {"type": "WordPiece", "prefix": "##"}
        if decoder["type"] == "WordPiece":
            # WordPiece marks the tokens that continue a word. Any other token has a space before it.
            if spelling.startswith(decoder["prefix"]):
                return spelling.removeprefix(decoder["prefix"]).encode()
            return f" {spelling}".encode()
        return spelled_bytes(spelling)

    @cached_property
    def token_sizes(self) -> np.ndarray | None:
        return self.engine.once("token sizes", self._find_token_sizes)

    def _find_token_sizes(self) -> np.ndarray | None:
        if SPLITS_SPECIAL in self.definition.roles:  # Chats then need aliases to keep the template's special tokens.
            return None
        if not self._is_byte_level or self.engine.sections.get("normalizer") not in (None, _NFC):
            return None
        # In a byte-level vocabulary, each character of a token's spelling stands for one byte.
        sizes = np.array([len(self.engine.reference.id_to_token(token) or "") for token in range(self.engine.size)])
        for token, added in self._added.items():
            sizes[token] = len(added.content.encode())
        # Callers check that the sizes add up to the text's. If the tokenizer puts a space in front of a text, that
        # extra byte could make up for one that was lost, and the check would pass wrongly.
        keeps_size = sizes[self.encode(["a"]).ids].sum() == 1
        return sizes if keeps_size else None

    @property
    def has_normalizer(self) -> bool:
        return bool(self.engine.sections.get("normalizer"))

    def is_normalized(self, text: str) -> bool:
        return not self.has_normalizer or (self.engine.sections["normalizer"] == _NFC and _is_surely_nfc(text))

    def pair_form(self, eos: int) -> PairForm:
        pair = self.engine.reference.encode("a", "b")
        own = [place for place, added in enumerate(pair.special_tokens_mask) if not added]
        between = [place for place in range(own[0], own[-1]) if place not in own] if own else []
        if not between:
            return PairForm()
        return PairForm(tuple(pair.ids[at] for at in between), tuple(pair.type_ids[between[0] - 1 : between[-1] + 2]))

    def chat_template(self, with_tools: bool = False) -> str | None:
        return self._templates(with_tools) if self._templates else None

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token.content: token_id for token_id, token in self._added.items() if token.special}

    @property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self._added.values()]

    @property
    def closes_texts(self) -> bool:
        return bool(_framing(self.engine.sections.get("post_processor"))[1])

    @property
    def reads_spellings(self) -> bool:
        return SPLITS_SPECIAL not in self.definition.roles

    def _parse_allowing(self, allowed: tuple[str, ...]) -> Any:
        """A copy of the tokenizer that encodes the spelling of any other special token as ordinary text."""
        sections: dict[str, Any] = msgspec.json.decode(self.definition.data, type=dict[str, msgspec.Raw])
        added = self.engine.sections.get("added_tokens") or []
        sections["added_tokens"] = [
            {**one, "special": one["special"] and one["content"] not in allowed} for one in added
        ]
        copy = self.engine.parse(msgspec.json.encode(sections))
        copy.encode_special_tokens = True
        if isinstance(copy.model, (models := import_tokenizers().models).Unigram):
            # T5 has "</s>" among its ordinary pieces too. It keeps its place, under a spelling that no text has.
            model = msgspec.json.decode(sections["model"])
            hidden = {text: f" {text} " for text in self.special_tokens}
            pieces = [(hidden.get(piece, piece), score) for piece, score in model["vocab"]]
            copy.model = models.Unigram(pieces, model.get("unk_id"), model.get("byte_fallback", False))
        return copy

    def encode_allowing(self, texts: Sequence[str], allowed: tuple[str, ...]) -> Encoded:
        copy = self.engine.once(allowed, lambda: self._parse_allowing(allowed))
        return self.engine.encode_by_reference(texts, copy)

    def _parse_aliased(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer for rendered chats, and a map from its aliases' ids to the real special ids.

        The copy has each alias as an added token, and encodes the text of a special token as ordinary text. It lets us
        encode a chat in one call. Encoding the text between special tokens bit by bit would give other ids if a token
        has `rstrip`, or if Metaspace adds a space only at the start.
        """
        copy = self.engine.parse()
        copy.encode_special_tokens = True
        aliases = {
            token_id: import_tokenizers().AddedToken(
                self.aliases[token_id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for token_id, token in self._added.items()
            if token.special
        }
        copy.add_tokens(list(aliases.values()))
        real_ids = {copy.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}
        return copy, real_ids

    def encode_aliased(self, text: str, places: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        copy, real_ids = self.engine.once("aliased", self._parse_aliased)
        encoding = copy.encode_batch([text], add_special_tokens=False)[0]
        starts, stops = zip(*encoding.offsets, strict=True) if len(encoding) else ((), ())
        counts = [(bisect_right(stops, place), bisect_left(starts, place)) for place in places]
        return [real_ids.get(token, token) for token in encoding.ids], counts


def _is_surely_nfc(text: str) -> bool:
    """Whether NFC leaves the text as it is, in whichever version of Unicode an engine has.

    Text that is normalized in one version is so in all earlier ones. It is so in later ones too, unless it has a
    character that was not yet assigned.
    """
    if text.isascii():
        return True
    if not unicodedata.is_normalized("NFC", text):
        return False
    # An unassigned character is not printable, and that is much quicker to test.
    return text.replace("\n", "").isprintable() or "Cn" not in map(unicodedata.category, set(text))


def _framing(processor: dict[str, Any] | None) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer itself would put before and after a text."""
    before: list[int] = []
    after: list[int] = []
    processor = processor or {}
    for step in processor.get("processors", [processor]):
        if "cls" in step:  # BERT's and RoBERTa's processors give each token as [text, id].
            before.insert(0, step["cls"][1])
            after.append(step["sep"][1])
        side = before
        for item in step.get("single", ()):  # A template lists special tokens around a "Sequence", the text.
            if "Sequence" in item:
                side = after
            else:
                name = item["SpecialToken"]["id"]
                side.extend(step["special_tokens"][name]["ids"])
    return before, after
