"""A stream's files as they were first listed, and how to name those that have changed since."""

import collections
import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from agnostic_data.background import thread_pool
from agnostic_data.errors import DataError, advise, counted, listing
from agnostic_data.hashing import Hasher, digest, random_key
from agnostic_data.order.description import Summary
from agnostic_data.sources.decoding import opened, raw_chunks
from agnostic_data.sources.scanning import stamp_file
from agnostic_data.sources.types import SourceFile
from agnostic_data.storage.failures import POINTER_BYTES
from agnostic_data.storage.locations import Stamp, is_remote, listed_stamps
from agnostic_data.storage.urls import Url, revealed

T = TypeVar("T")
R = TypeVar("R")

_COMMIT = re.compile(r"^(hf://[^@]+)@([0-9a-f]{40})/")
_FEW_FILES = 4  # These are looked up one by one, since their folder may hold a great many others.
_REQUESTS_AT_ONCE = 16
_QUICK_SECONDS, _PATIENCE_SECONDS = 2e-4, 0.01  # For each file, and for all of them besides.
_MOST_POINTERS_SOUGHT = 16
_SAMPLE_BYTES, _MOST_SAMPLED = 1 << 14, 10_000  # Saved states hold the samples, so these are frozen.
_PROBED_BYTES = 16 << 20  # Of all the files together.
_MOST_PROBES, _LEAST_PROBE_BYTES = 16, 4096
_MOST_NAMED = 32  # A summary lists up to this many files in full.
# More files are summed up in buckets. Each file counts in one bucket of each row, so a changed one stands out.
_ROWS, _BUCKETS = 3, 32


class ListedFile(NamedTuple):
    file: SourceFile
    name: str  # Its path from the folder that holds all the files, which stays the same if the source moves.
    size: int
    version: str  # Its `Stamp.version`, or as much of that as a remote folder's listing gives.
    sample: str = ""  # A hash of some of its bytes, if another file has the same size.
    is_versioned: bool = True  # Whether an edit is sure to change `version`.
    probe: str = ""  # Of a local file: a hash of about `probed_bytes`, which tells an edit from a `touch`.
    probed_bytes: int = 0

    @property
    def mark(self) -> int | str:
        """What is the same for every copy of the file: its size and `sample`, or on the hub a hash of its content."""
        if _COMMIT.match(self.file.label):
            return digest(self.version)[:16]
        return f"{self.size} {self.sample}" if self.sample else self.size

    def current_version(self) -> str:
        """The file's whole version. Raises a `DataError` if the file is not as it was listed."""
        now = stamp_file(self.file)
        if now.size != self.size or not (self.version in now.version or self._has_its_probe()):
            raise DataError(
                f"{self.file.label}: this file has changed since the stream listed it. "
                "Once it is complete, make the stream again."
            )
        return now.version

    def _has_its_probe(self) -> bool:
        return bool(self.probe) and self.probed(self.probed_bytes).probe == self.probe

    def probed(self, num_bytes: int) -> "ListedFile":
        """With a hash of the whole of a local file, or if it is too large, of samples that span it."""
        if is_remote(self.file.location):
            return self
        hasher, count = Hasher(), min(max(num_bytes // _LEAST_PROBE_BYTES, 2), _MOST_PROBES)
        each = min(-(-self.size // count), max(num_bytes // count, _LEAST_PROBE_BYTES))
        with opened(self.file) as stream:
            for number in range(count):
                stream.seek((self.size - each) * number // (count - 1))
                hasher.update(stream.read(each))
        return self._replace(probe=hasher.hexdigest(), probed_bytes=num_bytes)


def list_source(files: list[SourceFile]) -> list[ListedFile]:
    """Look up sizes and versions. That takes a request for each remote folder, or on the web for each file."""
    known = _remote_stamps([file for file in files if is_remote(file.location) and not _COMMIT.match(file.location)])
    stamps = [known.get(file.location) or stamp_file(file) for file in files]
    # An era may first read a file hours into a run, so those with a pointer's size are looked at now.
    small = (file for file, stamp in zip(files, stamps, strict=True) if stamp.size in POINTER_BYTES)
    for file in itertools.islice(small, _MOST_POINTERS_SOUGHT):
        with contextlib.closing(raw_chunks(file)) as chunks:
            next(chunks, None)
    listed = [
        ListedFile(file, name, stamp.size, stamp.version, is_versioned=stamp.settled or not is_remote(file.location))
        for file, name, stamp in zip(files, _relative_names(files), stamps, strict=True)
    ]
    return _with_samples(_at_once(lambda file: file.probed(_PROBED_BYTES // len(files)), listed))


def _at_once(look: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Threads hide a slow disk's or a server's delay, but triple the time on a quick disk. So they start only then."""
    done: list[R] = []
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while len(done) < len(items) and time.monotonic() < deadline + len(done) * _QUICK_SECONDS:
        done.append(look(items[len(done)]))
    with thread_pool(_REQUESTS_AT_ONCE) as pool:
        return [*done, *pool.map(look, items[len(done) :])]


def _with_samples(files: list[ListedFile]) -> list[ListedFile]:
    """Files of one size could trade names unseen. Their times and ETags don't survive a copy, so read a bit of each."""
    sizes = collections.Counter(file.size for file in files if file.size and not _COMMIT.match(file.file.label))
    alike = [file for file in files if sizes[file.size] > 1 and not _COMMIT.match(file.file.label)]
    alike = sorted(alike, key=lambda file: (-file.size, file.name))[:_MOST_SAMPLED]
    samples = dict(zip(alike, _at_once(_sample, alike), strict=True))
    return [file._replace(sample=samples[file]) if file in samples else file for file in files]


def _sample(listed: ListedFile) -> str:
    """It is taken from the middle, since shards often begin and end alike."""
    start = max(listed.size - _SAMPLE_BYTES, 0) // 2
    with opened(listed.file, _SAMPLE_BYTES, until=start + _SAMPLE_BYTES) as stream:
        stream.seek(start)
        return digest(stream.read(_SAMPLE_BYTES))[:8]


def _remote_stamps(files: list[SourceFile]) -> dict[str, Stamp]:
    counts = collections.Counter(file.location.rpartition("/")[0] for file in files if _is_in_a_folder(file.location))
    folders = [folder for folder, count in counts.items() if count > _FEW_FILES]
    with thread_pool(_REQUESTS_AT_ONCE) as pool:
        known = {location: stamp for found in pool.map(listed_stamps, folders) for location, stamp in found.items()}
        others = [file for file in files if file.location not in known]
        return known | dict(zip((file.location for file in others), pool.map(stamp_file, others), strict=True))


def _is_in_a_folder(location: str) -> bool:
    url = Url.parse(location)
    return not (url.is_on_the_web or url.container or url.query) and revealed(location) == location


def _relative_names(files: list[SourceFile]) -> list[str]:
    """A URL's query is left out, since it may hold a signature that changes. So is a commit on the hub."""
    labels = (_COMMIT.sub(r"\1/", file.label) for file in files)
    paths = [Url.parse(label).address.partition("?")[0] if is_remote(label) else label for label in labels]
    root = os.path.commonprefix(paths).rpartition("/")[0]
    return [path.removeprefix(f"{root}/") for path in paths]


def summary(files: list[ListedFile]) -> Summary:
    commits = {found[2] for file in files if (found := _COMMIT.match(file.file.label))}
    revision = commits.pop() if len(commits) == 1 else ""
    if len(files) <= _MOST_NAMED:
        return Summary(len(files), revision, [(file.name, file.mark) for file in files])
    sums = [0] * (_ROWS * _BUCKETS)
    for file in files:
        for bucket in _buckets(file.name):
            sums[bucket] += random_key(file.name, file.mark)
    return Summary(len(files), revision, buckets=" ".join(digest(str(total))[:6] for total in sums))


def changes(saved: Summary, files: list[ListedFile]) -> str:
    """Say how the files differ from those that `saved` sums up. It is empty if it can see no difference."""
    changed: list[str] = []
    gone: list[str] = []
    if marks := dict(saved.marks):
        changed = [file.file.label for file in files if not _is_same(marks.get(file.name), file.mark)]
        gone = sorted(marks.keys() - {file.name for file in files})
    elif len(old := saved.buckets.split()) == len(new := summary(files).buckets.split()) > 0:
        changed = [file.file.label for file in files if all(old[at] != new[at] for at in _buckets(file.name))]
    facts = [f"new or changed: {listing(changed, 5)}"] * bool(changed) + [f"gone: {listing(gone, 5)}"] * bool(gone)
    if saved.num_files != len(files):
        facts.append(f"it had {counted(saved.num_files, 'file')} and has {len(files):,}")
    if facts and saved.revision:
        facts.append(f"{advise(revision=saved.revision)} has the files as they were")
    return "; ".join(facts)


def _is_same(saved: int | str | None, mark: int | str) -> bool:
    """A file has a sample only while another has its size, so just one of its marks may have it."""
    return all(old == new for old, new in zip(str(saved).split(), str(mark).split(), strict=False))


def _buckets(name: str) -> Iterator[int]:
    key = random_key(name)
    return (row * _BUCKETS + key // _BUCKETS**row % _BUCKETS for row in range(_ROWS))
