"""Totals, utilisation and the verdict on what bounds a launch, all summed from the log."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..base.units import PS_PER_NS
from ..ir.dots import depth_of, format_of
from ..ir.ops import OPS, Cost
from ..ir.program import Group
from ..ir.tensors import Buffer, is_main_memory
from ..ir.timing import GroupTiming, Unit
from ..log.entries import Launch
from ..log.waits import unit_time, waiting_for_turns_ps
from .activity import count_activity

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
    labels: dict[str, str] = field(default_factory=dict)  # each part in words

    @property
    def roofline_share(self) -> float:
        return self.roofline_ns / self.time_ns if self.time_ns else 0.0

    @property
    def utilization(self) -> dict[str, float]:
        return {part: busy / self.time_ns if self.time_ns else 0.0 for part, busy in self.busy_ns.items()}

    def scaled(self, factor: float) -> "Statistics":
        """As if it had run that many times."""

        def times(values: dict[str, float]) -> dict[str, float]:
            return {key: value * factor for key, value in values.items()}

        return replace(
            self,
            time_ns=self.time_ns * factor,
            counts={key: round(count * factor) for key, count in self.counts.items()},
            roofline_ns=self.roofline_ns * factor,
            busy_ns=times(self.busy_ns),
            waits_ns={unit: times(waits) for unit, waits in self.waits_ns.items()},
            activity=times(self.activity),
        )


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
        flops_by_format, others = _count_arithmetic(group, group_timing)
        counts.update(others)
        matrix_ns += sum(flops / timing.matrix_flops_per_ns[name] for name, flops in flops_by_format.items())
    moved = counts["hbm_read_bytes"] + counts["hbm_write_bytes"]
    # A launch may reach the HBM of chips that it does not run on.
    reached = timing.chips_reached / len(launch.kernel.chips) if timing.crosses_chips else 1
    compulsory = _compulsory_bytes(launch)
    if "sram" in timing.labels:  # the chip has no DRAM, and its main memory takes that place
        moved = sum(
            n for buffer, n in compulsory.items() if all(is_main_memory(x[1]) for x in buffer.copies(0))
        )
    memory_ns = min(moved, compulsory.total()) / (timing.hbm_bytes_per_ns * reached)
    busy, waits = {}, {}
    for unit, name in enumerate(timing.units):
        if unit != Unit.DMA:
            busy_ps, waited_ps = unit_time(timing, unit)
            busy[name], waited_ns = (
                busy_ps * scale / timing.pe_count,
                (waited_ps * scale / timing.pe_count).tolist(),
            )
            waits[name] = {cause: waited_ns[number] for number, cause in timing.causes.items()}
    busy |= {part.name: float(part.busy_ps.max(initial=0)) * scale for part in timing.parts}
    busy["dma"] = float(timing.part("dma").busy_ps.sum()) * scale / timing.pe_count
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
    return Statistics(launch.time_ns, totals, roofline_ns, busy, waits, bound, note, activity, timing.labels)


def _count_transfers(group: Group, timing: GroupTiming) -> dict[str, int]:
    names = np.array([op.name for op in group.ops], str)
    counts = {}
    for path, column in (("dma", timing.work), ("hbm", timing.hbm_bytes)):
        by_op = column.sum(axis=0, dtype=np.int64)
        counts[f"{path}_read_bytes"] = int(by_op[names == "load"].sum())
        counts[f"{path}_write_bytes"] = int(by_op[(names == "store") | (names == "atomic")].sum())
    return counts


def _count_arithmetic(group: Group, timing: GroupTiming) -> tuple[Counter[str], Counter[str]]:
    """`flops` are the matrix unit's, on unmasked extents. `padded_flops` add the masked lanes.

    A 2:4 dot counts the flops of the dense one, at twice the rate, as data sheets do.
    """
    flops: Counter[str] = Counter()
    counts = Counter(ops=len(group) * len(group.ops))
    for op, unit, work in zip(
        group.ops, timing.placement.units.tolist(), timing.work.max(axis=0, initial=0).tolist()
    ):
        cost = OPS[op.name].cost
        if not work and unit != Unit.MATRIX:  # a compiler would have removed it
            continue
        if cost is Cost.MATRIX:
            m, n, k = op.extents
            macs = m * n * k
            total = int(macs.sum()) * (len(group) // len(macs))
            if total and not work:
                continue
            flops[format_of(op)] += 2 * total * math.prod(op.shape[:-2])
            counts["padded_flops"] += 2 * len(group) * math.prod(op.shape) * depth_of(op)
        elif unit == Unit.VECTOR:
            counts["vector_ops"] += (
                len(group)
                * OPS[op.name].passes
                * math.prod(op.operands[0].shape if cost is Cost.REDUCE else op.shape)
            )
    counts["flops"] = flops.total()
    return flops, counts


def _compulsory_bytes(launch: Launch) -> Counter[Buffer]:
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
    compulsory: Counter[Buffer] = Counter()
    for key, (low, high) in reach.items():
        compulsory[key[0]] += min(moved[key], min(high, key[0].nbytes) - low)
    return compulsory


def _verdict(launch: Launch, busy: dict[str, float], waits: dict[str, dict[str, float]]) -> tuple[str, str]:
    timing = launch.timing
    if timing.overhead_ps * 2 >= timing.duration_ps:
        return "launch", "the launch overhead is most of the time"
    running_ns = launch.time_ns * (1 - timing.overhead_ps / timing.duration_ps)
    busiest = max(busy, key=busy.__getitem__)
    unit = max(reversed(waits), key=busy.__getitem__)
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
    if cause == "room":
        return "room", "its programs mostly wait for PEs that other launches hold"
    if cause == "semaphore":
        return "semaphore", "programs spend most of their time waiting for each other's signals"
    if cause == "latency":
        return "latency", "too few bytes are in flight to hide the memory latency"
    if causes[cause] < busy[unit]:
        cause = unit
    if timing.among_others:
        return cause, "it shares the chip with other launches"
    stalled = causes.get("hbm", 0) > max(_BUSY_ENOUGH * running_ns, 1.3 * busy["hbm"])
    note = _hbm_note(launch, stalled) if cause == "hbm" else ""
    return cause, note or "no part is saturated, because transfers and compute overlap poorly"


def _hbm_note(launch: Launch, stalled: bool = False) -> str:
    """`stalled` says that transfers wait for the HBM although no channel is often busy."""
    timing = launch.timing
    dram = timing.part("hbm")
    channels = len(dram.nbytes) // timing.chips_reached
    first = int(dram.busy_ps.argmax()) // channels * channels  # of the busiest chip
    nbytes, busy_ps = (counter[first : first + channels] for counter in (dram.nbytes, dram.busy_ps))
    data_ps = PS_PER_NS * nbytes * channels * len(launch.kernel.chips) / timing.hbm_bytes_per_ns
    opens_rows = busy_ps.sum() > 1.4 * data_ps.sum()
    if nbytes.max() > 1.5 * nbytes.mean() and "die_link" in timing.labels:
        return "its tensors lie on only some of the dies, so the others' memory is idle"
    if nbytes.max() > 1.5 * nbytes.mean():
        used = int((nbytes > nbytes.max() / 4).sum())
        rows = ", which wait for rows to open" if opens_rows else ""
        return f"the stride camps on {used} of {len(nbytes)} {dram.label} channels{rows}; pad the pitch to spread it"
    if opens_rows:
        return f"the {dram.label} keeps opening rows or moving unused bytes; use longer runs, or a pitch that reaches more banks"
    if stalled:
        return f"the stride camps on a few {dram.label} channels at a time while the rest idle; pad the pitch further"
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
        _totals(("matrix", "vector", "dma", "noc", "cache", "hbm", "link"), [part.busy_ns for part in parts]),
        {
            unit: _totals((), [part.waits_ns[unit] for part in parts])
            for unit in (parts[0].waits_ns if parts else ("matrix", "vector"))
        },
        bound,
        longest.note if longest else "",
        _totals((), [part.activity for part in parts]),
        parts[0].labels if parts else {},
    )


def _totals(names: Iterable[str], tables: Iterable[dict[str, float]]) -> dict[str, float]:
    totals = dict.fromkeys(names, 0.0)
    for table in tables:
        for name, amount in table.items():
            totals[name] = totals.get(name, 0.0) + amount
    return totals


def combine_overlapping(parts: Sequence[tuple[Statistics, Sequence[int]]], elapsed_ns: float) -> Statistics:
    """Launches, each with its chips, that ran side by side. Busy and waiting times are those of the busiest chip."""
    whole, by_chip = combine(part for part, _ in parts), defaultdict(list)
    for part, chips in parts:
        for chip in chips:
            by_chip[chip].append(part)
    busiest_parts = max(by_chip.values(), key=lambda found: sum(part.time_ns for part in found))
    busiest = combine(busiest_parts)
    busy = {name: min(time_ns, elapsed_ns) for name, time_ns in busiest.busy_ns.items()}
    waits = {}
    for unit, causes in busiest.waits_ns.items():
        # One launch's waits may be filled by another's work. What is left over had no work at all.
        idle_ns, waited_ns = elapsed_ns - busy[unit], sum(causes.values())
        waits[unit] = {
            cause: time_ns * min(1, idle_ns / (waited_ns or 1)) for cause, time_ns in causes.items()
        }
        waits[unit]["no_work"] += max(idle_ns - waited_ns, 0)
    most = max(busy, key=busy.__getitem__)
    is_other = busy[most] >= _BUSY_ENOUGH * elapsed_ns and most != busiest.bound
    bound, note = (most, "") if is_other else (busiest.bound, busiest.note)
    note = "" if bound == most and len(busiest_parts) > 1 else note
    roofline_ns = max(part.roofline_ns for part, _ in parts)
    roofline_ns = max(
        roofline_ns, min(busiest.roofline_ns, max(busy["matrix"], busy.get("sram", busy["hbm"])))
    )
    return replace(
        whole,
        time_ns=elapsed_ns,
        roofline_ns=roofline_ns,
        busy_ns=busy,
        waits_ns=waits,
        bound=bound,
        note=note,
    )
