"""Where a sweep's points run. Runners only compute: the process that started them writes every row."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from ..workers import MAX_TRIES, Pool, check_workers, core_count
from .points import Evaluation, PointTask, evaluate, failed

DIED = "the worker died"
"""Starts the error of a point that a resumed sweep tries again."""

Outcome = tuple[int, Evaluation]
"""A task's position among those given, and what came of it."""


class Runner(Protocol):
    def run(self, tasks: Iterable[PointTask]) -> Iterator[Outcome]:
        """Yields each task's outcome exactly once, as it finishes."""

    def close(self) -> None: ...


def local_runner(workers: int | None) -> Runner:
    check_workers(workers)
    return Pool(core_count() if workers is None else workers, evaluate, _died)


def _died(task: PointTask, status: int | None) -> Evaluation:
    return failed(
        task, f"{DIED} {MAX_TRIES} times at this point, with status {status}; it may need more memory"
    )
