"""`blocks`, `pack` and `pad`, and the `Rows` that they give."""

from functools import partial
from typing import Literal

from agnostic_data.api.corpus import Corpus, documents_of
from agnostic_data.errors import DataError, a_type, warn
from agnostic_data.layouts.blocks import blocks_layout
from agnostic_data.layouts.cache import WINDOW
from agnostic_data.layouts.fit import Overflow
from agnostic_data.layouts.frame import Auto, Cut, first_token
from agnostic_data.layouts.layout import Layout
from agnostic_data.layouts.pack import pack_layout
from agnostic_data.layouts.pad import pad_layout
from agnostic_data.layouts.rows import Rows
from agnostic_data.layouts.streamed import StreamRows
from agnostic_data.store.info import CorpusInfo
from agnostic_data.streaming.stream import Stream


def blocks(
    corpus: Corpus | Stream,
    length: int,
    *,
    stride: int | None = None,
    overlap: Literal["learn", "context"] = "learn",
    reshuffle: bool = False,
    isolate: bool | None = None,
    tail: Literal["drop", "pad"] | None = None,
    bos: Auto = "auto",
    eos: Auto = "auto",
    pad_id: int | None = None,
) -> Rows:
    """Join the documents end to end, and cut them into rows of equal length, as in most pretraining.

    Row r holds the `length` tokens that start at ``r * stride``. Its last target is the token after those.

    Args:
        corpus: The documents, or a stream. Preferences and prompts are refused, since they must stay whole.
        length: How many tokens a row has, BOS and EOS included.
        stride: How far apart the rows start. It defaults to `length`, and a smaller one gives sliding windows.
        overlap: What happens to a target that two sliding windows share. "learn" learns it in both. "context" gives it
            weight 0 in the later one, so that each target is scored once.
        reshuffle: Whether the documents are joined in a new order in each epoch, drawn from the seed of `Batches`.
            In a stream, documents move only within their era. With ``shuffle="local"``, only within their part.
        isolate: Whether each document in a row is a segment of its own, which doesn't attend to the others. By
            default it is not. Pairs and chats need True or False, since a row may start between prompt and response.
        tail: What happens to the tokens after the last full row. "drop" drops and counts them, and "pad" gives them a
            row with padding. By default they are dropped, with a warning if they are 1% of the tokens or more.
        bos: Whether to add BOS to each document. "auto" adds it if the tokenizer itself would, but not to chats, nor
            to a document that starts with one.
        eos: Whether to add EOS to each document. "auto" adds it if there is one, but not to chats or prompts, nor to a
            document that ends with one.
        pad_id: The id that fills unused slots. It defaults to the tokenizer's, else to EOS, else to 0.

    >>> import agnostic_data as ad
    >>> rows = blocks(Corpus.from_tokens([[5, 6, 7], [8, 9]], eos=2), 3)
    >>> [array.tolist() for array in ad.Batches(rows, 2, shuffle=False, format="xy")[0]]
    [[[5, 6, 7], [2, 8, 9]], [[6, 7, 2], [8, 9, 2]]]
    """
    info = info_of(corpus)
    return _rows(corpus, blocks_layout(info, length, stride, overlap, reshuffle, isolate, tail, bos, eos, pad_id))


def pack(
    corpus: Corpus | Stream,
    length: int,
    *,
    overflow: Overflow | None = None,
    cut: Cut = "end",
    max_response: int | None = None,
    bos: Auto = "auto",
    eos: Auto = "auto",
    pad_id: int | None = None,
    window: int = WINDOW,
) -> Rows:
    """Fit whole documents into rows with little padding, by best-fit decreasing.

    Each document is a segment of its own. The two sides of a preference lie next to each other in one row.

    Args:
        corpus: The documents, or a stream. Prompts are refused, since generation needs a row for each.
        length: How many tokens a row has room for, BOS and EOS included.
        overflow: What happens to a document that is longer than a row: "split" (the default for text), "truncate"
            (the default for pairs, chats and preferences), "drop" or "error".
        cut: With "start", a document that is too long loses the start of its prompt, down to a sixteenth of the row.
            `overflow` then applies if it still doesn't fit. A chat's prompt is all before its last reply.
            With "end", prompts are left as they are, and only `overflow` applies.
        max_response: The most tokens that a response may have, EOS included. A response that is cut gets no EOS.
        bos: Whether to add BOS to each document. "auto" adds it if the tokenizer itself would, but not to chats, nor
            to a document that starts with one.
        eos: Whether to add EOS to each document. "auto" adds it if there is one, but not to chats or prompts, nor to a
            document that ends with one.
        pad_id: The id that fills unused slots. It defaults to the tokenizer's, else to EOS, else to 0.
        window: How many consecutive documents are packed at a time. A row's documents all come from one window.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(pack(Corpus.from_tokens([[11, 12, 13], [21, 22]]), 6), 1)[0]
    >>> batch["input_ids"].tolist(), batch["segment_ids"].tolist(), batch["loss_weights"].tolist()
    ([[11, 12, 13, 21, 22, 0]], [[1, 1, 1, 2, 2, 0]], [[1.0, 1.0, 0.0, 1.0, 0.0, 0.0]])
    """
    info, first = info_of(corpus), partial(_first_token, corpus)
    return _rows(corpus, pack_layout(info, first, length, overflow, cut, max_response, bos, eos, pad_id, window))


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
    info, first = info_of(corpus), partial(_first_token, corpus)
    options = overflow, max_prompt, cut, max_response, train_on_padding, side, bos, eos, pad_id
    return _rows(corpus, pad_layout(info, first, length, *options))


def info_of(corpus: Corpus | Stream) -> CorpusInfo:
    """What a layout is checked against. Anything but a corpus or a stream is refused."""
    if not isinstance(corpus, Corpus | Stream):
        raise DataError(f"corpus is {a_type(corpus)}. Pass what ad.tokenize or Corpus.from_tokens returns.")
    return (corpus._eras.prototype if isinstance(corpus, Stream) else documents_of(corpus)).info


def _first_token(corpus: Corpus | Stream) -> int | None:
    return first_token(corpus._eras.prototype if isinstance(corpus, Stream) else documents_of(corpus))


def _rows(corpus: Corpus | Stream, layout: Layout) -> Rows:
    """Plan a corpus now, or a stream's eras when they are needed. An empty plan is an error."""
    if isinstance(corpus, Stream):
        return StreamRows(corpus, layout, layout.by_default)
    plan = layout.plan(documents_of(corpus))
    if not plan.num_rows:
        raise DataError(f"{layout.info.name}: {layout.name} gives no rows. {plan.why_no_rows()}")
    if layout.by_default and (loss := plan.describe_loss()):
        warn(loss)
    return Rows(plan, layout.by_default)
