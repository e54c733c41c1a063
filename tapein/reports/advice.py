"""The verdict's `next` row: what to try, from whether the run is right and from what bounds it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sim_engine.profiling.statistics import Statistics

    from ..results.result import BenchResult

_NEAR_ROOFLINE = 0.75
"""From this share on, no change to a kernel's tiles can gain more than a third."""
_NO_REREADING = 1.2
"""A memory that is busy for less than this many times the roofline moves little that it need not."""
_SET_BY_TILES = ("matrix", "hbm", "sram", "cache", "noc", "dma", "latency", "occupancy")
_LINES = "--profile shows the lines"
_CHIP = "--what-if ranks changes to the chip"
_BY_BOUND = {
    "vector": f"do less elementwise work; {_LINES} that cost the most",
    "dma": f"move longer runs of consecutive bytes; {_LINES} that wait",
    "noc": f"use larger blocks, so that fewer bytes cross the NoC; {_CHIP}",
    "link": f"send fewer bytes between chips, or overlap them with compute; {_CHIP}",
    "host": "keep tensors on the chip, or copy them on a stream of their own",
    "atomics": "combine values within each program before the atomic, or spread it over more cells",
    "latency": "raise num_stages or the block size; --profile shows what limits prefetching",
    "launch": "fuse kernels, or give each launch more work",
    "occupancy": "use smaller blocks or a larger problem, so that every PE has work",
    "room": "launch the small kernel first, or leave it room with programs_per_pe",
    "semaphore": "signal earlier or wait less often; --trace shows who waits for whom",
    "turns": "hold the lock or counter for less work, or use several",
}


def next_step(result: "BenchResult") -> str:
    """A wrong answer comes before a slow one."""
    failed = [check for check in result.checks if not check.passed]
    if any(finding.severity == "error" for finding in result.findings):
        return "fix the errors below first"
    if any(check.cause == "rounding" for check in failed):
        return "--explain-error ranks the lines by the rounding error that they add"
    if failed:
        return "--debug-program I shows one program's values to print() and breakpoint()"
    statistics, about = result.statistics, result.about
    is_near = statistics.roofline_share >= _NEAR_ROOFLINE
    # Advice on blocks and stages is of no use where the kernels are PyTorch's or the library's.
    if statistics.bound in (*_SET_BY_TILES, "launch", "vector") and not (
        is_near and statistics.bound == "matrix"
    ):
        if 2 * sum(x.time_ns for x in result.launches if x.is_torch_op) > result.time_ns:
            if any(x.is_compiled for x in result.launches):
                return (
                    f"torch.compile has fused what it can, so try a narrower dtype or a larger batch; {_CHIP}"
                )
            return f"PyTorch's own ops take most of the time, so try torch.compile; {_LINES} that call them"
        can_tune = (
            about.get("bench") and about.get("precision", {}).get("steps") and about.get("tuning") is None
        )
        if can_tune and statistics.bound in _SET_BY_TILES and not is_near:
            return f"--tune searches for better tiles; {_CHIP}"
    return _for_speed(statistics, is_near)


def _for_speed(statistics: "Statistics", is_near: bool) -> str:
    bound = statistics.bound
    if bound == "matrix":
        if is_near:
            return f"it is near the roofline, so try a narrower dtype; {_CHIP}"
        return "use blocks that fill the matrix unit's arrays; --waste finds padding"
    if bound in ("hbm", "sram"):
        if is_near:
            return f"it is near the roofline, so fuse kernels or narrow the dtype; {_CHIP}"
        if statistics.note:
            return f"{_LINES} that wait for memory"
        if statistics.busy_ns.get(bound, 0) < _NO_REREADING * statistics.roofline_ns:
            return f"it moves little more than it must, so {_BY_BOUND['launch']}"
        return f"reuse more of each load, as with larger blocks; {_LINES} that move the most"
    return _BY_BOUND.get(bound, f"{_LINES} that wait; {_CHIP}")
