"""The parts of a URL, and the secrets that go with it: its `storage_options`, and its own password and signature.

Secrets are kept here, beside the locations and never in them, so that no store, cache key or state can hold one.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from agnostic_data.errors import DataError, a_type
from agnostic_data.hashing import digest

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


T = TypeVar("T")
Options = dict[str, Any]

_SHORTEST_SECRET = 6  # Shorter values are settings, and hiding them would spoil the words of a message.
_by_start: dict[str, Options] = {}  # The options, by the start of the URLs that they are for.

_LOGIN = re.compile(r"(?<=://)[^/?\s]*@")
_URL_IN_TEXT = re.compile(r"\w+://[^\s'\"]+")
# The fields of a query that only grant access, on S3, CloudFront, Google's and Azure's stores and elsewhere.
_GRANT = re.compile(
    r"x-(amz|goog|oss)-.*|.*(signature|password|secret|access_?key_?id|accessid|(access|auth|private)[_-]token)|expires"
    r"|policy|key-pair-id|api[_-]?key|pwd?|sig|s[eiprstv]|s(pr|rt|ip|dd)|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
# Those that say which file is meant. Any other may do either, so a hash stands for its value.
_CHOICE = re.compile(
    r"(file|version)?_?id|file(_?name)?|name|path|part|shard|page|split|v|version|generation|rev(ision)?|ref"
    r"|format|download|export|raw|dl|alt",
    re.IGNORECASE,
)
_HASHED = re.compile(r"hidden-[0-9a-f]{12}")


class _Secrets(NamedTuple):
    """The parts of a URL that may hold secrets, as the user wrote them."""

    login: str  # With its "@".
    query: str


_by_url: dict[tuple[str, str], _Secrets] = {}  # By the address and query that stand for the URL, or for its folder.


def concealed(url: Url) -> Url:
    """The URL as it may be shown and saved. `revealed` gives the secrets back, to it and to all that lies in it.

    >>> str(concealed(Url.parse("https://bob:pw@example.org/a.jsonl?versionId=3&Expires=9&Signature=x")))
    'https://example.org/a.jsonl?versionId=3'
    """
    if (public := _public(url)) != url:
        login = _LOGIN.search(url.address)
        is_pattern = not url.is_on_the_web and re.search(r"[*?\[]", public.address)
        start = public.address[: is_pattern.start()].rpartition("/")[0] if is_pattern else public.address
        _by_url[start, public.query] = _Secrets(login[0] if login else "", url.query)
    return public


def revealed(location: str) -> str:
    """The URL to give to fsspec, with the secrets that `concealed` last took from it."""
    if not _by_url or "://" not in location:
        return location
    url = Url.parse(location)
    for login, query in _own_secrets(url).values():
        protocol, _, rest = _LOGIN.sub("", url.address, 1).partition("://")
        url = url._replace(address=f"{protocol}://{login}{rest}", query=query)
    return str(url._replace(container=url.container and f"::{revealed(url.container[2:])}"))


def use_options(locations: Iterable[str], options: Mapping[str, Any] | None) -> None:
    """From here on, reach these locations and all that lies in them with `options`."""
    if options is None:
        return
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise DataError(f"storage_options is {a_type(options)}. Pass a dict whose keys are strings.")
    for location in locations:
        if "://" in location:
            start = re.split(r"[*?\[]", _outermost(location))[0]
            for inner in [known for known in list(_by_start) if known.startswith(start)]:
                _by_start.pop(inner, None)
            _by_start[start] = dict(options)


def options_for(url: str) -> Options:
    """The options to give fsspec for this URL. They may be keyed by protocol, as those of a chain must be."""
    options = next(iter(_entry_for(url).values()), {})
    own = options.get(url.partition("://")[0])
    return own if isinstance(own, dict) and "::" not in url else options


def with_options(kind: Callable[..., T], location: str, *fields: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives for `kind(location, *fields)`, so that the location's options reach a worker with it."""
    return _rebuild, (_entry_for(location), _secrets_for(location), kind, location, *fields)


def without_secrets(text: object) -> str:
    """A library's message, less the secrets of any URL in it, any password, and any value of `storage_options`."""
    message = _URL_IN_TEXT.sub(lambda url: str(_public(Url.parse(url[0]))), str(text))
    passwords = {secrets.login[:-1].partition(":")[2] for secrets in list(_by_url.values())}
    for secret in sorted(_strings([*_by_start.values(), *passwords, *map(unquote, passwords)]), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "***")
    return message


def _rebuild(
    entry: dict[str, Options], secrets: dict[tuple[str, str], _Secrets], kind: Callable[..., T], *fields: Any
) -> T:
    _by_start.update(entry)
    _by_url.update(secrets)
    return kind(*fields)


def _public(url: Url) -> Url:
    # On the web a user's name may be a token. Elsewhere it may name the bucket, as in abfs://container@account.
    address = _LOGIN.sub(lambda login: "" if url.is_on_the_web else re.sub(":.*@", "@", login[0]), url.address, 1)
    fields = [_public_field(field) for field in url.query[1:].split("&") if not _GRANT.fullmatch(field.split("=")[0])]
    container = url.container and f"::{_public(Url.parse(url.container[2:]))}"
    return Url(url.wrappers, address, f"?{'&'.join(fields)}" if url.query and fields else "", container)


def _public_field(field: str) -> str:
    name, equals, value = field.partition("=")
    if not value.strip("="):  # A bare word may be a token too.
        name, equals, value = "", "", field
    is_plain = not value or _CHOICE.fullmatch(name or value) or _HASHED.fullmatch(value)
    return field if is_plain else f"{name}{equals}hidden-{digest(value)[:12]}"


def _own_secrets(url: Url) -> dict[tuple[str, str], _Secrets]:
    """The entry of this URL, or else of the nearest folder that holds it."""
    start = url.address
    while "://" in start:
        if secrets := _by_url.get((start, url.query)):
            return {(start, url.query): secrets}
        start = start.rpartition("/")[0]
    return {}


def _secrets_for(location: str) -> dict[tuple[str, str], _Secrets]:
    """The entries of each link of a chain."""
    if not _by_url or "://" not in location:
        return {}
    url = Url.parse(location)
    return _own_secrets(url) | _secrets_for(url.container[2:])


def _outermost(url: str) -> str:
    """The last link of a chain, which is the one that needs credentials."""
    return re.split(r"::(?=\w+://)", url)[-1]


def _entry_for(url: str) -> dict[str, Options]:
    """The options of the nearest location that holds this URL, by that location."""
    starts = [start for start in list(_by_start) if _holds(start, _outermost(url))]
    # Files that were named one by one may be looked up together, in a listing of their folder.
    starts = starts or [start for start in list(_by_start) if start.rpartition("/")[0] == url]
    return {start: _by_start.get(start, {}) for start in sorted(starts, key=len)[-1:]}


def _holds(start: str, url: str) -> bool:
    """A host's or a bucket's name must match whole, so that its secrets go to no other."""
    return url.startswith(start) and (start.count("/") > 2 or url[len(start) : len(start) + 1] in ("", "/", "?"))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(inner)
