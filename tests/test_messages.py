"""Every spelling of a chat gives the same tokens, and all that a message says is honoured or counted."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import MARKERS, assert_same, chat, documents, learned, notices, shared, texts, write_jsonl

SHOWS_ALL = """\
{%- if tools %}{{ tools | tojson }}{% endif -%}
{%- for message in messages %}<{{ message.role }}>
{%- if message.role == "assistant" -%}
{% generation %}{{ message.reasoning_content }}|{{ message.content }}|
{%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endgeneration %}
{%- else %}{{ message.content }}{% endif -%}
{%- endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
THINKS = "{{ 'on' if enable_thinking else 'off' }}" + SHOWS_ALL


def read(source, kind=ad.Chat, **options):
    """The corpus, and what it counts as left out."""
    corpus = ad.tokenize(source, "bytes", schema=kind(**{"template": MARKERS, **options}))
    return corpus, notices(corpus)


def quietly(source, kind=ad.Chat, **options):
    corpus, told = read(source, kind, **options)
    assert told == []
    return corpus


def with_keys(number, keys):
    record = chat("q1", "bad", "q2", "good")
    record["messages"][number].update(keys)
    return record


@pytest.fixture
def model(tmp_path):
    """A tokenizer's folder, with a chat template."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    folder = tmp_path / "model"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": SHOWS_ALL}))
    return folder


PARAMETERS = {"type": "object", "properties": {"type": {"type": "string", "enum": ["STRING"]}}}
CAPITALS = {"type": "OBJECT", "properties": {"type": {"type": "STRING", "enum": ["STRING"]}}}
TOOL = {"name": "find", "description": "Finds."}
CALLS = [{"name": "find", "arguments": {"type": kind}} for kind in ("é", "b")]
RESULTS = [{"found": "é"}, {"found": "2"}]
RESULT_TEXTS = ['{"found": "é"}', '{"found": "2"}']
OPENAI = {
    "tools": [{"type": "function", "function": {**TOOL, "parameters": PARAMETERS}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Fruit?"},
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning_content": "Hm.",
            "tool_calls": [{"function": {**call, "arguments": json.dumps(call["arguments"])}} for call in CALLS],
        },
        *({"role": "tool", "content": text} for text in RESULT_TEXTS),
        {"role": "assistant", "content": "Plum."},
    ],
}


def gemini(system, declarations, call, response):
    calls = [{call: {"name": "find", "args": one["arguments"]}, "thoughtSignature": "x"} for one in CALLS]
    return {
        system: {"role": "user", "parts": [{"text": "Be brief."}]},
        "tools": [{declarations: [{**TOOL, "parameters": CAPITALS}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Fru"}, {"text": "it?"}]},
            {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Wait."}, *calls]},
            {"parts": [{response: {"name": "find", "response": result}} for result in RESULTS]},
            {"role": "model", "parts": [{"text": "Plum."}]},
        ],
    }


def llama_factory(role, *parts):
    content = [{"type": kind, "value": value} for kind, value in parts]
    return {"role": role, "content": content, "loss_weight": float(role == "assistant")}


SPELLINGS = {
    "gemini": gemini("systemInstruction", "functionDeclarations", "functionCall", "functionResponse"),
    "gemini, snake case": gemini("system_instruction", "function_declarations", "function_call", "function_response"),
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": {**TOOL, "inputSchema": {"json": PARAMETERS}}}]},
        "messages": [
            {"role": "user", "content": [{"text": "Fruit?"}]},
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
                    {"text": "Wait."},
                    *({"toolUse": {"toolUseId": "1", "name": "find", "input": call["arguments"]}} for call in CALLS),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"toolResult": {"toolUseId": "1", "content": [{"json": RESULTS[0]}], "status": "success"}},
                    {"toolResult": {"toolUseId": "2", "content": [{"text": RESULT_TEXTS[1]}]}},
                ],
            },
            {"role": "assistant", "content": [{"text": "Plum."}]},
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{**TOOL, "input_schema": PARAMETERS}],
        "messages": [
            {"role": "user", "content": "Fruit?"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "text", "text": "Wait."},
                    *({"type": "tool_use", "id": "1", "name": "find", "input": call["arguments"]} for call in CALLS),
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": text} for text in RESULT_TEXTS],
            },
            {"role": "assistant", "content": "Plum."},
        ],
    },
    "llama-factory": {
        "tools": json.dumps([{**TOOL, "parameters": PARAMETERS}]),
        "messages": [
            llama_factory("system", ("text", "Be brief.")),
            llama_factory("user", ("text", "Fruit?")),
            llama_factory(
                "assistant", ("reasoning", "Hm."), ("text", "Wait."), *(("tool_call", json.dumps(one)) for one in CALLS)
            ),
            *(llama_factory("tool", ("text", text)) for text in RESULT_TEXTS),
            llama_factory("assistant", ("text", "Plum.")),
        ],
    },
    "ms-swift": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": [
            *OPENAI["messages"][:2],
            {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm."},
            *({"role": "tool_call", "content": json.dumps(call)} for call in CALLS),
            *({"role": "tool_response", "content": text} for text in RESULT_TEXTS),
            OPENAI["messages"][-1],
        ],
    },
    "functions": {"messages": OPENAI["messages"], "tools": [], "functions": [{**TOOL, "parameters": PARAMETERS}]},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_detected_and_gives_the_tokens_of_openais(name, model):
    expected, found = (ad.tokenize([record], model) for record in (OPENAI, SPELLINGS[name]))
    assert texts(expected)[0].endswith('<tool>{"found": "é"}<tool>{"found": "2"}<assistant>|Plum.|<eos>')
    assert documents(found) == documents(expected)
    assert learned(found) == learned(expected)


@pytest.mark.parametrize("name", ["gemini", "bedrock", "llama-factory"])
def test_each_spelling_is_read_from_parquet(name, model, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([SPELLINGS[name]]), tmp_path / "a.parquet")
    assert documents(ad.tokenize(tmp_path / "a.parquet", model)) == documents(ad.tokenize([OPENAI], model))


def test_other_spellings_of_prompts_and_preferences(model):
    prompts = [ad.tokenize([record], model, schema=ad.Prompt()) for record in (OPENAI, SPELLINGS["gemini"])]
    assert documents(prompts[0]) == documents(prompts[1])
    sides = {
        f"{side}_messages": [llama_factory("user", ("text", "q")), llama_factory("assistant", ("text", side))]
        for side in ("chosen", "rejected")
    }
    assert learned(ad.tokenize([sides], model)) == [["|chosen|<eos>"], ["|rejected|<eos>"]]


def ranked_by_gemini(*replies):
    completions = [
        {"score": int(text == "good"), "completion": {"role": "model", "parts": [{"text": text}]}} for text in replies
    ]
    return {"contents": [{"role": "user", "parts": [{"text": "q"}]}], "completions": completions}


def ranked_by_bedrock(*replies):
    labels = {"good": "preferred", "bad": "non-preferred"}
    candidates = [{"content": [{"text": text}], "preferenceLabel": labels[text]} for text in replies]
    return {"messages": [{"role": "user", "content": [{"text": "q"}]}, {"role": "assistant", "candidates": candidates}]}


@pytest.mark.parametrize("ranked", [ranked_by_gemini, ranked_by_bedrock])
def test_ranked_replies_are_a_preference_in_either_order(ranked, model):
    corpus = ad.tokenize([ranked("good", "bad"), ranked("bad", "good")], model)
    assert texts(corpus) == ["<user>q<assistant>|good|<eos>", "<user>q<assistant>|bad|<eos>"] * 2
    with pytest.raises(ad.DataError, match="<records>:1: the replies are marked"):
        ad.tokenize([ranked("good", "good")], model)


def test_each_chat_with_tools_gets_the_tokenizers_template_for_tools(model):
    templates = [{"name": name, "template": name + SHOWS_ALL} for name in ("default", "tool_use")]
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": templates}))
    corpus = ad.tokenize([chat("q", "a"), SPELLINGS["bedrock"], chat("q", "a")], model)
    assert [text[:8] for text in texts(corpus)] == ["default<", "tool_use", "default<"]


def test_plain_text_under_contents_is_no_chat():
    assert texts(ad.tokenize([{"text": "a", "contents": "b"}], "bytes")) == ["a"]


@pytest.mark.parametrize(
    "part", [{"inlineData": {"data": "x"}}, {"image": {"format": "png"}}, {"type": "image_url", "value": "a.png"}]
)
def test_a_part_that_is_not_text_is_refused(part):
    for content in ([part], [{"toolResult": {"content": [part]}}]):
        with pytest.raises(ad.DataError, match="<records>:1: .*messages.0 has a part of type '(inlineData|image)"):
            read([chat(content, "a")])


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("train", "training", "loss")),
        *((key, 0, 1.0) for key in ("weight", "loss_weight", "lossScale", "loss_mask")),
        ("masked", True, False),
        ("Train", "false", "true"),
    ],
)
def test_a_flag_decides_whether_a_reply_is_learned(key, off, on):
    corpus = quietly([with_keys(1, {key: value}) for value in (off, on, None)] + [with_keys(0, {key: off})])
    assert learned(corpus) == [["good<eos>"]] + [["bad<eos>", "good<eos>"]] * 3
    assert len(set(texts(corpus))) == 1


def test_a_record_with_no_reply_to_learn_is_left_out_and_counted():
    bad = [{"role": "assistant", "content": "a", "train": False}]
    corpus, (told,) = read([{"messages": chat("q")["messages"] + bad}, chat("q", "b")])
    assert (learned(corpus), corpus.record(0)) == ([["b<eos>"]], chat("q", "b"))
    assert told.startswith("<records>:1: every reply is marked")
    pairs = [{"prompt": "q", "chosen": "c", "rejected": rejected} for rejected in (bad, "r")]
    assert learned(read(pairs, ad.Preference)[0]) == [["c<eos>"], ["r<eos>"]]


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"name": "Ann"}, "name"),
        ({"images": ["a.png"]}, "images"),
        ({"content": [{"text": "q1", "image": "a.png"}]}, "image"),
    ],
)
def test_a_key_that_is_left_out_is_counted_and_on_a_cache_hit(keys, key, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [with_keys(0, {}), with_keys(0, keys), with_keys(0, keys)])
    corpus, (told,) = read(path, field="messages")
    assert told.startswith(f"{path}:2: the key {key!r} ")
    assert told.endswith(" 2 records.")
    assert learned(corpus) == [["bad<eos>", "good<eos>"]] * 3
    assert read(path, field="messages")[1] == [told]


def test_a_messages_metadata_changes_nothing():
    keys = {"id": 7, "createdAt": "t", "timestamp": 1, "message_id": "m", "refusal": None, "eot": True, "images": []}
    assert texts(read([with_keys(1, keys)])[0]) == texts(quietly([with_keys(1, {})]))


@pytest.mark.parametrize("lookup", ["message.mood", "message['mood']", "message.get('mood', '')"])
def test_a_key_that_the_template_reads_reaches_it(lookup):
    template = SHOWS_ALL.replace("{{ message.role }}", "{{ message.role }}{{ " + lookup + " }}")
    assert texts(quietly([with_keys(0, {"mood": "!"})], template=template))[0].startswith("<user!>q1<assistant>")


def test_a_tools_key_of_the_same_name_does_not_count_as_read():
    (told,) = read(
        [with_keys(0, {"name": "Ann"})], template="{% for t in tools or [] %}{{ t.name }}{% endfor %}" + SHOWS_ALL
    )[1]
    assert "the key 'name'" in told


KINDS = [
    (ad.Chat, chat("q", "a")),
    (ad.Preference, {"prompt": "q", "chosen": "a", "rejected": "b"}),
    (ad.Prompt, {"prompt": "q"}),
]


@pytest.mark.parametrize(("kind", "record"), KINDS)
def test_a_records_own_system_text_wins_over_the_schemas(kind, record):
    for own, expected in (({}, "S"), ({"system": ""}, "S"), ({"system": "R"}, "R"), ({"system_prompt": "R"}, "R")):
        corpus = quietly([{**record, **own}], kind, system="S")
        assert all(text.startswith(f"<system>{expected}<user>q<assistant>") for text in texts(corpus))


@pytest.mark.parametrize(("kind", "record"), KINDS)
def test_a_records_own_variables_win_over_the_schemas(kind, record):
    cases = [
        ({}, "on<"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "off"),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, "off"),
        ({"chat_template_kwargs": {"enable_thinking": None}}, "on<"),
        ({"enable_thinking": False}, "off"),
    ]
    for own, expected in cases:
        corpus = quietly([{**record, **own}], kind, template=THINKS, variables={"enable_thinking": True})
        assert {text[:3] for text in texts(corpus)} == {expected}
    with pytest.raises(ad.DataError, match="does not read the variable 'enable_thinkin'"):
        read([record], kind, template=THINKS, variables={"enable_thinkin": True})


def test_template_true_renders_plain_strings_with_the_tokenizers_template(model):
    record = {"prompt": "q", "chosen": "a", "rejected": "b"}
    expected = ["<user>q<assistant>|a|<eos>", "<user>q<assistant>|b|<eos>"]
    assert texts(ad.tokenize([record], model, schema=ad.Preference(template=True))) == expected
    assert texts(ad.tokenize([record], model, schema=ad.Prompt(system="S"))) == ["<system>S<user>q<assistant>"]
    assert texts(ad.tokenize([record], model, schema=ad.Preference(template=False))) == ["qa", "qb"]


def test_a_chat_is_made_from_fields():
    record = {"system": "S", "topic": "sky", "question": "Colour?", "answer": "blue"}
    assert texts(quietly([record], prompt="{topic}: {question}")) == ["<system>S<user>sky: Colour?<assistant>blue<eos>"]
    assert texts(quietly([record], prompt="{system} {question}", response="topic")) == [
        "<user>S Colour?<assistant>sky<eos>"
    ]


@pytest.mark.parametrize("keys", [("instruction", "output"), ("query", "response")])
def test_the_replies_in_a_history_are_learned_as_train_on_says(keys):
    record = {"history": [["q1", "a1"]], keys[0]: "q2", keys[1]: "a2"}
    assert learned(quietly([record])) == [["a1<eos>", "a2<eos>"]]
    assert learned(quietly([record], train_on="last")) == [["a2<eos>"]]
    pairs = quietly([{**record, "chosen": "c", "rejected": "r"}], ad.Preference)
    assert texts(pairs)[0] == "<user>q1<assistant>a1<eos><user>q2<assistant>c<eos>"
    assert learned(pairs) == [["c<eos>"], ["r<eos>"]]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=10), st.integers(1, 150))
def test_max_tokens_keeps_the_system_turn_and_the_longest_ending_that_fits(sizes, max_tokens):
    words = [letter * size for letter, size in zip("abcdefghij", sizes, strict=False)][: len(sizes) // 2 * 2]
    exchanges = [
        f"<user>{question}<assistant>{reply}$" for question, reply in zip(words[::2], words[1::2], strict=True)
    ]
    endings = ["<system>S" + "".join(exchanges[start:]) for start in range(len(exchanges))]
    start = next((start for start, text in enumerate(endings) if len(text) <= max_tokens), len(endings) - 1)
    corpus, told = read([chat(*words)], system="S", max_tokens=max_tokens)
    assert texts(corpus) == [endings[start].replace("$", "<eos>")]
    assert learned(corpus) == [[f"{reply}<eos>" for reply in words[1::2][start:]]]
    assert any(f"{2 * start} turns in 1 record" in text for text in told) == (start > 0)
    assert any("is over max_tokens" in text for text in told) == (len(endings[-1]) > max_tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"variables": {"a": object()}},
        {"variables": {"messages": []}},
        {"allow_special": [1]},
        {"max_tokens": 0},
        {"system": ["a"]},
        {"field": "messages", "prompt": "q"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_argument_is_refused_by_name(options):
    with pytest.raises(ad.DataError, match=f"^{next(iter(options))} "):
        ad.Chat(**options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ad.Chat, {"prompt": "q", "response": "a", "max_tokens": 99, "template": THINKS, "system": "S"}),
        (ad.Chat, {"prompt": "q", "response": "a", "template": THINKS, "variables": {"enable_thinking": True}}),
        (ad.Preference, {"prompt": "q", "chosen": "a", "rejected": "q", "template": True, "allow_special": ["<eos>"]}),
    ],
)
def test_the_arguments_are_config_keys(kind, options, model, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": "hi", "a": "yo"}])
    config = {"source": "a.jsonl", "tokenizer": str(model), "schema": {"kind": kind.__name__.lower(), **options}}
    config |= {"layout": {"kind": "pad", "length": 64}, "batches": {"batch_size": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = ad.Batches(ad.pad(ad.tokenize(path, model, schema=kind(**options)), 64), 1)
    assert_same(ad.load_config(tmp_path / "config.json").build(), expected)


@pytest.mark.parametrize(
    ("name", "schemas"),
    [
        ("openai_tool_calls.jsonl", [None]),
        ("sharegpt_tools_en.json", [None]),
        ("sharegpt_tools_zh.json", [None]),
        ("sharegpt_dpo_en.json", [None, ad.Prompt()]),
        ("alpaca_instructions.json", [ad.Pair(), ad.Chat()]),
        ("alpaca_preference.json", [ad.Preference(template=False), ad.Preference(template=True)]),
        ("gsm8k_test.jsonl", [ad.Pair(), ad.Chat()]),
    ],
)
def test_clean_files_leave_no_doubt(name, schemas, model):
    for schema in schemas:
        assert len(ad.tokenize(shared(f"data/{name}"), model, schema=schema, limit=100)) >= 86
