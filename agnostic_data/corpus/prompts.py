"""The prompt of each learned reply, as a view, and the reply that belongs to such a prompt."""

import dataclasses
from typing import Any

import numpy as np

from agnostic_data.corpus.concat import holders_of
from agnostic_data.corpus.views import Stretches
from agnostic_data.errors import DataError, advise
from agnostic_data.hashing import digest
from agnostic_data.ragged import offsets_of, owners
from agnostic_data.store.documents import SMALL, Documents
from agnostic_data.store.tokenized import PLAIN, CorpusType


class Prompts(Stretches):
    """For each learned span of `whole`, the tokens of its document that come before it."""

    def __init__(self, whole: Documents) -> None:
        count = whole.num_documents
        found = [_replies(whole, np.arange(start, min(start + SMALL, count))) for start in range(0, count or 1, SMALL)]
        outer, lengths = np.concatenate(found, axis=1)
        super().__init__(whole, outer, np.zeros_like(outer), lengths)
        self.info = dataclasses.replace(whole.info, corpus_type=CorpusType("prompt", whole.info.corpus_type.templated))
        self.fingerprint = digest(whole.fingerprint, "prompts")

    def __reduce__(self) -> tuple[Any, ...]:
        return Prompts, (self.whole,)


def _replies(corpus: Documents, documents: np.ndarray) -> np.ndarray:
    """``[2, replies]``: the document that holds each learned reply, and the token at which the reply starts."""
    documents = documents[documents % corpus.info.corpus_type.sides == 0]  # A rejected reply is no reference.
    masks = corpus.masks(documents)
    assert masks is not None
    places, starts = owners(masks.span_counts), masks.spans[:, 0]
    conditions = masks.conditions[places]
    if len(unmarked := places[starts < conditions]):
        raise DataError(
            f"{corpus.origin_of(int(documents[unmarked[0]]))}: every token of this chat is learned, so nothing says "
            f"where its replies lie. For prompts, tokenize the chats with {advise(train_on='assistant')}."
        )
    return np.stack([documents[places], starts])[:, conditions != PLAIN]


def prompts_of(corpus: Documents) -> Documents:
    """The view that `Corpus.prompts` gives."""
    kind = corpus.info.corpus_type.kind
    if kind == "prompt":
        return corpus
    if kind == "text" or not (view := Prompts(corpus)).num_tokens:
        raise DataError(
            f"{corpus.info.name}: this corpus has no reply that follows a prompt. Tokenize it with "
            f"{advise('schema=ad.Chat()')} or {advise('schema=ad.Pair()')}, or read prompts alone with "
            f"{advise('schema=ad.Prompt()')}."
        )
    return view


def has_references(corpus: Documents) -> bool:
    """Whether these are prompts, some of which may lie before replies."""
    kinds = {holder.info.corpus_type.kind for holder in holders_of([corpus])}
    return corpus.info.corpus_type.kind == "prompt" and kinds != {"prompt"}


def reference_of(prompts: Documents, document: int) -> np.ndarray:
    """The learned span that starts where a prompt ends. It is looked up under every view, so all of them keep it."""
    if prompts.info.corpus_type.kind != "prompt":
        raise DataError("Only a prompt has a reference. Call it on the view: corpus.prompts().reference(i).")
    numbers, holders = np.array([document]), holders_of([prompts])
    roots = prompts.roots(numbers)
    holder = holders[offsets_of([one.num_documents for one in holders]).searchsorted(roots[0], "right") - 1]
    if holder.info.corpus_type.kind == "prompt":
        raise DataError(
            f"{prompts.origin_of(document)}: this prompt was tokenized without its reply. Read the reply from "
            "record(i), or tokenize the records as chats or pairs, and call prompts()."
        )
    (address,), _ = prompts.parts.locate(roots)
    spans = prompts.parts.read_masks(roots).spans
    start, stop = spans[spans[:, 1] >= np.add(*prompts.locate(numbers)) - address + (spans[:, 1] > spans[:, 0])][0]
    return prompts.read(int(address + start), int(stop - start))
