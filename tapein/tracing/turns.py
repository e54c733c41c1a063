"""Tracing programs that steer by each other's writes: locks, work queues and flags.

Each runs as a greenlet. Those resident together take turns at every atomic and volatile load. The order
in which they reached a cell is recorded, and Phase 1 keeps to it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from greenlet import getcurrent, greenlet

from sim_engine.errors import DeadlockError
from sim_engine.program import Group, format_program
from sim_engine.progress import report_progress

from .graph import Node
from .lowering import lower
from .tracer import MOST_OPS, LaunchContext, Tracer
from .waiting import GRACE_ITERATIONS

_LISTED = 4


@dataclass
class _Resident:
    tracer: Tracer
    thread: greenlet
    may_go: Callable[[], bool] | None = None
    waits_at: str = ""
    forced: int = 0  # iterations that it was made to run while everyone waited


def trace_in_turns(
    launch: LaunchContext, program_count: int, resident_count: int, run: Callable[[Tracer], None]
) -> list[Group]:
    scheduler = getcurrent()
    launch.take_turn = lambda may_go, waits_at: scheduler.switch(may_go, waits_at)
    tracers: list[Tracer] = []
    residents: deque[_Resident] = deque()
    blocked = steps = 0
    while residents or len(tracers) < program_count:
        while len(residents) < resident_count and len(tracers) < program_count:
            report_progress(f"tracing {launch.name}", len(tracers), program_count)
            tracers.append(Tracer(launch, np.array([len(tracers)])))
            residents.append(_Resident(tracers[-1], greenlet(partial(run, tracers[-1]))))
        resident = residents.popleft()
        if resident.may_go is not None and not resident.may_go():
            blocked += 1
            everyone_waits = blocked > len(residents)
            if everyone_waits and all(r.forced >= GRACE_ITERATIONS for r in (resident, *residents)):
                raise _deadlock(launch, [resident, *residents], program_count - len(tracers))
            if not everyone_waits or resident.forced >= GRACE_ITERATIONS:
                residents.append(resident)
                continue
            resident.forced += 1
        elif resident.may_go is not None:
            resident.forced = 0
        blocked = 0
        paused = resident.thread.switch()
        if not resident.thread.dead:
            resident.may_go, resident.waits_at = paused
            residents.append(resident)
        elif (steps := steps + resident.tracer.size()[1]) > MOST_OPS:
            resident.tracer.refuse_size(f"more than {MOST_OPS:,} ops")
    return _ordered_groups(launch, tracers)


def _deadlock(launch: LaunchContext, residents: list[_Resident], unstarted: int) -> DeadlockError:
    residents.sort(key=lambda resident: resident.tracer.programs[0])
    lines = [
        f"  program {format_program(launch.grid, resident.tracer.programs[0])} waits at {resident.waits_at}"
        for resident in residents[:_LISTED]
    ]
    if len(residents) > _LISTED:
        lines.append(f"  and {len(residents) - _LISTED} more")
    if unstarted:
        lines.append(
            f"{unstarted} more programs cannot start until one of these ends. "
            f"Programs that wait for each other must all be resident: launch at most {len(residents)} (pe.count)."
        )
    site = residents[0].tracer.site()
    return DeadlockError(f"kernel '{launch.name}' waits for ever:\n" + "\n".join(lines), site.file, site.line)


def _ordered_groups(launch: LaunchContext, tracers: list[Tracer]) -> list[Group]:
    evaluate = launch.evaluate
    groups = []
    places: dict[Node, tuple[int, int]] = {}
    for program, tracer in enumerate(tracers):
        ops, indices = lower(tracer.nodes, evaluate)
        groups.append(Group(tracer.programs, ops))
        places |= {node: (program, index) for node, index in indices.items() if ops[index].access}
    for buffer, accesses in evaluate.accesses.items():
        if buffer not in evaluate.consulted or not evaluate.writes.get(buffer):
            continue
        item = min(node.dtype.itemsize for node in accesses)
        latest: dict[int, tuple[int, int]] = {}
        for node in accesses:
            program, index = places[node]
            elements, active = node.access.lanes(1)
            width = node.dtype.itemsize // item
            cells = (elements[active][:, None] * width + np.arange(width)).ravel().tolist()
            op = groups[program].ops[index]
            op.after = tuple(
                sorted({latest[cell] for cell in cells if cell in latest and latest[cell][0] != program})
            )
            op.attrs = {**op.attrs, "shared": True}
            latest |= dict.fromkeys(cells, (program, index))
    return groups
