"""The stream, as users see it."""

from typing import Any, NoReturn

from agnostic_data.api.corpus import Corpus, decoded
from agnostic_data.errors import DataError, counted
from agnostic_data.order.source import needs_whole_corpus
from agnostic_data.order.stream import Eras
from agnostic_data.store.origins import Skipped
from agnostic_data.store.tokenized import Special


class _NoSuchAttributeError(DataError, AttributeError):
    """`hasattr` takes this for a no."""


class _NoSuchOperationError(DataError, TypeError):
    """Code that tries `len` or `iter` on whatever it is given takes this for a no."""


class Stream:
    """A source that is tokenized an era at a time. Get one from `stream`, and pass it to `blocks`, `pack` or `pad`."""

    def __init__(self, eras: Eras) -> None:
        self._eras = eras

    def __repr__(self) -> str:
        return f"Stream({counted(len(self._eras), 'era')})"

    @property
    def special(self) -> Special:
        """The ids `bos`, `eos`, `pad`, `unk` and `mask`. Each is None if the tokenizer has no such token."""
        return self._eras.info.vocabulary.special

    @property
    def vocab_size(self) -> int | None:
        """One more than the largest id, added tokens included. None if there is no tokenizer."""
        return self._eras.info.vocabulary.size

    @property
    def skipped(self) -> list[Skipped]:
        """The `path`, `line` and `reason` of each record that ``on_error="skip"`` has left out so far.

        It covers each era that has been read with this cache, by any process, and lists a record once.
        """
        return self._eras.skipped()

    def decode(self, ids: Any) -> str:
        """The text of some ids, special tokens included. It passes over -100.

        Args:
            ids: A flat list of token ids, or a numpy, torch or JAX array of them.
        """
        return decoded(self._eras.info, ids)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise self._refusal("len()")

    def __getitem__(self, document: Any) -> NoReturn:
        raise self._refusal("Indexing")

    def __iter__(self) -> NoReturn:
        raise self._refusal("Iterating over documents")

    def _refusal(self, what: str) -> DataError:
        return _NoSuchOperationError(needs_whole_corpus(what))

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(Corpus, name):
            raise _NoSuchAttributeError(needs_whole_corpus(f"`{name}`"))
        raise AttributeError(f"'Stream' object has no attribute {name!r}")


def eras_of(stream: Stream) -> Eras:
    """The eras that a stream stands for."""
    return stream._eras
