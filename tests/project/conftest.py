import contextlib
import runpy
import sys

import pytest

from helpers import ROOT


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Runs an example, and gives its variables and its output."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with contextlib.chdir(tmp_path):
            return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__"), capsys.readouterr().out

    return run
