"""Waste as a finding, and adding it up by line."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..base.findings import Finding
from ..base.units import format_bytes, format_ns
from ..ir.program import Site

KINDS = (
    "repeated_load",
    "recomputed",
    "loop_invariant",
    "dead_op",
    "dead_store",
    "matrix_padding",
    "last_wave",
)


@dataclass(frozen=True, slots=True)
class Waste(Finding):
    """`count` is how many times a program did it."""

    time_ns: float = 0.0  # of the mean busy PE; removing the waste saves less where other work hides it
    nbytes: int = 0  # moved by the DMA engines

    def with_stake(self) -> "Waste":
        """For reporting, once it has been added up: the message says what is at stake."""
        stake = (f"{format_bytes(self.nbytes)}, " if self.nbytes else "") + format_ns(self.time_ns)
        return replace(self, message=f"{self.message} At stake: {stake}.")


def waste_at(
    kind: str,
    site: Site,
    message: str,
    count: int,
    time_ns: float,
    nbytes: int = 0,
    other: Site | None = None,
) -> Waste:
    file, line = (other.file, other.line) if other else ("", 0)
    return Waste(kind, "warning", site.file, site.line, message, count, file, line, "", time_ns, nbytes)


def total_by_line(found: Iterable[Waste]) -> list[Waste]:
    """One for each kind and line, in the words of its largest part, with the most time at stake first."""
    lines: dict[tuple[str, str, int], list[Waste]] = {}
    for waste in found:
        lines.setdefault((waste.kind, waste.file, waste.line), []).append(waste)
    return sorted(map(_total, lines.values()), key=lambda waste: -waste.time_ns)


def _total(parts: list[Waste]) -> Waste:
    largest = max(parts, key=lambda part: part.time_ns)
    return replace(
        largest,
        count=sum(part.count for part in parts),
        time_ns=sum(part.time_ns for part in parts),
        nbytes=sum(part.nbytes for part in parts),
    )
