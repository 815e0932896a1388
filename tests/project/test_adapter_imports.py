"""Adapters and objectives use public names alone, so that anyone can write one like them."""

import ast
import importlib
import re
import shutil

import numpy as np
import pytest

import agnostic_data as ad
from agnostic_data import adapting, conformance
from helpers import ROOT

PUBLIC = {"agnostic_data": {*ad.__all__, "adapting"}, "agnostic_data.adapting": set(adapting.__all__)}
ADAPTER_FILES = sorted((ROOT / "adapters").rglob("*.py"))
OBJECTIVES = ROOT / "agnostic_data" / "objectives"
# The frameworks' own private names, for what they have no public hook for.
OF_FRAMEWORKS = (
    "_prepare_inputs",
    "_run_epoch",
    "_orig_mod",
    "_non_persistent_buffers_set",
    "_get_default_store",
    "_load_combined_loader_states",
)
TAKE_A_NAME = ("getattr", "hasattr", "setattr", "delattr")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imported_from_the_core(tree):
    """Yield each import's full dotted name, the local name that it binds, and what that local name stands for."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            is_from = isinstance(node, ast.ImportFrom)
            full = f"{node.module}.{alias.name}" if is_from else alias.name
            if full.split(".")[0] != "agnostic_data":
                continue
            if is_from or alias.asname:
                yield full, alias.asname or alias.name, full
            else:
                yield full, "agnostic_data", "agnostic_data"


def trespasses(source):
    """What the code uses that is not promised. No private attribute may be touched, except on a class's own self."""
    tree = ast.parse(source)
    found, bound = [], {}
    for full, local, meaning in imported_from_the_core(tree):
        module, _, name = full.rpartition(".")
        bound[local] = meaning
        if full not in PUBLIC and name not in PUBLIC.get(module, ()):
            found.append(full)

    def dotted(node):
        if isinstance(node, ast.Attribute):
            return f"{dotted(node.value)}.{node.attr}"
        return bound.get(getattr(node, "id", None), "")

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = dotted(node.value)
            unlisted = owner in PUBLIC and node.attr not in PUBLIC[owner]
            if unlisted or (is_private(node.attr) and ast.unparse(node.value) != "self"):
                found.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in TAKE_A_NAME:
            if is_private(str(getattr(node.args[1], "value", ""))):
                found.append(ast.unparse(node))
        elif isinstance(node, ast.ClassDef):  # In a subclass, self would reach our private attributes.
            found += [f"subclass of {dotted(base)}" for base in node.bases if dotted(base).startswith("agnostic_data")]
    return found


@pytest.mark.parametrize("path", ADAPTER_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_adapters_use_only_public_names(path):
    found = trespasses(path.read_text(encoding="utf-8"))
    assert [use for use in found if not any(name in use for name in OF_FRAMEWORKS)] == []


def test_both_adapters_are_looked_at():
    assert {path.parent.name for path in ADAPTER_FILES} >= {"agnostic_torch", "agnostic_jax"}


@pytest.mark.parametrize("path", sorted(OBJECTIVES.glob("*.py")), ids=lambda path: path.name)
def test_the_objectives_use_only_public_names(path):
    source = path.read_text(encoding="utf-8")
    own = set(re.findall(r"self\.(_\w+)", source))  # A `check` sets these on its copy of self.
    assert [name for name in trespasses(source) if name.rpartition(".")[2] not in own] == []
    assert "from .." not in source


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        ("label_drop", "LabelDrop", (0.5,)),
        ("masked_lm", "MaskedLM", (300, 301)),
        ("masked_diffusion", "MaskedDiffusion", (300, 4)),
        ("span_corruption", "SpanCorruption", (range(300, 310), 299)),
        ("fill_in_middle", "FillInMiddle", ("\x01", "\x02", "\x03")),
    ],
)
def test_a_copy_of_an_objective_outside_the_package_gives_the_same_batches(
    module, name, arguments, tmp_path, monkeypatch
):
    shutil.copytree(OBJECTIVES, tmp_path / f"my_{module}", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.syspath_prepend(tmp_path)
    copied = getattr(importlib.import_module(f"my_{module}.{module}"), name)
    records = [{"text": f"{number} is a number. " * 3} for number in range(12)]

    def run(noise):
        is_map = name == "FillInMiddle"
        rows = ad.blocks(ad.tokenize(records, "bytes", map=noise if is_map else None), 32, tail="drop")
        batches = ad.Batches(rows, 4, transform=None if is_map else noise)
        return [(batch, batches.num_targets(step)) for step, batch in enumerate(batches)]

    ours = run(getattr(ad, name)(*arguments))
    np.testing.assert_equal(run(copied(*arguments)), ours)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(run(None), ours)


@pytest.mark.parametrize(
    "source",
    [
        "from agnostic_data.errors import DataError",
        "from agnostic_data import errors",
        "from agnostic_data.adapting import masks",
        "import agnostic_data.hashing",
        "def late():\n    from agnostic_data.hashing import digest",
        "import agnostic_data as ad\nad.errors.listing([])",
        "import agnostic_data.adapting\nagnostic_data.adapting.masks",
        "from agnostic_data import adapting as a\na.masks.rule",
        "batches._builder",
        "self.run._step += 1",
        "getattr(batches, '_epochs')",
        "from agnostic_data.adapting import Run\nclass Mine(Run): pass",
    ],
)
def test_a_private_name_is_noticed(source):
    assert len(trespasses(source)) == 1


@pytest.fixture(scope="module")
def manuals_adapter():
    page = (ROOT / "docs" / "adapters.md").read_text(encoding="utf-8")
    source = re.search(r"```python\n(.*?)```", page, re.S)[1]
    assert trespasses(source) == []
    names = {}
    exec(source, names)
    return names["my_adapter"]


@pytest.mark.parametrize("case", conformance.CASES, ids=str)
def test_the_manuals_adapter_passes_conformance(manuals_adapter, case):
    case.check(manuals_adapter)
