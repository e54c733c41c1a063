"""Which module of a model, and which line of the user's, a launch belongs to.

They are read from the call stack. Hooks on the modules would change what torch.compile sees.
"""

import bisect
import functools
import sys
import weakref
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from sim_engine.ir.program import Origin

_CALL = torch.nn.Module._call_impl.__code__
_OURS = frozenset(
    ("torch", "triton", "tapein", "tapein_kernels", "sim_engine", "runpy", "contextlib", "functools")
)
_OPTIMIZERS = str(Path(torch.optim.__file__).parent)
_UNLISTED = "."  # the path of a module that is no part of the model, and so goes by whichever calls it
_MAX_NODES = 1 << 20  # of autograd's graph, whose modules are remembered


@functools.cache
def _is_installed(file: str) -> bool:
    return file.startswith("<") or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def users_line(frame: FrameType | None) -> tuple[str, int]:
    """The nearest that is not in an installed package, or failing that not in torch."""
    found = "", 0
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("tapein.cli."):  # what started the command is no part of the program
            break
        if module.partition(".")[0] not in _OURS:
            if not _is_installed(frame.f_code.co_filename):
                return frame.f_code.co_filename, frame.f_lineno
            found = found if found[0] else (frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return found


def _class_name(module: Any) -> str:
    """That of the user's module, and not of the wrapper that torch.compile puts round it."""
    return type(module._modules.get("_orig_mod", module)).__name__


class Origins:
    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        # Autograd numbers its nodes as the forward pass makes them, which leads a gradient back to its module.
        self._numbers: list[int] = []
        self._modules: list[str] = []

    def here(self) -> Origin:
        modules, is_optimizer = [], False
        frame: FrameType | None = sys._getframe(1)
        file, line = users_line(frame)
        while frame is not None:
            if frame.f_code is _CALL:
                modules.append(frame.f_locals["self"])
            is_optimizer = is_optimizer or frame.f_code.co_filename.startswith(_OPTIMIZERS)
            frame = frame.f_back
        path, node = self._path(modules), torch._C._current_autograd_node()
        if node is not None and not modules:
            return Origin(self._module_of(node), "backward", file, line)
        self._note_forward(path)
        phase = (
            "backward" if node is not None else "optimizer" if is_optimizer else "forward" if modules else ""
        )
        return Origin(path, phase, file, line)

    def _path(self, modules: list[Any]) -> str:
        """`modules` are those being called, innermost first. The outermost one goes by its class."""
        if not modules:
            return ""
        if modules[0] not in self._paths or modules[-1] not in self._paths:
            root = self._paths.get(modules[-1], "")
            for name, module in modules[-1].named_modules(prefix=root):
                self._paths[module] = name.replace("_orig_mod.", "").replace("_orig_mod", "")
            self._paths.setdefault(modules[0], _UNLISTED)
        path = self._paths[modules[0]]
        return self._path(modules[1:]) if path == _UNLISTED else path or _class_name(modules[-1])

    def _note_forward(self, path: str) -> None:
        number = torch.autograd._get_sequence_nr() - 1
        if len(self._numbers) >= _MAX_NODES or (self._numbers and number < self._numbers[-1]):
            self._numbers, self._modules = [], []
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._modules.append(path)

    def _module_of(self, node: Any) -> str:
        """A view launched nothing on the way forward, so it goes with the next op that did."""
        if hasattr(node, "variable"):  # it adds a gradient to a parameter's, just after the node that made it
            return self._latest
        at = bisect.bisect_left(self._numbers, node._sequence_nr())
        self._latest = self._modules[at] if at < len(self._modules) else ""
        return self._latest

    _latest = ""
