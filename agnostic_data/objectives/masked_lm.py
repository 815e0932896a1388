"""The masked language modelling of BERT."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np

from agnostic_data.adapting import MAX_ID, Batch, DataError, Random, RowFacts, check_int, check_number


class MaskedLM:
    """BERT's noise. Of the chosen tokens, 80% become `mask_id`, 10% a random id and 10% stay as they are.

    Padding and conditions are never chosen. Afterwards `targets` holds the original tokens, not shifted, and
    `loss_weights` and the new `noise_mask` mark the chosen ones.

    Args:
        mask_id: The id of the mask token.
        vocab_size: Random replacements are drawn from the ids below this.
        probability: The chance that a token is chosen.
        keep: Ids that are never chosen. By default the corpus's BOS and EOS, which for BERT are [CLS] and [SEP].

    >>> import agnostic_data as ad
    >>> rows = ad.pad(ad.Corpus.from_tokens([[5, 6]], eos=2), 4)
    >>> ad.Batches(rows, 1, transform=MaskedLM(3, 10, probability=1.0))[0]["loss_weights"].tolist()
    [[1.0, 1.0, 0.0, 0.0]]
    """

    adds = ("noise_mask",)

    def __init__(
        self, mask_id: int, vocab_size: int, *, probability: float = 0.15, keep: Sequence[int] | None = None
    ) -> None:
        self._mask_id = check_int("mask_id", mask_id, 0, MAX_ID)
        self._vocab_size = check_int("vocab_size", vocab_size, 1, MAX_ID + 1)
        self._probability = check_number("probability", probability, maximum=1)
        if keep is not None and not isinstance(keep, Iterable):
            raise DataError(f"keep is {keep!r}. Pass a list of ids.")
        self._keeps_special = keep is None  # `check` then finds the ids.
        self._keep = [
            check_int("An id in keep", token, 0) for token in (() if keep is None else keep) if token is not None
        ]

    def check(self, rows: RowFacts) -> "MaskedLM":
        """Refuse a `mask_id` that can't be the mask token, and return a copy that knows the rows' BOS and EOS.

        Args:
            rows: What is known of the rows. A mixture passes each of its kinds in turn.
        """
        special, mask_id = rows.special, self._mask_id
        size = max(rows.vocab_size or 0, self._vocab_size)
        remedy = "Pass an id of its own as mask_id." if special.mask is None else f"Pass mask_id={special.mask}."
        if mask_id != special.mask and mask_id in (special.bos, special.eos, special.pad):
            raise DataError(f"mask_id is {mask_id}, which is also the corpus's BOS, EOS or padding. {remedy}")
        if special.mask not in (None, mask_id) and mask_id >= size:  # Without a mask token, the model adds an id.
            raise DataError(f"mask_id is {mask_id}, but the vocabulary has only {size:,} ids. {remedy}")
        checked = copy.copy(self)
        if self._keeps_special:
            checked._keep = sorted({*self._keep, *(one for one in (special.bos, special.eos) if one is not None)})
        return checked

    def __call__(self, batch: Batch, random: Random) -> Batch:
        if "noise_mask" in batch:
            raise DataError("MaskedLM needs clean tokens, and an earlier transform added noise. Keep only one.")
        ids = batch["input_ids"]
        cells = self._chosen_cells(batch, random)
        rows, columns = np.divmod(cells, ids.shape[1])
        action = random.uniform_at("masked action", rows, columns)
        swapped = np.flatnonzero((action >= 0.8) & (action < 0.9))
        random_ids = random.uniform_at("masked replacement", rows[swapped], columns[swapped]) * self._vocab_size

        noised = ids.copy()
        noised.put(cells[action < 0.8], self._mask_id)
        noised.put(cells[swapped], random_ids.astype(ids.dtype))
        chosen = np.zeros(ids.shape, bool)
        chosen.put(cells, True)
        weights = chosen.astype(np.float32)
        return {**batch, "input_ids": noised, "targets": ids, "loss_weights": weights, "noise_mask": chosen}

    def num_targets(self, batch: Batch, random: Random) -> int:
        """How many tokens are chosen. It reads the tokens only to look for those in `keep`.

        Args:
            batch: The global batch, before the noise.
            random: Its random numbers.
        """
        return len(self._chosen_cells(batch, random))

    def _chosen_cells(self, batch: Batch, random: Random) -> np.ndarray:
        """The chosen tokens, as indices into the flattened batch."""
        eligible = (batch["segment_ids"] > 0) & ~batch["condition_mask"]
        cells = np.flatnonzero(eligible & (random.uniform("masked places", eligible.shape) < self._probability))
        return cells[~np.isin(batch["input_ids"].take(cells), self._keep)] if self._keep else cells
