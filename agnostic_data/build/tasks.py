"""A task is a few slices that one worker reads. It leaves a receipt when it is done."""

import msgspec

from agnostic_data.store.manifest import Part
from agnostic_data.store.origins import Notice, SkippedLine, Slice, SourceFile


class Input(msgspec.Struct, frozen=True, gc=False):
    """One slice for a task to read."""

    number: int  # The file's place among the source's files.
    file: SourceFile
    version: str  # The file's version when it was scanned.
    slice: Slice
    format: str | None = None  # Known beforehand only for a file that is read in several slices.


class Task(msgspec.Struct, frozen=True):
    key: str  # A hash of the inputs' content, which names the task's files.
    inputs: list[Input]

    @property
    def size(self) -> int:
        return sum(input.slice.size for input in self.inputs)

    @property
    def receipt_name(self) -> str:
        return f"{self.key}.json"


class Receipt(msgspec.Struct):
    """Written after a task's parts, to say that they are finished. A later build can then reuse them."""

    parts: list[Part] = []
    num_records: list[int] = []  # For each input.
    plain_text: list[bool] = []  # For each input.
    skipped_lines: list[SkippedLine] = []  # Their `file` is the input's place in the task.
    conditioned: bool = False  # Whether any document has a condition.
    finished: bool = False  # Whether any document came with its special tokens.
    notices: list[Notice] = []  # Their `file` is the input's place in the task.
    num_tokens: dict[str, int] = {}  # What each count of unknown tokens is a share of, by its notice's topic.
    unused_keys: list[str] = []
    unseen_fields: list[str] = []  # The filters' fields that no record had.
    first_keys: list[str] = []  # The first record's keys, for the advice in an error. Empty without filters.
    mapped: str = ""  # A hash of what the user's `map` gave.
