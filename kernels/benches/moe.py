"""The `moe` bench."""

import math

import numpy as np

import tapein
from tapein import Device, FloatName, Size

from ..gemm import resolve_step
from ..moe import route, run_experts
from .goldens import activation_golden, softmax_golden
from .products import expect_sums


@tapein.bench
def moe(
    dev: Device,
    tokens: Size = 512,
    dim: Size = 1024,
    hidden: Size = 2048,
    experts: Size = 8,
    top_k: Size = 2,
    dtype: FloatName | None = None,
    activation: str | None = "silu",
    renormalize: bool = True,
) -> None:
    """Route each token to its top_k experts, which are gated MLPs, and add their weighted results; in bf16."""
    dtype = dev.precision.input_dtype("moe", dtype, "bf16")

    def weights(shape: tuple[int, ...], name: str) -> tapein.Tensor:
        bound = 3 / math.sqrt(shape[-2])  # keeps each layer's values near 1
        return dev.random(shape, dtype, -bound, bound, name)

    x, router = dev.random((tokens, dim), dtype, name="x"), weights((dim, experts), "router")
    gate, up = (weights((experts, dim, hidden), name) for name in ("gate", "up"))
    down = weights((experts, hidden, dim), "down")
    # Routing on the host is cheap, so a run that only keeps time follows the true choices too.
    logits = x.numpy() @ router.numpy()
    step = resolve_step("moe", x, None, None, None)
    routing = route(x, router, top_k, step, renormalize, top_experts(logits, top_k))
    y = run_experts(x, routing, gate, up, down, step, activation)
    if not dev.verify_data:
        return
    # Rounding may settle a near tie either way, so the experts are those that the checked logits rank first.
    expect_sums(dev, routing.logits, lambda: logits, dim, x, router)
    choices = top_experts(routing.logits.numpy(), top_k)
    dev.expect(routing.choices, choices.T)
    matrices = gate.numpy(), up.numpy(), down.numpy()
    expect_sums(
        dev,
        y,
        lambda: moe_golden(x.numpy(), logits, choices, *matrices, activation, renormalize),
        dim + hidden,
        down,
    )


def top_experts(logits: np.ndarray, top_k: int) -> np.ndarray:
    return np.argsort(-logits, axis=1, kind="stable")[:, :top_k]


def moe_golden(
    x: np.ndarray,
    logits: np.ndarray,
    choices: np.ndarray,
    gate: np.ndarray,
    up: np.ndarray,
    down: np.ndarray,
    activation: str | None,
    renormalize: bool,
) -> np.ndarray:
    shares = np.take_along_axis(softmax_golden(logits), choices, axis=1)
    if renormalize:
        shares = shares / shares.sum(axis=1, keepdims=True)
    y = np.zeros(x.shape)
    for expert in range(len(gate)):
        token, rank = np.nonzero(choices == expert)
        hidden = activation_golden(x[token] @ gate[expert], activation) * (x[token] @ up[expert])
        y[token] += shares[token, rank, None] * (hidden.astype(x.dtype) @ down[expert])
    return y
