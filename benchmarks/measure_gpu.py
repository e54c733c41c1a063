"""Times PyTorch's kernels on a real GPU, as a table that `tapein validate` reads. Needs torch and CUDA, and not tapein.

Usage: python benchmarks/measure_gpu.py CHIP OUT.csv [--gemv] [--kernels FILE]

The shapes are drawn from a fixed seed, so every chip gets the same rows. The timer is `graph` of docs/accuracy.md.
"""

import argparse
import csv
import math
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

Row = dict[str, Any]
Call = Callable[[], torch.Tensor]
Draw = Callable[[random.Random], tuple[Row, float, float]]  # a row, its flops and its bytes

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
OPERAND_SETS, REPLAYS, READINGS = 6, 10, 9
FLOPS_PER_US, BYTES_PER_US = 800e6, 3e6  # roughly an H100's; they only spread the shapes over sizes
SHORTEST_US, LONGEST_US = 1, 150
WIDTHS = (512, 768, 1024, 1536, 2048, 3072, 4096, 5120, 6144, 8192, 11008, 14336)
LLAMA3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # n and k of a layer's four products
INT4_GROUP = 128


def draw_gemm(rng: random.Random, heights: tuple[int, ...]) -> tuple[Row, float, float]:
    m, n, k = rng.choice(heights), rng.choice(WIDTHS), rng.choice(WIDTHS)
    return {"bench": "gemm", "m": m, "n": n, "k": k}, 2 * m * n * k, 2 * (m * k + n * k + m * n)


def draw_attention(rng: random.Random, phase: str) -> tuple[Row, float, float]:
    heads, head_dim = rng.choice((8, 16, 32, 64)), rng.choice((64, 128))
    kv_heads, seq_kv = heads // rng.choice((1, 4, 8)), rng.choice((256, 512, 1024, 2048, 4096, 8192))
    if phase == "prefill":
        batch, seq_q, causal = rng.choice((1, 2, 4, 8)), seq_kv, rng.choice((0, 1))
    else:
        batch, seq_q, causal = rng.choice((1, 4, 16, 32, 64)), 1, 0
    row = {"bench": "attention", "phase": phase, "batch": batch, "heads": heads, "kv_heads": kv_heads}
    row |= {"head_dim": head_dim, "seq_q": seq_q, "seq_kv": seq_kv, "causal": causal}
    flops = 4 * batch * heads * seq_q * seq_kv * head_dim / (1 + causal)
    return row, flops, 4 * batch * head_dim * (heads * seq_q + kv_heads * seq_kv)


def draw_conv2d(rng: random.Random) -> tuple[Row, float, float]:
    """Layers like a ResNet's, whose images shrink as their channels grow."""
    side, base = rng.choice(((112, 32), (56, 64), (28, 128), (14, 256), (7, 512)))
    channels, filters = base * rng.choice((1, 2, 4)), base * rng.choice((1, 2, 4))
    batch, kernel, stride = rng.choice((1, 4, 8, 16, 32, 64)), rng.choice((1, 3, 3)), rng.choice((1, 1, 2))
    row = {"bench": "conv2d", "batch": batch, "channels": channels, "height": side, "width": side}
    row |= {"out_channels": filters, "kernel": kernel, "stride": stride}
    pixels, weights = batch * math.ceil(side / stride) ** 2, filters * channels * kernel**2
    return row, 2 * pixels * weights, 2 * (batch * side**2 * channels + weights + pixels * filters)


def draw_rows(rng: random.Random, bench: str) -> tuple[Row, float, float]:
    rows, cols, dtype = 2 ** rng.randint(6, 15), rng.choice(WIDTHS), rng.choice(list(DTYPES))
    row = {"bench": bench, "dtype": dtype, "rows": rows, "cols": cols}
    return row, 0, 2 * rows * cols * DTYPES[dtype].itemsize


def draw_vector(rng: random.Random, bench: str) -> tuple[Row, float, float]:
    n, dtype = rng.choice((2, 3)) << rng.randint(16, 26), rng.choice(list(DTYPES))
    row = {"bench": bench, "dtype": dtype, "n": n}
    return row, 0, (3 if bench == "add" else 2) * n * DTYPES[dtype].itemsize


DRAWS: tuple[tuple[Draw, int], ...] = (
    (partial(draw_gemm, heights=(1,)), 3),
    (partial(draw_gemm, heights=(2, 4, 8, 16, 32, 64)), 6),
    (partial(draw_gemm, heights=(128, 256, 384, 512, 1024, 2048, 4096)), 11),
    (partial(draw_attention, phase="prefill"), 10),
    (partial(draw_attention, phase="decode"), 10),
    (draw_conv2d, 18),
    (partial(draw_rows, bench="softmax"), 7),
    (partial(draw_rows, bench="layernorm"), 7),
    (partial(draw_vector, bench="add"), 4),
    (partial(draw_vector, bench="gelu"), 4),
)


def shapes() -> Iterator[Row]:
    """Of many draws, those whose rooflines are nearest to even steps of log time."""
    rng = random.Random(0)
    for draw, count in DRAWS:
        drawn = [draw(rng) for _ in range(200)]
        for step in range(count):
            aim_us = SHORTEST_US * (LONGEST_US / SHORTEST_US) ** ((step + 0.5) / count)
            misses = [abs(math.log(max(f / FLOPS_PER_US, b / BYTES_PER_US) / aim_us)) for _, f, b in drawn]
            row = drawn[misses.index(min(misses))][0]
            drawn = [x for x in drawn if x[0] != row]
            yield {"bench": row["bench"], "dtype": "bf16"} | row


def gemv_shapes() -> Iterator[Row]:
    for n, k in LLAMA3_8B:
        for weights in ("bf16", "fp8", "int4"):
            yield {"bench": "gemm", "dtype": "bf16", "weights": weights, "m": 1, "n": n, "k": k}


def call_of(row: Row) -> Call:
    """The row's op, on a fresh set of random operands."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=DTYPES[row["dtype"]], device=DEVICE)

    match row["bench"]:
        case "gemm":
            return product_of(
                normal(row["m"], row["k"]), normal(row["n"], row["k"]), row.get("weights", "bf16")
            )
        case "attention":
            q = normal(row["batch"], row["heads"], row["seq_q"], row["head_dim"])
            k, v = (normal(row["batch"], row["kv_heads"], row["seq_kv"], row["head_dim"]) for _ in range(2))
            options = {"is_causal": bool(row["causal"]), "enable_gqa": row["heads"] != row["kv_heads"]}
            return partial(functional.scaled_dot_product_attention, q, k, v, **options)
        case "conv2d":
            x = normal(row["batch"], row["channels"], row["height"], row["width"])
            weight = normal(row["out_channels"], row["channels"], row["kernel"], row["kernel"])
            x, weight = (t.to(memory_format=torch.channels_last) for t in (x, weight))
            return partial(functional.conv2d, x, weight, stride=row["stride"], padding=row["kernel"] // 2)
        case "softmax":
            return partial(torch.softmax, normal(row["rows"], row["cols"]), -1)
        case "layernorm":
            cols = row["cols"]
            return partial(
                functional.layer_norm, normal(row["rows"], cols), (cols,), normal(cols), normal(cols)
            )
        case "add":
            return partial(torch.add, normal(row["n"]), normal(row["n"]))
        case "gelu":
            return partial(functional.gelu, normal(row["n"]))
    raise ValueError(f"no op for the bench {row['bench']}")


def product_of(x: torch.Tensor, weight: torch.Tensor, weights: str) -> Call:
    """A linear layer. In fp8, x is quantised beforehand, which is not timed."""
    n, k = weight.shape
    if weights == "fp8":
        one, (x, weight) = torch.ones((), device=DEVICE), (t.to(torch.float8_e4m3fn) for t in (x, weight))
        return partial(torch._scaled_mm, x, weight.T, one, one, out_dtype=torch.bfloat16)
    if weights == "int4":
        pairs = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=DEVICE)
        packed = torch._convert_weight_to_int4pack(pairs, 8)
        scales_and_zeros = torch.randn(k // INT4_GROUP, n, 2, dtype=x.dtype, device=DEVICE)
        return partial(torch._weight_int4pack_mm, x, packed, INT4_GROUP, scales_and_zeros)
    return partial(functional.linear, x, weight)


def readings_us(calls: list[Call]) -> list[float]:
    """The time of one call, when all of them run back to back in one CUDA graph."""
    for call in calls:  # the libraries choose their kernels here
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]  # held, so that each call has its own
    readings = []
    for _ in range(READINGS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the host queues the rest
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        torch.cuda.synchronize()
        readings.append(start.elapsed_time(end) * 1e3 / (REPLAYS * len(outputs)))
    return readings


def kernels_of(call: Call) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [f"{x.device_time:.1f} us {x.name[:200]}" for x in profile.events() if x.device_time]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chip", help="the preset of this GPU, for the table's chip column")
    parser.add_argument("out", type=Path)
    parser.add_argument("--gemv", action="store_true", help="time Llama 3 8B's products at batch 1 instead")
    parser.add_argument("--kernels", type=Path, help="also list there the kernels that each row launches")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    rows, table = list(gemv_shapes() if options.gemv else shapes()), []
    for row in rows:
        readings = readings_us([call_of(row) for _ in range(OPERAND_SETS)])
        median = statistics.median(readings)
        print(*row.values(), f"{median:.2f} us, from {min(readings):.2f} to {max(readings):.2f}", flush=True)
        labels = {"chip": options.chip, "provider": "torch", "timer": "graph"}
        table.append(labels | {"latency_us": f"{median:.3f}"} | row)
    with options.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: 0 for row in table for name in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
    if options.kernels:  # after all the timing, since the profiler slows later launches
        lines = ["\n    ".join([str(row), *kernels_of(call_of(row))]) for row in rows]
        options.kernels.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
