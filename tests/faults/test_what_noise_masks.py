"""Which tokens the objectives may mask."""

import numpy as np
import pytest
import tokenizers

import agnostic_data as ad

T = ad.Corpus.from_tokens


def chosen(rows, **options):
    batches = ad.Batches(rows, len(rows), transform=ad.MaskedLM(4, 9, probability=1, **options))
    assert batches.num_targets(0) == batches[0]["noise_mask"].sum()
    return set(batches[0]["targets"][batches[0]["noise_mask"]].tolist())


def test_masked_lm_keeps_berts_cls_and_sep_as_its_tokenizer_marks_them():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    rows = ad.pad(ad.tokenize([{"text": "a b"}], tokenizer), 6)
    theirs = tokenizer("a b", return_special_tokens_mask=True)
    plain = {token for token, special in zip(theirs.input_ids, theirs.special_tokens_mask, strict=True) if not special}
    assert chosen(rows) == plain == {5, 6}
    assert chosen(rows, keep=()) == set(theirs.input_ids)
    assert chosen(rows, keep=[5]) == {2, 3, 6}


def test_one_masked_lm_serves_corpora_with_different_special_ids():
    noise = ad.MaskedLM(4, 9, probability=1)
    for eos, expected in ((2, [0, 1, 0]), (3, [1, 0, 0])):
        batch = ad.Batches(ad.pad(T([[2, 3]], eos=eos), 3, eos=True), 1, transform=noise)[0]
        assert batch["noise_mask"].tolist() == [expected]


@pytest.mark.parametrize("noise", [lambda mask_id: ad.MaskedLM(mask_id, 9, probability=1), ad.MaskedDiffusion])
def test_a_mask_id_that_is_also_eos_is_refused(noise):
    rows = ad.pad(T([[5, 6]], eos=2), 3)
    with pytest.raises(ad.DataError, match="BOS, EOS or padding.*mask_id"):
        ad.Batches(rows, 1, transform=noise(2))
    assert ad.Batches(rows, 1, transform=noise(7)).num_targets(0) >= 2


def test_a_tokenizer_without_a_mask_token_leaves_its_id_to_the_model():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "a": 1}, "[UNK]"))
    rows = ad.pad(ad.tokenize([{"text": "a"}] * 20, words), 2)
    assert 64 in ad.Batches(rows, 20, transform=ad.MaskedLM(64, 2, probability=1))[0]["input_ids"]


def ever_masked(rows):
    batches = ad.Batches(rows, 10, shuffle=False, epochs=None, transform=ad.MaskedDiffusion(99))
    steps = [batches[step] for step in range(40)]
    return {token for batch in steps for token in batch["targets"][batch["noise_mask"]].tolist()}


@pytest.mark.parametrize("layout", [ad.pad, ad.pack])
@pytest.mark.parametrize("bos", [None, 1])
def test_diffusion_masks_a_texts_first_token_beside_pairs(layout, bos):
    text, pairs = T([[5, 6, 7]], bos=bos, eos=2), T([[12]], conditions=[[10, 11]], bos=bos, eos=2)
    mixed = ad.mix({"text": layout(text, 6), "pairs": layout(pairs, 6)}, {"text": 9, "pairs": 1})
    assert ever_masked(mixed) == {5, 6, 7, 12, 2}
    batches = ad.Batches(mixed, 10, transform=ad.MaskedDiffusion(99))
    assert batches.num_targets(0) == 9 * 4 + 2


def test_diffusion_masks_the_first_token_of_a_response_that_has_no_prompt_or_goes_on_in_another_row():
    pairs = T([[5, 6], [12, 13, 14, 15]], conditions=[[], [10, 11]])
    assert ever_masked(ad.pad(pairs, 4, overflow="split")) == {5, 6, 12, 13, 14, 15}


def test_a_row_of_text_gets_the_same_noise_whatever_it_is_mixed_with():
    text = ad.pad(T([[5, 6, 7]]), 3)

    def text_rows(other):
        batches = ad.Batches(ad.mix({"a": text, "b": other}), 40, transform=ad.MaskedDiffusion(99), extras="source")
        return batches[0]["input_ids"][batches[0]["source"] == 0]

    beside_pairs = text_rows(ad.pad(T([[12]], conditions=[[10]]), 3))
    assert np.array_equal(beside_pairs, text_rows(text)) and 99 in beside_pairs[:, 0]
