"""A user's bench for the tests of sweeps. It imports a neighbour, and can fail, stall or die on request."""

import csv
import os
import signal
import subprocess
import sys
import time

BENCH = """
import os, pathlib, time
import tapein
import tapein.language as tl
from sweep_neighbour import BLOCK

@tapein.jit
def double(x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i))

@tapein.bench
def mine(dev, n: int = 4, word: str = "", notes: str = "", stall_at: int = 0, die_at: int = 0):
    if notes:
        folder = pathlib.Path(notes)
        (folder / f"began-{n}-{os.getpid()}").touch()
        deadline = time.monotonic() + 120
        while n == stall_at and not (folder / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    if n == die_at:
        os._exit(9)
    if word == "raise":
        raise RuntimeError("no\\ngood")
    x, y = dev.random((n * BLOCK,)), dev.empty((n * BLOCK,))
    double[(n,)](x, y, BLOCK=BLOCK)
    dev.expect(y, lambda: (3 if word == "wrong" else 2) * x.data)
"""


def write_bench(folder, block=1024):
    (folder / "sweep_neighbour.py").write_text(f"BLOCK = {block}\n")
    (folder / "mine.py").write_text(BENCH)
    return folder / "mine.py"


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def start_sweep(*args, cwd):
    """In a process group of its own, as under a terminal."""
    command = [sys.executable, "-m", "tapein", "sweep", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit "ignore"
    try:
        return subprocess.Popen(command, cwd=cwd, start_new_session=True, **pipes)
    finally:
        signal.signal(signal.SIGINT, before)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


def workers_at(notes, n):
    """The process ids that began the point `n`."""
    return [int(name.rpartition("-")[2]) for name in os.listdir(notes) if name.startswith(f"began-{n}-")]
