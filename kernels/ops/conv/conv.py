"""Convolutions. Shapes are always NCHW; strides are free, and channels-last views are the fastest."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any

from tapein import InputError, Tensor, cdiv, next_power_of_2
from tapein.estimates import available_chip
from tapein.precision import StepPrecision

from ...arguments import check_tensors, whole_number, whole_numbers
from ...steps import Precision
from ...tiling import home_in, stream_block
from ..gemm.gemm import multiply, resolve_step
from ..gemm.gemm_epilogue import Epilogue, output_tensor
from ..gemm.gemm_launch import KERNEL_TYPES, checked_tiles, operand, sum_partials, tiles_to_try
from ..gemm.gemm_product import Operand, Product
from ..gemm.gemm_sparse import LEAST_K, sparse_operand
from ..gemm.gemm_tiles import TileConstraints, Tiles, rank_tiles
from ..pointwise.elementwise import move
from .conv_kernels import conv2d_kernel, conv_transpose_kernel, repack_weights_kernel
from .windows import Sizes, Windows, windows_of

RULES = Path(__file__).parents[2] / "rules" / "conv2d.rules.json"
VARIANTS = ("gemm", "packed", "per_tap")
_MIN_TRANSPOSED_DEPTH = 32  # with few filters, shorter steps are no faster, and cost the host dearly


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    residual: Tensor | None = None,
    residual_first: bool = False,
    out: Tensor | None = None,
    block_m: int | None = None,
    block_n: int | None = None,
    block_k: int | None = None,
    name: str | None = None,
    precision: Precision = None,
) -> Tensor:
    """`activation(conv(x, weight) + bias) + residual`, with PyTorch's shapes.

    Args:
        x: Images, [N, C, H, W]. The result is channels-last if they are.
        weight: Filters, [K, C / groups, R, S].
        bias: One number for each filter.
        stride: The step between windows: one number, or one for each axis.
        padding: One number, one for each axis, or (top, left, bottom, right).
        dilation: The step between a window's taps: one number, or one for each axis.
        groups: The number of groups that the channels are split into.
        activation: "relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None.
        residual: A tensor with the result's shape.
        residual_first: Add the residual before the activation, as ResNet does.
        out: A view to write the result into. By default a new tensor is made.
        block_m: Rows of the result in a tile, a power of two. By default it is chosen for the chip.
        block_n: Columns of the result in a tile, likewise.
        block_k: Terms of the sum in one step, likewise.
        name: The step's name in a precision plan and in the result.
        precision: This step's own dtypes by stage, such as `{"math": "fp8"}`. They outrank the plan.
    """
    check_tensors("conv2d", {"x": x, "weight": weight}, {"bias": bias, "residual": residual})
    windows = _checked_windows("conv2d", x, weight, groups, stride, padding, dilation)
    step = resolve_step("conv2d", x, out, name, precision, activation not in (None, "relu"))
    out = _output("conv2d", x, weight, windows, out, step.output, name)
    epilogue = Epilogue(out, None, per_channel("conv2d", bias, out), residual, activation, residual_first)
    blocks = whole_numbers("conv2d", block_m=block_m, block_n=block_n, block_k=block_k)
    constraints = TileConstraints(*blocks)._replace(split_k=None)
    implicit_gemm(x, weight, windows, int(groups), epilogue.checked("conv2d"), step, constraints)
    return out


def grouped_pointwise_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    name: str | None = None,
    precision: Precision = None,
) -> Tensor:
    """A 1x1 convolution in groups, which is a matrix product for each group.

    Args:
        x: Images, [N, C, H, W].
        weight: [K, C / groups], or [K, C / groups, 1, 1].
        bias: One number for each filter.
        groups: The number of groups. By default it follows from the shapes.
        activation: "relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None.
        residual: A tensor with the result's shape, added after the activation.
        out: A view to write the result into. By default a new tensor is made.
        name: The step's name in a precision plan and in the result.
        precision: This step's own dtypes by stage, such as `{"math": "fp8"}`. They outrank the plan.
    """
    called = "grouped_pointwise_conv2d"
    check_tensors(called, {"x": x, "weight": weight}, {"bias": bias, "residual": residual})
    weight = weight[:, :, None, None] if weight.ndim == 2 else weight
    if x.ndim != 4 or weight.shape[2:] != (1, 1):
        raise InputError(
            f"{called} needs x[N, C, H, W] and weight[K, C / groups], not {x.shape} and {weight.shape}."
        )
    groups = max(x.shape[1] // max(weight.shape[1], 1), 1) if groups is None else groups
    windows = _checked_windows(called, x, weight, groups, 1, 0, 1)
    step = resolve_step(called, x, out, name, precision, activation not in (None, "relu"))
    out = _output(called, x, weight, windows, out, step.output, name)
    epilogue = Epilogue(out, None, per_channel(called, bias, out), residual, activation)
    implicit_gemm(
        x, weight, windows, int(groups), epilogue.checked(called), step, TileConstraints(split_k=None)
    )
    return out


def _checked_windows(
    called: str, x: Tensor, weight: Tensor, groups: int, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Windows:
    if x.ndim != 4 or weight.ndim != 4 or not weight.size:
        raise InputError(
            f"{called} needs x[N, C, H, W] and weight[K, C / groups, R, S], not {x.shape} and {weight.shape}."
        )
    if (
        whole_number(called, "groups", groups) < 1
        or weight.shape[0] % groups
        or weight.shape[1] * groups != x.shape[1]
    ):
        raise InputError(
            f"{called}: with groups={groups} and {x.shape[1]} input channels, the weight cannot have the shape "
            f"{weight.shape}. It is [K, C / groups, R, S], and groups must divide both K and C."
        )
    return windows_of(called, x, weight.shape[2:], stride, padding, dilation)


def _output(
    called: str, x: Tensor, weight: Tensor, windows: Windows, out: Tensor | None, dtype: str, name: str | None
) -> Tensor:
    images, filters, size = x.shape[0], weight.shape[0], [window.outputs for window in windows]
    if out is None and x.strides[1] == 1:
        return x.device.empty((images, *size, filters), dtype, name or "y").permute(0, 3, 1, 2)
    return output_tensor(called, out, x, (images, filters, *size), dtype, name or "y")


def per_channel(called: str, bias: Tensor | None, out: Tensor) -> Tensor | None:
    if bias is not None and bias.shape != out.shape[1:2]:
        raise InputError(f"{called}: the bias must have the shape {out.shape[1:2]}, not {bias.shape}.")
    return None if bias is None else bias[(..., *[None] * (out.ndim - 2))]


def by_group(x: Tensor, groups: int) -> Tensor:
    """[N, C, *pixel] as [group, N, *pixel, C / groups]."""
    (images, channels, *size), (image, channel, *pixel) = x.shape, x.strides
    share = channels // groups
    return x.as_strided((groups, images, *size, share), (share * channel, image, *pixel, channel))


def implicit_gemm(
    x: Tensor,
    weight: Tensor,
    windows: Windows,
    groups: int,
    epilogue: Epilogue,
    step: StepPrecision,
    constraints: TileConstraints,
    transposed: bool = False,
    positions: Tensor | None = None,
) -> None:
    """A convolution over any number of axes. If `transposed`, `x` is the windows' outputs and the result their pixels.

    With `positions`, `weight` holds two in four channels, as in `SparseWeights`.
    """
    if not epilogue.out.size:
        return
    x, epilogue = by_group(x, groups), epilogue.viewed(lambda tensor: by_group(tensor, groups))
    taps = math.prod(window.size for window in windows)
    sampled = (
        x if transposed else x[(..., *(slice(0, w.span(w.outputs), w.stride) for w in windows), slice(None))]
    )
    is_product = taps == 1 and not any(window.is_padded for window in windows)
    is_product = is_product and sampled.shape[:-1] == epilogue.out.shape[:-1]
    is_product = is_product and all(map(_is_one_run, (sampled, *epilogue.tensors)))
    variant = variant_of(x, groups, taps, is_product) if positions is None else "per_tap"
    repacks = variant == "per_tap" and taps > 1 and 1 not in weight.strides[:2]
    weight = _channels_last_copy(weight) if repacks else weight
    w, places = _by_tap(weight, groups), None if positions is None else _by_tap(positions, groups)
    w = w.transpose(-2, -1) if transposed else w
    if variant == "gemm":
        if not is_product:
            raise InputError(f"{RULES.name}: the variant 'gemm' needs a context in which pointwise is true.")
        matrices = w.reshape(groups, 1, *w.shape[-2:])
        multiply(_pixel_rows(sampled), matrices, epilogue.viewed(_pixel_rows), step, constraints)
    else:
        _launch_windows(x, w, windows, variant == "packed", transposed, epilogue, step, constraints, places)
    if repacks:
        x.device.free(weight)


def _by_tap(weight: Tensor, groups: int) -> Tensor:
    """[K, C / groups, *tap] as [group, *tap, C / groups, K / groups]."""
    return by_group(weight.transpose(0, 1), groups).permute(0, *range(2, weight.ndim), 1, weight.ndim)


def variant_of(x: Tensor, groups: int, taps: int, is_product: bool) -> str:
    """What the rule table picks. The last axis of `x` is the channels of a group."""
    context = {"pointwise": is_product, "group_channels": x.shape[-1], "groups": groups, "taps": taps}
    return x.device.rules.select(RULES, "variant", context | {"dtype": x.dtype}, VARIANTS)


def _is_one_run(x: Tensor) -> bool:
    """Whether the pixels of an image are evenly spaced."""
    axes = [(size, stride) for size, stride in zip(x.shape[2:-1], x.strides[2:-1]) if size > 1]
    return all(outer[1] == math.prod(inner) for outer, inner in pairwise(axes))


def _pixel_rows(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


def _channels_last_copy(weight: Tensor) -> Tensor:
    """One tap of a weight with its taps innermost has a gap after each element, which wastes the DMA."""
    dev, (filters, channels, *taps) = weight.device, weight.shape
    copy = dev.empty((filters, *taps, channels), weight.dtype, "repacked")
    copy = copy.permute(0, copy.ndim - 1, *range(1, copy.ndim - 1))
    if len(taps) != 2:
        move(copy, weight)
        return copy
    room = stream_block(available_chip(dev), 2 * weight.size, 2 * weight.itemsize)
    blocks: list[int] = []
    for size in reversed(weight.shape):
        blocks.insert(0, min(next_power_of_2(size), room))
        room //= blocks[0]
    counts = [cdiv(size, block) for size, block in zip(weight.shape, blocks)]
    grid = counts[0], counts[1], counts[2] * counts[3]
    repack_weights_kernel[grid](weight, copy, weight.strides, copy.strides, weight.shape, *blocks)
    return copy


def _by_phase(argument: Epilogue, windows: Windows) -> Epilogue:
    """The strides of [split, group, image, *pixel, filter] as those of [split, group, *phase, image, *pixel, filter]."""

    def viewed(tensor: Tensor, strides: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        split, group, image, *pixel, channel = strides
        apart = (stride and stride * window.stride for stride, window in zip(pixel, windows))
        return tensor, (split, group, *pixel, image, *apart, channel)

    fields: list[Any] = [viewed(*x) if type(x) is tuple else x for x in argument]
    return Epilogue(*fields)


def _launch_windows(
    x: Tensor,
    w: Tensor,
    windows: Windows,
    packed: bool,
    transposed: bool,
    epilogue: Epilogue,
    step: StepPrecision,
    constraints: TileConstraints,
    positions: Tensor | None,
) -> None:
    out, batch, channels = epilogue.out, x.shape[0], x.shape[-1]
    pixel_shape, filters, taps = out.shape[1:-1], out.shape[-1], math.prod(w.shape[1:-2])
    x_step, out_step = windows[-1].stride, 1
    if transposed:  # as the phase that has most to do
        batch, x_step, out_step = batch * math.prod(window.phases for window in windows), out_step, x_step
        pixel_shape = (pixel_shape[0], *(cdiv(window.pixels, window.stride) for window in windows))
        taps = math.prod(cdiv(window.size, window.period) for window in windows)
    pixels = math.prod(pixel_shape)
    right, format = operand(w, step.math, (1, channels * taps) if packed else w.strides), step.math
    if positions is not None:
        right, format = sparse_operand(w, step.math)
    product = Product(
        pixels,
        filters,
        channels * taps if packed else channels,
        operand(x, step.math, (channels * taps, 1) if packed else (x.strides[-2] * x_step, x.strides[-1])),
        right,
        Operand(out.itemsize, (out.strides[-2] * out_step, out.strides[-1]), home=home_in(out)),
        format,
        step.accumulator,
        batch,
        1 if packed else taps,
        epilogue.cost(step.accumulator),
        trims=not (transposed or x.device.chip.has_warps),
        least_k=_MIN_TRANSPOSED_DEPTH if transposed else 1 if positions is None else LEAST_K,
    )

    def launch(tiles: Tiles) -> None:
        splits, target = tiles.split_k, epilogue.viewed(lambda tensor: tensor[None])
        if splits > 1:
            target = Epilogue(x.device.empty((splits, *out.shape), step.accumulator, "partials"))
        grid = tiles.count_of(pixels, filters), batch, splits
        span = cdiv(cdiv(product.k, tiles.block_k), splits) * tiles.block_k
        (conv_transpose_kernel if transposed else conv2d_kernel)[grid if splits > 1 else grid[:2]](
            *(x, w, _by_phase(target.argument, windows) if transposed else target.argument),
            *(
                x.strides,
                w.strides,
                pixel_shape,
                pixels,
                filters,
                channels,
                span,
                tiles.band,
                windows,
                packed,
            ),
            *(KERNEL_TYPES[step.math], KERNEL_TYPES[step.accumulator]),
            zero_points=epilogue.zero_points,
            positions=None if positions is None else (positions, positions.strides),
            **tiles.options,
        )
        if splits > 1:
            sum_partials(target.out, epilogue)
            x.device.free(target.out)

    # A small image has too few tiles for the PEs, so they may share the channels.
    constraints = constraints._replace(split_k=1 if packed or any(constraints[:3]) else None)
    ranked = rank_tiles(available_chip(x.device), product, constraints)
    tried = tiles_to_try(x.device, product, constraints, ranked)
    x.device.choose(checked_tiles(x.device, product, constraints, ranked, launch), launch, tried)
