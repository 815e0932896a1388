import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import GPT2, MARKERS, T5, absent, chat, cli, hub, texts, write_jsonl

HOSTILE = (
    "a[bold red]x[/] \x1b[2J\x1b]0;t\x07 \u202e "
    "<script>document.title='ran'</script><img src=x onerror=alert(1)> :smile:"
)

# For each query and key, the class of the last shape that is drawn over that cell.
CLASSES_IN_THE_MASK_PICTURE = """() => {
    const svg = document.querySelector("figure svg"), shapes = [...svg.children];
    const middles = Array.from({length: svg.viewBox.baseVal.width}, (_, at) => at + 0.5);
    const top = (x, y) => shapes.findLast(shape => shape.isPointInFill(new DOMPoint(x, y)));
    return middles.map(y => middles.map(x => top(x, y).getAttribute("class")));
}"""


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def pairs(tmp_path):
    return write_jsonl(
        tmp_path / "pairs.jsonl", [{"question": f"Is {at} odd?", "answer": "No" + "!" * (at % 9)} for at in range(45)]
    )


def test_prepare_writes_a_store_and_cache_lists_and_removes_it(pairs, tmp_path, cache):
    schema = "{kind: pair, prompt: answer, response: question}"
    found = json.loads(
        cli("prepare", pairs, "--tokenizer", "bytes", "--out", tmp_path / "out", "--schema", schema, "--json").stdout
    )
    corpus = ad.open_corpus(found["path"])
    assert (found["documents"], found["tokens"], texts(corpus)[0]) == (45, corpus.num_tokens, "NoIs 0 odd?")
    (entry,) = (one for one in json.loads(invoke("cache", "--json"))["entries"] if one["status"] == "finished")
    assert (entry["source"], entry["num_documents"]) == (str(pairs), 45) and entry["name"] in invoke("cache", "list")
    invoke("cache", "remove", entry["name"])
    assert not (cache / entry["name"]).exists()
    assert "45 documents" in invoke("inspect", tmp_path / "out")


@pytest.mark.parametrize("layout", ["blocks", "pack", "pad"])
@pytest.mark.parametrize("tokenizer", ["bytes", GPT2])
def test_the_totals_are_those_of_the_batches(pairs, layout, tokenizer):
    corpus = ad.tokenize(pairs, tokenizer if tokenizer == "bytes" else hub(tokenizer))
    more = {"isolate": False, "tail": "drop"} if layout == "blocks" else {}
    shown = list(ad.Batches(getattr(ad, layout)(corpus, 24, **more), 4).shard(1, 2))[1:4]
    options = [
        *(f"--set=layout.{key}={value}" for key, value in more.items()),
        "--layout",
        layout,
        "--length",
        24,
        "--batch-size",
        4,
        "--step",
        1,
        "--num-samples",
        3,
        "--rank",
        1,
        "--world-size",
        2,
    ]
    summary = json.loads(invoke("inspect", pairs, "--tokenizer", tokenizer, *options, "--json"))["summary"]
    ids, real, weights = (
        np.stack([batch[name] for batch in shown]) for name in ("input_ids", "segment_ids", "loss_weights")
    )
    expected = {
        "batches": 3,
        "rows": 6,
        "tokens": (real > 0).sum(),
        "padding_tokens": (real == 0).sum(),
        "trained_tokens": weights.sum(),
    }
    assert {name: summary[name] for name in expected} == expected
    special = {role: count for role, count in summary["special_tokens"].items() if count}
    assert special.pop("pad", 0) == expected["padding_tokens"]
    assert special == {"eos": (ids[real > 0] == corpus.special.eos).sum()}


def test_roles_differ_by_mark_without_colour_and_by_colour_with_it(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("q", "猫")])
    arguments = ["inspect", path, "--tokenizer", "bytes", "--length", 24, "--max-display", 24, "--batch-size", 1]
    arguments += ["--schema", json.dumps({"kind": "chat", "template": MARKERS})]
    assert "<user>q<assistant>«猫<eos>»‹<pad><pad>›" in cli(*arguments).stdout
    coloured = cli(*arguments, env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}).stdout
    assert "\x1b[1;32m猫<eos>\x1b[0m" in coloured and "«" not in coloured
    lines = [line.split(maxsplit=4) for line in invoke(*arguments, "--sft").splitlines()]
    assert ["17", "62", "context", "-100", '">"'] in lines and ["20", "171", "learned", "171", '"猫"'] in lines
    assert ["18", "231", "learned", "231", "(part of the next character)"] in lines
    assert "\\u732b" in cli(*arguments, env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize("colour", ["", "1"])
def test_hostile_data_is_shown_as_text_in_a_terminal(tmp_path, colour):
    path = write_jsonl(tmp_path / "\x1b[2J[red].jsonl", [{"text": HOSTILE}])
    environment = {"FORCE_COLOR": colour, "TERM": "xterm"}
    for more in (["--sft"], []):
        shown = cli("inspect", path, "--tokenizer", "bytes", "--max-display", 200, *more, env=environment).stdout
        assert not any(active in shown for active in ("\x1b[2J", "\x1b]", "\x07", "\u202e"))
    assert "[bold red]x[/] \\x1b[2J" in shown and ":smile:" in shown and "\\x1b[2J[red].jsonl:1" in shown
    assert "\x1b" not in cli("inspect", path, "--tokenizer", "bytes", "--schema", "pair", check=False).stderr


def test_the_page_in_a_real_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or absent("chromium is not on PATH")
    path = write_jsonl(
        tmp_path / '"><img src=y>.jsonl', [{"input": HOSTILE, "output": "safe"}, {"input": "a", "output": "b"}]
    )
    whole_tags = ad.train_tokenizer(
        path, 300, special_tokens=["</s>", "<script>", "</script>", "<img src=x onerror=alert(1)>"]
    )
    whole_tags.save(str(tmp_path / "tokenizer.json"))
    invoke(
        "inspect",
        path,
        "--tokenizer",
        tmp_path / "tokenizer.json",
        "--schema",
        "{kind: pair, allow_special: true}",
        "--length",
        128,
        "--batch-size",
        1,
        "--html",
        tmp_path / "a.html",
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, requests = browser.new_page(bypass_csp=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "a.html").as_uri())
        assert (page.title(), page.locator("script").count(), len(requests)) == ("agnostic-data inspect", 0, 1)
        assert "<script>document.title='ran'</script><img src=x onerror=alert(1)>" in page.inner_text(".tokens")
        assert "".join(page.locator(".tokens .learned").all_inner_texts()) == "safe</s>b</s>"
        hover = page.locator(".tokens .first").last.get_attribute("title")
        assert "position 0" in hover and hover.endswith(f"{path}:2")
        rows = ad.pack(ad.tokenize(path, str(tmp_path / "tokenizer.json"), schema=ad.Pair(allow_special=True)), 128)
        batch, cells = ad.Batches(rows, 1)[0], np.array(page.evaluate(CLASSES_IN_THE_MASK_PICTURE))
        assert np.array_equal(cells != "hidden", ad.attention_mask(batch, "causal")[0])
        assert np.array_equal(cells.diagonal()[1:] == "key-learned", batch["loss_weights"][0, :-1] > 0)
        assert np.array_equal(cells.diagonal() == "key-padding", batch["segment_ids"][0] == 0)
        colours = page.evaluate(
            "[...document.querySelectorAll('header span')].map(one => getComputedStyle(one).backgroundColor)"
        )
        assert len(set(colours[:3])) == 3 and page.locator("#histogram .bar").count() > 1
        browser.close()


def test_stats_gives_each_layouts_own_numbers(pairs):
    (found,) = json.loads(invoke("stats", pairs, "--tokenizer", "bytes", "--length", 16, "--json"))["sources"]
    corpus = ad.tokenize(pairs, "bytes")
    assert (found["percentiles"]["100"], sum(count for *_, count in found["histogram"])) == (corpus.lengths.max(), 45)
    refused, *layouts = found["layouts"]
    assert "blocks cuts pairs" in refused["error"] and len(layouts) == 2
    for one in layouts:
        stats = getattr(ad, one["layout"])(corpus, 16, overflow="truncate").stats
        assert (one["fill"], one["tokens_cut"], one["tokens_dropped"]) == (
            stats.fill,
            stats.tokens_cut,
            stats.tokens_dropped,
        )
    assert [text[:22] for text in found["warnings"]] == ["At length 16, 24 of 45"]
    assert "No likely mistakes" in invoke("stats", pairs, "--tokenizer", "bytes", "--vocab-size", 260)


@pytest.mark.parametrize(
    ("text", "model", "options", "warning"),
    [
        ("hello", GPT2, ["--set", "layout={kind: pack, length: 8, eos: false}"], "have no EOS"),
        ("hello " * 30 + "猫", T5, [], "tokens are unknown"),
        ("hello", GPT2, ["--vocab-size", 50256], "The id 50,256 is beyond"),
    ],
)
def test_stats_warns_of_likely_mistakes(tmp_path, text, model, options, warning):
    output = invoke("stats", write_jsonl(tmp_path / "a.jsonl", [{"text": text}]), "--tokenizer", hub(model), *options)
    assert warning in output and output.count("warning:") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing.yaml"], "missing.yaml: this config can't be read"),
        (["inspect", "pairs.jsonl"], "pass --tokenizer"),
        (["inspect", "pairs.jsonl", "--tokenizer", "bytes", "--step", "99"], "no step 99"),
        (["inspect", "pairs.jsonl", "--tokenizer", "bytes", "--world-size", "3"], "among 3 ranks"),
        (
            ["inspect", "pairs.jsonl", "--tokenizer", "bytes", "--layout", "pak"],
            "error: the kind of layout is 'pak'. Did you mean 'pack'",
        ),
        (["inspect", "pairs.jsonl", "--tokenizer", "bytes", "--html", "no/such/page.html"], "can't be written"),
        (
            ["prepare", "pairs.jsonl", "--tokenizer", "bytes", "--schema", "text"],
            "pairs.jsonl:1: this record has no field 'text'",
        ),
        (["prepare", "pairs.jsonl", "--tokenizer", "bytes", "--set", "encodng=x"], "Did you mean 'encoding'"),
        (["verify", "."], "no manifest.json"),
        (["conformance", "--adapter", "nothing:here"], "can't be loaded"),
    ],
)
def test_bad_input_is_one_message_and_a_status(pairs, arguments, message):
    done = cli(*arguments, cwd=pairs.parent, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and message in done.stderr


@pytest.mark.parametrize("more", ["--sft", "--json", "--max-rows=8"])
def test_piping_into_head_is_quiet(pairs, more):
    command = [
        sys.executable,
        "-m",
        "agnostic_data",
        "inspect",
        pairs,
        "--tokenizer=bytes",
        "--layout=pad",
        "--max-display=512",
        more,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_every_option_has_a_line_of_help():
    commands = typer.main.get_command(app).commands
    helps = {f"{name} {one.name}": one.help for name, command in commands.items() for one in command.params}
    assert "inspect rank" in helps
    assert [option for option, text in helps.items() if not text] == []
