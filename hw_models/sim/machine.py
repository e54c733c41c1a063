"""A whole chip, or several alike: it times launches, alone or together."""

from collections.abc import Collection, Sequence
from functools import cache, cached_property

import simpy

from sim_engine.base.collector import collector_paused
from sim_engine.ir.hazards import written_buffers
from sim_engine.ir.program import TracedKernel
from sim_engine.ir.tensors import Buffer
from sim_engine.ir.timing import KnownTimings, LaunchTiming
from sim_engine.log.timeline import Task

from ..chip import Chip
from ..hardware import Hardware
from .gates import Process
from .launch_run import LaunchRun
from .lru_cache import DIRTY, LruCache
from .memory_system import MemorySystem
from .noc_paths import NocPaths
from .system import System, Warm

TIMING_MODEL_VERSION = 3
"""Raised whenever the same kernel on the same chip would get a different time."""


class ChipMachine:
    def __init__(self, chip: Chip) -> None:
        self.chip, self.hardware = chip, Hardware(chip)
        self.memory_at = cache(self.hardware.memory_at)
        self._warm: Warm = {}

    @cached_property
    def _paths(self) -> NocPaths:
        return NocPaths(self.hardware)

    def flush_cache(self) -> None:
        self._warm = {}

    def time_launch(self, kernel: TracedKernel, trial: bool = False) -> LaunchTiming:
        timing, system = self._run(kernel)
        if not trial:
            self._warm = system.warm_after(self._dirtied(kernel))
        return timing

    def time_again(self, kernel: TracedKernel, known: KnownTimings) -> LaunchTiming:
        """Of what ran before, a launch feels only which of its buffers are warm, or dirty."""
        if not self.hardware.memory.is_hashed:  # then its addresses matter too
            return self.time_launch(kernel)
        caches = {
            (chip, level.name): LruCache(level.spec.size_mib * 2**20, self._warm.get((chip, level.name)))
            for chip in kernel.chips
            for level in self.hardware.caches
            if not level.pes
        }
        key = kernel.resident_bytes, *(lru.state(x) for lru in caches.values() for x in known.buffers)
        if key in known.outcomes:
            timing, effects = known.outcomes[key]
            for lru, effect in zip(caches.values(), effects):
                lru.repeat(effect, known.buffers)
            self._warm = {
                **self._warm,
                **{place: lru.warm_buffers(self._dirtied(kernel)) for place, lru in caches.items()},
            }
            return timing
        timing, system = self._run(kernel)
        effects = [lru.effect(known.buffers) for chip in kernel.chips for lru in system.port_caches(chip)]
        known.outcomes[key], self._warm = (timing, effects), system.warm_after(self._dirtied(kernel))
        return timing

    @collector_paused()
    def _run(self, kernel: TracedKernel) -> tuple[LaunchTiming, System]:
        run = LaunchRun(kernel, self.hardware)
        system = System(self.hardware, run.chips_reached, self._warm, run.overhead_ps)
        caches = [lru for chip in kernel.chips for lru in system.port_caches(chip)]
        dirty = {x for x in self._dirtied(kernel) if any(lru.state(x) == DIRTY for lru in caches)}
        run.memory = MemorySystem(system.servers, self._paths, run.transfers, self._is_even(run), dirty)
        for lru in caches:
            for buffer in filter(lru.is_warm, run.memory.buffers_read):
                lru.open(buffer, run.memory.tiles_of(buffer))
        return run.timing(0.0, self.simulate(run, system)), system

    def _dirtied(self, kernel: TracedKernel) -> Collection[Buffer]:
        return written_buffers(kernel) if self.chip.cache.write_back else ()

    def simulate(self, run: LaunchRun, system: System) -> float:
        return run.run_alone(system)

    def _is_even(self, run: LaunchRun) -> bool:
        return self.hardware.memory.is_hashed and run.transfers.stays_home

    @collector_paused()
    def time_together(self, tasks: Sequence[Task]) -> list[tuple[float, LaunchTiming]]:
        """Each starts when those before it have ended. A cache holds for it what it found there when alone."""
        common_bytes = min(task.kernel.resident_bytes for task in tasks if task.contends)
        runs = {
            i: LaunchRun(task.kernel, self.hardware, True, common_bytes)
            for i, task in enumerate(tasks)
            if task.contends
        }
        system = System(self.hardware, max(run.chips_reached for run in runs.values()), {})
        all_even, env = all(map(self._is_even, runs.values())), system.env
        placed = [(0.0, task.alone) for task in tasks]

        def perform(position: int, task: Task, earlier: list[simpy.Process]) -> Process:
            yield env.all_of(earlier)
            start_ps, run = float(env.now), runs.pop(position, None)
            if run is None:
                yield env.timeout(task.duration_ps)
            else:
                # A launch that spans chips holds its room while they line up, and so precedes one that starts with it.
                ready = env.timeout(run.overhead_ps)
                if len(task.kernel.chips) == 1:
                    yield ready
                dirty = _kept_from_dram(task, self._dirtied(task.kernel), True)
                run.memory = MemorySystem(system.servers, self._paths, run.transfers, all_even, dirty)
                for buffer in _kept_from_dram(task, run.memory.buffers_read, False):
                    for lru in (lru for chip in task.kernel.chips for lru in system.port_caches(chip)[-1:]):
                        for name, nbytes in run.memory.tiles_of(buffer).items():
                            lru.insert(name, (0.0, nbytes, buffer))
                yield from run.run_among_others(system, ready)
            placed[position] = start_ps, task.alone if run is None else run.timing(start_ps, float(env.now))

        processes: list[simpy.Process] = []
        for position, task in enumerate(tasks):
            processes.append(env.process(perform(position, task, [processes[i] for i in task.after])))
        env.run()
        assert not any(process.is_alive for process in processes), (
            "launches that ran alone cannot wait for ever together"
        )
        return placed


def _kept_from_dram(task: Task, buffers: Collection[Buffer], is_write: bool) -> list[Buffer]:
    fetched = {
        op.access.tensor.buffer
        for group, timing in zip(task.kernel.groups, task.alone.groups)
        for op, reaches_dram in zip(group.ops, timing.hbm_bytes.max(axis=0).tolist())
        if reaches_dram and op.access and op.writes_memory == is_write
    }
    return [buffer for buffer in buffers if buffer not in fetched]
