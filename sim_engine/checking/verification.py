"""Comparing a tensor with its golden array, and explaining a mismatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..base.rounding import Array
from ..base.units import plural
from ..ir.program import Site
from ..ir.runs import byte_runs
from ..ir.tensors import TensorView
from ..log.entries import Expectation, Launch
from ..replay.history import Replayed
from ..replay.lineage import Lineage
from .judging import judge
from .tolerance import Cause, Terms, reachable

_LISTED = 4
_CAUSES = {
    "logic": "cause: logic. Replayed in float64, the kernels still differ from the golden\n",
    "rounding": "cause: rounding. Replayed in float64, the kernels match the golden. --explain-error finds the "
    "line, and dev.expect(precision=) declares a narrower type\n",
    "": "",
}


@dataclass(frozen=True, slots=True)
class Mismatch:
    index: tuple[int, ...]  # of the worst element
    actual: float
    expected: float
    allowed: float
    pattern: str
    file: str = ""  # the rest say who wrote the worst element, if a kernel did
    line: int = 0
    pe: str = ""
    program: str = ""


@dataclass(frozen=True, slots=True)
class Check:
    """The outcome of one `Expectation`."""

    tensor: str
    size: int
    wrong: int
    max_error: float
    rtol: float
    atol: float  # the largest of any element
    basis: str
    worst: Mismatch | None = None
    cause: Cause = ""  # of a failure, where a float64 replay tells
    rounding_error: float | None = None  # the largest distance from that replay, if one was needed

    @property
    def passed(self) -> bool:
        return not self.wrong

    def __str__(self) -> str:
        tolerance = f"rtol {self.rtol:.2g}, atol {self.atol:.2g} ({self.basis})"
        if self.worst is None:
            rounding = f", rounding error {self.rounding_error:.2g}" if self.rounding_error else ""
            return f"{self.tensor}: {plural(self.size, 'element')} within {tolerance}{rounding}"
        worst = self.worst
        where = f" on {worst.pe}, program {worst.program}" if worst.pe else " or an earlier store"
        writer = f"{worst.file}:{worst.line}{where}" if worst.file else "no kernel"
        return (
            f"{self.tensor}: {self.wrong:,} of {plural(self.size, 'element')} outside the tolerance, {tolerance}\n"
            f"worst element {list(worst.index)}: got {worst.actual:.7g}, expected {worst.expected:.7g}, "
            f"allowed {worst.allowed:.2g}\n"
            f"pattern: {worst.pattern}\n{_CAUSES[self.cause]}"
            f"written by {writer}"
        )


def check(
    actual: Array,
    expectation: Expectation,
    lineage: Lineage,
    estimate: Callable[[], Replayed] | None,
    launches: Sequence[Launch],
    dropped_store: Site | None = None,
) -> Check:
    """Compare computed values. `launches` are those so far, among which a mismatch finds its writer.

    `dropped_store` is the last to the tensor's buffer among the launches whose ops have been dropped.
    """
    tensor, golden = expectation.tensor, expectation.golden
    assert golden is not None
    given = expectation.precision, expectation.rtol, expectation.atol, expectation.equal_nan
    found = judge(
        actual, golden, Terms(tensor.dtype, lineage, estimate, *given, expectation.golden_may_round)
    )
    wrong, index = found.wrong, found.worst
    count, worst = int(np.count_nonzero(wrong)), None
    if count:
        values = actual[index], reachable(np.array([golden[index]]), tensor.dtype)[0], found.allowed
        culprits, writer = _blame(tensor, wrong, index, launches)
        if dropped_store and not writer[0]:
            culprits, writer = "", (dropped_store.file, dropped_store.line, "", "")
        pattern = "; ".join(filter(None, (_describe_region(wrong), culprits)))
        worst = Mismatch(index, float(values[0]), float(values[1]), float(values[2]), pattern, *writer)
    tolerance = found.rtol, found.atol, found.basis
    return Check(
        tensor.name, tensor.size, count, found.max_error, *tolerance, worst, found.cause, found.rounding_error
    )


def _describe_region(wrong: Array) -> str:
    parts = []
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        if len(hit) == size:
            continue
        name = ("rows", "columns")[axis] if wrong.ndim == 2 else f"axis {axis} at"
        spans = np.split(hit, np.flatnonzero(np.diff(hit) > 1) + 1)
        text = ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else f"{s[0]}" for s in spans[:_LISTED])
        edge = " (the far edge)" if hit[-1] == size - 1 else " (the near edge)" if hit[0] == 0 else ""
        parts.append(f"{name} {text}{edge if len(spans) == 1 else ', ...' * (len(spans) > _LISTED)}")
    return " and ".join(parts) or "spread over the whole tensor"


def _blame(
    tensor: TensorView, wrong: Array, worst: tuple[int, ...], launches: Sequence[Launch]
) -> tuple[str, tuple[str, int, str, str]]:
    """Which programs wrote wrong elements, and the file, line, PE and program of the last to write the worst."""
    addresses = tensor.elements() * tensor.dtype.itemsize
    target, bad = addresses[worst], np.sort(addresses[wrong], axis=None)
    for launch in reversed(launches):
        guilty: set[int] = set()
        writer, latest_ps = None, -1.0
        for group, timing in zip(launch.kernel.groups, launch.timing.groups):
            for index, op in enumerate(group.ops):
                if not (op.access and op.writes_memory and op.access.tensor.buffer is tensor.buffer):
                    continue
                runs = byte_runs(op.access, len(group))
                holds_bad = np.searchsorted(bad, runs.starts) < np.searchsorted(bad, runs.stops)
                guilty.update(group.programs[runs.rows[holds_bad]].tolist())
                for row in runs.rows[(runs.starts <= target) & (target < runs.stops)]:
                    if timing.start_ps[row, index] >= latest_ps:
                        latest_ps = timing.start_ps[row, index]
                        program = launch.kernel.describe(group.programs[row])
                        writer = op.site.file, op.site.line, launch.timing.pe_name(timing.pe[row]), program
        if writer:
            kernel = launch.kernel
            listed = " ".join(f"({kernel.describe(p)})" for p in sorted(guilty)[:_LISTED])
            more = " ..." if len(guilty) > _LISTED else ""
            return (
                f"in the tiles of {len(guilty)} of {plural(kernel.program_count, 'program')}: {listed}{more}",
                writer,
            )
    return "no kernel wrote the worst element", ("", 0, "", "")
