"""What several reports say of a source: its size, its columns, and what was left out when it was tokenized."""

import numpy as np

from agnostic_data.errors import DataError
from agnostic_data.inspect.report import Amount, Bin, Contents, Sample, Tally
from agnostic_data.order.stream import Eras
from agnostic_data.sources.rereading import lines_before
from agnostic_data.store.documents import Documents
from agnostic_data.store.origins import NOT_A_RECORD, Origins

_TYPE_NAMES = {"b": "boolean", "i": "integer", "f": "float", "O": "text"}


def sample_of(data: Documents | Eras) -> tuple[Documents, Sample | None]:
    """A whole corpus, or a stream's first era that has documents."""
    if isinstance(data, Documents):
        return data, None
    for era in range(len(data)):
        if (documents := data.get(era)).num_documents:
            return documents, Sample(era, len(data))
    raise DataError(f"{data.files(0)[0]}: the stream has no documents. Check its source, filters and map.")


def contents_of(documents: Documents) -> Contents:
    columns = {name: _TYPE_NAMES[dtype.kind] for name, dtype in documents.info.column_types.items()}
    for name, dtype in documents.info.token_columns.items():
        columns[name] = f"{dtype.base}{list(dtype.shape) or ''} for each token"
    dropped = {tally.cause: tally.count for tally in tallies_of(documents) if tally.cause in ("filters", "map")}
    return Contents(documents.num_documents, documents.num_tokens, columns, dropped)


def tallies_of(documents: Documents) -> list[Tally]:
    """What was left out or handled when the stores were made."""
    tallies: dict[str, Tally] = {}
    for origins in documents.origins():
        for notice in origins.all_notices():
            if notice.topic not in tallies:
                noun = "line" if notice.topic == NOT_A_RECORD else "record"
                first = _place(origins, notice.file, notice.line)
                tallies[notice.topic] = Tally(notice.topic, 0, noun, first, notice.text)
            tally = tallies[notice.topic]
            tally.count += notice.num_records
            if notice.unit:
                tally.amount = Amount(notice.amount + (tally.amount.amount if tally.amount else 0), notice.unit)
    return list(tallies.values())


def _place(origins: Origins, file: int, line: int) -> str:
    first = next((origin for origin in origins.slices if origin.file == file), None)
    return f"{origins.files[file].label}:{line + (lines_before(origins.files[file], first.slice) if first else 0)}"


def histogram(lengths: np.ndarray) -> list[Bin]:
    """Each bin is twice as wide as the one before."""
    _, bit_lengths = np.frexp(lengths)
    counts = np.bincount(bit_lengths)
    bins = [(2**bits // 2, 2**bits - 1, int(count)) for bits, count in enumerate(counts)]
    return bins[int(bit_lengths.min()) :]
