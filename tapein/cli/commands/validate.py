"""`tapein validate` and `tapein calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sim_engine.errors import InputError
from sim_engine.files import check_writable, write_atomically

from .. import options
from ..output import print_json, working

if TYPE_CHECKING:
    from ...accuracy.selection import Case

Tables = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TABLE|FILE.csv]...",
        help="Shipped tables (gemm, attention, allreduce, hbm2) or your own. By default, all the shipped ones.",
    ),
]
RowsChip = Annotated[
    str | None,
    typer.Option(
        "--chip", metavar="NAME|FILE", help="A preset or a chip file. By default, each row's own chip."
    ),
]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="COLUMN=VALUE", help="Keep only these rows, such as phase=decode."),
]
MaxUs = Annotated[
    float | None, typer.Option("--max-us", metavar="US", help="Keep only rows this short, which run quickly.")
]
Sample = Annotated[
    int | None,
    typer.Option("--sample", metavar="N", help="Keep N rows of each chip and kind, spread over their times."),
]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", metavar="N", help="Worker processes. By default, one to a core.")
]


def _cases(
    tables: list[str] | None,
    chip: str | None,
    overrides: list[str] | None,
    where: list[str] | None,
    max_us: float | None,
    sample: int | None,
) -> "tuple[list[Case], list[str]]":
    from ...accuracy.selection import select_cases
    from ...accuracy.table import read_tables

    table, settings = read_tables(tables or ()), options.parse_pairs(overrides, "--set")
    cases = select_cases(table.rows, chip, settings, options.parse_pairs(where, "--where"), max_us, sample)
    if len(cases) < len(table.rows):
        table.notes.append(f"chose {len(cases)} of {len(table.rows)} rows")
    return cases, table.notes


def validate(
    tables: Tables = None,
    chip: RowsChip = None,
    overrides: options.Overrides = None,
    where: Where = None,
    max_us: MaxUs = None,
    sample: Sample = None,
    jobs: Jobs = None,
    worst: Annotated[int, typer.Option("--worst", metavar="N", min=0, help="Rows to list.")] = 5,
    plot: Annotated[
        str | None, typer.Option("--plot", metavar="FILE", help="Plot predicted against measured times.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            "--max-error", metavar="PCT", help="Exit with 1 if the mean error of any kind is above this."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare simulated times with measured ones."""
    from ...accuracy.plot import check_plot, save_plot
    from ...accuracy.predict import default_jobs, predictor
    from ...accuracy.scores import format_validation, group_scores, validation_document

    if plot is not None:
        check_plot(plot)
    if max_error is not None and not max_error >= 0:
        raise InputError(f"--max-error {max_error:g}: should be a percentage, 0 or more.")
    with working(as_json):
        cases, notes = _cases(tables, chip, overrides, where, max_us, sample)
        with predictor(default_jobs(cases) if jobs is None else jobs) as predict:
            predictions = predict(cases)
        if plot is not None:
            save_plot(predictions, plot)
    failed = [x for x in group_scores(predictions) if max_error is not None and x["mean_pct"] > max_error]
    notes += [f"FAILED: {x['chip']} {x['kind']} is above --max-error {max_error:g}" for x in failed]
    if as_json:
        print_json({**validation_document(predictions, notes), "ok": not failed})
    else:
        print(format_validation(predictions, notes, worst))
    raise typer.Exit(1 if failed else 0)


def calibrate(
    fit: Annotated[list[str], typer.Option("--fit", metavar="KEY[,KEY]...", help="The chip keys to fit.")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help="The chip file to write.")],
    tables: Tables = None,
    chip: RowsChip = None,
    overrides: options.Overrides = None,
    where: Where = None,
    max_us: MaxUs = None,
    sample: Sample = None,
    jobs: Jobs = None,
    hold_out: Annotated[
        float, typer.Option("--hold-out", metavar="SHARE", help="Share of the rows kept out of the fit.")
    ] = 0.25,
    rounds: Annotated[
        int, typer.Option("--rounds", metavar="N", help="Most rounds. Each runs the rows once for each key.")
    ] = 6,
    as_json: options.Json = False,
) -> None:
    """Fit keys of a chip to measured times, and write a new chip file."""
    from hw_models.chip_file import chip_to_toml

    from ...accuracy import calibration
    from ...accuracy.predict import default_jobs, predictor

    check_writable(out)
    if Path(out).exists() and any(Path(name).exists() and Path(name).samefile(out) for name in tables or ()):
        raise InputError(f"--out {out} would overwrite the measurements. Name a .toml file.")
    keys = [key for listed in fit for key in listed.split(",")]
    with working(as_json):
        cases, notes = _cases(tables, chip, overrides, where, max_us, sample)
        with predictor(default_jobs(cases) if jobs is None else jobs) as predict:
            result = calibration.calibrate(cases, keys, predict, hold_out, rounds)
    with write_atomically(out) as file:
        file.write(chip_to_toml(result.chip).encode())
    if as_json:
        print_json({**result.to_dict(), "notes": notes, "out": out})
    else:
        print(result, "", *(f"note: {note}" for note in notes), f"wrote {out}", sep="\n")


COMMANDS = {"validate": validate, "calibrate": calibrate}
