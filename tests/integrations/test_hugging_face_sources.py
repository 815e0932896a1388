import json

import datasets
import pytest

import agnostic_data as ad
from helpers import run_python, texts, write_jsonl


@pytest.fixture
def splits():
    parts = {"train": ["a", "b", "c"], "test": ["d"]}
    return datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": text}) for name, text in parts.items()})


def test_a_dataset_is_read_as_the_user_sees_it(splits):
    assert texts(ad.tokenize(splits["train"].select([2, 0]), "bytes")) == ["c", "a"]
    assert texts(ad.tokenize(splits["train"].to_iterable_dataset(), "bytes")) == ["a", "b", "c"]


def test_several_splits_need_a_choice(splits, tmp_path):
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    for source in (splits, tmp_path):
        with pytest.raises(ad.DataError, match="several splits.*split= as one of 'train', 'test'"):
            ad.tokenize(source, "bytes")
        assert texts(ad.tokenize(source, "bytes", split="train")) == ["a", "b", "c"]
    assert texts(ad.tokenize(tmp_path / "test", "bytes")) == ["d"]


def test_a_dump_of_ids_needs_no_tokenizer(tmp_path):
    datasets.Dataset.from_dict({"input_ids": [[7, 8]], "condition_input_ids": [[5]]}).save_to_disk(tmp_path)
    assert ad.tokenize(tmp_path, None)[0].tolist() == [5, 7, 8]


def test_hub_names_go_through_the_real_clients(splits, tmp_path):
    """Offline, `datasets` takes a name for a local repository, and `huggingface_hub` answers from its cache."""
    repository = tmp_path / "owner" / "files"
    repository.mkdir(parents=True)
    configs = []
    for subset in ("en", "fr"):
        files = [{"split": split, "path": f"{subset}-{split}.jsonl"} for split in ("train", "test")]
        configs.append({"config_name": subset, "data_files": files})
        for file in files:
            write_jsonl(repository / file["path"], [{"text": f"{subset} {file['split']}"}])
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    cached = tmp_path / "hub" / "datasets--owner--dump"
    splits.save_to_disk(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    code = """
        for name, subset, split in [
            ("files", "fr", "test"), ("dump", None, "test"), ("files", "en", None), ("missing", None, None)
        ]:
            try:
                corpus = ad.tokenize(f"hf://owner/{name}", "bytes", subset=subset, split=split)
                print(corpus.decode(corpus[0]))
            except ad.DataError as error:
                print(error)
    """
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    files, dump, several, missing = run_python(code, cwd=tmp_path, env=environment).stdout.splitlines()
    assert (files, dump) == ("fr test", "d")
    assert "several splits" in several
    assert missing.startswith("hf://owner/missing: this is not in the hub's cache, and HF_HUB_OFFLINE is set")


def test_a_stream_refuses_an_iterable_dataset_by_name():
    source = datasets.Dataset.from_list([{"text": "a"}]).to_iterable_dataset()
    with pytest.raises(ad.DataError, match="The source is an IterableDataset that names no files"):
        ad.stream(source, "bytes")
