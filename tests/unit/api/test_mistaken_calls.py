"""What contract/batches/test_mistaken_calls.py leaves out, because it takes private names."""

import errno
import gzip
import io

import pytest

import agnostic_data as ad
from agnostic_data.sources import decoding
from agnostic_data.storage.folder import Folder


def test_a_failing_disk_is_not_taken_for_a_damaged_archive(tmp_path, monkeypatch):
    class Failing(io.FileIO):
        def read(self, size):
            if size > 1024:  # The file's first bytes are still in reach.
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"to be"))
    monkeypatch.setattr(decoding, "open_binary", lambda path, *_, **__: Failing(path))
    with pytest.raises(ad.DataError, match=r"a.txt.gz: can't be read \(Input/output error"):
        ad.tokenize(tmp_path / "a.txt.gz", "bytes")


def test_a_missing_file_is_not_taken_for_a_full_disk(tmp_path):
    with pytest.raises(ad.DataError, match="gone: can't be read"):
        Folder(str(tmp_path)).copy_in("copy", f"{tmp_path}/gone")
