"""The time of a matrix product, for many candidate tilings at once: pipelined loops that run in waves."""

import math
from typing import Any

import numpy as np

from tapein.estimates import Cache, Costs, TransferCost, smooth_max

from .gemm_kernels import LANE_STEPS
from .gemm_product import Blocks, Operand, ceil_div

_UNBUFFERED = 1.04
"""Without prefetch, only its neighbours hide a program's waits, and they do not always fall in step."""


class Pipeline:
    """Each program takes `steps` of two loads and a dot. There are `splits` programs for each tile."""

    def __init__(self, costs: Costs, blocks: Blocks, splits: Any, steps: Any) -> None:
        self.blocks, self.splits, self.steps = blocks, splits, steps
        self.costs, self.chip, self.product = costs, blocks.chip, blocks.product
        product = self.product
        m, n = np.minimum(blocks.rows, product.m), np.minimum(blocks.cols, product.n)
        k = ceil_div(product.k * product.taps, steps * splits)  # the mean, since the last step is cut short
        k = np.where(steps * splits * blocks.k > 1.1 * product.k * product.taps, k, blocks.k)
        self.down, self.across = ceil_div(product.m, m), ceil_div(product.n, n)
        self.programs = product.batch * self.down * self.across * splits
        self.filled = product.m / (self.down * m), product.n / (self.across * n)
        self.whole_programs = product.batch * (product.m // m) * (product.n // n) * splits
        a, b, c = product.a, product.b, product.c
        self.band = self._band()
        self.load_bytes = k * (m * a.itemsize + n * b.itemsize * product.b_count / b.packing)
        a_missed, b_missed = ([self._missed_shares(x)[side] for x in costs.caches] for side in (0, 1))
        self.load_a = self._transfer(a, (m, k), missed=a_missed)
        load_b = self._transfer(b, (ceil_div(k, b.packing), n), missed=b_missed)
        self.load_b = TransferCost._make([*(x * product.b_count for x in load_b[:3]), load_b.latency_ns])
        self.store = self._transfer(c, (m, n), is_write=True)
        # Only dots into one sum can run on from each other.
        scales_sums = product.half_on_lanes and b.packing > 1
        chained = product.b_count == 1 and not (product.step_ops or scales_sums)
        rows, cols, depth = (m, n, k) if self.chip.matrix.skips_padding else (blocks.m, blocks.n, blocks.k)
        one_dot_ns = costs.dot_ns(rows, cols, ceil_div(depth, b.packing), product.math, chained)
        if product.step_ops:  # a dot for each block of scales
            one_dot_ns = ceil_div(depth, product.least_k) * costs.dot_ns(
                rows, cols, product.least_k, product.math
            )
        self.dot_ns = product.b_count * b.packing * one_dot_ns / (1 + product.half_on_lanes)
        if scales_sums:
            self.dot_ns = self.dot_ns * (1 - steps // int(LANE_STEPS) / steps)
        self.fill_ns = costs.dot_ns(1, 1, 1, product.math) - costs.dot_ns(1, 1, 1, product.math, True)
        self.vector_ns = costs.vector_ns(blocks.m * blocks.k, a.vector_ops) + costs.vector_ns(
            blocks.k * blocks.n, b.vector_ops * product.b_count
        )
        self.vector_ns = self.vector_ns + costs.vector_ns(
            blocks.tile * blocks.k // product.least_k, product.step_ops
        )
        self.dot_ns = self.dot_ns + costs.dot_stall_ns(self.vector_ns)
        self.finish_ns = costs.vector_ns(blocks.tile, product.finish.plain_ops, product.finish.special_ops)
        self.load_ns = self.load_a.own_ns + self.load_b.own_ns
        self.latency_ns = np.maximum(self.load_a.latency_ns, self.load_b.latency_ns)

    def _transfer(self, of: Operand, shape: tuple[Any, Any], **how: Any) -> TransferCost:
        cost = self.costs.transfer(shape, of.strides, of.itemsize, programs=self.programs, **how)
        if of.home == "memory":
            return cost
        is_local = of.home == "every_tcm" and not how.get("is_write")
        return self.costs.between_tcms(cost.own_ns, math.prod(shape) * of.itemsize * (not is_local))

    def _band(self) -> Any:
        """As many rows of tiles as keep their part of `a` in the cache, and at least a square wave."""
        blocks, product = self.blocks, self.product
        row_bytes = blocks.rows * product.k * product.a.itemsize
        square = np.sqrt(self.chip.pe.count * blocks.cols / blocks.rows)
        most = np.clip(np.maximum(self.costs.cache_bytes / 3 // row_bytes, square), 1, self.down)
        return ceil_div(self.down, ceil_div(self.down, most.astype(np.int64)))

    def _missed_shares(self, cache: Cache) -> tuple[Any, Any]:
        """The share of the loads of a, and of b, that miss a cache. Each of its instances fetches for itself."""
        blocks, product, instances = self.blocks, self.product, self.chip.pe.count / cache.pes
        a_bytes = self.band * blocks.rows * product.k * product.a.itemsize
        wave_across = np.clip(cache.pes / self.band, 1, self.across)
        a_uses = np.where(
            a_bytes < cache.size_bytes / 2, np.maximum(self.across / instances, wave_across), wave_across
        )
        b_held = product.k * product.taps * product.n * product.b.itemsize + a_bytes < cache.size_bytes
        b_uses = np.maximum(
            np.where(b_held, self.down, self.band) / instances, np.minimum(self.band, cache.pes)
        )
        return 1 / (a_uses * (product.taps if cache.is_at_ports else 1)), 1 / b_uses

    def _shared_ns(self) -> tuple[Any, Any]:
        """The time for which all programs together occupy the busiest link or cache, and main memory."""
        a, b, store, finish = self.load_a, self.load_b, self.store, self.product.finish
        rows, cols = self.filled
        written = np.where(
            self.splits > 1, self.product.sum_bytes, self.product.c.itemsize + finish.loaded_bytes
        )
        stored = rows * cols * written / self.product.c.itemsize
        shared = self.steps * (rows * a.shared_ns + cols * b.shared_ns) + stored * store.shared_ns
        hbm = self.steps * (rows * a.hbm_ns + cols * b.hbm_ns) + stored * store.hbm_ns
        return self.programs * shared, self.programs * hbm

    def _throttling_ns(self, turns: Any, memory_ns: Any) -> Any:
        """Under a power limit, tiles that move more bytes lower the clock. A GPU's libraries do not allow for that."""
        product, steps = self.product, self.programs * self.steps
        if self.chip.has_warps:
            return 0
        return self.costs.throttling_ns(
            turns * self.steps * self.dot_ns,
            memory_ns,
            product.products,
            product.math,
            steps * self.load_bytes,
            steps * 2 * self.blocks.tile * product.b_count * product.sum_bytes,
        )

    def enough_programs(self, stages: Any) -> Any:
        """On a PE, to hide all their waits. More would only fetch at once at the start, and share out the work worse."""
        if self.chip.has_warps:  # a GPU fills up regardless
            return np.full_like(self.programs * stages, self.chip.usual_programs)
        step_ns = np.maximum(np.maximum(self.dot_ns, self.vector_ns), self.load_ns)
        waits_ns = self.latency_ns + self.store.latency_ns + self.costs.dispatch_ns + self.costs.retire_ns
        for_loads = (self.latency_ns + step_ns) / (np.minimum(stages, self.steps) * step_ns)
        enough = 2 + np.floor(2 * np.maximum(for_loads, waits_ns / (self.steps * step_ns)) - 1).clip(0)
        return np.minimum(enough, self.chip.usual_programs).astype(np.int64)

    def _residents(self, stages: Any) -> Any:
        tcm, registers = self.blocks.room(np.minimum(stages, self.steps))
        count = np.minimum(self.enough_programs(stages), ceil_div(self.programs, self.chip.pe.count))
        for capacity, needed in ((self.chip.tcm_bytes, tcm), (self.chip.register_bytes, registers)):
            count = np.where(needed > 0, np.minimum(count, capacity // np.maximum(needed, 1)), count)
        return np.maximum(count, 1)

    def _turns(self) -> Any:
        """Programs on the busiest PE. Tiles at the edges are cheaper, and fill gaps between the whole ones."""
        pes, edges = self.chip.pe.count, self.programs - self.whole_programs
        edge_size = (self.programs * self.filled[0] * self.filled[1] - self.whole_programs) / np.maximum(
            edges, 1
        )
        cost = 0.6 + 0.4 * edge_size if self.chip.matrix.skips_padding else 1
        whole_turns = ceil_div(self.whole_programs, pes)
        return whole_turns + (ceil_div(self.programs, pes) - whole_turns) * cost

    def _ends_ns(self, stages: Any) -> tuple[Any, Any, Any]:
        """A program's first step and its store: without the transfers, and with them in the first and later waves."""
        chip, a, b, store = self.chip, self.load_a, self.load_b, self.store
        waits_ns = self.costs.dispatch_ns + self.latency_ns + store.latency_ns
        bare_ns = waits_ns + self.dot_ns + self.vector_ns + self.fill_ns + self.finish_ns
        # PEs start and end together, so their first loads and last stores queue for the shared parts.
        busy = np.minimum(self.programs, chip.pe.count)
        crowd_ns = busy * np.maximum(a.shared_ns + b.shared_ns, a.hbm_ns + b.hbm_ns)
        if not chip.has_warps:  # the last PE's first load waits behind all the stages of the others
            crowd_ns = crowd_ns * np.where(self.dot_ns > crowd_ns, np.minimum(stages, self.steps), 1)
        store_ns = np.maximum(store.own_ns, busy * np.maximum(store.shared_ns, store.hbm_ns))
        first_ns = bare_ns + np.maximum(self.load_ns, crowd_ns) + store_ns
        return (
            bare_ns,
            first_ns,
            self.costs.retire_ns + (first_ns + bare_ns + self.load_ns + store.own_ns) / 2,
        )

    def time_ns(self, stages: Any) -> Any:
        """The longest of three limits: a program's own waits, its PE's units, and the shared parts."""
        steps, turns, residents = self.steps, self._turns(), self._residents(stages)
        waves = np.maximum(turns / residents, ceil_div(self.whole_programs, self.chip.pe.count * residents))
        bare_ns, first_ns, later_ns = self._ends_ns(stages)
        step_ns = np.maximum(np.maximum(self.dot_ns, self.vector_ns), self.load_ns)
        round_trip_ns = self.load_ns + self.latency_ns + self.vector_ns + self.dot_ns
        period_ns = np.maximum(step_ns, round_trip_ns / stages)
        waiting_ns = first_ns + (waves - 1) * later_ns + waves * (steps - 1) * period_ns
        vector_ns = steps * self.vector_ns + self.finish_ns + self.costs.vector_ns(self.blocks.tile)
        program_ns = np.maximum(
            np.maximum(steps * self.load_ns, self.store.own_ns),
            np.maximum(steps * self.dot_ns + self.fill_ns, vector_ns),
        )
        # Short steps let an SM's programs end together, so that it takes more than its share of the last ones.
        last = self.programs % (self.chip.pe.count * residents) * (turns > residents)
        chance = self.chip.has_warps * 0.7 * self.latency_ns / (self.latency_ns + step_ns)
        turns = turns + chance * (np.minimum(last, residents) - ceil_div(last, self.chip.pe.count))
        exposed_ns = (waves - 1) * np.maximum(later_ns - step_ns, 0) / residents**2
        working_ns = first_ns + (steps - 1) * step_ns + (turns - 1) * program_ns + exposed_ns
        # However few the last programs are, they run after the others have had the shared parts.
        tail_ns = (
            (steps - 1) * period_ns * (self.whole_programs > self.chip.pe.count * residents) * (last > 0)
        )
        shared_ns, hbm_ns = self._shared_ns()
        memory_ns = smooth_max(shared_ns, hbm_ns)
        memory_ns = np.maximum(memory_ns, memory_ns * (1 - last / self.programs) + tail_ns)
        launch_ns = smooth_max(np.maximum(waiting_ns, working_ns), memory_ns + bare_ns)
        launch_ns *= np.where((stages == 1) & (steps > 1), _UNBUFFERED, 1)
        return self.costs.launch_ns() + launch_ns + self._reducing_ns() + self._throttling_ns(turns, hbm_ns)

    def _reducing_ns(self) -> Any:
        """The partial sums of a split k are read back and added: by one split of each tile, or by a second launch."""
        chip, product, finish = self.chip, self.product, self.product.finish
        adders = (
            np.minimum(self.programs // self.splits, chip.pe.count) if product.one_launch else chip.pe.count
        )
        share = ceil_div(product.batch * product.m * product.n, adders)
        load = self.costs.transfer((self.splits * share,), (1,), product.sum_bytes)
        memory_ns = adders * np.maximum(load.shared_ns, 0 if self.costs.cache_bytes else load.hbm_ns)
        adding_ns = self.costs.vector_ns(share, self.splits + finish.plain_ops, finish.special_ops)
        working_ns = np.maximum(load.own_ns, memory_ns) + adding_ns + 2 * self.store.latency_ns
        if product.one_launch:
            return (self.splits > 1) * (
                working_ns + ceil_div(self.splits, chip.pe.stages) * self.store.latency_ns
            )
        return (self.splits > 1) * (working_ns + self.costs.launch_ns())
