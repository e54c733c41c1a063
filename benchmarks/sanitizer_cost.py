"""What the sanitizer adds to a verified run, and how that grows with the log."""

from functools import partial

from measuring import Row, best_of, print_rows, seconds

import tapein

JOBS = {
    "gemm": {"m": 2048, "n": 2048, "k": 2048, "dtype": "f16"},
    "attention": {"heads": 8, "seq_q": 1000, "head_dim": 64, "causal": True},
    "softmax": {"rows": 4096, "cols": 1000},
    "conv2d": {},
    "allreduce": {"devices": 8, "nbytes": 1 << 22},
}


def run_s(bench: str, sanitize: bool, verify_data: bool = True, **parameters: object) -> float:
    return seconds(
        lambda: tapein.run(bench, verify_data=verify_data, sanitize=sanitize, **parameters).to_dict()
    )


def analysis_s(rows: int) -> float:
    """The checks that need no data, alone, on a GEMM with a tile for every 64 x 64 outputs."""
    from sim_engine.sanitizer.sanitizer import Sanitizer

    blocks = {"block_m": 64, "block_n": 64, "block_k": 64}
    log = tapein.run("gemm", sanitize=False, m=rows, n=4096, k=256, **blocks).engine.op_log
    return seconds(Sanitizer(log).findings)


if __name__ == "__main__":
    rows = []
    for bench, parameters in JOBS.items():
        on, off = best_of(5, *(partial(run_s, bench, flag, **parameters) for flag in (True, False)))
        rows.append(
            Row(f"{bench}, verified, with to without", on / off, 1.5, "x", f"{on:.3f} s, {off:.3f} s")
        )
    small, large = best_of(3, partial(analysis_s, 2048), partial(analysis_s, 20480))
    rows.append(Row("Ten times the log", large / small, 12, "x", f"{large:.3f} s, {small:.3f} s"))
    print_rows(rows)
