"""Train a BPE tokenizer on a source."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec

from agnostic_data.build.filters import NONE_KEPT, check_fields_were_seen
from agnostic_data.build.request import check_request
from agnostic_data.build.source import Source, no_documents, scan_source
from agnostic_data.build.workers import Workers
from agnostic_data.errors import DataError, RecordError, check_choice, check_int, marked
from agnostic_data.hashing import digest
from agnostic_data.schemas.schema import Schema
from agnostic_data.sources.scanning import Scanner, check_unchanged
from agnostic_data.sources.types import LongText, ReadOptions
from agnostic_data.storage.checked import recall, seal
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, cache_location
from agnostic_data.store.origins import Notice
from agnostic_data.store.tokenized import MAX_ID
from agnostic_data.tokenizers.huggingface import import_tokenizers

_RESERVED = {"byte_level": ("<pad>", "<s>", "</s>"), "whitespace": ("<pad>", "<unk>", "\n")}
_STRING_SIZE = 1 << 16


def train_tokenizer(
    source: Any,
    vocab_size: int,
    *,
    pre_tokenizer: Literal["byte_level", "whitespace"] = "byte_level",
    special_tokens: Sequence[str] | None = None,
    schema: Schema | None = None,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    storage_options: dict[str, Any] | None = None,
    limit: int | None = None,
    filters: Sequence[Any] | None = None,
    encoding: str | None = None,
    cache_dir: Location | None = None,
) -> Any:
    """Train a byte-pair encoding (BPE) tokenizer on a source, and return it as a `tokenizers.Tokenizer`.

    You can pass the result to `tokenize`. It is cached, so a later call with the same text and settings returns the
    same tokenizer without training again.

    Args:
        source: The text to train on: any source that `tokenize` takes.
        vocab_size: How many tokens the vocabulary should have, special tokens included. If the text is too short to
            give that many, or its alphabet alone needs more, a warning gives the real size.
        pre_tokenizer: How text is split into words. With "byte_level", the default, any text decodes back to itself.
            "whitespace" loses the spacing, and turns characters that it has not seen into ``<unk>``.
        special_tokens: The tokens to reserve. The default is ``<pad>``, ``<s>`` and ``</s>`` for "byte_level", and
            ``<pad>``, ``<unk>`` and a newline for "whitespace", which gets ``<unk>`` even if you leave it out.
        schema: Which fields of a record to use and what they mean, such as ``ad.Text("body")`` or ``ad.Chat()``.
            By default it is detected from the first record. Every text that it would tokenize is trained on.
        split: Which split to read, such as "train". By default the source must have only one.
        subset: Which subset to read, of a hub repository or of a folder whose README declares subsets.
        revision: The branch, tag or commit of a source on the hub. By default it is the one in the URL, as in
            ``hf://owner/name@v1``, or else the main branch.
        storage_options: Options for fsspec, such as the keys and endpoint of an object store. They are never saved.
        limit: Read only the first this many records, counted before `filters`. By default all are read.
        filters: Keep only the records that meet all these conditions, in pyarrow's notation: ``[("score", ">=", 3)]``.
            With a list of such lists, a record is kept if it meets any one list. By default all are kept.
        encoding: The files' text encoding, such as "cp1252". By default it is UTF-8, or what a byte-order mark says.
        cache_dir: The folder or URL of the cache, with the same default as for `tokenize`.

    >>> import agnostic_data as ad
    >>> tokenizer = ad.train_tokenizer([{"text": "to be or not to be"}], 261)
    >>> tokenizer.get_vocab_size(), tokenizer.decode(tokenizer.encode("be, é").ids)
    (261, 'be, é')
    """
    tokenizers = import_tokenizers()
    check_int("vocab_size", vocab_size, maximum=MAX_ID + 1)
    check_choice("pre_tokenizer", pre_tokenizer, _RESERVED)
    is_list = isinstance(special_tokens, Iterable | None) and not isinstance(special_tokens, str)
    reserved = list(_RESERVED[pre_tokenizer] if special_tokens is None else special_tokens) if is_list else []
    if not is_list or not all(isinstance(token, str) and token for token in reserved):
        raise DataError(f"special_tokens is {special_tokens!r}. Pass a list of strings.")
    if pre_tokenizer == "whitespace" and "<unk>" not in reserved:
        reserved.append("<unk>")  # Without it, unseen characters would vanish.
    request = check_request(schema, ReadOptions(encoding=encoding), limit, filters)
    cache = Folder(cache_location(cache_dir))
    scanner, trained = Scanner(cache), cache.child("tokenizers")
    with tempfile.TemporaryDirectory() as scratch:
        files = request.find(source, Folder(scratch), cache_dir, split, subset, revision, storage_options)
        scanned = scan_source(files, request, None, scanner, Workers(None, None), cache)
        name = f"{digest(scanned.content(), int(vocab_size), pre_tokenizer, reserved)}.json"
        if (definition := recall(trained, name, msgspec.Raw)) is None:
            definition = msgspec.Raw(_train(_texts(scanned), vocab_size, pre_tokenizer, reserved).encode())
            trained.write(name, seal(definition))
            scanner.remember()
    return tokenizers.Tokenizer.from_buffer(bytes(definition))


def _train(texts: Iterator[str], vocab_size: int, pre_tokenizer: str, reserved: list[str]) -> str:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    alphabet = []
    if pre_tokenizer == "byte_level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=list(reserved), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def _texts(source: Source) -> Iterator[str]:
    reading, kept_any = source.recipe.reading(), False
    for file, scan in zip(source.files, source.scans, strict=True):
        with contextlib.closing(reading.over(source.recipe.encoder.texts, file, scan.whole)) as results:
            for line, texts in results:
                if isinstance(texts, RecordError):
                    raise DataError(f"{file.label}:{line}: {marked(texts)}")
                if isinstance(texts, Notice):
                    continue
                kept_any = True
                for text in texts:
                    if isinstance(text, str) and len(text) < _STRING_SIZE:
                        yield text
                    else:
                        yield from _between_words(text.chunks if isinstance(text, LongText) else iter([text]))
        check_unchanged(file, scan.version)
    check_fields_were_seen(source.files[0].label, reading.filter.unseen, reading.filter.keys)
    if source.recipe.filters and not kept_any:
        raise no_documents(source.files, NONE_KEPT)


def _between_words(chunks: Iterator[str]) -> Iterator[str]:
    """Cut a text at spaces into short strings, since the trainer holds hundreds of strings at once."""
    held = ""
    for chunk in chunks:
        for at in range(0, len(chunk), _STRING_SIZE):
            held += chunk[at : at + _STRING_SIZE]
            if len(held) >= _STRING_SIZE:
                cut = max(held.rfind(" "), 0) or max(held.rfind("\n"), 0) or len(held)
                yield held[:cut]
                held = held[cut:]
    yield held
