"""Read records that already hold token ids. token_doubts.py judges the lists that the user did not name."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import force_setattr, replace

from agnostic_data.errors import RecordError, advise
from agnostic_data.ragged import offsets_of, owners
from agnostic_data.schemas.fields import (
    Field,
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
from agnostic_data.schemas.token_doubts import (
    COMPANION_KEYS,
    CONDITION_KEY,
    INPUT_IDS,
    MASK_KEYS,
    PROMPT_SIZES,
    Fields,
    Masks,
    UsualLists,
    unused_keys,
)
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import NUMBER_LISTS, ReadOptions, plain_name
from agnostic_data.store.token_columns import LABELS, WEIGHTS, joined_values, with_eos_places
from agnostic_data.store.tokenized import IGNORED, PLAIN, CorpusType, Encoded, LossMasks, Tokenized
from agnostic_data.tokenizers.tokenizer import Tokenizer

_ID_KEYS = (INPUT_IDS, "ids", "tokens")
# TRL and verl keep these masks beside a response's own ids, where 1 marks what the model wrote. Beside any other ids
# they are someone else's convention, in which 1 may as well mark the tool.
_RESPONSE_KEYS = ("completion_ids", "response_ids")
_ROLLOUT_MASKS = ("tool_mask", "env_mask", "response_mask")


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
    _usual_keys = (*_ID_KEYS, CONDITION_KEY)
    _extra_keys = (*COMPANION_KEYS, "condition_attention_mask")

    @classmethod
    def _detects(cls, record: Any) -> bool:
        return has_field(record, INPUT_IDS)

    @classmethod
    def _claims(cls, record: Any) -> bool:
        ids = optional(record, INPUT_IDS)
        if not isinstance(ids, list):
            return cls._detects(record) and has_a_mask(record)
        others = (record[key] for key, _ in unused_keys(tuple(record), (INPUT_IDS, *COMPANION_KEYS)))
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
        checked = map(plain_name, _ROLLOUT_MASKS) if self._names_fields else (NUMBER_LISTS, *PROMPT_SIZES)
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
        if not companions and not has_field(record, INPUT_IDS):  # Plain `labels` would describe `input_ids`.
            companions = {key: key for key in COMPANION_KEYS if key not in (ids, self.condition)}
        mask = self.mask
        if ids in _RESPONSE_KEYS and mask is None and self.labels is None and optional(record, *_ROLLOUT_MASKS):
            mask = tuple(key for key in (*MASK_KEYS, *_ROLLOUT_MASKS) if optional(record, key))
        encoder = TokensEncoder(ids, self.condition, self.labels, mask, companions, _is_masked(record, companions))
        if self._names_fields or not isinstance(first := optional(record, str(ids)), list):
            return encoder
        condition = optional(record, CONDITION_KEY)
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


def _companions_by_name(ids: Field | None) -> dict[str, str]:
    """The fields that are named after a field of ids, as `chosen_labels` is after `chosen_input_ids`."""
    if not isinstance(ids, str) or INPUT_IDS not in ids:
        return {}
    return {key: ids.replace(INPUT_IDS, key) for key in COMPANION_KEYS}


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


class TokensEncoder(UsualLists, frozen=True):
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
        return CONDITION_KEY if self.condition is None else self.condition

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
        fields: Fields = functools.cache(functools.partial(FieldValues, block))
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
        learned = (
            self._named_learned(fields, ids, masks, attention) if is_named else self._usual_learned(fields, ids, masks)
        )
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

    def _condition_ids(self, fields: Fields, tokenizer: Tokenizer | None) -> Lists | None:
        condition = fields(self._condition_field)
        if not (condition if self.condition is None else condition.required()).is_given:
            return None
        ids = _known_ids(condition, tokenizer)
        key = _companions_by_name(condition.field).get("attention_mask")
        return ids.where(fields(key).one_for_each(ids) != 0) if key and fields(key).is_given else ids

    def _named_learned(self, fields: Fields, ids: Lists, masks: Masks, attention: np.ndarray | None) -> np.ndarray:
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
