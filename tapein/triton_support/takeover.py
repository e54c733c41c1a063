"""While any device is open, Triton's launches and the questions that its libraries ask of CUDA come to us.

This imports neither Triton nor torch. It waits until the user's code has.
"""

import threading
from types import ModuleType

from .patches import Patches

_lock = threading.RLock()
_patches = Patches()
_open_blocks = 0
_cuda_is_taken = threading.Event()


class _Thread(threading.local):
    """torch keeps its function modes for each thread."""

    def __init__(self) -> None:
        self.open_blocks, self.patches = 0, Patches()


_thread = _Thread()


def begin() -> None:
    global _open_blocks
    with _lock:
        _open_blocks += 1
        _thread.open_blocks += 1
        if _open_blocks == 1:
            _patches.on_import("triton", _take_triton)
        elif _thread.open_blocks == 1 and _cuda_is_taken.is_set():
            _redirect_this_thread()


def end() -> None:
    global _open_blocks
    with _lock:
        _open_blocks -= 1
        _thread.open_blocks -= 1
        if not _thread.open_blocks:
            _thread.patches.close()
        if not _open_blocks:
            _patches.close()


def _take_triton(triton: ModuleType) -> None:
    from . import launches

    if not getattr(triton, "is_stand_in", False):
        launches.take_over(_patches)
    _patches.on_import("torch", _take_cuda)


def _take_cuda(torch: ModuleType) -> None:
    from . import cuda_functions, cuda_tensors

    cuda_functions.take_over(_patches)
    cuda_tensors.take_over(_patches)
    _cuda_is_taken.set()
    _patches.callback(_cuda_is_taken.clear)
    if _thread.open_blocks:
        _redirect_this_thread()


def _redirect_this_thread() -> None:
    from .cuda_tensors import redirected

    _thread.patches.enter_context(redirected())
