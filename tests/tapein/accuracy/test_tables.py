"""Reading tables of measurements as people save them, and choosing rows."""

import pytest

from sim_engine.base.errors import InputError
from tapein.accuracy.layouts import plain_roofline_ns
from tapein.accuracy.selection import select_cases
from tapein.accuracy.table import read_tables
from tapein.api import load_chip

CLEAN = "chip,dtype,m,n,k,latency_us\nH100,bf16,64,2048,128,1234.5\nH100,bf16,8,16,32,2.125\n"


@pytest.fixture
def table(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "mine.csv"
        path.write_bytes(text.encode(encoding))
        return read_tables([path])

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN + "Total,,72,2064,160,1236.625\n", "utf-8"),
        (CLEAN.replace("\n", "\r\n\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        ("My runs, March\n,,,\n" + CLEAN.upper().replace(",", " , ") + ",,,,,\n# the end\n", "utf-8"),
        (CLEAN.replace("latency_us", "Latency (µs)").replace("2048", '"2,048"'), "cp1252"),
        (CLEAN.replace("1234.5", '"1,234.5"').replace("64", "64.0"), "utf-8"),
        (CLEAN.replace("_us", "_ms").replace("1234.5", "1.2345").replace("2.125", "2.125e-3"), "utf-8"),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(table, text, encoding):
    rows = table(text, encoding).rows
    assert [row.measured_ns for row in rows] == pytest.approx([1_234_500, 2125])
    assert rows[0].parameters == {"dtype": "bf16", "m": 64, "n": 2048, "k": 128}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("m,n,k,latency\n1,1,1,1\n", "no header"),
        ("m,n,k,latency_us\n", "no rows"),
        ("m,n,k,latency_us\n1,1,1,2\n1,1,1,0\n", "mine.csv:3: latency_us = '0'"),
        ("m,n,k,latency_us\n1,1,1,nan\n", "mine.csv:2: latency_us = 'nan'"),
        ("m,n,k,latency_us\n1,,1,2\n", "mine.csv:2: this row has no value for 'n'"),
        ("m,n,k,latency_us\n1,-4,1,2\n", "mine.csv:2: bench 'gemm': n = -4"),
        ("m,n,k,latency_us\n1,1,1,2,5\n", "mine.csv:2: this row has more cells"),
        ("m,n,k,m,latency_us\n1,1,1,2,5\n", "'m' appears twice"),
        ("m,n,k,time_ns,latency_us\n1,1,1,2,5\n", "several columns of times"),
        ("rows,cols,latency_us\n1,1,2\n", "Add a 'bench' column"),
        ("bench,latency_us\nsofmax,2\n", "Did you mean 'softmax'"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(table, text, message):
    with pytest.raises(InputError, match=message):
        table(text)


def test_a_bench_column_mixes_benches_and_unknown_columns_are_reported(table):
    found = table("bench,rows,cols,m,colour,time_ns\nsoftmax,4,8,,red,10\ngemm,,,2,,20\n")
    assert [(row.bench, row.parameters) for row in found.rows] == [
        ("softmax", {"rows": 4, "cols": 8}),
        ("gemm", {"m": 2}),
    ]
    assert found.notes[0].endswith("no parameter of the bench: colour")


def test_a_decoding_query_sees_every_key(table):
    (row,) = table("phase,heads,seq_q,seq_kv,causal,latency_us\ndecode,2,1,100,1,9\n").rows
    assert (row.kind, row.parameters["q_offset"]) == ("attention decode", 99)


def test_rows_that_the_bench_cannot_make_are_left_out_aloud(table):
    found = table("run_bytes,total_bytes,streams,elapsed_ns\n64,64,1,31\n64,640,8,99\n")
    assert [row.chip for row in found.rows] == ["hbm2-probe"]
    assert "left out 1 of its rows" in found.notes[0]


def test_a_chip_takes_its_own_rows_or_those_that_it_is_given():
    rows = read_tables(["gemm"]).rows
    assert {case.chip.name for case in select_cases(rows)} == {"a100", "h100"}
    assert {case.row.chip for case in select_cases(rows, load_chip("a100", {"name": "a100-fitted"}))} == {
        "A100"
    }
    assert {case.chip.name for case in select_cases(rows, "h200", where={"chip": "h100"})} == {"h200"}
    with pytest.raises(InputError, match="--where chip=a100"):
        select_cases(rows, "h200")


def test_a_sample_is_spread_over_the_measured_times(table):
    rows = table("m,n,k,time_ns\n" + "".join(f"1,1,1,{time}\n" for time in range(12, 0, -1))).rows
    assert [case.row.measured_ns for case in select_cases(rows, "edge", sample=3)] == [11, 7, 3]


def test_the_plain_roofline_uses_published_peaks():
    chip = load_chip("a100")
    assert plain_roofline_ns("gemm", {"m": 4096, "n": 4096, "k": 4096}, chip) == pytest.approx(
        2 * 4096**3 / 312e3, rel=1e-3
    )
    assert plain_roofline_ns("gemm", {"m": 1, "n": 1000, "k": 1000}, chip) == pytest.approx(2_004_000 / 2039)


def test_the_rows_that_no_fit_has_seen_are_scored_apart_from_the_fitted_ones():
    unseen, fitted = read_tables(["torch_kernels"]), read_tables(["gemm", "attention"])
    assert (len(unseen.rows), unseen.notes) == (80, [])
    assert {row.timer for row in unseen.rows} == {"graph"}
    assert not {row.kind for row in unseen.rows} & {row.kind for row in fitted.rows}
