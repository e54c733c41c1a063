"""The benches of the collectives. `nbytes` is the input buffer on each device."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

import tapein
from tapein import Device, DTypeName, InputError, Size, Tensor, as_dtype

from .. import collectives
from .planned import wide

Devices = Annotated[int, Field(gt=0, le=64)]
Variant = Literal["ring", "low_latency"] | None
_NBYTES = 1 << 20


def _buffers(
    dev: Device, operator: str, devices: int, nbytes: int, dtype: str | None, name: str = "x"
) -> Tensor:
    element = as_dtype(dev.precision.input_dtype(operator, dtype, "f16"))
    if nbytes % element.itemsize:
        raise InputError(
            f"nbytes = {nbytes} must be a multiple of {element.itemsize}, the size of an {element.name}."
        )
    shape = devices, nbytes // element.itemsize
    return dev.random(shape, element.name, name=name, on=collectives.across_chips(devices))


def _parts(rows: np.ndarray, devices: int) -> np.ndarray:
    """The last axis cut into `devices` parts, padded with zeros."""
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % devices)]
    return np.pad(rows, padding).reshape(*rows.shape[:-1], devices, -1)


def _values(x: Tensor) -> np.ndarray:
    return wide(x) if as_dtype(x.dtype).is_float else x.numpy()


def _sum(x: Tensor) -> np.ndarray:
    """Integers wrap round, as they do on the chip."""
    total: np.ndarray = x.numpy().sum(
        axis=0, dtype=np.float64 if as_dtype(x.dtype).is_float else as_dtype(x.dtype).numpy
    )
    return total


def _expect(x: Tensor, out: Tensor, golden: Callable[[], np.ndarray], terms: int = 0) -> None:
    """Each of `terms` additions may round, and partial sums of terms below 1 grow as their count's root."""
    step = list(x.device.precision.steps)[-1]
    stages = [
        as_dtype(name)
        for name in (step.math, step.output)
        if name != x.dtype or (terms and name == step.output)
    ]
    epsilon = max((dtype.epsilon for dtype in stages if dtype.is_float), default=0.0)
    summed = as_dtype(step.accumulator).epsilon * terms if as_dtype(step.accumulator).is_float else 0.0
    x.device.expect(out, golden, rtol=epsilon, atol=summed + epsilon * max(terms, 1) ** 0.5)


@tapein.bench
def allreduce(
    dev: Device,
    devices: Devices = 8,
    nbytes: Size = _NBYTES,
    dtype: DTypeName | None = None,
    variant: Variant = None,
    residual: bool = False,
) -> None:
    """Every device gets the sum of all their buffers; by default in f16."""
    x = _buffers(dev, "allreduce", devices, nbytes, dtype)
    skip = _buffers(dev, "allreduce", devices, nbytes, dtype, "residual") if residual else None
    out = collectives.allreduce(x, skip, variant=variant)

    def golden() -> np.ndarray:
        return np.broadcast_to(_sum(x), x.shape) if skip is None else _sum(x) + _values(skip)

    _expect(x, out, golden, devices + residual)


@tapein.bench
def reduce_scatter(
    dev: Device,
    devices: Devices = 8,
    nbytes: Size = _NBYTES,
    dtype: DTypeName | None = None,
    variant: Variant = None,
) -> None:
    """Every device gets one part of the sum of all their buffers; by default in f16."""
    x = _buffers(dev, "reduce_scatter", devices, nbytes, dtype)
    out = collectives.reduce_scatter(x, variant=variant)
    _expect(x, out, lambda: _parts(_sum(x), devices), devices)


@tapein.bench
def allgather(
    dev: Device,
    devices: Devices = 8,
    nbytes: Size = _NBYTES,
    dtype: DTypeName | None = None,
    variant: Variant = None,
) -> None:
    """Every device gets all their buffers; by default in f16."""
    x = _buffers(dev, "allgather", devices, nbytes, dtype)
    out = collectives.allgather(x, variant=variant)
    _expect(x, out, lambda: np.tile(x.numpy().ravel(), (devices, 1)))


@tapein.bench
def alltoall(
    dev: Device,
    devices: Devices = 8,
    nbytes: Size = _NBYTES,
    dtype: DTypeName | None = None,
    variant: Variant = None,
) -> None:
    """Every device sends one part of its buffer to each; by default in f16."""
    x = _buffers(dev, "alltoall", devices, nbytes, dtype)
    out = collectives.alltoall(x, variant=variant)
    _expect(x, out, lambda: _parts(x.numpy(), devices).swapaxes(0, 1).reshape(devices, -1))
