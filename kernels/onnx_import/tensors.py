"""The device tensor of each value. Constants go to the HBM when a kernel first needs them."""

from collections.abc import Sequence

import numpy as np

import tapein
from tapein import Tensor, as_dtype

from ..network import Network
from .graph import Value

_STANDS_FOR_INFINITY = 1e30  # masks use f32's lowest number, which a narrower float would turn into -inf


class Tensors:
    HBM = tapein.hbm()

    def __init__(self, net: Network, dtype: str | None) -> None:
        """Floats are held in `dtype`, or else in the plan's activation dtype, or else as in the file."""
        self.net, self.dev, self._dtype = net, net.dev, dtype
        self.inputs: dict[str, Tensor] = {}
        self.live: dict[Value, Tensor] = {}
        self._constants: dict[tuple[Value, tuple[int, ...]], Tensor] = {}

    def is_given(self, tensor: Tensor) -> bool:
        """Whether it is a view of an input or a constant."""
        given = (*self.inputs.values(), *self._constants.values())
        return any(x.layout.buffer is tensor.layout.buffer for x in given)

    def deployed(self, dtype: str) -> str:
        return (
            self.dev.precision.input_dtype("model", self._dtype, dtype) if as_dtype(dtype).is_float else dtype
        )

    def saturated(self, value: Value) -> np.ndarray:
        """A constant's array, with stand-ins for infinity kept finite."""
        array, largest = value.array(), as_dtype(self.deployed(value.dtype)).largest
        if not value.is_float or largest >= as_dtype(value.dtype).largest or array.itemsize < 4:
            return array
        huge = np.abs(array) >= _STANDS_FOR_INFINITY
        return (
            np.where(huge & np.isfinite(array), np.clip(array, -largest, largest), array)
            if huge.any()
            else array
        )

    def of(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """A constant is laid out with its axes in `order`, as a compiler would do beforehand."""
        if value in self.live:
            return self.live[value]
        axes = tuple(range(len(value.shape)) if order is None else order)
        if (value, axes) not in self._constants:
            self._constants[value, axes] = self._uploaded(value, axes)
        return self._constants[value, axes]

    def _uploaded(self, value: Value, axes: tuple[int, ...]) -> Tensor:
        shape, dtype = [value.shape[axis] for axis in axes], self.deployed(value.dtype)
        if value.is_float:
            stored = self.net.weight(value.name, shape, dtype, lambda: self.saturated(value).transpose(axes))
        elif value.is_available or self.dev.verify_data:  # indices steer, so timing needs them too
            stored = self.dev.tensor(value.array().transpose(axes), dtype, value.name, self.HBM)
        else:
            stored = self.dev.zeros(shape, dtype, value.name, self.HBM)
        return stored.permute([axes.index(axis) for axis in range(len(axes))])
