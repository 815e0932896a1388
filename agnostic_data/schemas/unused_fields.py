"""Judge the fields of a record that its encoder does not read. Each is metadata, a weight, or a doubt.

The names below are those that TRL, axolotl, torchtune, LLaMA-Factory, ms-swift and verl read, and those of well-known
data sets. Keys are compared in lower case and without spaces, hyphens or underscores.
"""

import enum
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from agnostic_data.errors import Doubt, advise, excerpt, listing
from agnostic_data.schemas.fields import each, top_level_names
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.tokens import has_a_mask
from agnostic_data.sources.blocks import MISSING, Block
from agnostic_data.sources.types import fold, plain_name
from agnostic_data.store.origins import Notice

_MOST_UNUSED_KEYS = 1000
_MOST_KEY_SETS = 1000


class Bearing(enum.Enum):
    """How a field could change what the model should learn."""

    PROMPT = enum.auto()  # It holds text that the model should be given.
    REASONING = enum.auto()  # It holds text that belongs before the response.
    REPLY = enum.auto()  # Beside a chat, it holds the last reply.
    SECOND_TEXT = enum.auto()
    MEDIA = enum.auto()
    SETTING = enum.auto()  # It says how to render or train on the record.
    MASK = enum.auto()  # It says which parts of the record to learn.
    # The rest are flags. They judge the whole record, so they count even where the user named the fields.
    IS_GOOD = enum.auto()  # False means that the response is a bad one.
    IS_LEARNED = enum.auto()
    IS_MASKED = enum.auto()
    WEIGHT = enum.auto()


_NAMES = {
    Bearing.PROMPT: (
        "system systemprompt systemmessage systeminstruction systeminstructions preamble context contexts passage "
        "passages documents background evidence history chathistory conversationhistory instruction instructions "
        "input inputs prompt question query messages conversations conversation tools functions choices options hint "
        "sys sysprompt sysmessage sysmsg systemmsg systemtext systemcontent developerprompt developermessage "
        "story article document paragraph paragraphs table opa optiona choicea ending0 endings"
    ),
    Bearing.REASONING: "reasoning reasoningcontent thinking thought thoughts rationale cot complexcot chainofthought",
    Bearing.REPLY: "response completion",
    Bearing.SECOND_TEXT: "textpair texttarget",
    Bearing.MEDIA: "image images video videos audio audios imageurl imagepath",
    Bearing.SETTING: "chattemplatekwargs chattemplate enablethinking trainoninputs trainoneos rolestotrain margin",
    Bearing.MASK: "labels mask masks lossmask lossmasks lossweights trainmask completionmask assistantmasks",
    Bearing.IS_GOOD: "label ktotag desirable correct iscorrect",
    Bearing.IS_LEARNED: "train trainable training loss learn",
    Bearing.IS_MASKED: "masked ignore",
    Bearing.WEIGHT: "weight lossweight lossscale sampleweight advantage advantages",
}
BEARINGS = {name: bearing for bearing, names in _NAMES.items() for name in names.split()}
_FLAGS = (Bearing.IS_GOOD, Bearing.IS_LEARNED, Bearing.IS_MASKED, Bearing.WEIGHT)
_CHOICES = ("A", "B", "C", "D", "E")  # These count only as capitals.
_SIDES = {
    Bearing.PROMPT: "prompt",
    Bearing.REASONING: "response",
    Bearing.REPLY: "response",
    Bearing.SECOND_TEXT: "response",
}
_YES, _NO = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_BAD = (*_NO, "-1", "-1.0", "bad", "rejected", "undesirable", "incorrect", "wrong")
_SCALARS = {str, int, float, bool, type(None), type(MISSING)}
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_MISSPELT_NUMBER = re.compile(r"\W*\d[\W\d]*|[-+]?(nan|inf)|#\S+")  # The last is a spreadsheet's error.
_MOST_WEIGHT = 1e30
Verdict = Notice | float  # Why a record is left out, or else its weight.


def columns_to_check(fields_were_named: bool) -> list[str]:
    """The columns whose values `UnusedFields` needs. A media column is too large to read, so its name alone is used."""
    wanted = _FLAGS if fields_were_named else set(Bearing) - {Bearing.MEDIA}
    return [name for name, bearing in BEARINGS.items() if bearing in wanted]


def is_a_weight(key: str) -> bool:
    """Whether a record's field of this name weighs its loss."""
    return BEARINGS.get(name := plain_name(key)) is Bearing.WEIGHT and not name.startswith("advantage")


def _bearings_on(encoder: Encoder) -> set[Bearing]:
    """The kinds of field that could matter to this encoder."""
    kind, _, num_sides = encoder.corpus_type
    if kind == "prompt":  # Nothing is learned.
        bearings = {Bearing.PROMPT, Bearing.MEDIA, Bearing.SETTING}
    elif not encoder.needs_tokenizer:  # The ids were made from the other fields already.
        bearings = set(_FLAGS)
    elif kind == "text":
        bearings = {Bearing.SECOND_TEXT, *_FLAGS} - {Bearing.IS_GOOD}  # Beside text, `label` is a class.
    else:
        bearings = set(Bearing) - ({Bearing.IS_GOOD} if num_sides == 2 else set())
        if kind != "chat" or num_sides == 2:
            bearings.remove(Bearing.REPLY)
    return bearings.intersection(_FLAGS) if encoder.fields_were_named else bearings


class UnusedFields:
    """Looks at one block after another. `also_used` has the fields that the user's filters and columns name."""

    def __init__(self, encoder: Encoder, also_used: Iterable[str] = ()) -> None:
        self._encoder, self._also_used = encoder, tuple(also_used)
        self._judges: dict[Any, _Judge] = {}  # By their encoders' fields.
        self.names: dict[str, None] = {}  # In the order in which they were first seen.

    def verdicts(self, block: Block) -> list[tuple[int, Verdict]]:
        """The place and the verdict of each record that doesn't simply weigh 1. One that is in doubt is refused."""
        found = []
        for encoder, start, run in self._encoder.by_spelling(block):
            if (fields := tuple(encoder.used_fields())) not in self._judges:
                self._judges[fields] = _Judge(encoder, self._also_used, self.names)
            found += [(start + at, verdict) for at, verdict in self._judges[fields].verdicts(run)]
        return found


class _Judge:
    """Looks at the records of one spelling, and adds their unused keys to `names`."""

    def __init__(self, encoder: Encoder, also_used: Iterable[str], names: dict[str, None]) -> None:
        self._encoder, self._bearings, self.names = encoder, _bearings_on(encoder), names
        self._used = {name for field in encoder.used_fields() for name in top_level_names(field)}
        self._used |= {fold(key) for name in also_used for key in (name, name.partition(".")[0])}
        # Most records have the same keys, so each set of keys is sorted out only once.
        self._suspects_by_keys: dict[tuple[Any, ...], list[tuple[str, Bearing]]] = {}

    def verdicts(self, block: Block) -> list[tuple[int, Verdict]]:
        media = [key for key, bearing in self._sort_out(block.unread) if bearing is Bearing.MEDIA]
        odd = np.full(len(block), bool(media))
        for key, bearing in {suspect for keys in block.key_sets() for suspect in self._suspects(keys or ())}:
            odd |= _may_matter(block.values(key), key, bearing)
        if not odd.any():
            return []
        found = (self._judge(record, media) for record in block.take(odd).records())
        return [(at, one) for at, one in zip(np.flatnonzero(odd).tolist(), found, strict=True) if one != 1]

    def _judge(self, record: Any, unread_media: list[str]) -> Verdict:
        if not isinstance(record, dict):
            return 1
        suspects = self._suspects(tuple(record))
        for key, bearing in suspects:
            if _turns_off(record[key], key, bearing):
                return Notice(f"field {key}", f"its {key!r} is {excerpt(record[key])}, so this record is left out.")
        doubts = {key: bearing for key, bearing in suspects if self._is_a_doubt(record, key, bearing)}
        weight = 1.0
        # A preference's loss is no sum over tokens, and an advantage is no weight.
        for key in filter(is_a_weight, list(doubts)) if self._encoder.corpus_type.sides == 1 else ():
            if _NUMBER.fullmatch(_spelled(record[key])) and 0 <= float(record[key]) <= _MOST_WEIGHT:
                weight *= float(record[key])
                del doubts[key]
        if doubts := doubts | dict.fromkeys(unread_media, Bearing.MEDIA):
            raise Doubt(self._explain(record, doubts))
        return weight

    def _suspects(self, keys: tuple[Any, ...]) -> list[tuple[str, Bearing]]:
        if (suspects := self._suspects_by_keys.get(keys)) is None:
            if len(self._suspects_by_keys) == _MOST_KEY_SETS:
                self._suspects_by_keys.clear()
            suspects = self._suspects_by_keys[keys] = self._sort_out(self._unused_among(keys))
        return suspects

    def _unused_among(self, keys: tuple[Any, ...]) -> list[Any]:
        return [
            key for column, key in enumerate(keys) if self._used.isdisjoint((fold(key), column, column - len(keys)))
        ]

    def _sort_out(self, keys: Iterable[Any]) -> list[tuple[str, Bearing]]:
        """List these keys as unused, and return those whose values may matter."""
        suspects = []
        for key in keys:
            if len(self.names) < _MOST_UNUSED_KEYS:
                self.names[str(key)] = None
            if (bearing := Bearing.PROMPT if key in _CHOICES else BEARINGS.get(plain_name(key))) in self._bearings:
                suspects.append((key, bearing))
        return suspects

    def _is_a_doubt(self, record: dict[Any, Any], key: str, bearing: Bearing) -> bool:
        value = record[key]
        if not _is_doubtful(value, key, bearing):
            return False
        if bearing is Bearing.IS_GOOD:  # Beside bare ids, 0 is a class.
            has_response = self._encoder.needs_tokenizer or has_a_mask(record) or "condition_input_ids" in record
            return value is False or has_response
        return bearing not in (Bearing.PROMPT, Bearing.REASONING, Bearing.REPLY) or not self._is_repeated(record, value)

    def _is_repeated(self, record: dict[Any, Any], value: Any) -> bool:
        """Whether all of the value's text is in the fields that are used, as when a chat has its prompt beside it."""
        unused = set(self._unused_among(tuple(record)))
        used = "\0".join(text for key in record if key not in unused for text in _texts(record[key]))
        return all(text.strip() in used for text in _texts(value))

    def _explain(self, record: dict[Any, Any], doubts: dict[str, Bearing]) -> str:
        """Naming the fields settles every doubt but a flag, so that advice must tell of them all."""
        key, bearing = min(doubts.items(), key=lambda doubt: doubt[1] not in _FLAGS)
        field, value, name = f"the field {key!r}", record.get(key), json.dumps(key, ensure_ascii=False)
        as_column = f"To keep it beside the tokens for your loss, pass {advise(f'columns=[{name}]')}."
        if bearing is Bearing.IS_GOOD:
            return (
                f"{field} is {excerpt(value)}, which may mark the response as bad. To leave such records out, pass "
                + advise(f'filters=[({name}, "not in", [{(json.dumps(value) if isinstance(value, str) else value)}])]')
                + f". {as_column}"
            )
        if bearing is Bearing.WEIGHT:
            if is_a_weight(key) and self._encoder.corpus_type.sides == 1:
                return f"{field} is {excerpt(value)}, and a weight is a number from 0 up, such as 0.5. {as_column}"
            return f"{field} is {excerpt(value)}, but every record would count the same. {as_column}"
        others = f", and so would {listing(list(doubts)[1:])}" * (len(doubts) > 1)
        side = _SIDES.get(bearing)
        advice = [f"{field} {f'looks like a part of the {side}, and ' * bool(side)}would be left out{others}."]
        added = {one: _SIDES[kind] for one, kind in doubts.items() if kind in _SIDES and isinstance(record[one], str)}
        if len(added) == len(doubts) and (schema := self._encoder.spelled_out(record, added)):
            advice.append(f"If every record has it, pass {advise(f'schema={schema}')} to put it in.")
        elif side:
            advice.append(f"To put it in, write it into the text with {advise('map=')}.")
        elif isinstance(value, int | float):
            advice.append(as_column)
        if schema := self._encoder.spelled_out(record, {}):
            return " ".join([*advice, f"To leave it out, name the fields: {advise(f'schema={schema}')}."])
        return " ".join([*advice, f"To leave it out, remove it with {advise('map=')}."])


def _may_matter(values: list[Any], key: str, bearing: Bearing) -> np.ndarray:
    """Whether each value calls for a look at its whole record. Equal scalars are judged once."""

    def matters(value: Any) -> bool:
        return value is not MISSING and (_turns_off(value, key, bearing) or _is_doubtful(value, key, bearing))

    types = set(map(type, values))
    if not types <= _SCALARS:
        return each(matters, values)
    if plain_name(key) == "loss" and types.isdisjoint((bool, str)):
        return np.zeros(len(values), bool)
    spellings = list(map(repr, values))  # 0, 0.0 and False are equal, but mean different things.
    odd = {spelling for spelling, value in dict(zip(spellings, values, strict=True)).items() if matters(value)}
    return each(odd.__contains__, spellings)


def _is_doubtful(value: Any, key: str, bearing: Bearing) -> bool:
    """Whether this value leaves a doubt, unless the rest of its record settles it."""
    if value is None or value in ("", [], {}) or bearing in (Bearing.IS_LEARNED, Bearing.IS_MASKED):
        return False
    if bearing is Bearing.IS_GOOD:
        return _spelled(value) in _BAD
    if bearing is Bearing.WEIGHT:
        spelled = _spelled(value)
        is_of_the_loss = is_a_weight(key) and plain_name(key) != "weight"  # A bare weight may be a parcel's: "5 kg".
        return spelled not in ("", *_YES) and bool(
            is_of_the_loss or _NUMBER.fullmatch(spelled) or _MISSPELT_NUMBER.fullmatch(spelled)
        )
    if bearing is Bearing.MASK:  # A list of labels that only classifies the record has neither False nor -100.
        off = -100 if plain_name(key) == "labels" else 0
        return isinstance(value, list) and any(item is False or item == off for item in value)
    return True


def _spelled(value: Any) -> str:
    """A flag as a CSV file would have it."""
    return str(value).strip().lower() if isinstance(value, str | int | float) else ""


def _turns_off(value: Any, key: str, bearing: Bearing) -> bool:
    """Whether this field says that its record is not to be learned."""
    if plain_name(key).startswith("advantage"):  # A record with none may still count in the loss.
        return False
    if plain_name(key) == "loss":  # A number here is what some model scored.
        return _spelled(value) == "false"
    if bearing is Bearing.IS_MASKED:
        return _spelled(value) in _YES
    return bearing in (Bearing.IS_LEARNED, Bearing.WEIGHT) and _spelled(value) in _NO


def _texts(value: Any) -> Iterator[str]:
    """Every string and number in some JSON, without the keys, and without the roles of messages."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            stack += (inner for key, inner in item.items() if key not in ("role", "from"))
        elif isinstance(item, list):
            stack += item
        elif item is not None:
            yield str(item)
