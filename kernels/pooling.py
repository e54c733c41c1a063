"""Max and average pooling."""

import math
from functools import reduce
from typing import Any

import tapein
import tapein.language as tl
from tapein import InputError, Tensor, cdiv

from .steps import Precision, accumulated, resolve_step, widened
from .strided import Strided, locate, store_tile
from .windows import (
    Sizes,
    WindowPlan,
    load_padded,
    load_taps,
    output_index,
    over_taps,
    patch_index,
    run_windows,
    shifted,
    windows_of,
)

_MODES = {"max": "max", "avg": "avg", "average": "avg", "mean": "avg"}


@tapein.jit
def taps_counted(output: tl.tensor, WINDOW: tl.constexpr, PADDING_COUNTS: tl.constexpr) -> tl.tensor:
    """How many taps of each output's window an average divides by, along one axis."""
    LOW: tl.constexpr = 0 if PADDING_COUNTS else WINDOW.before
    HIGH: tl.constexpr = WINDOW.before + WINDOW.pixels + (WINDOW.after if PADDING_COUNTS else 0)
    if LOW == 0 and (WINDOW.outputs - 1) * WINDOW.stride + WINDOW.reach <= HIGH:
        return WINDOW.size
    start = output.to(tl.int32) * WINDOW.stride
    first = tl.cdiv(tl.maximum(LOW - start, 0), WINDOW.dilation)
    return tl.maximum(tl.minimum(tl.cdiv(HIGH - start, WINDOW.dilation), WINDOW.size) - first, 1)


@tapein.jit
def averaged(
    total: tl.tensor, at: list[tl.tensor], WINDOWS: tl.constexpr, PADDING_COUNTS: tl.constexpr
) -> tl.tensor:
    return total / (
        taps_counted(at[2], WINDOWS[0], PADDING_COUNTS) * taps_counted(at[3], WINDOWS[1], PADDING_COUNTS)
    )


@tapein.jit
def pool_kernel(
    out: Strided,
    x: Strided,
    WINDOWS: tl.constexpr,
    MODE: tl.constexpr,
    FILL: tl.constexpr,
    PADDING_COUNTS: tl.constexpr,
    MATH: tl.constexpr,
    ACC: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Pools across, then down."""
    for tile in tl.range(TILES, num_stages=2):
        patch_at, at, own = patch_index(tl.program_id(0) * TILES + tile, out.shape, WINDOWS, BLOCK, STEP)
        value = widened(load_padded(x, patch_at, FILL), MATH)
        for axis, window in ((3, WINDOWS[1]), (2, WINDOWS[0])):
            taps = (shifted(value, axis, tap, window, STEP) for tap in tl.static_range(window.size))
            value = reduce(tl.maximum, taps) if MODE == "max" else accumulated(reduce(tl.add, taps), ACC)
        value = value if MODE == "max" else averaged(value, at, WINDOWS, PADDING_COUNTS)
        pointers, live = locate(out, at)
        tl.store(pointers, value.to(MATH), live & own)


@tapein.jit
def pool_taps_kernel(
    out: Strided,
    x: Strided,
    WINDOWS: tl.constexpr,
    MODE: tl.constexpr,
    FILL: tl.constexpr,
    PADDING_COUNTS: tl.constexpr,
    MATH: tl.constexpr,
    ACC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = output_index(out.shape, BLOCK)
    value: Any = None
    for part in range(cdiv(WINDOWS[0].size, BLOCK[4]) * cdiv(WINDOWS[1].size, BLOCK[5])):
        seen = widened(load_taps(x, at, part, WINDOWS, BLOCK, FILL)[0], MATH)
        if MODE == "max":
            value = over_taps(tl.max, seen) if value is None else tl.maximum(value, over_taps(tl.max, seen))
        else:
            value = accumulated(
                over_taps(tl.sum, seen) if value is None else value + over_taps(tl.sum, seen), ACC
            )
    value = value if MODE == "max" else averaged(value, at, WINDOWS, PADDING_COUNTS)
    store_tile(out, at, value.to(MATH))


def _lowest(dtype_name: str) -> float:
    dtype = tapein.as_dtype(dtype_name)
    return -math.inf if dtype.is_float and dtype.itemsize > 1 else dtype.smallest


def pool2d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    mode: str = "max",
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Tensor | None = None,
    name: str | None = None,
    precision: Precision = None,
) -> Tensor:
    """The "max" or the "avg" of each window of x[N, C, H, W]. The options mean what they do in PyTorch.

    `padding` is one number, two, or top, left, bottom and right. A new output is laid out like `x`.
    """
    if mode not in _MODES:
        raise InputError(f"pool2d: mode must be 'max' or 'avg', not {mode!r}.")
    is_max = _MODES[mode] == "max"
    step = resolve_step("pool2d", {"x": x}, {"out": out}, name, precision, exact=is_max)
    windows = windows_of(
        "pool2d", x, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode
    )
    if any(max(window.before, window.after) >= window.reach for window in windows):
        raise InputError(f"pool2d: with a padding of {padding}, some windows would hold no pixel. Use less.")
    out = step.output_tensor((*x.shape[:2], *(window.outputs for window in windows)), out, like=x)
    target, source = Strided.of(out), Strided.of(x)
    fill = max(_lowest(x.dtype), _lowest(step.math)) if is_max else 0
    constants = windows, _MODES[mode], fill, count_include_pad, step.math, step.accumulator

    def launch(plan: WindowPlan) -> None:
        if plan.variant == "halo":
            pool_kernel[(plan.programs,)](target, source, *constants, plan.block, plan.step, plan.tiles)
        else:
            pool_taps_kernel[(plan.programs,)](target, source, *constants, plan.block)

    run_windows(step, target, source, windows, weighted=False, launch=launch)
    return out
