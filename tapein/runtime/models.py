"""Whole models: finding the front end that reads one, and running it on a fresh device."""

import importlib.metadata
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hw_models.chip_file import DEFAULT_CHIP, ChipLike
from sim_engine.errors import InputError, suggest
from sim_engine.files import StrPath

from .benches import DEVICE_OPTIONS
from .choosing import default_won, is_surely_no_slower
from .device import Device
from .parameters import parameters_of, resolve_parameters

if TYPE_CHECKING:
    from ..reports.steps import ModelResult

ENTRY_POINT_GROUP = "tapein.models"
"""An entry point names a module with a function `run(dev, model, **options)` that returns a `ModelResult`."""

_KINDS = {"language": "a language model", "onnx": "an ONNX file or a PyTorch module"}


def model(
    model: StrPath,
    chip: ChipLike = DEFAULT_CHIP,
    verify_data: bool = False,
    overrides: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> "ModelResult":
    """Run a built-in shape, a hub name, a folder, a config.json, "FILE.onnx" or "FILE.py:NAME".

    Keywords are the options of `tapein model`, such as `tp=8`, or the device's, as in `tapein.run`.
    """
    reference = str(model).strip()
    kind = _kind_of(reference)
    front_end = _front_end(kind)
    device_options = {key: keywords.pop(key) for key in DEVICE_OPTIONS if key in keywords}
    given = {key: value for key, value in keywords.items() if value is not None}
    known = parameters_of(front_end).keys() - {"model"}
    for key in sorted(given.keys() - known):
        advice = suggest(_flag(key), map(_flag, known))
        raise InputError(f"'{reference}' is {_KINDS[kind]}, which has no option {_flag(key)}. {advice}")
    try:
        options = resolve_parameters("model", front_end, {"model": reference} | given)
    except InputError as error:
        raise InputError(str(error).removeprefix("bench 'model': ")) from None
    # A bench's text is trimmed, but every space of a prompt counts.
    options |= {key: given[key] for key in ("prompt",) if isinstance(given.get(key), str)}

    def run(**changes: Any) -> "ModelResult":
        with Device(chip, verify_data, overrides=overrides, **device_options | changes) as dev:
            dev.about["bench"] = reference
            return front_end(dev, **options)

    found = run()
    searches = found.result.about["tuning"]
    if searches is None or is_surely_no_slower(searches, found.time_ns):
        return found
    default = run(tune=False)
    default.result.about["tuning"] = [default_won(default.time_ns)]
    return found if found.time_ns <= default.time_ns else default


def front_end_of(reference: str) -> Callable[..., "ModelResult"]:
    return _front_end(_kind_of(reference))


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _kind_of(reference: str) -> str:
    text = reference.lower()
    return "onnx" if text.endswith((".onnx", ".py")) or ".py:" in text else "language"


def _front_end(kind: str) -> Callable[..., "ModelResult"]:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=kind):
        return entry.load().run
    raise InputError(f"no package that reads {_KINDS[kind]} is installed. Install tapein again.")
