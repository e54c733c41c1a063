"""What the benches of matrix products share: the golden epilogue, and the tolerance of a sum of products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapein import Device, Tensor, as_dtype

from .goldens import activation_golden

_FEW_ELEMENTS = 64


def latest_step(dev: Device) -> Any:
    return list(dev.precision.steps)[-1]


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    element = as_dtype(dtype)
    return values.astype(element.numpy).astype(np.float32) if element.is_narrow_float else values


def multiplied(dev: Device, operand: Tensor | np.ndarray) -> np.ndarray:
    """An operand's values as the latest step multiplies them: in its math dtype, which may be tf32.

    A tolerance cannot stand in for this, since an activation such as tanh hides how large the sums were.
    """
    math_dtype = latest_step(dev).math
    values = operand.numpy() if isinstance(operand, Tensor) else operand
    if math_dtype == "f32" and dev.chip.matrix.tf32:
        return (values.astype(np.float32).view(np.int32) & (-1 << 13)).view(np.float32)
    if math_dtype == "i8":  # doubles hold these sums exactly, and BLAS is far quicker than integer loops
        return values.astype(np.float64)
    return (
        values if isinstance(operand, Tensor) and operand.dtype == math_dtype else rounded(values, math_dtype)
    )


def epilogue_golden(
    total: np.ndarray, bias: Tensor | None, activation: str | None, residual: Tensor | None, out: Tensor
) -> np.ndarray:
    total = activation_golden(total if bias is None else total + bias.numpy(), activation)
    total = total if residual is None else total + residual.numpy()
    element = as_dtype(out.dtype)
    return total if element.is_float else np.clip(np.floor(total + 0.5), element.smallest, element.largest)


def expect_sums(
    dev: Device, out: Tensor, golden: Callable[[], np.ndarray], length: int, *factors: Tensor | None
) -> None:
    """Expect sums of `length` terms, each a product of elements of the `factors`, under the latest step's dtypes.

    The default tolerance serves, except in three cases. fp8 operands are exact, and must not loosen it. A
    narrow accumulator rounds at every step. A few sums may all cancel, and hide the size of their terms.
    """
    if not dev.verify_data:
        return
    step, values = latest_step(dev), golden()
    operands = [tensor for tensor in factors if tensor is not None]
    has_fp8 = any(tensor.dtype.startswith("f8") for tensor in operands)
    rounds_often = as_dtype(step.accumulator).is_narrow_float
    if not (as_dtype(out.dtype).is_float and (has_fp8 or rounds_often or values.size < _FEW_ELEMENTS)):
        dev.expect(out, values, precision=step.coarsest)
        return
    stages = step.input, step.math, step.accumulator
    epsilon = max(
        as_dtype(name).epsilon for name in (step.output, *(x for x in stages if not x.startswith("f8")))
    )
    if step.math == "f32" and dev.chip.matrix.tf32:
        epsilon = max(epsilon, 2.0**-10)
    size = _root_mean_square(values)
    if rounds_often or values.size < _FEW_ELEMENTS:
        size = max(
            size, math.sqrt(length) * math.prod(_root_mean_square(tensor.numpy()) for tensor in operands)
        )
    # Errors of rounding add up like a random walk.
    walk = as_dtype(step.accumulator).epsilon * (
        math.sqrt(length / 8) if rounds_often else 32 + 2 * math.sqrt(length)
    )
    dev.expect(out, values, rtol=2 * epsilon + walk, atol=(1.5 * epsilon + walk) * size)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
