"""Looking rows up in a table."""

import tapein
import tapein.language as tl
from tapein import Tensor

from .tiling import stream_block


@tapein.jit
def embedding_kernel(
    table: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    tokens: int,
    dim: int,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    col = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    row = tl.load(ids + token, mask=token < tokens, other=0).to(tl.int64)
    live = (token < tokens) & (col < dim)
    tl.store(out + token * dim + col, tl.load(table + row * dim + col, mask=live, other=0), mask=live)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    dim = table.shape[1]
    out = table.device.empty((*ids.shape, dim), table.dtype, "out")
    block = stream_block(table.device.chip, out.size, 2 * table.itemsize)
    block_d = min(block, tapein.next_power_of_2(dim))
    grid = tapein.cdiv(ids.size, block // block_d), tapein.cdiv(dim, block_d)
    embedding_kernel[grid](table, ids, out, ids.size, dim, BLOCK_T=block // block_d, BLOCK_D=block_d)
    return out
