"""The kernels of `linear_scan`. Every operand is a pointer with its strides, along sequence, token, head and width."""

from typing import Any, NamedTuple

import tapein
import tapein.language as tl


class ScanTensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    log_decay: Any
    gain: Any
    rates: Any
    state: Any
    out: Any


class ScanJob(NamedTuple):
    tokens: int
    heads: int
    group: int  # heads that share their queries and keys
    key_dim: int
    val_dim: int
    delta: bool
    math: str


@tapein.jit
def _at(x: tuple, *places: Any) -> tl.tensor:
    pointers = x[0]
    for axis in tl.static_range(len(places)):
        pointers = pointers + places[axis] * x[1][axis]
    return pointers


@tapein.jit
def _values_and_gates(t: ScanTensors, place: tuple, e: tl.tensor, live: tl.tensor, in_e: tl.tensor) -> tuple:
    """`place` is the sequence, the token and the head."""
    v = tl.load(_at(t.v, *place, e), live & in_e, 0).to(tl.float32)
    log_decay = tl.load(_at(t.log_decay, *place), live, 0).to(tl.float32)
    return v, log_decay, tl.load(_at(t.gain, *place), live, 0).to(tl.float32)


@tapein.jit
def scan_step_kernel(
    t: ScanTensors, JOB: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> None:
    """Token by token, on the vector unit. Blocks are [heads, keys, values]."""
    sequence = tl.program_id(2).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    d = tl.arange(0, BLOCK_K).to(tl.int64)[None, :, None]
    e = tl.program_id(0).to(tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)[None, None, :]
    in_h, in_d, in_e = head < JOB.heads, d < JOB.key_dim, e < JOB.val_dim
    shared = head // JOB.group if JOB.group < JOB.heads else 0
    in_keys = in_h & in_d if JOB.group < JOB.heads else in_d
    state = tl.load(_at(t.state, sequence, head, d, e), in_h & in_d & in_e, 0).to(tl.float32)
    if t.rates is not None:
        rates = tl.load(_at(t.rates, head, d), in_h & in_d, 0).to(tl.float32)
    for token in range(JOB.tokens):
        q = tl.load(_at(t.q, sequence, token, shared, d), in_keys, 0).to(tl.float32)
        k = tl.load(_at(t.k, sequence, token, shared, d), in_keys, 0).to(tl.float32)
        v, log_decay, gain = _values_and_gates(t, (sequence, token, head), e, in_h, in_e)
        state *= tl.exp(log_decay if t.rates is None else log_decay * rates)
        if JOB.delta:
            v -= tl.sum(state * k, 1, keep_dims=True)
        state = tl.fma(k, v * gain, state)
        tl.store(_at(t.out, sequence, token, head, e), tl.sum(state * q, 1, keep_dims=True), in_h & in_e)
    tl.store(_at(t.state, sequence, head, d, e), state, in_h & in_d & in_e)


@tapein.jit
def _inverse(lower: tl.tensor, row: tl.tensor, col: tl.tensor, CHUNK: int) -> tl.tensor:
    """Of the identity plus a strictly lower triangle. Each level joins the inverses of two diagonal blocks."""
    inverse = tl.where(row == col, 1.0, tl.where(row // 2 == col // 2, -lower, 0.0))
    for level in tl.static_range(1, int(CHUNK).bit_length() - 1):
        corner = tl.where((row >> level) ^ (col >> level) == 1, lower, 0.0)
        inverse -= tl.dot(inverse, tl.dot(corner, inverse))
    return inverse


@tapein.jit
def scan_chunk_kernel(
    t: ScanTensors, JOB: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> None:
    """A chunk of tokens at a time, on the matrix unit: they attend to each other, and to the state before them."""
    sequence, head = tl.program_id(2).to(tl.int64), tl.program_id(1).to(tl.int64)
    d = tl.arange(0, BLOCK_K).to(tl.int64)[None, :]
    e = tl.program_id(0).to(tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    in_d, in_e = d < JOB.key_dim, e < JOB.val_dim
    state = tl.load(_at(t.state, sequence, head, d.T, e), in_d.T & in_e, 0).to(tl.float32)
    for start in range(0, JOB.tokens, CHUNK):
        token = start + row.to(tl.int64)
        live = token < JOB.tokens
        q = tl.load(_at(t.q, sequence, token, head // JOB.group, d), live & in_d, 0).to(JOB.math)
        k = tl.load(_at(t.k, sequence, token, head // JOB.group, d), live & in_d, 0).to(JOB.math)
        v, log_decay, gain = _values_and_gates(t, (sequence, token, head), e, live, in_e)
        so_far, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0, keep_dims=True)
        between = tl.where(row >= col, tl.exp(tl.minimum(so_far - so_far.T, 0.0)), 0.0)
        faded, narrow_state = tl.exp(so_far), state.to(JOB.math)
        if JOB.delta:
            overlap = tl.where(row > col, tl.dot(k, k.T) * between * gain, 0.0)
            wanted = (v - tl.dot(k, narrow_state) * faded) * gain
            written = tl.dot(_inverse(overlap, row, col, CHUNK).to(JOB.math), wanted.to(JOB.math))
        else:
            written = v * gain
        weights = (tl.dot(q, k.T) * between).to(JOB.math)
        result = tl.dot(weights, written.to(JOB.math), tl.dot(q, narrow_state) * faded)
        tl.store(_at(t.out, sequence, token, head, e), result, live & in_e)
        state = tl.dot(k.T, (written * tl.exp(whole - so_far)).to(JOB.math), state * tl.exp(whole))
    tl.store(_at(t.state, sequence, head, d.T, e), state, in_d.T & in_e)
