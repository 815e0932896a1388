"""What a `map` can ask about the schema and the tokenizer that will read its records."""

from agnostic_data.errors import DataError, listing
from agnostic_data.schemas.fields import top_level_names
from agnostic_data.schemas.schema import Encoder
from agnostic_data.tokenizers.tokenizer import Tokenizer


class MapFacts:
    """What a map's `check` is given.

    Attributes:
        fields: The fields that the schema reads, spelled as the schema has them.
    """

    def __init__(self, tokenizer: Tokenizer | None, encoder: Encoder, markers: set[str]) -> None:
        """`markers` collects the texts that are given to `check_marker`."""
        self._tokenizer = tokenizer
        self.fields = tuple(encoder.used_fields())
        self._markers = markers

    def reads(self, field: str | int) -> bool:
        """Whether the schema reads a field, or another part of the same column.

        Args:
            field: A key, a dotted path or a column number.
        """
        return any(name in top_level_names(read) for read in self.fields for name in top_level_names(field))

    def check_marker(self, marker: str) -> None:
        """Raise a `DataError` unless a text is always one token, and leaves the white space beside it alone.

        The marker then becomes its id, whatever the schema's `allow_special` says.

        Args:
            marker: The text of a token that the map writes, such as "<fim_prefix>".
        """
        if (tokenizer := self._tokenizer) is None:
            return
        if not _is_one_token(marker, tokenizer):
            added = [text for text in tokenizer.added_tokens if _is_one_token(text, tokenizer)]
            added.sort(key=lambda text: "fim" not in text.lower())
            raise DataError(
                f"The marker {marker!r} is not always one token of this tokenizer. Add it to the tokenizer as a "
                f"special token{f', or use those that it has: {listing(added)}' if added else ''}."
            )
        if _swallows_space(marker, tokenizer):
            raise DataError(
                f"The token {marker!r} swallows the white space beside it, so text would be lost. "
                "Use a token that has neither lstrip nor rstrip set."
            )
        self._markers.add(marker)


def _ids(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode([text]).ids.tolist()


def _is_one_token(marker: str, tokenizer: Tokenizer) -> bool:
    """Whether it is a token by itself, and does not merge with its neighbours."""
    ids = _ids(marker, tokenizer)
    if not ids or ids[-1] == tokenizer.vocabulary.special.unk:
        return False
    *before, token = ids
    # SentencePiece puts a space before a text.
    if before and (len(before) > 1 or tokenizer.token_bytes(before[0]) != b" "):
        return False
    return all(token in _ids(f"{beside}{marker}{beside}", tokenizer) for beside in "e \n(=.")


def _swallows_space(marker: str, tokenizer: Tokenizer) -> bool:
    if _ids("a\n\nb", tokenizer) == _ids("a b", tokenizer):  # This tokenizer keeps no white space anywhere.
        return False
    bare = _ids(f"a{marker}b", tokenizer)
    return bare in (_ids(f"a\n{marker}b", tokenizer), _ids(f"a{marker}\nb", tokenizer))
