"""A bit is flipped in each kind of file that we write. What follows is the right data, or a clear error."""

import itertools
import json
import os
import re
import shutil
import warnings

import fsspec
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.cli.stores import verify
from agnostic_data.sources import scanning
from agnostic_data.storage.checked import BrokenSealError, CheckedArray, CheckedFile, seal, unseal
from agnostic_data.storage.folder import Folder, Summer
from helpers import ROOT, write_jsonl

FIRST_RELEASE = ROOT / "tests" / "fixtures" / "store-1"
IN_MEMORY = [{"prompt": f"q{number}", "completion": "a" * number} for number in range(1, 9)]


def flip(path, at=None, bit=0):
    """Flip a bit and leave the file's time alone, as a failing disk does."""
    status = path.stat()
    with path.open("r+b") as file:
        at = status.st_size // 2 if at is None else at
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1 << bit]), at)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def complaints(capsys, *stores):
    with pytest.raises(Exception) as ended:
        verify([str(store) for store in stores], None)
    errors = capsys.readouterr().err
    assert ended.value.exit_code == bool(errors)
    return errors


@pytest.fixture
def large(monkeypatch):
    """Treat small corpora as large ones: plans are cached, and files are checked by blocks as they are read."""
    for module in ("layouts.cache", "store.documents"):
        monkeypatch.setattr(f"agnostic_data.{module}.SMALL", 10)
    for module in ("storage.folder", "storage.checked"):
        monkeypatch.setattr(f"agnostic_data.{module}.HASHED_WHOLE", 4096)
    monkeypatch.setattr("agnostic_data.storage.checked.QUICK_TO_HASH", 0)
    monkeypatch.setattr("agnostic_data.build.build._CHECKED_AT_ONCE", 0)
    monkeypatch.setattr("os.fsync", lambda file: None)


def served(corpus):
    layouts = [ad.pack(corpus, 64), ad.blocks(corpus, 64, tail="pad", isolate=False)]
    batches = [batch for rows in layouts for batch in ad.Batches(rows, min(len(rows), 256))]
    return [batch[key].tolist() for batch in batches for key in ("input_ids", "loss_weights")]


def use_every_kind_of_file(source, remote):
    trained = ad.train_tokenizer(IN_MEMORY, 266)
    corpus, in_memory = ad.tokenize(source, "bytes"), ad.tokenize(IN_MEMORY, trained)
    stored_tokenizer = ad.open_corpus(in_memory.path).decode(in_memory[3])
    records = [corpus.record(599), in_memory.record(7), corpus.origin(599).line, stored_tokenizer]
    return served(corpus), served(in_memory), served(ad.open_corpus(remote)), records


def test_a_flipped_bit_in_any_kind_of_file_is_found_and_never_served(tmp_path, cache, large, capsys, monkeypatch):
    monkeypatch.setattr("agnostic_data.sources.scanning.stamp", settled(scanning.stamp))
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": f"text {number} " * 3} for number in range(600)])
    remote = f"memory://{tmp_path.name}"
    ad.Corpus.from_tokens([[number, 1, 2, 3, 4] for number in range(600)]).save(remote)
    expected = use_every_kind_of_file(source, remote)
    assert not complaints(capsys)
    shutil.copytree(cache, tmp_path / "sound")
    files = sorted(path.relative_to(cache) for path in cache.rglob("*") if path.is_file() and path.stat().st_size)
    kinds = {re.sub(r"[0-9a-f]{16,}(-\d+\b)?", "*", str(path)): path for path in files}
    assert {"plans/*.sizes.plan", "copies/*", "scans/*.json", "tokenizers/*.json", "*-*/*.sums"} <= kinds.keys()
    for kind, path in kinds.items():
        shutil.rmtree(cache)
        shutil.copytree(tmp_path / "sound", cache)
        for manifest in cache.glob("*/manifest.json"):
            manifest.touch()
        flip(cache / path)
        assert path.name in complaints(capsys), kind
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ad.DataWarning)
            try:
                found = use_every_kind_of_file(source, remote)
            except ad.DataError as error:  # Only a store's own files are refused, and tokenizing again mends them.
                assert path.name in str(error) and kind.startswith("*-*/"), kind
                found = use_every_kind_of_file(source, remote)
        assert found == expected, kind
    fsspec.filesystem("memory").rm(remote, recursive=True)


def settled(stamp):
    return lambda location: stamp(location)._replace(settled=True)


@pytest.mark.parametrize("pattern", ["plans/*.sizes.plan", "plans/*.starts.plan", "plans/*.json", "copies/" + "?" * 32])
def test_plans_and_copies_are_made_again_with_a_warning(tmp_path, cache, large, capsys, pattern):
    remote = f"memory://{tmp_path.name}"
    ad.Corpus.from_tokens([[number, 1, 2, 3, 4] for number in range(600)]).save(remote)
    expected = served(ad.open_corpus(remote))
    for path in cache.glob(pattern):
        flip(path, 16)
    assert path.name in complaints(capsys, remote)
    with pytest.warns(ad.DataWarning, match="is damaged, so it is being made again"):
        assert served(ad.open_corpus(remote)) == expected
    assert not complaints(capsys, remote)


def test_a_large_part_is_checked_where_it_is_read(tmp_path):
    ad.Corpus.from_tokens(np.arange(4_000_000).reshape(-1, 1000) % 999).save(tmp_path)
    (part,) = tmp_path.glob("*.tokens")
    flip(part, 2 * 3_000_999)
    corpus = ad.open_corpus(tmp_path)
    assert corpus[1].tolist() == (np.arange(1000, 2000) % 999).tolist()
    with pytest.raises(ad.DataError, match=part.name):
        corpus[3000]


def test_no_flipped_bit_passes_a_seal_or_makes_the_file_look_unsealed():
    sealed = seal({"format": "a", "eos": 256})
    assert unseal(sealed) == (b'{"format":"a","eos":256}', True)
    assert unseal(json.dumps(json.loads(sealed), indent=4).encode()) == unseal(sealed)
    for at, bit in itertools.product(range(len(sealed)), range(8)):
        with pytest.raises(BrokenSealError):
            unseal(sealed[:at] + bytes([sealed[at] ^ 1 << bit]) + sealed[at + 1 :])


def test_a_flipped_bit_anywhere_in_a_manifest_is_refused(tmp_path):
    ad.Corpus.from_tokens([[5, 6]], eos=256).save(tmp_path)
    manifest = tmp_path / "manifest.json"
    for at in range(manifest.stat().st_size):
        flip(manifest, at, at % 8)
        with pytest.raises(ad.DataError, match="manifest.json"):
            ad.open_corpus(tmp_path)
        flip(manifest, at, at % 8)
    assert ad.open_corpus(tmp_path).special.eos == 256


@pytest.mark.parametrize(
    ("old", "new"),
    [('"eos": 256', '"eos": 257'), ('"eos"', '"eor"'), ("  1\n ]", "  3\n ]"), ('record": 0', 'record": 1')],
)
def test_a_first_release_manifest_is_compared_with_its_store(tmp_path, cache, capsys, old, new):
    store = shutil.copytree(FIRST_RELEASE, tmp_path / "store")
    assert len(ad.open_corpus(store)) == 4 and not complaints(capsys, store)
    (store / "manifest.json").write_text((store / "manifest.json").read_text().replace(old, new))
    for check in (ad.open_corpus, lambda store: verify([str(store)], None)):
        with pytest.raises(ad.DataError, match="manifest.json"):
            check(store)


def test_a_small_first_release_store_is_hashed_whatever_its_times(tmp_path, cache):
    store = shutil.copytree(FIRST_RELEASE, tmp_path / "store")
    (part,) = store.glob("*.tokens")
    os.utime(part, (1e9, 1e9))
    flip(part)
    with pytest.raises(ad.DataError, match=part.name):
        ad.open_corpus(store)[0]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 4095, 4096, 4097, 9000]), max_size=6))
def test_sums_do_not_depend_on_how_the_bytes_arrive(sizes):
    data, summer = np.random.default_rng(0).bytes(sum(sizes)), Summer()
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        summer.update(data[start:stop])
    assert summer.sums() == b"".join(xxhash.xxh3_64_digest(data[at : at + 4096]) for at in range(0, len(data), 4096))


def test_a_search_through_damage_is_right_or_refused(tmp_path, large):
    folder, values, refused = Folder(str(tmp_path)), np.arange(4096) * 3, 0
    blob = folder.write("a.plan", values)
    flip(tmp_path / "a.plan", 8 * 2048 + 5)  # The value that a binary search looks at first.
    for wanted in range(0, 3 * 4096, 500):
        file = CheckedFile(folder, blob)
        try:
            found = CheckedArray(file, file.map(), 0, (4096,)).searchsorted(wanted)
        except ad.DataError:
            refused += 1
        else:
            assert found == values.searchsorted(wanted)
    assert refused == 12
