"""What the lists beside a record's ids mean where the user did not name them. One that leaves a doubt is refused."""

import functools
import re
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from agnostic_data.errors import Doubt, RecordError, advise
from agnostic_data.ragged import owners
from agnostic_data.schemas.fields import Field, are_given, each
from agnostic_data.schemas.number_lists import FieldValues, Lists, agreed
from agnostic_data.schemas.schema import Encoder
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import TOKENIZER_LISTS, fold, plain_name
from agnostic_data.store.tokenized import IGNORED

INPUT_IDS = "input_ids"
CONDITION_KEY = "condition_input_ids"
MASK_KEYS = ("completion_mask", "assistant_masks", "loss_mask")
# A companion is a list that describes a record's ids.
COMPANION_KEYS = ("labels", *MASK_KEYS, "attention_mask", "seq_lengths", "position_ids")

# The names below are as `plain_name` spells them. These lists bear on the loss whatever their length, which in a
# rollout is the response's.
_SIGNALS = re.compile(r".*(mask|label|labelid|target|targetid|weight|advantage|logprob|logp|logit|seqlen|doclen)s?")
# These tell the prompt from the response, which matters unless a mask does too.
PROMPT_SIZES = (
    *(f"{side}{size}" for side in ("prompt", "promptids", "prefix", "source") for size in ("len", "length")),
    *("responsestart", "completionstart"),
)
_SIDES = re.compile(r"(prompt|completion|response)(s|ids|inputids|tokenids)")

Fields = Callable[[Field], FieldValues]
Masks = dict[Field, np.ndarray]  # Each id's weight, by the field that gives it.


class UsualLists(Encoder, frozen=True):
    """The half of `TokensEncoder` that finds labels, masks and packed documents by their usual names."""

    ids: Field
    condition: Field | None
    labels: Field | None
    mask: Field | Sequence[Field] | None
    companions: dict[str, str]  # Maps each of `COMPANION_KEYS` to the field that plays that part for these ids.
    first_is_masked: bool  # Whether the source's first record has labels or a mask.
    # Lists that are not as long as the first record's ids. If one is later, as an embedding will be, that is chance.
    unrelated: tuple[str, ...] = ()
    token_columns: dict[str, tuple[int, ...]] = msgspec.field(default_factory=dict)  # The shape of each one's rows.

    def _companion(self, fields: Fields, key: str) -> FieldValues | None:
        """The field that plays this part for the ids, if the records have it."""
        return found if key in self.companions and (found := fields(self.companions[key])).is_given else None

    def _usual_learned(self, fields: Fields, ids: Lists, weights: Masks) -> np.ndarray | None:
        """For each id, whether the records' usual fields mark it as learned. None if they have none."""
        masks = {str(field): mask != 0 for field, mask in weights.items()}
        learned = self._detected_labels(fields, ids)
        if learned is None and masks:
            learned = np.logical_and.reduce(list(masks.values()))
        for field, mask in masks.items():
            if (learned & ~mask).any():
                raise Doubt(
                    f"the field {field!r} leaves out ids that the labels mark as learned. To choose, pass "
                    f"{self._schema(self.companions['labels'])} or {self._naming(mask=[*masks])}."
                )
        labels = self._companion(fields, "labels")
        if not self.fields_were_named and bool(masks or (labels and labels.is_list)) != self.first_is_masked:
            raise Doubt(
                "only some records have labels or a mask, and this one differs from the first. Give each record "
                f"one, or tokenize the two kinds apart. To learn those without one whole, pass {self._schema()}."
            )
        return learned

    def _usual_masks(self, fields: Fields) -> list[str]:
        return [self.companions[key] for key in MASK_KEYS if self._companion(fields, key)]

    def _detected_labels(self, fields: Fields, ids: Lists) -> np.ndarray | None:
        """Which ids the labels mark as learned. None if they are something else, such as classes."""
        found = self._companion(fields, "labels")
        if found is None or not found.is_list:
            return None
        labels = found.numbers.flat if found.numbers and agreed(found.numbers.lengths == ids.lengths) else None
        if labels is not None and not agreed(ids.any((learned := labels != IGNORED) & (labels != ids.flat))):
            return learned
        if agreed(each(lambda value: bool(value) and isinstance(value[0], str), found.values)):
            return None
        field, has_ignored = self.companions["labels"], agreed(each(lambda value: IGNORED in value, found.values))
        if not has_ignored and self.fields_were_named:
            return None
        as_response = (
            f"If it is the response, pass {advise(f'schema=ad.Tokens(ids={field!r}, condition={self.ids!r})')}."
        )
        if has_ignored:
            if len(found.values[0]) != ids.lengths[0]:
                raise RecordError(f"the field {field!r} does not have one value for each of the ids. {as_response}")
            labels = found.one_for_each(ids)
            otherwise = f"To learn the ids where it is not -100, pass {self._schema(labels=field)}."
        else:
            otherwise = f"To leave it out, pass {self._schema()}."
        if labels is not None:
            otherwise += f" If it has each id's class, pass {advise(token_columns=[*self.token_columns, field])}."
        if labels is not None and _are_shifted(labels, ids.flat):
            raise Doubt(
                f"the field {field!r} is shifted, but each label must stand at its own id. Put -100 in front of it "
                f"and drop its last value, in the records or with {advise('map=')}. {otherwise}"
            )
        raise Doubt(f"the field {field!r} is not the ids, so it would not be learned. {as_response} {otherwise}")

    def _document_numbers(self, fields: Fields, ids: Lists) -> np.ndarray | None:
        """For each id, a number that changes where a document starts. None if the records don't say."""
        for key, numbered in (("seq_lengths", _numbered_by_lengths), ("position_ids", _numbered_by_positions)):
            found = self._companion(fields, key)
            if found is None or not found.is_list:
                continue
            if found.numbers and (numbers := numbered(found.numbers, ids)) is not None:
                return numbers
            if not self.fields_were_named:
                raise Doubt(
                    f"the field {self.companions[key]!r} does not fit the ids, so it can't tell packed documents "
                    f"apart. Correct it. To leave it out, pass {self._schema()}."
                )
        return None

    def _check_unused(
        self, block: Block, fields: Fields, ids: Lists, condition: Lists | None, learned: np.ndarray | None
    ) -> None:
        """Refuse a field that may say which ids to learn, or how much, and that nothing reads."""
        with_condition = ids.lengths + (0 if condition is None else condition.lengths)
        has_no_prompt = learned is None and condition is None
        used = (self.ids, CONDITION_KEY, *self.companions.values(), *self.token_columns)
        for key, name in dict(one for keys in block.key_sets() for one in unused_keys(keys or (), used)).items():
            lengths = fields(key).list_lengths()
            fit = (lengths == ids.lengths) | (lengths == with_condition)
            suspects = (lengths > 0) & ((fit & (key not in self.unrelated)) | bool(_SIGNALS.fullmatch(name)))
            if name in PROMPT_SIZES and has_no_prompt and are_given(block, key).any():
                found = "says where the prompt ends, but every id would be learned"
                remedy = f" If it counts the prompt's ids, pass {self._schema(mask=[key])}."
            elif name == "conditionattentionmask":
                continue
            elif _SIDES.fullmatch(name) and has_no_prompt and ((lengths > 0) & (lengths != ids.lengths)).any():
                found = "tells the prompt from the response, but every id would be learned"
                remedy = f" Add labels that are -100 in the prompt, in the records or with {advise('map=')}."
            elif agreed(suspects) and not _says_nothing_new(fields(key).numbers, ids, learned):
                found, remedy = "may bear on what is learned, but nothing reads it", self._how_to_use(fields, key, ids)
                if fit.all():
                    remedy += f" To keep it for your loss, pass {advise(token_columns=[*self.token_columns, key])}."
            else:
                continue
            raise Doubt(f"the field {key!r} {found}.{remedy} To leave it out, pass {self._schema()}.")

    def _how_to_use(self, fields: Fields, key: str, ids: Lists) -> str:
        """Advice for an unused list that could be labels or a mask. It keeps the record's other masks in use."""
        numbers, masks = fields(key).numbers, self._usual_masks(fields)
        labels = None if self._detected_labels(fields, ids) is None else self.companions["labels"]
        as_mask = self._schema(labels, [*masks, key])
        if "weight" in plain_name(key) and (fields(key).list_lengths() == ids.lengths).all():
            return f" To weigh the loss by it, pass {as_mask}."
        if numbers is None or len(numbers.flat) != len(ids.flat):
            return ""
        if np.isin(numbers.flat, (0, 1)).all():
            return f" If 1 marks the ids to learn, pass {as_mask}."
        if ((numbers.flat == ids.flat) | (numbers.flat == IGNORED)).all():
            return f" If it is -100 for the ids that are not learned, pass {self._schema(key, masks)}."
        return ""

    def _schema(self, labels: str | None = None, mask: Sequence[str] = ()) -> str:
        return advise(f"schema={self._naming(labels, mask)}")

    def _naming(self, labels: str | None = None, mask: Sequence[str] = ()) -> str:
        """For advice: the schema that names these fields, and reads the same ids as this one."""
        ids = None if self.ids == INPUT_IDS and (labels or mask) else self.ids
        named = {"ids": ids, "condition": self.condition, "labels": labels, "mask": mask[0] if len(mask) == 1 else mask}
        return advise(
            f"ad.Tokens({', '.join((f'{name}={value!r}' for name, value in named.items() if value or value == 0))})"
        )


@functools.lru_cache(1024)
def unused_keys(keys: tuple[str, ...], used: tuple[Field, ...]) -> list[tuple[str, str]]:
    """Each key that is neither used nor a tokenizer's, with its plain name. Most records have the same keys."""
    folded = set(map(fold, used))
    return [
        (key, plain_name(key)) for key in keys if fold(key) not in folded and plain_name(key) not in TOKENIZER_LISTS
    ]


def _are_shifted(labels: np.ndarray, ids: np.ndarray) -> bool:
    """Whether each label is the id after its own, as in the `x` and `y` of a training loop."""
    given = labels[:-1] != IGNORED
    return bool(given.any() and (labels[:-1] == ids[1:])[given].all())


def _says_nothing_new(numbers: Lists | None, ids: Lists, learned: np.ndarray | None) -> bool:
    """Whether the lists are all ones, or repeat the ids or the mask that is in use."""
    if numbers is None:
        return False
    is_new = numbers.any(numbers.flat != 1)
    if agreed(numbers.lengths == ids.lengths):
        for known in (ids.flat, *([] if learned is None else [learned])):
            is_new &= ids.any(numbers.flat != known)
    return not is_new.any()


def _numbered_by_lengths(lengths: Lists, ids: Lists) -> np.ndarray | None:
    """For each id of a packed row, its document's number. None unless the lengths fit the ids."""
    wrong = lengths.any((lengths.flat < 0) | (lengths.flat > len(ids.flat)))
    return None if agreed(wrong | (lengths.sums(lengths.flat) != ids.lengths)) else owners(lengths.flat.astype(int))


def _numbered_by_positions(positions: Lists, ids: Lists) -> np.ndarray | None:
    """For each id, its document's number, found from positions that are 0 where a document starts."""
    return np.cumsum(positions.flat == 0) if agreed(positions.lengths == ids.lengths) else None
