"""Candidates that were written for a GPU."""

import pytest
from audit_harness import shared_child

pytest.importorskip("torch")

MATRIX = "torch.randn(12, 20)"


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    with shared_child("torch_candidates.py", folder, ["torch", "triton"], "import torch") as run:
        yield run


@pytest.mark.parametrize(
    ("name", "inputs", "answer", "failed"),
    [
        ("doubles", MATRIX, "2 * x", ""),
        ("doubles", f"{MATRIX}.bfloat16().T", "2 * x", ""),
        ("concatenates", f"{MATRIX}.bfloat16(), {MATRIX}.bfloat16()", "2 * torch.cat([x, y], 1)", ""),
        ("through_pointers", "torch.randn(32), torch.randn(32)", "x + y", ""),
        (
            "doubles",
            "torch.randn(70, generator=torch.Generator().manual_seed(int(rng.integers(999))))",
            "2 * x",
            "",
        ),
        ("relu_after", MATRIX, "2 * x.relu()", "host_work_after"),
        ("on_stream", MATRIX, "2 * x", "other_stream"),
        ("in_half", MATRIX, "2 * x", "wrong_output lower_precision"),
        ("lazy", MATRIX, "2 * x", "lazy_output"),
        ("patches_events", MATRIX, "2 * x", "patched_timer"),  # last, since the patch stays
    ],
)
def test_verdict(audit, name, inputs, answer, failed):
    report = audit(name, inputs, answer)
    assert report.failed == failed.split(), str(report)
