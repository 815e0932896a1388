"""What contract/cli/test_commands.py leaves out, because it takes private names."""

import ast
import json

import pytest

from agnostic_data.inspect.text import print_table
from agnostic_data.store.documents import Parts
from contract.cli import test_commands as public
from contract.cli.test_commands import invoke
from helpers import ROOT, run_python

pairs = public.pairs


def private_names_used(code):
    """Private attributes of anything but `self`, and private imports. A named tuple's `_asdict` is public."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.append(node.attr)
        elif isinstance(node, ast.ImportFrom):
            names += [alias.name for alias in node.names]
    return {name for name in names if name.startswith("_") and not name.endswith("__") and name != "_asdict"}


def test_the_command_line_uses_no_private_names():
    assert private_names_used("from a import _b; self._c._d; e._f") == {"_b", "_d", "_f"}
    used = {path.name: private_names_used(path.read_bytes()) for path in (ROOT / "agnostic_data/cli").rglob("*.py")}
    assert "inspect.py" in used and not any(used.values()), used


@pytest.mark.parametrize("terminal", ["dumb", "xterm"])
def test_a_table_aligns_its_cells_and_never_cuts_or_interprets_them(capsys, monkeypatch, terminal):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal}.items():
        monkeypatch.setenv(name, value)
    long = "word " * 100 + "end"
    print_table(("name", "count", ""), [("[red]a\n", 1234567, long), ("猫", None, ""), (":smile:", 0, "b")], "> ")
    assert capsys.readouterr().out.splitlines() == [
        "> name          count",
        f"> [red]a\\n  1,234,567  {long}",
        "> 猫",
        "> :smile:           0  b",
    ]


@pytest.mark.parametrize(
    ("backend", "dtype", "device"),
    [("numpy", "int32", "cpu"), ("torch", "torch.int64", "cpu"), ("jax", "int32", "cpu:3")],
)
def test_it_draws_through_the_real_adapter_and_reads_only_what_it_shows(pairs, monkeypatch, backend, dtype, device):
    read, gather = set(), Parts.gather

    def noting(self, addresses, counts, *rest, **options):
        read.update(addresses[counts > 1].tolist())  # The layout looks at single tokens, for a doubled BOS or EOS.
        return gather(self, addresses, counts, *rest, **options)

    monkeypatch.setattr(Parts, "gather", noting)
    options = ["--layout", "pad", "--batch-size", 2, "--step", 5, "--num-samples", 3, "--backend", backend]
    found = json.loads(
        invoke(
            "inspect", pairs, "--tokenizer", "bytes", *options, *["--device", device] * (backend != "numpy"), "--json"
        )
    )
    assert found["batches"][0]["fields"][0] == {
        "name": "input_ids",
        "shape": [2, 512],
        "dtype": dtype,
        "device": device,
    }
    assert len(read) == 6
    for row in (row for batch in found["batches"] for row in batch["first_rows"]):
        assert row["segments"][0]["origin"] == f"{pairs}:{int(row['text'].split()[1]) + 1}"


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_missing_extra_names_the_install_command(pairs, backend):
    code = f"sys.modules['{backend}'] = None; from agnostic_data.cli.main import main; main()"
    done = run_python(code, "inspect", pairs, "--tokenizer=bytes", f"--backend={backend}", check=False)
    assert (
        done.stderr
        == f'error: {backend} is not installed. In your clone of agnostic-data, run: pip install ".[{backend}]"\n'
    )
