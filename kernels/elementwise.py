"""Operators that treat each element alone."""

import tapein
import tapein.language as tl
from tapein import Tensor

from .tiling import stream_block


@tapein.jit
def add_kernel(x: tl.tensor, y: tl.tensor, out: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n, other=0) + tl.load(y + i, mask=i < n, other=0), mask=i < n)


def add(x: Tensor, y: Tensor) -> Tensor:
    out = x.device.empty(x.shape, x.dtype, "out")
    block = stream_block(x.device.chip, x.size, 2 * x.itemsize)
    add_kernel[(tapein.cdiv(x.size, block),)](x, y, out, x.size, BLOCK=block)
    return out
