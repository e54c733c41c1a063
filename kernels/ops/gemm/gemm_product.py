"""A matrix product as the choice of tiles sees it, and the room that its blocks take on a chip."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tapein import Chip, as_dtype

from ...tiling import Home, working_bytes

MAX_BLOCK_ELEMENTS = 1 << 20
"""The kernel language's limit."""
_ALIGNMENT_BYTES = 16
_PARTS = 4


class Operand(NamedTuple):
    """A matrix in memory, and what the kernel does to each block of it before the dot."""

    itemsize: float  # the mean, with its share of any scales
    strides: tuple[int, ...]  # of rows and columns
    vector_ops: float = 0
    temporary_bytes: int = 0  # for each element, beside the loaded block
    packing: int = 1  # rows that share an element
    home: Home = "memory"


class Finish(NamedTuple):
    """What the kernel does to its sums before it stores them."""

    plain_ops: int = 0
    special_ops: int = 0
    temporary_bytes: int = 0  # for each element, beside the sum
    loaded_bytes: int = 0
    sliced: bool = True  # whether the kernel can finish a tile in parts


@dataclass(frozen=True)
class Product:
    """`batch` times (m x k) @ (k x n). The loop over k runs `taps` times, as it does in a convolution."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand
    math: str  # a dtype, or another format of the matrix unit
    accumulator: str = "f32"
    batch: int = 1
    taps: int = 1
    finish: Finish = field(default_factory=Finish)
    b_count: int = 1  # matrices like b that each step multiplies, each into a sum of its own
    one_launch: bool = False  # whether the splits of k are added up in the launch that makes them
    trims: bool = False  # whether the kernel can use only part of a block, and mask the rest
    step_bytes: int = 0  # of a row of `a`, the most that a step of a short sum takes; 0 is no limit
    least_k: int = 1  # of a block
    step_ops: int = 0  # passes that take the f32 sums of each `least_k` terms into the total
    half_on_lanes: bool = False  # whether the vector unit makes half of the products

    @property
    def products(self) -> int:
        return self.batch * self.m * self.n * self.k * self.taps * self.b_count

    @property
    def sum_bytes(self) -> int:
        return as_dtype(self.accumulator).itemsize


def ceil_div(amount: Any, step: Any) -> Any:
    return -(-amount // step)


class Blocks:
    """Candidate block sizes, as NumPy columns. A tile of the result takes `rows` x `cols` of its block."""

    def __init__(self, chip: Chip, product: Product, m: Any, n: Any, k: Any, rows: Any, cols: Any) -> None:
        self.chip, self.product, self.m, self.n, self.k = chip, product, m, n, k
        self.rows, self.cols = rows, cols
        self.tile = m * n
        temporary = product.finish.temporary_bytes
        whole = self.tile * (product.b_count * product.sum_bytes + temporary)
        # Large temporaries are worth shrinking even when they fit, to make room for a second program.
        is_crowded = whole * (2 if temporary > product.sum_bytes else 1) > working_bytes(chip)
        self.parts = np.where(
            is_crowded & (temporary > 0 and product.finish.sliced), np.minimum(m, _PARTS), 1
        )

    def take(self, which: Any) -> "Blocks":
        return Blocks(
            self.chip, self.product, *(x[which] for x in (self.m, self.n, self.k, self.rows, self.cols))
        )

    def room(self, stages: Any) -> tuple[Any, Any]:
        """Bytes of TCM and of registers that a program needs."""
        product = self.product
        direct = converted = 0 * self.tile
        for operand, count, rows in (product.a, 1, self.m), (product.b, product.b_count, self.n):
            nbytes = rows * self.k * operand.itemsize // operand.packing
            staged = count * stages * ceil_div(nbytes, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            if operand.vector_ops:
                converted = converted + staged + rows * self.k * operand.temporary_bytes
            else:
                direct = direct + staged
        if product.sum_bytes < 4:  # each dot's wide result is rounded into the sum
            converted = converted + 8 * self.tile
        if product.step_ops:  # the sums of two steps, and their scales
            converted = converted + 8 * self.tile + 16 * self.m
        sums = self.tile * product.b_count * product.sum_bytes
        # A bias, a scale or row numbers take a little more.
        finishing = self.tile * product.finish.temporary_bytes // self.parts + 8 * np.minimum(self.m, self.n)
        if self.chip.register_bytes:
            return direct, sums + np.maximum(converted, finishing)
        return sums + np.maximum(direct + converted, finishing), 0 * self.tile

    def fullness(self, stages: Any) -> Any:
        """The share of the TCM or the registers that a program needs, whichever is larger."""
        tcm, registers = self.room(stages)
        return np.maximum(tcm / max(self.chip.tcm_bytes, 1), registers / max(self.chip.register_bytes, 1))

    def are_legal(self) -> Any:
        return np.maximum(self.tile, self.k * np.maximum(self.m, self.n)) <= MAX_BLOCK_ELEMENTS
