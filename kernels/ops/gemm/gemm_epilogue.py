"""What a matrix kernel does with its sums: scale, bias, activation, residual and requantisation, then the store."""

from typing import Any, NamedTuple

import tapein
import tapein.language as tl
from tapein import InputError, Tensor, as_dtype
from tapein.language.elementwise import clamped_cast

from ...arguments import checked_output
from ..pointwise.activations import activate, check_activation
from .gemm_product import Finish


class Requantize(NamedTuple):
    """How a result becomes the output's codes: rint(x / scale) + zero_point, within the limits and the dtype's.

    A step that is None is left out, as where the caller has made it part of the epilogue's scale and bias.
    """

    scale: float | None = None
    zero_point: float | None = None
    low: float | None = None
    high: float | None = None


class Rounding(NamedTuple):
    """A quantiser and its dequantiser that follow the bias: clamp(rint(x), low, high) * scale."""

    low: float
    high: float
    scale: float


class Epilogue(NamedTuple):
    """activation(sums * scale + bias) * gate + residual. With `residual_first`, the activation comes last.

    In a kernel, each tensor is a pair of a pointer and strides, with None for the axes it repeats along,
    and `residual_first` is None when false, since a bool would be known only at run time.
    """

    out: Any
    scale: Any = None
    bias: Any = None
    residual: Any = None
    activation: Any = None
    residual_first: Any = False
    gate: Any = None
    # For quantised operands. A zero point is a code of its operand's dtype: a number, or a tensor.
    left_scale: Any = None  # a tensor that multiplies `scale`
    left_zero: Any = None
    right_zero: Any = None
    left_zero_in_bias: Any = None  # "yes" if the bias has -left_zero * sum(b) * scale, with both as i8
    rounding: Rounding | None = None
    second_bias: Any = None  # after the rounding, which needs one
    residual_scale: Any = None
    requantize: Requantize | None = None

    def checked(self, operator: str) -> "Epilogue":
        """With every tensor broadcast to the output's shape."""
        check_activation(self.activation)
        shape = self.out.shape
        for name, tensor in self._asdict().items():
            if isinstance(tensor, Tensor) and not _broadcasts(tensor.shape, shape):
                raise InputError(
                    f"{operator}: the {name} has the shape {tensor.shape}, which does not broadcast to {shape}."
                )
        return self.viewed(lambda tensor: tensor.broadcast_to(shape))

    def viewed(self, view: Any) -> "Epilogue":
        fields: list[Any] = [view(x) if isinstance(x, Tensor) else x for x in self]
        return Epilogue(*fields)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self if isinstance(x, Tensor)]

    @property
    def argument(self) -> "Epilogue":
        """As `finish` takes it."""
        paired = self.viewed(
            lambda x: (x, tuple(s if s and n > 1 else None for n, s in zip(x.shape, x.strides)))
        )
        return paired._replace(
            out=(self.out, self.out.strides), residual_first="yes" if self.residual_first else None
        )

    @property
    def zero_points(self) -> tuple[Any, ...] | None:
        """As `Centring` takes them. Each split of a sum corrects its own part, so they are no part of `finish`."""
        if self.left_zero is None and self.right_zero is None:
            return None
        argument = self.argument
        return argument.left_zero, argument.right_zero, self.left_zero_in_bias

    def cost(self, accumulator: str) -> Finish:
        """Roughly what `finish` asks of the vector unit and of room."""
        plain = sum(x is not None for x in (self.scale, self.bias, self.activation))
        narrows, special, loaded = self.out.dtype != accumulator, 0, 0
        temporary = self.out.itemsize * narrows
        if self.activation not in (None, "relu", "relu6"):
            plain, special, temporary = plain + 3, 1 if self.activation == "gelu" else 2, 12
        for tensor in (x for x in (self.gate, self.residual) if x is not None):
            loaded += tensor.itemsize
            plain, temporary = plain + 2, max(temporary, 4) + tensor.itemsize
        if self.rounding is not None:
            plain += 4
        if self.requantize is not None:
            plain, temporary = plain + 1 + sum(x is not None for x in self.requantize), max(temporary, 5)
        if as_dtype(accumulator).itemsize < 4:
            temporary += 4
        return Finish(plain + narrows, special, temporary, loaded)


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1]))


def output_tensor(
    operator: str, out: Tensor | None, like: Tensor, shape: tuple[int, ...], dtype: str, name: str
) -> Tensor:
    """A new tensor, unless the caller gave one."""
    return (
        like.device.empty(shape, dtype, name) if out is None else checked_output(operator, "out", out, shape)
    )


@tapein.jit
def unravel(position: tl.tensor, shape: tuple) -> tuple:
    """The index along each axis of `shape`, where the last runs fastest."""
    index: tuple = ()
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        index = (position % shape[axis],) + index
        position = position // shape[axis]
    return (position,) + index


@tapein.jit
def moved(pointer: tl.tensor, index: tuple, strides: tuple) -> tl.tensor:
    for axis in tl.static_range(len(index)):
        pointer += index[axis] * strides[axis]
    return pointer


@tapein.jit
def accumulate(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """total + left @ right, rounded to the type of `total` even where the matrix unit cannot sum in it."""
    if total.dtype == (
        tl.int32 if left.dtype == tl.int8 else tl.float64 if left.dtype == tl.float64 else tl.float32
    ):
        return tl.dot(left, right, total)
    if total.dtype == tl.float16 and (left.dtype == tl.float16 or left.dtype.is_fp8()):
        return tl.dot(left, right, total)
    return (tl.dot(left, right) + total).to(total.dtype)


@tapein.jit
def fetch(view: tuple, index: tuple, inside: tuple) -> tl.tensor:
    """A block that is only as large as the axes along which the tensor varies."""
    pointer, strides = view
    mask = None
    for axis in tl.static_range(len(index)):
        if strides[axis] is not None:
            pointer += index[axis] * strides[axis]
            if inside[axis] is not None:
                mask = inside[axis] if mask is None else mask & inside[axis]
    return tl.load(pointer) if mask is None else tl.load(pointer, mask=mask, other=0)


@tapein.jit
def saturated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Whole floats as integers. The conversion clamps them to the type's range, as PTX's cvt.sat does."""
    return clamped_cast(x, KIND)


@tapein.jit
def requantized(x: tl.tensor, how: Requantize, KIND: tl.constexpr) -> tl.tensor:
    x = tl.extra.libdevice.rint(x if how.scale is None else x / how.scale)
    x = x if how.zero_point is None else x + how.zero_point
    x = x if how.low is None else tl.maximum(x, how.low)
    return saturated(x if how.high is None else tl.minimum(x, how.high), KIND)


@tapein.jit
def _with_residual(total: tl.tensor, epilogue: Epilogue, index: tuple, inside: tuple) -> tl.tensor:
    residual = fetch(epilogue.residual, index, inside)
    if epilogue.residual_scale is None:
        return total + residual
    return tl.fma(residual.to(total.dtype), epilogue.residual_scale, total)


@tapein.jit
def store_finished(total: tl.tensor, epilogue: Epilogue, index: tuple, inside: tuple) -> None:
    """`index` has a block for each axis of the output, and `inside` its mask or None. The last two are masks."""
    out, strides = epilogue.out
    total = finished(total, epilogue, index, inside)
    tl.store(moved(out, index, strides), total, mask=inside[-2] & inside[-1])


@tapein.jit
def finished(total: tl.tensor, epilogue: Epilogue, index: tuple, inside: tuple) -> tl.tensor:
    KIND: tl.constexpr = epilogue.out[0].dtype.element_ty
    ACTIVATION: tl.constexpr = epilogue.activation
    OF_CODES: tl.constexpr = total.dtype.is_int()
    if OF_CODES:  # integers stay exact while they can
        if epilogue.scale is not None or ACTIVATION not in (None, "relu"):
            total = total.to(tl.float32)
    elif total.dtype != tl.float64:
        total = total.to(tl.float32)
    scale = fetch(epilogue.scale, index, inside) if isinstance(epilogue.scale, tuple) else epilogue.scale
    if epilogue.left_scale is not None:
        scale *= fetch(epilogue.left_scale, index, inside)
    if OF_CODES and scale is not None and epilogue.bias is not None:
        total = tl.fma(total, scale, fetch(epilogue.bias, index, inside))
    else:
        if scale is not None:
            total *= scale
        if epilogue.bias is not None:
            total += fetch(epilogue.bias, index, inside)
    if epilogue.rounding is not None:
        low, high, step = epilogue.rounding
        total = tl.clamp(tl.extra.libdevice.rint(total), low, high)
        total = tl.fma(total, step, fetch(epilogue.second_bias, index, inside))
    if epilogue.residual is not None and epilogue.residual_first is not None:
        total = _with_residual(total, epilogue, index, inside)
    if ACTIVATION is not None:
        total = tl.maximum(total, 0) if total.dtype.is_int() else activate(total, ACTIVATION)
    if epilogue.gate is not None:
        total *= fetch(epilogue.gate, index, inside)
    if epilogue.residual is not None and epilogue.residual_first is None:
        total = _with_residual(total, epilogue, index, inside)
    if epilogue.requantize is not None:
        total = requantized(total, epilogue.requantize, KIND)
    elif KIND.is_int():
        if total.dtype.is_floating():
            total = tl.floor(total + 0.5)
        if KIND.primitive_bitwidth < 32:
            total = tl.minimum(tl.maximum(total, KIND.get_int_min_value()), KIND.get_int_max_value())
    return total


@tapein.jit
def finish(
    total: tl.tensor,
    epilogue: Epilogue,
    batch: tuple,
    first_row: tl.tensor,
    row_shape: tuple,
    m: int,
    cols: tl.tensor,
    n: int,
    PARTS: tl.constexpr,
) -> None:
    """Store a tile of the output at [*batch, *row_shape, cols], in `PARTS` slices to save room."""
    if PARTS > 1:
        upper, lower = tl.split(total.reshape(2, total.shape[0] // 2, total.shape[1]).permute(1, 2, 0))
        finish(upper, epilogue, batch, first_row, row_shape, m, cols, n, PARTS // 2)
        finish(lower, epilogue, batch, first_row + upper.shape[0], row_shape, m, cols, n, PARTS // 2)
    else:
        rows = first_row + tl.arange(0, total.shape[0])[:, None]
        inside = (None,) * len(batch) + (rows < m,) * len(row_shape) + (cols < n,)
        store_finished(total, epilogue, batch + unravel(rows, row_shape) + (cols,), inside)
