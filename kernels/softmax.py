"""Softmax along the last axis."""

import tapein
import tapein.language as tl
from tapein import Tensor

from .tiling import working_bytes


@tapein.jit
def softmax_kernel(x: tl.tensor, out: tl.tensor, cols: int, BLOCK: tl.constexpr) -> None:
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * cols + col
    value = tl.load(x + at, mask=col < cols, other=float("-inf")).to(tl.float32)
    weight = tl.exp(value - tl.max(value, 0))
    tl.store(out + at, weight / tl.sum(weight, 0), mask=col < cols)


@tapein.jit
def wide_softmax_kernel(x: tl.tensor, out: tl.tensor, cols: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * cols
    peak = float("-inf")
    mass = 0.0
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        value = tl.load(x + row + col, mask=col < cols, other=float("-inf")).to(tl.float32)
        top = tl.maximum(peak, tl.max(value, 0))
        mass = mass * tl.exp(peak - top) + tl.sum(tl.exp(value - top), 0)
        peak = top
    for start in range(0, cols, BLOCK):
        col = start + tl.arange(0, BLOCK)
        value = tl.load(x + row + col, mask=col < cols, other=0).to(tl.float32)
        tl.store(out + row + col, tl.exp(value - peak) / mass, mask=col < cols)


def softmax(x: Tensor) -> Tensor:
    cols = x.shape[-1]
    out = x.device.empty(x.shape, x.dtype, "out")
    most = min(tapein.next_power_of_2(working_bytes(x.device.chip) // 32), 1 << 16)
    kernel = softmax_kernel if cols <= most else wide_softmax_kernel
    kernel[(x.size // cols,)](x, out, cols, BLOCK=min(most, tapein.next_power_of_2(cols)))
    return out
