"""Advice to a GPU compiler. It changes no values here, and takes no time."""

from typing import Any


def multiple_of(input: Any, values: Any) -> Any:
    return input


def max_contiguous(input: Any, values: Any) -> Any:
    return input


def max_constancy(input: Any, values: Any) -> Any:
    return input


def assume(cond: Any) -> None:
    """The condition is not checked. `tl.device_assert` checks one."""


def expect_zero(x: Any, mask: Any) -> Any:
    return x


def condition(arg1: Any, disable_licm: bool = False) -> Any:
    return arg1


def debug_barrier() -> None:
    """A program's accesses to the same bytes already happen in the order written."""


def gdc_wait() -> None:
    """A launch begins only when the one before it has ended."""


def gdc_launch_dependents() -> None:
    """A launch begins only when the one before it has ended."""
