"""Elementwise functions. This module is `tl.math` too."""

from collections.abc import Callable
from typing import Any

from sim_engine.errors import KernelError

from . import host, types
from .operators import truth
from .semantics import Block, apply, convert, method, plain, promote, to_block
from .types import PropagateNan, unwrap


def wide_float(x: Any, name: str) -> Block:
    block = to_block(x)
    if block.dtype is not types.float32 and block.dtype is not types.float64:
        raise KernelError(f"{name} takes fp32 or fp64, not {block.dtype}. Cast with .to(tl.float32) first.")
    return block


def _unary(op: str, name: str = "") -> Callable[[Any], Block]:
    def function(x: Any) -> Block:
        block = wide_float(x, f"tl.{name or op}")
        return apply(op, (block,), block.dtype)

    function.__name__ = name or op
    return method()(function)


exp, exp2, log, log2, sin, cos, erf = map(_unary, ("exp", "exp2", "log", "log2", "sin", "cos", "erf"))
sqrt, rsqrt, floor, ceil = map(_unary, ("sqrt", "rsqrt", "floor", "ceil"))
sqrt_rn = _unary("sqrt", "sqrt_rn")


@method("abs", "__abs__")
def abs(x: Any) -> Block:
    block = to_block(x)
    return block if block.dtype.is_int_unsigned() else apply("abs", (block,), block.dtype)


@method()
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(-wide_float(x, "tl.sigmoid")))


def _widened(x: Any) -> Block:
    block = to_block(x)
    return convert(block, types.float32) if block.dtype is types.bfloat16 else block


def _extreme(name: str, x: Any, y: Any, propagate_nan: Any) -> Block:
    a, b = promote(_widened(x), _widened(y))
    keeps_nan = getattr(unwrap(propagate_nan), "name", None) == "ALL"
    return apply(f"{name}_nan" if keeps_nan else name, (a, b), a.dtype)


def maximum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE) -> Block:
    return _extreme("maximum", x, y, propagate_nan)


def minimum(x: Any, y: Any, propagate_nan: Any = PropagateNan.NONE) -> Block:
    return _extreme("minimum", x, y, propagate_nan)


def clamp(x: Any, min: Any, max: Any, propagate_nan: Any = PropagateNan.NONE) -> Block:
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


def where(condition: Any, x: Any, y: Any) -> Block:
    """Both sides are computed, so it cannot guard a load: give the load a mask."""
    chosen, a, b = truth(condition), plain(x), plain(y)
    if isinstance(a, Block) and isinstance(b, Block) and a.dtype.is_ptr() and a.dtype == b.dtype:
        if a.origin is not b.origin:
            if chosen.numel == 1 and a.shape == b.shape:  # the pointer keeps its tensor, and its bounds
                return a if chosen else b
            a, b = (convert(convert(side, types.int64), side.dtype) for side in (a, b))
        result = apply("where", (chosen, a, b), a.dtype)
        result.origin = a.origin
        return result
    a, b = promote(a, b)
    return apply("where", (chosen, a, b), a.dtype)


def fma(x: Any, y: Any, z: Any) -> Block:
    a, b = promote(to_block(x), to_block(y))
    a, c = promote(a, to_block(z))
    return apply("fma", (a, convert(b, a.dtype), c), a.dtype)


@method()
def cdiv(x: Any, div: Any) -> Any:
    return host.cdiv(plain(x), plain(div))
