"""`cut="start"` and `max_response`: what is taken off a prompt and a response before overflow is considered.

A chat's response is its last learned reply here, and its prompt is all that comes before.
"""

from typing import Literal, NamedTuple

import numpy as np

from agnostic_data.errors import DataError, check_choice, check_int
from agnostic_data.layouts.frame import Frame, Framed
from agnostic_data.store.documents import Table
from agnostic_data.store.tokenized import PLAIN, LossMasks

Cut = Literal["end", "start"]
_LEAST_PROMPT_SHARE = 16  # However long the response is, its prompt keeps one slot in this many.


class Trim(NamedTuple):
    """How documents are shortened. Saved state holds these values in this order, unless all are the defaults."""

    cut: Cut = "end"
    max_response: int | None = None
    num_protected: int = 0  # How many of a prompt's first tokens are never cut: 1 if a template writes BOS there.

    def framed(
        self,
        table: Table,
        frame: Frame,
        documents: np.ndarray,
        lengths: np.ndarray,
        length: int,
        packed: bool,
        held: np.ndarray | None = None,
    ) -> Framed:
        """These documents, with their prompts cut for rows of this `length`."""
        framed = Framed(table, frame, documents, lengths, held)
        if self.cut == "end":
            return framed
        sides = [framed]
        if table.parts.corpus_type.sides == 2:  # Both sides of a preference must be left with the same prompt.
            others = documents ^ 1
            sides.append(Framed(table, frame, others, table.locate(others)[1], held))
        own_prompts = [prompt_lengths(table, side.masks) for side in sides]
        prompts = np.minimum.reduce(own_prompts)  # What one side's prompt has beyond this counts with its response.
        responses = [
            own - prompts + np.minimum(side.lengths - own + side.num_eos, self.max_response or length)
            for side, own in zip(sides, own_prompts, strict=True)
        ]
        copies = len(sides) if packed else 1  # How many times a row holds the prompt.
        # The prompt gets the slots that the responses leave, but no fewer than `least`.
        taken = np.add.reduce(responses) if packed else np.maximum.reduce(responses)
        least = max(length // copies // _LEAST_PROMPT_SHARE, self.num_protected + 1)
        kept = np.maximum((length - taken) // copies - framed.num_bos, least + framed.own_bos)
        if frame.max_prompt is not None:
            kept = np.minimum(kept, max(min(frame.max_prompt, table.num_tokens), self.num_protected) + framed.own_bos)
        framed.seam, framed.cut = self.num_protected + framed.own_bos, np.maximum(prompts - kept, 0)
        return framed

    def sizes(self, table: Table, framed: Framed) -> np.ndarray:
        """How many slots each document needs once its response is capped."""
        if self.max_response is None:
            return framed.sizes
        assert framed.masks is not None
        response_starts = prompt_lengths(table, framed.masks) - framed.cut + framed.num_bos
        capped = np.minimum(framed.sizes, response_starts + self.max_response)
        return np.where(framed.masks.conditions == PLAIN, framed.sizes, capped)


NO_TRIM = Trim()


def prompt_lengths(table: Table, masks: LossMasks | None) -> np.ndarray:
    """How many stored tokens come before each document's response."""
    assert masks is not None
    prompts = np.maximum(masks.conditions, 0)
    if table.parts.corpus_type.sides == 1:
        has_span = masks.span_counts > 0
        last_spans = np.cumsum(masks.span_counts)[has_span] - 1
        prompts[has_span] = np.maximum(prompts[has_span], masks.spans[last_spans, 0])
    return prompts


def trim_for(table: Table, cut: Cut, max_response: int | None) -> Trim:
    """Check a layout's `cut` and `max_response` for this corpus."""
    check_choice("cut", cut, ("end", "start"))
    kind = table.parts.corpus_type.kind
    if cut == "start" and kind == "text":
        raise DataError('cut="start" shortens prompts, and plain text has none. Leave it out, and use overflow=.')
    if max_response is not None:
        max_response = check_int("max_response", max_response, 1, 2**31 - 1)
        if kind in ("text", "prompt"):
            raise DataError("max_response caps responses, and this corpus has none. Leave it out.")
    return Trim(cut, max_response, int(cut == "start" and _starts_with_own_bos(table)))


def _starts_with_own_bos(table: Table) -> bool:
    """Whether the model needs a BOS that the documents hold themselves. Only the first document is checked."""
    parts = table.parts
    if not (parts.corpus_type.templated and parts.vocabulary.adds_bos):
        return False
    addresses, lengths = table.locate(np.array([0]))
    return parts.read(int(addresses[0]), min(int(lengths[0]), 1)).tolist() == [parts.vocabulary.special.bos]
