"""`tl.extra.cuda`."""

import sys

from ...tracing.tracer import active_tracer
from .. import types
from ..hints import gdc_launch_dependents, gdc_wait
from ..semantics import Block, scalar
from ..unsupported import refused
from . import libdevice

sys.modules[f"{__name__}.libdevice"] = libdevice  # so that it can be imported under either name


def globaltimer() -> Block:
    """A count that grows as the program runs. It is not simulated time, which is known only later."""
    return scalar(active_tracer().size()[0], types.int64)


smid, num_threads, num_warps = (
    refused(f"tl.extra.cuda.{name}", "A program has no threads, and gets its PE only after it is traced.")
    for name in ("smid", "num_threads", "num_warps")
)

__all__ = [
    "gdc_launch_dependents",
    "gdc_wait",
    "globaltimer",
    "libdevice",
    "num_threads",
    "num_warps",
    "smid",
]
