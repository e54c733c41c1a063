"""Random kernels, each written twice: in the kernel language, and as NumPy that runs a program at a time."""

import random
import textwrap

import numpy as np
import pytest
from language_harness import launch

import tapein.language as tl

LANES, SIZE, PROGRAMS = 8, 61, 7

# Each form is the kernel's text and NumPy's. A letter in braces is a smaller expression: a vector of
# Ints, of Floats or of Bools, or an integer Scalar. Float sums are left out, as their order is free.
FORMS = {
    "I": [
        ("({I} + {I})",),
        ("({I} - {S})",),
        ("({I} * {S})",),
        ("({I} * {I})",),
        ("({I} ^ {I})",),
        ("({I} >> 1)",),
        ("({I} << 13)",),
        ("({I} // 3)", "quotient({I}, 3)"),
        ("({I} % (({S} & 7) + 1))", "np.fmod({I}, ({S} & 7) + 1)"),
        ("min({I}, {S})", "np.minimum({I}, {S})"),
        ("tl.where({B}, {I}, {S})", "np.where({B}, {I}, {S})"),
        ("{I}.to(tl.int8).to(tl.int32)", "{I}.astype('i1').astype('i4')"),
        ("tl.clamp({F}, -99, 99).to(tl.int32)", "np.fmin(np.fmax({F}, -99), 99).astype('i4')"),
        ("tl.cumsum({I})", "np.cumsum({I}, dtype='i4')"),
        ("tl.sort({I})", "np.sort({I})"),
        ("tl.flip({I})", "{I}[::-1]"),
        ("tl.gather({I}, {I} & 7, 0)", "{I}[{I} & 7]"),
        ("tl.sum({I}[:, None] * {I}[None, :], 0)", "np.outer({I}, {I}).sum(0, dtype='i4')"),
        ("tl.load(ints + ({I} & 31))", "ints[{I} & 31]"),
        ("guarded(ints, {I}, {B}, -1)",),
        ("guarded(ints, lane * 3 + {S}, {B}, 2)",),
        ("tl.load(own + ({I} & 7))", "own[{I} & 7]"),
    ],
    "F": [
        ("({F} + {F})",),
        ("({F} * {F})",),
        ("({F} / 3)",),
        ("({F} - {I})", "({F} - {I}.astype('f4'))"),
        ("tl.sqrt(tl.abs({F}))", "np.sqrt(abs({F}))"),
        ("tl.where({B}, {F}, 0.25)", "np.where({B}, {F}, np.float32(0.25))"),
        ("({F}.to(tl.float16) * 1.1).to(tl.float32)", "({F}.astype('f2') * 1.1).astype('f4')"),
        ("({F} - tl.max({F}))", "({F} - np.fmax.reduce({F}))"),
        ("guarded(floats, {I}, {B}, 0.5)",),
    ],
    "B": [
        ("({I} < {S})",),
        ("({I} >= {I})",),
        ("({F} > {F})",),
        ("({B} and {B})", "({B} & {B})"),
        ("({B} or {B})", "({B} | {B})"),
        ("(not {B})", "(~{B})"),
    ],
    "S": [
        ("({S} + {S})",),
        ("({S} * -3)",),
        ("({S} // 2)", "quotient({S}, 2)"),
        ("({S} if {S} > 2 else {S})",),
        ("tl.load(ints + ({S} & 31))", "ints[{S} & 31]"),
        ("tl.sum({I})", "{I}.sum(dtype='i4')"),
        ("tl.argmax({I}, 0)", "np.int32({I}.argmax())"),
    ],
    "X": [
        ("a = {I}",),
        ("b = b + {I}",),
        ("s = {S}",),
        ("f = {F}",),
        ("tl.store(own + lane, {I}, {B})", "np.copyto(own, {I}, where={B})"),
        ("tl.atomic_add(counts + ({I} & 3), {I})", "np.add.at(counts, {I} & 3, {I})"),
    ],
    "nested": [
        ("if {S} > 1:\n{body}\nelse:\n{body}",),
        ("if ({S} & 1) == 0:\n{body}",),
        ("for k in range({S} & 3):\n    s = s + k\n{body}",),
        ("for k in range(5, {S} & 3, -2):\n    a = a - k\n{body}",),
        ("{turns} = {S} & 3\nwhile {turns} > 0:\n    {turns} = {turns} - 1\n{body}",),
    ],
}
LEAVES = {
    "I": ["a", "b", "lane", "(lane + p * 8)"],
    "F": ["f", "g"],
    "B": ["(lane < 5)", "(lane + p * 8 < n)", "(lane >= p)", "(a > 0)"],
    "S": ["s", "p", "n"],
}


def generate(choose, kind, depth):
    """The kernel's text and NumPy's."""
    if kind == "body":
        statements = [
            generate(choose, *(("nested", depth - 1) if depth and choose([0, 1]) else ("X", 3)))
            for _ in range(choose([2, 3]))
        ]
        return [textwrap.indent("\n".join(lines), "    ") for lines in zip(*statements)]
    if kind in LEAVES and (depth <= 0 or choose(range(5)) == 0):
        return [choose(LEAVES[kind])] * 2
    form = choose(FORMS[kind])
    texts = [text.replace("{turns}", f"turns{depth}") for text in (form[0], form[-1])]
    for hole in [part.partition("}")[0] for part in texts[0].split("{")[1:]]:
        inner = generate(choose, hole, depth if hole == "body" else 2 if kind == "nested" else depth - 1)
        texts = [text.replace(f"{{{hole}}}", filling, 1) for text, filling in zip(texts, inner)]
    return texts


def guarded_load(pointer, offsets, mask, other):
    return tl.load(pointer + offsets, (offsets >= 0) & (offsets < SIZE) & mask, other)


def guarded_index(array, offsets, mask, other):
    inside = (offsets >= 0) & (offsets < SIZE) & mask
    return np.where(inside, array[np.where(inside, offsets, 0)], array.dtype.type(other))


def quotient(a, b):
    return np.trunc(a / b).astype("i4")


KERNEL = """
p, lane = tl.program_id(0), tl.arange(0, 8)
own = scratch + p * 8
a, b, s = tl.load(ints + p * 8 + lane), lane * 2, tl.load(ints + p)
f, g = tl.load(floats + p * 8 + lane), tl.load(floats + lane)
if True:
{}
tl.store(out_ints + p * 8 + lane, a ^ (b + s))
tl.store(out_floats + p * 8 + lane, f)
"""
NUMPY = """
own = scratch[p]
a, b, s = ints[p * 8 + lane], lane * 2, ints[p]
f, g = floats[p * 8 + lane], floats[lane]
if True:
{}
out_ints[p], out_floats[p] = a ^ (b + s), f
"""


def arrays(seed):
    source = np.random.default_rng(seed)
    return {
        "ints": source.integers(-9, 40, SIZE).astype("i4"),
        "floats": source.normal(0, 3, SIZE).astype("f4"),
        "scratch": source.integers(0, 9, (PROGRAMS, LANES)).astype("i4"),
        "counts": np.zeros(4, "i4"),
        "out_ints": np.zeros((PROGRAMS, LANES), "i4"),
        "out_floats": np.zeros((PROGRAMS, LANES), "f4"),
    }


@pytest.mark.parametrize("seed", range(60))
def test_a_random_kernel_agrees_with_numpy(seed):
    kernel, plain = generate(random.Random(seed).choice, "body", 2)
    found, expected = arrays(seed), arrays(seed)
    launch(KERNEL.format(kernel), grid=PROGRAMS, names={"guarded": guarded_load}, n=43, **found)
    scope = {"np": np, "guarded": guarded_index, "quotient": quotient, "lane": np.arange(LANES, dtype="i4")}
    with np.errstate(all="ignore"):
        for program in range(PROGRAMS):
            exec(NUMPY.format(plain), {**scope, **expected, "p": np.int32(program), "n": np.int32(43)})
    for name in found:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=f"{name} of\n{kernel}")
