"""Published shapes that need no download, as their config.json gives them."""

from typing import Any

_LLAMA3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
}

BUILT_IN: dict[str, dict[str, Any]] = {
    "llama3-8b": _LLAMA3_8B,
    "llama3-70b": _LLAMA3_8B
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "mixtral-8x7b": _LLAMA3_8B
    | {
        "model_type": "mixtral",
        "vocab_size": 32000,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    # Brown et al., 2020, table 2.1. Every layer is dense here, as other simulators have it.
    "gpt3-175b": {
        "model_type": "gpt2",
        "n_embd": 12288,
        "n_layer": 96,
        "n_head": 96,
        "vocab_size": 50257,
        "n_positions": 2048,
        "dtype": "float16",
    },
}
