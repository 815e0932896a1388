"""The tokenizers that are encoded word by word, against bare `tokenizers`. It is measured as `tokenizing` is."""

import importlib.metadata
import re
import shutil
from functools import partial
from pathlib import Path

from benchmarks import data
from benchmarks.measuring import OURS, check_target, figure, in_new_process, print_table, race
from benchmarks.tokenizing import bare_engine, ours

_BYTES = 48 * 10**6
_TARGET = 3
_T5_SPECIAL = re.compile(r"</s>|<(unk|pad|extra_id_\d+)>")


def mistral(folder: Path) -> str:
    """The path of a tokenizer.json for Mistral 7B, which transformers makes from the model in mistral-common."""
    from transformers import LlamaTokenizer

    model = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    (own := folder / "mistral").mkdir()
    shutil.copy(str(model), own / "tokenizer.model")
    LlamaTokenizer.from_pretrained(own).backend_tokenizer.save(path := str(folder / "mistral.json"))
    return path


def without_special_spellings(folder: Path) -> Path:
    """T5's special tokens are also its model's pieces. `tokenizers` finds them in a text, where we keep them text."""
    kept = (text for text in data.texts_in(data.jsonl(folder, _BYTES)) if not _T5_SPECIAL.search(text))
    return data.write_texts(folder / "words.jsonl", kept)


def run(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    path, rows = without_special_spellings(folder), []
    for name, definition in (
        ("T5", hf_hub_download(data.T5, "tokenizer.json")),
        ("BERT", hf_hub_download("google-bert/bert-base-uncased", "tokenizer.json")),
        ("Mistral 7B", mistral(folder)),
    ):
        ways = {OURS: ours, "bare": bare_engine}
        runs = race({who: partial(in_new_process, how, path, definition) for who, how in ways.items()}, rounds=1)
        speeds = [figure(path.stat().st_size / 1e6 / one.seconds) for one in runs.values()]
        ratio = runs["bare"].seconds / runs[OURS].seconds
        peak = f"{runs[OURS].peak_bytes / 1e6:,.0f}"
        check_target(f"{name}: our speed ÷ tokenizers'", ratio, at_least=_TARGET)
        rows.append([name, *speeds, f"{figure(ratio)}×", peak])
    header = ["tokenizer", f"{OURS}, MB/s", "tokenizers alone, MB/s", "our speed ÷ tokenizers'", "our peak memory, MB"]
    print_table(f"Tokenizing {_BYTES // 10**6} MB of JSONL with tokenizers that are not byte-level BPEs", header, rows)
