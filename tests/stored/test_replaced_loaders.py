"""What the loaders that this library replaces really produced. Where they were wrong, the right value is asserted."""

import json

import numpy as np
import pytest
import tokenizers

import agnostic_data as ad
from helpers import documents, hub, hub_file, shared

CASES = {
    "framed": ["crlf_unicode", "gpt2_plain", "pad_is_eos", "roberta"],
    "windows": ["default_stride", "short_corpus", "stride_1", "stride_length"],
    "blocks": ["gpt2_lines", "short_split", "t5_eos"],
    "conditional": ["empty_sides", "eos_pad", "long_condition", "no_condition", "t5"],
}
both_ways = pytest.mark.parametrize("from_text", [False, True], ids=["from ids", "from text"])


class Golden:
    def __init__(self, name):
        self.folder = shared(f"golden/{name}")
        self.case = json.loads((self.folder / "case.json").read_text(encoding="utf-8"))
        self.params, self.arrays = self.case["params"], np.load(self.folder / "expected.npz")
        self.quirks = {quirk["id"] for quirk in self.case["quirks"]}
        own = self.case["tokenizer"] == "tokenizer.json"
        self.tokenizer = self.folder / "tokenizer.json" if own else hub(self.case["tokenizer"])
        self.reference = tokenizers.Tokenizer.from_file(str(self.tokenizer) if own else hub_file(self.tokenizer))

    def files(self, stream="train"):
        return [self.folder / name for name in self.case["inputs"][stream]]

    def stored(self, name):
        pieces = np.split(self.arrays[f"tokens.{name}"], np.cumsum(self.arrays[f"lengths.{name}"])[:-1])
        return [piece.tolist() for piece in pieces]

    def batches(self, stream="train"):
        numbers, fields = range(self.case["batches"][stream]), self.case["fields"]
        return [{field: self.arrays[f"{stream}.{number:03}.{field}"] for field in fields} for number in numbers]

    def ours(self, rows, **options):
        """The originals' last batch is short, where ours has filler."""
        found = list(ad.Batches(rows, self.params["batch_size"], shuffle=False, **options))
        real = len(rows) - (len(found) - 1) * self.params["batch_size"]
        assert not found[-1].get("loss_weights", found[-1].get("attention_mask"))[real:].any()
        return [*found[:-1], {name: array[:real] for name, array in found[-1].items()}]


def test_every_case_is_covered():
    names = {path.name for path in shared("golden").iterdir() if path.is_dir()}
    assert names == {f"{recipe}_{name}" for recipe in CASES for name in CASES[recipe]}


@both_ways
@pytest.mark.parametrize("name", CASES["framed"])
def test_framed(name, from_text):
    golden = Golden(f"framed_{name}")
    params, ids = golden.params, golden.stored("train")
    if from_text:
        strings = [path.read_text(encoding="utf-8") for path in golden.files()]
        schema = ad.Text(allow_special=True)
        right = documents(ad.tokenize(golden.files(), golden.tokenizer, schema=schema))
        assert right == [golden.reference.encode(text, add_special_tokens=False).ids for text in strings]
        if "line_join" in golden.quirks:  # Make the original's mistakes, and its ids come out.
            joined = [{"text": text[:-1].replace("\n", "\n ") + text[-1:]} for text in strings]
            right = documents(ad.tokenize(joined, golden.tokenizer, schema=schema))
        ids = [[params["bos"], *one, params["eos"]] for one in right] if "double_specials" in golden.quirks else right
    chunks = ad.Corpus.from_tokens(ids, bos=params["bos"], eos=params["eos"], pad=params["pad"]).chunk(params["chunk"])
    lengths = iter(chunks.lengths)
    doubled = {"bos": True, "eos": True} if "double_specials" in golden.quirks else {}
    ours = golden.ours(ad.pad(chunks, params["chunk"] + 2, **doubled), width="longest")
    for batch, expected in zip(ours, golden.batches(), strict=True):
        np.testing.assert_array_equal(batch["input_ids"][:, :-1], expected["input_tokens"])
        np.testing.assert_array_equal(batch["targets"][:, :-1], expected["target_tokens"])
        right_mask = [np.arange(expected["target_mask"].shape[1]) <= next(lengths) for _ in expected["target_mask"]]
        wrong = golden.quirks & {"mask_from_inputs", "mask_by_id"}
        np.testing.assert_array_equal(batch["loss_weights"][:, :-1], right_mask if wrong else expected["target_mask"])


@both_ways
@pytest.mark.parametrize("name", CASES["windows"])
def test_windows(name, from_text):
    golden = Golden(f"windows_{name}")
    params, corpus = golden.params, ad.Corpus.from_tokens(golden.stored("train"))
    if from_text:
        text = golden.folder / params["tokenizer_trained_on"]
        trained = ad.train_tokenizer(text, params["vocab_size"], pre_tokenizer="whitespace")
        assert trained.get_vocab() == golden.reference.get_vocab()
        corpus = ad.tokenize(golden.files(), trained, max_unknown=1)
    if "short_window" in golden.quirks:
        with pytest.raises(ad.DataError, match=f"has {len(golden.stored('train')[0])} tokens.*length 64 needs 65"):
            ad.blocks(corpus, params["length"])
        return
    rows = ad.blocks(corpus, params["length"], stride=params["stride"] or params["length"] // 2, tail="drop")
    for batch, expected in zip(golden.ours(rows), golden.batches(), strict=True):
        np.testing.assert_array_equal([batch["input_ids"], batch["targets"]], [expected["x"], expected["y"]])


@both_ways
@pytest.mark.parametrize("stream", ["train", "validation"])
@pytest.mark.parametrize("name", CASES["blocks"])
def test_blocks(name, stream, from_text):
    golden = Golden(f"blocks_{name}")
    length, corpus = golden.params["length"], ad.Corpus.from_tokens(golden.stored(stream))
    if from_text:
        corpus = ad.tokenize(golden.files(stream), golden.tokenizer)
        eos, kept = corpus.special.eos, [ids for ids in documents(corpus) if ids]
        by_default = ad.Batches(ad.blocks(corpus, 10**4, tail="pad"), 1, width="longest")[0]["input_ids"][0]
        assert by_default.tolist() == [token for ids in kept for token in (*ids, eos)]  # A separator; no bare EOS.
        if "eos_for_empty_record" in golden.quirks:
            corpus = ad.Corpus.from_tokens([[*ids, eos] for ids in documents(corpus)])
    if not golden.batches(stream):
        with pytest.raises(ad.DataError, match=f"has {corpus.num_tokens} tokens.*needs {length + 1}"):
            ad.blocks(corpus, length, stride=length + 1, eos=False)
        return
    rows = ad.blocks(corpus, length, stride=length + 1, tail="drop", eos=False)
    for batch, expected in zip(golden.ours(rows), golden.batches(stream), strict=True):
        np.testing.assert_array_equal(np.hstack([batch["input_ids"], batch["targets"][:, -1:]]), expected["input_ids"])


@both_ways
@pytest.mark.parametrize("name", CASES["conditional"])
def test_conditional(name, from_text):
    golden = Golden(f"conditional_{name}")
    params, targets = golden.params, golden.stored("target")
    schema = ad.Pair(params["input_key"], params["output_key"], allow_special=True)
    corpus = ad.tokenize(golden.files(), golden.tokenizer, schema=schema)
    indices = [corpus.origin(document).line - 1 for document in range(len(corpus))]
    conditions = golden.stored("condition") if params["input_key"] else [[] for _ in targets]
    if not from_text:
        corpus = ad.Corpus.from_tokens(targets, conditions=conditions)
    rows = ad.pad(
        corpus,
        params["length"],
        overflow="truncate",
        max_prompt=params["max_condition"],
        pad_id=params["pad"],
        bos=False,
        eos=False,
    )
    ours = {
        indices[document]: {name: array[at] for name, array in batch.items()}
        for batch in golden.ours(rows, format="conditional")
        for at, document in enumerate(batch["document"])
    }
    # The original kept rows that had no target, and said nothing.
    given = [len(condition[: params["max_condition"]]) for condition in conditions]
    hopeless = {
        index for index, size, ids in zip(indices, given, targets, strict=True) if not ids or size >= params["length"]
    }
    assert bool(hopeless) == bool(golden.quirks)
    assert ours.keys() == set(indices) - hopeless
    assert rows.stats.documents_dropped + rows.stats.documents_empty == len(hopeless)
    for expected in golden.batches():
        for at, index in enumerate(expected.pop("index")):
            for field, array in expected.items() if index not in hopeless else ():
                np.testing.assert_array_equal(ours[index][field], array[at])
                assert ours[index][field].dtype == (np.int64 if field == "input_ids" else np.float32)
