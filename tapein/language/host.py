"""Helpers that work on plain numbers, for the code that launches kernels."""

from typing import Any


def cdiv(x: Any, y: Any) -> Any:
    """x / y, rounded up."""
    return (x + (y - 1)) // y


def next_power_of_2(n: int) -> int:
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0
