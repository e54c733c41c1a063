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
        (f"tl.store(out + tl.arange(0, 16), tl.load(({ROWS}).reshape(16)))", UNDEFINED),
        ("tl.atomic_cas(ids + i, j, i)", UNDEFINED),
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


HALF = "tl.store(blank + i, 1, mask=i < 2)"


@pytest.mark.parametrize(
    ("use", "is_fault"),
    [
        ("tl.store(out, tl.sum(v))", True),
        ("tl.store(out, tl.sum(tl.where(i < 2, v, 0)))", False),
        ("tl.store(out, tl.sum(tl.where(i < 3, v, 0)))", True),
        ("tl.store(out + i, v * 2, mask=i < 2)", False),
        ("tl.store(out + i, v * 0)", True),
        ("tl.store(out + i, 1, mask=v > 0)", True),
        ("tl.store(out + i, 1, mask=v.to(tl.int32) > 0)", True),
        ("tl.store(out + i, 1, mask=i < tl.sum(v).to(tl.int32) - 9)", True),
        ("tl.store(out + i, 1, mask=(v > 0) & (i < 2))", False),
        ("tl.store(out + v.to(tl.int32), 1, mask=i < 2)", False),
        ("tl.store(out + i, tl.load(x + v.to(tl.int32)))", True),
        ("tl.store(blank + i, tl.where(i < 2, v, 0)); tl.store(out + i, v)", True),
    ],
)
def test_unwritten_lanes_may_be_loaded_and_discarded(use, is_fault):
    assert findings(HALF, "v = tl.load(blank + i)", use) == [("uninitialized_read", "error", 5)] * is_fault


@pytest.mark.parametrize(("fresh", "is_fault"), [("k == 0", False), ("k == 1", True)])
def test_an_accumulator_that_discards_its_first_load(fresh, is_fault):
    loop = f"for k in range(3): tl.store(blank + i, 1 + tl.where({fresh}, 0, tl.load(blank + i)))"
    assert findings(loop) == [("uninitialized_read", "error", 4)] * is_fault


def test_a_discarded_load_does_not_excuse_the_next():
    first = "tl.store(out + i, tl.where(i < 0, tl.load(blank + i), 0))"
    assert ("uninitialized_read", "error", 5) in findings(first, "tl.store(blank + i, tl.load(blank + i))")


@pytest.mark.parametrize(
    ("mask", "is_fault"),
    [("i < 0", False), ("tl.program_id(0) > 0", False), ("i < 1", True), ("i < page", True)],
)
def test_an_unwritten_page_number_whose_page_is_masked(mask, is_fault):
    use = f"tl.store(out + i, tl.load(x + 4 * page + i, mask={mask}, other=0))"
    assert (
        findings("page = tl.load(blank).to(tl.int32)", use) == [("uninitialized_read", "error", 4)] * is_fault
    )


def test_an_exchange_reads_only_if_its_result_is_used():
    assert findings("tl.atomic_xchg(blank, 1)") == []
    assert findings("tl.store(out, tl.atomic_xchg(blank, 1))") == [("uninitialized_read", "error", 4)]


@pytest.mark.parametrize(
    ("value", "defined"),
    [
        ("7 // j", "j > 0"),
        ("7 % j", "j > 0"),
        ("1 << (j * 11)", "j < 3"),
        ("8 >> (j - 1)", "j > 0"),
        ("tl.gather(j, j + 1, 0)", "j < 3"),
        ("tl.atomic_add(x + i, 1, mask=j < 3)", "j < 3"),
    ],
)
def test_arithmetic_with_no_defined_result(value, defined):
    steps = f"j = tl.load(ids + i); v = {value}"
    assert findings(steps, "tl.store(out + i, v)") == UNDEFINED
    assert findings(steps, f"tl.store(out + i, tl.where({defined}, v, 0))") == []


@pytest.mark.parametrize(
    ("store", "collides"),
    [
        ("tl.store(out + j // 2, j)", True),
        ("tl.store(out + j // 2, j // 2)", False),
        ("tl.store(out + j // 2, j, mask=j % 2 == 0)", False),
        ("k = j // 2; tl.store(out + k, tl.load(out + k) + 1)", True),
        ("tl.store(out + j, tl.load(out + j) + 1)", False),
        ("k = 4 * tl.max(j) + i % 3; tl.store(out + k, tl.load(out + k) + 1)", False),
        ("k = out + i % 2; tl.store(k, tl.load(k, i < tl.max(j), 0) + 1, i < tl.max(j))", False),
        ("tl.store(out + j // 2, tl.where(j % 2 == 1, float('nan'), 1.0))", True),
        ("tl.store(out + j // 2, tl.where(j < 2, float('nan'), 1.0))", False),
        ("tl.atomic_add(out + j // 2, 1)", False),
        ("tl.store(out + 0 * i, j)", True),
        ("tl.store(out + 3 * i[:, None] + i[None, :], j[None, :])", True),
        ("tl.store(out + 3 * i[:, None] + i[None, :], j[None, :], mask=i[None, :] < 3)", False),
    ],
)
def test_lanes_of_one_store_that_meet(store, collides):
    assert findings("j = tl.load(ids + i)", store) == [("colliding_lanes", "warning", 5)] * collides


@pytest.mark.parametrize(
    ("taking", "giving", "is_weak"),
    [
        ("", "", False),
        ("sem='acquire'", "sem='release'", False),
        ("scope='sys'", "sem='acq_rel'", False),
        ("sem='relaxed'", "", True),
        ("sem='release'", "", True),
        ("", "sem='relaxed'", True),
        ("scope='cta'", "scope='cta'", True),
    ],
)
def test_a_lock_must_acquire_and_release(taking, giving, is_weak):
    lines = f"while tl.atomic_cas(ids, 0, 1, {taking}) == 1: pass", "tl.store(out, tl.load(out) + 1)"
    assert findings(*lines, f"tl.atomic_xchg(ids, 0, {giving})", grid=3) == [("race", "warning", 5)] * is_weak


def test_a_relaxed_spin_may_acquire_afterwards():
    spin, fence = (
        "while tl.atomic_cas(ids, 0, 1, sem='relaxed') == 1: pass",
        "tl.atomic_add(ids, 0, sem='acquire')",
    )
    assert findings(spin, fence, "tl.store(out, tl.load(out) + 1)", "tl.atomic_xchg(ids, 0)", grid=3) == []


def test_a_lost_update_is_not_also_called_harmless():
    assert findings("tl.store(out, tl.load(out) + 1)", grid=2) == [("race", "error", 4)]


@pytest.mark.parametrize(
    ("value", "is_fault"),
    [
        ("tl.where(v > 0, tl.log(v), -float('inf'))", False),
        ("tl.where(v == 0, float('inf'), 1 + tl.log(v))", False),
        ("tl.where(v > 1, tl.log(v), -float('inf'))", False),
        ("tl.where(v != 1, tl.log(v), -float('inf'))", True),
        ("tl.where(v > 0, tl.sqrt(v - 1), float('nan'))", False),
        ("tl.where(v < 3, tl.sqrt(v - 1), float('nan'))", True),
        ("tl.where(i < 3, tl.flip(tl.log(v), 0), -float('inf'))", False),
        ("tl.where(i > 0, tl.flip(tl.log(v), 0), -float('inf'))", True),
    ],
)
def test_a_guard_may_put_its_own_infinity_in_place_of_one_that_was_made(value, is_fault):
    found = findings("v = tl.load(ids + i).to(tl.float32)", f"tl.store(out + i, {value})")
    assert found == [("non_finite", "warning", 5)] * is_fault


@pytest.mark.parametrize("wait", ["tl.atomic_poll(ids, 7, {})", "while tl.atomic_load(ids, {}) != 7: pass"])
@pytest.mark.parametrize(
    ("options", "is_weak"), [("", False), ("sem='relaxed'", True), ("scope='cta'", True)]
)
def test_a_load_that_waits_must_acquire(wait, options, is_weak):
    producer = "if tl.program_id(0) == 0: tl.store(blank, 1); tl.atomic_store(ids, 7); return"
    found = findings(producer, wait.format(options), "tl.store(out, tl.load(blank))", grid=2)
    assert found == [("race", "warning", 4)] * is_weak


@pytest.mark.parametrize(("cell", "is_weak"), [("ids", False), ("ids + 1", True)])
def test_relaxed_atomics_order_only_their_own_cell(cell, is_weak):
    last = f"if tl.atomic_add(ids, 1, sem='relaxed') == 2: tl.store({cell}, 0)"
    found = findings("tl.atomic_add(ids + 1, 1, sem='relaxed')", last, grid=3)
    assert found == [("race", "warning", 4)] * is_weak
