"""A quick sample of the shipped rows guards the figures in docs/accuracy.md.

The limits are the sample's own errors with a little slack. If a change passes one, run `tapein validate`,
refit if need be, and bring the page and the limit up to date together.
"""

import pytest

import tapein
from tapein.accuracy.predict import predictor
from tapein.accuracy.scores import score
from tapein.accuracy.selection import select_cases
from tapein.accuracy.table import read_tables
from tapein.interop import audience


@pytest.mark.parametrize(
    ("table", "chip", "where", "most_pct"),
    [
        ("gemm", "a100", {}, 11),
        ("gemm", "h100", {}, 13),
        pytest.param("attention", "a100", {"phase": "prefill"}, 16, marks=pytest.mark.slow),
        pytest.param("attention", "h100", {"phase": "prefill"}, 7, marks=pytest.mark.slow),
        ("attention", "h100", {"phase": "decode"}, 10),
        pytest.param("hbm2", "hbm2-probe", {}, 2, marks=pytest.mark.slow),
    ],
)
def test_a_sample_keeps_its_error(table, chip, where, most_pct):
    cases = select_cases(read_tables([table]).rows, chip, where=where, max_us=80, sample=12)
    with predictor() as predict:
        found = score(predict(cases))
    assert found.rows == 12
    assert found.mean_pct < most_pct < found.roofline_mean_pct / 2


@pytest.mark.slow
@pytest.mark.parametrize(("bench", "most_pct"), [("softmax", 25), ("layernorm", 34)])
def test_eager_row_kernels_keep_their_error_on_the_h200(bench, most_pct):
    torch = pytest.importorskip("torch")

    def error(row):
        dtype = {"bf16": torch.bfloat16, "f32": torch.float32}[row.parameters["dtype"]]
        rows, cols = row.parameters["rows"], row.parameters["cols"]
        with tapein.Device("h200", timing_only=True, sanitize=False) as dev, audience.everyone():
            x, weight = (torch.empty(shape, dtype=dtype, device="cuda") for shape in ((rows, cols), cols))
            x.softmax(-1) if bench == "softmax" else torch.layer_norm(
                x, (cols,), weight, torch.empty_like(weight)
            )
        return abs(dev.result().time_ns / row.measured_ns - 1)

    errors = [error(row) for row in read_tables(["torch_kernels"]).rows if row.bench == bench]
    assert len(errors) == 7 and 100 * sum(errors) / 7 < most_pct
