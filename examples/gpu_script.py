"""A script as it would be written for a GPU. It knows nothing of tapein.

tapein exec examples/gpu_script.py --rows 512 --chip h100
"""

import argparse

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 512, 2048)], key=["cols"])
@triton.jit
def normalize_rows(x, out, rows, cols, BLOCK: tl.constexpr):
    """One program for each processor, and each takes every so many rows."""
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, cols, BLOCK):
            col = start + tl.arange(0, BLOCK)
            values = tl.load(x + row * cols + col, mask=col < cols, other=0.0)
            squares += values * values
        scale = tl.rsqrt(tl.sum(squares))
        for start in range(0, cols, BLOCK):
            col = start + tl.arange(0, BLOCK)
            values = tl.load(x + row * cols + col, mask=col < cols, other=0.0)
            tl.store(out + row * cols + col, values * scale, mask=col < cols)


def normalize(x):
    assert x.is_cuda and x.is_contiguous()
    out = torch.empty_like(x)
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count
    normalize_rows[(processors,)](x, out, *x.shape)
    return out


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--cols", type=int, default=2000)
    args = parser.parse_args()

    x = torch.randn(args.rows, args.cols, device="cuda")
    error = (normalize(x) - torch.nn.functional.normalize(x)).abs().max()
    torch.cuda.synchronize()
    time_ms = triton.testing.do_bench(lambda: normalize(x))
    print(f"{torch.cuda.get_device_name()}: BLOCK={normalize_rows.best_config.kwargs['BLOCK']}")
    print(f"largest error {error:.1e}, {time_ms * 1e3:.2f} us, {2 * x.nbytes / time_ms / 1e6:.0f} GB/s")


if __name__ == "__main__":
    main()
