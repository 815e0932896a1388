"""The tests in contract/, and their helpers, use public names only, so that they pass unchanged through a redesign."""

import ast
import re

import pytest

from helpers import ROOT

TESTS = ROOT / "tests"
PUBLIC = re.findall(r"^agnostic_[\w.]+", (TESTS / "fixtures" / "api.txt").read_text(), re.M)
# Other libraries' names that start with an underscore.
FOREIGN = {"_asdict", "_exit", "_getframe", "_replace", "_strip_protocol"}


def is_private(path):
    if not re.match(r"agnostic_(data|torch|jax)\.(?!__)", path):
        return False
    return not any(f"{path}.".startswith(f"{name}.") or name.startswith(f"{path}.") for name in PUBLIC)


def imports(node):
    """The name that each import under a node binds, and the path that it stands for."""
    for one in ast.walk(node):
        if isinstance(one, ast.Import | ast.ImportFrom):
            prefix = f"{one.module}." if isinstance(one, ast.ImportFrom) else ""
            yield from ((alias.asname or alias.name, prefix + alias.name) for alias in one.names)


def private_names(node, aliases):
    """Private modules and attributes, in code and in strings: a child process's program, or a path to patch."""
    paths, attributes = [path for _, path in imports(node)], []
    for one in ast.walk(node):
        if isinstance(one, ast.Attribute):
            first, _, rest = ast.unparse(one).partition(".")
            if re.fullmatch(r"[\w.]+", rest):
                paths.append(f"{aliases.get(first, first)}.{rest}")
            if ast.unparse(one.value) != "self":
                attributes.append(one.attr)
        elif isinstance(one, ast.Call) and ast.unparse(one.func).endswith(("attr", "patch.object")):
            attributes += [name.value for name in one.args[1:2] if isinstance(name, ast.Constant)]
        elif isinstance(one, ast.Constant) and isinstance(one.value, str):
            paths += re.findall(r"agnostic_\w+(?:\.\w+|\.$)+", one.value)
            for module, names in re.findall(r"from (agnostic_[\w.]+) import (\w+(?:, \w+)*)", one.value):
                paths += [f"{module}.{name}" for name in names.split(", ")]
            attributes += re.findall(r"[\w)\]]\.(_\w+)", one.value)
    hidden = {name for name in attributes if re.match(r"_[a-z]", str(name))} - FOREIGN
    return hidden | set(filter(is_private, paths))


def private_fixtures():
    tree = ast.parse((TESTS / "conftest.py").read_text())
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and private_names(node, {})}


def helper_files(tree):
    for _, path in imports(tree):
        files = (TESTS / f"{module.replace('.', '/')}.py" for module in (path, path.rpartition(".")[0]))
        yield from (file for file in files if file.is_file())


def test_the_contract_and_its_helpers_use_public_names_only():
    files, fixtures, found = sorted((TESTS / "contract").rglob("*.py")), private_fixtures(), {}
    assert files
    for file in files:
        tree = ast.parse(file.read_text(encoding="utf-8"))
        files += set(helper_files(tree)) - set(files)
        asked = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        if names := private_names(tree, dict(imports(tree))) | (asked & fixtures):
            found[str(file.relative_to(TESTS))] = names
    assert not found


@pytest.mark.parametrize(
    "code",
    [
        "from agnostic_data.store import writer",
        "from agnostic_data import forks",
        "ad.store.writer",
        "corpus._table",
        "getattr(corpus, '_table')",
        "monkeypatch.setattr('agnostic_data.store.writer.SIZE', 1)",
        "monkeypatch.setattr(f'agnostic_data.{module}.SIZE', 1)",
        "run_python('from agnostic_data import adapting, forks')",
        "run_python('print(corpus._table)')",
    ],
)
def test_each_way_to_a_private_name_is_found(code):
    assert private_names(ast.parse(code), {"ad": "agnostic_data"})
