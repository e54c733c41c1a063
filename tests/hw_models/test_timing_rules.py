"""Timing rules, each against arithmetic done by hand."""

import numpy as np
import pytest
from sample_kernels import (
    copy,
    gather_rows,
    random_overrides,
    run_copy,
    run_matmul,
    run_random_kernel,
    running_sum_in_place,
)

import tapein
import tapein.language as tl

NO_DELAYS = {
    "launch_overhead_ns": 0,
    "pe.dispatch_cycles": 0,
    "dma.setup_cycles": 0,
    "dma.cycles_per_run": 0,
    "noc.hop_cycles": 0,
    "hbm.latency_ns": 0,
    "hbm.refresh_ns": 0,
    "hbm.turnaround_ns": 0,
}


def array(rows, cols, dataflow, overlap=False):
    return {
        "pe.count": 1,
        "matrix.rows": rows,
        "matrix.cols": cols,
        "matrix.dataflow": dataflow,
        "matrix.overlap_folds": overlap,
    }


def matmul_result(overrides, m, n, k, blocks, chip="npu16", **options):
    dev = tapein.Device(chip, verify_data=m * n * k < 1 << 22, overrides=overrides)
    run_matmul(dev, m, n, k, blocks, **options)
    return dev.result()


def records(result, name):
    return [record for record in result.engine.op_log if record.op_name.startswith(name)]


def matrix_cycles(result):
    return round(sum(record.t_end - record.t_start for record in records(result, "gemm")), 6)


@pytest.mark.parametrize("overlap", [False, True])
def test_4x4x4_on_a_4x4_output_stationary_array_takes_10_cycles(overlap):
    assert matrix_cycles(matmul_result(array(4, 4, "os", overlap), 4, 4, 4, (4, 4, 4))) == 10


def test_a_1x1_array_does_one_product_a_cycle_and_is_never_more_than_busy():
    result = matmul_result(array(1, 1, "os"), 2, 2, 2, (2, 2, 2))
    assert matrix_cycles(result) == 8
    assert max(result.statistics.utilization.values()) <= 1


@pytest.mark.parametrize(
    ("dataflow", "cycles"),
    [("os", 2 * 3 * (8 + 8 + 25 - 2)), ("ws", 4 * 3 * (16 + 8 + 9 - 2)), ("is", 4 * 2 * (16 + 8 + 17 - 2))],
)
def test_cycles_follow_the_unmasked_extents(dataflow, cycles):
    assert matrix_cycles(matmul_result(array(8, 8, dataflow), 9, 17, 25, (32, 32, 32))) == cycles


def test_dots_into_one_accumulator_continue_an_output_stationary_fold():
    assert matrix_cycles(matmul_result(array(8, 8, "os"), 16, 8, 64, (16, 8, 8))) == 2 * (8 + 8 + 64 - 2)


def test_dots_with_one_weight_tile_continue_a_weight_stationary_fold():
    @tapein.jit
    def many_rows(a, b, c):
        at = tl.arange(0, 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        weight = tl.load(b + at)
        for i in range(5):
            tl.store(c + i * 64 + at, tl.dot(tl.load(a + i * 64 + at), weight))

    dev = tapein.Device(overrides=array(8, 8, "ws"))
    many_rows[(1,)](dev.random((40, 8), "f16"), dev.random((8, 8), "f16"), dev.empty((40, 8)))
    assert matrix_cycles(dev.result()) == 2 * 8 + 8 + 40 - 2


def test_overlapping_folds_pays_fill_and_drain_once():
    apart, overlapped = (
        matmul_result(array(8, 8, "os", flag), 32, 32, 32, (32, 32, 32)) for flag in (False, True)
    )
    assert matrix_cycles(apart) == 16 * (32 + 14)
    assert matrix_cycles(overlapped) == 16 * 32 + 14


def test_one_row_on_a_weight_stationary_array_is_faster_and_nearly_idle():
    one, many = (matmul_result(array(128, 128, "ws"), m, 256, 768, (256, 128, 128)) for m in (1, 256))
    assert matrix_cycles(one) == 12 * (384 + 1 - 2)
    assert matrix_cycles(many) == 12 * (384 + 256 - 2)
    assert one.time_ns < many.time_ns
    assert one.flops / (2 * 128 * 128 * one.time_ns) < 0.01


def test_useful_and_padded_work_are_reported_apart():
    result = matmul_result(array(8, 8, "os"), 7, 7, 7, (8, 8, 8))
    assert result.verified
    assert (result.flops, result.to_dict()["padded_flops"]) == (2 * 7**3, 2 * 8**3)


@pytest.mark.parametrize(("bytes_per_cycle", "load_ns"), [(4, 1024), (32, 128)])
def test_two_stages_cost_the_longer_of_load_and_compute_and_one_stage_their_sum(bytes_per_cycle, load_ns):
    compute_ns = 16 * 32  # 16 folds, each streaming 32
    chip = (
        NO_DELAYS
        | array(8, 8, "os", True)
        | {"dma.bytes_per_cycle": bytes_per_cycle, "hbm.bandwidth_gb_s": 1e9}
    )
    for stages, expected in ((1, load_ns + compute_ns), (2, max(load_ns, compute_ns))):
        dots = records(
            matmul_result(chip | {"hbm.activate_ns": 0}, 32, 32, 640, (32, 32, 32), num_stages=stages), "gemm"
        )
        assert (dots[15].t_start - dots[5].t_start) / 10 == pytest.approx(expected, rel=0.02)


def test_without_num_stages_a_kernel_gets_as_many_as_fit():
    def stages(tcm_kib):
        return (
            matmul_result({"pe.tcm_kib": tcm_kib}, 32, 32, 640, (32, 32, 32)).launches[0].to_dict()["stages"]
        )

    # The accumulator takes 4 KiB, and so does each stage.
    assert [stages(kib) for kib in (8, 11.9, 12, 16, 64)] == [1, 1, 2, 3, 3]


def test_a_kernel_that_does_not_fit_is_told_what_fills_the_tcm():
    with pytest.raises(
        tapein.DoesNotFitError, match=r"(?s)needs 16 KiB.*left \(line \d+\): 32x32 f16, 3 buffers"
    ):
        matmul_result({"pe.tcm_kib": 15}, 32, 32, 640, (32, 32, 32), num_stages=3)


def test_overflowing_the_registers_costs_time_and_warns():
    roomy, tight = (matmul_result({"pe.register_kib": kib}, 128, 128, 64, (128, 128, 32)) for kib in (64, 32))
    assert not roomy.findings
    assert [(finding.kind, finding.severity) for finding in tight.findings] == [("register_spill", "warning")]
    assert tight.ok and tight.time_ns > roomy.time_ns


def copy_result(n, dtype="f32", block=8192, chip="npu16", **overrides):
    dev = tapein.Device(chip, overrides=overrides)
    run_copy(dev, n, block, dtype)
    return dev.result()


def test_time_and_stalls_fall_as_bandwidth_rises():
    results = [copy_result(1 << 20, **{"hbm.bandwidth_gb_s": rate}) for rate in (16, 160, 1600)]
    stalls = [result.statistics.waits_ns["vector"] for result in results]
    assert results[0].time_ns > 9 * results[1].time_ns > 72 * results[2].time_ns
    assert stalls[0]["hbm"] > stalls[1]["hbm"] > stalls[2]["hbm"]
    assert min(min(waits.values()) for waits in stalls) >= 0


def test_a_long_copy_takes_its_bytes_over_the_bandwidth():
    narrow, wide = (copy_result(1 << 24, dtype, **NO_DELAYS) for dtype in ("i8", "f32"))
    assert wide.hbm_read_bytes == wide.hbm_write_bytes == 4 * narrow.hbm_read_bytes == 4 << 24
    assert wide.time_ns == pytest.approx(2 * (4 << 24) / 1640, rel=0.01)
    assert narrow.time_ns == pytest.approx(wide.time_ns / 4, rel=0.01)
    assert wide.statistics.bound == "hbm"


def test_programs_run_in_waves():
    launch = copy_result(33 * 256, block=256, **{"pe.count": 4, "pe.max_programs": 2}).launches[0]
    assert launch.waves == 5


def test_a_gather_pays_for_each_run_of_bytes():
    def time_ns(ids):
        dev = tapein.Device(overrides=NO_DELAYS | {"dma.cycles_per_run": 100})
        table, out = dev.random((4096, 16)), dev.empty((64, 16))
        gather_rows[(1,)](table, dev.tensor(ids.astype(np.int32)), out, 64, 16, 64, 16)
        return dev.result().time_ns

    assert time_ns(np.arange(64) ** 2 + np.arange(64)) - time_ns(np.arange(64)) == pytest.approx(
        6300, rel=0.01
    )


def test_a_load_waits_for_its_programs_store_to_the_same_bytes():
    dev = tapein.Device()
    running_sum_in_place[(1,)](dev.random((4, 64)), 4, 64)
    result = dev.result()
    for store in records(result, "dma_write"):
        for load in records(result, "dma_read"):
            if (
                load.params["src_addr"] == store.params["dst_addr"]
                and load.params["index"] > store.params["index"]
            ):
                assert load.t_start >= store.t_end
    assert result.time_ns > 3 * 2 * 120


def test_the_cache_spares_the_hbm_what_other_programs_have_read():
    without, cached = (matmul_result({"cache.size_mib": mib}, 512, 512, 512, (64, 64, 64)) for mib in (0, 8))
    assert without.hbm_read_bytes == 8 * 2 * 512 * 512 * 2
    assert cached.hbm_read_bytes == 2 * 512 * 512 * 2


@pytest.mark.parametrize(("elements", "warm"), [(1 << 16, True), (1 << 20, False)])
def test_a_tensor_that_fits_the_cache_stays_warm_for_the_next_launch(elements, warm):
    dev = tapein.Device(overrides={"cache.size_mib": 1})
    copy[(elements // 512,)](run_copy(dev, elements, 1024), dev.empty(elements), elements, 512)
    assert dev.result().launches[1].statistics.counts["hbm_read_bytes"] == (0 if warm else 4 * elements)


def test_long_transfers_behind_a_slow_part_load_the_rest_only_at_their_own_rate():
    """Seven PEs crawl through tiny runs. The eighth shares the HBM with them, and is hardly slowed."""

    @tapein.jit
    def mixed(x, busy):
        if tl.program_id(0) == 7:
            tl.load(x + tl.arange(0, 1 << 18))
        elif busy:
            tl.load(x + tl.arange(0, 1 << 14)[:, None] * 32 + tl.arange(0, 16)[None, :])

    def fast_ns(busy):
        chip = {
            "dma.cycles_per_run": 100,
            "dma.window_kib": 8,
            "hbm.bandwidth_gb_s": 100,
            "hbm.latency_ns": 0,
        }
        dev = tapein.Device(overrides=chip)
        mixed[(8,)](dev.random(1 << 19), busy)
        (fast,) = (x for x in records(dev.result(), "dma_read") if x.params["program"] == (7,))
        return fast.t_end - fast.t_start

    assert 1 < fast_ns(True) / fast_ns(False) < 1.2  # and 8 if they all took the HBM at once


def test_a_kernel_that_mostly_waits_for_latency_is_not_blamed_on_a_half_busy_hbm():
    result = matmul_result({}, 1024, 1024, 1024, (64, 64, 64), num_stages=1, programs_per_pe=1)
    assert result.statistics.utilization["hbm"] > 0.6 and result.statistics.bound == "latency"


def test_a_slow_link_is_named_as_the_bound():
    assert copy_result(1 << 20, **{"noc.link_bytes_per_cycle": 4}).statistics.bound == "noc"


@pytest.mark.parametrize("seed", range(25))
def test_totals_are_sums_over_the_log_and_time_is_all_accounted_for(seed):
    rng = np.random.default_rng(100 + seed)
    dev = tapein.Device(overrides=random_overrides(rng))
    run_random_kernel(dev, rng)
    run_random_kernel(dev, rng)
    result = dev.result()
    statistics, log = result.statistics, list(result.engine.op_log)
    assert result.hbm_read_bytes == sum(x.params["hbm_bytes"] for x in records(result, "dma_read"))
    assert result.hbm_write_bytes == sum(x.params["nbytes"] for x in records(result, "dma_write"))
    assert result.flops == sum(x.params["flops"] for x in records(result, "gemm"))
    assert result.time_ns == pytest.approx(max(x.t_end for x in log), abs=1e-6)
    assert [x.t_start for x in log] == sorted(x.t_start for x in log)
    for unit, kind in (("matrix", "gemm"), ("vector", "math")):
        busy_ns = sum(x.t_end - x.t_start for x in log if x.op_kind == kind) / dev.chip.pe.count
        assert statistics.busy_ns[unit] == pytest.approx(busy_ns)
        assert busy_ns + sum(statistics.waits_ns[unit].values()) == pytest.approx(result.time_ns, rel=1e-12)
        assert min(statistics.waits_ns[unit].values()) >= 0
    assert max(*statistics.utilization.values(), statistics.roofline_share) <= 1


@pytest.mark.parametrize("seed", range(10))
def test_the_result_is_the_same_with_and_without_data(seed):
    def figures(verify_data):
        rng = np.random.default_rng(200 + seed)
        dev = tapein.Device(verify_data=verify_data, overrides=random_overrides(rng))
        run_random_kernel(dev, rng)
        return dev.result().to_dict()["launches"]

    assert figures(True) == figures(False)


def test_lanes_of_an_atomic_that_meet_at_one_cell_take_turns():
    @tapein.jit
    def count(cells, STRIDE: tl.constexpr):
        tl.atomic_add(cells + STRIDE * tl.arange(0, 1024), 1)

    def time_ns(stride):
        dev = tapein.Device(overrides=NO_DELAYS | {"dma.cycles_per_run": 10})
        count[(1,)](dev.zeros(1024, "i32"), stride)
        return dev.result().time_ns

    assert time_ns(0) == pytest.approx(1024 * 10, rel=0.01)
    assert time_ns(1) < 100


def test_indices_and_masks_hold_no_room():
    @tapein.jit
    def upper_half(x):
        i = tl.arange(0, 1024)
        tl.store(x + i, tl.where(i.to(tl.int64) >= 512, tl.load(x + i), 0))

    dev = tapein.Device(overrides={"pe.tcm_kib": 4})
    upper_half[(1,)](dev.random(1024))
    assert dev.result().launches[0].to_dict()["tcm_bytes"] == 4096
