"""What contract/sources/test_finding_files.py leaves out, because it takes private names."""

import json
import random
from pathlib import Path

import pytest

import agnostic_data as ad
from agnostic_data.sources.finding import find_files
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder
from contract.sources import test_finding_files as public
from contract.sources.test_finding_files import fill, read

root = public.root


def found(root, split=None, subset=None):
    files = find_files(root, split, subset, None, ReadOptions(), Folder(root))
    return [file.location.removeprefix(f"{root}/") for file in files]


def test_splits_are_those_of_datasets(tmp_path):
    from datasets.data_files import DataFilesDict, get_data_patterns

    words = ["train", "training", "validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"]
    words += ["Train", "contest", "trains", "a", "b"]
    rng = random.Random(0)
    for number in range(40):
        forms = rng.sample(["{}.jsonl", "x_{}2.jsonl", "{}/x.jsonl", "a/1{} b/x.jsonl", "{}x/a-{}.jsonl"], 2)
        forms += ["data/{}_sft-00000-of-00001.jsonl", "{}-00000-of-00001.jsonl", "__x/{}.jsonl"][number % 4 :]
        names = [rng.choice(forms).format(*rng.sample(words, 2)) for _ in range(4)]
        root = fill(tmp_path / str(number), "z.jsonl", "config.json", ".train.jsonl", *names)
        for split, paths in DataFilesDict.from_patterns(get_data_patterns(root), root).items():
            assert found(root, str(split)) == sorted({path.removeprefix(f"{root}/") for path in paths}), names


def test_a_readme_declares_subsets_as_for_datasets(tmp_path):
    import datasets

    root = fill(tmp_path / "d", "en/b.jsonl", "en/a.jsonl", "en/c.jsonl", "fr/train.jsonl", "fr/dev.jsonl")
    english = [{"split": "train", "path": ["en/c.jsonl", "en/a.*"]}, {"split": "extra", "path": "en/b*"}]
    configs = [{"config_name": "en", "data_files": english, "default": True}, {"config_name": "fr", "data_dir": "fr"}]
    Path(root, "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\nAbout.")
    for subset in (None, "fr"):
        for split, paths in datasets.load_dataset_builder(root, subset).config.data_files.items():
            assert found(root, str(split), subset) == [path.removeprefix(f"{root}/") for path in paths]
    with pytest.raises(ad.DataError, match='Pass subset="en"'):
        found(root)


def test_a_jobs_output_is_what_pyarrow_reads(tmp_path):
    import pyarrow.dataset

    extras = [
        "_temporary/0/p.json",
        ".p.json.crc",
        "_metadata",
        "k=1/_started_1",
        "_x/p.json",
        "_y.json",
        "k=1/p_.json",
    ]
    for number in range(12):
        root = fill(tmp_path / str(number), "p.json", "_SUCCESS", *random.Random(number).sample(extras, 3))
        expected = sorted(pyarrow.dataset.dataset(root, format="json").to_table()["text"].to_pylist())
        assert found(root) == expected == read(f"{root}/*")


def test_underscores_in_a_folder_of_text_are_data(tmp_path):
    (tmp_path / "_posts").mkdir()
    for name in (names := ["__init__.py", "_posts/a.md"]):
        (tmp_path / name).write_text("text")
    assert found(str(tmp_path)) == names
