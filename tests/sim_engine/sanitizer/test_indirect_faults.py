"""Faults that reach a result by way of an address, a branch or another load."""

import numpy as np
import pytest
from language_harness import define, kernel_source

import tapein


def findings(*lines, grid=1):
    body = "\n".join(("i = tl.arange(0, 4)", *lines))
    kernel = define(kernel_source(["x", "ids", "blank", "out"], body))["kernel"]
    dev = tapein.Device(verify_data=True)
    x, ids = dev.tensor(np.ones(16, np.float32)), dev.tensor(np.arange(4, dtype=np.int32))
    kernel[(grid,)](x, ids, dev.empty(4), dev.zeros(128))
    return [(found.kind, found.severity, found.line) for found in dev.result().findings]


UNDEFINED = [("undefined_lane", "warning", 4)]
ROWS = "x + 4 * j[:, None] + i[None, :]"


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("tl.store(out + i, tl.load(x + j))", UNDEFINED),
        ("tl.store(out + i, tl.load(x + j, mask=i < 3, other=0))", []),
        ("tl.store(out + i, 1, mask=j == 0)", UNDEFINED),
        ("tl.store(out + i, 1, mask=(j == 0) & (i < 3))", []),
        (f"tl.store(out + i, tl.sum(tl.load({ROWS}), 0))", UNDEFINED),
        (f"tl.store(out + i, tl.sum(tl.load({ROWS}, mask=i[:, None] < 3, other=0), 0))", []),
        ("for _ in range(tl.sum(j)): tl.store(out, 1)", UNDEFINED),
        ("for _ in range(tl.sum(tl.where(i < 3, j, 0))): tl.store(out, 1)", []),
        ("tl.store(out + i, tl.load(ids + i, mask=i < 2, other=j))", UNDEFINED),
        ("tl.store(out + i, tl.load(ids + i, mask=i > 1, other=j))", []),
    ],
)
def test_an_undefined_lane_that_steers_or_fills(use, expected):
    assert findings("j = tl.load(ids + i, mask=i < 3)", use) == expected


def test_an_unwritten_value_that_only_decides_to_do_nothing():
    assert findings("if tl.load(blank) > 0: tl.store(out, 1)") == [("uninitialized_read", "error", 4)]


def test_stores_of_different_widths_to_one_cell_are_an_error():
    narrow = "else: tl.store(out.to(tl.pointer_type(tl.int8)) + 2, 1)"
    assert findings("if tl.program_id(0) == 0: tl.store(out, 1)", narrow, grid=2) == [("race", "error", 4)]


def test_many_short_sums_that_overflow():
    lines = "k = tl.arange(0, 128)", "big = tl.load(x + 0 * (k[:, None] + k[None, :])) * 1e38"
    assert findings(*lines, "tl.store(out + k, tl.sum(big, 1))") == [("non_finite", "warning", 6)]
