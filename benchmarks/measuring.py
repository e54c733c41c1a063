"""What the benchmarks share: the SimPy floor, the best of several runs, and the table of ratios."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REFERENCE_JOB = {
    "m": 4096,
    "n": 4096,
    "k": 4096,
    "dtype": "f16",
    "block_m": 128,
    "block_n": 128,
    "block_k": 64,
}
REFERENCE_OPS = 199_680


@dataclass(frozen=True)
class Row:
    measure: str
    value: float
    most: float  # the target
    unit: str
    detail: str


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def best_of(repeats: int, *measures: Callable[[], float]) -> list[float]:
    """The least of each measure. They take turns, so a slow spell of the host hits them all."""
    return [min(times) for times in zip(*([measure() for measure in measures] for _ in range(repeats)))]


_FLOOR = f"""
import time, simpy

def ticks(env):
    for _ in range({REFERENCE_OPS}):
        yield env.timeout(1)

def once():
    env = simpy.Environment()
    env.process(ticks(env))
    began = time.perf_counter()
    env.run()
    return time.perf_counter() - began

print(min(once() for _ in range(5)))
"""


def simpy_floor_s() -> float:
    """One bare SimPy timeout for each op of the reference job: the best of five, in a process of its own."""
    return float(subprocess.run([sys.executable, "-c", _FLOOR], check=True, capture_output=True).stdout)


_CHILD = """
import json, resource, sys, time
from tapein import run

def peak_bytes():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts at the parent's peak.
    return 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])

arguments = json.loads(sys.argv[1])
run("add", n=1) if arguments.pop("warm") else None
before = peak_bytes()
began = time.perf_counter()
result = run(**arguments).to_dict()
result["wall_s"] = time.perf_counter() - began
print(json.dumps(result | {"peak_bytes": peak_bytes(), "grown_bytes": peak_bytes() - before}))
"""


def run_fresh(bench: str, warm: bool = False, **arguments: Any) -> dict[str, Any]:
    """`tapein.run` in a new process: its JSON result, with `wall_s`, `peak_bytes` and `grown_bytes`."""
    command = [sys.executable, "-c", _CHILD, json.dumps({"bench": bench, "warm": warm, **arguments})]
    return dict(json.loads(subprocess.run(command, check=True, capture_output=True).stdout))


def print_rows(rows: list[Row]) -> None:
    from tapein.reports.tables import format_table

    cells = [
        (
            x.measure,
            f"{x.value:.3g}{x.unit}",
            f"{x.most:g}{x.unit}",
            "met" if x.value <= x.most else "MISSED",
            x.detail,
        )
        for x in rows
    ]
    print(format_table(["measure", "measured", "at most", "", "detail"], cells))
