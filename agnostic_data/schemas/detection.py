"""List the schemas, detect which one fits a source, and get the readers' options and an encoder from it."""

from typing import Any

from msgspec.structs import replace

from agnostic_data.chat.schema import Chat
from agnostic_data.errors import Doubt, advise
from agnostic_data.schemas.fields import find, unclear
from agnostic_data.schemas.pair import Pair, PairEncoder
from agnostic_data.schemas.preference import Preference
from agnostic_data.schemas.prompt import Prompt
from agnostic_data.schemas.schema import Encoder, Schema, detect_among, encoder_of, names_fields, read_options_among
from agnostic_data.schemas.sides import is_message_list
from agnostic_data.schemas.text import Text
from agnostic_data.schemas.tokens import Tokens
from agnostic_data.schemas.unused_fields import columns_to_check
from agnostic_data.sources.types import NUMBER_LISTS, ReadOptions
from agnostic_data.tokenizers.special_spellings import check_allowed, spellable
from agnostic_data.tokenizers.tokenizer import Tokenizer

# By their names in a config, and in the order in which they are asked whether a record is theirs.
SCHEMAS: dict[str, type[Schema]] = {
    "preference": Preference,
    "chat": Chat,
    "text": Text,
    "pair": Pair,
    "tokens": Tokens,
    "prompt": Prompt,
}
_EXAMPLES = (
    f"{advise('ad.Text', field=...)}, {advise('ad.Pair', prompt=..., response=...)}, "
    f"{advise('ad.Chat', field=...)} or {advise('ad.Prompt()')}"
)


def detect(record: Any) -> Schema:
    """The schema of a source that starts with `record`."""
    if schema := detect_among(SCHEMAS.values(), record):
        return schema
    if is_message_list(find(record, "input")):  # OpenAI's Responses. Beside another schema's keys, it is only metadata.
        return Chat()
    raise unclear(record, _EXAMPLES)


def read_options_for(schema: Schema | None, options: ReadOptions) -> ReadOptions:
    """Tell the readers what the schema will look for, so that they can find a header and skip other columns."""
    options = read_options_among(SCHEMAS.values(), schema, options)
    extra = {*options.extra_columns, *columns_to_check(names_fields(schema))}
    if schema is None:  # The records may be ids, which `Tokens` compares with their other lists.
        extra.add(NUMBER_LISTS)
    return replace(options, extra_columns=tuple(sorted(extra)), restore_records=True)


def make_encoder(schema: Schema, first_record: Any, tokenizer: Tokenizer | None) -> Encoder:
    encoder = encoder_of(schema, first_record, tokenizer)
    if tokenizer is None or not encoder.needs_tokenizer:
        return encoder
    said = getattr(schema, "allow_special", None)
    allowed = tuple(sorted(spellable(tokenizer))) if said is True else said or ()
    check_allowed(tokenizer, allowed)
    return replace(encoder, allow_special=allowed, doubts_spellings=said is None)


def check_needs_no_template(encoder: Encoder, tokenizer: Tokenizer | None) -> None:
    """Refuse plain strings that were detected as a prompt, if the tokenizer has a chat template.

    TRL leaves them as they are, while axolotl and LLaMA-Factory apply the template. Base models come with one too.
    """
    if isinstance(encoder, PairEncoder) and tokenizer is not None and tokenizer.chat_template():
        name = encoder.schema_name
        templated = advise("ad.Chat()") if name == "Pair" else advise(f"ad.{name}", template=True)
        raise Doubt(
            (
                "this record holds plain strings, but the tokenizer has a chat template. To apply it, as a chat "
                f"model expects, pass {advise(f'schema={templated}')}. To encode the strings as they are, pass "
                f"{advise(f'schema=ad.{name}()')}."
            )
            + (
                ""
                if name == "Pair"
                else f" They are then read as by {advise('ad.Chat()')} and by {advise('ad.Pair()')}."
            )
        )
