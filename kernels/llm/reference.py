"""The forward pass in plain NumPy and float32. It shares no arithmetic with the kernels, and knows no shards."""

import math
from collections.abc import Callable

import numpy as np

from ..network.matrices import rounded
from .checkpoint import Checkpoint
from .layout import Layout
from .passes import Pass
from .rotary import rope_tables

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2,
}


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _capped(x: np.ndarray, cap: float | None) -> np.ndarray:
    return cap * np.tanh(x / cap) if cap else x


class Reference:
    """With `as_held`, weights and the KV cache are rounded as the device holds them. Nothing else ever is."""

    def __init__(self, layout: Layout, checkpoint: Checkpoint, as_held: bool) -> None:
        self.layout, self.model, self.checkpoint, self.as_held = layout, layout.model, checkpoint, as_held
        model, job = layout.model, layout.job
        self._cache = np.zeros(
            (model.layers, 2, job.batch, model.kv_heads, job.length, model.head_dim), np.float32
        )
        self._angles = rope_tables(model.rope, model.head_dim, job.length) if model.rope else None
        self._held: dict[object, np.ndarray] = {}

    def logits(self, ids: np.ndarray, step: Pass) -> np.ndarray:
        """Take in ids[sequences, tokens], and give the logits that follow the last."""
        model = self.model
        x = self._get("embedding")[ids] * (model.embedding_scale or 1)
        if not model.rope:
            x = x + self._get("positions")[step.start : step.start + step.tokens]
        for layer in range(model.layers):
            y = self._attention(self._norm(x, "attention_norm", layer), layer, step)
            x = x + (self._norm(y, "attention_output_norm", layer) if model.output_norms else y)
            y = (self._experts if model.experts else self._mlp)(self._norm(x, "mlp_norm", layer), layer)
            x = x + (self._norm(y, "mlp_output_norm", layer) if model.output_norms else y)
        head = self._get("embedding" if model.tied else "head")
        return _capped(self._norm(x[:, -1], "final_norm", None) @ head.T, model.logit_softcap)

    def _get(self, part: str, layer: int | None = None, kind: str = "weight") -> np.ndarray:
        if (key := (part, layer, kind)) not in self._held:
            values = self.checkpoint.get(part, layer, kind)
            self._held[key] = self._as_held(values, part, layer, kind) if self.as_held else values
        return self._held[key]

    def _as_held(self, values: np.ndarray, part: str, layer: int | None, kind: str) -> np.ndarray:
        if layer is None or kind == "bias" or part.endswith(("norm", "router")):
            return rounded(values, self.layout.dtype)
        held = self.layout.matrix_format("qkv" if part in ("q", "k", "v") else part, layer)
        if self.layout.is_expert(part) and held.dtype != "i4":
            return rounded(values, held.dtype)  # they have no scales
        return held.restored(values.reshape(-1, values.shape[-1])).reshape(values.shape)

    def _norm(self, x: np.ndarray, part: str, layer: int | None) -> np.ndarray:
        is_centred = self.model.norm == "layernorm"
        x = x - x.mean(axis=-1, keepdims=True) if is_centred else x
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.model.eps)
        x = x * (self.model.norm_offset + self._get(part, layer))
        return x + self._get(part, layer, "bias") if is_centred else x

    def _linear(self, x: np.ndarray, part: str, layer: int, biased_with: str) -> np.ndarray:
        y = x @ self._get(part, layer).T
        return y + self._get(part, layer, "bias") if biased_with in self.model.biases else y

    def _attention(self, x: np.ndarray, layer: int, step: Pass) -> np.ndarray:
        model, (count, tokens, _) = self.model, x.shape
        start, stop = step.start, step.start + tokens
        q, k, v = (
            self._linear(x, part, layer, "qkv").reshape(count, tokens, -1, model.head_dim).swapaxes(1, 2)
            for part in "qkv"
        )
        if self._angles:
            turn = self._angles[0][start:stop] + 1j * self._angles[1][start:stop]
            q, k = (_turned(part, turn) for part in (q, k))
        cache = self._cache[layer, :, step.sequences.start : step.sequences.stop, :, :stop]
        cache[..., start:, :] = rounded(
            np.stack([k, v]), self.layout.cache_dtype(layer) if self.as_held else "f32"
        )
        behind = np.arange(start, stop)[:, None] - np.arange(stop)
        is_seen = (behind >= 0) & (behind < (self.layout.windows[layer] or stop))
        mixed = np.empty((count, tokens, model.heads, model.head_dim), np.float32)
        for head in range(model.heads):
            keys, values = cache[:, :, head * model.kv_heads // model.heads]
            scores = q[:, head] @ keys.swapaxes(1, 2) * (model.attention_scale or model.head_dim**-0.5)
            mixed[:, :, head] = (
                _softmax(np.where(is_seen, _capped(scores, model.attention_softcap), -np.inf)) @ values
            )
        return self._linear(mixed.reshape(count, tokens, -1), "o", layer, "o")

    def _mlp(self, x: np.ndarray, layer: int) -> np.ndarray:
        activate, wide = _ACTIVATIONS[self.model.activation], self._linear(x, "up", layer, "mlp")
        wide = activate(self._linear(x, "gate", layer, "mlp")) * wide if self.model.gated else activate(wide)
        return self._linear(wide, "down", layer, "mlp")

    def _experts(self, x: np.ndarray, layer: int) -> np.ndarray:
        scores = x @ self._get("router", layer).T
        ranks = np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1)
        shares = _softmax(np.where(ranks < self.model.top_k, scores, -np.inf))
        activate, total = _ACTIVATIONS[self.model.activation], np.zeros_like(x)
        for expert, (gate, up, down) in enumerate(
            zip(*(self._get(part, layer) for part in ("gate", "up", "down")))
        ):
            total += shares[..., expert, None] * ((activate(x @ gate.T) * (x @ up.T)) @ down.T)
        return total


def _turned(x: np.ndarray, turn: np.ndarray) -> np.ndarray:
    real, imaginary = np.split(x, 2, axis=-1)
    pairs = (real + 1j * imaginary) * turn
    return np.concatenate([pairs.real, pairs.imag], axis=-1)
