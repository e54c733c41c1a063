"""Tiles of tensors of any rank and strides: how a kernel finds its tile, and how its operands are prepared."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tapein
import tapein.language as tl
from tapein import InputError, Tensor


class Strided(NamedTuple):
    """A tensor as a kernel's argument. It is broadcast along each axis whose size is None."""

    pointer: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Strided":
        return cls(tensor, tensor.shape, tensor.strides)

    def with_cols(self, cols: int) -> "Strided":
        """Its last axis in full even if it is broadcast, as a reduction along it needs."""
        return self._replace(shape=(*self.shape[:-1], cols))


@tapein.jit
def tile_place(number: tl.tensor, shape: tuple[Any, ...], STEP: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The first index on each axis of the `number`th tile. Tiles count along the last axis first."""
    number = number.to(tl.int64)
    firsts: tuple[tl.tensor, ...] = ()
    for axis in tl.static_range(len(STEP) - 1, 0, -1):
        tiles = (tl.cast(shape[axis], tl.int64) + STEP[axis] - 1) // STEP[axis]
        firsts = (number % tiles * STEP[axis], *firsts)
        number //= tiles
    return (number * STEP[0], *firsts)


@tapein.jit
def lanes(SIZE: tl.constexpr, AXIS: tl.constexpr, RANK: tl.constexpr) -> tl.tensor:
    """0, 1, 2, ... along one axis of a block."""
    return tl.reshape(tl.arange(0, SIZE), (1,) * AXIS + (SIZE,) + (1,) * (RANK - 1 - AXIS))


@tapein.jit
def tile_index(number: tl.tensor, shape: tuple[Any, ...], BLOCK: tl.constexpr) -> list[tl.tensor]:
    """The indices of the `number`th tile: a block for each axis, which broadcast together."""
    firsts = tile_place(number, shape, BLOCK)
    return [first + lanes(BLOCK[axis], axis, len(BLOCK)) for axis, first in enumerate(firsts)]


@tapein.jit
def locate(x: Strided, at: Sequence[tl.tensor]) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to `x[at]`, and the mask of those that exist. A broadcast axis stays one lane long."""
    offset = tl.zeros((1,) * len(at), tl.int64)
    live = offset >= 0
    for axis in tl.static_range(len(at)):
        if x.shape[axis] is not None:
            offset += at[axis] * x.strides[axis]
            live &= at[axis] < x.shape[axis]
    return x.pointer + offset, live


@tapein.jit
def load_tile(x: Strided, at: Sequence[tl.tensor]) -> tl.tensor:
    """`x[at]`, with zeros past its ends."""
    pointers, live = locate(x, at)
    return tl.load(pointers, live, other=0)


@tapein.jit
def store_tile(out: Strided, at: Sequence[tl.tensor], value: tl.tensor) -> None:
    pointers, live = locate(out, at)
    tl.store(pointers, value, live)


def broadcast_shape(operator: str, **tensors: Tensor) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(tensor.shape for tensor in tensors.values()))
    except ValueError:
        shapes = " and ".join(f"{name} of shape {tensor.shape}" for name, tensor in tensors.items())
        raise InputError(f"{operator}: {shapes} do not broadcast together.") from None


def aligned(out: Tensor, *inputs: Tensor | None, keep_last: bool = False) -> list[Any]:
    """`out` and `inputs` as `Strided`, broadcast to the shape of `out`, with as few axes as will do.

    Axes are put in the order of `out` in memory, and merged where every operand allows it. With
    `keep_last` the last axis stays as it is, and at least one other comes before it. None stays None.
    """
    tensors = [out, *(x.broadcast_to(out.shape) for x in inputs if x is not None)]
    axes = [(size, [x.strides[axis] for x in tensors]) for axis, size in enumerate(out.shape)]
    last = [axes.pop()] if keep_last else []
    merged: list[tuple[int, list[int]]] = []
    for size, strides in sorted(axes, key=lambda axis: -abs(axis[1][0])):
        if size > 1 and merged and merged[-1][1] == [stride * size for stride in strides]:
            merged[-1] = merged[-1][0] * size, strides
        elif size > 1:
            merged.append((size, strides))
    merged = (merged or [(1, [1] * len(tensors))]) + last
    views = iter(
        Strided(
            tensor,
            tuple(size if strides[i] or size == 1 else None for size, strides in merged),
            tuple(strides[i] for _, strides in merged),
        )
        for i, tensor in enumerate(tensors)
    )
    return [None if x is None else next(views) for x in (out, *inputs)]
