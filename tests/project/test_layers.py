"""The packages form layers, no module needs itself, and none reads another's private attributes."""

import ast
import graphlib
import re

from helpers import ROOT

CORE = ["errors", "forks", "background", "hooks", "hashing", "ragged"]
CORE += ["storage", "store", "corpus", "layouts", "order", "formats", "batches"]
INGEST = ["sources", "tokenizers", "schemas", "chat", "build", "streaming"]
# Each may import only from those before it. Chats and the other schemas are one layer.
LAYERS = [*CORE, *INGEST, "migrations", "inspect", "api", "adapting", "objectives", "config", "conformance", "cli"]
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "agnostic_data").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in PATHS.items()}
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}


def imports_of(module):
    """Those inside functions and those for type checkers count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in PATHS else node.module for name in names)


def rank(module):
    return LAYERS.index(module.split(".")[1].replace("chat", "schemas"))


def upward_imports():
    for module in sorted(PATHS.keys() - {"agnostic_data", "agnostic_data.__main__"}):
        for name in sorted(set(imports_of(module))):
            if re.match(r"(agnostic_)?(torch|jax)|grain|agnostic_data$", name):
                if module.split(".")[1] not in ("conformance", "cli"):
                    yield f"{module} imports {name}"
            elif name.startswith("agnostic_data.") and rank(name) > rank(module):
                yield f"{module} imports {name}"


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_NAMED_TUPLES


def defined_in(tree):
    """The private names that a module's own classes and statements define."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_reads():
    """A subclass may use what it inherits. Other libraries' private names are no matter of our borders."""
    own = {module: set(filter(is_private, defined_in(tree))) for module, tree in TREES.items()}
    ours = set().union(*own.values())
    for module, tree in sorted(TREES.items()):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr in ours - own[module]:
                if ast.unparse(node.value) not in ("self", "cls", "super()"):
                    yield f"{module} reads {ast.unparse(node)} on line {node.lineno}"
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("agnostic_data"):
                yield from (f"{module} imports {alias.name}" for alias in node.names if is_private(alias.name))


def test_imports_go_one_way_and_only_the_top_names_a_framework():
    assert list(upward_imports()) == []


def test_no_module_is_part_of_an_import_cycle():
    graph = {module: PATHS.keys() & imports_of(module) for module in PATHS}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(PATHS)  # A cycle raises, and is named.


def test_no_module_reads_the_private_attributes_of_another():
    assert list(private_reads()) == []
