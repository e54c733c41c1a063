"""A sweep's CSV file, which is also all that it needs to resume: a point is done if it has a whole row.

FILE.sweep beside it says what the rows depend on, in lines of JSON, and is locked while a sweep writes them.
"""

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from sim_engine.base.errors import InputError
from sim_engine.base.files import Output, StrPath, check_output, read_text, write_atomically

from .fingerprint import Fingerprint
from .points import Row
from .runners import DIED
from .space import NUMBER, Value, text_of, value_of

FORMAT_VERSION = 2
_MAX_BYTES = 256 << 20
_TABLE = Output("sweep's table", suffixes=(".csv",))
_OWN_TABLE = Output("sweep's table", signature=b"", is_updated=True)  # one that a marker vouches for
_MARKER = Output("sweep's record", suffixes=(".sweep",))
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_OF_THE_HOST = re.compile(
    rf"^{DIED}|pip install|cannot (download|read)|no such file|is missing|has no \S+\.(json|safetensors)"
    r"|(Import|ModuleNotFound|Memory|OS|FileNotFound|Permission|Timeout|Connection\w*)Error"
)
_RESTART = "Add --restart to replace it, or give another --out."


def cell_of(value: Value) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe, which keeps it text."""
    text = text_of(value).encode(errors="replace").decode().replace("\0", "")
    if text.lstrip(" ").startswith(_FORMULA_STARTS) and not NUMBER.fullmatch(text):
        text = "'" + text
    # Some spreadsheets split at semicolons and tabs too.
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in ',;\t"\r\n') else text


class ResultTable:
    """Rows by the values of their varied keys. Without a path it only remembers them."""

    def __init__(self, keys: Sequence[str], figures: Sequence[str]) -> None:
        self.keys, self.figures = list(keys), list(figures)
        self._rows: dict[tuple[str, ...], Row] = {}
        self._path: Path | None = None
        self._marker: IO[bytes] | None = None

    @property
    def columns(self) -> list[str]:
        return [*self.keys, *self.figures, "error"]

    def _identity(self, values: Mapping[str, Value]) -> tuple[str, ...]:
        return tuple(text_of(values[key]) for key in self.keys)

    def get(self, values: Mapping[str, Value]) -> Row | None:
        return self._rows.get(self._identity(values))

    def open(self, path: StrPath, fingerprint: Fingerprint, restart: bool) -> None:
        """Take up the rows that the file holds, provided that they answer the same question."""
        target, marker = Path(path), Path(f"{os.fspath(path)}.sweep")
        check_output(path, _OWN_TABLE if os.path.isfile(marker) else _TABLE)
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: a sweep needs an ordinary file, to resume from.")
        resumes = not restart and target.exists() and target.stat().st_size > 0
        if resumes and not marker.exists():
            raise InputError(f"{path} exists, and no {marker.name} shows it to be a sweep's. {_RESTART}")
        self._marker = _locked(marker, path)
        recorded = _recorded(self._marker) if resumes else {}
        if resumes:
            changed = fingerprint.first_change(recorded)
            text = read_text(target, "sweep's table", _MAX_BYTES)
            if recorded and not changed:
                self._read(target, text)
            elif "\n" in text.strip():  # a header alone holds nothing to lose
                why = (
                    f"{changed} changed" if changed else f"{marker.name} is damaged, or is another version's"
                )
                raise InputError(f"{path} holds the rows of another sweep: {why}. {_RESTART}")
            else:
                recorded = {}
        self._path = target
        self._rewrite()  # first, so that old rows never lie under a new fingerprint
        if not recorded:
            self._marker.truncate(0)
        fingerprint.digests = fingerprint.digests | recorded
        self.record({name: x for name, x in fingerprint.digests.items() if name not in recorded})

    def record(self, digests: Mapping[str, str]) -> None:
        if self._marker and digests:
            line = json.dumps({"format_version": FORMAT_VERSION, "fingerprint": digests})
            _append(self._marker, f"{line}\n".encode())

    def _read(self, path: Path, text: str) -> None:
        whole = text[: text.rfind("\n") + 1].lstrip()  # a kill may have cut the last row short
        delimiter = max(",;\t", key=whole.partition("\n")[0].count)
        try:
            lines = [
                [x.strip().removeprefix("'") for x in line]
                for line in csv.reader(io.StringIO(whole), delimiter=delimiter)
            ]
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file any more: {error}. {_RESTART}") from None
        spelled = {name.lower(): name for name in self.columns}
        header = [spelled.get(name.lower(), name) for name in lines[0]] if lines else self.columns
        for name in self.columns:
            if name not in header:
                raise InputError(f"{path} has lost its column {name}. {_RESTART}")
        self.figures += [name for name in header if name and name not in self.columns]
        for line in lines[1:]:
            row: Row = dict(zip(header, map(value_of, line)))
            if len(line) == len(header) and _is_settled(row):
                self._rows.setdefault(self._identity(row), row)

    def add(self, row: Row) -> Row:
        """Returns the row as a later run would read it."""
        row = {key: value_of(text_of(value)) for key, value in row.items()}
        assert self.get(row) is None
        self._rows[self._identity(row)] = row
        known = set(self.columns)
        if added := [key for key in row if key not in known]:
            self.figures += added
            self._rewrite()
        elif self._path:
            with self._path.open("ab", buffering=0) as file:
                _append(file, self._line(row))
        return row

    def sort(self, first: Iterable[Row]) -> None:
        """So that a finished file does not depend on which worker was quicker."""
        self._rows = {self._identity(row): row for row in first} | self._rows
        self._rewrite()

    def _line(self, row: Mapping[str, Value]) -> bytes:
        return (",".join(cell_of(row.get(column)) for column in self.columns) + "\n").encode()

    def _rewrite(self) -> None:
        if self._path:
            with write_atomically(self._path, _OWN_TABLE) as file:
                file.write(self._line({column: column for column in self.columns}))
                file.writelines(map(self._line, self._rows.values()))

    def close(self) -> None:
        if self._marker:
            self._marker.close()


def _append(file: IO[bytes], data: bytes) -> None:
    """All of it or none, to a file without a buffer."""
    size = file.seek(0, os.SEEK_END)
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        with contextlib.suppress(OSError):
            file.truncate(size)
        raise InputError(
            f"cannot write {file.name}: {error.strerror}. Make room, and the same command resumes."
        ) from None


def _is_settled(row: Row) -> bool:
    """Not if the host was at fault, which may have been mended, or a spreadsheet respelled its numbers."""
    if row["error"] is not None:
        return not _OF_THE_HOST.search(str(row["error"]))
    return all(isinstance(row[key], int | float) for key in ("time_ns", "energy_j", "power_w", "area_mm2"))


def _locked(marker: Path, path: StrPath) -> IO[bytes]:
    check_output(marker, _MARKER)
    file = marker.open("ab+", buffering=0)
    # Windows has no such locks, nor have some network file systems.
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            file.close()
            raise InputError(
                f"another sweep is writing {path}. Wait for it, or give another --out."
            ) from None
    return file


def _recorded(marker: IO[bytes]) -> dict[str, str]:
    marker.seek(0)
    recorded: dict[str, str] = {}
    try:
        for document in map(json.loads, marker.read(_MAX_BYTES).splitlines()):
            if document["format_version"] != FORMAT_VERSION:
                return {}
            recorded |= document["fingerprint"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}
    return recorded
