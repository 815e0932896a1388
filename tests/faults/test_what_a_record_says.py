"""A record's fields, special tokens, seams and unknown tokens: each is read rightly, or refused with a remedy."""

import contextlib
import importlib.util
import re
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import (
    GPT2,
    MARKERS,
    ROBERTA,
    SMOL,
    T5,
    advised,
    chat,
    documents,
    hub,
    learned,
    reference_tokenizer,
    shared,
    texts,
    write_jsonl,
)

PAIR = {"question": "Age?", "answer": "7"}
PREFERENCE = {"prompt": "Age?", "chosen": "7", "rejected": "8"}
MISTRAL = Path(importlib.util.find_spec("mistral_common").origin).parent / "data" / "tokenizer.model.v1"


def refusal(source, tokenizer="bytes", **options):
    with pytest.raises(ad.DataError) as error:
        ad.tokenize(source, tokenizer, **options)
    return str(error.value)


def test_a_context_is_put_in_or_left_out_as_the_user_says():
    records = [{"context": "Bob is 7.", **PAIR}]
    found = [texts(ad.tokenize(records, "bytes", schema=schema)) for schema in advised(refusal(records), "schema")]
    assert found == [["Bob is 7.\n\nAge?7"], ["Age?7"]]


@pytest.mark.parametrize(
    ("record", "schema"), [(PAIR, None), (PREFERENCE, None), (chat("Age?", "7"), ad.Chat(template=MARKERS))]
)
@pytest.mark.parametrize("beside", [{"choices": ["x", "y"]}, {"image": "a.png"}, {"reasoning": "Hm."}, {"hint": "Bob"}])
def test_a_field_that_the_answer_may_depend_on_is_refused_until_the_fields_are_named(record, schema, beside):
    message = refusal([record, {**record, **beside}], schema=schema)
    assert re.match(rf".*:2: the field {next(iter(beside))!r}", message)
    named = advised(message, "schema")[-1]
    if schema:
        named = ad.Chat(named.field, template=MARKERS)
    expected = documents(ad.tokenize([record], "bytes", schema=schema))
    assert documents(ad.tokenize([{**record, **beside}], "bytes", schema=named)) == expected


def test_a_doubt_is_never_skipped():
    assert "'system'" in refusal([PAIR, {**PAIR, "system": "Be brief."}], on_error="skip")


def test_an_image_column_that_is_not_read_is_a_doubt_too(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{**PAIR, "image": b"\x89PNG"}]), tmp_path / "a.parquet")
    (schema,) = advised(refusal(tmp_path / "a.parquet"), "schema")
    assert texts(ad.tokenize(tmp_path / "a.parquet", "bytes", schema=schema)) == ["Age?7"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "a", "url": "u", "prompt": "Write.", "image": "a.png", "label": 0, "loss": 0.0, "weight": 1}, ["a"]),
        ({"input_ids": [97], "label": 0}, ["a"]),
        ({**PAIR, "id": 1, "source": "web", "labels": ["age"], "label": True, "system": ""}, ["Age?7"]),
        ({**PREFERENCE, "score_chosen": 9.0, "score_rejected": 1.0, "label": 0}, ["Age?7", "Age?8"]),
    ],
)
def test_metadata_is_no_doubt(record, expected):
    assert texts(ad.tokenize([record], "bytes")) == expected


def test_a_chat_may_repeat_its_prompt_and_a_preference_its_chosen_chat():
    good, bad = chat("Age?", "7")["messages"], chat("Age?", "8")["messages"]
    assert learned(ad.tokenize([{"prompt": "Age?", "messages": good}], hub(SMOL))) == [["7<|im_end|>"]]
    record = {"prompt": "Age?", "chosen": good, "rejected": bad, "messages": good, "score_chosen": 9.0}
    assert learned(ad.tokenize([record], SMOL)) == [["7<|im_end|>"], ["8<|im_end|>"]]


def test_gsm8k_needs_no_argument_on_a_base_model():
    assert len(ad.tokenize(shared("data/gsm8k_test.jsonl"), hub(GPT2))) == 1319


@pytest.mark.parametrize("record", [{"instruction": "Age?", "input": "", "output": "7"}, PAIR, PREFERENCE])
def test_plain_strings_under_a_chat_template_are_refused_until_the_user_chooses(record):
    message = refusal([record], hub(SMOL))
    assert "ad.Chat()" in message and "ad.Pair()" in message
    templated, plain = (texts(ad.tokenize([record], SMOL, schema=one))[0] for one in advised(message, "schema"))
    assert templated.endswith("<|im_start|>user\nAge?<|im_end|>\n<|im_start|>assistant\n7<|im_end|>\n")
    assert plain == "Age?7"


def test_an_answer_marked_as_bad_is_filtered_out_or_kept_with_its_label():
    records = [{"prompt": "2+2=", "completion": answer, "label": answer == "4"} for answer in "45"]
    message = refusal(records, schema=ad.Pair("prompt", "completion"))
    assert texts(ad.tokenize(records, "bytes", filters=advised(message, "filters")[0])) == ["2+2=4"]
    assert ad.tokenize(records, "bytes", columns=advised(message, "columns")[0]).column("label").tolist() == [1, 0]


@pytest.mark.parametrize("record", [PAIR, {"text": "Age?7"}, {"input_ids": list(b"Age?7")}])
@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"Sample Weight": "0.0"}, {"masked": True}])
def test_a_record_that_is_turned_off_is_left_out(record, flag):
    corpus = ad.tokenize([{**record, **flag}, record], "bytes")
    assert (texts(corpus), corpus.origin(0).line) == (["Age?7"], 2)


def test_a_fractional_weight_never_counts_as_one():
    records = [{**PAIR, "weight": 1}, {**PAIR, "weight": 0.5}]

    def weights(**options):
        rows = ad.pad(ad.tokenize(records, "bytes", **options), 16)
        return ad.Batches(rows, 2, shuffle=False)[0]["loss_weights"].max(axis=1).tolist()

    assert weights() == weights(filters=[("weight", ">", 0.1)]) == [1, 0.5]
    assert weights(columns=["weight"]) == weights(filters=[("weight", "not in", [])]) == [1, 1]


def test_an_advantage_for_a_whole_record_is_kept_or_refused():
    records = [{"input_ids": [5, 6], "completion_mask": [0, 1], "advantages": value} for value in (0.0, -0.5)]
    corpus = ad.tokenize(records, None, columns=advised(refusal(records), "columns")[0])
    assert corpus.column("advantages").tolist() == [0, -0.5]


def test_a_tables_total_row_is_left_out_unless_the_fields_are_named(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nAge?,7\nTotal: 1,\n")
    assert texts(ad.tokenize(tmp_path / "a.csv", "bytes")) == ["Age?7"]
    assert len(ad.tokenize(tmp_path / "a.csv", "bytes", schema=ad.Chat(template=MARKERS))) == 1
    assert len(ad.tokenize(tmp_path / "a.csv", "bytes", schema=ad.Pair("question", "answer"))) == 2


def test_a_second_text_and_a_margin_are_kept_or_refused():
    records = [{"text": "A dog runs.", "text_pair": "It moves."}]
    found = [texts(ad.tokenize(records, "bytes", schema=one)) for one in advised(refusal(records), "schema")]
    assert found == [["A dog runs.\n\nIt moves."], ["A dog runs."]]
    records = [{**PREFERENCE, "margin": 0.5}]
    corpus = ad.tokenize(records, "bytes", columns=advised(refusal(records), "columns")[0])
    assert set(corpus.column("margin").tolist()) == {0.5}


@pytest.mark.parametrize(
    ("model", "text", "token"),
    [(ROBERTA, "Was <s>$10</s>, now $5", 2), (GPT2, 'eos = "<|endoftext|>"', 50256), (T5, "a </s> b", 1)],
)
@pytest.mark.parametrize("record", [lambda text: {"text": text}, lambda text: {"prompt": text, "completion": text}])
def test_a_rare_spelling_stays_text_and_a_common_one_is_refused_until_the_user_says(model, text, token, record):
    rare = ad.tokenize([record(text), *[record("It is so.")] * 99], hub(model))
    assert token not in rare[0] and rare.decode(rare[0]).endswith(text[-2:])
    message = refusal([record("It is so."), record(text)], model)
    assert re.match(r".*:2: this record spells", message)
    schemas = advised(message, "schema")
    as_ids, as_text = (ad.tokenize([record(text)], model, schema=one, max_unknown=1) for one in schemas)
    whole = reference_tokenizer(model).encode(text, add_special_tokens=False).ids
    assert as_ids[0].tolist()[: len(whole)] == whole and token in whole
    assert as_text[0].tolist() == rare[0].tolist()


def test_only_the_listed_spellings_become_ids_and_no_text_is_lost():
    found = []
    pieces = st.sampled_from(["<s>", "</s>", "<pad>", "<", "s>", " ", "a", "\n", "é"])

    @given(st.lists(pieces, min_size=1, max_size=8).map("".join))
    def collect(text):
        found.append(text)

    collect()
    corpus = ad.tokenize([{"text": text} for text in found], hub(ROBERTA), schema=ad.Text(allow_special=["<pad>"]))
    assert texts(corpus) == found
    assert [[token for token in ids if token < 4] for ids in documents(corpus)] == [
        [1] * text.count("<pad>") for text in found
    ]


def test_spellings_stay_text_in_a_long_file_and_under_other_libraries(tmp_path):
    import tiktoken

    text = "It is so. " * 8_000 + "<|endoftext|> </s>" + " It is so." * 8_000
    (tmp_path / "a.txt").write_text(text)
    assert "allow_special" in refusal(tmp_path / "a.txt", hub(GPT2))
    ranks = {bytes([byte]): byte for byte in range(256)}
    own = tiktoken.Encoding("own", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256})
    for tokenizer in (GPT2, own, MISTRAL):
        for allowed in (False, True):
            corpus = ad.tokenize(tmp_path / "a.txt", tokenizer, schema=ad.Text(allow_special=allowed))
            assert corpus[0].tolist().count(corpus.special.eos) == allowed
            assert allowed or corpus.decode(corpus[0]) == text


def test_chats_and_streams_are_refused_for_common_spellings_too(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("Say it.", "<|endoftext|>")])
    with pytest.raises(ad.DataError, match=r"a.jsonl:1: .*ad.Chat\(allow_special=True\)") as error:
        ad.stream(path, hub(SMOL))
    as_ids, as_text = (ad.tokenize(path, SMOL, schema=one)[0].tolist() for one in advised(str(error.value), "schema"))
    assert 0 in as_ids and 0 not in as_text


@pytest.mark.parametrize(("prompt", "response"), [("x = 1\n", "y = 2"), ("A:", " Yes")])
def test_no_space_is_invented_between_a_prompt_and_its_response(prompt, response):
    import sentencepiece

    pair = [{"prompt": prompt, "completion": response}]
    assert texts(ad.tokenize(pair, MISTRAL)) == [prompt + response]
    preference = ad.tokenize([{"prompt": prompt, "chosen": response, "rejected": "no"}], MISTRAL)
    assert texts(preference) == [prompt + response, prompt + "no"]
    for tokenizer, schema, encode in [
        (MISTRAL, ad.Pair(joined=False), sentencepiece.SentencePieceProcessor(str(MISTRAL)).encode),
        (hub(T5), None, lambda text: reference_tokenizer(T5).encode(text, add_special_tokens=False).ids),
    ]:
        assert documents(ad.tokenize(pair, tokenizer, schema=schema)) == [encode(prompt) + encode(response)]


@pytest.mark.parametrize("copies", [1, 30_000])
def test_text_that_the_tokenizer_does_not_know_is_refused(tmp_path, copies):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"text": "A cat."}, *[{"text": "吾輩は猫である。 名前はまだ無い。"}] * copies]
    )
    assert re.search(r"a.jsonl:2: .*max_unknown=1", refusal(path, hub(T5)))
    assert len(ad.tokenize(path, T5, max_unknown=1)) == 1 + copies
    assert "max_unknown" in refusal(path, T5)  # The cache now has its tokens.
    with pytest.raises(ad.DataError, match="max_unknown"):
        ad.Batches(ad.pack(ad.stream(path, T5), 16), 1)[0]


def test_a_few_unknown_tokens_are_accepted():
    assert len(ad.tokenize([{"text": "猫"}, *[{"text": "It is a cat."}] * 9], hub(T5))) == 10


def test_a_long_prompt_does_not_hide_an_unknown_response():
    pairs = [{"prompt": "Please translate this short line into Japanese for me, if you would.", "completion": "行け"}]
    assert re.search("this response.*max_unknown=1", refusal(pairs, hub(T5)))


def test_one_refusal_names_every_field_that_its_remedy_settles():
    records = [{"story": "Bob is 7.", "B": "8", "reasoning": "Hm.", **PAIR}]
    schema = advised(refusal(records), "schema")[0]
    assert texts(ad.tokenize(records, "bytes", schema=schema)) == ["Bob is 7.\n\n8\n\nAge?Hm.\n\n7"]
    assert "'choices', 'system'" in refusal([{"context": "Bob", "choices": ["x"], "system": "Hi", **PAIR}])


def test_a_source_whose_records_are_all_turned_off_says_so():
    assert "'weight' is 0" in refusal([{"text": "a", "weight": 0}])


@pytest.mark.parametrize("names", [("train", "heldout"), ("trainset", "testset"), ("trainData", "testData")])
def test_splits_are_known_by_their_everyday_names(tmp_path, names):
    for name in names:
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    assert "split=" in refusal(tmp_path)
    assert texts(ad.tokenize(tmp_path, "bytes", split="train")) == [names[0]]


def test_a_page_on_testing_is_no_split_and_an_unfinished_download_is_no_data(tmp_path):
    for name in ("intro.md", "testing.md"):
        (tmp_path / name).write_text(name)
    assert len(ad.tokenize(tmp_path, "bytes")) == 2
    (tmp_path / "more.md.part").write_text("mo")
    assert "unfinished download" in refusal(tmp_path)


@pytest.mark.parametrize("held", [contextlib.nullcontext, threading.Lock], ids=["can be pickled", "cannot"])
def test_a_map_that_remembers_what_it_has_seen_is_not_spoiled_by_checking_the_cache(tmp_path, held):
    def first_of_each(modulus):
        seen, lock = set(), held()

        def keep(record):
            with lock:
                is_new = (key := int(record["text"]) % modulus) not in seen
                seen.add(key)
            return record if is_new else None

        return keep

    path = write_jsonl(tmp_path / "a.jsonl", [{"text": str(number)} for number in range(300)])
    assert [len(ad.tokenize(path, "bytes", map=first_of_each(modulus))) for modulus in (300, 50, 50, 60)] == [
        300,
        50,
        50,
        60,
    ]


def test_a_reply_beside_a_chat_is_refused_unless_the_chat_has_it():
    schema = ad.Chat(template=MARKERS)
    assert "'response'" in refusal([{**chat("Age?", "7", "Sure?"), "response": "Yes."}], schema=schema)
    assert len(ad.tokenize([{**chat("Sure?", "Yes."), "response": "Yes."}], "bytes", schema=schema)) == 1
