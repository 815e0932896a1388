"""What a chat says is followed, or the record is refused with a remedy that works. Metadata is ordinary."""

import re

import pytest

import agnostic_data as ad
from helpers import MARKERS, chat, learned, texts

pytestmark = pytest.mark.usefixtures("cache")
THINKS = """{{ '<think>' if enable_thinking }}{% for m in messages %}<{{ m.role }}>
{%- if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}
{%- else %}{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
BOTH = ["bad<eos>", "good<eos>"]


def read(records, kind=ad.Chat, fields=None, template=MARKERS, variables=None, **options):
    return ad.tokenize(records, "bytes", schema=kind(**fields or {}, template=template, variables=variables), **options)


def with_keys(number, **keys):
    record = chat("q1", "bad", "q2", "good")
    record["messages"][number].update(keys)
    return record


def advised_fields(records, says, kind=ad.Chat, **options):
    with pytest.raises(ad.DataError, match=says) as refusal:
        read(records, kind, on_error="skip", **options)
    return eval(f"dict{re.findall(r'schema=ad[.][A-Za-z]+([(].*[)])', str(refusal.value))[-1]}")


@pytest.mark.parametrize("fields", [{}, {"field": "messages"}])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("weight", -0.1),
        ("train", 2),
        ("loss_mask", [0, 1]),
        ("train_detail", [{"begin_offset": 0, "end_offset": 1, "train": False}]),
    ],
)
def test_a_message_that_is_partly_learned_is_refused_until_a_map_decides(key, value, fields):
    records = [chat("q", "a"), with_keys(1, **{key: value})]
    with pytest.raises(ad.DataError, match=f":2: the key '{key}' of the message messages.1 .*map="):
        read(records, fields=fields, on_error="skip")

    def weighing(weight):
        def weigh(record):
            return {
                "messages": [{**one, key: None, "weight": weight} if key in one else one for one in record["messages"]]
            }

        return learned(read(records, fields=fields, map=weigh))[1]

    assert (weighing(0), weighing(1)) == (["good<eos>"], BOTH)


def test_weights_are_no_doubt_where_nothing_is_learned():
    records = [with_keys(1, weight=0.1, train_detail=[{"train": False}])]
    assert texts(read(records, ad.Prompt)) == ["<user>q1<assistant>bad<eos><user>q2<assistant>"]
    assert ad.train_tokenizer(records, 259).get_vocab_size() == 259


@pytest.mark.parametrize(
    ("record", "says"),
    [
        (with_keys(1, is_good=False), "the key 'is_good'"),
        (with_keys(1, value="another text"), "the key 'value'"),
        (with_keys(0, images=["a.png"]), "the key 'images'"),
        (with_keys(0, content=[{"text": "q1", "image": "a.png"}]), "the key 'image'"),
        (with_keys(0, train=True), "only the assistant's messages"),
        (with_keys(0) | {"system_prompt": 7}, "'system_prompt' is 7"),
        (with_keys(0) | {"chat_template_kwargs": 7}, "'chat_template_kwargs' is 7"),
        (with_keys(0) | {"chat_template_kwargs": {"custom_instructions": "Be brief."}}, "'custom_instructions'"),
    ],
)
def test_what_a_chat_would_lose_is_refused_until_its_field_is_named(record, says):
    corpus = read([record], fields=advised_fields([record], f":1: .*{says}"))
    assert (texts(corpus), learned(corpus)) == (texts(read([with_keys(0)])), [BOTH])


def test_a_history_that_cannot_be_read_is_refused_until_the_fields_are_named():
    records = [{"query": "q", "response": "a", "history": "Earlier."}]
    assert texts(read(records, fields=advised_fields(records, "'history'"))) == ["<user>q<assistant>a<eos>"]


def test_a_second_system_text_is_refused_unless_it_repeats_the_first():
    messages = [{"role": "system", "content": "T"}, *chat("q", "a")["messages"]]
    records = [{"system": text, "messages": messages} for text in "TR"]
    fields = advised_fields(records, ":2: the field 'system' differs")
    assert texts(read(records, fields=fields)) == ["<system>T<user>q<assistant>a<eos>"] * 2


def test_a_prompt_beside_whole_sides_is_refused_unless_they_repeat_it():
    sides = {"chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"]}
    records = [{"prompt": prompt, **sides} for prompt in ("q", "other")]
    fields = advised_fields(records, ":2: .*the field 'prompt' says something", ad.Preference)
    assert texts(read(records, ad.Preference, fields)) == ["<user>q<assistant>a<eos>", "<user>q<assistant>b<eos>"] * 2


@pytest.mark.parametrize(
    ("record", "train_on", "taught"),
    [(with_keys(0, train=True), "assistant", "q1"), (with_keys(1, train=False), "all", "good")],
)
def test_a_flag_that_train_on_overrules_is_refused_naming_the_train_on_that_follows_it(record, train_on, taught):
    with pytest.raises(ad.DataError, match="the key 'train'") as refusal:
        read([record], fields={"train_on": train_on})
    advice = re.findall(r'train_on="(\w+)"', str(refusal.value))[-1]
    ((text,),) = learned(read([record], fields={"train_on": advice}))
    assert taught in text
    assert ("bad" in text) == (advice == "all")


def test_metadata_and_a_switch_that_the_template_lacks_are_ordinary():
    keys = {"name": "Ann", "score": 0.3, "mood": "glad", "correct": True, "label": "joke", "images": [], "weight": ""}
    record = with_keys(1, **keys) | {"chat_template_kwargs": {"enable_thinking": False, "custom_instructions": ""}}
    corpus = read([record])
    assert (texts(corpus), learned(corpus)) == (texts(read([with_keys(0)])), [BOTH])


@pytest.mark.parametrize("fields", [{}, {"field": "messages"}])
@pytest.mark.parametrize("kind", [ad.Chat, ad.Prompt])
def test_a_variable_that_the_template_does_not_read_is_refused(kind, fields):
    def first_text(**variables):
        return texts(read([chat("q", "a")], kind, fields, THINKS, variables, on_error="skip"))[0]

    with pytest.raises(ad.DataError, match="'enable_thinkng'. Did you mean 'enable_thinking'.*variables="):
        first_text(enable_thinkng=True)
    with pytest.raises(ad.DataError, match="does not read the variable 'think'"):  # It is only in the template's text.
        first_text(think=True)
    assert first_text(enable_thinking=True) == f"<think>{first_text()}"
