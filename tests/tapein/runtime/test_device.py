import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from sample_kernels import copy, run_copy, run_matmul

import tapein
from sim_engine.op_log import OpRecord


def test_data_is_real_when_verified_and_a_placeholder_otherwise():
    real, placeholder = (run_copy(tapein.Device(verify_data=flag), 100, 64, "bf16") for flag in (True, False))
    assert real.data.dtype == ml_dtypes.bfloat16 and real.data.any() and "mean" in repr(real)
    assert placeholder.data.shape == (100,) and not placeholder.data.any()
    assert "data=N/A (placeholder)" in repr(placeholder)


def test_inputs_are_seeded_and_real_even_without_verification():
    one, again, other = (
        tapein.Device(verify_data=flag, seed=seed) for flag, seed in ((False, 0), (True, 0), (True, 1))
    )
    values = one.random(1000).data
    np.testing.assert_array_equal(values, again.random(1000).data)
    assert -1 <= values.min() < -0.9 and 0.9 < values.max() <= 1
    assert (values != other.random(1000).data).any() and (values != one.random(1000).data).any()


def test_timing_alone_makes_no_tensor():
    dev = tapein.Device()
    tracemalloc.start()
    run_matmul(dev, 16384, 16384, 1024, (512, 512, 64))
    result = dev.result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6 and result.verified is None and result.ok


def test_a_bench_that_launches_nothing_says_so():
    @tapein.bench
    def idle(dev):
        dev.expect(dev.zeros(4), np.zeros(4))

    result = tapein.run(idle, verify_data=True)
    assert (result.verified, result.ok, [finding.kind for finding in result.findings]) == (
        None,
        False,
        ["no_launch"],
    )
    assert "nothing was launched" in str(result)


def test_the_result_exposes_the_log_and_the_memory():
    result = tapein.run("add", chip="edge", verify_data=True, overrides={"pe.count": 2}, n=100)
    records = list(result.engine.op_log)
    assert all(isinstance(record, OpRecord) for record in records) and len(records) == len(
        result.engine.op_log
    )
    assert {"pe0.pe_dma", "pe0.pe_math"} <= {record.component_id for record in records}
    assert result.engine.memory_store.read("hbm", 0).shape == (100,)


def test_an_expectation_sees_its_moment_and_waits_if_it_comes_before_the_launch():
    dev = tapein.Device(verify_data=True)
    y = dev.empty(4)
    for value in (1, 2):
        copy[(1,)](dev.full(4, value), y, 4, 4)
        dev.expect(y, np.full(4, value))
    z = dev.empty(4)
    dev.expect(z, 2)
    copy[(1,)](y, z, 4, 4)
    assert [check.passed for check in dev.result().checks] == [True] * 3


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[:, ::-2, None, 1:],
        lambda x: x[..., -1].T,
        lambda x: x[:, :, :2].reshape(-1, 2),
        lambda x: x[:, 1:3].reshape(2, 4, 3),
    ],
)
def test_views_match_numpy(view):
    array = np.arange(48, dtype=np.float32).reshape(2, 4, 6)
    np.testing.assert_array_equal(view(tapein.Device().tensor(array)).data, view(array))


def test_freeing_gives_the_hbm_back():
    dev = tapein.Device(overrides={"hbm.capacity_gib": 1})
    first = dev.empty(200 << 20)
    with pytest.raises(tapein.DoesNotFitError, match="224 MiB of the chip's 1 GiB"):
        dev.empty(200 << 20)
    dev.free(first)
    second = dev.empty(200 << 20)
    with pytest.raises(tapein.InputError, match="freed"):
        copy[(1,)](first, second, 4, 4)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda dev: dev.empty((4, -1)), "shape"),
        (lambda dev: dev.random(float("nan")), "shape"),
        (lambda dev: dev.expect(run_copy(dev, 4, 4), np.zeros(5)), r"\(4,\).*\(5,\)"),
        (lambda dev: dev.expect(dev.empty(4), 0, rtol=float("nan")), "rtol"),
        (lambda dev: dev.empty((4, 4)).T.reshape(16), "no view"),
        (lambda dev: copy[(1,)](dev.empty(4), tapein.Device().empty(4), 4, 4), "another device"),
        (lambda dev: copy[(1.5,)](dev.empty(4), dev.empty(4), 4, 4), "grid"),
        (lambda dev: copy[(1,)](dev.empty(4), dev.empty(4), 4, BLOK=4), "Did you mean 'BLOCK'"),
    ],
)
def test_misuse_gets_a_clear_error(action, message):
    with pytest.raises(tapein.InputError, match=message):
        action(tapein.Device(verify_data=True))
