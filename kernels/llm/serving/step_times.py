"""The time of a server's step, from Phase 1 at sampled shapes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tapein import Device, report_progress

from ...network import Network, StepResult
from ..decoder import Decoder
from ..graph import AFTER_LAYERS, BEFORE_LAYERS
from ..layout import Layout
from ..lowering.planner import plan_chips
from ..passes import Pass
from ..weights import Weights
from .interpolation import Point, Surface

Piece = tuple[str, Point]
"""A step is a sum of these: ("tokens", (all its tokens,)), ("head", (sequences that get a token,)),
("decode", (sequences, their mean context)), and for each chunk of a prompt ("prefill", (tokens, context))."""
Usage = Mapping[Piece, float]

_AXES = {"tokens": 1, "head": 1, "decode": 2, "prefill": 2}
_IN_ORDER = ("tokens", "prefill", "decode", "head")
_TARGET_ERROR = 0.019
_MAX_SPLITS = 48
_FIRST_GUESS_MS = {"tokens": (10.0, 0.05)}  # a step, and each token
COLLECTIVES = ("allreduce", "allgather")


class StepTimes:
    """Times are milliseconds: one for each stage of the pipeline, and last that of the sends between them."""

    def __init__(self, dev: Device, layout: Layout, is_exact: bool, keep_log: bool) -> None:
        """`is_exact` simulates every shape that occurs."""
        self.dev, self.layout, self.is_exact, self.keep_log = dev, layout, is_exact, keep_log
        self.steps: dict[Piece, list[StepResult]] = {}  # of each sample
        self._plans = plan_chips(layout)
        self._surfaces = {part: Surface(partial(self._sample, part), axes) for part, axes in _AXES.items()}

    def __call__(self, piece: Piece) -> np.ndarray:
        (part, point), surface = piece, self._surfaces[piece[0]]
        if self.is_exact:
            return surface.exact(point)
        if not surface.is_empty:
            return surface(point)
        # A first run finds out which shapes occur, and needs no more than a guess.
        step_ms, token_ms = _FIRST_GUESS_MS.get(part, (0, 0))
        return np.append(np.full(len(self.layout.stages), step_ms + token_ms * point[0]), 0)

    def refine(self, usages: Iterable[Usage]) -> tuple[float, bool]:
        """Sample until the time of each usage is known well. Returns the largest error, and whether it sampled."""
        usages, count, error = [x for x in usages if x], len(self.steps), 0.0
        if self.is_exact:
            return 0.0, False
        by_part = [
            {part: {x: n for (own, x), n in usage.items() if own == part} for part in _AXES}
            for usage in usages
        ]
        for part, surface in self._surfaces.items():
            surface.cover([point for weights in by_part for point in weights[part]])
        for splits in range(_MAX_SPLITS + 1 if usages else 0):
            shares = [self._errors(usage, weights) for usage, weights in zip(usages, by_part)]
            worst = max(shares, key=lambda x: sum(sum(each.values()) for each in x.values()))
            error = sum(sum(each.values()) for each in worst.values())
            if error <= _TARGET_ERROR or splits == _MAX_SPLITS:
                break
            part, interval = max(worst, key=lambda x: sum(worst[x].values()))
            self._surfaces[part].split(interval, worst[part, interval])
        return error, len(self.steps) > count

    def _errors(
        self, usage: Usage, weights: Mapping[str, Mapping[Point, float]]
    ) -> dict[tuple[str, tuple[int, int, int]], dict[Point, float]]:
        total_ms = sum(count * float(self(piece).sum()) for piece, count in usage.items())
        return {
            (part, interval): errors
            for part, points in weights.items()
            for interval, errors in self._surfaces[part]
            .errors({x: n / total_ms for x, n in points.items()})
            .items()
        }

    def weighted_steps(self, usage: Usage) -> list[StepResult]:
        """The samples' steps, each as often as the usage comes to. The head's come last, as in the model."""
        weights: dict[Piece, float] = defaultdict(float)
        for (part, point), count in usage.items():
            for weight, corner in [(1.0, point)] if self.is_exact else self._surfaces[part].corners(point):
                weights[part, corner] += weight * count
        return [
            replace(step, statistics=step.statistics.scaled(weight))
            for piece, weight in sorted(weights.items(), key=lambda x: _IN_ORDER.index(x[0][0]))
            for step in self.steps[piece]
        ]

    def _sample(self, part: str, point: Point) -> np.ndarray:
        report_progress("sampling steps", len(self.steps), len(self.steps) + 4)
        size, start = (*point, 0)[:2]
        sequences, tokens = (size, 1) if part in ("head", "decode") else (1, size)
        net = Network(self.dev, self.keep_log)
        weights = Weights(net, self.layout, sequences, start + tokens)
        ids = np.random.default_rng(self.dev.seed).integers(self.layout.model.vocab, size=(sequences, tokens))
        step = Pass("", range(sequences), tokens, True, ((start, 1),), extrapolates=not self.is_exact)
        Decoder(self._plans, weights, step, ids, is_cold=True).forward(
            [part if _AXES[part] == 1 else "mixers"]
        )
        net.keep_only()
        weights.free()
        self.steps[part, point] = steps = net.steps
        by_scope = defaultdict[int | None, float](float)
        for x in steps:
            layer = x.name.removeprefix("layer").partition(".")[0]
            outside = None if x.name == "send" else AFTER_LAYERS if part == "head" else BEFORE_LAYERS
            by_scope[int(layer) if layer.isdecimal() else outside] += x.time_ns / 1e6
        counts = self.layout.model.scope_counts
        stages = (
            sum(by_scope[scope] * n / counts[scope] for scope, n in x.items()) for x in self.layout.stages
        )
        return np.array([*stages, by_scope[None]])
