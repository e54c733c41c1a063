"""The entry point. Exit status: 0 good, 1 a check failed, 2 bad input."""

import importlib
import io
import os
import pkgutil
import sys
from typing import Annotated

import typer

from sim_engine.errors import TapeinError

from .. import __version__
from . import commands

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # rich would triple the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tapein {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """How fast a kernel is on a simulated chip, why, and whether its answer is right.

    Start with: tapein run gemm --verify-data
    """


_MODULES = [
    importlib.import_module(f"{commands.__name__}.{x.name}") for x in pkgutil.iter_modules(commands.__path__)
]
_COMMANDS = {name: function for module in _MODULES for name, function in module.COMMANDS.items()}
for _name in sorted(_COMMANDS, key=lambda name: (name != "run", name)):
    _command = _COMMANDS[_name]
    app.command(
        _name,
        short_help=_command.__doc__.partition("\n")[0],  # in full, where the default is cut short
        context_settings=getattr(_command, "context_settings", None),
    )(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names from users' files may not suit the terminal
    try:
        try:
            app(prog_name="tapein")
        finally:
            sys.stdout.flush()
    except TapeinError as error:
        _fail(str(error), error.exit_status)
    except MemoryError:
        _fail("this job needs more memory than the host has. Make it smaller, or leave out --verify-data.", 2)
    except OSError as error:
        # Python flushes once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(141)
        _fail(f"{error.filename or 'output'}: {error.strerror or error}.", 2)


def _fail(message: str, status: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
