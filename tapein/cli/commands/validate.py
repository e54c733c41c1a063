"""`tapein validate` and `tapein calibrate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from sim_engine.base.errors import InputError
from sim_engine.base.files import check_output, write_atomically

from .. import options
from ..options import option
from ..output import print_json, working

if TYPE_CHECKING:
    from ...accuracy.predict import Predictor
    from ...accuracy.selection import Case


@dataclass(frozen=True)
class Rows:
    """The measurements that both commands work on."""

    tables: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TABLE|FILE.csv",
            help="Shipped tables, such as gemm, attention or layers, or your own. By default, all the shipped ones.",
        ),
    ] = None
    chip: Annotated[
        str | None, option("--chip", "NAME|FILE", "A preset or a chip file. By default, each row's own chip.")
    ] = None
    overrides: options.Overrides = None
    where: Annotated[
        list[str] | None, option("--where", "COLUMN=VALUE", "Keep only these rows, such as phase=decode.")
    ] = None
    max_us: Annotated[
        float | None, option("--max-us", "US", "Keep only rows this short, which run quickly.")
    ] = None
    sample: Annotated[
        int | None, option("--sample", "N", "Keep N rows of each chip and kind, spread over their times.")
    ] = None
    workers: options.Workers = None

    @contextmanager
    def chosen(self) -> "Iterator[tuple[list[Case], list[str], Predictor]]":
        """The cases, notes on them, and what simulates them."""
        from ...accuracy.predict import default_jobs, predictor
        from ...accuracy.selection import select_cases
        from ...accuracy.table import read_tables

        table, settings = read_tables(self.tables or ()), options.parse_pairs(self.overrides, "--set")
        where = options.parse_pairs(self.where, "--where")
        cases = select_cases(table.rows, self.chip, settings, where, self.max_us, self.sample)
        if len(cases) < len(table.rows):
            table.notes.append(f"chose {len(cases)} of {len(table.rows)} rows")
        # As in a sweep, 0 stays in this process.
        with predictor(default_jobs(cases) if self.workers is None else self.workers or 1) as predict:
            yield cases, table.notes, predict


def _percentage(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = -1
    if not number >= 0:
        raise InputError(f"--max-error {text}: should be a percentage, 0 or more.")
    return number


@options.with_groups
def validate(
    rows: Rows,
    worst: Annotated[int, typer.Option("--worst", metavar="N", min=0, help="Rows to list.")] = 5,
    plot: Annotated[
        str | None, typer.Option("--plot", metavar="FILE", help="Plot predicted against measured times.")
    ] = None,
    limit: Annotated[
        str | None, option("--max-error", "10%", "Exit with 1 if the mean error of any kind is above this.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare simulated times with measured ones."""
    from ...accuracy.plot import check_plot, save_plot
    from ...accuracy.scores import format_validation, group_scores, validation_document

    if plot is not None:
        check_plot(plot)
    max_error = None if limit is None else _percentage(limit)
    with working(as_json), rows.chosen() as (cases, notes, predict):
        predictions = predict(cases)
        if plot is not None:
            save_plot(predictions, plot)
    failed = [x for x in group_scores(predictions) if max_error is not None and x["mean_pct"] > max_error]
    notes += [f"FAILED: {x['chip']} {x['kind']} is above --max-error {max_error:g}" for x in failed]
    if as_json:
        print_json({**validation_document(predictions, notes), "ok": not failed})
    else:
        print(format_validation(predictions, notes, worst))
        if plot is not None:
            print(f"wrote {plot}")
    raise typer.Exit(1 if failed else 0)


@options.with_groups
def calibrate(
    fit: Annotated[list[str], typer.Option("--fit", metavar="KEY[,KEY]...", help="The chip keys to fit.")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help="The chip file to write.")],
    rows: Rows,
    hold_out: Annotated[str, option("--hold-out", "25%", "Share of the rows kept out of the fit.")] = "25%",
    rounds: Annotated[
        int, typer.Option("--rounds", metavar="N", help="Most rounds. Each runs the rows once for each key.")
    ] = 6,
    as_json: options.Json = False,
) -> None:
    """Fit keys of a chip to measured times, and write a new chip file."""
    from hw_models.chip_file import CHIP_FILE, chip_to_toml

    from ...accuracy import calibration
    from ...guard.changes import parse_share

    keys = [key for listed in fit for key in listed.split(",")]
    share = parse_share(hold_out, "--hold-out")
    with working(as_json), rows.chosen() as (cases, notes, predict):
        check_output(out, CHIP_FILE)  # now that the inputs are known
        result = calibration.calibrate(cases, keys, predict, share, rounds)
    with write_atomically(out, CHIP_FILE) as file:
        file.write(chip_to_toml(result.chip).encode())
    if as_json:
        print_json({**result.to_dict(), "notes": notes, "out": out})
    else:
        print(result, "", *(f"note: {note}" for note in notes), f"wrote {out}", sep="\n")


COMMANDS = {"validate": validate, "calibrate": calibrate}
