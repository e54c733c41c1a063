"""Ops that could be deleted: those that repeat another, and those that nothing needs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..base.rounding import Array
from ..base.units import PS_PER_NS
from ..equivalence import Congruence
from ..ir.hazards import written_buffers
from ..ir.program import Op, Site
from ..ir.timing import Unit
from ..log.entries import Launch
from .liveness import dead_ops
from .stakes import Waste, waste_at

# Each accumulator starts from a block of its own, and making a range costs no more than keeping it.
_MADE_AFRESH = ("fill", "iota")

Role = tuple[Site, str]
"""What the iterations of a loop have in common: a place in the code, and an op's name."""


@dataclass(frozen=True, slots=True)
class _Needless:
    index: int
    kind: str
    other: int | None = None  # the op that makes it needless


def find_redundancy(launch: Launch) -> Iterator[Waste]:
    groups, written = launch.kernel.groups, written_buffers(launch.kernel)
    deads = [dead_ops(group.ops) for group in groups]
    useful = {
        (op.site, op.name)
        for group, dead in zip(groups, deads)
        for index, op in enumerate(group.ops)
        if index not in dead
    }
    for group, timing, dead, times_ns in zip(groups, launch.timing.groups, deads, _op_times_ns(launch)):
        needless = [
            *_repeats(group.ops, Congruence(group.ops, written, dead)),
            *_dead(group.ops, dead, useful),
        ]
        if not needless:
            continue
        work = timing.work.sum(axis=0, dtype=np.int64).tolist()
        for found in needless:
            op, other = group.ops[found.index], None if found.other is None else group.ops[found.other]
            if op.access and not work[found.index]:
                continue
            nbytes = work[found.index] * launch.repeat if op.access else 0
            time_ns = float(times_ns[found.index]) * launch.repeat
            message, count = _describe(found.kind, op, other), len(group) * launch.repeat
            message += "" if work[found.index] else " A compiler drops it, so it takes no time."
            yield waste_at(
                found.kind, op.site, message, count, time_ns, nbytes, other.site if other else None
            )


def _op_times_ns(launch: Launch) -> list[Array]:
    """For each group, the time that each op takes of the mean busy PE."""
    timing = launch.timing
    busy_pes = min(timing.pe_count, launch.kernel.program_count)
    times_ps = [(group.end_ps - group.start_ps).sum(axis=0) / busy_pes for group in timing.groups]
    moves = [group.placement.units == Unit.DMA for group in timing.groups]
    # Transfers overlap. Where they add up to more than the launch, each has its share of it.
    moving_ps = sum(float(times[moved].sum()) for times, moved in zip(times_ps, moves))
    share = min(1, (timing.duration_ps - timing.overhead_ps) / (moving_ps or 1))
    return [np.where(moved, share * times, times) / PS_PER_NS for times, moved in zip(times_ps, moves)]


def _repeats(ops: list[Op], congruence: Congruence) -> Iterator[_Needless]:
    computed: set[tuple[Site, int]] = set()
    for index, (op, first) in enumerate(zip(ops, congruence.classes)):
        if index in congruence.unchanged:
            yield _Needless(index, "dead_store", congruence.unchanged[index])
        elif op.name == "load":
            if first != index or index in congruence.reloads:
                yield _Needless(index, "repeated_load", congruence.reloads.get(index, first))
        elif op.has_value and op.name not in _MADE_AFRESH:
            if (op.site, first) in computed:
                yield _Needless(index, "loop_invariant")
            elif first != index:
                yield _Needless(index, "recomputed", first)
            computed.add((op.site, first))


def _dead(ops: list[Op], dead: dict[int, int | None], useful: set[Role]) -> Iterator[_Needless]:
    """A loop that prepares for its next iteration does so in vain once, which no change would save."""
    last = {(op.site, op.name): index for index, op in enumerate(ops)} if dead else {}
    for index, overwriter in dead.items():
        role = ops[index].site, ops[index].name
        if overwriter is not None:
            yield _Needless(index, "dead_store", overwriter)
        elif role not in useful or last[role] != index:
            yield _Needless(index, "dead_op")


def _describe(kind: str, op: Op, other: Op | None) -> str:
    value = f"this {op.name} ('{op.label}')" if op.label else f"this {op.name}"
    if other is None:
        if kind == "loop_invariant":
            return f"{value} gives the same value as in an earlier iteration. Move it out of the loop."
        return f"the value of {value} never reaches memory, an address or a branch. Delete it."
    place = f"line {other.site.line}" if other.site.file == op.site.file else str(other.site)
    if op.access is None:
        return f"{value} repeats what {place} has computed. Use that value."
    tensor = f"'{op.access.tensor.name}'"
    if kind == "dead_store":
        if other.name == "load":
            return f"this store puts back into {tensor} what {place} loaded from there. Delete it."
        if other.site is op.site:
            return f"a later iteration overwrites this store to {tensor} unread. Store once, after the loop."
        return f"{place} overwrites this store to {tensor} before anything reads it. Delete it."
    if other.name == "store":
        return f"this loads from {tensor} what {place} has just stored. Keep the value instead."
    if other.site is op.site:
        return (
            f"this loads the same elements of {tensor} as in an earlier iteration. Load them before the loop."
        )
    return f"this loads the elements of {tensor} that {place} has loaded. Keep that value, if there is room."
