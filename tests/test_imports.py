"""The packages form layers, and no module needs itself, even through an import inside a function."""

import ast
import graphlib
import re

from helpers import ROOT

# Each may import only from those before it.
LAYERS = [
    *("errors", "forks", "hooks"),
    *("hashing", "ragged", "files", "records", "tokenizers", "schemas", "store", "showing", "corpus", "preparing"),
    *("layouts", "order", "kernel", "output"),
    *("batches", "migrations", "adapting", "objectives", "config", "conformance", "cli"),
]
# Rows have a `to_dataset` method, which imports the code that reads them when it is called.
EXCEPTION = ("agnostic_data.layouts.exportable", "agnostic_data.batches.dataset")
MIGRATING = ("agnostic_data.batches.state", "agnostic_data.migrations.states")  # Imported for an old state.
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "agnostic_data").rglob("*.py")
}


def imports_of(module):
    return [name for name in all_imports_of(module) if (module, name) not in (EXCEPTION, MIGRATING)]


def all_imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_go_one_way_and_only_the_top_names_a_framework():
    for module in MODULES.keys() - {"agnostic_data", "agnostic_data.__main__"}:
        layer = module.split(".")[1]
        for name in imports_of(module):
            if re.match(r"(agnostic_)?(torch|jax)|grain|agnostic_data$", name):
                assert layer in ("conformance", "cli"), f"{module} imports {name}"
            elif name.startswith("agnostic_data."):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), f"{module} imports {name}"


def test_the_exception_is_still_needed():
    assert EXCEPTION[1] in all_imports_of(EXCEPTION[0])


def test_no_module_is_part_of_an_import_cycle():
    graph = {module: MODULES.keys() & imports_of(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)  # A cycle raises, and is named.
