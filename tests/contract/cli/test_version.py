import re

import agnostic_data as ad
from helpers import ROOT, cli


def test_the_command_and_the_changelog_have_the_packages_version():
    assert cli("--version").stdout == f"agnostic-data {ad.__version__}\n"
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == ad.__version__
