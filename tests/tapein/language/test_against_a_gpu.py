"""Values that Triton computed on a real GPU, as `benchmarks/measure_triton.py` records them.

The exceptions here are those that docs/language.md lists.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from language_harness import value

TABLE = json.loads((Path(__file__).parents[2] / "data" / "triton_on_hopper.json").read_text())
BLOCKS = {name: np.array(numbers, dtype) for name, (dtype, numbers) in TABLE["blocks"].items()}
UNDEFINED = r"[/%] zeros(\.to\(tl.uint32\))?$|tie_break_left=False|(argm..|sort)\(holes|holes.*return_indices"
RELATIVE_ERRORS = {
    r"\) / y|^x / y|exp\(|\.sqrt\(|randn|tf32x3": 2**-22,  # approximate instructions
    r"float32\) - ties": 2**-23,  # a product and a sum are fused
    r"\.float16\) - ties": 2**-10,
    r"bfloat16\) - ties": 2**-7,
}
EITHER_ZERO = r"maximum|minimum|^-p|\(-tiny"
NOT_SUBNORMAL = (BLOCKS["tiny"] == 0) | ~(abs(BLOCKS["tiny"]) < 2**-126)
LANES_THAT_AGREE = {
    r"(sqrt|floor)\(-?tiny": NOT_SUBNORMAL,
    r"exp2\(ties - 128": BLOCKS["ties"] >= 2,
    r"double.to\(tl.u?int32": ~np.isnan(BLOCKS["double"]),
}


def for_expression(table, expression, default):
    return next((x for pattern, x in table.items() if re.search(pattern, expression)), default)


def simulated(expression, chip="h100"):
    blocks = {name: BLOCKS[name] for name in compile(expression, "case", "eval").co_names if name in BLOCKS}
    return np.broadcast_to(value(f"i = tl.arange(0, 16)\n{expression}", chip=chip, **blocks), 16)


@pytest.mark.parametrize("expression", [x for x in TABLE["results"] if not re.search(UNDEFINED, x)])
def test_a_value_is_the_gpus(expression):
    lanes, found = for_expression(LANES_THAT_AGREE, expression, slice(None)), simulated(expression)
    ours, real = found[lanes], np.array(TABLE["results"][expression], found.dtype)[lanes]
    if rtol := for_expression(RELATIVE_ERRORS, expression, 0):
        np.testing.assert_allclose(ours, real, rtol)
    else:
        np.testing.assert_array_equal(ours, real)
    if not re.search(EITHER_ZERO, expression):
        np.testing.assert_array_equal(np.signbit(ours[real == 0]), np.signbit(real[real == 0]))


@pytest.mark.parametrize(
    ("chip", "ends", "expected"),
    [("h100", "-y, y", 3), ("h100", "-y, y + 1", -3), ("a100", "-1.0, 1.0", -1), ("npu16", "-1.0, 1.0", -1)],
)
def test_only_a_symmetric_clamp_from_sm_90_on_takes_nan_to_the_top(chip, ends, expected):
    assert simulated(f"tl.clamp(p, {ends})", chip)[0] == expected


@pytest.mark.parametrize(("chip", "expression"), [("npu16", "x % y"), ("h100", "libdevice.fmod(x, y)")])
def test_other_remainders_are_exact(chip, expression):
    np.testing.assert_array_equal(simulated(expression, chip), np.fmod(BLOCKS["x"], BLOCKS["y"]))


def test_a_gpu_takes_the_remainder_of_doubles_alike():
    x, y = np.array([1.0, 5.5, -7.0, 2.0]), np.array([0.1, 2.0, 4.0, np.inf])
    assert value("x % y", chip="h100", x=x, y=y).tolist() == [-(2.0**-54), 1.5, -3, 2]
