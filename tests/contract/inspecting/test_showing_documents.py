"""`show` and `inspect --document`, and where `--sft` looks."""

import html.parser
import json
import re
import sys
import types

import numpy as np
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import MARKERS, chat, run_python, write_jsonl

MARKUP = "<script>x</script> </style> {{ 7 * 7 }} $a$ \x1b[2J"
LONG_CHAT = chat("x" * 40, "first reply here", "v" * 30, "second reply here")


def invoke(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout


def documents_of(*arguments):
    return json.loads(invoke(*arguments, "--json"))["documents"]


@pytest.fixture
def shown(capsys):
    def shown(thing, *arguments, **options):
        assert thing.show(*arguments, **options) is None
        return capsys.readouterr().out

    return shown


@pytest.fixture
def notebook(monkeypatch):
    """Stands in for IPython with a kernel, and gives the list of what it was asked to display."""
    outputs = []
    display = types.SimpleNamespace(display=lambda forms, raw: outputs.append(forms))
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell, display=display))
    return outputs


class Parsed(html.parser.HTMLParser):
    """The tags of some HTML, and the text of its tokens by role."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self._role = set(), {}, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._role = dict(attributes)["class"].split()[0] if "title" in dict(attributes) else None

    def handle_endtag(self, tag):
        self._role = None

    def handle_data(self, data):
        self.text[self._role] = self.text.get(self._role, "") + data


@pytest.mark.parametrize(
    ("record", "schema", "expected"),
    [
        ({"text": "a\n猫"}, None, ["(text)", "5: 5 learned", "«a\\n猫»"]),
        ({"prompt": "q", "completion": "a"}, None, ["(pair)", "⟦q⟧«a»"]),
        ({"prompt": "q"}, ad.Prompt(), ["(prompt)", "1: 1 condition", "⟦q⟧\n"]),
        (
            {"prompt": "q", "chosen": "y", "rejected": "n"},
            None,
            ["0 (preference, chosen)", "⟦q⟧«y»", "1 (preference, rejected)", "⟦q⟧«n»"],
        ),
        (
            chat("q", "a", "r", "b"),
            ad.Chat(template=MARKERS),
            ["⟦<user>q<assistant>⟧«a<eos>»<user>r<assistant>«b<eos>»"],
        ),
        ({"input_ids": [97, 98, 99], "labels": [-100, 98, -100]}, None, ["«b»c", "learned 1-1"]),
    ],
)
def test_each_kind_of_document_shows_its_roles(record, schema, expected, shown):
    corpus = ad.tokenize([record], "bytes", schema=schema)
    view = shown(corpus, len(corpus) - 1)
    assert [part for part in expected if part not in view] == []


def test_bare_ids_and_foreign_files_show_ids(tmp_path, shown):
    corpus = ad.Corpus.from_tokens([[], [7, 8]], conditions=[None, [5]], eos=2)
    assert "tokens  none" in shown(corpus, 0) and "ids     ⟦ 5⟧« 7 8»" in shown(corpus, 1)
    assert re.search(r"starts --\n +1  7 +learned\n", shown(corpus, 1, sft=True))
    ad.tokenize([{"text": "a"}, {"text": "bc"}], "bytes").export(tmp_path / "tokens", "megatron", eos=False)
    assert "« 98 99»" in shown(ad.open_corpus(tmp_path / "tokens.bin"), 1)
    assert "«bc»" in shown(ad.open_corpus(tmp_path / "tokens.bin", tokenizer="bytes"), 1)


def test_a_view_shows_the_origin_and_the_columns_of_its_own_documents(tmp_path, shown):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"text {n}", "n": n, "tag": f"t{n}"} for n in range(9)])
    corpus = ad.tokenize(path, "bytes", columns=["n", "tag"])
    view = ad.concat([corpus[5:].shuffle(1), corpus[:2]]).chunk(4)
    for number in range(len(view)):
        text, line = shown(view, number), view.origin(number).line
        assert f"a.jsonl:{line}\n" in text and f"n = {line - 1}\n" in text and f"tag = 't{line - 1}'" in text
        assert f"«{view.decode(view[number])}»" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"first_token": 2}, "no token 2"), ({"max_display": 0}, "max_display is 0"), ({"document": "0"}, "whole number")],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ad.DataError, match=message):
        ad.Corpus.from_tokens([[1, 2]]).show(**options)


def test_python_and_the_command_line_draw_the_same_views(tmp_path, shown):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n}", "completion": "a" * n} for n in range(1, 9)])
    corpus, options = ad.tokenize(path, "bytes"), [path, "--tokenizer", "bytes"]
    assert shown(corpus, 3) == invoke(*options, "--document", 3)
    batches = ad.Batches(ad.pack(corpus, 16), 2)
    assert shown(batches, 1, sft=True) in invoke(*options, "--length=16", "--batch-size=2", "--step=1", "--sft")
    assert "and 1 more row; raise max_rows=" in shown(batches, 0, max_rows=1)


def test_a_bare_call_shows_the_view_once_in_any_encoding():
    code = """
        import code
        sys.stdout.reconfigure(encoding="ascii")
        prompt = code.InteractiveInterpreter({"corpus": ad.tokenize([{"text": "\\u732b"}], "bytes")})
        prompt.runsource("corpus.show(0)")
    """
    printed = run_python(code).stdout
    assert printed.count("\\u732b") == printed.count("Document 0") == 1


def test_a_notebook_gets_one_output_in_which_data_is_text(notebook, shown):
    corpus = ad.tokenize([{"prompt": "q", "completion": MARKUP, "note": MARKUP}], "bytes", columns=["note"])
    assert shown(corpus, 0) == shown(ad.Batches(ad.pack(corpus, 64), 1), 0) == ""
    assert len(notebook) == 2
    for forms in notebook:
        page = Parsed(forms["text/html"])
        assert page.text["learned"].startswith(MARKUP.replace("\x1b", "\\x1b"))
        assert not page.tags & {"script", "html", "body"} and "\x1b" not in forms["text/html"] + forms["text/plain"]
        style = re.sub(r"/\*.*?\*/|:is\(.*?\)", "", re.search("<style>(.*?)</style>", forms["text/html"], re.S)[1])
        selectors = ",".join(re.findall(r"([^{}]+)\{", style)).split(",")
        assert len(selectors) > 20 and all(selector.split()[0] == ".ad-view" for selector in selectors)


def test_a_notebook_cuts_a_long_row_but_not_at_its_padding(notebook):
    ad.Batches(ad.pad(ad.tokenize([{"text": "a" * 3000}, {"text": "b"}], "bytes"), 4096), 2, shuffle=False).show(0)
    text = Parsed(notebook[0]["text/html"]).text
    assert text["learned"] == "a" * 1023 + "<eos>" and text["padding"] == "padding × 4094"
    assert text["gap"] == "… 3,072 tokens; raise max_display= to see them …"


@pytest.mark.parametrize("padding", ["left", "right"])
def test_sft_lists_the_tokens_around_every_edge_of_the_labels(padding, shown):
    corpus = ad.tokenize([LONG_CHAT], "bytes", schema=ad.Chat(template=MARKERS))
    batches = ad.Batches(ad.pad(corpus, 160, side=padding), 1, format="transformers")
    is_learned = np.append(batches[0]["labels"][0] != -100, False)
    edges = np.flatnonzero(is_learned[1:] != is_learned[:-1]) + 1
    view = shown(batches, 0, sft=True)
    listed = [int(column) for column in re.findall(r"^ +(\d+)  \d+ +[a-z]+ ", view, re.M)]
    assert len(edges) == 4 and listed == [at for edge in edges for at in range(edge - 4, min(edge + 4, 160))]
    assert list(map(int, re.findall(r"learning starts --\n +(\d+)", view))) == edges[::2].tolist()
    assert len(listed) + sum(map(int, re.findall(r"\.\.\. (\d+) token", view))) == 160
    assert '"x"' not in view and shown(batches, 0, sft=True, max_display=10).count('"x"') == 4


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax.numpy"])
def test_decode_passes_over_ignored_labels(framework):
    corpus = ad.tokenize([{"prompt": "q", "completion": "猫"}], "bytes")
    labels = pytest.importorskip(framework).asarray(
        ad.Batches(ad.pad(corpus, 8), 1, format="transformers")[0]["labels"]
    )
    assert (corpus.decode(labels[0]), corpus.decode(labels[0, :1])) == ("猫<eos>", "")
    with pytest.raises(ad.DataError, match="holds -1"):
        corpus.decode([-100, -1])


@pytest.fixture
def mixture(tmp_path):
    for name, count in (("a", 30), ("b", 60)):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(count)])
    config = {
        "tokenizer": "bytes",
        "mix": {"sources": {"a": {"source": "a.jsonl"}, "b": {"source": "b.jsonl", "shuffle": 3}}},
        "splits": {"train": 0.7, "validation": 0.3},
        "layout": {"kind": "pad", "length": 8},
        "batches": {"batch_size": 4},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path / "config.json"


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_document_has_the_number_that_a_step_gives_it(mixture, split):
    batches = ad.load_config(mixture).build(split)
    for trace in batches.explain(1):
        (found,) = documents_of(mixture, "--split", split, "--source", trace.source, "--document", trace.document)
        assert (found["source"], found["origin"]) == (trace.source, str(trace.origin))
        assert found["shown"][0]["ids"] == batches[1]["input_ids"][trace.row, : trace.stop - 1].tolist()


def test_a_mixture_shows_the_document_of_each_source_that_has_it(mixture, tmp_path):
    assert [one["source"] for one in documents_of(mixture, "--document=0", "--html", tmp_path / "a.html")] == ["a", "b"]
    assert re.fullmatch(r"a\d+b\d+", Parsed((tmp_path / "a.html").read_text("utf-8")).text["learned"])
    assert [one["source"] for one in documents_of(mixture, "--document=31")] == ["b"]


def test_a_stream_finds_a_document_in_its_era(tmp_path):
    for file in range(3):
        records = [{"prompt": f"{file}.{n}", "chosen": "y", "rejected": "n"} for n in range(4)]
        write_jsonl(tmp_path / f"{file}.jsonl", records)
    options = [tmp_path / "*.jsonl", "--tokenizer=bytes", "--stream", "--set=stream.era_bytes=200"]
    report = json.loads(invoke(*options, "--layout=pad", "--batch-size=2", "--max-rows=1", "--json"))
    assert report["sources"][0]["eras"] > 1
    for row in (row for step in report["batches"] for row in step["first_rows"]):
        (segment,) = row["segments"]
        found = {one["document"]: one for one in documents_of(*options, "--document", segment["document"])}
        assert (found[segment["document"]]["side"], found[segment["document"]]["origin"]) == (
            row["side"],
            segment["origin"],
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--document 99", r"no document 99: 'a' has \d+ documents, and 'b' has"),
        ("--document 0 --source c", "no source 'c'"),
        ("--document 0 --first-token 50", "Pass a lower --first-token"),
        ("--document 0 --step 2", "--step does nothing with --document"),
        ("--source a", "--source does nothing without --document"),
    ],
)
def test_options_that_name_nothing_are_refused(mixture, arguments, message):
    with pytest.raises(ad.DataError, match=message):
        invoke(mixture, *arguments.split())


@pytest.mark.parametrize("sft", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"accumulate": 2, "format": lambda batch: (batch["input_ids"], 7)}, "[2, 2, 32]"),
        ({"length": 8}, "and 12 more rows"),
        ({"transform": ad.MaskedLM(259, 260)}, "predict"),
        ({"transform": ad.SpanCorruption(list(range(240, 250)), 256)}, "before the transforms"),
    ],
)
def test_a_step_is_shown_whatever_its_shape_or_noise(options, expected, sft, notebook):
    batches = ad.Batches(ad.blocks(ad.tokenize([{"text": "abc" * 32}], "bytes"), 32), 4, **options)
    batches.show(-1, max_rows=4, sft=sft)
    assert expected in notebook[0]["text/plain"] and Parsed(notebook[0]["text/html"]).text["learned"]


@pytest.mark.parametrize("hidden", "\u200e\u200f\u061c\u200b\u2060\ufeff\xad\U000e0041")
def test_direction_marks_and_invisible_characters_are_spelled_out(hidden, capsys):
    ad.tokenize([{"text": f"a{hidden}b 👩\u200d🔬"}], "bytes").show(0)
    assert f"a{hidden.encode('unicode_escape').decode()}b 👩\u200d🔬" in capsys.readouterr().out


def test_decode_asks_for_one_row_of_a_batch():
    corpus = ad.tokenize([{"text": "hi"}], "bytes")
    with pytest.raises(ad.DataError, match=r"shape is \[1, 4\]. Pass a row"):
        corpus.decode(ad.Batches(ad.pad(corpus, 4), 1)[0]["input_ids"])


def test_an_array_in_place_of_a_document_is_not_printed_whole():
    corpus = ad.tokenize([{"text": "hi"}] * 500, "bytes")
    with pytest.raises(ad.DataError, match=r"^document is array.{,70} Pass a whole number from 0 to 499"):
        ad.Batches(ad.pad(corpus, 4), 1).steps_of(corpus.find("hi"))
