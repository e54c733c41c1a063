"""A sweep as one page for someone who must decide: the choice, how sure it is, and how to repeat it."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from hw_models.chip_file import load_chip
from hw_models.costs import area_by_part_mm2
from sim_engine.base.files import StrPath
from sim_engine.base.units import plural

from ..extras import require
from ..reports.page import Html, note, page, section, table, tag, write_page
from .goals import number_in
from .points import Row
from .result import SweepResult, format_figure, heading_of
from .scrutiny import DOUBT, REFERENCE_CHIP, Scrutiny
from .space import text_of
from .study import SIMULATOR

_MAX_ROWS = 50
_STYLE = """
.wide { overflow-x: auto }
.lead { font-size: 17px }
.warning { background: #fff6e0; padding: 8px 12px }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
"""


def import_plotting() -> ModuleType:
    require("--report", "matplotlib")
    return importlib.import_module(f"{__package__}.plots")


def write_report(result: SweepResult, path: StrPath, command: str) -> None:
    title, best, scrutiny = f"Sweep of {result.study.target}", result.best, result.scrutiny
    body = [tag("p", f"Warning: {text}", class_="warning") for text in result.all_warnings]
    if best and scrutiny:
        body = [*_choice(result, best, scrutiny), *body]
    else:
        body.insert(0, tag("p", f"Nothing can be chosen: {result.why_none}.", class_="lead bad"))
    if any(map(result.goals.has_figures, result.rows)):
        body.append(_front(result))
    if best and scrutiny:
        body += [_beside(result, best, scrutiny), _doubts(result, best, scrutiny)]
    if failures := result.failures(10):
        cells = [(count, result.label(row), row["error"]) for count, row in failures]
        body.append(section("Points that failed", _table(["points", "such as", "error"], cells)))
    body.append(_method(result, command))
    write_page(path, page(title, tag("h1", title), *body, style=_STYLE))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Html:
    return tag("div", table(header, rows), class_="wide")


def _choice(result: SweepResult, best: Row, scrutiny: Scrutiny) -> list[Html]:
    def figures(row: Row) -> str:
        columns = [x for x in result.shown_figures if number_in(row, x) is not None]
        return ", ".join(f"{heading_of(x)} {format_figure(x, row[x])}" for x in columns)

    sure = not scrutiny.missed and all(x.holds for x in scrutiny.rematches)
    base = "" if "chip" in result.study.space.keys else f" on {result.study.chip.name}"
    return [
        tag("p", f"For {result.question}, choose ", tag("b", result.label(best)), f"{base}.", class_="lead"),
        tag("p", f"It has {figures(best)}."),
        tag("p", scrutiny.verdict, class_="good" if sure else "bad"),
        note(f"{result.tally}. Times are simulated, and energy, power, area and cost are estimates."),
    ]


def _front(result: SweepResult) -> Html:
    columns = ", ".join(heading_of(x.column) for x in result.goals.trade_offs)
    more = len(result.front) - _MAX_ROWS
    return section(
        "The Pareto front",
        note(f"Within the limits, no point beats one of these without losing in one of: {columns}."),
        import_plotting().front_picture(result),
        _table(result.headings, list(map(result.cells, result.front[:_MAX_ROWS]))) if result.front else "",
        note(f"And {more:,} more.") if more > 0 else "",
        note(f"The first row is chosen. {result.error_note}") if result.error_note else "",
    )


def _beside(result: SweepResult, best: Row, scrutiny: Scrutiny) -> Html:
    goals, keys = result.goals, result.study.space.keys

    def line(name: object, row: Row, limited: bool = True) -> list[object]:
        missed = [f"misses {limit}" for limit in goals.all_limits if limit.excess(row)] * limited
        figures = [_compared(column, row, best) for column in result.shown_figures]
        return [name, *figures, row["error"] or ", ".join(missed)]

    rows = [line(tag("b", "chosen"), best)]
    for row in scrutiny.neighbours:
        rows.append(line(" ".join(f"{x}={text_of(row[x])}" for x in keys if row[x] != best[x]), row))
    rows.append(line(tag("b", REFERENCE_CHIP), scrutiny.reference, limited=False))
    task = result.study.task(next(point for point, row in result.by_point.items() if row is best))
    chips = {"chosen": load_chip(task.chip, task.overrides), REFERENCE_CHIP: load_chip(REFERENCE_CHIP)}
    return section(
        f"The choice beside its neighbours and {REFERENCE_CHIP}",
        note(f"A neighbour is one step away. {REFERENCE_CHIP} is the preset, simulated on the same jobs."),
        _table(["", *map(heading_of, result.shown_figures), ""], rows),
        tag("h3", "Die area by part"),
        import_plotting().parts_picture({name: area_by_part_mm2(chip) for name, chip in chips.items()}),
    )


def _compared(column: str, row: Row, best: Row) -> str:
    value, base = number_in(row, column), number_in(best, column)
    ratio = value / base if value and base else 1
    change = f" ({ratio:,.1f}x)" if ratio >= 2 else f" ({ratio - 1:+.0%})" if abs(ratio - 1) >= 0.005 else ""
    return format_figure(column, row.get(column)) + change


def _doubts(result: SweepResult, best: Row, scrutiny: Scrutiny) -> Html:
    columns = [x for x in dict.fromkeys([*result.goals.columns, "energy_j"]) if x in result.shown_figures]
    rows = []
    for rematch in scrutiny.rematches:
        missed = [str(limit) for limit in result.goals.all_limits if limit.excess(rematch.chosen)]
        why = rematch.chosen["error"] or (missed and f"it misses {' and '.join(missed)}")
        instead = f"{result.label(rematch.winner)} wins" if rematch.winner else "no rival is allowed either"
        outcome = "yes" if rematch.holds else "no: " + (f"{why}; " if why else "") + instead
        figures = [_compared(column, rematch.chosen, best) for column in columns]
        rows.append(
            [rematch.doubt, *figures, tag("span", outcome, class_="good" if rematch.holds else "bad")]
        )
    rivals = "; ".join(map(result.label, scrutiny.rivals)) or "none, so only the limits are checked"
    return section(
        "Does it still win?",
        note(
            f"The choice and {plural(len(scrutiny.rivals), 'rival')} were run again with their tiles tuned, "
            f"and with each group of uncertain constants moved by {DOUBT:.0%}. The figures are the choice's. "
            "A sustained share cannot pass 100%."
        ),
        _table(["with", *map(heading_of, columns), "still wins"], rows),
        note(
            "The rivals are its runners-up, the best point well within the limits, "
            f"and better ones that only just miss a limit: {rivals}."
        ),
    )


def _method(result: SweepResult, command: str) -> Html:
    jobs = [
        (
            job.name,
            job.target,
            " ".join(f"{key}={text_of(x)}" for key, x in job.parameters.items()),
            f"{job.repeat:g}",
        )
        for job in result.study.jobs
    ]
    return section(
        "To repeat it",
        tag("pre", command) if command else "",
        _table(["job", "runs", "with", "counts"], jobs) if result.study.names_jobs else "",
        note(f"Made by {SIMULATOR}." + (f" Every point is a row of {result.file}." if result.file else "")),
    )
