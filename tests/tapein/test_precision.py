import json

import numpy as np
import pytest

import tapein
import tapein.language as tl
from tapein.precision import load_plan

PLAN = {
    "defaults": {"math": "f16", "accumulator": "f32", "output": "f16"},
    "profiles": {"gemm": {"math": "bf16", "output": "bf16"}},
    "steps": {"layer*.head": {"output": "f32"}},
}


@tapein.jit
def copy_kernel(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at))


def copy(x, name=None):
    y = x.device.empty(x.shape, x.device.precision.resolve("copy", (x,), name).output, name)
    copy_kernel[(x.size // 1024,)](x, y, BLOCK=1024)
    return y


@tapein.bench
def copies(dev, dtype=None, count: int = 1):
    x = dev.random(1 << 16, dev.precision.input_dtype("copy", dtype, "f32"))
    for at in range(count):
        x = copy(x, f"copy{at}")


def resolved(plan, kernel="gemm", dtypes=("f16",), **options):
    dev = tapein.Device(precision=plan)
    return dev.precision.resolve(kernel, [dev.empty(4, dtype) for dtype in dtypes], **options)


def test_step_then_profile_then_defaults():
    step = resolved(PLAN, name="layer3.head")
    assert (step.input, step.math, step.accumulator, step.output) == ("f16", "bf16", "f32", "f32")
    assert step.sources == {
        "input": "producer",
        "math": "profile",
        "accumulator": "defaults",
        "output": "step",
    }
    assert resolved(PLAN, name="layer3.header").output == "bf16"
    assert resolved(PLAN, "relu").output == "f16"
    assert resolved(PLAN, name="layer3.head", own={"output": "fp8", "math": None}).output == "f8e4m3"


def test_exact_name_outranks_a_pattern():
    plan = {"steps": {"*": {"output": "f16", "math": "f32"}, "a": {"output": "bf16"}}}
    step = resolved(plan, name="a")
    assert (step.output, step.math) == ("bf16", "f32")


def test_without_a_plan():
    step = resolved(None, dtypes=["bf16"])
    assert (step.math, step.vector_math, step.accumulator, step.output) == ("bf16", "f32", "f32", "bf16")
    assert resolved(None, dtypes=["i8"]).accumulator == "i32"
    assert resolved(None, dtypes=["i8"], fallback={"output": "i32"}).output == "i32"
    assert resolved(PLAN, fallback={"output": "f32"}).output == "bf16"
    assert resolved(PLAN, "relu").vector_math == "f16"


def test_kv_falls_back_to_the_activations():
    step = resolved(None, "attention", ["bf16"])
    assert (step.kv_read, step.kv_write, step.sources["kv_read"]) == ("bf16", "bf16", "activation")
    plan = {"defaults": {"kv_cache": {"write": "fp8", "read": "f16"}}}
    step = resolved(plan, "attention")
    assert (step.kv_write, step.kv_read, step.coarsest) == ("f8e4m3", "f16", "f8e4m3")
    assert tapein.Device(precision=plan).precision.kv_dtype("attention", "bf16") == "f8e4m3"
    assert tapein.Device().precision.kv_dtype("attention", "bfloat16") == "bf16"


def test_coarsest_counts_only_the_stages_that_a_step_has():
    assert resolved({"kv": "fp8"}).coarsest == "f16"
    assert resolved({"accumulator": "bf16"}).coarsest == "bf16"
    assert resolved({"output": "f16"}, dtypes=["f32"]).coarsest == "f16"


def test_producer_and_consumer_disagree():
    plan = {"steps": {"copy0": {"output": "f16"}, "copy1": {"input": "bf16"}}}
    with pytest.raises(tapein.InputError, match=r"disagree: step 'copy1' .* bf16 .* wrote 'copy0' in f16"):
        tapein.run(copies, precision=plan, count=2)
    with pytest.raises(tapein.InputError, match="disagree"):
        resolved({"input": "f16"}, dtypes=["f16", "f32"])
    assert resolved({"input": "f16", "kv": "fp8"}, "attention", ["f16", "fp8", "i32", "bool"]).input == "f16"


def test_named_producers_are_compared_on_loading():
    steps = [
        {"name": "c", "input": "f16", "producer": "b"},
        {"name": "b", "producer": "a"},
        {"name": "a", "kernel": "gemm"},
    ]
    assert load_plan({"steps": steps, "profiles": {"gemm": {"output": "f16"}}}).steps["b"].producers == ("a",)
    with pytest.raises(tapein.InputError, match="'b' outputs f32, but 'c' takes f16"):
        load_plan({"steps": steps, "profiles": {"gemm": {"output": "f32"}}})


def test_dtype_parameter_is_the_steps_own_setting():
    plan = {"profiles": {"copy": {"input": "bf16"}}}
    for dtype, expected in ((None, ("bf16", "profile")), ("fp16", ("f16", "step"))):
        (step,) = tapein.run(copies, precision=plan, dtype=dtype).to_dict()["precision"]["steps"]
        assert tuple(step["input"].values()) == expected


def test_plan_changes_time_and_values():
    values = np.linspace(0, 1, 1 << 16, dtype=np.float32)
    times = {}
    for output, exact in (("f32", values), ("f16", values.astype(np.float16))):
        dev = tapein.Device(verify_data=True, precision={"output": output})
        np.testing.assert_array_equal(copy(dev.tensor(values)).numpy(), exact)
        times[output] = dev.result().time_ns
    assert times["f16"] < times["f32"]


def test_result_shows_each_value_with_its_source():
    text = str(tapein.run(copies, precision={"output": "f16"}))
    assert "input f32 (producer), math f32 (input), accumulator f32 (built-in), output f16 (defaults)" in text
    text = str(tapein.run(copies, precision={"steps": {"copy0": {"output": "f16"}, "gone": {}}}, count=4))
    assert (
        "copy1 and 2 more" in text and "f16 (step)" in text and "not used from precision: steps.gone" in text
    )


def test_misspelled_profile_is_a_warning():
    (finding,) = tapein.run(copies, precision={"profiles": {"coppy": {"output": "f16"}, "gemm": {}}}).findings
    assert finding.severity == "warning" and "Did you mean 'copy'" in finding.message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.toml",
            'format_version = 1\n[defaults]\nkv = "fp8"\n[profiles.gemm]\nmath = "bf16"\n[steps.l0.up]\noutput = "f32"',
        ),
        (
            "b.toml",
            'kv_dtype = "E4M3"\n[[profile]]\nkernel = "GEMM"\nMath = "bfloat16"\n[[step]]\nname = "l0.up"\nout = "fp32"',
        ),
        (
            "c.txt",
            '\ufeff{"default": {"kv": {"read": "f8", "write": "f8"}},\r\n'
            '"profiles": [{"name": "gemm", "math_dtype": "bf16"}], '
            '"steps": {"l0.up": {"output": "f32", "input": null}}}',
        ),
    ],
)
def test_ways_to_write_a_plan(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    plan = load_plan(tmp_path / name)
    assert plan.defaults == {"kv_read": "f8e4m3", "kv_write": "f8e4m3"}
    assert plan.profiles == {"gemm": {"math": "bf16"}}
    assert {key: x.settings for key, x in plan.steps.items()} == {"l0.up": {"output": "f32"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[profiles.gemm]\nmath = "f16"\n[profiles.gemm]\n',
            r"duplicate key: '\[profiles.gemm\]' \(line 3\)",
        ),
        ('[[profiles]]\nkernel = "gemm"\n[[profiles]]\nkernel = "Gemm"', "duplicate profile: 'gemm'"),
        ('{"profiles": {"gemm": {}, "gemm": {}}}', "duplicate key: 'gemm'"),
        ('[defaults]\nacc = "f16"\naccumulator = "f32"', "duplicate setting"),
        ('[profiles.gemm]\nmath = "f17"', "profiles.gemm.math: unknown dtype 'f17'"),
        ("[defaults]\nmath = 16", "unknown dtype '16'"),
        ('[defaults]\nouptut = "f16"', "Did you mean 'output'"),
        ('[gemm]\nmath = "f16"', "goes under profiles.gemm"),
        ('[profiles]\ngemm = "f16"', "must be a table"),
        ('[[profiles]]\nmath = "f16"', "profile 1: it must be a table with kernel"),
        ('input = "f16"\naccumulator = "i32"', "cannot hold the fractions"),
        ('[steps.a]\nproducer = "b"', "unknown producer 'b'"),
        ('[steps.a]\nproducer = "a"', "circle"),
        ("format_version = 2", "reads version 1"),
        ("[defaults", "not valid TOML"),
        ('{"defaults": ' + "[" * 100_000, "not valid JSON"),
        (" \n", "is empty"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_plans(tmp_path, text, message):
    (tmp_path / "plan").write_text(text)
    with pytest.raises(tapein.InputError, match=message) as raised:
        load_plan(tmp_path / "plan")
    assert str(tmp_path / "plan") in str(raised.value)


def test_command_line(tapein_command, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({"profiles": {"copy": {"output": "bf16"}}}))
    outcome = tapein_command("run", f"{__file__}:copies", "--precision", tmp_path / "plan.json", "--json")
    assert json.loads(outcome.out)["precision"]["steps"][0]["output"] == {
        "dtype": "bf16",
        "source": "profile",
    }
    outcome = tapein_command("run", f"{__file__}:copies", "--precision", tmp_path / "none.toml")
    assert outcome.status == 2 and "none.toml" in outcome.err


def test_run_leaves_a_bench_its_own_parameters():
    seen = []

    def own(dev, precision="high", tune=0, seed=0):
        seen.append((precision, tune, seed, dev.precision.plan.defaults, dev.tune, dev.seed))

    tapein.run(own, precision="low", tune=3, seed=5)
    tapein.run(own, precision={"math": "f16"}, parameters={"precision": "low"})
    assert seen == [("low", 3, 5, {}, False, 0), ("low", 0, 0, {"math": "f16"}, False, 0)]
