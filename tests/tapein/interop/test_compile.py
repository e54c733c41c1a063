"""torch.compile: Inductor's Triton kernels run on the chip, and give what the CPU gives."""

import copy
import json

import pytest

import tapein

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl, F, nn = triton.language, torch.nn.functional, torch.nn


@pytest.fixture(autouse=True)
def _no_compiler_and_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CXX", "")
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def names(dev):
    result = dev.result()
    assert result.findings == []
    return [launch.name for launch in result.launches if launch.name != "aten::_to_copy"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(F.silu(self.norm(self.conv(x))).mean((2, 3))).square().mean()


def train(model, x):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(3):
        optimizer.zero_grad()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            losses.append(model(x))
        losses[-1].backward()
        optimizer.step()
    return losses, [x.grad for x in model.parameters()], list(model.buffers())


def test_three_steps_of_training_give_the_cpus_losses_and_gradients():
    model, x = Net(), torch.randn(4, 2, 4, 4)
    expected = train(copy.deepcopy(model), x)
    with tapein.Device(overrides={"matrix.tf32": False}) as dev:
        found = train(torch.compile(model.cuda(), fullgraph=True), x.cuda())
    torch.testing.assert_close(found, expected, check_device=False)
    assert "aten::convolution_backward" in names(dev) and not any("aten::silu" in x for x in names(dev))
    fused = {x.origin.phase for x in dev.result().launches if x.name.startswith("triton_")}
    assert fused == {"forward", "backward"}
    assert all(x.is_compiled == x.name.startswith("triton_") for x in dev.result().launches)
    assert "try torch.compile" not in str(dev.result()) and "OptimizedModule" not in str(dev.result())


def test_fusion_saves_the_traffic_of_the_intermediates_when_only_timing():
    def chain(x):
        return (x * 2 + 1).relu() * 3

    with tapein.Device("h100", timing_only=True):
        x, compiled = torch.empty(1 << 25, device="cuda"), torch.compile(chain, mode="reduce-overhead")
        eager_ms, compiled_ms = (triton.testing.do_bench(lambda f=f: f(x)) for f in (chain, compiled))
    assert 3 < eager_ms / compiled_ms < 5  # four passes over memory, and one


def test_one_graph_serves_every_shape_under_autocast():
    def layer(x, w):
        return (x @ w).float().softmax(-1) * len(x)

    w = torch.randint(-2, 3, (16, 24)).float()  # small integers, whose products bf16 holds exactly
    with tapein.Device() as dev, torch.autocast("cuda", torch.bfloat16):
        compiled = torch.compile(layer, dynamic=True, fullgraph=True, mode="max-autotune")
        for stance, rows in (("default", 5), ("fail_on_recompile", 37)):
            x = torch.randint(-2, 3, (rows, 16)).float()
            with torch.compiler.set_stance(stance):
                # Only rounding the input to bf16 takes the small part away.
                found = compiled(x.cuda() * (1 + 2**-12), w.cuda())
            torch.testing.assert_close(found.cpu(), layer(x, w))
    assert "aten::mm" in names(dev)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)


def test_a_graph_may_name_cuda_launch_a_kernel_and_break():
    def work(x):
        assert x.is_cuda and torch.cuda.is_available()
        out = torch.empty(100, device="cuda")
        double[(2,)](x.sin(), out, 100, BLOCK=64)
        return out.cos() if out[0].item() > 0 else out

    x = torch.linspace(1, 2, 100)
    with tapein.Device() as dev:
        found = torch.compile(work)(x.cuda())
    torch.testing.assert_close(found.cpu(), (2 * x.sin()).cos())
    assert [x for x in names(dev) if "::" not in x] == [
        "triton_poi_fused_sin_0",
        "double",
        "triton_poi_fused_cos_0",
    ]


def test_a_float_that_changes_needs_no_cpp_compiler():
    def scaled(x, factor, steps):
        steps += 1
        return x * (factor + 1) / steps

    x, steps = torch.randn(8), torch.tensor(0.0)
    with tapein.Device():
        compiled = torch.compile(scaled, dynamic=True, fullgraph=True, mode="reduce-overhead")
        for step, factor in enumerate((0.5, 2.5), 1):
            torch.testing.assert_close(compiled(x.cuda(), factor, steps).cpu(), x * (factor + 1) / step)
    assert steps == 2


def test_flex_attention_runs_inductors_template():
    from torch.nn.attention.flex_attention import flex_attention

    def causal(score, batch, head, query, key):
        return torch.where(query >= key, score, -torch.inf)

    operands = torch.randn(3, 1, 1, 128, 16).unbind()
    with tapein.Device("h100") as dev:
        found = torch.compile(flex_attention, fullgraph=True)(*(x.cuda() for x in operands), causal)
    torch.testing.assert_close(found.cpu(), F.scaled_dot_product_attention(*operands, is_causal=True))
    assert names(dev)[-1].startswith("triton_tem_fused")


def test_code_that_was_compiled_for_one_chip_never_runs_on_another():
    counters, found = torch._dynamo.utils.counters["inductor"], []
    compiled = torch.compile(lambda x: x + 1)
    for pes in (16, 4, 16):
        counters.clear()
        with tapein.Device(overrides={"pe.count": pes}):
            assert compiled(torch.ones(2, device="cuda")).tolist() == [2, 2]
        found.append((counters["fxgraph_cache_miss"], counters["fxgraph_cache_hit"]))
    assert found == [(1, 0), (1, 0), (0, 1)]


def test_a_script_that_inductor_wrote_runs_under_exec(tmp_path, tapein_command):
    from torch._inductor.utils import run_and_get_code

    with tapein.Device(timing_only=True):
        x = torch.empty(32, 32, device="cuda")
        _, (code,) = run_and_get_code(torch.compile(lambda x: (x @ x).relu()), x)
    (tmp_path / "saved.py").write_text(code.replace("'tapein", "'cuda"))  # as a GPU would have left it
    outcome = tapein_command("exec", "--json", tmp_path / "saved.py")
    assert outcome.status == 0, outcome.err
    launches = json.loads(outcome.out)["launches"]
    assert [x["name"] for x in launches[-2:]] == ["aten::mm", "triton_poi_fused_relu_0"]
