"""The verdict and the errors tell a person what to do next."""

import json
from pathlib import Path

import pytest

import tapein

EXAMPLES = Path(__file__).parents[3] / "examples"
SMALL = ("run", "gemm", "-p", "m=40", "-p", "n=50", "-p", "k=60")


def rows(text):
    head = text.partition("\n\n")[0].splitlines()[1:]
    return {line[2:12].strip(): line[12:] for line in head}


def test_the_range_the_check_and_the_next_step_come_before_the_details(tapein_command):
    labels = [label for label in rows(tapein_command(*SMALL).out) if label != "why"]
    assert labels[:3] == ["range", "verified", "next"]
    assert not {"rule", "precision"} & set(labels)


def test_decisions_are_printed_when_asked_for_and_always_in_json(tapein_command):
    decisions = tapein_command(*SMALL, "--decisions").out.partition("\ndecisions\n")[2]
    assert "accumulator f32 (built-in)" in decisions and "variant = whole_k, by gemm.rules.json" in decisions
    document = json.loads(tapein_command(*SMALL, "--json").out)
    assert document["rules"] and document["precision"]["steps"]
    assert "no decisions" in tapein_command("run", EXAMPLES / "doubling.py", "--decisions").out


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("add", "-p", "n=100000", "--tune"), "little more than it must"),
        (("add", "-p", "n=64"), "fuse kernels, or give each launch more work"),
        (("add", "-p", "n=16777216"), "near the roofline, so fuse kernels"),
        (
            ("gemm", "-p", "m=2048", "-p", "n=2048", "-p", "k=2048"),
            "near the roofline, so try a narrower dtype",
        ),
        (("attention", "-p", "causal=true"), "--tune searches"),
        ((EXAMPLES / "slow_kernel.py",), "raise num_stages"),
        ((EXAMPLES / "slow_kernel.py", "-p", "stages=4"), "reuse more of each load"),
    ],
)
def test_the_next_step_follows_the_bound(arguments, advice, tapein_command):
    assert advice in rows(tapein_command("run", *arguments).out)["next"]


def test_a_block_of_several_axes_is_shown_as_a_shape(tapein_command):
    assert tapein_command("run", "add", "-p", "n=64").out.rpartition("BLOCK=")[2].strip().isdecimal()


def test_a_bench_given_to_exec_is_sent_to_run(tapein_command):
    assert "use: tapein run" in tapein_command("exec", EXAMPLES / "slow_kernel.py").out


def test_one_bench_is_described_in_full(tapein_command):
    described = tapein_command("list", "gemm").out
    assert "`sparse` prunes" in described and "k=4096" in described and "softmax" not in described
    assert "Did you mean 'gemm'" in tapein_command("list", "gem").err


def test_a_pytorch_program_is_not_told_to_change_blocks():
    torch = pytest.importorskip("torch")
    with tapein.Device("npu16", timing_only=True) as dev:
        torch.ones(4096, device="cuda").relu()
    assert "try torch.compile" in rows(str(dev.result()))["next"]


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("2 * tl.load", "3 * tl.load", "--debug-program"),
        (
            "2 * tl.load(x + i, mask=i < n)",
            "2 * tl.load(x + i, mask=i < n).to(tl.bfloat16)",
            "--explain-error",
        ),
        ("tl.load(x + i, mask=i < n)", "tl.load(x + i)", "fix the errors below"),
    ],
)
def test_a_wrong_answer_comes_before_a_slow_one(old, new, advice, tmp_path, tapein_command):
    (tmp_path / "mine.py").write_text((EXAMPLES / "doubling.py").read_text().replace(old, new))
    outcome = tapein_command("run", tmp_path / "mine.py", "--verify-data")
    assert outcome.status == 1 and advice in rows(outcome.out)["next"]


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ("model llama3-8b --weights nvfp4", "i8, int4."),
        ("model llama3-8b --weights xyz", "i8, int4."),
        ("run gemm -p weight_dtype=xyz", "i8, int4."),
        ("run gemm -p dtype=nvfp4", "Use quantize=nvfp4."),
        ("run gemm -p dtype=xyz", "Choose from: f32, f16, bf16, fp8, i8."),
        ("run softmax -p dtype=xyz", "Choose from: f32, f16, bf16."),
        ("run softmax -p dtype=mxfp4", "cannot be used here. Choose from: f32, f16, bf16."),
    ],
)
def test_an_unknown_dtype_is_offered_only_what_would_work(arguments, ending, tapein_command):
    outcome = tapein_command(*arguments.split())
    assert outcome.status == 2 and outcome.err.rstrip().endswith(ending)
    assert "bool" not in outcome.err and "u64" not in outcome.err


@pytest.mark.parametrize(("limit_w", "is_met"), [(20, False), (115, True)])
def test_a_power_limit_that_no_clock_meets_is_said_to_be_so(limit_w, is_met, tapein_command):
    sizes = "-p", "m=2048", "-p", "n=2048", "-p", "k=2048"
    clock = rows(tapein_command("run", "gemm", *sizes, "--set", f"power.limit_w={limit_w}").out)["clock"]
    assert ("does not meet the limit" not in clock) == is_met
