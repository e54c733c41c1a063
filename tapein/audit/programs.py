"""Whether the kernels themselves change with the inputs' values, as when a host result is passed as a scalar."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from sim_engine.findings import Finding
from sim_engine.program import Op, Site, TracedKernel
from sim_engine.tensors import TensorView

from .replaying import Call
from .report import failure

_ADVICE = "so the host computed it from the inputs. Compute it in a kernel."


def find_changing_programs(calls: list[Call]) -> Iterator[Finding]:
    first = calls[0]
    has_integers = any(not array.dtype.is_float for array in first.question.inputs.arrays)
    for call in calls[1:]:
        if bool(call.launches) != bool(first.launches):
            yield failure("host_work_instead", "in some calls it launches no kernel.")
        elif [x.kernel.name for x in call.launches] != [x.kernel.name for x in first.launches]:
            yield failure("host_work_before", "the host chooses its launches by the inputs' values.")
        else:
            for one, other in zip(first.launches, call.launches):
                yield from _compare(one.kernel, other.kernel, has_integers)


def _compare(one: TracedKernel, other: TracedKernel, has_integers: bool) -> Iterator[Finding]:
    if _steers(one) or _steers(other):
        return _compare_scalars(one, other, has_integers)
    return _compare_ops(one, other)


def _steers(kernel: TracedKernel) -> bool:
    return any(op.steered is not None for group in kernel.groups for op in group.ops)


def _compare_ops(one: TracedKernel, other: TracedKernel) -> Iterator[Finding]:
    outlines = [[(x.programs.tolist(), len(x.ops)) for x in kernel.groups] for kernel in (one, other)]
    if outlines[0] != outlines[1]:
        message = (
            f"the grid or a loop count of kernel '{one.name}' changes with the inputs' values, {_ADVICE}"
        )
        yield failure("host_work_before", message)
        return
    for group, twin in zip(one.groups, other.groups):
        for op, counterpart in zip(group.ops, twin.ops):
            if not _same(op, counterpart):
                message = (
                    f"a scalar or an address in this {op.name} changes with the inputs' values, {_ADVICE}"
                )
                yield failure("host_work_before", message, op.site.file, op.site.line)
                return


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    if isinstance(one, TensorView):
        return bool(one.name == other.name and one.offset == other.offset)
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if dataclasses.is_dataclass(one):
        return all(_same(getattr(one, x.name), getattr(other, x.name)) for x in dataclasses.fields(one))
    return bool(one == other or (one != one and other != other))


def _compare_scalars(one: TracedKernel, other: TracedKernel, has_integers: bool) -> Iterator[Finding]:
    """A kernel that steers on its data rightly takes other paths. What a line is given must still not change.

    Launch code may size a grid or a loop by integer inputs, such as the longest of some lengths.
    """
    theirs = _lone_scalars(other, has_integers)
    for place, (value, site) in _lone_scalars(one, has_integers).items():
        if place in theirs and theirs[place][0] != value:
            message = f"a scalar on this line changes with the inputs' values, {_ADVICE}"
            yield failure("host_work_before", message, site.file, site.line)


def _lone_scalars(kernel: TracedKernel, floats_only: bool) -> dict[tuple[Any, ...], tuple[bytes, Site]]:
    """The scalar operands that have one value in the whole launch."""
    values: dict[tuple[Any, ...], set[bytes]] = {}
    sites: dict[tuple[Any, ...], Site] = {}
    for op in (op for group in kernel.groups for op in group.ops):
        for number, operand in enumerate(op.operands):
            if operand.constant is not None and (operand.dtype.is_float or not (floats_only or op.guards)):
                place = _place(op, number)
                values.setdefault(place, set()).update(x.tobytes() for x in np.unique(operand.constant))
                sites[place] = op.site
    return {place: (found.pop(), sites[place]) for place, found in values.items() if len(found) == 1}


def _place(op: Op, operand: int) -> tuple[Any, ...]:
    return op.site.file, op.site.line, op.name, operand
