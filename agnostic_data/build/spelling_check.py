"""Refuse a source whose first records spell special tokens so often that they may be meant."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from agnostic_data.build.filtering import Sieve
from agnostic_data.build.source import ScannedSource, first_results
from agnostic_data.errors import DataError, advise, counted
from agnostic_data.schemas.notices import Notices
from agnostic_data.sources.types import LongText
from agnostic_data.tokenizers.byte_tokenizer import ByteTokenizer
from agnostic_data.tokenizers.special_spellings import SpellingSearch, spellable
from agnostic_data.tokenizers.tokenizer import SPLITS_SPECIAL, Tokenizer

_NUM_RECORDS = 1000
_MOST_SPELLING = 0.01  # The largest share of those records that can spell a special token by chance.
_ENOUGH_CHARACTERS = 1 << 22  # If this much text spells none, large records are read no further.


def check_spellings(source: ScannedSource, tokenizer: Tokenizer | None) -> None:
    """Read the source's first records, unless the user has said what such spellings mean."""
    encoder = source.encoder
    # No data is written for the special tokens of "bytes".
    if not encoder.doubts_spellings or tokenizer is None or isinstance(tokenizer, ByteTokenizer):
        return
    if SPLITS_SPECIAL in tokenizer.definition.roles:  # The tokenizer's own settings have said.
        return
    if not (tokens := [token for token in spellable(tokenizer) if token not in encoder.allow_special]):
        return
    search, num_characters = SpellingSearch(tokens), 0

    def spelled_in(format: str, record: Any) -> list[str]:
        nonlocal num_characters
        spelled: list[str] = []
        for text in _stretches(encoder.texts(record)):
            num_characters += len(text)
            spelled += search.all_in(text)
        return (
            [] if spelled and encoder.corpus_type.templated and not _is_hidden(source, tokenizer, record) else spelled
        )

    places: dict[str, str] = {}  # Where each token was first spelled.
    num_read = num_spelling = 0
    sieve = Sieve(source.filters, source.options)
    found = first_results(spelled_in, source.options, source.files, sieve, source.mapper)
    with contextlib.closing(found), contextlib.suppress(DataError):  # The build reports a damaged file.
        for place, spelled in itertools.islice(found, _NUM_RECORDS):
            num_read += 1
            if isinstance(spelled, list) and spelled:
                places |= {token: place for token in spelled if token not in places}
                num_spelling += 1
            if num_spelling > _MOST_SPELLING * _NUM_RECORDS or (not places and num_characters > _ENOUGH_CHARACTERS):
                break
    if num_spelling > _MOST_SPELLING * num_read:
        token, place = next(iter(places.items()))
        listed = json.dumps([*places], ensure_ascii=False)
        raise DataError(
            f"{place}: this record spells the special token {token!r}. With {num_spelling:,} such among the first "
            f"{counted(num_read, 'record')}, it may be meant. To give it its id, pass "
            f"{advise(f'schema=ad.{encoder.schema_name}', allow_special=True)}, or a list such as {listed}. To "
            f"keep it as text, pass {advise(f'schema=ad.{encoder.schema_name}', allow_special=False)}."
        )


def _stretches(texts: Any) -> Iterator[str]:
    """The texts, with only the start of each very long one."""
    for text in texts:
        if isinstance(text, LongText):
            size = 0
            for chunk in text.chunks:
                yield chunk
                if (size := size + len(chunk)) > _ENOUGH_CHARACTERS:
                    break
        else:
            yield text


def _is_hidden(source: ScannedSource, tokenizer: Tokenizer, record: Any) -> bool:
    """Whether a chat's spelling would stay text. A template may read the tags around reasoning, and write its own."""
    from agnostic_data.chat.special_text import TOPIC  # It imports jinja2, which is slow to load.

    notices = Notices()
    source.encoder.read(record, tokenizer, notices)
    return TOPIC in notices.pending
