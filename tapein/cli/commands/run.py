"""`tapein run` and `tapein replay`."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sim_engine.base.errors import InputError
from sim_engine.base.files import OP_LOG, check_output, note_input
from sim_engine.base.progress import listening

from .. import options
from ..output import finish, working
from ..views import Views

if TYPE_CHECKING:
    from ...results.result import BenchResult
    from ...runtime.benches import Bench


@options.with_groups
def run_bench(
    bench: Annotated[
        str, typer.Argument(metavar="BENCH|FILE.py[:NAME]", help="A name from 'tapein list', or your file.")
    ],
    chip: options.Chip = "npu16",
    overrides: options.Overrides = None,
    parameters: options.Parameters = None,
    verify_data: options.VerifyData = False,
    no_sanitize: options.NoSanitize = False,
    fail_on: options.FailOn = None,
    waste: options.Waste = False,
    debug_program: options.DebugProgram = None,
    explain_error: options.ExplainError = False,
    seed: options.Seed = 0,
    precision: options.Precision = None,
    rules: options.Rules = None,
    tune: options.Tune = False,
    save_log: Annotated[
        str | None,
        typer.Option(
            "--save-log",
            metavar="FILE",
            help="Save the op log with inputs and goldens; implies --verify-data.",
        ),
    ] = None,
    as_json: options.Json = False,
    *,
    views: Views,
) -> None:
    """Time a bench on a chip, and say what bounds it."""
    if save_log is not None:
        check_output(save_log, OP_LOG)
    # A progress bar would draw over the debugger's prompt.
    with working(as_json), nullcontext() if debug_program is None else listening(lambda *progress: None):
        job = partial(
            _NamedBench(bench),
            options.parse_pairs(parameters, "-p"),
            chip=chip,
            verify_data=verify_data or save_log is not None,
            overrides=options.parse_pairs(overrides, "--set"),
            sanitize=not no_sanitize,
            fail_on=fail_on or (),
            waste=waste,
            debug_program=debug_program,
            explain_error=explain_error,
            seed=seed,
            precision=precision,
            rules=rules,
            tune=tune,
            keep_inputs=save_log is not None,
            keep_launches=views.need_launches,
        )
        result = job()
        if save_log is not None:
            result.engine.op_log.save(save_log)
        shown = views.show(result, job)
    finish(result, as_json, shown)


class _NamedBench:
    """It is sent to a worker by name, since a bench in a user's file cannot be pickled."""

    def __init__(self, reference: str) -> None:
        self.reference, self.bench = reference, _found(reference)

    def __call__(self, parameters: dict[str, Any], **keywords: Any) -> "BenchResult":
        return self.bench.run_afresh(parameters, **keywords)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _NamedBench, (self.reference,)


def _found(reference: str) -> "Bench":
    from ...runtime.benches import find_bench
    from ...runtime.models import looks_like_model

    try:
        return find_bench(reference)
    except InputError as error:
        if (
            error.__cause__
            or reference.lower().endswith((".toml", ".json"))
            or not looks_like_model(reference)
        ):
            raise
        raise InputError(
            f"'{reference}' is no bench. If it is a model, use: tapein model {reference}"
        ) from None


@options.with_groups
def replay_log(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A log from 'tapein run --save-log'.")],
    no_sanitize: options.NoSanitize = False,
    fail_on: options.FailOn = None,
    waste: options.Waste = False,
    explain_error: options.ExplainError = False,
    as_json: options.Json = False,
    *,
    views: Views,
) -> None:
    """Verify again, from a saved op log alone."""
    from ...results.result import replay

    note_input(file, "op log")
    with working(as_json):
        result = replay(file, not no_sanitize, fail_on or (), waste, explain_error)
        shown = views.show(result)
    finish(result, as_json, shown)


COMMANDS = {"run": run_bench, "replay": replay_log}
