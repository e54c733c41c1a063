import json
import re
import sys

import pytest
from sweep_cases import read_rows, write_bench

import tapein
from tapein.sweeps import sweep as sweep_in_python

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 256,
}
WORKLOAD = """
[jobs.llm]
model = "tiny/config.json"
prompt_tokens = 8
new_tokens = 2

[Jobs.small]
Bench = "mine.py"
n = 8
repeat = "3"
"""


@pytest.fixture
def sweep(tapein_command, tmp_path, monkeypatch):
    write_bench(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *args: tapein_command("sweep", "-j", 0, "--out", "out.csv", *args)


def test_rows_are_those_of_single_runs_and_a_failure_is_a_row(sweep):
    done = sweep("mine.py", "--vary", "PE.count=0,2", "--vary", "pe.tcm_kib=1,64", "--vary", "n=4,8")
    rows = read_rows("out.csv")
    assert (done.status, len(rows)) == (0, 8)
    assert all("pe.count = 0" in row["error"] and not row["time_ns"] for row in rows[:4])
    assert all("TCM" in row["error"] for row in rows[4:6])
    for row, n in zip(rows[6:], (4, 8)):
        alone = tapein.run("mine.py", overrides={"pe.count": 2, "pe.tcm_kib": 64}, n=n)
        figures = [float(row[key]) for key in ("time_ns", "energy_j", "area_mm2")]
        assert figures == [alone.time_ns, alone.energy_j, alone.area_mm2]
        assert (row["bottleneck"], row["error"]) == (alone.statistics.bound, "")
    assert "8 points, 6 failed" in done.out
    assert "chosen for the least time_ns: pe.count=2 pe.tcm_kib=64 n=4" in done.out


def test_exceptions_and_wrong_answers_are_never_chosen_and_text_stays_text(sweep):
    done = sweep("mine.py", "--vary", "word=raise,wrong,=1+1", "--verify-data", "--json")
    raised, wrong, good = read_rows("out.csv")
    assert re.search(r"mine.py:\d+: RuntimeError: no good", raised["error"])
    assert wrong["error"].startswith("verification failed")
    assert good["word"] == "'=1+1"
    assert [row["word"] for row in json.loads(done.out)["front"]] == ["=1+1"]
    assert json.loads(sweep("mine.py", "--vary", "word==1+1", "--verify-data", "--json").out)["resumed"] == 1


def test_limits_and_objectives_choose_among_the_same_rows(sweep):
    grid = "mine.py", "--vary", "pe.count=1:16:x2", "-p", "n=64"
    found = json.loads(sweep(*grid, "--limit", "pe.count<8", "--maximize", "area_mm2", "--json").out)
    assert found["best"]["pe.count"] == 4
    none = sweep(*grid, "--limit", "area_mm2<=1")
    assert none.status == 1
    assert "5 from an earlier run" in none.out
    assert "the nearest is pe.count=1" in none.out


def test_a_workload_mixes_a_model_and_a_bench(sweep, tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(TINY_LLAMA))
    (tmp_path / "jobs.toml").write_text(WORKLOAD, encoding="utf-8-sig", newline="\r\n")
    grid = "jobs.toml", "--vary", "pe.count=0,4", "--vary", "llm.batch=2"
    assert sweep(*grid, "--minimize", "llm.tpot_ms").status == 0
    failed, row = read_rows("out.csv")
    options = {"overrides": {"pe.count": 4}}
    model = tapein.model("tiny/config.json", batch=2, prompt_tokens=8, new_tokens=2, **options)
    bench = tapein.run("mine.py", n=8, **options)
    assert (failed["llm.tpot_ms"], float(row["llm.tpot_ms"])) == ("", model.tpot_ms)
    assert float(row["small.time_ns"]) == bench.time_ns
    assert float(row["time_ns"]) == pytest.approx(model.time_ns + 3 * bench.time_ns)
    assert float(row["energy_j"]) == pytest.approx(model.energy_j + 3 * bench.energy_j)
    assert "Did you mean 'llm.tpot_ms'" in sweep(*grid, "--minimize", "llm.tpot_m").err


def test_a_script_gets_the_varied_values_as_arguments(sweep, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, numpy as np\nfrom mine import double\nn = int(sys.argv[2])\n"
        "x = np.ones(64 * n, np.float32)\ndouble[(n,)](x, np.empty_like(x), BLOCK=64)\nassert n < 3, 'too many'\n"
    )
    assert sweep("exec:script.py", "--vary", "n=1:3", "--", "--size", "{n}").status == 0
    rows = read_rows("out.csv")
    assert [row["hbm_bytes"] for row in rows] == ["512", "1024", ""]
    assert rows[2]["error"] == "AssertionError: too many"


@pytest.mark.parametrize(
    ("vary", "warns"),
    [
        ("hbm.bandwidth_gb_s=800,1600", True),
        ("clock_ghz=1,2", True),
        ("clock_ghz,energy.process_scale=1/1,2/1.5", False),
        ("hbm.stacks=2,4", False),
        ("chip=edge,npu16", False),
        ("n=1,2", False),
    ],
)
def test_a_key_that_costs_nothing_is_warned_of(sweep, vary, warns):
    done = sweep("mine.py", "--vary", vary)
    assert (done.status, "costs nothing" in done.err) == (0, warns)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("mine.py", "nothing is varied"),
        ("mine.py --vary pe.cuont=1", "Did you mean 'pe.count'"),
        ("mine.py --vary n=1 --set pe.count=0", "pe.count = 0"),
        ("mine.py --vary pe.count=1 -p n=x", "n = x"),
        ("mine.py --vary n=1 --limit aera_mm2<4", "Did you mean 'area_mm2'"),
        ("mine.py --vary n=1 --limit area_mm2", "in quotes"),
        ("mine.py --vary n=1 --minimize bottleneck", "holds words"),
        ("mine.py --vary n=1:1000 --vary pe.count=1:1000", "--search"),
        ("mine.py --vary n=1 --search 0", "--search 0"),
        ("mine.py --vary n=1 --precision gone.toml", "gone.toml"),
        ("mine.py --vary chip=npu61", "Did you mean 'npu16'"),
        ("gone.onnx --vary pe.count=1", "cannot read the model gone.onnx"),
        ("gemmm --vary n=1", "Did you mean 'gemm'"),
        ("gone.toml --vary n=1", "cannot read the workload file"),
        ("model:llama3-8b --vary pe.count=1 -p bacth=2", "Did you mean 'batch'"),
    ],
)
def test_bad_input_is_refused_before_any_file_is_written(sweep, tmp_path, args, message):
    done = sweep(*args.split())
    assert (done.status, (tmp_path / "out.csv").exists()) == (2, False)
    assert message in done.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version = 2", "reads version 1"),
        ("[jobs.a]\nn = 1", "exactly one of"),
        ("[jobs.a]\nbench = 3", "bench = 3"),
        ("[jobs.a]\nbench = 'gemm'\nrepeat = 0", "repeat = 0"),
        ("[jobs.a]\nbench = 'gemm'\nmm = 1", "no parameter 'mm'"),
        ("[[jobs]]\nbench = 'gemm'\n[[jobs]]\nbench = 'gemm'", "two jobs are named 'gemm'"),
        ("[jobs.'=a']\nbench = 'gemm'", "use letters"),
    ],
)
def test_a_bad_workload_file_is_refused(sweep, tmp_path, text, message):
    (tmp_path / "jobs.toml").write_text(text)
    done = sweep("jobs.toml", "--vary", "pe.count=1")
    assert done.status == 2
    assert message in done.err


def test_a_search_keeps_to_its_budget_comes_near_the_best_and_resumes(sweep):
    pytest.importorskip("optuna")
    space = {
        "pe.count": "1:64",
        "pe.tcm_kib": "64:6400:64",
        "hbm.stacks": "1:16",
        "noc.topology": ["mesh", "ring"],
    }

    def search(count, out):
        return sweep_in_python(
            "mine.py", space, out, search=count, minimize="area_mm2", limits="hbm.stacks>=4", workers=0
        )

    search(10, "a.csv")
    resumed, whole = search(48, "a.csv"), search(48, "b.csv")
    assert resumed.resumed == 10
    assert read_rows("a.csv") == read_rows("b.csv")
    assert len({tuple(row[key] for key in space) for row in read_rows("a.csv")}) == 48
    # The least is about 160 mm2, and the median point about 800.
    assert whole.best["hbm.stacks"] >= 4
    assert sorted(row["area_mm2"] for row in whole.rows)[12] < 350


def test_a_search_of_nearly_the_whole_grid_repeats_no_point(sweep):
    pytest.importorskip("optuna")
    sweep("mine.py", "--vary", "n=1:3", "--vary", "word=a,raise,b", "--search", 8)
    assert len({(row["n"], row["word"]) for row in read_rows("out.csv")}) == 8


def test_the_report_says_when_the_choice_would_not_hold(sweep, tmp_path):
    pytest.importorskip("matplotlib")
    area_mm2 = tapein.run("mine.py", overrides={"hbm.stacks": 2}).area_mm2
    grid = "mine.py", "-p", "n=64", "--vary", "hbm.stacks=1,2,8", "--vary", "word=<script>$x$"
    done = sweep(*grid, "--limit", f"area_mm2<={area_mm2 + 1}", "--report", "r.html", "--json")
    found, page = json.loads(done.out), (tmp_path / "r.html").read_text()
    checks = {check["doubt"]: check for check in found["scrutiny"]["checks"]}
    assert found["best"]["hbm.stacks"] == 2
    assert [row["hbm.stacks"] for row in found["scrutiny"]["neighbours"]] == [1, 8]
    assert found["scrutiny"]["h100"]["time_ns"] == tapein.run("mine.py", "h100", n=64).time_ns
    assert checks["tiles tuned for each chip"]["holds"]
    slower = tapein.run("mine.py", overrides={"hbm.stacks": 2, "hbm.sustained": 0.8}, n=64)
    assert checks["sustained memory and link speed -20%"]["chosen"]["time_ns"] == slower.time_ns
    dearer = checks["area of SRAM +20%"]
    assert dearer["chosen"]["area_mm2"] == pytest.approx(area_mm2 + 0.2 * 32 * 0.88 * 1.5)
    assert (dearer["holds"], dearer["winner"]["hbm.stacks"]) == (False, 1)
    assert "tapein sweep" in page and "--vary hbm.stacks=1,2,8" in page
    assert "&lt;script&gt;" in page and "<script" not in page
    assert [source[:5] for source in re.findall(r'src="(.*?)"', page)] == ["data:"] * 2
    assert len(read_rows("out.csv")) == 3


def test_a_report_with_nothing_to_choose_says_why(sweep, tmp_path):
    pytest.importorskip("matplotlib")
    assert sweep("mine.py", "--vary", "word=raise", "--report", "r.html").status == 1
    assert "every point failed" in (tmp_path / "r.html").read_text()


def test_a_damaged_or_respelled_table_resumes_with_each_row_once(sweep, tmp_path):
    out, grid = tmp_path / "out.csv", ("mine.py", "--vary", "n=1:5")
    sweep(*grid)
    whole = out.read_text()
    header, *lines = whole.splitlines()
    spreadsheet = "\r\n".join([header, lines[2], "", lines[0], lines[0], lines[3][:-9]]).replace(",", ";")
    out.write_text(spreadsheet, encoding="utf-8-sig", newline="")
    assert "2 from an earlier run" in sweep(*grid).out
    assert out.read_text() == whole
    assert "4 from an earlier run" in sweep("mine.py", "--vary", "n=2.0,3:6").out
    assert sorted(row["n"] for row in read_rows(out)) == list("123456")


def test_rows_of_another_question_are_neither_mixed_in_nor_overwritten(sweep, tmp_path):
    out, grid = tmp_path / "out.csv", ("mine.py", "--vary", "n=1,2")
    out.write_text("my,own\n")
    assert (sweep(*grid).status, out.read_text()) == (2, "my,own\n")
    assert sweep(*grid, "--restart").status == 0
    rows = out.read_text()
    assert "the chip changed" in sweep(*grid, "--set", "pe.count=2").err
    assert "parameters or options changed" in sweep(*grid, "-p", "word=x").err
    (tmp_path / "sweep_neighbour.py").write_text("BLOCK = 512\n")
    assert "sweep_neighbour.py changed" in sweep(*grid).err
    assert out.read_text() == rows
