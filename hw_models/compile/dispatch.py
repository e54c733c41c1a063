"""Handing programs to PEs: in order, to whichever has room, or each to its own if the launch is pinned."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from sim_engine.base.progress import report_progress
from sim_engine.base.rounding import Array
from sim_engine.ir.program import TracedKernel

from ..parts.noc import Noc
from .program_plan import ProgramPlan

Program = tuple[ProgramPlan, int]  # and its row in the plan's group
_PROGRESS_OPS = 50_000


def places(
    kernel: TracedKernel, plans: list[ProgramPlan], noc: Noc, residency: int, among_others: bool = False
) -> Iterator[tuple[int, int, Iterator[Program]]]:
    """Each place for a resident program: its PE, its slot there, and the queue that it draws from.

    Every PE gets a program before any gets its second. `among_others`, any PE may be the one that has room.
    """
    if not plans:
        return
    order = np.argsort(np.concatenate([plan.group.programs for plan in plans]), kind="stable")
    owners = np.repeat(np.arange(len(plans)), [len(plan.group) for plan in plans])[order]
    rows = np.concatenate([np.arange(len(plan.group)) for plan in plans])[order]
    per_chip, pe_count = math.prod(kernel.grid), noc.chip.pe.count
    places = (
        max(per_chip, pe_count) if among_others and not (kernel.pinned or kernel.cooperative) else per_chip
    )
    used = min(pe_count, places)
    # Among others, it prefers the PEs that it would have had alone.
    pes = [*dict.fromkeys([*(() if kernel.pinned else noc.pes_for(per_chip)), *range(used)])]
    # A GPU's dispatcher is greedy, and programs that wait for each other need every place.
    is_greedy = noc.chip.has_warps or among_others or kernel.pinned
    evens_out = 1 < residency < per_chip / pe_count and not (is_greedy or kernel.synchronises)
    for position, chip in enumerate(kernel.chips):
        first, stop = position * per_chip, (position + 1) * per_chip
        parts = (
            [slice(first + pe, stop, used) for pe in range(used)] if kernel.pinned else [slice(first, stop)]
        )
        queues = [_queue(kernel, plans, owners[part], rows[part], part.start == 0) for part in parts]
        last_wave = LastWave(per_chip, pe_count, residency) if evens_out else None
        for rank in range(min(used * residency, places)):
            slot, at = divmod(rank, used)
            queue = queues[at % len(queues)]
            yield chip * pe_count + pes[at], slot, last_wave.take(at, queue) if last_wave else queue


class LastWave:
    """A PE's places often come free together, and it would take several of the last programs while others have none.

    So a PE that has had its share takes one of those only when it has nothing else to run.
    """

    def __init__(self, programs: int, pe_count: int, residency: int) -> None:
        self._left, self._share = programs, math.ceil(programs / pe_count)
        self._taken, self._open = [0] * pe_count, [residency] * pe_count

    def take(self, pe: int, queue: Iterator[Program]) -> Iterator[Program]:
        taken = self._taken
        for program in queue:
            self._left -= 1
            taken[pe] += 1
            yield program
            if self._left < len(taken) and taken[pe] >= self._share and self._open[pe] > 1:
                self._open[pe] -= 1
                return


class FairShares:
    """For a launch of one wave whose slots open at different times. Alone, it would be dealt out evenly.

    A PE takes more than its share only of the programs that the other PEs at work will not come for.
    """

    def __init__(self, kernel: TracedKernel, pe_count: int, residency: int) -> None:
        per_chip, self._pe_count = math.prod(kernel.grid), pe_count
        self._share = math.ceil(per_chip / pe_count) if per_chip <= pe_count * residency else 0
        self._taken: Counter[int] = Counter()
        self._unclaimed = dict.fromkeys(kernel.chips, per_chip)

    def take(self, pe: int, queue: Iterator[Program]) -> Iterator[Program]:
        chip = pe // self._pe_count
        if not self._taken[pe]:
            self._unclaimed[chip] -= self._share
        while (self._taken[pe] < self._share or self._unclaimed[chip] > 0) and (program := next(queue, None)):
            self._unclaimed[chip] -= self._taken[pe] >= self._share
            self._taken[pe] += 1
            yield program


def _queue(
    kernel: TracedKernel, plans: list[ProgramPlan], owners: Array, rows: Array, reports: bool
) -> Iterator[Program]:
    stride = max(1, _PROGRESS_OPS * len(rows) // max(kernel.op_count, 1))
    for first in range(0, len(rows), stride):
        if reports:
            report_progress(f"timing {kernel.name}", first, len(rows))
        chosen = slice(first, first + stride)
        yield from zip([plans[owner] for owner in owners[chosen].tolist()], rows[chosen].tolist())
