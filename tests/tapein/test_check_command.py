import json
from pathlib import Path

import pytest

GOOD = '{"variant": [{"match": {"dtype": "f16", "batch": {"gt": 1}}, "value": "wide"}, {"match": {}, "value": "default"}]}'
MANY = json.dumps({"v": [{"match": {f"f{i}": 1}, "value": i} for i in range(40)]})


def test_installed_files_pass(tapein_command):
    outcome = tapein_command("check", "--json")
    document = json.loads(outcome.out)
    assert outcome.status == 0 and document["ok"]
    assert list(document) == ["schema_version", "ok", "checks", "errors", "stats"]
    assert {"gemm.rules.json", "npu16"} <= {Path(check["file"]).name for check in document["checks"]}


def test_example_plan_passes(tapein_command):
    assert (
        tapein_command("check", Path(__file__).parents[2] / "examples" / "mixed_precision.toml").status == 0
    )


@pytest.mark.parametrize(
    ("name", "text", "status", "kind", "error"),
    [
        ("a.rules.json", GOOD, 0, "rules", None),
        ("a.json", "\ufeff" + GOOD, 0, "rules", None),
        ("a.json", GOOD.replace('"gt"', '"over"'), 1, "rules", "unknown_operator"),
        ("a.json", GOOD.replace("{}", '{"batch": 1}'), 1, "rules", "missing_fallback"),
        ("a.json", GOOD.replace('{"gt": 1}', '{"in": []}'), 1, "rules", "unreachable_rule"),
        ("a.json", MANY, 2, "rules", "limit"),
        ("a.json", GOOD[:-1], 2, "unknown", "unreadable"),
        ("a.json", GOOD.replace("1", "NaN"), 2, "unknown", "unreadable"),
        ("a.json", "[]", 2, "unknown", "unreadable"),
        ("a.json", '{"profiles": [{"kernel": "gemm", "math": "f16"}]}', 0, "precision", None),
        ("a.json", '{"profiles": {"gemm": {}, "gemm": {}}}', 1, "unknown", "duplicate"),
        ("a.toml", '[defaults]\nmath = "f17"', 1, "precision", "unknown_dtype"),
        ("a.toml", 'extends = "edge"\n[pe]\ncount = 2', 0, "chip", None),
        ("a.toml", "[pe]\ncount = 0", 1, "chip", "invalid_chip"),
        ("a.toml", "clock = 1", 1, "chip", "invalid_chip"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_files(tapein_command, tmp_path, name, text, status, kind, error):
    (tmp_path / name).write_text(text, encoding="utf-8")
    outcome = tapein_command("check", tmp_path / name, "--json")
    document = json.loads(outcome.out)
    assert (outcome.status, document["ok"], document["checks"][0]["kind"]) == (status, not status, kind)
    assert [x["kind"] for x in document["errors"]] == [error] * bool(error)
    outcome = tapein_command("check", tmp_path / name)
    assert outcome.status == status and name in (outcome.err if status == 2 else outcome.out)


def test_every_file_is_checked_and_contexts_are_shown(tapein_command, tmp_path):
    (tmp_path / "a.rules.json").write_text('{"v": [{"match": {"n": {"neq": 7}}, "value": 1}]}')
    (tmp_path / "b.rules.json").write_text(GOOD)
    outcome = tapein_command("check", tmp_path)
    assert outcome.status == 1 and '{"n": 7}' in outcome.out and "2 files checked: 1 error" in outcome.out
    outcome = tapein_command("check", tmp_path / "none.json", tmp_path / "b.rules.json")
    assert outcome.status == 2 and "none.json" in outcome.err and "2 rules, 4 contexts" in outcome.out
