"""Random problems and a direct reference for the tests of the attention kernels."""

import numpy as np
from matrix_cases import random_overrides


def random_case(rng):
    """A chip's overrides, and the parameters that all three benches take."""
    overrides = random_overrides(rng)
    cramped = overrides["pe.tcm_kib"] < 100 or overrides["pe.register_kib"] == 16
    kv_heads, longest = rng.choice([1, 2, 3]), 30 if cramped else 200
    widths = [1, 5, 16, 40] if cramped else [1, 5, 64, 100, 600]
    return overrides, {
        "batch": rng.choice([1, 2]),
        "kv_heads": kv_heads,
        "heads": kv_heads * rng.choice([1, 2, 3]),
        "seq_q": rng.choice([1, rng.randint(1, longest)]),
        "seq_kv": rng.choice([1, 16, rng.randint(1, 2 * longest), rng.randint(1, 2 * longest)]),
        "head_dim": rng.choice(widths),
        "val_dim": rng.choice(widths[1:]),
        "dtype": rng.choice(["f32", "f16", "bf16"]),
    }


def direct_attention(q, k, v, hidden=False, scale=None, softcap=None):
    """The whole matrix of weights at once."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1).astype(np.float64) for x in (k, v))
    logits = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    logits = softcap * np.tanh(logits / softcap) if softcap else logits
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True)) * ~np.asarray(hidden)
    return weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-300)


def blocks_of(result):
    return result.launches[0].launch.kernel.constants


def assert_good(result):
    assert result.verified, [str(check) for check in result.checks]
    assert not result.findings, [str(finding) for finding in result.findings]
