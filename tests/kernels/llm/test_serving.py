"""Loads: the scheduler against times worked out by hand, and then whole runs."""

import json

import numpy as np
import pytest
from tiny_models import LLAMA, write_config

import tapein
from tapein_kernels.llm.serving.interpolation import Surface
from tapein_kernels.llm.serving.scheduler import Policy
from tapein_kernels.llm.serving.step_times import StepTimes
from tapein_kernels.llm.serving.traces import read_trace

pytest.importorskip("transformers")
TOKEN_BYTES = 2 * 2 * 2 * 8 * 2  # layers, keys and values, heads, their width, and bf16


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """On each stage a step takes 10 ms, and 1 ms for each of its tokens."""
    real = StepTimes._sample

    def sample(self, part, point):
        if not self.steps:  # a result needs some launch
            real(self, "head", (1,))
        self.steps[part, point] = self.steps["head", (1,)]
        return np.array([10.0 + point[0] if part == "tokens" else 0.0] * len(self.layout.stages) + [0.0])

    def run(trace=None, **options):
        if trace:
            lines = ["arrival_ms,prompt_tokens,new_tokens", *(",".join(map(str, x)) for x in trace)]
            (tmp_path / "trace.csv").write_text("\n".join(lines))
            options["requests"] = str(tmp_path / "trace.csv")
        options = {"step_overhead_ms": 0, "token_overhead_ms": 0, "request_overhead_ms": 0} | options
        return tapein.model(write_config(tmp_path, LLAMA), "edge", **options)

    monkeypatch.setattr(StepTimes, "_sample", sample)
    return run


def times(result):
    return [pytest.approx((x.first_ms, x.last_ms)) for x in result.served.requests]


def test_one_client_waits_for_its_prefill_and_then_for_each_token(serve):
    overheads = {"step_overhead_ms": 2, "request_overhead_ms": 5}
    result = serve(concurrency=1, prompt_tokens=30, new_tokens=5, length_spread=0, **overheads)
    assert (result.ttft_ms, result.tpot_ms) == pytest.approx((5 + 2 + 40, 2 + 11))
    assert result.tokens_per_s == pytest.approx(5000 / (47 + 4 * 13)) and result.completed_requests == 10
    assert result.time_ns == pytest.approx(10 * 99e6)


def test_the_host_spends_time_on_each_new_token_of_a_step(serve):
    result = serve([(0, 2, 3)] * 2, token_overhead_ms=0.5)
    assert result.tpot_ms == pytest.approx(10 + 2 + 2 * 0.5)


def test_a_prompt_joins_in_chunks_at_the_next_step_and_slows_the_others(serve):
    # Steps end at 14, 25 and 36. Then come two of 1 + 7 tokens, one of 1 + 2, and one of 1 + 1.
    result = serve([(0, 4, 7), (30, 16, 2)], chunk_tokens=8)
    assert times(result) == [(14, 97), (85, 97)]
    assert result.ttft_p50_ms == pytest.approx((14 + 55) / 2)


def test_a_full_cache_preempts_the_newest_request_which_is_computed_again(serve):
    trace = [(0, 16, 20)] * 2
    roomy = serve(trace)
    assert (roomy.preemptions, roomy.memory.kv_cache) == (0, 2 * 48 * TOKEN_BYTES)
    four_pages = roomy.memory.weights + roomy.memory.activations + 64 * TOKEN_BYTES + 100
    tight = serve(trace, overrides={"hbm.capacity_gib": four_pages / 2**30})
    # Each has 17 tokens when the first needs its third page. The second then fills its cache again, with 33.
    first_ms = 42 + 16 * 12 + 3 * 11
    assert tight.preemptions == 1 and times(tight) == [(42, first_ms), (42, first_ms + 43 + 2 * 11)]


def test_requests_beyond_the_batch_wait_unless_a_replica_is_free(serve):
    trace = [(0, 10, 2)] * 2
    assert times(serve(trace, max_batch=1)) == [(20, 31), (51, 62)]
    assert times(serve(trace, max_batch=1, dp=2)) == [(20, 31)] * 2


def test_a_pipeline_overlaps_its_batches(serve):
    assert times(serve([(0, 10, 1)] * 2, pp=2)) == [(40, 40), (60, 60)]


def test_a_prefill_on_its_own_chips_leaves_decoding_alone(serve):
    result = serve([(0, 4, 7), (30, 16, 1)], prefill_dp=1)
    assert result.tpot_ms == pytest.approx(11, rel=1e-3) and result.tpot_ms > 11
    assert result.ttft_ms == pytest.approx((14 + 26) / 2) and result.chips == 2


def test_random_arrivals_queue_as_theory_says(serve):
    # M/D/1 at a load of one half: the mean wait is half the service time.
    result = serve(rate=25, num_requests=4000, prompt_tokens=10, new_tokens=1, max_batch=1)
    assert result.ttft_ms == pytest.approx(30, rel=0.05) and result.requests_per_s == pytest.approx(
        25, rel=0.05
    )
    assert "arrive faster" in str(serve(rate=100, prompt_tokens=10, new_tokens=1, max_batch=1))


def test_the_curve_trades_each_users_speed_for_the_chips(serve, tmp_path):
    result = serve(concurrency=2, prompt_tokens=1, new_tokens=8, length_spread=0, max_batch=8, curve=True)
    points = {x["concurrency"]: x for x in result.to_dict()["curve"]}
    for clients in (1, 2, 4, 8):
        assert points[clients]["tokens_per_s_per_user"] == pytest.approx(1000 / (10 + clients))
        assert points[clients]["tokens_per_s_per_chip"] == pytest.approx(clients * 1000 / (10 + clients))
    pytest.importorskip("plotly")
    drawn = serve(concurrency=1, prompt_tokens=1, new_tokens=2, max_batch=2, keep_launches=True)
    drawn.write_report(tmp_path / "report.html")
    assert "tokens a second for each user" in (tmp_path / "report.html").read_text()


def test_a_surface_samples_where_the_weight_is():
    surface = Surface(lambda point: np.array([point[0] ** 2.0]), 1)
    weights = {(x,): 1000.0 if x == 30 else 1.0 for x in range(1, 101)}
    surface.cover(weights)
    assert surface((30,)) == pytest.approx(1 + 9999 * 29 / 99)
    surface.split(*next(iter(surface.errors(weights).items())))
    assert surface((30,)) == 900 and sorted(surface.samples) == [(1,), (30,), (100,)]


def test_interpolated_steps_give_the_times_of_simulating_each(tmp_path):
    options = {"concurrency": 3, "num_requests": 6, "prompt_tokens": 20, "new_tokens": 8, "chunk_tokens": 32}
    options |= {"step_overhead_ms": 0, "token_overhead_ms": 0, "request_overhead_ms": 0}
    sampled, exact = (
        tapein.model(write_config(tmp_path, LLAMA), "edge", every_token=x, **options) for x in (False, True)
    )
    assert (sampled.ttft_ms, sampled.tpot_ms) == pytest.approx((exact.ttft_ms, exact.tpot_ms), rel=0.02)
    assert sampled.samples < exact.samples and sampled.interpolation_error < 0.02
    assert exact.time_ns == pytest.approx(sum(x.time_ns for x in exact.steps)) and not exact.result.findings
    json.dumps(sampled.to_dict(), allow_nan=False)


def test_a_sweep_finds_the_most_throughput_within_a_latency(serve, tmp_path, tapein_command):
    load = "--prompt-tokens", 1, "--new-tokens", 4, "--length-spread", 0, "--token-overhead-ms", 0
    goals = "--vary", "concurrency=1,4,16", "--limit", "tpot_ms<=15", "--maximize", "tokens_per_s_per_chip"
    model = write_config(tmp_path, LLAMA)
    outcome = tapein_command(
        "sweep", model, "--chip", "edge", *load, *goals, "-j", 0, "--out", tmp_path / "out.csv"
    )
    assert outcome.status == 0 and "<= 15: concurrency=4" in outcome.out


def test_validate_scores_both_times_of_a_server(serve, tmp_path, tapein_command):
    write_config(tmp_path, LLAMA)
    (tmp_path / "mine.csv").write_text(
        "chip,model,prompt,generate,concurrency,ttft_ms,tpot_ms\nedge,config.json,30,5,1,90,22\n"
    )
    rows = json.loads(tapein_command("validate", tmp_path / "mine.csv", "--json").out)["rows"]
    step_ms, request_ms = Policy.step_overhead_ms + Policy.token_overhead_ms, Policy.request_overhead_ms
    assert {x["kind"]: (x["measured_ns"], x["predicted_ns"]) for x in rows} == {
        "serving ttft": pytest.approx((90e6, (request_ms + step_ms + 40) * 1e6)),
        "serving tpot": pytest.approx((22e6, (step_ms + 11) * 1e6)),
    }


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.7500000,1200,7\n2023-11-17 00:00:01.25,3,0\n",
        "\ufeffArrival (s); Prompt tokens; New tokens\r\n\r\n11,5;3;1\r\n10;1 200;7\r\n",
        "ArrivalMs,PromptTokens,NewTokens\n0,1200,7\n1500,3,1\n",
        'arrival_ms,input_length,output_length\n0,"1,200",7\n1500,3.0,1\n',
    ],
)
def test_traces_read_as_people_save_them(tmp_path, text):
    (tmp_path / "trace.csv").write_bytes(text.encode())
    assert read_trace(tmp_path / "trace.csv") == [(0, 1200, 7), (1500, 3, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt_tokens,new_tokens\n1,2", "no column of arrival times"),
        ("arrival_s,prompt_tokens,new_tokens\n", "no requests"),
        ("arrival_s,prompt_tokens,new_tokens\nsoon,1,2", "trace.csv:2: arrival_s"),
        ("arrival_s,prompt_tokens,new_tokens\n#DIV/0!,1,2", "trace.csv:2: arrival_s"),
        ("arrival_s,prompt_tokens,new_tokens\n0,-1,2", "trace.csv:2: prompt_tokens"),
        ("arrival_s,prompt_tokens,new_tokens\n0,1.000,2", "thousands or decimals"),
    ],
)
def test_a_faulty_trace_is_refused_by_its_line(tmp_path, text, message):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(tapein.InputError, match=message):
        read_trace(tmp_path / "trace.csv")
