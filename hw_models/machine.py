"""A whole chip: it schedules a traced kernel, hands its programs to the PEs and runs the simulation."""

import math
from collections.abc import Iterator

import numpy as np
import simpy

from sim_engine.dtypes import DTYPES, F32
from sim_engine.errors import DeadlockError
from sim_engine.program import TracedKernel
from sim_engine.progress import report_progress
from sim_engine.tensors import Buffer
from sim_engine.timing import LaunchTiming
from sim_engine.units import PS_PER_NS

from .chip import Chip
from .dma import Transfers
from .hbm import Dram
from .matrix_unit import MatrixUnit
from .memory_system import MemorySystem
from .noc import network_of
from .pe import Pe, Program, Turns
from .program_plan import ProgramPlan
from .schedule import Schedule, schedule_group
from .shared_cache import SharedCache
from .vector_unit import VectorUnit

TIMING_MODEL_VERSION = 1
"""Raised whenever the same kernel on the same chip would get a different time."""

_PROGRESS_OPS = 50_000


class ChipMachine:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.matrix, self.vector, self.dram = MatrixUnit(chip), VectorUnit(chip), Dram(chip.hbm)
        self._warm: dict[Buffer, float] = {}

    @property
    def hbm_capacity_bytes(self) -> int:
        return int(self.chip.hbm.capacity_gib * 2**30)

    def time_launch(self, kernel: TracedKernel, trial: bool = False) -> LaunchTiming:
        chip = self.chip
        schedules = [schedule_group(group, kernel, chip) for group in kernel.groups]
        residency = self._residency(kernel, schedules)
        plans, memory = self.prepare(kernel, schedules, residency)
        overhead_ps = float(math.ceil(chip.launch_overhead_ns * PS_PER_NS))
        duration_ps = self.simulate(kernel, plans, memory, residency, overhead_ps)
        if memory.cache is not None and not trial:
            self._warm = memory.cache.warm_buffers()
        uses_tf32 = any(op.attrs.get("tf32") for group in kernel.groups for op in group.ops)
        return LaunchTiming(
            groups=[plan.timing(memory) for plan in plans],
            duration_ps=duration_ps,
            overhead_ps=overhead_ps,
            pe_count=chip.pe.count,
            residency=residency,
            tcm_slot_bytes=max((plan.placement.tcm_bytes for plan in plans), default=0),
            register_slot_bytes=max(map(_register_span, plans), default=0),
            matrix_flops_per_ns={
                name: chip.matrix_flops_per_ns(dtype.itemsize, uses_tf32 and dtype is F32)
                for name, dtype in DTYPES.items()
            },
            hbm_bytes_per_ns=chip.hbm.sustained_bytes_per_ns,
            link_names=memory.network.link_names,
            **memory.counters(),  # type: ignore[arg-type]
        )

    def _residency(self, kernel: TracedKernel, schedules: list[Schedule]) -> int:
        """How many programs a PE has room for."""
        if kernel.cooperative:  # the tracer let one program on each PE take turns
            return 1
        limits = [self.chip.pe.max_programs, kernel.programs_per_pe or self.chip.pe.max_programs]
        for placement in (schedule.placement for schedule in schedules):
            if placement.tcm_bytes:
                limits.append(self.chip.tcm_bytes // placement.tcm_bytes)
            if placement.register_bytes:
                limits.append(self.chip.register_bytes // placement.register_bytes)
        return min(limits)

    def prepare(
        self, kernel: TracedKernel, schedules: list[Schedule], residency: int
    ) -> tuple[list[ProgramPlan], MemorySystem]:
        """All that can be worked out for many programs at once, before the first event."""
        chip = self.chip
        transfers = Transfers(kernel, chip, self.dram)
        cache = SharedCache(chip.cache.size_mib * 2**20, self._warm) if chip.cache.size_mib else None
        if cache is not None:
            cache.prepare(transfers)
        shared = residency > 1 and kernel.program_count > chip.pe.count
        plans = [
            ProgramPlan(group, schedule, found, self.matrix, self.vector, shared)
            for group, schedule, found in zip(kernel.groups, schedules, transfers.groups)
        ]
        return plans, MemorySystem(chip, network_of(chip), self.dram, cache, transfers)

    def simulate(
        self,
        kernel: TracedKernel,
        plans: list[ProgramPlan],
        memory: MemorySystem,
        residency: int,
        start_ps: float,
    ) -> float:
        """Fill in the plans' times, and return when the last program ends."""
        env = simpy.Environment(start_ps)
        turns = Turns(env, math.ceil(self.dram.request_ns * PS_PER_NS)) if kernel.cooperative else None
        count = kernel.program_count
        pes = [Pe(env, index, memory, turns) for index in range(min(self.chip.pe.count, count))]
        waiting = in_launch_order(kernel, plans)
        dispatch_ps = float(math.ceil(self.chip.pe.dispatch_cycles * self.chip.cycle_ps))
        # Every PE gets a program before any gets its second. Ranks 0 and 1 are SimPy's own.
        slots = [
            env.process(
                pes[rank % len(pes)].run_slot(
                    rank // len(pes), rank + 2, lambda: next(waiting, None), dispatch_ps
                )
            )
            for rank in range(min(len(pes) * residency, count))
        ]
        env.run()
        # SimPy returns quietly when every process waits.
        stuck = sum(slot.is_alive for slot in slots)
        if stuck:
            raise DeadlockError(
                f"kernel '{kernel.name}': {stuck} resident programs wait for each other for ever."
            )
        return float(env.now)


def in_launch_order(kernel: TracedKernel, plans: list[ProgramPlan]) -> Iterator[Program]:
    if not plans:
        return
    programs = np.concatenate([plan.group.programs for plan in plans])
    owners = np.repeat(np.arange(len(plans)), [len(plan.group) for plan in plans])
    rows = np.concatenate([np.arange(len(plan.group)) for plan in plans])
    order = np.argsort(programs, kind="stable")
    stride = max(1, _PROGRESS_OPS * len(order) // max(kernel.op_count, 1))
    for first in range(0, len(order), stride):
        report_progress(f"timing {kernel.name}", first, len(order))
        chosen = order[first : first + stride]
        yield from zip([plans[owner] for owner in owners[chosen].tolist()], rows[chosen].tolist())


def _register_span(plan: ProgramPlan) -> int:
    """The addresses that a program's registers take in the log, gaps and spills included."""
    placement, ops = plan.placement, plan.group.ops
    return max(
        (int(placement.addresses[i]) + ops[i].nbytes for i in np.flatnonzero(placement.in_registers)),
        default=0,
    )
