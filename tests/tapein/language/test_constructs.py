"""Python's constructs inside kernels, and the attributes of blocks and types."""

import collections
import contextlib
import enum
import importlib

import numpy as np
import pytest
from language_harness import define, launch, typed, value

import tapein
import tapein.language as tl
from tapein import KernelError


class Mode(enum.Enum):
    PLAIN = 0
    DOUBLED = 1


NAMES = define(
    """
    WIDTH = tl.constexpr(4)
    HEIGHT: tl.constexpr = 2

    @jit
    def scaled(x, factor=3, SHIFT: tl.constexpr = WIDTH):
        return x * factor, x + SHIFT

    @jit
    def total(*values):
        result = 0
        for i in tl.static_range(len(values)):
            result += values[i]
        return result

    @jit
    def sign(x):
        if x < 0:
            return -1
        return 1

    @tl.constexpr_function
    def wider(kind, times=2):
        return tl.core.get_int_dtype(kind.primitive_bitwidth * times, signed=True)
    """,
    Mode=Mode,
    nothing=contextlib.nullcontext,
)
X = np.array([1, 2, 3, 4], np.int32)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a, b = scaled(x)\na + b", [8, 12, 16, 20]),
        ("scaled(x, SHIFT=HEIGHT)[1]", [3, 4, 5, 6]),
        ("first, *rest = 1, n, 10\ntotal(*rest, first)", 16),
        ("total(*[v * 2 for v in (n, 3)])", 16),
        ("pair = tl.tuple([n, 2]) + (3,)\npair[0] * len(pair)", 15),
        ("sign(n) - sign(-n)", 2),
        ("(-7 if n > 0 else 7) // 2", -3),
        ("(-7 if WIDTH > 0 else 7) // 2", -4),
        ("a: tl.int32 = n\na <<= 2\na", 20),
        ("K: tl.constexpr = tl.constexpr(WIDTH * 2)\ntl.arange(0, K.value).numel", 8),
        (
            "s = 0\nfor i in tl.range(n, num_stages=2, flatten=True, warp_specialize=False):\n    s += i\ns",
            10,
        ),
        ("s = 0\nfor i in range(n):\n    if i == 2:\n        continue\n    s += i\ns", 8),
        ("s = 0\nwhile tl.condition(s * s < 50):\n    s += 1\ns", 8),
        ("with nothing():\n    a = n + 1\na", 6),
        (
            "isinstance(x, tl.tensor) and isinstance(WIDTH, tl.constexpr) and not isinstance(n, tl.constexpr)",
            True,
        ),
        ("assert WIDTH == 4, f'{WIDTH} is wrong'\ntl.static_assert(x.shape == [4])\nmin(WIDTH, 9)", 4),
        ("x.reshape([1] * 2 + x.shape[:1] + [1]).shape[2]", 4),
        ("tl.where(x > 2, x, float('-inf'))", [-np.inf, -np.inf, 3, 4]),
        ("x.to(tl.dtype('fp16')).dtype.kind() == tl.dtype.KIND.FLOATING", True),
        ("x.type.with_element_ty(tl.int8).scalar.int_bitwidth + x.type.get_block_shapes()[0]", 12),
        ("Mode.DOUBLED.value + tl.standard._log2(WIDTH)", 3),
        ("x.to(wider(x.dtype)).dtype.int_bitwidth", 64),
        ("tl.constexpr(x.dtype).is_int_signed() and x.type.scalar.is_int32() and not x.dtype.is_fp8()", True),
        ("tl.assume(n > 0)\ntl.debug_barrier()\ntl.extra.cuda.gdc_wait()\ntl.max_constancy(n, 1)", 5),
        ("tl.target_info.cuda_capability_geq(9, 0)", False),
        ("start = tl.extra.cuda.globaltimer()\na = x + 1\ntl.extra.cuda.globaltimer() > start", True),
        ("tl.reduce((x, x * 10), 0, tl.standard._argmax_combine_tie_break_left)[1]", 40),
    ],
)
def test_constructs(body, expected):
    assert value(body, names=NAMES, x=X, n=5).tolist() == expected


def test_an_early_return_leaves_the_rest_undone():
    out = np.zeros(4, np.int32)
    launch("p = tl.program_id(0)\nif p % 2:\n    return\n(out + p).store(p + 1)", grid=4, out=out)
    assert out.tolist() == [1, 0, 3, 0]


def test_a_named_tuple_argument():
    pair, out = collections.namedtuple("Pair", "pointer step"), np.zeros(1, np.int32)
    launch("tl.store(out, (given.pointer + given.step).load())", given=pair(X, 2), out=out)
    assert out == [3]


def test_a_parameter_annotated_with_a_type():
    @tapein.jit
    def kernel(out, n: tl.int64):
        tl.store(out, n << 40)

    out = np.zeros(1, np.int64)
    with tapein.Device():
        kernel[1](out, 3)
    assert out == [3 << 40]


def test_pointers_pass_through_integers_and_other_types():
    out = np.zeros(2, np.int32)
    body = """
        tl.store(out, tl.load((x.to(tl.int64) + 8).to(tl.pointer_type(tl.int32))))
        tl.store(out + 1, tl.load(x.to(tl.pointer_type(tl.uint8)) + 12))
    """
    launch(body, x=X, out=out)
    assert out.tolist() == [3, 4]


@pytest.mark.parametrize(
    "pointers",
    [
        "tl.where(i % 2 == 0, a + i // 2, b + i // 2)",
        "tl.where(i % 2 == 0, a, b) + i // 2",
        "tl.interleave(a + tl.arange(0, 2), b + tl.arange(0, 2))",
        "tl.where(i % 2 == 0, a.to(tl.int64), b.to(tl.int64)).to(a.dtype) + i // 2",
    ],
)
def test_the_lanes_of_one_access_may_lie_in_different_tensors(pointers):
    a, b, out = X.copy(), X * 10, np.zeros(8, np.int32)
    body = f"""
        i, first = tl.arange(0, 4), tl.program_id(0) * 2
        p = {pointers} + first
        tl.store(p, tl.load(p, i > 0, 7) + 1)
        tl.store(out + first * 2 + i, tl.atomic_add(p, 100))
    """
    assert launch(body, grid=2, a=a, b=b, out=out).findings == []
    assert out.tolist() == [8, 11, 3, 21, 8, 31, 5, 41]
    assert (a.tolist(), b.tolist()) == ([108, 103, 108, 105], [111, 121, 131, 141])


def test_a_table_of_addresses_with_a_null_that_is_masked():
    rows, out = [X.copy(), X * 10, X * 100], np.zeros(4, np.int32)
    body = """
        i = tl.arange(0, 4)
        for k in tl.static_range(3):
            tl.store(table + k, rows[k].to(tl.int64))
        pointers = tl.load(table + i).to(out.dtype)
        tl.store(out + i, tl.sum(tl.load(pointers[:, None] + i, i[:, None] < 3, 0), 0))
    """
    assert launch(body, rows=tuple(rows), table=np.zeros(4, np.int64), out=out).findings == []
    assert out.tolist() == [111, 222, 333, 444]


def test_a_type_as_an_argument():
    assert typed("x.to(KIND)", x=X, KIND=tl.bfloat16) == ([1, 2, 3, 4], "bf16")


@pytest.mark.parametrize("module", ["extra.libdevice", "extra.cuda.libdevice", "math", "core", "standard"])
def test_modules_can_be_imported(module):
    assert callable(importlib.import_module(f"tapein.language.{module}").rsqrt)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tl.sofmax(x)", "Did you mean 'softmax'"),
        ("libdevice.tahn(x)", "Did you mean"),
        ("a, b = x", "cannot be unpacked"),
        ("wider(x)", "only compile-time values"),
        ("tl.static_assert(WIDTH == 3, f'{WIDTH} is wrong')", "4 is wrong"),
        ("x ** 2", "libdevice.pow"),
    ],
)
def test_mistakes_are_named_with_their_line(body, message):
    with pytest.raises(KernelError, match=message) as caught:
        launch(f"x = tl.arange(0, 2)\n{body}", names=NAMES)
    assert caught.value.line == 4
