"""A small function for each operator. `registry.operator` says how to write one."""

import importlib
import pkgutil

from .registry import OPERATORS, Call, Operator, operator

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPERATORS", "Call", "Operator", "operator"]
