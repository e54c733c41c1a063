"""The text that a run prints: the verdict first, then why, then the launches."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hw_models.costs import Costs
from hw_models.hardware import Hardware
from sim_engine.base.units import (
    format_bytes,
    format_joules,
    format_ns,
    format_rate,
    format_shape,
    plural,
    printable,
)
from sim_engine.profiling.statistics import Statistics, combine

from .advice import next_step
from .decisions import decision_rows, format_precision_table
from .error_range import basis_of
from .modules import format_modules
from .scaling import scaling_rows
from .summary import Summary
from .tables import format_table

if TYPE_CHECKING:
    from ..results.launch_results import LaunchResult
    from ..results.result import BenchResult

NAMES = {
    "matrix": "matrix unit",
    "vector": "vector unit",
    "dma": "DMA",
    "noc": "NoC",
    "hbm": "HBM",
    "link": "chip links",
    "host": "host link",
    "atomics": "atomics on one cell",
    "semaphore": "semaphores",
    "latency": "memory latency",
    "launch": "launch overhead",
    "no_work": "no work",
    "room": "room on the PEs",
    "occupancy": "idle PEs",
    "turns": "waiting for turns",
}
"""Wait causes and bounds in words, and the parts of a saved result, which has no table of them."""
_MAX_FINDINGS = 20
_MAX_KERNELS = 30
_POWER_MARGIN = 1.05  # the clock is chosen from an estimate, made before the launch is simulated
_TILE_SIZE = re.compile(r"(?i:block)|^B[A-Z]$")


def in_words(name: str, labels: Mapping[str, str]) -> str:
    """A part, a wait's cause or a bound. `labels` are those of a launch's table of parts."""
    return labels.get(name) or NAMES.get(name, name)


def summarize(result: "BenchResult") -> Summary:
    about, chip = result.about, result.about["chip"]["name"]
    title = f"{about['bench']} on {chip}" if about.get("bench") else f"on {chip}"
    rows = []
    if result.launches:
        statistics = result.statistics
        bound = in_words(statistics.bound, statistics.labels)
        headline = f"{title}: {format_ns(result.time_ns)}, bound by {'the ' if bound.endswith('unit') else ''}{bound}"
        rows += [("why", statistics.note)] if statistics.note else []
        low, high = (format_ns(float(f"{x:.2g}")) for x in result.time_range_ns)
        rows.append(("range", f"{low} to {high}, four times in five; {basis_of(result.chip).words}"))
        rows += [("verified", text) for text in _verification(result)]
        rows.append(("next", next_step(result)))
        rows += clock_rows(result)
        rows += _performance(statistics) + scaling_rows(result) + _costs(result.costs, statistics.labels)
        if peak_bytes := about.get("peak_memory_bytes"):
            rows.append(("memory", f"{format_bytes(peak_bytes)} at the peak"))
    else:
        headline = f"{title}: nothing was launched"
    rows += decision_rows(about)
    if result.waived:
        kinds = ", ".join(sorted({finding.kind for finding in result.waived}))
        rows.append(("waived", f"{plural(len(result.waived), 'finding')} ({kinds}); --json lists them"))
    if about.get("assumed"):
        rows.append(
            ("assumed", f"values of {', '.join(about['assumed'])} were given for timing, not computed")
        )
    if about.get("ignored_options"):
        rows.append(("ignored", f"{', '.join(about['ignored_options'])}: no meaning on this chip"))
    given = " ".join(
        f"{key}={x}" for key, x in about.get("parameters", {}).items() if x is not None and x is not False
    )
    rows += [("with", printable(given))] if given else []
    findings = [str(finding) for finding in result.findings[:_MAX_FINDINGS]]
    if len(result.findings) > _MAX_FINDINGS:
        findings.append(f"and {len(result.findings) - _MAX_FINDINGS} more; --json lists them all")
    has_rules = any(fired["overridden"] for fired in about.get("rules", ()))
    is_steered = has_rules or about.get("tuning") is not None or bool(about.get("precision", {}).get("plan"))
    tables = format_modules(result.launches), format_launches(result.launches, is_steered)
    details = "\n".join(findings), *tables, format_precision_table(about)
    return Summary(headline, rows, [text for text in details if text])


def clock_rows(result: "BenchResult") -> list[tuple[str, str]]:
    activity, chip = result.statistics.activity, result.chip
    if not (throttled_ns := activity.get("throttled_ns")):
        return []
    clock_ghz = chip.clock_ghz * (1 - activity["lost_clock_ns"] / throttled_ns)
    share = min(throttled_ns / (result.activity_ns or 1), 1)
    when = f", for {share:.0%} of the time" if share < 0.995 else ""
    limit_w, power_w = Hardware(chip).power_limit_w or 0, result.power_w / result.costs.chips
    text = (
        f"the power limit of {limit_w:.0f} W lowers it from {chip.clock_ghz:.3g} to {clock_ghz:.3g} GHz{when}"
    )
    # The clock has a floor, and the HBM and leakage draw power at any clock.
    if power_w > _POWER_MARGIN * limit_w:
        text += f"; the chip still draws {power_w:.0f} W, so it does not meet the limit"
    return [("clock", text)]


def _shares(times_ns: dict[str, float], total_ns: float, labels: Mapping[str, str]) -> str:
    ranked = sorted(times_ns.items(), key=lambda item: -item[1])
    return ", ".join(
        f"{in_words(name, labels)} {time / total_ns:.0%}" for name, time in ranked if time >= 0.005 * total_ns
    )


def _performance(statistics: Statistics) -> list[tuple[str, str]]:
    counts, time_ns = statistics.counts, statistics.time_ns or 1.0
    read, written = counts["hbm_read_bytes"], counts["hbm_write_bytes"]
    rates = [format_rate(counts["flops"] / time_ns * 1e9, "FLOP")] if counts["flops"] else []
    labels, memory = statistics.labels, statistics.labels["hbm"]
    if "sram" in labels:  # the chip has no DRAM
        read, written, memory = counts["dma_read_bytes"], counts["dma_write_bytes"], labels["sram"]
    rates.append(f"{memory} {format_rate((read + written) / time_ns * 1e9, 'B')}")
    others = (name for name in statistics.waits_ns if name != "matrix")
    unit = "matrix" if counts["flops"] else max(others, key=statistics.busy_ns.__getitem__)
    rows = [
        ("roofline", f"{statistics.roofline_share:.0%} reached: {', '.join(rates)}"),
        ("busy", _shares(statistics.busy_ns, time_ns, labels) or "nothing above 0.5%"),
        (
            "waits",
            f"of the {labels[unit]}: {_shares(statistics.waits_ns[unit], time_ns, labels) or 'none above 0.5%'}",
        ),
        ("traffic", f"{format_bytes(read)} read from {memory}, {format_bytes(written)} written"),
    ]
    if counts["padded_flops"] > 1.01 * counts["flops"]:
        rows.append(("padding", f"{counts['flops']:,} useful flops in blocks of {counts['padded_flops']:,}"))
    return rows


def _costs(costs: Costs, labels: Mapping[str, str]) -> list[tuple[str, str]]:
    def largest(parts: dict[str, float]) -> str:
        total, names = sum(parts.values()), {**labels, "tcm": "TCM"}
        ranked = sorted(filter(parts.__getitem__, parts), key=lambda part: -parts[part])
        return ", ".join(f"{names.get(part, part)} {parts[part] / total:.0%}" for part in ranked[:4])

    several = costs.chips > 1
    energy = f"{format_joules(costs.energy_j)} at {costs.power_w:.4g} W" + (
        f" in {costs.chips} chips" if several else ""
    )
    area = f"{costs.area_mm2:.4g} mm2" + (" each" if several else "")
    return [
        ("energy", f"an estimated {energy}: {largest(costs.energy_by_part_j)}"),
        ("area", f"an estimated {area}: {largest(costs.area_by_part_mm2)}"),
    ]


def _verification(result: "BenchResult") -> list[str]:
    if result.verified is None:
        if result.about.get("script"):
            return []
        if result.engine.phase2_s:
            return ["nothing was compared: values were computed, but dev.expect named none"]
        return ["not checked; add --verify-data"]
    failed = [check for check in result.checks if not check.passed]
    if failed:
        return [f"FAILED, {check}" for check in failed[:_MAX_FINDINGS]]
    if len(result.checks) > 3:
        return [f"yes, {plural(len(result.checks), 'tensor')}"]
    return [f"yes, {check}" for check in result.checks]


def _block_size(constant: object) -> str:
    """A launch holds a tuple as its text. `(4, 64)` is shown as the grid is: `4x64`."""
    text = str(constant)
    return "x".join(re.findall(r"\d+", text)) if re.fullmatch(r"\(\d[\d, ]*\)", text) else text


def format_launches(launches: "list[LaunchResult]", is_steered: bool = False) -> str:
    """A row for each kernel, or each of torch's operators, longest first.

    The blocks that the library chose for an operator are shown only if the user's plan, rules or tuning steered it.
    """
    by_name, rows = defaultdict(list), []
    for launch in (x for x in launches if x.repeat):
        by_name[launch.name].append(launch)
    total_ns = sum(x.time_ns for x in launches) or 1.0
    ranked = sorted(by_name.items(), key=lambda pair: -sum(x.time_ps for x in pair[1]))
    for name, alike in ranked[:_MAX_KERNELS]:
        statistics, longest = combine(x.statistics for x in alike), max(alike, key=lambda x: x.time_ns)
        sizes = {key: x for key, x in longest.constants.items() if x is not None and _TILE_SIZE.search(key)}
        tiles = " ".join(f"{key}={_block_size(x)}" for key, x in sizes.items())
        rows.append(
            {
                **dict.fromkeys(("kernel", "operator"), name),
                "launches": sum(x.repeat for x in alike),
                "time": format_ns(statistics.time_ns),
                "share": f"{statistics.time_ns / total_ns:.1%}",
                "roofline": f"{statistics.roofline_share:.0%}",
                "grid": format_shape(longest.grid),
                "waves": longest.waves,
                "bound": in_words(statistics.bound, statistics.labels),
                "blocks": tiles if is_steered or not longest.is_torch_op else "",
            }
        )
    header = ["kernel", "launches", "time", "grid", "waves", "bound", "blocks"]
    if any(x.is_torch_op for x in launches):
        header = ["operator", "launches", "time", "share", "roofline", "grid", "waves", "bound"]
        header += ["blocks"] if any(row["blocks"] for row in rows) else []
    table = format_table(header, [[row[key] for key in header] for row in rows]) if rows else ""
    more = len(ranked) - _MAX_KERNELS
    return table + (f"\nand {more} more {header[0]}s" if more > 0 else "")
