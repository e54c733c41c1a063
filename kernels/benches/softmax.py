"""The `softmax` bench."""

import numpy as np

import tapein
from tapein import Device, FloatName, Size

from ..softmax import softmax as launch


def softmax_golden(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(axis=-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis=-1, keepdims=True)


@tapein.bench
def softmax(dev: Device, rows: Size = 4096, cols: Size = 1024, dtype: FloatName = "f32") -> None:
    """Softmax of each row."""
    x = dev.random((rows, cols), dtype, name="x")
    dev.expect(launch(x), lambda: softmax_golden(x.numpy()))
