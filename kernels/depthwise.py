"""Depthwise convolution: each channel has a filter of its own."""

import tapein
import tapein.language as tl
from tapein import InputError, Tensor, cdiv, next_power_of_2

from .activations import activate, check_activation
from .steps import Precision, accumulated, resolve_step, widened
from .strided import Strided, lanes, load_tile, locate, store_tile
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


@tapein.jit
def unstacked(x: tl.tensor) -> list[tl.tensor]:
    """The slices of a block along its last axis. They are views, and cost nothing."""
    if x.shape[-1] == 1:
        return [x]
    even, odd = tl.split(tl.reshape(x, (*x.shape[:-1], x.shape[-1] // 2, 2)))
    return [part for pair in zip(unstacked(even), unstacked(odd)) for part in pair]


@tapein.jit
def finished(
    total: tl.tensor, bias: Strided | None, channel: tl.tensor, ACTIVATION: tl.constexpr, MATH: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        total += widened(load_tile(bias, [channel]), MATH)
    return activate(total, ACTIVATION).to(MATH)


@tapein.jit
def depthwise_kernel(
    out: Strided,
    x: Strided,
    weight: Strided,
    bias: Strided | None,
    WINDOWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    MATH: tl.constexpr,
    ACC: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Each row of the filter is applied before the shift down, so a k x k filter takes 2k shifts, not k^2."""
    down, across = WINDOWS
    PITCH: tl.constexpr = next_power_of_2(across.size)
    for tile in tl.range(TILES, num_stages=2):
        patch_at, at, own = patch_index(tl.program_id(0) * TILES + tile, out.shape, WINDOWS, BLOCK, STEP)
        taps = [at[1], lanes(next_power_of_2(down.size), 2, 4), lanes(PITCH, 3, 4)]
        filters = widened(load_tile(weight, taps), MATH)
        weights = unstacked(tl.reshape(filters, (1, BLOCK[1], 1, filters.shape[2] * PITCH)))
        patch = widened(load_padded(x, patch_at, 0), MATH)
        columns = [shifted(patch, 3, tap, across, STEP) for tap in tl.static_range(across.size)]
        total = None
        for row in tl.static_range(down.size):
            line = columns[0] * weights[row * PITCH]
            for column in tl.static_range(1, across.size):
                line = tl.fma(columns[column], weights[row * PITCH + column], line)
            line = shifted(line, 2, row, down, STEP)
            total = accumulated(line if total is None else total + line, ACC)
        value = finished(total, bias, at[1], ACTIVATION, MATH)
        pointers, live = locate(out, at)
        tl.store(pointers, value, live & own)


@tapein.jit
def depthwise_taps_kernel(
    out: Strided,
    x: Strided,
    weight: Strided,
    bias: Strided | None,
    WINDOWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    MATH: tl.constexpr,
    ACC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = output_index(out.shape, BLOCK)
    total = widened(tl.zeros((*BLOCK[:4], 1, 1), tl.float32), MATH)
    for part in range(cdiv(WINDOWS[0].size, BLOCK[4]) * cdiv(WINDOWS[1].size, BLOCK[5])):
        seen, taps = load_taps(x, at, part, WINDOWS, BLOCK, 0)
        products = widened(seen, MATH) * widened(load_tile(weight, [at[1], *taps]), MATH)
        total = accumulated(total + over_taps(tl.sum, products), ACC)
    store_tile(out, at, finished(total, bias, at[1], ACTIVATION, MATH))


def depthwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    activation: str | None = None,
    *,
    out: Tensor | None = None,
    name: str | None = None,
    precision: Precision = None,
) -> Tensor:
    """x of [N, C, H, W] with weights of [C, 1, KH, KW] or [C, KH, KW], then the bias of [C] and the activation.

    `padding` is one number, two, or top, left, bottom and right. A new output is laid out like `x`.
    """
    operator, others = "depthwise_conv2d", {"weight": weight, "bias": bias, "out": out}
    step = resolve_step(operator, {"x": x}, others, name, precision)
    check_activation(activation)
    filters = weight[:, 0] if weight.ndim == 4 and weight.shape[1] == 1 else weight
    if filters.ndim != 3 or filters.shape[:1] != x.shape[1:2]:
        raise InputError(
            f"{operator} needs x of [N, C, H, W] and weights of [C, 1, KH, KW], not {x.shape} and {weight.shape}."
        )
    if bias is not None and bias.shape != x.shape[1:2]:
        raise InputError(
            f"{operator}: for x of shape {x.shape}, bias must be {x.shape[1:2]}, not {bias.shape}."
        )
    windows = windows_of(operator, x, filters.shape[1:], stride, padding, dilation)
    out = step.output_tensor((*x.shape[:2], *(window.outputs for window in windows)), out, like=x)
    target, source = Strided.of(out), Strided.of(x)
    tensors = target, source, Strided.of(filters), None if bias is None else Strided.of(bias)
    constants = windows, activation, step.math, step.accumulator

    def launch(plan: WindowPlan) -> None:
        if plan.variant == "halo":
            depthwise_kernel[(plan.programs,)](*tensors, *constants, plan.block, plan.step, plan.tiles)
        else:
            depthwise_taps_kernel[(plan.programs,)](*tensors, *constants, plan.block)

    run_windows(step, target, source, windows, weighted=True, launch=launch)
    return out
