"""`tl.extra`: functions that Triton takes from a GPU vendor."""

from . import cuda, libdevice

hip = cuda

__all__ = ["cuda", "hip", "libdevice"]
