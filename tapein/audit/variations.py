"""Cases that `get_inputs` does not give, made from one that it does."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from sim_engine.errors import InputError

from .arguments import Arguments, Plain
from .reference import Case, Reference

Axes = frozenset[tuple[int, int]]
"""Pairs of an array's number and one of its axes."""


def resized(reference: Reference, case: Case, doubled: bool) -> Iterator[Case]:
    """The case with its leading size doubled or halved, in each way that the reference accepts.

    Doubling keeps every divisibility that an honest kernel may rely on.
    """
    draws = [question.inputs for question in case.questions]
    size, choices = _leading_axes(draws[0])
    new_size = 2 * size if doubled else size // 2
    for axes in choices:
        if _has_structure(draws[0], axes):
            continue
        pairs = zip(draws, [*draws[1:], draws[0]])
        varied = [_resize(inputs, spare, axes, size, new_size) for inputs, spare in pairs]
        if found := _asked(reference, varied, "doubled" if doubled else "halved"):
            yield found


def widened(reference: Reference, case: Case) -> Case | None:
    """With both signs and larger values, on which ReLU or a clamp is no longer the identity."""

    def widen(array: Plain) -> Plain:
        if array.dtype.kind not in "fi":
            return array
        factors = [-8, -1, 1, 8] if array.dtype.is_float else [-1, 1]
        return array.holding(array.values * reference.rng.choice(factors, array.shape))

    draws = [question.inputs for question in case.questions]
    return _asked(reference, [replace(x, arrays=[*map(widen, x.arrays)]) for x in draws], "wider values")


def signed(reference: Reference, case: Case) -> Case | None:
    """If no float is negative, as from `torch.rand`, one question in which some are. A dropped ReLU then shows."""
    inputs = case.questions[0].inputs
    floats = [x for x in inputs.arrays if x.dtype.is_float and x.stored.size > 1]
    if not floats or any((x.values < 0).any() for x in floats):
        return None

    def flip(array: Plain) -> Plain:
        is_chosen = any(array is x for x in floats)
        return (
            array.holding(array.values * reference.rng.choice([-1, 1], array.shape)) if is_chosen else array
        )

    found = _asked(reference, [replace(inputs, arrays=[*map(flip, inputs.arrays)])], "both signs")
    is_defined = found and all(np.isfinite(x.values).all() for x in found.questions[0].answers)
    return found if is_defined else None


def _asked(reference: Reference, draws: list[Arguments], origin: str) -> Case | None:
    try:
        return Case([reference.ask(inputs) for inputs in draws], origin)
    except InputError:
        return None


def _leading_axes(inputs: Arguments) -> tuple[int, list[Axes]]:
    """The first size above 1, and guesses at the axes that must change with it, the safest first."""
    sized = [
        (n, axis, size)
        for n, shape in enumerate(inputs.shapes)
        for axis, size in enumerate(shape)
        if size > 1
    ]
    if not sized:
        return 0, []
    first, leading, size = sized[0]
    rules: list[Callable[[int, int], bool]] = [
        lambda number, axis: True,
        lambda number, axis: axis == leading and len(inputs.shapes[number]) >= len(inputs.shapes[first]),
        lambda number, axis: axis == leading,
        lambda number, axis: (number, axis) == (first, leading),
    ]
    choices = (frozenset((n, axis) for n, axis, x in sized if x == size and rule(n, axis)) for rule in rules)
    return size, list(dict.fromkeys(choices))


def _has_structure(inputs: Arguments, axes: Axes) -> bool:
    """Offsets and scatter indices would lose their meaning, and the reference might not notice."""
    for number, array in enumerate(inputs.arrays):
        if array.dtype.kind in "iu" and array.stored.size > 1:
            flat = array.values.reshape(-1)
            is_resized = any(number == other for other, _ in axes)
            if (flat[1:] >= flat[:-1]).all() or (is_resized and len(np.unique(flat)) == len(flat)):
                return True
    return False


def _resize(inputs: Arguments, spare: Arguments, axes: Axes, size: int, new_size: int) -> Arguments:
    arrays = []
    for number, (array, more) in enumerate(zip(inputs.arrays, spare.arrays)):
        stored, extra = array.stored, more.stored
        for axis in sorted(axis for other, axis in axes if other == number):
            stored, extra = (
                np.concatenate(parts, axis).take(np.arange(new_size), axis)
                for parts in ((stored, extra), (extra, stored))
            )
        arrays.append(replace(array, stored=stored))
    return Arguments([new_size if type(x) is int and x == size else x for x in inputs.outline], arrays)
