"""Each spelling of a chat gives the tokens that OpenAI's Chat Completions spelling of it gives."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import MARKERS, chat, learned, texts, write_jsonl

pytestmark = pytest.mark.usefixtures("cache")
TEMPLATE = """{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>
{%- if m.role == 'assistant' %}{% generation %}{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}
{{- m.content }}{% for call in m.tool_calls or [] %}[{{ call.id }} {{ call.function | tojson }}]{% endfor %}
{{- eos_token }}{% endgeneration %}{% else %}{{ m.tool_call_id or '' }}{{ m.content }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Warm?"}]},
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Look"}]},
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'},
    {"type": "function_call", "id": "fc_2", "call_id": "c2", "name": "weather", "arguments": '{"city": "Rome"}'},
    {"type": "function_call_output", "call_id": "c1", "output": "cold"},
    {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "hot"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Compare"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Rome", "annotations": []}]},
]
CALLS = [
    {"id": name, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    for name, city in [("c1", "Oslo"), ("c2", "Rome")]
]
MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Warm?"},
    {"role": "assistant", "reasoning_content": "Look", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "c1", "content": "cold"},
    {"role": "tool", "tool_call_id": "c2", "content": "hot"},
    {"role": "assistant", "reasoning_content": "Compare", "content": "Rome"},
]
BESIDE = {"instructions": "Be brief", "tools": [{"type": "function", **FUNCTION}]}
SPELLINGS = {
    "openai": chat,
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "pair": lambda q, a: {"input": q, "output": a},
    "bare": lambda q, a: chat(q, a)["messages"],
    "items": lambda q, a: {"input": chat(q, a)["messages"]},
    "responses": lambda q, a: {"input": chat(q)["messages"], "output": [{"role": "assistant", "content": a}]},
}


def read(source, kind=ad.Chat, template=TEMPLATE, on_error="raise", **fields):
    return ad.tokenize(source, "bytes", schema=kind(template=template, **fields), on_error=on_error)


@pytest.mark.parametrize(
    ("record", "fields", "first_learned"),
    [
        ({**BESIDE, "input": ITEMS}, {}, 0),
        ({**BESIDE, "input": ITEMS}, {"field": "input"}, 0),
        ({**BESIDE, "input": "Warm?", "output": ITEMS[1:]}, {}, 0),
        ({**BESIDE, "input": ITEMS[:6], "output": ITEMS[6:]}, {}, 1),
        ({"in": {**BESIDE, "input": ITEMS[:1]}, "out": ITEMS[1:]}, {"prompt": "in.input", "response": "out"}, 0),
    ],
)
def test_responses_items_are_read_as_their_chat_is(record, fields, first_learned):
    found, expected = read([record], **fields), read([{"messages": MESSAGES, "tools": TOOLS}])
    assert texts(found) == texts(expected)
    assert "".join(learned(expected)[0]).split("<eos>")[first_learned:] == "".join(learned(found)[0]).split("<eos>")


def test_an_item_that_no_template_can_show_is_refused_by_its_type():
    with pytest.raises(ad.DataError, match=r"input\.1 .*'web_search_call'"):
        read([{"input": [ITEMS[0], {"type": "web_search_call", "id": "ws_1"}, ITEMS[-1]]}])


@pytest.mark.parametrize(
    ("beside", "roles", "start"),
    [
        ({}, ["developer"], "<system>0"),
        ({}, ["system", "developer"], "<system>0\n\n1"),
        ({"instructions": "first"}, ["developer"], "<system>first\n\n0"),
    ],
)
def test_developer_is_the_system_turn_unless_the_template_names_it(beside, roles, start):
    head = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    records = [{**beside, "input": head + chat("q", "a")["messages"]}]
    assert texts(read(records, system="unused")) == [f"{start}<user>q<assistant>a<eos>"]
    assert "<dev>" in texts(read(records, template={**MARKERS, "system": "<system>", "developer": "<dev>"}))[0]


@pytest.mark.parametrize("question", ["Warm?", ITEMS[:1]])
def test_a_nested_prompt_takes_the_fields_beside_it(question):
    found = read([{"request": {**BESIDE, "input": question}}], ad.Prompt, field="request.input")
    assert texts(found) == [f"<tools>{json.dumps(TOOLS)}<system>Be brief<user>Warm?<assistant>"]


def test_a_line_may_be_a_bare_list_of_messages(tmp_path):
    path = tmp_path / "chats.jsonl"
    write_jsonl(path, [chat("q1", "a1", "q2", "a2")["messages"]] * 2)
    assert texts(read(path)) == ["<user>q1<assistant>a1<eos><user>q2<assistant>a2<eos>"] * 2
    assert texts(read(path, ad.Prompt)) == ["<user>q1<assistant>a1<eos><user>q2<assistant>"] * 2
    with pytest.raises(ad.DataError, match="are conversations, but the tokenizer has no chat template"):
        ad.tokenize(path, "bytes")


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(sorted(SPELLINGS)), min_size=2, max_size=8))
def test_each_record_is_read_by_its_own_spelling(names):
    records = [SPELLINGS[name](f"q{number}", f"a{number}") for number, name in enumerate(names)]
    assert texts(read(records)) == [f"<user>q{number}<assistant>a{number}<eos>" for number in range(len(names))]


def test_files_of_three_spellings_go_in_one_call(tmp_path):
    alpaca = {"instruction": "q", "input": "more", "output": "a", "history": [["q0", "a0"]]}
    write_jsonl(tmp_path / "a.jsonl", [SPELLINGS["sharegpt"]("q", "a")])
    write_jsonl(tmp_path / "b.jsonl", [alpaca, {**alpaca, "output": " "}])
    write_jsonl(tmp_path / "c.jsonl", [chat("q", "a"), {"messages": None, **SPELLINGS["alpaca"]("q", "a")}])
    short, long = "<user>q<assistant>a<eos>", "<user>q0<assistant>a0<eos><user>q\n\nmore<assistant>a<eos>"
    assert texts(read(str(tmp_path / "*.jsonl"))) == [short, long, short, short]


def test_a_later_spelling_is_checked_for_what_it_leaves_out():
    with pytest.raises(ad.DataError, match=r":2: the field 'hint'.*ad\.Chat\(prompt=\"question\""):
        read([chat("q", "a"), {"question": "q", "answer": "a", "hint": "h"}], on_error="skip")


def test_a_named_field_is_the_only_spelling():
    with pytest.raises(ad.DataError, match=":2: this record has no field 'messages'"):
        read([chat("q", "a"), SPELLINGS["sharegpt"]("q", "a")], field="messages")


def test_a_nested_string_with_tools_beside_it_needs_a_template_or_the_users_word():
    records = [{"request": {**BESIDE, "input": "Warm?"}}]
    with pytest.raises(ad.DataError, match="no chat template"):
        read(records, ad.Prompt, None, field="request.input")
    assert texts(read(records, ad.Prompt, False, field="request.input")) == ["Warm?"]


@pytest.mark.parametrize("before", [0, 1])
def test_a_reply_beside_a_list_of_items_is_not_left_out(before):
    records = [SPELLINGS["items"]("q", "a")] * before + [{"input": chat("q", "a", "q")["messages"], "response": "b"}]
    with pytest.raises(ad.DataError, match=rf":{before + 1}: .*'response'"):
        read(records)
    assert learned(read(records[-1:], prompt="input", response="response")) == [["b<eos>"]]


def test_a_lone_bare_chat_is_refused_until_its_format_is_named():
    chats = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]]
    schema = ad.Chat(template={"user": "U:", "assistant": "A:"})
    with pytest.raises(ad.DataError, match='format="jsonl"'):
        ad.tokenize(chats, "bytes", schema=schema)
    corpus = ad.tokenize(chats, "bytes", schema=schema, format="jsonl")
    assert corpus.decode(corpus[0]) == "U:qA:a<eos>"
