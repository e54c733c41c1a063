"""Arithmetic, bitwise and comparison operators on blocks."""

import math
from collections.abc import Callable
from typing import Any

from sim_engine.base.errors import KernelError

from ..tracing.tracer import active_tracer
from . import types
from .semantics import Block, apply, convert, method, plain, promote, scalar, to_block
from .types import unwrap

Operator = Callable[[Any, Any], Block]


def _move(pointer: Block, offset: Any, name: str) -> Block:
    step = to_block(offset)
    if step.dtype.rank > 1:
        raise KernelError(f"a pointer moves by integers, not by {step.dtype}.")
    if step.dtype is types.uint64 or step.dtype is types.int1:
        step = convert(step, types.int64)
    moved = apply(name, (pointer, step), pointer.dtype)
    moved.origin = pointer.origin
    return moved


def _is_pointer(value: Any) -> bool:
    return type(value) is Block and value.dtype.rank == 3


def _arithmetic(name: str, a: Any, b: Any) -> Block:
    a, b = promote(a, b)
    if a.dtype is types.int1:  # one bit wraps
        name = "bit_and" if name == "mul" else "bit_xor"
    return apply(name, (a, b), a.dtype)


def add(x: Any, y: Any, sanitize_overflow: bool = True) -> Block:
    """`x + y`.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
        sanitize_overflow: Accepted, with no effect.
    """
    if _is_pointer(x):
        return _move(x, y, "add")
    return _move(y, x, "add") if _is_pointer(y) else _arithmetic("add", x, y)


def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> Block:
    """`x - y`.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
        sanitize_overflow: Accepted, with no effect.
    """
    return _move(x, y, "sub") if _is_pointer(x) else _arithmetic("sub", x, y)


def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> Block:
    """`x * y`.

    Args:
        x: A block or a number.
        y: Another, which broadcasts with `x`.
        sanitize_overflow: Accepted, with no effect.
    """
    return _arithmetic("mul", x, y)


def true_divide(x: Any, y: Any) -> Block:
    a, b = promote(x, y, divides=True)
    if a.dtype.is_int():
        a, b = convert(a, types.float32), convert(b, types.float32)
    return apply("div", (a, b), a.dtype)


def floor_divide(x: Any, y: Any) -> Block:
    """Despite the name it truncates, as the hardware does."""
    a, b = promote(x, y, divides=True)
    if not a.dtype.is_int():
        raise KernelError(f"// takes integers, not {a.dtype}. Use tl.floor(x / y).")
    return apply("idiv", (a, b), a.dtype)


def remainder(x: Any, y: Any) -> Block:
    a, b = promote(x, y, divides=True)
    if a.dtype.is_floating() and active_tracer().launch.target.is_compiled:
        return _remainder_by_quotient(a, b)
    return apply("rem", (a, b), a.dtype)


def _remainder_by_quotient(a: Block, b: Block) -> Block:
    """A GPU's `%` of floats. Where the quotient rounds up to a whole number, it is a whole `b` from `fmod`."""
    kind = a.dtype
    whole = apply("trunc", (apply("div", (a, b), kind),), kind)
    exact = {"float64": True} if kind is types.float64 else {}
    rest = apply("fma", (negative(whole), b, a), kind, None, **exact)
    return apply("where", (apply("abs", (b,), kind) == math.inf, a, rest), kind)


def _bitwise(name: str, symbol: str) -> Operator:
    def operate(x: Any, y: Any) -> Block:
        a, b = promote(x, y)
        if not a.dtype.is_int():
            raise KernelError(f"{symbol} takes integers or bools, not {a.dtype}. Compare first, or bitcast.")
        if name == "shr" and type(x) is Block and x.dtype.is_int_signed() != a.dtype.is_int_signed():
            # The left operand's own type decides whether the sign shifts in.
            kind = types.to_type(("i" if a.dtype.is_int_unsigned() else "u") + str(a.dtype.int_bitwidth))
            return convert(apply(name, (convert(a, kind), convert(b, kind)), kind), a.dtype)
        return apply(name, (a, b), a.dtype)

    return operate


bit_and, bit_or, bit_xor = _bitwise("bit_and", "&"), _bitwise("bit_or", "|"), _bitwise("bit_xor", "^")


def _comparison(name: str) -> Operator:
    def compare(x: Any, y: Any) -> Block:
        if unwrap(y) is None or isinstance(y, str):
            return NotImplemented
        if _is_pointer(x) or _is_pointer(y):
            active_tracer().launch.target.refuse_extension(
                "a comparison of pointers", "Cast them to tl.int64"
            )
        a, b = (convert(side, types.int64) if _is_pointer(side) else plain(side) for side in (x, y))
        if (
            type(b) is int
            and a.dtype.rank == 1
            and not a.dtype.element.smallest <= b <= a.dtype.element.largest
        ):
            active_tracer().launch.target.refuse_extension(
                f"a comparison of {a.dtype} with {b}", "Widen the block"
            )
            b = to_block(b)  # as Triton did before 3.9
        return apply(name, promote(a, b), types.int1)

    return compare


def _swapped(operate: Operator) -> Operator:
    return lambda block, other: operate(other, block)


_BINARY: dict[str, Operator] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "truediv": true_divide,
    "floordiv": floor_divide,
    "mod": remainder,
    "and": bit_and,
    "or": bit_or,
    "xor": bit_xor,
    "lshift": _bitwise("shl", "<<"),
    "rshift": _bitwise("shr", ">>"),
}
for _name, _operate in _BINARY.items():
    method(f"__{_name}__")(_operate)
    method(f"__r{_name}__")(_swapped(_operate))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    method(f"__{_name}__")(_comparison(_name))


@method("__neg__")
def negative(x: Block) -> Block:
    if x.dtype.is_ptr():
        raise KernelError("a pointer cannot be negated.")
    return x if x.dtype is types.int1 else apply("neg", (x,), x.dtype)


@method("__pos__")
def positive(x: Block) -> Block:
    return x


@method("__invert__")
def invert(x: Block) -> Block:
    if not x.dtype.is_int():
        raise KernelError(f"~ takes integers or bools, not {x.dtype}.")
    return apply("invert", (x,), x.dtype)


@method("__pow__", "__rpow__")
def _power(x: Block, y: Any) -> Block:
    raise KernelError("** works only on compile-time numbers. Multiply, or use libdevice.pow.")


def truth(x: Any) -> Block:
    """Whether each lane is not zero."""
    block = to_block(plain(x))
    if block.dtype is types.int1 or block.dtype.is_ptr():
        return convert(block, types.int1)
    return apply("ne", (block, scalar(0, block.dtype)), types.int1)


@method()
def logical_and(x: Any, y: Any) -> Block:
    return bit_and(truth(x), truth(y))


@method()
def logical_or(x: Any, y: Any) -> Block:
    return bit_or(truth(x), truth(y))
