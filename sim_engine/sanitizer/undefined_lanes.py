"""Following the masked lanes of a load without `other`, which are undefined, to see if they reach a result."""

import math
from itertools import permutations

import numpy as np

from ..access import Access
from ..ops import OPS, Cost, apply_views
from ..program import Op
from ..rounding import Array

Undefined = tuple[Array, Op]
"""Which lanes of a value are undefined, and the load that made them so."""


def masked_lanes(access: Access, count: int) -> Array | None:
    """None where all are active."""
    mask = access.mask
    if mask is None:
        return None
    terms = [
        *mask.terms,
        *(term for axis in mask.bounded_axes() for term in mask.axis_terms(axis, access.shape)),
    ]
    partial = [term for term in terms if not term.all()]
    if not partial:
        return None
    active = partial[0]
    for term in partial[1:]:
        active = active & term
    return np.broadcast_to(~active, (count, *access.shape))


def steered_programs(undefined: Array, access: Access) -> Array:
    """The programs in which an undefined lane of an index or mask meets an active lane of `access`.

    The log does not say how the index's axes lie along the access's, so they must meet whichever way it is.
    """
    count, sizes = len(undefined), [size for size in undefined.shape[1:] if size > 1]
    masked = masked_lanes(access, count)
    active = np.broadcast_to(True, (count, *access.shape)) if masked is None else ~masked
    verdicts = []
    for axes in permutations(range(1, active.ndim), len(sizes)):
        if [active.shape[axis] for axis in axes] == sizes:
            used = np.moveaxis(active, axes, range(1, len(axes) + 1)).reshape(count, math.prod(sizes), -1)
            verdicts.append((used.any(2) & undefined.reshape(count, -1)).any(1))
    return np.logical_and.reduce(verdicts) if verdicts else np.zeros(count, bool)


def spread(op: Op, operands: list[Array], undefined: dict[int, Undefined], count: int) -> Undefined | None:
    """The undefined lanes of an op's result, from those of its operands."""
    held = [undefined.get(operand.source) for operand in op.operands]
    lanes = [x and apply_views(x[0], operand.views) for x, operand in zip(held, op.operands)]
    result = np.broadcast_to(
        _lanes_of(op, operands, [np.False_ if x is None else x for x in lanes]), (count, *op.shape)
    )
    return (result, next(x[1] for x in held if x)) if result.any() else None


def _lanes_of(op: Op, values: list[Array], lanes: list[Array | np.bool_]) -> Array | np.bool_:
    spec = OPS[op.name]
    if op.name == "where":
        return lanes[0] | (values[0] & lanes[1]) | (~values[0] & lanes[2])
    if op.name in ("bit_and", "bit_or", "mul") and not op.dtype.is_float:
        # A defined zero decides an integer product or an `and`, and a defined true decides an `or`.
        deciding = [(value == (op.name == "bit_or")) & ~mine for value, mine in zip(values, lanes)]
        is_decided = (deciding[0] | deciding[1]) & (op.name != "bit_or" or op.dtype.kind == "b")
        return (lanes[0] | lanes[1]) & ~is_decided
    if op.name == "dot":
        rows, cols = (np.any(x, axis, keepdims=True) if x.ndim else x for x, axis in zip(lanes, (-1, -2)))
        return rows | cols | (lanes[2] if len(lanes) > 2 else np.False_)
    if op.name == "concat":
        count = max(np.shape(x)[0] for x in lanes if x.ndim)
        whole = [np.broadcast_to(x, (count, *operand.shape)) for x, operand in zip(lanes, op.operands)]
        return np.concatenate(whole, op.attrs["axis"] + 1)
    if op.name == "gather" and lanes[0].ndim:
        assert spec.function is not None
        return spec.function(lanes[0], values[1], **op.attrs) | lanes[1]
    if spec.cost is Cost.SCAN:
        return np.logical_or.accumulate(lanes[0], op.attrs["axis"] + 1)
    if spec.cost in (Cost.REDUCE, Cost.SORT) or op.name == "histogram":
        return lanes[0].any(op.attrs.get("axis", 0) + 1, keepdims=spec.cost is not Cost.REDUCE)
    result = lanes[0]
    for other in lanes[1:]:
        result = result | other
    return result
