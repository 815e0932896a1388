import json
import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import tokenizers

import agnostic_data as ad
from helpers import assert_same, chat, documents, files_in, learned, random_corpus, texts, write_jsonl


def word_tokenizer(path, vocabulary):
    path.parent.mkdir(exist_ok=True)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(path))
    return path


def test_another_tokenizer_of_the_same_name_and_size_gives_fresh_tokens(tmp_path, cache):
    path, records = tmp_path / "tokenizer.json", [{"text": "a b"}]
    assert documents(ad.tokenize(records, word_tokenizer(path, {"a": 0, "b": 1}))) == [[0, 1]]
    assert documents(ad.tokenize(records, word_tokenizer(path, {"a": 1, "b": 0}))) == [[1, 0]]


def test_one_changed_letter_gives_fresh_tokens_even_with_the_old_time(tmp_path, cache):
    path = tmp_path / "a.txt"
    for text in ("cat", "cot", "cut"):
        path.write_text(text)
        os.utime(path, (1e9, 1e9))
        for _ in range(3):
            assert texts(ad.tokenize(path, "bytes")) == [text]


def test_a_changed_template_file_gives_fresh_tokens(tmp_path, cache):
    path = tmp_path / "template.jinja"
    for mark in "AB":
        path.write_text("{% for m in messages %}" + mark + "{{ m.content }}<eos>{% endfor %}")
        assert texts(ad.tokenize([chat("q", "r")], "bytes", schema=ad.Chat(template=path))) == [
            f"{mark}q<eos>{mark}r<eos>"
        ]


def test_ids_beyond_16_bits_read_back_and_asking_for_16_is_an_error(tmp_path):
    ids = [65535, 65536, 70000]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{number}": number for number in range(70000)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_tokens(["<new>"])
    ad.Corpus.from_tokens([ids]).save(tmp_path / "store")
    for corpus in (ad.tokenize([{"text": "w65535 w65536 <new>"}], tokenizer), ad.open_corpus(tmp_path / "store")):
        assert ad.Batches(ad.pad(corpus, 3), 1)[0]["input_ids"].tolist() == documents(corpus) == [ids]
        with pytest.raises(ad.DataError, match="70,000.*uint16"):
            corpus.export(tmp_path / "out", "megatron", dtype="uint16")


def test_the_bytes_written_do_not_depend_on_the_workers(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input": f"{number}" * 99, "output": "b"} for number in range(9000)])
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        ways = [{"threads": 1}, {"threads": 5}, {"executor": pool}]
        stores = [
            files_in(ad.tokenize(path, "bytes", cache_dir=tmp_path / str(at), **way).path)
            for at, way in enumerate(ways)
        ]
    assert stores[0] == stores[1] == stores[2]
    assert sum(name.endswith(".tokens") for name in stores[0]) > 2


def test_a_saved_store_stands_alone(tmp_path, cache):
    records = [{"input": "a", "output": "b", "id": 7}, {"input": "cc", "output": "dd", "id": 8}]
    corpus = ad.tokenize(records, "bytes")
    corpus.save(tmp_path / "store")
    corpus.save(tmp_path / "store", records=True)
    shutil.rmtree(cache)
    opened = ad.open_corpus((tmp_path / "store").rename(tmp_path / "moved"))
    assert (texts(opened), learned(opened), opened.record(1)) == (["ab", "ccdd"], [["b<eos>"], ["dd<eos>"]], records[1])


def test_save_never_writes_over_other_data(tmp_path):
    random_corpus().save(tmp_path / "store")
    word_tokenizer(tmp_path / "model" / "tokenizer.json", {"a": 0})
    for folder in ("store", "model"):
        before = files_in(tmp_path / folder)
        with pytest.raises(ad.DataError, match="holds other data"):
            random_corpus(seed=1).save(tmp_path / folder)
        assert files_in(tmp_path / folder) == before


def test_a_saved_view_keeps_its_documents_origins_and_state(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {number:03}\n" for number in range(200)))
    view = ad.tokenize(tmp_path / "a.txt", "bytes").chunk(27).split({"a": 1, "b": 1}, by="chunk")["b"]
    view.save(tmp_path / "store")
    opened = ad.open_corpus(tmp_path / "store")
    assert documents(opened) == documents(view)
    assert [opened.origin(at, 10).line for at in range(len(view) - 1)] == [
        int(text[5:8]) + 2 for text in texts(view)[:-1]
    ]
    assert iter(ad.Batches(ad.pack(opened, 32), 2)).get_state() == iter(ad.Batches(ad.pack(view, 32), 2)).get_state()


def test_a_split_is_a_partition_that_more_data_does_not_disturb():
    ids = [[number] for number in range(4000)]
    small, large = (ad.Corpus.from_tokens(ids[:count]).split({"train": 9, "validation": 1}) for count in (3000, 4000))
    assert sorted(documents(large["train"]) + documents(large["validation"])) == ids
    assert 340 < len(large["validation"]) < 460
    assert documents(large["validation"])[: len(small["validation"])] == documents(small["validation"])
    assert 150 < len(large["validation"].split({"a": 1, "b": 1})["a"]) < 250
    with pytest.raises(ad.DataError, match="gets no tokens.*chunk"):
        ad.Corpus.from_tokens([[1]]).split({"train": 1, "validation": 1})


def test_a_split_keeps_a_records_documents_together():
    corpus = ad.tokenize([{"prompt": str(number), "chosen": "a", "rejected": "b"} for number in range(50)], "bytes")
    found = texts(corpus.split({"x": 1, "y": 1})["x"])
    assert [text.replace("a", "b") for text in found[::2]] == found[1::2]


def test_a_stored_corpus_pickles_as_its_path(tmp_path):
    random_corpus(5000).save(tmp_path / "store")
    corpus = ad.open_corpus(tmp_path / "store")
    batches = ad.Batches(ad.pack(corpus.chunk(9).split({"a": 1, "b": 1}, by="chunk")["a"], 16), 512)
    assert len(corpus.lengths) == 5000 and len(batches[0]) and len(pickle.dumps(batches)) < 2500
    assert_same(pickle.loads(pickle.dumps(batches)), batches)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=3, parts="new"), "format version 3.*Upgrade"),
        (lambda manifest: manifest["parts"][0]["tokens"].update(name="../secret"), "not a valid manifest"),
        (lambda manifest: manifest["parts"][0]["index"].update(name="/etc/hostname"), "not a valid manifest"),
        (lambda manifest: manifest["parts"][0].update(num_tokens=10**9), "don't fit its size"),
        (lambda manifest: manifest.pop("parts"), "not a valid manifest"),
    ],
)
def test_a_manifest_that_is_newer_or_wrong_is_refused(tmp_path, change, message):
    random_corpus().save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    change(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ad.DataError, match=f"manifest.json: .*{message}"):
        ad.open_corpus(tmp_path)


def test_documents_by_number():
    corpus = ad.Corpus.from_tokens(np.arange(6).reshape(3, 2))
    assert (corpus[-1].tolist(), corpus[np.int64(0)].dtype, corpus.lengths.tolist()) == ([4, 5], np.int32, [2, 2, 2])
    with pytest.raises(IndexError):
        corpus[3]
    with pytest.raises(ad.DataError, match="no tokenizer"):
        corpus.decode([1])
