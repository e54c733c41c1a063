import itertools
import random

import numpy as np
import pytest

import tapein
from tapein_kernels.network import Network
from tapein_kernels.network.activations import home_of
from tapein_kernels.network.resnet import parameter_count
from tapein_kernels.ops.gemm.gemm import gemm

STEPS = {
    "pe.count": (4, 8, 12, 17, 19, 32),
    "pe.tcm_kib": (128, 512, 3072, 16384),
    "hbm.stacks": (2, 3, 4, 8),
    "noc.link_bytes_per_cycle": (64, 128, 256, 512),
    "matrix.rows": (16, 32, 64),
    "matrix.cols": (16, 32, 64),
}


def random_job(rng, bench):
    if bench == "gemm":
        return {side: int(2 ** rng.uniform(low, 11)) for side, low in zip("mnk", (0, 8, 8))}
    if bench == "conv2d":
        side = rng.choice([14, 28])
        return {"batch": 1, "height": side, "width": side, "channels": 3584 // side, "out_channels": 128}
    return {"heads": 8, "seq_q": rng.choice([128, 512]), "seq_kv": 512, "head_dim": 64}


@pytest.mark.parametrize(("key", "bench"), list(itertools.product(STEPS, ["gemm", "conv2d", "attention"])))
def test_a_step_more_of_a_resource_is_not_slower(key, bench):
    rng = random.Random(key + bench)
    chip, job = {name: rng.choice(values) for name, values in STEPS.items()}, random_job(rng, bench)
    at = rng.randrange(len(STEPS[key]) - 1)
    less, more = (
        tapein.run(bench, overrides=chip | {key: x}, sanitize=False, **job) for x in STEPS[key][at : at + 2]
    )
    assert more.time_ns < 1.03 * less.time_ns or says_why(less, more)


def says_why(less, more):
    """Whether the hardware is truly slower, by no more than the verdict explains."""
    (narrow, wide), text = (x.chip.mesh_shape[1] for x in (less, more)), str(more)
    if wide > narrow and "more columns load it more" in text:
        return more.time_ns < 1.03 * less.time_ns * (1 - 1 / wide) / (1 - 1 / narrow)
    deeper_ns = more.chip.matrix.rows + more.chip.matrix.cols - less.chip.matrix.rows - less.chip.matrix.cols
    return "larger arrays would only take longer" in text and more.time_ns < less.time_ns + 2 * deeper_ns


def test_the_verdict_says_why_a_wider_mesh_is_slower():
    chip = {"hbm.stacks": 2, "noc.link_bytes_per_cycle": 32}
    less, more = (tapein.run("gemm", overrides=chip | {"pe.count": x}, m=1, n=7680, k=1024) for x in (16, 20))
    assert more.time_ns > 1.03 * less.time_ns and says_why(less, more)
    assert "with 5 columns one link carries 80% of a router's bytes" in str(more)


def test_the_verdict_says_why_a_larger_array_is_slower():
    less, more = (tapein.run("gemm", overrides={"matrix.rows": x}, m=8, n=1024, k=256) for x in (64, 256))
    assert more.time_ns > 1.03 * less.time_ns and says_why(less, more)
    assert "filling 256 x 64 of them takes 318 ns" in str(more)
    assert "arrays  " not in str(tapein.run("gemm", m=1024, n=1024, k=256))


@pytest.mark.parametrize("in_a_model", [False, True])
def test_simulation_finds_what_the_estimate_misses(in_a_model, monkeypatch):
    def time_ns():
        dev = tapein.Device(overrides={"pe.count": 4, "pe.tcm_kib": 256, "hbm.stacks": 8})
        dev.trusts_estimates = in_a_model
        gemm(dev.empty((1287, 157), "bf16"), dev.empty((157, 312), "bf16"))
        assert len(dev.result().launches) == 1
        return dev.result().time_ns

    simulated_ns = time_ns()
    monkeypatch.setattr("tapein_kernels.mapping._MAX_CONTENDERS", 1)
    assert simulated_ns < 0.9 * time_ns()


def test_passes_of_a_multicast_hide_their_stores_and_are_right():
    chip = {"pe.count": 16, "pe.tcm_kib": 64, "matrix.rows": 16, "matrix.cols": 16}
    result = tapein.run("multicast_gemm", overrides=chip, verify_data=True, m=500, n=490, k=300)
    (launch,) = result.launches
    assert result.verified and not result.findings and launch.constants["SLICES"] > 1
    assert result.hbm_write_bytes == 500 * 490 * 2  # no slice is stored twice


@pytest.mark.slow
def test_a_large_product_stays_near_the_roofline_on_many_pes():
    chip = {"pe.count": 256, "hbm.stacks": 16}
    result = tapein.run("gemm", overrides=chip, sanitize=False, m=8192, n=8192, k=4096)
    assert result.time_ns < 8192 * 8192 * 4096 / (256 * 64 * 64) / 0.85


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["npu16", "h100"])
def test_narrower_weights_decode_faster(chip):
    bf16, fp8, int4 = (
        tapein.model("llama3-8b", chip, prompt_tokens=2, new_tokens=2, weights=x).tpot_ms
        for x in (None, "fp8", "int4")
    )
    assert bf16 > 1.4 * fp8 and fp8 > 1.15 * int4


@pytest.mark.slow
def test_resnet_gains_from_more_tcm_and_more_pes():
    base, roomy, wide = (
        tapein.run("resnet18", overrides=x, sanitize=False)
        for x in ({"pe.tcm_kib": 3072}, {"pe.tcm_kib": 16384}, {"pe.count": 64})
    )
    assert roomy.time_ns < base.time_ns and wide.time_ns < 0.85 * base.time_ns
    # torchvision's 11,689,512, less one of the two parameters of each of the 4,800 folded batch-norm channels
    assert parameter_count(1000) == 11_689_512 - 4_800
    assert roomy.hbm_read_bytes < 0.2 * parameter_count(1000) * 2
    assert base.hbm_read_bytes > parameter_count(1000) * 2 - 16 * 3072 * 1024 / 4


@pytest.mark.parametrize(
    ("chip", "tcm_kib", "kept"), [("npu16", 256, 3), ("npu16", 128, 2), ("npu16", 64, 1), ("h100", 228, 0)]
)
def test_as_many_weights_stay_in_the_tcms_as_fit_in_a_quarter(chip, tcm_kib, kept):
    """Each takes 333 x 333 x 2 / 16 bytes, or 13.5 KiB, of a TCM."""
    dev = tapein.Device(chip, verify_data=True, overrides={"pe.tcm_kib": tcm_kib})
    values = np.random.default_rng(0).integers(-3, 4, (3, 333, 333)).astype(np.float16)
    net, x = Network(dev, weight_bytes=values.nbytes), dev.tensor(np.eye(333, dtype=np.float16)[:9])
    for at, value in enumerate(values):
        weight = net.weight(f"w{at}", value.shape, "f16", lambda value=value: value)
        assert home_of(weight) == ("tcm" if at < kept else "hbm")
        dev.expect(net.run(f"layer{at}", gemm, x, weight), value[:9])
    assert dev.result().verified and not dev.result().findings


def test_room_is_held_for_weights_that_are_made_later():
    dev = tapein.Device()
    net = Network(dev, weight_bytes=16 * 400_000)
    before = dev.engine.occupancy.resident_bytes((0,))
    net.weight("first", (16, 50_000), "f16")
    assert 400_000 <= before == pytest.approx(dev.engine.occupancy.resident_bytes((0,)), abs=64)


def test_a_convolution_on_part_of_a_block_is_right():
    job = {"batch": 1, "height": 24, "width": 24, "channels": 64, "out_channels": 96, "bias": True}
    chip = {"pe.count": 3, "matrix.rows": 32, "matrix.cols": 32}
    result = tapein.run("conv2d", overrides=chip, verify_data=True, **job)
    assert any(x.constants.get("USED_BLOCK_M") or x.constants.get("USED_BLOCK_N") for x in result.launches)
    assert result.verified and not result.findings


def test_under_a_power_limit_more_stacks_are_not_spent_on_a_wasteful_mapping():
    chip = {"pe.count": 32, "matrix.rows": 128, "matrix.cols": 128, "noc.link_bytes_per_cycle": 1024}
    chip |= {"power.limit_w": 400, "energy.process_scale": 0.7}
    few, many = (
        tapein.run("gemm", overrides=chip | {"hbm.stacks": x}, sanitize=False, m=2048, n=4096, k=4096)
        for x in (4, 8)
    )
    assert many.time_ns < 1.03 * few.time_ns
    # Bytes between TCMs are no reason to think that a launch waits for main memory, and so draws little.
    assert few.launches[0].name == "multicast_gemm_kernel" and max(few.power_w, many.power_w) < 1.05 * 400
