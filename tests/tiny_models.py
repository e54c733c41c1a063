"""Tiny language models: configs of every family, and random checkpoints made by transformers."""

import json

import pytest

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 101,
    "max_position_embeddings": 64,
}
LLAMA = {"model_type": "llama", **SIZES}
CONFIGS = {
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 48,
        "n_layer": 2,
        "n_head": 6,
        "n_positions": 64,
        "vocab_size": 101,
    },
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", **SIZES, "sliding_window": 4},
    "qwen2": {
        "model_type": "qwen2",
        **SIZES,
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 1,
    },
    "gemma2": {
        "model_type": "gemma2",
        **SIZES,
        "head_dim": 16,
        "sliding_window": 4,
        "query_pre_attn_scalar": 12,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "mixtral": {"model_type": "mixtral", **SIZES, "num_local_experts": 4, "num_experts_per_tok": 2},
}
PROMPT = [5, 17, 99, 3, 42, 8, 61]


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_random_model(folder, config, dtype="float32", **saving):
    """Weights large enough, norms and biases included, for every part of the model to sway the logits."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    # Only the plain attention of transformers caps Gemma's scores.
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    return model


def greedy(model, prompt, count):
    """The new tokens, and the logits that gave the last."""
    import torch

    ids = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
            ids.append(int(logits.argmax()))
    return ids[len(prompt) :], logits.numpy()
