"""The `attention` bench."""

import numpy as np

import tapein
from tapein import Device, FloatName, Size

from ..attention import attention as launch
from .softmax import softmax_golden


def attention_golden(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool, q_offset: int) -> np.ndarray:
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if causal:
        scores[..., np.arange(k.shape[2]) > np.arange(q.shape[2])[:, None] + q_offset] = -np.inf
    return softmax_golden(scores) @ v


@tapein.bench
def attention(
    dev: Device,
    batch: Size = 1,
    heads: Size = 8,
    kv_heads: Size | None = None,
    seq_q: Size = 1024,
    seq_kv: Size | None = None,
    head_dim: Size = 64,
    val_dim: Size | None = None,
    causal: bool = False,
    q_offset: int = 0,
    dtype: FloatName = "f16",
) -> None:
    """Flash attention. kv_heads, seq_kv and val_dim default to heads, seq_q and head_dim."""
    kv_heads, seq_kv = kv_heads or heads, seq_kv or seq_q
    q = dev.random((batch, heads, seq_q, head_dim), dtype, name="q")
    k = dev.random((batch, kv_heads, seq_kv, head_dim), dtype, name="k")
    v = dev.random((batch, kv_heads, seq_kv, val_dim or head_dim), dtype, name="v")
    out = launch(q, k, v, causal, q_offset)
    dev.expect(out, lambda: attention_golden(q.numpy(), k.numpy(), v.numpy(), causal, q_offset))
