"""Write docs/api.md. Run it with `make docs`.

The names and signatures come from tests/fixtures/api.txt, which a test keeps equal to the code. Griffe reads the
docstrings from the source without importing it, so neither torch nor JAX is needed.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "api.md"
# Each section's names, in order. A module stands for all of its names.
SECTIONS = {
    "Tokenizing": "ad.tokenize ad.stream ad.train_tokenizer",
    "Schemas": "ad.Text ad.Pair ad.Chat ad.Preference ad.Prompt ad.Tokens",
    "Corpora": "ad.Corpus ad.open_corpus ad.concat",
    "Layouts and mixtures": "ad.blocks ad.pack ad.pad ad.Rows ad.mix ad.Mix",
    "Batches and masks": "ad.Batches ad.attention_mask ad.segment_sums",
    "Objectives": "ad.MaskedLM ad.SpanCorruption ad.MaskedDiffusion ad.FillInMiddle ad.LabelDrop",
    "Configs": "ad.load_config ad.Config",
    "Errors": "ad.DataError ad.DataWarning",
    "PyTorch": "agnostic_torch.dataloader agnostic_torch",
    "JAX": "agnostic_jax",
    "Extending the library": "adapting conformance",
}
OPENING = """\
<!-- `make docs` writes this page from the docstrings. Edit those, and not this page. -->

# API reference

This page lists every public name and argument. [Concepts](concepts.md) explains how they fit together, and the
[command line](inspecting.md) has a page of its own. The examples assume these imports.

```python
import numpy as np

import agnostic_data as ad
import agnostic_jax
import agnostic_torch
from agnostic_data import adapting, conformance
```
"""


def signatures() -> dict[str, str]:
    """The arguments of each public name, by its path as a user writes it. They are "" if users don't call it."""
    text = (ROOT / "tests" / "fixtures" / "api.txt").read_text(encoding="utf-8")
    text = re.sub(r"^agnostic_data\.(?=adapting|conformance)", "", text, flags=re.M).replace("agnostic_data.", "ad.")
    text = re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", re.sub(r"\(self(, )?", "(", text)).replace("'", '"')
    return dict(re.findall(r"^([\w.]+)(\(.*\)|)$", text, re.M))


def prose(text: str) -> str:
    """Outside code, a token such as <eos> would be taken for HTML and vanish."""
    return re.sub(r"(`+).*?\1|<", lambda match: match[0] if match[1] else "&lt;", text, flags=re.S)


def example(code: str, public: list[str]) -> str:
    """A docstring's example sees its module's names, but the page's reader needs their public paths."""
    paths = {path.split(".")[1]: path for path in reversed(public)}
    code = code.replace(">>> import agnostic_data as ad\n", "").replace(", agnostic_data as ad\n", "\n")
    name = re.compile(rf"(?<![\w.])(?<!def )({'|'.join(paths)})(?=[.(\[]|, transformers\.)")
    code = re.sub(r"(?m)^(>>>|\.\.\.) .*", lambda line: name.sub(lambda found: paths[found[0]], line[0]), code)
    return f"```pycon\n{code}\n```"


def described(docstring: griffe.Docstring, has_arguments: bool, public: list[str]) -> Iterator[str]:
    """The paragraphs of a docstring, as Markdown."""
    for section in docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False):
        if isinstance(section, griffe.DocstringSectionText):
            for paragraph in section.value.strip().split("\n\n"):
                yield example(paragraph, public) if paragraph.startswith(">>>") else prose(paragraph)
        elif isinstance(section, griffe.DocstringSectionReturns):
            yield f"**Returns:** {prose(section.value[0].description)}"
        elif isinstance(section, griffe.DocstringSectionParameters | griffe.DocstringSectionAttributes):
            is_arguments = isinstance(section, griffe.DocstringSectionParameters)
            if has_arguments or not is_arguments:
                yield "**Arguments**" if is_arguments else "**Attributes**"
                yield "\n".join(f"- `{one.name}`: {prose(' '.join(one.description.split()))}" for one in section.value)
        else:
            raise SystemExit(f"{docstring.parent.path}: the reference can't show a section of {section.kind.value}.")


def render() -> str:
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "adapters"], allow_inspection=False)
    core = loader.load("agnostic_data")
    modules = {"ad": core, "adapting": core["adapting"], "conformance": core["conformance"]}
    modules |= {name: loader.load(name) for name in ("agnostic_torch", "agnostic_jax")}
    arguments = signatures()
    public = [path for path in arguments if path.count(".") == 1]

    contents, body, anchors = ["| Section | Names |", "| --- | --- |"], [], Counter[str]()

    def heading(level: int, title: str) -> str:
        """Add a heading, and return its anchor. GitHub numbers those that repeat, as `ad.mix` and `ad.Mix` do."""
        body.append(f"{'#' * level} {title}")
        anchor = re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))
        anchors[anchor] += 1
        return f"#{anchor}" if anchors[anchor] == 1 else f"#{anchor}-{anchors[anchor] - 1}"

    for title, names in SECTIONS.items():
        section, links = heading(2, title), []
        for path in dict.fromkeys(
            path for name in names.split() for path in arguments if f"{path}.".startswith(f"{name}.")
        ):
            module, name = path.split(".", 1)
            docstring = modules[module][name].docstring
            if "." not in name:
                links.append(f"[`{name}`]({heading(3, f'`{path}`')})")
            elif docstring:
                heading(4, f"`{name}`")
            else:
                continue  # It is a field, which its class lists under Attributes.
            if arguments[path]:
                # The fence is not "python", because the tests run those.
                call = textwrap.fill(path + arguments[path], 100, subsequent_indent="    ", break_on_hyphens=False)
                body.append(f"```py\n{call}\n```")
            body += described(docstring, bool(arguments[path]), public)
        contents.append(f"| [{title}]({section}) | {', '.join(links)} |")
    return "\n\n".join([OPENING + "\n" + "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
