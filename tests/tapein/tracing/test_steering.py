"""Loaded values that steer addresses, masks, loop bounds and branches."""

from itertools import pairwise

import numpy as np
import pytest
from sample_kernels import copy, gather_rows, matmul, random_overrides, run_random_kernel

import tapein
import tapein.language as tl
from tapein.tracing import folding, launch


@tapein.jit
def ragged_sums(values, starts, out, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    start, stop = tl.load(starts + row), tl.load(starts + row + 1)
    if start == stop:
        tl.store(out + row, -1)
        return
    total = tl.zeros((BLOCK,), tl.int32)
    for first in range(start, stop, BLOCK):
        i = first + tl.arange(0, BLOCK)
        total += tl.load(values + i, mask=i < stop, other=0)
    tl.store(out + row, tl.sum(total))


def test_bounds_masks_and_branches_follow_the_data():
    lengths = np.random.default_rng(0).integers(0, 40, 50) * (np.arange(50) % 7 > 0)
    starts = np.r_[0, lengths.cumsum()]
    dev = tapein.Device(verify_data=True)
    values, out = dev.random(int(starts[-1]), "i32"), dev.empty(50, "i32")
    ragged_sums[(50,)](values, dev.tensor(starts, "i32"), out, 8)
    assert out.data.tolist() == [values.data[a:b].sum() if a < b else -1 for a, b in pairwise(starts)]
    assert dev.result().ok
    assert len(dev.engine.op_log.launches[0].kernel.groups) == len(set(-(-lengths // 8)))


@pytest.mark.parametrize("verify_data", [False, True])
def test_a_program_steers_by_what_it_stored_itself(verify_data):
    @tapein.jit
    def through_scratch(scratch, x, out):
        i = tl.program_id(0) * 4 + tl.arange(0, 4)
        tl.store(scratch + i, 0)
        stale = tl.load(scratch + i)
        tl.store(scratch + i, 7 - i)
        tl.store(out + i, tl.load(x + tl.load(scratch + i)) + tl.load(x + stale))

    dev = tapein.Device(verify_data=verify_data)
    out = dev.empty(8, "i32")
    through_scratch[(2,)](dev.empty(8, "i32"), dev.tensor(np.arange(10, 18), "i32"), out)
    dev.expect(out, np.arange(27, 19, -1))
    assert dev.result().ok and dev.result().verified is (verify_data or None)


def test_a_reduction_can_steer():
    @tapein.jit
    def at_peak(x, y, out):
        row = tl.program_id(0) * 16
        tl.store(
            out + tl.program_id(0),
            tl.load(y + row + tl.argmax(tl.exp(tl.load(x + row + tl.arange(0, 16))), 0)),
        )

    dev = tapein.Device(verify_data=True)
    x, y, out = dev.random((9, 16)), dev.random((9, 16)), dev.empty(9)
    at_peak[(9,)](x, y, out)
    np.testing.assert_array_equal(out.data, y.data[np.arange(9), x.data.argmax(axis=1)])


def gather_by_computed_ids(dev, assumed=None):
    ids = dev.empty(8, "i32", name="ids")
    copy[(1,)](dev.tensor(np.arange(8) * 5 % 8, "i32"), ids, 8, 8)
    if assumed is not None:
        dev.assume(ids, assumed)
    gather_rows[(2,)](dev.random((8, 64)), ids, dev.empty((8, 64)), 8, 64, 4, 64)
    return dev.result()


def test_a_placeholder_cannot_steer_unless_values_are_assumed():
    with pytest.raises(tapein.KernelError, match=r"sample_kernels.py:\d+: .*'ids'.*dev.assume"):
        gather_by_computed_ids(tapein.Device())
    assumed = gather_by_computed_ids(tapein.Device(), np.arange(8) * 5 % 8)
    verified = gather_by_computed_ids(tapein.Device(verify_data=True), np.zeros(8))
    assert assumed.time_ns == verified.time_ns
    assert (assumed.to_dict()["assumed"], verified.to_dict()["assumed"]) == (["ids"], [])


def test_replay_reports_a_steering_value_that_another_program_changed():
    @tapein.jit
    def chase(cells, out):
        tl.store(out + tl.load(cells + tl.program_id(0)), 1)
        tl.store(cells + tl.program_id(0) + 1, 1)

    dev = tapein.Device(verify_data=True, overrides={"pe.count": 1, "pe.max_programs": 1})
    chase[(2,)](dev.zeros(3, "i32"), dev.zeros(2, "i32"))
    assert "steering_mismatch" in {finding.kind for finding in dev.result().findings}


@pytest.mark.parametrize("seed", range(25))
def test_symbolic_groups_give_the_lanes_of_concrete_single_programs(seed, monkeypatch):
    def accesses():
        rng = np.random.default_rng(seed)
        dev = tapein.Device(overrides=random_overrides(rng))
        run_random_kernel(dev, rng)
        found = {}
        for group in dev.engine.op_log.launches[0].kernel.groups:
            listed = [op.access.lanes(len(group)) for op in group.ops if op.access]
            for row, program in enumerate(group.programs.tolist()):
                found[program] = [np.where(active[row], at[row], -1).tolist() for at, active in listed]
        return found

    def alone(body, tracer, run=launch.run_body):
        tracer.agreed(tracer.programs)
        run(body, tracer)

    fast = accesses()
    monkeypatch.setattr(folding, "_rule_for", lambda node: None)
    monkeypatch.setattr(launch, "run_body", alone)
    assert accesses() == fast


def test_index_arithmetic_leaves_no_ops():
    dev = tapein.Device()
    a, b, c = (dev.empty((4096, 4096), "f16") for _ in range(3))
    matmul[32, 32](a, b, c, 4096, 4096, 4096, 128, 128, 64)
    kernel = dev.engine.op_log.launches[0].kernel
    assert (len(kernel.groups), kernel.op_count) == (1, 199_680)


def test_a_job_past_the_limit_on_ops_is_refused_before_it_is_traced():
    dev = tapein.Device()
    a, b, c = (dev.empty((16384, 16384), "f16") for _ in range(3))
    with pytest.raises(tapein.LimitError, match="50,000,000"):
        matmul[1024, 1024](a, b, c, 16384, 16384, 16384, 16, 16, 16)
    with pytest.raises(tapein.LimitError, match="programs"):
        copy[(1 << 28,)](a, b, 1 << 28, 1)
