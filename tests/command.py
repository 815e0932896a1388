"""The command line, found where an installer finds it."""

import importlib
import re

from helpers import ROOT

[MODULE] = re.findall(r'^agnostic-data = "([\w.]+):', (ROOT / "pyproject.toml").read_text(), re.M)
app = importlib.import_module(MODULE).app
