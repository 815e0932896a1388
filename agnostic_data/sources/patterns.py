"""List the files that a path, folder, pattern or URL stands for.

A name that exists is never a pattern. So brackets in the working directory, or in a file's name, mean themselves.
Local folders are not left to fsspec, whose glob passes over links and unreadable folders in silence.
"""

import glob
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from agnostic_data.errors import DataError
from agnostic_data.storage.locations import filesystem, inside, is_remote
from agnostic_data.storage.retrying import with_retries
from agnostic_data.storage.urls import Url, revealed

ARCHIVE = re.compile(r"\.(?i:zip|tar|tgz|tbz2?|txz|tar\.(?:gz|bz2|xz|zst))")


class Listing(NamedTuple):
    """The files that a location stands for."""

    root: str  # The folder that was named, or that holds the file, or in which the pattern starts.
    names: list[str]  # The files' paths from the root, sorted.
    pattern: str = ""  # The rest of the location, after the root. It is empty for a folder.
    is_file: bool = False

    def path(self, name: str) -> str:
        return inside(self.root, name)


def list_files(location: str) -> Listing:
    """List a location that is in the form that `absolute` gives. If nothing is there, the listing has no names."""
    return _list_remote(location) if is_remote(location) else _list_local(location)


def local_matches(location: str, recursive: bool = False) -> list[str]:
    """The files and folders that an absolute pattern matches, sorted."""
    root, pattern = _split_pattern(location, os.path.isdir)
    parts = pattern.split("/")
    # glob passes over a folder that it can't enter, and over a broken link, which is a folder's if it has no suffix.
    for count in range(len(parts)):
        for path in glob.glob("/".join([glob.escape(root), *parts[:count]]) or "/", recursive=recursive):
            if os.path.isdir(path) and glob.has_magic(parts[count]):
                _entries(path)
            elif os.path.isdir(path) or not (os.path.exists(path) or re.search(r"\.[a-z]\w*\Z", path)):
                _check_can_enter(path)
    return sorted(glob.glob(f"{glob.escape(root)}/{pattern}", recursive=recursive))


def as_folder(location: str) -> str | None:
    """The URL of an archive's inside, or None if the location is not named as an archive."""
    path = Url.parse(location).address if is_remote(location) else location
    ending = re.search(rf"{ARCHIVE.pattern}\Z", path)
    return ending and f"{'zip' if ending[0].lower() == '.zip' else 'tar'}://::{location}"


def in_each_archive(location: str) -> list[str]:
    """A URL for each archive, if the location leads into a pattern of them. Otherwise the location itself."""
    start, link, archive = location.rpartition("::")
    if "://" not in start or not glob.has_magic(archive):
        return [location]
    found = list_files(archive)
    return [start + link + found.path(name) for name in found.names] or [location]


def _split_pattern(path: str, is_folder: Callable[[str], bool]) -> tuple[str, str]:
    """Cut a path into the folder that it names outright, and the rest."""
    parts = path.split("/")
    for count, part in enumerate(parts[:-1]):
        if glob.has_magic(part) and not is_folder("/".join(parts[: count + 1])):
            return "/".join(parts[:count]), "/".join(parts[count:])
    return "/".join(parts[:-1]), parts[-1]


def _list_local(location: str) -> Listing:
    if os.path.isdir(location):
        root = location.rstrip("/")
        return Listing(root, sorted(path[len(root) + 1 :] for path in _walk(location, ())))
    if os.path.isfile(location):
        root, _, name = location.rpartition("/")
        return Listing(root, [name], name, is_file=True)
    if os.path.exists(location):
        raise _not_a_file(location)
    paths: set[str] = set()  # A recursive pattern may match a folder, and the files in it too.
    for match in local_matches(location, recursive=True):
        paths.update(_walk(match.rstrip("/"), ()) if os.path.isdir(match) else _as_file(match))
    root, pattern = _split_pattern(location, os.path.isdir)
    return Listing(root, sorted(path[len(root) + 1 :] for path in paths), pattern)


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """Yield the files under a folder, but no hidden ones. `above` has the real paths of the folders that led here."""
    if (real := os.path.realpath(folder)) in above:  # A link leads back up the tree, and following it would never end.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(entry.path, (*above, real))
        else:
            yield from [entry.path] if entry.is_file() else _as_file(entry.path)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError as error:
        raise _closed(folder, error) from None


def _check_can_enter(folder: str) -> None:
    try:
        os.stat(f"{folder}/.")
    except OSError as error:
        raise _closed(folder, error) from None


def _closed(folder: str, error: OSError) -> DataError:
    remedy = "Mend or remove this link" if os.path.islink(folder) else "Fix its permissions"
    return DataError(f"{folder}: can't be listed ({error.strerror}). {remedy}, or pass a glob that leaves it out.")


def _as_file(path: str) -> list[str]:
    """The path, unless it is a socket, which holds no data. A broken link is reported when it is read."""
    if os.path.isfile(path) or not os.path.exists(path):
        return [path]
    if stat.S_ISSOCK(os.stat(path).st_mode):
        return []
    raise _not_a_file(path)


def _not_a_file(path: str) -> DataError:
    return DataError(
        f"{path}: this is a pipe or a device, which can't be read twice. Save it to a file first, or leave it out."
    )


def _is_file(system: Any, path: str) -> bool:
    """fsspec's own `isfile` takes a server that fails for a missing file."""
    try:
        return bool(system.info(path)["type"] == "file")
    except (FileNotFoundError, PermissionError):  # One may be allowed to list a prefix, but not to look it up.
        return False


def _list_remote(location: str) -> Listing:
    url = Url.parse(location)
    name = url.address.rpartition("/")[2]
    one_file = Listing(url.at(url.address.removesuffix(name)), [name], name, is_file=True)
    if url.is_on_the_web:  # The web has no folders or patterns.
        return one_file
    system, path = filesystem(location)
    if "*" not in path and with_retries(location, lambda: _is_file(system, path)):
        return one_file
    path = path.removesuffix(Url.parse(revealed(location)).query)

    def is_folder(path: str) -> bool:
        return "*" not in path and (not path or with_retries(location, lambda: system.isdir(path)))

    if is_folder(path):
        root, pattern = path.rstrip("/"), ""
        found = with_retries(location, lambda: system.find(path, detail=True))
    else:
        root, pattern = _split_pattern(path, is_folder)
        escaped = glob.escape(path.removesuffix(pattern)) + pattern
        found = with_retries(location, lambda: system.glob(escaped, detail=True))
    # Object stores mark a folder with an empty file whose name ends in a slash.
    paths = [path for path, info in found.items() if info["type"] == "file" and not path.endswith("/")]
    # fsspec's paths lack parts of the URL, such as the account, so only what follows the root is taken from them.
    names = [path.lstrip("/").removeprefix(root.lstrip("/")).lstrip("/") for path in paths]
    return Listing(url.at(url.address.removesuffix(pattern)), sorted(names), pattern)
