"""The kernel language: `triton.language`, with the type rules of Triton's compiler."""

import sys
from builtins import slice, tuple
from typing import Any

from . import extra, math, random, target_info
from .access.memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_poll,
    atomic_store,
    atomic_xchg,
    atomic_xor,
    load,
    store,
)
from .access.remote import barrier, chip_id, num_chips, remote_copy, signal, wait
from .access.windows import (
    advance,
    load_tensor_descriptor,
    make_block_ptr,
    make_tensor_descriptor,
    store_tensor_descriptor,
    tensor_descriptor,
)
from .combining import associative_scan, reduce
from .creation import arange, full, num_programs, program_id, swizzle2d, zeros, zeros_like
from .debugging import device_assert, device_print, static_assert, static_print
from .elementwise import (
    abs,
    cdiv,
    ceil,
    clamp,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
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
    umulhi,
    where,
)
from .extern import extern_elementwise
from .hints import assume, condition, debug_barrier, expect_zero, max_constancy, max_contiguous, multiple_of
from .lanewise import map_elementwise
from .matrix import dot
from .operators import add, mul, sub
from .packing import pack, unpack
from .ptx.inline_asm import inline_asm_elementwise
from .random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
    uniform_at,
)
from .reductions import argmax, argmin, cumprod, cumsum, max, min, reduce_or, softmax, sum, xor_sum
from .scaled import dot_scaled, dot_sparse
from .semantics import MAX_BLOCK_ELEMENTS as TRITON_MAX_TENSOR_NUMEL
from .semantics import Block as tensor
from .semantics import cast
from .semantics import to_block as to_tensor
from .shapes import (
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    flip,
    interleave,
    item,
    join,
    permute,
    ravel,
    reshape,
    split,
    squeeze,
    trans,
    unsqueeze,
)
from .shapes import reshape as view
from .sorting import bitonic_merge, gather, histogram, sort, topk
from .syntax import mistakes
from .syntax.aggregates import aggregate as _aggregate
from .syntax.aggregates import aggregate_replace
from .syntax.function import constexpr_function
from .syntax.internals import (
    _argmax_combine_tie_break_left,
    _argmin_combine_tie_break_left,
    _elementwise_max,
    _elementwise_min,
    _get_int_dtype,
    _is_power_of_two,
    _log2,
    _or_combine,
    _prod_combine,
    _sum_combine,
    _xor_combine,
)
from .syntax.loops import range, static_range
from .types import (
    PropagateNan,
    bfloat16,
    block_type,
    const,
    constexpr,
    constexpr_type,
    dtype,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    get_int_dtype,
    int1,
    int8,
    int16,
    int32,
    int64,
    pi32_t,
    pointer_type,
    str_to_ty,
    tensor_descriptor_type,
    tuple_type,
    uint8,
    uint16,
    uint32,
    uint64,
    void,
)
from .types import unwrap as _unwrap_if_constexpr

CONSTEXPR_0 = constexpr(0)

# Triton defines its names in these two modules, and libraries reach into them.
core = standard = sys.modules[f"{__name__}.core"] = sys.modules[f"{__name__}.standard"] = sys.modules[
    __name__
]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # Python probes for these on every import, and needs no advice
        raise AttributeError(name)
    public = [
        known
        for known, value in globals().items()
        if type(value) is not type(sys) and not known.startswith("_")
    ]
    raise AttributeError(f"tapein.language has no '{name}'. {mistakes.advice_on_name(name, public)}")
