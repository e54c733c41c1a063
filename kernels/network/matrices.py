"""Weight matrices in any format. They are [outputs, inputs] on the host, as PyTorch has them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tapein import InputError, Placement, Tensor, as_dtype, cdiv

from ..ops.gemm.gemm import Int4Weights
from ..ops.gemm.quantize import Quantized
from .network import Network

WEIGHT_DTYPES = ("f32", "f16", "bf16", "f8e4m3", "f8e5m2", "i8", "i4")
_OFFERED = ("f32", "f16", "bf16", "fp8", "f8e5m2", "i8", "int4")
GROUP_SIZE = 128
_LARGEST = {"f8e4m3": 448, "f8e5m2": 448, "i8": 127, "i4": 7}
"""What the largest weight is scaled to. The fp8 types agree, so that either can be the math dtype."""


def weight_dtype(spelling: object) -> str:
    name = "i4" if str(spelling).strip().lower() in ("i4", "int4") else as_dtype(spelling, _OFFERED).name
    if name not in WEIGHT_DTYPES:
        raise InputError(f"weights cannot be held in {name}. Use one of {', '.join(_OFFERED)}.")
    return name


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return values if dtype == "f32" else values.astype(as_dtype(dtype).numpy).astype(np.float32)


class Matrix(NamedTuple):
    """For `gemm(x, matrix.weights, scale=matrix.scale)`."""

    weights: Tensor | Int4Weights | Quantized
    scale: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        if isinstance(self.weights, Quantized):
            return self.weights.tensors
        if isinstance(self.weights, Int4Weights):
            return [self.weights.packed, self.weights.scales]
        return [self.weights] if self.scale is None else [self.weights, self.scale]


@dataclass(frozen=True)
class MatrixFormat:
    """Rounding is to the nearest. 8-bit types have an f32 scale for each output, and i4 an f16 one for each group."""

    dtype: str
    group_size: int = GROUP_SIZE

    def nbytes(self, outputs: int, inputs: int) -> int:
        if self.dtype == "i4":
            return outputs * (cdiv(inputs, 2) + 2 * cdiv(inputs, self.group_size))
        return outputs * (inputs * as_dtype(self.dtype).itemsize + 4 * (self.dtype in _LARGEST))

    def restored(self, values: np.ndarray) -> np.ndarray:
        """The values that a matrix in this format stands for."""
        if self.dtype not in _LARGEST:
            return rounded(values, self.dtype)
        levels, scales = self._quantized(values)
        return levels * self._spread(scales, values.shape[1])

    def place(
        self,
        net: Network,
        name: str,
        outputs: int,
        inputs: range,
        values: Callable[[], np.ndarray] | None = None,
        on: Placement | None = None,
    ) -> Matrix:
        """The columns `inputs` of the matrix, with the scales of the whole."""
        k, columns = len(inputs), slice(inputs.start, inputs.stop)

        def weight(suffix: str, shape: tuple[int, ...], dtype: str, made: Callable[[], np.ndarray]) -> Tensor:
            return net.weight(name + suffix, shape, dtype, values and made, on)

        @cache
        def parts() -> tuple[np.ndarray, ...]:
            assert values is not None
            return self._quantized(values()) if self.dtype in _LARGEST else (values(),)

        if self.dtype == "i4":
            groups = slice(inputs.start // self.group_size, cdiv(inputs.stop, self.group_size))
            packed = weight("", (outputs, cdiv(k, 2)), "u8", lambda: _packed(parts()[0][:, columns]))
            # A tile reads a few groups of many outputs, so a group's scales lie side by side, as in GPTQ.
            scales = weight(
                ".scales", (cdiv(k, self.group_size), outputs), "f16", lambda: parts()[1][:, groups].T
            )
            return Matrix(Int4Weights(packed.T, scales, self.group_size, k))
        held = weight("", (outputs, k), self.dtype, lambda: parts()[0][:, columns]).T
        if self.dtype not in _LARGEST:
            return Matrix(held)
        return Matrix(held, weight(".scales", (outputs,), "f32", lambda: parts()[1][:, 0]))

    def _quantized(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, largest = values.shape[1], _LARGEST[self.dtype]
        starts = np.arange(0, inputs, self.group_size if self.dtype == "i4" else inputs)
        scales = np.maximum.reduceat(np.abs(values), starts, axis=1) / np.float32(largest)
        scales = rounded(scales, "f16" if self.dtype == "i4" else "f32")
        scales[scales == 0] = 1
        levels = np.clip(values / self._spread(scales, inputs), -largest, largest)
        return np.rint(levels) if self.dtype in ("i4", "i8") else rounded(levels, self.dtype), scales

    def _spread(self, scales: np.ndarray, inputs: int) -> np.ndarray:
        return np.repeat(scales, self.group_size, axis=1)[:, :inputs] if self.dtype == "i4" else scales


def _packed(levels: np.ndarray) -> np.ndarray:
    nibbles = (np.pad(levels, ((0, 0), (0, levels.shape[1] % 2))) + 8).astype(np.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4
