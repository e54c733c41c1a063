"""Whole models: finding the front end that reads one, and running it on a fresh device."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hw_models.chip_file import DEFAULT_CHIP, ChipLike
from sim_engine.base.errors import InputError, suggest
from sim_engine.base.files import StrPath

from ..documents import is_model_config, plain_key, read_document
from .benches import DEVICE_OPTIONS, installed_benches
from .device import Device
from .parameters import parameters_of, resolve_parameters
from .tuner import default_won, is_surely_no_slower

if TYPE_CHECKING:
    from ..reports.steps import ModelResult

ENTRY_POINT_GROUP = "tapein.models"
"""An entry point names a module with a function `run(dev, model, **options)` that returns a `ModelResult`.

It may also have `builder(model)`, which returns the user's function that makes the model, or None. `run` then gets
that function's parameters as the option `parameters`.
"""

_KINDS = {"language": "a language model", "onnx": "an ONNX file", "torch": "a PyTorch module"}
_FOR_OTHER_KINDS = dict.fromkeys(("train", "compile"), "It is for a PyTorch module, given as FILE.py:NAME.")
_UNLISTED = ("parameters", "keep_log")
_MODEL_NAME = re.compile(r"(?i).*(\.onnx|config\.json|-a?\d[\dx.]*b|deepseek-r1)|[\w.-]+/[\w-][\w.-]*")


def model(
    model: StrPath,
    chip: ChipLike = DEFAULT_CHIP,
    verify_data: bool = False,
    overrides: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> "ModelResult":
    """Time a whole model on a fresh device, and return its result.

    Args:
        model: A built-in shape, a Hugging Face name, a folder, a config.json, "FILE.onnx" or "FILE.py:NAME".
        chip: A preset's name, a chip file's path, or a `Chip`.
        verify_data: Compute the values too, and compare them with a reference.
        overrides: Chip keys to change, such as `{"pe.count": 8}`.
        **keywords: Options of `tapein model`, such as `tp=8`, arguments of `Device`, or parameters of the
            function NAME.
    """
    reference = str(model).strip()
    if reference.isidentifier() and reference in installed_benches() and not os.path.exists(reference):
        raise InputError(f"'{reference}' is a bench, not a model. Use: tapein run {reference}")
    front_end = _front_end(reference)
    device_options = {key: keywords.pop(key) for key in DEVICE_OPTIONS if key in keywords}
    options = resolve_options(reference, keywords)
    wants_values = device_options.get("explain_error") or device_options.get("debug_program") is not None
    if _is_python(reference) and not (verify_data or wants_values):
        device_options.setdefault("timing_only", True)  # or else a module's first read would replay it all

    def run(**changes: Any) -> "ModelResult":
        with Device(chip, verify_data, overrides=overrides, **device_options | changes) as dev:
            dev.about |= {"bench": reference, "parameters": _described(options)}
            return front_end.run(dev, reference, **options)

    found = run()
    searches = found.result.about["tuning"]
    if searches is None or is_surely_no_slower(searches, found.time_ns):
        return found
    default = run(tune=False)
    default.result.about["tuning"] = [default_won(default.time_ns)]
    return found if found.time_ns <= default.time_ns else default


def option_names(reference: str) -> list[str]:
    """The front end's, and the parameters of the function that makes the model."""
    builder = _builder(reference)
    return [*_own_options(reference), *(parameters_of(builder, skip=0) if builder else ())]


def resolve_options(reference: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The checked keywords of the front end's `run`."""
    given, own = {key: x for key, x in keywords.items() if x is not None}, _own_options(reference)
    builder = _builder(reference) if given.keys() - own else None
    theirs = [key for key in parameters_of(builder, skip=0) if key not in own] if builder else []
    spelled = {plain_key(key): key for key in (*theirs, *own)}
    for key in sorted(key for key in given if plain_key(key) not in spelled):
        if builder:
            raise InputError(f"'{reference}' has no parameter '{key}'. {suggest(key, spelled.values())}")
        advice = _FOR_OTHER_KINDS.get(key) or suggest(_flag(key), map(_flag, own))
        raise InputError(
            f"'{reference}' is {_KINDS[_kind_of(reference)]}, which has no option {_flag(key)}. {advice}"
        )
    given = {spelled[plain_key(key)]: x for key, x in given.items()}
    if builder:
        taken = {key: given.pop(key) for key in theirs if key in given}
        resolved = resolve_parameters(reference, builder, taken, "model", skip=0)
        given["parameters"] = {key: resolved[key] for key in taken}
    options = resolve_parameters(reference, _front_end(reference).run, given, "model", skip=2)
    # A bench's text is trimmed, but every space of a prompt counts.
    return options | {key: given[key] for key in ("prompt",) if isinstance(given.get(key), str)}


def looks_like_model(reference: str) -> bool:
    """For a name that is no bench's."""
    if _is_python(reference):
        try:
            builder = _builder(reference)
        except InputError:
            return False
        is_bench = builder is None or parameters_of(builder, skip=0).keys() & {"dev", "device"}
        return "torch" in sys.modules and not is_bench
    if reference.lower().endswith((".json", ".toml")) and not reference.lower().endswith("config.json"):
        return is_model_config(read_document(reference, "workload file", of_model=True))
    return bool(_MODEL_NAME.fullmatch(reference) or (reference.strip(".") and os.path.isdir(reference)))


def _described(options: Mapping[str, Any]) -> dict[str, Any]:
    """What was asked for, as a result lists a bench's parameters. An array is only named."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return ";".join(f"{key}={plain(x)}".lstrip("=") for key, x in value.items())
        if isinstance(value, bool | int | str) or (isinstance(value, float) and abs(value) < float("inf")):
            return value
        return "array" if hasattr(value, "shape") else str(value)[:200]

    flat = {**options, "parameters": None, **(options.get("parameters") or {})}
    return {key: None if x is None else plain(x) for key, x in flat.items() if key not in _UNLISTED}


def _own_options(reference: str) -> list[str]:
    return [name for name in parameters_of(_front_end(reference).run, skip=2) if name != "parameters"]


def _builder(reference: str) -> Callable[..., Any] | None:
    find = getattr(_front_end(reference), "builder", None)
    return find(reference) if find else None


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _is_python(reference: str) -> bool:
    return reference.lower().endswith(".py") or ".py:" in reference.lower()


def _kind_of(reference: str) -> str:
    if _is_python(reference):
        return "torch"
    return "onnx" if reference.lower().endswith(".onnx") else "language"


def _front_end(reference: str) -> ModuleType:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=_kind_of(reference)):
        return entry.load()
    raise InputError(
        f"no package that reads {_KINDS[_kind_of(reference)]} is installed. Install tapein again."
    )
