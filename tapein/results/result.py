"""What a run found. Everything here is read from the op log and its replay."""

import importlib.util
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hw_models.chip import Chip
from hw_models.chip_file import all_keys
from hw_models.costs import Costs, estimate_costs
from hw_models.sim.machine import ChipMachine
from sim_engine.base.errors import InputError
from sim_engine.base.files import StrPath
from sim_engine.base.findings import Finding
from sim_engine.base.rounding import Array
from sim_engine.base.units import PS_PER_NS
from sim_engine.checking.verification import Check
from sim_engine.debugging import rounding_error
from sim_engine.debugging.programs import ProgramLike
from sim_engine.debugging.values import ValueFinder
from sim_engine.engine import Engine
from sim_engine.log.about import About
from sim_engine.log.entries import Launch
from sim_engine.op_log import OpLog
from sim_engine.profiling.statistics import Statistics, combine
from sim_engine.waste.stakes import Waste

from ..reports.error_range import time_range_ns
from ..reports.modules import breakdown
from ..reports.rounding import ErrorAnalysis
from ..reports.summary import Summary
from ..reports.verdict import summarize
from ..reports.views.viewable import Viewable
from .launch_results import LaunchResult, figures, overall_statistics
from .review import Review
from .unused import find_unused_files
from .waivers import known_kinds

SCHEMA_VERSION = 1


@dataclass(frozen=True, repr=False)
class BenchResult(Viewable):
    """What a run found. `tapein.run` and `Device.result` return one, and `print` shows its verdict.

    Attributes:
        launches: The figures of each launch.
        checks: The outcome of each `dev.expect`, if data was verified.
        findings: The errors and warnings about the kernels.
        waived: The findings that a comment or `pyproject.toml` waived.
        engine: Holds the `op_log` and the `memory_store`.
    """

    engine: Engine
    launches: list[LaunchResult]
    checks: list[Check]  # one for each `dev.expect`, when data was verified
    findings: list[Finding]
    waived: list[Finding]
    about: About
    review: Review
    time_ps: float  # from the start of the first launch to the end of the last
    forgotten_statistics: list[Statistics]
    host: dict[str, float] = field(default_factory=dict)
    error_analysis: ErrorAnalysis | None = None  # if the run asked for it

    @property
    def time_ns(self) -> float:
        """The simulated time from the first launch's start to the last one's end."""
        return self.time_ps / PS_PER_NS

    @property
    def activity_ns(self) -> float:
        """The time over which `statistics.activity` was counted: that of each launch, on each of its chips."""
        return sum(x.time_ns * len(x.chips) for x in self.launches)

    @cached_property
    def time_range_ns(self) -> tuple[float, float]:
        """Where the time on real hardware would lie, four times in five."""
        return time_range_ns(self.time_ns, ((x.statistics, x.repeat) for x in self.launches), self.chip)

    @cached_property
    def chip(self) -> Chip:
        """The chip that it ran on, with every key resolved."""
        return Chip.from_stored(self.about["chip"])

    @property
    def verified(self) -> bool | None:
        """Whether every comparison passed. It is None if nothing was compared, or nothing was launched."""
        if not self.launches or not any(check.size for check in self.checks):
            return None
        return all(check.passed for check in self.checks)

    @property
    def ok(self) -> bool:
        """Whether no comparison failed and no finding is an error."""
        return self.verified is not False and not any(
            finding.severity == "error" for finding in self.findings
        )

    @cached_property
    def statistics(self) -> Statistics:
        """The bound, the roofline, and the busy and waiting times of the whole run."""
        return combine(
            [*self.forgotten_statistics, *overall_statistics(x for x in self.launches if x.launch)]
        )

    @property
    def flops(self) -> int:
        """The matrix units' floating-point operations, without masked padding."""
        return self.statistics.counts["flops"]

    @property
    def hbm_read_bytes(self) -> int:
        """The bytes that were read from main memory, which leaves out cache hits."""
        return self.statistics.counts["hbm_read_bytes"]

    @property
    def hbm_write_bytes(self) -> int:
        """The bytes that were written to main memory."""
        return self.statistics.counts["hbm_write_bytes"]

    @cached_property
    def costs(self) -> Costs:
        """Estimates of energy, power, area and dollars, by part."""
        return self.costs_on(self.chip)

    @property
    def energy_j(self) -> float:
        """The estimated energy of all the chips."""
        return self.costs.energy_j

    @property
    def power_w(self) -> float:
        """The estimated average power of all the chips."""
        return self.costs.power_w

    @property
    def area_mm2(self) -> float:
        """The estimated die area of one chip."""
        return self.costs.area_mm2

    def costs_on(self, chip: Chip) -> Costs:
        """Price the same run with other coefficients.

        Args:
            chip: A chip that differs from the run's only in its `energy`, `area` and `cost` keys.
        """
        mirrored = self.about.get("mirrored_chips", 1)
        chips = max(chip.system.chips or 1, mirrored, *(x.system_chips for x in self.launches))
        return estimate_costs(chip, self.activity_of_all_chips(), self.time_ns, chips)

    def activity_of_all_chips(self) -> dict[str, float]:
        """The count of each event that takes energy."""
        activity = dict(self.statistics.activity)
        # A model may simulate one of several chips that do the same work side by side.
        mirrored = self.about.get("mirrored_chips", 1)
        for launch in self.launches if mirrored > 1 else ():
            twins = max(mirrored / len(launch.chips) - 1, 0)
            for event, count in launch.statistics.activity.items() if twins else ():
                activity[event] = activity.get(event, 0.0) + twins * count
        return activity

    def values(
        self,
        line: int,
        program: ProgramLike = 0,
        iteration: int = 0,
        *,
        name: str | None = None,
        launch: int | str | None = None,
        file: StrPath | None = None,
        part: str = "value",
    ) -> Array:
        """Recompute from the log what a kernel's line assigned or stored in one program.

        Args:
            line: The line's number in its file.
            program: The program's ids along the grid's axes.
            iteration: Counts the times that the program ran the line. -1 is the last.
            name: Picks one of the line's variables, ops or tensors.
            launch: A position in `launches`, or a kernel's name. By default the first launch that has the
                line.
            file: The end of a path, if several files have ops on that line.
            part: "value", or for a load or store "offsets" or "mask".
        """
        return self._value_finder.find(
            line, program, iteration, name, launch, None if file is None else str(file), part
        )

    def waste(self) -> list[Waste]:
        """Work that the kernels need not do, by line, with the most time at stake first."""
        if self.review.forgotten and self.review.asked_waste:  # it was sought before the ops were dropped
            return self.review.waste(self.engine.op_log.launches)
        return self.review.waste(self._whole_log("result.waste").launches)

    def explain_error(self) -> ErrorAnalysis:
        """The kernels' lines, ranked by the rounding error that they add."""
        return self.error_analysis or ErrorAnalysis(
            **vars(rounding_error.explain_error(self._whole_log("the analysis of error")))
        )

    @cached_property
    def _value_finder(self) -> ValueFinder:
        return ValueFinder(self._whole_log("result.values"), _is_installed)

    def _whole_log(self, asker: str) -> OpLog:
        """As it was when this result was made: the device may have gone on since."""
        log = self.engine.op_log
        if self.review.forgotten:
            raise InputError(f"{asker} needs the ops that dev.forget_launches has dropped. Keep the log.")
        launches = [i for i, entry in enumerate(log.entries) if isinstance(entry, Launch)]
        stop = launches[len(self.launches)] if len(launches) > len(self.launches) else None
        return OpLog(log.entries[:stop], log.about)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `docs/results.md` describes. Only `host` differs between equal runs."""
        return {
            "schema_version": SCHEMA_VERSION,
            "ok": self.ok,
            "verified": self.verified,
            **figures(self.statistics),
            "time_range_ns": list(self.time_range_ns),
            **self.costs.to_dict(),
            "findings": [asdict(finding) for finding in self.findings],
            "waived": [asdict(finding) for finding in self.waived],
            "checks": [_strict_json(asdict(check)) for check in self.checks],
            "launches": [launch.to_dict() for launch in self.launches],
            **breakdown(self.launches),
            **{"bench": None, "parameters": {}, "assumed": [], "ignored_options": []},
            **self.about,
            **({"error_analysis": _strict_json(asdict(self.error_analysis))} if self.error_analysis else {}),
            "host": self.host,
        }

    def _summary(self) -> Summary:
        summary = summarize(self)
        if self.review.asked_waste and not any(isinstance(x, Waste) for x in self.findings):
            summary = summary.with_details("no waste was found")
        return summary.with_details(str(self.error_analysis)) if self.error_analysis else summary

    def __repr__(self) -> str:
        return f"BenchResult(time_ns={self.time_ns}, verified={self.verified}, ok={self.ok})"


def _strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are spelled out."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_strict_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_installed(file: str) -> bool:
    """Whether a kernel's file is a library's, and not the user's own."""
    specs = filter(None, map(importlib.util.find_spec, ("tapein", "tapein_kernels")))
    folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    path = Path(file)
    return any(map(path.is_relative_to, folders)) or not {"site-packages", "dist-packages"}.isdisjoint(
        path.parts
    )


def make_result(review: Review, explain_error: bool = False) -> BenchResult:
    engine, time_ps = review.engine, review.engine.settle()
    findings, waived = review.findings(list(find_unused_files(engine.op_log.about)))
    result = BenchResult(
        engine,
        [*review.forgotten.values(), *map(LaunchResult, engine.op_log.launches)],
        list(engine.executor.checks),
        findings,
        waived,
        engine.op_log.about.copy(),
        review,
        time_ps,
        review.forgotten_statistics,
        {"phase1_s": engine.phase1_s, "phase2_s": engine.phase2_s},
    )
    return replace(result, error_analysis=result.explain_error()) if explain_error else result


def replay(
    path: StrPath,
    sanitize: bool = True,
    fail_on: Sequence[str] = (),
    waste: bool = False,
    explain_error: bool = False,
) -> BenchResult:
    """Verify again from a saved op log alone. The result has the saved times.

    Args:
        path: A file from `--save-log` or `op_log.save`.
        sanitize: Look for faults in the kernels, such as races and accesses out of bounds.
        fail_on: Kinds of warning that fail the run.
        waste: Also report work that the kernels need not do.
        explain_error: Rank the kernels' lines by the rounding error that they add.
    """
    all_keys()  # loads the installed parts, and so the ops that they define
    log, fail_on = OpLog.load(path), sorted(known_kinds(fail_on, "--fail-on"))
    try:
        engine = Engine(ChipMachine(Chip.from_stored(log.about["chip"])), op_log=log)
        review = Review(engine, sanitize, fail_on, waste)
        if log.has_goldens:
            engine.replay()
        result = make_result(review, explain_error)
        result.to_dict(), str(result)  # an altered log must fail here, and not when it is shown
    except (LookupError, ValueError, TypeError, AttributeError, AssertionError, MemoryError) as error:
        raise InputError(
            f"{path} cannot be replayed: {str(error).splitlines()[0] if str(error) else 'it is damaged'}"
        ) from error
    return result
