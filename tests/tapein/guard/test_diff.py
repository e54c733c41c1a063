import json
from pathlib import Path

import pytest
from sample_kernels import run_copy, run_matmul
from tiny_models import LLAMA

import tapein

STORED = Path(__file__).parents[2] / "data" / "result_v1.json"


@pytest.fixture
def saved(tmp_path):
    def save(name, n, with_matmul=False, change=lambda document: None, **overrides):
        dev = tapein.Device(overrides=overrides)
        run_copy(dev, n, 4096)
        if with_matmul:
            run_matmul(dev, 16, 16, 16, (16, 16, 16))
        document = dev.result().to_dict()
        change(document)
        (tmp_path / name).write_text(json.dumps(document), encoding="utf-16")  # as PowerShell's > does
        return tmp_path / name

    return save


def test_the_waits_add_up_to_the_change_and_name_its_cause(saved, tapein_command):
    files = saved("old", 1 << 20), saved("new", 1 << 20, **{"hbm.bandwidth_gb_s": 820})
    diff = json.loads(tapein_command("diff", *files, "--json").out)
    time = diff["totals"]["time_ns"]
    assert sum(diff["waits_ns"].values()) == pytest.approx(time["new"] - time["old"], abs=0.01)
    assert next(iter(diff["waits_ns"])) == "hbm"
    assert diff["notes"] == ["the chip changed (hbm.bandwidth_gb_s 1640 -> 820)"]


def test_launches_that_changed_came_or_went(saved, tapein_command):
    plain, more = saved("old", 4096), saved("new", 40960, with_matmul=True)
    for files, status in (((plain, more), "added"), ((more, plain), "removed")):
        launches = json.loads(tapein_command("diff", *files, "--json").out)["launches"]
        assert {x["name"]: x["status"] for x in launches} == {"copy": "changed", "matmul": status}
    assert "No launch changed" in tapein_command("diff", plain, plain).out


@pytest.mark.parametrize(
    ("new_ns", "limit", "status"),
    [(1020, "2%", 0), (1021, "2%", 1), (500, "0", 0), (1021, "0.03", 0), (1, "2", 2)],
)
def test_fail_above(new_ns, limit, status, saved, tapein_command):
    old, new = (
        saved(str(t), 8, change=lambda document, t=t: document.update(time_ns=t)) for t in (1000, new_ns)
    )
    assert tapein_command("diff", old, new, "--fail-above", limit).status == status


def test_a_new_run_that_is_wrong_fails(saved, tapein_command):
    assert (
        tapein_command("diff", saved("old", 8), saved("new", 8, change=lambda x: x.update(ok=False))).status
        == 1
    )


def test_names_stay_text_in_markdown(saved, tapein_command):
    new = saved("new", 8, change=lambda document: document["launches"][0].update(name="<b>|@all\n[x](y)"))
    out = tapein_command("diff", saved("old", 8), new, "--markdown").out
    assert r"| &#60;b>&#124;&#64;all \[x\](y) | 0 -> 1 |" in out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.pop("launches"), "it has no 'launches'"),
        (lambda document: document.update(time_ns=float("nan")), "nan is not a time"),
        (lambda document: document.update(schema_version=7), "Upgrade"),
    ],
)
def test_a_bad_result_file_is_refused(change, message, saved, tapein_command):
    outcome = tapein_command("diff", saved("old", 8), saved("bad.json", 8, change=change))
    assert outcome.status == 2 and "bad.json" in outcome.err and message in outcome.err


def test_a_result_of_version_1_opens(saved, tapein_command):
    outcome = tapein_command("diff", STORED, saved("new", 8))
    assert outcome.status == 0 and "removed" in outcome.out


def test_other_options_of_a_model_are_noted(tapein_command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    for name, flags in (("old", ()), ("new", ("--batch", 2, "--weights", "fp8"))):
        arguments = "model", tmp_path, "--prompt-tokens", 2, "--new-tokens", 1, "--chip", "edge", "--json"
        (tmp_path / name).write_text(tapein_command(*arguments, *flags).out)
    assert (
        "batch 1 -> 2, weights unset -> fp8" in tapein_command("diff", tmp_path / "old", tmp_path / "new").out
    )
