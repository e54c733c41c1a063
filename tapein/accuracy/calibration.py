"""Fitting named keys of a chip to measurements, and scoring the fit on rows that it never saw."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from hw_models.chip import Chip
from hw_models.chip_file import hardware_keys, load_chip
from sim_engine.base.errors import InputError, suggest
from sim_engine.base.rounding import Array

from ..extras import require
from ..reports.tables import format_table
from .predict import Prediction, Predictor
from .scores import SCHEMA_VERSION, group_scores, grouped, score
from .selection import Case, by_group, spread_over_time

MAX_KEYS = 16
_MAX_FACTOR = 100  # how far a key may move from where it starts
# Times move in steps, as tiles and waves change, so slopes are taken over a wide step of a key's logarithm.
_STEP = 0.1
# Errors above this count by their size, not its square, so a few odd rows do not steer the fit.
_ROBUST_ABOVE = 0.05
_MAX_MOVE = 1.5  # of a key's logarithm in one round
_PULL = 0.002
_WORTH_ANOTHER_ROUND = 0.99  # of the loss before the round
_DIGITS = 4


@dataclass(frozen=True)
class Calibration:
    start: Chip
    chip: Chip
    keys: tuple[str, ...]
    idle_keys: tuple[str, ...]  # no row's time depends on these, so they stay as they were
    before: dict[str, list[Prediction]]  # for the "fitted" and the "held_out" rows
    after: dict[str, list[Prediction]]

    def to_dict(self) -> dict[str, Any]:
        stages = {"before": self.before, "after": self.after}
        return {
            "schema_version": SCHEMA_VERSION,
            "chip": self.chip.name,
            "keys": {
                x: {"before": self.start.value_of(x), "after": self.chip.value_of(x)} for x in self.keys
            },
            "idle_keys": list(self.idle_keys),
            **{
                part: {
                    stage: {**asdict(score(found[part])), "groups": group_scores(found[part])}
                    for stage, found in stages.items()
                }
                for part in self.before
            },
        }

    def __str__(self) -> str:
        idle = dict.fromkeys(self.idle_keys, "not fitted: no row depends on it")
        keys = [
            [key, f"{self.start.value_of(key):g}", f"{self.chip.value_of(key):g}", idle.get(key, "")]
            for key in self.keys
        ]
        errors = [
            [part.replace("_", " "), kind, len(old), *(f"{x:.1f}%" for x in _errors(old, new))]
            for part in self.before
            for ((_, kind), old), new in zip(
                grouped(self.before[part]).items(), grouped(self.after[part]).values()
            )
        ]
        header = ["rows", "kind", "count", "mean error before", "after", "90th pct after"]
        return f"{format_table(['key', 'before', 'after', ''], keys)}\n\n{format_table(header, errors)}"


def _errors(old: list[Prediction], new: list[Prediction]) -> tuple[float, float, float]:
    return score(old).mean_pct, score(new).mean_pct, score(new).p90_pct


def calibrate(
    cases: Sequence[Case], keys: Sequence[str], predict: Predictor, hold_out: float = 0.25, rounds: int = 6
) -> Calibration:
    """Each round runs the fitted rows once for each key, and once more."""
    require("calibrating", "scipy")
    names = sorted({case.chip.name for case in cases})
    if len(names) > 1:
        raise InputError(f"the rows are of several chips: {', '.join(names)}. Choose one with --chip.")
    if rounds < 1:
        raise InputError(f"--rounds {rounds}: should be 1 or more.")
    start = cases[0].chip
    keys = _checked_keys(keys, start)
    parts = _split(cases, hold_out, len(keys))
    before = {part: predict(found, "running rows before the fit") for part, found in parts.items()}
    fit = _Fit(start, keys, before["fitted"], predict)
    values = fit.solve(rounds)
    source = f"fitted to {len(parts['fitted'])} measured rows by tapein calibrate"
    notes = {
        "sources": dict.fromkeys(values, source),
        "fitted": list(dict.fromkeys([*start.fitted, *values])),
    }
    name = start.name.removesuffix("-fitted") + "-fitted"
    chip = load_chip(start, values | notes | {"name": name})
    after = {part: predict(_on(chip, found), "running rows after the fit") for part, found in parts.items()}
    return Calibration(start, chip, keys, tuple(key for key in keys if key not in values), before, after)


def _on(chip: Chip, cases: Sequence[Case]) -> list[Case]:
    return [replace(case, chip=chip) for case in cases]


def _checked_keys(given: Sequence[str], chip: Chip) -> tuple[str, ...]:
    keys = tuple(dict.fromkeys(key.strip().lower().replace("-", "_") for key in given if key.strip()))
    if not 1 <= len(keys) <= MAX_KEYS:
        raise InputError(
            f"name 1 to {MAX_KEYS} keys to fit, as in --fit matrix.sustained,launch_overhead_ns."
        )
    for key in keys:
        if key not in hardware_keys():
            raise InputError(f"--fit: unknown chip key '{key}'. {suggest(key, hardware_keys())}")
        value = chip.value_of(key)
        if not _is_continuous(chip, key):
            raise InputError(
                f"--fit {key}: only rates, sizes and times can be fitted, not counts or choices. Set it with --set."
            )
        if value == 0:
            raise InputError(
                f"--fit {key}: a fit scales a key, and this one is 0. Give a guess: --set {key}=VALUE."
            )
    return keys


def _is_continuous(chip: Chip, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return type(chip.value_of(section) if section else chip).model_fields[name].annotation is float


def _split(cases: Sequence[Case], hold_out: float, key_count: int) -> dict[str, list[Case]]:
    """The held-out rows of each kind are spread evenly over measured time."""
    if not 0 < hold_out < 1:
        raise InputError(f"--hold-out {hold_out:g}: should be a share of the rows, above 0 and below 1.")
    counts = [(group, round(hold_out * len(group))) for group in by_group(cases).values()]
    held = [case for group, count in counts for case in spread_over_time(group, count)]
    held = held or spread_over_time(cases, 1)
    taken = set(map(id, held))
    fitted = [case for case in cases if id(case) not in taken]
    if len(fitted) <= key_count:
        raise InputError(
            f"too few rows: {len(fitted)} are left after holding out {len(held)}, and there must be more of them "
            f"than keys to fit ({key_count}). Give more rows or fit fewer keys."
        )
    return {"fitted": fitted, "held_out": held}


class _Fit:
    """Robust least squares between the logarithms of the keys and of the times."""

    def __init__(self, start: Chip, keys: Sequence[str], first: list[Prediction], predict: Predictor) -> None:
        self.start, self.keys, self.predict = start, keys, predict
        self.cases = [prediction.case for prediction in first]
        self.depends = np.zeros(len(keys), bool)
        self.round = 0
        self._known = {tuple(self._values(np.zeros(len(keys))).values()): log_errors(first)}

    def solve(self, rounds: int) -> dict[str, float]:
        """Running rows is costly, so each round takes slopes once and goes to the best point that they predict."""
        # Each key goes as far as the chip stays valid, such as a share up to 1.
        low, high = (np.array([self._reach(i, sign) for i in range(len(self.keys))]) for sign in (-1, 1))
        logs = np.zeros(len(self.keys))
        for _ in range(rounds):
            here = self._residuals(logs)
            move = best_move(here, self._slopes(logs, high), low - logs, high - logs)
            tries = (logs + share * move for share in (1, 1 / 2, 1 / 5))
            better = next((x for x in tries if _loss(self._residuals(x)) < _loss(here)), None)
            if better is None:
                break
            logs = better
            if _loss(self._residuals(logs)) > _WORTH_ANOTHER_ROUND * _loss(here):
                break
        values = self._values(logs)
        return {key: values[key] for key, depends in zip(self.keys, self.depends) if depends}

    def _values(self, logs: Array) -> dict[str, float]:
        return {
            key: float(f"{self.start.value_of(key) * math.exp(log):.{_DIGITS}g}")
            if log
            else self.start.value_of(key)
            for key, log in zip(self.keys, logs)
        }

    def _chip(self, logs: Array) -> Chip | None:
        try:
            return load_chip(self.start, self._values(logs))
        except InputError:
            return None

    def _reach(self, index: int, sign: int) -> float:
        axis = np.eye(len(self.keys))[index]
        return _furthest(lambda log: self._chip(log * axis) is not None, sign * math.log(_MAX_FACTOR))

    def _residuals(self, logs: Array) -> Array:
        name = tuple(self._values(logs).values())
        if name not in self._known:
            chip = self._chip(logs)
            if chip is None:  # keys that are valid alone, but not together
                return np.full(len(self.cases), math.log(_MAX_FACTOR))
            stage = f"round {self.round}, pass {len(self._known)}"
            self._known[name] = log_errors(self.predict(_on(chip, self.cases), stage))
        return self._known[name].copy()

    def _slopes(self, logs: Array, high: Array) -> Array:
        self.round += 1
        here, steps = self._residuals(logs), np.where(logs + _STEP <= high, _STEP, -_STEP)
        slopes = np.array([(self._residuals(logs + move) - here) / move.sum() for move in np.diag(steps)])
        self.depends |= slopes.any(axis=1)
        return slopes.T


def _loss(residuals: Array) -> float:
    return float((np.hypot(residuals, _ROBUST_ABOVE) - _ROBUST_ABOVE).sum())


def best_move(residuals: Array, slopes: Array, low: Array, high: Array) -> Array:
    """The change in the keys' logarithms that the slopes say is best, within the bounds."""
    from scipy.optimize import minimize

    bounds = list(zip(np.clip(low, -_MAX_MOVE, 0), np.clip(high, 0, _MAX_MOVE)))
    # The small pull towards staying put holds keys that the rows barely tell apart.
    found = minimize(lambda x: _loss(residuals + slopes @ x) + _PULL * x @ x, 0 * low, bounds=bounds)
    return np.asarray(found.x)


def log_errors(predictions: Sequence[Prediction]) -> Array:
    return np.log1p([prediction.error for prediction in predictions])


def _furthest(holds: Callable[[float], bool], limit: float) -> float:
    """The point nearest to `limit`, from 0, at which `holds` is still true."""
    good, bad = (limit, limit) if holds(limit) else (0.0, limit)
    while abs(bad - good) > 1e-5:
        middle = (good + bad) / 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
