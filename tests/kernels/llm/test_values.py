"""Generated tokens and logits, against transformers."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from tiny_models import CONFIGS, LLAMA, MODERN, PROMPT, greedy, save_random_model, write_config

import tapein
from tapein_kernels.llm.decoding import Decoding
from tapein_kernels.llm.lowering import mixers
from tapein_kernels.llm.reading.source import Source
from tapein_kernels.llm.reading.tokenizer import read_tokenizer

pytest.importorskip("safetensors")
SMALL = {"pe.count": 2}


def generate(folder, **options):
    options = {"prompt": PROMPT, "new_tokens": 3, "dtype": "f32", "overrides": SMALL} | options
    return tapein.model(folder, verify_data=True, **options)


def assert_matches(result, model, prompt=PROMPT, row=0):
    tokens, logits = greedy(model, prompt, result.layout.job.new_tokens)
    assert result.verified and not result.result.findings, result
    assert result.to_dict()["batch_token_ids"][row] == tokens
    np.testing.assert_allclose(result.generated.logits[row], logits, atol=2e-4)


def after_the_lookup_ns(result):
    """A timed run seeds its token ids, so its embedding reads other rows."""
    return result.time_ns - sum(x.time_ns for x in result.steps if x.name == "embedding")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models = {}

    def folder_and_model(family):
        if family not in models:
            folder = tmp_path_factory.mktemp(family)
            models[family] = folder, save_random_model(folder, (CONFIGS | MODERN)[family])
        return models[family]

    return folder_and_model


@pytest.mark.parametrize("family", ["phi", "deepseek_v32", "llama4_text", "gemma4_text", "jamba"])
def test_every_family_gives_the_tokens_and_logits_of_transformers(saved, family):
    folder, model = saved(family)
    result = generate(folder, new_tokens=2)
    assert_matches(result, model)
    assert result.layout.memory.weights == pytest.approx(4 * model.num_parameters(), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tp"), [("gpt2", 4), ("llama", 3), ("gemma2", 2)])
def test_tensor_parallel_chips_give_the_same_even_with_uneven_shares(saved, family, tp):
    folder, model = saved(family)
    result = generate(folder, tp=tp, new_tokens=2)
    assert_matches(result, model)
    timed = tapein.model(
        folder, overrides=SMALL, dtype="f32", tp=tp, prompt=PROMPT, new_tokens=2, every_chip=True
    )
    assert after_the_lookup_ns(result) == pytest.approx(after_the_lookup_ns(timed), rel=1e-9)


def test_a_verified_run_across_nodes_launches_on_every_chip_what_a_timed_run_does(saved):
    folder, model = saved("gpt2")
    options = {"overrides": SMALL | {"node.chips": 3}, "tp": 4, "new_tokens": 1, "keep_log": True}
    options["rules"] = {"collectives": {"variant": [{"match": {}, "value": "two_tier"}]}}
    result = generate(folder, **options)
    assert_matches(result, model)
    launches = result.result.launches
    assert all(x.repeat == 1 for x in launches) and {x.chips for x in launches} == {
        (0,), (1,), (2,), (3,), (0, 1, 2, 3)
    }  # fmt: skip
    timed = tapein.model(folder, dtype="f32", prompt=PROMPT, every_chip=True, **options)
    counts = [Counter(), Counter()]
    for count, run in zip(counts, (result, timed)):
        for x in run.result.launches:
            count[x.name, x.grid, x.chips, x.to_dict()["flops"] // x.repeat] += x.repeat
    assert counts[0] == counts[1]
    assert after_the_lookup_ns(result) == pytest.approx(after_the_lookup_ns(timed), rel=1e-9)
    assert result.time_ns == pytest.approx(sum(x.time_ns for x in result.steps))
    assert result.time_ns < sum(x.time_ns for x in launches) / 1.3


def test_a_batch_of_seeded_prompts_may_be_prefilled_in_chunks(saved):
    folder, model = saved("mistral")
    result = generate(folder, prompt=None, prompt_tokens=6, batch=3, dp=2, new_tokens=2, chunk_tokens=4)
    for row in range(3):
        assert_matches(result, model, result.generated.ids[row, :6].tolist(), row)


def test_bfloat16_weights_in_several_files_with_llama3_scaling(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = LLAMA | {"rope_scaling": scaling | {"original_max_position_embeddings": 16}}
    save_random_model(tmp_path, config, "bfloat16", max_shard_size="30KB")
    from transformers import AutoModelForCausalLM

    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_matches(
        generate(tmp_path, new_tokens=2), AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    )


def assert_matches_the_folder(folder):
    from transformers import AutoModelForCausalLM

    result = generate(folder, new_tokens=1)
    assert_matches(result, AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"))
    return result


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 8}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8}),
        ("mixtral", {"sliding_window": 3, "num_local_experts": 2, "num_experts": 4}),
    ],
)
def test_an_edited_config_means_what_it_does_in_transformers(saved, tmp_path, family, changes):
    shutil.copytree(saved(family)[0], tmp_path, dirs_exist_ok=True)
    assert_matches_the_folder(write_config(tmp_path, CONFIGS[family] | changes))


@pytest.mark.parametrize(("family", "keeps_table"), [("gpt2", True), ("llama", True), ("llama", False)])
def test_a_stored_head_is_used_although_the_config_ties_it(saved, tmp_path, family, keeps_table):
    from safetensors.numpy import load_file, save_file

    shutil.copytree(saved(family)[0], tmp_path, dirs_exist_ok=True)
    weights = {
        k: x for k, x in load_file(tmp_path / "model.safetensors").items() if keeps_table or "embed" not in k
    }
    weights["lm_head.weight"] = np.random.default_rng(0).normal(0, 0.2, (101, 48)).astype(np.float32)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert_matches_the_folder(tmp_path)


def test_a_generation_config_steers_the_tokens_as_in_transformers(saved, tmp_path):
    import torch

    folder, model = saved("llama")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    plain = greedy(model, PROMPT, 2)[0]
    settings = {"repetition_penalty": 1.3, "begin_suppress_tokens": plain[:1], "num_beams": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    wanted = model.generate(torch.tensor([PROMPT]), max_new_tokens=2, do_sample=False, **settings)
    result = generate(tmp_path, new_tokens=2)
    assert result.verified and result.token_ids == wanted[0, len(PROMPT) :].tolist() != plain
    (tmp_path / "generation_config.json").write_text('{"num_beams": 4, "suppress_tokens": "a"}')
    with pytest.raises(
        tapein.InputError, match=r"(?s)generation_config.json: num_beams = 4.*suppress_tokens"
    ):
        generate(tmp_path)


@pytest.mark.parametrize(("penalty", "ngram"), [(1.7, 0), (0.6, 1), (1.0, 2), (1.2, 3)])
def test_penalties_and_bans_are_those_of_transformers(penalty, ngram):
    import torch
    import transformers

    processors = [transformers.RepetitionPenaltyLogitsProcessor(penalty)]
    processors += [transformers.NoRepeatNGramLogitsProcessor(ngram)] if ngram else []
    processors += [transformers.SuppressTokensLogitsProcessor([2, 99])]
    decoding, random = Decoding(penalty, ngram, [2, 99], []), np.random.default_rng(0)
    for length in list(range(1, 15)) * 5:
        ids, logits = random.integers(4, size=length), random.normal(-0.5, 1, 6).astype(np.float32)
        scores = transformers.LogitsProcessorList(processors)(
            torch.tensor(ids[None]), torch.tensor(logits[None])
        )
        assert decoding.pick(logits, ids, False) == scores.argmax()


@pytest.mark.parametrize(
    "settings",
    [
        {"add_prefix_space": True},
        {"split_special_tokens": True},
        {"additional_special_tokens": ["ba"]},
        {"added_tokens_decoder": {"257": {"content": "b a", "special": False}}},
    ],
)
def test_a_tokenizers_config_counts_as_in_transformers(tmp_path, settings):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    letters = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    transformers.GPT2Tokenizer(vocab={x: at for at, x in enumerate(letters)}, merges=[]).save_pretrained(
        tmp_path
    )
    config, text = tmp_path / "tokenizer_config.json", "ab a<|endoftext|>ba"
    plain = read_tokenizer(Source.find(str(tmp_path))).encode(text).ids
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    wanted = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert read_tokenizer(Source.find(str(tmp_path))).encode(text).ids == wanted != plain


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_wrong_kernel_fails_verification(saved, monkeypatch, dtype):
    right = mixers.attention
    monkeypatch.setattr(mixers, "attention", lambda *args, **options: right(*args, **options | {"window": 2}))
    result = generate(saved("mistral")[0], new_tokens=1, dtype=dtype)
    assert result.verified is False and not result.ok and "FAILED" in str(result)


def test_narrower_weights_verify_and_report_their_cost_and_gain(saved):
    folder, model = saved("llama")
    exact = greedy(model, PROMPT, 1)[1]
    errors = []
    for options in ({"weights": "i8"}, {"precision": {"weights": "fp8"}}, {"weights": "int4", "tp": 2}):
        result = generate(folder, new_tokens=1, **options)
        assert result.verified and not result.result.findings, result
        accuracy = result.to_dict()["accuracy"]
        assert accuracy["max_logit_error"] == pytest.approx(
            np.abs(result.generated.logits - exact).max(), rel=0.01
        )
        assert accuracy["top1_agreement"] == (result.token_ids[0] == exact.argmax())
        plain = tapein.model(
            folder, overrides=SMALL, dtype="f32", prompt=PROMPT, new_tokens=1, tp=options.get("tp")
        )
        assert accuracy["time_saved"] == pytest.approx(1 - result.time_ns / plain.time_ns)
        errors.append(accuracy["rms_logit_error"])
    assert 0 < errors[0] < errors[1] < errors[2] < exact.std()


@pytest.mark.parametrize(("weights", "tp"), [("int4", 2), ("fp8", 1)])
def test_experts_with_narrow_weights_verify(saved, weights, tp):
    result = generate(saved("mixtral")[0], weights=weights, tp=tp, new_tokens=1)
    assert result.verified and not result.result.findings, result
    assert result.accuracy["rms_logit_error"] > 10 * result.accuracy["tolerance"]


def test_a_narrow_cache_and_activations_verify(saved):
    result = generate(saved("qwen2")[0], dtype="bf16", kv_dtype="fp8", new_tokens=2)
    assert result.verified and not result.result.findings, result
    assert "top-1 agreement" in str(result) and result.dtypes["kv_cache"] == "f8e4m3"


@pytest.mark.slow
def test_a_published_model_gives_the_text_of_transformers():
    name, tp = "distilbert/distilgpt2", 2
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError:
        pytest.skip(f"{name} cannot be fetched")
    prompt = "The capital of France is"
    tokens, _ = greedy(model, tokenizer(prompt).input_ids, 3)
    result = generate(name, prompt=prompt, tp=tp, overrides=None)
    assert result.verified and not result.result.findings, result
    assert (result.token_ids, result.text) == (tokens, tokenizer.decode(tokens))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", {"tp": 2, "ep": 2}),
        ("gpt_oss", {"tp": 4, "ep": 2}),
        ("qwen3_5_moe_text", {"tp": 2}),
        ("nemotron_h", {"tp": 2, "pp": 2}),
        ("olmo2", {"tp": 2, "pp": 2}),
    ],
)
def test_every_layout_gives_the_tokens_and_logits_of_transformers(saved, family, layout):
    folder, model = saved(family)
    result = generate(folder, new_tokens=2, **layout)
    assert_matches(result, model)
    assert result.layout.weights_bytes == 4 * model.num_parameters()
    assert {chip for x in result.result.launches for chip in x.chips} == set(range(result.chips))


def test_coarser_formats_verify_with_greater_errors(saved):
    folder, model = saved("qwen3_moe")
    results = [generate(folder, new_tokens=1, quantize=x) for x in ("int8", "fp8", "nvfp4")]
    assert all(x.verified and not x.result.findings for x in results), results
    errors = [x.accuracy["rms_logit_error"] for x in results]
    assert 0 < errors[0] < errors[1] < errors[2] < greedy(model, PROMPT, 1)[1].std()
