"""Make a `Tokenizer` from what the user passed, or from the definition that a store kept."""

import copy
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from agnostic_data.errors import DataError, a_type, advise, marked, require, suggest
from agnostic_data.storage.locations import check_location
from agnostic_data.store.tokenized import ROLES, Definition
from agnostic_data.tokenizers.byte_tokenizer import ByteTokenizer
from agnostic_data.tokenizers.huggingface import HuggingFaceTokenizer, without_batching
from agnostic_data.tokenizers.other_libraries import SentencePieceTokenizer, TiktokenTokenizer
from agnostic_data.tokenizers.pretrained import from_pretrained
from agnostic_data.tokenizers.python_tokenizer import PythonTokenizer
from agnostic_data.tokenizers.repository import HubRepository, LocalRepository, Repository, read_file
from agnostic_data.tokenizers.tokenizer import Tokenizer, choose_template, named_templates, names_of

_KINDS: dict[str, Callable[[Definition], Tokenizer]] = {
    "tokenizers": HuggingFaceTokenizer,
    "bytes": ByteTokenizer,
    "sentencepiece": SentencePieceTokenizer,
    "tiktoken": TiktokenTokenizer,
    "python": PythonTokenizer,
}
_CHOICES = 'Pass a hub name, a folder, a tokenizer.json, a SentencePiece model, "bytes" or a tokenizer object.'
_UTF8_BOM = b"\xef\xbb\xbf"


def from_definition(definition: Definition) -> Tokenizer:
    """Rebuild the tokenizer that a store kept."""
    if definition.kind not in _KINDS:
        raise DataError(f"This store's tokenizer is of the unknown kind {definition.kind!r}. Upgrade agnostic-data.")
    return _KINDS[definition.kind](definition)


def load_tokenizer(given: Any, trust_remote_code: bool = False) -> Tokenizer:
    """Load the tokenizer that the user asked for.

    Args:
        given: A hub name, a folder, a file, "bytes" or a tokenizer object. For a name or a path, the files there
            define the ids. For an object, we give the ids that the object itself would.
        trust_remote_code: Whether to run the Python code that a tokenizer's repository may come with.
    """
    if isinstance(given, Tokenizer):
        return given
    if not isinstance(given, str | os.PathLike):
        return _from_object(given)
    name = os.path.expanduser(check_location("tokenizer", given))
    if given == "bytes":
        return ByteTokenizer(Definition("bytes", b""))
    if os.path.isfile(name):
        return _from_file(name)
    if os.path.isdir(name):
        return _from_repository(LocalRepository(name), trust_remote_code)
    on_hub = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(\w[\w./-]*))?", name)
    if not on_hub or name.endswith((".json", ".model")):
        raise DataError(f"{name}: no such tokenizer file or folder. {_CHOICES}")
    try:
        files = HubRepository(on_hub[1], on_hub[2])
    except DataError as error:
        raise DataError(
            f"{name}: no such tokenizer file or folder.{suggest(name, ['bytes'])} As a name on the hub, it can't "
            f"be fetched: {marked(error).removeprefix(f'{on_hub[1]}: ')}"
        ) from None
    return _from_repository(files, trust_remote_code)


def _from_object(given: Any) -> Tokenizer:
    """Tell an object's library by its attributes, so that no library has to be imported to ask."""
    if hasattr(given, "to_str") and hasattr(given, "encode_batch"):
        return _from_tokenizers_object(given)
    if hasattr(given, "serialized_model_proto"):
        roles: dict[str, str | int] = {"adds_bos": 1} if getattr(given, "_add_bos", False) else {}
        return SentencePieceTokenizer(Definition("sentencepiece", given.serialized_model_proto(), roles))
    if hasattr(given, "_mergeable_ranks"):
        return TiktokenTokenizer(TiktokenTokenizer.define(given))
    if hasattr(given, "get_vocab") and hasattr(given, "all_special_tokens"):
        return _from_transformers_object(given)
    raise DataError(f"The tokenizer is {a_type(given)}. {_CHOICES}")


def _from_tokenizers_object(given: Any) -> Tokenizer:
    if getattr(given, "encode_special_tokens", False):
        raise DataError("This tokenizer has encode_special_tokens on, which its definition can't hold. Turn it off.")
    try:
        return HuggingFaceTokenizer(Definition("tokenizers", without_batching(given.to_str())))
    except Exception as error:
        raise DataError(f"This tokenizer can't be saved ({error}). Use one without Python components.") from None


def _from_transformers_object(given: Any) -> Tokenizer:
    """Use the object's `tokenizer.json` if that alone decides its ids. Otherwise call the object itself."""
    is_stock_class = type(given).__module__.startswith("transformers.")
    splits_special_tokens = getattr(given, "split_special_tokens", False)
    if not is_stock_class or splits_special_tokens or not hasattr(given, "backend_tokenizer"):
        # Encoding changes a transformers tokenizer's settings, so we work on a copy.
        return PythonTokenizer.of(copy.deepcopy(given))
    roles = {role: token for role in ROLES if (token := getattr(given, f"{role}_token_id", None)) is not None}
    templates = named_templates(given.chat_template)
    definition = Definition("tokenizers", without_batching(given.backend_tokenizer.to_str()), roles, names_of(given))
    return HuggingFaceTokenizer(definition, functools.partial(choose_template, templates))


def _from_file(path: str) -> Tokenizer:
    """Load a file that is either JSON or a SentencePiece model."""
    folder, name = os.path.split(path)
    data = read_file(path) or b""
    if not data.lstrip(_UTF8_BOM + b" \t\r\n").startswith(b"{"):
        return _from_sentencepiece(path, data)
    if name == "tokenizer.json":
        return _from_json(path, data, LocalRepository(folder or "."))
    # The configs in the same folder may belong to another tokenizer, so they are not read.
    return _from_json(path, data, Repository(path))


def _from_repository(files: Repository, trust_remote_code: bool) -> Tokenizer:
    """Load from a folder or the hub. Tries `tokenizer.json`, then transformers, then a SentencePiece model."""
    name, read = files.name, files.read
    data = read("tokenizer.json")
    config = files.read_json("tokenizer_config.json")
    has_code = "auto_map" in config
    runs_code = has_code and trust_remote_code
    if data and not runs_code:
        return _from_json(name, data, files)
    if has_code and not trust_remote_code:
        raise DataError(
            f"{name}: this tokenizer runs its own code. If you trust it, pass {advise(trust_remote_code=True)}."
        )
    if config or read("config.json"):
        for file in ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"):
            read(file, needed=False)  # transformers would take a failed fetch of one of these for a missing file.
        loader = require("transformers", "hf").AutoTokenizer
        try:
            return _from_object(
                loader.from_pretrained(name, revision=files.revision, trust_remote_code=trust_remote_code)
            )
        except (OSError, ValueError) as error:
            raise DataError(f"{name}: the tokenizer can't be loaded ({error}). {_CHOICES}") from None
    if data := read("tokenizer.model") or read("spiece.model"):
        return _from_sentencepiece(name, data)
    raise DataError(
        f"{name}: no tokenizer was found. Check the name, your connection and your access token. {_CHOICES}"
    )


def _from_sentencepiece(name: str, data: bytes) -> Tokenizer:
    if not data.startswith(b"\n"):  # A model is a protobuf that starts with field 1, whose tag is this byte.
        raise DataError(f"{name}: this is neither a tokenizer.json nor a SentencePiece model. {_CHOICES}")
    return SentencePieceTokenizer(Definition("sentencepiece", data))


def _from_json(name: str, data: bytes, files: Repository) -> Tokenizer:
    """Load the `tokenizer.json` in `data`. `files` holds the configs and the chat template that go with it."""
    try:
        data = without_batching(data.removeprefix(_UTF8_BOM))
    except ValueError as error:
        raise DataError(f"{name}: this is not a tokenizer.json ({error}). {_CHOICES}") from None
    return from_pretrained(data, files)
