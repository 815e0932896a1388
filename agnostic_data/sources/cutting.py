"""The rules that decide where a store's parts end. They are frozen: don't change what they give.

A source is cut into slices, slices are grouped into tasks, and each task writes one or more parts. A corpus's
fingerprint is made from its parts, and a saved state holds that fingerprint. If a rule here changed, the same files
would give other parts, and a saved run would refuse to resume on a store built again.
tests/stored/test_fingerprints.py pins these rules.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from agnostic_data.hashing import Hasher, digest
from agnostic_data.sources.file_formats import FORMATS
from agnostic_data.sources.types import ReadOptions
from agnostic_data.store.origins import Slice

# A task encodes what it has gathered as soon as that reaches either size. A part can end only after such a batch,
# and does so at the sizes in store/writer.py.
BATCH_CHARACTERS = 1 << 19
BATCH_EXAMPLES = 1 << 13


# Files are scanned in blocks of this size. A file of one block or less is never cut.
BLOCK_BYTES = 1 << 20


def share_of_work(total_bytes: int) -> int:
    """The usual size of a slice or a task: about a 64th of the total, but from 1 MiB to 256 MiB.

    It is a power of two, so that a little more data seldom changes it.
    """
    power_of_two = 1 << (total_bytes // 64).bit_length()
    return min(max(power_of_two, 1 << 20), 1 << 28)


def can_split(format: str, options: ReadOptions) -> bool:
    """Whether a file in this format is read slice by slice. If not, one task reads all of it."""
    file_format = FORMATS[format]
    if file_format.row_groups is not None:
        return True
    # In another encoding, the byte of an LF may be part of some other character.
    return file_format.is_line_based(options) and options.encoding is None


class Stretch(NamedTuple):
    """A range of whole lines. It becomes a `Slice` once the lines before it have been counted."""

    digest: str
    start: int
    stop: int
    num_line_ends: int


def stretches(stream: IO[bytes], slice_bytes: int, skim: bool = False) -> Iterator[Stretch]:
    """Cut a stream, from where it stands, into stretches of about `slice_bytes`, and hash each.

    A stretch's size is counted from the first block boundary at or after its start. It ends at the last LF of the block
    that fills it, or of the next block that has an LF. To `skim` is to read only such blocks, so that nothing but
    `start` and `stop` is right.
    """
    hasher = Hasher()
    start = block_start = stream.tell()
    line_ends = 0
    after_return = False
    while True:
        full_at = (start + BLOCK_BYTES - 1) // BLOCK_BYTES * BLOCK_BYTES + slice_bytes
        if skim:
            block_start = stream.seek(max(block_start, (full_at - 1) // BLOCK_BYTES * BLOCK_BYTES))
        if not (block := stream.read(BLOCK_BYTES - block_start % BLOCK_BYTES)):
            break
        cut = block.rfind(b"\n") + 1 if block_start + len(block) >= full_at else 0
        if after_return and block.startswith(b"\n"):
            line_ends -= 1  # A CRLF lies across two blocks, and its CR was counted already.
        after_return = block.endswith(b"\r")
        view = memoryview(block)
        if cut:
            hasher.update(view[:cut])
            yield Stretch(hasher.hexdigest(), start, block_start + cut, line_ends + _count_line_ends(block, 0, cut))
            hasher, start, line_ends = Hasher(), block_start + cut, 0
        hasher.update(view[cut:])
        line_ends += _count_line_ends(block, cut, len(block))
        block_start += len(block)
    if block_start > start:
        yield Stretch(hasher.hexdigest(), start, block_start, line_ends)


def line_slices(found: Iterable[Stretch]) -> Iterator[Slice]:
    """The slices that all of a file's stretches make."""
    first_line = 1
    for one in found:
        yield Slice(one.digest, one.stop - one.start, one.start, one.stop, first_line)
        first_line += one.num_line_ends


def _count_line_ends(block: bytes, start: int, stop: int) -> int:
    """How many times LF, CRLF or a lone CR stands in `block[start:stop]`."""
    data = np.frombuffer(block, np.uint8)[start:stop]
    ends = data == ord("\n")
    if block.find(b"\r", start, stop) >= 0:
        returns = data == ord("\r")
        ends[1:] &= ~returns[:-1]
        ends |= returns
    return int(np.count_nonzero(ends))


def row_group_slices(whole: Slice, row_groups: Sequence[tuple[int, int]]) -> Iterator[Slice]:
    """Cut a file into one slice for each row group, given each group's rows and uncompressed bytes.

    A slice's size is its group's share of the file's size, and its digest comes from the file's digest.
    """
    total_bytes = sum(group_bytes for _, group_bytes in row_groups) or 1
    first_line = 1
    for number, (num_rows, group_bytes) in enumerate(row_groups):
        size = group_bytes * whole.size // total_bytes
        yield Slice(digest(whole.digest, number), size, number, number + 1, first_line)
        first_line += num_rows


def group_into_tasks(slices: Sequence[Slice], total_bytes: int) -> list[range]:
    """Group neighbouring slices into tasks, and return the indices of each task's slices.

    Once a task has half the usual size, each slice's own hash decides whether the task ends there. So adding a file
    changes only the tasks near it, and the rest are found in the cache. A task always ends at twice the usual size.

    Args:
        slices: Every slice of the source, in reading order.
        total_bytes: The size of all the source's files together.
    """
    usual_bytes = share_of_work(total_bytes)
    tasks = []
    first = 0
    task_bytes = 0
    for index, slice in enumerate(slices):
        task_bytes += slice.size
        # The hash is a 32-bit draw. It ends the task with a chance of 2 * slice.size / usual_bytes.
        draw = int(slice.digest[:8], 16)
        is_drawn = draw * usual_bytes < (2 * slice.size) << 32
        if task_bytes >= 2 * usual_bytes or (task_bytes >= usual_bytes // 2 and is_drawn):
            tasks.append(range(first, index + 1))
            first = index + 1
            task_bytes = 0
    if first < len(slices):
        tasks.append(range(first, len(slices)))
    return tasks
