"""Softmax and the normalisations."""

import math

from tapein import InputError, Tensor

from ... import norms
from ...formulas import Term, literal, run_chain
from ...softmax import softmax as softmax_along
from .elementwise import apply
from .registry import Call, operator


def _rows(call: Call, x: Tensor, axis: int) -> Tensor:
    """With the axes from `axis` on as one."""
    axis %= x.ndim
    return call.reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


@operator("Softmax")
def softmax(call: Call, x: Tensor, *, axis: int | None = None) -> Tensor:
    if call.opset >= 13:
        return softmax_along(x, -1 if axis is None else axis, name=call.name)
    return softmax_along(_rows(call, x, 1 if axis is None else axis), name=call.name).reshape(call.shape)


@operator("LayerNormalization", "RMSNormalization")
def layer_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    inner = x.shape[axis:]

    def flat(factor: Tensor | None) -> Tensor | None:
        if factor is not None and math.prod(factor.shape[: -len(inner)]) != 1:
            raise InputError(
                f"a scale or bias of shape {factor.shape}, which varies by row, is not supported."
            )
        if factor is None:
            return None
        return call.reshaped(
            factor.reshape(factor.shape[-len(inner) :]).broadcast_to(inner), [math.prod(inner)]
        )

    rows = _rows(call, x, axis)
    if call.node.operator == "RMSNormalization":
        return norms.rmsnorm(rows, flat(weight), eps=epsilon, name=call.name).reshape(call.shape)
    return norms.layernorm(rows, flat(weight), flat(bias), eps=epsilon, name=call.name).reshape(call.shape)


def _by_channel(x: Tensor, rank: int) -> Tensor:
    return x[(..., *[None] * (rank - 2))]


@operator("InstanceNormalization", "GroupNormalization")
def group_norm(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int | None = None,
    stash_type: int = 1,
) -> Tensor:
    rows = call.reshaped(x, (x.shape[0], num_groups or x.shape[1], -1))
    # Before opset 21 there is a scale for each group, and from then on one for each channel.
    out = norms.layernorm(rows, None, None, eps=epsilon, name=call.name).reshape(x.shape[0], weight.size, -1)
    apply(
        "affine", out, out, _by_channel(weight, 3), _by_channel(bias, 3), math=call.step("layernorm", x).math
    )
    return out.reshape(call.shape)


@operator("BatchNormalization")
def batch_norm(
    call: Call,
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    """Only for statistics that are not constants. The others are folded."""
    if training_mode:
        call.refuse("training_mode", training_mode)
    step = call.step("batchnorm", x)
    steps = ("Add", (4, 5)), ("Sqrt", (6,)), ("Div", (1, 7)), ("Sub", (0, 3)), ("affine", (9, 8, 2))
    terms = [literal(epsilon, step.math), *(Term(*pair, step.math) for pair in steps)]
    out = call.empty(step.output, like=x)
    run_chain(out, [x, *(_by_channel(t, x.ndim) for t in statistics)], terms, step.math)
    return out
