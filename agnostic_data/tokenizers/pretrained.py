"""Read a `tokenizer.json` together with the files beside it, as transformers' `AutoTokenizer` does."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from agnostic_data.errors import DataError
from agnostic_data.store.tokenized import ROLES, Definition
from agnostic_data.tokenizers.fast_engine import steps_of
from agnostic_data.tokenizers.huggingface import HuggingFaceTokenizer, import_tokenizers, parse
from agnostic_data.tokenizers.repository import Repository
from agnostic_data.tokenizers.tokenizer import SPLITS_SPECIAL, choose_template, named_templates

# The files that may say which tokens are special, in the order they are read, with the ending of their keys.
_ROLE_FILES = (("tokenizer_config.json", "_token"), ("config.json", "_token_id"), ("special_tokens_map.json", "_token"))

Sections = dict[str, Any]  # The top level of a tokenizer.json. A section stays `msgspec.Raw` unless it is changed.
Roles = dict[str, str | int]
Steps = dict[str, Any]  # The "normalizer" and the "pre_tokenizer" of a tokenizer.json.
Settings = dict[str, Any]  # The content of a tokenizer_config.json.


def _find(step: dict[str, Any] | None, kind: str) -> dict[str, Any]:
    """The step of this type, which may be inside a sequence. It is empty if there is none."""
    return next((member for member in steps_of(step) if member.get("type") == kind), {})


def _as_it_is(steps: Steps, settings: Settings) -> None:
    pass


def _gpt2(steps: Steps, settings: Settings) -> None:
    byte_level = _find(steps["pre_tokenizer"], "ByteLevel")
    adds_space = bool(settings.get("add_prefix_space"))
    if byte_level and byte_level.get("add_prefix_space") != adds_space:
        steps["pre_tokenizer"] = {**byte_level, "add_prefix_space": adds_space, "use_regex": True}


def _qwen2(steps: Steps, settings: Settings) -> None:
    _find(steps["pre_tokenizer"], "ByteLevel")["add_prefix_space"] = bool(settings.get("add_prefix_space"))


def _bert(steps: Steps, settings: Settings) -> None:
    normalizer = _find(steps["normalizer"], "BertNormalizer")
    normalizer["lowercase"] = bool(settings.get("do_lower_case", True))
    normalizer["handle_chinese_chars"] = bool(settings.get("tokenize_chinese_chars", True))
    normalizer["strip_accents"] = settings.get("strip_accents")


def _xlm_roberta(steps: Steps, settings: Settings) -> None:
    _set_prepend_scheme(steps, "always" if settings.get("add_prefix_space", True) else "never")


def _llama(steps: Steps, settings: Settings) -> None:
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    if _find(steps["normalizer"], "Prepend") and scheme != "always":  # This is how older files spell "always".
        steps["normalizer"] = None
        steps["pre_tokenizer"] = {"type": "Metaspace", "replacement": "\u2581", "split": False}
    _set_prepend_scheme(steps, scheme)


def _set_prepend_scheme(steps: Steps, scheme: str) -> None:
    """Say where a Metaspace step puts a space: before the "first" stretch of text, "always" or "never"."""
    metaspace = _find(steps["pre_tokenizer"], "Metaspace")
    older_spelling = "always" if metaspace.get("add_prefix_space", True) else "never"
    if metaspace.get("prepend_scheme", older_spelling) != scheme:
        metaspace.pop("add_prefix_space", None)
        metaspace["prepend_scheme"] = scheme


class Family(NamedTuple):
    """Tokenizer classes of transformers that read their settings alike, and have the same default special tokens.

    Such a class keeps only the file's vocabulary, and builds the other steps anew. We keep the file's steps, which the
    model was trained with, and change one only where the class would read a setting that is at odds with it.
    """

    classes: tuple[str, ...]  # Without "Tokenizer" or "Fast" at the end.
    model_types: tuple[str, ...]  # The values of `model_type` in config.json that stand for one of the classes.
    tokens: dict[str, str]  # The default special tokens, by role.
    apply: Callable[[Steps, Settings], None] = _as_it_is  # Edits the steps to agree with the settings.


_END = "<|endoftext|>"
_LLAMA = {"bos": "<s>", "unk": "<unk>"}
_ROBERTA = {**_LLAMA, "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
FAMILIES = (
    Family(("PreTrained", "TokenizersBackend"), (), {}),
    Family(("GPT2",), ("gpt2", "gpt_neo", "gptj", "opt"), {"bos": _END, "unk": _END}, _gpt2),
    Family(("GPTNeoX",), ("gpt_neox", "mamba"), {"bos": _END, "unk": _END, "pad": "<|padding|>"}, _gpt2),
    Family(("Roberta", "Bart", "Longformer"), ("roberta", "bart", "longformer"), _ROBERTA, _gpt2),
    Family(("Qwen2",), ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), {"unk": _END, "pad": _END}, _qwen2),
    Family(("Bert", "DistilBert", "Electra"), ("bert", "distilbert", "electra"), _BERT, _bert),
    Family(("XLMRoberta",), ("xlm-roberta",), _ROBERTA, _xlm_roberta),
    Family(("Llama",), ("llama",), _LLAMA, _llama),
    Family(("T5",), ("t5", "mt5"), {"unk": "<unk>", "pad": "<pad>"}),
)


def _of_class(name: Any) -> Family | None:
    """The family of a config's `tokenizer_class`. None if it is not one that we know."""
    stem = str(name).removesuffix("Fast").removesuffix("Tokenizer")
    return next((family for family in FAMILIES if stem in family.classes), None)


def _of_model_type(model_type: Any) -> Family | None:
    """The family that transformers picks for a model whose tokenizer names no class."""
    return next((family for family in FAMILIES if model_type in family.model_types), None)


# A token that the vocabulary lacks gets the next free id, so this order matters.
STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Token(msgspec.Struct, frozen=True):
    """The arguments of a `tokenizers.AddedToken`."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # The default is the opposite of `special`.
    special: bool = False


class DeclaredTokens(msgspec.Struct):
    """What a folder says of its tokens, apart from its `tokenizer.json`."""

    named: dict[str, Token | None]  # By a name such as "sep_token". None says that there is no such token.
    extra: list[Token]  # Special tokens that have no name.
    numbered: dict[int, Token]  # Added tokens, by the id that they were saved with.

    @classmethod
    def read(cls, files: Repository, config: dict[str, Any], in_file: dict[int, Token]) -> "DeclaredTokens":
        """Merge `config` with the older files. `in_file` holds the added tokens of the `tokenizer.json`."""
        try:
            if "added_tokens_decoder" not in config:
                return cls._read_older_files(files, config, in_file)
            numbered = msgspec.convert(config["added_tokens_decoder"], dict[int, Token], str_keys=True)
            return cls(_named(config), _extra(config), numbered)
        except msgspec.ValidationError as error:
            raise DataError(
                f"{files.name}: a token in the tokenizer's configs is malformed ({error}). Fix it."
            ) from None

    @classmethod
    def _read_older_files(
        cls, files: Repository, config: dict[str, Any], in_file: dict[int, Token]
    ) -> "DeclaredTokens":
        """Only a config without `added_tokens_decoder` leaves these files a say. They then outrank it."""
        token_map = files.read_json("special_tokens_map.json", needed=False)
        named = _named(config) | _named(token_map)
        named |= {name: token for name, token in _named(config).items() if name not in STANDARD_NAMES}
        extra = _extra(config) + _listed(token_map, "extra_special_tokens")
        special = {token.content for token in extra}
        ids = msgspec.convert(files.read_json("added_tokens.json", needed=False), dict[str, int])
        numbered = {token_id: Token(text, special=text in special) for text, token_id in ids.items()}
        standard = {token.content for name in STANDARD_NAMES if (token := named.get(name))}
        numbered |= {ids[text]: Token(text, special=True) for text in standard & ids.keys()}
        return cls(named, extra or _listed(token_map, "additional_special_tokens"), numbered | in_file)

    def to_add(self, in_file: dict[int, Token], has_normalizer: bool) -> list[Token]:
        """The tokens that the `tokenizer.json` lacks, or holds with other flags, in the order that they get ids."""

        def effect(token: Token) -> Token:
            normalized = not token.special if token.normalized is None else token.normalized
            return msgspec.structs.replace(token, normalized=normalized and has_normalizer)

        present = set(map(effect, in_file.values()))
        tokens = [token for _, token in sorted(self.numbered.items()) if effect(token) not in present]
        known = {token.content for token in [*in_file.values(), *tokens]}
        names = dict.fromkeys([*STANDARD_NAMES, *self.named])
        named = [token for name in names if (token := self.named.get(name))]
        for token in named + self.extra:
            if token.content and token.content not in known:
                known.add(token.content)
                tokens.append(token)
        special = {token.content for token in named}
        return [msgspec.structs.replace(token, special=token.special or token.content in special) for token in tokens]


def _special(value: Any) -> Token:
    """A special token, which is saved as its text or as an object with flags."""
    return msgspec.convert({**(value if isinstance(value, dict) else {"content": value}), "special": True}, Token)


def _named(settings: dict[str, Any]) -> dict[str, Token | None]:
    """Every key that ends in "_token" and holds one, and the keys of `extra_special_tokens` if that is an object."""
    values = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        values |= extra
    return {
        name: None if value is None else _special(value)
        for name, value in values.items()
        if isinstance(value, str | dict | None)  # This leaves out settings such as "add_bos_token".
    }


def _listed(settings: dict[str, Any], key: str) -> list[Token]:
    values = settings.get(key)
    return [_special(value) for value in values] if isinstance(values, list) else []


def _extra(settings: dict[str, Any]) -> list[Token]:
    return _listed(settings, "extra_special_tokens") or _listed(settings, "additional_special_tokens")


def from_pretrained(data: bytes, files: Repository) -> HuggingFaceTokenizer:
    """The tokenizer in `data`, with whatever `files` add to it.

    Where they add nothing, the definition holds `data` byte for byte, since stores are compared by its hash.
    """
    config = files.read_json("tokenizer_config.json")
    sections: Sections = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    in_file = _added_tokens(sections)
    declared = DeclaredTokens.read(files, config, in_file)
    family = _family(files, config)
    if family and (steps := _changed_steps(sections, family, files, config)):
        data = msgspec.json.encode(sections | steps)
    if tokens := declared.to_add(in_file, has_normalizer=_section(sections, "normalizer") is not None):
        data = _with_tokens(data, tuple(tokens))
        in_file = _added_tokens(msgspec.json.decode(data, type=dict[str, msgspec.Raw]))
    ids = {token.content: token_id for token_id, token in in_file.items()}
    roles = _roles(data, files, declared, ids)
    if config.get("split_special_tokens"):
        roles[SPLITS_SPECIAL] = 1
    definition = Definition("tokenizers", data, roles, _names(declared, family, ids))
    return HuggingFaceTokenizer(definition, functools.partial(_chat_template, files, config))


def _section(sections: Sections, name: str) -> Any:
    return msgspec.json.decode(sections.get(name, b"null"))


def _added_tokens(sections: Sections) -> dict[int, Token]:
    try:
        return {entry["id"]: msgspec.convert(entry, Token) for entry in _section(sections, "added_tokens") or []}
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"The tokenizer's added_tokens can't be loaded ({error}). Save it again.") from None


def _family(files: Repository, config: dict[str, Any]) -> Family | None:
    """The family of the class that the configs name, or else of the model's type."""
    if name := config.get("tokenizer_class"):
        return _of_class(name)
    model = files.read_json("config.json", needed=False)
    if name := model.get("tokenizer_class"):
        return _of_class(name)
    return _of_model_type(model.get("model_type"))


def _changed_steps(sections: Sections, family: Family, files: Repository, config: dict[str, Any]) -> Sections:
    """The steps that the config's settings change, if there are any."""
    steps = {name: _section(sections, name) for name in ("normalizer", "pre_tokenizer")}
    edited = copy.deepcopy(steps)
    family.apply(edited, config)
    if edited == steps:
        return {}
    # For many other types of model, such as Mistral and Phi-3, transformers ignores the class that the config names.
    model_type = files.read_json("config.json", needed=False).get("model_type")
    return edited if not model_type or _of_model_type(model_type) else {}


@functools.lru_cache(2)
def _with_tokens(data: bytes, tokens: tuple[Token, ...]) -> bytes:
    """Add tokens to a `tokenizer.json`. The library does it, so they get the ids that they get in transformers."""
    tokenizer = parse(data)
    flags = (
        {key: value for key, value in msgspec.structs.asdict(token).items() if value is not None} for token in tokens
    )
    tokenizer.add_tokens([import_tokenizers().AddedToken(**arguments) for arguments in flags])
    added = msgspec.json.decode(tokenizer.to_str(), type=dict[str, msgspec.Raw])["added_tokens"]
    return msgspec.json.encode(msgspec.json.decode(data, type=dict[str, msgspec.Raw]) | {"added_tokens": added})


def _roles(data: bytes, files: Repository, declared: DeclaredTokens, ids: dict[str, int]) -> Roles:
    """The special tokens by role. Those that transformers would name outrank those that the configs merely suggest."""
    suggested = _suggested_roles(files)
    roles = dict(suggested)
    for role in ROLES:
        if token := declared.named.get(f"{role}_token"):
            if roles.get(role) != ids.get(token.content, token.content):
                roles[role] = token.content
        elif f"{role}_token" in declared.named and isinstance(roles.get(role), str):
            del roles[role]
    if roles == suggested:
        return roles
    # Roles are part of the fingerprint, so one that changes no id is left out.
    before, after = (HuggingFaceTokenizer(Definition("tokenizers", data, one)).vocabulary for one in (suggested, roles))
    return suggested if before == after else roles


def _suggested_roles(files: Repository) -> Roles:
    """The special tokens that any config gives, by role, as text or as ids.

    An earlier file wins, and we stop once EOS is known. The tokenizer's own config comes first because the model's
    may give ids that the tokenizer has no use for.
    """
    roles: Roles = {}
    for file, key_ending in _ROLE_FILES:
        settings = files.read_json(file)
        for role in ROLES:
            token = settings.get(role + key_ending)
            if isinstance(token, dict):  # A saved AddedToken.
                token = token.get("content")
            if isinstance(token, str) or (isinstance(token, int) and token >= 0):
                roles.setdefault(role, token)
        if "eos" in roles:
            break
    return roles


def _names(declared: DeclaredTokens, family: Family | None, ids: dict[str, int]) -> dict[str, str | None]:
    """The special tokens that a chat template sees. A family's default counts only if the tokenizer has that token."""
    names: dict[str, str | None] = {}
    if family:
        names = dict.fromkeys(STANDARD_NAMES)
        names |= {f"{role}_token": text for role, text in family.tokens.items() if text in ids}
    return names | {name: token.content if token else None for name, token in declared.named.items()}


def _chat_template(files: Repository, config: dict[str, Any], with_tools: bool) -> str | None:
    """The template for chats with tools or without. Template files replace all of the config's templates."""
    in_config = named_templates(config.get("chat_template"))
    in_files = {}
    if default := files.read("chat_template.jinja", needed=not in_config):
        in_files["default"] = default
    if with_tools and (tool_use := files.read("additional_chat_templates/tool_use.jinja", needed=False)):
        in_files["tool_use"] = tool_use
    try:
        templates = {name: source.decode() for name, source in in_files.items()} or in_config
    except UnicodeDecodeError as error:
        raise DataError(f"{files.name}: a chat template is not UTF-8 ({error}). Save it as UTF-8.") from None
    # The last file is where the processors of vision models keep their template.
    templates = templates or named_templates(files.read_json("chat_template.json").get("chat_template"))
    return choose_template(templates, with_tools)
