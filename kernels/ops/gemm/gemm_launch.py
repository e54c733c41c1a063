"""Launching a matrix product with any of its kernels: its variant, its tiles, and the sum of a split k."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tapein.language as tl
from tapein import Chip, Device, Tensor, cdiv, next_power_of_2
from tapein.estimates import Costs, available_chip

from ...mapping import NEAR_ROOFLINE, checked, contenders
from ...tiling import home_in, stream_block
from .gemm_epilogue import Epilogue
from .gemm_kernels import sum_partials_kernel
from .gemm_product import Operand, Product
from .gemm_tiles import TileConstraints, Tiles, rank_tiles
from .multicast_plan import Plan, ranked_plans

RULES = Path(__file__).parents[2] / "rules" / "gemm.rules.json"
VARIANTS = ("whole_k", "split_k", "split_k_one_launch", "multicast")
"""The middle two split k across PEs wherever the estimate says that it pays.

"split_k" adds the partial sums in a second launch. "split_k_one_launch" saves that launch's overhead, but
its programs steer on an atomic counter, so they are traced one by one, which takes the host far longer.
"multicast" fetches each operand once for a row or a column of PEs, where the operands allow it.
"""
SHARING = ("if_faster", "never")
"""Whether multicast may take the place of another variant."""
# The estimate with multicast, over that without.
_WORTH_A_CHEAP_TRIAL, _LIKELY_FASTER, _SURELY_FASTER = 1.05, 0.88, 0.6
_PLANS_TRIED = 5
_FEW_MULTICAST_STEPS = 600  # of all the PEs together
_NEAR_ENOUGH_IN_A_MODEL = 0.88  # of the roofline
_MAX_MULTICAST_STEPS = 512  # each costs the host several times what a plain one does
STEP_BYTES = (0, 64, 128, 256, 512)
"""The GEMM kernels of GPUs take short steps along k, which sets the time of a small product. 0 is no limit."""

KERNEL_TYPES = {
    "f64": tl.float64,
    "f32": tl.float32,
    "f16": tl.float16,
    "bf16": tl.bfloat16,
    "f8e4m3": tl.float8e4nv,
    "f8e5m2": tl.float8e5,
    "i32": tl.int32,
    "i8": tl.int8,
}


class Start(NamedTuple):
    """The grid of a product's kernel, and the arguments that all those kernels take."""

    grid: tuple[int, ...]
    target: Epilogue
    meeting: tuple[Tensor, Epilogue] | None
    sizes: tuple[Any, ...]  # the batch's shape, m, n, k, the span of a split, and the band
    options: dict[str, Any]


def operand(tensor: Tensor, math_dtype: str, strides: tuple[int, ...] | None = None) -> Operand:
    """A tensor's last two axes, as the choice of tiles sees them. One of another dtype is cast."""
    *_, row_stride, col_stride = strides or tensor.strides
    if math_dtype.startswith("f8") and not tensor.device.chip.matrix.native_rate(math_dtype):
        math_dtype = "f16"  # `tl.dot` widens it
    casts = tensor.dtype != math_dtype
    temporary_bytes = casts * KERNEL_TYPES[math_dtype].itemsize
    return Operand(tensor.itemsize, (row_stride, col_stride), casts, temporary_bytes, home=home_in(tensor))


def with_batch_in_rows(a: Tensor, b: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor, Epilogue]:
    """Views with the same batch axes, at least one. Those that share `b` join m, where strides allow."""
    batch = (1, *epilogue.out.shape[:-2])
    a, b = (x.broadcast_to(batch + x.shape[-2:]) for x in (a, b))
    epilogue = epilogue.viewed(lambda x: x[None])
    while (
        a.ndim > 3
        and (b.shape[-3] == 1 or not b.strides[-3])
        and all(map(_rows_go_on, (a, *epilogue.tensors)))
    ):
        a, b, epilogue = _merged(a), b[..., 0, :, :], epilogue.viewed(_merged)
    return a, b, epilogue


def _rows_go_on(x: Tensor) -> bool:
    return 1 in x.shape[-3:-1] or x.strides[-3] == x.shape[-2] * x.strides[-2]


def _merged(x: Tensor) -> Tensor:
    shape = (*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1])
    return x.as_strided(shape, (*x.strides[:-3], x.strides[-3 if x.shape[-2] == 1 else -2], x.strides[-1]))


def launch_product(
    product: Product,
    k: int,
    dtype: str,
    constraints: TileConstraints,
    epilogue: Epilogue,
    start: Callable[[Start], None],
    preferred: Sequence[Tiles] = (),
    multicast: Callable[[Plan], None] | None = None,
    is_minor: bool = False,
) -> None:
    """`start` launches the kernel. `dtype` is that of the left operand, for the rules to match.

    The `preferred` tiles are tried before those of the estimate. `multicast` launches a plan, if the operands allow one.
    A product that `is_minor` is so small a part of its operator that no rivals are worth simulating.
    """
    dev = epilogue.out.device
    context = _context(dev, dtype, product, constraints)
    variant = dev.rules.select(RULES, "variant", context, VARIANTS)
    step_bytes = dev.rules.select(RULES, "step_bytes", context, STEP_BYTES) if dev.chip.register_bytes else 0
    product = replace(product, one_launch=variant == "split_k_one_launch", step_bytes=step_bytes)
    if constraints.split_k is None and variant == "whole_k":
        constraints = constraints._replace(split_k=1)
    chip = available_chip(dev)
    tilings = [*preferred, *rank_tiles(chip, product, constraints)]
    candidates: list[Tiles | Plan] = [*tilings]
    tried = tiles_to_try(dev, product, constraints, tilings)

    def launch(choice: Tiles | Plan) -> None:
        if isinstance(choice, Tiles):
            _launch(product, k, epilogue, choice, start)
        elif multicast is not None:
            multicast(choice)

    if multicast and variant == "multicast":
        candidates, tried = [*ranked_plans(Costs(chip), product)[:_PLANS_TRIED], *tilings], 1
    elif is_minor:
        tried = 1
    elif multicast and not chip.has_warps and _moves_much(dev, product, tilings[0]):
        plans = [x for x in ranked_plans(Costs(chip), product) if x.steps(product) <= _MAX_MULTICAST_STEPS]
        ratio = plans[0].estimate_ns / tilings[0].estimate_ns if plans else math.inf
        is_cheap = plans and plans[0].steps(product) * plans[0].rows * plans[0].cols <= _FEW_MULTICAST_STEPS
        is_promising = ratio < (
            _LIKELY_FASTER if dev.trusts_estimates else _WORTH_A_CHEAP_TRIAL if is_cheap else 1
        )
        if is_promising and dev.rules.select(RULES, "sharing", context, SHARING) == "if_faster":
            rivals = 0 if ratio < _SURELY_FASTER else tried if ratio >= _LIKELY_FASTER else 1
            shared = 2 if is_cheap and not dev.trusts_estimates else 1
            candidates = [*plans[:shared], *tilings[:rivals], *plans[shared:_PLANS_TRIED], *tilings[rivals:]]
            tried = len(plans[:shared]) + rivals
    if isinstance(candidates[0], Tiles) and not is_minor:
        candidates = [*checked_tiles(dev, product, constraints, tilings, launch)]
    dev.choose(candidates, launch, tried)


def _roofline_ns(chip: Chip, product: Product) -> float:
    m, n, k = product.m, product.n, product.k
    sized = (product.a, m * k), (product.b, k * product.taps * n / product.b.packing), (product.c, m * n)
    least_bytes = sum(count * x.itemsize for x, count in sized if x.home == "memory")
    return Costs(chip).roofline_ns(2 * product.products, product.math, product.batch * least_bytes)


def _moves_much(dev: Device, product: Product, tiles: Tiles) -> bool:
    """Whether the tiles fall short of the roofline by enough to look for another mapping."""
    enough = _NEAR_ENOUGH_IN_A_MODEL if dev.trusts_estimates else NEAR_ROOFLINE
    return _roofline_ns(dev.chip, product) < enough * tiles.estimate_ns


def tiles_to_try(dev: Device, product: Product, constraints: TileConstraints, ranked: Sequence[Tiles]) -> int:
    """How many of them `dev.choose` should simulate."""
    if any(constraints[:3]):
        return 1
    estimates_ns = [x.estimate_ns for x in ranked]
    return contenders(dev, estimates_ns, _steps(product, ranked[0]), _roofline_ns(dev.chip, product))


def checked_tiles(
    dev: Device,
    product: Product,
    constraints: TileConstraints,
    ranked: Sequence[Tiles],
    launch: Callable[[Tiles], None],
) -> Sequence[Tiles]:
    if any(constraints[:3]):
        return ranked
    return checked(dev, product, [(x.estimate_ns, x) for x in ranked], _steps(product, ranked[0]), launch)


def _steps(product: Product, tiles: Tiles) -> int:
    count = product.batch * tiles.count_of(product.m, product.n)
    return count * product.taps * cdiv(product.k, tiles.block_k)


def _context(dev: Device, dtype: str, product: Product, constraints: TileConstraints) -> dict[str, Any]:
    """What rules can match."""
    return {key: getattr(product, key) for key in ("m", "n", "k", "batch")} | {
        "dtype": dtype,
        "launch_overhead_ns": Costs(dev.chip).launch_ns(),
        "register_kib": dev.chip.pe.register_kib,
        "tcm_kib": dev.chip.pe.tcm_kib,
        "blocks_given": any(constraints[:3]),
        "outputs_per_pe": product.batch * product.m * product.n // dev.chip.pe.count,
    }


def _launch(
    product: Product, k: int, epilogue: Epilogue, tiles: Tiles, start: Callable[[Start], None]
) -> None:
    dev, (*batch, m, n), splits = epilogue.out.device, epilogue.out.shape, tiles.split_k
    grid: tuple[int, ...] = tiles.count_of(m, n), product.batch, splits
    target, meeting, scratch = epilogue.viewed(lambda x: x[None]).argument, None, []
    if splits > 1:
        scratch.append(dev.empty((splits, *epilogue.out.shape), product.accumulator, "partials"))
        if product.one_launch:
            scratch.append(dev.zeros(grid[:2], "i32", "arrivals"))
            meeting = scratch[1], target
        target = Epilogue(scratch[0]).argument
    while len(grid) > 1 and grid[-1] == 1:
        grid = grid[:-1]
    span = cdiv(cdiv(k, tiles.block_k), splits) * tiles.block_k
    start(Start(grid, target, meeting, (tuple(batch), m, n, k, span, tiles.band), tiles.options))
    if splits > 1 and meeting is None:
        sum_partials(scratch[0], epilogue)
    for tensor in scratch:
        dev.free(tensor)


def sum_partials(partials: Tensor, epilogue: Epilogue) -> None:
    """Add partials[count, *batch, m, n] along the first axis, and finish the sums. There is a batch axis."""
    dev, (count, *batch, m, n) = partials.device, partials.shape
    widest = stream_block(available_chip(dev), partials.size, 4 + partials.itemsize)
    block_s = min(next_power_of_2(count), max(widest // 64, 1))
    block_n = min(next_power_of_2(n), widest // block_s)
    block_m = min(next_power_of_2(m), widest // block_s // block_n)
    argument = epilogue.viewed(lambda x: x[None]).argument
    sum_partials_kernel[cdiv(m, block_m) * cdiv(n, block_n), math.prod(batch)](
        partials, argument, partials.strides, tuple(batch), count, m, n, block_s, block_m, block_n
    )
