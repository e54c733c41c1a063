"""`--what-if`: the same work with a better mapping, and on chips with one resource doubled, ranked by the gain."""

import contextlib
import io
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from hw_models.chip import Chip
from hw_models.chip_file import load_chip
from hw_models.hardware import Hardware
from hw_models.parts.host_link import HostLink
from hw_models.sim.machine import ChipMachine
from sim_engine.base.errors import TapeinError
from sim_engine.base.progress import listening, report_progress
from sim_engine.base.units import PS_PER_NS, format_ns
from sim_engine.log.entries import Launch
from sim_engine.log.timeline import place_in_time

from ...workers import Pool, core_count
from ..tables import format_table

RunAgain = Callable[[Chip], Any]
"""Runs the whole job on a chip, and returns something with a `time_ns`."""
Timer = Callable[[Chip], float]
_Task = tuple[Timer, Chip, dict[str, float]]

_MIN_MAPPING_SPEEDUP = 1.02
_WORKER_START_S = 1.0
_MAX_WORKERS = 8  # each holds a run in memory


@dataclass(frozen=True)
class Change:
    resource: str
    overrides: dict[str, float]  # as `--set` takes them
    time_ns: float | None = None
    speedup: float | None = None
    error: str = ""  # why the changed chip gave no time


@dataclass(frozen=True)
class BetterMapping:
    """A gain on the unchanged chip."""

    option: str
    time_ns: float
    speedup: float


@dataclass(frozen=True)
class WhatIf:
    baseline_ns: float
    tiles_chosen_again: bool
    changes: list[Change]  # the largest gain first
    better_mapping: BetterMapping | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def method(self) -> str:
        if self.tiles_chosen_again:
            again = (
                "The job ran again on each chip, so tiles and grids that it does not fix were chosen again."
            )
            if self.better_mapping:
                option = self.better_mapping.option
                return f"{again} The better mapping needs no hardware: add {option}, and ask again before you buy any."
            return again
        return "The same launches were timed on each chip: tiles and grids were not chosen again."

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                x.resource,
                "" if x.speedup is None else f"{x.speedup:.2f}x",
                "" if x.time_ns is None else format_ns(x.time_ns),
                " ".join(f"--set {key}={value:.12g}" for key, value in x.overrides.items())
                + (f": {x.error}" if x.error else ""),
            ]
            for x in self.changes
        ]
        if better := self.better_mapping:
            rows.insert(
                0, ["(a better mapping)", f"{better.speedup:.2f}x", format_ns(better.time_ns), better.option]
            )
        return ["twice as good", "speedup", "time", "setting"], rows

    def __str__(self) -> str:
        if not self.changes:
            return "what if: nothing took any time"
        return f"what if, against {format_ns(self.baseline_ns)}\n{format_table(*self.table())}\n{self.method}"


def retime(launches: Sequence[Launch], chip: Chip) -> float:
    """The nanoseconds of logged launches on another chip. Those that shared a timing share one again."""
    machine, timings, again = ChipMachine(chip), {}, []
    for launch in launches:
        key = id(launch.alone or launch.timing)
        if key not in timings:
            timings[key] = machine.time_launch(launch.kernel)
        again.append(replace(launch, timing=timings[key], alone=None))
    return place_in_time(again, 0.0, machine.time_together) / PS_PER_NS


def explore(
    chip: Chip,
    time_on: Timer,
    several_chips: bool,
    uses_host: bool,
    chooses_tiles: bool,
    run_tuned: RunAgain | None,
    workers: int | None,
) -> WhatIf:
    """The unchanged chip is timed in the same way as the others, so that only the change tells them apart."""
    began = time.perf_counter()
    baseline_ns, settings = _quietly(time_on, chip), Hardware(chip).improvements(several_chips)
    if not baseline_ns:
        return WhatIf(baseline_ns, chooses_tiles, [])
    if workers is None:
        is_worth_it = time.perf_counter() - began > _WORKER_START_S / 2 and core_count() > 1
        workers = min(core_count(), _MAX_WORKERS) * is_worth_it
    if not uses_host:
        settings.pop(HostLink.label, None)
    # The tuned run takes longest, so it starts first.
    tasks: list[_Task] = [(partial(time_of, run_tuned), chip, {})] if run_tuned else []
    tasks += [(time_on, chip, overrides) for overrides in settings.values()]
    found = {}
    with contextlib.closing(Pool(workers, _outcome, _died)) as pool:
        for position, outcome in pool.run(tasks):
            found[position] = outcome
            report_progress("what if", len(found), len(tasks) + 1)
    changes = [
        Change(name, overrides, error=x)
        if isinstance(x := found[position], str)
        else Change(name, overrides, x, baseline_ns / (x or baseline_ns))
        for position, (name, overrides) in enumerate(settings.items(), bool(run_tuned))
    ]
    # A job that cannot be tuned has no better mapping to offer.
    tuned_ns = found[0] if run_tuned and isinstance(found[0], float) else 0.0
    is_better = 0 < tuned_ns * _MIN_MAPPING_SPEEDUP < baseline_ns
    better = BetterMapping("--tune", tuned_ns, baseline_ns / tuned_ns) if is_better else None
    return WhatIf(baseline_ns, chooses_tiles, sorted(changes, key=lambda x: -(x.speedup or 0)), better)


def time_of(run_again: RunAgain, chip: Chip) -> float:
    return float(run_again(chip).time_ns)


def _quietly(timer: Timer, chip: Chip) -> float:
    with listening(lambda *progress: None), contextlib.redirect_stdout(io.StringIO()):
        return timer(chip)


def _outcome(task: _Task) -> float | str:
    """The time on the changed chip, or why there is none."""
    timer, chip, overrides = task
    try:
        return _quietly(timer, load_chip(chip, overrides))
    except TapeinError as error:
        return str(error).partition("\n")[0]
    except Exception as error:  # a user's code may refuse a chip in any way
        return f"{type(error).__name__}: {error}".partition("\n")[0]


def _died(task: _Task, status: int | None) -> str:
    return f"its worker died with status {status}, perhaps for lack of memory; try --workers 0"
