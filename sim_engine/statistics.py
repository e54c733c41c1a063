"""Totals, utilisation and the verdict on what bounds a launch, all summed from the log."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from .activity import EVENTS, count_activity
from .op_log import Launch
from .ops import OPS, Cost
from .program import Group
from .tensors import Buffer
from .timing import GroupTiming, Unit
from .units import PS_PER_NS
from .waits import CAUSES, unit_time, waiting_for_turns_ps

PARTS = ("matrix", "vector", "dma", "noc", "cache", "hbm", "link")
# As in Nsight Compute: when no part is this busy, none of them is the limit.
_BUSY_ENOUGH = 0.6
_WELL_FILLED = 0.7
_MUCH_STALLED = _MUCH_WAITING = 0.25


@dataclass(frozen=True)
class Statistics:
    """Of one launch or many. Busy and waiting times are means over the PEs."""

    time_ns: float
    counts: dict[str, int]  # ops, flops, padded_flops, vector_ops, {dma,hbm}_{read,write}_bytes
    roofline_ns: float  # the least time that the sustained matrix rate and HBM bandwidth allow
    busy_ns: dict[str, float]  # by part; for the NoC and HBM, of the busiest link and channel
    waits_ns: dict[str, dict[str, float]]  # by compute unit, then cause
    bound: str
    note: str = ""
    activity: dict[str, float] = field(default_factory=dict)  # the events that take energy

    @property
    def roofline_share(self) -> float:
        return self.roofline_ns / self.time_ns if self.time_ns else 0.0

    @property
    def utilization(self) -> dict[str, float]:
        return {part: busy / self.time_ns if self.time_ns else 0.0 for part, busy in self.busy_ns.items()}


_COUNTS = (
    "ops",
    "flops",
    "padded_flops",
    "vector_ops",
    "dma_read_bytes",
    "dma_write_bytes",
    "hbm_read_bytes",
    "hbm_write_bytes",
)


def launch_statistics(launch: Launch) -> Statistics:
    timing, scale = launch.timing, launch.repeat / PS_PER_NS
    counts = Counter(dict.fromkeys(_COUNTS, 0))
    matrix_ns = 0.0
    for group, group_timing in zip(launch.kernel.groups, timing.groups):
        counts.update(_count_transfers(group, group_timing))
        flops_by_dtype, others = _count_arithmetic(group)
        counts.update(others)
        matrix_ns += sum(flops / timing.matrix_flops_per_ns[name] for name, flops in flops_by_dtype.items())
    moved = counts["hbm_read_bytes"] + counts["hbm_write_bytes"]
    # A launch may reach the HBM of chips that it does not run on.
    reached = len(timing.dma_busy_ps) / timing.pe_count if timing.chip_link_bytes.any() else 1
    memory_ns = min(moved, _compulsory_bytes(launch)) / (timing.hbm_bytes_per_ns * reached)
    busy, waits = {}, {}
    for unit in (Unit.MATRIX, Unit.VECTOR):
        busy_ps, waited_ps = unit_time(timing, unit)
        busy[unit.name.lower()] = busy_ps * scale / timing.pe_count
        waits[unit.name.lower()] = dict(zip(CAUSES, (waited_ps * scale / timing.pe_count).tolist()))
    busy["dma"] = float(timing.dma_busy_ps.sum()) * scale / timing.pe_count
    busy["link"] = float(timing.chip_link_busy_ps.max(initial=0)) * scale
    busy["noc"] = float(timing.link_busy_ps.max(initial=0)) * scale
    busy["cache"] = timing.cache_busy_ps * scale
    busy["hbm"] = float(timing.channel_busy_ps.max()) * scale
    bound, note = _verdict(launch, busy, waits)
    filled = matrix_ns * launch.repeat / (busy["matrix"] or 1)
    stalled = timing.vector_share * busy["vector"] / (busy["matrix"] or 1)
    if bound == "matrix" and stalled >= _MUCH_STALLED:
        bound, note = (
            "vector",
            f"the units share issue slots, so vector work takes {stalled:.0%} of the matrix unit's time",
        )
    elif bound == "matrix" and filled < _WELL_FILLED:
        note = f"the dots keep only {filled:.0%} of the matrix unit's cells at work; they are small for its arrays"
    totals = {name: count * launch.repeat for name, count in counts.items()}
    roofline_ns, activity = max(matrix_ns, memory_ns) * launch.repeat, count_activity(launch, counts)
    return Statistics(launch.time_ns, totals, roofline_ns, busy, waits, bound, note, activity)


def _count_transfers(group: Group, timing: GroupTiming) -> dict[str, int]:
    names = np.array([op.name for op in group.ops], str)
    counts = {}
    for path, column in (("dma", timing.work), ("hbm", timing.hbm_bytes)):
        by_op = column.sum(axis=0, dtype=np.int64)
        counts[f"{path}_read_bytes"] = int(by_op[names == "load"].sum())
        counts[f"{path}_write_bytes"] = int(by_op[(names == "store") | (names == "atomic")].sum())
    return counts


def _count_arithmetic(group: Group) -> tuple[Counter[str], Counter[str]]:
    """`flops` are the matrix unit's, on unmasked extents. `padded_flops` add the masked lanes."""
    flops: Counter[str] = Counter()
    counts = Counter(ops=len(group) * len(group.ops))
    for op in group.ops:
        cost = OPS[op.name].cost
        if cost is Cost.MATRIX:
            m, n, k = op.extents
            macs = m * n * k
            total = int(macs.sum()) * (len(group) // len(macs))
            flops[op.operands[0].dtype.name] += 2 * total * math.prod(op.shape[:-2])
            counts["padded_flops"] += 2 * len(group) * math.prod(op.shape) * op.operands[0].shape[-1]
        elif op.access is None:
            counts["vector_ops"] += len(group) * math.prod(
                op.operands[0].shape if cost is Cost.REDUCE else op.shape
            )
    counts["flops"] = flops.total()
    return flops, counts


def _compulsory_bytes(launch: Launch) -> int:
    """What must cross the HBM pins: each buffer once in each direction, or less if less is touched."""
    moved: Counter[tuple[Buffer, bool]] = Counter()
    reach: dict[tuple[Buffer, bool], tuple[int, int]] = {}
    for group, timing in zip(launch.kernel.groups, launch.timing.groups):
        for op, nbytes in zip(group.ops, timing.work.sum(axis=0, dtype=np.int64).tolist()):
            if op.access and nbytes and not op.is_sync:
                key, item = (op.access.tensor.buffer, op.writes_memory), op.access.dtype.itemsize
                low, high = reach.get(key, (key[0].nbytes, 0))
                reach[key] = min(low, max(op.access.low * item, 0)), max(high, op.access.high * item)
                moved[key] += nbytes
    return sum(min(moved[key], min(high, key[0].nbytes) - low) for key, (low, high) in reach.items())


def _verdict(launch: Launch, busy: dict[str, float], waits: dict[str, dict[str, float]]) -> tuple[str, str]:
    timing = launch.timing
    if timing.overhead_ps * 2 >= timing.duration_ps:
        return "launch", "the launch overhead is most of the time"
    running_ns = launch.time_ns * (1 - timing.overhead_ps / timing.duration_ps)
    busiest = max(PARTS, key=busy.__getitem__)
    unit = "matrix" if busy["matrix"] > busy["vector"] else "vector"
    if busy[busiest] >= max(_BUSY_ENOUGH * running_ns, waits[unit]["latency"]):
        return busiest, _hbm_note(launch) if busiest == "hbm" else ""
    if launch.kernel.cooperative:
        # Where programs pass one by one, the mean one waits half the time, and is gone for the rest.
        places = min(timing.pe_count, launch.kernel.program_count)
        if waiting_for_turns_ps(launch) > _MUCH_WAITING * places * (timing.duration_ps - timing.overhead_ps):
            return "turns", "programs wait for their turn at a lock, a flag or an atomic counter"
    causes = {cause: time for cause, time in waits[unit].items() if cause != "launch"}
    cause = max(causes, key=causes.__getitem__)
    if cause == "no_work":
        used = len(np.unique(np.concatenate([group.pe for group in timing.groups])))
        if used < timing.pe_count:
            return "occupancy", f"only {used} of {timing.pe_count} PEs had work"
        return "occupancy", "the work is spread unevenly over the PEs"
    if cause == "semaphore":
        return "semaphore", "programs spend most of their time waiting for each other's signals"
    if cause == "latency":
        return "latency", "too few bytes are in flight to hide the memory latency"
    if causes[cause] < busy[unit]:
        cause = unit
    stalled = causes.get("hbm", 0) > max(_BUSY_ENOUGH * running_ns, 1.3 * busy["hbm"])
    note = _hbm_note(launch, stalled) if cause == "hbm" else ""
    return cause, note or "no part is saturated, because transfers and compute overlap poorly"


def _hbm_note(launch: Launch, stalled: bool = False) -> str:
    """`stalled` says that transfers wait for the HBM although no channel is often busy."""
    timing = launch.timing
    channels = len(timing.channel_bytes) * timing.pes_per_chip // len(timing.dma_busy_ps)
    first = int(timing.channel_busy_ps.argmax()) // channels * channels  # of the busiest chip
    nbytes, busy_ps = (
        counter[first : first + channels] for counter in (timing.channel_bytes, timing.channel_busy_ps)
    )
    data_ps = PS_PER_NS * nbytes * channels * len(launch.kernel.chips) / timing.hbm_bytes_per_ns
    opens_rows = busy_ps.sum() > 1.4 * data_ps.sum()
    if nbytes.max() > 1.5 * nbytes.mean():
        used, rows = (
            int((nbytes > nbytes.max() / 4).sum()),
            ", which wait for rows to open" * bool(opens_rows),
        )
        return f"the stride camps on {used} of {len(nbytes)} HBM channels{rows}; pad the pitch to spread it"
    if opens_rows:
        return "the HBM keeps opening rows or moving unused bytes; use longer runs, or a pitch that reaches more banks"
    if stalled:
        return "the stride camps on a few HBM channels at a time while the rest idle; pad the pitch further"
    return ""


def combine(parts: Iterable[Statistics]) -> Statistics:
    """The sum of launches. Its bound is the one that holds for the most time."""
    parts = list(parts)
    time_by_bound: Counter[str] = Counter()
    for part in parts:
        time_by_bound[part.bound] += round(part.time_ns * PS_PER_NS)
    bound = time_by_bound.most_common(1)[0][0] if parts else "nothing"
    longest = max(
        (part for part in parts if part.bound == bound), key=lambda part: part.time_ns, default=None
    )
    return Statistics(
        time_by_bound.total() / PS_PER_NS,
        {name: sum(part.counts[name] for part in parts) for name in _COUNTS},
        sum(part.roofline_ns for part in parts),
        {name: sum(part.busy_ns[name] for part in parts) for name in PARTS},
        {
            unit: {cause: sum(part.waits_ns[unit][cause] for part in parts) for cause in CAUSES}
            for unit in ("matrix", "vector")
        },
        bound,
        longest.note if longest else "",
        {name: sum(part.activity[name] for part in parts) for name in EVENTS},
    )
