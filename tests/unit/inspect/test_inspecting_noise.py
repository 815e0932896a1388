"""The inspector shows what a model is given and what it must predict, whatever the objective."""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from agnostic_data.api.batches import pipeline_of
from agnostic_data.inspect.page import write_page
from agnostic_data.inspect.report import Extent
from agnostic_data.inspect.steps import steps_report
from agnostic_data.inspect.terminal import Terminal
from command import app
from helpers import write_jsonl

TEXT = "abcdefghijklmnopqrstuvwxyzABCDE"  # With its EOS, it has 32 tokens.
MASK = ord("_")


@pytest.fixture
def corpus():
    return ad.tokenize([{"text": TEXT}], "bytes")


@pytest.fixture
def look(capsys, tmp_path):
    """Gives the first step, the lines of the terminal and the page."""

    def look(batches, sft=False, step=0, block=None):
        mask = "block_causal" if block else None
        report = steps_report(pipeline_of(batches), [(step, batches[step])], 8, mask=mask, block=block)
        Terminal(Extent(64, sft)).print(report)
        write_page(str(tmp_path / "a.html"), report, Extent())
        lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
        return report.batches[0], lines, (tmp_path / "a.html").read_text("utf-8")

    return look


def pictured_mask(page):
    """The first row's attention mask, read back from its picture."""
    side = int(re.search(r'viewBox="0 0 (\d+)', page)[1])
    mask = np.ones((side, side), bool)
    for cells in re.findall(r"M(\d+) (\d+)h(\d+)", re.search(r'<path class="hidden" d="(.*?)"', page)[1]):
        key, query, width = map(int, cells)
        mask[query, key : key + width] = False
    return mask


def hide_b(batch, random):
    ids = batch["input_ids"]
    hidden = ids == ord("b")
    return {**batch, "input_ids": np.where(hidden, MASK, ids), "targets": ids, "loss_weights": 2.5 * hidden}


def hide_b_and_say_so(batch, random):
    return {**hide_b(batch, random), "noise_mask": batch["input_ids"] == ord("b")}


def hide_b_in_place(batch, random):
    hidden = batch["input_ids"] == ord("b")
    labels = np.where(hidden, batch["input_ids"], -100)
    batch["input_ids"][hidden] = MASK
    return {"input_ids": batch["input_ids"], "labels": labels}


@pytest.mark.parametrize("transform", [hide_b, hide_b_and_say_so, hide_b_in_place])
def test_a_users_noise_is_shown_with_its_answers(corpus, look, transform):
    step, lines, page = look(ad.Batches(ad.pad(corpus, 32), 1, transform=transform))
    assert f"text a«_»{TEXT[2:]}<eos>" in lines and f"predict a«b»{TEXT[2:]}<eos>" in lines
    assert "_<ins>b</ins>" in page and "bidirectional mask" in page and pictured_mask(page).all()
    assert step.counts.trained_tokens == 1
    is_weighted = transform is not hide_b_in_place
    assert ("weights 0 2.5" + " 0" * 30 in lines) == ("label 98, weight 2.5" in page) == is_weighted


def test_the_list_of_tokens_has_weights_and_answers(corpus, look):
    _, lines, _ = look(ad.Batches(ad.pad(corpus, 32), 1, transform=hide_b), sft=True)
    assert '1 95 learned 98 2.5 "_" "b"' in lines and '2 99 context -100 0 "c"' in lines


def test_a_causal_label_is_the_target_even_where_the_input_is_noised(corpus, look):
    def drop_b(batch, random):
        return {**batch, "input_ids": hide_b(batch, random)["input_ids"]}

    step, _, page = look(ad.Batches(ad.pad(corpus, 32), 1, transform=drop_b))
    assert step.first_rows[0].arrays.labels[:3].tolist() == [-100, 98, 99] and "causal mask" in page


def test_rows_that_a_transform_doubles_are_shown_whole(corpus, look):
    def double(batch, random):
        noised = hide_b_and_say_so(batch, random)
        return {name: np.concatenate([noised[name], batch.get(name, 0 * noised[name])], axis=1) for name in noised}

    _, lines, _ = look(ad.Batches(ad.pad(corpus, 32), 1, transform=double))
    assert "before the transforms, its columns held:" in lines
    assert any(line.startswith(f"text a«_»{TEXT[2:]}<eos>«{TEXT}»") for line in lines)


@pytest.mark.parametrize("block", [None, 4])
def test_diffusion_is_shown_with_its_weights_and_its_mask(look, block):
    pairs = ad.tokenize([{"input": "abc", "output": TEXT[:size]} for size in (9, 14)], "bytes")
    batches = ad.Batches(ad.pack(pairs, 36), 1, transform=ad.MaskedDiffusion(MASK, block=block))
    batch, (step, lines, page) = batches[0], look(batches, block=block)
    assert "weights " + " ".join(f"{weight:.3g}" for weight in batch["loss_weights"][0]) in lines
    assert [role == "learned" for role in step.first_rows[0].roles] == (batch["input_ids"][0] == MASK).tolist()
    assert "".join(re.findall("<ins>(.)</ins>", page)) == "".join(
        chr(token) for token in batch["targets"][batch["noise_mask"]] if token < 256
    )
    mask = ad.attention_mask(batch, "block_causal", block=4) if block else ad.attention_mask(batch, "bidirectional")
    assert np.array_equal(pictured_mask(page), mask[0])


def test_span_corruption_is_shown_as_inputs_and_labels(corpus, look):
    noise = ad.SpanCorruption(list(b"123456789"), corpus.special.eos, density=0.25)
    batches = ad.Batches(ad.blocks(corpus, 30), 2, transform=noise, last="pad")
    batch, (step, lines, page) = batches[0], look(batches)
    inputs, labels = (bytes(batch[name][0, :-1].tolist()).decode() for name in ("input_ids", "labels"))
    assert f"text {inputs}<eos>" in lines and f"predict «{labels}<eos>»" in lines
    assert "".join(re.findall(r'title="label .*?">(.)<', page)).startswith(labels)
    assert step.counts.trained_tokens == np.count_nonzero(batch["labels"] != -100) and pictured_mask(page).all()


def test_an_overlap_is_shown_as_context(corpus, look):
    _, lines, _ = look(ad.Batches(ad.blocks(corpus, 8, stride=4, overlap="context", tail="drop"), 2, shuffle=False))
    assert [line for line in lines if line.startswith("text")] == ["text a«bcdefgh»", "text efghi«jkl»"]


def test_a_length_schedules_short_rows_are_shown_with_their_own_origins(look):
    corpus = ad.tokenize([{"text": text} for text in ("abcde", "fghijklmnopqrstuvwxyz")], "bytes")
    step, lines, _ = look(ad.Batches(ad.blocks(corpus, 8, tail="drop"), 1, shuffle=False, length={0: 4, 1: 8}))
    assert [line for line in lines if line.startswith("text")] == ["text a«bcd»", "text e«<eos>fg»"]
    traces = [[(trace.start, trace.stop, trace.document) for trace in row.traces] for row in step.first_rows]
    assert traces == [[(0, 4, 0)], [(0, 2, 0), (2, 4, 1)]] and step.rows == 2


def test_the_json_of_a_masked_lm_has_the_batchs_own_inputs_and_labels(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": TEXT}])
    noise = {"kind": "masked_lm", "mask_id": MASK, "probability": 0.5}
    config = {"source": "a.jsonl", "tokenizer": "bytes", "layout": {"kind": "pad", "length": 32}}
    (path := tmp_path / "a.json").write_text(json.dumps({**config, "batches": {"batch_size": 1, "transform": [noise]}}))
    shown = CliRunner().invoke(app, ["inspect", str(path), "--json", "--max-display", "32"], catch_exceptions=False)
    row, batch = json.loads(shown.stdout)["batches"][0]["first_rows"][0], ad.load_config(path).build()[0]
    assert (row["predicts"], row["label_text"]) == ("in_place", f"{TEXT}<eos>")
    assert row["input_ids"] == batch["input_ids"][0].tolist() and row["weights"] == batch["loss_weights"][0].tolist()
    assert row["labels"] == np.where(batch["noise_mask"], batch["targets"], -100)[0].tolist()
