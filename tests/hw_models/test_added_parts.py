"""An engine, an op and a memory level from another package, as every view shows them."""

import csv
import importlib
import json
import subprocess
import sys

import pytest

import tapein
from hw_models.chip_file import chip_to_toml


@pytest.fixture
def chip(own_parts):
    return own_parts / "rotating_npu.toml"


@pytest.fixture
def rotate(own_parts):
    return importlib.import_module("own_parts").rotate


def test_the_engine_times_the_op_and_is_the_bound(chip, rotate):
    result = tapein.run(rotate, chip, verify_data=True, blocks=64)
    ops = [x for x in result.engine.op_log if x.op_name == "hadamard"]
    # 9 stages of 16 x 256 butterflies, 64 at a time.
    assert {(x.component_id.partition(".")[2], x.params["cycles"]) for x in ops} == {("pe_butterfly", 9 * 64)}
    assert result.ok and result.verified
    assert result.statistics.busy_ns["butterfly"] == 4 * 576
    assert "bound by butterfly engine" in str(result)
    assert result.costs.area_by_part_mm2["butterfly"] == pytest.approx(16 * 64 * 900e-6)
    assert result.costs.energy_by_part_j["butterfly"] == pytest.approx(64 * 576 * 64 * 0.4e-12)
    for unit, waits_ns in result.statistics.waits_ns.items():
        assert result.statistics.busy_ns[unit] + sum(waits_ns.values()) == pytest.approx(result.time_ns)


def test_without_the_engine_the_vector_unit_runs_the_op(rotate):
    result = tapein.run(rotate, verify_data=True, blocks=2)
    assert result.verified
    assert {x.component_id for x in result.engine.op_log if x.op_name == "hadamard"} == {
        "pe0.pe_math",
        "pe8.pe_math",
    }


def test_the_memory_level_spares_the_hbm_and_is_priced(own_parts):
    job = {"m": 256, "n": 256, "k": 256, "block_m": 64, "block_n": 64, "block_k": 64, "split_k": 1}
    plain, cached = (tapein.run("gemm", overrides=x, **job) for x in ({}, {"stacked.bandwidth_gb_s": 100}))
    operand_bytes = 256 * 256 * 2
    assert (plain.hbm_read_bytes, cached.hbm_read_bytes) == (8 * operand_bytes, 2 * operand_bytes)
    assert cached.statistics.bound == "stacked"
    assert cached.statistics.busy_ns["stacked"] == pytest.approx(9 * operand_bytes / 100)
    assert cached.costs.energy_by_part_j["stacked"] == pytest.approx(9 * operand_bytes * 8 * 0.9e-12)


def test_what_if_the_trace_and_the_report_show_both(chip, own_parts, tapein_command, tmp_path):
    bench = own_parts / "own_parts.py"
    files = "--trace", tmp_path / "t.json", "--report", tmp_path / "r.html"
    outcome = tapein_command(
        "run", bench, "--chip", chip, "-p", "blocks=64", "--what-if", "--profile", *files
    )
    assert outcome.status == 0, outcome.err
    assert "--set butterfly.lanes=128" in outcome.out and "--set stacked.size_mib=512" in outcome.out
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert "butterfly engine" in {x["args"].get("name") for x in events if x["ph"] == "M"}
    assert sum(x.get("cat") == "butterfly" for x in events) == 64
    page = (tmp_path / "r.html").read_text()
    assert "pe0 butterfly" in page and "Stacked cache" in page


def test_a_new_process_sweeps_its_keys_and_replays_its_log(chip, own_parts, rotate, tmp_path):
    def command(*args):
        done = subprocess.run(
            [sys.executable, "-m", "tapein", *map(str, args)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    out = tmp_path / "lanes.csv"
    command(
        "sweep", own_parts / "own_parts.py", "-p", "blocks=64", "--vary", "butterfly.lanes=8,16", "--out", out
    )
    slow, fast = sorted(
        csv.DictReader(out.read_text().splitlines()), key=lambda row: int(row["butterfly.lanes"])
    )
    assert float(slow["time_ns"]) > 1.8 * float(fast["time_ns"])
    tapein.run(rotate, chip, verify_data=True, blocks=2).engine.op_log.save(tmp_path / "run.tape")
    assert "verified  yes" in command("replay", tmp_path / "run.tape")


def test_a_printed_chip_explains_their_keys_and_loads_again(chip, tmp_path):
    text = chip_to_toml(tapein.load_chip(chip))
    assert "# The butterfly engine of each PE.\n[butterfly]\nlanes = 64" in text
    (tmp_path / "again.toml").write_text(text)
    assert tapein.load_chip(tmp_path / "again.toml").added_parts == tapein.load_chip(chip).added_parts


def test_an_empty_section_adds_the_part_with_its_defaults(own_parts, tmp_path):
    (tmp_path / "chip.toml").write_text("[butterfly]\n")
    assert tapein.load_chip(tmp_path / "chip.toml").value_of("butterfly.lanes") == 64


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"butterfly.lanes": 0}, r"butterfly\.lanes = 0: should be greater than 0"),
        ({"butterfly.lane": 4}, r"unknown chip key 'butterfly\.lane'\. Did you mean 'butterfly\.lanes'"),
        ({"sorter.width": 4}, r"If \[sorter\] is a part from another package, install that"),
    ],
)
def test_a_wrong_key_is_named(own_parts, overrides, message):
    with pytest.raises(tapein.InputError, match=message):
        tapein.load_chip(overrides=overrides)


def test_a_built_in_op_cannot_be_redefined():
    with pytest.raises(tapein.InputError, match="'add' is a built-in op"):
        tapein.define_op("add", abs)
