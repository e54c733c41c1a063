"""Small kernels that the tests of several packages share."""

import numpy as np

import tapein
import tapein.language as tl


@tapein.jit
def copy(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n), mask=i < n)


@tapein.jit
def matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SKIP: tl.constexpr = -1):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)
        left = tl.load(a + rows * k + depth[None, :], mask=(rows < m) & (depth[None, :] < k), other=0.0)
        right = tl.load(b + depth[:, None] * n + cols, mask=(depth[:, None] < k) & (cols < n), other=0.0)
        if start != SKIP * BK:
            total += tl.dot(left, right)
    tl.store(c + rows * n + cols, total, mask=(rows < m) & (cols < n))


@tapein.jit
def causal_mix(q, v, out, seq, D: tl.constexpr, BLOCK: tl.constexpr):
    """Attention's shape: both compute units, and a trip count that differs between programs."""
    rows, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, D)[None, :]
    query = tl.load(q + rows * D + d, mask=rows < seq, other=0.0)
    mix = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        value = tl.load(v + cols[:, None] * D + d, mask=cols[:, None] < seq, other=0.0)
        weight = tl.where(
            cols[None, :] <= rows, tl.sigmoid(tl.dot(query, value.T, input_precision="ieee")), 0.0
        )
        mix = tl.dot(weight, value, mix, input_precision="ieee")
    tl.store(out + rows * D + d, mix, mask=rows < seq)


@tapein.jit
def gather_rows(table, ids, out, n, width, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    i, col = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    row = tl.load(ids + i, mask=i < n, other=0)
    live = (i < n) & (col < width)
    tl.store(out + i * width + col, tl.load(table + row * width + col, mask=live), mask=live)


@tapein.jit
def running_sum_in_place(x, steps, BLOCK: tl.constexpr):
    """Each iteration loads what the one before it stored."""
    at = tl.program_id(0) * steps * BLOCK + tl.arange(0, BLOCK)
    for step in range(1, steps):
        here = x + at + step * BLOCK
        tl.store(here, tl.load(here) + tl.load(here - BLOCK))


def run_matmul(dev, m, n, k, blocks, dtype="f16", out="f32", **options):
    a, b, c = dev.random((m, k), dtype), dev.random((k, n), dtype), dev.empty((m, n), out)
    matmul[tapein.cdiv(m, blocks[0]), tapein.cdiv(n, blocks[1])](a, b, c, m, n, k, *blocks, **options)
    dev.expect(c, lambda: a.numpy().astype(np.float64) @ b.numpy())
    return c


def run_copy(dev, n, block, dtype="f32", **options):
    x, y = dev.random(n, dtype), dev.empty(n, dtype)
    copy[(tapein.cdiv(n, block),)](x, y, n, block, **options)
    dev.expect(y, lambda: x.data)
    return y


def run_random_kernel(dev, rng):
    """One of the kernels above, at a random ragged size. Returns its output."""

    def side(most=5):
        return 1 << int(rng.integers(1, most + 1))

    kind, options = rng.integers(5), {"num_stages": [None, 1, 2, 3][rng.integers(4)]}
    if kind == 0:
        m, n, k = rng.integers(1, 70, 3).tolist()
        blocks = max(side(), 8), max(side(), 8), max(side(), 8)
        return run_matmul(dev, m, n, k, blocks, rng.choice(["f16", "bf16", "f32"]), **options)
    if kind == 1:
        return run_copy(dev, int(rng.integers(1, 20000)), 64 * side(), rng.choice(["i8", "f16", "f64"]))
    if kind == 2:
        seq, block = int(rng.integers(1, 80)), max(side(4), 8)
        q, v, out = dev.random((seq, 16)), dev.random((seq, 16)), dev.empty((seq, 16))
        causal_mix[(tapein.cdiv(seq, block),)](q, v, out, seq, 16, block, **options)
        dev.expect(out, lambda: np.tril(1 / (1 + np.exp(-q.data @ v.data.T))) @ v.data)
        return out
    if kind == 3:
        n, width, rows = int(rng.integers(1, 99)), int(rng.integers(1, 65)), side(3)
        table, ids, out = dev.random((50, width)), dev.random(n, "i32", 0, 50), dev.empty((n, width))
        gather_rows[(tapein.cdiv(n, rows),)](table, ids, out, n, width, rows, 64)
        dev.expect(out, lambda: table.data[ids.data])
        return out
    programs, steps, block = int(rng.integers(1, 9)), int(rng.integers(2, 7)), 8 * side()
    x = dev.random((programs, steps, block))
    before = x.data
    running_sum_in_place[(programs,)](x, steps, block, **options)
    dev.expect(x, before.cumsum(axis=1))
    return x


def random_overrides(rng):
    """Chip keys that bring every shared part into play at small sizes."""

    def one_of(*values):
        return values[rng.integers(len(values))]

    return {
        "clock_ghz": one_of(1.0, 1.83),
        "pe.count": one_of(1, 2, 3, 6, 9, 25),
        "pe.max_programs": one_of(1, 2, 4),
        "pe.register_kib": one_of(0, 0, 4, 64),
        "matrix.rows": one_of(4, 12),
        "matrix.cols": one_of(8, 14),
        "matrix.dataflow": one_of("os", "ws", "is"),
        "matrix.overlap_folds": one_of(True, False),
        "vector.lanes": one_of(8, 128),
        "dma.window_kib": one_of(1, 128),
        "dma.bytes_per_cycle": one_of(8, 64),
        "noc.topology": one_of("mesh", "torus", "ring", "crossbar"),
        "noc.link_bytes_per_cycle": one_of(2, 16, 256),
        "cache.size_mib": one_of(0, 0.004, 4),
        "cache.bandwidth_gb_s": one_of(30, 400),
        "hbm.bandwidth_gb_s": one_of(10, 200),
        "hbm.channels": one_of(4, 8),
        "hbm.interleave": one_of("hashed", "hashed", "plain"),
    }
