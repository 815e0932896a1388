"""Loss masks found without generation tags, against the tags of every template that TRL ships with them.

No tokenizer is needed: masks are compared by characters, ignoring spaces, and a pattern stands in for added tokens.
"""

import contextlib
import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from agnostic_data.chat.encoder import ChatEncoder
from agnostic_data.chat.messages import Conversation, texts_of
from agnostic_data.chat.spans import ReplyFinder
from agnostic_data.chat.template import CLOSE, DATE, OPEN, ChatTemplate
from agnostic_data.errors import RecordError
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.sides import Sides
from benchmarks.measuring import print_table

_TAG = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")
_TOKEN = re.compile(r"<[|｜][^<>\s]+[|｜]>|<\|[\w/]+>|<[\w/]+\|>|</?[A-Za-z_:]+>|\[/?[A-Za-z_]+\]|\[e~\[|\]~!?b[\[\]]")
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
_FIXED_CLOCK = SimpleNamespace(now=lambda: DATE)
_TOOLS = [
    {"name": "weather", "description": "Look it up", "parameters": {"type": "object", "properties": {}, "required": []}}
]
_CALL = {"id": "call00001", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_NESTED = {
    "name": "weather",
    "arguments": {"note": 'Tromsø\n"Bodø"', "span": {"days": [17, 2.5], "exact": False, "towns": ["Bergen"]}},
}


def _turns(*contents: str, **extra: Any) -> list[dict[str, Any]]:
    return [
        {"role": "assistant", "content": text, **extra} if at % 2 else {"role": "user", "content": text}
        for at, text in enumerate(contents)
    ]


def _calling(*calls: dict[str, Any]) -> list[dict[str, Any]]:
    return [*_turns("What is it like out?"), {"role": "assistant", "tool_calls": list(calls)}]


_CALLING = _calling(_CALL)
_ANSWERED = [
    *_CALLING,
    {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "drizzle"},
    _turns("", "It rains.")[1],
]
RECORDS = {
    "one turn": {"messages": _turns("Hello?", "Hi there.")},
    "three turns": {"messages": _turns("One?", "First.", "Two?", "Second.", "Three?", "Third.")},
    "system": {"messages": _turns("Hello?", "Hi there.", "More?", "No more."), "system": "Be brief."},
    "echo": {"messages": _turns("Same words", "Same words", "Same words", "Same words")},
    "spaces and code": {"messages": _turns("  Code?\n", "\n```py\nx = {1: 'a'}\n```\n")},
    "Japanese": {"messages": _turns("猫は？", "名前はまだ無い。")},
    "ends with the user": {"messages": _turns("One?", "First.", "Two?")},
    "reasoning": {"messages": _turns("Why?", "Because.", reasoning_content="Let me see.")},
    "earlier reasoning": {"messages": _turns("Why?", "Because.", "Sure?", "Certain.", reasoning_content="Let me see.")},
    "tool call": {"messages": _CALLING, "tools": _TOOLS},
    "tool result": {"messages": _ANSWERED, "tools": _TOOLS},
    "two equal calls": {"messages": _calling(_CALL, {**_CALL, "id": "call00002"}), "tools": _TOOLS},
    "nested arguments": {"messages": _calling({**_CALL, "function": _NESTED}), "tools": _TOOLS},
    "two replies in a row": {"messages": [*_turns("One?", "First."), *_turns("", "Second.", "Two?", "Third.")[1:]]},
    "a reply, then a call": {"messages": [*_turns("Is it wet?", "One moment."), *_ANSWERED[1:]], "tools": _TOOLS},
    "the assistant first": {"messages": _turns("", "Welcome.", "Hello?", "Hi there.")[1:]},
}


_READER = ChatEncoder(Sides("Chat", "messages"), None)
CASES = {name: _READER.conversations(record, Notices())[0] for name, record in RECORDS.items()}
TEMPLATES = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))


def compare() -> dict[str, list[str]]:
    """The cases that had each outcome."""
    outcomes = defaultdict(list)
    for path in TEMPLATES:
        source = path.read_text(encoding="utf-8")
        if not _TAG.search(source):
            continue
        # A statement that does nothing keeps the tag's effect on the spaces around it.
        tagged, untagged = (ChatTemplate(text, SPECIAL) for text in (source, _TAG.sub(r"\1 set _ = 0 \2", source)))
        renders = {name: _rendered(tagged, conversation) for name, conversation in CASES.items()}
        finder = ReplyFinder(untagged, {*_TOKEN.findall(source + "".join(renders.values())), "</s>"}, "</s>")
        with_tags = ReplyFinder(tagged, (), "</s>")
        for name, conversation in CASES.items():
            try:
                with_tags.render(conversation, _replies(conversation))
                outcome, detail = _outcome(finder, conversation, renders[name])
            except RecordError as error:
                outcome, detail = f"refused: {_why_inexpressible(source, conversation)}", str(error)
            outcomes[outcome].append(f"{path.stem}, {name}: {detail}")
    return dict(outcomes)


def by_transformers(source: str, conversation: Conversation, cue: bool = False) -> str | None:
    """What transformers renders, or None if the template raises. Content is text or parts, whichever it shows."""
    from transformers.utils import chat_template_utils

    plain = conversation.messages
    in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in plain]
    renders = []
    for messages in (plain, in_parts):
        # A template can raise whatever Python can.
        with contextlib.suppress(Exception), mock.patch.object(chat_template_utils, "datetime", _FIXED_CLOCK):
            renders += chat_template_utils.render_jinja_template(
                [messages], conversation.tools, chat_template=source, add_generation_prompt=cue, **SPECIAL
            )[0]
    question = next(message["content"].strip() for message in plain if message["role"] == "user")
    return next((text for text in renders if question in text and "'type': 'text'" not in text), None)


def _why_inexpressible(source: str, conversation: Conversation) -> str:
    """Judge a refusal by transformers' rendering alone, counting words that no template holds."""
    text = by_transformers(source, conversation)
    if text is None:
        return "the template raises"
    if conversation.tools and "Look it up" not in text:
        return "the template drops the tools"
    recorded = str([[message["content"], message.get("tool_calls")] for message in conversation.messages])
    if any(text.count(words) < recorded.count(words) for words in ("Oslo", "Bergen", "drizzle")):
        return "the template drops a call or a result"
    if text.count("Let me see.") < sum("reasoning" in message for message in conversation.messages):
        return "the template drops reasoning"
    if any(message["content"].strip() not in text for message in conversation.messages):
        return "the template drops a message"
    return "needlessly"


def _replies(conversation: Conversation) -> list[int]:
    return [at for at, message in enumerate(conversation.messages) if message["role"] == "assistant"]


def _rendered(template: ChatTemplate, conversation: Conversation) -> str:
    try:
        return template.render(conversation)
    except RecordError:
        return ""


def _outcome(finder: ReplyFinder, conversation: Conversation, tagged: str) -> tuple[str, str]:
    text, spans = finder.render(conversation, _replies(conversation))
    edges = [found.start() - count for count, found in enumerate(re.finditer(f"[{OPEN}{CLOSE}]", tagged))]
    ours, theirs = (
        {at for start, stop in pairs for at in range(start, stop) if not text[at].isspace()}
        for pairs in (spans, zip(edges[::2], edges[1::2], strict=True))
    )
    if not ours:
        return "empty mask", ""
    extra, missing = ("".join(text[at] for at in sorted(places)) for places in (ours - theirs, theirs - ours))
    detail = f"adds {extra!r}, leaves out {missing!r}"
    if not extra and not missing:
        return "same", ""
    said = ["".join(words.split()) for message in conversation.messages for words in texts_of(message)]
    before_a_reply = all(
        any(at < start and not any(at < stop <= start for _, stop in spans) for start, _ in spans)
        for at in theirs - ours
    )
    if not extra and before_a_reply and not any(words in missing for words in said):
        return "leaves out text that inference supplies", detail
    added = {
        "adds a </think> that the cue does not supply": r"(</think>)+",
        "adds reasoning that the tags leave out": r"((<think>)?Letmesee\.</think>)+",
        "adds a role header after a tool's result": r"<\|turn>model",
    }
    kinds = [kind for kind, pattern in added.items() if re.fullmatch(pattern, extra) and not missing]
    return kinds[0] if kinds else "unexplained", detail


def run(folder: Path) -> None:
    outcomes = sorted(((outcome, len(cases)) for outcome, cases in compare().items()), key=lambda pair: -pair[1])
    total = sum(count for _, count in outcomes)
    title = (
        f"Masks without tags against TRL's {total // len(RECORDS)} tagged templates, on {len(RECORDS)} conversations"
    )
    print_table(title, ("outcome", "cases"), outcomes)
