"""`tapein exec`."""

import functools
import sys
from typing import Annotated

import typer

from .. import options
from ..output import print_json, working
from ..views import Shown, Views


@options.with_groups
def exec_script(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py", help="A PyTorch or Triton script.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARGS", help="The script's own. All that follows -- goes to it too."),
    ] = None,
    chip: options.Chip = "npu16",
    overrides: options.Overrides = None,
    timing_only: Annotated[
        bool, typer.Option("--timing-only", help="Compute only the values that the script reads.")
    ] = False,
    ranks: Annotated[
        int | None,
        typer.Option(
            "--nproc-per-node",
            "--chips",
            metavar="N",
            help="Run it as torchrun would, as N ranks with a chip each.",
        ),
    ] = None,
    no_sanitize: options.NoSanitize = False,
    fail_on: options.FailOn = None,
    waste: options.Waste = False,
    debug_program: options.DebugProgram = None,
    explain_error: options.ExplainError = False,
    as_json: options.Json = False,
    *,
    views: Views,
) -> None:
    """Run a script that was written for a GPU, with its kernels and torch's ops on a simulated chip."""
    from ...interop.ranks import run_ranks
    from ...interop.script import run_script
    from ...runtime.device import Device

    with working(as_json):
        make_device = functools.partial(
            Device,
            chip,
            overrides=options.parse_pairs(overrides, "--set"),
            timing_only=timing_only,
            sanitize=not no_sanitize,
            fail_on=fail_on or (),
            waste=waste,
            debug_program=debug_program,
            explain_error=explain_error,
            keep_launches=views.need_launches or views.what_if,
        )
        if ranks is None:
            run = run_script(script, arguments or [], make_device())
        else:
            run = run_ranks(script, arguments or [], make_device, ranks)
        has_result = run.result.launches or not run.script_status
        shown = views.show(run.result) if has_result else Shown()
    if as_json:
        print_json(run.to_dict() | shown.document)
    elif has_result:
        print(f"\n{run.result}", *shown.texts, *filter(None, ["\n".join(run.notes)]), sep="\n\n")
    sys.stdout.flush()
    sys.stderr.write(run.failure)
    raise typer.Exit(run.exit_status)


# Without --seed, which many scripts have, and without -h, since a script's own short options
# would be searched for that letter.
exec_script.context_settings = {"ignore_unknown_options": True, "help_option_names": ["--help"]}  # type: ignore[attr-defined]

COMMANDS = {"exec": exec_script}
