"""What a sweep's jobs really use: the files that they open, the modules that they import, and their environment."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..runtime import user_modules
from ..runtime.user_modules import drop_outdated_bytecode, file_of, is_users, stamp_of
from .own_files import MAX_FILE_BYTES, imported_names

ABSENT = "absent"
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")
_ENVIRON_READERS = ("getenv", "Mapping.get", "Mapping.__contains__", "_Environ.setdefault")
_PATH_MODULES = ("genericpath", "pathlib", "pathlib._abc", "pathlib._local")
_PLUGIN_GROUPS = ("tapein.benches", "tapein.models", "tapein.parts")


@dataclass
class Used:
    """Users' files, each with the digest that it had when it was read; top-level modules; and variables."""

    files: dict[str, str] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def file_digest(path: str) -> str:
    return _digest(os.path.abspath(path), stamp_of(path)) if os.path.isfile(path) else ABSENT


@functools.lru_cache(1 << 14)
def _digest(path: str, stamp: object) -> str:
    try:
        if (status := os.stat(path)).st_size > MAX_FILE_BYTES:
            return f"{status.st_size}@{status.st_mtime_ns}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ABSENT


class _Watcher:
    """A module is read once in a process, so what it used counts for every later point of the sweep."""

    def __init__(self, sweep_id: str) -> None:
        self.sweep_id, self.used, self.folder = sweep_id, Used(), os.getcwd()
        self.began_ns = 0  # of the current job; 0 between jobs
        self.skips_settings = False
        # With the script that asks for the sweep, which is no input either.
        self._outputs = {file_of("__main__")}
        self._scanned: set[tuple[str, str]] = set()

    def opened(self, path: str, flags: int) -> None:
        if "__pycache__" in path:  # reading or writing bytecode is a use of its source
            source = importlib.util.source_from_cache(path)
            if is_users(os.path.abspath(source)):
                drop_outdated_bytecode(source)
            path, flags = source, os.O_RDONLY
        whole = os.path.abspath(path)
        if not is_users(whole) or whole.startswith(_SYSTEM_FOLDERS) or f"-info{os.sep}" in whole:
            return
        if flags & (os.O_WRONLY | os.O_RDWR) or self._is_made_by_the_job(whole):
            self._outputs.add(whole)
        elif not os.path.isdir(whole):
            self.used.files[path if os.getcwd() == self.folder else whole] = file_digest(whole)

    def _is_made_by_the_job(self, path: str) -> bool:
        """Compiled code, such as `torch.save`, writes files unseen."""
        is_new = os.path.exists(path) and self.began_ns < os.stat(path).st_ctime_ns <= time.time_ns()
        return is_new and not path.endswith(".py") and self.used.files.get(path, ABSENT) == ABSENT

    def finish(self, new_modules: set[str]) -> None:
        files = self.used.files
        self._outputs.update(os.path.abspath(x) for x in files if self._is_made_by_the_job(x))
        self.began_ns = 0
        for path, digest in list(files.items()):
            is_temporary = digest != ABSENT and not os.path.exists(path)
            if is_temporary or os.path.abspath(path) in self._outputs:
                del files[path]
        reached = {name.partition(".")[0] for name in new_modules} | (_plugins() & sys.modules.keys())
        while True:
            self._add_modules(reached - self.used.modules)
            unscanned = {item for item in files.items() if item[0].endswith(".py")} - self._scanned
            if not unscanned:
                return
            self._scanned |= unscanned
            names = (x for path, _ in unscanned for level, x in imported_names(Path(path)) if not level)
            reached = {name.partition(".")[0] for name in names} & sys.modules.keys()

    def _add_modules(self, tops: set[str]) -> None:
        """A module that was imported before the sweep opens no file, so its file is noted here."""
        tops = {x for x in tops - set(user_modules.OWN_PACKAGES) if not x.startswith(("__", "tapein_file_"))}
        tops = {x for x in tops if x not in sys.stdlib_module_names or (file_of(x) and is_users(file_of(x)))}
        self.used.modules |= tops
        for name in [x for x in list(sys.modules) if x.partition(".")[0] in tops] if tops else ():
            if (file := file_of(name)) and is_users(file):
                spec = vars(sys.modules[name]).get("__spec__")  # a reload makes a new one
                if name not in _first_seen or _first_seen[name][0] is not spec:
                    _first_seen[name] = spec, file_digest(file)
                self.used.files.setdefault(file, _first_seen[name][1])


_first_seen: dict[str, tuple[object, str]] = {}
_watcher: _Watcher | None = None


@functools.cache
def _plugins() -> frozenset[str]:
    entries = importlib.metadata.entry_points()
    return frozenset(
        x.module.partition(".")[0] for group in _PLUGIN_GROUPS for x in entries.select(group=group)
    )


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or not (_watcher and _watcher.began_ns):
        return
    caller = sys._getframe(1).f_globals.get("__name__")
    if caller == __name__ or (_watcher.skips_settings and caller == "sim_engine.base.files"):
        return
    path, flags = (arguments[0], arguments[2]) if event == "open" else (arguments[1], os.O_WRONLY)
    # It may be a descriptor, or a name that the call will refuse.
    with contextlib.suppress(OSError, TypeError, ValueError):
        _watcher.opened(os.fsdecode(path), flags)


def _watched_stat(path: Any, *, _stat: Any = os.stat, **options: Any) -> os.stat_result:
    """For `if os.path.exists("tuned.json")`, which raises no audit event. The file counts once it is there."""
    try:
        return _stat(path, **options)
    except FileNotFoundError:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in _PATH_MODULES and frame.f_back:
            frame = frame.f_back
        if _watcher and _is_users_code(frame) and options.get("dir_fd") is None:
            _watcher.opened(os.fsdecode(path), os.O_RDONLY)
        raise


def _is_users_code(frame: Any) -> bool:
    return os.path.isabs(file := frame.f_code.co_filename) and is_users(file)


class _WatchedEnviron(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, key: str) -> str:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_qualname in _ENVIRON_READERS and frame.f_back:
            frame = frame.f_back
        # Libraries read much that changes no result, such as TERM. Those named after them are their settings.
        library = str(frame.f_globals.get("__name__")).partition(".")[0].partition("_")[0]
        if _watcher and (str(key).lower().startswith(f"{library}_") or _is_users_code(frame)):
            _watcher.used.variables.add(key)
        return super().__getitem__(key)


@contextlib.contextmanager
def watching(sweep_id: str, skips_settings: bool = False) -> Iterator[Used]:
    """Yields all that this process has used for the sweep, which is complete once the block has ended.

    With `skips_settings`, chip files and workload files are left out: what they say is compared, not their bytes.
    """
    global _watcher
    if _watcher is None:
        sys.addaudithook(_on_event)
    if _watcher is None or _watcher.sweep_id != sweep_id:
        user_modules.forget_all()  # so that they read their files and variables again, as in a new worker
        _watcher = _Watcher(sweep_id)
    watcher, before, plain = _watcher, set(sys.modules), (type(os.environ), os.stat)
    watcher.began_ns, watcher.skips_settings = time.time_ns(), skips_settings
    os.environ.__class__, os.stat = _WatchedEnviron, _watched_stat
    try:
        with user_modules.noting_imports():
            yield watcher.used
    finally:
        os.environ.__class__, os.stat = plain
        watcher.finish(sys.modules.keys() - before)
