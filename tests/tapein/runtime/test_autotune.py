"""Our autotuner and Triton's, which must behave alike."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import tapein
import tapein.language as tl

N = 1 << 14


@pytest.fixture(params=["tapein", "triton"])
def api(request):
    if request.param == "tapein":
        return SimpleNamespace(library=tapein, array=np.array)
    return SimpleNamespace(library=pytest.importorskip("triton"), array=pytest.importorskip("torch").tensor)


def increment(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 32)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


def total(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + i, mask=i < n, other=0)))


def grid(arguments):
    return (tapein.cdiv(arguments["n"], arguments["BLOCK"]),)


def tuned(api, blocks, fn=increment, **options):
    library = api.library
    configs = [library.Config({"BLOCK": block}) for block in blocks]
    return library.autotune(configs, key=["n"], **options)(library.jit(fn))


def launch(kernel, n=N, **kwargs):
    with tapein.Device(overrides=kwargs.pop("chip", {})) as dev:
        kernel[grid](dev.zeros(n), n, **kwargs)
    return dev.result()


def block_of(result):
    (only,) = result.to_dict()["launches"]
    return only["constants"]["BLOCK"]


def test_the_choice_is_the_fastest_on_each_chip_and_leaves_no_trace(api):
    blocks = (64, 1024, N)
    kernel, chosen = tuned(api, blocks), []
    slow_start = {"pe.count": 1, "pe.max_programs": 1, "pe.dispatch_cycles": 2000}
    for chip in ({"cache.size_mib": 4}, slow_start):
        plain = [launch(tapein.jit(increment), BLOCK=x, chip=chip, num_stages=3) for x in blocks]
        best, result = min(plain, key=lambda x: x.time_ns), launch(kernel, chip=chip)
        assert (block_of(result), result.time_ns) == (block_of(best), best.time_ns)
        assert len(result.engine.op_log) == len(best.engine.op_log)
        chosen.append(kernel.best_config.kwargs["BLOCK"])
    assert chosen[0] != chosen[1]


def test_tritons_own_cache_stays_empty(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = tuned(SimpleNamespace(library=triton), (64, 1024), cache_results=True)
    kernel.cache["from a GPU"] = kernel.configs[0]
    assert block_of(launch(kernel)) == 1024
    assert list(kernel.cache) == ["from a GPU"] and not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{}, {"restore_value": ["x"]}])
def test_trials_change_no_data(api, options):
    x = api.array([1.0] * 300)
    with tapein.Device():
        tuned(api, (16, 64, 256), **options)[grid](x, 300)
    assert x.tolist() == [2] * 300


@pytest.mark.parametrize(("options", "expected"), [({}, 14), ({"reset_to_zero": ["out"]}, 4)])
def test_reset_to_zero_comes_before_the_launch(api, options, expected):
    out = api.array([10.0])
    with tapein.Device(verify_data=True) as dev:
        tuned(api, (2, 4), total, **options)[grid](api.array([1.0] * 4), out, 4)
        on_device = dev.full(1, 10)
        tuned(api, (2, 4), total, **options)[grid](dev.full(4, 1), on_device, 4)
    assert out[0] == on_device.data[0] == expected


def test_configs_that_cannot_run_are_skipped(api):
    kernel = tuned(api, (N, 32, 16))
    assert block_of(launch(kernel, chip={"pe.tcm_kib": 8})) == 16
    assert [np.ravel(x)[0] == math.inf for x in kernel.configs_timings.values()] == [True, True, False]
    with pytest.raises(tapein.DoesNotFitError):
        launch(tuned(api, (N, N // 2)), chip={"pe.tcm_kib": 8})


def test_a_fault_in_the_kernel_is_not_skipped(api):
    with pytest.raises(tapein.KernelError, match="power of"):
        launch(tuned(api, (100, 128)))


def test_pruning(api):
    def small(configs, arguments, **kwargs):
        return [x for x in configs if x.kwargs["BLOCK"] <= arguments["n"] // 256]

    by_model = {"perf_model": lambda BLOCK, **rest: BLOCK, "top_k": 2}
    for pruning in ({"early_config_prune": small}, by_model):
        assert block_of(launch(tuned(api, (1024, 64, 16), prune_configs_by=pruning))) == 64


def test_tuning_happens_once_for_each_key_and_dtype(api):
    trials = []
    kernel = tuned(api, (64, 128), post_hook=lambda arguments, exception: trials.append(arguments["n"]))
    with tapein.Device() as dev:
        for n, dtype in [(200, "f32"), (200, "f32"), (300, "f32"), (200, "f16")]:
            kernel[grid](dev.zeros(n, dtype), n)
    assert trials == [200, 200, 300, 300, 200, 200] and len(dev.result().launches) == 4


def test_configs_that_differ_only_in_warps_share_a_trial(api):
    library, traced = api.library, []
    configs = [
        library.Config({"BLOCK": block}, num_warps=warps) for block in (64, 128) for warps in (2, 4, 8)
    ]
    with tapein.Device() as dev:
        kernel = library.autotune(configs, ["n"])(library.jit(increment))
        kernel[lambda arguments: traced.append(arguments["BLOCK"]) or (1,)](dev.zeros(64), 64)
    assert traced[:-1] == [64, 128]


@pytest.mark.parametrize("outermost", [True, False])
def test_heuristics_work_on_either_side_of_autotune(api, outermost):
    library = api.library
    sizing = library.heuristics({"n": lambda arguments: len(arguments["x"])})
    tuning = library.autotune([library.Config({"BLOCK": block}) for block in (16, 64)], [])
    kernel = sizing(tuning(library.jit(increment))) if outermost else tuning(sizing(library.jit(increment)))
    x = api.array([0.0] * 100)
    with tapein.Device():
        kernel[grid](x)
    assert x.tolist() == [1] * 100


def test_a_configs_hook_runs_before_its_launch(api):
    library, x = api.library, api.array([5.0] * 8)
    clear = lambda arguments: arguments["x"].__imul__(0)  # noqa: E731
    configs = [library.Config({"BLOCK": block}, pre_hook=clear) for block in (4, 8)]
    with tapein.Device():
        library.autotune(configs, ["n"])(library.jit(increment))[grid](x, 8)
    assert x.tolist() == [1] * 8


def test_mistakes_are_named():
    ours = SimpleNamespace(library=tapein)
    with pytest.raises(tapein.InputError, match="no parameter 'm'"):
        tapein.autotune([], key=["m"])(tapein.jit(increment))
    with pytest.raises(tapein.InputError, match=r"above @tapein\.jit"):
        tapein.autotune([], key=[])(increment)
    with pytest.raises(tapein.InputError, match="BLOCK is set by both"):
        launch(tuned(ours, (16, 64)), BLOCK=16)
