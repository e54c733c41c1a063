"""What a trace, a report and a profile cost, as multiples of Phase 1, and what workers save of what-if."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from measuring import REFERENCE_JOB, Row, print_rows, seconds

import tapein
from tapein_kernels import relu


def many_launches(dev: tapein.Device) -> None:
    x = dev.random((20_000,))
    for _ in range(1000):
        dev.free(relu(x))


JOBS: dict[str, Callable[[], Any]] = {
    "reference GEMM": partial(tapein.run, "gemm", **REFERENCE_JOB),
    "reference GEMM on h100": partial(tapein.run, "gemm", "h100", **REFERENCE_JOB),
    "causal attention": partial(tapein.run, "attention", heads=16, seq_q=4096, causal=True),
    "all-reduce on 8 chips": partial(tapein.run, "allreduce", devices=8),
    "1,000 small launches": partial(tapein.run, many_launches),
    "llama3-8b": lambda: tapein.model("llama3-8b").result,
}


def measure(name: str, folder: Path, repeats: int = 3) -> list[Row]:
    """Each round makes a fresh result, since a result remembers its profile."""
    rounds = []
    for _ in range(repeats):
        result = JOBS[name]()
        str(result)  # the verdict is printed with or without a view
        views = (
            partial(result.write_trace, folder / "trace.json.gz"),
            partial(result.write_report, folder / "report.html"),
        )
        rounds.append([result.host["phase1_s"], *map(seconds, views)])
    phase1_s, *views_s = map(min, zip(*rounds))
    files = {"trace": folder / "trace.json.gz", "report": folder / "report.html"}
    return [
        Row(
            f"{name}, {view}",
            spent / phase1_s,
            10,
            "x",
            f"{spent:.2f} s, {phase1_s:.2f} s; {file.stat().st_size / 1e6:.1f} MB",
        )
        for (view, file), spent in zip(files.items(), views_s)
    ]


def what_if() -> Row:
    command = [sys.executable, "-m", "tapein", "model", "llama3-8b", "--what-if"]
    apart, alone = (
        seconds(partial(subprocess.run, [*command, *more], check=True, capture_output=True))
        for more in ([], ["--workers", "0"])
    )
    return Row(
        "llama3-8b, what-if in workers, to one process",
        apart / alone,
        0.7,
        "x",
        f"{apart:.1f} s, {alone:.1f} s",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_rows([row for name in JOBS for row in measure(name, Path(scratch))] + [what_if()])
