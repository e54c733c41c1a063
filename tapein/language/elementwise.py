"""Elementwise functions."""

import inspect
from collections.abc import Callable
from typing import Any

from sim_engine.base.errors import KernelError

from ..tracing.tracer import active_tracer
from . import host, types
from .operators import true_divide, truth
from .semantics import ANY_TENSORS, Block, apply, convert, method, plain, promote, promote_all, to_block
from .types import PropagateNan, unwrap


def float_operands(name: str, *values: Any) -> list[Block]:
    """The operands in one type, which must be fp32 or fp64."""
    blocks = promote_all(*values) if len(values) > 1 else [to_block(values[0])]
    given = [value.dtype for value in values if isinstance(value, Block) and not value.dtype.is_int()]
    for kind in (*given, blocks[0].dtype):
        if kind is not types.float32 and kind is not types.float64:
            raise KernelError(f"{name} takes fp32 or fp64, not {kind}. Cast with .to(tl.float32) first.")
    return blocks


def float_function(op: str, name: str) -> Callable[..., Block]:
    """The op of the op table, for fp32 and fp64. Errors call it `name`."""
    arity = 2 if op in ("add", "sub", "mul", "div", "rem", "pow", "atan2", "copysign", "nextafter") else 1

    def function(*values: Any, **named: Any) -> Block:
        if len(values) + len(named) != arity:
            raise KernelError(f"{name} takes {('one argument', 'two arguments')[arity - 1]}.")
        blocks = float_operands(name, *values, *(named[key] for key in sorted(named)))
        return apply(op, blocks, blocks[0].dtype)

    function.__name__ = name.rpartition(".")[2]
    return function


def _of_one_float(op: str, result: str) -> Callable[..., Block]:
    function = float_function(op, f"tl.{op}")
    function.__doc__ = f"{result}\n\nArgs:\n    x: A block of fp32 or fp64."
    function.__signature__ = inspect.signature(lambda x: None)  # type: ignore[attr-defined]
    return method()(function)


exp = _of_one_float("exp", "e to the power of each lane.")
exp2 = _of_one_float("exp2", "2 to the power of each lane.")
log = _of_one_float("log", "The natural logarithm of each lane.")
log2 = _of_one_float("log2", "The base-2 logarithm of each lane.")
sin = _of_one_float("sin", "The sine of each lane, in radians.")
cos = _of_one_float("cos", "The cosine of each lane, in radians.")
erf = _of_one_float("erf", "The error function of each lane.")
sqrt = _of_one_float("sqrt", "The square root of each lane.")
rsqrt = _of_one_float("rsqrt", "One over the square root of each lane.")
floor = _of_one_float("floor", "Each lane rounded down to a whole number.")
ceil = _of_one_float("ceil", "Each lane rounded up to a whole number.")
copysign = float_function("copysign", "libdevice.copysign")


def _require(name: str, kinds: tuple[types.dtype, ...], *operands: Any) -> None:
    for operand in operands:
        if isinstance(operand, Block) and operand.dtype not in kinds:
            raise KernelError(
                f"tl.{name} takes {' or '.join(map(str, kinds))}, not {operand.dtype}. Cast with .to()."
            )


@method()
def sqrt_rn(x: Any) -> Block:
    """The square root in fp32, rounded to the nearest value.

    Args:
        x: A block or a number.
    """
    _require("sqrt_rn", (types.float32,), x)
    return sqrt(x)


def div_rn(x: Any, y: Any) -> Block:
    """`x / y` in fp32, rounded to the nearest value.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
    """
    _require("div_rn", (types.float32,), x, y)
    return true_divide(x, y)


@method("abs", "__abs__")
def abs(x: Any) -> Block:
    """The absolute value of each lane.

    Args:
        x: A block or a number.
    """
    block = to_block(x)
    if block.dtype.is_ptr():
        raise KernelError("tl.abs takes numbers, not pointers. Is a tl.load missing?")
    return block if block.dtype.is_int_unsigned() else apply("abs", (block,), block.dtype)


@method()
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, for fp32 or fp64.

    Args:
        x: A block or a number.
    """
    return 1 / (1 + exp(-float_operands("tl.sigmoid", x)[0]))


def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> Block:
    """`x / y`, for floats.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
        ieee_rounding: Accepted, with no effect: the quotient is always correctly rounded.
        approx: Likewise.
    """
    a, b = promote(x, y, divides=True)
    if not a.dtype.is_floating():
        raise KernelError(f"tl.fdiv takes floats, not {a.dtype}. Use / or cast with .to().")
    return true_divide(a, b)


def umulhi(x: Any, y: Any) -> Block:
    """The upper half of the unsigned product of 32-bit or 64-bit integers.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
    """
    a, b = promote(x, y)
    _require("umulhi", (types.int32, types.int64, types.uint32, types.uint64), x, y, a)
    return apply("mulhi", (a, b), a.dtype)


def _extreme(name: str, x: Any, y: Any, propagate_nan: Any) -> Block:
    a, b = promote(x, y)
    keeps_nan = getattr(unwrap(propagate_nan), "name", None) == "ALL"
    return apply(f"{name}_nan" if keeps_nan else name, (a, b), a.dtype)


def maximum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE) -> Block:
    """The larger of two values in each lane.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
        propagate_nan: With `PropagateNan.ALL`, a NaN gives NaN. By default it is skipped.
    """
    return _extreme("maximum", x, y, propagate_nan)


def minimum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE) -> Block:
    """The smaller of two values in each lane.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
        propagate_nan: With `PropagateNan.ALL`, a NaN gives NaN. By default it is skipped.
    """
    return _extreme("minimum", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: Any = PropagateNan.NONE) -> Block:
    """Limit each lane to a range.

    Args:
        x: A block or a number.
        min: The least value.
        max: The greatest.
        propagate_nan: With `PropagateNan.ALL`, a NaN gives NaN. By default it is skipped.
    """
    value, low, high = promote_all(x, min, max)
    target = active_tracer().launch.target
    if target.is_compiled and target.capability >= 90 and value.dtype.is_floating() and _opposite(low, high):
        # This is one instruction there, which limits the magnitude. So a NaN becomes `high`.
        return maximum(minimum(value, high, propagate_nan), low, propagate_nan)
    return minimum(maximum(value, low, propagate_nan), high, propagate_nan)


def _opposite(low: Block, high: Block) -> bool:
    """Whether a compiler sees that `low` is `-high`."""
    below, above = low.node, high.node
    if below.name == "neg":
        return below.args[0] is above
    if below.value is None or above.value is None:
        return False
    are_literals = all(x.name == "constant" and "divisor" not in x.attrs for x in (below, above))
    return are_literals and bool((below.value == -above.value).all())


def where(condition: Any, x: Any, y: Any) -> Block:
    """Choose between two values in each lane. Both are computed, so it cannot guard a load: give the load a mask.

    Args:
        condition: Says which to take.
        x: The value where it is true.
        y: The value where it is false.
    """
    chosen, a, b = truth(condition), plain(x), plain(y)
    if isinstance(a, Block) and isinstance(b, Block) and a.dtype.is_ptr() and a.dtype == b.dtype:
        origin = a.origin if a.origin is b.origin else ANY_TENSORS
        if a.origin is not b.origin:
            if chosen.numel == 1 and a.shape == b.shape:  # the pointer keeps its tensor, and its bounds
                return a if chosen else b
            a, b = (convert(convert(side, types.int64), side.dtype) for side in (a, b))
        result = apply("where", (chosen, a, b), a.dtype)
        result.origin = origin
        return result
    a, b = promote(a, b)
    return apply("where", (chosen, a, b), a.dtype)


def fma(x: Any, y: Any, z: Any) -> Block:
    """`x * y + z`, rounded once.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
        z: The addend.
    """
    operands = promote_all(x, y, z)
    if operands[0].dtype is types.float64:  # which has no wider type to hold the product
        return apply("fma", operands, types.float64, float64=True)
    return apply("fma", operands, operands[0].dtype)


def clamped_cast(x: Block, kind: types.dtype) -> Block:
    """A float to an integer as libdevice and PTX define it: beyond the range, it saturates."""
    return apply("cast", (x,), kind, clamps=True)


@method()
def cdiv(x: Any, div: Any) -> Any:
    """Divide whole numbers, and round up.

    Args:
        x: The dividend.
        div: The divisor.
    """
    return host.cdiv(plain(x), plain(div))
