import importlib.util
import json
import sys
from pathlib import Path

import pytest
from sample_kernels import run_copy
from trace_checks import op_slices, read_trace

import tapein

SLOW = Path(__file__).parents[3] / "examples" / "slow_kernel.py"
HAS_PLOTLY = importlib.util.find_spec("plotly") is not None
SCRIPT = """
import numpy as np, tapein, tapein.language as tl

@tapein.jit
def twice(x):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(x + i, 2 * tl.load(x + i))

twice[(4,)](np.ones(256, np.float32))
"""


@pytest.fixture
def all_views(tapein_command, tmp_path):
    def run(*command):
        flags = ["--profile", "--what-if", "--trace", tmp_path / "t.json.gz"]
        flags += ["--report", tmp_path / "r.html"] * HAS_PLOTLY
        outcome = tapein_command(*command, *flags, "--json")
        assert outcome.status == 0, outcome.err
        found = json.loads(outcome.out)
        lines = [line for kernel in found["profile"]["kernels"] for line in kernel["lines"]]
        assert sum(line["time_ns"] for line in lines) == pytest.approx(found["time_ns"])
        assert found["what_if"]["baseline_ns"] == pytest.approx(found["time_ns"])
        assert len(op_slices(read_trace(tmp_path / "t.json.gz"))) == found["trace"]["slices"] > 0
        assert not HAS_PLOTLY or 'id="what-if"' in (tmp_path / "r.html").read_text("utf-8")
        return found

    return run


def test_run_and_replay_agree(all_views, tmp_path):
    ran = all_views("run", SLOW, "-p", "size=128", "--save-log", tmp_path / "log")
    replayed = all_views("replay", tmp_path / "log")
    assert ran["profile"] == replayed["profile"]
    # This bench fixes its tiles, so running it again is the same as timing its launches again.
    assert ran["what_if"]["changes"] == replayed["what_if"]["changes"]
    assert (ran["what_if"]["tiles_chosen_again"], replayed["what_if"]["tiles_chosen_again"]) == (True, False)


def test_a_replay_does_without_source_that_is_gone(all_views, tapein_command, tmp_path):
    (tmp_path / "gone.py").write_text(SLOW.read_text())
    tapein_command("run", tmp_path / "gone.py", "-p", "size=64", "--save-log", tmp_path / "log")
    (tmp_path / "gone.py").unlink()
    lines = all_views("replay", tmp_path / "log")["profile"]["kernels"][0]["lines"]
    assert {x["source"] for x in lines} == {""} and ["dot"] in [x["ops"] for x in lines]


def test_exec(all_views, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (kernel,) = all_views("exec", tmp_path / "script.py")["profile"]["kernels"]
    assert (kernel["name"], sum(x["read_bytes"] for x in kernel["lines"])) == ("twice", 1024)


def test_a_model_that_forgets_its_launches(tapein_command, tmp_path):
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 64, "n_positions": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    job = "model", tmp_path, "--prompt-tokens", 4, "--new-tokens", 2, "--every-token"
    found = json.loads(tapein_command(*job, "--profile", "--trace", tmp_path / "t.json", "--json").out)
    assert sum(x["time_ns"] for x in found["profile"]["kernels"]) == pytest.approx(found["time_ns"])
    assert max(x.get("end", 0) for x in read_trace(tmp_path / "t.json")) == round(found["time_ns"])


@pytest.mark.parametrize("keep", [False, True])
def test_forgotten_launches_must_be_kept_for_a_view(keep):
    dev = tapein.Device(keep_launches=keep)
    run_copy(dev, 1000, 256)
    dev.forget_launches()
    run_copy(dev, 1000, 256)
    result = dev.result()
    run_copy(dev, 1000, 256)
    dev.forget_launches()
    if keep:
        assert [(x.launches, x.time_ns) for x in result.profile().kernels] == [(2, result.time_ns)]
    else:
        with pytest.raises(tapein.InputError, match="keep_launches=True"):
            result.profile()


def test_what_if_gives_the_times_that_set_gives(tapein_command):
    job = (
        "run",
        "gemm",
        "-p",
        "m=256",
        "-p",
        "n=256",
        "-p",
        "k=256",
        "-p",
        "split_k=1",
        "--set",
        "hbm.bandwidth_gb_s=20",
        "--json",
    )
    changes = json.loads(tapein_command(*job, "--what-if").out)["what_if"]["changes"]
    assert changes[0]["overrides"] == {"hbm.bandwidth_gb_s": 40} and 1.5 < changes[0]["speedup"] <= 2
    assert [x["time_ns"] for x in changes] == sorted(x["time_ns"] for x in changes)
    (more_pes,) = (x for x in changes if x["resource"] == "PEs")
    assert json.loads(tapein_command(*job, "--set", "pe.count=32").out)["time_ns"] == more_pes["time_ns"]


def test_what_if_computes_values_for_a_bench_that_acts_on_them(tapein_command, tmp_path):
    source = SLOW.read_text() + (
        "    print('hello')\n"
        "    if y.data.any():\n"
        "        linear[grid](x, w, bias, y, size, size, block, block_k)\n"
    )
    (tmp_path / "acts.py").write_text(source)
    outcome = tapein_command(
        "run", tmp_path / "acts.py", "-p", "size=64", "--verify-data", "--what-if", "--json"
    )
    found = json.loads(outcome.out)
    assert len(found["launches"]) == 2 and found["what_if"]["baseline_ns"] == found["time_ns"]
    assert outcome.err.count("hello") == 1


@pytest.mark.slow
def test_workers_give_the_same_rows_and_report_a_bench_that_refuses_or_dies(tapein_command, tmp_path):
    refusals = (
        "    assert dev.chip.pe.count == 16, 'written for 16'\n"
        "    if dev.chip.clock_ghz > 1 and __import__('multiprocessing').parent_process():\n"
        "        __import__('os')._exit(9)\n"
    )
    (tmp_path / "picky.py").write_text(SLOW.read_text() + refusals)
    job = "run", tmp_path / "picky.py", "-p", "size=64", "--what-if", "--json", "--workers"
    here, apart = (
        {x["resource"]: x for x in json.loads(tapein_command(*job, count).out)["what_if"]["changes"]}
        for count in ("0", "2")
    )
    assert here.pop("clock")["speedup"] > 1 and "died with status 9" in apart.pop("clock")["error"]
    assert here == apart and here["PEs"]["error"] == "AssertionError: written for 16"
    assert "--workers -1: give 0 to" in tapein_command(*job, "-1").err


def test_a_change_that_gives_no_chip_is_a_row():
    dev = tapein.Device(overrides={"clock_ghz": 1000})
    run_copy(dev, 1000, 256)
    last = dev.result().what_if().changes[-1]
    assert (last.resource, last.time_ns) == ("clock", None) and "clock_ghz" in last.error


def test_the_text_names_lines_room_and_limits(tapein_command):
    out = tapein_command("run", SLOW, "-p", "size=256", "--profile", "--what-if").out
    assert out.index("bound by") < out.index("profile of linear") < out.index("what if")
    for words in ("slow_kernel.py:15", "memory latency", "of TCM", "the kernel's num_stages", "chosen again"):
        assert words in out


def test_a_run_with_no_launch(tapein_command, tmp_path):
    (tmp_path / "idle.py").write_text("import tapein\n@tapein.bench\ndef idle(dev): pass\n")
    outcome = tapein_command(
        "run", tmp_path / "idle.py", "--profile", "--what-if", "--trace", tmp_path / "t.json"
    )
    assert outcome.status == 1 and outcome.out.count("nothing took any time") == 2
    assert read_trace(tmp_path / "t.json") == []


@pytest.mark.parametrize("command", ["run", "replay", "exec", "model"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--trace nowhere/t.json", "folder nowhere does not exist"),
        ("--trace kernel.py", "must end with .json"),
        ("--report .", "it is a folder"),
        ("--report r.pdf", "must end with .html"),
        ("--trace-pe 0", "Give --trace"),
        ("--trace t.json --trace-pe 3-1", "rising ranges"),
        ("--trace t.json --trace-time 10:20", "with a unit"),
        ("--trace t.json --trace-time 2us:1us", "FROM must come before TO"),
    ],
)
def test_bad_flags_are_refused_before_the_job_is_even_looked_for(
    tapein_command, tmp_path, monkeypatch, command, flags, words
):
    monkeypatch.chdir(tmp_path)
    outcome = tapein_command(command, "missing.py", *flags.split())
    assert outcome.status == 2 and words in outcome.err


def test_a_missing_extra_is_named_first(tapein_command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    outcome = tapein_command("run", "missing.py", "--report", tmp_path / "r.html")
    assert outcome.status == 2 and "tapein[report]" in outcome.err


def test_an_onnx_model(all_views, tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [8, 64]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Softmax", ["x"], ["y"])], "g", [x], [y])
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), tmp_path / "m.onnx"
    )
    assert all_views("model", tmp_path / "m.onnx")["what_if"]["tiles_chosen_again"]
