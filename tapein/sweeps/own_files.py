"""The user's own files that a sweep's jobs read: to notice an edit, and to send them to a cluster."""

import ast
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .workload import SweepJob

MAX_FILE_BYTES = 256 << 20
"""A larger file is not sent, and is compared by its size and date."""
_IN_A_FOLDER = ("*.rules.json", "*config*.json", "tokenizer.json", "*.safetensors.index.json")


def files_of(jobs: Iterable[SweepJob], others: Iterable[str] = ()) -> list[Path]:
    """With the modules that a Python file imports from its own folder, and the files that go with a model."""
    named = list(others)

    def note(path: str) -> str:
        named.append(path)
        return path

    found: set[Path] = set()
    for job in jobs:
        job.with_paths(note)
        if job.kind == "model" and os.path.exists(model := Path(job.file or "").expanduser()):
            folder = model.parent if model.suffix.lower() == ".json" else model
            named.append(str(folder))
            if job.options.get("verify_data"):
                found.update(folder.resolve().glob("*.safetensors"))
    for path in (Path(name).expanduser().resolve() for name in named if name):
        if os.path.isdir(path):
            found.update(file for pattern in _IN_A_FOLDER for file in path.glob(pattern))
        elif path.suffix.lower() == ".py":
            _add_with_imports(path, path.parent, found)
        elif path.suffix.lower() == ".onnx":  # exporters name them net.onnx.data or net.onnx_data
            found.update(path.parent.glob(f"{glob.escape(path.name)}[._]data*"), [path])
        else:
            found.add(path)
    return sorted(filter(os.path.isfile, found))


def _add_with_imports(path: Path, root: Path, found: set[Path]) -> None:
    if path in found or not path.is_file():
        return
    found.add(path)
    for level, name in imported_names(path):
        folder = path.parents[min(level, len(path.parents)) - 1] if level else root
        for part in filter(None, name.split(".")):
            _add_with_imports(folder / f"{part}.py", root, found)
            folder /= part
            _add_with_imports(folder / "__init__.py", root, found)


def imported_names(path: Path) -> Iterator[tuple[int, str]]:
    """The dotted names in a file's import statements, each with the number of its leading dots."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # running it will say so
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
