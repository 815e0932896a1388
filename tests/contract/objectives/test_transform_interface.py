"""What a transform may have besides `__call__`: a check of the rows, and the divisor of the loss."""

import numpy as np
import pytest
import tokenizers

import agnostic_data as ad

CORPUS = ad.Corpus.from_tokens([list(range(5, 5 + size)) for size in range(1, 17)], eos=2, pad=0)
ROWS = ad.pack(CORPUS, 20)
NOISE = ad.MaskedLM(3, 30, probability=0.5)


def first_half(batch, random):
    return {**batch, "loss_weights": batch["loss_weights"] * (np.arange(20) < 10)}


def more_conditions(batch, random):
    return {**batch, "condition_mask": batch["positions"] < 3}


class Halved(ad.MaskedLM):
    def __call__(self, batch, random):
        return first_half(super().__call__(batch, random), random)


class OwnDivisor:
    def __call__(self, batch, random):
        return batch

    def num_targets(self, batch, random):
        return 1000 + len(batch["segment_ids"])


def test_check_learns_of_the_rows_and_may_give_a_replacement():
    class Checked(OwnDivisor):
        def check(self, rows):
            assert (rows.length, rows.layout, rows.packed, rows.conditioned) == (20, "pack", True, False)
            return lambda batch, random: {**batch, "is_eos": batch["input_ids"] == rows.special.eos}

    assert sum(batch["is_eos"].sum() for batch in ad.Batches(ROWS, 4, transform=Checked())) == 16


def test_members_that_have_another_purpose_are_left_alone():
    class Unrelated(OwnDivisor):
        num_targets = 7

        def check(self):
            raise AssertionError

    assert ad.Batches(ROWS, 4, transform=Unrelated()).num_targets(0) == ad.Batches(ROWS, 4).num_targets(0)


@pytest.mark.parametrize(
    "chain",
    [
        [NOISE, first_half],
        [more_conditions, NOISE],
        [ad.LabelDrop(0.5), ad.MaskedLM(3, 30, keep=[2, 6])],
        [Halved(3, 30, probability=0.5)],
    ],
)
def test_a_rank_counts_the_targets_that_a_chain_leaves(chain):
    batches = ad.Batches(ROWS, 6, transform=chain)
    expected = [np.count_nonzero(batch["loss_weights"]) for batch in batches]
    assert [batches.shard(1, 2).num_targets(step) for step in range(len(batches))] == expected


def test_a_divisor_outlasts_later_transforms_and_one_that_changes_the_targets_is_refused():
    assert ad.Batches(ROWS, 4, transform=[OwnDivisor(), more_conditions]).shard(0, 2).num_targets(0) == 1004
    with pytest.raises(ad.DataError, match="Put that transform first"):
        ad.Batches(ROWS, 4, transform=[OwnDivisor(), first_half]).num_targets(0)
    assert ad.Batches(ROWS, 4, transform=[first_half, OwnDivisor()]).num_targets(0) == 1004


def test_a_transforms_own_model_arguments_pass_through_the_transformers_format():
    def copying(batch, random):
        return {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}

    copying.model_arguments = True
    assert list(ad.Batches(ROWS, 4, transform=copying, format="transformers")[0]) == ["input_ids", "labels"]


def test_a_mask_id_outside_a_vocabulary_that_has_its_own_is_refused():
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "[MASK]": 1, "a": 2}, "[UNK]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, mask_token="[MASK]")
    rows = ad.pad(ad.tokenize([{"text": "a"}], tokenizer), 2)
    with pytest.raises(ad.DataError, match="Pass mask_id=1"):
        ad.Batches(rows, 1, transform=ad.MaskedLM(103, 3))
    assert ad.Batches(rows, 1, transform=ad.MaskedLM(1, 3, probability=1)).num_targets(0) == 1


@pytest.mark.parametrize(
    "second", [ad.MaskedLM(259, 260), ad.MaskedDiffusion(300), ad.SpanCorruption(range(300, 320), 256)]
)
def test_noise_on_top_of_noise_is_refused(second):
    rows = ad.blocks(ad.tokenize([{"text": "to be or not " * 9}], "bytes"), 16, tail="drop")
    with pytest.raises(ad.DataError, match="needs clean tokens"):
        ad.Batches(rows, 2, transform=[ad.MaskedLM(259, 260), second])[0]


@pytest.mark.parametrize("name", ["labels", "attention_mask"])
def test_an_extra_cannot_replace_what_span_corruption_makes(name):
    rows = ad.blocks(
        ad.tokenize([{"text": "to be or not " * 9, name: 7}], "bytes", schema=ad.Text(), columns=[name]),
        16,
        tail="drop",
    )
    with pytest.raises(ad.DataError, match=f"makes '{name}'"):
        ad.Batches(rows, 2, transform=ad.SpanCorruption(range(300, 320), 256), extras=[name])[0]
