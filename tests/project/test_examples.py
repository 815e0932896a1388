import re
import shutil

import pytest

import agnostic_data as ad
from helpers import GPT2, ROBERTA, ROOT, SMOL, T5, hub, hub_file, shared, tiny_model, write_jsonl

EXAMPLES = ROOT / "examples"
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(vocab_size=49152).save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub_file(SMOL, file), folder)
    return folder


def losses(*runs):
    output = "".join(printed for _, printed in runs)
    return [float(value) for value in re.findall(r"loss'?:? '?([\d.]+)", output)]


def test_the_demos_two_losses_fall_together(example, capsys):
    with pytest.raises(SystemExit) as ended:
        example("demo", "--steps", 30)
    curves = [
        [float(value) for value in line] for line in re.findall(r"(\d\.\d{5}) +(\d\.\d{5})", capsys.readouterr().out)
    ]
    assert ended.value.code == 0 and curves[-1][0] < curves[0][0] - 0.5
    assert all(abs(torch_loss - jax_loss) <= 1e-4 for torch_loss, jax_loss in curves)


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize(
    ("name", "data", "model", "shown"),
    [
        ("framed_chunks", "the_verdict.txt", ROBERTA, "target_mask: {}bool (16, 130)"),
        ("sliding_windows", "mongod_log.txt", None, "(8, 64)"),
        ("blocks", "wikitext2_valid.txt", GPT2, "validation: Batches("),
        ("conditional_pairs", "gsm8k_test.jsonl", T5, "encoder_attention_mask: {}bool (8, 512, 512)"),
    ],
)
def test_the_classic_loaders(example, backend, name, data, model, shown):
    if model:
        hub(model)
    _, output = example(name, shared(f"data/{data}"), "--backend", backend)
    assert shown.format("torch." * (backend == "torch")) in output


@pytest.mark.parametrize(
    ("name", "model", "split", "field"),
    [
        ("pretraining", None, "train", "targets"),
        ("pretraining", None, "validation", "targets"),
        ("sft", SMOL, "train", "cu_seq_lens_q"),
        ("preference", GPT2, "train", "chosen_targets"),
    ],
)
def test_the_configs_build(name, model, split, field):
    if model:
        hub(model)
    assert ad.load_config(EXAMPLES / "configs" / f"{name}.yaml").build(split)[-1][field].any()


def test_blocks_of_stories_with_a_validation_file(example):
    stories = shared("data/tinystories_sample.txt")
    _, output = example(
        "blocks", stories, "--validation", stories, "--separator", "<|endoftext|>", "--tokenizer", hub(GPT2)
    )
    assert re.findall(r"blocks: (\d) rows", output) == ["3", "4"]


def test_trainer_fine_tunes_on_chats(example, chat_model, tmp_path):
    found = losses(
        example("trainer_chat", EXAMPLES / "data/chats.jsonl", "--model", chat_model, "--length", 128, "--epochs", 2)
    )
    assert (
        len(found) > 3
        and all(10 < loss < 11.5 for loss in found)
        and (tmp_path / "chat-model/model.safetensors").exists()
    )


def test_lightning_pretrains(example):
    assert losses(example("lightning_pretraining", ROOT / "LICENSE", "--width", 32, "--steps", 20))[-1] < 6


def test_dpo_learns_the_preferences(example, chat_model):
    options = ["--model", chat_model, "--length", 128, "--epochs", 3, "--learning-rate", 0.003]
    found = losses(example("dpo", EXAMPLES / "data/preferences.jsonl", *options))
    assert found[0] == pytest.approx(0.6931) and found[-1] < 0.6


@pytest.fixture
def compiled_once(tmp_path):
    """JAX keeps what it compiles, so that a script's later runs need not compile it again."""
    from jax.experimental.compilation_cache import compilation_cache

    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(str(tmp_path / "compiled"))
    yield
    compilation_cache.set_cache_dir(None)
    compilation_cache.reset_cache()


def test_flax_resumes_from_its_orbax_checkpoint(example, compiled_once):
    data = ROOT / "agnostic_data" / "layouts" / "*.py"
    unbroken = losses(example("flax_mesh", data, "--steps", 6, "--out", "unbroken"))
    assert losses(example("flax_mesh", data, "--steps", 4), example("flax_mesh", data, "--steps", 6)) == unbroken
    assert unbroken[-1] < unbroken[0]


def test_a_masked_diffusion_model_learns_packed_pairs(example, tmp_path):
    pairs = [{"prompt": f"Repeat {word}:", "response": f" {word}" * 3} for word in ("tea", "rain", "stone") * 20]
    found = losses(example("masked_diffusion", write_jsonl(tmp_path / "pairs.jsonl", pairs), "--steps", 40))
    assert sum(found[-10:]) / 10 < 2.5 < 4.5 < found[0]
