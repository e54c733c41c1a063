"""`--report`: one HTML file that works offline. Every part of it is bounded, so the whole stays under 10 MB."""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hw_models.chip import Chip
from sim_engine.base.errors import InputError
from sim_engine.base.files import StrPath, check_output
from sim_engine.base.units import format_ns, plural, printable
from sim_engine.log.entries import Launch
from sim_engine.profiling.op_table import distinct_launches
from sim_engine.profiling.statistics import combine

from ...extras import missing_package
from ..modules import shown_modules
from ..page import REPORT, Html, note, page, section, table, tag, write_page
from ..summary import Summary
from . import charts, heat_maps
from .charts import chart, embedded
from .listing import listing
from .profile import NO_LINE_TEXT, Profile, main_cause
from .sources import clipped, place
from .timeline import MAX_LAUNCHES, Timeline
from .what_if import WhatIf

if TYPE_CHECKING:
    from ...results.result import BenchResult

MAX_BYTES = 9_800_000
_MAX_KERNELS = 8
_MAX_ROWS = 60
_MAX_TEXT, _MAX_ROW_TEXT = 40_000, 4_000
_HERE = Path(__file__).parent


def check_report_path(path: StrPath) -> None:
    check_output(path, REPORT)
    if not os.fspath(path).lower().endswith((".html", ".htm")):
        raise InputError(f"cannot write a report to {path}: its name must end with .html.")
    _plotly_bundle()


def _plotly_bundle() -> Path:
    """Found without importing plotly, which would take longer than the rest of a small report."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise missing_package("a report", "plotly")
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def write_report(
    path: StrPath,
    result: "BenchResult",
    launches: Sequence[Launch],
    profile: Profile,
    summary: Summary,
    what_if: WhatIf | None,
    leading: dict[str, list[object]],
    is_model: bool,
) -> None:
    """The charts go by kernel, so a model's table of operators stays in view above them."""
    check_report_path(path)
    headline = printable(clipped(summary.headline, 300))
    timed = [x for x in launches if x.time_ns]
    timeline = Timeline(timed) if timed else None
    sections = leading | (_Performance(result, timed, profile, _MAX_KERNELS).sections() if timed else {})
    if what_if and what_if.changes:
        sections["What if"] = [table(*what_if.table()), note(what_if.method)]
    sections |= {"Findings": _findings(result), "Verification": _verification(result)}
    overview = embedded(timeline.overview(), "overview") if timeline else ""
    scripts = [file.read_bytes() for file in (_plotly_bundle(), _HERE / "report.js") if timed]

    def document(ops: str = "") -> Html:
        links = (tag("a", title, href="#" + title.lower().replace(" ", "-")) for title in sections)
        parts = [section(title, *content) for title, content in sections.items()]
        body = tag("h1", headline), *_verdict(summary, is_model), tag("nav", *links), *parts, overview, ops
        return page(headline, *body, style=(_HERE / "report.css").read_text("utf-8"))

    def room_bytes() -> int:
        return MAX_BYTES - len(document().encode(errors="replace")) - sum(map(len, scripts))

    ops = ""
    if timeline:
        if (room := room_bytes()) < 0:  # only very long sources come to this
            sections |= _Performance(result, timed, profile, 1).sections()
            room = room_bytes()
        columns, count = timeline.single_ops(room)
        sections["Timeline"], ops = _timeline(timeline, count), embedded(columns, "ops")
    write_page(path, document(ops), scripts)


def _verdict(summary: Summary, is_unfolded: bool) -> Iterator[Html]:
    """The rows under the headline, and the tables that follow them, which are folded away if the charts repeat them."""

    def shown(text: str, max_length: int) -> str:
        return printable(clipped(text, max_length), keep="\n")

    rows = (
        tag("tr", tag("td", label), tag("td", shown(text, _MAX_ROW_TEXT))) for label, text in summary.rows
    )
    yield tag("table", *rows, class_="verdict")
    if summary.details:
        details = tag("pre", shown("\n\n".join(summary.details), _MAX_TEXT))
        yield tag(
            "details",
            tag("summary", "The rest of the run's output"),
            details,
            open="" if is_unfolded else None,
        )


def _timeline(timeline: Timeline, count: int) -> list[object]:
    notes = ["Drag to zoom until single ops appear, and double-click to go back. The curves cover all PEs."]
    if len(timeline.pes) < len(timeline.used):
        notes.append(f"The rows show {len(timeline.pes)} of the {len(timeline.used):,} PEs that had work.")
    if count < timeline.op_count:
        notes.append(
            f"The page holds {count:,} of their {timeline.op_count:,} ops, the first of the longest launches; --trace has more."
        )
    if len(timeline.launches) > MAX_LAUNCHES:
        notes.append(f"The strip names only the longer of the {len(timeline.launches):,} launches.")
    if any(launch.repeat > 1 for launch in timeline.launches):
        notes.append("A launch that stands for many is drawn once, so the axis is shorter than the run.")
    return [note(" ".join(notes)), tag("div", class_="timeline", data_complete=count == timeline.op_count)]


class _Performance:
    def __init__(
        self, result: "BenchResult", launches: list[Launch], profile: Profile, most_kernels: int
    ) -> None:
        self.result, self.profile, self.kernels = result, profile, profile.kernels[:most_kernels]
        self.chip, self.counted = Chip.from_stored(result.about["chip"]), distinct_launches(launches)

    @property
    def labels(self) -> dict[str, str]:
        return self.result.statistics.labels

    def sections(self) -> dict[str, list[object]]:
        return {
            **self._modules(),
            "Roofline": self._roofline(),
            "Timeline": [],  # it gets the room that the others leave
            "Waits by cause": self._waits(),
            "Source": self._source(),
            "Critical path": self._critical_path(),
            "NoC": self._noc(),
            **self._other_parts(),
            "TCM use": self._tcm(),
        }

    def _modules(self) -> dict[str, list[object]]:
        rows, more = shown_modules(self.result.launches)
        if not rows:
            return {}
        text = "A row includes those indented below it, and layers that are alike share a row."
        text += f" --json has {plural(more, 'cheaper module')}." if more else ""
        return {"Modules": [note(text), chart(charts.module_times(rows))]}

    def _roofline(self) -> list[object]:
        figure = charts.roofline(self.result.launches, [launch for launch, _ in self.counted], self.chip)
        share = f"The run reaches {self.result.statistics.roofline_share:.0%} of its roofline."
        if figure is None:
            return [
                note(
                    f"{share} No kernel both computes and reaches the HBM, so none has a place on the chart."
                )
            ]
        return [
            note(f"{share} A point is a kernel on one chip; a kernel without dots counts its vector ops."),
            chart(figure),
        ]

    def _waits(self) -> list[object]:
        whole = self.result.statistics
        units = [unit for unit in whole.waits_ns if whole.busy_ns[unit]] or ["vector"]
        rows = {whole.labels[unit]: charts.unit_waits(whole, unit) for unit in units}
        for kernel in self.kernels if len(self.kernels) > 1 else ():
            figures = combine(x.statistics for x in self.result.launches if x.name == kernel.name)
            unit = "matrix" if figures.counts["flops"] else "vector"
            rows[f"{kernel.name} ({unit})"] = charts.unit_waits(figures, unit)
        text = "What the compute units did, as a mean over the PEs. Busy time and waits add up to the whole time."
        return [note(text), chart(charts.stacked_shares(rows, "% of the time", whole.labels))]

    def _source(self) -> list[object]:
        parts: list[object] = [
            note(
                "A line's time is its part of the critical path. 'busy' is its work on the compute units, and "
                "'waits' is how long the main unit stood idle for it, both as means over the PEs."
            )
        ]
        for position, kernel in enumerate(self.kernels):
            title = f"{clipped(kernel.name, 100)}: {format_ns(kernel.time_ns)} in {plural(kernel.launches, 'launch')}"
            loads = table(*kernel.prefetch_table(_MAX_ROWS // 4)) if kernel.prefetch else ""
            callers = table(*kernel.caller_table(_MAX_ROWS // 6)) if kernel.callers else ""
            content = tag("summary", tag("b", title)), callers, listing(kernel, self.profile.sources), loads
            parts.append(tag("details", *content, open=None if position else ""))
        more = len(self.profile.kernels) - len(self.kernels)
        return parts + ([note(f"--profile --json has {plural(more, 'more kernel')}.")] if more > 0 else [])

    def _critical_path(self) -> list[object]:
        by_cause: dict[str, float] = defaultdict(float)
        lines = [(kernel, line) for kernel in self.profile.kernels for line in kernel.lines if line.time_ns]
        for cause, time_ns in (pair for _, line in lines for pair in line.path_ns.items()):
            by_cause[cause] += time_ns
        rows = [
            [
                format_ns(line.time_ns),
                f"{line.time_ns / self.profile.time_ns:.1%}",
                main_cause(line.path_ns, self.labels),
                clipped(kernel.name, 40),
                clipped(place(line.file, line.line), 60) if line.line else "",
                tag(
                    "code",
                    clipped(
                        self.profile.sources.text(line.file, line.line).strip()
                        or ", ".join(line.ops)
                        or NO_LINE_TEXT,
                        70,
                    ),
                ),
            ]
            for kernel, line in sorted(lines, key=lambda pair: -pair[1].time_ns)[:10]
        ]
        return [
            note(
                "The chain of ops in which each held up the next. A transfer counts whole, with its time in queues."
            ),
            chart(charts.stacked_shares({"whole run": by_cause}, "% of the path", self.labels)),
            table(["time", "share", "mostly", "kernel", "line", "source"], rows),
            self._about_longest(),
            chart(charts.path_in_time(self.kernels[0].path, self.labels)),
        ]

    def _about_longest(self) -> Html:
        return tag("h3", f"In the costliest launch of {clipped(self.kernels[0].name, 100)}")

    def _noc(self) -> list[object]:
        on_chip, between = heat_maps.noc_links(self.counted), heat_maps.chip_links(self.counted)
        text = "The share of the run for which each link was busy: on a grid in its busier direction, and on the busiest chip."
        parts: list[object] = (
            [note(text), chart(on_chip)] if on_chip else [note("The chip has one router, and no links.")]
        )
        return parts + ([tag("h3", "Links between chips"), chart(between)] if between else [])

    def _other_parts(self) -> dict[str, list[object]]:
        """Every shared part that the sections above leave out, with the share of the run for which it was busy."""
        found: dict[str, list[object]] = {}
        if self.chip.hbm.has_dram:
            found[f"{self.labels['hbm']} channels"] = [chart(heat_maps.hbm_channels(self.counted, self.chip))]
        for part in self.counted[0][0].timing.parts:
            if part.name not in ("dma", "noc", "cache", "hbm", "link") and (
                figure := heat_maps.servers(self.counted, part.name)
            ):
                found[part.label[:1].upper() + part.label[1:]] = [chart(figure)]
        return found

    def _tcm(self) -> list[object]:
        parts: list[object] = [
            self._about_longest(),
            chart(charts.tcm_in_time(self.kernels[0].longest, self.chip)),
        ]
        for position, kernel in enumerate(self.kernels):
            title = tag("summary", tag("b", clipped(kernel.name, 100) + ". "), kernel.room)
            parts.append(
                tag("details", title, table(*kernel.variable_table(12)), open=None if position else "")
            )
        return parts


def _findings(result: "BenchResult") -> list[object]:
    found = [*result.findings, *result.waived]
    rows = [
        [
            "waived"
            if x.waived
            else tag("span", x.severity, class_="bad" if x.severity == "error" else None),
            x.kind,
            clipped(place(x.file, x.line), 100) if x.file else "",
            clipped(
                x.message
                + (f" ({x.count:,} times)" if x.count > 1 else "")
                + (f" Reason: {x.waived}" if x.waived else ""),
                1000,
            ),
        ]
        for x in found[:_MAX_ROWS]
    ]
    if not rows:
        return [tag("p", "None." if result.review.sanitizer else "None, but the sanitizer was off.")]
    return [table(["severity", "kind", "line", "message"], rows), *_more(len(found))]


def _verification(result: "BenchResult") -> list[object]:
    if result.verified is None:
        advice = (
            "A script checks its own results."
            if result.about.get("script")
            else "It takes --verify-data and a golden."
        )
        return [tag("p", f"Nothing was compared. {advice}")]
    checks = sorted(result.checks, key=lambda check: check.passed)
    failed = sum(not check.passed for check in checks)
    outcome = f"FAILED for {failed:,} of" if failed else "Passed for"
    return [
        tag("p", f"{outcome} {plural(len(checks), 'tensor')}.", class_="bad" if failed else "good"),
        tag("pre", "\n".join(clipped(str(check), 1000) for check in checks[:_MAX_ROWS])),
        *_more(len(checks)),
    ]


def _more(count: int) -> list[Html]:
    return [note(f"And {count - _MAX_ROWS:,} more; --json lists them all.")] if count > _MAX_ROWS else []
