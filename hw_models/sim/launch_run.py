"""One launch in a simulation: compiled, started on the PEs, and read back as a timing."""

import math
from collections.abc import Iterator

import numpy as np
import simpy

from sim_engine.base.dtypes import DTYPES
from sim_engine.base.rounding import Array
from sim_engine.base.units import PS_PER_NS
from sim_engine.ir.dots import format_of
from sim_engine.ir.program import TracedKernel
from sim_engine.ir.timing import Clock, LaunchTiming, Placement, Unit

from ..compile.dispatch import FairShares, Program, places
from ..compile.op_costs import op_costs
from ..compile.program_plan import ProgramPlan
from ..compile.schedule import schedule_groups, shared_memory_of
from ..compile.throttling import clock_share
from ..compile.transfers import Transfers
from ..compile.warps import Warps
from ..hardware import Hardware
from .gates import Gates, Process
from .memory_system import MemorySystem
from .pe_loop import Slot
from .system import System


class LaunchRun:
    """Making it works out all that can be known for many programs at once, before the first event.

    `among_others` says that programs of other launches may compete for its PEs' units. `common_bytes` of
    each TCM are resident for them all; what else is resident for this launch, such as a mailbox, counts as its room.
    """

    memory: MemorySystem

    def __init__(
        self, kernel: TracedKernel, hardware: Hardware, among_others: bool = False, common_bytes: int = 0
    ) -> None:
        self.kernel, self.hardware, chip = kernel, hardware, hardware.chip
        schedules = schedule_groups(kernel, hardware)
        self.residency, self._shares = self._room_taken(
            [schedule.placement for schedule in schedules], common_bytes
        )
        self.transfers = Transfers(
            kernel, hardware, [x.eliminated for x in schedules], chip.pe.count * self.residency
        )
        resident = min(self.residency, math.ceil(math.prod(kernel.grid) / chip.pe.count))
        warps = Warps(chip, kernel.warps) if kernel.warps and chip.has_warps else None
        groups = list(zip(kernel.groups, schedules, self.transfers.groups))
        costs = [op_costs(*group, hardware, warps, resident) for group in groups]
        share = clock_share(kernel, schedules, costs, self.transfers, hardware)
        self.clock = Clock(
            share, *(float(chip.power.voltage(x * chip.clock_ghz, chip.clock_ghz)) for x in (share, 1))
        )
        cycle_ps = [x.cycle_ps / share for x in (hardware.matrix, hardware.vector, *hardware.engines)]
        cycle_ps.insert(Unit.DMA, 0.0)
        self.plans = [
            ProgramPlan(*group, own, cycle_ps, among_others or resident > 1)
            for group, own in zip(groups, costs)
        ]
        self.chips_reached = kernel.system_chips if self.transfers.has_shards or kernel.chips != (0,) else 1
        overhead_ns = chip.launch_overhead_ns * (not kernel.starts_early)
        overhead_ns += chip.system.launch_skew_ns * (len(kernel.chips) > 1)
        self.overhead_ps = float(math.ceil(overhead_ns * PS_PER_NS))
        self.gates: Gates | None = None
        self.among_others = among_others

    def _room_taken(self, placements: list[Placement], common_bytes: int) -> tuple[int, Array]:
        """How many programs a PE has room for, and each one's share of its TCM, registers and places."""
        chip, kernel = self.hardware.chip, self.kernel
        room_bytes = chip.tcm_bytes - kernel.resident_bytes
        warps = kernel.warps * chip.has_warps
        slots = (
            min(chip.pe.max_programs, max(chip.pe.max_warps // warps, 1)) if warps else chip.usual_programs
        )
        needs = [
            (max((x.tcm_bytes for x in placements), default=0), room_bytes),
            (
                max((x.register_bytes for x in placements), default=0),
                chip.thread_register_bytes if warps else chip.register_bytes,
            ),
            (1, slots),
        ]
        if compiled_bytes := shared_memory_of(kernel, chip)[1]:
            needs.append((compiled_bytes + chip.tcm_bytes - chip.program_tcm_bytes, chip.tcm_bytes))
        residency = max(
            min(kernel.programs_per_pe or slots, *(room // need for need, room in needs if need)), 1
        )
        if kernel.cooperative:  # the tracer let one program on each PE take turns
            residency = 1
        shares = [need / room if need and room else 0.0 for need, room in needs]
        taken = np.minimum([max([shares[0], *shares[3:]]), *shares[1:3]], 1 / residency)
        if own_bytes := kernel.resident_bytes - common_bytes:
            sharers = min(residency, math.ceil(math.prod(kernel.grid) / chip.pe.count))
            taken[0] = (taken[0] * room_bytes + own_bytes / sharers) / (room_bytes + own_bytes)
        return residency, taken

    def slots(self, system: System) -> Iterator[tuple[Slot, Iterator[Program]]]:
        """Each place for a resident program, and the queue that it draws from."""
        kernel, env = self.kernel, system.env
        if kernel.synchronises:
            self.gates = Gates(env, kernel, math.ceil(self.hardware.memory.request_ns * PS_PER_NS))
        for pe, number, programs in places(
            kernel, self.plans, self.hardware.noc, self.residency, self.among_others
        ):
            yield Slot(system, pe, number, self.memory, self.gates), programs

    def run_alone(self, system: System) -> float:
        """Fill in the plans' times, and return when the last program ends."""
        processes = [system.env.process(slot.run(programs)) for slot, programs in self.slots(system)]
        system.env.run()
        # SimPy returns quietly when every process waits.
        if self.gates is not None and any(process.is_alive for process in processes):
            raise self.gates.deadlock(
                {p for plan in self.plans for p in plan.group.programs[plan.pe >= 0].tolist()}
            )
        return float(system.env.now)

    def run_among_others(self, system: System, ready: simpy.Event) -> Process:
        """Its programs start when it is `ready`, where there is room. A slot keeps that while there are programs for it."""
        env, left, done = system.env, self.kernel.program_count, system.env.event()
        fair = FairShares(self.kernel, self.hardware.chip.pe.count, self.residency)

        def counted(programs: Iterator[Program]) -> Iterator[Program]:
            nonlocal left
            for program in programs:
                yield program
                left -= 1
                if not left:
                    done.succeed()

        def occupy(slot: Slot, programs: Iterator[Program], request: simpy.Event) -> Process:
            yield request
            yield ready
            yield from slot.run(counted(fair.take(slot.pe, programs)))
            system.room_of(slot.pe).give_back(self._shares)

        requests = []
        for slot, programs in self.slots(system):
            requests.append((system.room_of(slot.pe), system.room_of(slot.pe).take(self._shares)))
            env.process(occupy(slot, programs, requests[-1][1]))
        yield done
        for room, request in requests:
            if not request.triggered:
                room.withdraw(request)

    def timing(self, zero_ps: float, end_ps: float) -> LaunchTiming:
        hardware, kernel, memory, plans = self.hardware, self.kernel, self.memory, self.plans
        chip, chips = hardware.chip, len(kernel.chips)
        dots = [op for group in kernel.groups for op in group.ops if op.name == "dot" and op.attrs]
        uses_tf32 = any("tf32" in op.attrs or "split" in op.attrs for op in dots)
        dram_bytes = np.array(memory.fetched_bytes) * hardware.memory.is_dram
        return LaunchTiming(
            groups=[plan.timing(self.transfers.nbytes, dram_bytes, zero_ps) for plan in plans],
            duration_ps=end_ps - zero_ps,
            overhead_ps=self.overhead_ps,
            pe_count=chip.pe.count * chips,
            pes_per_chip=chip.pe.count,
            residency=self.residency,
            tcm_slot_bytes=max((plan.placement.tcm_bytes for plan in plans), default=0),
            register_slot_bytes=max(map(_register_span, plans), default=0),
            matrix_flops_per_ns={
                name: self.clock.share
                * chips
                * chip.matrix_flops_per_ns("tf32" if uses_tf32 and name == "f32" else name)
                for name in (*DTYPES, *map(format_of, dots))
            },
            hbm_bytes_per_ns=chips * memory.bytes_per_ns,
            units=hardware.unit_labels,
            limits=memory.servers.limits,
            parts=memory.servers.uses(memory.take_routes(), end_ps - zero_ps),
            vector_share=chip.matrix.stall_share,
            among_others=self.among_others,
            clock=self.clock,
        )


def _register_span(plan: ProgramPlan) -> int:
    """The addresses that a program's registers take in the log, gaps and spills included."""
    placement, ops = plan.placement, plan.group.ops
    return max(
        (int(placement.addresses[i]) + ops[i].nbytes for i in np.flatnonzero(placement.in_registers)),
        default=0,
    )
