"""Choosing which points to run with Optuna, where the grid is too large.

Points come in rounds whose sizes do not depend on the workers, and results are told in the order of
asking. So a seed gives the same points anywhere, and a resumed search retraces its rows without running them.
"""

import random
import warnings
from collections.abc import Callable
from typing import Any

from ..extras import require
from .goals import Goals
from .points import Row
from .space import Point, Space

_FIRST_ROUND = 8
_MIN_ROUND = 4
# Above any real figure. The sampler goes by rank, so it learns to come nearer to the limits.
_OUTSIDE = 1e30


def import_optuna() -> Any:
    require("--search", "optuna")
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


def search(
    space: Space,
    goals: Callable[[], Goals],
    count: int,
    seed: int,
    rows_at: Callable[[list[Point]], list[Row]],
) -> None:
    """Calls `rows_at` on `count` distinct points in all. `goals` may be respelled by the first rows."""
    optuna, chance = import_optuna(), random.Random(seed)
    distributions = {
        str(number): optuna.distributions.IntDistribution(0, len(axis.steps) - 1)
        if axis.is_ordered
        else optuna.distributions.CategoricalDistribution(range(len(axis.steps)))
        for number, axis in enumerate(space.axes)
    }
    with warnings.catch_warnings(action="ignore"):
        sampler = optuna.samplers.TPESampler(
            seed=seed % 2**32, n_startup_trials=_FIRST_ROUND, multivariate=True
        )
    study = optuna.create_study(directions=["minimize"] * len(goals().objectives), sampler=sampler)
    seen: set[Point] = set()

    def ask() -> tuple[Any, Point]:
        trial = study.ask(distributions)
        point = tuple(trial.params[name] for name in distributions)
        if point in seen:  # running it again would teach nothing, so walk on to a new one
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            while point in seen:
                point = chance.choice(list(space.neighbours(point)))
            study.enqueue_trial(dict(zip(distributions, point)))
            trial = study.ask(distributions)
        seen.add(point)
        return trial, point

    while len(seen) < count:
        size = max(_MIN_ROUND, len(seen) // 8) if seen else _FIRST_ROUND
        asked = [ask() for _ in range(min(size, count - len(seen)))]
        for (trial, _), row in zip(asked, rows_at([point for _, point in asked])):
            study.tell(trial, _losses(goals(), row))


def _losses(goals: Goals, row: Row) -> list[float]:
    if goals.allows(row):
        return [objective.loss(row) for objective in goals.objectives]
    excess = goals.excess(row) if goals.has_figures(row) else 1e6
    return [_OUTSIDE * (1 + excess)] * len(goals.objectives)
