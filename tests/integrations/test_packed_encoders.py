"""Real encoders give packed documents the loss that they give them alone."""

import numpy as np
import pytest
import torch
import transformers

import agnostic_data as ad
import agnostic_torch

DOCUMENTS = [list(range(5, 5 + size)) for size in (11, 4, 7, 3, 9)]
NOISE = ad.MaskedLM(3, 1, probability=0.5)  # Random ids are all 0, since RoBERTa gives the id 1 no position.


def for_roberta(batch, random):
    return {**batch, "position_ids": batch["positions"] + 2}


def for_modernbert(batch, random):
    windows = {"full_attention": None, "sliding_attention": 3}
    masks = {
        layer: ad.attention_mask(batch, "bidirectional", window=window, additive=True)[:, None]
        for layer, window in windows.items()
    }
    return {**batch, "attention_mask": masks}


def packed(*later, pad=1, **options):
    rows = ad.pack(ad.Corpus.from_tokens(DOCUMENTS, pad=pad), 20)
    return ad.Batches(rows, 4, transform=[NOISE, *later], **options)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind, later", [("bert", []), ("roberta", [for_roberta]), ("modernbert", [for_modernbert])])
def test_packed_documents_have_the_loss_that_they_have_alone(kind, later, attention):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    own = {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2} if kind == "modernbert" else {}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, num_attention_heads=2, initializer_range=0.5, **sizes, **ids, **own
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation=attention).eval()

    fields, total = packed()[0], 0.0
    for row, segments in enumerate(fields["segment_ids"]):
        for own in segments == np.unique(segments[segments > 0])[:, None]:
            noised, clean, chosen = (
                torch.tensor(fields[key][row, own]) for key in ("input_ids", "targets", "noise_mask")
            )
            logits = model(input_ids=noised[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits[chosen], clean[chosen].long(), reduction="sum").item()
    batches = packed(*later, format="transformers")
    loss = model(**next(iter(agnostic_torch.dataloader(batches)))).loss.item()
    assert loss == pytest.approx(total / batches.num_targets(0), rel=1e-5)

    agnostic_torch.check_packing(model, batches)
    if later:
        with pytest.raises(ad.DataError, match="Packing moves the logits"):
            agnostic_torch.check_packing(model, packed(format="transformers"))


@pytest.mark.parametrize("pad", [1, 50283])
def test_the_padding_id_says_nothing_of_the_model(pad):
    expected = packed(pad=0, format="transformers")[0]
    batch = packed(pad=pad, format="transformers")[0]
    assert all(np.array_equal(batch[key], expected[key]) for key in ("position_ids", "attention_mask", "labels"))


@pytest.mark.parametrize("accumulate", [None, 2])
def test_a_square_mask_is_not_taken_for_segment_ids(accumulate):
    options = {"format": "transformers", "accumulate": accumulate}
    with pytest.raises(ad.DataError, match="is a square mask already"):
        ad.attention_mask(packed(**options)[0], "bidirectional")
    padded = ad.Batches(ad.pad(ad.Corpus.from_tokens(DOCUMENTS), 12), 2, transform=NOISE, **options)[0]
    assert ad.attention_mask(padded, "bidirectional").shape == (*padded["input_ids"].shape, 12)


def test_micro_batches_split_the_square_mask():
    assert packed(format="transformers", accumulate=2)[0]["attention_mask"].shape == (2, 2, 1, 20, 20)
