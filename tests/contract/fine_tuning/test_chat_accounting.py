"""Everything in a chat reaches the rendered text, and what a template can express is not refused."""

import ast
import re

import pytest
import tokenizers

import agnostic_data as ad
from benchmarks.templates import TEMPLATES
from helpers import chat, learned, texts

TRL = {path.stem: path for path in TEMPLATES}
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
EACH_ARGUMENT = CALLS.replace(
    "{{ c.function.arguments | tojson }}", "{% for k, v in c.function.arguments.items() %}{{ k }}=VALUE {% endfor %}"
)


def template(reply="{{ m.content }}" + CALLS, other="{{ m.content }}", loop="messages", tagged=False):
    reply = f"{{% generation %}}{reply}<eos>{{% endgeneration %}}" if tagged else f"{reply}<eos>"
    return (
        f"{{% for m in {loop} %}}{{{{ m.role }}}}: "
        f"{{% if m.role == 'assistant' %}}{reply}{{% else %}}{other}<eos>{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )


def calling(*arguments, then=()):
    calls = [{"function": {"name": "look", "arguments": one}} for one in arguments]
    return {"messages": [{"role": "user", "content": "Oslo 1?"}, {"role": "assistant", "tool_calls": calls}, *then]}


def said(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def tokenize(record, source, tokenizer="bytes", **options):
    return ad.tokenize([record], tokenizer, schema=ad.Chat(template=source, **options))


def with_tokens(*added):
    tokenizer = tokenizers.Tokenizer.from_str(ad.train_tokenizer([{"text": "hi yo"}], 259).to_str())
    tokenizer.add_tokens(list(added))
    return tokenizer


RESULT = {"role": "tool", "content": "rain"}
DONE = {"role": "assistant", "content": "done"}
FIRST_CALL = CALLS.replace("m.tool_calls", "m.tool_calls[:1]")


@pytest.mark.parametrize("tagged", [False, True])
@pytest.mark.parametrize(
    ("record", "parts", "cause"),
    [
        (calling({"city": "Oslo"}, {"city": "Oslo"}), {"reply": FIRST_CALL}, "leaves out"),
        (calling({}, {}), {"reply": FIRST_CALL}, "leaves out the tool call in message 1"),
        (calling({"city": "Oslo"}), {"reply": EACH_ARGUMENT.replace("VALUE", "")}, "leaves out 'Oslo' from"),
        (calling({"city": "e"}), {"reply": EACH_ARGUMENT.replace("VALUE", "")}, "leaves out 'e' from"),
        (calling({"n": [{"deep": 1}]}), {"reply": EACH_ARGUMENT.replace("VALUE", "{{ v if v is string }}")}, "'deep'"),
        (calling({"on": False}), {"reply": EACH_ARGUMENT.replace("VALUE", "{{ v or '' }}")}, "leaves out False"),
        (calling({"n": 3}), {"reply": EACH_ARGUMENT.replace("VALUE", "{{ v }}/{{ v }}")}, "repeats 3"),
        (
            calling({}, then=[RESULT, RESULT, DONE]),
            {"other": "{{ m.content if loop.first or m != loop.previtem }}"},
            r"leaves out message \d \(tool\)",
        ),
        (chat("hi", "yo", "hi", "yo"), {"loop": "messages[-2:]"}, "(leaves out|drops or changes) message"),
        ({**chat("hi", "yo"), "system": "user"}, {"loop": "messages[1:]"}, "leaves out message 0"),
        (chat("hi", "yo"), {"reply": "{{ m.content }} {{ m.content }}"}, "repeats message 1"),
        (chat("hi", "yo"), {"other": "{{ m.content }} {{ m.content }}"}, "repeats message 0"),
        (chat("猫 a", "yo"), {"other": "{{ m.content | replace('猫', '') }}"}, "leaves out message 0"),
    ],
)
def test_what_a_template_loses_or_repeats_is_refused(record, parts, cause, tagged):
    assert len(tokenize(record, template(tagged=tagged))) == 1
    with pytest.raises(ad.DataError, match=f"<records>:1: .*{cause}.*Pass a template that can express it"):
        tokenize(record, template(**parts, tagged=tagged))


def test_a_call_that_is_not_learned_must_be_shown_too():
    record = calling({"city": "Bergen"}, then=[RESULT, DONE])
    with pytest.raises(ad.DataError, match="leaves out the tool call in message 1"):
        tokenize(record, template("{{ m.content }}"), train_on="last")


def test_words_beside_a_call_may_go_later_if_the_template_takes_them_for_reasoning():
    record = calling({"city": "Oslo"}, then=[RESULT, DONE])
    record["messages"][1]["content"] = "I should check."
    tokenizer = with_tokens("<|start|>", "<|end|>", "<|call|>", "<|return|>")
    with pytest.raises(ad.DataError, match="'I should check.'.*per_turn=None"):
        tokenize(record, TRL["gptoss"], tokenizer, per_turn=False)
    corpus = tokenize(record, TRL["gptoss"], tokenizer)
    assert [["I should check." in reply for reply in replies] for replies in learned(corpus)] == [[True, False]]


def test_a_reply_may_be_escaped_as_json():
    assert learned(tokenize(chat("hi", 'a "b"\n'), template("{{ m.content | tojson }}"))) == [['"a \\"b\\"\\n"<eos>']]


def test_glm_learns_the_header_that_follows_each_reply():
    tokenizer = with_tokens("<|user|>", "<|assistant|>", "<|observation|>", "<|system|>", "</tool_call>", "</think>")

    def stops(record):
        return [text.rpartition("<|")[2] for text in learned(tokenize(record, TRL["glm4moe"], tokenizer))[0]]

    assert stops(calling({"city": "Oslo"})) == ["observation|>"]
    assert stops(calling({"city": "Oslo"}, then=[RESULT, DONE])) == ["observation|>", "user|>"]
    assert stops(said(("user", "a"), ("assistant", "b"), ("system", "c"), ("assistant", "d"))) == ["system|>", "user|>"]


@pytest.mark.parametrize("options", [{}, {"train_on": "last"}, {"per_turn": True}])
@pytest.mark.parametrize("roles", ["A", "AUA", "UAA", "AAAUAA", "SAUA"])
def test_replies_that_come_first_or_in_a_row_get_the_masks_that_tags_give(roles, options):
    names = {"A": "assistant", "U": "user", "S": "system"}
    record = said(*((names[role], "assistant: a") for role in roles))
    untagged, tagged = (tokenize(record, "Be assistant: " + template(tagged=tags), **options) for tags in (False, True))
    assert (texts(untagged), learned(untagged)) == (texts(tagged), learned(tagged))
    assert {text for found in learned(untagged) for text in found} == {"assistant: a<eos>"}


def test_a_template_that_needs_arguments_as_json_gets_the_records_own_text():
    written = '{"city":"Troms\\u00f8",  "days": 1.50}'
    tokenizer = with_tokens("<｜end▁of▁sentence｜>", "<｜Assistant｜>", "<｜User｜>")
    assert f"```json\n{written}\n```" in learned(tokenize(calling(written), TRL["deepseekv3"], tokenizer))[0][0]
    assert '{"a":"</s>"}' in texts(tokenize(calling('{"a":"</s>"}'), TRL["deepseekv3"], tokenizer))[0]
    assert learned(tokenize(calling(written), template())) == [['look({"city": "Tromsø", "days": 1.5})<eos>']]


@pytest.mark.parametrize(
    ("name", "options", "advised"),
    [
        ("qwen3", {"per_turn": False}, ["per_turn=None", 'reasoning="drop"']),
        ("llama3_1", {}, ['reasoning="drop"']),
        ("llama3_1", {"per_turn": True}, ['reasoning="drop"']),
    ],
)
def test_only_remedies_that_work_are_advised(name, options, advised):
    record = chat("q1", "a1", "q2", "a2")
    record["messages"][1]["reasoning_content"] = "why"
    with pytest.raises(ad.DataError, match="reasoning in message 1") as refusal:
        tokenize(record, TRL[name], **options)
    assert re.findall(r"ad\.Chat\((.*?)\)", str(refusal.value)) == advised
    for advice in advised:
        key, value = advice.split("=")
        assert len(tokenize(record, TRL[name], **{**options, key: ast.literal_eval(value)})) > 0


def test_a_cue_that_depends_on_the_chat_is_not_remembered():
    mood = "{{ '(loud) ' if '!' in PREVIOUS.content }}"
    source = template(mood.replace("PREVIOUS", "loop.previtem") + "{{ m.content }}")
    source = source.replace(
        "assistant: {% endif %}", f"assistant: {mood.replace('PREVIOUS', 'messages[-1]')}{{% endif %}}"
    )
    assert learned(tokenize(chat("hi", "a", "hi!", "b"), source)) == [["a<eos>", "b<eos>"]]


@pytest.mark.parametrize(
    "expression",
    ["messages[0].pop('role')", "messages[0].role.__class__()", "'{0.__class__.__mro__}'.format(messages)"],
)
def test_the_sandboxs_shortcuts_allow_nothing_unsafe(expression):
    with pytest.raises(ad.DataError, match="unsafe"):
        tokenize(chat("hi", "yo"), f"{{{{ {expression} }}}}" + template())
