"""Running rows through their benches, in worker processes if asked."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from sim_engine.base.errors import InputError, TapeinError
from sim_engine.base.progress import listening, report_progress

from ..results.result import BenchResult
from ..runtime.benches import describe_user_error, find_bench
from ..runtime.device import Device
from ..workers import MAX_WORKERS, Pool, core_count
from . import serving
from .layouts import plain_roofline_ns
from .selection import Case
from .timers import TIMERS
from .workloads import WORKLOADS

_cached_bench = functools.cache(find_bench)


@dataclass(frozen=True)
class Prediction:
    case: Case
    time_ns: float
    roofline_ns: float
    low_ns: float = 0.0  # the range that the result states
    high_ns: float = 0.0

    @property
    def error(self) -> float:
        """Above zero where the simulator is too slow."""
        return self.time_ns / self.case.row.measured_ns - 1

    @property
    def roofline_error(self) -> float:
        return self.roofline_ns / self.case.row.measured_ns - 1


class Predictor(Protocol):
    def __call__(self, cases: Sequence[Case], stage: str = ...) -> list[Prediction]: ...


def run_row(case: Case) -> BenchResult:
    name = case.row.bench
    device = Device(case.chip, sanitize=False, timing_only=name in WORKLOADS)
    return (WORKLOADS.get(name) or _cached_bench(name)).run_on(device, case.row.parameters)


def _times(case: Case) -> tuple[float, ...]:
    row = case.row
    try:
        # Only the count of rows is progress, and only the report is output.
        with listening(lambda *_: None), contextlib.redirect_stdout(sys.stderr):
            if row.bench == serving.BENCH:
                return serving.times_ns(case.chip, row.parameters, row.kind)
            result = run_row(case)
    except TapeinError as error:
        raise InputError(f"{row.where}: {error}") from None
    except Exception as error:
        if described := describe_user_error(error):
            raise InputError(f"{row.where}: {described}") from None
        raise
    if not result.launches:
        raise InputError(f"{row.where}: the bench launched no kernel, so there is no time to compare.")
    roofline_ns = plain_roofline_ns(row.bench, result.about["parameters"], case.chip)
    launches = [x for x in result.engine.op_log.launches if x.repeat]
    time_ns = TIMERS[row.timer].reading_ns(case.chip, launches, result.time_ns)
    low_ns, high_ns = (x * time_ns / (result.time_ns or 1) for x in result.time_range_ns)
    return time_ns, result.statistics.roofline_ns if roofline_ns is None else roofline_ns, low_ns, high_ns


def _times_or_error(case: Case) -> tuple[float, ...] | InputError:
    try:
        return _times(case)
    except InputError as error:
        return error


def _died(case: Case, status: int | None) -> InputError:
    return InputError(f"{case.row.where}: its worker process died, perhaps for lack of memory. Try --jobs 1.")


def default_jobs(cases: Sequence[Case]) -> int:
    """A worker takes about a second to start, so a few rows are run in place."""
    return max(1, min(core_count(), 8, len(cases) // 16))


@contextlib.contextmanager
def predictor(workers: int = 1) -> Iterator[Predictor]:
    """A function from cases to predictions. Its workers last from one call to the next."""
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"--jobs {workers}: should be between 1 and {MAX_WORKERS}.")
    pool = Pool(workers if workers > 1 else 0, _times_or_error, _died)

    def predict(cases: Sequence[Case], stage: str = "running rows") -> list[Prediction]:
        found: list[Prediction] = []
        early = {}  # results are taken in the order of the rows, so that an error names the first bad one
        for position, result in pool.run(cases):
            early[position] = result
            while times := early.pop(len(found), None):
                if isinstance(times, InputError):
                    pool.close()
                    raise times
                found.append(Prediction(cases[len(found)], *times))
                report_progress(stage, len(found), len(cases))
        return found

    with contextlib.closing(pool):
        yield predict
