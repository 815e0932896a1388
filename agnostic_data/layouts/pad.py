"""One document in each row."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from agnostic_data.corpus.corpus import Corpus
from agnostic_data.errors import DataError, check_choice
from agnostic_data.layouts.fit import Overflow, WholeDocuments, overflow_for
from agnostic_data.layouts.frame import Auto, Frame, Intervals, frame_for
from agnostic_data.layouts.layout import PARTS_TOGETHER, Pieces, Rows
from agnostic_data.layouts.making import checked_rows, checked_table_and_length
from agnostic_data.layouts.plans import Plan, planned, windows
from agnostic_data.layouts.trim import NO_TRIM, Cut, Trim, trim_for
from agnostic_data.store.documents import Table
from agnostic_data.streaming.stream import Stream


def pad(
    corpus: Corpus | Stream,
    length: int,
    *,
    overflow: Overflow | None = None,
    max_prompt: int | None = None,
    cut: Cut = "end",
    max_response: int | None = None,
    train_on_padding: bool = False,
    side: Literal["right", "left"] | None = None,
    bos: Auto = "auto",
    eos: Auto = "auto",
    pad_id: int | None = None,
) -> Rows:
    """Put each document in a row of its own, and fill the rest of the row with padding.

    A preference counts as one row. Its two sides get separate fields, such as `chosen_input_ids`.

    Args:
        corpus: The documents, or a stream.
        length: How many tokens a row has room for, BOS and EOS included.
        overflow: What happens to a document that is longer than a row: "split" (the default for text), "truncate"
            (the default for pairs, chats and preferences), "drop" (the default for prompts) or "error".
        max_prompt: The most tokens that a prompt may have. A longer prompt keeps its start, or its end if you pass
            ``cut="start"``. For chats it needs ``cut="start"``, and for plain text it is refused.
        cut: With "start", a document that is too long loses the start of its prompt, down to a sixteenth of the row.
            `overflow` then applies if it still doesn't fit. A chat's prompt is all before its last reply.
            With "end", only `max_prompt` and `overflow` apply.
        max_response: The most tokens that a response may have, EOS included. A response that is cut gets no EOS.
        train_on_padding: Whether the padding counts as part of the response, so that it is attended to and learned.
        side: Where the padding goes. By default it is "left" for prompts, as generation needs, and else "right".
        bos: Whether to add BOS to each document. "auto" adds it if the tokenizer itself would, but not to chats, nor
            to a document that starts with one.
        eos: Whether to add EOS to each document. "auto" adds it if there is one, but not to chats or prompts, nor to a
            document that ends with one.
        pad_id: The id that fills unused slots. It defaults to the tokenizer's, else to EOS, else to 0.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(pad(Corpus.from_tokens([[7, 8]], conditions=[[5, 6]], eos=2), 6), 1)[0]
    >>> batch["input_ids"].tolist(), batch["loss_weights"].tolist()
    ([[5, 6, 7, 8, 2, 2]], [[0.0, 1.0, 1.0, 1.0, 0.0, 0.0]])
    """
    table, length = checked_table_and_length(corpus, length)
    check_choice("side", side, (None, "right", "left"))
    side = side or ("left" if table.parts.corpus_type.kind == "prompt" else "right")
    check_choice("train_on_padding", train_on_padding, (False, True))
    if train_on_padding and (side == "left" or table.parts.corpus_type.kind == "prompt"):
        raise DataError('train_on_padding needs padding that follows a response. Use side="right", and pairs or text.')
    trim = trim_for(table, cut, max_response)
    frame = frame_for(table, bos, eos, pad_id, max_prompt, cut)
    layout = Pad(table, length, frame, overflow_for(table, overflow), side, train_on_padding, trim)
    return checked_rows(corpus, layout, by_default=overflow is None)


class Pad(WholeDocuments):
    """The layout of `pad`. Its plan has one piece for each sequence."""

    name = "pad"

    def __init__(
        self,
        table: Table,
        length: int,
        frame: Frame,
        overflow: Overflow,
        side: str,
        train_on_padding: bool,
        trim: Trim = NO_TRIM,
    ) -> None:
        super().__init__(table, length, frame, overflow, side, train_on_padding, trim=trim)
        self.left = side == "left"
        self.train_on_padding = train_on_padding
        self.sequences_per_row = table.parts.corpus_type.sides
        self._plan, counts = planned(table, self.description, self._plan_windows)
        self.set_totals(counts, len(self._plan["documents"]), max_segments=1)

    def _plan_windows(self) -> Iterator[Plan]:
        for window in windows(self.table):
            documents, starts, sizes, counts = self.fit(*window)
            yield Plan({"documents": documents, "starts": starts, "sizes": sizes}, counts)

    def pieces(self, sequences: np.ndarray) -> Pieces:
        plan = self._plan
        indices = np.arange(len(sequences))
        return Pieces(indices, plan["documents"][sequences], plan["starts"][sequences], plan["sizes"][sequences])

    def sequences_with(self, wanted: Intervals) -> tuple[np.ndarray, np.ndarray]:
        return self.pieces_with(wanted, self._plan["documents"], self._plan["sizes"])

    def neighbourhoods(self) -> tuple[np.ndarray, int]:
        first_sequences = self._plan["documents"].searchsorted(self.table.part_starts())
        return first_sequences // self.sequences_per_row, PARTS_TOGETHER
