"""The noise of masked diffusion models, for whole segments as in LLaDA or for blocks as in BD3-LM."""

import copy
from collections.abc import Mapping

import numpy as np

from agnostic_data.adapting import MAX_ID, Batch, DataError, Random, RowFacts, check_int

LOWEST_LEVEL = 0.001  # It keeps every weight at 1,000 or below.


class MaskedDiffusion:
    """Each segment draws a level from 0.001 to 1, and each of its learned tokens is masked with that probability.

    Afterwards `targets` holds the clean ids, not shifted, and `loss_weights` is 1 / level where a token is masked.
    The new `noise_mask` marks those tokens, and `noise_level` has each token's level, or 0 in padding. Divide the
    weighted loss by `Batches.num_targets`, which counts the tokens that could have been masked.

    Conditions, BOS, padding and whatever a chat does not learn stay clean. EOS is masked like any other token, and so
    is padding under `train_on_padding`. Where chats are split across rows, a segment's first token stays clean.

    Args:
        mask_id: The id of the mask token. It may lie beyond the tokenizer's ids.
        block: If given, each block of this many tokens draws its own level. Blocks are counted from their segment's
            start. It must divide the rows' length.

    >>> import agnostic_data as ad
    >>> rows = ad.pad(ad.Corpus.from_tokens([[7, 8]], conditions=[[5, 6]], eos=2), 6)
    >>> batches = ad.Batches(rows, 1, transform=MaskedDiffusion(9))
    >>> batches[0]["targets"].tolist(), batches.num_targets(0)
    ([[5, 6, 7, 8, 2, 2]], 3)
    """

    adds = ("noise_mask", "noise_level")
    weighs_targets = True

    def __init__(self, mask_id: int, block: int | None = None) -> None:
        self._mask_id = check_int("mask_id", mask_id, 0, MAX_ID)
        self._block = None if block is None else check_int("block", block, 1, MAX_ID)
        # `check` fills these in.
        self._bos: int | None = None
        self._eos: int | None = None
        self._has_text = False  # Whether any source is plain text.
        self._splits_chats = False
        self._joins_documents = False  # Whether a segment may hold several documents.

    def check(self, rows: RowFacts) -> "MaskedDiffusion":
        """Refuse a block or a mask id that doesn't suit the rows, and return a copy that knows them.

        Args:
            rows: What is known of the rows. A mixture passes each of its kinds in turn.
        """
        if self._block is not None and rows.length % self._block:
            nearest = next(size for size in range(min(self._block, rows.length), 0, -1) if rows.length % size == 0)
            raise DataError(
                f"Blocks of {self._block:,} tokens don't divide rows of {rows.length:,}. "
                f"Set the transform's block to {nearest}."
            )
        special = rows.special
        if self._mask_id != special.mask and self._mask_id in (special.bos, special.eos, special.pad):
            unused = rows.vocab_size if special.mask is None else special.mask
            remedy = "Choose another mask_id." if unused is None else f"Set the transform's mask_id to {unused}."
            raise DataError(f"Masked tokens would look like BOS, EOS or padding, with the id {self._mask_id}. {remedy}")
        checked = copy.copy(self)
        if special.bos is not None:  # In a mixture, a source of ids may not know it.
            checked._bos, checked._eos = special.bos, special.eos
        checked._has_text |= not rows.conditioned
        checked._splits_chats |= rows.splits_chats
        checked._joins_documents |= rows.layout == "blocks"
        return checked

    def __call__(self, batch: Batch, random: Random) -> Batch:
        if "noise_mask" in batch:
            raise DataError("MaskedDiffusion needs clean tokens, and an earlier transform added noise. Keep only one.")
        ids = batch["input_ids"]
        weights = self._token_weights(batch)
        levels = self._levels(batch["positions"], random)
        masked = (weights != 0) & (random.uniform("diffusion places", ids.shape) < levels)
        return {
            **batch,
            "input_ids": np.where(masked, self._mask_id, ids),
            "targets": ids,
            "loss_weights": weights * masked / levels,
            "noise_mask": masked,
            "noise_level": levels * (batch["segment_ids"] > 0),
        }

    def num_targets(self, batch: Mapping[str, np.ndarray], random: Random) -> int:
        """How many tokens could have been masked.

        Args:
            batch: The global batch, before the noise.
            random: Not used, since the count doesn't depend on the draws.
        """
        return int(np.count_nonzero(self._token_weights(batch)))

    def _levels(self, positions: np.ndarray, random: Random) -> np.ndarray:
        """Each token's level, which is drawn at the first column of its block or segment."""
        starts = np.flatnonzero((positions if self._block is None else positions % self._block) == 0)
        draws = random.uniform_at("diffusion levels", *np.divmod(starts, positions.shape[1]))
        levels = (LOWEST_LEVEL + (1 - LOWEST_LEVEL) * draws).astype(np.float32)
        return levels.repeat(np.diff(starts, append=positions.size)).reshape(positions.shape)

    def _token_weights(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        """The weight of each token in its own column. It is 0 where a token must stay clean."""
        # A column's weight is for the next token, so each moves one column to the right.
        weights = np.roll(batch["loss_weights"], 1, axis=1).astype(np.float32, copy=False)
        # No column predicts a segment's first token, so the batch doesn't say whether it is learned.
        is_first = batch["positions"] == 0
        if self._splits_chats:  # It may be one that a chat does not learn.
            weights[is_first] = 0
        else:  # Unless it is a condition, it weighs as much as the token after it, if there is one.
            is_alone = np.roll(is_first, -1, axis=1)[is_first]
            own = np.where(is_alone, batch["segment_ids"][is_first] > 0, batch["loss_weights"][is_first])
            weights[is_first] = own * ~batch["condition_mask"][is_first]
        if self._bos is not None and (self._joins_documents or self._has_text):
            weights[self._find_bos(batch["input_ids"], is_first)] = 0
        elif (
            self._bos is not None and weights[is_first].any()
        ):  # A prompt's BOS has none, so pairs need no tokens read.
            weights[is_first & (batch["input_ids"] == self._bos)] = 0
        return weights

    def _find_bos(self, ids: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        """Where the rows have a BOS. If EOS has the same id, as in GPT-2, a BOS starts a segment or follows an EOS."""
        has_id: np.ndarray = ids == self._bos
        if self._bos != self._eos:
            return has_id
        return has_id & (is_first | np.roll(has_id, 1, axis=1) if self._joins_documents else is_first)
