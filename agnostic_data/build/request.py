"""The arguments that `tokenize`, `stream` and `train_tokenizer` share. They are checked before any file is touched."""

import codecs
from typing import Any, NamedTuple

from msgspec.structs import replace

from agnostic_data.build.columns import check_columns, reading_columns
from agnostic_data.build.filters import Filters, parse_filters, with_filtered_columns
from agnostic_data.build.mapping import Mapper, mapper_for, options_for_map
from agnostic_data.errors import DataError, advise, check_choice, check_int, check_number
from agnostic_data.schemas.detection import read_options_for
from agnostic_data.schemas.schema import Schema
from agnostic_data.schemas.tokens import Tokens
from agnostic_data.sources.file_formats import FORMATS
from agnostic_data.sources.finding import find_files
from agnostic_data.sources.types import ReadOptions
from agnostic_data.storage.folder import Folder
from agnostic_data.storage.locations import Location, cache_locations
from agnostic_data.store.origins import SourceFile


class Request(NamedTuple):
    """What the user asked to have done with a source's records. Get one from `check_request`."""

    schema: Schema | None  # None if it is to be detected.
    user_options: ReadOptions
    limit: int | None
    filters: Filters | None
    columns: tuple[str, ...]
    mapper: Mapper | None
    skipping: bool  # Whether bad records are left out. If not, the first one is an error.
    max_unknown: float
    token_columns: tuple[str, ...]

    @property
    def options(self) -> ReadOptions:
        """How to read the files: the user's options, together with what the schema or the `map` needs."""
        return (options_for_map if self.mapper else read_options_for)(self.schema, self.user_options)

    def find(
        self,
        source: Any,
        scratch: Folder,
        cache_dir: Location | None,
        split: str | None,
        subset: str | None,
        revision: str | None,
        storage_options: dict[str, Any] | None,
        download: bool = True,
    ) -> list[SourceFile]:
        """The source's files. Records in memory are written to a file in `scratch`."""
        return find_files(
            source,
            split,
            subset,
            self.limit,
            self.options,
            scratch,
            cache_locations(cache_dir),
            revision=revision,
            storage_options=storage_options,
            download=download,
        )


def check_request(
    schema: Any,
    options: ReadOptions,
    limit: int | None,
    filters: Any,
    columns: Any = None,
    map: Any = None,
    map_version: Any = None,
    on_error: str = "raise",
    max_unknown: float = 1.0,
    token_columns: Any = None,
) -> Request:
    """Refuse bad arguments, and bring the others into one form. They are named as in `tokenize`."""
    check_choice("on_error", on_error, ("raise", "skip"))
    _check_options(schema, options, limit)
    names, conditions = check_columns(columns), parse_filters(filters)
    if by_token := check_columns(token_columns, "token_columns"):
        schema = _schema_for_token_columns(schema)
    options = with_filtered_columns(reading_columns(_without_default_encoding(options), names + by_token), conditions)
    mapper, max_unknown = mapper_for(map, map_version), check_number("max_unknown", max_unknown, maximum=1)
    return Request(schema, options, limit, conditions, names, mapper, on_error == "skip", max_unknown, by_token)


def _schema_for_token_columns(schema: Schema | None) -> Schema:
    if not isinstance(schema, Tokens | None):
        raise DataError(
            "token_columns has a value for each id, so it is for records of ids. Make those with "
            f"{advise('map=')}, or add the values afterwards with {advise('corpus.with_token_column')}."
        )
    return schema or Tokens()


def _check_options(schema: Any, options: ReadOptions, limit: int | None) -> None:
    if schema is not None and not isinstance(schema, Schema):
        raise DataError(
            f"schema is {schema!r}. Pass a schema object, such as {advise('ad.Text()')} or {advise('ad.Chat()')}."
        )
    check_choice("format", options.format, (None, *FORMATS))
    check_choice("header", options.header, (None, True, False))
    check_choice("quotes", options.quotes, (None, True, False))
    check_int("max_record_bytes", options.max_record_bytes)
    if limit is not None:
        check_int("limit", limit)
    delimiter = options.delimiter
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DataError(f"delimiter is {delimiter!r}. Pass one character, such as ';'.")
    try:
        # Decoding also refuses the codecs that are not for text, such as base64.
        b"a".decode(codecs.lookup("utf-8" if options.encoding is None else options.encoding).name, "ignore")
    except (LookupError, TypeError, ValueError):
        raise DataError(f"encoding is {options.encoding!r}. Pass a text encoding's name, such as 'cp1252'.") from None


def _without_default_encoding(options: ReadOptions) -> ReadOptions:
    """Naming UTF-8 says nothing new, so it must change neither the cache key nor how files are cut."""
    is_utf8 = options.encoding is not None and codecs.lookup(options.encoding).name in ("utf-8", "utf-8-sig")
    return replace(options, encoding=None) if is_utf8 else options
