"""The examples that shape a corpus, held to what plain Python makes of the same files."""

import collections
import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import ROBERTA, ROOT, hub_file, texts

EXAMPLES = ROOT / "examples"
SHARDS = EXAMPLES / "data" / "shards"
EOS = 256
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)


def cleaned(record):
    return re.sub(" +", " ", re.sub("</?[a-z]+>", "", record["text"]))


def wanted_texts():
    """The language of each text that the example should keep, in the order of the files."""
    lines = [line for path in sorted(SHARDS.iterdir()) for line in path.read_text("utf-8").splitlines()]
    return {
        cleaned(record): record["language"]
        for record in map(json.loads, lines)
        if record["score"] >= 3 and record["language"] in ("en", "de", "fr") and len(cleaned(record)) >= 20
    }


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_shaped_mixture_reports_each_sources_loss_and_traces_its_batches(example, backend):
    made, output = example("shaped_mixture", SHARDS / "*.jsonl", "--backend", backend)
    languages = wanted_texts()
    trained_on, held_out = texts(made["splits"]["train"]), texts(made["splits"]["validation"])
    assert sorted(trained_on + held_out) == sorted(languages) and len(made["corpus"]) > len(languages)

    # Each held-out text is scored by itself, with no row or batch.
    logits = np.asarray(made["model"], np.float64)
    surprise = np.log(np.exp(logits).sum(1, keepdims=True)) - logits
    expected = collections.defaultdict(list)
    for text in held_out:
        expected[languages[text]] += [surprise[pair] for pair in itertools.pairwise([*text.encode(), EOS])]
    reported = re.findall(r"(\w+): loss ([\d.]+) on (\d+)", output)
    assert [name for name, _, _ in reported] == ["en", "de", "fr"]
    for name, loss, count in reported:
        assert float(loss) == pytest.approx(np.mean(expected[name]), abs=1e-4) and float(loss) < 4
        assert int(count) == len(expected[name])

    tokens = collections.Counter()
    for piece in itertools.chain.from_iterable(map(made["training"].explain, range(made["STEPS"]))):
        tokens[piece.source] += piece.stop - piece.start
    assert {name: count / tokens.total() for name, count in tokens.items()} == pytest.approx(made["SHARES"], abs=0.005)

    batch = made["training"][made["STEPS"] - 1]
    traced = re.findall(r"row (\d+), columns (\d+) to (\d+): (.*):(\d+)", output)
    assert len(traced) == batch["segment_ids"].max(axis=1).sum() > len(batch["segment_ids"])
    for row, start, stop, path, line in traced:
        record = json.loads(Path(path).read_text("utf-8").splitlines()[int(line) - 1])
        assert batch["input_ids"][int(row), int(start) : int(stop)].tolist() == [*cleaned(record).encode(), EOS]


def test_trainer_teaches_a_classifier_from_a_csv_file(example, tmp_path):
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.RobertaConfig(
        vocab_size=50265, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes
    )
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path / "model")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub_file(ROBERTA, file), tmp_path / "model")

    options = ["--model", tmp_path / "model", "--epochs", 12, "--learning-rate", 0.01]
    _, output = example("trainer_classifier", EXAMPLES / "data/reviews.csv", *options)
    before, after = map(int, re.findall(r"Accuracy \w+: (\d+)%", output))
    assert before < 75 and after == 100
    assert (tmp_path / "classifier/model.safetensors").exists()
