"""Comparing a tensor with its golden array, and explaining a mismatch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .dtypes import DType
from .op_log import Expectation, Launch
from .rounding import Array, convert, to_computed
from .runs import byte_runs
from .tensors import TensorView
from .tolerance import Lineage, Tolerance, derive_tolerance
from .units import plural

_LISTED = 4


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
    atol: float  # the largest of any row
    basis: str
    worst: Mismatch | None = None

    @property
    def passed(self) -> bool:
        return not self.wrong

    def __str__(self) -> str:
        tolerance = f"rtol {self.rtol:.2g}, atol {self.atol:.2g} ({self.basis})"
        if self.worst is None:
            return f"{self.tensor}: {plural(self.size, 'element')} within {tolerance}"
        worst = self.worst
        writer = (
            f"{worst.file}:{worst.line} on {worst.pe}, program {worst.program}" if worst.file else "no kernel"
        )
        return (
            f"{self.tensor}: {self.wrong:,} of {plural(self.size, 'element')} outside the tolerance, {tolerance}\n"
            f"worst element {list(worst.index)}: got {worst.actual:.7g}, expected {worst.expected:.7g}, "
            f"allowed {worst.allowed:.2g}\n"
            f"pattern: {worst.pattern}\n"
            f"written by {writer}"
        )


def excess_error(actual: Array, golden: Array, tolerance: Tolerance, equal_nan: bool) -> tuple[Array, Array]:
    """Which elements are wrong, and each one's absolute error (infinite where it has no meaning)."""
    with np.errstate(all="ignore"):
        single = actual.dtype == np.float32 and golden.dtype == np.float32
        wide = np.float32 if single else np.float64
        error = np.atleast_1d(np.abs(np.subtract(actual, golden, dtype=wide)))
        if actual.dtype.kind != "f":  # doubles cannot tell large integers apart
            error = np.maximum(error, actual != golden) if golden.dtype.kind != "f" else error
        allowed = np.abs(golden, dtype=wide) * wide(tolerance.rtol) + np.asarray(tolerance.atol, wide)
        if not np.isfinite(error.max(initial=0)):
            same = (actual == golden) | (equal_nan & np.isnan(actual) & np.isnan(golden))
            error = np.where(same, 0, np.where(np.isnan(error), np.inf, error))
            allowed = np.where(np.isfinite(allowed), allowed, 0)
        return (error > allowed).reshape(actual.shape), error.reshape(actual.shape)


def reachable(golden: Array, tensor_dtype: DType) -> Array:
    """The golden values, with those past the dtype's range as the hardware would hold them."""
    golden = to_computed(golden)
    if not tensor_dtype.is_float or golden.dtype.kind != "f" or not golden.size:
        return golden
    largest = np.float64(tensor_dtype.largest)
    if -largest <= golden.min() and golden.max() <= largest:
        return golden
    with np.errstate(all="ignore"):
        return np.where(np.abs(golden) > largest, convert(golden, tensor_dtype), golden)


def check(actual: Array, expectation: Expectation, lineage: Lineage, launches: Sequence[Launch]) -> Check:
    """Compare computed values. `launches` are those so far, among which a mismatch finds its writer."""
    tensor = expectation.tensor
    assert expectation.golden is not None
    golden = reachable(expectation.golden, tensor.dtype)
    if expectation.precision:
        lineage = lineage.joined(Lineage(expectation.precision.name))
    tolerance = derive_tolerance(golden, tensor.dtype, lineage, expectation.rtol, expectation.atol)
    wrong, error = excess_error(actual, golden, tolerance, expectation.equal_nan)
    count, worst = int(np.count_nonzero(wrong)), None
    if count:
        index = tuple(int(i) for i in np.unravel_index(np.where(wrong, error, -1).argmax(), wrong.shape))
        expected = float(golden[index])
        allowed = float(np.broadcast_to(tolerance.atol, wrong.shape)[index]) + tolerance.rtol * abs(expected)
        culprits, writer = _blame(tensor, wrong, index, launches)
        pattern = "; ".join(filter(None, (_describe_region(wrong), culprits)))
        worst = Mismatch(index, float(actual[index]), expected, allowed, pattern, *writer)
    atol = float(np.max(tolerance.atol))
    return Check(
        tensor.name,
        tensor.size,
        count,
        float(error.max(initial=0)),
        tolerance.rtol,
        atol,
        tolerance.basis,
        worst,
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
            more = " ..." * (len(guilty) > _LISTED)
            return (
                f"in the tiles of {len(guilty)} of {plural(kernel.program_count, 'program')}: {listed}{more}",
                writer,
            )
    return "no kernel wrote the worst element", ("", 0, "", "")
