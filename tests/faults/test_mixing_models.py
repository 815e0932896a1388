"""Packed documents stay apart in the model, or training is refused."""

import copy
import functools
import os
import random
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator, ParallelismConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.utils._python_dispatch import TorchDispatchMode

import agnostic_data as ad
import agnostic_torch
from agnostic_torch import check_packing
from helpers import ROOT, tiny_model
from workers.trl_ranks import tokenizer

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

DOCUMENTS = [[2 + (number + place) % 7 for place in range(size)] for number, size in enumerate((5, 3, 4, 6, 2, 4))]
CORPUS = ad.Corpus.from_tokens(DOCUMENTS)
BLOCKS = functools.partial(ad.blocks, tail="drop")
SMALL = {"num_key_value_heads": 2, "intermediate_size": 32}
MIXING = {
    "lfm2": {**SMALL, "layer_types": ["conv", "full_attention"]},
    "falcon_h1": {**SMALL, "mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "mamba": {},
    "bloom": {},
}


def batches(layout=ad.pack, size=2, **options):
    return ad.Batches(layout(CORPUS, 12), size, shuffle=False, format="transformers", **options)


def trainer(model, data, folder, base=transformers.Trainer, lora=None, **options):
    plain = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    is_sft = base is trl.SFTTrainer
    arguments = (trl.SFTConfig if is_sft else transformers.TrainingArguments)(folder, max_steps=1, **plain | options)
    more = {"processing_class": tokenizer(), "peft_config": lora} if is_sft else {}
    return type("Ours", (agnostic_torch.TrainerMixin, base), {})(model, args=arguments, train_dataset=data, **more)


def loss_alone(model, documents):
    rows = [torch.tensor([document], device=model.device) for document in documents]
    total = sum(model(ids, labels=ids, use_cache=False).loss.item() * (ids.numel() - 1) for ids in rows)
    return total / sum(ids.numel() - 1 for ids in rows)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 9), min_size=1, max_size=12), st.sampled_from([None, 2]))
def test_seq_idx_changes_where_flash_attention_starts_a_document(sizes, accumulate):
    rows = ad.pack(ad.Corpus.from_tokens([[1] * size for size in sizes]), 9)
    for batch in ad.Batches(rows, 4, format="transformers", accumulate=accumulate):
        passes = batch["cu_seq_lens_q"] if accumulate else [batch["cu_seq_lens_q"]]
        for numbers, edges in zip(batch["seq_idx"].reshape(len(passes), -1, 9), passes, strict=True):
            expected = np.repeat(np.arange(len(edges) - 1), np.diff(edges)).reshape(-1, 9)
            np.testing.assert_array_equal(numbers, expected - expected[:, :1])


def test_seq_idx_is_what_transformers_own_collator_gives():
    ours = next(iter(agnostic_torch.dataloader(ad.Batches(ad.pack(CORPUS, 24), 1, format="transformers"))))
    documents = ours["input_ids"][0].split(ours["cu_seq_lens_q"].diff().tolist())
    collate = transformers.DataCollatorWithFlattening(return_seq_idx=True)
    torch.testing.assert_close(ours["seq_idx"], collate([{"input_ids": ids.tolist()} for ids in documents])["seq_idx"])


@pytest.mark.parametrize("kind", MIXING)
def test_sft_refuses_a_model_that_mixes_documents_and_trains_it_on_padded_rows(kind, tmp_path):
    model = tiny_model(kind, attention="eager", **MIXING[kind])
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(ad.DataError, match="see each other.*Use ad.pad"):
        trainer(model, batches(), tmp_path, trl.SFTTrainer).train()
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    model = tiny_model(kind, attention="eager", **MIXING[kind])
    expected = loss_alone(model, DOCUMENTS[:2])
    found = trainer(model, batches(ad.pad), tmp_path, trl.SFTTrainer).train().training_loss
    assert found == pytest.approx(expected, rel=1e-4)


def test_an_evaluation_is_refused_too(tmp_path):
    with pytest.raises(ad.DataError, match="see each other"):
        trainer(tiny_model("bloom", attention="eager"), None, tmp_path).evaluate(batches())


def without_keys(model, *names):
    def drop(module, args, kwargs):
        return args, {name: value for name, value in kwargs.items() if name not in names}

    model.register_forward_pre_hook(drop, with_kwargs=True)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_that_rounding_hides_in_the_logits_is_found(dtype):
    model = without_keys(tiny_model("lfm2", **MIXING["lfm2"]).to(dtype), "seq_idx")
    with pytest.raises(ad.DataError, match=r"moved the next by .* in model.layers.0.conv"):
        check_packing(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_dropout_and_rounding_are_no_leak(dtype):
    experts = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 24}
    model = tiny_model("qwen3_moe", **SMALL, **experts, attention_dropout=0.3, initializer_range=0.2).to(dtype).train()
    noise = torch.Generator().manual_seed(0)

    def round_anew(module, args, output):  # As a kernel does that adds in no fixed order.
        return output * (1 + torch.finfo(dtype).eps * (torch.rand(output.shape, generator=noise) - 0.5)).to(dtype)

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(round_anew)
    check_packing(model)
    with pytest.raises(ad.DataError, match="see each other"):
        check_packing(without_keys(model, "position_ids"))


def test_the_check_leaves_the_model_and_the_random_states_alone():
    model = tiny_model(attention_dropout=0.5).train()
    model.register_buffer("in_place", torch.zeros(1))
    model.register_buffer("replaced", torch.zeros(1))

    def count(module, args):
        module.in_place += random.random()
        module.replaced = module.replaced + np.random.rand()

    def states():
        weights = [(name, tensor.tolist()) for name, tensor in model.state_dict().items()]
        modules = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        gradients = [weight.grad.tolist() for weight in model.parameters()]
        randomness = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:]
        return weights, modules, gradients, randomness, torch.get_rng_state().tolist()

    model.register_forward_pre_hook(count)
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    before = states()
    check_packing(model)
    assert states() == before


def test_lora_with_checkpointing_and_autocast_trains_as_it_does_unchecked(tmp_path, monkeypatch):
    def train():
        model, calls = tiny_model(attention_dropout=0.2), []
        model.model.norm.register_forward_hook(
            lambda module, *_: calls.append((module.training, torch.is_autocast_enabled("cpu")))
        )
        lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5)
        options = {"bf16": True, "gradient_checkpointing": True, "gradient_accumulation_steps": 2}
        run = trainer(model, batches(size=1), tmp_path, trl.SFTTrainer, lora, neftune_noise_alpha=5, **options)
        run.train()
        return run.model.state_dict(), calls

    checked, calls = train()
    monkeypatch.setattr("agnostic_torch.model_check._check_decoder", lambda *_: None)
    unchecked, usual_calls = train()
    torch.testing.assert_close(checked, unchecked, rtol=0, atol=0)
    assert calls == usual_calls + usual_calls[:1] * 2 and calls[0] == (True, True)


@pytest.mark.parametrize("tuning", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_tuning_drops_the_positions_and_is_refused(tuning):
    with pytest.raises(ad.DataError, match="lets packed documents see each other"):
        check_packing(peft.get_peft_model(tiny_model(), tuning(task_type="CAUSAL_LM", num_virtual_tokens=4)))


def test_a_model_that_packs_only_one_row_is_told_so(tmp_path):
    def one_row(module, args, kwargs):
        if "cu_seq_lens_q" in kwargs and len(kwargs["input_ids"]) > 1:
            raise ValueError("The batch size must be 1")

    model = tiny_model()
    model.register_forward_pre_hook(one_row, with_kwargs=True)
    with pytest.raises(ad.DataError, match="must be 1.*lower batch_size"):
        trainer(model, batches(), tmp_path).train()
    assert trainer(model, batches(size=1), tmp_path).train().global_step == 1


class Plain(torch.nn.Module):
    """Not from transformers, and it needs a field that the probe doesn't have."""

    def __init__(self, width=None):
        super().__init__()
        self.table, self.width = torch.nn.Embedding(10, 10), width

    def forward(self, input_ids, labels, scale, **rest):
        logits = (self.table(input_ids) * scale[..., None]).view(len(input_ids), self.width or -1, 10)
        return {"loss": torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}


def test_a_model_of_ones_own_is_checked_or_says_that_it_cannot_be(tmp_path):
    data = batches(transform=lambda batch, random: {**batch, "scale": np.ones_like(batch["loss_weights"])})
    assert trainer(Plain(), data, tmp_path).train().global_step == 1
    with pytest.warns(ad.DataWarning, match="Can't check that Plain"):
        assert trainer(Plain(width=12), data, tmp_path).train().global_step == 1


def test_a_masked_lm_that_counts_positions_from_two_is_refused_until_it_gets_them(tmp_path):
    sizes = {"vocab_size": 16, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes))
    noise = ad.MaskedLM(10, 16, probability=0.5)

    def from_two(batch, random):
        return {**batch, "position_ids": batch["positions"] + 2}

    corpus = ad.Corpus.from_tokens(DOCUMENTS, pad=1)
    wrong, right = (
        ad.Batches(ad.pack(corpus, 12), 2, format="transformers", transform=[noise, *later])
        for later in ([], [from_two])
    )
    with pytest.raises(ad.DataError, match='add a transform that returns its "position_ids"'):
        trainer(model, wrong, tmp_path).train()
    assert trainer(model, right, tmp_path, bf16=True).train().global_step == 1


def test_a_sharded_model_is_checked_and_then_trains_as_before(tmp_path):
    command = [sys.executable, ROOT / "tests/workers/sharded_check.py", tmp_path]
    ranks = [subprocess.Popen([*command, rank], env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(
    ("size", "refused", "says", "remedies"),
    [
        ("cp_size", [ad.pack], "drops the attention mask.*ad.pad", [batches(ad.pad), batches(BLOCKS)]),
        ("sp_size", [ad.pack, ad.pad], r"Ulysses.*to_dataset\(\)", [ad.pad(CORPUS, 12)]),
    ],
)
def test_splitting_a_row_among_ranks_is_refused_where_it_goes_wrong(
    size, refused, says, remedies, tmp_path, monkeypatch
):
    def first_batch(data):
        run = trainer(tiny_model(), data, tmp_path, trl.SFTTrainer)
        with monkeypatch.context() as patch:
            patch.setattr(Accelerator, "parallelism_config", ParallelismConfig(**{size: 2}))
            return next(iter(run.get_train_dataloader()))

    for layout in refused:
        with pytest.raises(ad.DataError, match=says):
            first_batch(batches(layout))
    for data in remedies:
        batch = first_batch(data if isinstance(data, ad.Batches) else data.to_dataset())
        assert all(value.shape == batch["input_ids"].shape for value in batch.values())  # Each is split by column.


class LargestTensor(TorchDispatchMode):
    cells = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.cells = max(self.cells, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_block_mask_never_holds_the_whole_square():
    with LargestTensor() as largest:
        mask = agnostic_torch.block_mask({"segment_ids": torch.arange(6144)[None] // 1024 + 1}, "causal")
    assert 0 < largest.cells <= 2**23 < 6144**2 / 4
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (48, 6 * 28)


def test_a_block_mask_in_stripes_is_the_one_that_torch_makes_whole(monkeypatch):
    monkeypatch.setattr("agnostic_torch.attention._CELLS_AT_ONCE", 1)
    segments = torch.stack([torch.arange(700) // 450, torch.arange(700) // 90]) + 1
    square = ad.attention_mask({"segment_ids": segments}, "causal")
    whole = create_block_mask(lambda row, head, query, key: square[row, query, key], 2, None, 700, 700, "cpu")
    ours = agnostic_torch.block_mask({"segment_ids": segments}, "causal")
    for one, other in zip(ours.as_tuple()[:-1], whole.as_tuple()[:-1], strict=True):
        assert torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other
    assert torch.equal(create_mask(ours.mask_mod, 2, None, 700, 700, "cpu")[:, 0], square)


@needs_gpu
@pytest.mark.parametrize(
    ("kind", "attention", "packages"),
    [
        ("llama", "flash_attention_2", ["flash_attn"]),
        ("lfm2", "sdpa", ["causal_conv1d"]),
        ("falcon_h1", "sdpa", ["causal_conv1d", "mamba_ssm"]),
    ],
)
def test_gpu_kernels_keep_packed_documents_apart(kind, attention, packages):
    for package in packages:
        pytest.importorskip(package)
    own = {**MIXING.get(kind, {}), **({"mamba_chunk_size": 64, "mamba_d_state": 16} if kind == "falcon_h1" else {})}
    model = tiny_model(kind, attention=attention, initializer_range=0.2, **own).to("cuda", torch.bfloat16).train()
    check_packing(model)
    batch = next(iter(agnostic_torch.dataloader(batches(size=4), device="cuda")))
    assert model(**batch).loss.item() == pytest.approx(loss_alone(model, DOCUMENTS), rel=0.01)
    with pytest.raises(ad.DataError, match="see each other"):
        check_packing(without_keys(model, "seq_idx", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k"))


@pytest.mark.parametrize("keys", [("input_ids", "labels"), ("input_ids", "labels", "position_ids", "use_cache")])
def test_a_loss_that_passes_on_too_little_of_the_batch_is_refused(tmp_path, keys):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(**{key: inputs[key] for key in keys}).loss

    train = trainer(tiny_model(), batches(), tmp_path, base=Own).train
    if "position_ids" in keys:
        assert train().global_step == 1
    else:
        with pytest.raises(ad.DataError, match="without position_ids.*see each other.*whole batch"):
            train()
