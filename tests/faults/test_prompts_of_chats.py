"""`Corpus.prompts` gives what inference would be given, and `reference` what it should answer."""

import json
import pickle

import numpy as np
import pytest

import agnostic_data as ad

MARKERS = {"user": "U:", "assistant": "A:"}


def chat(number):
    texts = [f"{kind}{number}.{turn}" for turn in range(1 + number % 3) for kind in "qa"]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": messages, "number": number}


RECORDS = [chat(number) for number in range(30)]


def chats(**options):
    return ad.tokenize(RECORDS, "bytes", schema=ad.Chat(template=MARKERS, **options), columns=["number"])


def shown(prompts):
    return [(prompts.decode(ids), prompts.decode(prompts.reference(at))) for at, ids in enumerate(prompts)]


def generated(prompts):
    batch = ad.Batches(ad.pad(prompts, 64), len(prompts), format="generation", shuffle=False)[0]
    return {name: array.tolist() for name, array in batch.items()}


@pytest.mark.parametrize("per_turn", [False, True])
def test_the_prompts_are_those_that_the_prompt_schema_makes_of_the_earlier_messages(per_turn):
    turns = [(one["messages"], at) for one in RECORDS for at in range(1, len(one["messages"]), 2)]
    asked = [{"prompt": messages[:at]} for messages, at in turns]
    prompts = chats(per_turn=per_turn).prompts()
    assert generated(prompts) == generated(ad.tokenize(asked, "bytes", schema=ad.Prompt(template=MARKERS)))
    assert [reply for _, reply in shown(prompts)] == [messages[at]["content"] + "<eos>" for messages, at in turns]
    assert prompts.reference(0).dtype == np.int32


@pytest.mark.parametrize(
    "view",
    [
        lambda corpus: corpus.shuffle(3).prompts(),
        lambda corpus: corpus.prompts().shuffle(3)[5:],
        lambda corpus: corpus.prompts().unique().split({"a": 1, "b": 1})["b"],
        lambda corpus: ad.concat([corpus[20:], corpus[:4]]).prompts(),
        lambda corpus: ad.concat([corpus[20:].prompts(), corpus.prompts()[:4]]).shuffle(),
        lambda corpus: pickle.loads(pickle.dumps(corpus.prompts()[::2])),
    ],
)
def test_references_origins_and_columns_follow_every_view(view):
    prompts = view(chats())
    for at, (prompt, reply) in enumerate(shown(prompts)):
        number = prompts.column("number")[at]
        assert reply.startswith(f"a{number}.") and prompt.endswith(f"U:q{reply[1:].removesuffix('<eos>')}A:")
        assert prompts.origin(at).line == number + 1 and prompts.record(at) == RECORDS[number]
    assert np.sum(generated(prompts)["attention_mask"]) == prompts.num_tokens
    assert not ad.Batches(ad.pad(prompts, 64), len(prompts))[0]["loss_weights"].any()


def test_a_split_of_the_prompts_holds_out_the_same_chats():
    shares = {"train": 2, "test": 1}
    assert shown(chats().prompts().split(shares)["test"]) == shown(chats().split(shares)["test"].prompts())


def test_a_reply_that_is_not_learned_has_no_prompt():
    assert shown(chats(train_on="last")[1:2].prompts()) == [("U:q1.0A:a1.0<eos>U:q1.1A:", "a1.1<eos>")]


def test_pairs_and_the_chosen_side_of_preferences_have_prompts():
    pairs = ad.tokenize([{"prompt": "2+2?", "completion": "4"}], "bytes")
    preferences = ad.tokenize([{"prompt": "2+2?", "chosen": "4", "rejected": "5"}] * 2, "bytes")
    assert shown(pairs.prompts()) * 2 == shown(preferences.prompts()) == [("2+2?", "4")] * 2
    assert generated(pairs.prompts()) == generated(ad.tokenize([{"prompt": "2+2?"}], "bytes"))
    assert shown(ad.concat([pairs, pairs]).prompts().prompts()) == [("2+2?", "4")] * 2


def test_prompts_are_refused_where_no_reply_is_marked():
    with pytest.raises(ad.DataError, match=r":1: every token.*train_on=.assistant"):
        chats(train_on="all").prompts()
    for corpus in (ad.Corpus.from_tokens([[5]]), ad.Corpus.from_tokens([[5], [6]], conditions=[None, []])):
        with pytest.raises(ad.DataError, match="no reply that follows a prompt"):
            corpus.prompts()


def test_a_reference_is_refused_where_there_is_none():
    joined = ad.concat([ad.tokenize([chat(0)], "bytes", schema=ad.Prompt(template=MARKERS)), chats().prompts()])
    assert joined.decode(joined.reference(1)) == "a0.0<eos>"
    for corpus, document, cause in ((joined, 0, "without its reply"), (joined, -1, "filler"), (chats(), 0, "prompts")):
        with pytest.raises(ad.DataError, match=cause):
            corpus.reference(document)


def test_prompts_are_not_saved_without_their_references(tmp_path):
    with pytest.raises(ad.DataError, match=r"lose their references.*prompts\(\)"):
        chats().prompts().shuffle().save(tmp_path / "saved")
    chats().save(tmp_path / "saved")
    assert shown(ad.open_corpus(tmp_path / "saved").prompts()) == shown(chats().prompts())


def config(folder, **keys):
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    settings = {"source": "chats.jsonl", "tokenizer": "bytes", "schema": {"kind": "chat", "template": MARKERS}}
    settings |= {"layout": {"kind": "pad", "length": 64}, "batches": {"batch_size": 4}, **keys}
    (folder / "config.json").write_text(json.dumps(settings))
    return ad.load_config(folder / "config.json")


def test_a_config_trains_on_chats_and_generates_from_those_that_are_held_out(tmp_path):
    shares = {"train": 2, "validation": 1}
    held_out = chats().split(shares)["validation"].prompts()
    validation = {"prompts": True, "batches": {"format": "generation", "batch_size": len(held_out)}}
    loaded = config(tmp_path, splits=shares, validation=validation)
    assert loaded.build()[0]["loss_weights"].any()
    assert {name: array.tolist() for name, array in loaded.build("validation")[0].items()} == generated(held_out)


def test_a_config_refuses_the_prompts_of_chats_that_it_trains_on(tmp_path):
    loaded = config(tmp_path, select={"stop": 9}, validation={"source": "chats.jsonl", "prompts": True})
    with pytest.raises(ad.DataError, match="is in the training data"):
        loaded.build()


def test_a_stream_has_no_view_of_prompts(tmp_path):
    with pytest.raises(ad.DataError, match="prompts needs the whole corpus.*schema: prompt"):
        config(tmp_path, stream=True, prompts=True)
