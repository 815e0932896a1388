"""ArrayRecord files. They have no lines, so a record's number, from 1, is given as its line."""

import contextlib
import re
from collections.abc import Iterator

from agnostic_data.errors import DataError
from agnostic_data.sources.decoding import compression_of, raw_chunks, unreadable
from agnostic_data.sources.tf_examples import Parser, require_for
from agnostic_data.sources.types import FileFormat, ReadOptions, Records
from agnostic_data.storage.locations import is_remote
from agnostic_data.store.origins import Slice, SourceFile

_NO_THREADS = "readahead_buffer_size:0,max_parallelism:0"  # Tasks already run side by side.


def _read_array_record(file: SourceFile, slice: Slice, options: ReadOptions) -> Records:
    library = require_for("ArrayRecord", "array_record.python.array_record_module")
    parser = Parser("ArrayRecord", options)
    with _local_path(file) as path:
        try:
            reader = library.ArrayRecordReader(path, _NO_THREADS)
            for line in range(1, reader.num_records() + 1):
                yield line, parser.parse(reader.read())
            reader.close()  # This raises any failure that the reader has kept to itself, as of a damaged index.
        except (RuntimeError, IndexError, ValueError) as error:
            raise DataError(
                f"{file.label}: this ArrayRecord file is cut short or damaged ({error}). Fetch or write it again."
            ) from None


ARRAY_RECORD = FileFormat(
    name="array_record",
    suffixes=(".array_record", ".arrayrecord"),
    read=_read_array_record,
    binary=True,
    magic=re.compile(rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"),  # That of Riegeli, the container that it is built on.
)


@contextlib.contextmanager
def _local_path(file: SourceFile) -> Iterator[str]:
    """The library reads only plain files on a disk, so a remote or compressed one is copied to a temporary file."""
    import tempfile

    try:
        if not is_remote(file.location):
            with open(file.location, "rb") as stream:
                is_plain = not compression_of(stream.read(16))
            if is_plain:
                yield file.location
                return
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(raw_chunks(file))
            copy.flush()
            yield copy.name
    except OSError as error:
        raise unreadable(file, error) from None
