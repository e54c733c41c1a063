"""Which accesses touch the same bytes: within one program, and between programs."""

from collections import defaultdict

import numpy as np

from .access import Access
from .program import Group, Op, TracedKernel
from .rounding import Array
from .runs import byte_runs
from .tensors import Buffer, stride_reach

# A program's transfers start in order, so waiting for the latest few conflicts orders all the rest.
_LATEST = 4


def written_buffers(kernel: TracedKernel) -> dict[Buffer, None]:
    """An ordered set."""
    return dict.fromkeys(
        op.access.tensor.buffer
        for group in kernel.groups
        for op in group.ops
        if op.access and op.writes_memory
    )


def earlier_conflicts(group: Group) -> dict[int, tuple[int, ...]]:
    """For each access, earlier ones of its program that may overlap it, where one of the two writes."""
    by_buffer = defaultdict(list)
    for index, op in enumerate(group.ops):
        if op.access:
            by_buffer[op.access.tensor.buffer].append(index)
    conflicts = {}
    for indices in by_buffer.values():
        ops = [group.ops[index] for index in indices]
        writes = np.array([op.writes_memory for op in ops])
        if len(ops) < 2 or not writes.any():
            continue
        low, high, left, width, pitch = _footprints(ops, len(group))
        for position in range(1, len(ops)):
            before = slice(position)
            meets = (low[before] < high[position]) & (low[position] < high[before])
            if pitch and meets.any():
                ahead = (left[before] - left[position]) % pitch
                meets &= (ahead < width[position]) | (pitch - ahead < width[before])
            found = np.flatnonzero(meets if writes[position] else meets & writes[before])[-_LATEST:]
            if len(found):
                conflicts[indices[position]] = tuple(indices[i] for i in found)
    return conflicts


def _footprints(ops: list[Op], count: int) -> tuple[Array, Array, Array, Array, int]:
    """Byte ranges that cover each access in every program, measured from the program's first access,
    and the same for the columns of a matrix with the first access's pitch."""
    accesses = [op.access for op in ops if op.access]
    origin = accesses[0].base * accesses[0].dtype.itemsize
    pitch = max(accesses[0].strides, default=0) * accesses[0].dtype.itemsize
    rows = [_footprint(access, origin, pitch, count) for access in accesses]
    low, high, left, width = np.array(rows, np.int64).T
    return low, high, left, width, max(pitch, 0)


def _footprint(access: Access, origin: Array, pitch: int, count: int) -> tuple[int, int, int, int]:
    item = access.dtype.itemsize
    if access.terms or access.mask:
        lows, highs = access.spans(count)
        used = lows < highs
        if not used.any():
            return 0, -(1 << 62), 0, 0
        used, lows, highs = np.broadcast_arrays(used, lows * item - origin, highs * item - origin)
        low, high = int(lows[used].min()), int(highs[used].max())
        if access.terms:
            return low, high, 0, pitch
    shift = access.base * item - origin
    least, most = int(shift.min()), int(shift.max()) + item
    if access.mask is None:
        near, far = stride_reach(access.shape, access.strides)
        low, high = least + near * item, most + far * item
    across = tuple(0 if pitch > 0 and stride * item % pitch == 0 else stride for stride in access.strides)
    near, far = stride_reach(access.shape, across)
    return low, high, least + near * item, most - least + (far - near) * item


def programs_conflict(kernel: TracedKernel) -> bool:
    """Whether the order of programs can change the result by more than the rounding of sums."""
    if kernel.program_count < 2:
        return False
    written = written_buffers(kernel)
    uses = defaultdict(list)
    for group in kernel.groups:
        needed = {source for op in group.ops for source in op.sources}
        for index, op in enumerate(group.ops):
            if op.access and op.access.tensor.buffer in written:
                commutes = (
                    op.name == "atomic" and index not in needed and op.attrs["kind"] not in ("xchg", "cas")
                )
                uses[op.access.tensor.buffer].append((group, op, op.attrs["kind"] if commutes else None))
    for accesses in uses.values():
        kinds = {kind for _, _, kind in accesses}
        if (len(kinds) > 1 or None in kinds) and _bytes_are_shared(
            [(group, op) for group, op, _ in accesses]
        ):
            return True
    return False


def _bytes_are_shared(accesses: list[tuple[Group, Op]]) -> bool:
    """Whether a byte that one program writes is touched by another."""
    found: dict[bool, list[tuple[Array, Array, Array]]] = {True: [], False: []}
    for group, op in accesses:
        assert op.access is not None
        runs = byte_runs(op.access, len(group))
        found[op.writes_memory].append((runs.starts, runs.stops, group.programs[runs.rows]))
    starts, stops, owners = (np.concatenate(column) for column in zip(*found[True]))
    if not len(starts):
        return False
    order = np.argsort(starts, kind="stable")
    starts, stops, owners = starts[order], np.maximum.accumulate(stops[order]), owners[order]
    changes = owners[1:] != owners[:-1]
    if (changes & (starts[1:] < stops[:-1])).any():
        return True
    # Written bytes now have one owner each. A read may meet only runs of its own program.
    stretch = np.r_[0, np.cumsum(changes)]
    for read_starts, read_stops, readers in found[False]:
        first = np.searchsorted(stops, read_starts, side="right")
        last = np.searchsorted(starts, read_stops, side="left") - 1
        meets = first <= last
        first, last = first[meets], last[meets]
        if ((owners[first] != readers[meets]) | (stretch[first] != stretch[last])).any():
            return True
    return False
