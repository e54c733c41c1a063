"""Records what Triton computes on a real GPU in corner cases. Needs torch, triton and CUDA, and not tapein.

Usage: python benchmarks/measure_triton.py tests/data/triton_on_hopper.json

A case is an expression of `i`, the lanes' numbers, and of blocks that the kernel loads, so that nothing is folded.
"""

import json
import runpy
import sys
import tempfile
from math import inf, nan
from pathlib import Path
from typing import Any

import torch
import triton

LANES = 16
LOW, HIGH = -(2**31), 2**31 - 1
# fmt: off
BLOCKS: dict[str, tuple[str, list[Any]]] = {
    "a": ("int32", [7, -7, 7, -7, 0, 1, -1, LOW, LOW, HIGH, HIGH, 6, -6, 100, -128, -129]),
    "b": ("int32", [2, 2, -2, -2, 5, -3, 3, 2, 7, -1, HIGH, 3, 3, -7, 127, 5]),
    "zeros": ("int32", [0] * LANES),
    "near": ("int32", [0, 1, 2, 3, 4, 5, 6, 7, 7, 6, 5, 4, 3, 2, 1, 0]),
    "far": ("int32", [8, 16, 31, 32, 33, 63, 64, 31, 32, 33, 255, 256, 257, -1, -31, -32]),
    "odd": ("int32", [257, 259, -257, 2049, 2051, 65519, 65520, 2**24 + 1, 2**24 + 3, 2**24 + 2**16 + 1,
                      2**30 + 2**22 + 1, HIGH, LOW, -1, 0, -(2**24) - 2**16 - 1]),
    "big": ("float32", [nan, inf, -inf, 3e9, -3e9, 5e9, 1e19, -1e19, 70000, -70000, 40000, 300, -200, 200, -1.5, 2.5]),
    "eight": ("float32", [nan, inf, -inf, 448, 464, 465, -1000, 57344, 61440, 1e6, 2**-10, 1.5 * 2**-9, 2**-17,
                          1.0625, 1.0625 + 2**-20, 1.125 + 2**-20]),
    "half": ("float32", [nan, inf, 65519, 65520, 3.4e38, -0.0, 2**-25, 1.5 * 2**-24, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8,
                         1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8 + 2**-20, -1 - 2**-7 + 2**-20, 0.1]),
    "double": ("float64", [1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 1 + 2**-24, 1 + 2**-24 + 2**-50, 1e300, -1e300,
                           1e-300, nan, inf, 2**31 - 0.5, 2**31, -(2**31) - 1, 2.0**63, -0.9, 0.1, 65519.99999]),
    "p": ("float32", [nan, 1, nan, 0.0, -0.0, inf, -inf, nan, 2, -2, 0.5, -0.0, 3, nan, -3, 0.0]),
    "q": ("float32", [1, nan, nan, -0.0, 0.0, nan, nan, inf, 2, 5, -0.5, -0.0, inf, -inf, -inf, 0.0]),
    "ties": ("float32", [1, 5, -2, 5, 0, -2, 5, 3, -2, 5, 1, 1, 0, -2, 5, 4]),
    "holes": ("float32", [1, 5, nan, 4, 0, -2, 7, 3, nan, 6, 1.5, 2, -1, -3, 2.5, 4.5]),
    "x": ("float32", [1 + 2**-10, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-10 - 2**-23, -1 - 2**-10 + 2**-23, 0.1, -0.3, 3.14159,
                      1e-3, 255.9, -5.5, 5.5, 1000.7, 1.0078125, 0.7, -6]),
    "y": ("float32", [3, 2**-8, 1.01, -0.7, 0.3, 0.2, 7, 2.71828, 1000, 0.51, 2, -2, 0.1, 1.0078125, 1.3, 3]),
    "tiny": ("float32", [1e-40, -1e-40, 2**-149, 2**-126, 2**-127, 1e-38, 0.0, -0.0, 1e-20, 1e-30, 1, 4, inf, -1, nan, 2**-140]),
}
# fmt: on
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
NARROW = {
    "float8e4nv": "float8_e4m3fn",
    "float8e5": "float8_e5m2",
    "float16": "float16",
    "bfloat16": "bfloat16",
}
ALL = "propagate_nan=tl.PropagateNan.ALL"
EYE = "(i[:, None] == i[None, :]).to(tl.float32)"


def _through_dot(rows: int, precision: str) -> str:
    """x times the identity. From 64 rows on, sm_90 uses another instruction."""
    return (
        f"tl.max(tl.dot(tl.broadcast_to(x[None, :], ({rows}, 16)), {EYE}, input_precision='{precision}'), 0)"
    )


CASES: list[tuple[str, str]] = [  # an expression, and torch's name for its type
    *(
        (x, "int32")
        for x in ("a // b", "a % b", "tl.cdiv(a, b)", "tl.abs(a)", "-a", "a * b", "a // 4", "a % 4")
    ),
    *((x, "int32") for x in ("a // zeros", "a % zeros", "a // (zeros - 1)", "a % (zeros - 1)")),
    *((f"a.to(tl.{t}) {op} b.to(tl.{t})", t) for t in ("int8", "uint32", "int64") for op in ("//", "%")),
    *((f"a.to(tl.uint32) {op} zeros.to(tl.uint32)", "uint32") for op in ("//", "%")),
    ("tl.umulhi(a.to(tl.uint32), b.to(tl.uint32))", "uint32"),
    *(
        (f"a.to(tl.{t}) {op} {by}.to(tl.{t})", t)
        for t in ("int8", "int32", "uint32", "int64")
        for op, by in (("<<", "far"), (">>", "far"), (">>", "near"))
    ),
    *((f"big.to(tl.{t})", t) for t in (*INTEGERS, "uint64")),
    *(
        (f"big.to(tl.{source}).to(tl.{t})", t)
        for source in ("float16", "bfloat16")
        for t in ("int8", "int32")
    ),
    *((f"double.to(tl.{t})", t) for t in ("int32", "uint32", "int64", "float32", "float16", "bfloat16")),
    ("p.to(tl.int1)", "bool"),
    *((f"odd.to(tl.{t})", t) for t in ("float32", "float16", "bfloat16")),
    *((f"{x}.to(tl.{name})", t) for name, t in NARROW.items() for x in ("eight", "half")),
    *(
        (f"eight.to(tl.{source}).to(tl.{name})", NARROW[name])
        for source in ("float16", "bfloat16")
        for name in ("float8e4nv", "float8e5")
    ),
    *((f"half.to(tl.{t}, fp_downcast_rounding='rtz')", t) for t in ("float16", "bfloat16")),
    *((f"tl.{f}(p, q{rule})", "float32") for f in ("maximum", "minimum") for rule in ("", f", {ALL}")),
    *((f"tl.maximum(p.to(tl.{t}), q.to(tl.{t}))", "float32") for t in ("float16", "bfloat16")),
    *(
        (f"tl.clamp(p, {ends}{rule})", "float32")
        for ends in ("-1.0, 1.0", "0.25, 2.0")
        for rule in ("", f", {ALL}")
    ),
    *((f"p {op} q", "bool") for op in ("!=", "==", "<", ">=")),
    *(
        (x, "float32")
        for x in ("-p", "tl.abs(p)", "p / q", "p % q", "x % y", "tl.floor(-tiny)", "tl.ceil(x)")
    ),
    *((f"tl.{f}({x}, 0)", "float32") for f in ("max", "min") for x in ("holes", "zeros / zeros")),
    *((f"tl.{f}({x}, 0)", "int32") for f in ("argmax", "argmin") for x in ("ties", "holes", "near")),
    *((f"tl.{f}(ties, 0, tie_break_left=False)", "int32") for f in ("argmax", "argmin")),
    ("tl.max(holes, 0, return_indices=True)[0]", "float32"),
    *((f"tl.sort({x})", "float32") for x in ("ties", "holes")),
    ("tl.sum(a.to(tl.int8), 0)", "int32"),
    ("tl.cumsum(a, 0)", "int32"),
    ("tl.histogram(near, 16)", "int32"),
    *((f"tl.randint({seed}, {at})", "uint32") for seed in (0, 123, 2**40 + 5) for at in ("i", "a")),
    ("tl.randint(7, a.to(tl.int64) * 1024)", "uint32"),
    ("tl.randint4x(123, i)[3]", "uint32"),
    *(
        (x, "float32")
        for x in ("tl.rand(123, i)", "tl.rand(-1, a)", "tl.rand4x(9, i)[2]", "tl.randn(123, i)")
    ),
    *((_through_dot(rows, "tf32"), "float32") for rows in (16, 64)),
    *((_through_dot(64, precision), "float32") for precision in ("ieee", "tf32x3")),
    *((f"x.to(tl.{t}) {op} y.to(tl.{t})", t) for t in ("bfloat16", "float16") for op in "+-*"),
    *((f"x.to(tl.{t}) / y.to(tl.{t})", "float32") for t in ("bfloat16", "float16")),
    *((f"x.to(tl.{t}) * 0.1", t) for t in ("bfloat16", "float16")),
    *((f"x.to(tl.{t}) * y.to(tl.{t}) - ties.to(tl.{t})", t) for t in ("bfloat16", "float16", "float32")),
    *(
        (f"tl.fma(x.to(tl.{t}), y.to(tl.{t}), ties.to(tl.{t}))", t)
        for t in ("bfloat16", "float16", "float32")
    ),
    ("tl.sum(x.to(tl.bfloat16), 0)", "bfloat16"),
    *(
        (x, "float32")
        for x in ("x / y", "tl.div_rn(x, y)", "tl.exp(ties)", "tl.sigmoid(big)", "tl.exp2(ties - 128)")
    ),
    *(
        (x, "float32")
        for x in ("tiny * 0.5", "tiny + tiny", "tl.sqrt(tiny)", "tl.sqrt_rn(tiny)", "tl.rsqrt(tiny)")
    ),
    ("tl.log2(tiny)", "float32"),
]


def kernel_text(expression: str, names: list[str]) -> str:
    lines = [
        "i = tl.arange(0, 16)",
        *(f"{name} = tl.load({name}_pointer + i)" for name in names),
        f"tl.store(out + i, {expression})",
    ]
    head = f"@triton.jit\ndef kernel({', '.join(['out', *(f'{name}_pointer' for name in names)])}):"
    return "import triton\nimport triton.language as tl\n" + "\n    ".join([head, *lines]) + "\n"


def computed(expression: str, dtype: str, file: Path) -> list[Any]:
    names = [name for name in compile(expression, "case", "eval").co_names if name in BLOCKS]
    file.write_text(kernel_text(expression, names))  # Triton reads a kernel's text from its file
    blocks = [torch.tensor(BLOCKS[x][1], dtype=getattr(torch, BLOCKS[x][0])).cuda() for x in names]
    out = torch.empty(LANES, dtype=getattr(torch, dtype), device="cuda")
    runpy.run_path(str(file))["kernel"][(1,)](out, *blocks)
    return list((out.cpu().double() if out.is_floating_point() else out.cpu()).tolist())


def main() -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (expression, dtype) in enumerate(CASES):
            try:
                results[expression] = computed(expression, dtype, Path(folder, f"case_{number}.py"))
            except (triton.TritonError, RuntimeError) as error:
                print(f"{expression} is refused: {error}")
    about = f"Triton {triton.__version__} on {torch.cuda.get_device_name()}"
    parts = [
        f'"{name}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(x)}" for key, x in part.items())
        + "\n}"
        for name, part in (("blocks", BLOCKS), ("results", results))
    ]
    Path(sys.argv[1]).write_text(f'{{"about": "{about}",\n' + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    main()
