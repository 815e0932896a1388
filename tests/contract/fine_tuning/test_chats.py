import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers

import agnostic_data as ad
from helpers import MARKERS, ROBERTA, SMOL, T5, chat, documents, hub, learned, shared, texts

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TWO_TURNS = chat("hi", "yo", "and?", "bye")


def with_template(records, template=PLAIN, tokenizer="bytes", **options):
    return ad.tokenize(records, tokenizer, schema=ad.Chat(template=template, **options))


def replies(record):
    return [turn["value"] for turn in record["conversations"] if turn["from"] == "gpt"]


def test_replies_are_found_in_a_template_without_generation_tags():
    assert learned(with_template([TWO_TURNS])) == [["yo<eos>", "bye<eos>"]]
    marked = PLAIN.replace("<eos>", " [END]")
    assert learned(with_template([TWO_TURNS], marked)) == [["yo [END]", "bye [END]"]]
    with pytest.raises(ad.DataError, match="<records>:1: .*never learn to stop"):
        with_template([TWO_TURNS], PLAIN.replace("<eos>", ""))


@pytest.mark.parametrize("in_template", [True, False])
@pytest.mark.parametrize("by_tokenizer", [True, False])
def test_there_is_one_bos_whoever_supplies_it(in_template, by_tokenizer):
    tokenizer = tokenizers.Tokenizer.from_str(ad.train_tokenizer([{"text": "hi yo"}], 259).to_str())
    if by_tokenizer:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}" * in_template + PLAIN.replace("<eos>", "</s>")
    corpus = with_template([chat("hi", "yo")], template, tokenizer)
    row = ad.Batches(ad.pad(corpus, 64), 1)[0]["input_ids"][0].tolist()
    assert [at for at, token in enumerate(row) if token == 1] == [0] * (in_template or by_tokenizer)
    assert learned(corpus) == [["yo</s>"]]


def test_a_chat_whose_reply_is_cut_away_is_dropped():
    long, short = chat("q" * 20, "abc"), chat("q", "a")
    markers = {"user": "U", "assistant": "A"}
    assert ad.pack(with_template([long, short], markers), 8, overflow="truncate").stats.documents_dropped == 1
    with pytest.raises(ad.DataError, match="length=8"):
        ad.pad(with_template([long], markers), 8)


def test_train_on_chooses_the_replies_and_the_condition_ends_at_the_first():
    assert learned(with_template([TWO_TURNS], train_on="last")) == [["bye<eos>"]]
    everything = with_template([TWO_TURNS], train_on="all")
    assert learned(everything) == [[texts(everything)[0][1:]]]
    corpus = with_template([TWO_TURNS], MARKERS)
    batch = ad.Batches(ad.pack(corpus, 64), 1)[0]
    assert texts(corpus) == ["<user>hi<assistant>yo<eos><user>and?<assistant>bye<eos>"]
    assert corpus.decode(batch["input_ids"][batch["condition_mask"]]) == "<user>hi<assistant>"


def test_a_split_chat_teaches_each_reply_token_once():
    corpus = with_template([TWO_TURNS])
    batch = ad.Batches(ad.pad(corpus, 7, overflow="split"), 16, shuffle=False)[0]
    assert corpus.decode(batch["targets"][batch["loss_weights"] > 0]) == "yo<eos>bye<eos>"


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
        {"instruction": "hi", "input": "", "output": "yo"},
        chat([{"type": "text", "text": "h"}, {"type": "text", "text": "i"}], "yo"),
        {"prompt": chat("hi")["messages"], "completion": [{"role": "assistant", "content": "yo"}]},
    ],
)
def test_each_spelling_of_a_chat(record):
    assert texts(with_template([record], MARKERS)) == ["<user>hi<assistant>yo<eos>"]


@pytest.mark.parametrize(
    "record",
    [
        {
            "prompt": chat("hi")["messages"],
            "chosen": chat("", "a")["messages"][1:],
            "rejected": chat("", "b")["messages"][1:],
        },
        {"chosen": chat("hi", "a")["messages"], "rejected": chat("hi", "b")["messages"]},
        {"prompt": "hi", "chosen": "a", "rejected": "b"},
        {
            "conversations": [{"from": "human", "value": "hi"}],
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
        {
            "input": chat("hi"),
            "preferred_output": [{"role": "assistant", "content": "a"}],
            "non_preferred_output": [{"role": "assistant", "content": "b"}],
        },
    ],
)
def test_each_spelling_of_a_preference(record):
    corpus = ad.tokenize([record], "bytes", schema=ad.Preference(template=MARKERS))
    assert texts(corpus) == ["<user>hi<assistant>a<eos>", "<user>hi<assistant>b<eos>"]
    assert learned(corpus) == [["a<eos>"], ["b<eos>"]]


def test_a_prompt_ends_with_the_cue_and_never_holds_the_answer():
    corpus = ad.tokenize([chat("hi"), TWO_TURNS], "bytes", schema=ad.Prompt(template=MARKERS))
    assert texts(corpus) == ["<user>hi<assistant>", "<user>hi<assistant>yo<eos><user>and?<assistant>"]


def test_smollm2_gets_transformers_ids_and_learns_exactly_the_replies():
    from transformers import AutoTokenizer

    records = json.loads(shared("data/sharegpt_tools_zh.json").read_text(encoding="utf-8"))
    records = [record for record in records if record["tools"] == "[]"][:40]
    tokenizer = AutoTokenizer.from_pretrained(hub(SMOL))
    corpus = ad.tokenize(records, tokenizer)
    assert learned(corpus) == [[f"{reply}<|im_end|>" for reply in replies(record)] for record in records]
    conversations = [chat(*(turn["value"] for turn in record["conversations"]))["messages"] for record in records]
    assert documents(corpus) == tokenizer.apply_chat_template(conversations, return_dict=False)


def test_the_real_preference_and_alpaca_files_with_smollm2():
    def records(name):
        return json.loads(shared(f"data/{name}.json").read_text(encoding="utf-8"))

    found = learned(ad.tokenize(shared("data/sharegpt_dpo_en.json"), hub(SMOL)))
    assert found == [
        [one[side]["value"] + "<|im_end|>"] for one in records("sharegpt_dpo_en") for side in ("chosen", "rejected")
    ]
    found = learned(ad.tokenize(shared("data/alpaca_preference.json"), SMOL, schema=ad.Preference()))
    assert found == [
        [one[side] + "<|im_end|>"] for one in records("alpaca_preference") for side in ("chosen", "rejected")
    ]
    for schema in (ad.Pair(), ad.Chat()):
        found = learned(ad.tokenize(shared("data/alpaca_instructions.json"), SMOL, schema=schema))
        assert found == [[one["output"] + "<|im_end|>"] for one in records("alpaca_instructions")]


@pytest.mark.parametrize(
    ("name", "count"),
    [("openai_tool_calls.jsonl", 86), ("sharegpt_tools_en.json", 300), ("sharegpt_tools_zh.json", 300)],
)
def test_the_real_tool_files_load_with_no_schema_given_a_template_that_has_tools(name, count):
    from transformers import AutoTokenizer

    path, tokenizer = shared(f"data/{name}"), AutoTokenizer.from_pretrained(hub(SMOL))
    with pytest.raises(ad.DataError, match=rf"{name}:\d+: the template leaves out the tools"):
        ad.tokenize(path, tokenizer)
    tokenizer.chat_template = (TEMPLATES / "qwen2_5.jinja").read_text(encoding="utf-8")
    corpus = ad.tokenize(path, tokenizer)
    assert len(corpus) == count
    for number, found in enumerate(learned(corpus)):
        record = corpus.record(number)
        turns = record.get("messages") or record["conversations"]
        turns = [one for one in turns if one.get("role", one.get("from")) in ("assistant", "gpt", "function_call")]
        for text, turn in zip(found, turns, strict=True):
            if "tool_calls" in turn or turn.get("from") == "function_call":
                assert text.startswith('<tool_call>\n{"name": ') and text.endswith("</tool_call><|im_end|>")
            else:
                assert text == turn.get("content", turn.get("value")) + "<|im_end|>"


@pytest.mark.parametrize("model", ["bytes", SMOL, ROBERTA])
def test_special_token_text_in_a_message_stays_text(model):
    model, eos = (model, "<eos>") if model == "bytes" else (hub(model), {SMOL: "<|im_end|>", ROBERTA: "</s>"}[model])
    corpus = with_template([chat(f"say {eos} now", f"ok {eos} done")], MARKERS, model, allow_special=False)
    assert corpus[0].tolist().count(corpus.special.eos) == 1
    assert learned(corpus) == [[f"ok {eos} done{eos}"]]


def test_t5_finds_spans_by_offsets_and_refuses_what_it_cannot_keep_as_text():
    template = PLAIN.replace("<eos>", "</s>")
    assert learned(with_template([chat("hello", "good day")], template, hub(T5))) == [["good day</s>"]]
    with pytest.raises(ad.DataError, match="can't encode '</s>' as plain text"):
        with_template([chat("a</s>b", "c")], template, T5)


def test_a_byte_that_the_tokenizer_drops_does_not_shift_the_mask():
    assert learned(ad.tokenize([chat("a\x04\x04\x04\x04\x04\x04b", "reply here")], hub(SMOL))) == [
        ["reply here<|im_end|>"]
    ]


def test_where_a_template_drops_earlier_reasoning_each_turn_can_be_an_example():
    record = chat("q1", "a1", "q2", "a2")
    for number, message in enumerate(record["messages"][1::2], 1):
        message["reasoning_content"] = f"why{number}"
    options = {"template": TEMPLATES / "qwen3.jinja", "tokenizer": hub(SMOL)}
    with pytest.raises(ad.DataError, match="<records>:1: .*reasoning in message 1.*per_turn=None"):
        with_template([record], **options, per_turn=False)
    corpus = with_template([record], **options)
    assert learned(corpus) == [[f"<think>\nwhy{number}\n</think>\n\na{number}<|im_end|>"] for number in (1, 2)]
    assert corpus.record(1) == record
    assert "why" not in texts(with_template([record], **options, reasoning="drop"))[0]


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (chat("only a question"), PLAIN, "no reply to learn"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, PLAIN, "role 'wizard'"),
        (chat([{"type": "image_url"}], "a"), PLAIN, "part of type 'image_url'"),
        (chat("q", None), PLAIN, "is null, not text"),
        (chat("q\U000f8000", "a"), PLAIN, "reserved character"),
        (
            {**TWO_TURNS, "system": "be brief"},
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            "leaves out message 0",
        ),
        ({**TWO_TURNS, "system": "be brief"}, {"user": "U", "assistant": "A"}, "no marker for the role system"),
        (TWO_TURNS, "{% generation %}{% endgeneration %}" + PLAIN, "mark nothing"),
        (TWO_TURNS, "{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_what_cannot_be_masked_for_certain_is_refused_with_its_line(record, template, message):
    with pytest.raises(ad.DataError, match=f"<records>:1: .*{message}"):
        with_template([record], template)


def test_the_date_is_fixed_and_a_missing_template_is_explained():
    assert texts(with_template([TWO_TURNS], "{{ strftime_now('%Y-%m-%d') }}" + PLAIN))[0].startswith("2025-01-01")
    with pytest.raises(ad.DataError, match="no chat template.*role markers"):
        ad.tokenize([TWO_TURNS], "bytes")


def test_masks_without_tags_against_trls_tagged_templates():
    from benchmarks.templates import compare

    outcomes = compare()
    assert sum(map(len, outcomes.values())) > 1000
    assert len(outcomes["same"]) > 0.7 * sum(map(len, outcomes.values()))
    assert not {"empty mask", "unexplained", "refused: needlessly"} & set(outcomes)


@pytest.mark.parametrize("role", [{}, {"role": None}, {"role": ""}])
def test_a_message_without_a_role_is_said_to_have_none(role):
    record = {"messages": [{"role": "user", "content": "a"}, {**role, "content": "b"}]}
    with pytest.raises(ad.DataError, match=r"messages\.1 has no role"):
        ad.tokenize([record], "bytes", schema=ad.Chat(template={"user": "U", "assistant": "A"}))
