"""A chat that is joined into its shape's skeleton is what the template would have made of it."""

import random

import pytest

import agnostic_data as ad
from agnostic_data.chat.messages import REASONING_KEYS, Conversation
from agnostic_data.chat.skeletons import Skeletons
from agnostic_data.chat.spans import ReplyFinder
from agnostic_data.chat.template import ChatTemplate
from agnostic_data.errors import RecordError
from helpers import chat, learned

templates = pytest.importorskip("benchmarks.templates")
UNTAGGED = [path for path in templates.TEMPLATES if "training" not in path.stem and "_v" not in path.stem]
CHOSEN = sorted({*UNTAGGED[::5], *(path for path in templates.TEMPLATES if path.stem in ("qwen3", "qwen3_training"))})
AWKWARD = [
    *(" ", "\n", "\n\n", "\r\n", "\u3000", "\0", '"', "\\", "<", ">", "&", "é", "猫", "{{ x }}", "a", "0", "user"),
    *("<think>", "</think>", "think>", "<tool_response>", "</tool_response>", "/nothink", "/no_think", "[", "]"),
]
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}, "required": []}}


def conversation(shape, word):
    def said(role, **more):
        return {"role": role, "content": word(), **more}

    if shape == "tools":
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"key": word()}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        messages = [said("user"), calling, said("tool", tool_call_id="call00001"), said("assistant")]
        return Conversation(messages, [{"type": "function", "function": TOOL}]), [1, 3]
    if shape == "reasoning":
        return Conversation([said("user"), said("assistant", **dict.fromkeys(REASONING_KEYS, word()))], None), [1]
    return Conversation([said(role) for role in ("system", "user", "assistant", "user", "assistant")], None), [2, 4]


def outcome(render, *arguments):
    try:
        return render(*arguments)
    except RecordError as error:
        return str(error)


def share_of_shortcuts(source, shapes, awkward, count):
    """Compare the two ways on some chats, most of which have one awkward word."""
    template = ChatTemplate(source, templates.SPECIAL)
    tokens = [*templates._TOKEN.findall(source), "</s>"]
    finder, calls, rng = ReplyFinder(template, tokens, "</s>"), [], random.Random(0)

    def whole_way(*arguments):
        calls.append(1)
        return finder.render(*arguments)

    def word():
        plain = f"Word {rng.randrange(10**6)}."
        if number < 6 or rng.random() < 0.75:
            return plain
        return "".join(rng.choice([plain, rng.choice(awkward)]) for _ in range(rng.randint(1, 3)))

    skeletons = Skeletons(template, whole_way, [*tokens, "<think>", "</think>"])
    for shape in shapes:
        for number in range(count):  # noqa: B007 (`word` reads it)
            arguments = conversation(shape, word)
            assert outcome(skeletons.render, *arguments) == outcome(finder.render, *arguments), arguments
    return 1 - len(calls) / (count * len(shapes))


@pytest.mark.parametrize("path", CHOSEN, ids=lambda path: path.stem)
def test_the_shortcut_agrees_with_the_whole_way_on_real_templates(path):
    share = share_of_shortcuts(path.read_text(), ["plain", "reasoning", "tools"], AWKWARD, 40)
    assert share > 0.3 or not path.stem.startswith("qwen3")


@pytest.mark.parametrize(
    ("test", "has_shortcut"),
    [
        ("'ab' in text", True),
        ("'ab' in 'a' + text", True),
        ("'ab' in text + messages[1].content", True),
        ("text == 'ab'", True),
        ("text in ['ab', 'b']", True),
        ("text in {'ab': 1}", True),
        ("text == messages[1].content", True),
        ("text.startswith(('ab', 'b'))", True),
        ("text.split('ab') | length > 1", True),
        ("text.strip('ab') != text", True),
        ("messages | selectattr('content', 'equalto', 'ab') | list", True),
        ("text | length > 0 and 'b' in text", True),
        ("text in 'abab'", False),
        ("text | length > 14", False),
        ("text[-1] == 'b'", False),
        ("text[:2] == 'ab'", False),
        ("'AB' in text | upper", False),
        ("text.split() | length > 2", False),
        ("text | first == 'b'", False),
        ("{'ab': 1}[text]", False),
        ("'ab' in m | string", False),
        ("'ab' in m ~ ''", False),
        ("'\\\\' in text | tojson", True),
    ],
)
def test_a_template_that_looks_into_a_text_sees_the_real_one(test, has_shortcut):
    source = (
        "{% for m in messages %}{% set text = m.content %}{% if TEST %}!{% endif %}{{ m.role }}: "
        "{% if m.role == 'assistant' %}{% generation %}{{ text }}</s>{% endgeneration %}"
        "{% else %}{{ text }}{% endif %}{% endfor %}"
    ).replace("TEST", test)
    assert (share_of_shortcuts(source, ["plain"], ["a", "b", "ab", " ", '"'], 150) > 0.1) == has_shortcut


def test_a_spot_check_ends_a_shortcut_that_is_wrong():
    def whole_way(conversation, turns):
        return conversation.messages[0]["content"].replace("x", "y"), []

    skeletons = Skeletons(ChatTemplate("", {}), whole_way, [])
    for word in ["a"] * 10 + ["x"] * 200:
        text, _ = skeletons.render(Conversation([{"role": "user", "content": word}], None), [])
    assert text == "y"


def test_many_chats_of_one_shape_learn_their_own_replies():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ eos_token }}{% endfor %}"
    schema = ad.Chat(template=source + "{% if add_generation_prompt %}assistant: {% endif %}")
    records = [chat(f" é{n}", "猫" * n + "a\n", "b" * n + "?", f"{n}") for n in range(12)]
    alone = [learned(ad.tokenize([record], "bytes", schema=schema))[0] for record in records[::-1]]
    together = learned(ad.tokenize(records, "bytes", schema=schema))
    assert together == alone[::-1]
    assert all("猫" * n + "a" in "".join(replies) for n, replies in enumerate(together))
