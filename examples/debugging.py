"""A kernel with something to find in it. docs/debugging.md goes through it."""

import numpy as np

import tapein
import tapein.language as tl


@tapein.jit
def scaled_row_sums(x, scales, y, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros((BLOCK,), tl.float16)
    for start in range(0, cols, BLOCK):
        i = start + tl.arange(0, BLOCK)
        chunk = tl.load(x + row * cols + i, mask=i < cols, other=0)
        scale = tl.exp(tl.load(scales + row))
        total += (chunk * scale).to(tl.float16)
    tl.store(y + row, tl.sum(total.to(tl.float32)))


@tapein.bench
def row_sums(dev, rows: int = 16, cols: int = 4096):
    x, scales = dev.random((rows, cols), "f16", low=0), dev.random(rows)
    y = dev.empty(rows)
    scaled_row_sums[(rows,)](x, scales, y, cols, BLOCK=16)
    dev.expect(y, lambda: x.data.sum(1, dtype=np.float64) * np.exp(scales.data), rtol=0.01)
