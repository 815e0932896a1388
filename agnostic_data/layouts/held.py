"""Find the documents that already hold their BOS or EOS, so that a layout adds no second one."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from agnostic_data.layouts.cache import PlanArrays, planned, windows
from agnostic_data.layouts.frame import HOLDS_BOS, HOLDS_EOS, Frame
from agnostic_data.ragged import ranges
from agnostic_data.store.documents import SMALL, Documents

_FEW_TOKENS = 1 << 26
_NUM_RUNS, _RUN_LENGTH = 64, 64  # A sample is runs of neighbours, so that few pages are read.
_WORTH_CACHING = 1 << 16  # With more documents, looking at them takes longer than caching what was found.
_AT_ONCE = 1 << 14  # Arrays for so many documents stay in the processor's cache.
_Read = Callable[[np.ndarray], np.ndarray]


class Held(NamedTuple):
    """Which documents hold a special token that the layout would otherwise add."""

    flags: np.ndarray | None = None  # [documents]: `HOLDS_BOS` and `HOLDS_EOS`. None if no document holds either.
    roles: str = ""  # Those that some document holds, as in " bos eos". Saved state has this text.


def find_held(documents: Documents, frame: Frame, joined: bool) -> Held:
    """Look at the documents' first and last tokens. A large corpus is read through only if a sample finds some.

    `joined` says that each document runs on into the next.
    """
    if not ((frame.auto_bos or frame.auto_eos) and documents.num_tokens):
        return Held()

    def probe() -> Iterator[PlanArrays]:
        for numbers in _probed(documents):
            yield PlanArrays({}, Counter(found=int(_flags(documents, frame, numbers, joined, documents.peek).any())))

    def read_checked(addresses: np.ndarray) -> np.ndarray:
        """Flags that shape rows must not come from a damaged file."""
        size = len(addresses)
        return documents.gather(addresses, np.ones_like(addresses), np.arange(size), size, scattered=True)

    def scan() -> Iterator[PlanArrays]:
        for numbers, _ in windows(documents):
            with_next = np.arange(numbers[0], min(numbers[-1] + 2, documents.num_documents))
            flags = _flags(documents, frame, with_next, joined, read_checked)[: len(numbers)]
            counts = Counter(bos=int((flags & HOLDS_BOS).any()), eos=int((flags & HOLDS_EOS).any()))
            yield PlanArrays({"flags": flags}, counts)

    name = f"{frame.bos} {frame.eos} {frame.auto_bos} {frame.auto_eos} {joined}"
    if not planned(documents, f"any held {name} {documents.remote}", probe, _WORTH_CACHING).counts["found"]:
        return Held()
    arrays, counts = planned(documents, f"held {name}", scan)
    return Held(arrays["flags"], "".join(f" {role}" for role in ("bos", "eos") if counts[role]))


def _probed(documents: Documents) -> Iterator[np.ndarray]:
    """The documents that decide whether any hold a special token, some at a time."""
    count = documents.num_documents
    if documents.remote:  # To look at a document downloads its whole part.
        numbers = np.arange(min(count, _RUN_LENGTH))
        parts = documents.base.part_starts().searchsorted(documents.roots(numbers), "right")
        yield numbers[parts == parts[:1]]
    elif count <= SMALL or documents.num_tokens <= _FEW_TOKENS:
        # Each stretch ends with the next one's first document, whose separator may close the one before.
        yield from (np.arange(start, min(start + _AT_ONCE + 1, count)) for start in range(0, count, _AT_ONCE))
    else:  # Each part's start is included, since a small source may have been joined to a large one.
        starts = np.union1d(np.linspace(0, count, _NUM_RUNS, dtype=np.int64), documents.part_starts())
        yield ranges(np.minimum(starts, count - _RUN_LENGTH), np.full_like(starts, _RUN_LENGTH))


def _flags(documents: Documents, frame: Frame, numbers: np.ndarray, joined: bool, read: _Read) -> np.ndarray:
    """Each document's `HOLDS_BOS` and `HOLDS_EOS`. `read` gives the tokens at some addresses."""

    def are(token: int | None, addresses: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Whether each address is `wanted`, and has this token."""
        found = wanted.copy()
        found[wanted] = read(addresses[wanted]) == token
        return found

    addresses, lengths = documents.locate(numbers)
    holds_bos = holds_eos = np.zeros(len(numbers), bool)
    if frame.auto_bos:
        holds_bos = are(frame.bos, addresses, lengths > 0)
    if frame.auto_eos:
        # One token can't be both BOS and EOS, and an EOS in a condition doesn't close the response.
        masks = documents.masks(numbers)
        num_before = holds_bos if masks is None else np.maximum(masks.conditions, holds_bos)
        holds_eos = are(frame.eos, addresses + lengths - 1, lengths > num_before)
        if joined and frame.bos is None and masks is None:
            # Some tools put the separator before each document. It then serves as the EOS of the one before.
            opens = are(frame.eos, addresses, lengths > 0)
            holds_eos[:-1] |= opens[1:] & (np.diff(numbers) == 1) & (lengths[:-1] > 0)
    return holds_bos * HOLDS_BOS + holds_eos * HOLDS_EOS
