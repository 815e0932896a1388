"""Build a store as the first release cut it, to check a state that was saved on such a store.

That release read a file whole if its encoding was named, even as UTF-8. And with ``per="line"`` it cut text at lines,
even between separators. Other cuts give other parts, and so another fingerprint. When a saved state has a fingerprint
that does not match, `as_first_cut` builds that older store, to see whether the state was saved on it.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

from msgspec.structs import replace

from agnostic_data.build.build import cached_store
from agnostic_data.build.opening import READERS
from agnostic_data.build.source import Source
from agnostic_data.build.workers import Workers
from agnostic_data.corpus.views import Chunks, Share
from agnostic_data.sources.cutting import can_split
from agnostic_data.sources.file_formats import FORMATS
from agnostic_data.storage.folder import Folder
from agnostic_data.store.documents import Documents
from agnostic_data.store.reader import Store
from agnostic_data.tokenizers.tokenizer import Tokenizer


def first_release_builder(cache: Folder, source: Source, encoding: str | None) -> Callable[[Store], Store] | None:
    """A function that builds that store, and can be pickled. None if the first release made today's cuts."""
    options = source.recipe.options
    cut_options = replace(options, encoding=encoding, separator=None)
    same_rules = all(can_split(format, cut_options) == can_split(format, options) for format in FORMATS)
    if same_rules or source.recipe.mapper or not any(scan.slices for scan in source.scans):  # It had no `map`.
        return None
    return partial(_build, cache, source._replace(cut_options=cut_options))


def _build(cache: Folder, source: Source, store: Store) -> Store:
    if records := store.manifest.records:  # The source was in memory, and only the store's copy of it is left.
        source = source.read_from(store.folder.path(records.name))
    tokenizer = cast("Tokenizer | None", store.info.tokenizer)
    return Store(*cached_store(cache, source, tokenizer, Workers(None, None)), store.local_cache, READERS)


def as_first_cut(documents: Documents) -> Documents:
    """These documents as the first release made them. Its only views were chunks and splits."""
    if isinstance(documents, Store):
        return documents.recut(documents) if documents.recut else documents
    if not isinstance(documents, Chunks | Share) or (whole := as_first_cut(documents.whole)) is documents.whole:
        return documents
    if isinstance(documents, Chunks):
        return Chunks(whole, documents.size)
    return Share(whole, documents.low, documents.high, documents.seed)
