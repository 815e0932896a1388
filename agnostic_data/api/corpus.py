"""The corpus, as users see it."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, overload

import numpy as np

from agnostic_data.corpus.columns import WithColumn, WithTokenColumn
from agnostic_data.corpus.dedup import without_repeats
from agnostic_data.corpus.memory import InMemory
from agnostic_data.corpus.prompts import prompts_of, reference_of
from agnostic_data.corpus.save import save
from agnostic_data.corpus.split import split
from agnostic_data.corpus.token_files import check_all_is_learned, export
from agnostic_data.corpus.views import FILLER, Chunks, Selection, Shuffled, filler_refusal, in_files, selected
from agnostic_data.errors import (
    DataError,
    RecordError,
    advise,
    check_choice,
    check_index,
    check_int,
    counted,
    listing,
    marked,
    suggest,
)
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, absolute, check_location
from agnostic_data.store.documents import Documents
from agnostic_data.store.info import CorpusInfo
from agnostic_data.store.origins import Origin, Skipped
from agnostic_data.store.reader import Store
from agnostic_data.store.tokenized import IGNORED, Special, checked_ids


class Corpus:
    """Documents as token ids, with no special tokens added. Get one from `tokenize`, `open_corpus` or `from_tokens`.

    ``len(corpus)`` counts the documents, and ``corpus[i]`` gives the ids of one as int32. ``corpus[a:b]`` is a view: a
    corpus that shows some of this one's documents without copying their tokens.

    >>> corpus = Corpus.from_tokens([[5, 6, 7], [8]], eos=2)
    >>> len(corpus), corpus.num_tokens, corpus[0].tolist(), corpus.special.eos
    (2, 4, [5, 6, 7], 2)
    """

    def __init__(self, documents: Documents) -> None:
        self._documents = documents

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self._documents,)

    @classmethod
    def from_tokens(
        cls,
        documents: Iterable[Any],
        *,
        conditions: Iterable[Any] | None = None,
        bos: int | None = None,
        eos: int | None = None,
        pad: int | None = None,
    ) -> "Corpus":
        """Make a corpus in memory from ids that you already have.

        Args:
            documents: A list or array of token ids for each document.
            conditions: A list of ids, or None, for each document. A condition goes before its document, as a prompt
                does, and is not learned.
            bos: The id that layouts put before each document, if any.
            eos: The id that layouts put after each document, if any.
            pad: The id to pad rows with.

        >>> Corpus.from_tokens([[7, 8]], conditions=[[5]])[0].tolist()
        [5, 7, 8]
        """
        return cls(InMemory(documents, conditions, bos=bos, eos=eos, pad=pad))

    def __len__(self) -> int:
        return self._documents.num_documents

    @overload
    def __getitem__(self, document: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, document: slice) -> "Corpus": ...

    def __getitem__(self, document: int | slice) -> "np.ndarray | Corpus":
        """A document's ids, as int32. A slice gives a view, as `select` does."""
        if isinstance(document, slice):
            return self.select(document)
        # In brackets, Python's own -1 means the last, as for any sequence. An array's -1 comes from a batch.
        number = self._number(len(self) - 1 if type(document) is int and document == -1 else document)
        addresses, lengths = self._documents.locate(np.array([number]))
        return self._documents.read(int(addresses[0]), int(lengths[0])).astype(np.int32)

    def __iter__(self) -> Iterator[np.ndarray]:
        for _, documents in self._documents.scan():
            yield from (ids.astype(np.int32) for ids in documents.tokens.split())

    def __repr__(self) -> str:
        info = self._documents.info
        kind = "preference" if info.corpus_type.sides == 2 else info.corpus_type.kind
        documents = counted(len(self), f"{kind} document")
        return f"Corpus({documents}, {counted(self.num_tokens, 'token')}, from {info.name})"

    def _number(self, document: int) -> int:
        """Check a user's index of a document, and count it from the start."""
        index = check_index("document", document)
        if index == FILLER:
            raise filler_refusal()
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no document {document}; this corpus has {len(self):,}.")
        return index % len(self)

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all the documents, without the BOS and EOS that layouts add."""
        return self._documents.num_tokens

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each document's number of tokens, as read-only int64."""
        lengths = self._documents.lengths(0, len(self))
        lengths.flags.writeable = False
        return lengths

    @property
    def special(self) -> Special:
        """The ids `bos`, `eos`, `pad`, `unk` and `mask`. Each is None if the corpus has no such token."""
        return self._documents.info.vocabulary.special

    @property
    def vocab_size(self) -> int | None:
        """One more than the largest id, added tokens included. None for token files that were given no tokenizer."""
        return self._documents.info.vocabulary.size

    @property
    def path(self) -> str | None:
        """The folder or URL to pass to `open_corpus` to get this corpus again. None unless it is a whole store."""
        return self._documents.info.name if isinstance(self._documents, Store) else None

    @property
    def skipped(self) -> list[Skipped]:
        """The `path`, `line` and `reason` of each record that ``on_error="skip"`` left out."""
        return self._documents.skipped()

    def decode(self, ids: Any) -> str:
        """The text of some ids, special tokens included. It ignores -100, so you can pass a row of `labels`.

        Args:
            ids: A flat list of token ids, or a numpy, torch or JAX array of them.

        >>> import agnostic_data as ad
        >>> ad.tokenize([{"text": "a"}], "bytes").decode([-100, 104, 105, -100])
        'hi'
        """
        return decoded(self._documents.info, ids)

    def find(self, text: str) -> np.ndarray:
        """The indices of the documents that hold a text, in rising order, as int64. Every token is read.

        The text may start or end inside a token. If the tokenizer ignores a difference, such as case, so does `find`.

        Args:
            text: What to look for. It is not a pattern, and it must lie within one document.

        >>> import agnostic_data as ad
        >>> ad.tokenize([{"text": "a cat"}, {"text": "a dog"}, {"text": "scatter"}], "bytes").find("cat").tolist()
        [0, 2]
        """
        from agnostic_data.inspect import search as searching  # It loads the tokenizers.

        return searching.documents_with(self._documents, searching.sought_in(self._documents, text))

    def show(
        self, document: int = 0, *, first_token: int = 0, max_display: int | None = None, sft: bool = False
    ) -> None:
        """Show a document with its origin, its columns and the role of each token, in a terminal or a notebook.

        Args:
            document: The document's index in this corpus. Either side of a preference shows both.
            first_token: The token to start at. A negative number counts from the end.
            max_display: How many tokens to show. By default 1,024.
            sft: Show a few tokens on each side of every place where learning starts or stops.

        >>> import agnostic_data as ad
        >>> ad.tokenize([{"question": "2+2? ", "answer": "Four"}], "bytes").show(0)
        Document 0 (pair)
          origin  <records>:1
          tokens  9: 4 learned, 5 condition
          learned 5-8
          ids     50 43 50 63 32 70 111 117 114
          text    ⟦2+2? ⟧«Four»
        key: «learned» ⟦condition⟧
        """
        from agnostic_data.inspect.show import show_document  # It loads Rich and Jinja.

        show_document(self._documents, self._number(document), first_token, max_display, sft)

    def origin(self, document: int, token: int = 0) -> Origin:
        """The `path` and `line` that a document came from.

        Args:
            document: The document's index in this corpus.
            token: The index of a token in the document. For plain text, the line returned is that token's line.

        >>> import agnostic_data as ad
        >>> ad.tokenize([{"text": "one"}, {"text": "two"}], "bytes").origin(1)
        Origin(path='<records>', line=2)
        """
        number = self._number(document)
        length = int(self._documents.lengths(number, number + 1)[0])
        return self._documents.origin_of(number, check_int("token", token, 0, max(length - 1, 0)))

    def record(self, document: int) -> Any:
        """The record that a document came from. It is read again from its source, which must be unchanged.

        Args:
            document: The document's index in this corpus. -1 is refused, since it marks filler in a batch.

        >>> import agnostic_data as ad
        >>> ad.tokenize([{"text": "hi", "url": "a.org"}], "bytes").record(0)
        {'text': 'hi', 'url': 'a.org'}
        """
        return copy.deepcopy(self._documents.record(self._number(document)))

    def column(self, name: str) -> np.ndarray:
        """Each document's value in a column: an array of bool, int64, float64, or objects that are strings.

        Args:
            name: One of the names that were passed to `tokenize` as `columns`, or to `with_column`.

        >>> import agnostic_data as ad
        >>> ad.tokenize([{"text": "hi", "stars": 4}], "bytes", columns=["stars"]).column("stars").tolist()
        [4]
        """
        known = self._documents.info.column_types
        if not isinstance(name, str) or name not in known:
            others = f"It has {listing(known)}.{suggest(name, known)} " if known else ""
            what = "tokenize each of the joined corpora" if len(self._documents.lineages) > 1 else "tokenize"
            raise DataError(
                f"This corpus has no column {name!r}. {others}To keep it, {what} with {advise(f'columns={[name]}')}."
            )
        return self._documents.column(name, np.arange(len(self)))

    def in_files(self, pattern: Location | Iterable[Location]) -> np.ndarray:
        """Whether each document came from one of these files, as a mask for `select`. No token is read.

        Args:
            pattern: A file's path, the end of one, a glob such as "code/shard-00[3-5].*", or a list of those. Each
                must match some file that the corpus was made from.

        >>> import agnostic_data as ad
        >>> ad.tokenize([{"text": "hi"}], "bytes").in_files("<records>").tolist()
        [True]
        """
        given = pattern if isinstance(pattern, Iterable) and not isinstance(pattern, str) else [pattern]
        return in_files(self._documents, [check_location("pattern", one) for one in given])

    def with_column(self, name: str, values: Any) -> "Corpus":
        """A view with a value for each document, such as a reference log-probability. Serve it with ``extras=``.

        Args:
            name: The column's name. It replaces any column that has this name.
            values: A number, a boolean or a string for each document, or the path of a `.npy` file of them.
                Preferences may have one for each pair, which both sides then share.

        >>> Corpus.from_tokens([[1], [2]]).with_column("reward", [0.5, 2]).select([1]).column("reward").tolist()
        [2.0]
        """
        return Corpus(WithColumn(self._documents, name, values))

    def with_token_column(self, name: str, array: Any) -> "Corpus":
        """A view with a value for each token, such as a teacher's log-probabilities. Serve it with ``extras=``.

        Args:
            name: The column's name. It replaces any column that has this name. "loss_weights" weighs the loss, and
                "label" or "labels" gives ``format="classification"`` a label for each token.
            array: ``[places]`` or ``[places, k]``, or the path of a `.npy` file. There are
                ``corpus.num_tokens + len(corpus)`` places: each document's tokens, and then one for its EOS. The extra
                `target_index` counts them. The array is not copied, and a memory map is read only as batches need it.

        >>> import agnostic_data as ad
        >>> corpus = Corpus.from_tokens([[5, 6, 7]], eos=2).with_token_column("score", [50, 60, 70, 20])
        >>> batch = ad.Batches(ad.pad(corpus, 5), 1, extras=["score"])[0]
        >>> batch["targets"].tolist(), batch["score"].tolist()
        ([[6, 7, 2, 2, 2]], [[60, 70, 20, 0, 0]])
        """
        return Corpus(WithTokenColumn(self._documents, name, array))

    def chunk(self, size: int) -> "Corpus":
        """A view in which each document is cut into shorter documents. No token is copied.

        Args:
            size: The number of tokens in a chunk. A document's last chunk may have fewer.

        >>> [ids.tolist() for ids in Corpus.from_tokens([[1, 2, 3], [4]]).chunk(2)]
        [[1, 2], [3], [4]]
        """
        if self._documents.info.corpus_type.kind != "text":
            raise DataError(
                "Chunks would part responses from their prompts. Don't chunk this corpus: a layout's "
                f"{advise('overflow=')} says what becomes of long documents."
            )
        return Corpus(Chunks(self._documents, check_int("size", size, 1, sys.maxsize)))

    def prompts(self) -> "Corpus":
        """A view with the prompt of each learned reply, for ``format="generation"``. No token is copied.

        A prompt is all the ids before its reply, and has that reply's origin and columns. Chats and pairs give one for
        each learned reply, and preferences one for each chosen reply. The view can't be saved, so save this corpus.

        >>> [ids.tolist() for ids in Corpus.from_tokens([[7, 8], [9]], conditions=[[5], [5, 6]]).prompts()]
        [[5], [5, 6]]
        """
        return Corpus(prompts_of(self._documents))

    def reference(self, document: int) -> np.ndarray:
        """The ids of the reply that follows one of `prompts`, as int32. A chat's reply has its end-of-turn token.

        Args:
            document: The prompt's index in this corpus, as in ``batch["document"]``. -1 is refused, since it marks
                filler in a batch.

        >>> Corpus.from_tokens([[7, 8]], conditions=[[5]]).prompts().reference(0).tolist()
        [7, 8]
        """
        return reference_of(self._documents, self._number(document)).astype(np.int32)

    def select(self, documents: Any) -> "Corpus":
        """A view of some of the documents. No token is copied.

        The two sides of a preference stay together. The index of either side selects both, and a mask drops the
        preference unless it keeps both.

        Args:
            documents: Indices, in any order and with any repeats. Or a mask with a boolean for each document.

        >>> corpus = Corpus.from_tokens([[1], [2, 3], [4]])
        >>> [ids.tolist() for ids in corpus.select([2, 0, 2])], len(corpus.select(corpus.lengths > 1))
        ([[4], [1], [4]], 1)
        """
        view = Selection(self._documents, selected(self._documents, documents), "select")
        if len(self) and not view.has_tokens():
            raise DataError(
                f"This selection has no tokens: it takes {view.num_documents:,} of {counted(len(self), 'document')}. "
                "A corpus can't be empty, so select more, or do without this one."
            )
        return Corpus(view)

    def unique(self) -> "Corpus":
        """A view that keeps the first of each set of equal documents. `stats` counts the others.

        Documents are equal if their ids, conditions and learned spans are. Preferences are equal if both sides are.
        Every token is read, and none is copied.

        >>> [ids.tolist() for ids in Corpus.from_tokens([[1, 2], [3], [1, 2]]).unique()]
        [[1, 2], [3]]
        """
        return Corpus(without_repeats(self._documents))

    def shuffle(self, seed: int = 0) -> "Corpus":
        """A view with the documents in a random order. No token is copied, and a preference's sides stay together.

        Args:
            seed: Decides the order, which is the same on every machine.

        >>> [ids.tolist() for ids in Corpus.from_tokens([[1], [2], [3], [4]]).shuffle(seed=1)]
        [[4], [2], [1], [3]]
        """
        return Corpus(Shuffled(self._documents, check_int("seed", seed, 0)))

    def split(self, shares: Mapping[str, float], *, seed: int = 0, by: str | None = None) -> dict[str, "Corpus"]:
        """Divide the corpus into named views, such as for training and validation. No token is copied.

        A hash of each record's number decides which view gets it, so appending data moves no earlier record. The
        documents of one record, such as the two sides of a preference, stay together. If a record has several chunks,
        or several members of a `concat` hold it, you must pass `by`.

        Args:
            shares: Each view's name and share. Shares need not add up to 1, and they are met on average, not exactly.
            seed: Another seed gives another division.
            by: What stays in one view. With "record", all the chunks and copies of a record do. With "chunk", each is
                placed by itself, so that you can split one long file. With "content", a hash of the ids decides, so
                equal documents stay together, as do those of a record. "chunk_content" keeps only equal documents
                together. With a column's name, documents that have the same value stay together.

        >>> views = Corpus.from_tokens([[1]] * 1000).split({"train": 0.9, "validation": 0.1})
        >>> len(views["train"]), len(views["validation"])
        (887, 113)
        """
        return {name: Corpus(view) for name, view in split(self._documents, shares, seed, by).items()}

    def save(self, path: Location, *, records: bool = False) -> None:
        """Write the corpus as a store, which `open_corpus` opens.

        The store has the same documents, origins, splits and batches as this corpus, and takes the same saved states.

        Args:
            path: An empty or new folder, or the URL of one.
            records: Whether to save a copy of a source that was in memory, so that `record` works on the store. The
                copy has every record as it was given, even those that `filters`, `map` or a view changed or left out.

        >>> import tempfile
        >>> import agnostic_data as ad
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Corpus.from_tokens([[1, 2], [3], [4]])[1:].save(folder)
        ...     [ids.tolist() for ids in ad.open_corpus(folder)]
        [[3], [4]]
        """
        check_choice("records", records, (True, False))
        save(self._documents, Folder(absolute(path)), records)

    def export(
        self,
        prefix: Location,
        format: Literal["megatron", "llm.c"],
        *,
        eos: bool = True,
        dtype: Literal["uint16", "uint32"] | None = None,
        drop_masks: bool = False,
    ) -> list[str]:
        """Write another tool's token files, and return their paths. No file is ever overwritten.

        Args:
            prefix: The path of the files, without a suffix.
            format: "megatron" writes a `.bin` and an `.idx`. "llm.c" writes a `.bin`, or several for a large corpus.
            eos: Whether to put the corpus's EOS after each document (Megatron) or before it (llm.c). None is added
                if the corpus has no EOS, or if a chat template has already put in the special tokens.
            dtype: The type of the ids in the files. By default, it is chosen by the size of the vocabulary.
                Megatron has no uint32, so it gets int32 instead.
            drop_masks: These files can't say which tokens are learned. Pass True to export pairs, chats or preferences
                all the same, so that their prompts and rejected answers become plain text.

        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     paths = Corpus.from_tokens([[5, 6], [7]], eos=2).export(f"{folder}/train", "megatron")
        >>> [os.path.basename(path) for path in paths]
        ['train.bin', 'train.idx']
        """
        check_choice("format", format, ("megatron", "llm.c"))
        check_choice("eos", eos, (True, False))
        check_choice("dtype", dtype, (None, "uint16", "uint32"))
        check_choice("drop_masks", drop_masks, (True, False))
        if not drop_masks:
            check_all_is_learned(self._documents, format)
        separator = self.special.eos if eos and not self._documents.info.corpus_type.templated else None
        return export(self._documents, absolute(prefix).removesuffix(".bin"), format, separator, dtype)


def documents_of(corpus: Corpus) -> Documents:
    """The core's object behind a corpus."""
    return corpus._documents


def decoded(info: CorpusInfo, ids: Any) -> str:
    """What `decode` returns, for a corpus or a stream."""
    if (tokenizer := info.tokenizer) is None:
        raise DataError("This corpus was made from ids and has no tokenizer. Decode with your own.")
    if getattr(ids, "ndim", 1) > 1:
        raise DataError(f"decode takes one row of ids, but their shape is {list(ids.shape)}. Pass a row: ids[0].")
    try:
        checked = checked_ids(ids.tolist() if hasattr(ids, "tolist") else ids, "what is to be decoded", IGNORED)
    except RecordError as error:
        raise DataError(f"decode: {marked(error)}") from None
    if (size := info.vocabulary.size) is not None and checked.max(initial=0) >= size:
        raise DataError(f"decode: the tokenizer has {size:,} ids, so not {checked.max()}. Leave it out.")
    return tokenizer.decode(checked.tolist())
