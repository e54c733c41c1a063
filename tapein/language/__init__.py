"""The kernel language: `triton.language`, with the type rules of Triton's compiler."""

from typing import Any

from sim_engine.errors import suggest

from . import math
from .creation import arange, full, num_programs, program_id, zeros, zeros_like
from .debugging import device_assert, device_print, static_assert, static_print
from .loops import range, static_range
from .math import (
    abs,
    cdiv,
    ceil,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sqrt_rn,
    where,
)
from .matrix import dot
from .memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
    load,
    store,
)
from .operators import add, mul, sub
from .reductions import argmax, argmin, cumsum, max, min, sum
from .semantics import Block as tensor
from .semantics import cast
from .shapes import (
    broadcast,
    broadcast_to,
    expand_dims,
    interleave,
    join,
    permute,
    ravel,
    reshape,
    split,
    trans,
)
from .types import (
    PropagateNan,
    bfloat16,
    block_type,
    constexpr,
    dtype,
    float8e4nv,
    float8e5,
    float16,
    float32,
    float64,
    int1,
    int8,
    int16,
    int32,
    int64,
    pointer_type,
    uint8,
    uint16,
    uint32,
    uint64,
)


def __getattr__(name: str) -> Any:
    public = [known for known in globals() if not known.startswith("_")]
    advice = suggest(name, public)
    raise AttributeError(
        f"tapein.language has no '{name}'. {advice if '?' in advice else 'See docs/language.md.'}"
    )
