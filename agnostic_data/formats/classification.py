"""The format for models that give one class, or one number, for a whole document."""

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.formats.format import BatchView, Documents, Format, padding_mask
from agnostic_data.layouts.layout import Layout, Rows
from agnostic_data.layouts.pad import Pad
from agnostic_data.layouts.streamed import StreamRows
from agnostic_data.order.mix import Mix
from agnostic_data.schemas.token_masks import IGNORED
from agnostic_data.tokenizers.huggingface import HuggingFaceTokenizer
from agnostic_data.tokenizers.tokenizer import Tokenizer


class ClassificationFormat(Format):
    """Each document with its column `label`: int64 for classes, or float32 for regression."""

    mask_kind = "bidirectional"
    changes_targets = True
    needs_whole_rows = True
    own_keys = ("attention_mask", "labels")
    columns = ("label",)

    def check_layout(self, layout: Layout) -> None:
        if layout.name != "pad" or layout.sequences_per_row == 2:
            raise DataError('format="classification" needs one document in each row. Use ad.pad on text.')
        if layout.frame.eos != self.structure.frame.eos:
            raise DataError('For format="classification", give every source of a mixture the same EOS.')
        parts = layout.table.parts
        is_pair = parts.corpus_type.kind == "pair" and not parts.corpus_type.templated
        if is_pair and layout.frame.eos is not None and (separator := _separator(parts.tokenizer, layout.frame.eos)):
            raise DataError(
                'format="classification" would put no separator between the two texts of a pair. Join '
                f'their fields with it, as in schema=ad.Text("{{first}}{separator}{{second}}", allow_special=True). '
                "If the pairs hold every special token already, pass eos=False to ad.pad."
            )

    def report_filler(self, layouts: list[Layout], has_filler_rows: bool) -> None:
        if has_filler_rows and any(layout.table.parts.column_types["label"].kind == "f" for layout in layouts):
            raise DataError(
                f"The labels are floats, and a loss for regression would learn the {IGNORED} of a short last batch's "
                'filler rows. Pass last="drop", or a batch_size that divides the number of rows.'
            )

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
        is_token = batch["segment_ids"] > 0
        labels = batch["label"].astype(np.float32 if batch["label"].dtype.kind == "f" else np.int64)
        labels[~is_token.any(axis=1)] = IGNORED
        ids, eos = batch["input_ids"], self.structure.frame.eos
        if eos is not None and not self.structure.continues:
            # A text that was cut fills its row. Like a tokenizer's own truncation, we still close it.
            ids = ids.copy()
            ids[is_token[:, -1], -1] = eos
        return {"input_ids": ids, "attention_mask": padding_mask(is_token), "labels": labels}

    def count_targets(self, batch: BatchView, documents: Documents) -> int:
        return int((self.make(batch, documents)["labels"] != IGNORED).sum())


def _separator(tokenizer: Tokenizer | None, eos: int) -> str:
    """The text that a tokenizer puts between the two texts of a pair. Only a tokenizer.json says; else it is EOS."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.decode([eos]) if tokenizer else ""
    import tokenizers

    pair = tokenizers.Tokenizer.from_buffer(tokenizer.definition.data).encode("a", "b")
    own = [place for place, added in enumerate(pair.special_tokens_mask) if not added]
    return "".join(pair.tokens[place] for place in range(own[0], own[-1]) if place not in own) if own else ""


def one_row_each(rows: Rows | Mix) -> Rows | Mix:
    """The rows with long texts truncated, where `pad` would split them by default. A label is for a whole text."""
    if isinstance(rows, Mix):
        sources = {name: _unsplit(source) for name, source in rows._sources.items()}
        return rows if sources == rows._sources else rows._remake(sources)
    return _unsplit(rows) if isinstance(rows, Rows) else rows


def _unsplit(rows: Rows) -> Rows:
    layout = rows._layout
    if not (rows._by_default and isinstance(layout, Pad) and layout.continues):
        return rows
    side = "left" if layout.left else "right"
    cut = Pad(layout.table, layout.length, layout.frame, "truncate", side, layout.train_on_padding, layout.trim)
    return StreamRows(rows.corpus, cut, by_default=False) if isinstance(rows, StreamRows) else Rows(cut)
