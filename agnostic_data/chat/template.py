"""Render a chat template as transformers does, in Jinja's sandbox and on a fixed date."""

import contextlib
import datetime
import functools
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from agnostic_data.chat.messages import Conversation, JsonArguments, Message
from agnostic_data.chat.sandbox import BUDGET, Budget, OverBudget, Sandbox
from agnostic_data.errors import DataError, TemplateRefusal, marked

# Private-use characters that show where things landed in the rendered text. Data may hold none from here up.
FIRST_MARKER = 0xF8000
OPEN, CLOSE = chr(FIRST_MARKER), chr(FIRST_MARKER + 1)
FIRST_PLACEHOLDER = 0xFC000  # From here up, a character stands for some text.
DATE = datetime.datetime(2025, 1, 1)  # Today's date would change the tokens from one day to the next.

# Messages with which to find out how a template behaves.
QUESTION: Message = {"role": "user", "content": "QuestionText"}
ANSWER: Message = {"role": "assistant", "content": "AnswerText"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"key": "Value"}}}],
}
_SANDBOX: ContextVar[type[Sandbox]] = ContextVar("sandbox", default=Sandbox)


class _GenerationTag(Extension):
    """``{% generation %}`` surrounds what is to be learned."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own convention)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.Const(marker)], lineno=line) for marker in (OPEN, CLOSE))
        return [opening, *body, closing]


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter as transformers defines it. Jinja's own would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _parsed(source: str, kind: type[Sandbox] = Sandbox) -> tuple[Sandbox, nodes.Template]:
    environment = kind(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    try:
        return environment, environment.parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise _wrong_line(error) from None


def _wrong_line(error: jinja2.TemplateSyntaxError) -> DataError:
    return DataError(f"Line {error.lineno} of the chat template is wrong ({error.message}). Fix it.")


@functools.lru_cache(4)
def variables_of(sources: tuple[str, ...]) -> frozenset[str]:
    """The names that any of these templates reads. A word in its text, or a key of a message, is not one."""
    trees = [_parsed(source)[1] for source in sources]
    return frozenset(name.name for tree in trees for name in tree.find_all(nodes.Name) if name.ctx == "load")


class ChatTemplate:
    """A compiled template. It is tried on small chats, to find the forms of content and arguments that it reads."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        """`special_tokens` holds variables such as ``eos_token``."""
        environment, tree = _parsed(source)
        self._source, self._compiled = source, dict[type[Sandbox], jinja2.Template]()
        helpers: dict[str, Callable[..., Any]] = {"raise_exception": _raise, "strftime_now": DATE.strftime}
        self._variables = {**environment.globals, **helpers, **special_tokens, "documents": None}
        del self._variables["lipsum"]  # Its text is random.
        self.tagged = any(constant.value == OPEN for constant in tree.find_all(nodes.Const))
        self.has_fixed_cue = _has_fixed_cue(tree)
        self._compile(environment, tree)
        self._wants_parts = self.wants_json = False
        if not self._shows(ANSWER, "AnswerText"):  # Templates for vision models read content only as a list of parts.
            self._wants_parts = True
            self._wants_parts = self._shows(ANSWER, "AnswerText")
        if not self._shows(CALL, "Value"):  # DeepSeek's templates read a call's arguments only as JSON text.
            self.wants_json = True
            self.wants_json = self._shows(CALL, "Value")

    def _compile(self, environment: Sandbox, tree: nodes.Template) -> None:
        environment.filters["tojson"] = _to_json
        try:
            self._compiled[type(environment)] = environment.compiled(tree)
        except jinja2.TemplateSyntaxError as error:
            raise _wrong_line(error) from None

    @contextlib.contextmanager
    def rendered_by(self, kind: type[Sandbox]) -> Iterator[None]:
        """Within this, the present thread renders in another kind of sandbox."""
        if kind not in self._compiled:
            self._compile(*_parsed(self._source, kind))
        token = _SANDBOX.set(kind)
        try:
            yield
        finally:
            _SANDBOX.reset(token)

    def _shows(self, reply: Message, words: str) -> bool:
        try:
            text = self.render(Conversation([QUESTION, reply], None))
        except TemplateRefusal:
            return False
        except OverBudget as error:  # The template is at fault, so there is no record to blame or to skip.
            raise DataError(f"Even for a chat of two short messages, {marked(error)}") from None
        return QUESTION["content"] in text and words in text

    def render(self, conversation: Conversation, cue: bool = False) -> str:
        """With `cue`, the text ends with the generation prompt, which is where the assistant would begin."""
        messages = conversation.messages
        if self._wants_parts:
            messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        if self.wants_json:
            messages = [_with_json_arguments(message) for message in messages]
        variables = {
            **self._variables,
            **(conversation.variables or {}),
            "messages": messages,
            "tools": conversation.tools,
            "add_generation_prompt": cue,
        }
        template, token = self._compiled[_SANDBOX.get()], BUDGET.set(Budget(variables))
        try:
            # This is `Template.render` without its copy of the globals, which would double a short chat's time.
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except OverBudget:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            raise TemplateRefusal(
                f"the chat template fails on this conversation ({type(error).__name__}: {error}).",
                "Fix the record, or pass a template that can express it.",
            ) from None
        finally:
            BUDGET.reset(token)


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = arguments.text if isinstance(arguments, JsonArguments) else _to_json(arguments)
        calls.append({**call, "function": {**call["function"], "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def _has_fixed_cue(template: nodes.Template) -> bool:
    """Whether the generation prompt is written by the template's last statement alone, which can't read the chat."""
    statements = [statement for statement in template.body if not _is_blank(statement)]
    if not statements or not isinstance(last := statements[-1], nodes.If) or last.find(nodes.Call):
        return False
    earlier = [name for statement in statements[:-1] for name in statement.find_all(nodes.Name)]
    from_chat = {"messages", "tools", *(name.name for name in earlier if name.ctx != "load")}
    is_read_earlier = any(name.name == "add_generation_prompt" for name in earlier)
    return not is_read_earlier and not any(name.name in from_chat for name in last.find_all(nodes.Name))


def _is_blank(statement: nodes.Node) -> bool:
    return isinstance(statement, nodes.Output) and all(
        isinstance(node, nodes.TemplateData) and not node.data.strip() for node in statement.nodes
    )
