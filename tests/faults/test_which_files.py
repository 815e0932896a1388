"""A folder or a glob gives the files that were meant, or is refused with a remedy that works."""

import ast
import functools
import gzip
import io
import json
import os
import re
import sys
import tarfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from benchmarks.small_hub import small_hub
from helpers import documents, texts

pytestmark = pytest.mark.filterwarnings("error::agnostic_data.DataWarning")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 12345\n"
PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def content(name):
    """One document that holds the file's own name."""
    if name.endswith((".png", ".bin")):
        return PICTURE
    data = json.dumps({"text": name}) + "\n" if ".jsonl" in name else f"text\n{name}\n" if ".csv" in name else name
    return gzip.compress(data.encode()) if name.endswith(".gz") else data.encode()


def fill(root, names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(content(name))
    return str(root)


def pack(path, files):
    if path.name.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return str(path)
    with tarfile.open(path, {".tar": "w", ".tgz": "w:gz"}.get(path.suffix, f"w:{path.suffix[1:]}")) as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(f"./{name}")).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return str(path)


def tokenized(source, **options):
    return sorted(texts(ad.tokenize(source, "bytes", **options)))


def streamed(source, **options):
    batches = ad.Batches(ad.pad(ad.stream(source, "bytes", **options), 64), 1)
    return sorted(bytes(id for id in batch["input_ids"][0].tolist() if id < 256).decode() for batch in batches)


@pytest.fixture(params=[tokenized, streamed])
def read(request):
    return request.param


@pytest.fixture
def root(tmp_path):
    (tmp_path / "d").mkdir()
    return tmp_path / "d"


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl",
        "part-0.jsonl validation.jsonl",
        "Train.csv Test.csv",
        "wiki.train.tokens wiki.valid.tokens",
        "book.txt dev.txt",
        "train/a.txt test/a.txt",
        "data/train-00000-of-00001.jsonl test.jsonl",
    ],
)
def test_held_out_files_are_never_merged_with_the_rest(read, root, names):
    fill(root, names := names.split())
    for source in (root, f"{root}/**/*"):
        with pytest.raises(ad.DataError, match='Pass split="train"'):
            read(source)
        assert read(source, split="train") == names[:1]
    assert read([root / name for name in names]) == sorted(names)


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl prepare.py run.log",
        "a.txt prepare.py run.log",
        "x/a.jsonl NOTES.md",
        "a.jsonl a.jsonl.gz",
        "a.jsonl a.jsonl.bak",
        "a.jsonl a_copy.jsonl",
        "a.csv a.jsonl",
        "a.txt a.txt~",
        "a.txt b.xlsx",
        "a.jsonl b.pdf",
    ],
)
def test_strays_and_copies_are_refused_with_a_glob_that_works(read, root, names):
    fill(root, names := names.split())
    for source in (root, f"{root}/*"):
        with pytest.raises(ad.DataError, match=names[1]) as raised:
            read(source)
        assert read(ast.literal_eval(re.search(r"a glob such as ('.*?')", str(raised.value))[1])) == names[:1]
    assert read([root / name for name in names]) == sorted(names)


def test_a_split_is_checked_for_strays_too(read, root):
    fill(root, ["train.jsonl", "test.jsonl", "train.log"])
    with pytest.raises(ad.DataError, match="train.log.*glob"):
        read(root, split="train")
    assert read(root, split="test") == ["test.jsonl"]


@pytest.mark.parametrize(
    ("data", "others"),
    [
        ("a.jsonl b.csv c.txt", "README.md LICENSE _SUCCESS CITATION.cff README_zh.md SHA256SUMS test.png .gitignore"),
        ("a.txt", "README LICENSE.txt train.bin val.bin"),
        ("train.py test.py test/a.py eval.sh requirements.txt docs/use.md Makefile", "README.md"),
        ("train.log test.log run.log run.log.1 run.log.2.gz", ""),
        ("turing_test.txt weight_training.txt a.txt b.txt c.txt", ""),
        ("train.jsonl more.jsonl", ""),
        ("test-0.jsonl test-1.jsonl", ""),
        ("a-1-of-2.jsonl a-2-of-2.jsonl b-00000-of-00001.jsonl", ""),
        ("x/a-00000-of-00002.jsonl y/a-00001-of-00002.jsonl", ""),
        ("x/a-00000-of-00001.jsonl y/a-00000-of-00002.jsonl y/a-00001-of-00002.jsonl", ""),
    ],
)
def test_an_ordinary_folder_needs_no_argument(read, root, data, others):
    assert read(fill(root, data.split() + others.split())) == sorted(data.split())


@pytest.mark.parametrize("form", ["part-{}", "{}.md"])
def test_a_text_that_starts_with_zeros_is_not_taken_for_an_image(read, root, form):
    fill(root, [form.format(0), "a.png", "b.png"])
    (root / form.format(1)).write_bytes(bytes(8) + b"rest")
    with pytest.raises(ad.DataError, match=f"{form.format(1)}.* zero bytes"):
        read(root)


def test_many_lines_above_a_lone_columns_name_are_not_taken_for_a_title(read, root):
    (root / "words.csv").write_text("\n".join(words := ["a", "b", "c", "d", "text", "z"]))
    with pytest.raises(ad.DataError, match="header=True.*header=False"):
        read(root)
    assert (read(root, header=True), read(root, header=False, schema=ad.Text(0))) == (["z"], words)


def shards(total, numbers):
    return [f"a-{number:05}-of-{total:05}.jsonl" for number in numbers]


def test_shards_of_two_exports_are_refused(read, root):
    fill(root, shards(3, range(3)) + shards(2, range(2)))
    with pytest.raises(ad.DataError, match=r"different exports.*'a-\*-of-00002\*'"):
        read(root)
    assert read(f"{root}/a-*-of-00002*") == shards(2, range(2))


def test_a_missing_shard_is_refused_unless_it_was_not_asked_for(read, root):
    fill(root, names := shards(3, [0, 2]))
    for source in (root, f"{root}/a-*.jsonl"):
        with pytest.raises(ad.DataError, match="a-00001-of-00003.jsonl' is missing"):
            read(source)
    assert read([root / name for name in names]) == read(f"{root}/a-0000[02]-*") == names


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=4).filter(any), st.integers(0, 1))
def test_a_set_of_shards_is_read_only_if_it_is_whole(tmp_path_factory, present, start):
    names = shards(len(present), np.flatnonzero(present) + start)
    root = fill(tmp_path_factory.mktemp("shards"), names)
    if all(present):
        assert tokenized(root) == names
    else:
        with pytest.raises(ad.DataError, match="is missing"):
            tokenized(root)


@pytest.mark.parametrize("name", ["b.parquet", "b.txt", "b.jsonl.gz", "b.zip", "b.tar.gz"])
def test_a_git_lfs_pointer_is_named(root, name):
    fill(root, ["a.jsonl"])
    (root / name).write_bytes(POINTER)
    for call in (ad.tokenize, ad.stream):
        for source, options in ((root, {"on_error": "skip"}), (root / name, {"format": "parquet"})):
            with pytest.raises(ad.DataError, match=f"{name}: .*Git LFS"):
                call(source, "bytes", **options)
    with pytest.raises(ad.DataError, match="Git LFS"):
        ad.open_corpus(root / name, dtype="uint8")


@pytest.mark.parametrize("pattern", ["", "/*/*.jsonl", "/**/*.jsonl", "/*/a.jsonl"])
def test_a_glob_never_passes_over_a_broken_link(read, root, pattern):
    fill(root, ["x/a.jsonl"])
    (root / "y").symlink_to(root.parent / "unmounted")
    with pytest.raises(ad.DataError, match="d/y: can't be"):
        read(f"{root}{pattern}")
    fill(root.parent / "unmounted", ["a.jsonl"])
    assert read(f"{root}{pattern}") == ["a.jsonl", "x/a.jsonl"]


def test_a_glob_never_passes_over_an_unreadable_folder(read, root, monkeypatch):
    def scandir(path, real=os.scandir):  # Permissions don't bind the superuser, who may be running this.
        if str(path).rstrip("/").endswith("/y"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    fill(root, ["x/a.jsonl", "y/a.jsonl"])
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(ad.DataError, match="d/y: can't be listed.*glob"):
        read(f"{root}/*/*.jsonl")
    assert read(f"{root}/[x]/*.jsonl") == ["x/a.jsonl"]


def test_a_glob_over_saved_data_sets_gives_their_rows(read, root):
    import datasets

    for name in "ab":
        datasets.Dataset.from_dict({"text": [f"{name}{at}" for at in range(10)]}).save_to_disk(root / name)
    datasets.load_from_disk(root / "a").map(lambda record: {"text": "mapped"})
    expected = [text for name in "ab" for text in datasets.load_from_disk(root / name)["text"]]
    assert read(f"{root}/*") == read(root, on_error="skip") == read(f"{root}/*/*.arrow") == expected


@pytest.mark.parametrize("name", ["p.zip", "p.tar", "p.tar.gz", "p.tgz", "p.tar.bz2", "p.tar.xz"])
def test_an_archive_is_read_as_a_folder(read, root, name):
    data = ["a.txt", "sub/b [1].txt", "sub/c.jsonl.gz"]
    path = pack(root / name, {one: content(one) for one in [*data, "README.md", "x.png", "__MACOSX/._a.txt"]})
    assert read(path) == read([path]) == read(f"{root}/p.*") == data
    assert read(fill(root, ["z.txt"])) == [*data, "z.txt"]
    corpus = ad.tokenize(path, "bytes")
    assert (corpus.record(0), corpus.origin(0).path) == (
        {"text": "a.txt"},
        f"{name[2:5].replace('gz', 'ar')}://a.txt::{path}",
    )
    pack(root / name, {"a.txt": b"fresh", "train.txt": b"a", "test.txt": b"b"})
    assert read(path, split="train") == ["a"]
    with pytest.raises(ad.DataError, match="split="):
        read(path)


def test_an_edit_of_the_same_size_inside_an_archive_is_seen(read, root):
    for text in ("old", "new"):
        assert read(pack(root / "p.zip", {"a.txt": text.encode()})) == [text]


@pytest.mark.parametrize("unpacked", ["a.txt", "p/a.txt"])
def test_an_archive_beside_its_own_files_is_refused(root, unpacked):
    pack(root / "p.zip", {"a.txt": b"a"})
    with pytest.raises(ad.DataError, match="looks like a copy"):
        tokenized(fill(root, [unpacked]))


@pytest.mark.parametrize("name", ["p.zip", "p.tar.gz"])
def test_threads_share_an_archive(root, name, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    files = {f"{number:03}.txt": f"{number} ".encode() * 3000 for number in range(300)}
    with ThreadPoolExecutor(4) as pool:
        assert texts(ad.tokenize(pack(root / name, files), "bytes", executor=pool)) == [
            *map(bytes.decode, files.values())
        ]


@pytest.mark.parametrize(("name", "size"), [("p.zip", 150), ("p.zip", 3), ("p.tar.gz", 60), ("p.tar", 1024)])
def test_an_archive_that_is_cut_short_is_refused(root, name, size):
    os.truncate(pack(root / name, {"a.txt": b"a", "b.txt": b"b"}), size)
    with pytest.raises(ad.DataError, match="cut short or damaged"):
        tokenized(root)


def test_a_spreadsheet_and_an_unnamed_archive_are_named(read, root):
    os.rename(pack(root / "p.zip", {"[Content_Types].xml": b"", "xl/workbook.xml": b""}), root / "a.xlsx")
    with pytest.raises(ad.DataError, match="a.xlsx: this is a spreadsheet.*CSV"):
        read(root / "a.xlsx")
    os.rename(pack(root / "p.zip", {"a.txt": b"a"}), root / "download")
    with pytest.raises(ad.DataError, match=f"pass 'zip://::{root}/download'"):
        read(root / "download")
    assert read(f"zip://::{root}/download") == ["a"]


@pytest.mark.parametrize("name", ["a.tfrecord", "part-0"])
@pytest.mark.parametrize("level", [1, 4, 9])
def test_a_tfrecord_compressed_with_zlib_is_read(read, root, name, level):
    from tfrecord.writer import TFRecordWriter

    writer, expected = TFRecordWriter(str(root / name)), [f"x^{number:02}" for number in range(20)]
    for text in expected:
        writer.write({"text": (text.encode(), "byte")})
    writer.close()
    (root / name).write_bytes(packed := zlib.compress((root / name).read_bytes(), level))
    assert read(root) == expected
    (root / name).write_bytes(packed[:-9])
    with pytest.raises(ad.DataError, match="cut short"):
        read(root)


@pytest.mark.parametrize(("real", "wrong"), [("uint32", "uint16"), ("uint16", "uint32"), ("int64", "int32")])
def test_raw_ids_of_another_width_are_refused(root, real, wrong):
    ids = np.random.default_rng(0).integers(0, 50_000 if real == "uint16" else 100_278, 64)
    ids.astype(real).tofile(path := root / "part-0.npy")
    with pytest.raises(ad.DataError, match='dtype="uint16".*dtype="uint32"'):
        ad.open_corpus(path)
    with pytest.raises(ad.DataError, match=f'{wrong}.*Pass dtype="{real}"'):
        ad.open_corpus(path, dtype=wrong)
    assert documents(ad.open_corpus(path, dtype=real)) == [ids.tolist()]


@pytest.fixture
def hub(tmp_path):
    with small_hub(tmp_path) as hub:
        yield hub


def test_a_repository_named_as_a_folder_keeps_its_splits_apart(read, hub):
    hub.push("o/d", {name: content(name) for name in ("train.jsonl", "test.jsonl")})
    with pytest.raises(ad.DataError, match='split="train"'):
        read("hf://datasets/o/d@main")
    assert read("hf://datasets/o/d@main", split="train") == ["train.jsonl"]


def test_a_stream_of_a_repositorys_text_has_the_records_of_tokenize(hub):
    hub.push("o/d", {"a.txt": b"a\nb\nc\nd\n"})
    with pytest.raises(ad.DataError, match=r'schema=ad.Text\(per="line"\)'):
        streamed("hf://o/d")
    assert streamed("hf://o/d", schema=ad.Text(per="line")) == tokenized("hf://o/d") == list("abcd")


def test_a_stream_refuses_the_options_of_a_card_that_it_cannot_follow(hub):
    card = b"---\nconfigs:\n- config_name: default\n  data_files: a.csv\n  %s\n---\n"
    hub.push("o/d", {"README.md": card % b"nrows: 1", "a.csv": b"text\na\nb\n"})
    with pytest.raises(ad.DataError, match="card sets 'nrows'.*ad.tokenize") as raised:
        streamed("hf://o/d")
    assert tokenized("hf://o/d") == ["a"]
    assert streamed(re.search("as in '(.*)'", str(raised.value))[1]) == ["a", "b"]
    hub.push("o/d", {"README.md": card % b"sep: ';'", "a.csv": b"text;n\na;1\nb;2\n"})
    assert streamed("hf://o/d") == tokenized("hf://o/d") == ["a", "b"]
