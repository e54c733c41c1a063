"""The kernel of a GEMM whose PEs share their operands.

The PEs form a grid. One PE of each row fetches that row's tiles of `a` from memory and multicasts them, and
one of each column does the same for `b`. While the sums of the whole output fit on the chip, each operand is
read once. A larger output takes several passes, and each stores its result in `SLICES` during the first steps of
the next: a signal waits for the stores before it, so all the PEs storing at once would stop the multicasts.
"""

from typing import NamedTuple

import tapein
import tapein.language as tl
from tapein import Tensor

from .gemm_epilogue import Epilogue, accumulate, finished, moved


class Channel(NamedTuple):
    """For each team of PEs: a tile with a copy in every member, and the two semaphores that guard it."""

    mailbox: Tensor
    filled: Tensor
    emptied: Tensor  # a cell for each member, so that a quick one cannot stand in for a slow one


@tapein.jit
def _send(
    tile: tl.tensor,
    mask: tl.tensor,
    channel: Channel,
    team: tl.tensor,
    step: tl.tensor,
    MEMBERS: tl.constexpr,
) -> None:
    members = tl.arange(0, 1 << (MEMBERS - 1).bit_length())
    tl.wait(channel.emptied + team * MEMBERS + members, step, members < MEMBERS)
    tl.store(_mailbox(channel, team, tile.shape[0], tile.shape[1]), tile, mask)
    tl.signal(channel.filled + team)


@tapein.jit
def _mailbox(channel: Channel, team: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return channel.mailbox + (team * ROWS + tl.arange(0, ROWS)[:, None]) * COLS + tl.arange(0, COLS)[None, :]


@tapein.jit
def multicast_gemm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    epilogue: Epilogue,
    across: Channel,
    down: Channel,
    strides: tuple,
    m: int,
    n: int,
    k: int,
    tile_m: int,
    tile_n: int,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MATH: tl.constexpr,
    SUM: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    row, col = tl.program_id(0).to(tl.int64) // COLS, tl.program_id(0).to(tl.int64) % COLS
    (a_row, a_depth), (b_depth, b_col) = strides
    i, j = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    out, out_strides = epilogue.out
    step = 0
    held: tuple = ()
    for top in range(0, m, ROWS * tile_m):
        for left in range(0, n, COLS * tile_n):
            rows, cols = top + row * tile_m + i, left + col * tile_n + j
            in_m, in_n = (i < tile_m) & (rows < m), (j < tile_n) & (cols < n)
            total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
            for start in range(0, k, BLOCK_K):
                depth = start + tl.arange(0, BLOCK_K).to(tl.int64)
                a_mask, b_mask = in_m & (depth[None, :] < k), in_n & (depth[:, None] < k)
                if col == row % COLS:
                    tile = tl.load(a + rows * a_row + depth[None, :] * a_depth, a_mask, 0)
                    _send(tile, a_mask, across, row, step, COLS)
                if row == (col + 1) % ROWS:
                    tile = tl.load(b + depth[:, None] * b_depth + cols * b_col, b_mask, 0)
                    _send(tile, b_mask, down, col, step, ROWS)
                step += 1
                tl.wait(across.filled + row, step)
                a_tile = tl.load(_mailbox(across, row, BLOCK_M, BLOCK_K), a_mask, 0)
                tl.signal(across.emptied + row * COLS + col)
                tl.wait(down.filled + col, step)
                b_tile = tl.load(_mailbox(down, col, BLOCK_K, BLOCK_N), b_mask, 0)
                tl.signal(down.emptied + col * ROWS + row)
                total = accumulate(total, a_tile.to(MATH), b_tile.to(MATH))
                if held and start < SLICES * BLOCK_K:
                    pointers, values, inside = held
                    tl.store(pointers, values, inside & (i * SLICES // tile_m == start // BLOCK_K))
            result = finished(total, epilogue, (rows, cols), (in_m, in_n)).to(out.dtype.element_ty)
            held = moved(out, (rows, cols), out_strides), result, in_m & in_n
    tl.store(*held)
