"""A kernel's source as HTML, with the time of each line beside it."""

from itertools import groupby

from sim_engine.profiling.line_times import LineCost

from ..page import Html, join, tag
from .profile import LINE_COLUMNS, NO_LINE_TEXT, KernelProfile, line_cells
from .sources import Sources, clipped

_MAX_LINES = 120  # that have ops
_CONTEXT_LINES = 3
_MAX_ROWS = 300
_LINE_WIDTH = 160


def listing(kernel: KernelProfile, sources: Sources) -> Html:
    costs = sorted(kernel.lines[:_MAX_LINES], key=lambda x: (not x.line, x.file, x.line))
    rows = [tag("tr", *(tag("th", name) for name in (*LINE_COLUMNS, "line", "source")))]
    for file, alike in groupby(costs, lambda cost: cost.file):
        by_line = {cost.line: cost for cost in alike}
        if not file:
            rows.append(_row(by_line[0], 0, NO_LINE_TEXT, kernel))
            continue
        missing = "" if sources[file] else " (its text could not be read)"
        rows.append(tag("tr", tag("th", clipped(file, 200) + missing, colspan=len(LINE_COLUMNS) + 2)))
        reach = _CONTEXT_LINES if len(costs) * (2 * _CONTEXT_LINES + 1) <= _MAX_ROWS else 1
        shown = {x for line in by_line for x in _with_context(sources, file, line, reach)}
        previous = None
        for line in sorted(shown):
            if previous is not None and line > previous + 1:
                rows.append(_row(None, 0, "...", kernel))
            cost, previous = by_line.get(line), line
            text = sources.text(file, line) or (", ".join(cost.ops) if cost else " ")
            rows.append(_row(cost, line, text, kernel))
    return tag("table", join(rows), class_="listing")


def _with_context(sources: Sources, file: str, line: int, reach: int) -> range:
    """Up to `reach` lines on each side, within the line's own function, and with no blank line at either end."""
    first = last = line
    for above in range(line - 1, line - 1 - reach, -1):
        if text := sources.text(file, above):
            first = above
            if text.lstrip().startswith("def "):
                break
    for below in range(line + 1, line + 1 + reach):
        if text := sources.text(file, below):
            if not text[0].isspace() or text.lstrip().startswith(("def ", "@")):
                break
            last = below
    return range(first, last + 1)


def _row(cost: LineCost | None, line: int, text: str, kernel: KernelProfile) -> Html:
    total_ns = kernel.time_ns
    cells = line_cells(cost, total_ns, kernel.longest.timing.labels) if cost else [""] * len(LINE_COLUMNS)
    share = cost.time_ns / total_ns if cost and cost.time_ns else 0
    return tag(
        "tr",
        *(tag("td", cell, class_="number" if cell[:1].isdigit() else None) for cell in cells),
        tag("td", line or "", class_="number cold"),
        tag("td", tag("code", clipped(text, _LINE_WIDTH), style=f"--share: {share:.1%}")),
        class_=None if cost else "cold",
    )
