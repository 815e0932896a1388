import json

import pytest

import agnostic_data as ad
from helpers import assert_same, cli, random_corpus, write_jsonl

BASE = "source: data/train.jsonl\ntokenizer: bytes\nlayout: {kind: pack, length: 32}\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a [1]" / "data").mkdir(parents=True)
    for name, count in (("train", 60), ("held", 5)):
        records = [{"question": f"{name} {number}?", "answer": "é" * (number % 4 + 1)} for number in range(count)]
        write_jsonl(tmp_path / "a [1]" / "data" / f"{name}.jsonl", records)
    return tmp_path / "a [1]"


def load(folder, text, name="config.yaml"):
    (folder / name).write_text(text, encoding="utf-8")
    return ad.load_config(folder / name)


def test_a_config_gives_the_batches_of_the_same_python_in_yaml_and_in_json(folder):
    settings = {
        "source": "data/tr*.jsonl",
        "tokenizer": "bytes",
        "cache_dir": ".cache",
        "limit": 50,
        "threads": 1,
        "schema": {"kind": "pair", "prompt": "😀 {question}", "response": "answer"},
        "layout": {"kind": "pad", "length": 32, "eos": False},
        "batches": {
            "batch_size": {"0": 4, "2": 8},
            "seed": 3,
            "transform": [{"kind": "label_drop", "probability": 0.5}],
        },
    }
    corpus = ad.tokenize(folder / "data/train.jsonl", "bytes", schema=ad.Pair("😀 {question}", "answer"), limit=50)
    expected = ad.Batches(ad.pad(corpus, 32, eos=False), {0: 4, 2: 8}, seed=3, transform=ad.LabelDrop(0.5))
    as_yaml = "".join(f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())
    assert_same(load(folder, as_yaml.replace("0.5", "5e-1")).build(), expected)
    assert_same(load(folder, json.dumps(settings, indent="\t"), "config.json").build(), expected)
    assert (folder / ".cache").is_dir()


def test_validation_is_a_share_or_a_source_of_its_own_and_goes_once_in_order(folder):
    batches = "batches: {batch_size: 4, epochs: null, last: drop}\n"
    shares = load(folder, BASE + batches + "splits: {train: 0.8, validation: 0.2}")
    assert len(shares.build().rows.corpus) + len(shares.build("validation").rows.corpus) == 60
    own = load(folder, BASE + batches + "limit: 3\nvalidation: {source: data/held.jsonl, batches: {batch_size: 2}}")
    expected = ad.Batches(ad.pack(ad.tokenize(folder / "data/held.jsonl", "bytes"), 32), 2, shuffle=False)
    assert_same(own.build("validation"), expected)
    with pytest.raises(ad.DataError, match="no 'validation' data, only 'train'"):
        load(folder, BASE + batches).build("validation")


def test_a_trained_tokenizer_serves_validation_too(folder):
    trained = BASE.replace("bytes", "{train: {vocab_size: 270}}")
    config = load(folder, trained + "batches: {batch_size: 4}\nvalidation: {source: data/held.jsonl}")
    assert config.build().rows.corpus.decode(range(270)) == config.build("validation").rows.corpus.decode(range(270))


def test_a_mixture_of_a_source_and_a_store_with_masked_lm(folder):
    random_corpus(eos=256, pad=258).save(folder / "store")
    text = """
        tokenizer: bytes
        layout: &layout {kind: pad, length: 32}
        splits: {train: 4, validation: 1}
        mix:
          sources: {pairs: {source: data/train.jsonl}, ids: {corpus: store, layout: {<<: *layout, kind: pack}}}
          weights: {0: {pairs: 3, ids: 1}, 8: {ids: 1}}
        batches: {batch_size: 8, transform: {kind: masked_lm, mask_id: 259}}
    """
    batches, validation = load(folder, text).build(), load(folder, text).build("validation")
    assert {name: used.rows for name, used in batches.usage(2).items()} == {"pairs": 6, "ids": 10}
    assert batches[0]["noise_mask"].any()
    assert [used.epochs for used in validation.usage(len(validation)).values()] == [1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "batchs: {}", ":4: the config has no key 'batchs'. Did you mean 'batches'"),
        (BASE + "batches:\n  seed: 1\n  batchsize: 2", ":6: batches has no key 'batchsize'. Did you mean 'batch_size'"),
        (BASE + "batches: {batch_size: eight}", ":4: batch_size is 'eight' .*Expected `int"),
        (BASE + "batches: {last: dropp}", ":4: last is 'dropp'.*Did you mean 'drop'"),
        (BASE + "schema: {kind: piar}", ":4: .*Did you mean 'pair'"),
        (BASE + "schema: {kind: pair, prompt: {question}}", ":4: prompt is"),
        (BASE.replace("length: 32", "length: 32, stride: 2"), ":3: a pack layout has no key 'stride'"),
        (BASE.replace(", length: 32", ""), ":3: a pack layout lacks the key 'length'"),
        (BASE + "source: other", ":4: the key 'source' is also on line 1"),
        (BASE + "limit: [1", r":\d: this is not valid YAML"),
        (BASE + "limit: !!python/object/apply:os.getcwd []", ":4: the tag .* is not allowed"),
        (BASE + "limit: &self [*self]", ":4: .*refers to nothing"),
        ("a: " + "[" * 32 + "]" * 32, ":1: .*nested more than 32"),
        ("a0: &a0 [x]\n" + "".join(f"a{at + 1}: &a{at + 1} [*a{at}]\n" for at in range(40)), ".*nested more than 32"),
        (
            "a0: &a0 x\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at},' * 9}]\n" for at in range(9)),
            ":7: .*over 100,000 nodes",
        ),
        ("#" * 2**20 + "\n", ": a config may have at most 1 MiB"),
        (BASE + "---\nlimit: 1", ":4: a second YAML document"),
        (BASE + "batches: {<<: 1}", ":4: << merges only mappings"),
        (BASE + "schema: {{question}: 1}", ":4: the key is"),
        ("- a list", ":1: a config is a mapping"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_config_is_refused_when_it_is_loaded(folder, text, message):
    with pytest.raises(ad.DataError, match=f"config.yaml{message}"):
        load(folder, text)


def test_json_configs_refuse_duplicate_keys_too(folder):
    with pytest.raises(ad.DataError, match="a.json:2: the key 'limit' is also on line 1"):
        load(folder, '{"limit":1,\n"limit":2}', "a.json")


@pytest.mark.parametrize("path", [None, {"source": "a.txt"}, "a\0.yaml"])
def test_a_config_must_be_named_by_a_path(path):
    with pytest.raises(ad.DataError, match=r"^path is .* Pass a path"):
        ad.load_config(path)


QUESTIONS = "source: data/train.jsonl\ntokenizer: bytes\nschema: {kind: text, field: question}\n"


@pytest.mark.parametrize("steps", [("0", "2"), ('"0"', '"2"'), ("0", "2e0")])
def test_the_steps_of_any_schedule_may_be_strings_or_have_an_exponent(folder, steps):
    first, later = steps
    schedules = f"batch_size: {{{first}: 2, {later}: 4}}, length: {{{first}: 8, {later}: 32}}"
    batches = load(folder, f"{QUESTIONS}layout: {{kind: pack, length: 32}}\nbatches: {{{schedules}}}").build()
    assert [batches[step]["input_ids"].shape for step in (1, 2)] == [(8, 8), (4, 32)]


def test_weights_may_name_sources_with_digits(folder):
    mixture = 'mix: {sources: {"2023": {}, "2024": {}}, weights: {"2023": 0, "2024": 1}}\n'
    rest = "layout: {kind: pad, length: 32}\nbatches: {batch_size: 4, extras: [source]}"
    batches = load(folder, QUESTIONS + mixture + rest).build()
    assert [batches.rows.names[source] for source in batches[0]["source"]] == ["2024"] * 4


def test_only_training_reshuffles_its_documents(folder):
    layout = "splits: {train: 0.5, validation: 0.5}\nlayout: {kind: blocks, length: 16, reshuffle: true}\n"
    config = load(folder, QUESTIONS + layout + "batches: {batch_size: 2, seed: 5}")
    corpus = ad.tokenize(folder / "data/train.jsonl", "bytes", schema=ad.Text("question"))
    splits = corpus.split({"train": 0.5, "validation": 0.5})
    assert_same(
        config.build("validation"), ad.Batches(ad.blocks(splits["validation"], 16, tail="pad"), 2, shuffle=False)
    )
    assert_same(config.build(), ad.Batches(ad.blocks(splits["train"], 16, reshuffle=True), 2, seed=5))


def test_storage_options_are_never_printed(folder):
    items = "concat: [{source: data/train.jsonl, storage_options: {key: hunter2}}]\nstorage_options: {key: hunter2}\n"
    rest = "tokenizer: bytes\nschema: {kind: text, field: question}\nlayout: {kind: pack, length: 32}\n"
    config = load(folder, items + rest + "batches: {batch_size: 2}")
    printed = cli("inspect", str(folder / "config.yaml"), "--html", str(folder / "page.html")).stdout
    for shown in (repr(config), printed, (folder / "page.html").read_text("utf-8")):
        assert "storage_options" in shown
        assert "hunter2" not in shown
