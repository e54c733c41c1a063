"""Each fault beside its repaired twin. A `# here` marks the line that the finding must name."""

import inspect

import numpy as np
import pytest

import tapein
import tapein.language as tl


def findings(kernel, grid, make_arguments, verify_data=True, **options):
    dev = tapein.Device(verify_data=verify_data, **options)
    kernel[grid](*make_arguments(dev))
    return dev.result().findings


def assert_found(found, kernel, kind, severity, *words):
    source, first = inspect.getsourcelines(kernel.fn)
    line = first + next(i for i, text in enumerate(source) if "# here" in text)
    (finding,) = (x for x in found if x.kind == kind)
    assert (finding.severity, finding.file, finding.line) == (severity, __file__, line)
    assert all(word in finding.message for word in words), finding.message


both_modes = pytest.mark.parametrize("verify_data", [False, True])


def test_program_id_times_stride_wraps():
    @tapein.jit
    def rows(x, stride, WIDE: tl.constexpr):
        row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
        start = row * stride  # here
        tl.store(x + start + tl.arange(0, 4), 1)

    faulty, repaired = (
        findings(rows, (3,), lambda dev, wide=wide: (dev.empty(3 << 30, "i8"), 1 << 30, wide), False)
        for wide in (False, True)
    )
    assert_found(faulty, rows, "index_overflow", "error", "int64")
    assert not repaired


def test_wrapping_on_purpose_or_in_masked_lanes_is_no_overflow():
    @tapein.jit
    def hashed(x, big):
        i = tl.arange(0, 8)
        tl.store(x + (i * big & 7), tl.load(x + i * big, mask=i < 1, other=0))

    assert not findings(hashed, (1,), lambda dev: (dev.zeros(8), 1_000_000_007))


@both_modes
def test_where_does_not_guard_a_load(verify_data):
    @tapein.jit
    def previous(x, y, MASK: tl.constexpr):
        i = tl.arange(0, 4)
        tl.store(y + i, tl.where(i > 0, tl.load(x + i - 1, mask=i >= MASK, other=0), 0))  # here

    faulty, repaired = (
        findings(previous, (1,), lambda d, m=m: (d.random(4), d.empty(4), m), verify_data) for m in (0, 1)
    )
    assert_found(faulty, previous, "out_of_bounds", "error", "element -1")
    assert not repaired


def test_a_dead_load_through_an_empty_tensor_is_reported_and_the_run_goes_on():
    @tapein.jit
    def unused(nothing, y):
        tl.load(nothing)  # here
        tl.store(y, 7)

    y = np.zeros(1, np.int32)
    with tapein.Device() as dev:
        unused[(1,)](np.zeros(0, np.float32), y)
    assert_found(dev.result().findings, unused, "out_of_bounds", "error")
    assert y[0] == 7


@tapein.jit
def centre_groups(x, y, n, REPAIRED: tl.constexpr):
    lane = tl.arange(0, 4)
    i = tl.program_id(0) * 3 + lane
    live = (i < n) & (lane < 3) if REPAIRED else i < n
    value = tl.load(x + i, mask=live, other=0)
    tl.store(y + i, value - tl.sum(value) / 3, mask=live)  # here


@both_modes
@pytest.mark.parametrize("pes", [1, 16])
def test_a_mask_that_stops_at_the_tensors_end_races_whatever_the_timing(verify_data, pes):
    chip = {"overrides": {"pe.count": pes, "pe.max_programs": 1}}
    faulty, repaired = (
        findings(centre_groups, (2,), lambda d, r=r: (d.random(6), d.empty(6), 6, r), verify_data, **chip)
        for r in (0, 1)
    )
    assert_found(faulty, centre_groups, "race", "error", "program 0 writes 'y'[3]", "program 1 writes it")
    assert not repaired


@both_modes
@pytest.mark.parametrize(("same", "severity"), [(False, "error"), (True, "warning")])
def test_programs_store_to_one_cell_when_their_flag_is_0(same, severity, verify_data):
    @tapein.jit
    def claim(flags, cell, SAME: tl.constexpr):
        if tl.load(flags + tl.program_id(0)) == 0:
            tl.store(cell, 5 if SAME else tl.program_id(0))  # here

    faulty, repaired = (
        findings(claim, (3,), lambda d, f=f: (d.tensor(f), d.zeros(1, "i32"), same), verify_data)
        for f in ([1, 0, 0], [1, 0, 1])
    )
    assert_found(faulty, claim, "race", severity, "program 1 writes", "program 2 writes")
    assert not repaired


def test_overlapping_tiles_that_agree_get_a_warning_which_fail_on_promotes():
    @tapein.jit
    def halo(x, y):
        i = tl.program_id(0) * 3 + tl.arange(0, 4)
        tl.store(y + i, 2 * tl.load(x + i))  # here

    for fail_on, severity in (((), "warning"), (["race"], "error")):
        found = findings(halo, (2,), lambda dev: (dev.random(7), dev.empty(7)), fail_on=fail_on)
        assert_found(found, halo, "race", severity, "same value")


@tapein.jit
def label_loss(labels, out, REPAIRED: tl.constexpr):
    label = tl.load(labels + tl.program_id(0))
    if label == -100 and not REPAIRED:
        return
    tl.store(out + tl.program_id(0), tl.maximum(label, 0))  # here


@tapein.jit
def total_of(x, out):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, 2))))  # here


@both_modes
@pytest.mark.parametrize("repaired", [False, True])
def test_a_program_returns_before_writing_its_row(repaired, verify_data):
    dev = tapein.Device(verify_data=verify_data)
    out = dev.empty(2, name="out")
    label_loss[(2,)](dev.tensor([4, -100]), out, repaired)
    dev.expect(out, [4, 0])
    total_of[(1,)](out, dev.empty(1))
    found = dev.result().findings
    assert dev.result().ok is repaired
    if not repaired:
        assert_found(found, label_loss, "unwritten_output", "error", "'out'[1]")
        assert_found(found, total_of, "uninitialized_read", "error", "'out'[1]")


@pytest.mark.parametrize("how", ["load first", "atomic", "store first"])
def test_accumulating_into_an_empty_tensor(how):
    @tapein.jit
    def accumulate(out, HOW: tl.constexpr):
        at = out + tl.program_id(0) * 4 + tl.arange(0, 4)
        if HOW == "store first":
            tl.store(at, 0)
        tl.atomic_add(at, 1.0) if HOW == "atomic" else tl.store(at, tl.load(at) + 1)  # here

    found = findings(accumulate, (3,), lambda dev: (dev.empty(12), how))
    if how == "store first":
        assert not found
    else:
        assert_found(found, accumulate, "uninitialized_read", "error")


@pytest.mark.parametrize("how", ["sum", "dot", "other", "where", "masked store"])
def test_a_masked_lane_without_other_warns_only_if_it_reaches_a_result(how):
    @tapein.jit
    def use(x, out, HOW: tl.constexpr):
        i = tl.arange(0, 4)
        value = tl.load(x + i, mask=i < 3, other=0 if HOW == "other" else None)  # here
        if HOW == "masked store":
            tl.store(out + i[:, None], tl.exp(value)[:, None], mask=i[:, None] < 3)
        elif HOW == "dot":
            tl.store(out + tl.zeros((1, 1), tl.int32), tl.dot(value[None, :], value[:, None]))
        else:
            tl.store(out, tl.sum(tl.where(i < 3, value, 0) if HOW == "where" else value))

    found = findings(use, (1,), lambda dev: (dev.random(3), dev.zeros(3), how))
    if how in ("sum", "dot"):
        assert_found(found, use, "undefined_lane", "warning", "other=")
    else:
        assert not found


def test_tanh_of_two_exponentials_is_blamed_where_the_nan_is_made():
    @tapein.jit
    def soft_cap(x, y):
        value = tl.load(x) / 50
        up, down = tl.exp(value), tl.exp(-value)
        ratio = (up - down) / (up + down)  # here
        tl.store(y, 50 * ratio)

    faulty, repaired = (
        findings(soft_cap, (1,), lambda d, x=x: (d.full(1, x), d.empty(1))) for x in (5000, 50)
    )
    assert_found(faulty, soft_cap, "non_finite", "warning", "NaN")
    assert not repaired


@pytest.mark.parametrize("size", [4, 4096])
def test_a_narrowing_cast_that_overflows(size):
    @tapein.jit
    def narrow(x, y, SIZE: tl.constexpr):
        small = tl.load(x + tl.arange(0, SIZE)).to(tl.float16)  # here
        tl.store(y + tl.arange(0, SIZE), small + 1)

    assert_found(
        findings(narrow, (1,), lambda d: (d.full(size, 1e5), d.empty(size), size)),
        narrow,
        "non_finite",
        "warning",
    )


def test_infinities_that_are_meant_or_never_stored_are_no_finding():
    @tapein.jit
    def padded(x, y):
        i = tl.arange(0, 8)
        value = tl.load(x + i, mask=i < 5, other=float("-inf"))
        tl.store(y + i, value * 2)
        tl.store(y + 8 + i, value - value, mask=i < 5)

    assert not findings(padded, (1,), lambda dev: (dev.random(5), dev.zeros(16)))
