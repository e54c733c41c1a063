import json
import subprocess
import sys
from pathlib import Path

import pytest

SMALL = ("gemm", "-p", "m=40", "-p", "n=50", "-p", "k=60")
DOUBLING = Path(__file__).parents[3] / "examples" / "doubling.py"


@pytest.fixture
def bench_file(tmp_path):
    def write(old, new):
        source = DOUBLING.read_text()
        assert old in source
        (tmp_path / "mine.py").write_text(source.replace(old, new))
        return tmp_path / "mine.py"

    return write


def test_the_verdict_comes_first(tapein_command):
    outcome = tapein_command("run", *SMALL, "--verify-data")
    assert outcome.status == 0
    assert outcome.out.startswith("gemm on npu16: ") and "bound by" in outcome.out.splitlines()[0]
    assert all(word in outcome.out for word in ("roofline", "busy", "waits", "verified  yes"))


def test_equal_runs_differ_only_in_host_time(tapein_command):
    first, second = (
        json.loads(tapein_command("run", *SMALL, "--set", "pe.count=2", "--json").out) for _ in "ab"
    )
    assert set(first.pop("host")) == set(second.pop("host")) == {"phase1_s", "phase2_s"}
    assert first == second
    assert (first["schema_version"], first["flops"], first["verified"]) == (1, 2 * 40 * 50 * 60, None)
    assert first["chip"]["pe"]["count"] == 2 and first["parameters"]["m"] == 40


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run gem", "Did you mean 'gemm'"),
        ("run gemm --set pe.cuont=4", "Did you mean 'pe.count'"),
        ("run gemm --set clock_ghz=nan", "clock_ghz = nan"),
        ("run gemm --set pe.count", "pe.count=VALUE"),
        ("run gemm -p dtpye=f16", "Did you mean 'dtype'"),
        ("run gemm -p m=0", "m = 0: should be greater than 0"),
        ("run gemm -p k=-4", "k = -4"),
        ("run gemm -p n=nan", "n = nan"),
        ("run gemm -p n=1.5", "n = 1.5"),
        ("run gemm -p dtype=f17", "unknown dtype 'f17'"),
        ("run gemm -p block_m=48", "power of two"),
        ("run gemm --chip nowhere.toml", "cannot read the chip file nowhere.toml"),
        ("run nowhere.py", "nowhere.py"),
        ("run gemm --chip edge -p block_m=512 -p block_n=512 -p block_k=64", "What fills it"),
        ("run gemm -p m=300000 -p k=300000", "HBM is free"),
        ("run gemm -p m=16384 -p k=16384 -p block_m=16 -p block_n=16 -p block_k=16", "limit"),
        ("run gemm --save-log nowhere/run.tape", "does not exist"),
        ("replay nowhere.tape", "cannot read the op log"),
        ("chips npu61", "Did you mean 'npu16'"),
    ],
)
def test_bad_input_exits_2_with_a_message(arguments, message, tapein_command):
    outcome = tapein_command(*arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("2 * tl.load", "3 * tl.load", 1, "mine.py:10 on pe"),
        ("tl.load(x + i, mask=i < n)", "tl.load(x + i)", 1, "mine.py:10: error: out_of_bounds"),
        ("    double[", "    # double[", 1, "no kernel was launched"),
        ("tl.arange", "tl.arrange", 2, "mine.py:9: AttributeError"),
        ("dev.empty", "dev.emty", 2, "mine.py:17: AttributeError"),
        ("import tapein\n", "import tapein(\n", 2, "mine.py:3: SyntaxError"),
        ("@tapein.bench\n", "", 2, "no benches"),
    ],
)
def test_faults_in_a_users_file_name_their_line(old, new, status, message, bench_file, tapein_command):
    outcome = tapein_command("run", bench_file(old, new), "-p", "n=3000", "--verify-data")
    assert outcome.status == status
    assert message in outcome.out + outcome.err


def test_no_sanitize_turns_the_bounds_check_off(bench_file, tapein_command):
    path = bench_file("tl.load(x + i, mask=i < n)", "tl.load(x + i)")
    assert (
        tapein_command("run", f"{path}:doubling", "-p", "n=3000", "--verify-data", "--no-sanitize").status
        == 0
    )


def test_what_a_bench_prints_stays_out_of_the_json(bench_file, tapein_command):
    outcome = tapein_command("run", bench_file("    dev.expect", "    print(y)\n    dev.expect"), "--json")
    assert json.loads(outcome.out)["ok"] and "N/A (placeholder)" in outcome.err


def test_a_printed_chip_can_be_edited_and_run(tmp_path, tapein_command):
    (tmp_path / "mine.toml").write_text(
        tapein_command("chips", "npu16").out.replace("count = 16", "count = 5")
    )
    assert (
        json.loads(tapein_command("run", *SMALL, "--chip", tmp_path / "mine.toml", "--json").out)["chip"][
            "pe"
        ]["count"]
        == 5
    )


def test_list_and_chips_name_what_is_shipped(tapein_command):
    assert {"add", "gemm", "softmax", "attention", "embedding"} <= {
        bench["name"] for bench in json.loads(tapein_command("list", "--json").out)["benches"]
    }
    assert all(name in tapein_command("chips").out for name in ("npu16", "edge", "h100"))


def test_long_work_shows_progress_on_standard_error(tapein_command, monkeypatch):
    monkeypatch.setattr("tapein.cli.output._QUIET_S", 0)
    outcome = tapein_command("run", *SMALL, "--json", "--verify-data")
    assert "%" in outcome.err and json.loads(outcome.out)["ok"]


def test_help_imports_nothing_heavy():
    probe = "import sys, tapein.cli.main; print(sorted({'numpy', 'pydantic', 'networkx', 'rich'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout == "[]\n"
