"""`--input` and `--input-shape`, as ONNX files and PyTorch modules both take them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tapein import InputError


def by_name(given: Any) -> dict[str, Any]:
    """A value without a name goes under "", and is for the only input that it can be for."""
    if isinstance(given, str):
        parts = (part.rpartition("=") for part in given.split(";") if part.strip())
        return {name.strip(): value.strip() for name, _, value in parts}
    return {"": given} if isinstance(given, list) else dict(given or {})


def only_input(names: list[str], usage: str) -> str:
    if len(names) != 1:
        raise InputError(
            f"say which input is meant, as in {usage}. Choose from: {', '.join(names) or 'none'}."
        )
    return names[0]


def read_arrays(given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each value is an array, or the path of a .npy file."""
    arrays = {}
    for name, source in given.items():
        flag = f"--input {name}".strip()
        try:
            is_path = isinstance(source, str | Path)
            array = (
                np.load(Path(source).expanduser(), "r", allow_pickle=False) if is_path else np.asarray(source)
            )
        except (OSError, ValueError, EOFError) as error:
            reason = (
                error.strerror if isinstance(error, OSError) else re.split(r"\n|\. ", str(error))[0][:200]
            )
            raise InputError(f"{flag}: cannot read {source} ({reason}). Save it with numpy.save.") from None
        if not isinstance(array, np.ndarray) or (
            array.dtype.kind not in "biuf" and "float" not in array.dtype.name
        ):
            raise InputError(f"{flag} must be one array of numbers. Save it with numpy.save.")
        arrays[name] = np.asarray(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None)
    return arrays


def parsed_shape(name: str, given: Any, least: int = 1) -> tuple[int, ...]:
    sizes = [x for x in re.split(r"[\sx\u00d7*,]+", str(given).lower().strip("()[] ")) if x]
    if not sizes or not all(x.isdecimal() and len(x) < 11 and int(x) >= least for x in sizes):
        text = f"{name}={given}" if name else given
        empty = "" if least else " Only an empty past has 0."
        raise InputError(f"--input-shape {text}: sizes are whole numbers above 0, as in 1x3x224x224.{empty}")
    return tuple(map(int, sizes))
