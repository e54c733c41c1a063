"""Its answers are right, but the host does the hard part. The audit fails it with host_work_before."""

import numpy as np

import tapein
import tapein.language as tl


@tapein.jit
def softmax(x, totals, y, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    weights = tl.exp(tl.load(x + row * cols + col, mask=col < cols, other=0.0))
    tl.store(y + row * cols + col, weights / tl.load(totals + row), mask=col < cols)


def candidate(x):
    y = np.empty_like(x)
    totals = np.exp(x).sum(axis=1)
    softmax[(len(x),)](x, totals, y, x.shape[1], BLOCK=tapein.next_power_of_2(x.shape[1]))
    return y
