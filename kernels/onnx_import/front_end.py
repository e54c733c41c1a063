"""`tapein model FILE.onnx`. Optional packages are imported only below this file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tapein import Device, InputError, as_dtype, dtype_name
from tapein.extras import require

from ..model_inputs import by_name, read_arrays
from ..network.int8 import check_format

if TYPE_CHECKING:
    from .result import GraphResult


def run(
    dev: Device,
    model: str,
    dtype: Annotated[str, dtype_name("f32", "f16", "bf16", "fp8")] | None = None,
    input_shape: str | dict[str, Any] | list[int] | None = None,
    input: str | dict[str, Any] | None = None,
    quantize: str | None = None,
) -> "GraphResult":
    """`input_shape` and `input` go by the inputs' names. Their values are the flags' text, or shapes and arrays.

    Either may also be one text, as in "a=1x3;b=2x3".
    """
    require("an ONNX file", "onnx", "onnxruntime")
    if dtype is not None and not as_dtype(dtype).is_float:
        raise InputError(
            f"--dtype must be a float, not {dtype}. For integer weights and activations, use --quantize int8."
        )
    check_format(quantize)
    if quantize and "activation" not in dev.precision.plan.defaults:
        dtype = dtype or "f16"  # as a deployment in int8 holds the rest
    from .running import run_file

    shapes, arrays = by_name(input_shape), read_arrays(by_name(input))
    try:
        return run_file(dev, Path(model).expanduser(), dtype, shapes, arrays, bool(quantize))
    except InputError as error:
        raise InputError(f"{model}: {error}") from None
