"""`tapein list` and `tapein chips`."""

import inspect
import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sim_engine.base.errors import InputError
from sim_engine.base.units import format_bytes, format_rate

from ...reports.tables import format_table
from .. import options
from ..output import print_json, working

if TYPE_CHECKING:
    from hw_models.chip import Chip


def list_benches(
    only: Annotated[
        str | None, typer.Argument(metavar="BENCH|FILE.py[:NAME]", help="Describe this one in full.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the installed benches and their parameters."""
    from ...runtime.benches import find_bench, installed_benches

    if only is None:
        benches = installed_benches()
    else:
        with working(as_json):
            bench = find_bench(only)
        benches = {bench.name: bench}
    if as_json:
        listed = [
            {"name": name, "summary": x.summary, "parameters": x.defaults} for name, x in benches.items()
        ]
        print_json({"schema_version": 1, "benches": json.loads(json.dumps(listed, default=str))})
        return
    for name, bench in benches.items():
        defaults = " ".join(
            key if value is None else f"{key}={value}" for key, value in bench.defaults.items()
        )
        text = bench.summary if only is None else inspect.getdoc(bench.function)
        print(f"{name}: {text}" if text else name)
        print(textwrap.fill(defaults, 100, initial_indent="    ", subsequent_indent="    "))


def show_chips(
    name: Annotated[str | None, typer.Argument(metavar="NAME|FILE", help="The chip to print.")] = None,
    overrides: options.Overrides = None,
    draw: Annotated[
        str | None, options.option("--draw", "FILE.svg", "Draw the chip as a block diagram.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the presets, print one chip as a commented file to edit, or draw it."""
    from hw_models.chip_file import DEFAULT_CHIP, chip_to_toml, load_chip, preset_names

    if name or overrides or draw is not None:
        chip = load_chip(name or DEFAULT_CHIP, options.parse_pairs(overrides, "--set"))
        if draw is not None:
            _draw(chip, draw)
        if as_json:
            print_json(chip.model_dump(mode="json"))
        else:
            print(chip_to_toml(chip) if draw is None else f"wrote {draw}\n", end="")
        return
    chips = [load_chip(preset) for preset in preset_names()]
    if as_json:
        print_json({"schema_version": 1, "chips": [chip.model_dump(mode="json") for chip in chips]})
        return
    header = ["chip", "PEs", "16-bit", "TCM", "shared SRAM", "main memory", "its speed", "description"]
    print(format_table(header, map(_chip_row, chips)))
    print(
        "\nTo make your own: tapein chips npu16 > mine.toml\nTo see one: tapein chips npu16 --draw npu16.svg"
    )


def _draw(chip: "Chip", path: str) -> None:
    from ...reports.views.block_diagram import write_block_diagram

    if Path(path).suffix.lower() not in ("", ".svg"):
        raise InputError(f"--draw {path}: the diagram is an SVG file. Give a name that ends in .svg.")
    write_block_diagram(chip, path)


def _chip_row(chip: "Chip") -> tuple[str, ...]:
    from hw_models.hardware import Hardware
    from hw_models.part import MemoryLevel

    hardware = Hardware(chip)
    memory, levels = (
        hardware.memory,
        [x for x in hardware.shared if isinstance(x, MemoryLevel) and x.is_present],
    )
    return (
        chip.name,
        _so_many(chip.dies.count, str(chip.pes_per_die)),
        format_rate(chip.matrix_flops_per_ns("bf16") * 1e9, "FLOP"),
        format_bytes(chip.tcm_bytes),
        " + ".join(_so_many(x.server_count(1), format_bytes(x.spec.size_mib * 2**20)) for x in levels),
        f"{format_bytes(hardware.memory_bytes)} {memory.label if memory.is_dram else 'on chip'}",
        format_rate(memory.peak_bytes_per_ns * 1e9, "B"),
        chip.description,
    )


def _so_many(count: int, each: str) -> str:
    return f"{count} x {each}" if count > 1 else each


COMMANDS = {"list": list_benches, "chips": show_chips}
