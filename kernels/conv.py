"""Convolutions. Shapes are always NCHW; strides are free, and channels-last views are the fastest."""

import math
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tapein import InputError, Tensor, cdiv, next_power_of_2
from tapein.estimates import available_chip

from .conv_kernels import conv2d_kernel, repack_weights_kernel
from .gemm import KERNEL_TYPES, multiply, operand, resolve_step, sum_partials
from .gemm_epilogue import Epilogue, output_tensor
from .gemm_product import Operand, Product
from .gemm_tiles import Tiles, Wishes, rank_tiles
from .tiling import stream_block

RULES = Path(__file__).parent / "rules" / "conv2d.rules.json"
VARIANTS = ("gemm", "packed", "per_tap")

Sizes = int | Sequence[int]


class Window(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # top, bottom, left, right
    dilation: tuple[int, ...]

    def output_size(self, height: int, width: int) -> tuple[int, ...]:
        padded = height + sum(self.padding[:2]), width + sum(self.padding[2:])
        axes = zip(padded, self.size, self.dilation, self.stride)
        return tuple((side - (size - 1) * gap - 1) // step + 1 for side, size, gap, step in axes)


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
    precision: dict[str, Any] | None = None,
) -> Tensor:
    """activation(conv(x[N, C, H, W], weight[K, C / groups, R, S]) + bias[K]) + residual, as in PyTorch.

    `padding` may also be (top, left, bottom, right), as in ONNX. With `residual_first`, the residual is
    added before the activation. The result is channels-last if `x` is.
    """
    window = _checked_window("conv2d", x, weight, groups, stride, padding, dilation)
    step = resolve_step("conv2d", x, out, name, precision, activation not in (None, "relu"))
    out = _output("conv2d", x, weight, window, out, step.output, name)
    epilogue = Epilogue(out, None, _per_channel("conv2d", bias, out), residual, activation, residual_first)
    _convolve(
        x,
        weight,
        window,
        groups,
        epilogue.checked("conv2d"),
        step,
        Wishes(block_m, block_n, block_k, None, None),
    )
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
    precision: dict[str, Any] | None = None,
) -> Tensor:
    """A 1x1 convolution in groups: a matrix product for each. `weight` is [K, C / groups], or that by 1 by 1."""
    called = "grouped_pointwise_conv2d"
    weight = weight[:, :, None, None] if weight.ndim == 2 else weight
    if x.ndim != 4 or weight.shape[2:] != (1, 1):
        raise InputError(
            f"{called} needs x[N, C, H, W] and weight[K, C / groups], not {x.shape} and {weight.shape}."
        )
    groups = max(x.shape[1] // max(weight.shape[1], 1), 1) if groups is None else groups
    window = _checked_window(called, x, weight, groups, 1, 0, 1)
    step = resolve_step(called, x, out, name, precision, activation not in (None, "relu"))
    out = _output(called, x, weight, window, out, step.output, name)
    epilogue = Epilogue(out, None, _per_channel(called, bias, out), residual, activation)
    _convolve(x, weight, window, groups, epilogue.checked(called), step, Wishes(split_k=None))
    return out


def _sizes(
    called: str, what: str, given: Sizes, least: int, lengths: tuple[int, ...] = (2,)
) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, given if isinstance(given, Sequence) else (given, given)))
    if len(sizes) not in lengths or min(sizes) < least:
        raise InputError(
            f"{called}: {what} must be {least} or more, as one number or one for each axis, not {given}."
        )
    return sizes


def _checked_window(
    called: str, x: Tensor, weight: Tensor, groups: int, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Window:
    if x.ndim != 4 or weight.ndim != 4 or not weight.size:
        raise InputError(
            f"{called} needs x[N, C, H, W] and weight[K, C / groups, R, S], not {x.shape} and {weight.shape}."
        )
    if groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != x.shape[1]:
        raise InputError(
            f"{called}: with groups={groups} and {x.shape[1]} input channels, the weight cannot have the shape "
            f"{weight.shape}. It is [K, C / groups, R, S], and groups must divide both K and C."
        )
    top, left, bottom, right = (_sizes(called, "padding", padding, 0, (2, 4)) * 2)[:4]
    steps, gaps = _sizes(called, "stride", stride, 1), _sizes(called, "dilation", dilation, 1)
    window = Window(weight.shape[2:], steps, (top, bottom, left, right), gaps)
    if min(window.output_size(*x.shape[2:])) < 1:
        raise InputError(
            f"{called}: a window of {window.size} with dilation {gaps} is larger than the padded image of "
            f"{x.shape[2:]}. Add padding, or use a smaller window."
        )
    return window


def _output(
    called: str, x: Tensor, weight: Tensor, window: Window, out: Tensor | None, dtype: str, name: str | None
) -> Tensor:
    images, filters, size = x.shape[0], weight.shape[0], window.output_size(*x.shape[2:])
    if out is None and x.strides[1] == 1:
        return x.device.empty((images, *size, filters), dtype, name or "y").permute(0, 3, 1, 2)
    return output_tensor(called, out, x, (images, filters, *size), dtype, name or "y")


def _per_channel(called: str, bias: Tensor | None, out: Tensor) -> Tensor | None:
    if bias is not None and bias.shape != out.shape[1:2]:
        raise InputError(f"{called}: the bias must have the shape {out.shape[1:2]}, not {bias.shape}.")
    return None if bias is None else bias[:, None, None]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """[N, C, H, W] as [group, N, H, W, C / groups]."""
    (images, channels, *size), (image, channel, *pixel) = x.shape, x.strides
    share = channels // groups
    return x.as_strided((groups, images, *size, share), (share * channel, image, *pixel, channel))


def _convolve(
    x: Tensor, weight: Tensor, window: Window, groups: int, epilogue: Epilogue, step: Any, wishes: Wishes
) -> None:
    if not epilogue.out.size:
        return
    x, epilogue = _by_group(x, groups), epilogue.viewed(lambda tensor: _by_group(tensor, groups))
    sampled = x[:, :, :: window.stride[0], :: window.stride[1]]
    is_product = window.size == (1, 1) and not any(window.padding)
    is_product = is_product and all(map(_is_one_run, (sampled, *epilogue.tensors)))
    taps = math.prod(window.size)
    context = {"pointwise": is_product, "group_channels": x.shape[-1], "groups": groups, "taps": taps}
    variant = x.device.rules.select(RULES, "variant", context | {"dtype": x.dtype}, VARIANTS)
    if variant == "gemm":
        if not is_product:
            raise InputError(f"{RULES.name}: the variant 'gemm' needs a context in which pointwise is true.")
        matrices = _by_group(weight.transpose(0, 1), groups)[:, None, :, 0, 0]
        multiply(_pixel_rows(sampled), matrices, epilogue.viewed(_pixel_rows), step, wishes)
    elif variant == "per_tap" and taps > 1 and 1 not in weight.strides[:2]:
        repacked = _channels_last_copy(weight)
        _launch_windows(x, repacked, window, False, epilogue, step, wishes)
        x.device.free(repacked)
    else:
        _launch_windows(x, weight, window, variant == "packed", epilogue, step, wishes)


def _is_one_run(x: Tensor) -> bool:
    """Whether the pixels of an image are evenly spaced."""
    return 1 in x.shape[2:4] or x.strides[2] == x.shape[3] * x.strides[3]


def _pixel_rows(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1, x.shape[4])


def _channels_last_copy(weight: Tensor) -> Tensor:
    """One tap of a weight with its taps innermost has a gap after each element, which wastes the DMA."""
    dev, (filters, channels, rows, cols) = weight.device, weight.shape
    copy = dev.empty((filters, rows, cols, channels), weight.dtype, "repacked").permute(0, 3, 1, 2)
    room = stream_block(available_chip(dev), 2 * weight.size, 2 * weight.itemsize)
    blocks: list[int] = []
    for size in reversed(weight.shape):
        blocks.insert(0, min(next_power_of_2(size), room))
        room //= blocks[0]
    counts = [cdiv(size, block) for size, block in zip(weight.shape, blocks)]
    grid = counts[0], counts[1], counts[2] * counts[3]
    repack_weights_kernel[grid](weight, copy, weight.strides, copy.strides, weight.shape, *blocks)
    return copy


def _launch_windows(
    x: Tensor, weight: Tensor, window: Window, packed: bool, epilogue: Epilogue, step: Any, wishes: Wishes
) -> None:
    out, (groups, _, height, width, channels) = epilogue.out, x.shape
    w = _by_group(weight.transpose(0, 1), groups).permute(0, 2, 3, 1, 4)
    pixels, filters, taps = math.prod(out.shape[1:4]), out.shape[4], math.prod(window.size)
    product = Product(
        pixels,
        filters,
        channels * taps if packed else channels,
        operand(
            x, step.math, (channels * taps, 1) if packed else (x.strides[3] * window.stride[1], x.strides[4])
        ),
        operand(w, step.math, (1, channels * taps) if packed else w.strides),
        Operand(out.itemsize, out.strides[3:]),
        step.math,
        step.accumulator,
        groups,
        1 if packed else taps,
        epilogue.cost(step.accumulator),
    )

    def launch(tiles: Tiles) -> None:
        splits, target = tiles.split_k, epilogue.viewed(lambda tensor: tensor[None])
        if splits > 1:
            target = Epilogue(x.device.empty((splits, *out.shape), step.accumulator, "partials"))
        grid = cdiv(pixels, tiles.block_m) * cdiv(filters, tiles.block_n), groups, splits
        span = cdiv(cdiv(product.k, tiles.block_k), splits) * tiles.block_k
        conv2d_kernel[grid if splits > 1 else grid[:2]](
            *(x, w, target.argument, x.strides, w.strides),
            *(out.shape[1:4], pixels, filters, channels, height, width, span, tiles.band, *window, packed),
            *(KERNEL_TYPES[step.math], KERNEL_TYPES[step.accumulator]),
            **tiles.options,
        )
        if splits > 1:
            sum_partials(target.out, epilogue)
            x.device.free(target.out)

    # A small image has too few tiles for the PEs, so they may share the channels.
    wishes = wishes._replace(split_k=1 if packed or any(wishes[:3]) else None)
    x.device.choose(rank_tiles(available_chip(x.device), product, wishes), launch)
