"""Held-out data: a layout that scores all of it, and where it meets the training data."""

import os
import tempfile
from typing import Any

import numpy as np

from agnostic_data.api.corpus import Corpus, documents_of
from agnostic_data.sources.finding import find_files
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import cache_locations
from agnostic_data.store.tokenized import CorpusType

_NUM_COMPARED = 8  # How many of the records that two corpora seem to share have their tokens compared.
# The formats in which the caps on a document are part of the task, or set the shape of a batch.
_CAPPED_FORMATS = ("classification", "generation", "encoder_decoder", "conditional", "conditional_flat")


def scoring_layout(layout: dict[str, Any], is_own: bool, data: CorpusType, format: str | None) -> dict[str, Any]:
    """The layout that scores each held-out token once, as far as its length allows.

    `is_own` says that it was written for held-out data. Then its keys stand, and only the defaults change.
    """
    changes: dict[str, Any] = {}
    if layout["kind"] == "blocks":
        changes["tail"] = "pad"
        if (stride := layout.get("stride") or layout["length"]) != layout["length"]:
            changes |= {"overlap": "context"} if stride < layout["length"] else {"stride": layout["length"]}
    elif format not in _CAPPED_FORMATS and data.kind != "prompt" and data.sides == 1:
        changes["max_response"] = None
        if layout.get("overflow") in ("drop", "truncate"):  # A response is never split from its prompt.
            changes["overflow"] = "split" if data.kind == "text" else "truncate"
    chosen = changes | layout if is_own else layout | changes
    return {key: value for key, value in chosen.items() if key != "reshuffle"}  # It would depend on the run's seed.


def source_files(source: dict[str, Any], download: bool) -> list[str]:
    """The files that `tokenize` or `stream` would read with these settings."""
    with tempfile.TemporaryDirectory() as scratch:
        files = find_files(
            source["source"],
            source.get("split"),
            source.get("subset"),
            source.get("limit"),
            ReadOptions(format=source.get("format")),
            Folder(scratch),
            cache_locations(source.get("cache_dir")),
            revision=source.get("revision"),
            storage_options=source.get("storage_options"),
            download=download,
        )
    return [file.label for file in files]


def same_file(name: str) -> str:
    """One name for all the links to a file."""
    return os.path.realpath(name) if os.path.isabs(name) else name


def shared_record(training: Corpus, held_out: Corpus) -> str | None:
    """The file and line of a record that gives both corpora the same document, if there is one."""
    held = {same_file(name): found for name, *found in documents_of(held_out).records_by_file()}
    for name, documents, records in documents_of(training).records_by_file():
        if same_file(name) not in held:
            continue
        held_documents, held_records = held[same_file(name)]
        # A path may have held other text when a store was made from it, so the tokens decide.
        for record in np.intersect1d(records, held_records)[:_NUM_COMPARED]:
            theirs = {tuple(held_out[index].tolist()) for index in held_documents[held_records == record]}
            for index in documents[records == record]:
                if tuple(training[index].tolist()) in theirs:
                    return str(training.origin(index))
    return None
