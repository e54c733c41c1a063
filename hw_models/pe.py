"""The event loop of Phase 1: one SimPy process for each resident program.

A PE's matrix and vector units run their ops in order, so each is just the time at which it is next
free. A process spends an event only where time order matters: when it issues a transfer, and when it
competes with a neighbour for a unit. Processes due at the same instant run in order of rank.
"""

import math
from collections.abc import Iterator
from typing import Any

import simpy

from sim_engine.timing import Limit, Unit

from .dispatch import Program
from .gates import Alarm, Gates, Process
from .memory_system import HIT, MemorySystem
from .program_plan import ProgramPlan
from .servers import Route

_DMA, _LATENCY = int(Unit.DMA), int(Limit.LATENCY)
_BEHIND_A_MISS = int(Limit.HBM) + HIT


class Pe:
    def __init__(self, env: simpy.Environment, index: int, memory: MemorySystem, gates: Gates | None) -> None:
        self.env, self.index, self.memory, self.gates = env, index, memory, gates
        self.free_ps = [0.0, 0.0]  # of the matrix and vector units

    def run_slot(self, slot: int, rank: int, programs: Iterator[Program], dispatch_ps: float) -> Process:
        """Run programs one after another in one of the PE's places, for as long as there are any."""
        alarm, chip = Alarm(self.env, rank), self.memory.chip
        delay_ps, retire_ps = dispatch_ps, math.ceil(chip.pe.retire_cycles * chip.cycle_ps)
        for plan, row in programs:
            plan.pe[row], plan.slot[row], plan.begin_ps[row] = self.index, slot, self.env.now + delay_ps
            yield alarm.after(delay_ps)
            delay_ps = dispatch_ps + retire_ps
            finish = yield from self._run_program(plan, row, alarm)
            yield alarm.after(finish - self.env.now)

    def _run_program(self, plan: ProgramPlan, row: int, alarm: Alarm) -> Process:
        # This loop is most of Phase 1's host time, hence the local names.
        free, clocks, after, gates = self.free_ps, self.memory.servers.clocks, alarm.after, self.gates
        routes, cache = self.memory.routes(self.index), self.memory.cache_of(self.index)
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
            if gates is not None:
                index = plan.order[len(ends)]
                if plan.group.ops[index].is_sync:
                    issues.append(now)
                    ends.append((yield from self._synchronise(gates, plan, row, index, routes[cost], alarm)))
                    limits.append(Limit.SEMAPHORE)
                    next(tiles, None)
                    now = self.env.now
                    continue
                if gates.kernel.cooperative:
                    yield from gates.take_turn(plan, row, index, alarm)
                    now = self.env.now
            issues.append(now)
            line = None
            if cache is not None:
                tile = next(tiles)
                line = find(tile)
                if line is not None and kinds[cost].is_write:
                    line = None
            route = routes[cost] if line is None else hit_routes[cost]
            if route.bursts == 1:  # `Servers.serve`, without the cost of a call
                route.uses += 1
                end, limit = now, _LATENCY
                for server, service, kind in route.stops:
                    served = clocks[server]
                    clocks[server] = served = (served if served > now else now) + service
                    if served > end:
                        end, limit = served, kind
                if end - now <= route.latency_ps:
                    limit = _LATENCY
                end += route.latency_ps
            else:
                end, limit = yield from self._stream(route, alarm)
                now = self.env.now
            if line is not None:
                if route.bursts == 1 or tile in cache.lines:  # type: ignore[union-attr]
                    touch(tile)
                end, limit = (line[0], _BEHIND_A_MISS) if line[0] > end else (end, limit + HIT)
            elif cache is not None and route.cached:
                cache.insert(tile, (end, self.memory.fetched_bytes[cost], kinds[cost].buffer))
            ends.append(end)
            limits.append(limit)
        plan.end_ps[row], plan.issue_ps[row], plan.limit[row] = ends, issues, limits
        return max(ends, default=now)

    def _synchronise(
        self, gates: Gates, plan: ProgramPlan, row: int, index: int, route: Route, alarm: Alarm
    ) -> Process:
        """Returns when a signal arrives, or when a wait is over."""
        if plan.group.ops[index].name == "wait":
            yield from gates.wait(plan, row, index, max(route.latency_ps, 0) // 2 + 1, alarm)
            return self.env.now
        arrival_ps, _ = self.memory.servers.serve(route, self.env.now)
        gates.signal(plan, row, index, arrival_ps)
        return arrival_ps

    def _stream(self, route: Route, alarm: Alarm) -> Process:
        """A transfer longer than the DMA window: each burst waits for the one two before it."""
        in_flight = [self.env.now, self.env.now]
        for _ in range(route.bursts):
            if in_flight[0] > self.env.now:
                yield alarm.after(in_flight[0] - self.env.now)
            end, limit = self.memory.servers.serve(route, self.env.now)
            in_flight = [in_flight[1], end]
        return end, limit
