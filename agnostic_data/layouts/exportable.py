"""The `to_dataset` method that rows and mixtures share."""

from typing import Any


class Exportable:
    """Rows that can be handed over as a `datasets.Dataset`."""

    def to_dataset(self, *, ordered: bool = False) -> Any:
        """The rows as a `datasets.Dataset`, in the columns that TRL takes as already tokenized.

        `SFTTrainer` gets `input_ids` and `labels`, and `seq_lengths` if the rows are packed. Padded preferences give
        `RewardTrainer` its `chosen_ids` and `rejected_ids`. There is no padding. A row whose last token has a target
        holds that target as one more token. The rows are written to the cache once, and are read from there.

        The corpus's columns come too. A row of `pad` has one value in each, and any other row has a list, with a value
        for each of its documents.

        Args:
            ordered: Your word that the trainer won't shuffle the dataset. A mixture with phases needs it.

        >>> import agnostic_data as ad
        >>> ad.pack(ad.Corpus.from_tokens([[1, 2], [3]]), 4).to_dataset()[0]
        {'input_ids': [1, 2, 3], 'labels': [-100, 2, -100], 'seq_lengths': [2, 1]}
        """
        # This is the one import from a later layer. It waits until the call, since that layer imports this one.
        from agnostic_data.batches.dataset import to_dataset

        return to_dataset(self, ordered)
