"""Repeating, reusing and forgetting launches."""

import gc
import tracemalloc

import numpy as np
import pytest
from sample_kernels import copy, gather_rows, matmul, run_copy

import tapein


def layers(dev, count, after_each=lambda: None):
    x = dev.random((8, 32))
    golden = x.data if dev.verify_data else None
    for layer in range(count):
        weight, y, picked = dev.random((32, 32), low=-0.3, high=0.3), dev.empty((8, 32)), dev.empty((8, 32))
        ids = np.roll(np.arange(8), layer)
        matmul[1, 2](x, weight, y, 8, 32, 32, 8, 16, 16)
        gather_rows[(2,)](y, (order := dev.tensor(ids)), picked, 8, 32, 4, 32)
        golden = (golden @ weight.data)[ids] if dev.verify_data else None
        for tensor in (x, weight, y, order):
            dev.free(tensor)
        x = picked
        after_each()
    dev.expect(x, lambda: golden)
    return dev.result()


def figures(result):
    return {key: value for key, value in result.to_dict().items() if key != "host"}


@pytest.mark.parametrize("overrides", [{}, {"cache.size_mib": 0.005}, {"hbm.interleave": "plain"}])
def test_reusing_launches_changes_no_result(overrides):
    plain, reusing = (tapein.Device(verify_data=True, overrides=overrides) for _ in "ab")
    reusing.reuse_launches()
    assert figures(layers(reusing, 4)) == figures(layers(plain, 4))
    first, _, third, *_ = reusing.engine.op_log.launches
    assert reusing.result().verified and (first.timing is third.timing) is (not overrides)


def test_a_launch_on_aliased_tensors_is_not_taken_for_one_on_separate_tensors():
    dev = tapein.Device()
    dev.reuse_launches()
    x, y = dev.random(16), dev.random(16)
    copy[(2,)](x[:8], y[4:12], 8, 4)
    copy[(2,)](x[:8], x[4:12], 8, 4)
    assert [finding.kind for finding in dev.result().findings] == ["race"]


@pytest.mark.parametrize("verify_data", [False, True])
def test_forgotten_launches_keep_their_totals_and_add_up(verify_data, tmp_path):
    dev = tapein.Device(verify_data=verify_data)
    forgetful, whole = layers(dev, 5, dev.forget_launches), layers(tapein.Device(verify_data=verify_data), 5)
    assert (forgetful.time_ns, forgetful.statistics.counts) == (whole.time_ns, whole.statistics.counts)
    assert forgetful.ok and forgetful.verified == whole.verified
    assert [(launch.name, launch.repeat) for launch in forgetful.launches] == [
        ("matmul", 5),
        ("gather_rows", 5),
    ]
    assert "matmul" in str(forgetful)
    with pytest.raises(tapein.InputError, match="not whole"):
        forgetful.engine.op_log.save(tmp_path / "run.tape")


def test_findings_outlive_their_launches():
    dev = tapein.Device()
    half_written = dev.empty(8)
    copy[(1,)](dev.random(3), half_written, 4, 4)
    dev.forget_launches()
    copy[(1,)](half_written, dev.empty(8), 8, 8)
    assert {finding.kind for finding in dev.result().findings} == {"out_of_bounds", "uninitialized_read"}


def test_memory_stays_flat_when_launches_are_forgotten():
    dev, held = tapein.Device(verify_data=True), []

    def forget():
        dev.forget_launches()
        gc.collect(0)
        held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    layers(dev, 30, forget)
    tracemalloc.stop()
    assert min(held[20:]) - min(held[10:20]) < 10 * 10_000  # keeping a layer takes about 50 kB


def test_a_repeated_launch_counts_many_times():
    once, many = tapein.Device(), tapein.Device()
    run_copy(once, 1000, 256)
    with many.repeated(3), many.repeated(2):
        run_copy(many, 1000, 256)
    assert many.result().time_ns == pytest.approx(6 * once.result().time_ns)
    assert many.result().hbm_read_bytes == 6 * 4000
