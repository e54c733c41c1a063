"""The output of `tapein diff`, as text or as Markdown for a pull request."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sim_engine.base.units import format_bytes, format_joules, format_ns

from ..reports.tables import format_table
from ..reports.verdict import NAMES
from .changes import format_change, relative_change

_MAX_LAUNCHES = 30
_CAUSES_SHOWN = 3
_TOTALS: dict[str, tuple[str, Callable[[float], str]]] = {
    "time_ns": ("time", format_ns),
    "ttft_ms": ("first token", lambda time_ms: format_ns(time_ms * 1e6)),
    "tpot_ms": ("each later token", lambda time_ms: format_ns(time_ms * 1e6)),
    "tokens_per_s": ("tokens a second", "{:.4g}".format),
    "energy_j": ("energy", format_joules),
    "area_mm2": ("area", "{:.4g} mm2".format),
    "flops": ("flops", "{:.4g}".format),
    "hbm_read_bytes": ("read from HBM", format_bytes),
    "hbm_write_bytes": ("written to HBM", format_bytes),
}


def format_diff(diff: Mapping[str, Any], markdown: bool = False) -> str:
    table, escape = (_markdown_table, _escaped) if markdown else (format_table, str)
    time = diff["totals"]["time_ns"]
    change = format_change(relative_change(time["old"], time["new"]))
    headline = f"simulated time {format_ns(time['old'])} -> {format_ns(time['new'])} ({change})"
    remarks = [*(f"FAILED: {failure}" for failure in diff["failures"]), *diff["notes"]]
    if diff["waits_ns"]:
        remarks.append(f"on the {NAMES[diff['unit']]}: {_causes(diff)}")
    marked = [f"{'- ' if markdown else '  '}{escape(remark)}" for remark in remarks]
    blocks = ["\n".join([f"### {headline}" if markdown else headline, *marked])]
    totals = [
        [
            _TOTALS[key][0],
            *map(_TOTALS[key][1], (x["old"], x["new"])),
            format_change(relative_change(x["old"], x["new"])),
        ]
        for key, x in diff["totals"].items()
        if x["old"] or x["new"]
    ]
    blocks.append(table(["total", "old", "new", "change"], totals))
    launches = diff["launches"]
    if launches:
        blocks.append(
            table(
                ["kernel", "launches", "old", "new", "change", "why"],
                list(map(_launch_row, launches[:_MAX_LAUNCHES])),
            )
        )
    if len(launches) > _MAX_LAUNCHES or not launches:
        blocks.append(
            f"{len(launches) - _MAX_LAUNCHES} more kernels changed." if launches else "No launch changed."
        )
    return "\n\n".join(blocks)


def _causes(part: Mapping[str, Any]) -> str:
    ranked = list(part["waits_ns"].items())[:_CAUSES_SHOWN]
    return ", ".join(
        f"{'busy' if cause == 'busy' else NAMES.get(cause, cause) + ' wait'} {'+' if time_ns > 0 else ''}{format_ns(time_ns)}"
        for cause, time_ns in ranked
        if abs(time_ns) >= 0.02 * abs(ranked[0][1])
    )


def _launch_row(launch: Mapping[str, Any]) -> list[str]:
    old, new = launch["old_launches"], launch["new_launches"]
    times = [format_ns(launch[key]) if count else "" for key, count in (("old_ns", old), ("new_ns", new))]
    change = [launch["status"], ""]
    if launch["status"] == "changed":
        change = [format_change(relative_change(launch["old_ns"], launch["new_ns"])), _causes(launch)]
    return [launch["name"], str(new) if old == new else f"{old} -> {new}", *times, *change]


def _escaped(text: str) -> str:
    """Names come from users' code, and must not become markup, links or mentions."""
    entities = re.sub(r"[&<@#|]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
    return re.sub(r"([\\`*_\[\]~$])", r"\\\1", entities).replace("://", "&#58;//")


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
