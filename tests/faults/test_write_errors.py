"""Only a failure to write is blamed on the folder."""

import pytest

import agnostic_data as ad
from agnostic_data.storage.folder import Folder


def test_an_error_of_the_code_that_writes_a_file_is_passed_on_and_leaves_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"), Folder(str(tmp_path)).create("a") as writer:
        writer.write(b"start")
        (tmp_path / "absent").read_bytes()
    assert list(tmp_path.iterdir()) == []


def test_an_error_of_a_users_record_is_passed_on(tmp_path):
    class Lazy:
        def tolist(self):
            raise ConnectionResetError("the database hung up")

    with pytest.raises(ConnectionResetError, match="hung up"):
        ad.tokenize([{"text": "a", "more": Lazy()}], "bytes", cache_dir=tmp_path)


def test_a_folder_that_cannot_be_made_is_blamed(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ad.DataError, match="file/a: can't write here"):
        Folder(str(tmp_path / "file")).write("a", b"data")
