"""Read a `tokenizer.json` together with the files beside it, as transformers' `AutoTokenizer` does."""

import copy
import functools
from typing import Any

import msgspec

from agnostic_data.errors import DataError
from agnostic_data.store.tokenized import ROLES, Definition
from agnostic_data.tokenizers import families
from agnostic_data.tokenizers.declared_tokens import STANDARD_NAMES, DeclaredTokens, Token
from agnostic_data.tokenizers.huggingface import HuggingFaceTokenizer, import_tokenizers, parse
from agnostic_data.tokenizers.repository import Repository
from agnostic_data.tokenizers.tokenizer import SPLITS_SPECIAL, choose_template, named_templates

# The files that may say which tokens are special, in the order they are read, with the ending of their keys.
_ROLE_FILES = (("tokenizer_config.json", "_token"), ("config.json", "_token_id"), ("special_tokens_map.json", "_token"))

Sections = dict[str, Any]  # The top level of a tokenizer.json. A section stays `msgspec.Raw` unless it is changed.
Roles = dict[str, str | int]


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
        data = _with_tokens(data, tokens)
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


def _family(files: Repository, config: dict[str, Any]) -> families.Family | None:
    """The family of the class that the configs name, or else of the model's type."""
    if name := config.get("tokenizer_class"):
        return families.of_class(name)
    model = files.read_json("config.json", needed=False)
    if name := model.get("tokenizer_class"):
        return families.of_class(name)
    return families.of_model_type(model.get("model_type"))


def _changed_steps(sections: Sections, family: families.Family, files: Repository, config: dict[str, Any]) -> Sections:
    """The steps that the config's settings change, if there are any."""
    steps = {name: _section(sections, name) for name in ("normalizer", "pre_tokenizer")}
    edited = copy.deepcopy(steps)
    family.apply(edited, config)
    if edited == steps:
        return {}
    # For many other types of model, such as Mistral and Phi-3, transformers ignores the class that the config names.
    model_type = files.read_json("config.json", needed=False).get("model_type")
    return edited if not model_type or families.of_model_type(model_type) else {}


def _with_tokens(data: bytes, tokens: list[Token]) -> bytes:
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


def _names(declared: DeclaredTokens, family: families.Family | None, ids: dict[str, int]) -> dict[str, str | None]:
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
