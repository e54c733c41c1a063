"""The share of the roofline that large cases of the library reach on each preset, with their default tiles.

Usage: python benchmarks/roofline.py [BENCH]... [CHIP]... [f32|f16|bf16]

A case below its target is put down to the chip if some part of it is at least SATURATED busy and the
verdict names that part. HBM does not count as such a part, since its own speed is the roofline.
Any other case below its target is a miss, and makes the exit status 1.
"""

import sys
from typing import Any, NamedTuple

import tapein
from tapein.reports.tables import format_table

CHIPS = ("npu16", "edge", "a100", "h100", "h200", "tpu-v4", "wormhole")
DTYPES = ("bf16", "f16", "f32")
SATURATED = 0.85


class Case(NamedTuple):
    bench: str
    size: str
    parameters: dict[str, Any]
    target: float = 0.75


ELEMENTS, ROWS = {"n": 1 << 26}, {"rows": 16384, "cols": 4096}
CASES = [
    Case("gemm", "8192^3", {"m": 8192, "n": 8192, "k": 8192}, 0.85),
    Case("attention", "16 x 8192 x 128", {"heads": 16, "seq_q": 8192, "head_dim": 128, "causal": True}, 0.6),
    *(Case(bench, "2^26", ELEMENTS) for bench in ("add", "relu", "gelu", "silu_mul")),
    *(Case(bench, "16384 x 4096", ROWS) for bench in ("softmax", "layernorm", "rmsnorm")),
    Case("cross_entropy", "4096 x 32000", {"rows": 4096, "cols": 32000}),
    Case("rope", "128 x 4096 x 128", {"batch": 4, "seq": 4096}),
    Case("embedding", "16384 x 4096", {"tokens": 16384, "dim": 4096}),
    Case(
        "depthwise_conv2d",
        "3x3, 128 x 192 x 28^2",
        {"batch": 128, "channels": 192, "height": 28, "width": 28},
    ),
    Case("depthwise_conv2d", "3x3, 128 x 144 x 56^2", {"batch": 128}),
    Case("pool2d", "3x3 by 2, 128 x 64 x 112^2", {"batch": 128}),
    Case("repeat_channels", "64 x 64 x 56^2", {"batch": 64}),
]


def measure(case: Case, chip: str, dtype: str) -> str:
    statistics = tapein.run(case.bench, chip, sanitize=False, dtype=dtype, **case.parameters).statistics
    share, bound = statistics.roofline_share, statistics.bound
    if share >= case.target:
        return f"{share:.0%} {bound}"
    cell = f"{min(share, case.target - 0.01):.0%} {bound}"  # never rounded up to the target
    busy = statistics.utilization.get(bound, 0.0)
    return f"{cell} ({busy:.0%} busy)" if bound != "hbm" and busy >= SATURATED else f"{cell} MISSED"


def main(words: list[str]) -> int:
    known = [*dict.fromkeys(case.bench for case in CASES), *CHIPS, *DTYPES]
    if unknown := [word for word in words if word not in known]:
        print(f"unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.", file=sys.stderr)
        return 2
    cases = [case for case in CASES if case.bench in words] or CASES
    chips = [chip for chip in CHIPS if chip in words] or CHIPS
    dtype = next((word for word in words if word in DTYPES), DTYPES[0])
    rows = [
        [case.bench, case.size, f"{case.target:.0%}", *(measure(case, chip, dtype) for chip in chips)]
        for case in cases
    ]
    print(format_table(["bench", dtype, "target", *chips], rows))
    return int(any("MISSED" in cell for row in rows for cell in row))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
