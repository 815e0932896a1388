"""Flags for classifier-free guidance."""

from agnostic_data.adapting import Batch, Random, check_number


class LabelDrop:
    """Adds `label_drop_mask`, bool ``[rows]``, which flags rows for classifier-free guidance and changes nothing else.

    Args:
        probability: The chance that a row is flagged.

    >>> import agnostic_data as ad
    >>> rows = ad.pad(ad.Corpus.from_tokens([[1, 2]] * 2), 2)
    >>> ad.Batches(rows, 2, transform=LabelDrop(1.0))[0]["label_drop_mask"].tolist()
    [True, True]
    """

    adds = ("label_drop_mask",)
    only_adds = True

    def __init__(self, probability: float) -> None:
        self._probability = check_number("probability", probability, maximum=1)

    def __call__(self, batch: Batch, random: Random) -> Batch:
        return {**batch, "label_drop_mask": random.uniform("label drop", len(batch["input_ids"])) < self._probability}
