"""How sure a time is: the range that holds four in five measurements of comparable work. docs/accuracy.md has the method."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from hw_models.chip import Chip
from hw_models.chip_file import load_chip
from sim_engine.profiling.statistics import Statistics

MEASURED_CHIPS = ("a100", "a100-pcie-40", "a100-pcie-80", "h100", "b200")
_SHORT_NS = 20_000  # below this, fixed costs weigh most
# Measured over simulated time, a little outside the 10th and 90th percentiles of the shipped rows of those chips.
# The first pair is for short launches, and the second for long ones.
_RATIOS = {
    "product": ((0.82, 1.32), (0.87, 1.17)),
    "attention": ((0.82, 1.19), (0.87, 1.15)),
    "stream": ((0.84, 1.20), (0.89, 1.20)),
    "collective": ((0.90, 1.13), (0.89, 1.16)),
}
_NOT_THE_CHIP = {"name", "description", "sources", "fitted", "system", "node", "host", "cost"}


class Basis(NamedTuple):
    widening: float  # the power to which the ratios are raised
    words: str


_MEASURED = Basis(1.0, "by the errors on this chip")
_NEAR = Basis(1.25, "by the errors on a chip that is nearly this one")
_OTHER_GPU = Basis(1.75, "widened, since this GPU has no measurements")
_OTHER = Basis(2.0, "widened, since no chip like this one has measurements")


def basis_of(chip: Chip) -> Basis:
    if not chip.has_warps:
        return _OTHER
    own = chip.model_dump(exclude=_NOT_THE_CHIP)
    changed = min(
        sum(own[name] != x for name, x in other.items() if name != "energy") for other in _measured()
    )
    return _MEASURED if not changed else _NEAR if changed == 1 else _OTHER_GPU


@cache
def _measured() -> list[dict[str, Any]]:
    return [load_chip(name).model_dump(exclude=_NOT_THE_CHIP) for name in MEASURED_CHIPS]


def kind_of_work(statistics: Statistics) -> str:
    if statistics.busy_ns.get("link") or statistics.busy_ns.get("network"):
        return "collective"
    if not statistics.counts["flops"]:
        return "stream"
    # A product's activation takes an exp for each output. Attention takes one for every few hundred flops.
    return (
        "attention"
        if statistics.activity.get("special_ops", 0) * 2048 > statistics.counts["flops"]
        else "product"
    )


def time_range_ns(
    time_ns: float, launches: Iterable[tuple[Statistics, int]], chip: Chip
) -> tuple[float, float]:
    """Each launch, given with its repeats, weighs by its time. Their errors are taken not to cancel."""
    low = high = total = 0.0
    widening = basis_of(chip).widening
    for statistics, repeat in launches:
        below, above = _RATIOS[kind_of_work(statistics)][statistics.time_ns >= _SHORT_NS * repeat]
        low, high = low + statistics.time_ns * below**widening, high + statistics.time_ns * above**widening
        total += statistics.time_ns
        if statistics.bound == "matrix" and not statistics.activity.get(
            "throttled_ns"
        ):  # nothing beats the peak
            low += max(
                statistics.roofline_ns * chip.matrix.sustained - statistics.time_ns * below**widening, 0
            )
    return (time_ns * low / total, time_ns * high / total) if total else (time_ns, time_ns)
