"""Every spelling of a chat gives the same tokens, and all that a message says is honoured or counted."""

import json

import pyarrow
import pyarrow.parquet
import pytest

import agnostic_data as ad
from helpers import assert_same, chat, documents, learned, shared, texts, write_jsonl

SHOWS_ALL = """\
{%- if tools %}{{ tools | tojson }}{% endif -%}
{%- for message in messages %}<{{ message.role }}>
{%- if message.role == "assistant" -%}
{% generation %}{{ message.reasoning_content }}|{{ message.content }}|
{%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endgeneration %}
{%- else %}{{ message.content }}{% endif -%}
{%- endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"""
THINKS = "{{ 'on' if enable_thinking else 'off' }}" + SHOWS_ALL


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


def test_template_true_renders_plain_strings_with_the_tokenizers_template(model):
    record = {"prompt": "q", "chosen": "a", "rejected": "b"}
    expected = ["<user>q<assistant>|a|<eos>", "<user>q<assistant>|b|<eos>"]
    assert texts(ad.tokenize([record], model, schema=ad.Preference(template=True))) == expected
    assert texts(ad.tokenize([record], model, schema=ad.Prompt(system="S"))) == ["<system>S<user>q<assistant>"]
    assert texts(ad.tokenize([record], model, schema=ad.Preference(template=False))) == ["qa", "qb"]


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
