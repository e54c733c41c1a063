"""The event loop of Phase 1: one SimPy process for each resident program.

A PE's matrix and vector units run their ops in order, so each is just the time at which it is next
free. A process spends an event only where time order matters: when it issues a transfer, and when it
competes with a neighbour for a unit. Processes due at the same instant run in order of rank.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import simpy

from sim_engine.timing import Limit, Unit

from .memory_system import HIT, MemorySystem, Route
from .program_plan import ProgramPlan

Process = Generator[simpy.Event, Any, Any]
Program = tuple[ProgramPlan, int]  # and its row in the plan's group

_DMA = int(Unit.DMA)
_BEHIND_A_MISS = int(Limit.HBM) + HIT


class Alarm(simpy.Event):
    """A timeout that one process uses again and again, and that breaks ties by the process's rank."""

    def __init__(self, env: simpy.Environment, rank: int) -> None:
        super().__init__(env)
        self._ok, self._value, self.rank = True, None, rank

    def after(self, delay: float) -> "Alarm":
        self.callbacks = []
        self.env.schedule(self, self.rank, delay)  # type: ignore[arg-type]
        return self


class Turns:
    """Holds a transfer back until those of other programs that the tracer saw before it have been issued."""

    def __init__(self, env: simpy.Environment, gap_ps: float) -> None:
        self.env, self.gap_ps = env, gap_ps
        self._issued: dict[tuple[int, int], simpy.Event] = {}

    def issued(self, program: int, op: int) -> simpy.Event:
        if (program, op) not in self._issued:
            self._issued[program, op] = self.env.event()
        return self._issued[program, op]

    def take(self, plan: ProgramPlan, row: int, op: int, alarm: Alarm) -> Process:
        earliest = self.env.now
        for earlier in plan.group.ops[op].after:
            earliest = max(earliest, (yield self.issued(*earlier)) + self.gap_ps)
        if earliest > self.env.now:
            yield alarm.after(earliest - self.env.now)
        self.issued(int(plan.group.programs[row]), op).succeed(self.env.now)


class Pe:
    def __init__(self, env: simpy.Environment, index: int, memory: MemorySystem, turns: Turns | None) -> None:
        self.env, self.index, self.memory, self.turns = env, index, memory, turns
        self.free_ps = [0.0, 0.0]  # of the matrix and vector units

    def run_slot(
        self, slot: int, rank: int, next_program: Callable[[], Program | None], dispatch_ps: float
    ) -> Process:
        """Run programs one after another in one of the PE's places, for as long as there are any."""
        alarm = Alarm(self.env, rank)
        while (program := next_program()) is not None:
            plan, row = program
            plan.pe[row], plan.slot[row], plan.begin_ps[row] = self.index, slot, self.env.now + dispatch_ps
            yield alarm.after(dispatch_ps)
            finish = yield from self._run_program(plan, row, alarm)
            yield alarm.after(finish - self.env.now)

    def _run_program(self, plan: ProgramPlan, row: int, alarm: Alarm) -> Process:
        # This loop is most of Phase 1's host time, hence the local names.
        free, serve, after, turns = self.free_ps, self.memory.serve, alarm.after, self.turns
        routes, cache = self.memory.routes(self.index), self.memory.cache
        tiles: Iterator[int] = iter(plan.tiles[row].tolist())
        if cache is not None:
            hit_routes, find, touch = (
                self.memory.routes(self.index, True),
                cache.lines.get,
                cache.lines.move_to_end,
            )
            kinds = self.memory.transfers.kinds
        # Alone on a PE, a program queues its compute ops from the start. With neighbours, it queues each
        # as it reaches it.
        earliest = now = self.env.now
        shared = plan.shared
        ends: list[float] = []
        issues: list[float] = []
        limits: list[int] = []
        cost: Any
        for unit, waits, holds_up, cost in plan.steps(row):
            ready = now if shared else earliest
            for earlier in waits:
                if ends[earlier] > ready:
                    ready = ends[earlier]
            if holds_up and ready > now:
                yield after(ready - now)
                now = ready
            if unit != _DMA:
                free[unit] = end = (ready if ready > free[unit] else free[unit]) + cost
                ends.append(end)
                continue
            if turns is not None:
                yield from turns.take(plan, row, plan.order[len(ends)], alarm)
                now = self.env.now
            issues.append(now)
            line = None
            if cache is not None:
                tile = next(tiles)
                line = find(tile)
                if line is not None and kinds[cost].is_write:
                    line = None
            route = routes[cost] if line is None else hit_routes[cost]
            if route.bursts == 1:
                end, limit = serve(route, now)
            else:
                end, limit = yield from self._stream(route, alarm)
                now = self.env.now
            if line is not None:
                if route.bursts == 1 or tile in cache.lines:  # type: ignore[union-attr]
                    touch(tile)
                end, limit = (line[0], _BEHIND_A_MISS) if line[0] > end else (end, limit + HIT)
            elif cache is not None:
                cache.insert(tile, (end, self.memory.fetched_bytes[cost], kinds[cost].buffer))
            ends.append(end)
            limits.append(limit)
        plan.end_ps[row], plan.issue_ps[row], plan.limit[row] = ends, issues, limits
        return max(ends, default=now)

    def _stream(self, route: Route, alarm: Alarm) -> Process:
        """A transfer longer than the DMA window: each burst waits for the one two before it."""
        in_flight = [self.env.now, self.env.now]
        for _ in range(route.bursts):
            if in_flight[0] > self.env.now:
                yield alarm.after(in_flight[0] - self.env.now)
            end, limit = self.memory.serve(route, self.env.now)
            in_flight = [in_flight[1], end]
        return end, limit
