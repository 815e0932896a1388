"""Take a URL apart, so that its path can change while all else stays as the user wrote it."""

import re
from typing import NamedTuple

_WEB = ("http://", "https://")
# Off the web "?" is also a wildcard, so there it starts a query only in the form ?key=value.
_QUERY = re.compile(r"\?[\w.-]+=[^*]*\Z")


class Url(NamedTuple):
    """The parts of an fsspec URL, which give it back when they are joined.

    >>> Url.parse("simplecache::zip://a/b.jsonl::s3://bucket/c.zip")
    Url(wrappers='simplecache::', address='zip://a/b.jsonl', query='', container='::s3://bucket/c.zip')
    """

    wrappers: str  # File systems that pass the path on, such as a cache.
    address: str  # The protocol, any account or host, and the path.
    query: str
    container: str  # The archive that the path leads into.

    @classmethod
    def parse(cls, url: str) -> "Url":
        wrappers, mark, _ = url.partition("://")[0].rpartition("::")
        address, link, container = url[len(wrappers + mark) :].partition("::")
        query = re.search(r"\?.*", address) if address.startswith(_WEB) else _QUERY.search(address)
        end = query.start() if query else len(address)
        return cls(wrappers + mark, address[:end], address[end:], link + container)

    def __str__(self) -> str:
        return "".join(self)

    @property
    def is_on_the_web(self) -> bool:
        return self.address.startswith(_WEB)

    @property
    def archive(self) -> tuple[str, str] | None:
        """The kind and the location of the zip or tar archive that the path leads into, if it does."""
        is_inside = self.container and not self.wrappers and self.address.startswith(("zip://", "tar://"))
        return (self.address[:3], self.container.removeprefix("::")) if is_inside else None

    def at(self, address: str) -> str:
        """This URL with another address. A slash at its end is dropped, unless it is the protocol's."""
        protocol, mark, path = address.partition("://")
        return str(self._replace(address=protocol + mark + path.rstrip("/")))

    def child(self, name: str) -> str:
        return self.at(self.address + name if self.address.endswith("://") else f"{self.address}/{name}")
