"""The user's own files that a sweep's jobs read: to notice an edit, and to send them to a cluster."""

import ast
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from .workload import Job

LARGEST_FILE_BYTES = 256 << 20
"""A larger file is neither compared nor sent."""


def with_paths(job: Job, change: Callable[[str], str]) -> Job:
    """The job with `change` applied to each path that it names."""
    options, target = dict(job.options), job.target
    if job.file:
        target = change(job.file) + target[len(job.file) :]
    if isinstance(options.get("precision"), str | os.PathLike):
        options["precision"] = change(os.fspath(options["precision"]))
    if isinstance(options.get("rules"), list | tuple):
        parts = (str(x).rpartition("=") for x in options["rules"])
        options["rules"] = [name + equals + change(file) for name, equals, file in parts]
    return replace(job, target=target, options=options)


def files_of(jobs: Iterable[Job], others: Iterable[str] = ()) -> list[Path]:
    """With the modules that a Python file imports from its own folder, and the JSON files of a folder."""
    named = list(others)

    def note(path: str) -> str:
        named.append(path)
        return path

    for job in jobs:
        with_paths(job, note)
    found: set[Path] = set()
    for path in (Path(name).expanduser().resolve() for name in named if name):
        if os.path.isdir(path):
            found.update(path.glob("*.json"))
        elif path.suffix.lower() == ".py":
            _add_with_imports(path, path.parent, found)
        else:
            found.add(path)
    return sorted(x for x in found if os.path.isfile(x) and x.stat().st_size <= LARGEST_FILE_BYTES)


def _add_with_imports(path: Path, root: Path, found: set[Path]) -> None:
    if path in found or not path.is_file():
        return
    found.add(path)
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return  # running it will say so
    for level, name in _imported_names(tree):
        folder = path.parents[min(level, len(path.parents)) - 1] if level else root
        for part in filter(None, name.split(".")):
            _add_with_imports(folder / f"{part}.py", root, found)
            folder /= part
            _add_with_imports(folder / "__init__.py", root, found)


def _imported_names(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
