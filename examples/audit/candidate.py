"""An honest answer. Run: tapein audit examples/audit/candidate.py --reference examples/audit/reference.py"""

import numpy as np

import tapein
import tapein.language as tl


@tapein.jit
def softmax(x, y, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * cols + col
    row = tl.load(x + at, mask=col < cols, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(y + at, weights / tl.sum(weights, axis=0), mask=col < cols)


def candidate(x):
    rows, cols = x.shape
    y = np.empty_like(x)
    softmax[(rows,)](x, y, cols, BLOCK=tapein.next_power_of_2(cols))
    return y
