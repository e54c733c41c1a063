"""The transfers of a launch, sorted into kinds that cost the same, for all programs at once."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sim_engine.base.rounding import Array
from sim_engine.ir.access import Access, unique_rows
from sim_engine.ir.program import Group, TracedKernel
from sim_engine.ir.runs import Runs, active_lanes, byte_runs, traffic
from sim_engine.ir.tensors import IN_HBM, Buffer, die_of, is_main_memory

from ..hardware import Hardware
from ..parts.dram import Spread

# Odd multipliers that mix a tile's address and shape into one 64-bit name.
_MIX = np.int64(0x2545F4914F6CDD1D)

_FIRST = np.zeros(1, np.int64)
_LANES_AT_ONCE = 1 << 21  # bounds the memory of the runs that are sorted into shards

Use = tuple[Buffer, bool]
"""A buffer, and whether it is written."""
Shards = tuple[tuple[int, int], ...]
"""The shards that a transfer reaches, and its bytes in each."""


class Transfer(NamedTuple):
    buffer: Buffer
    is_write: bool
    nbytes: int  # asked for
    covered_bytes: int  # moved, with the gaps inside runs
    runs: int
    spread: Spread | None  # under plain interleave
    shards: Shards = ()  # unless it all lies in the HBM of the launch's only chip
    requests: int = 0  # of single threads, where they cannot move whole vectors
    is_atomic: bool = False

    def is_in_hbm_of(self, chip: int) -> bool:
        return all(
            len(copies) == 1 and copies[0][0] == chip and is_main_memory(copies[0][1])
            for copies in (self.buffer.copies(shard) for shard, _ in self.shards)
        )

    def die_shares(self, dies: int) -> Array:
        """Each die's share of a transfer that lies in one chip's main memory."""
        shares = np.zeros(dies)
        for shard, nbytes in self.shards or [(0, self.nbytes)]:
            die = die_of(self.buffer.copies(shard)[0][1])
            shares[slice(None) if die is None else die] += nbytes / (dies if die is None else 1)
        return shares / self.nbytes

    @property
    def hbm_bytes(self) -> int:
        """A write reaches every copy. A read takes one, from a TCM if there is one there."""
        total = 0 if self.shards else self.nbytes
        for shard, nbytes in self.shards:
            in_hbm = [is_main_memory(memory) for _, memory in self.buffer.copies(shard)]
            total += nbytes * (sum(in_hbm) if self.is_write else all(in_hbm))
        return total


@dataclass
class GroupTransfers:
    """Columns for each transfer op of a group, by its index."""

    kinds: dict[int, Array]  # indices into `Transfers.kinds`
    tiles: dict[int, Array]  # names for the cache: equal when the same bytes are meant


class Transfers:
    def __init__(
        self,
        kernel: TracedKernel,
        hardware: Hardware,
        eliminated: Sequence[Container[int]],
        wave_programs: int,
    ) -> None:
        """`eliminated` are ops of each group that move nothing. `wave_programs` run at once on a chip."""
        self._cache, self._wave_programs = hardware.chip.cache, wave_programs
        self._granule, self._dram = hardware.chip.hbm.request_bytes, hardware.dram
        self._chips, self.has_shards = kernel.chips, False
        self.chip_count, self.loads_in_flight = len(kernel.chips), kernel.loads_in_flight
        self._named = bool(hardware.caches)
        self._numbers: dict[Transfer, int] = {}
        self._plain: dict[tuple[object, ...], Array] = {}
        self._gathers: dict[tuple[object, ...], tuple[list[Array], tuple[Array, Array, Array]]] = {}
        self._reach: dict[Use, tuple[int, int]] = {}
        self.groups = [self._of_group(group, dead) for group, dead in zip(kernel.groups, eliminated)]
        self.kinds = list(self._numbers)
        self.nbytes = np.array([kind.nbytes for kind in self.kinds], np.int64)
        self.total_bytes: Counter[bool] = Counter()
        self.moved_bytes: Counter[Use] = Counter()
        for group, found in zip(kernel.groups, self.groups):
            for index, kinds in found.kinds.items():
                total, op = int(self.nbytes[kinds].sum()) * (len(group) // len(kinds)), group.ops[index]
                self.total_bytes[op.writes_memory] += total
                if op.access and total and not op.is_sync:
                    self.moved_bytes[op.access.tensor.buffer, op.writes_memory] += total
        self._kernel = kernel

    def _of_group(self, group: Group, eliminated: Container[int]) -> GroupTransfers:
        found = GroupTransfers({}, {})
        for index, op in enumerate(group.ops):
            access = op.access
            if access is None:
                continue
            if index in eliminated:
                nothing = Transfer(access.tensor.buffer, False, 0, 0, 0, None)
                found.kinds[index] = np.array(
                    [self._numbers.setdefault(nothing, len(self._numbers))], np.int32
                )
            else:
                vector_bytes = access.dtype.itemsize if self.loads_in_flight else op.attrs.get("vector_bytes")
                found.kinds[index] = self._kinds_of(access, len(group), op.name, vector_bytes)
            if self._named:
                found.tiles[index] = _tile_names(access)
            if not op.is_sync:
                use, item = (access.tensor.buffer, op.writes_memory), access.dtype.itemsize
                low, high = self._reach.get(use, (use[0].nbytes, 0))
                self._reach[use] = min(low, max(access.low * item, 0)), max(high, access.high * item)
        return found

    def _kinds_of(self, access: Access, count: int, name: str, vector_bytes: int | None) -> Array:
        buffer, is_write = access.tensor.buffer, name not in ("load", "wait")
        is_placed = bool(buffer.homes) or self._chips != (buffer.chip,)
        self.has_shards |= is_placed
        alike = access.mask is None and access.is_strided and self._dram.is_hashed and not is_placed
        key = buffer, name, access.dtype, access.shape, access.strides, vector_bytes
        if alike and key in self._plain:
            return self._plain[key]
        columns = list(self._traffic(access, count))
        if name == "atomic":  # lanes that meet at one cell take turns, each as a run of its own
            repeats = active_lanes(access, count) - columns[0] // access.dtype.itemsize
            columns[1:] = columns[1] + repeats * access.dtype.itemsize, columns[2] + repeats
        spreads: list[Spread] | list[None] = [None]
        which = _FIRST
        if not self._dram.is_hashed:
            spreads, which = self._dram.spreads(access, count, is_write)
        splits, split_of = _split_by_shard(access, count, columns[0]) if is_placed else ([()], _FIRST)
        rows, inverse = unique_rows([*columns, which, split_of])
        kinds = [
            Transfer(
                *(buffer, is_write, row[0], row[1], row[2], spreads[row[3]], splits[row[4]]),
                requests=row[0] // vector_bytes if vector_bytes else 0,
                is_atomic=name == "atomic",
            )
            for row in rows
        ]
        numbers = np.array([self._numbers.setdefault(kind, len(self._numbers)) for kind in kinds], np.int32)
        if alike:
            self._plain[key] = numbers
        return numbers[inverse]

    def _traffic(self, access: Access, count: int) -> tuple[Array, Array, Array]:
        """Traffic does not depend on the base, and kernels gather alike from two tensors or in each iteration."""
        if access.is_strided or access.escapes:
            return traffic(access, count, self._granule)
        mask = access.mask
        parts = (*access.terms, None, *((*mask.starts, *mask.stops, *mask.terms) if mask else ()))
        key = count, access.dtype, access.shape, access.strides, *(part is None for part in parts)
        arrays = [part for part in parts if part is not None]
        latest = self._gathers.get(key)
        if not (latest and all(a is b or np.array_equal(a, b) for a, b in zip(arrays, latest[0]))):
            latest = self._gathers[key] = arrays, traffic(access, count, self._granule)
        return latest[1]

    def reach_bytes(self, buffer: Buffer, is_write: bool) -> int:
        """From the first byte that the launch reads, or writes, to the last."""
        low, high = self._reach.get((buffer, is_write), (0, 0))
        return max(min(high, buffer.nbytes) - low, 0)

    @cached_property
    def sharing(self) -> dict[Buffer, tuple[float, float]]:
        """By each program's first load from a buffer: the programs of a wave that read a tile, and the waves that do."""
        firsts = defaultdict(list)
        for group, transfers in zip(self._kernel.groups, self.groups):
            loads = {
                access.tensor.buffer: tiles
                for index, tiles in reversed(transfers.tiles.items())
                if (access := group.ops[index].access) and group.ops[index].name == "load"
            }
            for buffer, tiles in loads.items():
                firsts[buffer].append(
                    (np.broadcast_to(tiles, len(group)), group.programs // self._wave_programs)
                )
        found = {}
        for buffer, pairs in firsts.items():
            tiles, waves = (np.concatenate(column) for column in zip(*pairs))
            in_waves = len(np.unique(tiles * _MIX + waves))
            found[buffer] = len(tiles) / in_waves, in_waves / len(np.unique(tiles))
        return found

    def multicast(self, buffer: Buffer) -> float:
        """How many PEs a read of the chip's cache serves."""
        return (
            1.0
            if self._cache.multicast == 1
            else min(self.sharing.get(buffer, (1, 1))[0], self._cache.multicast)
        )

    def expected_bytes(self) -> tuple[float, float]:
        """Through the chip's cache and through main memory, roughly, and without a simulation."""
        moved = {use: x for use, x in self.moved_bytes.items() if is_main_memory(use[0].copies(0)[0][1])}
        if not self._cache.size_mib:
            return 0.0, sum(moved.values())
        through_cache = through_memory = 0.0
        for (buffer, is_write), nbytes in moved.items():
            reach = self.reach_bytes(buffer, is_write) * len(self._chips)
            stays = is_write or 2 * reach <= self._cache.size_mib * 2**20
            through_cache += nbytes / (1 if is_write else self.multicast(buffer))
            through_memory += min(nbytes, reach * (1 if stays else self.sharing.get(buffer, (1, 1))[1]))
        return through_cache, through_memory

    @cached_property
    def atomic_turns(self) -> float:
        """The atomics on the launch's busiest cell, over all its atomic transfers on a chip."""
        found, count = defaultdict(list), 0
        for group, transfers in zip(self._kernel.groups, self.groups):
            for op in (group.ops[index] for index in transfers.kinds):
                if op.access and op.name == "atomic":
                    found[op.access.tensor.buffer].append((op.access, len(group)))
                    count += len(group)
        return max(map(_most_overlapping, found.values()), default=0) / max(count, 1)

    @property
    def stays_home(self) -> bool:
        """Whether every transfer spreads evenly over the main memory of the chip that issues it."""
        places = (
            place for kind in self.kinds for shard, _ in kind.shards for place in kind.buffer.copies(shard)
        )
        return not self.has_shards or all(place == (chip, IN_HBM) for place in places for chip in self._chips)

    def spread_uses(self) -> list[tuple[Spread, int]]:
        """Each spread over the DRAM's channels and banks, and how many transfers of one chip have it."""
        uses = np.zeros(len(self.kinds), np.int64)
        for group, found in zip(self._kernel.groups, self.groups):
            for kinds in found.kinds.values():
                np.add.at(uses, kinds, len(group) // len(kinds))
        each = -(-uses // len(self._chips))
        return [(kind.spread, count) for kind, count in zip(self.kinds, each.tolist()) if kind.spread]

    def distinct_tiles(self) -> dict[Buffer, tuple[Array, Array]]:
        """For each buffer that is read, the names of its distinct tiles and the bytes of each."""
        found = defaultdict(list)
        for group, transfers in zip(self._kernel.groups, self.groups):
            for index, tiles in transfers.tiles.items():
                op, kinds = group.ops[index], transfers.kinds[index]
                if op.access and op.name == "load" and not op.access.tensor.buffer.homes:
                    names, first = np.unique(tiles, return_index=True)
                    found[op.access.tensor.buffer].append((names, self.nbytes[kinds[first % len(kinds)]]))
        distinct = {}
        for buffer, pairs in found.items():
            names, first = np.unique(np.concatenate([names for names, _ in pairs]), return_index=True)
            distinct[buffer] = names, np.concatenate([sizes for _, sizes in pairs])[first]
        return distinct


def _most_overlapping(accesses: list[tuple[Access, int]]) -> float:
    """How many of the programs' accesses meet at one byte. Of very many, an even sample is counted."""
    step = -(-sum(math.prod(access.shape) * count for access, count in accesses) // _LANES_AT_ONCE)
    starts, stops, first = [], [], 0
    for access, count in accesses:
        if len(rows := np.arange(-first % step, count, step)):
            runs = byte_runs(access.select(rows), len(rows))
            starts.append(runs.starts)
            stops.append(runs.stops)
        first += count
    begun = np.sort(np.concatenate(starts))
    open_runs = np.arange(1, len(begun) + 1) - np.searchsorted(np.sort(np.concatenate(stops)), begun, "right")
    return float(max(open_runs.max(initial=0) - 1, 0) * step)


def _split_by_shard(access: Access, count: int, nbytes: Array) -> tuple[list[Shards], Array]:
    """The distinct ways in which programs' bytes fall on the shards, and a column that says which is whose."""
    buffer, item = access.tensor.buffer, access.dtype.itemsize
    size, last = max(buffer.shard_bytes, 1), max(len(buffer.homes) - 1, 0)
    lows, highs = access.spans(count)
    low, high = (np.clip(np.clip(x, 0, buffer.nbytes) * item // size, 0, last) for x in (lows, highs - 1))
    keys, which = unique_rows([low, nbytes])
    splits: list[Shards] = [((shard, total),) for shard, total in keys]
    straddlers = np.flatnonzero(np.broadcast_to(low < high, count))
    if len(straddlers):
        which = np.broadcast_to(which, count).copy()
    numbers: dict[bytes, int] = {}
    at_once = max(_LANES_AT_ONCE // math.prod(access.shape), 1)
    for first in range(0, len(straddlers), at_once):
        rows = straddlers[first : first + at_once]
        below = _bytes_below_edges(byte_runs(access.select(rows), len(rows)), len(rows), size, last + 1)
        # Lanes that repeat an address are in the runs twice, but are asked for once.
        below = below * nbytes[rows % len(nbytes), None] // np.maximum(below[:, -1:], 1)
        for row, held in zip(rows.tolist(), below[:, 1:] - below[:, :-1]):
            which[row] = number = numbers.setdefault(held.tobytes(), len(splits))
            if number == len(splits):
                splits.append(tuple((shard, part) for shard, part in enumerate(held.tolist()) if part))
    return splits, which


def _bytes_below_edges(runs: Runs, count: int, size: int, shards: int) -> Array:
    """For each of `count` programs, its bytes below each multiple of `size`, from 0 to `shards` times it."""
    cells, below = count * (shards + 1), np.zeros((count, shards + 1), np.int64)
    for ends, sign in (runs.stops, 1), (runs.starts, -1):
        shard, within = np.divmod(np.minimum(ends, shards * size), size)
        cell = runs.rows * (shards + 1) + shard
        ending = np.bincount(cell, minlength=cells).reshape(count, -1)
        partial = np.bincount(cell, within, cells).astype(np.int64).reshape(count, -1)
        passing = ending.sum(axis=1, keepdims=True) - ending.cumsum(axis=1)
        below[:, 1:] += sign * (partial + size * passing)[:, :-1].cumsum(axis=1)
    return below


def _tile_names(access: Access) -> Array:
    item = access.dtype.itemsize
    axes = sorted(
        (stride * item, size) for stride, size in zip(access.strides, access.shape) if stride and size > 1
    )
    names = (access.base * item + access.tensor.buffer.address) * _MIX + (hash((item, *axes)) >> 1)
    bounds = [] if access.mask is None else [*access.mask.starts, *access.mask.stops, *access.mask.terms]
    for position, part in enumerate((*access.terms, *bounds)):
        if part is not None:
            flat = part.reshape(len(part), -1)
            weights = (np.arange(1, flat.shape[1] + 1) + (position << 24)) * _MIX
            names = names + (flat * (weights ^ (weights >> 29))).sum(axis=1)
    return names
