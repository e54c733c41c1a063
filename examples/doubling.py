"""A kernel and its bench. Run it with: tapein run examples/doubling.py --verify-data"""

import tapein
import tapein.language as tl


@tapein.jit
def double(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


@tapein.bench
def doubling(dev, n: int = 1_000_000):
    """y = 2 x"""
    x = dev.random((n,), "f32")
    y = dev.empty((n,), "f32")
    double[(tapein.cdiv(n, 1024),)](x, y, n, BLOCK=1024)
    dev.expect(y, lambda: 2 * x.data)
