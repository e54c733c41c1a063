"""Worker processes on this host.

Each worker has a pipe of its own and one task at a time, so a death is pinned on one task and spoils
no other. In a `concurrent.futures` pool it would fail every task, with no telling whose fault it was.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from sim_engine.base.errors import InputError

MAX_TRIES = 3
MAX_WORKERS = 512

Task = TypeVar("Task")
Result = TypeVar("Result")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_workers(count: int | None) -> None:
    if count is not None and not 0 <= count <= MAX_WORKERS:
        raise InputError(f"--workers {count}: give 0 to {MAX_WORKERS}.")


class _Worker:
    def __init__(self, function: Callable[[Any], object]) -> None:
        # Not forked: the user's file may have started threads here, as torch does.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, function))
        with interrupts_held():
            self.process.start()
        far_end.close()

    def stop(self) -> int | None:
        self.pipe.close()
        self.process.kill()
        self.process.join()
        return self.process.exitcode


class Pool(Generic[Task, Result]):
    """Workers start when there is work for them, and stay for the next call. A pool of none works in this process."""

    def __init__(
        self, size: int, function: Callable[[Task], Result], on_death: Callable[[Task, int | None], Result]
    ) -> None:
        """`on_death` gives the result of a task that killed `MAX_TRIES` workers, from the last one's exit status."""
        self._size, self._function, self._on_death = size, function, on_death
        self._idle: list[_Worker] = []
        self._busy: dict[Any, tuple[_Worker, int, Task, int]] = {}  # by pipe: position, task and tries

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        """Each task's position and result, as it finishes."""
        if not self._size:
            yield from enumerate(map(self._function, tasks))
            return
        waiting = enumerate(tasks)
        while True:
            while len(self._busy) < self._size and (entry := next(waiting, None)):
                self._assign(*entry, tries=1)
            if not self._busy:
                return
            for pipe in wait(list(self._busy)):
                worker, position, task, tries = self._busy[pipe]
                try:
                    found = worker.pipe.recv()
                except (EOFError, OSError):
                    status = self._busy.pop(pipe)[0].stop()
                    if tries < MAX_TRIES:
                        self._assign(position, task, tries + 1)
                        continue
                    found = self._on_death(task, status)
                else:
                    self._idle.append(self._busy.pop(pipe)[0])
                yield position, found

    def _assign(self, position: int, task: Task, tries: int) -> None:
        worker = self._idle.pop() if self._idle else _Worker(self._function)
        self._busy[worker.pipe] = worker, position, task, tries
        with contextlib.suppress(OSError):  # reading from a dead worker will tell
            worker.pipe.send(task)

    def close(self) -> None:
        for worker in (*self._idle, *(entry[0] for entry in self._busy.values())):
            worker.stop()
        self._idle, self._busy = [], {}


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C cannot reach it while it is still importing."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_with_parent() -> None:
    """A parent that is killed cannot stop its workers, and a task may take minutes."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(pipe: Connection, function: Callable[[Any], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what a task prints would bury the command's own output
    threading.Thread(target=end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):  # the parent has ended, or was killed
        while True:
            pipe.send(function(pipe.recv()))
