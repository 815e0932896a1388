"""`to_dataset` is checked against `Batches`, through TRL's own trainers."""

from pathlib import Path

import pytest

import agnostic_data as ad
from agnostic_data.migrations.cross_checks import cross_check
from agnostic_data.storage.folder import Folder
from agnostic_data.store.cache import remove
from agnostic_data.store.verify import verify_cache, verify_stores
from helpers import MARKERS, ROOT, tiny_model

DATA = ROOT / "examples" / "data"
pytestmark = pytest.mark.usefixtures("cache")


def chats():
    return ad.tokenize(DATA / "chats.jsonl", "bytes", schema=ad.Chat(template=MARKERS))


def texts():
    records = [{"text": "the quick brown fox"[n % 5 :] * (1 + n % 3), "label": n, "kind": "a"} for n in range(9)]
    return ad.tokenize(records, "bytes", columns=["label", "kind"])


def stock_trainer(name, model, dataset, folder, **options):
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(260)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="256", pad_token="258")
    config = getattr(trl, f"{name}Config")(str(folder), use_cpu=True, bf16=False, report_to=[], **options)
    return getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=dataset, processing_class=tokenizer)


ROWS = {
    "padded": lambda: ad.pad(chats(), 400),
    "padded on the left": lambda: ad.pad(texts(), 64, side="left"),
    "packed": lambda: ad.pack(chats(), 400),
    "split": lambda: ad.pack(texts(), 24, overflow="split"),
    "blocks": lambda: ad.blocks(texts(), 24, tail="pad"),
    "isolated blocks": lambda: ad.blocks(texts(), 24, isolate=True, tail="drop"),
    "mixed": lambda: ad.mix({"a": ad.pack(texts(), 64), "b": ad.blocks(texts(), 64, tail="drop")}, num_rows=7),
}


@pytest.mark.parametrize("name", ROWS)
def test_stock_sft_learns_our_targets_with_documents_apart(name, tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr("agnostic_data.batches.dataset._TOKENS_AT_A_TIME", 200)
    rows, model = ROWS[name](), tiny_model(initializer_range=0.2).requires_grad_(False)
    ours = {key: torch.tensor(field) for key, field in ad.Batches(rows, len(rows))[0].items()}
    expected = 0
    for row, segments in enumerate(ours["segment_ids"]):
        for segment in set(segments.tolist()) - {0}:  # The model sees each segment alone.
            ids, targets, weights = (
                ours[key][row, segments == segment] for key in ("input_ids", "targets", "loss_weights")
            )
            losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0], targets.long(), reduction="none")
            expected += (losses @ weights).item()

    dataset = rows.to_dataset()
    assert len(dataset) == len(rows)
    trainer = stock_trainer("SFT", tiny_model(initializer_range=0.2), dataset, tmp_path, per_device_train_batch_size=64)
    (batch,) = trainer.get_train_dataloader()
    assert sorted(batch["labels"][batch["labels"] != -100]) == sorted(ours["targets"][ours["loss_weights"] != 0])
    loss = model(**batch, use_cache=False).loss.item()
    assert loss == pytest.approx(expected / ours["loss_weights"].sum().item(), abs=1e-5)


def test_stock_reward_trainer_gets_both_sides_whole(tmp_path):
    import transformers

    corpus = ad.tokenize([{"prompt": "a", "chosen": "bc", "rejected": "d"}], "bytes")
    model = transformers.AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config)
    (batch,) = stock_trainer("Reward", model, ad.pad(corpus, 8).to_dataset(), tmp_path).get_train_dataloader()
    assert batch["input_ids"].tolist() == [[97, 98, 99, 256], [97, 100, 256, 258]]


def test_rows_that_trl_has_no_columns_for_are_refused():
    with pytest.raises(ad.DataError, match="Use ad.pad"):
        ad.pack(ad.tokenize(DATA / "preferences.jsonl", "bytes"), 320).to_dataset()
    with pytest.raises(ad.DataError, match="num_rows="):
        ad.mix({"a": ad.pad(texts(), 64)}).to_dataset()
    with pytest.raises(ad.DataError, match="only as text"):
        ad.pad(ad.tokenize([{"prompt": "a"}], "bytes", schema=ad.Prompt()), 8).to_dataset()


def test_rows_that_trl_would_cut_are_told_on_a_hit_too(tmp_path):
    rows = ad.blocks(ad.Corpus.from_tokens([[5] * 1025]), 1024)
    for _ in range(2):
        with pytest.warns(ad.DataWarning, match="1,025 tokens.*max_length=None"):
            dataset = rows.to_dataset()
    (batch,) = stock_trainer("SFT", tiny_model(), dataset, tmp_path, max_length=None).get_train_dataloader()
    assert (batch["labels"] == 5).sum() == 1024


def test_a_change_of_tokens_layout_or_weights_is_never_served_from_the_cache():
    def pad(tokens, length=4, **options):
        return ad.pad(ad.Corpus.from_tokens([tokens]), length, **options)

    def mix(weights, num_rows=2):
        return ad.mix({"a": pad([1, 2]), "b": pad([3, 4])}, weights, num_rows=num_rows)

    cases = [
        (pad([1, 2, 3]), [[1, 2, 3]]),
        (pad([1, 2, 4]), [[1, 2, 4]]),
        (pad([1, 2, 4], 2, overflow="truncate"), [[1, 2]]),
        (mix({"a": 1, "b": 0}), [[1, 2], [1, 2]]),
        (mix({"a": 0, "b": 1}), [[3, 4], [3, 4]]),
        (mix({"a": 0, "b": 1}, 1), [[3, 4]]),
    ]
    for rows, expected in cases:
        assert rows.to_dataset()[:]["input_ids"] == expected
    phased = mix({0: {"a": 0, "b": 1}, 1: {"a": 1, "b": 0}})
    with pytest.raises(ad.DataError, match="has phases.*ordered=True"):
        phased.to_dataset()
    assert phased.to_dataset(ordered=True)[:]["input_ids"] == [[3, 4], [1, 2]]


@pytest.mark.parametrize("pattern", ["*.arrow", "*.json"])
def test_a_damaged_export_is_found_and_made_again(cache, pattern):
    rows = ad.pack(texts(), 64)
    expected = rows.to_dataset()[:]
    (path,) = (cache / "exports").glob(pattern)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    for store in ([], [Folder(rows.corpus.path)]):
        folder = Folder(str(cache))
        findings = verify_stores(store, folder, cross_check) if store else verify_cache(folder, folder, cross_check)
        assert path.name in str(findings)
    with pytest.warns(ad.DataWarning, match="is damaged"):
        assert rows.to_dataset()[:] == expected


def test_a_hit_writes_nothing_and_removal_takes_what_map_wrote_too(cache):
    rows = ad.pack(texts(), 64)
    path = Path(rows.to_dataset().cache_files[0]["filename"])
    written = path.stat().st_ino
    rows.to_dataset().map(lambda row: {"size": len(row["labels"])})
    assert path.stat().st_ino == written and len(list(path.parent.glob("*.arrow"))) == 2
    assert remove(Folder(str(cache)), "exports") == [] and not path.parent.exists()
