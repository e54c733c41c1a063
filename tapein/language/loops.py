"""Loops. `range` has run-time bounds and a typed counter; `static_range` has compile-time ones."""

import builtins
from collections.abc import Iterator
from typing import Any

import numpy as np

from sim_engine.errors import KernelError

from ..tracing.tracer import active_tracer
from . import types
from .semantics import Block, compile_time, computation_type, to_block
from .types import unwrap


class range:
    """`num_stages` sets how many buffers each load in the loop has. The other options change nothing."""

    def __init__(
        self, arg1: Any, arg2: Any = None, step: Any = None, num_stages: int | None = None, **options: Any
    ) -> None:
        bounds = (0, arg1) if unwrap(arg2) is None else (arg1, arg2)
        self.bounds = [to_block(bound) for bound in (*bounds, 1 if unwrap(step) is None else step)]
        if any(bound.dtype.rank > 1 or bound.numel > 1 for bound in self.bounds):
            raise KernelError(f"a loop's bounds and step must be integer scalars, not {self.bounds}.")
        self.num_stages = (
            None if unwrap(num_stages) is None else max(1, compile_time(num_stages, "num_stages"))
        )

    def __iter__(self) -> Iterator[Block]:
        tracer, kind = active_tracer(), types.int32
        for bound in self.bounds:
            kind = computation_type(kind, False, bound.dtype, False, False)
        start, stop, step = (tracer.known(bound.node).astype(np.int64) for bound in self.bounds)
        if not step.all():
            raise KernelError("a loop's step is zero.")
        trips = tracer.agreed(np.maximum(-((start - stop) // step), 0))
        uniform = len(start) == len(step) == 1
        outer_stages, size = tracer.stages, tracer.size()
        tracer.stages = self.num_stages or outer_stages
        for trip in builtins.range(trips):
            if trip == 1:
                size = tracer.size()
            elif trip == 2:
                tracer.project(trips - 2, size)
            if uniform:
                yield Block(tracer.constant(int(start[0]) + trip * int(step[0]), kind.element), kind)
            else:
                yield Block(
                    tracer.column((start + trip * step).astype(kind.element.compute), kind.element), kind
                )
        tracer.stages = outer_stages


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> builtins.range:
    bounds = (0, arg1) if unwrap(arg2) is None else (arg1, arg2)
    given = (*bounds, 1 if unwrap(step) is None else step)
    return builtins.range(*(compile_time(bound, "a bound of tl.static_range") for bound in given))
