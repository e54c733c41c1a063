import inspect

import numpy as np
import pytest
from sample_kernels import copy, matmul, run_matmul

import tapein
import tapein.language as tl


def outcome(chip, *args, **options):
    dev = tapein.Device(chip, verify_data=True)
    run_matmul(dev, *args, **options)
    return dev.result()


@pytest.mark.parametrize(
    ("chip", "dtype"), [("npu16", "f32"), ("h100", "f32"), ("npu16", "f16"), ("npu16", "bf16")]
)
def test_a_long_sum_passes_and_fails_with_one_k_tile_dropped(chip, dtype):
    right, wrong = (outcome(chip, 64, 64, 8192, (32, 32, 16), dtype, dtype, SKIP=skip) for skip in (-1, 100))
    assert (right.verified, wrong.verified, wrong.ok) == (True, False, False)
    assert right.checks[0].basis.startswith("tf32" if chip == "h100" else dtype)


def test_one_wrong_edge_element_fails_and_is_traced_to_its_writer():
    dev = tapein.Device(verify_data=True)
    a, b, c = dev.random((100, 512), "bf16"), dev.random((512, 70), "bf16"), dev.empty((100, 70), "bf16")
    matmul[4, 3](a, b, c, 100, 70, 512, 32, 32, 32)
    golden = a.numpy() @ b.numpy()
    golden[99, 69] += 1
    dev.expect(c, golden)
    (check,) = dev.result().checks
    source, first_line = inspect.getsourcelines(matmul.fn)
    assert (check.wrong, check.worst.index, check.worst.program, check.worst.pe) == (
        1,
        (99, 69),
        "3,2",
        "pe15",
    )
    assert check.worst.line == first_line + len(source) - 1
    assert "rows 99 (the far edge) and columns 69 (the far edge); in the tiles of 1 of 12 programs" in str(
        check
    )


def test_a_cast_inside_a_kernel_does_not_widen_the_tolerance_but_a_stated_precision_does():
    @tapein.jit
    def lossy_copy(x, y):
        i = tl.arange(0, 256)
        tl.store(y + i, tl.load(x + i).to(tl.float16))

    for precision, passes in ((None, False), ("f16", True)):
        dev = tapein.Device(verify_data=True)
        x, y = dev.random(256), dev.empty(256)
        lossy_copy[(1,)](x, y)
        dev.expect(y, x.data, precision=precision)
        assert dev.result().verified is passes


def test_a_narrow_tensor_on_the_way_widens_the_tolerance():
    dev = tapein.Device(verify_data=True)
    x, between, y = dev.random(256), dev.empty(256, "bf16"), dev.empty(256)
    copy[(1,)](x, between, 256, 256)
    copy[(1,)](between, y, 256, 256)
    dev.expect(y, x.data)
    assert dev.result().verified


@pytest.mark.parametrize(
    ("actual", "golden", "equal_nan", "passes"),
    [
        ([np.nan, 1.0], [np.nan, 1.0], False, False),
        ([np.nan, 1.0], [np.nan, 1.0], True, True),
        ([np.inf, 1.0], [np.inf, 1.0], False, True),
        ([5.0, 1.0], [np.inf, 1.0], False, False),
        ([np.inf, 2.0], [np.inf, 1.0], False, False),
        ([2**60, 1], [2**60 + 1, 1], False, False),
    ],
)
def test_special_values(actual, golden, equal_nan, passes):
    dev = tapein.Device(verify_data=True)
    x = dev.tensor(actual)
    y = dev.empty(2, x.dtype)
    copy[(1,)](x, y, 2, 2)
    dev.expect(y, golden, equal_nan=equal_nan)
    assert dev.result().verified is passes


@pytest.mark.parametrize("dtype", ["f8e4m3", "f8e5m2"])
def test_fp8_inputs_do_not_hide_a_dropped_k_tile(dtype):
    verdicts = []
    for dropped in (0, 32):
        dev = tapein.Device(verify_data=True)
        a, b, c = dev.random((32, 8192), dtype), dev.random((8192, 32), dtype), dev.empty((32, 32), "f32")
        matmul[1, 1](a, b, c, 32, 32, 8192, 32, 32, 32)
        dev.expect(c, a.numpy()[:, dropped:] @ b.numpy()[dropped:])
        verdicts.append(dev.result().verified)
    assert verdicts == [True, False]


@pytest.mark.parametrize(("dtype", "fill"), [("f32", -1e9), ("bf16", -1e9), ("bf16", -1e4), ("f32", -3e38)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_fill_of_masked_scores_does_not_widen_the_tolerance(dtype, fill, sign):
    @tapein.jit
    def scores(q, k, out, SIGN: tl.constexpr, FILL: tl.constexpr):
        row, col = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
        cell = 32 * row + col
        tl.store(out + cell, tl.where(row >= col, SIGN * tl.dot(tl.load(q + cell), tl.load(k + cell)), FILL))

    dev = tapein.Device(verify_data=True)
    q, k, out = dev.random((32, 32), dtype), dev.random((32, 32), dtype), dev.empty((32, 32), dtype)
    scores[(1,)](q, k, out, sign, fill)
    dev.expect(out, np.where(np.tri(32), q.numpy() @ k.numpy(), fill))
    assert dev.result().verified is (sign == 1)
