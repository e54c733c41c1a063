"""What a model's run found, step by step. Front ends add their own figures by subclassing `ModelResult`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sim_engine.base.units import format_bytes, format_joules, format_ns, plural, printable
from sim_engine.profiling.statistics import Statistics, combine

from .summary import Summary
from .tables import format_table
from .verdict import in_words, summarize
from .views.viewable import Viewable

if TYPE_CHECKING:
    from ..results.result import BenchResult

__all__ = [
    "ModelResult",
    "StepResult",
    "format_bytes",
    "format_joules",
    "format_ns",
    "format_steps",
    "grouped",
    "plural",
    "printable",
]

_MAX_ROWS = 400


@dataclass
class StepResult:
    """One named use of an operator, or several added up. A step that launches nothing takes no time."""

    name: str
    operator: str
    phase: str = ""
    fused: list[str] = field(default_factory=list)  # what its kernels do besides
    output: str = ""  # where its result lies: "tcm" or "hbm"
    note: str = ""
    kernels: list[str] = field(default_factory=list)
    statistics: Statistics = field(default_factory=lambda: combine(()))

    @property
    def time_ns(self) -> float:
        return self.statistics.time_ns

    def add(self, kernels: Iterable[str], parts: Iterable[Statistics]) -> None:
        self.kernels = list(dict.fromkeys([*self.kernels, *kernels]))
        self.statistics = combine(
            x for x in (self.statistics, *parts) if x.labels
        )  # a blank one names no part

    def merge(self, other: "StepResult") -> None:
        self.add(other.kernels, [other.statistics])
        self.fused = list(dict.fromkeys([*self.fused, *other.fused]))
        self.output = "+".join(sorted({*self.output.split("+"), *other.output.split("+")} - {""}))

    def to_dict(self) -> dict[str, Any]:
        figures = self.statistics
        return {
            **{key: getattr(self, key) for key in ("name", "operator", "phase", "time_ns")},
            "roofline_share": figures.roofline_share,
            "bound": figures.bound if self.kernels else None,
            **{key: figures.counts[key] for key in ("flops", "hbm_read_bytes", "hbm_write_bytes")},
            **{key: getattr(self, key) for key in ("fused", "output", "kernels", "note")},
        }


def grouped(steps: Iterable[StepResult], name_of: Callable[[StepResult], str]) -> list[StepResult]:
    """Steps of one phase, added up by the name that `name_of` gives them."""
    groups: dict[tuple[str, str], StepResult] = {}
    for step in steps:
        name = name_of(step)
        groups.setdefault((step.phase, name), StepResult(name, step.operator, step.phase)).merge(step)
    return list(groups.values())


def format_steps(steps: Sequence[StepResult], title: str = "step", runs: int = 1, total_ns: float = 0) -> str:
    """A row for each step. Times and bytes are those of one of the `runs`.

    Shares are of `total_ns`, by default the sum. Those of steps that overlap add up to more than the whole.
    """
    total_ns, rows = total_ns or sum(step.time_ns for step in steps) or 1.0, []
    labels = next((step.statistics.labels for step in steps if step.kernels), {"hbm": "HBM"})
    path, memory = ("dma", "SRAM") if "sram" in labels else ("hbm", labels["hbm"])
    for step in steps[:_MAX_ROWS]:
        figures, cells = step.statistics, [""] * 5
        if step.kernels:
            moved = figures.counts[f"{path}_read_bytes"] + figures.counts[f"{path}_write_bytes"]
            shares = f"{step.time_ns / total_ns:.1%}", f"{figures.roofline_share:.0%}"
            cells = [
                format_ns(step.time_ns / runs),
                *shares,
                in_words(figures.bound, figures.labels),
                format_bytes(moved / runs),
            ]
        remarks = "; ".join(filter(None, (", ".join(step.fused), step.note)))
        rows.append([step.name, step.operator, *cells, step.output.upper().replace("HBM", memory), remarks])
    header = [title, "operator", "time", "share", "roofline", "bound", memory, "output", "fused"]
    more = len(steps) - _MAX_ROWS
    return format_table(header, rows) + (f"\nand {more} more; --json lists them all" if more > 0 else "")


@dataclass(repr=False)
class ModelResult(Viewable):
    result: "BenchResult"  # the run underneath
    steps: list[StepResult]

    @property
    def time_ns(self) -> float:
        return self.result.time_ns

    @property
    def energy_j(self) -> float:
        return self.result.energy_j

    @property
    def area_mm2(self) -> float:
        return self.result.area_mm2

    @property
    def verified(self) -> bool | None:
        return self.result.verified

    @property
    def ok(self) -> bool:
        return self.result.ok

    def to_dict(self) -> dict[str, Any]:
        """All that `BenchResult.to_dict` has, and `layers`."""
        return self.result.to_dict() | {"layers": [step.to_dict() for step in self.steps]}

    def _summary(self) -> Summary:
        return summarize(self.result).with_details(format_steps(self.steps, total_ns=self.time_ns))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(time_ns={self.time_ns}, verified={self.verified}, ok={self.ok})"
