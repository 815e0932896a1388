"""Count what a layout's BOS, EOS and length would do to a corpus. Unlike the layouts, this reads every token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agnostic_data.api.corpus import Corpus
from agnostic_data.layouts.frame import Auto, Cut, first_token, frame_for, trim_for
from agnostic_data.layouts.held import find_held


@dataclass
class Survey:
    """Each count is of documents, unless its name says tokens."""

    largest_id: int  # The BOS, EOS and padding that a layout adds are included.
    needs_own_eos: bool  # The model should learn to stop, and the layout adds no EOS.
    cut_replies: dict[int, int]  # For each row length, the documents with learned tokens beyond it.
    without_eos: int = 0
    unknown_tokens: int = 0


def survey(
    corpus: Corpus,
    lengths: Sequence[int],
    bos: Auto = "auto",
    eos: Auto = "auto",
    max_prompt: int | None = None,
    cut: Cut = "end",
) -> Survey:
    """Survey a corpus for rows of each of these lengths. The options are those of a layout."""
    table, special = corpus._table, corpus.special
    kind = table.parts.corpus_type.kind
    frame = frame_for(table.info, bos, eos, None, max_prompt, cut)
    trim = trim_for(table.info, cut, None, lambda: first_token(table))
    held = find_held(table, frame, joined=False).flags
    found = Survey(
        largest_id=max(frame.bos or 0, frame.eos or 0, frame.pad),
        needs_own_eos=frame.eos is None and kind != "prompt",
        cut_replies=dict.fromkeys(lengths, 0),
    )
    for documents, ((ids, offsets), _) in table.scan():
        sizes = np.diff(offsets)
        found.largest_id = max(found.largest_id, int(ids.max(initial=0)))

        owners_of_eos = offsets.searchsorted(np.flatnonzero(ids == special.eos), "right")
        found.without_eos += int(np.count_nonzero(sizes)) - len(np.unique(owners_of_eos))

        if special.unk not in (special.eos, special.bos):  # GPT-2 and SmolLM2 name another token as their unknown one.
            found.unknown_tokens += int((ids == special.unk).sum())
        if kind in ("pair", "chat"):
            for length in found.cut_replies:
                spans = trim.framed(table, frame, documents, sizes, length, False, held).learned().nonempty()
                found.cut_replies[length] += len(np.unique(spans.owners[spans.stops > length]))
    return found
