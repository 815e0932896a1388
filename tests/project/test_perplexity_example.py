import math
import re

import pytest

from helpers import GPT2, hub_file, reference_tokenizer, shared

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_strided_perplexity_equals_a_plain_loop(example, tmp_path):
    import torch

    hub_file(GPT2, "model.safetensors")
    text = shared("data/wikitext2_test.txt").read_text(encoding="utf-8")[:600].strip()
    (tmp_path / "slice.txt").write_text(text, encoding="utf-8")
    length, stride = 48, 32
    made, output = example("perplexity", "slice.txt", f"--length={length}", f"--stride={stride}")
    model = made["model"].cpu()
    found = [float(value) for value in re.findall(r": ([\d.]+)", output)]

    encoding = reference_tokenizer(GPT2).encode(text)
    ids, nats = encoding.ids, {}
    for start in range(0, len(ids) - 1, stride):
        with torch.no_grad():
            log_probabilities = model(torch.tensor([ids[start : start + length]])).logits[0].log_softmax(-1)
        for place in range(start + 1, min(start + length + 1, len(ids))):
            nats.setdefault(place, -log_probabilities[place - start - 1, ids[place]].item())
    total, num_bytes = sum(nats.values()), len(text[encoding.offsets[0][1] :].encode())
    assert (len(ids) - 1 - length) % stride  # So the last row is short.
    assert found[0] == len(ids) - 1
    assert found[1] == pytest.approx(math.exp(total / len(nats)), abs=1e-4)
    assert found[2] == pytest.approx(total / math.log(2) / num_bytes, abs=1e-4)
