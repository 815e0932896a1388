"""The docs' examples run, page by page, in a folder that stands for a clone."""

import contextlib
import doctest
import itertools
import re
import shlex
import sys
import textwrap

import pytest

import agnostic_data as ad
from helpers import GPT2, ROOT, SMOL, cli, hub, hub_file, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def blocks_of(page):
    return re.findall(r"^ *```(python|pycon|console|yaml)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    for name in ("examples", "docs", "agnostic_data"):
        (tmp_path / name).symlink_to(ROOT / name)
    names = {"__name__": "docs"}
    for language, block in blocks_of(page):
        for model in (GPT2, SMOL):
            if model in block or "sft.yaml" in block:
                hub(model)
        if SMOL in block and "Trainer(" in block:
            hub_file(SMOL, "model.safetensors")
        with contextlib.chdir(tmp_path):
            if language == "python":
                exec(textwrap.dedent(block), names)
            elif language == "pycon":
                example = doctest.DocTestParser().get_doctest(block, names, page.name, str(page), 0)
                assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
                names.update(example.globs)
            elif language == "yaml":
                (tmp_path / "config.yaml").write_text(block)
                assert ad.load_config("config.yaml").build("validation")[0]["loss_weights"].any()
            else:
                for command, shown in re.findall(r"^\$ agnostic-data (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                    printed = cli(*shlex.split(command)).stdout
                    assert printed == shown if shown else printed


def without_fences(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.M | re.S)


def anchors_of(text):
    """As GitHub forms them: no punctuation but - and _, a hyphen for each space, and a number after a repeat."""
    anchors = []
    for title in re.findall(r"^#+ (.*)", without_fences(text), re.M):
        shown = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", title.strip())
        plain = re.sub(r"[^\w -]", "", shown.lower()).replace(" ", "-")
        numbered = (f"{plain}-{number}" if number else plain for number in itertools.count())
        anchors.append(next(anchor for anchor in numbered if anchor not in anchors))
    return anchors


def test_anchors_are_formed_as_on_github():
    text = "# What's `max_rows`, & why?\n```sh\n# A comment\n```\n## `ad.mix`\n## `ad.Mix`\n## [Café](a.md) fine-tuning"
    assert anchors_of(text) == ["whats-max_rows--why", "admix", "admix-1", "café-fine-tuning"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_fences(page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in anchors_of(target.read_text("utf-8")), f"{target.name} has no such heading"


@pytest.fixture(scope="module")
def reference():
    """The API reference as `make docs` would write it. In this process, torch and JAX can't be imported."""
    code = "import runpy, sys; sys.modules.update(torch=None, jax=None); print(runpy.run_path(sys.argv[1])['render']())"
    done = run([sys.executable, "-X", "utf8", "-c", code, ROOT / "scripts" / "api_reference.py"], encoding="utf-8")
    return done.stdout.removesuffix("\n")


def test_the_reference_is_current(reference):
    if reference != (ROOT / "docs" / "api.md").read_text("utf-8"):
        pytest.fail("docs/api.md differs from the docstrings. Run `make docs`.")


def arguments_in(entry):
    return set(re.findall(r"^- `\**(\w+)`: \S", entry.split("**Attributes**")[0], re.M))


def test_the_reference_describes_every_public_name_and_argument(reference):
    entries = {}
    for level, title, text in re.findall(r"^(#{3,4}) `(.*?)`\n(.*?)(?=^##|\Z)", reference, re.M | re.S):
        if level == "###":
            module = title.split(".")[0]
        entries[title if level == "###" else f"{module}.{title}"] = text
    missing = []
    for path, arguments in re.findall(r"^([\w.]+)(\(.*\)|)$", (ROOT / "tests/fixtures/api.txt").read_text(), re.M):
        name = re.sub(r"^agnostic_data\.(?=adapting|conformance)", "", path).replace("agnostic_data.", "ad.")
        owner, _, member = name.rpartition(".")
        if name not in entries and f"- `{member}`: " not in entries.get(owner, ""):
            missing.append(name)
        wanted = set(re.findall(r"(?:\(|, )\**(\w+)", arguments)) - {"self"}
        listed = arguments_in(entries.get(name, ""))
        if other := re.search(r"arguments that are not listed here are as for `(\w+)`", entries.get(name, "")):
            listed |= arguments_in(entries[f"{owner}.{other[1]}"])
        missing += [f"{name}({argument})" for argument in sorted(wanted ^ listed)]
    assert not missing, "Add each name to SECTIONS in scripts/api_reference.py, and make Args match the signature."
