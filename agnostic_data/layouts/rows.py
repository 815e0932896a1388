"""The `Rows` that users hold."""

from typing import Any

from agnostic_data.api.corpus import Corpus
from agnostic_data.errors import counted
from agnostic_data.layouts.layout import Stats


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


class Rows(Exportable):
    """A plan that says which tokens go in which row. `blocks`, `pack` and `pad` make one, and `Batches` reads it.

    Args:
        layout: The plan itself. Call `blocks`, `pack` or `pad` to get rows; don't construct this class.
        by_default: Whether `overflow` or `tail` was left to its default.

    >>> import agnostic_data as ad
    >>> rows = ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4], [5, 6]]), 4)
    >>> len(rows), rows.length, rows.stats.fill
    (2, 4, 0.75)
    """

    def __init__(self, layout: Any, by_default: bool = False) -> None:
        self._layout = layout
        self._by_default = by_default

    def __len__(self) -> int:
        return self._layout.num_rows

    def __repr__(self) -> str:
        stats = self.stats
        return (
            f"Rows({self._layout.name}: {counted(len(self), 'row')} of {self.length:,}, {stats.fill:.1%} full; tokens: "
            f"{stats.tokens_kept:,} kept, {stats.tokens_cut:,} cut, {stats.tokens_dropped:,} dropped)"
        )

    @property
    def corpus(self) -> Corpus:
        """The documents that the rows are made of."""
        return Corpus(self._layout.table)

    @property
    def length(self) -> int:
        """How many tokens a row has room for, BOS and EOS included."""
        return self._layout.length

    @property
    def stats(self) -> Stats:
        """The `fill`, and how many tokens and documents were kept, cut and dropped."""
        return self._layout.stats
