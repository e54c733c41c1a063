"""Places where Triton differs from Python, NumPy or its own interpreter. Values are worked by hand."""

import math

import numpy as np
import pytest
from language_harness import launch, typed, value
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import int8 as i8
from numpy import int32 as i32

from tapein import KernelError

NAN = math.nan


def of(kind, *numbers):
    return np.array(numbers, kind)


def refused(body, message, **arguments):
    with pytest.raises(KernelError, match=message) as caught:
        value(body, **arguments)
    return caught.value


def kinds(result):
    return [finding.kind for finding in result.findings]


def test_run_time_division_truncates():
    x = of(i32, -7, 7)
    assert typed("x // 2", x=x) == ([-3, 3], "int32")
    assert typed("x % 2", x=x) == ([-1, 1], "int32")
    assert typed("x // -2", x=x) == ([3, -3], "int32")
    assert typed("x % 2", x=of(f32, -7.5, 7.5)) == ([-1.5, 1.5], "fp32")


def test_compile_time_division_follows_python():
    assert value("N // 2, N % 2", N=-7) == [-4, 1]


@pytest.mark.parametrize("operator", ["/", "//", "%"])
def test_division_cannot_mix_signedness(operator):
    refused(f"x {operator} x.to(tl.uint32)", "signedness", x=of(i32, 1))


def test_floats_have_no_floor_division():
    refused("x // 2", "takes integers", x=of(f32, 1))


def test_assignment_makes_a_run_time_scalar():
    assert typed("a = -7\na // 2") == (-3, "int32")
    assert value("a, b = -7, 2\na // b") == -3
    assert value("a: tl.constexpr = -7\na // 2") == -4


def test_a_literal_adopts_the_type_of_a_block():
    assert typed("x * 2.0", x=of(f16, 3)) == ([6], "fp16")
    assert typed("x + 100", x=of(i8, 100)) == ([-56], "int8")
    assert typed("x + 0.5", x=of(i8, 1)) == ([1.5], "fp32")
    assert typed("a = 2.0\nx * a", x=of(f16, 3)) == ([6], "fp32")
    assert typed("x == 0.1", x=of(f16, 0.1)) == ([1], "int1")
    refused("x + 300", "300 does not fit in int8", x=of(i8, 1))


def test_mixed_types():
    half, whole = of(f16, 3), of(i32, -1)
    assert typed("x + x.to(tl.bfloat16)", x=half) == ([6], "fp16")
    assert typed("x.to(tl.bfloat16) + n", x=half, n=whole) == ([2], "fp32")
    assert typed("x / x", x=half) == ([1], "fp32")
    assert typed("x % 2", x=half) == ([1], "fp32")
    assert typed("x / x.to(tl.float64)", x=half) == ([1], "fp64")
    assert typed("n + tl.zeros_like(n).to(tl.uint32)", n=whole) == ([2**32 - 1], "uint32")
    assert typed("(n < 0) + (n < 0)", n=whole) == ([0], "int1")


def test_shifts_follow_the_sign_of_the_block():
    assert value("x >> 1", x=of(i8, -8)) == [-4]
    assert value("255 >> x", x=of(np.uint8, 4)) == [15]


def test_argument_types():
    assert typed("a", a=0.5) == (0.5, "fp32")
    assert typed("a", a=2**31 - 1) == (2**31 - 1, "int32")
    assert typed("a", a=2**31) == (2**31, "int64")
    assert typed("x * a", x=of(f16, 3), a=0.5) == ([1.5], "fp32")
    assert typed("a.to(tl.float16)", a=0.5) == (0.5, "fp16")


def test_loop_counters_are_typed_unless_static():
    loop = "s = 0\nfor i in {}(-7, -6):\n    s += {}\ns"
    assert value(loop.format("range", "(i // 2).to(tl.int32)")) == -3
    assert value(loop.format("tl.static_range", "i // 2")) == -4


def test_an_argument_equal_to_one_is_constexpr():
    assert typed("x + n", x=of(i8, 127), n=1) == ([-128], "int8")
    assert typed("x + n", x=of(i8, 127), n=2) == ([129], "int32")
    refused("n.to(tl.int64)", "do_not_specialize", n=1)


def test_none_picks_a_branch_and_the_other_is_never_compiled():
    assert value("a = 1\nif bias is not None:\n    a = no_such_name(bias)\na", bias=None) == 1


WRAPPED_STORE = "tl.store(out + (tl.program_id(0) + 65536) * 65536, 5.0)"
MASKED_COPY = "i = tl.arange(0, 4)\ntl.store(out + i, tl.load(x + i, mask=i < 2){})"


def test_offsets_wrap():
    assert typed("(tl.program_id(0) + 65536) * 32768") == (-(2**31), "int32")
    out = of(f32, 0)
    launch(WRAPPED_STORE, out=out)
    assert out == [5]


def test_a_wrapped_offset_that_reaches_an_address_is_reported():
    assert any("overflow" in kind for kind in kinds(launch(WRAPPED_STORE, out=of(f32, 0))))


def test_an_undefined_lane_that_reaches_a_result_is_reported():
    assert kinds(launch(MASKED_COPY.format(""), x=np.ones(4, f32), out=np.ones(4, f32))) != []


def test_masked_lanes_without_other_read_as_zero():
    x, out = of(f32, 1, 2, 3, 4), of(f32, 9, 9, 9, 9)
    assert kinds(launch(MASKED_COPY.format(", mask=i < 2"), x=x, out=out)) == []
    assert out.tolist() == [1, 2, 9, 9]
    launch(MASKED_COPY.format(""), x=x, out=out)
    assert out.tolist() == [1, 2, 0, 0]
    with pytest.raises(KernelError, match="without a mask"):
        launch("tl.load(x, other=0.0)", x=x)


def test_a_store_casts_and_broadcasts():
    out, flags = np.zeros((2, 2), i8), np.zeros(2, bool)
    body = """
        i = tl.arange(0, 2)
        tl.store(out + i[:, None] * 2 + i[None, :], i + 1.9, mask=i[:, None] > 0)
        tl.store(flags + i, i > 0)
    """
    launch(body, out=out, flags=flags)
    assert out.tolist() == [[0, 0], [1, 2]]
    assert flags.view(np.uint8).tolist() == [0, 1]


def test_a_dead_load_through_an_empty_tensor_is_reported_and_the_run_goes_on():
    out = of(f32, 0)
    result = launch("unused = tl.load(x)\ntl.store(out, 1.0)", x=np.zeros(0, f32), out=out)
    assert out == [1]
    assert ("out_of_bounds", 3) in [(finding.kind, finding.line) for finding in result.findings]


def test_where_evaluates_both_sides():
    body = "i = tl.arange(0, 4)\ntl.store(out + i, tl.where(i < 2, tl.load(x + i), 0.0))"
    assert "out_of_bounds" in kinds(launch(body, x=of(f32, 1, 2), out=np.zeros(4, f32)))


def test_reductions_keep_or_widen_their_type():
    large, small = of(f16, 60000, 60000), of(i8, 100, 100)
    assert typed("tl.sum(x)", x=large) == (math.inf, "fp16")
    assert typed("tl.cumsum(x)", x=large) == ([60000, math.inf], "fp16")
    assert typed("tl.sum(x)", x=small) == (200, "int32")
    assert typed("tl.cumsum(x)", x=small) == ([100, 200], "int32")
    assert typed("tl.max(x)", x=large) == (60000, "fp32")
    assert typed("tl.max(x)", x=small) == (100, "int32")
    assert typed("tl.max(x, 0, return_indices=True)[0]", x=large) == (60000, "fp16")


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "rsqrt", "sin"])
def test_math_takes_only_wide_floats(name):
    refused(f"tl.{name}(x)", f"tl.{name} takes fp32 or fp64, not fp16", x=of(f16, 1))


def test_casts():
    assert value("x.to(tl.float16)", x=of(f32, 2049, 2051)).tolist() == [2048, 2052]
    assert value("x.to(tl.bfloat16)", x=of(f32, 1.999)) == [2]
    assert value("x.to(tl.bfloat16, fp_downcast_rounding='rtz')", x=of(f32, 1.999)) == [2 - 2**-7]
    assert value("x.to(tl.float8e4nv)", x=of(f32, 1.97, 500)).tolist() == [2, 448]
    assert value("x.to(tl.int32)", x=of(f32, -1.9, 1.9)).tolist() == [-1, 1]
    assert value("x.to(tl.int32, bitcast=True)", x=of(f32, 1)) == [0x3F800000]


def test_bfloat16_arithmetic():
    ones = "x = tl.full((1, 32), 1, tl.bfloat16)\n"
    assert typed(ones + "tl.sum(x + x * 2.0)") == (96, "bf16")
    assert typed(ones + "tl.dot(x, x.T)") == ([[32]], "fp32")
    assert value(ones + "-x < x").all()


@pytest.mark.parametrize(
    ("a", "b", "more", "kind"),
    [
        ("float16", "float16", "", "fp32"),
        ("float8e4nv", "float8e5", "", "fp32"),
        ("int8", "int8", "", "int32"),
        ("float64", "float64", "", "fp64"),
        ("float16", "float16", ", out_dtype=tl.float16", "fp16"),
        ("float16", "float16", ", tl.zeros((1, 1), tl.float16)", "fp16"),
    ],
)
def test_result_types_of_dot(a, b, more, kind):
    """K is 4, which is below NVIDIA's limit and legal here."""
    assert typed(f"tl.dot(tl.full((1, 4), 2, tl.{a}), tl.full((4, 1), 3, tl.{b}){more})") == ([[24]], kind)


def test_refusals_of_dot():
    x = np.ones((16, 16), f16)
    refused("tl.dot(x, x.to(tl.float32))", "one type", x=x)
    refused("tl.dot(x, x, out_dtype=tl.bfloat16)", "cannot give bf16", x=x)


@pytest.mark.parametrize(
    ("tf32", "options", "expected"),
    [
        (True, "", 1),
        (True, ", input_precision='ieee'", 1 + 3 * 2**-12),
        (True, ", allow_tf32=False", 1 + 3 * 2**-12),
        (False, "", 1 + 3 * 2**-12),
    ],
)
def test_tf32_drops_low_bits_where_the_chip_has_it(tf32, options, expected):
    x, y = np.full((1, 1), 1 + 3 * 2**-12, f32), np.ones((1, 1), f32)
    assert value(f"tl.dot(x, y{options})", x=x, y=y, overrides={"matrix.tf32": tf32}) == expected


def test_maxima_skip_nan_unless_told_otherwise():
    x = of(f32, NAN, 2)
    assert value("tl.max(x)", x=x) == 2
    assert value("tl.maximum(x, 1.0)", x=x).tolist() == [1, 2]
    np.testing.assert_equal(value("tl.maximum(x, 1.0, propagate_nan=tl.PropagateNan.ALL)", x=x), [NAN, 2])


def test_argmax_takes_the_first_of_a_tie():
    assert typed("tl.argmax(x, 0)", x=of(f32, 1, 5, 5, 2)) == (1, "int32")
    assert value("tl.argmin(x, 0)", x=of(i8, 3, 1, 1, 2)) == 1
    assert value("tl.argmax(x, 0)", x=of(f32, NAN, NAN)) in (0, 1)


def test_arange():
    assert typed("tl.arange(3, 7)") == ([3, 4, 5, 6], "int32")
    refused("tl.arange(2, 8)", "power of two")
    refused("tl.arange(0, n)", "compile time", n=4)
    refused("tl.arange(0, 2**21)", "at most 1,048,576")


def test_atomics_return_the_old_value_lane_by_lane():
    cell, old = of(i32, 10), np.zeros(4, i32)
    launch("i = tl.arange(0, 4)\ntl.store(old + i, tl.atomic_add(cell + i * 0, 1))", cell=cell, old=old)
    assert (old.tolist(), cell.tolist()) == ([10, 11, 12, 13], [14])


def test_random_numbers():
    assert value("tl.randint(0, tl.arange(0, 4))").tolist() == [1713891541, 4175744164, 83534633, 3381718825]
    np.testing.assert_allclose(
        value("tl.rand(42, tl.arange(0, 4))"), [0.77408016, 0.02456270, 0.34826630, 0.54080141], atol=6e-9
    )


def test_and_or_min_max_work_lane_by_lane():
    x = of(i32, -1, 1, 2, 5)
    assert value("(x > 0) and (x < 3)", x=x).tolist() == [0, 1, 1, 0]
    assert value("(x < 0) or (x > 3)", x=x).tolist() == [1, 0, 0, 1]
    assert value("not 0 < x < 3", x=x).tolist() == [1, 0, 0, 1]
    assert value("min(x, 3)", x=x).tolist() == [-1, 1, 2, 3]
    assert value("max(0, x, 2)", x=x).tolist() == [2, 2, 2, 5]


def test_only_compile_time_operands_short_circuit():
    assert not value("FLAG and no_such_name", FLAG=False)
    refused("(n < 0) and no_such_name", "no_such_name", n=2)


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("if tl.arange(0, 2) > 0:\n    pass", "cannot decide an if", 3),
        ("for i in range(n):\n    break", "cannot break", 4),
        ("for i in range(n):\n    if i > 5:\n        return", "cannot return from inside a loop", 4),
        ("a = 0\nfor i in range(n):\n    a += 0.5", "must keep its type", 4),
        ("a = 0\nwhile a < n:\n    a += 0.5", "must keep its type", 4),
        ("a = n + SIZE", "outside variable 'SIZE'", 3),
    ],
)
def test_what_the_compiler_refuses(body, message, line):
    with pytest.raises(KernelError, match=message) as caught:
        launch(body, names={"SIZE": 4}, n=2)
    assert caught.value.line == line
