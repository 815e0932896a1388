import contextlib
import functools
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

import agnostic_data as ad

ROOT = Path(__file__).parent.parent
GPT2, T5, ROBERTA = "openai-community/gpt2", "google-t5/t5-small", "FacebookAI/roberta-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = {"system": "<system>", "user": "<user>", "assistant": "<assistant>"}


def absent(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def skip_before(package, version, reason):
    """`.ci/installs` runs tests on the oldest versions, which lack some of what the tests compare with."""
    if Version(importlib.metadata.version(package)) < Version(version):
        pytest.skip(f"before {version}, {package} {reason}")


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        absent(f"../shared/{name} is not here")
    return path


@functools.cache
def _download(model, file):
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(model, file)
    except Exception as error:
        return error


def hub_file(model, file="tokenizer.json"):
    path = _download(model, file)
    if isinstance(path, Exception):
        absent(f"{model}/{file} can't be downloaded: {path}")
    return path


def hub(model):
    hub_file(model)
    return model


@functools.cache
def reference_tokenizer(model):
    import tokenizers

    return tokenizers.Tokenizer.from_file(hub_file(model))


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def texts(corpus):
    return [corpus.decode(ids) for ids in corpus]


def documents(corpus):
    return [ids.tolist() for ids in corpus]


def chat(*contents):
    roles = ("user", "assistant") * len(contents)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]}


def learned(corpus):
    """For each document, the text of each run of targets that have a weight, as batches give them."""
    rows = ad.pad(corpus, int(corpus.lengths.max()) + 2)
    found = []
    for batch in ad.Batches(rows, 1, shuffle=False, width="longest"):
        for side in ("chosen_", "rejected_") if "chosen_targets" in batch else ("",):
            edges = np.flatnonzero(np.diff(batch[f"{side}loss_weights"][0], prepend=0, append=0)).reshape(-1, 2)
            found.append([corpus.decode(batch[f"{side}targets"][0, start:stop]) for start, stop in edges])
    return found


def to_numpy(array):
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


def numbered_rows(count, length=2):
    """Row i starts with the id i + 1."""
    return ad.pad(ad.Corpus.from_tokens([[number + 1, 0] for number in range(count)]), length)


def numbers(batches):
    """The real rows of each batch of `numbered_rows`."""
    return [[token for token in to_numpy(batch["input_ids"])[..., 0].ravel().tolist() if token] for batch in batches]


def random_corpus(count=60, longest=20, seed=0, pairs=False, **special):
    random = np.random.default_rng(seed)
    sides = [[random.integers(3, 60, random.integers(1, longest)) for _ in range(count)] for _ in range(2)]
    return ad.Corpus.from_tokens(sides[0], conditions=sides[1] if pairs else None, **{"eos": 2, **special})


def assert_same(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        for name in one:
            np.testing.assert_array_equal(to_numpy(one[name]), to_numpy(other[name]), err_msg=name)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def python_command(code, *arguments):
    return [sys.executable, "-c", "import sys, agnostic_data as ad\n" + textwrap.dedent(code), *map(str, arguments)]


def run(command, check=True, env=None, **options):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def run_python(code, *arguments, **options):
    return run(python_command(code, *arguments), **options)


def cli(*arguments, **options):
    return run([sys.executable, "-m", "agnostic_data", *arguments], **options)


def tiny_model(kind="llama", vocab_size=260, attention="sdpa", **more):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    own = {
        "llama": {"intermediate_size": 64},
        "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2},
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, **own.get(kind, {}), **more)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def advised(message, name):
    """The value of each `name=` that a message advises, in its order."""
    values = []
    for match in re.finditer(rf"\b{name}=", message):
        rest = message[match.end() :]
        for close in re.finditer(r"[)\]]", rest):
            with contextlib.suppress(SyntaxError):
                values.append(eval(rest[: close.end()], {"ad": ad}))
                break
    return values


def is_rotation(found, expected):
    return any(found == expected[turn:] + expected[:turn] for turn in range(len(expected)))
