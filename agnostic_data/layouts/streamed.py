"""The rows of a stream: one layout, applied to each era when it is needed."""

import weakref
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import asdict

from agnostic_data.errors import DataError, counted, warn
from agnostic_data.layouts.held import Held
from agnostic_data.layouts.layout import Layout, Stats
from agnostic_data.layouts.rows import Rows
from agnostic_data.streaming.stream import Stream, needs_whole_corpus

_COUNTS = [name for name in Stats.__struct_fields__ if name.startswith(("tokens", "documents"))]
_FACTS_VERSION = 2  # Raise it if a layout comes to give another number of rows, since each era's is cached.


class UnknownLengthError(DataError, TypeError):
    """What `len` raises for a stream's rows and batches. As a TypeError, it tells libraries that there is none."""


class EraFacts(NamedTuple):
    """What is kept of an era after its tokens are evicted."""

    num_rows: int
    content: str  # Its layout's `content`.


class StreamRows(Rows):
    """The `Rows` of a stream. `_layout` has the options that all eras share, but not their documents or counts."""

    def __init__(self, stream: Stream, prototype: Layout, by_default: bool) -> None:
        super().__init__(prototype, by_default)
        self._stream = stream
        vars(prototype).update(table=stream._eras.prototype, num_rows=0, stats=Stats(), held=Held())  # TRANSITION
        frame = prototype.frame
        self._key = f"rows {_FACTS_VERSION} {prototype.description} {frame.auto_bos} {frame.auto_eos}"
        self._facts: dict[int, EraFacts] = {}
        self._warns = by_default  # Only the first era with a loss warns.
        self._in_use: weakref.WeakValueDictionary[int, Layout] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        learned = {"_facts": self._facts.copy(), "_warns": self._warns}
        return type(self), (self._stream, self._layout, self._by_default), learned

    def __len__(self) -> NoReturn:
        raise UnknownLengthError(needs_whole_corpus("len(rows)"))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        eras = counted(len(self._stream._eras), "era")
        return f"Rows({self._layout.name}: rows of {self.length:,}, from a stream of {eras})"

    @property
    def corpus(self) -> Any:
        """The stream that the rows are made of."""
        return self._stream

    @property
    def stats(self) -> Stats:
        """Running totals over the eras that have been laid out with this cache, by any process. Each counts once."""
        kept = (self._stream._keeper.recall(era, f"stats {self._key}") for era in range(len(self._stream._eras)))
        eras = list(filter(None, kept))
        counts = {name: sum(era[name] for era in eras) for name in _COUNTS}
        fill = sum(era["fill"] * era["num_rows"] for era in eras) / (sum(era["num_rows"] for era in eras) or 1)
        most = max((era["max_segments"] for era in eras if era["max_segments"] is not None), default=None)
        return Stats(fill, **counts, max_segments=most)

    def _known_facts(self, era: int) -> EraFacts | None:
        """An era's facts, if some process has laid it out before."""
        if era not in self._facts and (kept := self._stream._keeper.recall(era, self._key)):
            self._facts[era] = EraFacts(**kept)
        return self._facts.get(era)

    def _layout_of(self, era: int) -> Layout:
        """An era's layout, which keeps the era from eviction. This waits until the era is built."""
        if (layout := self._in_use.get(era)) is not None:
            return layout
        layout = self._layout.plan(self._stream._keeper.get(era))
        layout.era, layout.num_eras = era, len(self._stream._eras)
        self._learn(era, EraFacts(layout.num_rows, layout.content))
        self._stream._keeper.remember(era, f"stats {self._key}", {**asdict(layout.stats), "num_rows": layout.num_rows})
        if self._warns and (loss := layout.describe_loss()):
            self._warns = False
            warn(f"In era {era} of the stream, {loss} rows.stats has the running totals.")
        self._in_use[era] = layout
        return layout

    def _learn(self, era: int, facts: EraFacts) -> None:
        """Keep an era's facts. It is an error if they have changed, since steps were counted from the earlier ones."""
        relied_on = self._facts.get(era, facts)
        self._stream._keeper.remember(era, self._key, facts._asdict())
        if relied_on != facts:
            raise DataError(
                f"{self._files_of(era)}: the stream's era {era} has other documents than when it was first read. "
                "Restore the source, or call ad.stream again and start without a saved state."
            )
        self._facts[era] = facts

    def _files_of(self, era: int) -> str:
        return ", ".join(self._stream._eras.files(era))
