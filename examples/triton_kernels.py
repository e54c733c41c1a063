"""Four ordinary Triton kernels with their host wrappers, used as a timing baseline."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(left, right, dest, count, BLOCK: tl.constexpr):
    idx = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = idx < count
    tl.store(dest + idx, tl.load(left + idx, mask=live) + tl.load(right + idx, mask=live), mask=live)


def add(a, b, block=1024):
    out = torch.empty_like(a)
    add_kernel[(triton.cdiv(a.numel(), block),)](a, b, out, a.numel(), BLOCK=block)
    return out


@triton.jit
def softmax_kernel(src, dest, pitch, width, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * pitch + col
    v = tl.load(src + at, mask=col < width, other=float("-inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v, axis=0))
    tl.store(dest + at, e / tl.sum(e, axis=0), mask=col < width)


def softmax(x):
    out = torch.empty_like(x)
    softmax_kernel[(x.shape[0],)](x, out, x.stride(0), x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def matmul_kernel(
    A, B, C, M, N, K, sa0, sa1, sb0, sb1, sc0, sc1, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    pa = A + rows[:, None] * sa0 + depth[None, :] * sa1
    pb = B + depth[:, None] * sb0 + cols[None, :] * sb1
    total = tl.zeros((BM, BN), dtype=tl.float32)
    for k0 in range(0, K, BK):
        ta = tl.load(pa, mask=(rows[:, None] < M) & (depth[None, :] < K - k0), other=0.0)
        tb = tl.load(pb, mask=(depth[:, None] < K - k0) & (cols[None, :] < N), other=0.0)
        total = tl.dot(ta, tb, total)
        pa += BK * sa1
        pb += BK * sb0
    tl.store(
        C + rows[:, None] * sc0 + cols[None, :] * sc1,
        total.to(C.dtype.element_ty),
        mask=(rows[:, None] < M) & (cols[None, :] < N),
    )


def matmul(a, b, bm=64, bn=64, bk=32):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty(m, n, dtype=a.dtype, device=a.device)
    matmul_kernel[(triton.cdiv(m, bm), triton.cdiv(n, bn))](
        a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride(), BM=bm, BN=bn, BK=bk
    )
    return c


@triton.jit
def attention_kernel(
    Q, K, V, Out, seq, scale, D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, CAUSAL: tl.constexpr
):
    head = tl.program_id(1) * seq * D
    qi = tl.program_id(0) * BQ + tl.arange(0, BQ)
    d = tl.arange(0, D)
    q_at = head + qi[:, None] * D + d[None, :]
    q = tl.load(Q + q_at, mask=qi[:, None] < seq, other=0.0)
    peak = tl.full((BQ,), float("-inf"), tl.float32)
    mass = tl.zeros((BQ,), tl.float32)
    mix = tl.zeros((BQ, D), tl.float32)
    stop = seq
    if CAUSAL:
        stop = tl.minimum(seq, (tl.program_id(0) + 1) * BQ)
    for k0 in range(0, stop, BK):
        ki = k0 + tl.arange(0, BK)
        k_at = head + ki[:, None] * D + d[None, :]
        k = tl.load(K + k_at, mask=ki[:, None] < seq, other=0.0)
        v = tl.load(V + k_at, mask=ki[:, None] < seq, other=0.0)
        seen = ki[None, :] < seq
        if CAUSAL:
            seen = seen & (ki[None, :] <= qi[:, None])
        s = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        top = tl.maximum(peak, tl.max(s, axis=1))
        w = tl.exp(s - top[:, None])
        fade = tl.exp(peak - top)
        mass = mass * fade + tl.sum(w, axis=1)
        mix = tl.dot(w.to(v.dtype), v, mix * fade[:, None])
        peak = top
    tl.store(Out + q_at, (mix / mass[:, None]).to(Out.dtype.element_ty), mask=qi[:, None] < seq)


def attention(q, k, v, causal=False, bq=64, bk=64):
    batch, heads, seq, dim = q.shape
    out = torch.empty_like(q)
    attention_kernel[(triton.cdiv(seq, bq), batch * heads)](
        q, k, v, out, seq, dim**-0.5, D=dim, BQ=bq, BK=bk, CAUSAL=causal
    )
    return out
