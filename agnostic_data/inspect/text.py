"""Show data as plain text, so that control characters in it can't act on the terminal."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len

from agnostic_data.store.info import CorpusInfo

# Control characters, line separators, those that turn the direction of writing, and those that take no room.
# The two joiners, U+200C and U+200D, stay as they are, because Persian words and many emoji are spelled with them.
_ACTIVE = re.compile(
    "[\x00-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff"
    "\ufff9-\ufffb\U000e0000-\U000e007f]"
)


def visible(text: str) -> str:
    r"""Spell out whatever is not plainly printable.

    >>> print(visible("a\n\x1b[31m"))
    a\n\x1b[31m
    """
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def near(location: Any) -> str:
    """A path or an origin, relative to the working folder if it is inside it."""
    return str(location).removeprefix(os.path.join(os.getcwd(), ""))


def setting(value: Any) -> str:
    """A config's value on one line."""
    return near(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=name_of)


def name_of(value: Any) -> str:
    """What stands for a value that JSON can't hold, such as the function of `map`."""
    return getattr(value, "__name__", None) or str(value)


def token_texts(ids: Iterable[int], info: CorpusInfo) -> list[str]:
    """The text of each token. A character whose bytes are spread over several tokens is shown at the last of them."""
    if (tokenizer := info.tokenizer) is None:
        return [f" {token}" for token in ids]
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    vocab_size = info.vocabulary.size or 0
    pieces = (tokenizer.token_bytes(token) if 0 <= token < vocab_size else b"<%d>" % token for token in ids)
    texts = list(map(decoder.decode, pieces))
    if texts:  # The ids may end in the middle of a character.
        texts[-1] += decoder.decode(b"", final=True)
    return texts


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], indent: str = "") -> None:
    print(*table_lines(header, rows, indent), sep="\n")


def table_lines(header: Sequence[str], rows: Iterable[Sequence[Any]], indent: str = "") -> list[str]:
    """A table with its numbers to the right. No cell is cut or wrapped, however narrow the terminal."""
    columns = []
    for cells in zip(header, *rows, strict=True):
        is_numeric = any(isinstance(cell, int | float) or str(cell).endswith("%") for cell in cells[1:])
        shown = (f"{cell:,.3f}" if isinstance(cell, float) else cell for cell in cells)
        texts = [f"{cell:,}" if isinstance(cell, int) else visible(str(cell or "")) for cell in shown]
        width = max(map(cell_len, texts))
        gaps = {text: " " * (width - cell_len(text)) for text in texts}
        columns.append([gaps[text] + text if is_numeric else text + gaps[text] for text in texts])
    return [indent + "  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def in_units(num_bytes: int) -> str:
    """A size in the largest unit that it fills.

    >>> in_units(999), in_units(1_250_000_000)
    ('999 B', '1.2 GB')
    """
    units = ("B", "kB", "MB", "GB", "TB")
    power = min((len(str(num_bytes)) - 1) // 3, len(units) - 1)
    decimals = 1 if power else 0
    return f"{num_bytes / 1000**power:.{decimals}f} {units[power]}"
