"""The report's charts, as Plotly's JSON. The browser draws them, so they cost no time here."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from hw_models.chip import Chip
from sim_engine.base.units import PS_PER_NS, format_ns
from sim_engine.ir.dots import format_of
from sim_engine.log.entries import Launch
from sim_engine.profiling.critical_path import Stretch
from sim_engine.profiling.op_table import spread, templates, used_pes
from sim_engine.profiling.room import tcm_in_use
from sim_engine.profiling.statistics import Statistics, combine

from ..page import Html, tag
from ..verdict import in_words
from .sources import clipped

if TYPE_CHECKING:
    from ...results.launch_results import LaunchResult

Figure = dict[str, Any]
COLORS = {
    "busy": "#2e9e5b",
    "matrix": "#2563c9",
    "vector": "#12a5a0",
    "dma": "#e08a1e",
    "latency": "#e6b800",
    "noc": "#9457c9",
    "cache": "#d9669f",
    "hbm": "#d1453b",
    "link": "#8c5a3c",
    "semaphore": "#5b5f97",
    "launch": "#7d8794",
    "room": "#a9b2bd",
    "no_work": "#d3d8de",
}
_OTHER_COLORS = "#0b7285", "#a61e4d", "#5c940d", "#3b3b98", "#b35c00"
_MAX_POINTS = 30
_TCM_SAMPLES, _TCM_PES = 300, 16


def colors_of(names: Iterable[str]) -> dict[str, str]:
    """In the order of `COLORS`. A part that is not there gets a spare one."""
    wanted = dict.fromkeys(names)
    others = zip(sorted(wanted.keys() - COLORS.keys()), itertools.cycle(_OTHER_COLORS))
    return {name: color for name, color in COLORS.items() if name in wanted} | dict(others)


def label(text: str, most: int = 60) -> str:
    """Plotly reads tags and entities in every label."""
    return escape(clipped(text, most), quote=False)


def embedded(data: object, kind: str) -> Html:
    """JSON that no name can break out of."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=False).replace(
        "<", "\\u003c"
    )
    return tag("script", Html(text), type="application/json", class_=kind)


def chart(figure: Figure) -> Html:
    return tag("div", embedded(figure, "figure"), class_="chart")


def time_unit(span_ns: float) -> tuple[str, float]:
    """A unit for an axis, and its picoseconds."""
    name = format_ns(span_ns / 2).split()[1]
    return name, PS_PER_NS * 1000 ** ("ns", "us", "ms", "s").index(name)


def axis(title: str, **settings: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **settings}


def roofline(results: Sequence["LaunchResult"], launches: Sequence[Launch], chip: Chip) -> Figure | None:
    """For one chip. A kernel without dots is placed by its vector ops, under the vector units' ceiling."""
    by_name = defaultdict(list)
    for result in results:
        by_name[result.name].append(result)
    labels, points = launches[0].timing.labels, []
    path, memory = ("hbm", labels["hbm"]) if chip.hbm.has_dram else ("dma", labels["sram"])
    for name, alike in by_name.items():
        figures = combine(x.statistics for x in alike)
        counts, chip_ns = figures.counts, sum(x.time_ns * len(x.chips) for x in alike)
        work, moved = (
            counts["flops"] or counts["vector_ops"],
            counts[f"{path}_read_bytes"] + counts[f"{path}_write_bytes"],
        )
        if work and moved and chip_ns:
            points.append((figures.time_ns, name, work / moved, work / chip_ns / 1e3, bool(counts["flops"])))
    if not points:
        return None
    times_ns, names, intensities, rates, has_dots = zip(*sorted(points, reverse=True)[:_MAX_POINTS])
    peaks = _matrix_peaks(launches)
    if not all(has_dots):
        peaks["vector unit"] = chip.pe.count * chip.vector.lanes * chip.clock_ghz / 1e3
    slope = max(x.timing.hbm_bytes_per_ns / len(x.kernel.chips) for x in launches) / 1e3
    ridges = [peak / slope for peak in peaks.values()]
    low, high = min(*intensities, *ridges) / 8, max(*intensities, *ridges) * 8
    data: list[dict[str, Any]] = [
        {
            "x": [low, peak / slope, high],
            "y": [low * slope, peak, peak],
            "mode": "lines",
            "name": f"{memory} {slope * 1e3:,.0f} GB/s, {name} {peak:.4g} TFLOP/s",
            "line": {"color": COLORS[name.split()[0]], "dash": ("solid", "dash", "dot")[position % 3]},
        }
        for position, (name, peak) in enumerate(peaks.items())
    ]
    shares = np.array(times_ns) / sum(times_ns)
    ranks = np.argsort(
        np.argsort(-shares)
    )  # the costliest points often lie together, so their labels take turns
    data.append(
        {
            "x": intensities,
            "y": rates,
            "mode": "markers+text",
            "text": [label(name, 30) if share > 0.1 else "" for name, share in zip(names, shares)],
            "textposition": [("bottom right", "top left", "bottom left")[rank % 3] for rank in ranks],
            "hovertext": [f"{label(name)}: {format_ns(time)}" for name, time in zip(names, times_ns)],
            "hovertemplate": "%{hovertext}<br>%{x:.3g} FLOP/B, %{y:.3g} TFLOP/s<extra></extra>",
            "marker": {"size": (7 + 9 * np.sqrt(shares)).tolist(), "color": COLORS["hbm"]},
            "showlegend": False,
        }
    )
    # Over many decades there is no room to label 2 and 5 in each.
    is_wide, is_tall = high > 1e5 * low, max(peaks.values()) > 1e4 * min(rates)
    log = {"type": "log", "minorloglabels": "complete", "exponentformat": "none"}
    axes = {
        "xaxis": axis(f"FLOP per byte of {memory} traffic", dtick=1 if is_wide else "D2", **log),
        "yaxis": axis("TFLOP/s", dtick=1 if is_tall else "D2", **log),
    }
    return {"data": data, "layout": {"height": 300, **axes}}


def _matrix_peaks(launches: Sequence[Launch]) -> dict[str, float]:
    """TFLOP/s of one chip, for each dtype of a dot."""
    peaks = {}
    for launch in launches:
        for dtype in sorted({format_of(op) for op in templates(launch) if op.name == "dot"}):
            peaks[f"matrix unit in {dtype}"] = (
                launch.timing.matrix_flops_per_ns[dtype] / len(launch.kernel.chips) / 1e3
            )
    return peaks


def stacked_shares(rows: Mapping[str, Mapping[str, float]], title: str, labels: Mapping[str, str]) -> Figure:
    """A bar for each row, divided by cause."""
    totals = [sum(times_ns.values()) or 1.0 for times_ns in rows.values()]
    data = []
    for cause, color in colors_of(cause for row in rows.values() for cause in row).items():
        times_ns = [row.get(cause, 0.0) for row in rows.values()]
        if any(times_ns):
            shares, name = (
                [100 * x / total for x, total in zip(times_ns, totals)],
                label(in_words(cause, labels)),
            )
            data.append(
                {"type": "bar", "orientation": "h", "name": name, "x": shares, "y": list(range(len(rows)))}
                | {"text": [f"{name} {x:.0f}%" if x >= 14 else "" for x in shares], "textposition": "inside"}
                | {"hovertext": [f"{name}: {format_ns(x)}" for x in times_ns], "hoverinfo": "text"}
                | {"marker": {"color": color}, "insidetextanchor": "middle"}
            )
    names = {"tickvals": list(range(len(rows))), "ticktext": [label(name, 44) + " " for name in rows]}
    layout = {"barmode": "stack", "height": 90 + 30 * len(rows), "xaxis": axis(title, range=[0, 100])}
    return {
        "data": data,
        "layout": layout | {"yaxis": {"autorange": "reversed", **names}, "showlegend": True},
    }


def module_times(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """A bar for each row of the tree of modules, divided by phase."""
    unit, unit_ps = time_unit(max(row["time_ns"] for row in rows))
    phases = {phase: [row[f"{phase}_ns"] for row in rows] for phase in ("forward", "backward")}
    phases["other"] = [round(row["time_ns"] - row["forward_ns"] - row["backward_ns"], 3) for row in rows]
    data = [
        {"type": "bar", "orientation": "h", "name": phase, "y": list(range(len(rows))), "hoverinfo": "text"}
        | {"x": [x * PS_PER_NS / unit_ps for x in times_ns], "marker": {"color": COLORS[color]}}
        | {
            "hovertext": [
                f"{label(row['module'], 100)}, {phase}: {format_ns(x)}" for row, x in zip(rows, times_ns)
            ]
        }
        for (phase, times_ns), color in zip(phases.items(), ("matrix", "dma", "launch"))
        if any(times_ns)
    ]
    # Plotly aligns labels to the right, so they are padded to one width, which keeps their indentation.
    texts = [clipped(row["label"], 48) for row in rows]
    padded = [label(text.ljust(max(map(len, texts)) + 1)).replace(" ", "\xa0") for text in texts]
    names = {"tickvals": list(range(len(rows))), "ticktext": padded, "tickfont": {"family": "monospace"}}
    layout = {
        "barmode": "stack",
        "height": 90 + 18 * len(rows),
        "xaxis": axis(f"time ({unit})"),
        "showlegend": True,
    }
    return {"data": data, "layout": layout | {"yaxis": {"range": [len(rows) - 0.5, -0.5], **names}}}


def unit_waits(statistics: Statistics, unit: str) -> dict[str, float]:
    return {"busy": statistics.busy_ns[unit], **statistics.waits_ns[unit]}


def path_in_time(path: Sequence[Stretch], labels: Mapping[str, str], bins: int = 200) -> Figure:
    """What the critical path of one launch is made of, as it goes on."""
    colors = colors_of(x.cause for x in path)
    causes = list(colors)
    bin_ps, (unit, unit_ps) = path[-1].end_ps / bins, time_unit(path[-1].end_ps / PS_PER_NS)
    start, end = np.array([(x.start_ps, x.end_ps) for x in path]).T / bin_ps
    shares = spread(
        np.array([causes.index(x.cause) for x in path]), start, end, end - start, (len(causes), bins)
    )
    step = bin_ps / unit_ps
    data = [
        {
            "type": "bar",
            "name": label(in_words(cause, labels)),
            "x0": step / 2,
            "dx": step,
            "y": (100 * row).round(1).tolist(),
        }
        | {"marker": {"color": colors[cause]}}
        for cause, row in zip(causes, shares)
    ]
    layout = {"barmode": "stack", "bargap": 0, "height": 190, "showlegend": True}
    return {
        "data": data,
        "layout": layout | {"xaxis": axis(f"time in the launch ({unit})"), "yaxis": axis("% of the path")},
    }


def tcm_in_time(launch: Launch, chip: Chip) -> Figure:
    used, duration_ps = used_pes(launch), launch.timing.duration_ps
    peaks_kib = tcm_in_use(launch, used[:: -(-len(used) // _TCM_PES)], _TCM_SAMPLES) / 1024
    (unit, unit_ps), resident_kib = time_unit(duration_ps / PS_PER_NS), launch.kernel.resident_bytes / 1024
    curves = {"live values, fullest PE": peaks_kib.max(axis=0), "live values, mean": peaks_kib.mean(axis=0)}
    data: list[dict[str, Any]] = [
        {"name": name, "x0": 0, "dx": duration_ps / _TCM_SAMPLES / unit_ps, "y": kib.round(2).tolist()}
        | {"mode": "lines", "line": {"shape": "hv", "color": color}}
        for (name, kib), color in zip(curves.items(), (COLORS["matrix"], COLORS["vector"]))
    ]
    levels = {
        "capacity": (chip.pe.tcm_kib, COLORS["hbm"]),
        "resident tensors": (resident_kib, COLORS["launch"]),
    }
    data += [
        {"name": name, "x": [0, duration_ps / unit_ps], "y": [kib, kib], "mode": "lines"}
        | {"line": {"dash": "dash", "color": color}}
        for name, (kib, color) in levels.items()
        if kib
    ]
    axes = {"xaxis": axis(f"time in the launch ({unit})"), "yaxis": axis("KiB", rangemode="tozero")}
    return {"data": data, "layout": {"height": 230, **axes}}
