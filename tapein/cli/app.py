"""The commands, gathered into one application."""

import importlib
import pkgutil
from typing import Annotated

import typer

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
