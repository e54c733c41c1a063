"""A user's own model of a part, named in the chip file by its entry point.

A chip file names only entry points of installed packages, so opening one never runs other code.
"""

import importlib.metadata
from functools import cache
from typing import TypeVar

from sim_engine.errors import InputError, suggest

from .chip import Chip
from .matrix_unit import MatrixUnit
from .vector_unit import VectorUnit

ENTRY_POINT_GROUP = "tapein.parts"
Part = TypeVar("Part", MatrixUnit, VectorUnit)


def matrix_unit_of(chip: Chip) -> MatrixUnit:
    return _model("matrix", chip.parts.matrix, MatrixUnit)(chip)


def vector_unit_of(chip: Chip) -> VectorUnit:
    return _model("vector", chip.parts.vector, VectorUnit)(chip)


@cache
def _model(key: str, name: str, built_in: type[Part]) -> type[Part]:
    if not name:
        return built_in
    entries = {entry.name: entry for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    where = f"parts.{key} = '{name}'"
    if name not in entries:
        advice = suggest(name, entries) if entries else "Install the package that has it."
        raise InputError(
            f"{where}: no installed package has this entry point in the group {ENTRY_POINT_GROUP}. {advice}"
        )
    try:
        model = entries[name].load()
    except Exception as error:
        raise InputError(
            f"{where}: cannot load {entries[name].value}: {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(model, type) and issubclass(model, built_in)):
        raise InputError(
            f"{where}: {entries[name].value} must be a subclass of {built_in.__module__}.{built_in.__name__}."
        )
    return model
