"""Checking the tensors and the numbers that an operator is given."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from tapein import InputError, Tensor


def check_tensors(
    operator: str, needed: Mapping[str, Any], optional: Mapping[str, Any] | None = None
) -> None:
    """The `optional` ones may be None."""
    given = {**needed, **{key: x for key, x in (optional or {}).items() if x is not None}}
    for key, x in given.items():
        if not isinstance(x, Tensor):
            raise InputError(
                f"{operator}: {key} must be a device tensor, not {type(x).__name__}. Use dev.tensor()."
            )


def checked_output(operator: str, key: str, out: Tensor, shape: tuple[int, ...]) -> Tensor:
    if out.shape != shape:
        raise InputError(f"{operator}: {key} has the shape {out.shape}, but the result has {shape}.")
    if out.size and any(size > 1 and not stride for size, stride in zip(out.shape, out.strides)):
        raise InputError(
            f"{operator}: {key} is a broadcast view, which cannot be written. Give a full tensor."
        )
    return out


def whole_number(operator: str, key: str, value: Any) -> int:
    """A Python int, also from one of NumPy's."""
    if not isinstance(value, Integral):
        raise InputError(f"{operator}: {key} must be a whole number, not {value!r}.")
    return int(value)


def whole_numbers(operator: str, **values: Any) -> list[int | None]:
    """For options that may be None."""
    return [None if x is None else whole_number(operator, key, x) for key, x in values.items()]


def real_number(operator: str, key: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise InputError(f"{operator}: {key} must be a number, not {value!r}.")
    return float(value)
