"""Write a corpus, or a view of one, as a store in a folder of the user's choice."""

import contextlib
import functools
import itertools
import os
import re
import time
from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from agnostic_data.background import interruptibly
from agnostic_data.corpus.prompts import has_references
from agnostic_data.errors import DataError, advise, listing
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of, ranges
from agnostic_data.storage.failures import damaged
from agnostic_data.storage.folder import UNFINISHED, Blob, Folder, sums_name
from agnostic_data.storage.locations import local_cache_location
from agnostic_data.store.documents import SMALL, Documents, Parts
from agnostic_data.store.manifest import (
    MANIFEST,
    STORE_FILE,
    Inherited,
    Manifest,
    Member,
    Part,
    StoredTokenizer,
    read_manifest,
    token_type,
)
from agnostic_data.store.origins import RECORDS_PER_MEMBER, Lineage
from agnostic_data.store.reader import Store
from agnostic_data.store.writer import writing_parts

# A saved copy keeps the original's `part_starts`, so that a local shuffle gives the same order. That shuffle needs all
# the files of a few such parts at once. If one of them spans more files than this, they may not fit in a remote store's
# cache, so the copy uses the starts of its own files instead.
_MOST_FILES_PER_PART = 4
_CLAIM = re.compile(r"\.saving-[0-9a-f]{32}-[0-9a-f]{16}")  # A hash of what is being saved, and a random number.
_SECONDS_TO_WITHDRAW = 5.0  # So that Ctrl-C does not wait for a server that has stalled.
_CLAIM_WAITS = (0.05, 0.2, 0.75, 2.0)  # The seconds that a save gives another to withdraw.
_NO_REASON = "the reason may quote the record, so it is saved only with records=True"


def save(corpus: Documents, folder: Folder, records: bool) -> None:
    """Write a store that needs nothing outside `folder` to serve batches.

    A whole store is copied file by file. Anything else is written afresh. The manifest comes last, so that an
    interrupted save never looks finished.
    """
    if has_references(corpus):
        remedy = advise("call prompts() on what open_corpus gives", elsewhere="set prompts: true where you read it")
        raise DataError(
            f"A store of these prompts would lose their references. Save the corpus that they came from, and {remedy}."
        )
    parts = corpus.parts
    names = _names_if_free(corpus, folder, records)
    if isinstance(parts, Store) and parts.folder == folder:
        return
    with _claimed(folder, _identity(corpus, records)):
        if MANIFEST not in names:  # Another save may have finished before this one had its claim.
            names = _names_if_free(corpus, folder, records)
        manifest = _copy(corpus, folder) if isinstance(corpus, Store) else _rewrite(corpus, folder)
        manifest = _copy_origins(parts, manifest, folder, records)
        manifest.write(folder)
        # What an interrupted save left may be another corpus's, or raw records.
        own = {name for blob in manifest.blobs() for name in (blob.name, sums_name(blob.hash))}
        for name in names:
            if UNFINISHED.fullmatch(name) or (MANIFEST not in names and name not in own):
                folder.remove(name)


def _names_if_free(corpus: Documents, folder: Folder, records: bool) -> list[str]:
    """List a folder. It must be empty, hold this same corpus, or hold what an interrupted save left."""
    visible = [name for name in folder.names() if not name.startswith(".")]
    names = [name for name in visible if not UNFINISHED.fullmatch(name)]
    if MANIFEST in names and (manifest := read_manifest(folder)):
        found = _difference(Store(folder, manifest, Folder(local_cache_location(None)), None), corpus, records)
    else:
        # A save writes tokens first. So a tokenizer.json with no tokens beside it belongs to the user.
        is_ours = any(name.endswith(".tokens") for name in names) and all(map(STORE_FILE.fullmatch, names))
        found = "" if is_ours else listing(names, 3)
    if found:
        raise DataError(f"{folder.location}: this folder holds other data ({found}). Choose an empty one.")
    return visible


def _difference(store: Store, corpus: Documents, records: bool) -> str:
    """What would be lost if `corpus` were saved over `store`, or "" if nothing would."""
    parts = corpus.parts
    if store.fingerprint != corpus.fingerprint:
        return "a store of other documents"
    if (store.info.vocabulary, store.info.tokenizer_hash) != (parts.info.vocabulary, parts.info.tokenizer_hash):
        return "a store with another tokenizer, or other special ids"
    if _raw_records(store) - (_raw_records(parts) if records else set()):
        return "a store with other raw records" if records else "a store with raw records, which records=True keeps"
    # A fingerprint leaves out the columns, and has only samples of another tool's token files.
    if isinstance(corpus, Store) and _part_hashes(store) == _part_hashes(corpus):
        return ""
    if _columns_hash(store) != _columns_hash(corpus):
        return "a store with other columns"
    scans = zip(store.scan(), corpus.scan(), strict=True)
    is_same = all(np.array_equal(one.tokens.ids, other.tokens.ids) for (_, one), (_, other) in scans)
    return "" if is_same else "a store of other documents"


def _raw_records(parts: Parts) -> set[str]:
    return {lineage.member.records.hash for lineage in parts.lineages if lineage.member.records}


def _part_hashes(store: Store) -> str:
    return digest(
        [(part.tokens.hash, part.columns or None, part.token_columns or None) for part in store.manifest.parts]
    )


def _columns_hash(corpus: Documents) -> str:
    hashes = []
    for name, start in itertools.product(sorted(corpus.info.column_types), range(0, corpus.num_documents, SMALL)):
        values = corpus.column(name, np.arange(start, min(start + SMALL, corpus.num_documents)))
        hashes.append(digest(name, values.dtype.kind, values.tolist() if values.dtype.hasobject else values))
    for _, some in corpus.scan(values=True) if corpus.info.token_columns else ():
        hashes += [digest(name, values.dtype.str, values) for name, values in sorted(some.values.items())]
    return digest(hashes)


def _identity(corpus: Documents, records: bool) -> str:
    """A hash that two saves share if they write the same store, as when every rank of a run saves one corpus."""
    parts = corpus.parts
    content = _part_hashes(corpus) if isinstance(corpus, Store) else _columns_hash(corpus)
    kept = sorted(_raw_records(parts)) if records else []
    return digest(corpus.fingerprint, parts.info.vocabulary, parts.info.tokenizer_hash, content, kept)


@contextlib.contextmanager
def _claimed(folder: Folder, identity: str) -> Iterator[None]:
    """Keep saves of other corpora out of a folder.

    Object stores have no locks, and not all have conditional writes. So each save writes a file, and goes on only if
    it then lists no rival's. If two see each other, the one whose name sorts later withdraws.
    """
    prefix = f".saving-{identity}-"
    mine = [prefix + os.urandom(8).hex()]
    folder.write(mine[0], b"")
    try:
        waits = list(_CLAIM_WAITS)
        while True:
            claims = list(filter(_CLAIM.fullmatch, folder.names()))
            if not (rivals := [name for name in claims if not name.startswith(prefix)]):
                break
            if rivals[0] < prefix or not waits:
                raise DataError(
                    f"{folder.location}: another corpus is being saved here. Choose an empty folder. "
                    f"If that save was killed, delete {folder.path(rivals[0])} and save again."
                )
            time.sleep(waits.pop(0))
        yield
        mine += claims  # The manifest guards the store from here on, so a killed save's claim can go too.
    finally:
        for name in set(mine):
            with contextlib.suppress(DataError, OSError):  # If the save failed, its own error matters more.
                interruptibly(functools.partial(folder.remove, name), _SECONDS_TO_WITHDRAW)


def _copy(store: Store, folder: Folder) -> Manifest:
    """Copy a store's parts, keys and tokenizer as they are."""
    manifest = store.manifest
    blobs = [blob for part in manifest.parts for blob in part.blobs()]
    if manifest.tokenizer:
        blobs.append(manifest.tokenizer.file)
    if manifest.inherited and manifest.inherited.keys:
        blobs.append(manifest.inherited.keys)
    for blob in dict.fromkeys(blobs):
        _copy_blob(store.folder, blob, folder)
    return manifest


def _copy_origins(parts: Parts, manifest: Manifest, folder: Folder, records: bool) -> Manifest:
    """Write the files that say where the documents came from, and return `manifest` with those files added."""
    is_joined = len(parts.lineages) > 1
    members = [_copy_lineage(lineage, folder, is_joined, records) for lineage in parts.lineages]
    if is_joined and manifest.inherited:
        return replace(manifest, inherited=replace(manifest.inherited, members=members))
    num_notices = parts.manifest.num_notices if isinstance(parts, Store) else 0
    return replace(manifest, origins=members[0].origins, records=members[0].records, num_notices=num_notices)


def _copy_lineage(lineage: Lineage, folder: Folder, is_joined: bool, keeps_records: bool) -> Member:
    """Copy one store's origins, and any raw records. The copy locates a source by its label, which users see."""
    if lineage.folder is None or lineage.origins is None:
        return lineage.member
    files = [replace(file, location=file.label) for file in lineage.origins.files]
    records, skipped_lines = lineage.member.records, lineage.origins.skipped_lines
    if records and not keeps_records:
        records, skipped_lines = None, [replace(line, text=_NO_REASON) for line in skipped_lines]
    encoded = msgspec.json.encode(replace(lineage.origins, files=files, skipped_lines=skipped_lines))
    origins = folder.write(f"origins-{digest(encoded)[:16]}.json", encoded)
    if records:
        name = f"records-{records.hash[:16]}.jsonl" if is_joined else records.name
        _copy_blob(lineage.folder, records, folder, name)
        records = replace(records, name=name)
    return replace(lineage.member, origins=origins, records=records)


def _copy_blob(source: Folder, blob: Blob, folder: Folder, name: str | None = None) -> None:
    """Copy a file and check it. The copy may be given another `name`."""
    copy = replace(blob, name=name or blob.name)
    if source.size(blob.name) != blob.size or folder.copy_in(copy.name, source.path(blob.name)) != copy:
        raise damaged(source.path(blob.name), "does not have the size and hash that the manifest gives")


def _rewrite(corpus: Documents, folder: Folder) -> Manifest:
    """Write new parts that hold just the documents of `corpus`."""
    parts = corpus.parts
    dtype = "uint16" if np.can_cast(parts.info.dtype, np.uint16) else token_type(parts.info.vocabulary.size)
    # A view's parts end where those under it do, so that a local shuffle still reads few files at a time.
    edges = [0, corpus.num_documents] if corpus is parts else corpus.part_starts().tolist()
    with writing_parts(folder, corpus.fingerprint, dtype) as writer:
        for start, stop in itertools.pairwise(edges):
            for numbers, documents in corpus.scan(start, stop, values=True):
                columns = {name: corpus.column(name, numbers) for name in corpus.info.column_types}
                writer.add(documents, *_whereabouts(corpus, numbers), columns=columns)
            writer.finish_part()
    inherited = _inherit(corpus, writer.parts, folder)
    tokenizer = StoredTokenizer.write(folder, parts.info.tokenizer.definition) if parts.info.tokenizer else None
    return Manifest(
        fingerprint=corpus.fingerprint,
        dtype=dtype,
        vocabulary=parts.info.vocabulary,
        corpus_type=parts.info.corpus_type,
        tokenizer=tokenizer,
        inherited=inherited,
        parts=writer.parts,
    )


def _inherit(corpus: Documents, written: list[Part], folder: Folder) -> Inherited:
    """What the copy needs in order to split and shuffle as `corpus` does.

    It holds the corpus's record keys and part starts, and not the steps that made the corpus, so any view can be saved.
    """
    keys = None
    if corpus is not corpus.parts:
        keys = folder.write(f"{corpus.fingerprint}.keys", corpus.record_keys().astype("<u8"))
    part_starts = corpus.part_starts()
    file_starts = offsets_of([part.num_documents for part in written])
    files_per_part = file_starts.searchsorted(part_starts[1:]) - file_starts.searchsorted(part_starts[:-1], "right") + 1
    if (files_per_part > _MOST_FILES_PER_PART).any():
        part_starts = file_starts
    first, *others = corpus.lineages
    return Inherited(keys, part_starts.tolist(), [] if others else first.member.token_files, corpus.num_splits)


def _whereabouts(corpus: Documents, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int]]]:
    """The records that these documents came from, the lines on which they start, and their marks.

    A mark is a token's offset and the number of newlines before it. A token's line is found from the nearest one.
    """
    parts = corpus.parts
    roots = corpus.roots(numbers)
    records, root_lines = parts.records_and_lines(roots)
    if not any(lineage.has_plain_text for lineage in parts.lineages):
        return records, root_lines, []
    # A chunk from the middle of a plain text may start on a later line than the text does.
    addresses, lengths = corpus.locate(numbers)
    tokens_before = addresses - parts.locate(roots)[0]
    lines = root_lines.copy()
    is_plain_text = np.array([lineage.has_plain_text for lineage in parts.lineages])[records // RECORDS_PER_MEMBER]
    for chunk in np.flatnonzero(is_plain_text & (tokens_before > 0)):
        lines[chunk] = parts.origin_at(int(roots[chunk]), int(addresses[chunk])).line
    return records, lines, _marks(parts, roots, tokens_before, lengths, lines - root_lines)


def _marks(
    store: Parts, roots: np.ndarray, tokens_before: np.ndarray, lengths: np.ndarray, lines_before: np.ndarray
) -> list[tuple[int, int]]:
    """The marks inside some stretches of stored documents, renumbered for a file that holds just those stretches.

    Args:
        store: What holds the documents.
        roots: The document that each stretch lies in.
        tokens_before: How many tokens of that document come before the stretch.
        lengths: Each stretch's number of tokens.
        lines_before: How many newlines of that document come before the stretch.
    """
    new_starts = offsets_of(lengths)
    marks: list[tuple[int, int]] = []
    for part, places, numbers in store.by_part(roots):
        index = store.index(part)
        starts = index.offsets[numbers] + tokens_before[places]
        firsts = index.marks[:, 0].searchsorted(starts, "right")
        counts = np.maximum(index.marks[:, 0].searchsorted(starts + lengths[places]) - firsts, 0)
        offsets, newlines = index.marks[ranges(firsts, counts)].T
        offsets = offsets + np.repeat(new_starts[places] - starts, counts)
        newlines = newlines - np.repeat(lines_before[places], counts)
        marks += zip(offsets.tolist(), newlines.tolist(), strict=True)
    return sorted(marks)
