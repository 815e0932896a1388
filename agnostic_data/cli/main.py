"""The entry point: it turns errors and warnings into plain messages."""

import functools
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from agnostic_data import __version__
from agnostic_data.cli import inspect, options, stats, stores
from agnostic_data.cli.advice import respelled
from agnostic_data.cli.conformance import conformance
from agnostic_data.errors import DataError, DataWarning
from agnostic_data.inspect.text import visible
from agnostic_data.storage.urls import without_secrets

_USER_CODE_FAILED = re.compile(r"\bmap (raised|names the module)")  # Only then is a traceback of use to the user.

app = typer.Typer(
    help="Tokenize data for language models, and see what a model will see.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def _before_any_command(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"agnostic-data {__version__}")
        raise typer.Exit


def _with_advice_respelled(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command's errors and warnings name its options or its config's keys, in place of Python's arguments."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        in_config = options.is_config(arguments.get("target", ""), arguments["tokenizer"])
        show = warnings.showwarning

        def show_respelled(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
            ours = issubclass(category, DataWarning)
            show(category(respelled(message, in_config)) if ours else message, category, *where, **more)

        with warnings.catch_warnings():
            warnings.showwarning = show_respelled
            try:
                command(**arguments)
            except DataError as error:
                raise DataError(respelled(error, in_config)) from error.__cause__

    return run


for command in (stores.prepare, inspect.inspect, stats.stats):
    app.command()(_with_advice_respelled(command))
for plain_command in (stores.cache, stores.verify, conformance):
    app.command()(plain_command)


def main() -> None:
    said: set[str] = set()

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            print(f"warning: {visible(str(message))}", file=sys.stderr)

    warnings.showwarning = show_warning
    warnings.simplefilter("always", DataWarning)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python flushes stdout again at exit, so point it at the null device.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (DataError, ImportError, OSError) as error:
        if _USER_CODE_FAILED.search(str(error)) and error.__cause__:
            traceback.print_exception(error.__cause__)
        sys.exit(f"error: {visible(without_secrets(error))}")
