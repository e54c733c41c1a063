"""Choosing the tiles of a matrix product for a chip. Convolutions and experts are such products too.

Every candidate is priced at once, as a NumPy column, by a model of a pipelined loop that runs in waves.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tapein import Chip, InputError, as_dtype
from tapein.estimates import Costs, TransferCost

from .tiling import powers_of_2, working_bytes

MOST_BLOCK_ELEMENTS = 1 << 20
"""The kernel language's limit."""
_MOST_SIDE, _MOST_DEPTH = 2048, 4096
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_CANDIDATES = 8
# Each doubling of the loop's steps must gain this share of the time, since steps cost host time.
_STEP_TAX = 0.01


class Operand(NamedTuple):
    """A matrix in memory, and what the kernel does to each block of it before the dot."""

    itemsize: int
    strides: tuple[int, ...]  # of rows and columns
    vector_ops: float = 0
    temporary_bytes: float = 0  # for each element, beside the loaded block
    packing: int = 1  # rows that share an element


class Finish(NamedTuple):
    """What the kernel does to its sums before it stores them."""

    plain_ops: int = 0
    special_ops: int = 0
    temporary_bytes: int = 0  # for each element, beside the sum
    loaded_bytes: int = 0
    sliced: bool = True  # whether the kernel can finish a tile in parts


@dataclass(frozen=True)
class Product:
    """`batch` times (m x k) @ (k x n). The loop over k runs `taps` times, as it does in a convolution."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand
    math: str
    accumulator: str = "f32"
    batch: int = 1
    taps: int = 1
    finish: Finish = field(default_factory=Finish)
    b_count: int = 1  # matrices like b that each step multiplies, each into a sum of its own


class Wishes(NamedTuple):
    """What the caller has settled. The rest is chosen."""

    block_m: int | None = None
    block_n: int | None = None
    block_k: int | None = None
    num_stages: int | None = None
    split_k: int | None = 1


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_stages: int | None
    split_k: int
    band: int  # programs sweep this many rows of tiles together, to share operands in the cache
    parts: int  # the sums are finished in this many slices, to save room
    estimate_ns: float

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that every kernel of this family takes."""
        blocks = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return blocks | {"PARTS": self.parts, "num_stages": self.num_stages}


def rank_tiles(chip: Chip, product: Product, wishes: Wishes | None = None) -> list[Tiles]:
    """The best few, best first. The last is the smallest, in case none of the others fits."""
    wishes = wishes or Wishes()
    for name, value in wishes._asdict().items():
        if value is not None and (value < 1 or (name.startswith("block") and value & (value - 1))):
            kind = "a power of two" if name.startswith("block") else "1 or more"
            raise InputError(f"{name} must be {kind}, not {value}.")
    return list(_ranked(Costs(chip), product, wishes))


@functools.lru_cache(maxsize=4096)
def _ranked(costs: Costs, product: Product, wishes: Wishes) -> tuple[Tiles, ...]:
    every = _Candidates(costs, product, *_sides(product, wishes))
    smallest = every.take(np.arange(1))
    fitting = every.take(np.flatnonzero(every.fits(wishes.num_stages or 1)))
    best = fitting.best(wishes, _CANDIDATES) if len(fitting.bm) else []
    if best and all(wishes[:3]):  # only the split is left to choose
        return tuple(tiles._replace(num_stages=wishes.num_stages) for tiles in best)
    (fallback,) = smallest.best(
        wishes._replace(num_stages=wishes.num_stages or 1, split_k=wishes.split_k or 1), 1
    )
    return (*best, fallback._replace(num_stages=wishes.num_stages))


def _sides(product: Product, wishes: Wishes) -> list[Any]:
    sizes = (
        (product.m, _MOST_SIDE, 1),
        (product.n, _MOST_SIDE, 1),
        (product.k, _MOST_DEPTH, product.b.packing),
    )
    sides = [[given] if given else powers_of_2(*size) for given, size in zip(wishes, sizes)]
    return [column.ravel() for column in np.meshgrid(*sides, indexing="ij")]


def _ceil(amount: Any, step: Any) -> Any:
    return -(-amount // step)


class _Candidates:
    """Columns of block sizes."""

    def __init__(self, costs: Costs, product: Product, bm: Any, bn: Any, bk: Any) -> None:
        self.costs, self.chip, self.product = costs, costs.chip, product
        self.bm, self.bn, self.bk = bm, bn, bk
        self.sum_bytes = as_dtype(product.accumulator).itemsize
        temporary = product.finish.temporary_bytes
        whole = bm * bn * (product.b_count * self.sum_bytes + temporary)
        is_crowded = whole * (2 if temporary > self.sum_bytes else 1) > working_bytes(self.chip)
        self.parts = np.where(is_crowded & (temporary > 0 and product.finish.sliced), np.minimum(bm, 4), 1)

    def take(self, rows: Any) -> "_Candidates":
        return _Candidates(self.costs, self.product, self.bm[rows], self.bn[rows], self.bk[rows])

    def room(self, stages: Any) -> tuple[Any, Any]:
        """Bytes of TCM and of registers that a program needs."""
        product, tile = self.product, self.bm * self.bn
        direct = converted = temporary = 0 * tile
        for operand, count, elements in (
            (product.a, 1, self.bm * self.bk),
            (product.b, product.b_count, self.bk * self.bn),
        ):
            staged = count * stages * (_ceil(elements * operand.itemsize // operand.packing, 16) * 16)
            direct, converted = (
                (direct, converted + staged) if operand.vector_ops else (direct + staged, converted)
            )
            temporary = temporary + elements * operand.temporary_bytes
        sums = tile * product.b_count * self.sum_bytes
        if product.accumulator not in ("f32", "i32", "f64"):
            temporary = temporary + 4 * tile
        finishing = tile * product.finish.temporary_bytes // self.parts
        if self.chip.register_bytes:
            return direct, sums + np.maximum(converted + temporary, finishing)
        return sums + np.maximum(direct + converted + temporary, finishing), 0 * tile

    def fits(self, stages: Any) -> Any:
        tcm, registers = self.room(stages)
        largest = np.maximum(self.bm * self.bn, self.bk * np.maximum(self.bm, self.bn))
        return (
            (tcm <= self.chip.tcm_bytes)
            & (registers <= self.chip.register_bytes)
            & (largest <= MOST_BLOCK_ELEMENTS)
        )

    def best(self, wishes: Wishes, count: int) -> list[Tiles]:
        """Cross these blocks with the depths of prefetch and the splits of k that are worth trying."""
        product, pes = self.product, self.chip.pe.count
        depths = np.array([wishes.num_stages] if wishes.num_stages else range(1, self.chip.pe.stages + 1))
        splits = np.array([wishes.split_k] if wishes.split_k else _SPLITS)[:, None]
        whole = _ceil(product.k, self.bk)
        steps = _ceil(whole, splits)
        tiles = product.batch * _ceil(product.m, self.bm) * _ceil(product.n, self.bn)
        useful = (splits == splits[0]) | ((_ceil(whole, steps) == splits) & (tiles * splits <= 2 * pes))
        if (_ceil(whole, steps) == splits[0]).any():  # a split that was asked for needs steps enough
            useful &= _ceil(whole, steps) == splits
        which, rows = np.nonzero(useful)
        chosen, steps = self.take(rows), steps[which, rows]
        splits = _ceil(whole[rows], steps)
        loop = _Loop(chosen, splits, steps * product.taps)
        times = loop.time_ns(depths[:, None])
        allowed = chosen.fits(np.minimum(depths[:, None], loop.steps)) | (depths[:, None] == depths[0])
        scores = np.where(allowed, times, np.inf) * (
            1 + _STEP_TAX * np.log2(loop.programs * (loop.steps + 2))
        )
        depth = len(depths) - 1 - np.argmin(scores[::-1], axis=0)  # the deepest of equals
        order = np.argsort(scores.min(axis=0), kind="stable")[:count]
        columns = chosen.bm, chosen.bn, chosen.bk, depths[depth], splits, loop.band, chosen.parts
        return [
            Tiles._make([*(int(column[row]) for column in columns), float(times[depth[row], row])])
            for row in order
        ]


class _Loop:
    """The time of a launch, for columns of candidates."""

    def __init__(self, blocks: _Candidates, splits: Any, steps: Any) -> None:
        self.blocks, self.splits, self.steps = blocks, splits, steps
        self.costs, self.chip, self.product = blocks.costs, blocks.chip, blocks.product
        costs, product = self.costs, self.product
        m, n = np.minimum(blocks.bm, product.m), np.minimum(blocks.bn, product.n)
        k = _ceil(product.k * product.taps, steps * splits)  # the mean, since the last step is cut short
        k = np.where(steps * splits * blocks.bk > 1.1 * product.k * product.taps, k, blocks.bk)
        self.down, self.across = _ceil(product.m, m), _ceil(product.n, n)
        self.programs = product.batch * self.down * self.across * splits
        self.filled = product.m / (self.down * m), product.n / (self.across * n)
        self.whole_programs = product.batch * (product.m // m) * (product.n // n) * splits
        a, b, c = product.a, product.b, product.c
        self.load_a = costs.transfer((m, k), a.strides, a.itemsize)
        load_b = costs.transfer((_ceil(k, b.packing), n), b.strides, b.itemsize)
        self.load_b = TransferCost._make([*(x * product.b_count for x in load_b[:3]), load_b.latency_ns])
        self.store = costs.transfer((m, n), c.strides, c.itemsize, is_write=True)
        chained = product.b_count == 1  # dots that alternate between sums cannot run on from each other
        self.dot_ns = (
            product.b_count * b.packing * costs.dot_ns(m, n, _ceil(k, b.packing), product.math, chained)
        )
        self.fill_ns = costs.dot_ns(1, 1, 1, product.math) - costs.dot_ns(1, 1, 1, product.math, True)
        self.vector_ns = costs.vector_ns(blocks.bm * blocks.bk, a.vector_ops) + costs.vector_ns(
            blocks.bk * blocks.bn, b.vector_ops * product.b_count
        )
        self.band = self._band()

    def _band(self) -> Any:
        """As many rows of tiles as keep their part of `a` in the cache, and at least a square wave."""
        blocks, product = self.blocks, self.product
        row_bytes = blocks.bm * product.k * product.a.itemsize
        square = np.sqrt(self.chip.pe.count * blocks.bn / blocks.bm)
        most = np.clip(np.maximum(self.chip.cache.size_mib * 2**20 / 3 // row_bytes, square), 1, self.down)
        return _ceil(self.down, _ceil(self.down, most.astype(np.int64)))

    def _missed_shares(self) -> tuple[Any, Any]:
        """The share of the loads of a, and of b, that reach the HBM."""
        blocks, product, capacity = self.blocks, self.product, self.chip.cache.size_mib * 2**20
        if not capacity:
            return 1.0, 1.0
        a_bytes = self.band * blocks.bm * product.k * product.a.itemsize
        wave_across = np.clip(self.chip.pe.count / self.band, 1, self.across)
        a_uses = np.where(a_bytes < capacity / 2, self.across, wave_across) * product.taps
        b_held = product.k * product.taps * product.n * product.b.itemsize + a_bytes < capacity
        return 1 / a_uses, 1 / np.where(b_held, self.down, self.band)

    def _memory_ns(self) -> Any:
        """The time for which all programs together occupy the busier of the shared parts."""
        a, b, store, finish = self.load_a, self.load_b, self.store, self.product.finish
        (rows, cols), (a_missed, b_missed) = self.filled, self._missed_shares()
        written = np.where(
            self.splits > 1, self.blocks.sum_bytes, self.product.c.itemsize + finish.loaded_bytes
        )
        stored = rows * cols * written / self.product.c.itemsize
        shared = self.steps * (rows * a.shared_ns + cols * b.shared_ns) + stored * store.shared_ns
        hbm = self.steps * (rows * a_missed * a.hbm_ns + cols * b_missed * b.hbm_ns) + stored * store.hbm_ns
        return self.programs * _softly_max(shared, hbm)

    def _residents(self, stages: Any) -> Any:
        tcm, registers = self.blocks.room(np.minimum(stages, self.steps))
        count = np.minimum(self.chip.pe.max_programs, _ceil(self.programs, self.chip.pe.count))
        for capacity, needed in ((self.chip.tcm_bytes, tcm), (self.chip.register_bytes, registers)):
            count = np.where(needed > 0, np.minimum(count, capacity // np.maximum(needed, 1)), count)
        return np.maximum(count, 1)

    def time_ns(self, stages: Any) -> Any:
        chip, finish, steps, tile = (
            self.chip,
            self.product.finish,
            self.steps,
            self.blocks.bm * self.blocks.bn,
        )
        a, b, store, pes = self.load_a, self.load_b, self.store, self.chip.pe.count
        load_ns, latency_ns = a.own_ns + b.own_ns, np.maximum(a.latency_ns, b.latency_ns)
        compute_ns = self.dot_ns + self.vector_ns
        step_ns = np.maximum(np.maximum(self.dot_ns, self.vector_ns), load_ns)
        finish_ns = self.costs.vector_ns(tile, finish.plain_ops, finish.special_ops)
        # PEs start and end together, so their first loads and last stores queue for the shared parts.
        busy = np.minimum(self.programs, pes)
        a_missed, b_missed = self._missed_shares()
        crowd_ns = busy * np.maximum(a.shared_ns + b.shared_ns, a_missed * a.hbm_ns + b_missed * b.hbm_ns)
        store_ns = np.maximum(store.own_ns, busy * np.maximum(store.shared_ns, store.hbm_ns))
        dispatch_ns = chip.pe.dispatch_cycles / chip.clock_ghz
        unhidden_ns = dispatch_ns + latency_ns + compute_ns + self.fill_ns + finish_ns + store.latency_ns
        first_ns = unhidden_ns + np.maximum(load_ns, crowd_ns) + store_ns
        later_ns = (first_ns + unhidden_ns + load_ns + store.own_ns) / 2

        # Tiles at the edges are cheaper, and fill the gaps between the whole ones.
        mean_turns = self.programs * (1 + self.filled[0] * self.filled[1]) / 2 / pes
        turns = np.clip(mean_turns + 0.5, _ceil(self.whole_programs, pes), _ceil(self.programs, pes))
        residents = self._residents(stages)
        waves = np.maximum(turns / residents, _ceil(self.whole_programs, pes * residents))
        period_ns = np.maximum(step_ns, (load_ns + latency_ns + compute_ns) / stages)
        alone_ns = first_ns + (waves - 1) * later_ns + waves * (steps - 1) * period_ns
        units_ns = np.maximum(
            np.maximum(steps * step_ns, steps * self.vector_ns + finish_ns + self.costs.vector_ns(tile)),
            np.maximum(steps * self.dot_ns + self.fill_ns, store.own_ns),
        )
        exposed_ns = (waves - 1) * np.maximum(later_ns - step_ns, 0) / residents**2
        together_ns = first_ns + (steps - 1) * step_ns + (turns - 1) * units_ns + exposed_ns
        pe_ns = np.maximum(alone_ns, together_ns)
        return (
            chip.launch_overhead_ns
            + _softly_max(pe_ns, self._memory_ns() + unhidden_ns)
            + self._reducing_ns()
        )

    def _reducing_ns(self) -> Any:
        """A second launch reads the partial sums of a split k back, and adds them."""
        chip, product = self.chip, self.product
        share = _ceil(product.batch * product.m * product.n, chip.pe.count)
        load = self.costs.transfer((self.splits * share,), (1,), self.blocks.sum_bytes)
        memory_ns = chip.pe.count * np.maximum(load.shared_ns, 0 if chip.cache.size_mib else load.hbm_ns)
        adding_ns = self.costs.vector_ns(
            share, self.splits + product.finish.plain_ops, product.finish.special_ops
        )
        working_ns = np.maximum(load.own_ns, memory_ns) + adding_ns + 2 * self.store.latency_ns
        return (self.splits > 1) * (chip.launch_overhead_ns + working_ns)


def _softly_max(one: Any, other: Any) -> Any:
    """Two limits that are nearly equal get in each other's way."""
    return np.maximum(one, other) + 0.05 * np.minimum(one, other) ** 2 / np.maximum(one, other)
