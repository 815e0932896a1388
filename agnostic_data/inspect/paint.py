"""Tell a token's role in a terminal: by colour, or by marks where there is no colour."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.style import Style

from agnostic_data.inspect.report import CONDITION, CONTEXT, LEARNED, PADDING
from agnostic_data.inspect.text import visible

_STYLES = {LEARNED: "bold green", CONDITION: "magenta", CONTEXT: "blue", PADDING: "dim"}
_MARKS = {LEARNED: "«{}»", CONDITION: "⟦{}⟧", CONTEXT: "{}", PADDING: "‹{}›"}


class Paint(NamedTuple):
    """Each method spells out the control characters in its text, so the only escape codes are our own."""

    coloured: bool

    def title(self, text: str) -> str:
        return Style(bold=True).render(visible(text)) if self.coloured else visible(text)

    def role(self, role: str, text: str) -> str:
        return Style.parse(_STYLES[role]).render(visible(text)) if self.coloured else _MARKS[role].format(visible(text))

    def key(self, *roles: str) -> str:
        return "key: " + " ".join(self.role(role, role) for role in roles)

    def tokens(self, roles: Sequence[str], texts: Sequence[str]) -> str:
        runs = itertools.groupby(zip(roles, texts, strict=True), lambda token: token[0])
        return "".join(self.role(role, "".join(text for _, text in run)) for role, run in runs)


def paint_for_stdout() -> Paint:
    console = Console(force_jupyter=False)
    return Paint(console.color_system is not None and not console.no_color and not console.legacy_windows)
