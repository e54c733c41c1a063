import numpy as np
import pytest
from language_harness import launch


def kinds(result):
    return sorted({finding.kind for finding in result.findings})


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("(i - 2).to(tl.uint64) < 3", [0, 0, 1, 1, 1, 0, 0, 0]),
        ("(i - 2).to(tl.uint64) >= 3", [1, 1, 0, 0, 0, 1, 1, 1]),
        ("i.to(tl.uint64) < huge", [1] * 8),
        ("i.to(tl.int64) - lowest < 0", [1] * 8),  # 2^63 + i wraps below zero
    ],
)
def test_masks_compare_64_bit_extremes_as_their_type_does(mask, expected):
    out = np.zeros(8, np.int32)
    launch(
        f"i = tl.arange(0, 8)\ntl.store(out + i, 1, mask={mask})", out=out, huge=2**63 + 5, lowest=-(2**63)
    )
    assert out.tolist() == expected


@pytest.mark.parametrize(
    ("offset", "wraps"),
    [
        ("(p * 4) << 30", True),
        ("(i * 65536) * (p * 65536)", True),
        ("p * 4 * 1073741824 // 8", True),
        ("tl.minimum(p * 4 * 1073741824, 5)", True),
        ("tl.where(p > 0, p * 4 * 1073741824, 0)", True),
        ("tl.where(p > 0, 0, p * 4 * 1073741824)", False),
        ("tl.maximum(p * 4 * 1073741824, 5)", False),
        ("((p + i) * 1640531527 >> 7) & 7", False),
        ("(p << 1) + i * p // 2", False),
    ],
)
def test_an_overflow_is_found_through_arithmetic_that_does_not_fold(offset, wraps):
    body = f"""
        p, i = tl.program_id(0), tl.arange(0, 4)
        tl.store(out + 4 * p + i, tl.load(x + ({offset})))
    """
    result = launch(body, 3, x=np.ones(8, np.float32), out=np.zeros(12, np.float32))
    assert kinds(result) == ["index_overflow"] * wraps


def test_a_pointer_past_64_bits_of_bytes_is_out_of_bounds():
    body = """
        tl.store(out + tl.arange(0, 4).to(tl.int64) * (1 << 60), 1)
        tl.store(out + 1, tl.load(out) + 1)
    """
    out = np.zeros(2, np.int32)
    assert (kinds(launch(body, out=out)), out.tolist()) == (["out_of_bounds"], [1, 2])


def test_each_hop_of_a_pointer_chase_waits_for_the_one_before():
    def time_ns(step, hops):
        body = f"at = 0\nfor _ in range({hops}):\n    at = {step}\ntl.store(out, at)"
        return launch(body, x=np.full(1 << 16, 1024, np.int32), out=np.zeros(1, np.int32)).time_ns

    step_first, step_last = "tl.load(x + at) + at", "at + tl.load(x + at)"
    assert time_ns(step_first, 48) == time_ns(step_last, 48)
    hop_ns = (time_ns(step_first, 8) - time_ns(step_first, 4)) / 4
    assert time_ns(step_first, 48) > 0.8 * 48 * hop_ns


@pytest.mark.parametrize("seed", range(40))
def test_quotients_and_remainders_address_what_numpy_computes(seed):
    rng = np.random.default_rng(seed)
    divisor, step, other = (int(x) for x in rng.integers((1, -3, 0), (13, 4, 4)))
    apart, first = int(rng.choice([0, divisor, 3 * divisor, 5])), int(rng.integers(21, 40))
    index = f"({first} + p * {apart} + i[:, None] * {step} + i[None, :] * {other})"
    offset = f"{index} // {divisor} * 16 + {index} % {divisor}"
    body = f"""
        p, i = tl.program_id(0), tl.arange(0, 8)
        tl.store(out + p * 64 + i[:, None] * 8 + i[None, :], tl.load(x + ({offset})))
    """
    out = np.zeros((3, 8, 8), np.int32)
    assert not launch(body, 3, x=np.arange(4096, dtype=np.int32), out=out).findings
    assert out.tolist() == [eval(offset, {"p": p, "i": np.arange(8)}).tolist() for p in range(3)]
