"""The user's own files that a sweep's jobs read: to notice an edit, and to send them to a cluster."""

import ast
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .workload import Job

LARGEST_FILE_BYTES = 256 << 20
"""A larger file is neither compared nor sent."""


def files_of(jobs: Iterable[Job], others: Iterable[str] = ()) -> list[Path]:
    """With the modules that a Python file imports from its own folder, a folder's JSON files, and an ONNX file's weights."""
    named = list(others)

    def note(path: str) -> str:
        named.append(path)
        return path

    for job in jobs:
        job.with_paths(note)
    found: set[Path] = set()
    for path in (Path(name).expanduser().resolve() for name in named if name):
        if os.path.isdir(path):
            found.update(path.glob("*.json"))
        elif path.suffix.lower() == ".py":
            _add_with_imports(path, path.parent, found)
        elif path.suffix.lower() == ".onnx":  # exporters name them net.onnx.data or net.onnx_data
            found.update(path.parent.glob(f"{glob.escape(path.name)}[._]data*"), [path])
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
