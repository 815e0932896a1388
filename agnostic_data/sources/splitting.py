"""Split a stream of bytes into lines or at a marker, never holding much more than one record's limit in memory."""

from collections.abc import Iterable, Iterator


def split_lines(chunks: Iterable[bytes], limit: int) -> Iterator[bytes | None]:
    r"""Yield each line, without its LF.

    None stands for a line of more than `limit` bytes. It is yielded as soon as the limit is passed, so a caller that
    refuses it does not wait for the rest to be read.

    >>> list(split_lines([b"a\nb", b"c\nlong\n", b"d"], limit=3))
    [b'a', b'bc', None, b'd']
    """
    for joined in lines_in_bulk(chunks, limit):
        if joined is None:
            yield None
        else:
            yield from joined.split(b"\n")


def lines_in_bulk(chunks: Iterable[bytes], limit: int) -> Iterator[bytes | None]:
    """Like `split_lines`, but neighbouring lines may come as one, with the LFs still between them.

    This lets a caller parse many lines in one call.
    """
    held: list[bytes] = []  # What has been read since the last LF.
    held_bytes = 0
    discarding = False  # Whether the line being read is too large, and None was already yielded for it.
    for chunk in chunks:
        held.append(chunk)
        held_bytes += len(chunk)
        if b"\n" in chunk:
            finished, _, rest = b"".join(held).rpartition(b"\n")
            if held_bytes <= limit and not discarding:
                yield finished
            else:
                lines = finished.split(b"\n")
                for line in lines[1:] if discarding else lines:
                    yield None if len(line) > limit else line
            held = [rest]
            held_bytes = len(rest)
            discarding = False
        if held_bytes > limit:
            if not discarding:
                yield None
            held = []
            held_bytes = 0
            discarding = True
    if held_bytes and not discarding:
        yield b"".join(held)


def fragments(chunks: Iterable[bytes], marker: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yield what `bytes.split` would, a fragment at a time. Each comes with whether it is the last of its stretch.

    >>> list(fragments([b"a--bc-", b"-d"], b"--"))
    [(b'a', True), (b'bc', False), (b'', True), (b'd', True)]
    """
    rest = b""
    for chunk in chunks:
        *finished, rest = (rest + chunk).split(marker)
        for fragment in finished:
            yield fragment, True
        # The last few bytes are kept back, since they may be the start of a marker.
        if (safe := len(rest) - len(marker) + 1) > 0:
            yield rest[:safe], False
            rest = rest[safe:]
    yield rest, True
