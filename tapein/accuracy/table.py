"""Tables of measurements, shipped or a user's, as checked rows that each name a run of a bench."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from sim_engine.base.errors import InputError, suggest
from sim_engine.base.files import StrPath

from ..cell_numbers import plain_number
from ..csv_text import CsvTable, read_csv
from ..runtime.benches import Bench, find_bench
from ..runtime.parameters import resolve_parameters
from . import serving
from .layouts import LAYOUT_OF_BENCH, LAYOUTS, Cells, TableLayout
from .timers import TIMERS
from .workloads import WORKLOADS

_SHIPPED = Path(__file__).parent / "tables"
_NS_PER_UNIT = {
    f"{word}_{unit}": ns
    for word in ("latency", "time", "elapsed", "measured")
    for unit, ns in (("us", 1e3), ("ns", 1.0), ("ms", 1e6))
}
# Columns that describe a row and are no parameter of it.
_LABELS = {"bench", "chip", "source", "phase", "pattern", "streams", "achieved_gbps", "fraction_of_peak"}
_LABELS |= {"timer", "provider", "liger_version"}


@dataclass(frozen=True)
class Row:
    bench: str  # a name, or FILE.py[:NAME]
    parameters: dict[str, Any]  # those that the table gives or implies
    measured_ns: float
    chip: str  # as the table names it; may be empty
    kind: str  # rows of one kind and chip are scored together
    where: str  # file and line
    cells: dict[str, str]
    timer: str = "none"  # a key of `TIMERS`


@dataclass
class MeasurementTable:
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out, and why


def shipped_tables() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.csv"))


def read_tables(names: Iterable[StrPath] = ()) -> MeasurementTable:
    """Shipped tables by name and CSV files by path. With no names, all the shipped ones."""
    table = MeasurementTable()
    for name in dict.fromkeys(os.fspath(name) for name in names) or shipped_tables():
        if name.lower() in shipped_tables() and not os.path.isfile(name):
            _read(_SHIPPED / f"{name.lower()}.csv", f"{name.lower()}.csv", table)
        elif Path(name).suffix or os.path.exists(name) or os.sep in name:
            _read(Path(name), name, table)
        else:
            raise InputError(
                f"unknown table '{name}'. {suggest(name, shipped_tables())} A CSV file's path works too."
            )
    if not table.rows:
        raise InputError(f"no row can be run. {'. '.join(table.notes)}.")
    return table


def _read(path: Path, shown: str, table: MeasurementTable) -> None:
    text = read_csv(path, [*_NS_PER_UNIT, *serving.TIME_COLUMNS], "table of measurements", "measured times")
    times = [name for name in text.columns if name in _NS_PER_UNIT]
    if len(times) > 1:
        raise InputError(f"{shown} has several columns of times: {', '.join(times)}. Keep one.")
    if not text.rows:
        raise InputError(f"{shown} has a header but no rows of measurements.")
    # A server's line has two times, and so makes two rows.
    served = [] if times else [name for name in serving.TIME_COLUMNS if name in text.columns]
    readers, skipped = [_RowReader(path, text, name) for name in times or served], Counter[str]()
    for (line, cells), reader in product(text.rows, readers):
        try:
            found = (reader.served_row if served else reader.row)(cells, f"{shown}:{line}")
        except InputError as error:
            raise InputError(f"{shown}:{line}: {error}") from None
        if isinstance(found, Row):
            table.rows.append(found)
        else:
            skipped[found] += 1
    table.notes += [f"{shown}: left out {count} of its rows: {why}" for why, count in skipped.items()]
    if unused := [name for name in text.columns if name in reader.unused]:
        table.notes.append(
            f"{shown}: ignored columns that are no parameter of the bench: {', '.join(unused)}"
        )


class _RowReader:
    def __init__(self, path: Path, text: CsvTable, time_column: str) -> None:
        self.folder, self.text, self.time_column = path.parent, text, time_column
        self.layout = next((x for x in LAYOUTS if set(x.columns) <= set(text.columns)), None)
        self.unused: set[str] = set()
        self._benches: dict[str, tuple[str, Bench]] = {}

    def row(self, cells: dict[str, str], where: str) -> Row | str:
        """The row, or why it is left out."""
        reference, bench = self._bench(cells)
        layout = LAYOUT_OF_BENCH.get(reference) or TableLayout(reference, ())
        if why := layout.unsupported(cells):
            return why
        for name in layout.columns if "bench" not in cells else ():
            if name not in cells:
                raise InputError(f"this row has no value for '{name}'.")
        timer = cells.get("timer", "").lower() or layout.timer(cells)
        if timer not in TIMERS:
            raise InputError(f"timer = '{timer[:40]}': should be one of {', '.join(TIMERS)}.")
        given = self._parameters(layout.translated(cells), layout, bench)
        values = resolve_parameters(bench.name, bench.function, given)
        parameters = {**layout.implied(values, timer), **{name: values[name] for name in given}}
        words = bench.name, layout.kind(cells).lower(), cells.get("provider", "").lower()
        kind = " ".join(filter(None, words))
        chip = cells.get("chip", layout.chip)
        return Row(reference, parameters, self._time_ns(cells), chip, kind, where, cells, timer)

    def served_row(self, cells: dict[str, str], where: str) -> Row | str:
        parameters = serving.parameters_of(cells, self.folder, self.text.decimal_comma)
        if why := serving.unsupported(parameters):
            return why
        kind = f"{serving.BENCH} {self.time_column.removesuffix('_ms')}"
        return Row(serving.BENCH, parameters, self._time_ns(cells), cells.get("chip", ""), kind, where, cells)

    def _bench(self, cells: dict[str, str]) -> tuple[str, Bench]:
        name = cells.get("bench") or (self.layout.bench if self.layout else "")
        if not name:
            known = "; ".join(f"{x.bench}: {', '.join(x.columns)}" for x in LAYOUTS)
            raise InputError(
                f"cannot tell which bench this row measures. Add a 'bench' column, or use known columns ({known})."
            )
        if name not in self._benches:
            is_file = ".py" in name.lower()
            is_beside = is_file and (self.folder / re.sub(r":\w+$", "", name)).is_file()
            reference = str(self.folder / name) if is_beside else name
            bench = WORKLOADS.get(reference) or find_bench(reference)
            self._benches[name] = reference if is_file else bench.name, bench
        return self._benches[name]

    def _parameters(self, cells: Cells, layout: TableLayout, bench: Bench) -> dict[str, str]:
        known, given = {name.lower(): name for name in bench.defaults}, {}
        for column, cell in cells.items():
            name = known.get(layout.renamed.get(column, column))
            if name is not None:
                is_whole = not isinstance(bench.defaults[name], float)
                given[name] = plain_number(cell, self.text.decimal_comma, is_whole)
            elif column not in _LABELS and column != self.time_column:
                self.unused.add(column)
        return given

    def _time_ns(self, cells: dict[str, str]) -> float:
        cell = cells.get(self.time_column, "")
        try:
            time_ns = float(plain_number(cell, self.text.decimal_comma)) * _NS_PER_UNIT.get(
                self.time_column, 1e6
            )
        except ValueError:
            time_ns = math.nan
        if not 1e-3 <= time_ns <= 1e15:
            raise InputError(
                f"{self.time_column} = '{cell[:40]}': should be a time above zero, with no unit."
            )
        return time_ns
