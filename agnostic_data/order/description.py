"""What a saved state holds, written out by hand, and how two states differ in words.

torch.distributed.checkpoint makes a key of each entry of a nested dict. It loads only the keys that a fresh loader
has, and fails on any that the checkpoint lacks. So every state has the same nine keys, and its details are lists.
The names and the order of the fields here are frozen.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec

from agnostic_data.errors import DataError, advise, counted, listing
from agnostic_data.order.ramp import Cursor

STATE_VERSION = 2
_MOST_SAID = 6
DETECTED = ("format", "encoding", "delimiter", "header", "quotes")  # Each may be named, or left to be detected.
_LAYOUT_OPTIONS = {
    "blocks": ("stride", "isolate", "tail", "overlap", "reshuffle"),
    "pack": ("overflow", "window", "cut", "max_response", "protected"),
    "pad": ("overflow", "side", "train_on_padding", "cut", "max_response", "protected"),
}
_LAYOUT_DEFAULTS = {"overlap": "learn", "reshuffle": False, "cut": "end", "protected": 0}

Count = Annotated[int, msgspec.Meta(ge=0)]
Options = list[str]  # Each is "name=value". One that is unset is left out.
Note = str | int | float | bool | None


class Summary(msgspec.Struct, array_like=True):
    """What is kept of a stream's files, from which one can tell how they have changed."""

    num_files: int
    revision: str  # The commit on the hub, or "".
    marks: list[tuple[str, int | str]] = []  # By name, if the files are few.
    buckets: str = ""  # Hashes of the names and marks, if they are many.


class Anchor(msgspec.Struct, array_like=True):
    """Where one stream stands. It depends only on the position, and never on what has been built ahead."""

    epoch: Count  # The stream's own.
    turn: Count  # How many eras of that epoch are behind it.
    era: Count | None  # None after the epoch's last.
    first_row: Count
    content: str  # The era's fingerprint, or "" if none of its rows has been drawn.
    epoch_rows: Count | None  # None in the stream's first epoch.


class Stored(msgspec.Struct, array_like=True, tag="corpus"):
    name: str
    layout: Count  # An index into the state's layouts.
    fingerprint: str
    num_documents: Count
    parts: str  # With shuffle="local", a hash of where its parts end.


class Streamed(msgspec.Struct, array_like=True, tag="stream"):
    name: str
    layout: Count
    fingerprint: str  # Of its files.
    files: Summary
    options: Options
    slices: str  # A hash of how many slices each file has.
    anchor: Anchor | None = None


class Steps(msgspec.Struct, array_like=True):
    """What a state knows besides its data."""

    version: int  # Of the shuffle's algorithm.
    epoch_rows: Annotated[int, msgspec.Meta(ge=1)] | None = None
    # Each is a range of steps, and then the epoch and row at which its rows start, and those at which they stop.
    skip: list[tuple[Count, Count, Count, Count, Count, Count]] = []
    notes: list[tuple[str, Note]] = []


class Phases(msgspec.Struct, array_like=True):
    phases: list[tuple[Count, list[Count]]]  # Each first row, with a weight for each of the state's sources.
    options: Options


class State(msgspec.Struct):
    version: int
    epoch: Count
    rows: Count
    seed: int
    shuffle: Options
    order: Steps
    corpus: list[Stored | Streamed]
    layout: list[Options]
    mixture: Phases

    def __post_init__(self) -> None:
        if any(source.layout >= len(self.layout) for source in self.corpus):
            raise ValueError("A source has no layout")
        if any(len(weights) != len(self.corpus) for _, weights in self.mixture.phases):
            raise ValueError("A phase lacks a weight")

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.epoch, self.rows)

    def stream(self, name: str) -> Streamed | None:
        """The entry of the stream that has this name, if it has begun."""
        return next((one for one in self.corpus if one.name == name and isinstance(one, Streamed)), None)


def layout_options(description: str) -> Options:
    """A layout's `description`, with each option named."""
    described, _, own = description.partition(" with own ")
    name, length, encoded = described.split(" ", 2)
    *given, frame = msgspec.json.decode(encoded)
    values = [value for option in given for value in (option if isinstance(option, list) else [option])]
    named = zip(_LAYOUT_OPTIONS[name][: len(values)], values, strict=True)
    options = {key: value for key, value in named if value != _LAYOUT_DEFAULTS.get(key)}
    return written({"layout": name, "length": int(length), **options, **frame, "not added twice": own or None})


def written(options: dict[str, Any]) -> Options:
    return [f"{name}={value}" for name, value in options.items() if value is not None]


def _by_name(options: Sequence[str]) -> dict[str, str]:
    return {name: value for name, _, value in (option.partition("=") for option in options)}


def differences_of(saved: State, now: State) -> list[str]:
    """What differs between two states' data, each as a clause."""
    found = changed_options([f"seed={saved.seed}", *saved.shuffle], [f"seed={now.seed}", *now.shuffle])
    if saved.order.version != now.order.version:
        found.append(f"the shuffle's algorithm was version {saved.order.version} and is {now.order.version}")
    old, new = ({source.name: source for source in state.corpus} for state in (saved, now))
    if bool(saved.mixture.phases) != bool(now.mixture.phases):
        was, now_is = (f"a mixture of {listing(names, 5)}" if "" not in names else "no mixture" for names in (old, new))
        return [*found, f"the data was {was} and is {now_is}"]
    for name in filter(new.__contains__, old):
        owner = f" of the source {name!r}" if name else ""
        found += _changed_data(old[name], new[name], f"the source {name!r}" if name else "the corpus")
        found += changed_options(saved.layout[old[name].layout], now.layout[new[name].layout], owner, "the layout's ")
    found += _changed_phases(_shares(saved), _shares(now))
    return found + changed_options(saved.mixture.options, now.mixture.options, kind="the mixture's ")


def changed_options(saved: Sequence[str], now: Sequence[str], owner: str = "", kind: str = "") -> list[str]:
    """A clause for each option that differs. Where the layout or the schema itself does, its options go unsaid."""
    old, new = _by_name(saved), _by_name(now)
    names = [name for name in old | new if old.get(name) != new.get(name)]
    if whole := [name for name in names if name in ("layout", "schema")]:
        names, kind = whole, "the "
    return [f"{kind}{name}{owner} was {old.get(name, 'unset')} and is {new.get(name, 'unset')}" for name in names]


def _changed_data(old: Stored | Streamed, new: Stored | Streamed, called: str) -> list[str]:
    if isinstance(old, Stored) and isinstance(new, Stored):
        if old.num_documents != new.num_documents:
            return [f"{called} had {counted(old.num_documents, 'document')} and has {new.num_documents:,}"]
        if old.fingerprint != new.fingerprint:
            return [f"{called} has other tokens, from another text, order, tokenizer or schema"]
        is_recut = old.parts and new.parts and old.parts != new.parts
        return [f"{called} is stored in other parts, and {advise(shuffle='local')} goes by parts"] if is_recut else []
    if not isinstance(old, Streamed) or not isinstance(new, Streamed):
        return [
            f"{called} was a stream and is not" if isinstance(old, Streamed) else f"{called} was no stream and is one"
        ]
    owner = f" of {called}" if old.name else ""
    was, now = _by_name(old.options), _by_name(new.options)
    # These may name what was detected, or be an error's remedy. Loading checks that the era keeps its documents.
    free = {"on_error", *(name for name in DETECTED if name not in was or name not in now)}
    is_counted = old.anchor is not None and old.anchor.epoch > 0  # From then on, each epoch must have as many rows.
    if not (is_counted and "on_error" in was):
        free.add("max_record_bytes")
    if not (is_counted or "map" in was):
        free.add("map")
    if old.slices != new.slices and old.fingerprint == new.fingerprint:
        free = set()
    kept = [written({name: value for name, value in side.items() if name not in free}) for side in (was, now)]
    found = changed_options(kept[0], kept[1], owner, "the stream's ")
    if old.fingerprint != new.fingerprint:
        found.append(f"{called} has other files, or has them in another order")
    elif old.slices != new.slices and not found:
        found.append(f"{called} is cut into other slices")
    return found


def _shares(state: State) -> dict[int, dict[str, float]]:
    """Each phase's sources and their shares, by its first row."""
    return {
        row: {source.name: weight / total for source, weight in zip(state.corpus, weights, strict=True) if weight}
        for row, weights in state.mixture.phases
        if (total := sum(weights))
    }


def _changed_phases(old: dict[int, dict[str, float]], new: dict[int, dict[str, float]]) -> Iterator[str]:
    for row in sorted(old | new):
        if row not in old or row not in new:
            yield f"the mixture's phase at row {row:,} is {'gone' if row in old else 'new, and the run is past it'}"
            continue
        # Sources that came or went are first, since they change the share of every other.
        names = sorted(old[row] | new[row], key=lambda name: name in old[row] and name in new[row])
        for name in names:
            if (was := old[row].get(name, 0)) != (share := new[row].get(name, 0)):
                yield f"in the mixture's phase at row {row:,}, the share of {name!r} was {was:.6g} and is {share:.6g}"


def other_data(found: list[str], advice: str = "") -> DataError:
    """The error for a state whose data differs in these ways."""
    return DataError(
        f"This state was saved for other data: {'; '.join(_first_few(found))}. "
        f"Restore those settings, or start this data from its beginning, without the state.{advice}"
    )


def damaged(fault: object) -> DataError:
    return DataError(f"This state is damaged: {fault}. Pass the state as it was saved.")


def with_plain_numbers(value: Any) -> Any:
    """Some checkpointers give numbers back as numpy's."""
    try:
        return msgspec.to_builtins(dict(value), enc_hook=lambda number: number.tolist())
    except (AttributeError, TypeError) as error:
        raise damaged(error) from None


def _first_few(found: list[str]) -> list[str]:
    return found if len(found) <= _MOST_SAID else [*found[:_MOST_SAID], f"and {len(found) - _MOST_SAID:,} more"]
