"""`tapein check`."""

import sys
from typing import Annotated

import typer

from .. import options
from ..output import print_json


def check(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="By default, the ones that are installed.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check rule tables, precision plans, chip files and workload files.

    Each key of a rule table is tried in every context that its rules can tell apart, up to a limit
    of 1,000,000 contexts.
    """
    from ...checking import check_files

    report = check_files(files or ())
    if as_json:
        print_json(report.to_dict())
    elif len(report.refusals) < len(report.checks):
        print(report)
    for problem in report.refusals:
        print(f"error: {problem.message if problem.file in problem.message else problem}", file=sys.stderr)
    raise typer.Exit(2 if report.refusals else 0 if report.ok else 1)


COMMANDS = {"check": check}
