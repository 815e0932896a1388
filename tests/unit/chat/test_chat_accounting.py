"""What contract/fine_tuning/test_chat_accounting.py leaves out, because it takes private names."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from agnostic_data.chat.messages import Conversation
from agnostic_data.chat.spans import ReplyFinder
from agnostic_data.chat.template import CLOSE, OPEN, ChatTemplate
from agnostic_data.errors import RecordError
from benchmarks.templates import CASES, SPECIAL, TEMPLATES, by_transformers
from contract.fine_tuning.test_chat_accounting import CALLS, calling, template

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("an1\"\\\n é猫😀'<", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('ak"é', max_size=3), inner, max_size=3),
    max_leaves=6,
)
FAITHFUL = [
    ReplyFinder(ChatTemplate(template(CALLS.replace("| tojson", how)), {}), ["<eos>"], "<eos>")
    for how in ("| tojson", "| tojson(ensure_ascii=true, indent=2, sort_keys=true)", "")
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(st.sampled_from("abn"), JSON), min_size=1, max_size=2))
def test_arguments_are_never_refused_for_how_a_template_spells_them(arguments):
    question, reply = calling(*arguments)["messages"]
    for finder in FAITHFUL:
        text, spans = finder.render(Conversation([question, {**reply, "content": ""}], None), [1])
        assert spans == [(len("user: Oslo 1?<eos>assistant: "), len(text))]


def test_every_template_of_trls_renders_as_in_transformers():
    compared = 0
    for path in TEMPLATES:
        source = path.read_text(encoding="utf-8")
        ours = ChatTemplate(source, SPECIAL)
        for name, conversation in CASES.items():
            cue = name == "ends with the user"
            try:
                text = ours.render(conversation, cue).replace(OPEN, "").replace(CLOSE, "")
            except RecordError:
                text = None
            messages = [as_openai_writes(one) if ours.wants_json else one for one in conversation.messages]
            assert text == by_transformers(source, conversation._replace(messages=messages), cue), (path.name, name)
            compared += text is not None
    assert compared > 2500


def as_openai_writes(message):
    message = json.loads(json.dumps(message))
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message
