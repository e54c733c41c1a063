"""`tapein validate` and `tapein calibrate`, on tables whose right answers are known."""

import json

import pytest

import tapein

SIZES = [1 << shift for shift in range(10, 22)]


def stream_ns(total_bytes, overrides=None):
    return tapein.run("stream", "edge", overrides=overrides, total_bytes=total_bytes).time_ns


def write_table(path, rows):
    path.write_text("bench,total_bytes,time_ns\n" + "".join(f"stream,{size},{time}\n" for size, time in rows))
    return path


@pytest.fixture
def off_by_10_and_50(tmp_path):
    return write_table(tmp_path / "t.csv", [(1024, stream_ns(1024) / 1.1), (4096, stream_ns(4096) / 0.5)])


@pytest.mark.parametrize("jobs", [1, 2])
def test_errors_are_those_of_the_benches_that_users_call(tapein_command, off_by_10_and_50, jobs):
    outcome = tapein_command("validate", off_by_10_and_50, "--chip", "edge", "--json", "--jobs", jobs)
    document = json.loads(outcome.out)
    assert [row["error_pct"] for row in document["rows"]] == pytest.approx([10, -50])
    (group,) = document["groups"]
    assert [group[key] for key in ("mean_pct", "p90_pct", "bias_pct")] == pytest.approx([30, 46, -20])
    assert document["rows"][0]["roofline_ns"] == pytest.approx(1024 / 51.2)


@pytest.mark.parametrize(("limit", "status"), [(31, 0), (29, 1)])
def test_max_error_sets_the_exit_status(tapein_command, off_by_10_and_50, limit, status):
    outcome = tapein_command(
        "validate", off_by_10_and_50, "--chip", "edge", "--max-error", limit, "--worst", 1
    )
    assert outcome.status == status
    assert "t.csv:3" in outcome.out and "t.csv:2" not in outcome.out


def test_a_plot_is_written(tapein_command, off_by_10_and_50, tmp_path):
    pytest.importorskip("matplotlib")
    assert (
        tapein_command("validate", off_by_10_and_50, "--chip", "edge", "--plot", tmp_path / "p.png").status
        == 0
    )
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_table_can_name_a_bench_in_a_file_beside_it(tapein_command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import tapein\nfrom tapein_kernels.benches.stream import stream\n"
        "@tapein.bench\ndef twice(dev, size: int = 1):\n    print('hello')\n    stream(dev, total_bytes=2 * size)\n"
    )
    (tmp_path / "t.csv").write_text(f"chip,bench,size,time_ns\nedge,mine.py,512,{stream_ns(1024)}\n")
    assert (
        json.loads(tapein_command("validate", tmp_path / "t.csv", "--json").out)["overall"]["mean_pct"] == 0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gem"], "Did you mean 'gemm'"),
        (["gemm", "--plot", "p.txt"], "end its name with"),
        (["gemm", "--where", "chip=B200"], "leaves no rows"),
        (["gemm", "--sample", 0], "1 or more"),
        (["gemm", "--jobs", -1], "between 1 and"),
        (["hbm2", "--sample", 1, "--set", "hbm.capacity_gib=1e-6"], "hbm2.csv:"),
    ],
)
def test_bad_input_is_refused(tapein_command, arguments, message):
    outcome = tapein_command("validate", *arguments)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


@pytest.fixture
def calibrate(tapein_command, tmp_path):
    pytest.importorskip("scipy")

    def run(rows, keys, *more):
        table = write_table(tmp_path / "t.csv", rows)
        return tapein_command(
            "calibrate", table, "--chip", "edge", "--fit", keys, "-o", tmp_path / "c.toml", *more
        )

    return run


def test_calibrating_finds_planted_values_and_marks_them(calibrate, tmp_path):
    planted = {"launch_overhead_ns": 4000, "hbm.sustained": 0.6}
    rows = [(size, stream_ns(size, planted)) for size in SIZES]
    document = json.loads(calibrate(rows, "launch_overhead_ns,hbm.sustained,matrix.rate_8bit", "--json").out)
    chip = tapein.load_chip(tmp_path / "c.toml")
    assert {key: chip.value_of(key) for key in planted} == pytest.approx(planted, rel=0.01)
    assert set(chip.fitted) == set(planted) and document["idle_keys"] == ["matrix.rate_8bit"]
    held_out = document["held_out"]
    assert (
        held_out["after"]["rows"] == 3
        and held_out["after"]["mean_pct"] < 1 < 30 < held_out["before"]["mean_pct"]
    )


def test_held_out_rows_do_not_steer_the_fit(calibrate, tmp_path):
    rows = [(1024, 3000), (1024, 3000), (1 << 16, 3001), (1024, 3002)]
    document = json.loads(calibrate(rows, "launch_overhead_ns", "--json").out)
    assert document["fitted"]["after"]["mean_pct"] < 0.2 and document["held_out"]["after"]["mean_pct"] > 30


def test_a_share_stops_at_its_limit(calibrate, tmp_path):
    rows = [(size, stream_ns(size) / 2) for size in SIZES[-4:]]
    assert calibrate(rows, "hbm.sustained", "--set", "hbm.sustained=0.5").status == 0
    assert tapein.load_chip(tmp_path / "c.toml").hbm.sustained == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("hbm.latncy_ns", "Did you mean 'hbm.latency_ns'"),
        ("pe.count", "not counts or choices"),
        ("pe.retire_cycles", "--set pe.retire_cycles=VALUE"),
        ("clock_ghz,hbm.latency_ns,hbm.sustained", "too few rows"),
    ],
)
def test_a_fit_that_cannot_work_is_refused(calibrate, tmp_path, keys, message):
    outcome = calibrate([(size, 100) for size in SIZES[:4]], keys)
    assert outcome.status == 2 and message in outcome.err and not (tmp_path / "c.toml").exists()
