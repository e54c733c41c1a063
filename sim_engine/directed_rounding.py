"""Float32 arithmetic that rounds toward zero ("rz"), down ("rd") or up ("ru").

Each result is the nearest float32, moved one step if it lies on the wrong side of the exact value.
"""

import numpy as np

from .rounding import Array


def _directed(nearest: Array, shortfall: Array, mode: str) -> Array:
    """`shortfall` has the sign of the exact value less `nearest`."""
    goal = {"rz": 0.0, "rd": -np.inf, "ru": np.inf}[mode]
    is_beyond = np.where(nearest > goal, shortfall < 0, (shortfall > 0) & (nearest < goal))
    return np.where(is_beyond, np.nextafter(nearest, np.float32(goal)), nearest)


def narrow(x: Array, mode: str) -> Array:
    """Of a float64 or a 32-bit integer."""
    nearest = x.astype(np.float32)
    with np.errstate(invalid="ignore"):
        return _directed(nearest, x.astype(np.float64) - nearest, mode)


def multiply_add(a: Array, b: Array, c: Array, mode: str) -> Array:
    product = a.astype(np.float64) * b  # exact
    total = product + c
    nearest = total.astype(np.float32)
    with np.errstate(invalid="ignore"):
        added = total - product
        lost = (product - (total - added)) + (c - added)  # by the sum in float64, exactly
        return _directed(nearest, (total - nearest) + lost, mode)


def divide(a: Array, b: Array, mode: str) -> Array:
    nearest = (a / b).astype(np.float32)
    with np.errstate(invalid="ignore"):
        return _directed(nearest, (a - nearest.astype(np.float64) * b) * np.sign(b), mode)


def square_root(x: Array, mode: str) -> Array:
    nearest = np.sqrt(x).astype(np.float32)
    with np.errstate(invalid="ignore"):
        return _directed(nearest, x - np.square(nearest, dtype=np.float64), mode)
