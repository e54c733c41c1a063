"""A closed pipe, a full disk, a read-only folder and Ctrl-C leave no half-written file and no traceback."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices and limits")
TAPEIN = [sys.executable, "-m", "tapein"]


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*TAPEIN, "chips", "h100"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141 and done.stderr == ""


def test_a_full_disk_under_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*TAPEIN, "chips", "h100"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "error: output: No space left on device.\n")


def test_a_disk_that_fills_up_leaves_the_old_file(tmp_path):
    def allow_only_small_files():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    (tmp_path / "run.tape").write_text("old")
    command = [sys.executable, "-B", "-m", "tapein", "run", "add", "-p", "n=10000", "--save-log", "run.tape"]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=allow_only_small_files
    )
    assert done.returncode == 2 and "cannot write run.tape" in done.stderr and "Traceback" not in done.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run.tape", "old")]


def test_a_read_only_folder_is_refused_before_the_work(tmp_path, tapein_command, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # root may write anywhere
    outcome = tapein_command("run", "no_such_bench", "--save-log", tmp_path / "run.tape")
    assert outcome.status == 2 and "read-only" in outcome.err


def test_ctrl_c_ends_a_run_with_status_130(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import tapein\n"
        "@tapein.bench\n"
        "def slow(dev):\n"
        "    print('started', flush=True)\n"
        "    tapein.run('gemm', m=16384, n=16384, k=16384, block_m=128, block_n=128, block_k=64)\n"
    )
    command = [*TAPEIN, "run", "slow.py", "--save-log", "run.tape"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    assert [path.name for path in tmp_path.iterdir()] == ["slow.py"]


def test_a_sweep_on_a_full_disk_keeps_whole_rows_and_resumes(tmp_path, tapein_command, monkeypatch):
    import resource

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # the limit would leave it cut short
    out, before = tmp_path / "out.csv", resource.getrlimit(resource.RLIMIT_FSIZE)
    arguments = "sweep", "add", "--vary", "n=1:8", "-j", 0, "--out", out
    for room, full_file in ((200, "out.csv.sweep"), (600, "out.csv")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            outcome = tapein_command(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert outcome.status == 2 and f"{full_file}: File too large" in outcome.err
        assert out.read_text().endswith("\n")
    assert "from an earlier run" in tapein_command(*arguments).out and out.read_text().count("\n") == 1 + 8
