"""The benches of the memory-bound operators: random shapes and chips, planted faults, plans and speed."""

import random

import pytest
from matrix_cases import plant_fault, random_overrides

import tapein
from tapein.rules import check_intent
from tapein_kernels.streaming import RULES

DTYPES = ("f32", "f16", "bf16")


def size(rng, most):
    return rng.choice([1, rng.randint(1, 9), rng.randint(1, most), 1 << rng.randrange(most.bit_length())])


def flag(rng):
    return rng.random() < 0.5


def rows_and_cols(rng):
    rows, cols = rng.choice([(40, 300), (3, 6000), (900, 9)])
    return {"rows": size(rng, rows), "cols": size(rng, cols)}


def images(rng):
    return {
        "batch": size(rng, 3),
        "channels": size(rng, 12),
        "height": size(rng, 20),
        "width": size(rng, 20),
        "channels_last": flag(rng),
    }


def windows(rng):
    return images(rng) | {"kernel": rng.choice([1, 3, 3, 5]), "stride": rng.choice([1, 2, 3])}


PARAMETERS = {
    "add": lambda rng: {"n": size(rng, 20000)},
    "relu": lambda rng: {"n": size(rng, 20000)},
    "gelu": lambda rng: {"n": size(rng, 20000), "approximate": rng.choice(["none", "tanh"])},
    "silu_mul": lambda rng: {"n": size(rng, 20000)},
    "softmax": rows_and_cols,
    "layernorm": lambda rng: rows_and_cols(rng) | {"residual": flag(rng)},
    "rmsnorm": lambda rng: rows_and_cols(rng) | {"residual": flag(rng), "weight_offset": rng.choice([0, 1])},
    "cross_entropy": lambda rng: (
        rows_and_cols(rng)
        | {"reduction": rng.choice(["none", "sum", "mean"]), "ignore_index": rng.choice([-100, 0])}
    ),
    "embedding": lambda rng: {"tokens": size(rng, 70), "vocab": size(rng, 50), "dim": size(rng, 700)},
    "rope": lambda rng: {
        "batch": size(rng, 2),
        "heads": size(rng, 5),
        "seq": size(rng, 20),
        "head_dim": 2 * size(rng, 40),
        "offset": rng.choice([0, 7]),
        "interleaved": flag(rng),
    },
    "depthwise_conv2d": lambda rng: (
        windows(rng)
        | {"dilation": rng.choice([1, 2]), "bias": flag(rng), "activation": rng.choice([None, "relu6"])}
    ),
    "pool2d": lambda rng: windows(rng) | {"mode": rng.choice(["max", "avg"])},
    "repeat_channels": lambda rng: images(rng) | {"repeats": size(rng, 5), "interleave": flag(rng)},
}


def random_case(bench, seed):
    rng = random.Random(f"{bench} {seed}")
    overrides = random_overrides(rng) | {"vector.lanes": rng.choice([1, 24, 512])}
    overrides["pe.count"] = rng.choice([1, 3, 16, 200])
    return {"overrides": overrides, "dtype": DTYPES[seed % 3], **PARAMETERS[bench](rng)}


def forced(key, variant):
    return {"streaming": {key: [{"match": {}, "value": variant}]}}


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("bench", PARAMETERS)
def test_random_shapes_and_chips_verify_without_findings(bench, seed):
    result = tapein.run(bench, verify_data=True, **random_case(bench, seed))
    assert result.verified and not result.findings, result


ROWS = {"rows": 5, "cols": 300}
WIDE = {"rows": 2, "cols": 3000, "overrides": {"pe.tcm_kib": 8}}
STREAMED = WIDE | {"rules": forced("row_variant", "streamed")}
IMAGES = {"batch": 1, "channels": 3, "height": 9, "width": 10}
TAPS = IMAGES | {"rules": forced("window_variant", "taps")}
TOKENS = {"heads": 2, "seq": 5, "head_dim": 8, "offset": 3}
# fmt: off
FAULTS = [
    ("add", {"n": 300}, "elementwise.add_kernel", "left + right", "left - right"),
    ("relu", {"n": 300}, "activations.activate", "tl.maximum(x, 0.0,", "tl.maximum(x, 0.05 * x,"),
    ("gelu", {"n": 300}, "activations.activate", "0.7071067811865476", "0.7978845608"),
    ("gelu", {"n": 300, "approximate": "tanh"}, "activations.activate", "-1.5957691216057308", "-1.4"),
    ("silu_mul", {"n": 300}, "elementwise.gated_kernel", "ACTIVATION) * widened", "'gelu') * widened"),
    ("softmax", ROWS, "softmax.softmax_kernel", "other=HIDDEN", "other=0"),
    ("softmax", STREAMED, "softmax.wide_softmax_kernel", "- peak) * scale", "- peak - 0.1) * scale"),
    ("softmax", WIDE, "softmax.wide_softmax_kernel", "weight *= load_tile", "weight += load_tile"),
    ("cross_entropy", ROWS | {"rows": 9}, "cross_entropy.cross_entropy_kernel", "tl.where(counts, loss, 0.0)", "loss"),
    ("layernorm", ROWS, "norms.norm_kernel", "padded(value - mean, COLS - start, 0.0)", "value - mean"),
    ("layernorm", WIDE, "norms.wide_norm_kernel", "value - mean if CENTER", "value if CENTER"),
    ("rmsnorm", ROWS, "norms.norm_kernel", "squares / COLS", "squares / tapein.next_power_of_2(COLS)"),
    ("rmsnorm", ROWS | {"weight_offset": 1}, "norms.norm_kernel", "weight + WEIGHT_OFFSET", "weight"),
    ("rope", TOKENS, "rope.rope_kernel", "imaginary * -s", "imaginary * s"),
    ("embedding", {"tokens": 9, "vocab": 20, "dim": 7}, "embedding.embedding_kernel", "+ row *", "+ row // 2 *"),
    ("depthwise_conv2d", IMAGES, "depthwise.depthwise_kernel", "unstacked(tl.trans(row))", "unstacked(tl.trans(row))[::-1]"),
    ("depthwise_conv2d", TAPS, "depthwise.depthwise_taps_kernel", "total + over_taps", "over_taps"),
    ("pool2d", IMAGES, "pooling.pool_kernel", "tl.add, FILL)", "tl.add, 1)"),
    ("pool2d", TAPS | {"mode": "avg"}, "pooling.pool_taps_kernel", "return WINDOW.size", "return WINDOW.size + 1"),
    ("repeat_channels", IMAGES, "elementwise.copy_kernel", "load_tile(x, at))", "load_tile(x, at[::-1]))"),
]
# fmt: on


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("bench", "parameters", "kernel", "right", "wrong"), FAULTS)
def test_a_planted_fault_fails_verification(
    monkeypatch, tmp_path, bench, parameters, kernel, right, wrong, dtype
):
    assert tapein.run(bench, verify_data=True, dtype=dtype, **parameters).verified
    launcher = kernel.partition(".")[0].replace("activations", "elementwise")
    plant_fault(monkeypatch, tmp_path, kernel, launcher, right, wrong)
    assert tapein.run(bench, verify_data=True, dtype=dtype, **parameters).verified is False


@pytest.mark.parametrize("bench", PARAMETERS)
def test_a_plan_sets_the_dtypes_and_still_verifies(bench):
    parameters = PARAMETERS[bench](random.Random(1))
    plans = {"input": "f32"}, {"input": "f32", "math": "bf16", "accumulator": "f16", "output": "f16"}
    plain, narrow = (tapein.run(bench, verify_data=True, precision=plan, **parameters) for plan in plans)
    assert plain.verified and narrow.verified
    assert narrow.hbm_write_bytes < plain.hbm_write_bytes


@pytest.mark.parametrize("chip", ["npu16", "h100"])
@pytest.mark.parametrize(
    ("bench", "parameters"),
    [
        ("add", {"n": 1 << 24}),
        ("softmax", {"rows": 4096, "cols": 5000}),
        ("softmax", {"rows": 1 << 21, "cols": 10}),
        ("layernorm", {"rows": 4096, "cols": 4096}),
        ("rope", {"seq": 8192}),
    ],
)
def test_large_cases_reach_three_quarters_of_the_roofline(chip, bench, parameters):
    assert tapein.run(bench, chip, sanitize=False, **parameters).statistics.roofline_share >= 0.75


@pytest.mark.parametrize("bench", ["softmax", "layernorm", "cross_entropy"])
def test_one_wide_row_is_shared_among_the_pes(bench):
    split = tapein.run(bench, rows=1, cols=1 << 20)
    alone = tapein.run(bench, rows=1, cols=1 << 20, rules=forced("row_variant", "streamed"))
    assert len(split.launches) == 2 and split.time_ns < alone.time_ns / 2


@pytest.mark.parametrize("bench", ["depthwise_conv2d", "pool2d"])
def test_overlapping_windows_read_an_image_about_once(bench):
    result = tapein.run(bench, batch=2, channels=64, height=56, width=56, channels_last=False, dtype="f16")
    assert result.hbm_read_bytes < 1.3 * 2 * 64 * 56 * 56 * 2


@pytest.mark.parametrize(
    ("bench", "chip", "parameters"),
    [
        ("depthwise_conv2d", "npu16", {"batch": 64, "channels": 192, "height": 28, "width": 28}),
        ("depthwise_conv2d", "edge", {"batch": 32, "channels": 32, "stride": 2}),
        ("pool2d", "edge", {"batch": 8}),
        ("pool2d", "a100", {"batch": 32}),
    ],
)
def test_large_windows_reach_three_quarters_of_the_roofline(bench, chip, parameters):
    assert tapein.run(bench, chip, sanitize=False, **parameters).statistics.roofline_share >= 0.75


@pytest.mark.parametrize("variant", ["halo", "taps"])
@pytest.mark.parametrize("bench", ["depthwise_conv2d", "pool2d"])
def test_programs_that_are_slow_to_retire_run_in_fewer_waves(bench, variant):
    def run(retire_cycles):
        chip = {"pe.count": 1, "pe.tcm_kib": 16, "pe.retire_cycles": retire_cycles}
        sizes = {"batch": 3, "channels": 31, "height": 20, "width": 23}
        return tapein.run(
            bench, verify_data=True, overrides=chip, rules=forced("window_variant", variant), **sizes
        )

    quick, slow = run(0), run(100_000)
    assert slow.verified and not slow.findings
    assert slow.launches[0].waves < quick.launches[0].waves


@pytest.mark.parametrize(
    ("bench", "chip", "cols"), [("rmsnorm", "npu16", 300_000), ("cross_entropy", "wormhole", 128_256)]
)
def test_a_few_very_wide_rows_keep_the_memory_busy(bench, chip, cols):
    result = tapein.run(bench, chip, sanitize=False, rows=64, cols=cols, dtype="bf16")
    assert result.statistics.utilization["hbm"] > 0.75


def test_offsets_past_two_to_the_31_do_not_wrap():
    result = tapein.run("relu", n=(1 << 31) + 5, dtype="f16", chip="tpu-v4")
    assert result.ok and result.hbm_write_bytes == (1 << 32) + 10


@pytest.mark.parametrize(
    ("bench", "parameters"), [("add", {"n": 50000}), ("rmsnorm", WIDE), ("pool2d", IMAGES)]
)
def test_tuning_verifies_and_is_never_slower(bench, parameters):
    tuned = tapein.run(bench, verify_data=True, tune=True, **parameters)
    assert tuned.verified and tuned.time_ns <= tapein.run(bench, **parameters).time_ns


def test_the_rule_table_says_what_is_meant():
    def row_variant(rows_per_pe, row_launches, rows_held):
        if rows_per_pe <= 0.5 and row_launches >= 2:  # idle PEs can win back a second launch
            return "split"
        if rows_held >= 1:
            return "one_pass"
        return "streamed" if rows_per_pe >= 4 and rows_held >= 0.03 else "split"

    def window_variant(overlapping, halo_fits):
        return "halo" if overlapping and halo_fits else "taps"

    for meant in (row_variant, window_variant):
        report = check_intent(RULES, meant.__name__, meant)
        assert report.ok, report
