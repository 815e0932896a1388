"""A format gives its model the loss that the rows and the transforms ask for, or it is refused."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import MARKERS, chat, write_jsonl

T = ad.Corpus.from_tokens
PAIRS = T([[7, 8, 9]] * 4, conditions=[[5, 6]] * 4, eos=2)
BLOCKS = ad.blocks(T([range(10, 31)]), 2)  # Ten full rows.
MASKED = ad.MaskedLM(3, 40, probability=0.5)
DICT_FORMATS = ["transformers", "maxtext", "conditional", "conditional_flat", "encoder_decoder"]


def advantages(batch, random):
    return {**batch, "advantages": batch["targets"] / 2}


def by_target(batch, random):
    """Each weight is a tenth of its target, so a weight shows which token it is for."""
    return {**batch, "loss_weights": batch["loss_weights"] * batch["targets"] / 10}


def without_eights(batch, random):
    return {**batch, "loss_weights": batch["loss_weights"] * (batch["targets"] % 10 != 8)}


def hidden(transform):
    """The transform inside a wrapper, which declares nothing."""
    return partial(transform)


@pytest.mark.parametrize(("size", "epochs"), [(4, 1), ({0: 2, 1: 4}, 2)])
def test_xy_refuses_filler_until_the_short_batch_is_dropped(size, epochs):
    with pytest.raises(ad.DataError, match='filler rows.*last="drop"'):
        ad.Batches(BLOCKS, size, epochs=epochs, format="xy")
    x, y = np.concatenate(list(ad.Batches(BLOCKS, size, epochs=epochs, format="xy", last="drop")), axis=1)
    assert x.min() >= 10 and np.array_equal(y, x + 1)


@pytest.mark.parametrize("size", [5, {0: 2, 1: 4}])
def test_xy_takes_batches_that_come_out_even(size):
    assert sorted(np.concatenate([y for _, y in ad.Batches(BLOCKS, size, format="xy")]).flat) == list(range(11, 31))


def test_xy_refuses_the_filler_that_a_resume_at_another_batch_size_leads_to():
    run = iter(ad.Batches(BLOCKS, 5, format="xy"))
    run.set_state(ad.Batches(BLOCKS, 2).state_at(1))
    with pytest.raises(ad.DataError, match='last="drop"'):
        list(run)


def test_xy_refuses_a_stream_that_may_end_short(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdefgh"}] * 4)
    rows = ad.blocks(ad.stream(source, "bytes"), 4, tail="drop")
    with pytest.raises(ad.DataError, match='last="drop"'):
        ad.Batches(rows, 3, format="xy")
    assert len(list(ad.Batches(rows, 3, format="xy", last="drop"))) == 2


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    documents=st.lists(st.lists(st.integers(5, 9), min_size=3, max_size=6), min_size=2, max_size=4),
    layout=st.sampled_from([ad.pad, ad.pack, "drop", "pad", "isolate"]),
    length=st.integers(2, 5),
    size=st.integers(1, 3),
)
def test_xy_is_refused_if_any_target_has_no_weight_and_plain_blocks_only_then(documents, layout, length, size):
    options = {"tail": "drop", "isolate": True} if layout == "isolate" else {"tail": layout}
    rows = layout(T(documents), length) if callable(layout) else ad.blocks(T(documents), length, **options)
    if not all(batch["loss_weights"].all() for batch in ad.Batches(rows, size)):
        with pytest.raises(ad.DataError, match="would be learned too"):
            ad.Batches(rows, size, format="xy")
    elif layout in ("drop", "pad"):
        expected = [(batch["input_ids"], batch["targets"]) for batch in ad.Batches(rows, size)]
        np.testing.assert_equal(list(ad.Batches(rows, size, format="xy")), expected)


def test_xy_refuses_prompts_and_a_function_can_mark_them():
    rows = ad.blocks(PAIRS, 5, isolate=False, tail="drop")
    with pytest.raises(ad.DataError, match="the prompts would be learned"):
        ad.Batches(rows, 1, format="xy")
    marked = ad.Batches(rows, 1, shuffle=False, format=lambda b: np.where(b["loss_weights"], b["targets"], -1))
    assert marked[0].tolist() == [[-1, 7, 8, 9, 2]]


def test_xy_takes_padding_that_is_meant_to_be_learned():
    rows = ad.pad(T([[5, 6]], eos=2), 5, train_on_padding=True)
    assert ad.Batches(rows, 1, format="xy", transform=lambda batch, random: batch)[0][1].tolist() == [[6, 2, 2, 2, 2]]


@pytest.mark.parametrize("noise", [MASKED, ad.MaskedDiffusion(3)])
@pytest.mark.parametrize("format", ["xy", "conditional", "conditional_flat", "encoder_decoder"])
def test_a_format_that_loses_what_noise_teaches_is_refused(noise, format):
    rows = BLOCKS if format == "xy" else ad.pad(PAIRS, 6)
    with pytest.raises(ad.DataError, match="masks some tokens.*Leave format= out"):
        ad.Batches(rows, 2, transform=[noise, ad.LabelDrop(0.5)], format=format)
    with pytest.raises(ad.DataError, match="masks some tokens"):
        ad.Batches(rows, 2, transform=hidden(noise), format=format)[0]
    assert any(batch["noise_mask"].any() for batch in ad.Batches(rows, 2, transform=noise))


def test_a_later_transform_may_make_noise_fit_the_format():
    def only_corrupt(batch, random):
        kept = {name: batch[name] for name in ("input_ids", "targets")}
        return {**kept, "loss_weights": np.ones(batch["targets"].shape)}

    x, y = ad.Batches(BLOCKS, 10, transform=[MASKED, only_corrupt], format="xy")[0]
    assert (x == 3).any() and sorted(y.flat) == list(range(10, 30))


@pytest.mark.parametrize("format", [*DICT_FORMATS, "generation", "classification"])
def test_a_named_format_passes_on_what_a_transform_adds(format):
    schema = {"generation": ad.Prompt("q"), "classification": ad.Text("q")}.get(format, ad.Pair("q", "a"))
    corpus = ad.tokenize([{"q": "ab", "a": "c", "label": 1}], "bytes", schema=schema, columns=["label"])
    rows = ad.pad(corpus, 6)
    plain = ad.Batches(rows, 1, format=format)[0]
    expected = {**plain, "advantages": ad.Batches(rows, 1)[0]["targets"] / 2}
    np.testing.assert_equal(ad.Batches(rows, 1, format=format, transform=advantages)[0], expected)


def test_a_field_that_has_no_place_is_refused():
    with pytest.raises(ad.DataError, match="adds 'advantages'"):
        ad.Batches(BLOCKS, 2, format="xy", transform=advantages)[0]
    with pytest.raises(ad.DataError, match="adds 'label_drop_mask'"):
        ad.Batches(BLOCKS, 2, format="xy", transform=ad.LabelDrop(0.5))
    with pytest.raises(ad.DataError, match="adds 'labels'"):
        ad.Batches(BLOCKS, 2, format="transformers", transform=lambda b, _: {**b, "labels": b["targets"]})[0]


def test_a_transforms_own_positions_keep_packed_documents_apart():
    def from_two(batch, random):
        return {**batch, "position_ids": batch["positions"] + 2}

    batch = ad.Batches(ad.pack(T([[5, 6, 7], [8, 9]]), 5), 1, format="transformers", transform=from_two)[0]
    assert (batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist()) == ([[2, 3, 4, 2, 3]], [0, 3, 5])


@pytest.mark.parametrize("format", DICT_FORMATS)
def test_weights_are_refused_until_extras_names_them_and_then_line_up_with_what_is_learned(format):
    rows = ad.pad(PAIRS, 7)
    with pytest.raises(ad.DataError, match=r'other than 0 and 1.*extras=\["loss_weights"\]'):
        ad.Batches(rows, 1, transform=by_target, format=format)[0]
    batches = ad.Batches(rows, 1, transform=by_target, format=format, extras=["loss_weights"])
    weights = batches[0]["loss_weights"]
    learned = batches[0][{"maxtext": "targets"}.get(format, "input_ids" if "conditional" in format else "labels")]
    assert learned[weights != 0].tolist() == [7, 8, 9, 2]
    assert weights[weights != 0].tolist() == pytest.approx([0.7, 0.8, 0.9, 0.2])
    assert batches.num_targets(0) == 4


def test_shift_labels_have_weights_of_their_own():
    batch = ad.Batches(BLOCKS, 1, shuffle=False, transform=by_target, format="transformers", extras="loss_weights")[0]
    np.testing.assert_allclose(batch["loss_weights"], [[0, 1.1]])
    np.testing.assert_allclose(batch["shift_loss_weights"], batch["shift_labels"] / 10)


def test_the_weights_of_diffusion_are_refused_when_batches_are_made():
    rows, options = ad.pad(PAIRS, 7), {"transform": ad.MaskedDiffusion(3)}
    with pytest.raises(ad.DataError, match="other than 0 and 1"):
        ad.Batches(rows, 4, format="transformers", **options)
    batch = ad.Batches(rows, 4, format="transformers", extras=["loss_weights"], **options)[0]
    assert np.array_equal(batch["loss_weights"], ad.Batches(rows, 4, **options)[0]["loss_weights"])
    assert np.array_equal(batch["labels"] != -100, batch["input_ids"] == 3)


@pytest.mark.parametrize("format", ["xy", "conditional", "encoder_decoder"])
def test_a_format_without_weights_refuses_a_transform_that_takes_targets_away(format):
    rows = BLOCKS if format == "xy" else ad.pad(PAIRS, 7)
    with pytest.raises(ad.DataError, match="gives the weight 0"):
        list(ad.Batches(rows, 2, transform=without_eights, format=format))


def test_conditional_refuses_chats_until_it_may_say_which_turns_are_learned():
    rows = ad.pad(ad.tokenize([chat("a", "b", "c", "d")], "bytes", schema=ad.Chat(template=MARKERS)), 64)
    with pytest.raises(ad.DataError, match=r'between and after its replies.*extras=\["loss_weights"\]'):
        ad.Batches(rows, 1, format="conditional")
    batches = ad.Batches(rows, 1, format="conditional", extras=["loss_weights"])
    assert batches[0]["input_ids"][batches[0]["loss_weights"] > 0].tolist() == [ord("b"), 256, ord("d"), 256]
    assert batches.num_targets(0) == 4


@pytest.mark.parametrize("layout", [ad.pad, ad.pack])
@pytest.mark.parametrize("format", ["conditional", "conditional_flat"])
def test_conditional_counts_every_token_that_is_not_a_condition(layout, format):
    assert ad.Batches(layout(T([[5, 6, 7, 8], [9]]), 5), 3, format=format).num_targets(0) == 5
    batches = ad.Batches(layout(PAIRS, 13), 4, format=format)
    assert batches.num_targets(0) == (batches[0]["attention_mask"] - batches[0]["cond_seq_mask"]).sum() == 16


def copy_inputs(batch, random):
    return {**batch, "targets": batch["input_ids"]}


def hide_inputs_in_place(batch, random):
    batch["targets"][:] = batch["input_ids"]
    batch["input_ids"][:] = 1
    return batch


def labels(transform, ids=(5, 6, 7), **options):
    return ad.Batches(ad.pad(T([ids]), 4, **options), 1, transform=transform, format="transformers")[0]["labels"][0]


@pytest.mark.parametrize("transform", [copy_inputs, hide_inputs_in_place])
def test_unshifted_targets_are_refused_until_a_noise_mask_keeps_them_in_place(transform):
    with pytest.raises(ad.DataError, match='"noise_mask"'):
        labels(transform)
    marked = labels([transform, lambda batch, random: {**batch, "noise_mask": batch["loss_weights"] != 0}])
    assert marked.tolist() == [5, 6, -100, -100]


def test_a_repeated_token_is_not_taken_for_an_unshifted_target():
    def renumber(batch, random):
        return {**batch, "input_ids": batch["input_ids"] + 1, "targets": batch["targets"] + 1}

    assert labels(ad.LabelDrop(0.5), [5, 5, 5]).tolist() == [-100, 5, 5, -100]
    assert labels(renumber, [5, 5, 5]).tolist() == [-100, 6, 6, -100]


def test_a_masked_lm_with_left_padding_is_refused_unless_it_is_given_positions():
    noise = ad.MaskedLM(3, 11, probability=1.0)
    with pytest.raises(ad.DataError, match='side="right"'):
        ad.Batches(ad.pad(T([[5]]), 4, side="left"), 1, transform=noise, format="transformers")
    assert labels(noise, side="right").tolist() == [5, 6, 7, -100]
    numbered = [noise, lambda batch, random: {**batch, "position_ids": batch["positions"]}]
    assert labels(numbered, side="left").tolist() == [-100, 5, 6, 7]


@pytest.mark.parametrize("noise", [MASKED, ad.SpanCorruption([98, 99], 2)])
def test_noise_is_refused_on_windows_that_score_each_token_once(noise):
    corpus = T([range(10, 31)])
    with pytest.raises(ad.DataError, match='overlap="learn"'):
        ad.Batches(ad.blocks(corpus, 8, stride=4, overlap="context"), 4, transform=noise)
    assert ad.Batches(ad.blocks(corpus, 8, stride=4, overlap="learn"), 4, transform=noise).num_targets(0) > 0


def test_the_bos_of_the_labels_displaces_no_token_of_a_response():
    rows = ad.pad(T([[7, 8], [7, 8, 9, 9]], conditions=[[5], [6]], bos=1, eos=2), 8, max_response=3)
    batch = ad.Batches(rows, 2, shuffle=False, format="encoder_decoder", extras=["loss_weights"])[0]
    assert batch["labels"].tolist() == [[1, 7, 8, 2], [1, 7, 8, 9]] and batch["loss_weights"].all()


@pytest.mark.parametrize(("bos", "start"), [(None, []), (1, [1])])
def test_sides_that_a_tokenizer_has_framed_already_get_no_second_bos_or_eos(bos, start):
    source, target = [*start, 5, 6, 2], [*start, 7, 2]
    rows = ad.pad(T([target, [7]], conditions=[source, [5, 6]], bos=bos, eos=2, pad=0), 8)
    batch = ad.Batches(rows, 2, format="encoder_decoder")[0]
    assert batch["input_ids"][batch["attention_mask"] == 1].tolist() == source * 2
    assert batch["labels"][batch["labels"] != -100].tolist() == target * 2
