"""Matrix products and attention. Fusion adds the `residual` input and the attributes of the epilogue."""

import math
from typing import Any

from tapein import Tensor

from ...attention import attention as flash_attention
from ...formulas import Term, literal, run_chain
from ...gemm import gemm
from .registry import Call, operator


@operator("MatMul")
def matmul(
    call: Call,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    **epilogue: Any,
) -> Tensor:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    return gemm(left, right, bias=bias, residual=residual, name=call.name, **epilogue).reshape(call.shape)


@operator("Gemm")
def general_product(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    **epilogue: Any,
) -> Tensor:
    if c is not None and beta not in (0, 1):
        scaled, held = call.empty(c.dtype, shape=c.shape), call.step("mul", c).math
        run_chain(scaled, [c], [literal(beta, held), Term("Mul", (0, 1), held)], held)
        c = scaled
    if transA and a.ndim != 2:
        call.refuse(f"for {a.ndim} axes, transA", transA)
    factors = a.T if transA else a, b.T if transB else b
    return matmul(
        call, *factors, c if beta else None, residual, scale=None if alpha == 1 else alpha, **epilogue
    )


@operator("Einsum")
def einsum(call: Call, *operands: Tensor, equation: str) -> Tensor:
    """A permutation of one tensor, or a product of two in which each label is kept or occurs in both."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    labels = inputs.split(",")
    result = result if arrow else "".join(sorted(x for x in inputs if x != "," and inputs.count(x) == 1))
    is_plain = "." not in equation and all(len(set(x)) == len(x) for x in labels) and len(labels) <= 2
    if not is_plain or any(x not in result and inputs.count(x) == 1 for x in "".join(labels)):
        call.refuse("equation", equation)
    if len(operands) == 1:
        return operands[0].permute([labels[0].index(x) for x in result])
    (left, right), sizes = labels, dict(zip("".join(labels), (*operands[0].shape, *operands[1].shape)))
    if tuple(sizes[x] for x in left) != operands[0].shape:
        call.refuse("equation (with broadcasting)", equation)
    batch, summed = ([x for x in left if x in right and (x in result) == kept] for kept in (True, False))
    rows, cols = [x for x in left if x not in right], [x for x in right if x not in left]

    def matrices(x: Tensor, own: str, *sides: list[str]) -> Tensor:
        ordered = x.permute([own.index(label) for label in (*batch, *sides[0], *sides[1])])
        return call.reshaped(
            ordered, [*(sizes[x] for x in batch), *(math.prod(map(sizes.__getitem__, s)) for s in sides)]
        )

    a, b = matrices(operands[0], left, rows, summed), matrices(operands[1], right, summed, cols)
    order = batch + rows + cols
    return (
        gemm(a, b, name=call.name)
        .reshape([sizes[x] for x in order])
        .permute([order.index(x) for x in result])
    )


@operator("attention")
def attention(
    call: Call, q: Tensor, keys: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float
) -> Tensor:
    """`keys` are transposed. The result has its heads side by side, so that joining them is a view."""
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (q, keys.transpose(), v))
    dtype = q.device.precision.resolve("attention", (q,), call.name).output
    batch, heads, queries, _ = q.shape
    out = call.empty(dtype, shape=(batch, queries, heads, v.shape[3])).transpose(1, 2)
    return flash_attention(q, k, v, mask=mask, scale=scale, out=out, name=call.name).reshape(call.shape)
