"""The kernels of matrix products. Tensors come with their strides, so any view can be an operand."""

import tapein
import tapein.language as tl

from .gemm_epilogue import Epilogue, accumulate, finish, moved, unravel
from .gemm_zero_points import Centring

LANE_STEPS = tl.constexpr(4)
"""With 4-bit weights and `HALF_ON_LANES`, the vector unit takes all of one step in so many, to even the units' work."""


@tapein.jit
def tile_corner(m: int, n: int, band: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple:
    """The first row and column of this program's tile.

    Programs go down a `band` of tile rows before they go across, so that those that run together
    find each other's operands in the cache.
    """
    program, per_band = tl.program_id(0).to(tl.int64), band * tl.cdiv(n, BLOCK_N)
    top = program // per_band * band
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, band)
    return (top + program % per_band % height) * BLOCK_M, program % per_band // height * BLOCK_N


@tapein.jit
def tile_of_program(m: int, n: int, band: int, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple:
    """Its first row and column, and where they stop. A side that is no power of two stops within its block."""
    first_row, first_col = tile_corner(m, n, band, ROWS, COLS)
    if ROWS & (ROWS - 1):
        m = tl.minimum(first_row + ROWS, m)
    if COLS & (COLS - 1):
        n = tl.minimum(first_col + COLS, n)
    return first_row, first_col, m, n


@tapein.jit
def deliver(
    total: tl.tensor,
    epilogue: Epilogue,
    meeting: tuple | None,
    split: tl.tensor,
    batch: tuple,
    first_row: tl.tensor,
    m: int,
    cols: tl.tensor,
    n: int,
    PARTS: tl.constexpr,
) -> None:
    """Store a tile. At a `meeting`, the split that arrives last adds all the splits, always in one order."""
    finish(total, epilogue, (split,) + batch, first_row, (m,), m, cols, n, PARTS)
    if meeting is not None:
        (arrivals, final), (partials, strides) = meeting, epilogue.out
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrivals + tile, 1) == tl.num_programs(2) - 1:
            rows = first_row + tl.arange(0, total.shape[0])[:, None]
            total = tl.zeros_like(total)
            for other in range(tl.num_programs(2)):
                pointers = moved(partials, (tl.cast(other, tl.int64),) + batch + (rows, cols), strides)
                total += tl.load(pointers, mask=(rows < m) & (cols < n), other=0)
            finish(total, final, (0,) + batch, first_row, (m,), m, cols, n, PARTS)


@tapein.jit
def row_times(row: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """On the vector unit, with the exact products and the f32 sums of a dot."""
    return tl.sum(row.T.to(tl.float32) * matrix.to(tl.float32), 0, keep_dims=True)


@tapein.jit
def gemm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    epilogue: Epilogue,
    meeting: tuple | None,
    a_strides: tuple,
    b_strides: tuple,
    batch_shape: tuple,
    m: int,
    n: int,
    k: int,
    span: int,
    band: int,
    MATH: tl.constexpr,
    SUM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    USED_BLOCK_M: tl.constexpr = None,
    USED_BLOCK_N: tl.constexpr = None,
    zero_points: tuple | None = None,
    HALF_ON_LANES: tl.constexpr = None,
) -> None:
    """The grid is tiles x batch x splits. Each split sums `span` of k into an output of its own.

    A tile uses `USED_BLOCK_M` x `USED_BLOCK_N` of its block, or else all of it. With `HALF_ON_LANES`, there is
    one row, and the vector unit takes every other step.
    """
    first_row, first_col, m, n = tile_of_program(m, n, band, USED_BLOCK_M or BLOCK_M, USED_BLOCK_N or BLOCK_N)
    batch, split = unravel(tl.program_id(1).to(tl.int64), batch_shape), tl.program_id(2).to(tl.int64)
    rows, cols = first_row + tl.arange(0, BLOCK_M)[:, None], first_col + tl.arange(0, BLOCK_N)[None, :]
    depth = split * span + tl.arange(0, BLOCK_K)
    a_depth, b_depth = depth[None, :], depth[:, None]
    a, b = moved(a, batch + (rows, a_depth), a_strides), moved(b, batch + (b_depth, cols), b_strides)
    a_step, b_step = tl.cast(a_strides[-1], tl.int64) * BLOCK_K, tl.cast(b_strides[-2], tl.int64) * BLOCK_K
    in_m, in_n = rows < m, cols < n
    centring = Centring(zero_points, a, b, batch + (rows, cols), (None,) * len(batch) + (in_m, in_n))
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    beside, steps = tl.zeros_like(total) if HALF_ON_LANES else None, 0
    for remaining in range(k, k - span, -BLOCK_K):
        left = tl.load(a, mask=in_m & (a_depth < remaining), other=centring.left_fill)
        right = tl.load(b, mask=in_n & (b_depth < remaining), other=centring.right_fill)
        if HALF_ON_LANES and steps % 2:
            beside += row_times(left.to(MATH), right.to(MATH))
        else:
            total = accumulate(total, *centring.operands(left, right, MATH))
        steps += 1  # noqa: SIM113 (a kernel's loop runs over a range)
        a += a_step
        b += b_step
    total = total + beside if HALF_ON_LANES else total
    deliver(centring.corrected(total), epilogue, meeting, split, batch, first_row, m, cols, n, PARTS)


@tapein.jit
def row_times_codes(row: tuple, packed: tl.tensor, zero: tl.tensor | None, USES_DOT: tl.constexpr) -> tuple:
    """One row times packed[runs, pairs, n], as two sums for each run. The matrix unit may make that of the even terms."""
    RUNS: tl.constexpr = packed.shape[0]
    PAIRS: tl.constexpr = packed.shape[1]
    even, odd = row[0].reshape(RUNS, 1, PAIRS), row[1].reshape(RUNS, PAIRS, 1).to(tl.float32)
    if USES_DOT:
        sums = tl.dot(even, (packed & 15).to(even.dtype), input_precision="ieee")
    else:
        sums = tl.sum(
            even.reshape(odd.shape).to(tl.float32) * (packed & 15).to(tl.float32), 1, keep_dims=True
        )
    beside = tl.sum(odd * (packed >> 4).to(tl.float32), 1, keep_dims=True)
    row_sums = tl.sum(even.to(tl.float32), 2, keep_dims=True) + tl.sum(odd, 1, keep_dims=True)
    return sums, beside - row_sums * (8 if zero is None else zero)


@tapein.jit
def _with_scaled(total: tl.tensor, waiting: tuple | None) -> tl.tensor:
    """Each run's sum is scaled, and not its weights."""
    if waiting is None:
        return total
    sums, beside, scale = waiting
    return total + tl.sum((sums + beside) * scale, 0)


@tapein.jit
def gemm_int4_kernel(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    epilogue: Epilogue,
    meeting: tuple | None,
    a_strides: tuple,
    b_strides: tuple,
    scale_strides: tuple,
    batch_shape: tuple,
    m: int,
    n: int,
    k: int,
    span: int,
    band: int,
    GROUP: tl.constexpr,
    MATH: tl.constexpr,
    SUM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    USED_BLOCK_M: tl.constexpr = None,
    USED_BLOCK_N: tl.constexpr = None,
    zero_points: tl.tensor | None = None,
    PACKING: tl.constexpr = 2,
    HALF_ON_LANES: tl.constexpr = None,
) -> None:
    """`gemm_kernel` for `Int4Weights`. Even and odd rows get a dot each, so nothing is interleaved."""
    RUN: tl.constexpr = min(BLOCK_K, GROUP & -GROUP)  # so many rows in a row always share a scale
    first_row, first_col, m, n = tile_of_program(m, n, band, USED_BLOCK_M or BLOCK_M, USED_BLOCK_N or BLOCK_N)
    batch, split = unravel(tl.program_id(1).to(tl.int64), batch_shape), tl.program_id(2).to(tl.int64)
    rows, cols = first_row + tl.arange(0, BLOCK_M)[:, None], first_col + tl.arange(0, BLOCK_N)[None, :]
    total, waiting = tl.zeros((BLOCK_M, BLOCK_N), SUM), None
    for step in range(span // BLOCK_K):
        start = split * span + step * BLOCK_K
        depth = start + tl.arange(0, BLOCK_K)[None, :]
        pairs = start // PACKING + tl.arange(0, BLOCK_K // PACKING)[:, None]
        runs = start + RUN * tl.arange(0, BLOCK_K // RUN)[:, None]
        left = tl.load(moved(a, batch + (rows, depth), a_strides), mask=(rows < m) & (depth < k), other=0)
        packed = tl.load(moved(b, (pairs, cols), b_strides), mask=(PACKING * pairs < k) & (cols < n), other=0)
        groups, has_group = (runs // GROUP, cols), (runs < k) & (cols < n)
        scale = tl.load(moved(scales, groups, scale_strides), mask=has_group, other=0).to(MATH)[:, None, :]
        if zero_points is None:
            zero = (scale * -8).to(MATH)
        else:
            zero = tl.load(moved(zero_points, groups, scale_strides), mask=has_group, other=0)
            zero = zero.to(MATH)[:, None, :]
        packed = packed.reshape(BLOCK_K // RUN, RUN // PACKING, BLOCK_N)
        left = left.to(MATH)
        parts = (left,) if PACKING == 1 else tl.split(left.reshape(BLOCK_M, BLOCK_K // 2, 2))
        if HALF_ON_LANES:  # a step's sums are scaled while the matrix unit makes those of the next
            uses_dot = step % LANE_STEPS < LANE_STEPS - 1
            sums = row_times_codes(parts, packed, None if zero_points is None else zero, uses_dot)
            total, waiting = _with_scaled(total, waiting), sums + (scale,)
        for half in tl.static_range(0 if HALF_ON_LANES else PACKING):
            codes = (packed if PACKING == 1 else packed >> 4 if half else packed & 15).to(MATH)
            weights = tl.fma(codes, scale, zero) if zero_points is None else (codes - zero) * scale
            total = accumulate(total, parts[half], weights.reshape(BLOCK_K // PACKING, BLOCK_N))
    total = _with_scaled(total, waiting)
    deliver(total, epilogue, meeting, split, batch, first_row, m, cols, n, PARTS)


@tapein.jit
def sum_partials_kernel(
    partials: tl.tensor,
    epilogue: Epilogue,
    strides: tuple,
    batch_shape: tuple,
    count: int,
    m: int,
    n: int,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Add partials[count, *batch, m, n] along the first axis, in a fixed order, and finish the sums."""
    first_row, first_col = tile_corner(m, n, 1, BLOCK_M, BLOCK_N)
    batch = unravel(tl.program_id(1).to(tl.int64), batch_shape)
    rows, cols = first_row + tl.arange(0, BLOCK_M)[:, None], first_col + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), partials.dtype.element_ty)
    for start in range(0, count, BLOCK_S):
        which = start + tl.arange(0, BLOCK_S).to(tl.int64)[:, None, None]
        pointers = moved(partials, (which,) + batch + (rows, cols), strides)
        block = tl.load(pointers, mask=(which < count) & (rows < m) & (cols < n), other=0)
        total = (total + tl.sum(block, 0)).to(total.dtype)
    finish(total, epilogue, (0,) + batch, first_row, (m,), m, cols, n, 1)
