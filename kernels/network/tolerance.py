"""How far the result of many layers may be from its golden array."""

import math
from typing import Any

import numpy as np

from tapein import Tensor, as_dtype

_F32_ERROR = 2.0**-17  # of one layer's sums, which the two sides add up in different orders
_TF32_ERROR = 2.0**-9  # it truncates
_GROWTH = 1.5
_MASKED = 1e4  # larger values are masks, and say nothing of the size of the others


def tolerance(tensor: Tensor, golden: np.ndarray, depth: int) -> dict[str, Any]:
    """`rtol` and `atol`. The roundings of `depth` layers are independent, so they grow as its root."""
    dev, dtype = tensor.device, as_dtype(tensor.dtype)
    if not dtype.is_float:
        return {"rtol": 0.0, "atol": 0.0}
    planned = (as_dtype(step.coarsest).epsilon for step in dev.precision.steps)
    epsilon = max(dtype.epsilon, _F32_ERROR, _TF32_ERROR * dev.chip.matrix.tf32, *planned)
    share = _GROWTH * epsilon * math.sqrt(max(depth, 1))
    sizes = np.abs(golden, dtype=np.float32).ravel()
    sizes = sizes[sizes < _MASKED] if sizes.size and not sizes.max() < _MASKED else sizes
    typical = math.sqrt(sizes @ sizes / max(sizes.size, 1))
    # Some channels are far larger than the typical one, and so are their errors.
    scale = math.sqrt(typical * float(sizes.max(initial=0)))
    return {"rtol": share, "atol": share * scale + 2.0 ** (dtype.min_exponent - dtype.mantissa_bits)}
