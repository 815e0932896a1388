"""Take a sample of a stream, for commands that describe data and can't read all of it."""

from agnostic_data.api.corpus import Corpus
from agnostic_data.api.stream import Stream
from agnostic_data.errors import DataError, counted


def sample_of(data: Corpus | Stream) -> tuple[Corpus, dict[str, int]]:
    """A whole corpus, or a stream's first era that has documents. For a stream, also its `era` and how many `eras`."""
    if isinstance(data, Corpus):
        return data, {}
    for era in range(len(data._eras)):
        if len(corpus := Corpus(data._keeper.get(era))):
            return corpus, {"era": era, "eras": len(data._eras)}
    raise DataError(f"{data._eras.files(0)[0]}: the stream has no documents. Check its source, filters and map.")


def locate_document(data: Corpus | Stream, number: int) -> tuple[Corpus, int, int]:
    """The corpus or the era that holds a document, its index there, and `number` as counted from the start.

    A stream deals its numbers to its eras in turn, as `Layout.document_numbers` has it. Only the one era is built.
    If there is no such document, an `IndexError` says what the data has.
    """
    if isinstance(data, Corpus):
        if not -len(data) <= number < len(data):
            raise IndexError(f"has {counted(len(data), 'document')}")
        return data, number % len(data), number % len(data)
    if number < 0:
        raise IndexError("is a stream, whose end is not known")
    sides = data._eras.prototype.parts.corpus_type.sides
    record, era = divmod(number // sides, len(data._eras))
    corpus, index = Corpus(data._keeper.get(era)), record * sides + number % sides
    if index >= len(corpus):
        raise IndexError(f"would have it in era {era:,}, which has only {counted(len(corpus), 'document')}")
    return corpus, index, number
