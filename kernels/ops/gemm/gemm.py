"""Matrix products: checking the operands, and choosing the kernel for their kind."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from tapein import Chip, InputError, Tensor, cdiv
from tapein.estimates import available_chip
from tapein.precision import StepPrecision

from ...arguments import check_tensors, whole_numbers
from ...steps import Precision, planned_dtypes
from ...tiling import home_in
from .gemm_epilogue import Epilogue, output_tensor
from .gemm_kernels import gemm_int4_kernel, gemm_kernel
from .gemm_launch import KERNEL_TYPES, Start, launch_product, operand, with_batch_in_rows
from .gemm_product import Operand, Product
from .gemm_quantized import multiply_quantized
from .gemm_sparse import SparseWeights, multiply_sparse
from .gemm_tiles import TileConstraints, rank_tiles
from .multicast_plan import Plan, launch_plan
from .quantize import Quantized

WIDENED = {"i8": "i32", "f8e4m3": "bf16", "f8e5m2": "bf16"}
"""Sums of 8-bit products overflow 8 bits, so they are stored wider unless the plan says otherwise."""


@dataclass(frozen=True)
class Int4Weights:
    """A [k, n] matrix of 4-bit weights, for `gemm` and `moe`.

    Element [i, j] is `(q[i, j] - 8) * scales[i // group_size, j]`, with q from 0 to 15.

    Args:
        packed: Bytes. `packed[i, j]` holds `q[2i, j]` in its low four bits and `q[2i + 1, j]` in its high
            four.
        scales: One for each group of rows in each column.
        group_size: The rows that share a scale.
        k: The rows of the matrix.
        zero_points: Laid out like `scales`. They take the place of the 8.
        packing: Codes in a byte. With `zero_points` it may be 1, for a q of a whole byte.
    """

    packed: Tensor
    scales: Tensor
    group_size: int
    k: int
    zero_points: Tensor | None = None
    packing: int = 2

    def __post_init__(self) -> None:
        check_tensors("Int4Weights", {"packed": self.packed, "scales": self.scales})
        if self.group_size < 2 or self.group_size % 2:
            raise InputError(f"4-bit weights need an even group_size, not {self.group_size}.")
        if self.packing != 2 and (self.packing != 1 or self.zero_points is None):
            raise InputError(f"a packing of {self.packing} is not supported. It is 2, or 1 with zero_points.")
        zeros = self.scales if self.zero_points is None else self.zero_points
        if (zeros.shape, zeros.strides) != (self.scales.shape, self.scales.strides):
            raise InputError("the zero points of 4-bit weights need the shape and strides of their scales.")
        wanted = (cdiv(self.k, self.packing), self.shape[1]), (cdiv(self.k, self.group_size), self.shape[1])
        if self.packed.dtype != "u8" or (self.packed.shape, self.scales.shape) != wanted:
            raise InputError(
                f"4-bit weights of shape {self.shape} need a u8 tensor of shape {wanted[0]} and scales of shape "
                f"{wanted[1]}, not {self.packed.dtype} {self.packed.shape} and {self.scales.shape}."
            )

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix that it stands for."""
        return self.k, self.packed.shape[-1]

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in memory."""
        return sum(x.nbytes for x in (self.packed, self.scales, self.zero_points) if x is not None)


def gemm(
    a: Tensor | Quantized,
    b: Tensor | Int4Weights | Quantized | SparseWeights,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    residual_first: bool = False,
    scale: Tensor | float | None = None,
    gate: Tensor | None = None,
    out: Tensor | None = None,
    block_m: int | None = None,
    block_n: int | None = None,
    block_k: int | None = None,
    num_stages: int | None = None,
    split_k: int | None = None,
    name: str | None = None,
    precision: Precision = None,
) -> Tensor:
    """`activation(a @ b * scale + bias) * gate + residual`, for views with any strides.

    Batch axes broadcast as in NumPy. `scale`, `bias`, `gate` and `residual` broadcast to the result.

    Args:
        a: [..., m, k]. If `b` is `Quantized`, it is quantised to the same format, unless it already is.
        b: [..., k, n]. It may be narrower than `a`, or be `Int4Weights`, `Quantized` or `SparseWeights`.
        bias: Added to the scaled sums.
        activation: "relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or None.
        residual: Added last. It may be `out` itself.
        residual_first: Add the residual before the activation, as ResNet does.
        scale: Multiplies the sums, as the scales of quantised weights do.
        gate: Multiplies the result after the activation, as in a gated MLP.
        out: A view to write the result into. By default a new tensor is made.
        block_m: Rows of the result in a tile, a power of two. By default it is chosen for the chip.
        block_n: Columns of the result in a tile, likewise.
        block_k: Terms of the sum in one step, likewise.
        num_stages: Buffers for each operand's loads. By default it is chosen for the chip.
        split_k: The number of parts that the sum over k is split into. By default it is chosen for the chip.
        name: The step's name in a precision plan and in the result.
        precision: This step's own dtypes by stage, such as `{"math": "fp8"}`. They outrank the plan.
    """
    others = {
        "bias": bias,
        "residual": residual,
        "gate": gate,
        "scale": None if isinstance(scale, Real) else scale,
    }
    left: Any = a.codes if isinstance(a, Quantized) and isinstance(b, Quantized) else a
    plain = {} if isinstance(b, Int4Weights | Quantized | SparseWeights) else {"b": b}
    check_tensors("gemm", {"a": left, **plain}, others)
    if isinstance(b, Quantized) and not (b.is_transposed and len(b.shape) == 2):
        raise InputError(
            "gemm: quantised weights are one matrix [n, k], as in a linear layer. Pass their .T."
        )
    shape = _result_shape(a.shape, b.shape)
    if isinstance(b, Quantized):
        fallback = {"output": WIDENED.get(a.dtype) if isinstance(a, Tensor) else "bf16"}
        step = planned_dtypes("gemm", [left], out, name, precision, fallback, b.format)
    else:
        step = resolve_step(
            "gemm", left, out, name, precision, scale is not None or activation not in (None, "relu")
        )
    out = output_tensor("gemm", out, left, shape, step.output, name or "c")
    epilogue = Epilogue(out, scale, bias, residual, activation, residual_first, gate).checked("gemm")
    blocks = whole_numbers("gemm", block_m=block_m, block_n=block_n, block_k=block_k)
    constraints = TileConstraints(*blocks, *whole_numbers("gemm", num_stages=num_stages, split_k=split_k))
    if isinstance(b, Quantized):
        multiply_quantized(a, b, epilogue, constraints)
    elif isinstance(b, SparseWeights):
        multiply_sparse(left, b, epilogue, step, constraints)
    else:
        multiply(left, b, epilogue, step, constraints)
    return out


def resolve_step(
    operator: str,
    x: Tensor,
    out: Tensor | None,
    name: str | None,
    own: Precision,
    fractions: bool = False,
) -> StepPrecision:
    """The dtypes of a step on the matrix unit. Weights have no say.

    `fractions` says that even sums of integers are finished into numbers that are not whole.
    """
    widened = "f32" if fractions and x.dtype == "i8" else WIDENED.get(x.dtype)
    step = planned_dtypes(operator, [x], out, name, own, {"output": widened})
    is_integer = step.math == "i8"
    if step.math not in KERNEL_TYPES or step.math == "i32":
        raise InputError(f"{operator} multiplies floats or i8, not {step.math}. Set another math dtype.")
    if step.accumulator not in (("i32", "f32") if is_integer else ("f64", "f32", "f16", "bf16")):
        raise InputError(
            f"{operator} cannot sum {step.math} products in {step.accumulator}. Set another accumulator."
        )
    return step


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    problem = f"gemm cannot multiply the shapes {a} and {b}"
    if min(len(a), len(b)) < 2 or a[-1] != b[-2]:
        raise InputError(f"{problem}. It needs [..., m, k] and [..., k, n].")
    try:
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    except ValueError:
        raise InputError(f"{problem}: their batch axes do not broadcast.") from None


def _with_lanes_if_faster(chip: Chip, product: Product) -> Product:
    """One row keeps only one row of an array at work, which may then take narrow weights more slowly than they arrive."""
    if product.m > 1 or product.accumulator != "f32" or not product.b.vector_ops or chip.has_warps:
        return product
    more_ops = 1.5 if product.b.packing == 1 else 0.25  # packed weights are spared their scaling
    b = product.b._replace(
        vector_ops=product.b.vector_ops + more_ops, temporary_bytes=product.b.temporary_bytes + 4
    )
    shared = replace(product, b=b, half_on_lanes=True)
    plain_ns, shared_ns = (
        rank_tiles(chip, x, TileConstraints(split_k=None))[0].estimate_ns for x in (product, shared)
    )
    return shared if shared_ns < 0.9 * plain_ns else product


def multiply(
    a: Tensor,
    b: Tensor | Int4Weights,
    epilogue: Epilogue,
    step: StepPrecision,
    constraints: TileConstraints,
    is_minor: bool = False,
) -> None:
    """The work of `gemm`, for operators that have resolved their own dtypes and epilogue."""
    if not epilogue.out.size:
        return
    a, weights, epilogue = with_batch_in_rows(a, b.packed if isinstance(b, Int4Weights) else b, epilogue)
    *batch, m, n = epilogue.out.shape
    right = operand(weights, step.math)
    if isinstance(b, Int4Weights):
        if step.math == "i8" or constraints.block_k == 1:
            raise InputError("gemm: 4-bit weights need a float math dtype, and a block_k of 2 or more.")
        right = right._replace(
            vector_ops=3, temporary_bytes=1 + KERNEL_TYPES[step.math].itemsize, packing=b.packing
        )
    product = Product(
        m,
        n,
        max(a.shape[-1], right.packing),
        operand(a, step.math),
        right,
        Operand(epilogue.out.itemsize, epilogue.out.strides[-2:], home=home_in(epilogue.out)),
        step.math,
        step.accumulator,
        math.prod(batch),
        finish=epilogue.cost(step.accumulator),
        trims=True,
    )
    is_free = all(x is None for x in constraints)
    if is_free and epilogue.zero_points is None and (isinstance(b, Tensor) or b.packing == 2):
        product = _with_lanes_if_faster(available_chip(a.device), product)
    types = KERNEL_TYPES[step.math], KERNEL_TYPES[step.accumulator]
    options = {"MATH": types[0], "SUM": types[1], "HALF_ON_LANES": product.half_on_lanes or None}

    def start(at: Start) -> None:
        targets, strides = (at.target, at.meeting), (a.strides, weights.strides)
        if isinstance(b, Int4Weights):
            gemm_int4_kernel[at.grid](
                a,
                weights,
                b.scales,
                *targets,
                strides[0],
                strides[1][-2:],
                b.scales.strides,
                *at.sizes,
                b.group_size,
                zero_points=b.zero_points,
                PACKING=b.packing,
                **at.options,
                **options,
            )
        else:
            gemm_kernel[at.grid](
                a,
                weights,
                *targets,
                *strides,
                *at.sizes,
                zero_points=epilogue.zero_points,
                **at.options,
                **options,
            )

    def multicast(plan: Plan) -> None:
        only = (0,) * len(batch)
        launch_plan(plan, a[only], weights[only], epilogue.viewed(lambda x: x[only]), *types)

    is_plain = (
        isinstance(b, Tensor) and epilogue.zero_points is None and product.batch == 1 and a.shape[-1] > 0
    )
    launch_product(
        product,
        a.shape[-1],
        a.dtype,
        constraints,
        epilogue,
        start,
        (),
        multicast if is_plain and is_free else None,
        is_minor,
    )
