"""`tapein model FILE.py:NAME`. torch is imported only below this file."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from tapein import (
    Bench,
    Device,
    DoesNotFitError,
    InputError,
    TapeinError,
    as_dtype,
    describe_user_error,
    dtype_name,
    import_file,
)
from tapein.extras import require

from ..model_inputs import by_name, read_arrays
from ..network.int8 import check_format
from .result import ModuleResult

_TIMING_ONLY_ADVICE = "Leave out --timing-only"


def run(
    dev: Device,
    model: str,
    dtype: Annotated[str, dtype_name("f32", "f16", "bf16", "fp8")] | None = None,
    input_shape: str | dict[str, Any] | list[int] | None = None,
    input: str | dict[str, Any] | None = None,
    train: bool = False,
    optimizer: Literal["adamw", "sgd", "none"] | None = None,
    compile: bool = False,
    autocast: Annotated[str, dtype_name("f16", "bf16")] | None = None,
    quantize: str | None = None,
    parameters: dict[str, Any] | None = None,
) -> ModuleResult:
    """`input_shape` and `input` go by the names of `forward`'s parameters. `parameters` are those of the function."""
    require("a PyTorch module", "torch")
    if dtype is not None or "activation" in dev.precision.plan.defaults:
        dtype = dev.precision.input_dtype("model", dtype, "f32")
    _check_options(dtype, train, optimizer, autocast)
    check_format(quantize)
    if quantize and (train or compile or autocast):
        raise InputError("--quantize is for eager inference. Leave out --train, --compile and --autocast.")
    import torch

    from .building import Recipe
    from .int8 import Int8Products
    from .running import run_module
    from .step import Step, torch_dtype

    shapes, arrays = by_name(input_shape), read_arrays(by_name(input))
    recipe = Recipe(partial(builder, model), parameters or {}, torch_dtype(dtype), shapes, arrays)
    step = Step(train, torch_dtype(autocast), Int8Products() if quantize else None)
    try:
        errors = run_module(dev, recipe, step, optimizer or "adamw", compile)
    except InputError as error:
        message = str(error).removeprefix(f"{model}: ").replace(_TIMING_ONLY_ADVICE, "Add --verify-data")
        raise InputError(f"{model}: {message}") from error.__cause__
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(f"{model}: {error}") from None
    except (TapeinError, MemoryError):
        raise
    except Exception as error:  # the module's own code may raise anything
        raise InputError(describe_user_error(error) or f"{model}: {type(error).__name__}: {error}") from error
    return ModuleResult.of(dev.result(), errors)


def _check_options(dtype: str | None, train: bool, optimizer: str | None, autocast: str | None) -> None:
    if dtype is not None and not as_dtype(dtype).is_float:
        raise InputError(f"--dtype must be a float, not {dtype}. For integer products, use --quantize int8.")
    if autocast not in (None, "f16", "bf16"):
        raise InputError(f"--autocast must be f16 or bf16, not {autocast}.")
    if optimizer and not train:
        raise InputError("--optimizer is part of a training step. Give --train too.")


def builder(model: str) -> Callable[..., Any]:
    """The function that "FILE.py[:NAME]" names."""
    path, _, name = model.rpartition(":") if ".py:" in model.lower() else (model, "", "")
    source = import_file(Path(path).expanduser())
    own = {k: x for k, x in vars(source).items() if inspect.isfunction(x) and x.__module__ == source.__name__}
    function = getattr(source, name, None) if name else next(iter(own.values())) if len(own) == 1 else None
    if isinstance(function, Bench) or (not name and any(isinstance(x, Bench) for x in vars(source).values())):
        raise InputError(f"{model} is a bench, not a model. Use: tapein run {model}")
    if not callable(function):
        problem = f"it has no function '{name}'" if name else "name a function, as in FILE.py:NAME"
        raise InputError(f"{model}: {problem}. Its functions are: {', '.join(own) or 'none'}.")
    return function
