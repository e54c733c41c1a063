"""A linear layer with a bias, for docs/profiling.md. Its defaults are slow, and its parameters mend it."""

import tapein
import tapein.language as tl


@tapein.jit
def linear(x, w, bias, y, N, K, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inner = tl.arange(0, BLOCK_K)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, K, BLOCK_K):
        a = tl.load(x + rows * K + (k + inner)[None, :])
        b = tl.load(w + (k + inner)[:, None] * N + cols)
        total = tl.dot(a, b, total)
    total += tl.load(bias + cols)
    tl.store(y + rows * N + cols, total.to(tl.float16))


@tapein.bench
def layer(dev, size: int = 2048, block: int = 64, block_k: int = 64, stages: int = 1):
    """`size` must be a multiple of both blocks."""
    x, w = dev.random((size, size), "f16"), dev.random((size, size), "f16")
    bias, y = dev.random((size,), "f16"), dev.empty((size, size), "f16")
    grid = (size // block, size // block)
    linear[grid](x, w, bias, y, size, size, block, block_k, num_stages=stages, programs_per_pe=1)
    dev.expect(y, lambda: x.data.astype("f4") @ w.data.astype("f4") + bias.data)
