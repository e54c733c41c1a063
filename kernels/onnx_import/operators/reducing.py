"""Reductions. The standard defines the others, such as ReduceL2, by these."""

import math
from collections.abc import Sequence

import numpy as np

from tapein import Tensor, as_dtype

from ...formulas import Term, literal, run_chain
from ...reductions import reduce_axes, running_sum
from .elementwise import fill
from .registry import Call, operator
from .views import along


def _reduced(call: Call, x: Tensor, axes: Sequence[int], kind: str) -> Tensor:
    step, axes = call.step("reduce", x), sorted({int(axis) % x.ndim for axis in axes})
    out = call.empty(step.output)
    if not x.size:
        dtype = as_dtype(out.dtype)
        ends = (-math.inf, math.inf) if dtype.is_float else (dtype.smallest, dtype.largest or True)
        fill(out, {"max": ends[0], "min": ends[1], "prod": 1}.get(kind, 0))
        return out
    if not axes:
        x, axes = x[None], [0]
    kept = out.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    exact = not as_dtype(x.dtype).is_float and x.itemsize < 4
    reduce_axes(kept, x, axes, kind, ("i32", "i32") if exact else (step.math, step.accumulator))
    return out


@operator("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def reduce(
    call: Call, x: Tensor, axes: np.ndarray | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    listed = [] if axes is None else np.ravel(axes).tolist()
    if not listed and noop_with_empty_axes:
        return x
    return _reduced(call, x, listed or range(x.ndim), call.node.operator.removeprefix("Reduce").lower())


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call, x: Tensor) -> Tensor:
    return _reduced(call, x, range(2, x.ndim), "max" if "Max" in call.node.operator else "mean")


@operator("ArgMax", "ArgMin")
def arg_extreme(
    call: Call, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if not select_last_index:
        return _reduced(call, x, [axis], call.node.operator.lower())
    out = _reduced(call, x[along(axis, x.ndim, slice(None, None, -1))], [axis], call.node.operator.lower())
    run_chain(out, [out], [literal(x.shape[axis] - 1, "i64"), Term("Sub", (1, 0), "i64")], "f32")
    return out


@operator("CumSum")
def cumulative_sum(
    call: Call, x: Tensor, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    step, at = call.step("cumsum", x), axis.item() % x.ndim
    out = call.empty(step.output, like=x)
    source, target = (t.transpose(at, -1)[..., :: -1 if reverse else 1] for t in (x, out))
    if exclusive:
        fill(target[..., :1], 0)
        source, target = source[..., :-1], target[..., 1:]
    if target.size:
        running_sum(target, source, x.ndim - 1, (step.math, step.accumulator))
    return out
