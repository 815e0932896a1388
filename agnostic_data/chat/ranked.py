"""Preferences whose two replies lie in one list, each with its verdict, as Gemini and Bedrock write them."""

from typing import Any

from agnostic_data.errors import RecordError
from agnostic_data.schemas.fields import optional
from agnostic_data.schemas.sides import GEMINI_KEY, gemini_key
from agnostic_data.sources.types import fold
from agnostic_data.store.tokenized import SIDES

COMPLETIONS = "completions"


def ranked_prompt_key(record: Any) -> str | None:
    """The key of the record's messages, if it is such a preference."""
    if optional(record, f"{COMPLETIONS}.0.completion"):
        return gemini_key(record)
    return "messages" if optional(record, "messages.-1.candidates.0.preferenceLabel") else None


def with_sides(record: Any) -> dict[str, Any]:
    """The record with its replies in the fields `SIDES`."""
    key = ranked_prompt_key(record)
    if key is None:
        raise RecordError("this record has no list of ranked replies, as the first one has. Fix the record.")
    prompt = optional(record, key)
    if key == GEMINI_KEY:
        ranked = [(optional(one, "score"), optional(one, "completion")) for one in optional(record, COMPLETIONS)]
        verdicts: tuple[Any, Any] = (1, 0)
    else:
        *prompt, last = prompt
        ranked = [
            (fold(optional(one, "preferenceLabel")), {"role": "assistant", "content": optional(one, "content")})
            for one in optional(last, "candidates")
        ]
        verdicts = ("preferred", "non-preferred")
    found = [verdict for verdict, _ in ranked]
    if len(found) != 2 or not all(verdict in found for verdict in verdicts):
        raise RecordError(f"the replies are marked {found}. Give two, marked {verdicts[0]!r} and {verdicts[1]!r}.")
    replies = dict(ranked)
    return {**record, key: prompt, **{side: replies[verdict] for side, verdict in zip(SIDES, verdicts, strict=True)}}
