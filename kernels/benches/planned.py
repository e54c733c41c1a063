"""Expecting a result as closely as the run's precision plan allows."""

from collections.abc import Callable

import numpy as np

import tapein
from tapein import Device, Tensor


def expect_planned(dev: Device, out: Tensor, golden: Callable[[], np.ndarray]) -> None:
    """The default tolerance, for the coarsest dtype of any stage of the steps so far."""
    coarsest = (tapein.as_dtype(step.coarsest) for step in dev.precision.steps)
    dev.expect(out, golden, precision=max(coarsest, key=lambda dtype: dtype.epsilon))


def wide(x: Tensor) -> np.ndarray:
    return x.numpy().astype(np.float64)


def expect_moved(dev: Device, out: Tensor, source: Tensor, golden: Callable[[], np.ndarray]) -> None:
    """Values that are only moved must arrive exactly, unless the plan converts them."""
    exact = 0 if out.dtype == source.dtype else None
    dev.expect(out, golden, rtol=exact, atol=exact)
