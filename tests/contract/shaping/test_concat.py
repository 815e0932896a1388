"""`concat`, lists of stores, and token files that are given a tokenizer."""

import pickle

import numpy as np
import pytest
import tokenizers

import agnostic_data as ad
from helpers import MARKERS, assert_same, chat, documents, learned, texts, write_jsonl

HALVES = {"a": 1, "b": 1}


def words(prefix, count=20, **options):
    return ad.tokenize([{"text": f"{prefix}{at}" * (at + 1), "n": at} for at in range(count)], "bytes", **options)


def batches(corpus, layout=ad.pack, **options):
    return ad.Batches(layout(corpus, 512, **({"tail": "drop"} if layout is ad.blocks else {})), 2, **options)


def test_documents_lead_back_to_their_own_sources(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}, {"text": 5}, {"text": "three"}])
    (tmp_path / "b.txt").write_text("ab\ncd\nef\n")
    first = ad.tokenize(path, "bytes", on_error="skip")
    live = ad.concat(
        [words("x", 1), first[1:], ad.tokenize(tmp_path / "b.txt", "bytes").chunk(6), first, words("y", 1)]
    )
    live.save(tmp_path / "saved", records=True)
    ad.open_corpus(tmp_path / "saved").save(tmp_path / "copy", records=True)
    for corpus in (live, ad.open_corpus(tmp_path / "copy")):
        assert texts(corpus) == ["x0", "three", "ab\ncd\n", "ef\n", "one", "three", "y0"]
        places = [str(corpus.origin(at, 1 + 2 * (at == 2))).rpartition("/")[2] for at in range(1, 6)]
        assert places == ["a.jsonl:3", "b.txt:2", "b.txt:3", "a.jsonl:1", "a.jsonl:3"]
        assert [corpus.record(at)["text"] for at in (0, 1, 6)] == ["x0", "three", "y0"]
        assert corpus.skipped == first.skipped != []


def test_loss_masks_are_kept():
    one, other = (ad.tokenize([chat("q", reply)], "bytes", schema=ad.Chat(template=MARKERS)) for reply in ("a", "bcd"))
    assert learned(ad.concat([one, other])) == learned(one) + learned(other)


@pytest.mark.parametrize("by", [None, "record"])
def test_members_are_split_apart_and_appending_moves_nothing(by):
    corpus = ad.Corpus.from_tokens([[number] for number in range(400)])
    one, two, three = (documents(ad.concat([corpus] * count).split(HALVES, by=by)["a"]) for count in (1, 2, 3))
    assert three[: len(two)] == two and two[: len(one)] == one
    assert len({str(one), str(two[len(one) :]), str(three[len(two) :])}) == 3
    assert documents(ad.concat([ad.concat([corpus] * 2)[:], corpus]).split(HALVES, by=by)["a"]) == three


def test_a_record_that_several_members_hold_falls_on_one_side(tmp_path):
    corpus = words("x", 60, columns=["n"])
    corpus[10:].save(tmp_path / "copy")
    joined = ad.concat([corpus[:40].chunk(5), corpus[::-1], ad.open_corpus(tmp_path / "copy")])
    joined.save(tmp_path / "joined")
    expected = [set(side.column("n")) for side in corpus.split(HALVES, by="record").values()]
    for whole in (joined, ad.open_corpus(tmp_path / "joined")):
        assert [set(side.column("n")) for side in whole.split(HALVES, by="record").values()] == expected


def test_records_of_different_stores_are_split_apart():
    joined = ad.concat([words(prefix, 60, columns=["n"]) for prefix in "xy"])
    first, second = joined.split(HALVES, by="record").values()
    assert set(first.column("n")) & set(second.column("n"))


def test_columns_that_all_members_have_are_kept():
    floats = ad.tokenize([{"text": "a", "n": 0.5, "m": 1}], "bytes", columns=["n", "m"])
    joined = ad.concat([words("x", 3, columns=["n"])[::-1], floats])
    assert joined.column("n").tolist() == [2, 1, 0, 0.5]
    with pytest.raises(ad.DataError, match="tokenize each of the joined corpora with columns"):
        joined.column("m")
    with pytest.raises(ad.DataError, match="the column 'n': numbers and strings"):
        ad.concat([floats, ad.tokenize([{"text": "a", "n": "b"}], "bytes", columns=["n"])])


def test_corpora_that_disagree_are_refused():
    other = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    for says, member in {
        "differ in tokenizer": ad.tokenize([{"text": "a"}], other, max_unknown=1),
        "differ in EOS id": ad.Corpus.from_tokens([[1]], eos=0),
        "has the id 9,000": ad.Corpus.from_tokens([[9000]]),
        "text documents and pair documents.*ad.mix": ad.Corpus.from_tokens([[1]], conditions=[[2]]),
        "Preferences can't": ad.tokenize([{"prompt": "p", "chosen": "a", "rejected": "b"}], "bytes"),
        "Item 1 of corpora is a str": "a path",
    }.items():
        with pytest.raises(ad.DataError, match=says):
            ad.concat([words("x"), member])


def test_a_list_or_a_glob_of_stores_is_joined(tmp_path):
    for name in "ba":
        words(name).save(tmp_path / "stores" / name)
    expected = documents(words("a")) + documents(words("b"))
    assert documents(ad.open_corpus(tmp_path / "stores" / "*")) == expected
    assert documents(ad.open_corpus([tmp_path / "stores" / name for name in "ab"])) == expected
    (tmp_path / "stores" / "c").mkdir()
    with pytest.raises(ad.DataError, match="c: this is no finished store"):
        ad.open_corpus(tmp_path / "stores" / "*")


def test_remote_stores_are_joined_with_local_ones(tmp_path):
    for name in "ab":
        words(name).save(f"memory://{tmp_path.name}/{name}")
    remote = ad.concat([ad.open_corpus(f"memory://{tmp_path.name}/*"), words("c")])
    assert_same(batches(remote, shuffle="local"), batches(ad.concat(map(words, "abc")), shuffle="local"))


def test_damage_to_a_member_is_found(tmp_path):
    words("a").save(tmp_path)
    (tokens,) = tmp_path.glob("*.tokens")
    tokens.write_bytes(b"\1" + tokens.read_bytes()[1:])
    with pytest.raises(ad.DataError, match=tokens.name):
        documents(ad.concat([words("b"), ad.open_corpus(tmp_path)]))


@pytest.mark.filterwarnings("error::agnostic_data.DataWarning")
@pytest.mark.parametrize(("format", "eos"), [("megatron", True), ("megatron", False), ("llm.c", True)])
def test_token_files_with_a_tokenizer_get_one_eos_for_each_document(tmp_path, format, eos):
    ours = words("a")
    path = ours.export(tmp_path / "ids", format, eos=eos)[0]
    theirs = ad.open_corpus(path, tokenizer="bytes", separator=ours.special.eos if format == "llm.c" else None)
    theirs = pickle.loads(pickle.dumps(theirs))
    assert theirs.decode(theirs[0]).replace("<eos>", "") == "a0"
    mixed = ad.Batches(ad.mix({"ours": ad.pad(ours, 64), "theirs": ad.pad(theirs, 64, eos=not eos)}), 8)[0]
    assert (mixed["input_ids"] == ours.special.eos).sum(axis=1).tolist() == [1] * 8
    assert_same(batches(ad.concat([theirs, ours])), batches(ad.concat([ours, ours])))


def test_an_id_beyond_the_vocabulary_names_its_file(tmp_path):
    np.save(tmp_path / "early.npy", np.array([1, 300], np.uint16))
    np.save(late := tmp_path / "late.npy", np.array([1] * 5000 + [300], np.uint16))
    with pytest.raises(ad.DataError, match=r"early\.npy: some ids .* such as 300"):
        ad.open_corpus(tmp_path / "early.npy", tokenizer="bytes")
    for corpus in (ad.open_corpus(late, tokenizer="bytes"), ad.concat([words("a"), ad.open_corpus(late)])):
        with pytest.raises(ad.DataError, match=r"late\.npy: some ids .* such as 300"):
            corpus[-1]
