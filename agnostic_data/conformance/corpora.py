"""Descriptions of corpora and views. Each builds the library's `Corpus`, and lists the documents that it should hold.

The records of the cases come last. A hash picks their contents, so they are the same everywhere.
"""

import atexit
import functools
import hashlib
import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import agnostic_data as ad
from agnostic_data.conformance import reference_order
from agnostic_data.conformance.reference import Document
from agnostic_data.conformance.reference_order import splitmix

_BYTES_EOS, _BYTES_BOS, _BYTES_PAD = 256, 257, 258
_MARKERS = {"system": "S:", "user": "U:", "assistant": "A:", "tool": "T:"}
# The same markers, with reasoning in brackets. Like Qwen3's template, it hides the reasoning before the last user turn.
_REWRITES_HISTORY = (
    "{% for message in messages %}{{ message.role[0] | upper }}:"
    "{% if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "({{ message.reasoning_content }}){% endif %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)
_BYTES_THAT_END_A_PART = 2 << 20  # In a small source, `tokenize` starts a new part after a file of this size.


class Special(NamedTuple):
    bos: int | None
    eos: int | None
    pad: int
    adds_bos: bool  # Whether a layout adds BOS by default.
    adds_eos: bool


class Described(ABC):
    """A description of a corpus. `build` gives the library's version, and the other members are the reference's."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """One of "text", "pair", "chat", "preference" and "prompt"."""

    @property
    @abstractmethod
    def special(self) -> Special: ...

    @abstractmethod
    def parts(self) -> list[list[Document]]:
        """The documents that each part must hold."""

    @abstractmethod
    def build(self) -> ad.Corpus: ...

    def documents(self) -> list[Document]:
        return [document for part in self.parts() for document in part]

    def column(self, name: str) -> list[Any]:
        """Each document's value in a column."""
        raise AssertionError(f"This corpus is described without the column {name!r}.")


@dataclass(frozen=True)
class Ids(Described):
    """Plain text or pairs, handed over as token ids."""

    given: Sequence[Document]
    bos: int | None = None
    eos: int | None = 2

    @property
    def kind(self) -> str:
        return "text" if all(document.condition is None for document in self.given) else "pair"

    @property
    def special(self) -> Special:
        return Special(self.bos, self.eos, pad=self.eos or 0, adds_bos=True, adds_eos=True)

    def parts(self) -> list[list[Document]]:
        return [list(self.given)]

    def build(self) -> ad.Corpus:
        responses = [ids[condition or 0 :] for ids, condition, *_ in self.given]
        conditions = [None if condition is None else ids[:condition] for ids, condition, *_ in self.given]
        return ad.Corpus.from_tokens(
            responses, conditions=conditions if self.kind == "pair" else None, bos=self.bos, eos=self.eos
        )


@dataclass(frozen=True)
class Records(Described):
    """Records that go through `tokenize` with the "bytes" tokenizer, so that their ids are plain to see."""

    records: Sequence[dict[str, Any]]
    templated: bool = False  # Whether they are rendered as chats, with `_MARKERS` as the template.
    records_per_part: int | None = None  # By default, the store has one part.
    columns: Sequence[str] = ()
    token_columns: Sequence[str] = ()

    @abstractmethod
    def schema(self) -> Any: ...

    @abstractmethod
    def documents_of(self, record: dict[str, Any]) -> list[Document]: ...

    def map(self) -> Any:
        """The `map` that the records go through, if any."""
        return None

    @property
    def special(self) -> Special:
        adds_eos = not self.templated and self.kind != "prompt"
        return Special(_BYTES_BOS, _BYTES_EOS, _BYTES_PAD, adds_bos=False, adds_eos=adds_eos)

    def parts(self) -> list[list[Document]]:
        return [[one for record in group for one in self.documents_of(record)] for group in self._records_by_part()]

    def column(self, name: str) -> list[Any]:
        return [record[name] for record in self.records for _ in self.documents_of(record)]

    def build(self) -> ad.Corpus:
        folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
        # The only public way to end a part is a file that is large enough, so spaces fill each file's last line.
        filling = " " * _BYTES_THAT_END_A_PART if self.records_per_part else ""
        paths = []
        for number, group in enumerate(self._records_by_part()):
            paths.append(folder / f"{number:04}.jsonl")
            paths[-1].write_text("\n".join(map(json.dumps, group)) + filling)
        return ad.tokenize(
            paths,
            "bytes",
            schema=self.schema(),
            map=self.map(),
            columns=self.columns,
            token_columns=self.token_columns,
            cache_dir=folder / "cache",
            threads=1,
        )

    def _records_by_part(self) -> list[Sequence[dict[str, Any]]]:
        size = self.records_per_part or len(self.records)
        return [self.records[start : start + size] for start in range(0, len(self.records), size)]


@dataclass(frozen=True)
class Texts(Records):
    kind = "text"

    def schema(self) -> ad.Text:
        return ad.Text()

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        return [Document(list(record["text"].encode()))]


@dataclass(frozen=True)
class Rollouts(Records):
    """Records with `input_ids`, and with a list as long for each token column."""

    kind = "text"

    def schema(self) -> ad.Tokens:
        return ad.Tokens()

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        values = {name: [*record[name], np.zeros_like(record[name][0])] for name in self.token_columns}
        return [Document(record["input_ids"], values=values)]


@dataclass(frozen=True)
class Chats(Records):
    """Records with `messages`."""

    kind = "chat"
    templated: bool = True
    train_on: Literal["assistant", "last", "all"] = "assistant"
    per_turn: bool = False

    def schema(self) -> ad.Chat:
        return ad.Chat(field="messages", template=_MARKERS, train_on=self.train_on, per_turn=self.per_turn)

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        ids, replies = _rendered(record["messages"])
        if self.train_on == "last":
            replies = replies[-1:]
        if self.per_turn:
            return [self._document(ids[:stop], [(start, stop)]) for start, stop in replies]
        return [self._document(ids, replies)]

    def _document(self, ids: list[int], replies: list[tuple[int, int]]) -> Document:
        spans = [(0, len(ids))] if self.train_on == "all" else replies
        return Document(ids, condition=replies[0][0], spans=spans)


@dataclass(frozen=True)
class WeightedChats(Chats):
    """Chats whose replies each have a `weight` above 0."""

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        (document,) = super().documents_of(record)
        replies = [message for message in record["messages"] if message["role"] == "assistant"]
        weights = np.zeros(len(document.ids) + 1, np.float32)
        for (start, stop), reply in zip(document.spans or (), replies, strict=True):
            weights[start:stop] = reply["weight"]
        return [document._replace(values={"loss_weights": weights})]


@dataclass(frozen=True)
class ReasoningChats(Records):
    """Chats that end with a reply, under a template that rewrites history. One may become several documents."""

    kind = "chat"
    templated: bool = True

    def schema(self) -> ad.Chat:
        return ad.Chat(field="messages", template=_REWRITES_HISTORY)

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        """Each reply is rendered as inference would see and write it. If that extends a document, it joins it."""
        messages = record["messages"]
        documents: list[Document] = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            ids, replies = _rendered(messages[: turn + 1])
            spans = replies[-1:]
            if documents and ids[: len(documents[-1].ids)] == documents[-1].ids:
                spans = [*(documents.pop().spans or ()), *spans]
            documents.append(Document(ids, condition=spans[0][0], spans=spans))
        return documents


@dataclass(frozen=True)
class Preferences(Records):
    """Records with the strings `prompt`, `chosen` and `rejected`."""

    kind = "preference"

    def schema(self) -> ad.Preference:
        return ad.Preference(template=_MARKERS if self.templated else None)

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        return [self._side(record["prompt"], record[side]) for side in ("chosen", "rejected")]

    def _side(self, prompt: str, response: str) -> Document:
        if not self.templated:
            return Document(list((prompt + response).encode()), condition=len(prompt.encode()))
        ids, replies = _rendered([{"role": "user", "content": prompt}, {"role": "assistant", "content": response}])
        return Document(ids, condition=replies[0][0], spans=replies)


@dataclass(frozen=True)
class Prompts(Records):
    """Records whose `prompt` is a string, or messages if they are `templated`."""

    kind = "prompt"

    def schema(self) -> ad.Prompt:
        return ad.Prompt("prompt", template=_MARKERS if self.templated else None)

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        prompt = record["prompt"]
        if self.templated:
            asked = prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt
            ids = _rendered(asked)[0] + list(_MARKERS["assistant"].encode())
        else:
            ids = list(prompt.encode())
        return [Document(ids, condition=len(ids), spans=[])]


def _rendered(messages: list[dict[str, Any]]) -> tuple[list[int], list[tuple[int, int]]]:
    """A chat's ids, and the span of each reply that may be learned. A reply ends with EOS."""
    ids: list[int] = []
    replies = []
    for turn, message in enumerate(messages):
        ids += _MARKERS[message["role"]].encode()
        start = len(ids)
        if "reasoning_content" in message and all(later["role"] != "user" for later in messages[turn:]):
            ids += f"({message['reasoning_content']})".encode()
        ids += message["content"].encode()
        if message["role"] == "assistant":
            ids.append(_BYTES_EOS)
            if message.get("weight") != 0:
                replies.append((start, len(ids)))
    return ids, replies


@functools.cache
def scratch_folder() -> str:
    """Where the suite's stores go instead of the user's cache. It is kept until exit, for workers to read."""
    folder = tempfile.mkdtemp(prefix="agnostic-data-conformance-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@dataclass(frozen=True)
class View(Described):
    """Some of the documents of `whole`, in some order. It has one part, so no case shuffles it locally."""

    whole: Described

    @abstractmethod
    def kept(self) -> list[int]:
        """The number that each of the view's documents has in `whole`."""

    @property
    def kind(self) -> str:
        return self.whole.kind

    @property
    def special(self) -> Special:
        return self.whole.special

    def parts(self) -> list[list[Document]]:
        documents = self.whole.documents()
        return [[documents[number] for number in self.kept()]]

    def column(self, name: str) -> list[Any]:
        values = self.whole.column(name)
        return [values[number] for number in self.kept()]

    def _groups(self) -> list[list[int]]:
        """The documents of `whole`, in groups that stay together: a preference's two sides, or one document."""
        size = 2 if self.kind == "preference" else 1
        return [list(range(first, first + size)) for first in range(0, len(self.whole.documents()), size)]


@dataclass(frozen=True)
class Selected(View):
    indices: Sequence[int]

    def kept(self) -> list[int]:
        return list(self.indices)

    def build(self) -> ad.Corpus:
        return self.whole.build().select(self.indices)


@dataclass(frozen=True)
class Sliced(View):
    start: int
    stop: int

    def kept(self) -> list[int]:
        return list(range(len(self.whole.documents())))[self.start : self.stop]

    def build(self) -> ad.Corpus:
        return self.whole.build()[self.start : self.stop]


@dataclass(frozen=True)
class Unique(View):
    def kept(self) -> list[int]:
        documents = self.whole.documents()
        seen, kept = [], []
        for group in self._groups():
            content = [documents[number]._replace(values={}) for number in group]
            if content not in seen:
                seen.append(content)
                kept += group
        return kept

    def build(self) -> ad.Corpus:
        return self.whole.build().unique()


@dataclass(frozen=True)
class Shuffled(View):
    seed: int

    def kept(self) -> list[int]:
        groups = self._groups()
        return [number for at in reference_order.shuffled_corpus(len(groups), self.seed) for number in groups[at]]

    def build(self) -> ad.Corpus:
        return self.whole.build().shuffle(self.seed)


@dataclass(frozen=True)
class WithValues(View):
    """All of `whole`, with the token columns `advantage`, `top` and perhaps `loss_weights`."""

    weighted: bool = False

    def kept(self) -> list[int]:
        return list(range(len(self.whole.documents())))

    def parts(self) -> list[list[Document]]:
        documents, columns, start = [], self._columns(), 0
        for document in self.whole.documents():
            stop = start + len(document.ids) + 1
            documents.append(document._replace(values={name: array[start:stop] for name, array in columns.items()}))
            start = stop
        return [documents]

    def build(self) -> ad.Corpus:
        corpus = self.whole.build()
        for name, array in self._columns().items():
            corpus = corpus.with_token_column(name, array)
        return corpus

    def _columns(self) -> dict[str, np.ndarray]:
        counts = np.arange(1, 1 + sum(len(document.ids) + 1 for document in self.whole.documents()))
        columns = {"advantage": (counts / -8).astype(np.float16), "top": np.outer(counts, [1, 2, 3]).astype(np.uint16)}
        return columns | ({"loss_weights": (counts % 7 / 4).astype(np.float32)} if self.weighted else {})


@dataclass(frozen=True)
class PromptsOf(Described):
    """The prompt of each learned reply of some chats."""

    chats: Records
    kind = "prompt"
    templated = True

    @property
    def special(self) -> Special:
        return self.chats.special

    def parts(self) -> list[list[Document]]:
        return [
            [Document(one.ids[:start], condition=start, spans=[]) for one in part for start, _ in one.spans or ()]
            for part in self.chats.parts()
        ]

    def build(self) -> ad.Corpus:
        return self.chats.build().prompts()


@dataclass(frozen=True)
class Joined(Described):
    """Corpora of one kind, end to end."""

    corpora: Sequence[Described]

    @property
    def kind(self) -> str:
        return self.corpora[0].kind

    @property
    def special(self) -> Special:
        return self.corpora[0].special

    def parts(self) -> list[list[Document]]:
        return [part for corpus in self.corpora for part in corpus.parts()]

    def column(self, name: str) -> list[Any]:
        return [value for corpus in self.corpora for value in corpus.column(name)]

    def build(self) -> ad.Corpus:
        return ad.concat([corpus.build() for corpus in self.corpora])


_PREFIX, _MIDDLE, _SUFFIX = "\x01", "\x02", "\x03"


@dataclass(frozen=True)
class FilledTexts(Texts):
    max_bytes: int = 11

    def map(self) -> ad.FillInMiddle:
        return ad.FillInMiddle(_PREFIX, _MIDDLE, _SUFFIX, max_bytes=self.max_bytes)

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        documents: list[Document] = []
        rest = record["text"]
        while rest or not documents:
            text = rest
            while len(text.encode()) > self.max_bytes:
                text = text[:-1]
            if text != rest and "\n" in text:
                text = text[: text.rindex("\n") + 1]
            documents.append(Document(list(_rearranged(text).encode())))
            rest = rest[len(text) :]
        return documents


def _rearranged(text: str) -> str:
    hashed = hashlib.sha256(b"0 " + text.encode()).digest()
    draws = [int.from_bytes(hashed[start : start + 8], "little") for start in (0, 8, 16, 24)]
    if not text or draws[0] / 2**64 >= 0.5:
        return text
    cuts = [draw % (len(text) + 1) for draw in draws[2:]]
    prefix, middle, suffix = text[: min(cuts)], text[min(cuts) : max(cuts)], text[max(cuts) :]
    if draws[1] / 2**64 < 0.5:
        return _PREFIX + _SUFFIX + suffix + _MIDDLE + prefix + middle
    return _PREFIX + prefix + _SUFFIX + suffix + _MIDDLE + middle


_LETTERS = "abcdefghé"  # The last takes two bytes, so that characters and tokens differ in number.


def documents(count: int, pairs: bool = False, largest: int = 60) -> list[Document]:
    """Some are empty, some outgrow a row, and the ids include those of BOS, EOS and padding."""
    found = []
    for number in range(count):
        length = splitmix(count, number) % 19
        ids = [splitmix(number, index) % largest for index in range(length)]
        condition = splitmix(number, 99) % (length + 1) if pairs else None
        found.append(Document(ids, condition))
    return found


def string_records(count: int, **longest: int) -> list[dict[str, Any]]:
    """Records with a string in each of the named fields, of up to so many letters."""
    return [
        {name: _word(splitmix(number, column), size) for column, (name, size) in enumerate(longest.items())}
        for number in range(count)
    ]


def with_columns(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each record a whole `label`, a fractional `score` and a boolean `checked`."""
    return [
        {**record, "label": splitmix(1, number) % 5, "score": number / 10 - 1, "checked": number % 3 == 0}
        for number, record in enumerate(records)
    ]


def rollout_records(count: int) -> list[dict[str, Any]]:
    """Records of ids, with a fractional `advantage` and two whole numbers as `top` for each id."""
    records = []
    for number in range(count):
        ids = list(_word(splitmix(count, number), 14).encode())
        top = [[number, index] for index in range(len(ids))]
        records.append({"input_ids": ids, "advantage": [number + index / 32 for _, index in top], "top": top})
    return records


def with_weights(chats: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each reply a weight, most of them other than 1."""
    for number, chat in enumerate(chats):
        for turn, message in enumerate(chat["messages"]):
            if message["role"] == "assistant":
                message["weight"] = (1 + splitmix(number, turn) % 4) / 2
    return chats


def chat_records(count: int, field: str = "messages") -> list[dict[str, Any]]:
    """Chats of one to three exchanges. Some have a system message, and some a first reply that is not learned."""
    records = []
    for number in range(count):
        roles = ["system"] if number % 4 == 0 else []
        roles += ["user", "assistant"] * (1 + number % 3)
        messages: list[dict[str, Any]] = [
            {"role": role, "content": _word(splitmix(number, turn), 5)} for turn, role in enumerate(roles)
        ]
        if number % 6 == 5:
            messages[roles.index("assistant")]["weight"] = 0
        records.append({field: messages})
    return records


def reasoning_records(count: int) -> list[dict[str, Any]]:
    """Like `chat_records`, but most replies have reasoning, and some exchanges go on with a tool's result."""
    records = []
    for number, record in enumerate(chat_records(count)):
        messages: list[dict[str, Any]] = []
        for turn, message in enumerate(record["messages"]):
            messages.append(message)
            if message["role"] == "assistant" and splitmix(number, turn + 10) % 3 == 0:
                messages += [{"role": "tool", "content": "t"}, {"role": "assistant", "content": _word(number, 3)}]
        for turn, message in enumerate(messages):
            if message["role"] == "assistant" and (key := splitmix(number, turn + 20)) % 3:
                message["reasoning_content"] = _word(key, 4)
        records.append({"messages": messages})
    return records


def _word(key: int, longest: int) -> str:
    length = 1 + key % longest
    return "".join(_LETTERS[splitmix(key, index) % len(_LETTERS)] for index in range(length))
