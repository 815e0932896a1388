"""The command that runs the conformance suite."""

from typing import Annotated

from typer import Exit, Option

from agnostic_data.inspect.text import print_table


def conformance(
    adapter: Annotated[
        str, Option(help="The adapter to test: numpy, torch, jax, or your own as module:function.")
    ] = "numpy",
) -> None:
    """Test that an adapter gives the right batches."""
    from agnostic_data.conformance import CASES
    from agnostic_data.conformance.adapters import find_adapter

    found = find_adapter(adapter)
    rows = []
    for case in CASES:
        try:
            case.check(found)
            rows.append((case.name, "pass", ""))
        except Exception as error:  # Whatever an adapter raises is that case's result.
            rows.append((case.name, "FAIL", f"{type(error).__name__}: {error}".removeprefix("AssertionError: ")))
    passed = sum(result == "pass" for _, result, _ in rows)
    print_table(("case", "result", ""), rows)
    print(f"{adapter}: {passed} of {len(rows)} cases pass")
    raise Exit(0 if passed == len(rows) else 1)
