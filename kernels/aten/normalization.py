"""Layer, RMS, group and batch norm. They differ in the axes that the statistics and the weights run along."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tapein import Tensor, as_dtype

from ..ops import fused
from ..ops.fused import Expr, Store, call, reduce
from . import cuda_threads
from .registry import aten, lowering

Outs = tuple[Tensor | None, ...]


def _run(*stores: tuple[Tensor | None, Any], threads: fused.Threads | None = None) -> None:
    wanted: list[Store] = [(out, value) for out, value in stores if out is not None]
    if wanted:
        fused.run(*wanted, threads=threads)


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _times(x: Expr, weight: Tensor | None) -> Expr:
    return x if weight is None else x * weight


def _affine(x: Expr, weight: Tensor | None, bias: Tensor | None) -> Expr:
    return _times(x, weight) if bias is None else _times(x, weight) + bias


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Expr, Expr, Expr, Expr]:
    """The result, the mean, the reciprocal of the deviation, and the sum of squares behind that."""
    value = fused.load(x)
    mean, squares = fused.moments(value, axes)
    rstd = call("rsqrt", squares / _count(x, axes) + eps)
    return (value - mean) * rstd, mean, rstd, squares


def _input_gradient(
    grad: Expr, normal: Expr, rstd: Tensor | Expr, axes: Sequence[int], centres: bool = True
) -> Expr:
    gap = grad - normal * fused.mean(grad * normal, axes)
    return (gap - fused.mean(grad, axes) if centres else gap) * rstd


def _statistic(x: Any, shape: Sequence[int]) -> Any:
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _like(x: Any, wanted: bool) -> Any:
    return x.new_empty(x.shape) if wanted and x is not None else None


def _last(x: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(x.ndim - len(shape), x.ndim))


@lowering(aten.native_layer_norm.default)
def layer_norm(
    outs: Outs, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    normal, mean, rstd, _ = _standardized(x, _last(x, shape), eps)
    _run(*zip(outs, (_affine(normal, weight, bias), mean, rstd)), threads=cuda_threads.norm(shape))


def _parameter_gradients(outs: Outs, grad: Tensor, normal: Expr, axes: Sequence[int]) -> None:
    g = fused.load(grad)
    _run(*zip(outs, (reduce("sum", g * normal, axes), reduce("sum", g, axes))))


@lowering(
    aten.native_layer_norm_backward.default,
    meta=lambda grad, x, shape, mean, rstd, weight, bias, mask: tuple(map(_like, (x, weight, bias), mask)),
)
def layer_norm_backward(
    outs: Outs,
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    *rest: Any,
) -> None:
    _row_norm_backward(outs, grad, x, shape, mean, rstd, weight)


def _row_norm_backward(
    outs: Outs,
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
) -> None:
    """As on a GPU, one kernel runs along the rows and another down the columns. An RMS norm has no `mean`."""
    normal = (fused.load(x) if mean is None else fused.load(x) - mean) * rstd
    scaled = _times(fused.load(grad), weight)
    result = _input_gradient(scaled, normal, rstd, _last(x, shape), centres=mean is not None)
    _run((outs[0], result), threads=cuda_threads.norm(shape))
    _parameter_gradients(outs[1:], grad, normal, range(x.ndim - len(shape)))


@lowering(
    aten._fused_rms_norm.default,
    meta=lambda x, shape, weight, eps: (
        x.new_empty(x.shape),
        _statistic(x, [*x.shape[: -len(shape)], *[1] * len(shape)]),
    ),
)
def rms_norm(outs: Outs, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> None:
    value = fused.load(x)
    rstd = call(
        "rsqrt",
        fused.mean(value * value, _last(x, shape)) + (as_dtype(value.dtype).epsilon if eps is None else eps),
    )
    _run(*zip(outs, (_times(value * rstd, weight), rstd)), threads=cuda_threads.norm(shape))


@lowering(
    aten._fused_rms_norm_backward.default,
    meta=lambda grad, x, shape, rstd, weight, mask: tuple(map(_like, (x, weight), mask)),
)
def rms_norm_backward(
    outs: Outs,
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    mask: list[bool],
) -> None:
    _row_norm_backward(outs, grad, x, shape, None, rstd, weight)


def _in_groups(x: Any, groups: int) -> Any:
    """[N, C, ...] as [N, groups, C / groups, ...]."""
    if x is None:
        return None
    (batch, channels, *pixels), (step, stride, *strides) = x.shape, x.strides
    return x.as_strided(
        (batch, groups, channels // groups, *pixels), (step, stride * (channels // groups), stride, *strides)
    )


def _along_channels(x: Any, like: Tensor) -> Any:
    return None if x is None else x[(None, slice(None), *[None] * (like.ndim - 2))]


def _of_groups(x: Any, like: Tensor) -> Any:
    return x[(..., *[None] * (like.ndim - 1))]


@lowering(
    aten.native_group_norm.default,
    meta=lambda x, weight, bias, n, c, pixels, groups, eps: (
        torch.empty_like(x),
        _statistic(x, (n, groups)),
        _statistic(x, (n, groups)),
    ),
)
def group_norm(
    outs: Outs, x: Tensor, weight: Any, bias: Any, n: int, c: int, pixels: int, groups: int, eps: float
) -> None:
    out, saved_mean, saved_rstd = _in_groups(outs[0], groups), *(_of_groups(t, x) for t in outs[1:])
    weight, bias = (_in_groups(_along_channels(t, x), groups) for t in (weight, bias))
    x = _in_groups(x, groups)
    normal, mean, rstd, _ = _standardized(x, range(2, x.ndim), eps)
    if not cuda_threads.has_warps(x):
        return _run((out, _affine(normal, weight, bias)), (saved_mean, mean), (saved_rstd, rstd))
    # torch finds the moments, folds them into a scale and a shift for each channel, and applies those.
    _run((saved_mean, mean), (saved_rstd, rstd), threads=cuda_threads.group_sums(c // groups * pixels))
    scale, shift = _for_channels(x), _for_channels(x)
    rstd = fused.load(saved_rstd)
    _run((scale, _times(rstd, weight)), (shift, _affine(-rstd * saved_mean, weight, bias)))
    return _run((out, fused.load(x) * scale + shift), threads=cuda_threads.ONE_ELEMENT)


def _for_channels(x: Tensor) -> Tensor:
    """Room for a number for each channel of each sample. `x` is in groups."""
    return x.device.empty((*x.shape[:3], *[1] * (x.ndim - 3)), fused.held(x.dtype), "channels")


def _channel_gradients(x: Any, weight: Any, mask: list[bool]) -> tuple[Any, ...]:
    like = x.new_empty(x.shape[1]) if weight is None else weight
    return torch.empty_like(x) if mask[0] else None, _like(like, mask[1]), _like(like, mask[2])


@lowering(
    aten.native_group_norm_backward.default,
    meta=lambda grad, x, mean, rstd, weight, *rest: _channel_gradients(x, weight, rest[-1]),
)
def group_norm_backward(
    outs: Outs, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *sizes: Any
) -> None:
    """As torch's does: sums over each channel's pixels, of which the other gradients need only small sums more."""
    (pixels, groups), mean, rstd = sizes[2:4], _of_groups(mean, x), _of_groups(rstd, x)
    weight, *parameters = (_in_groups(_along_channels(t, x), groups) for t in (weight, *outs[1:]))
    out, grad, x = (_in_groups(t, groups) for t in (outs[0], grad, x))
    g, normal, axes = fused.load(grad), (fused.load(x) - mean) * rstd, range(3, x.ndim)
    sums = _for_channels(x), _for_channels(x)
    _run(
        *zip(sums, (reduce("sum", g * normal, axes), reduce("sum", g, axes))),
        threads=cuda_threads.group_sums(pixels),
    )
    if out is not None:
        slope, centre = means = [x.device.empty(mean.shape, sums[0].dtype, "means") for _ in sums]
        _run(*zip(means, (fused.mean(_times(fused.load(t), weight), [2]) / pixels for t in sums)))
        _run((out, (_times(g, weight) - normal * slope - centre) * rstd), threads=cuda_threads.ONE_ELEMENT)
    _run(*zip(parameters, (reduce("sum", t, [0]) for t in sums)))


def _batch_results(x: Any, *rest: Any) -> tuple[Any, ...]:
    saved = x.shape[1] if rest[-3] is True else 0  # only in training
    return torch.empty_like(x), _statistic(x, [saved]), _statistic(x, [saved])


@lowering(aten.native_batch_norm.default, aten._native_batch_norm_legit.default, meta=_batch_results)
def batch_norm(outs: Outs, x: Tensor, *rest: Any) -> None:
    (training, momentum, eps), axes = rest[4:], [0, *range(2, x.ndim)]
    weight, bias, running_mean, running_variance, saved_mean, saved_rstd = (
        _along_channels(t, x) for t in (*rest[:4], *outs[1:3])
    )
    updates = []
    if training:
        normal, mean, rstd, squares = _standardized(x, axes, eps)
        for running, value in (running_mean, mean), (running_variance, squares / (_count(x, axes) - 1)):
            updates += (
                []
                if running is None
                else [(running, fused.load(running) * (1 - momentum) + value * momentum)]
            )
    else:
        mean, rstd = fused.load(running_mean), call("rsqrt", fused.load(running_variance) + eps)
        normal = (fused.load(x) - mean) * rstd
    if training:
        _run((outs[0], _affine(normal, weight, bias)), (saved_mean, mean), (saved_rstd, rstd), *updates)
    else:  # nothing reads the saved statistics then
        _run((outs[0], _affine(normal, weight, bias)))


@lowering(aten._native_batch_norm_legit.no_stats, meta=_batch_results)
def batch_norm_without_statistics(outs: Outs, x: Tensor, weight: Any, bias: Any, *settings: Any) -> None:
    batch_norm(outs, x, weight, bias, None, None, *settings)


@lowering(
    aten._native_batch_norm_legit_no_training.default,
    meta=lambda x, *rest: (torch.empty_like(x), x.new_empty(0), x.new_empty(0)),
)
def batch_norm_in_inference(outs: Outs, x: Tensor, *rest: Any) -> None:
    batch_norm(outs, x, *rest[:4], False, *rest[4:])


@lowering(
    aten.native_batch_norm_backward.default,
    meta=lambda grad, x, weight, *rest: _channel_gradients(x, weight, rest[-1]),
)
def batch_norm_backward(outs: Outs, grad: Tensor, x: Tensor, *rest: Any) -> None:
    (training, eps, _), axes = rest[5:], [0, *range(2, x.ndim)]
    weight, running_mean, running_variance, mean, rstd, *parameters = (
        _along_channels(t, x) for t in (*rest[:5], *outs[1:])
    )
    if not training:
        mean, rstd = running_mean, call("rsqrt", fused.load(running_variance) + eps)
    g, normal = fused.load(grad), (fused.load(x) - mean) * rstd
    along_normal, total = reduce("sum", g * normal, axes), reduce("sum", g, axes)
    gap = g - normal * (along_normal / _count(x, axes)) - total / _count(x, axes) if training else g
    _run((outs[0], gap * _times(fused.as_expr(rstd), weight)), *zip(parameters, (along_normal, total)))


@lowering(
    aten._weight_norm_interface_backward.default,
    meta=lambda grad, direction, size, norm, dim: (_like(direction, True), _like(size, True)),
)
def weight_norm_backward(
    outs: Outs, grad: Tensor, direction: Tensor, size: Tensor, norm: Tensor, dim: int
) -> None:
    unit = fused.load(direction) / norm
    along = reduce("sum", unit * grad, [axis for axis in range(grad.ndim) if axis != dim])
    _run(*zip(outs, ((grad - unit * along) * size / norm, along)))
