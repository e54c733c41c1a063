"""`tapein exec`, on scripts that were written for a GPU."""

import json
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "gpu_script.py"
KERNEL = """
import triton
import triton.language as tl

@triton.jit
def double(x, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(x + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)
"""


@pytest.fixture
def script(tmp_path, tapein_command):
    def run(source, *args, needs_torch=True):
        if needs_torch:
            pytest.importorskip("torch")
        path = tmp_path / "script.py"
        path.write_text(KERNEL + "import torch\n" * needs_torch + textwrap.dedent(source))
        return tapein_command("exec", path, *args)

    return run


def passes(outcome):
    assert outcome.status == 0, outcome.err
    return outcome.out


def test_a_missing_extra_is_named(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    outcome = script("import onnx", needs_torch=False)
    assert outcome.status == 2 and "tapein[onnx]" in outcome.err and "Traceback" not in outcome.err


def own_launches(result):
    return [launch for launch in result["launches"] if not launch["name"].startswith("aten::")]


def test_the_example_prints_its_output_and_then_the_launches(tapein_command):
    pytest.importorskip("torch")
    out = passes(tapein_command("exec", EXAMPLE, "--rows", 8, "--chip", "edge", "--cols=300"))
    assert out.index("largest error") < out.index("normalize_rows") and "aten::normal_" in out
    assert float(out.split("largest error ")[1].split(",")[0]) < 1e-6
    assert out.count("num_warps") == 1


def test_the_gpu_has_the_chips_pes_and_its_clock_is_simulated(script):
    outcome = script(
        """
        x = torch.ones(640, device="cuda")
        print(torch.cuda.get_device_properties(0).multi_processor_count)
        print(triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"])
        print(triton.testing.do_bench(lambda: double[(10,)](x, 640)))
        print(triton.testing.do_bench(lambda: double[(10,)](x, 640), quantiles=[0.5, 0.2, 0.8])[2])
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(); double[(10,)](x, 640); end.record(); torch.cuda.synchronize()
        print(start.elapsed_time(end), triton.testing.do_bench(lambda: x + x))
        """,
        *("--set", "pe.count=6", "--json"),
    )
    times_ms = [launch["time_ns"] / 1e6 for launch in json.loads(passes(outcome))["launches"]]
    # torch.ones comes first, and x + x is called once to warm up.
    assert list(map(float, outcome.err.split())) == pytest.approx([6, 6, *times_ms[1:4], times_ms[5]])


def test_tensors_move_between_host_and_gpu(script):
    source = """
        import numpy
        host = torch.ones(4)
        moved = [host.cuda(), host.to("cuda"), host.to(device=torch.device("cuda:0")), host.to(0), host.pin_memory().cuda()]
        moved += [torch.as_tensor(host, device="cuda"), torch.from_numpy(numpy.ones(4, "f4")).cuda()]
        for x in moved:
            assert x.is_cuda and x.device == torch.device("cuda", 0) and x.get_device() == 0 and x.cuda() is x
            before = x.cpu()
            double[(1,)](x, 4)
            assert not before.is_cuda and (2 * before).device.type == "cpu" and before.tolist() == [1] * 4
            assert x.cpu().numpy().tolist() == [2] * 4
        assert host.tolist() == [1] * 4 and not host.is_cuda and not torch.zeros_like(host).is_cuda
        made = [x.half(), x[1:], x.new_zeros(2), torch.empty_like(x), torch.cat([x, x]), host.to(x), x * torch.tensor(2)]
        made += [torch.randn(2, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1))]
        with torch.device("cuda"), torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()):
            made.append(torch.ones(2))
        torch.set_default_device("cuda")
        assert all(y.is_cuda for y in [*made, torch.ones(2)])
        """
    passes(script(source))


@pytest.mark.slow
def test_a_model_trains_with_autocast_and_checkpoints(script, tmp_path):
    source = f"""
        torch.manual_seed(0); torch.cuda.manual_seed_all(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)).to("cuda")
        optimizer, scaler, losses = torch.optim.Adam(model.parameters(), 0.05), torch.amp.GradScaler("cuda"), []
        x = torch.randn(16, 4).cuda()
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype=torch.bfloat16):
                y = model(x)
                assert y.dtype == torch.bfloat16 and torch.is_autocast_enabled()
            losses.append(y.float().square().mean())
            scaler.scale(losses[-1]).backward(); scaler.step(optimizer); scaler.update()
        assert losses[-1] < losses[0] / 2
        assert all(p.is_cuda and p.grad.is_cuda for p in model.parameters())
        torch.save(model.state_dict(), {str(tmp_path / "model.pt")!r})
        state = torch.load({str(tmp_path / "model.pt")!r}, map_location="cuda")
        assert state["0.weight"].is_cuda and model(x).is_cuda
        assert not next(model.cpu().parameters()).is_cuda
        """
    passes(script(source))


@pytest.mark.parametrize("devices", [None, "cuda"])
def test_a_custom_op_may_launch_kernels(script, devices):
    source = f"""
        @torch.library.custom_op("tapein_tests::doubled_on_{devices}", mutates_args=(), device_types={devices!r})
        def doubled(x: torch.Tensor) -> torch.Tensor:
            assert x.is_cuda
            out = torch.zeros(len(x), device=x.device) + x
            double[(1,)](out, len(x))
            return out

        assert doubled(torch.ones(3).cuda()).tolist() == [2] * 3
        """
    assert len(own_launches(json.loads(passes(script(source, "--json"))))) == 1


def test_placeholders_on_the_cpu_are_zeros_and_are_blamed_for_a_failure(script):
    source = "torch.full([99], 5); x = torch.empty(99, dtype=int); double[(1,)](x, 9); 1 / x.sum().item()"
    outcome = script(source, "--timing-only")
    assert "ZeroDivisionError" in outcome.err and "With --timing-only" in outcome.err


def test_timing_only_takes_the_same_time_and_says_so(script):
    source = "x = torch.ones(64).cuda(); double[(1,)](x, 64); print(x[0].item())"
    full, quick = script(source, "--json"), script(source, "--json", "--timing-only")
    assert (full.err, quick.err) == ("2.0\n", "2.0\n")
    assert json.loads(full.out)["time_ns"] == json.loads(quick.out)["time_ns"] > 0
    assert json.loads(quick.out)["host"]["phase2_s"] == 0
    assert "Timing only" in script(source, "--timing-only").out


def test_a_script_gets_its_arguments_and_its_neighbours(script, tmp_path):
    (tmp_path / "neighbour_of_script.py").write_text("NAME = 'found'")
    source = "import sys, neighbour_of_script as other; print(__name__, other.NAME, *sys.argv[1:])"
    out = passes(script(source, "a", "-batch", 4, "--chip", "edge", "--", "--json", needs_torch=False))
    assert out.startswith("__main__ found a -batch 4 --json\n") and "launched nothing" in out


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("raise SystemExit", 0, ""),
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('no good')", 1, "no good"),
        ("open('absent.txt')", 1, "FileNotFoundError"),
        ("double[(1,)](x)", 2, "missing a required argument: 'n'"),
        ("double[(1,)](x, 9)", 1, ""),  # out of bounds
    ],
)
def test_the_scripts_end_is_passed_on(script, ending, status, said):
    source = f"import numpy; x = numpy.ones(4); double[(1,)](x, 4); {ending}"
    outcome = script(source, needs_torch=False)
    assert outcome.status == status and said in outcome.err and "double" in outcome.out
    assert "runpy" not in outcome.err and ("Traceback" in outcome.err) == ("Error" in said)
    assert json.loads(script(source, "--json", needs_torch=False).out)["ok"] == (status == 0)


def test_a_script_that_seeds_nothing_draws_the_same_values_in_each_run(script):
    source = "import numpy, random; print(random.random(), numpy.random.rand(), torch.rand(1).item())"
    first = script(source).out.split()[:3]
    random.random(), np.random.rand(), pytest.importorskip("torch").rand(1)
    assert script(source).out.split()[:3] == first
    assert float(first[0]) == random.Random(0).random()


def test_a_missing_script_is_bad_input(tapein_command):
    outcome = tapein_command("exec", "absent.py")
    assert outcome.status == 2 and "absent.py is not a file" in outcome.err


def without_triton(*args):
    start = "import sys; sys.modules['triton'] = None; from tapein.cli.main import main; main()"
    command = [sys.executable, "-c", start, "exec", *map(str, args), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.slow
def test_the_stand_in_gives_the_same_result(tapein_command):
    pytest.importorskip("torch")
    args = EXAMPLE, "--rows", 8, "--cols", 300
    (result, printed), with_triton = without_triton(*args), tapein_command("exec", *args, "--json")
    assert result["stand_in"] and result["launches"] == json.loads(with_triton.out)["launches"]
    assert with_triton.err.splitlines()[-1] in printed


def test_the_stand_in_runs_liger_and_benchmark_reports(tmp_path):
    pytest.importorskip("liger_kernel")
    source = """
        import torch, triton.testing
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        x, weight = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((9, 40), 40))
        outputs = LigerRMSNormFunction.apply(x, weight, 1e-6), torch.nn.functional.rms_norm(x, [40], weight, 1e-6)
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), [x, weight])] for y in outputs))
        triton.testing.assert_close(*outputs)

        @triton.testing.perf_report(triton.testing.Benchmark(["n"], [2, 3], "k", [10], ["tens"], "title", {}))
        def product(n, k):
            return n * k, 0, 0

        product.run(print_data=True)
        """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    result, printed = without_triton(tmp_path / "script.py", "--set", "pe.count=4")
    assert [launch["grid"] for launch in own_launches(result)] == [[9], [4]]
    assert printed.split()[-7:] == ["title:", "n", "tens", "2", "20", "3", "30"]


def test_a_cuda_graph_runs_nothing_until_it_is_replayed(script):
    source = """
        import copy
        model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8), torch.nn.GELU()).cuda()
        twin, tokens, calls = copy.deepcopy(model), torch.zeros(4, dtype=int).cuda(), torch.zeros(1).cuda()

        def step(model, doubled):
            hidden = model(tokens)
            (hidden * doubled(hidden.detach() + 1)).mean().backward()
            torch.optim.SGD(model.parameters(), 0.5).step()
            return hidden.argmax(1)

        def by_kernel(x):
            calls.add_(1)
            double[(1,)](x, x.numel())
            return x

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            picks = step(model, by_kernel)
        for count in range(3):
            assert calls.item() == count
            tokens.copy_(torch.randint(9, (4,)))
            graph.replay()
            twin.zero_grad()
            assert picks.is_cuda and picks.tolist() == step(twin, lambda x: 2 * x).tolist()
            torch.testing.assert_close(model.state_dict(), twin.state_dict())
        print(triton.testing.do_bench(graph.replay))
        """
    outcome = script(source, "--json")
    launches = json.loads(passes(outcome))["launches"]
    kernels = [at for at, x in enumerate(launches) if x["name"] == "double"]
    one_replay = launches[kernels[-2] : kernels[-1]]
    assert len(kernels) == 5 and sum(x["time_ns"] for x in one_replay) / 1e6 == pytest.approx(
        float(outcome.err)
    )


def test_a_capture_cannot_read_a_value(script):
    outcome = script("x = torch.ones(1).cuda()\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): x.item()")
    assert outcome.status == 2 and "cannot be captured" in outcome.err and "script.py:11" in outcome.err


def test_what_benchmark_scripts_ask_of_the_gpu(script):
    source = """
        import time
        from torch.nn.attention import SDPBackend, sdpa_kernel
        x, began = torch.ones(1, 1, 8, 8).cuda(), time.perf_counter()
        torch.cuda.profiler.start(); torch.cuda._sleep(9); torch.cuda.cudart().cudaProfilerStop()
        assert "compiling" in double[(1,)](x, 64).asm["ptx"] and torch.cuda.memory_summary()
        assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 512
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            torch.testing.assert_close(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)
        """
    assert "own clock times the simulator" in passes(script(source))


def test_empty_tensors_are_unwritten_unless_the_sanitizer_is_off(script):
    source = "x = torch.empty(64, device='cuda'); double[(1,)](x, 64); print(x.sum().item())"
    watched = script(source)
    assert watched.status == 1 and watched.out.startswith("nan") and "uninitialized_read" in watched.out
    assert passes(script(source, "--no-sanitize")).startswith("0.0")
