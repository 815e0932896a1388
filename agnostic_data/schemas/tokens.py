"""Records that already hold token ids."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import force_setattr, replace

from agnostic_data.errors import Doubt, RecordError, advise
from agnostic_data.schemas import token_masks
from agnostic_data.schemas.fields import (
    Field,
    first_present,
    has_field,
    optional,
    required,
    text_at,
    top_level_names,
    unclear,
)
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Encoder, Schema
from agnostic_data.schemas.token_masks import COMPANION_KEYS, MASK_KEYS, is_number_list
from agnostic_data.sources.types import NUMBER_LISTS, TOKENIZER_LISTS, ReadOptions, fold, plain_name
from agnostic_data.store.tokenized import IGNORED, PLAIN, CorpusType, Encoded, LossMasks, Tokenized, checked_ids
from agnostic_data.tokenizers.tokenizer import Tokenizer

_INPUT_IDS = "input_ids"
_ID_KEYS = (_INPUT_IDS, "ids", "tokens")
_CONDITION_KEY = "condition_input_ids"
# TRL and verl keep these masks beside a response's own ids, where 1 marks what the model wrote. Beside any other ids
# they are someone else's convention, in which 1 may as well mark the tool.
_RESPONSE_KEYS = ("completion_ids", "response_ids")
_ROLLOUT_MASKS = ("tool_mask", "env_mask", "response_mask")

# The names below are as `plain_name` spells them. These lists bear on the loss whatever their length, which in a
# rollout is the response's.
_SIGNALS = re.compile(r".*(mask|label|labelid|target|targetid|weight|advantage|logprob|logp|logit|seqlen|doclen)s?")
# These tell the prompt from the response, which matters unless a mask does too.
_PROMPT_SIZES = (
    *(f"{side}{size}" for side in ("prompt", "promptids", "prefix", "source") for size in ("len", "length")),
    *("responsestart", "completionstart"),
)
_SIDES = re.compile(r"(prompt|completion|response)(s|ids|inputids|tokenids)")


class Tokens(Schema, frozen=True):
    """A schema for records that already hold token ids. It needs no tokenizer.

    Ids whose `attention_mask` is 0 are left out. A record that is already packed, as its `seq_lengths` or
    `position_ids` show, gives a document for each sequence. If any record is packed, or has labels or a mask, the ids
    are taken to hold their special tokens, and layouts add BOS or EOS only if you ask.

    Unless you name a field, a record is refused if it has another list with a number for each id, such as `advantages`.

    Args:
        ids: The field that holds the ids. By default it is `input_ids`, `ids` or `tokens`.
        condition: A field that holds a prompt's ids, which go first and are not learned. By default it is
            `condition_input_ids`, in the records that have it.
        labels: A field that is -100 for each id that is not learned. By default it is `labels`, unless you name
            `mask`. The labels only choose among the ids, so they must not be shifted.
        mask: A field that is 1 for each id that is learned and 0 for the others, or a list of fields that must all be
            1. A field that holds one number, such as `prompt_length`, leaves out that many ids after any padding. By
            default, a record without labels uses its `completion_mask`, `assistant_masks` and `loss_mask`.

    >>> import agnostic_data as ad
    >>> corpus = ad.tokenize([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}], None, schema=ad.Tokens())
    >>> batch = ad.Batches(ad.pad(corpus, 3), 1)[0]
    >>> batch["input_ids"].tolist(), batch["targets"][batch["loss_weights"] > 0].tolist()
    ([[5, 6, 7]], [7])
    """

    ids: Field | None = None
    condition: Field | None = None
    labels: Field | None = None
    mask: Field | Sequence[Field] | None = None

    _field_arguments = ("ids", "condition", "labels", "mask")
    _usual_keys = (*_ID_KEYS, _CONDITION_KEY)
    _extra_keys = (*COMPANION_KEYS, "condition_attention_mask")

    @classmethod
    def _detects(cls, record: Any) -> bool:
        return has_field(record, _INPUT_IDS)

    @classmethod
    def _claims(cls, record: Any) -> bool:
        ids = optional(record, _INPUT_IDS)
        if not isinstance(ids, list):
            return cls._detects(record) and token_masks.has_a_mask(record)
        others = (record[key] for key, _ in _unused_keys(tuple(record), (_INPUT_IDS, *COMPANION_KEYS)))
        return token_masks.has_a_mask(record) or any(is_number_list(one) and len(one) == len(ids) for one in others)

    def _check_argument(self, name: str, value: Any, annotation: Any) -> None:
        if name == "mask" and value and isinstance(value, list | tuple):
            force_setattr(self, name, tuple(value) if len(value) > 1 else value[0])
        for one in value if name == "mask" and value and isinstance(value, list | tuple) else [value]:
            super()._check_argument(name, one, annotation)

    def _read_options(self, options: ReadOptions) -> ReadOptions:
        options = Schema._read_options(replace(self, mask=None), options)
        fields = [key for ids in (self.ids, self.condition) for key in _companions_by_name(ids).values()]
        names = [name for field in (*fields, *_listed(self.mask)) for name in top_level_names(field)]
        checked = map(plain_name, _ROLLOUT_MASKS) if self._names_fields else (NUMBER_LISTS, *_PROMPT_SIZES)
        return replace(
            options,
            columns=tuple(sorted({*options.columns, *(name for name in names if isinstance(name, str))})),
            numbered=options.numbered or any(isinstance(name, int) for name in names),
            extra_columns=tuple(sorted({*options.extra_columns, *checked})),
        )

    def _encoder(self, record: Any, tokenizer: Tokenizer | None) -> Encoder:
        ids = first_present(record, _ID_KEYS) if self.ids is None else self.ids
        if ids is None:
            raise unclear(record, advise("ad.Tokens", ids=...))
        companions = _companions_by_name(ids)
        if not companions and not has_field(record, _INPUT_IDS):  # Plain `labels` would describe `input_ids`.
            companions = {key: key for key in COMPANION_KEYS if key not in (ids, self.condition)}
        masked = any(isinstance(optional(record, companions.get(key, "")), list) for key in ("labels", *MASK_KEYS))
        mask = self.mask
        if ids in _RESPONSE_KEYS and mask is None and self.labels is None and optional(record, *_ROLLOUT_MASKS):
            mask = tuple(key for key in (*MASK_KEYS, *_ROLLOUT_MASKS) if optional(record, key))
        encoder = TokensEncoder(ids, self.condition, self.labels, mask, companions, masked)
        if self._names_fields or not isinstance(first := optional(record, str(ids)), list):
            return encoder
        condition = optional(record, _CONDITION_KEY)
        sizes = (len(first), len(first) + (len(condition) if isinstance(condition, list) else 0))
        unrelated = [key for key, value in record.items() if is_number_list(value) and len(value) not in sizes]
        return replace(encoder, unrelated=tuple(sorted(unrelated, key=str)))


def _listed(masks: Field | Sequence[Field] | None) -> Sequence[Field]:
    return () if masks is None else (masks,) if isinstance(masks, str | int) else masks


@functools.lru_cache(1024)
def _unused_keys(keys: tuple[str, ...], used: tuple[Field, ...]) -> list[tuple[str, str]]:
    """Each key that is neither used nor a tokenizer's, with its plain name. Most records have the same keys."""
    folded = set(map(fold, used))
    return [
        (key, plain_name(key)) for key in keys if fold(key) not in folded and plain_name(key) not in TOKENIZER_LISTS
    ]


def _companions_by_name(ids: Field | None) -> dict[str, str]:
    """The fields that are named after a field of ids, as `chosen_labels` is after `chosen_input_ids`."""
    if not isinstance(ids, str) or _INPUT_IDS not in ids:
        return {}
    return {key: ids.replace(_INPUT_IDS, key) for key in COMPANION_KEYS}


class _Example(msgspec.Struct, gc=False):
    ids: np.ndarray
    condition: int  # How many of the ids are the condition, or PLAIN.
    spans: list[Any]
    finished: bool  # Whether the ids already have their special tokens.

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, condition: np.ndarray | None, ids: np.ndarray, learned: np.ndarray | None, packed: bool) -> "_Example":
        given = 0 if condition is None else len(condition)
        whole = ids if condition is None else np.concatenate([condition, ids])
        if learned is None or learned.all():
            spans = [(given, len(whole))]
            return cls(whole, PLAIN if condition is None else given, spans, packed or learned is not None)
        spans = (token_masks.runs_of(learned) + given).tolist()
        return cls(whole, spans[0][0] if spans else len(whole), spans, finished=True)


class TokensEncoder(Encoder, frozen=True):
    ids: Field
    condition: Field | None
    labels: Field | None
    mask: Field | Sequence[Field] | None
    companions: dict[str, str]  # Maps each of `COMPANION_KEYS` to the field that plays that part for these ids.
    first_is_masked: bool  # Whether the source's first record has labels or a mask.
    # Lists that are not as long as the first record's ids. If one is later, as an embedding will be, that is chance.
    unrelated: tuple[str, ...] = ()

    needs_tokenizer = False

    @property
    def corpus_type(self) -> CorpusType:
        return CorpusType("pair")  # The build corrects this once it has seen every record.

    @property
    def _condition_field(self) -> Field:
        return _CONDITION_KEY if self.condition is None else self.condition

    def _companion(self, record: Any, key: str) -> Any:
        return optional(record, self.companions[key]) if key in self.companions else None

    def read(self, record: Any, tokenizer: Tokenizer | None, notices: Notices) -> list[_Example]:
        condition = self._condition_ids(record, tokenizer)
        is_response = condition is not None and self.ids == "labels"  # A collator pads these with -100.
        ids = _known_ids(required(record, self.ids), self.ids, tokenizer, IGNORED if is_response else None)
        if list(record) == [self.ids] and self.labels is None and self.mask is None and not self.first_is_masked:
            return [_Example.of(condition, ids, None, False)]  # Bare ids are common, and need no more look-ups.
        attention = self._companion(record, "attention_mask")
        if attention is not None:
            attention = token_masks.one_for_each(attention, self.companions["attention_mask"], len(ids))
        is_named = self.labels is not None or self.mask is not None
        learned = self._named_learned(record, len(ids), attention) if is_named else self._learned(record, ids)
        numbers = self._document_numbers(record, len(ids))
        if not self.fields_were_named:
            self._check_unused(record, ids, condition, learned)
        if attention is not None:
            real = attention != 0
            numbers = (attention if numbers is None else numbers)[real]  # Some packers number the documents here.
            ids, learned = ids[real], None if learned is None else learned[real]
        starts = [] if numbers is None else (np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()
        packed = bool(starts) or isinstance(self._companion(record, "seq_lengths"), list)
        return [
            _Example.of(None if start else condition, ids[start:stop], _cut(learned, start, stop), packed)
            for start, stop in itertools.pairwise([0, *starts, len(ids)])
        ]

    def _condition_ids(self, record: Any, tokenizer: Tokenizer | None) -> np.ndarray | None:
        field = self._condition_field
        value = optional(record, _CONDITION_KEY) if self.condition is None else required(record, field)
        if value is None:
            return None
        ids = _known_ids(value, field, tokenizer)
        key = _companions_by_name(field).get("attention_mask")
        if key is not None and (attention := optional(record, key)) is not None:
            return ids[token_masks.one_for_each(attention, key, len(ids)) != 0]
        return ids

    def _named_learned(self, record: Any, num_ids: int, attention: np.ndarray | None) -> np.ndarray:
        """For each id, whether all the fields that the user named mark it as learned."""
        learned = np.ones(num_ids, bool)
        if self.labels is not None:
            learned &= token_masks.one_for_each(required(record, self.labels), self.labels, num_ids) != IGNORED
        for field in _listed(self.mask):
            if type(value := required(record, field)) is int and value >= 0:
                learned &= np.cumsum(np.ones(num_ids, bool) if attention is None else attention != 0) > value
            else:
                learned &= token_masks.learned_by_mask(value, field, num_ids)
        return learned

    def _learned(self, record: Any, ids: np.ndarray) -> np.ndarray | None:
        """For each id, whether the record's usual fields mark it as learned. None if it has none."""
        masks = {
            field: token_masks.learned_by_mask(optional(record, field), field, len(ids))
            for field in self._usual_masks(record)
        }
        learned = self._detected_labels(record, ids)
        if learned is None and masks:
            learned = np.logical_and.reduce(list(masks.values()))
        for field, mask in masks.items():
            if (learned & ~mask).any():
                raise Doubt(
                    f"the field {field!r} leaves out ids that the labels mark as learned. To choose, pass "
                    + advise(f"schema={self._naming(labels=self.companions['labels'])}")
                    + f" or {self._naming(mask=[*masks])}."
                )
        is_masked = bool(masks) or isinstance(self._companion(record, "labels"), list)
        if not self.fields_were_named and is_masked != self.first_is_masked:
            raise Doubt(
                "only some records have labels or a mask, and this one differs from the first. Give each record "
                "one, or tokenize the two kinds apart. To learn those without one whole, pass "
                f"{advise(f'schema={self._naming()}')}."
            )
        return learned

    def _usual_masks(self, record: Any) -> list[str]:
        return [self.companions[key] for key in MASK_KEYS if self._companion(record, key) is not None]

    def _detected_labels(self, record: Any, ids: np.ndarray) -> np.ndarray | None:
        """Which ids the labels mark as learned. None if they are something else, such as classes."""
        value = self._companion(record, "labels")
        if not isinstance(value, list) or (value and isinstance(value[0], str)):
            return None
        field, has_ignored = self.companions["labels"], IGNORED in value
        as_response = (
            f"If it is the response, pass {advise(f'schema=ad.Tokens(ids={field!r}, condition={self.ids!r})')}."
        )
        if len(value) != len(ids) and has_ignored:
            raise RecordError(f"the field {field!r} does not have one value for each of the ids. {as_response}")
        labels = token_masks.one_for_each(value, field, len(ids)) if has_ignored else token_masks.whole_numbers(value)
        if labels is None or len(labels) != len(ids):
            labels = None
        elif ((labels == ids) | (labels == IGNORED)).all():
            return labels != IGNORED
        if not has_ignored and self.fields_were_named:
            return None
        if has_ignored:
            otherwise = f"To learn the ids where it is not -100, pass {advise(f'schema={self._naming(labels=field)}')}."
        else:
            otherwise = f"To leave it out, pass {advise(f'schema={self._naming()}')}."
        if labels is not None and token_masks.are_shifted(labels, ids):
            raise Doubt(
                f"the field {field!r} is shifted, but each label must stand at its own id. Put -100 in front of it "
                f"and drop its last value, in the records or with {advise('map=')}. {otherwise}"
            )
        raise Doubt(f"the field {field!r} is not the ids, so it would not be learned. {as_response} {otherwise}")

    def _document_numbers(self, record: Any, num_ids: int) -> np.ndarray | None:
        """For each id, a number that changes where a document starts. None if the record doesn't say."""
        readers = {"seq_lengths": token_masks.numbered_by_lengths, "position_ids": token_masks.numbered_by_positions}
        for key, numbered in readers.items():
            if not isinstance(value := self._companion(record, key), list):
                continue
            if (numbers := numbered(value, num_ids)) is not None:
                return numbers
            if not self.fields_were_named:
                raise Doubt(
                    f"the field {self.companions[key]!r} does not fit the ids, so it can't tell packed documents "
                    f"apart. Correct it. To leave it out, pass {advise(f'schema={self._naming()}')}."
                )
        return None

    def _check_unused(
        self, record: dict[str, Any], ids: np.ndarray, condition: np.ndarray | None, learned: np.ndarray | None
    ) -> None:
        """Refuse a field that may say which ids to learn, or how much, and that nothing reads."""
        sizes = (len(ids), len(ids) + (0 if condition is None else len(condition)))
        has_no_prompt = learned is None and condition is None
        for key, name in _unused_keys(tuple(record), (self.ids, _CONDITION_KEY, *self.companions.values())):
            value, remedy = record[key], ""
            if name in _PROMPT_SIZES and has_no_prompt and value:
                found = "says where the prompt ends, but every id would be learned"
                remedy = f" If it counts the prompt's ids, pass {advise(f'schema={self._naming(mask=[key])}')}."
            elif not is_number_list(value) or name == "conditionattentionmask":
                continue
            elif _SIDES.fullmatch(name) and has_no_prompt and len(value) != len(ids):
                found = "tells the prompt from the response, but every id would be learned"
                remedy = f" Add labels that are -100 in the prompt, in the records or with {advise('map=')}."
            elif (len(value) in sizes and key not in self.unrelated) or _SIGNALS.fullmatch(name):
                if value in (ids.tolist(), [1] * len(value)) or (learned is not None and value == learned.tolist()):
                    continue  # It says nothing new.
                found, remedy = "may bear on what is learned, but nothing reads it", self._how_to_use(record, key, ids)
            else:
                continue
            raise Doubt(
                f"the field {key!r} {found}.{remedy} To leave it out, pass {advise(f'schema={self._naming()}')}."
            )

    def _how_to_use(self, record: dict[str, Any], key: str, ids: np.ndarray) -> str:
        """Advice for an unused list that could be labels or a mask. It keeps the record's other masks in use."""
        numbers = token_masks.whole_numbers(record[key])
        if numbers is None or len(numbers) != len(ids):
            return ""
        masks = self._usual_masks(record)
        if np.isin(numbers, (0, 1)).all():
            labels = None if self._detected_labels(record, ids) is None else self.companions["labels"]
            return f" If 1 marks the ids to learn, pass {advise(f'schema={self._naming(labels, [*masks, key])}')}."
        if ((numbers == ids) | (numbers == IGNORED)).all():
            return (
                f" If it is -100 for the ids that are not learned, pass {advise(f'schema={self._naming(key, masks)}')}."
            )
        return ""

    def _naming(self, labels: str | None = None, mask: Sequence[str] = ()) -> str:
        """For advice: the schema that names these fields, and reads the same ids as this one."""
        ids = None if self.ids == _INPUT_IDS and (labels or mask) else self.ids
        named = {"ids": ids, "condition": self.condition, "labels": labels, "mask": mask[0] if len(mask) == 1 else mask}
        return advise(
            f"ad.Tokens({', '.join((f'{name}={value!r}' for name, value in named.items() if value or value == 0))})"
        )

    def encode(self, examples: list[_Example], tokenizer: Tokenizer | None) -> Tokenized:
        tokens = Encoded.of([example.ids for example in examples])
        masks = LossMasks.of([example.condition for example in examples], [example.spans for example in examples])
        return Tokenized(tokens, masks)

    def are_finished(self, examples: list[_Example]) -> bool:
        return any(example.finished for example in examples)

    def used_fields(self) -> list[Field]:
        named = [*_listed(self.labels), *_listed(self.mask)]
        of_condition = [key for key in _companions_by_name(self._condition_field).values() if "attention" in key]
        return [self.ids, self._condition_field, *named, *self.companions.values(), *of_condition]

    def texts(self, record: Any) -> list[str]:
        return [text_at(record, self.ids)]  # This raises the error that the field is not text.


def _cut(learned: np.ndarray | None, start: int, stop: int) -> np.ndarray | None:
    return None if learned is None else learned[start:stop]


def _known_ids(value: Any, field: Field, tokenizer: Tokenizer | None, padding: int | None = None) -> np.ndarray:
    """A field's ids, which must be in the tokenizer's vocabulary if there is one."""
    ids = checked_ids(value, f"the field {field!r}", padding)
    size = tokenizer.vocabulary.size if tokenizer else None
    if size is not None and ids.max(initial=0) >= size:
        raise RecordError(
            f"the field {field!r} holds {ids.max()}, but the tokenizer has only {size:,} ids. Pass the tokenizer "
            f"that made these ids, or {advise('None', elsewhere='none at all (--tokenizer none)')}."
        )
    return ids
