"""How good the default mappings are, and whether more hardware is ever slower.

Usage: python benchmarks/mapping.py [search] [roofline] [more] [formats] [point]
"""

import contextlib
import itertools
import random
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from measuring import Row, best_of, print_rows, seconds, simpy_floor_s

import tapein
from tapein.reports.scaling import scaling_rows

PE_COUNTS = (4, 8, 16, 32, 64, 128, 256)
STEPS = {
    "pe.count": (4, 6, 8, 12, 16, 17, 19, 24, 32, 48, 64, 128, 256),
    "pe.tcm_kib": (128, 256, 512, 1024, 3072, 8192, 16384),
    "hbm.stacks": (1, 2, 3, 4, 6, 8, 12, 16),
    "noc.link_bytes_per_cycle": (32, 64, 128, 256, 512),
    "matrix.rows": (16, 32, 64, 128),
    "matrix.cols": (16, 32, 64, 128),
}
Job = tuple[str, dict[str, Any]]


def random_job(rng: random.Random) -> Job:
    def size(low: float, high: float) -> int:
        return int(2 ** rng.uniform(low, high))

    bench = rng.choice(["gemm", "gemm", "conv2d", "attention"])
    if bench == "gemm":
        return bench, {"m": size(0, 11), "n": size(7, 12), "k": size(7, 12)}
    if bench == "conv2d":
        side = rng.choice([7, 14, 28, 56])
        channels = dict.fromkeys(("channels", "out_channels"), 3584 // side)
        return bench, {"batch": rng.choice([1, 4]), "height": side, "width": side, **channels}
    queries = rng.choice([1, 128, 512, 1024])
    sizes = {"heads": rng.choice([8, 32]), "seq_q": queries, "seq_kv": 1024, "head_dim": 128}
    return bench, sizes


def run(job: Job, overrides: dict[str, Any], **options: Any) -> tapein.BenchResult:
    return tapein.run(job[0], overrides=overrides, sanitize=False, **job[1], **options)


def time_ns(job: Job, overrides: dict[str, Any], **options: Any) -> float:
    return run(job, overrides, **options).time_ns


def search() -> Iterator[Row]:
    rng, ratios = random.Random(0), []
    for pes, _ in itertools.product(PE_COUNTS, range(8)):
        job, chip = random_job(rng), {"pe.count": pes, "hbm.stacks": rng.choice([2, 4, 8])}
        rivals = [time_ns(job, chip, tune=True)]
        if job[0] == "gemm":
            with contextlib.suppress(tapein.DoesNotFitError):
                rivals.append(time_ns(("multicast_gemm", job[1]), chip))
        ratios.append((time_ns(job, chip) / min(rivals), f"{job} on {chip}"))
    worst, where = max(ratios)
    yield Row("Default to the best of tuning and multicast, worst", worst, 1.1, "x", where)
    yield Row("The same, mean", statistics.mean(x for x, _ in ratios), 1.05, "x", f"{len(ratios)} cases")


def roofline() -> Iterator[Row]:
    for pes in PE_COUNTS:
        chip = {"pe.count": pes, "hbm.stacks": max(pes // 16, 4)}
        result = tapein.run("gemm", overrides=chip, sanitize=False, m=8192, n=8192, k=4096)
        share = result.statistics.roofline_share
        yield Row(f"A large GEMM to its roofline, {pes} PEs", 1 / share, 1 / 0.85, "x", f"{share:.0%}")


def more() -> Iterator[Row]:
    rng, ratios = random.Random(0), []
    for _ in range(120):
        job, key = random_job(rng), rng.choice(list(STEPS))
        chip = {name: rng.choice(values[1:-2]) for name, values in STEPS.items()}
        at = rng.randrange(len(STEPS[key]) - 1)
        less, larger = (run(job, chip | {key: x}) for x in STEPS[key][at : at + 2])
        why = "".join(f"\n      {label}: {text}" for label, text in scaling_rows(larger))
        ratios.append(
            (larger.time_ns / less.time_ns, f"{key} {STEPS[key][at : at + 2]}: {job} on {chip}{why}")
        )
    slower = sorted((x for x in ratios if x[0] > 1.03), reverse=True)
    for ratio, where in slower:
        print(f"{ratio:.3f} {where}")
    yield Row(
        "One step more of a resource, worst",
        max(ratios)[0],
        1.03,
        "x",
        f"{len(slower)} of {len(ratios)} are over",
    )


def formats() -> Iterator[Row]:
    for chip in ("npu16", "h100"):
        bf16, fp8, int4 = (
            tapein.model("llama3-8b", chip, prompt_tokens=128, new_tokens=2, weights=x).tpot_ms
            for x in (None, "fp8", "int4")
        )
        yield Row(f"Decode on {chip}, fp8 to bf16", fp8 / bf16, 1 / 1.4, "x", f"{fp8:.2f} ms, {bf16:.2f} ms")
        yield Row(f"Decode on {chip}, int4 to fp8", int4 / fp8, 1 / 1.15, "x", f"{int4:.2f} ms")


def point() -> Iterator[Row]:
    sizes = itertools.count(24)  # a sweep's every point is a new chip, so nothing is remembered

    def model() -> None:
        tapein.model("llama3-8b", overrides={"pe.count": next(sizes)}, prompt_tokens=2048, new_tokens=128)

    ours, floor = best_of(3, partial(seconds, model), simpy_floor_s)
    yield Row("A point of a Llama 3 8B sweep, to the floor", ours / floor, 30, "x", f"{ours:.2f} s")


MEASURES = {x.__name__: x for x in (search, roofline, more, formats, point)}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASURES:
        print_rows(list(MEASURES[name]()))
        print(flush=True)
