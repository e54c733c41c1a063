"""Running points on a Dask cluster. Dask reruns a dead worker's tasks, so tasks only return their rows."""

import atexit
import contextlib
import hashlib
import importlib
import itertools
import logging
import os
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sim_engine.base.errors import InputError
from sim_engine.base.units import printable

from ..extras import require
from .fingerprint import simulator_digest
from .own_files import MAX_FILE_BYTES
from .points import Evaluation, PointTask, evaluate, failed
from .runners import DIED, Outcome
from .study import SIMULATOR
from .watching import Used

_CONNECT_S = 10
_RESUMES = "The rows in --out are kept, and the same command resumes."
_MAX_SUBMITTED = 4096


@dataclass(frozen=True)
class _Parcel:
    """The user's files, which a worker lays out in a folder of its own as they lie on the client."""

    simulator: str
    digest: str
    files: dict[str, bytes]  # by absolute path


class Cluster:
    def __init__(self, address: str, files: Iterable[Path]) -> None:
        require("--scheduler", "distributed")
        import distributed

        # It logs a traceback for a lost scheduler, which reaches the user as an error anyway.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self._dask, self._address = distributed, address
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {error}. Give the address that 'dask scheduler' prints."
            ) from None
        contents = {str(path): path.read_bytes() for path in files if path.stat().st_size <= MAX_FILE_BYTES}
        self._paths = [Path(path) for path in contents]
        digest = hashlib.sha256(b"".join(os.fsencode(x) + y for x, y in contents.items())).hexdigest()
        # A task, since scattered data would be lost with the worker that holds it.
        self._parcel = self._client.submit(_Parcel, _simulator(), digest, contents, pure=False)

    def run(self, tasks: Iterable[PointTask]) -> Iterator[Outcome]:
        waiting, running = enumerate(tasks), {}
        finished = self._dask.as_completed(loop=self._client.loop)

        def submit(count: int) -> None:
            for position, task in itertools.islice(waiting, count):
                sent = replace(task, jobs=tuple(job.with_paths(self._marked) for job in task.jobs))
                future = self._client.submit(_run, sent, self._parcel, key=f"tapein-{uuid.uuid4().hex}")
                running[future.key] = position, task
                finished.add(future)

        if not self._client.nthreads():
            print(f"waiting for workers to join {printable(self._address)}", file=sys.stderr)
        submit(_MAX_SUBMITTED)
        for future in finished:
            position, task = running.pop(future.key)
            yield position, self._evaluation(future, task)
            submit(1)

    def _marked(self, name: str) -> str:
        """A path that was sent starts with a mark, which the worker replaces with its own folder."""
        path = Path(name).expanduser().resolve()
        return f"{_SENT}{path}" if any(path in (x, x.parent) for x in self._paths) else name

    def _evaluation(self, future: Any, task: PointTask) -> Evaluation:
        try:
            return Evaluation(*future.result())
        except self._dask.KilledWorker:
            return failed(task, f"{DIED} each time at this point; it may need more memory")
        except CancelledError:
            raise InputError(f"lost the Dask scheduler at {self._address}. {_RESUMES}") from None
        except Exception as error:
            raise InputError(
                f"the cluster at {self._address} failed: {type(error).__name__}: {error}. Its workers need "
                f"{_simulator()}. {_RESUMES}"
            ) from error

    def close(self) -> None:
        self._client.close()


_SENT = "<sent>"
# Jobs patch things that a whole process shares, such as `sys.argv`, so a worker's threads take turns.
_one_at_a_time = threading.Lock()
_unpacked: dict[str, str] = {}  # the folder of the latest parcel, by its digest


def _simulator() -> str:
    return f"{SIMULATOR}, code {simulator_digest()}"


def _run(task: PointTask, parcel: _Parcel) -> Evaluation:
    if parcel.simulator != _simulator():
        raise RuntimeError(f"a worker has {_simulator()}")
    with _one_at_a_time:
        folder = _unpack(parcel)

        def local(name: str) -> str:
            return str(_inside(folder, name.removeprefix(_SENT))) if name.startswith(_SENT) else name

        rows, used = evaluate(replace(task, jobs=tuple(job.with_paths(local) for job in task.jobs)))
        files = {path.removeprefix(folder): digest for path, digest in used.files.items()}
        used = Used(files, set(used.modules), set(used.variables))  # another thread's job may add to them
    return Evaluation(
        [row | {"error": str(row["error"] or "").replace(folder, "") or None} for row in rows], used
    )


def _inside(folder: str, path: str) -> Path:
    return Path(folder, *Path(path).parts[1:])


def _unpack(parcel: _Parcel) -> str:
    if parcel.digest not in _unpacked:
        while _unpacked:
            _forget(_unpacked.popitem()[1])
        folder = os.path.realpath(tempfile.mkdtemp(prefix="tapein-sweep-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for name, contents in parcel.files.items():
            path = _inside(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        _unpacked[parcel.digest] = folder
    return _unpacked[parcel.digest]


def _forget(folder: str) -> None:
    """Workers outlive a sweep, and the next one may bring other modules of the same names."""
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(TypeError):
            spec = vars(module).get("__spec__")
            places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            if any(str(place).startswith(folder) for place in places):
                del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(folder)]
    importlib.invalidate_caches()
    shutil.rmtree(folder, ignore_errors=True)
