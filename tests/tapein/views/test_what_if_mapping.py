import json

import pytest
from tiny_models import LLAMA

import tapein

BENCH = """
import tapein
import tapein.language as tl

@tapein.jit
def double(x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i))

@tapein.bench
def mine(dev, first: int = 65536):
    x, y = dev.random((65536,)), dev.empty((65536,))
    dev.choose([first, 4096], lambda block: double[(65536 // block,)](x, y, BLOCK=block))
"""


@pytest.fixture
def run(tapein_command, tmp_path):
    (tmp_path / "mine.py").write_text(BENCH)
    return lambda *args: tapein_command("run", tmp_path / "mine.py", *args).out


def test_a_better_mapping_is_listed_first_with_its_option(run):
    better = json.loads(run("--what-if", "--json"))["what_if"]["better_mapping"]
    assert better["time_ns"] == json.loads(run(better["option"], "--json"))["time_ns"]
    assert better["speedup"] > 2  # one PE of 16 works without it
    first = run("--what-if").partition("setting\n")[2].splitlines()[0]
    assert "better mapping" in first and first.endswith("--tune")


@pytest.mark.parametrize("flags", [["--tune"], ["-p", "first=4096"]])
def test_none_is_offered_where_there_is_nothing_to_gain(run, flags):
    assert json.loads(run(*flags, "--what-if", "--json"))["what_if"]["better_mapping"] is None


@pytest.mark.slow
def test_a_model_is_mapped_again_for_a_change(tapein_command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 1}))
    job = "model", tmp_path, "--chip", "edge", "--prompt-tokens", 2, "--new-tokens", 1, "--json"
    changes = json.loads(tapein_command(*job, "--what-if").out)["what_if"]["changes"]
    (more_pes,) = (x for x in changes if x["resource"] == "PEs")
    assert more_pes["time_ns"] == json.loads(tapein_command(*job, "--set", "pe.count=2").out)["time_ns"]


def test_a_higher_clock_gains_nothing_where_the_power_limit_already_lowers_it():
    result = tapein.run("gemm", overrides={"power.limit_w": 120}, m=2048, n=2048, k=2048, split_k=1)
    speedups = {x.resource: x.speedup for x in result.what_if().changes}
    (launch,) = result.launches
    assert speedups["clock"] == pytest.approx(1, abs=0.01) and launch.to_dict()["clock_share"] < 0.95
    assert speedups["power limit"] == pytest.approx(1 / launch.to_dict()["clock_share"], rel=0.02)
