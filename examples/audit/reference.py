"""The task: a softmax over rows."""

import numpy as np


def get_inputs(rng):
    rows, cols = rng.integers(100, 500, size=2)
    return (rng.standard_normal((rows, cols), dtype=np.float32),)


def reference(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
