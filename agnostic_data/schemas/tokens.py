"""Records that already hold token ids."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import force_setattr, replace

from agnostic_data.errors import Doubt, RecordError, advise
from agnostic_data.ragged import offsets_of, owners
from agnostic_data.schemas.fields import (
    Field,
    are_given,
    each,
    first_present,
    has_field,
    optional,
    required,
    texts_at,
    top_level_names,
    unclear,
)
from agnostic_data.schemas.number_lists import (
    Disagreement,
    FieldValues,
    Lists,
    agreed,
    checked_rows,
    is_number_list,
    whole_numbers,
)
from agnostic_data.schemas.schema import Encoder, Examples, Schema
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import NUMBER_LISTS, TOKENIZER_LISTS, ReadOptions, fold, plain_name
from agnostic_data.store.token_columns import (
    LABELS,
    WEIGHTS,
    joined_values,
    with_eos_places,
)
from agnostic_data.store.tokenized import IGNORED, PLAIN, CorpusType, Encoded, LossMasks, Tokenized
from agnostic_data.tokenizers.tokenizer import Tokenizer

MASK_KEYS = ("completion_mask", "assistant_masks", "loss_mask")
# A companion is a list that describes a record's ids.
COMPANION_KEYS = ("labels", *MASK_KEYS, "attention_mask", "seq_lengths", "position_ids")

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

    Unless you name a field, a record is refused if it has another list with a number for each id, such as `advantages`,
    that is not among the `token_columns`.

    Args:
        ids: The field that holds the ids. By default it is `input_ids`, `ids` or `tokens`.
        condition: A field that holds a prompt's ids, which go first and are not learned. By default it is
            `condition_input_ids`, in the records that have it.
        labels: A field that is -100 for each id that is not learned. By default it is `labels`, unless you name
            `mask`. The labels only choose among the ids, so they must not be shifted.
        mask: A field that is 1 for each id that is learned and 0 for the others, or a list of such fields. Other values
            are weights, and are multiplied. A field that holds one number, such as `prompt_length`, leaves out that
            many ids after any padding. By default, a record without labels uses its `completion_mask`,
            `assistant_masks` and `loss_mask`.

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
            return cls._detects(record) and has_a_mask(record)
        others = (record[key] for key, _ in _unused_keys(tuple(record), (_INPUT_IDS, *COMPANION_KEYS)))
        return has_a_mask(record) or any(is_number_list(one) and len(one) == len(ids) for one in others)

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
        mask = self.mask
        if ids in _RESPONSE_KEYS and mask is None and self.labels is None and optional(record, *_ROLLOUT_MASKS):
            mask = tuple(key for key in (*MASK_KEYS, *_ROLLOUT_MASKS) if optional(record, key))
        encoder = TokensEncoder(ids, self.condition, self.labels, mask, companions, _is_masked(record, companions))
        if self._names_fields or not isinstance(first := optional(record, str(ids)), list):
            return encoder
        condition = optional(record, _CONDITION_KEY)
        sizes = (len(first), len(first) + (len(condition) if isinstance(condition, list) else 0))
        unrelated = [key for key, value in record.items() if is_number_list(value) and len(value) not in sizes]
        return replace(encoder, unrelated=tuple(sorted(unrelated, key=str)))


def _is_masked(record: Any, companions: dict[str, str]) -> bool:
    return any(isinstance(optional(record, companions.get(key, "")), list) for key in ("labels", *MASK_KEYS))


def has_a_mask(record: Any) -> bool:
    """Whether the record says which of its ids to learn."""
    labels = whole_numbers(optional(record, "labels"))
    return (
        (labels is not None and IGNORED in labels)
        or whole_numbers(mask := optional(record, *MASK_KEYS)) is not None
        or is_number_list(mask)
    )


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


class _Documents(msgspec.Struct):
    """The examples of records of ids, which need no more encoding."""

    ids: Lists
    spans: Lists  # Each item is the start and stop of a learned stretch.
    conditions: np.ndarray  # How many of the ids are the condition, or PLAIN.
    finished: np.ndarray  # Whether the ids already have their special tokens.
    values: dict[str, np.ndarray] = {}  # Each token column's, with a row for each of the ids.

    def __getitem__(self, which: slice | np.ndarray) -> "_Documents":
        values = {name: Lists(flat, self.ids.offsets)[which].flat for name, flat in self.values.items()}
        return _Documents(self.ids[which], self.spans[which], self.conditions[which], self.finished[which], values)

    @classmethod
    def join(cls, parts: Sequence["_Documents"]) -> "_Documents":
        ids, spans, conditions, finished, values = zip(*map(msgspec.structs.astuple, parts), strict=True)
        joined = {  # Only weights may be missing.
            name: joined_values(
                [one.values[name] if name in one.values else np.ones(len(one.ids.flat), np.float32) for one in parts]
            )
            for name in set[str]().union(*values)
        }
        return cls(Lists.join(ids), Lists.join(spans), np.concatenate(conditions), np.concatenate(finished), joined)

    @classmethod
    def of(cls, ids: Lists, learned: np.ndarray | None, given: np.ndarray, packed: np.ndarray) -> "_Documents":
        """`given` counts the ids of each one's condition, which `ids` and `learned` include. It is PLAIN for none."""
        whole = LossMasks.learning_after(given, ids.lengths)
        if learned is None:
            return cls(ids, Lists(whole.spans, offsets_of(whole.span_counts)), given, packed)
        edges = np.union1d(np.flatnonzero(learned[1:] != learned[:-1]) + 1, ids.offsets)
        runs = np.stack([edges[:-1], edges[1:]], axis=1)[learned[edges[:-1]]]
        run_owners = ids.owners(runs[:, 0])
        empty = np.flatnonzero(whole.spans[:, 0] == ids.lengths)  # One with no ids of its own has an empty span.
        span_owners = np.concatenate([run_owners, empty])
        flat = np.concatenate([runs - ids.offsets[run_owners, None], whole.spans[empty]])
        counts = np.bincount(span_owners, minlength=len(given))
        spans = Lists(flat[span_owners.argsort(kind="stable")], offsets_of(counts))
        firsts = np.stack([ids.lengths, ids.lengths], axis=1)
        firsts[counts > 0] = spans.flat[spans.offsets[:-1][counts > 0]]
        conditions = np.where((firsts == whole.spans).all(axis=1), given, firsts[:, 0])
        return cls(ids, spans, conditions, np.ones(len(given), bool))


_Fields = Callable[[Field], FieldValues]
_Masks = dict[Field, np.ndarray]  # Each id's weight, by the field that gives it.


class TokensEncoder(Encoder, frozen=True):
    ids: Field
    condition: Field | None
    labels: Field | None
    mask: Field | Sequence[Field] | None
    companions: dict[str, str]  # Maps each of `COMPANION_KEYS` to the field that plays that part for these ids.
    first_is_masked: bool  # Whether the source's first record has labels or a mask.
    # Lists that are not as long as the first record's ids. If one is later, as an embedding will be, that is chance.
    unrelated: tuple[str, ...] = ()
    token_columns: dict[str, tuple[int, ...]] = msgspec.field(default_factory=dict)  # The shape of each one's rows.

    needs_tokenizer = False

    def keeping(self, names: Sequence[str], first: Any) -> "TokensEncoder":
        """This encoder with token columns, whose shapes the first record shows. Labels among them are no mask."""
        companions = {key: field for key, field in self.companions.items() if key != "labels" or field not in names}
        shapes = {name: checked_rows(required(first, name), name).shape[1:] for name in names}
        return replace(self, companions=companions, first_is_masked=_is_masked(first, companions), token_columns=shapes)

    @property
    def corpus_type(self) -> CorpusType:
        return CorpusType("pair")  # The build corrects this once it has seen every record.

    @property
    def _condition_field(self) -> Field:
        return _CONDITION_KEY if self.condition is None else self.condition

    def read(self, block: Block, tokenizer: Tokenizer | None) -> Examples:
        if not len(block):
            return Examples([], np.arange(0), np.arange(0))
        try:
            documents, records = self._read_alike(block, tokenizer)
        except Disagreement as disagreement:
            groups = np.flatnonzero(disagreement.answers), np.flatnonzero(~disagreement.answers)
            parts = [self.read(block.take(group), tokenizer) for group in groups]
            records = np.concatenate([group[part.records] for group, part in zip(groups, parts, strict=True)])
            order = records.argsort(kind="stable")
            documents, records = _Documents.join([part.items for part in parts])[order], records[order]
        return Examples(documents, records, documents.ids.lengths)

    def _read_alike(self, block: Block, tokenizer: Tokenizer | None) -> tuple[_Documents, np.ndarray]:
        """The documents, and the record of each. Raises `Disagreement` unless all records can be read in one way."""
        fields: _Fields = functools.cache(functools.partial(FieldValues, block))
        condition = self._condition_ids(fields, tokenizer)
        is_response = condition is not None and self.ids == "labels"  # A collator pads these with -100.
        ids = _known_ids(fields(self.ids), tokenizer, IGNORED if is_response else None)
        attention = mask.one_for_each(ids) if (mask := self._companion(fields, "attention_mask")) else None
        is_named = self.labels is not None or self.mask is not None
        mask_fields = _listed(self.mask) if is_named else self._usual_masks(fields)
        masks = {
            one: fields(one).as_weights(ids)
            for one in mask_fields
            if not is_named or fields(one).required().counts() is None
        }
        learned = self._named_learned(fields, ids, masks, attention) if is_named else self._learned(fields, ids, masks)
        values = {
            name: self._token_column(fields(name), ids, condition) for name in self.token_columns if name != WEIGHTS
        }
        weights = [mask for mask in masks.values() if ((mask != 0) & (mask != 1)).any()]
        if weights := weights + ([fields(WEIGHTS).as_weights(ids)] if WEIGHTS in self.token_columns else []):
            values[WEIGHTS] = 1, np.prod(weights, axis=0, dtype=np.float32)
        numbers = self._document_numbers(fields, ids)
        if not self.fields_were_named:
            self._check_unused(block, fields, ids, condition, learned)
        numbers = attention if numbers is None else numbers  # Some packers number the documents there.
        if attention is not None and numbers is not None and not (real := attention != 0).all():
            ids, numbers, learned = ids.where(real), numbers[real], None if learned is None else learned[real]
            values = {name: (before, own[real]) for name, (before, own) in values.items()}
        counts = np.ones(len(block), np.int64)
        if numbers is not None and len(starts := _inner_starts(numbers, ids)):
            counts += np.bincount(ids.owners(starts), minlength=len(block))
            ids = Lists(ids.flat, np.sort(np.concatenate([ids.offsets, starts])))
        lengths = self._companion(fields, "seq_lengths")
        packed = (counts > 1) | bool(lengths and lengths.is_list)
        records = owners(counts)
        given = np.full(len(records), PLAIN)
        flat = {name: own for name, (_, own) in values.items()}
        if condition is not None:
            given[offsets_of(counts)[:-1]] = condition.lengths  # It goes before its record's first document.
            is_own = _are_own(np.maximum(given, 0), ids.lengths)
            ids = Lists(_merged(is_own, condition.flat, ids.flat), offsets_of(np.maximum(given, 0) + ids.lengths))
            learned = None if learned is None else _merged(is_own, False, learned)
            flat = {name: _merged(is_own, *both) for name, both in values.items()}
        return replace(_Documents.of(ids, learned, given, packed[records]), values=flat), records

    def _token_column(self, found: FieldValues, ids: Lists, condition: Lists | None) -> tuple[Any, np.ndarray]:
        """A token column's values for the conditions, or one for them all, and its values for the ids."""
        rows = found.rows(self.token_columns[str(found.field)])
        if condition is None:
            return 0, found.checked(rows, ids)
        if agreed(rows.lengths == ids.lengths + condition.lengths):
            is_own = _are_own(condition.lengths, ids.lengths)
            return rows.flat[~is_own], rows.flat[is_own]
        own = found.checked(rows, ids)
        return (IGNORED, own if own.dtype.kind in "if" else own.astype(np.int64)) if found.field in LABELS else (0, own)

    def _companion(self, fields: _Fields, key: str) -> FieldValues | None:
        """The field that plays this part for the ids, if the records have it."""
        return found if key in self.companions and (found := fields(self.companions[key])).is_given else None

    def _condition_ids(self, fields: _Fields, tokenizer: Tokenizer | None) -> Lists | None:
        condition = fields(self._condition_field)
        if not (condition if self.condition is None else condition.required()).is_given:
            return None
        ids = _known_ids(condition, tokenizer)
        key = _companions_by_name(condition.field).get("attention_mask")
        return ids.where(fields(key).one_for_each(ids) != 0) if key and fields(key).is_given else ids

    def _named_learned(self, fields: _Fields, ids: Lists, masks: _Masks, attention: np.ndarray | None) -> np.ndarray:
        """For each id, whether all the fields that the user named mark it as learned."""
        learned = np.ones(len(ids.flat), bool)
        if self.labels is not None:
            learned &= fields(self.labels).required().one_for_each(ids) != IGNORED
        for field in _listed(self.mask):
            if (counts := fields(field).required().counts()) is None:
                learned &= masks[field] != 0
            else:
                before = np.arange(len(learned) + 1) if attention is None else offsets_of(attention != 0)
                learned &= before[1:] > np.repeat(before[ids.offsets[:-1]] + counts, ids.lengths)
        return learned

    def _learned(self, fields: _Fields, ids: Lists, weights: _Masks) -> np.ndarray | None:
        """For each id, whether the records' usual fields mark it as learned. None if they have none."""
        masks = {str(field): mask != 0 for field, mask in weights.items()}
        learned = self._detected_labels(fields, ids)
        if learned is None and masks:
            learned = np.logical_and.reduce(list(masks.values()))
        for field, mask in masks.items():
            if (learned & ~mask).any():
                raise Doubt(
                    f"the field {field!r} leaves out ids that the labels mark as learned. To choose, pass "
                    + advise(f"schema={self._naming(labels=self.companions['labels'])}")
                    + f" or {self._naming(mask=[*masks])}."
                )
        labels = self._companion(fields, "labels")
        if not self.fields_were_named and bool(masks or (labels and labels.is_list)) != self.first_is_masked:
            raise Doubt(
                "only some records have labels or a mask, and this one differs from the first. Give each record "
                "one, or tokenize the two kinds apart. To learn those without one whole, pass "
                f"{advise(f'schema={self._naming()}')}."
            )
        return learned

    def _usual_masks(self, fields: _Fields) -> list[str]:
        return [self.companions[key] for key in MASK_KEYS if self._companion(fields, key)]

    def _detected_labels(self, fields: _Fields, ids: Lists) -> np.ndarray | None:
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
            otherwise = f"To learn the ids where it is not -100, pass {advise(f'schema={self._naming(labels=field)}')}."
        else:
            otherwise = f"To leave it out, pass {advise(f'schema={self._naming()}')}."
        if labels is not None:
            otherwise += f" If it has each id's class, pass {advise(token_columns=[*self.token_columns, field])}."
        if labels is not None and _are_shifted(labels, ids.flat):
            raise Doubt(
                f"the field {field!r} is shifted, but each label must stand at its own id. Put -100 in front of it "
                f"and drop its last value, in the records or with {advise('map=')}. {otherwise}"
            )
        raise Doubt(f"the field {field!r} is not the ids, so it would not be learned. {as_response} {otherwise}")

    def _document_numbers(self, fields: _Fields, ids: Lists) -> np.ndarray | None:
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
                    f"apart. Correct it. To leave it out, pass {advise(f'schema={self._naming()}')}."
                )
        return None

    def _check_unused(
        self, block: Block, fields: _Fields, ids: Lists, condition: Lists | None, learned: np.ndarray | None
    ) -> None:
        """Refuse a field that may say which ids to learn, or how much, and that nothing reads."""
        with_condition = ids.lengths + (0 if condition is None else condition.lengths)
        has_no_prompt = learned is None and condition is None
        used = (self.ids, _CONDITION_KEY, *self.companions.values(), *self.token_columns)
        for key, name in dict(one for keys in block.key_sets() for one in _unused_keys(keys or (), used)).items():
            lengths = fields(key).list_lengths()
            fit = (lengths == ids.lengths) | (lengths == with_condition)
            suspects = (lengths > 0) & ((fit & (key not in self.unrelated)) | bool(_SIGNALS.fullmatch(name)))
            if name in _PROMPT_SIZES and has_no_prompt and are_given(block, key).any():
                found = "says where the prompt ends, but every id would be learned"
                remedy = f" If it counts the prompt's ids, pass {advise(f'schema={self._naming(mask=[key])}')}."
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
            raise Doubt(
                f"the field {key!r} {found}.{remedy} To leave it out, pass {advise(f'schema={self._naming()}')}."
            )

    def _how_to_use(self, fields: _Fields, key: str, ids: Lists) -> str:
        """Advice for an unused list that could be labels or a mask. It keeps the record's other masks in use."""
        numbers, masks = fields(key).numbers, self._usual_masks(fields)
        labels = None if self._detected_labels(fields, ids) is None else self.companions["labels"]
        as_mask = advise(f"schema={self._naming(labels, [*masks, key])}")
        if "weight" in plain_name(key) and (fields(key).list_lengths() == ids.lengths).all():
            return f" To weigh the loss by it, pass {as_mask}."
        if numbers is None or len(numbers.flat) != len(ids.flat):
            return ""
        if np.isin(numbers.flat, (0, 1)).all():
            return f" If 1 marks the ids to learn, pass {as_mask}."
        if ((numbers.flat == ids.flat) | (numbers.flat == IGNORED)).all():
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

    def encode(self, batch: Sequence[Examples], tokenizer: Tokenizer | None) -> Tokenized:
        joined = _Documents.join([one.items for one in batch if len(one)])
        ids, masks = joined.ids, LossMasks(joined.conditions, joined.spans.lengths, joined.spans.flat)
        values = {name: with_eos_places(name, flat, ids.offsets) for name, flat in joined.values.items()}
        return Tokenized(Encoded(ids.flat, ids.offsets), masks, values)

    def are_finished(self, batch: Sequence[Examples]) -> bool:
        return any(examples.items.finished.any() for examples in batch if len(examples))

    def used_fields(self) -> list[Field]:
        named = [*_listed(self.labels), *_listed(self.mask)]
        of_condition = [key for key in _companions_by_name(self._condition_field).values() if "attention" in key]
        return [self.ids, self._condition_field, *named, *self.companions.values(), *of_condition, *self.token_columns]

    def texts(self, block: Block) -> list[str]:
        return texts_at(block, self.ids)  # This raises the error that the field is not text.


def _known_ids(found: FieldValues, tokenizer: Tokenizer | None, padding: int | None = None) -> Lists:
    """A field's ids, which must be in the tokenizer's vocabulary if there is one."""
    ids = found.required().ids(padding)
    size = tokenizer.vocabulary.size if tokenizer else None
    if size is not None and (highest := ids.flat.max(initial=0)) >= size:
        raise RecordError(
            f"the field {found.field!r} holds {highest}, but the tokenizer has only {size:,} ids. Pass the tokenizer "
            f"that made these ids, or {advise('None', elsewhere='none at all (--tokenizer none)')}."
        )
    return ids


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


def _inner_starts(numbers: np.ndarray, ids: Lists) -> np.ndarray:
    """Where the documents' numbers change within a record."""
    changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    return changes[ids.offsets[ids.owners(changes)] != changes]


def _are_own(given: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each id of some documents that follow `given` ids of a condition, whether it is not the condition's."""
    return np.tile([False, True], len(given)).repeat(np.stack([given, lengths], axis=1).ravel())


def _merged(is_own: np.ndarray, conditions: Any, own: np.ndarray) -> np.ndarray:
    merged = np.empty((len(is_own), *own.shape[1:]), own.dtype)
    merged[is_own], merged[~is_own] = own, conditions
    return merged
