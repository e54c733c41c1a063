"""CUDA's math library. The `fast_` functions give the exact function's value, at the same cost."""

import math as _math
from collections.abc import Callable
from typing import Any

from sim_engine.errors import KernelError, suggest

from .. import types
from ..math import abs, copysign, float_function, float_operands, fma, maximum, umulhi, where
from ..math import clamp as _clamp
from ..semantics import Block, apply, cast, convert, promote, to_block
from ..unsupported import refused

Function = Callable[..., Block]


def _ops(names: str) -> list[Function]:
    return [float_function(name, f"libdevice.{name}") for name in names.split()]


exp, exp2, expm1, log, log2, log10, log1p = _ops("exp exp2 expm1 log log2 log10 log1p")
sin, cos, tan, asin, acos, atan, atan2 = _ops("sin cos tan asin acos atan atan2")
sinh, cosh, tanh, asinh, acosh, atanh = _ops("sinh cosh tanh asinh acosh atanh")
sqrt, rsqrt, cbrt, pow, floor, ceil, trunc, rint = _ops("sqrt rsqrt cbrt pow floor ceil trunc rint")
erf, erfc, erfinv, lgamma, nextafter = _ops("erf erfc erfinv lgamma nextafter")
add_rn, sub_rn, mul_rn, div_rn = (
    float_function(op, f"libdevice.{op}_rn") for op in ("add", "sub", "mul", "div")
)
fmod = float_function("rem", "libdevice.fmod")


def _float(x: Any, name: str) -> Block:
    return float_operands(f"libdevice.{name}", x)[0]


def _integer(x: Any, name: str) -> Block:
    block = to_block(x)
    if block.dtype.rank != 1 or block.dtype.itemsize < 4:
        raise KernelError(f"libdevice.{name} takes 32-bit or 64-bit integers, not {block.dtype}.")
    return block


def rcp_rn(x: Any) -> Block:
    return div_rn(1, _float(x, "rcp_rn"))


def rcbrt(x: Any) -> Block:
    return rcp_rn(cbrt(x))


def exp10(x: Any) -> Block:
    return pow(10.0, x)


def sinpi(x: Any) -> Block:
    return sin(fmod(x, 2.0) * _math.pi)


def cospi(x: Any) -> Block:
    return cos(fmod(x, 2.0) * _math.pi)


def hypot(x: Any, y: Any) -> Block:
    a, b = float_operands("libdevice.hypot", x, y)
    wide_a, wide_b = convert(a, types.float64), convert(b, types.float64)  # the squares may overflow fp32
    return convert(sqrt(fma(wide_a, wide_a, wide_b * wide_b)), a.dtype)


def rhypot(x: Any, y: Any) -> Block:
    return rcp_rn(hypot(x, y))


def normcdf(x: Any) -> Block:
    return erfc(_float(x, "normcdf") * -_math.sqrt(0.5)) * 0.5


def saturatef(x: Any) -> Block:
    return _clamp(_float(x, "saturatef"), 0.0, 1.0)


def fdim(x: Any, y: Any) -> Block:
    return maximum(sub_rn(x, y), 0.0, types.PropagateNan.ALL)


def remainder(x: Any, y: Any) -> Block:
    a, b = float_operands("libdevice.remainder", x, y)
    return fma(-rint(a / b), b, a)


def round(x: Any) -> Block:
    """Halves go away from zero."""
    value = _float(x, "round")
    whole = trunc(value)
    return where(abs(value - whole) >= 0.5, whole + copysign(1.0, value), whole)


def llround(x: Any) -> Block:
    return convert(round(x), types.int64)


def llrint(x: Any) -> Block:
    return convert(rint(x), types.int64)


def ldexp(x: Any, exponent: Any) -> Block:
    value = _float(x, "ldexp")
    return apply("ldexp", (value, convert(_integer(exponent, "ldexp"), types.int32)), value.dtype)


def logb(x: Any) -> Block:
    value = _float(x, "logb")
    return convert(floor(log2(convert(abs(value), types.float64))), value.dtype)


def ilogb(x: Any) -> Block:
    return convert(logb(x), types.int32)


def isnan(x: Any) -> Block:
    value = _float(x, "isnan")
    return value != value


def isinf(x: Any) -> Block:
    return abs(_float(x, "isinf")) == _math.inf


def finitef(x: Any) -> Block:
    return abs(_float(x, "finitef")) < _math.inf


def signbit(x: Any) -> Block:
    return convert(copysign(1.0, _float(x, "signbit")) < 0, types.int32)


def popc(x: Any) -> Block:
    return apply("popcount", (_integer(x, "popc"),), types.int32)


def clz(x: Any) -> Block:
    return apply("clz", (_integer(x, "clz"),), types.int32)


def ffs(x: Any) -> Block:
    """The place of the lowest set bit, from 1; or 0 if there is none."""
    bits = _integer(x, "ffs")
    return to_block(bits.dtype.int_bitwidth) - clz(bits & -bits)


def mulhi(x: Any, y: Any) -> Block:
    a, b = promote(_integer(x, "mulhi"), _integer(y, "mulhi"))
    high = umulhi(a, b)
    return high - where(a < 0, b, 0) - where(b < 0, a, 0) if a.dtype.is_int_signed() else high


def _reinterpret(kind: types.dtype) -> Function:
    return lambda x: cast(x, kind, bitcast=True)


def _to_integer(rounding: Function, kind: types.dtype) -> Function:
    return lambda x: convert(rounding(x), kind)


def _to_nearest(kind: types.dtype) -> Function:
    return lambda x: cast(x, kind)


float_as_int, float_as_uint = _reinterpret(types.int32), _reinterpret(types.uint32)
int_as_float = uint_as_float = _reinterpret(types.float32)
double_as_longlong, longlong_as_double = _reinterpret(types.int64), _reinterpret(types.float64)
double2float_rn = _to_nearest(types.float32)

_INTEGERS = {"int": types.int32, "uint": types.uint32, "ll": types.int64, "ull": types.uint64}
for _float_name, _float_type in (("float", types.float32), ("double", types.float64)):
    for _int_name, _int_type in _INTEGERS.items():
        globals()[f"{_int_name}2{_float_name}_rn"] = _to_nearest(_float_type)
        for _mode, _rounding in (("rn", rint), ("rz", trunc), ("rd", floor), ("ru", ceil)):
            globals()[f"{_float_name}2{_int_name}_{_mode}"] = _to_integer(_rounding, _int_type)

nearbyint, scalbn, isfinited, sqrt_rn, rsqrt_rn, fma_rn = rint, ldexp, finitef, sqrt, rsqrt, fma
fast_sinf, fast_cosf, fast_tanf, fast_tanhf, fast_powf, fast_dividef = sin, cos, tan, tanh, pow, div_rn
fast_expf, fast_exp10f, fast_logf, fast_log2f, fast_log10f = exp, exp10, log, log2, log10

_DIRECTED = (
    "add sub mul div rcp sqrt fma double2float int2float uint2float ll2float ull2float ll2double ull2double"
)
_OTHERS = """j0 j1 jn y0 y1 yn cyl_bessel_i0 cyl_bessel_i1 norm3d norm4d rnorm3d rnorm4d erfcx erfcinv normcdfinv
tgamma rcp64h byte_perm mul24 brev sad hadd rhadd hiloint2double double2loint double2hiint"""
for _name in [
    *(f"{name}_{mode}" for name in _DIRECTED.split() for mode in ("rz", "rd", "ru")),
    *_OTHERS.split(),
]:
    globals()[_name] = refused(f"libdevice.{_name}", "docs/language.md lists the functions that are.")


def __getattr__(name: str) -> Any:
    advice = suggest(name, [known for known in globals() if not known.startswith("_")])
    raise AttributeError(f"libdevice has no '{name}'. {advice if '?' in advice else 'See docs/language.md.'}")
