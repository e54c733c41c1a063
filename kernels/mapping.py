"""The last step of mapping a product, a convolution or attention: simulate those that the estimates cannot settle."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

from tapein import Device
from tapein.estimates import Costs

Mapping = TypeVar("Mapping")

NEAR_ROOFLINE = 0.93
# Estimates that lie closer than this are often in the wrong order.
_SPREAD, _SHORT_SPREAD, _ROUGH_SPREAD = 1.05, 1.1, 1.2
_MAX_CONTENDERS, _MAX_IF_ROUGH_AND_SHORT = 4, 10
_SHORT_STEPS = 512
_MAX_STEPS = 4096  # of all the trials together. A longer launch is steady, and its estimate good
_MAX_CHECKED_STEPS = 1 << 16  # the same, once an estimate has proved wrong
_WORTH_FINDING = 0.05  # of a launch's time


def contenders(
    dev: Device, estimates_ns: Sequence[float], steps: int, roofline_ns: float = 0.0, is_rough: bool = False
) -> int:
    """How many of the leading mappings are worth a simulation. `steps` are the loop steps of the first one's programs.

    On a GPU none are: its mappings stand for those of libraries, which choose by rules of thumb.
    """
    if dev.chip.has_warps or dev.trusts_estimates or roofline_ns >= NEAR_ROOFLINE * estimates_ns[0]:
        return 1
    is_short = steps <= _SHORT_STEPS
    most = _MAX_IF_ROUGH_AND_SHORT if is_rough and is_short else _MAX_CONTENDERS
    leading = estimates_ns[: min(most, _MAX_STEPS // max(steps, 1))]
    close_ns = estimates_ns[0] * (_ROUGH_SPREAD if is_rough else _SHORT_SPREAD if is_short else _SPREAD)
    return max((at + 1 for at, x in enumerate(leading) if x <= close_ns), default=1)


def checked(
    dev: Device,
    work: Hashable,
    ranked: Sequence[tuple[float, Mapping]],
    steps: int,
    launch: Callable[[Mapping], object],
) -> list[Mapping]:
    """The mappings, with the fastest first. Each comes with its estimate, and `work` is what they map.

    This is for a model, which reuses a trial's timing, so that checking the first costs little. Another is
    simulated only if its estimate promises clearly more than the best so far has delivered.
    """
    mappings = [mapping for _, mapping in ranked]
    if dev.chip.has_warps or dev.tune or not dev.trusts_estimates:
        return mappings
    key, known = (work, *mappings), dev.tuner.checked
    if key not in known:
        least_gain_ns, times_ns = 2 * Costs(dev.chip).launch_ns(), dict[int, float]()
        for at, (estimate_ns, mapping) in enumerate(ranked):
            if len(times_ns) >= min(_MAX_CONTENDERS, _MAX_CHECKED_STEPS // max(steps, 1)):
                break
            best_ns = min(times_ns.values(), default=None)
            if best_ns is None or best_ns - estimate_ns > max(_WORTH_FINDING * best_ns, least_gain_ns):
                trial = dev.tuner.measure(partial(launch, mapping))
                if not isinstance(trial, Exception):
                    times_ns[at] = sum(x.timing.duration_ps for x in trial) / 1000  # of one repeat
        known[key] = min(times_ns, key=times_ns.__getitem__, default=0)
    mappings.insert(0, mappings.pop(known[key]))
    return mappings
