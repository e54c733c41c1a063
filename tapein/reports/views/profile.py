"""`--profile`: time, bytes and waits by source line, room by variable, and what limited prefetching."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sim_engine.base.progress import report_progress
from sim_engine.base.units import PS_PER_NS, format_bytes, format_ns, format_shape, plural, printable
from sim_engine.log.entries import Launch
from sim_engine.profiling.critical_path import Stretch, critical_path
from sim_engine.profiling.line_times import LineCost, LineCosts
from sim_engine.profiling.op_table import distinct_launches
from sim_engine.profiling.prefetch import Prefetch, prefetches, residency_limit
from sim_engine.profiling.room import Variable, fullest_group, variables

from ..tables import format_table
from ..verdict import in_words
from .sources import Sources, clipped, place

NO_LINE_TEXT = "(launch overhead, dispatch, PEs with no work)"
_MAX_KERNELS, _MAX_LINES, _MAX_VARIABLES = 5, 15, 8
_SOURCE_WIDTH = 56
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_PREFETCH = {
    "num_stages": "the kernel's num_stages",
    "pe.stages": "the chip's default, pe.stages; num_stages can raise it",
    "tcm": "the TCM, which has no room for another stage; use smaller blocks",
    "registers": "the registers, which have no room for another stage; use smaller blocks",
    "address": "its address or mask, which waits for a value from line {}; load that sooner",
    "store": "the store on line {}, which may write the same bytes",
    "semaphore": "the wait or atomic on line {}, which it must follow",
    "order": "the transfer on line {}, which is issued before it",
    "nothing": "nothing: it waits for no buffer",
}
_RESIDENCY = {
    "grid": "the grid, which has no more",
    "cooperation": "its programs taking turns at atomics",
    "programs_per_pe": "the launch's programs_per_pe",
    "pe.max_programs": "the chip's pe.max_programs",
    "warps": "the warps that a PE holds; lower num_warps",
    "tcm": "the TCM",
    "registers": "the registers",
}


def describe_prefetch(load: Prefetch) -> str:
    if load.limited_by == "order" and not load.other_line:
        return "the long transfers that are issued before it"
    return _PREFETCH[load.limited_by].format(load.other_line)


def main_cause(times_ns: Mapping[str, float], labels: Mapping[str, str]) -> str:
    return in_words(max(times_ns, key=times_ns.__getitem__), labels) if any(times_ns.values()) else ""


@dataclass
class Caller:
    """A place in a torch program. A * in its module's path stands for the number of any layer."""

    module: str
    phase: str
    file: str
    line: int
    time_ns: float


@dataclass
class KernelProfile:
    """All launches of one name. Room and prefetching are those of the launch that takes the most time."""

    name: str
    launches: int
    time_ns: float
    lines: list[LineCost]  # the most time first
    variables: list[Variable]
    prefetch: list[Prefetch]
    tcm_bytes: int  # of one program
    register_bytes: int
    programs_per_pe: int
    programs_limited_by: str
    longest: Launch = field(repr=False)
    path: list[Stretch] = field(repr=False)  # the critical path of `longest`
    callers: list[Caller]  # in a torch program, the most time first

    @property
    def room(self) -> str:
        taken = [f"{format_bytes(self.tcm_bytes)} of TCM"]
        taken += [f"{format_bytes(self.register_bytes)} of registers"] if self.register_bytes else []
        limit = _RESIDENCY[self.programs_limited_by]
        return f"A program takes {' and '.join(taken)}. A PE runs {self.programs_per_pe} at once, limited by {limit}."

    def caller_table(self, most: int) -> tuple[list[str], list[list[object]]]:
        rows: list[list[object]] = [
            [
                clipped(x.module, 60),
                x.phase,
                clipped(place(x.file, x.line), 60) if x.file else "",
                format_ns(x.time_ns),
                f"{x.time_ns / (self.time_ns or 1):.1%}",
            ]
            for x in self.callers[:most]
        ]
        rest = self.callers[most:]
        rows += (
            [[f"and {len(rest):,} more", "", "", format_ns(sum(x.time_ns for x in rest)), ""]] if rest else []
        )
        header = ["in module", "phase", "called from", "time", "share"]
        filled = [i for i in range(len(header)) if any(row[i] for row in rows)]
        return [header[i] for i in filled], [[row[i] for i in filled] for row in rows]

    def variable_table(self, most: int) -> tuple[list[str], list[list[object]]]:
        rows: list[list[object]] = [
            [
                clipped(x.name, 40),
                clipped(place(x.file, x.line), 60),
                f"{x.dtype} {format_shape(x.shape)}",
                x.buffers,
                format_bytes(x.nbytes),
                "TCM" if x.space == "tcm" else x.space,
            ]
            for x in self.variables[:most]
        ]
        return ["variable", "line", "block", "buffers", "room", "in"], rows

    def prefetch_table(self, most: int) -> tuple[list[str], list[list[object]]]:
        waits_ns = {(x.file, x.line): x.wait_ns for x in self.lines}
        loads = sorted(self.prefetch, key=lambda x: -waits_ns[x.file, x.line])[:most]
        rows: list[list[object]] = [
            [clipped(x.name, 40), clipped(place(x.file, x.line), 60), x.stages, describe_prefetch(x)]
            for x in loads
        ]
        return ["load in a loop", "line", "stages", "prefetching is limited by"], rows


@dataclass(repr=False)
class Profile:
    """A line's time is its part of the critical path, so the lines add up to the run's time."""

    kernels: list[KernelProfile]  # the most time first
    sources: Sources = field(default_factory=Sources)

    @property
    def time_ns(self) -> float:
        return sum(kernel.time_ns for kernel in self.kernels)

    def to_dict(self) -> dict[str, Any]:
        plain = (
            "name",
            "launches",
            "time_ns",
            "tcm_bytes",
            "register_bytes",
            "programs_per_pe",
            "programs_limited_by",
        )
        return {
            "kernels": [
                {key: getattr(kernel, key) for key in plain}
                | {
                    "lines": [self._line_dict(line) for line in kernel.lines],
                    "variables": [asdict(x) | {"shape": list(x.shape)} for x in kernel.variables],
                    "prefetch": [asdict(x) | {"message": describe_prefetch(x)} for x in kernel.prefetch],
                }
                | ({"callers": [asdict(x) for x in kernel.callers]} if kernel.callers else {})
                for kernel in self.kernels
            ]
        }

    def _line_dict(self, line: LineCost) -> dict[str, Any]:
        return vars(line) | {
            "source": self.sources.text(line.file, line.line).strip(),
            "time_ns": line.time_ns,
            "wait_ns": line.wait_ns,
            "path_ns": dict(line.path_ns),
            "waits_ns": dict(line.waits_ns),
        }

    def __str__(self) -> str:
        parts = [self._format_kernel(kernel) for kernel in self.kernels[:_MAX_KERNELS]]
        if rest := self.kernels[_MAX_KERNELS:]:
            time = format_ns(sum(kernel.time_ns for kernel in rest))
            parts.append(f"and {plural(len(rest), 'more kernel')}, with {time} in all; --json lists them")
        return "\n\n".join(parts) or "profile: nothing took any time"

    def __repr__(self) -> str:
        return f"Profile({plural(len(self.kernels), 'kernel')}, time_ns={self.time_ns})"

    def _format_kernel(self, kernel: KernelProfile) -> str:
        shown = sorted(kernel.lines, key=lambda x: -max(x.time_ns, x.wait_ns, x.busy_ns))[:_MAX_LINES]
        rows = [
            [
                place(x.file, x.line) if x.line else "",
                *line_cells(x, kernel.time_ns, kernel.longest.timing.labels),
                clipped(
                    self.sources.text(x.file, x.line).strip() or ", ".join(x.ops) or NO_LINE_TEXT,
                    _SOURCE_WIDTH,
                ),
            ]
            for x in sorted(shown, key=lambda x: (not x.line, x.file, x.line))
        ]
        title = f"profile of {printable(kernel.name)}: {format_ns(kernel.time_ns)} in {plural(kernel.launches, 'launch')}"
        more = len(kernel.lines) - len(shown)
        rest = f"\nand {plural(more, 'cheaper line')}; --json lists them" if more > 0 else ""
        if kernel.callers:
            title += f"\n{format_table(*kernel.caller_table(_MAX_VARIABLES), left=1)}\n"
        parts = [f"{title}\n{format_table(['line', *LINE_COLUMNS, 'source'], rows)}{rest}", kernel.room]
        if kernel.variables:
            parts[-1] += "\n" + format_table(*kernel.variable_table(_MAX_VARIABLES))
        if kernel.prefetch:
            parts.append(format_table(*kernel.prefetch_table(_MAX_VARIABLES)))
        else:
            parts.append(
                "No load is in a loop, so only the other programs on its PE can hide a program's waits."
            )
        return "\n\n".join(parts)


LINE_COLUMNS = ("time", "share", "busy", "waits", "mostly for", "moved")


def line_cells(line: LineCost, total_ns: float, labels: Mapping[str, str]) -> list[str]:
    moved = line.read_bytes + line.write_bytes
    return [
        format_ns(line.time_ns) if line.time_ns else "",
        f"{line.time_ns / total_ns:.1%}" if line.time_ns else "",
        format_ns(line.busy_ns) if line.busy_ns else "",
        format_ns(line.wait_ns) if line.wait_ns else "",
        main_cause(line.waits_ns, labels),
        format_bytes(moved) if moved else "",
    ]


def make_profile(launches: Sequence[Launch], chip: Mapping[str, Any]) -> Profile:
    named, by_name = defaultdict(list), defaultdict(list)
    for launch in launches:
        named[launch.kernel.name].append(launch)
    # Two of torch's operators may come to the same kernel, and share its timing.
    distinct = [pair for alike in named.values() for pair in distinct_launches(alike)]
    costs: dict[str, LineCosts] = defaultdict(LineCosts)
    for done, (launch, count) in enumerate(distinct):
        report_progress("profiling", done, len(distinct))
        by_name[launch.kernel.name].append((launch, count))
        costs[launch.kernel.name].add(launch, count, critical_path(launch))
    kernels = [
        _kernel_profile(name, alike, costs[name], _callers(named[name]), chip["pe"])
        for name, alike in by_name.items()
    ]
    return Profile(sorted(kernels, key=lambda kernel: -kernel.time_ns))


def _callers(launches: Sequence[Launch]) -> list[Caller]:
    times_ns: dict[tuple[str, str, str, int], float] = defaultdict(float)
    for launch in launches:
        if (origin := launch.kernel.origin) and launch.repeat:
            times_ns[_LAYER_NUMBER.sub("*", origin.module), origin.phase, origin.file, origin.line] += (
                launch.time_ns
            )
    return sorted((Caller(*key, time_ns) for key, time_ns in times_ns.items()), key=lambda x: -x.time_ns)


def _kernel_profile(
    name: str, alike: list[tuple[Launch, int]], costs: LineCosts, callers: list[Caller], pe: Mapping[str, Any]
) -> KernelProfile:
    times_ps = [launch.timing.duration_ps * count for launch, count in alike]
    longest = alike[times_ps.index(max(times_ps))][0]
    placement = fullest_group(longest)[1].placement
    return KernelProfile(
        name,
        sum(count for _, count in alike),
        sum(times_ps) / PS_PER_NS,
        sorted(costs.values(), key=lambda x: (-x.time_ns, x.file, x.line)),
        variables(longest),
        prefetches(longest, pe),
        longest.timing.tcm_slot_bytes,
        placement.register_bytes + placement.spilled_bytes,
        *residency_limit(longest, pe),
        longest,
        critical_path(longest),
        callers,
    )
