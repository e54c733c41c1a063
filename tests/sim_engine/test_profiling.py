from itertools import pairwise

import numpy as np
import pytest
from marked_lines import line_of
from sample_kernels import random_overrides, run_matmul, run_random_kernel

import tapein
import tapein.language as tl
from sim_engine.profiling.critical_path import critical_path
from sim_engine.profiling.op_table import lanes, spread, templates, used_pes
from sim_engine.profiling.room import tcm_in_use
from sim_engine.profiling.traffic import bytes_in_time


def test_an_amount_is_spread_evenly_over_its_interval():
    start, end, amount = np.array([[0.5, 2.5, 8], [1.25, 1.75, 3], [2.5, 2.5, 1]]).T
    totals = spread(np.array([0, 1, 1]), start, end, amount, (2, 3))
    np.testing.assert_allclose(totals, [[2, 4, 2], [0, 3, 1]], atol=1e-6)


def test_overlapping_intervals_take_the_lowest_free_lane():
    track, start, end = np.array([[0, 0, 5], [0, 1, 3], [0, 3, 9], [0, 4, 6], [0, 5, 6], [1, 0, 9]]).T
    assert lanes(track, start, end).tolist() == [0, 1, 1, 2, 0, 0]


@pytest.mark.parametrize("seed", range(40))
def test_the_books_balance_for_random_kernels_and_chips(seed):
    rng = np.random.default_rng(seed)
    dev = tapein.Device(overrides=random_overrides(rng), sanitize=False)
    run_random_kernel(dev, rng)
    result = dev.result()
    lines = [line for kernel in result.profile().kernels for line in kernel.lines]
    counts = result.statistics.counts
    assert sum(x.time_ns for x in lines) == pytest.approx(result.time_ns)
    assert sum(x.count for x in lines) == counts["ops"]
    assert sum(x.read_bytes for x in lines) == counts["dma_read_bytes"]
    assert sum(x.write_bytes for x in lines) == counts["dma_write_bytes"]
    for cause, waited_ns in result.statistics.waits_ns["matrix" if result.flops else "vector"].items():
        assert sum(x.waits_ns.get(cause, 0) for x in lines) == pytest.approx(waited_ns, abs=1e-6)
    for launch in result.engine.op_log.launches:
        timing, path = launch.timing, critical_path(launch)
        assert (path[0].start_ps, path[-1].end_ps) == (0, timing.duration_ps)
        assert all(a.end_ps == b.start_ps for a, b in pairwise(path))
        # Nothing but a dispatch may pass for overhead.
        dispatch_ps = np.ceil(dev.chip.pe.dispatch_cycles * dev.chip.cycle_ps)
        assert all(x.end_ps - x.start_ps == dispatch_ps for x in path[1:] if x.template < 0)
        assert tcm_in_use(launch, used_pes(launch), 7).max() <= timing.residency * timing.tcm_slot_bytes
    moved = sum(bytes_in_time(x, 0, x.timing.duration_ps / 9, 9) for x in result.engine.op_log.launches)
    wanted = [counts[f"{path}_{way}_bytes"] for path in ("hbm", "dma") for way in ("read", "write")]
    np.testing.assert_allclose(moved.sum(axis=(0, 2)), wanted, rtol=1e-6, atol=1e-3)


def test_a_burst_of_requests_never_shows_more_than_the_hbm_can_move():
    dev = tapein.Device(overrides={"hbm.bandwidth_gb_s": 100})
    run_matmul(dev, 256, 256, 256, (64, 64, 64))
    (launch,) = dev.engine.op_log.launches
    moved = bytes_in_time(launch, 0, launch.timing.duration_ps / 50, 50)[0, :2].sum(axis=0)
    assert moved.max() / (launch.time_ns / 50) == pytest.approx(dev.chip.hbm.sustained_bytes_per_ns)


@tapein.jit
def two_chains(x, y, N: tl.constexpr):
    i = tl.arange(0, N)
    small = tl.load(x + i, mask=i < 1)  # small
    tl.store(y + N + i, small, mask=i < 1)
    big = tl.load(x + i)  # big
    slow = tl.exp(big)  # exp
    tl.store(y + i, slow)  # store


def test_the_path_takes_the_longer_of_two_chains():
    dev = tapein.Device(overrides={"vector.special_lanes": 1})
    two_chains[(1,)](dev.random((4096,)), dev.empty((8192,)), 4096)
    result = dev.result()
    (kernel,) = result.profile().kernels
    by_line = {x.line: x for x in kernel.lines}
    assert kernel.lines[0].line == line_of(two_chains, "exp")
    assert kernel.lines[0].time_ns == pytest.approx(4096 + dev.chip.vector.startup_cycles, rel=0.01)
    for mark in ("big", "store"):
        (record,) = (x for x in result.engine.op_log if x.params.get("line") == line_of(two_chains, mark))
        assert by_line[line_of(two_chains, mark)].time_ns == pytest.approx(record.t_end - record.t_start)
    assert by_line[line_of(two_chains, "big")].read_bytes == 4096 * 4


@tapein.jit
def relay(x, y, z, ready, N: tl.constexpr):
    i, me = tl.arange(0, N), tl.program_id(0)
    if me == 0:
        tl.store(y + i, tl.exp(tl.load(x + i)))  # produce
        tl.signal(ready)
    elif me == 1:
        tl.wait(ready)
        tl.store(z + i, tl.load(y + i))  # consume
    else:
        tl.signal(ready + 1)


def test_the_path_follows_a_semaphore_to_the_program_that_signalled_it():
    dev = tapein.Device()
    relay[(3,)](dev.random((4096,)), dev.empty((4096,)), dev.empty((4096,)), dev.semaphores(2), 4096)
    (launch,) = dev.engine.op_log.launches
    ops = templates(launch)
    steps = [(x.program, ops[x.template].name) for x in critical_path(launch) if x.template >= 0]
    assert steps == [
        (0, "load"),
        (0, "exp"),
        (0, "store"),
        (0, "signal"),
        (1, "wait"),
        (1, "load"),
        (1, "store"),
    ]


@tapein.jit
def take_tickets(counter, out):
    tl.store(out + tl.atomic_add(counter, 1), 1.0)


def test_the_path_covers_programs_that_take_turns():
    dev = tapein.Device()
    take_tickets[(40,)](dev.zeros((1,), "i32"), dev.empty((40,)))
    (launch,) = dev.engine.op_log.launches
    path = critical_path(launch)
    assert all(a.end_ps == b.start_ps for a, b in pairwise(path))
    assert len({x.program for x in path if x.template >= 0}) > 1


def matmul_profile(overrides=None, **options):
    dev = tapein.Device(overrides=overrides)
    run_matmul(dev, 64, 64, 1024, (64, 64, 64), **options)
    return dev.result().profile().kernels[0]


def test_a_staged_load_holds_a_buffer_for_each_stage():
    kernel = matmul_profile(num_stages=4)
    tiles = [x for x in kernel.variables if x.buffers == 4]
    assert [(x.nbytes, x.space) for x in tiles] == [(4 * 64 * 64 * 2, "tcm")] * 2
    assert max(x.nbytes for x in kernel.variables if x.dtype == "f32") == 64 * 64 * 4
    peak = tcm_in_use(kernel.longest, np.array([0]), 20).max()
    assert peak == kernel.tcm_bytes == 2 * 4 * 64 * 64 * 2 + 64 * 64 * 4


@pytest.mark.parametrize(
    ("overrides", "options", "expected"),
    [
        (None, {"num_stages": 1}, (1, "num_stages")),
        (None, {}, (3, "pe.stages")),
        ({"pe.tcm_kib": 50}, {}, (2, "tcm")),
        (None, {"num_stages": 16}, (16, "nothing")),
    ],
)
def test_what_sets_the_number_of_stages_is_named(overrides, options, expected):
    assert {(x.stages, x.limited_by) for x in matmul_profile(overrides, **options).prefetch} == {expected}


@tapein.jit
def chase(links, out):
    at = tl.load(links)
    for _ in range(12):
        at = tl.load(links + at)  # chase
    tl.store(out, at)


@tapein.jit
def rewrite(x):
    i = tl.arange(0, 64)
    for _ in range(12):
        old = tl.load(x + i)
        tl.store(x + i, old.to(tl.float64) * 2 + old)  # rewrite


def test_a_dependence_that_stops_prefetching_is_named_with_its_line():
    dev = tapein.Device()
    chase[(1,)](dev.tensor(np.roll(np.arange(16, dtype="i4"), -1)), dev.empty((1,), "i32"))
    rewrite[(1,)](dev.random((64,)))
    found = {
        k.name: [(x.limited_by, x.other_line) for x in k.prefetch] for k in dev.result().profile().kernels
    }
    assert found["chase"] == [("address", line_of(chase, "chase"))]
    assert found["rewrite"] == [("store", line_of(rewrite, "rewrite"))]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"pe.count": 8}, (2, "grid")),
        ({"pe.count": 1}, (8, "pe.max_programs")),
        ({"pe.count": 1, "pe.tcm_kib": 200}, (3, "tcm")),
    ],
)
def test_what_limits_the_programs_on_a_pe_is_named(overrides, expected):
    dev = tapein.Device(overrides=overrides)
    run_matmul(dev, 256, 256, 256, (64, 64, 64))
    (kernel,) = dev.result().profile().kernels
    assert (kernel.programs_per_pe, kernel.programs_limited_by) == expected
