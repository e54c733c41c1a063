"""Predicted against measured time, a panel for each chip and kind of row."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sim_engine.base.errors import InputError
from sim_engine.base.files import Output, StrPath, check_output, write_atomically

from ..extras import require
from .predict import Prediction
from .scores import grouped, score

_FORMATS = ("png", "svg", "pdf")
_PLOT = Output("plot", suffixes=tuple(f".{x}" for x in _FORMATS))
_PANELS_ACROSS = 4
_PANEL_INCHES = 3.2


def check_plot(path: StrPath) -> None:
    """Refuse a plot that cannot be made before the rows are run."""
    if Path(path).suffix.lower()[1:] not in _FORMATS:
        raise InputError(f"cannot plot to {path}: end its name with one of .{', .'.join(_FORMATS)}.")
    require("a plot", "matplotlib")
    check_output(path, _PLOT)


def save_plot(predictions: Sequence[Prediction], path: StrPath) -> None:
    check_plot(path)
    from matplotlib.figure import Figure

    groups = grouped(predictions)
    down = math.ceil(len(groups) / _PANELS_ACROSS)
    across = math.ceil(len(groups) / down)
    figure = Figure((_PANEL_INCHES * across, _PANEL_INCHES * down), dpi=90, layout="constrained")
    for index, ((chip, kind), group) in enumerate(groups.items()):
        _draw(figure.add_subplot(down, across, index + 1), f"{chip}: {kind}", group)
    with write_atomically(path, _PLOT) as file:
        figure.savefig(file, format=Path(path).suffix.lower()[1:])


def _draw(axes: Any, title: str, group: Sequence[Prediction]) -> None:
    times = np.array([(x.case.row.measured_ns, x.time_ns, x.roofline_ns) for x in group]) / 1e3
    measured, predicted, roofline = times.T
    ends = np.array([times[:, :2].min() / 4, times[:, :2].max() * 2.5])
    found = score(group)
    axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.88", linewidth=0, label="within 20%")
    axes.plot(ends, ends, color="0.4", linewidth=0.6)
    plain = f"roofline, {found.roofline_mean_pct:.0f}% off"
    axes.scatter(measured, roofline, s=9, marker="x", color="#e69f00", linewidths=0.7, label=plain)
    axes.scatter(measured, predicted, s=8, color="#0072b2", label=f"tapein, {found.mean_pct:.1f}% off")
    axes.set(
        xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured (µs)", ylabel="predicted (µs)"
    )
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)  # they overlap in a narrow range
    axes.set_title(title, fontsize=11, parse_math=False)
    axes.legend(loc="upper left", fontsize=8, frameon=False)
