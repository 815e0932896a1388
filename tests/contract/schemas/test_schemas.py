import json

import pytest
import tokenizers

import agnostic_data as ad
from helpers import GPT2, T5, documents, hub, learned, reference_tokenizer, shared, texts, write_jsonl


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"input": "p", "output": "r"}, "p"),
        ({"prompt": "p", "completion": "r"}, "p"),
        ({"Question ": "p", "ANSWER": "r"}, "p"),
        ({"instruction": "p", "input": "", "output": "r"}, "p"),
        ({"instruction": "p", "input": "more", "output": "r"}, "p\n\nmore"),
    ],
)
def test_the_usual_pairs_are_detected(record, prompt):
    corpus = ad.tokenize([record], "bytes")
    assert (texts(corpus), learned(corpus)) == ([f"{prompt}r"], [["r<eos>"]])


@pytest.mark.parametrize("record", [{"left": "a", "right": "b"}, {"text": "t", "question": "a", "answer": "b"}])
def test_an_unclear_record_lists_its_keys_and_the_argument(record):
    with pytest.raises(ad.DataError, match=f"<records>:1: .*'{next(iter(record))}'.*schema=ad."):
        ad.tokenize([record], "bytes")


@pytest.mark.parametrize(
    ("first", "name"),
    [
        ({"input": "p", "output": "r"}, "instruction"),
        ({"instruction": "p", "output": "r"}, "history"),
        ({"chosen": "a b", "rejected": "a c"}, "prompt"),
    ],
)
def test_an_odd_first_record_does_not_make_the_others_lose_their_prompts(first, name):
    with pytest.raises(ad.DataError, match=f"<records>:2: the field '{name}' .*would be left out"):
        ad.tokenize([first, {**first, name: "lost"}], "bytes")


def test_a_side_is_a_path_a_column_or_a_format_string():
    record = {"turns": [{"text": "q"}, {"text": "a"}], "n": 3}
    schema = ad.Pair(prompt="{{{n}}} {turns.0.text}? ", response="turns.-1.text")
    assert texts(ad.tokenize([record], "bytes", schema=schema)) == ["{3} q? a"]
    assert texts(ad.tokenize([["x", "y"]], "bytes", schema=ad.Pair(prompt=1, response=0))) == ["yx"]


def test_the_sides_are_encoded_apart_so_no_token_straddles_them():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, " ": 1, "b": 2, " b": 3}, [(" ", "b")]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    corpus = ad.tokenize([{"prompt": "a ", "completion": "b"}], tokenizer)
    assert tokenizer.encode("a b").ids == [0, 3]
    assert (documents(corpus), texts(corpus), learned(corpus)) == ([[0, 1, 2]], ["a b"], [["b"]])


def test_joined_sides_have_no_space_at_the_seam():
    records = [{"prompt": "so un", "completion": "lucky"}]
    assert texts(ad.tokenize(records, hub(T5))) == ["so un lucky"]
    assert texts(ad.tokenize(records, T5, schema=ad.Pair(joined=True))) == ["so unlucky"]


def test_a_joined_pair_learns_every_token_that_reaches_into_the_response():
    text = "The unbelievable 猫 counterrevolutionaries  left."
    records = [{"prompt": text[:seam], "completion": text[seam:]} for seam in range(4, len(text))]
    corpus = ad.tokenize(records, hub(GPT2), schema=ad.Pair(joined=True))
    whole = reference_tokenizer(GPT2).encode(text)
    assert documents(corpus) == [whole.ids] * len(records)
    for record, found in zip(records, learned(corpus), strict=True):
        ids = [token for token, (_, end) in zip(whole.ids, whole.offsets, strict=True) if end > len(record["prompt"])]
        assert found == [corpus.decode([*ids, corpus.special.eos])]


def test_each_record_of_ids_decides_whether_it_has_a_condition():
    records = [{"input_ids": [1, 2]}, {"input_ids": [4], "condition_input_ids": [3]}, {"input_ids": [5, 6]}]
    batch = ad.Batches(ad.pad(ad.tokenize(records, None), 2), 3, shuffle=False)[0]
    assert batch["input_ids"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert batch["condition_mask"].tolist() == [[False, False], [True, False], [False, False]]


def test_ids_with_no_conditions_are_text_and_so_are_split():
    assert ad.pack(ad.tokenize([{"input_ids": [1, 2, 3]}], None), 2).stats.documents_split == 1


@pytest.mark.parametrize("ids", [[1.5], [-1], [2**31], "12", [[1]], None, [True]])
def test_bad_ids_are_refused(ids):
    with pytest.raises(ad.DataError, match="<records>:2: .*'input_ids'"):
        ad.tokenize([{"input_ids": [1]}, {"input_ids": ids}], None)
    with pytest.raises(ad.DataError, match="document 1"):
        ad.Corpus.from_tokens([[], ids])


@pytest.mark.parametrize(
    ("name", "schema", "count"),
    [
        *((f"{name}.txt", None, 1) for name in ("wikitext2_valid", "wikitext2_test", "tinyshakespeare", "neko_ja")),
        ("the_verdict.txt", None, 1),
        ("tinystories_sample.txt", ad.Text(separator="<|endoftext|>"), 5),
        ("mongod_log.txt", ad.Text(per="line"), 1414),
        ("c4_sample.jsonl", None, 300),
        ("gsm8k_test.jsonl", None, 1319),
        ("scitldr_dev.jsonl", ad.Pair(prompt="source", response="target.0", join=" "), 300),
        ("alpaca_instructions.json", None, 1100),
        ("alpaca_preference.json", None, 2200),
        ("e2e_dev.csv", ad.Pair(prompt="mr", response="ref"), 1500),
        ("tatoeba_en_ja.tsv", ad.Pair(prompt=0, response=1), 6000),
    ],
)
def test_the_real_files_load(name, schema, count):
    assert len(ad.tokenize(shared(f"data/{name}"), "bytes", schema=schema)) == count


def test_real_tables_match_a_plain_reading():
    import csv

    with shared("data/e2e_dev.csv").open(encoding="utf-8", newline="") as file:
        rows = [row["mr"] + row["ref"] for row in csv.DictReader(file)]
    assert texts(ad.tokenize(file.name, "bytes", schema=ad.Pair(prompt="mr", response="ref"))) == rows
    path = shared("data/tatoeba_en_ja.tsv")
    lines = [line.replace("\t", "") for line in path.read_text(encoding="utf-8").splitlines()]
    assert texts(ad.tokenize(path, "bytes", schema=ad.Pair(prompt=0, response=1))) == lines


def test_a_document_leads_back_to_its_record_and_line(tmp_path):
    path = tmp_path / "pairs.jsonl"
    records = [{"input": f"in {number}", "output": "out", "extra": [number]} for number in range(5)]
    path.write_text("\n\n".join(map(json.dumps, records)))
    corpus = ad.tokenize(path, "bytes")
    batch = ad.Batches(ad.pad(corpus, 16), 5, format="conditional")[0]
    for ids, document in zip(batch["input_ids"], batch["document"], strict=True):
        assert corpus.decode(ids).startswith(corpus.record(document)["input"])
        assert (corpus.record(document), corpus.origin(document)) == (records[document], (str(path), 2 * document + 1))
    write_jsonl(path, records[::-1])
    with pytest.raises(ad.DataError, match="changed since it was tokenized"):
        ad.open_corpus(corpus.path).record(0)


def test_prompts_are_padded_on_the_left_and_traceable():
    corpus = ad.tokenize(
        [{"question": "a", "answer": 1}, {"question": "bcd", "answer": 2}], "bytes", schema=ad.Prompt()
    )
    batch = ad.Batches(ad.pad(corpus, 8, side="left"), 2, shuffle=False, width="longest", format="generation")[0]
    assert [corpus.decode(ids) for ids in batch["input_ids"]] == ["<pad><pad>a", "bcd"]
    assert batch["attention_mask"].tolist() == [[0, 0, 1], [1, 1, 1]]
    assert [corpus.record(document)["answer"] for document in batch["document"]] == [1, 2]
