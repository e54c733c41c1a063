"""`tapein model FILE.onnx` and `tapein model FILE.py:NAME`. Optional packages are imported only here and below."""

import importlib.util
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapein import Device, DTypeName, InputError, as_dtype

if TYPE_CHECKING:
    from .result import GraphResult


def run(
    dev: Device,
    model: str,
    dtype: DTypeName | None = None,
    input_shape: dict[str, Any] | None = None,
    input: dict[str, Any] | None = None,
) -> "GraphResult":
    """`input_shape` and `input` go by the inputs' names. Their values are the flags' text, or shapes and arrays."""
    is_file = model.lower().endswith(".onnx")
    _require("onnx", "onnx", *["onnxruntime"] * dev.verify_data)
    if not is_file:
        _require("torch", "torch")
    if dtype is not None and not as_dtype(dtype).is_float:
        raise InputError(f"--dtype must be a float, not {dtype}: a model's weights are not quantised here.")
    from .inputs import read_arrays
    from .running import run_file
    from .torch_export import export

    arrays = read_arrays(input or {})
    try:
        if is_file:
            return run_file(dev, Path(model).expanduser(), dtype, input_shape or {}, arrays)
        with tempfile.TemporaryDirectory(prefix="tapein-") as folder:
            examples = export(model, path := Path(folder) / "model.onnx", dev.seed)
            return run_file(dev, path, dtype, input_shape or {}, arrays, examples)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None


def _require(extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(f"this needs the {package} package. Run: pip install 'tapein[{extra}]'")
