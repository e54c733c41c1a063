"""A group's schedule and costs, in the form that the event loop reads, and the times that it writes."""

import math
import struct
from collections.abc import Callable, Sequence

import numpy as np

from sim_engine.base.rounding import Array
from sim_engine.ir.access import unique_rows
from sim_engine.ir.program import Group
from sim_engine.ir.timing import GroupTiming, Unit

from .op_costs import OpCosts
from .schedule import Schedule
from .transfers import GroupTransfers

Step = tuple[int, tuple[int, ...], bool, float]
"""An op as it is issued: its unit, the earlier steps that it waits for, whether it holds up the steps
behind it while it waits, and its picoseconds or, for a transfer, its kind."""

HIT = 128
"""Added to a transfer's limit when a cache spared it main memory."""
_DMA = int(Unit.DMA)
# Durations round up to whole picoseconds, but not for the sake of a rounding error.
_SLACK_PS = 1e-6


class ProgramPlan:
    def __init__(
        self,
        group: Group,
        schedule: Schedule,
        transfers: GroupTransfers,
        costs: OpCosts,
        cycle_ps: list[float],
        shared: bool,
    ) -> None:
        """`cycle_ps` is by unit. `shared` says that several programs are resident on a PE, and compete for its units."""
        self.group, self.order, self.placement = group, schedule.order, schedule.placement
        self.shared, self._transfers = shared, transfers
        self._units: list[int] = self.placement.units.tolist()
        self._cycle_ps, self._costs = cycle_ps, costs
        self.position = {op: position for position, op in enumerate(self.order)}
        self.transfer_ops = [op for op in self.order if self._units[op] == _DMA]
        self._steps = [self._step(op) for op in self.order]
        # Programs differ only in a few ragged ops, so they share lists of steps.
        self._ragged = [op for op, cost in enumerate(self._costs) if not isinstance(cost, int)]
        self._variants, variant_of = unique_rows([np.asarray(self._costs[op]) for op in self._ragged])
        self._variant_of: list[int] = np.broadcast_to(variant_of, len(group)).tolist()
        self._variant_steps: dict[int, list[Step]] = {}
        count = len(group)
        self.tiles = np.empty((count, len(transfers.tiles)), np.int64)
        for column, op in enumerate(self.transfer_ops if transfers.tiles else ()):
            self.tiles[:, column] = transfers.tiles[op]
        # Written by the event loop, in order of issue.
        self.pe, self.slot, self.begin_ps = (
            np.full(count, -1, np.int32),
            np.zeros(count, np.uint8),
            np.zeros(count),
        )
        self.end_ps = np.empty((count, len(self.order)))
        self.issue_ps = np.empty((count, len(self.transfer_ops)))
        self.limit = np.empty((count, len(self.transfer_ops)), np.uint8)
        self._ends, self._issues, self._limits = (
            _row_writer(x) for x in (self.end_ps, self.issue_ps, self.limit)
        )

    def record(self, row: int, ends: list[float], issues: list[float], limits: list[int]) -> None:
        """A program's times and limits."""
        self._ends(row, ends)
        self._issues(row, issues)
        self._limits(row, limits)

    def _step(self, op: int) -> Step:
        unit, waits, cost = self._units[op], self.placement.waits_for[op], self._costs[op]
        # Claiming a unit for an op that still waits on the other unit would idle it for the neighbours.
        holds_up = unit == _DMA or (self.shared and any(self._units[other] != _DMA for other in waits))
        positions = tuple(self.position[other] for other in waits)
        return unit, positions, holds_up, self._priced(unit, cost if isinstance(cost, int) else 0)

    def _priced(self, unit: int, cost: int) -> float:
        return cost if unit == _DMA else float(math.ceil(cost * self._cycle_ps[unit] - _SLACK_PS))

    def steps(self, row: int) -> list[Step]:
        variant = self._variant_of[row]
        if variant not in self._variant_steps:
            steps = self._variant_steps[variant] = self._steps.copy()
            for op, cost in zip(self._ragged, self._variants[variant]):
                step = steps[self.position[op]]
                steps[self.position[op]] = step[0], step[1], step[2], self._priced(step[0], cost)
        return self._variant_steps[variant]

    def timing(self, nbytes: Array, dram_bytes: Array, zero_ps: float) -> GroupTiming:
        """The recorded times from `zero_ps`, back in program order. The bytes are those of each kind of transfer."""
        for times_ps in (self.end_ps, self.issue_ps, self.begin_ps) if zero_ps else ():
            times_ps -= zero_ps
        shape = self.end_ps.shape
        end_ps = self.end_ps.take([self.position[op] for op in range(shape[1])], axis=1)
        del self.end_ps, self._ends, self.tiles
        work = np.empty(shape, np.uint32)
        work[:] = [cost if isinstance(cost, int) else 0 for cost in self._costs]
        for op in self._ragged:
            work[:, op] = self._costs[op]
        start_ps = work * np.array(self._cycle_ps)[self.placement.units]
        start_ps -= _SLACK_PS
        np.subtract(end_ps, np.ceil(start_ps, out=start_ps), out=start_ps)
        limit, hbm_bytes, moved = np.zeros(shape, np.uint8), np.zeros(shape, np.uint32), self.transfer_ops
        kinds = work.take(moved, axis=1)
        start_ps[:, moved] = self.issue_ps
        limit[:, moved] = self.limit & (HIT - 1)
        hbm_bytes[:, moved] = np.rint(dram_bytes).astype(np.uint32)[kinds] * (self.limit < HIT)
        work[:, moved] = nbytes.astype(np.uint32)[kinds]
        return GroupTiming(
            self.placement, self.pe, self.slot, self.begin_ps, start_ps, end_ps, work, hbm_bytes, limit
        )


def _row_writer(table: Array) -> Callable[[int, Sequence[float]], None]:
    """NumPy takes several times as long as `struct` to read a list."""
    layout, memory = struct.Struct(f"{table.shape[1]}{table.dtype.char}"), table.data
    pack_into, row_bytes = layout.pack_into, layout.size
    return lambda row, values: pack_into(memory, row * row_bytes, *values)
