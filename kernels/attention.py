"""Flash attention."""

import tapein
import tapein.language as tl
from tapein import Tensor

from .tiling import working_bytes


@tapein.jit
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    seq_q: int,
    seq_kv: int,
    head_dim: int,
    val_dim: int,
    group: int,
    q_offset: int,
    scale: float,
    CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    d, e = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]
    query = tl.load(q + (head * seq_q + row) * head_dim + d, mask=(row < seq_q) & (d < head_dim), other=0)
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_Q,), tl.float32)
    mix = tl.zeros((BLOCK_Q, BLOCK_V), tl.float32)
    stop = min(seq_kv, (tl.program_id(0) + 1) * BLOCK_Q + q_offset) if CAUSAL else seq_kv
    for start in range(0, stop, BLOCK_KV):
        col = tl.arange(0, BLOCK_KV) + start
        at, live = head // group * seq_kv + col[:, None], col[:, None] < seq_kv
        key = tl.load(k + at * head_dim + d, mask=live & (d < head_dim), other=0)
        value = tl.load(v + at * val_dim + e, mask=live & (e < val_dim), other=0)
        seen = col[None, :] < seq_kv
        if CAUSAL:
            seen = seen & (col[None, :] <= row + q_offset)
        score = tl.where(seen, tl.dot(query, key.T) * scale, float("-inf"))
        top = tl.maximum(peak, tl.max(score, 1))
        weight, fade = tl.exp(score - top[:, None]), tl.exp(peak - top)
        mass = mass * fade + tl.sum(weight, 1)
        mix = tl.dot(weight.to(value.dtype), value, mix * fade[:, None])
        peak = top
    tl.store(
        out + (head * seq_q + row) * val_dim + e, mix / mass[:, None], mask=(row < seq_q) & (e < val_dim)
    )


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, q_offset: int = 0) -> Tensor:
    """softmax(q k^T / sqrt(head_dim)) v, for tensors of [batch, heads, sequence, dim]."""
    (batch, heads, seq_q, head_dim), (_, kv_heads, seq_kv, val_dim) = q.shape, v.shape
    out = q.device.empty((batch, heads, seq_q, val_dim), q.dtype, "out")
    block_d, block_v = tapein.next_power_of_2(head_dim), tapein.next_power_of_2(val_dim)
    side = 128
    while side > 1 and side * (8 * side + (4 + 2 * q.itemsize) * (block_d + block_v)) > 2 * working_bytes(
        q.device.chip
    ):
        side //= 2
    block_q, block_kv = min(side, tapein.next_power_of_2(seq_q)), min(side, tapein.next_power_of_2(seq_kv))
    sizes = seq_q, seq_kv, head_dim, val_dim, heads // kv_heads, q_offset, head_dim**-0.5
    grid = tapein.cdiv(seq_q, block_q), batch * heads
    attention_kernel[grid](q, k, v, out, *sizes, causal, block_q, block_kv, block_d, block_v)
    return out
