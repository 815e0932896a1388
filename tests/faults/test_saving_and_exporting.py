"""`save`, `export` and `to_dataset` write what the corpus holds now, give nothing away, and overwrite nothing."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import agnostic_data as ad
from helpers import MARKERS, chat, documents, files_in, random_corpus, run_python, texts, write_jsonl

pytestmark = pytest.mark.usefixtures("cache")
PRIVATE = [{"text": f"mail SECRET{n}", "n": n} for n in range(6)]


def scrub(record):
    if record["n"] == 5:
        raise ValueError(record["text"])
    return {"text": record["text"].replace("SECRET", "#")}


def scrubbed():
    return ad.tokenize(PRIVATE, "bytes", filters=[("n", ">", 0)], map=scrub, on_error="skip")


VIEWS = {"whole": lambda one: one, "view": lambda one: one[:2], "joined": lambda one: ad.concat([one, one[1:]])}


@pytest.mark.parametrize("view", VIEWS)
def test_raw_records_are_saved_only_on_request(view, tmp_path):
    corpus = VIEWS[view](scrubbed())
    corpus.save(tmp_path / "public")
    assert not any(b"SECRET" in data for data in files_in(tmp_path / "public").values())
    public = ad.open_corpus(tmp_path / "public")
    assert (texts(public), public.origin(1), public.skipped[0].line) == (texts(corpus), corpus.origin(1), 6)
    with pytest.raises(ad.DataError, match="records=True"):
        public.record(0)
    corpus.save(tmp_path / "private", records=True)
    private = ad.open_corpus(tmp_path / "private")
    assert (private.record(0), private.skipped) == (PRIVATE[1], corpus.skipped)
    private.save(tmp_path / "copy")
    assert not any(b"SECRET" in data for data in files_in(tmp_path / "copy").values())


def test_a_files_records_are_still_read_from_the_file(tmp_path):
    ad.concat([scrubbed(), ad.tokenize(write_jsonl(tmp_path / "a.jsonl", PRIVATE), "bytes")]).save(tmp_path / "store")
    assert ad.open_corpus(tmp_path / "store").record(4) == PRIVATE[0]


def test_saved_records_are_neither_deleted_nor_left_unasked(tmp_path):
    scrubbed().save(store := tmp_path / "store", records=True)
    with pytest.raises(ad.DataError, match="raw records, which records=True keeps"):
        scrubbed().save(store)
    scrubbed().save(store, records=True)
    (store / "manifest.json").unlink()
    scrubbed().save(store)
    assert not any(b"SECRET" in data for data in files_in(store).values())


def scored(scores, columns=("score",)):
    return ad.tokenize([{"text": "ab", "score": score, "kind": "x"} for score in scores], "bytes", columns=columns)


@pytest.mark.parametrize("view", ["whole", "view"])
@pytest.mark.parametrize(
    "other", [([1, 3], ["score"]), ([1, 2], []), ([1, 2], ["kind"]), ([1, 2], ["score", "kind"])], ids=str
)
def test_a_store_with_other_columns_is_not_overwritten(view, other, tmp_path):
    VIEWS[view](scored([1, 2])).save(store := tmp_path / "store")
    before = files_in(store)
    with pytest.raises(ad.DataError, match="other columns.*Choose an empty one"):
        VIEWS[view](scored(*other)).save(store)
    VIEWS[view](scored([1, 2])).save(store)
    assert files_in(store) == before


def edited_in_place(path):
    """The edit lies between the samples that a token file's fingerprint has."""
    tokens = np.memmap(path, np.uint16, "r+")
    tokens[5000] = 7
    tokens.flush()


def test_a_store_with_the_same_fingerprint_but_other_ids_is_not_overwritten(tmp_path):
    ad.Corpus.from_tokens([[5, 6]], eos=1).save(tmp_path / "a")
    with pytest.raises(ad.DataError, match="other special ids"):
        ad.Corpus.from_tokens([[5, 6]], eos=2).save(tmp_path / "a")
    np.ones(200_000, np.uint16).tofile(path := tmp_path / "train.bin")
    ad.open_corpus(path, dtype="uint16").save(tmp_path / "b")
    edited_in_place(path)
    with pytest.raises(ad.DataError, match="other documents"):
        ad.open_corpus(path, dtype="uint16").save(tmp_path / "b")


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield str(tmp_path)
        return
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    system = fsspec.get_filesystem_class("s3")
    system.clear_instance_cache()  # A client keeps the endpoint that it was made with.
    system().mkdir("saves")
    yield "s3://saves"
    system().rm("saves", recursive=True)  # The servers of one process share their buckets.
    system.clear_instance_cache()
    server.stop()


def saved_together(corpora, path):
    """Those of the corpora whose save reports success."""
    start = threading.Barrier(len(corpora))

    def succeeds(corpus):
        start.wait()
        try:
            corpus.save(path)
        except ad.DataError as error:
            assert "Choose an empty" in str(error)
            return False
        return True

    with ThreadPoolExecutor(len(corpora)) as pool:
        return [corpus for corpus, done in zip(corpora, pool.map(succeeds, corpora), strict=True) if done]


def test_of_two_saves_to_one_place_one_succeeds_unless_they_are_the_same(root):
    for trial in range(4):
        corpora = [ad.tokenize([{"text": f"{name}{trial}"}], "bytes") for name in "ab"]
        (winner,) = saved_together(corpora, f"{root}/{trial}")
        assert texts(ad.open_corpus(f"{root}/{trial}")) == texts(winner)
    assert len(saved_together([winner] * 3, f"{root}/ranks")) == 3
    assert texts(ad.open_corpus(f"{root}/ranks")) == texts(winner)


@pytest.mark.parametrize("root", ["s3"], indirect=True)
def test_another_threads_slow_listing_does_not_hide_what_was_just_written(root, monkeypatch):
    client = fsspec.get_filesystem_class("s3")
    put_file = client._put_file

    async def put_during_a_listing(self, local, remote, **options):
        listed = await self._lsdir("saves/store", refresh=True)
        await put_file(self, local, remote, **options)
        self.dircache["saves/store"] = listed

    monkeypatch.setattr(client, "_put_file", put_during_a_listing)
    ad.Corpus.from_tokens([[1, 2]]).save(f"{root}/store")
    assert documents(ad.open_corpus(f"{root}/store")) == [[1, 2]]


def test_a_killed_save_can_be_run_again_and_keeps_others_out(tmp_path, monkeypatch):
    monkeypatch.setattr("agnostic_data.corpus.save._CLAIM_WAITS", (0,))
    killed = """
        import os
        from agnostic_data.store.manifest import Manifest
        Manifest.write = lambda *_: os._exit(0)
        ad.Corpus.from_tokens([[1, 2]]).save(sys.argv[1])
    """
    for name in ("same", "other"):
        run_python(killed, tmp_path / name)
    ad.Corpus.from_tokens([[1, 2]]).save(tmp_path / "same")
    assert not list((tmp_path / "same").glob(".*"))
    (claim,) = (tmp_path / "other").glob(".*")
    with pytest.raises(ad.DataError, match=f"delete {claim}"):
        random_corpus().save(tmp_path / "other")
    claim.unlink()
    for name in ("other", "clean"):
        random_corpus().save(tmp_path / name)
    assert files_in(tmp_path / "other") == files_in(tmp_path / "clean")


MASKED = {
    "pairs": ([{"prompt": "p", "completion": "c"}], None),
    "chats": ([chat("p", "c")], ad.Chat(template=MARKERS)),
    "preferences": ([{"prompt": "p", "chosen": "c", "rejected": "r"}], None),
}


@pytest.mark.parametrize("format", ["megatron", "llm.c"])
@pytest.mark.parametrize("kind", MASKED)
def test_an_export_that_would_lose_the_masks_is_refused(kind, format, tmp_path):
    records, schema = MASKED[kind]
    corpus = ad.tokenize(records, "bytes", schema=schema)
    with pytest.raises(ad.DataError, match="drop_masks=True"):
        corpus.export(tmp_path / "out" / "train", format)
    assert not (tmp_path / "out").exists()
    path = corpus.export(tmp_path / "out" / "train", format, eos=False, drop_masks=True)[0]
    assert np.concatenate(list(ad.open_corpus(path))).tolist() == np.concatenate(list(corpus)).tolist()


def test_chats_that_are_learned_whole_need_no_masks(tmp_path):
    corpus = ad.tokenize([chat("p", "c")], "bytes", schema=ad.Chat(template=MARKERS, train_on="all"))
    assert documents(ad.open_corpus(corpus.export(tmp_path / "train", "megatron")[0])) == documents(corpus)


@pytest.mark.parametrize("format", ["megatron", "llm.c"])
@pytest.mark.parametrize("name", ["train.bin", "train.idx", "train_000007.bin"])
def test_an_export_overwrites_nothing_and_joins_no_other_files(name, format, tmp_path):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(ad.DataError, match=f"{name}.*Choose another prefix"):
        random_corpus().export(tmp_path / "train", format)
    assert files_in(tmp_path) == {name: b"mine"}
    assert random_corpus().export(tmp_path / "train_2", format)[0] == f"{tmp_path}/train_2.bin"


def test_the_same_export_can_be_repeated_or_finished_but_a_smaller_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("agnostic_data.corpus.token_files.LLMC_SHARD_TOKENS", 3)
    corpus = ad.Corpus.from_tokens([[1, 2], [3, 4, 5, 6], [7, 8]])
    paths = corpus.export(tmp_path / "train", "llm.c")
    before = files_in(tmp_path)
    for smaller in (corpus[:1], corpus[:2]):
        with pytest.raises(ad.DataError, match="train_000002.bin"):
            smaller.export(tmp_path / "train", "llm.c")
    assert corpus.export(tmp_path / "train", "llm.c") == paths
    (tmp_path / "train_000002.bin").unlink()
    assert corpus.export(tmp_path / "train", "llm.c") == paths and files_in(tmp_path) == before


def test_a_dataset_has_the_tokens_that_a_file_has_now(tmp_path):
    np.ones(200_000, np.uint16).tofile(path := tmp_path / "train.bin")

    def token():
        return ad.blocks(ad.open_corpus(path, dtype="uint16"), 500).to_dataset()[10]["input_ids"][0]

    assert token() == 1
    edited_in_place(path)
    assert token() == 7


def test_a_dataset_has_the_columns_as_they_are_now():
    for scores in ([1, 2], [0.1, 3]):
        dataset = ad.pad(scored(scores, ["score", "kind"]), 4).to_dataset()
        assert (dataset[:]["score"], dataset[:]["kind"]) == (scores, ["x", "x"])
    records = [{"prompt": "p", "chosen": "c", "rejected": "r", "margin": margin} for margin in (0.5, 2.0)]
    assert ad.pad(ad.tokenize(records, "bytes", columns=["margin"]), 4).to_dataset()[:]["margin"] == [0.5, 2.0]


LAYOUTS = {
    "pad": lambda corpus: ad.pad(corpus, 4, overflow="split"),
    "pack": lambda corpus: ad.pack(corpus, 6),
    "blocks": lambda corpus: ad.blocks(corpus, 5, tail="pad", isolate=True, reshuffle=True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dataset_of_a_mixture_has_each_documents_values(layout, monkeypatch):
    monkeypatch.setattr("agnostic_data.batches.dataset._TOKENS_AT_A_TIME", 20)
    sources = {}
    for name, columns in {"lower": ["source", "document"], "upper": ["source"]}.items():
        letters = getattr("abcdefgh", name)()
        records = [{"text": one * (ord(one) % 7 + 2), "source": one, "document": ord(one)} for one in letters]
        sources[name] = LAYOUTS[layout](ad.tokenize(records, "bytes", columns=columns))
    for row in ad.mix(sources, num_rows=30).to_dataset():
        letters, numbers = ([row[name]] if layout == "pad" else row[name] for name in ("source", "document"))
        assert numbers == [ord(letter) if letter.islower() else None for letter in letters]
        starts = np.cumsum([0, *row.get("seq_lengths", [0])])[:-1]
        for letter, start in zip(letters, starts, strict=True):
            assert row["input_ids"][start] in (ord(letter), 256)


def test_a_column_that_would_replace_the_labels_is_refused():
    records = [{"text": "a", "labels": 1}]
    with pytest.raises(ad.DataError, match="column 'labels'.*map="):
        ad.pad(ad.tokenize(records, "bytes", schema=ad.Text("text"), columns=["labels"]), 4).to_dataset()
    renamed = ad.tokenize(records, "bytes", map=lambda one: {"text": one["text"], "y": one["labels"]}, columns=["y"])
    assert ad.pad(renamed, 4).to_dataset()[0]["y"] == 1
