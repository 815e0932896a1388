"""The keys of a config that make views of a corpus, in the order in which they apply, or that make a stream."""

from typing import Any

import numpy as np

from agnostic_data.api.corpus import Corpus, documents_of
from agnostic_data.build.filters import COMPARISONS
from agnostic_data.errors import DataError, counted

COLUMN_KEYS = ("with_column", "with_token_column")  # Each maps names to .npy files, which describe the finished view.
VIEW_KEYS = ("select", "unique", "chunk", "splits", "split_by", "split_seed", "prompts", "shuffle", *COLUMN_KEYS)
CONDITIONS = ("min_length", "max_length", "where")  # The keys of `select` that validation keeps for its own data.
FILE_KEYS = ("in_files", "not_in_files")  # Conditions too, but on files that only the training data has.
MEMBERSHIPS = ("in", "not in")


STREAM_KEYS = ("seed", "era_bytes", "max_cache_bytes")  # The arguments that `stream` has and `tokenize` lacks.

# The keys that need the whole corpus, and the advice for each when it is used with a stream.
_INSTEAD = {
    "concat": "Give source: a list of all the files",
    "select": "Choose records with filters: or map:",
    "unique": "Remove the duplicates from the files",
    "chunk": "Take chunk out, and let the layout split long documents",
    "splits": "Hold out files of their own with validation: {source: ...}",
    "prompts": "Read the prompts with schema: prompt",
    "shuffle": "Take shuffle out, since a stream is shuffled already",
    "with_column": "Put the values in the records, and name them under columns:",
    "with_token_column": "Put the values in the records, and name them under token_columns:",
}


def stream_options(settings: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments under a source's `stream`, or None if it is tokenized whole."""
    given = settings.get("stream", False)
    if given is False:
        return None
    return {} if given is True else given


def check_streamable(name: str, settings: dict[str, Any]) -> None:
    """Refuse the keys that a stream can't obey. `name` is what errors call the config."""
    if "corpus" in settings:
        raise DataError(f"{name}: a corpus has its tokens already, so it can't be a stream. Take stream out.")
    for key, remedy in _INSTEAD.items():
        value = settings.get(key)
        if value is not None and value is not False and value != {}:
            raise DataError(
                f"{name}: {key} needs the whole corpus, which a stream never has. {remedy}. "
                "Or set stream to false, to tokenize it all first."
            )


def shaped(corpus: Corpus, settings: dict[str, Any], split: str) -> Corpus:
    """The view that the settings describe. `prompts` and `shuffle` come last, so they move nothing to another split."""
    if settings.get("select"):
        corpus = _selected(corpus, settings["select"])
    if settings.get("unique"):
        corpus = corpus.unique()
    if settings.get("chunk") is not None:
        corpus = corpus.chunk(settings["chunk"])
    if settings.get("splits"):
        options = {name: settings[key] for name in ("by", "seed") if settings.get(key := f"split_{name}") is not None}
        corpus = corpus.split(settings["splits"], **options)[split]
    if settings.get("prompts"):
        corpus = corpus.prompts()
    seed = settings.get("shuffle")
    if seed is not None and seed is not False:
        corpus = corpus.shuffle(0 if seed is True else seed)
    for key in COLUMN_KEYS:
        for name, path in settings.get(key, {}).items():
            corpus = getattr(corpus, key)(name, path)
    return corpus


def _selected(corpus: Corpus, select: dict[str, Any]) -> Corpus:
    """The conditions apply first, and a range counts the documents that pass."""
    if "indices" in select:
        if beyond := [index for index in select["indices"] if not -len(corpus) <= index < len(corpus)]:
            raise DataError(f"select has {beyond[0]:,}, but there are {counted(len(corpus), 'document')}. Take it out.")
        return corpus.select(select["indices"])
    if select.keys() & {*CONDITIONS, *FILE_KEYS}:
        corpus = corpus.select(_passing(corpus, select))
    if select.keys() & {"start", "stop", "step"}:
        documents = slice(select.get("start"), select.get("stop"), select.get("step"))
        if not range(len(corpus))[documents]:
            raise DataError(f"The range in select holds none of {counted(len(corpus), 'document')}. Widen it.")
        corpus = corpus[documents]
    return corpus


def _passing(corpus: Corpus, select: dict[str, Any]) -> np.ndarray:
    """Whether each document meets all the conditions. A preference does if both of its sides do."""
    passing = (select.get("min_length", 0) <= corpus.lengths) & (corpus.lengths <= select.get("max_length", np.inf))
    for name, comparison, value in select.get("where", ()):
        passing &= _compared(name, corpus.column(name), comparison, value)
    for key in select.keys() & FILE_KEYS:
        passing &= corpus.in_files(select[key]) == (key == "in_files")
    sides = documents_of(corpus).info.corpus_type.sides
    passing = passing.reshape(-1, sides).all(axis=1).repeat(sides)
    if not passing.any():
        raise DataError(f"The conditions in select keep none of {counted(len(corpus), 'document')}. Loosen them.")
    return passing


def _compared(name: str, column: np.ndarray, comparison: str, value: Any) -> np.ndarray:
    values = value if comparison in MEMBERSHIPS else [value]
    holds_text = column.dtype.kind not in "biuf"
    if wrong := [one for one in values if isinstance(one, str) != holds_text]:
        kind = "text, so put the value in quotes" if holds_text else "no text, so give a number, true or false"
        raise DataError(f"select compares the column {name!r} with {wrong[0]!r}. It holds {kind}.")
    if comparison in COMPARISONS:
        return np.asarray(COMPARISONS[comparison](column, value))
    found = np.zeros(len(column), bool)
    for one in values:
        found |= column == one
    return found if comparison == "in" else ~found
