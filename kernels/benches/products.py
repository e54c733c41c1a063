"""What the benches of matrix products share: the golden epilogue, and the tolerance of a sum of products."""

import math
from collections.abc import Callable

import numpy as np

from tapein import Device, Tensor, as_dtype

from .goldens import activation_golden

_FEW_ELEMENTS = 64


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
    step, values = list(dev.precision.steps)[-1], golden()
    operands = [tensor for tensor in factors if tensor is not None]
    has_fp8 = any(tensor.dtype.startswith("f8") for tensor in operands)
    rounds_often = as_dtype(step.accumulator).is_narrow_float
    if not (as_dtype(out.dtype).is_float and (has_fp8 or rounds_often or values.size < _FEW_ELEMENTS)):
        dev.expect(out, values, precision=step.coarsest)
        return
    rounded = {step.accumulator, step.output} | (
        {step.input, step.math} - {step.input if step.input.startswith("f8") else None}
    )
    epsilon = max(as_dtype(name).epsilon for name in rounded)
    if step.math == "f32" and dev.chip.matrix.tf32:
        epsilon = max(epsilon, 2.0**-8)
    size = _root_mean_square(values)
    if values.size < _FEW_ELEMENTS:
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
