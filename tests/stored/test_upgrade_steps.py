"""States that 27ed50d saved where a default has since changed. Each loads with its upgrade step."""

import importlib.util
import json
from pathlib import Path

import pytest

import agnostic_data as ad
from helpers import GPT2, MARKERS, ROOT, SMOL, chat, hub, write_jsonl

FIXTURE = ROOT / "tests" / "fixtures" / "states-before-right-defaults.json"
MISTRAL = Path(importlib.util.find_spec("mistral_common").origin).parent / "data" / "tokenizer.model.v1"
PAIR = {"question": "Age?", "answer": "7"}
# Each case has its records, its tokenizer, the old options, the step, and what a refusal says of that step.
CASES = {
    "context": (
        [{**PAIR, "context": "Bob"}],
        "bytes",
        {},
        lambda: {"schema": ad.Pair("question", "answer")},
        "name the",
    ),
    "chat": (
        [{**PAIR, "context": "Bob"}],
        "bytes",
        {"schema": ad.Chat(template=MARKERS)},
        lambda: {"schema": ad.Chat(prompt="question", response="answer", template=MARKERS)},
        "name the",
    ),
    "preference": (
        [{"question": "?", "chosen": "a", "rejected": "b", "margin": 1}],
        "bytes",
        {},
        lambda: {"schema": ad.Preference("question", "chosen", "rejected")},
        "name the",
    ),
    "second text": (
        [{"text": "a", "text_pair": "b"}],
        "bytes",
        {},
        lambda: {"filters": [("text_pair", "not in", [])]},
        "",
    ),
    "label": ([{**PAIR, "label": False}], "bytes", {}, lambda: {"columns": ["label"]}, "columns="),
    "weight": (
        [PAIR, {**PAIR, "weight": 0}],
        "bytes",
        {},
        lambda: {"filters": [("weight", "not in", [])]},
        '"not in", []',
    ),
    "empty": (
        [PAIR, {**PAIR, "answer": ""}],
        "bytes",
        {},
        lambda: {"schema": ad.Pair("question", "answer")},
        "named fields",
    ),
    "spelled": (
        [{"text": "a<|endoftext|>b"}],
        GPT2,
        {},
        lambda: {"schema": ad.Text(allow_special=True)},
        "allow_special=True",
    ),
    "message weight": (
        [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0.5}]}],
        "bytes",
        {"schema": ad.Chat(template=MARKERS)},
        lambda: {"schema": ad.Chat(template=MARKERS), "map": lambda record: chat("a", "b")},
        None,
    ),
    "plain": ([PAIR], SMOL, {}, lambda: {"schema": ad.Pair()}, "ad.Pair()"),
    "seam": ([PAIR], MISTRAL, {}, lambda: {"schema": ad.Pair(joined=False)}, "joined=False"),
}


def started(folder, case, way, options):
    records, tokenizer = CASES[case][:2]
    path = write_jsonl(folder / "a.jsonl", records * 6)
    data = getattr(ad, way)(path, hub(tokenizer) if tokenizer in (GPT2, SMOL) else tokenizer, **options)
    return iter(ad.Batches(ad.pack(data, 40), 1, epochs=None))


@pytest.mark.parametrize("way", ["tokenize", "stream"])
@pytest.mark.parametrize("case", CASES)
def test_the_old_state_loads_with_the_step_that_its_refusal_names(tmp_path, case, way):
    saved, (*_, old, step, words) = json.loads(FIXTURE.read_text())[f"{case}, {way}"], CASES[case]
    if words is None:  # The tokens are the same, so the state needs no step.
        started(tmp_path, case, way, old).set_state(saved["state"])
    else:
        with pytest.raises(ad.DataError) as error:
            started(tmp_path, case, way, old).set_state(saved["state"])
        assert words in str(error.value)
    iterator = started(tmp_path, case, way, step())
    iterator.set_state(saved["state"])
    assert next(iterator)["input_ids"].tolist() == saved["next"]
