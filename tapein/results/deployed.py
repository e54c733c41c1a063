"""The run of a whole deployment, of which only some chips or some steps were simulated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from hw_models.chip import Chip
from hw_models.costs import Costs, estimate_costs
from sim_engine.base.units import PS_PER_NS
from sim_engine.profiling.statistics import Statistics, combine

from ..reports.steps import StepResult
from .result import BenchResult


@dataclass(frozen=True, repr=False)
class DeployedRun(BenchResult):
    """Its launches are those that were simulated. Its energy is that of all the chips."""

    activity: Mapping[str, float] = field(default_factory=dict)
    chips: int = 1
    totals: Statistics | None = None  # in place of the launches' own

    @staticmethod
    def of(run: BenchResult, activity: Mapping[str, float], chips: int, **changes: Any) -> "DeployedRun":
        own = {x.name: getattr(run, x.name) for x in fields(BenchResult)}
        return DeployedRun(**own | changes, activity=activity, chips=chips)

    @staticmethod
    def over(
        samples: BenchResult,
        steps: Iterable[StepResult],
        time_ns: float,
        activity: Mapping[str, float],
        chips: int,
    ) -> "DeployedRun":
        """A run of `time_ns`, whose `steps` were put together from the launches of `samples`."""
        totals = combine(step.statistics for step in steps if step.kernels)
        share = min(time_ns / totals.time_ns, 1)  # replicas and stages work side by side
        totals = replace(totals.scaled(share), time_ns=time_ns, counts=totals.counts)
        return DeployedRun.of(samples, activity, chips, time_ps=time_ns * PS_PER_NS, totals=totals)

    @cached_property
    def statistics(self) -> Statistics:
        return self.totals or super().statistics

    @property
    def activity_ns(self) -> float:
        return self.time_ns if self.totals else super().activity_ns

    def costs_on(self, chip: Chip) -> Costs:
        return estimate_costs(chip, self.activity, self.time_ns, max(self.chips, chip.system.chips or 1))
