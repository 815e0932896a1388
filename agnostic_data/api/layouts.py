"""`blocks`, `pack` and `pad`, and the `Rows` that they give."""

from functools import partial
from typing import Any, Literal, cast

from agnostic_data.api.corpus import Corpus, documents_of
from agnostic_data.api.stream import Stream, eras_of
from agnostic_data.batches.pipeline import Data
from agnostic_data.errors import DataError, a_type, counted, warn
from agnostic_data.layouts.blocks import blocks_layout
from agnostic_data.layouts.cache import WINDOW
from agnostic_data.layouts.fit import Overflow
from agnostic_data.layouts.frame import UNSEEN, Auto, Cut, first_token
from agnostic_data.layouts.layout import Layout, Plan, Stats
from agnostic_data.layouts.pack import pack_layout
from agnostic_data.layouts.pad import pad_layout
from agnostic_data.order.source import UnknownLengthError, needs_whole_corpus
from agnostic_data.order.stream import StreamPlan
from agnostic_data.store.info import CorpusInfo


class Exportable:
    """Rows that can be handed over as a `datasets.Dataset`."""

    def __init__(self, data: Data) -> None:
        self._data = data

    def to_dataset(self, *, ordered: bool = False) -> Any:
        """The rows as a `datasets.Dataset`, in the columns that TRL takes as already tokenized.

        `SFTTrainer` gets `input_ids` and `labels`, and `seq_lengths` if the rows are packed. Padded preferences give
        `RewardTrainer` its `chosen_ids` and `rejected_ids`. There is no padding. A row whose last token has a target
        holds that target as one more token. The rows are written to the cache once, and are read from there.

        The corpus's columns come too. A row of `pad` has one value in each, and any other row has a list, with a value
        for each of its documents. For `SFTTrainer`, a token column lines up with `labels`. Weights are refused.

        Args:
            ordered: Your word that the trainer won't shuffle the dataset. A mixture with phases needs it.

        >>> import agnostic_data as ad
        >>> ad.pack(ad.Corpus.from_tokens([[1, 2], [3]]), 4).to_dataset()[0]
        {'input_ids': [1, 2, 3], 'labels': [-100, 2, -100], 'seq_lengths': [2, 1]}
        """
        from agnostic_data.batches.dataset import to_dataset  # Few need it, so `import` stays quick.

        return to_dataset(self._data, ordered)


class Rows(Exportable):
    """A plan that says which tokens go in which row. `blocks`, `pack` and `pad` make one, and `Batches` reads it.

    Args:
        plan: The plan itself. Call `blocks`, `pack` or `pad` to get rows; don't construct this class.
        corpus: What it is a plan of.

    >>> import agnostic_data as ad
    >>> rows = ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4], [5, 6]]), 4)
    >>> len(rows), rows.length, rows.stats.fill
    (2, 4, 0.75)
    """

    def __init__(self, plan: Plan | StreamPlan, corpus: Corpus | Stream) -> None:
        super().__init__(plan)
        self._plan = plan
        self._corpus = corpus

    def __len__(self) -> int:
        if self._plan.num_rows is None:
            raise UnknownLengthError(needs_whole_corpus("len(rows)"))
        return self._plan.num_rows

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        plan = self._plan
        if isinstance(plan, StreamPlan):
            return (
                f"Rows({plan.layout.name}: rows of {self.length:,}, from a stream of {counted(len(plan.eras), 'era')})"
            )
        stats = plan.stats
        return (
            f"Rows({plan.layout.name}: {counted(len(self), 'row')} of {self.length:,}, {stats.fill:.1%} full; tokens: "
            f"{stats.tokens_kept:,} kept, {stats.tokens_cut:,} cut, {stats.tokens_dropped:,} dropped)"
        )

    @property
    def corpus(self) -> Corpus:
        """The documents that the rows are made of."""
        return cast("Corpus", self._corpus)  # A stream refuses what it can't do of a corpus's, and says why.

    @property
    def length(self) -> int:
        """How many tokens a row has room for, BOS and EOS included."""
        return self._plan.layout.length

    @property
    def stats(self) -> Stats:
        """The `fill`, and how many tokens and documents were kept, cut and dropped."""
        return self._plan.stats


def rows_of(rows: Rows) -> Plan | StreamPlan:
    """The plan that these rows stand for."""
    return rows._plan


def rows_for_classifier(rows: Rows) -> Rows:
    """The rows of `Layout.for_classifier`."""
    layout, corpus = rows._plan.layout, rows._corpus
    return rows if (cut := layout.for_classifier()) is layout else Rows(_planned(corpus, cut), corpus)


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
    multiple_of: int = 1,
    max_segments: int | None = None,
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
        multiple_of: Each document starts at a multiple of this column, after padding where needed. Megatron's context
            parallelism needs twice its size.
        max_segments: The most documents in a row, for kernels that have such a limit.

    >>> import agnostic_data as ad
    >>> batch = ad.Batches(pack(Corpus.from_tokens([[11, 12, 13], [21, 22]]), 6), 1)[0]
    >>> batch["input_ids"].tolist(), batch["segment_ids"].tolist(), batch["loss_weights"].tolist()
    ([[11, 12, 13, 21, 22, 0]], [[1, 1, 1, 2, 2, 0]], [[1.0, 1.0, 0.0, 1.0, 0.0, 0.0]])
    """
    info, first = info_of(corpus), partial(_first_token, corpus)
    options = overflow, cut, max_response, bos, eos, pad_id, window, multiple_of, max_segments
    return _rows(corpus, pack_layout(info, first, length, *options))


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
    if isinstance(corpus, Corpus) and not len(corpus):
        raise DataError("This corpus is empty, as the run had seen all of it. Leave it out, or take the whole again.")
    return eras_of(corpus).info if isinstance(corpus, Stream) else documents_of(corpus).info


def _first_token(corpus: Corpus | Stream) -> int | None:
    """A stream has no first document yet."""
    return UNSEEN if isinstance(corpus, Stream) else first_token(documents_of(corpus))


def _planned(corpus: Corpus | Stream, layout: Layout) -> Plan | StreamPlan:
    """Plan a corpus now, or a stream's eras when they are needed."""
    return StreamPlan(eras_of(corpus), layout) if isinstance(corpus, Stream) else layout.plan(documents_of(corpus))


def _rows(corpus: Corpus | Stream, layout: Layout) -> Rows:
    """An empty plan is an error, and a loss that the user didn't ask for is a warning."""
    if isinstance(plan := _planned(corpus, layout), Plan):
        if not plan.num_rows:
            raise DataError(f"{layout.info.name}: {layout.name} gives no rows. {plan.why_no_rows()}")
        if layout.by_default and (loss := plan.describe_loss()):
            warn(loss)
    return Rows(plan, corpus)
