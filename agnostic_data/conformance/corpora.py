"""Descriptions of corpora. Each builds the library's `Corpus`, and lists the documents that it should hold.

The records of the cases come last. A hash picks their contents, so they are the same everywhere.
"""

import atexit
import functools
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
from agnostic_data.conformance.reference import Document
from agnostic_data.conformance.reference_order import splitmix

_BYTES_EOS, _BYTES_BOS, _BYTES_PAD = 256, 257, 258
_MARKERS = {"system": "S:", "user": "U:", "assistant": "A:", "tool": "T:"}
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

    @abstractmethod
    def schema(self) -> Any: ...

    @abstractmethod
    def documents_of(self, record: dict[str, Any]) -> list[Document]: ...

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
        cache = folder / "cache"
        return ad.tokenize(paths, "bytes", schema=self.schema(), columns=self.columns, cache_dir=cache, threads=1)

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
class Chats(Records):
    """Records with `messages`."""

    kind = "chat"
    templated: bool = True
    train_on: Literal["assistant", "last", "all"] = "assistant"
    per_turn: bool = False

    def schema(self) -> ad.Chat:
        return ad.Chat(field="messages", template=_MARKERS, train_on=self.train_on, per_turn=self.per_turn)

    def documents_of(self, record: dict[str, Any]) -> list[Document]:
        ids, replies = rendered(record["messages"])
        if self.train_on == "last":
            replies = replies[-1:]
        if self.per_turn:
            return [self._document(ids[:stop], [(start, stop)]) for start, stop in replies]
        return [self._document(ids, replies)]

    def _document(self, ids: list[int], replies: list[tuple[int, int]]) -> Document:
        spans = [(0, len(ids))] if self.train_on == "all" else replies
        return Document(ids, condition=replies[0][0], spans=spans)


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
        ids, replies = rendered([{"role": "user", "content": prompt}, {"role": "assistant", "content": response}])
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
            ids = rendered(asked)[0] + list(_MARKERS["assistant"].encode())
        else:
            ids = list(prompt.encode())
        return [Document(ids, condition=len(ids), spans=[])]


def rendered(messages: list[dict[str, Any]]) -> tuple[list[int], list[tuple[int, int]]]:
    """A chat's ids, and the span of each reply that may be learned. A reply ends with EOS."""
    ids: list[int] = []
    replies = []
    for message in messages:
        ids += _MARKERS[message["role"]].encode()
        start = len(ids)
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
class WithValues(Described):
    """A view of `whole` with the token columns `advantage`, `top` and perhaps `loss_weights`.

    It has one part, so no case shuffles it locally.
    """

    whole: Described
    weighted: bool = False

    @property
    def kind(self) -> str:
        return self.whole.kind

    @property
    def special(self) -> Special:
        return self.whole.special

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


def _word(key: int, longest: int) -> str:
    length = 1 + key % longest
    return "".join(_LETTERS[splitmix(key, index) % len(_LETTERS)] for index in range(length))
