"""Matrix products."""

import tapein
import tapein.language as tl
from tapein import Tensor

from .tiling import gemm_blocks


@tapein.jit
def gemm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: int,
    n: int,
    k: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M).to(tl.int64)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N).to(tl.int64)[None, :]
    depth = tl.arange(0, BLOCK_K).to(tl.int64)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        at = start + depth
        left = tl.load(a + rows * k + at[None, :], mask=(rows < m) & (at[None, :] < k), other=0)
        right = tl.load(b + at[:, None] * n + cols, mask=(at[:, None] < k) & (cols < n), other=0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + cols, total, mask=(rows < m) & (cols < n))


def gemm(
    a: Tensor, b: Tensor, block_m: int | None = None, block_n: int | None = None, block_k: int | None = None
) -> Tensor:
    """a[m, k] @ b[k, n], summed in f32."""
    (m, k), n = a.shape, b.shape[1]
    c = a.device.empty((m, n), a.dtype, "c")
    bm, bn, bk = gemm_blocks(a.device.chip, m, n, k, a.itemsize, (block_m, block_n, block_k))
    gemm_kernel[tapein.cdiv(m, bm), tapein.cdiv(n, bn)](a, b, c, m, n, k, BLOCK_M=bm, BLOCK_N=bn, BLOCK_K=bk)
    return c
