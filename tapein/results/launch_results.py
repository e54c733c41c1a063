"""The figures of one launch, or of equal launches whose ops have been dropped."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from sim_engine.base.units import PS_PER_NS
from sim_engine.ir.timing import LaunchTiming
from sim_engine.log.entries import Launch
from sim_engine.profiling.statistics import Statistics, combine, combine_overlapping, launch_statistics

# Launches that reuse one timing have the same statistics for each repeat count.
_STATISTICS: WeakKeyDictionary[LaunchTiming, dict[int, Statistics]] = WeakKeyDictionary()


def figures(statistics: Statistics) -> dict[str, Any]:
    return {
        "time_ns": statistics.time_ns,
        **statistics.counts,
        "bound": statistics.bound,
        "bound_note": statistics.note,
        "roofline_ns": statistics.roofline_ns,
        "roofline_share": statistics.roofline_share,
        "utilization": statistics.utilization,
        "busy_ns": statistics.busy_ns,
        "waits_ns": statistics.waits_ns,
    }


class LaunchResult:
    """The figures of one launch, as `result.launches` lists them.

    Attributes:
        name: The kernel's name, or that of the torch operator that launched it.
        grid: The number of programs along each axis.
        constants: The kernel's compile-time arguments.
        waves: How many rounds of programs the PEs take to run the grid.
        stream: The number of its stream.
        repeat: How many equal launches it stands for.
        is_torch_op: Whether PyTorch chose its kernel: the library's for an operator, or one that torch.compile wrote.
    """

    def __init__(self, launch: Launch) -> None:
        kernel, timing = launch.kernel, launch.timing
        self.launch: Launch | None = copy.copy(
            launch
        )  # None once forgotten. Later launches may yet slow the log's own
        self.name, self.grid, self.constants = kernel.name, kernel.grid, kernel.constants
        self.origin, self.is_torch_op = kernel.origin, kernel.is_torch_op
        self.chips, self.system_chips = kernel.chips, kernel.system_chips
        self.repeat, self.time_ps = launch.repeat, timing.duration_ps * launch.repeat
        self.start_ps, self.stream = launch.start_ps, launch.stream
        self.waves = math.ceil(kernel.program_count / (timing.pe_count * timing.residency))
        self._schedule = {
            "start_ns": launch.start_ps / PS_PER_NS,
            "stream": launch.stream,
            "programs_per_pe": timing.residency,
            "stages": max(group.placement.stages for group in timing.groups),
            "clock_share": timing.clock.share,
            "tcm_bytes": timing.tcm_slot_bytes,
        }

    @property
    def time_ns(self) -> float:
        """The simulated time of all its repeats."""
        return self.time_ps / PS_PER_NS

    @property
    def is_compiled(self) -> bool:
        """Whether torch.compile wrote its kernel. Such a launch has the kernel's name, and not an operator's."""
        return bool(self.origin and self.origin.kernel == self.name)

    @cached_property
    def statistics(self) -> Statistics:
        """Its bound, its roofline, and its busy and waiting times."""
        assert self.launch is not None
        known = _STATISTICS.setdefault(self.launch.timing, {})
        if self.repeat not in known:
            known[self.repeat] = launch_statistics(self.launch)
        return known[self.repeat]

    def forgotten(self, earlier: "LaunchResult | None" = None) -> "LaunchResult":
        """The figures without the ops, added to those of `earlier` launches like it."""
        parts = [self] if earlier is None else [earlier, self]
        total = copy.copy(parts[0])
        total.statistics = self.statistics if earlier is None else combine(x.statistics for x in parts)
        total.launch, total.repeat, total.time_ps = (
            None,
            sum(x.repeat for x in parts),
            sum(x.time_ps for x in parts),
        )
        total.system_chips = max(x.system_chips for x in parts)
        return total

    def to_dict(self) -> dict[str, Any]:
        """Its entry in the JSON's `launches`."""
        described = {"name": self.name, "grid": list(self.grid), "constants": self.constants}
        described |= asdict(self.origin) if self.origin else {}
        return {
            **described,
            "repeat": self.repeat,
            "waves": self.waves,
            **self._schedule,
            **figures(self.statistics),
        }

    def __repr__(self) -> str:
        return f"LaunchResult('{self.name}', time_ns={self.time_ns}, waves={self.waves})"


def overall_statistics(results: Iterable[LaunchResult]) -> Iterator[Statistics]:
    """For each stretch of time in which launches overlap, or one runs alone. Their times add up to the whole."""
    stretch: list[LaunchResult] = []
    end_ps = -math.inf
    for result in (*sorted(results, key=lambda x: x.start_ps), None):
        if stretch and (result is None or result.start_ps >= end_ps):
            parts, elapsed_ns = (
                [(x.statistics, x.chips) for x in stretch],
                (end_ps - stretch[0].start_ps) / PS_PER_NS,
            )
            yield combine_overlapping(parts, elapsed_ns) if len(parts) > 1 else parts[0][0]
            stretch = []
        if result is not None and not result.time_ps:
            yield result.statistics
        elif result is not None:
            stretch.append(result)
            end_ps = max(end_ps, result.start_ps + result.time_ps)
