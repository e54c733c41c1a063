"""Mapping a product onto a grid of PEs that multicast their operands: its plans, their estimates, and the launch."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import tapein
from tapein import Chip, Tensor, cdiv, next_power_of_2, replicated, sharded
from tapein.estimates import Costs, smooth_max

from .gemm_epilogue import Epilogue
from .gemm_product import Product, ceil_div
from .multicast_kernel import Channel, multicast_gemm_kernel

_STAGES = 2
_MAX_SIDE, _MAX_DEPTH = 1024, 512
_MAX_SLICES = 8
_FEW_STEPS = 32  # which cost the host little
_MIN_GOOD_DEPTH = 16  # shallower tiles fetch runs too short for any memory
_PRICE_OF_TWICE_THE_STEPS = 0.03  # share of simulated time worth giving up to halve the host's


class Plan(NamedTuple):
    """A grid of PEs, the part of the output that each makes in one pass, and the depth of a step."""

    rows: int
    cols: int
    tile_m: int
    tile_n: int
    block_k: int
    estimate_ns: float = 0.0

    @property
    def block(self) -> tuple[int, int]:
        return next_power_of_2(self.tile_m), next_power_of_2(self.tile_n)

    def steps(self, product: Product) -> int:
        down, across = self.passes(product.m, product.n)
        return down * across * cdiv(product.k, self.block_k)

    def slices(self, k: int) -> int:
        """In which a pass's result is stored."""
        return min(cdiv(k, self.block_k), self.tile_m, _MAX_SLICES)

    def reads_once(self, product: Product) -> bool:
        return self.passes(product.m, product.n) == (1, 1) and self.block_k >= min(product.k, _MIN_GOOD_DEPTH)

    def passes(self, m: int, n: int) -> tuple[int, int]:
        return cdiv(m, self.rows * self.tile_m), cdiv(n, self.cols * self.tile_n)


def launch_plan(plan: Plan, a: Tensor, b: Tensor, epilogue: Epilogue, math: Any, accumulator: Any) -> None:
    """The operands and the epilogue's tensors are matrices."""
    rows, cols, tile_m, tile_n, block_k, _ = plan
    block_m, block_n = plan.block
    pes = range(rows * cols)
    across = _channel(a, [pes[row * cols : (row + 1) * cols] for row in range(rows)], 0, (block_m, block_k))
    down = _channel(b, [pes[col::cols] for col in range(cols)], 1, (block_k, block_n))
    multicast_gemm_kernel[(len(pes),)](
        *(
            a,
            b,
            epilogue.argument,
            across,
            down,
            (a.strides, b.strides),
            *epilogue.out.shape,
            a.shape[1],
            tile_m,
            tile_n,
        ),
        *(rows, cols, block_m, block_n, block_k, math, accumulator, plan.slices(a.shape[1])),
        pinned=True,
        num_stages=_STAGES,
    )
    for scratch in (*across, *down):
        a.device.free(scratch)


def _channel(operand: Tensor, teams: list[range], skew: int, tile: tuple[int, int]) -> Channel:
    """Member `team + skew` sends, as in the kernel, so the senders lie on diagonals and share no links."""
    dev, count = operand.device, len(teams)
    places = [[tapein.tcm(pe, dev.home_chip or 0) for pe in team] for team in teams]
    everyone = sharded(replicated(team) for team in places)
    senders = sharded(team[(index + skew) % len(team)] for index, team in enumerate(places))
    return Channel(
        dev.empty((count, *tile), operand.dtype, f"{operand.name}_tiles", everyone),
        dev.semaphores(count, "filled", everyone),
        dev.semaphores((count, len(teams[0])), "emptied", senders),
    )


def _tiles(size: int, teams: int) -> list[int]:
    """For each block side, the tile that shares `size` evenly over the fewest passes."""
    share = cdiv(size, teams)
    sides = (1 << shift for shift in range(min(next_power_of_2(share), _MAX_SIDE).bit_length()))
    return sorted({cdiv(share, cdiv(share, side)) for side in sides})


def _plans(chip: Chip, product: Product) -> Iterator[Plan]:
    """For each grid and each height of tile, the widest tiles that fit at a few depths."""
    m, n, k, a, b, count = product.m, product.n, product.k, product.a, product.b, chip.pe.count
    sum_bytes, finish_bytes = (
        max(product.sum_bytes, 4),
        max(product.finish.temporary_bytes, product.c.itemsize),
    )
    grids = {(min(count // (count // rows), m), min(count // rows, n)) for rows in range(1, count + 1)}
    grids |= {
        (min(count // cols, m), min(cols, n))
        for cols in range(chip.mesh_shape[1], count + 1, chip.mesh_shape[1])
    }
    depths = {min(next_power_of_2(max(k, 1)), depth) for depth in (1, 4, 16, 32, 64, 128, 256, _MAX_DEPTH)}

    def fits(plan: Plan) -> bool:
        block_m, block_n = plan.block
        sums, spare = block_m * block_n * sum_bytes, block_m * block_n * finish_bytes
        step = plan.block_k * (block_m * a.itemsize + block_n * b.itemsize)
        # A step lies in the mailboxes, and is staged twice: on its way there, and on its way to the dot.
        staged = _STAGES * step
        if chip.register_bytes:
            return step + staged <= chip.tcm_bytes and sums + spare + staged <= chip.register_bytes
        # After the only pass, the epilogue takes the room of the stages.
        others = max(spare, 2 * staged) if plan.passes(m, n) == (1, 1) else spare + 2 * staged
        return sums + step + others <= chip.tcm_bytes

    for (rows, cols), depth in itertools.product(sorted(grids), sorted(depths)):
        widths = _tiles(n, cols)[::-1]
        for tile_m in _tiles(m, rows):
            plans = (Plan(rows, cols, tile_m, tile_n, depth) for tile_n in widths)
            yield from itertools.islice(filter(fits, plans), 1)


@functools.lru_cache(maxsize=1024)
def ranked_plans(costs: Costs, product: Product) -> tuple[Plan, ...]:
    """Best first, each with its estimate."""
    plans, a, b, c = list(_plans(costs.chip, product)), product.a, product.b, product.c
    if not plans:
        return ()
    rows, cols, tile_m, tile_n, block_k = np.array([plan[:5] for plan in plans]).T
    k = max(product.k, 1)
    steps, slices = np.array([(plan.steps(product), plan.slices(k)) for plan in plans]).T
    pass_steps = ceil_div(k, block_k)
    passes = steps // pass_steps
    depth = ceil_div(k, pass_steps)  # the mean, as the last step is cut short
    left, right = (
        costs.transfer((tile_m, depth), a.strides, a.itemsize),
        costs.transfer((depth, tile_n), b.strides, b.itemsize),
    )
    store = costs.transfer((tile_m, tile_n), c.strides, c.itemsize, is_write=True)
    handshake_ns = costs.signal_ns(rows) + costs.signal_ns(cols)
    dot_ns = costs.dot_ns(tile_m, tile_n, depth, product.math, accumulating=True)
    casts_ns = costs.vector_ns(tile_m * depth, a.vector_ops) + costs.vector_ns(depth * tile_n, b.vector_ops)
    # A sender's tile passes its engine into the mailboxes, and again out of its own.
    moving_ns = (
        2 * np.maximum(left.own_ns, right.own_ns) + np.minimum(left.own_ns, right.own_ns) + handshake_ns
    )
    memory_ns = np.maximum(
        rows * left.hbm_ns + cols * right.hbm_ns, rows * left.shared_ns + cols * right.shared_ns
    )
    sharing_ns = costs.teams_on_a_link(cols) * depth * tile_n * b.itemsize / costs.push_bytes_per_ns
    step_ns = smooth_max(dot_ns, casts_ns, moving_ns, memory_ns, sharing_ns)
    # The first step and the last overlap little, and all the PEs store at once.
    storing_ns = np.maximum(store.own_ns, rows * cols * np.maximum(store.hbm_ns, store.shared_ns))
    ends_ns = costs.launch_ns() + 2 * left.latency_ns + (memory_ns + dot_ns) / 2 + moving_ns + storing_ns
    exposed_ns = np.maximum(storing_ns + slices * (moving_ns - step_ns), 0) / 2
    times_ns = steps * step_ns + ends_ns + (passes - 1) * exposed_ns
    fetching_ns = steps * (rows * left.hbm_ns + cols * right.hbm_ns) + passes * rows * cols * store.hbm_ns
    moved_bytes = depth * ((cols + 2) * rows * tile_m * a.itemsize + (rows + 2) * cols * tile_n * b.itemsize)
    sum_bytes = 2 * rows * cols * tile_m * tile_n * product.sum_bytes
    times_ns = times_ns + costs.throttling_ns(
        steps * dot_ns, fetching_ns, product.products, product.math, steps * moved_bytes, steps * sum_bytes
    )
    order = np.argsort(
        times_ns * (1 + _PRICE_OF_TWICE_THE_STEPS * np.log2(np.maximum(steps, _FEW_STEPS))), kind="stable"
    )
    return tuple(plans[at]._replace(estimate_ns=round(float(times_ns[at]))) for at in order)
