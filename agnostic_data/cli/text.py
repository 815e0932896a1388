"""Show data as text. Nothing in it may act on a terminal."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from agnostic_data.tokenization.tokenizer import Tokenizer

# Control characters, line separators, and those that turn the direction of writing.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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
    return near(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def token_texts(ids: Iterable[int], tokenizer: Tokenizer | None) -> list[str]:
    """A character whose bytes are spread over several tokens is shown at the last of them."""
    if tokenizer is None:
        return [f" {token}" for token in ids]
    decoder, size = codecs.getincrementaldecoder("utf-8")("backslashreplace"), tokenizer.vocabulary.size
    texts = [decoder.decode(tokenizer.token_bytes(token) if token < (size or 0) else b"<%d>" % token) for token in ids]
    return [*texts[:-1], "".join(texts[-1:]) + decoder.decode(b"", final=True)] if texts else []


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], indent: str = "") -> None:
    """Numbers go to the right, and no cell is ever cut or wrapped."""
    table = [list(header), *map(list, rows)]
    cells = [[f"{cell:,}" if isinstance(cell, int) else visible(str(cell or "")) for cell in row] for row in table]
    for at, column in enumerate(zip(*table, strict=True)):
        width = max(len(row[at]) for row in cells)
        numeric = any(isinstance(cell, int) or str(cell).endswith("%") for cell in column[1:])
        for row in cells:
            row[at] = row[at].rjust(width) if numeric else row[at].ljust(width)
    for row in cells:
        print(indent + "  ".join(row).rstrip())


def in_units(num_bytes: int) -> str:
    power = min((len(str(num_bytes)) - 1) // 3, 4)
    return f"{num_bytes / 1000**power:.{power > 0:d}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
