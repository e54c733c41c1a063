"""Comparing configs by simulated time: for `dev.choose`, and for `autotune`, ours or Triton's."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from sim_engine.base.errors import DoesNotFitError, InputError, KernelError, LimitError
from sim_engine.base.progress import report_progress
from sim_engine.log.about import Search, SkippedConfig

from .tentative import Output, Trial

if TYPE_CHECKING:
    from .device import Device

MAX_TRIALS = 12
"""Configs that fit and are timed, for one choice."""

Candidate = TypeVar("Candidate")
Refusal = DoesNotFitError | KernelError | LimitError
"""Why a config could not be timed."""


class Tuner:
    def __init__(self, device: "Device") -> None:
        self.device = device
        self.tuned: dict[object, Search] = {}  # for the result: each different search
        self._searches: dict[object, tuple[int, Search]] = {}  # with the index of its winner
        self.checked: dict[object, int] = {}  # the winners among the library's mappings in a model
        device.tentative.restore_on_undo(self, ("tuned",))

    def measure(self, launch: Callable[[], object], cold: bool = False) -> Trial | Refusal:
        """One trial of a config."""
        try:
            with self.device.tentative.trial(cold) as trial:
                launch()
        except (DoesNotFitError, KernelError, LimitError) as error:
            return error
        return trial

    def benchmark(self, launch: Callable[[], object], has_host_arrays: bool) -> Trial | Refusal:
        """A trial from cold caches, as Triton's autotuner makes them."""
        device, engine = self.device, self.device.engine
        outcome = self.measure(launch, cold=True)
        has_values = device.computes or (has_host_arrays and not device.host_arrays.timing_only)
        is_behind = isinstance(outcome, KernelError) and any(map(engine.is_placeholder, engine.buffers))
        if has_values and is_behind and not device.tentative.in_trial:
            # It may need what an earlier launch wrote. That replay cannot be undone, so it is not made up front.
            engine.replay()
            return self.measure(launch, cold=True)
        return outcome

    def note_skipped(self, config: SkippedConfig) -> None:
        if config not in (skipped := self.device.about["skipped_configs"]):
            skipped.append(config)

    def choose(
        self, candidates: Iterable[Candidate], launch: Callable[[Candidate], Output], most_trials: int
    ) -> Output:
        if most_trials > 1:
            candidates = configs = list(candidates)
            if len(configs) > 1:
                configs.insert(0, configs.pop(self._index_of_fastest(configs, launch, most_trials)))
        refusal = InputError("dev.choose needs at least one candidate.")
        for config in candidates:
            outcome = self.device.tentative.attempt(partial(launch, config))
            if not isinstance(outcome, DoesNotFitError):
                return outcome
            refusal = outcome
        raise refusal

    def _index_of_fastest(
        self, configs: Sequence[Candidate], launch: Callable[[Candidate], object], most_trials: int
    ) -> int:
        """The default, which is the first that fits, wins a tie."""
        times_ns: dict[int, float] = {}
        key: object = None
        for index, config in enumerate(configs):
            trial = self.measure(partial(launch, config))
            if not isinstance(trial, Trial):
                if times_ns or isinstance(trial, DoesNotFitError):
                    continue
                return index  # a trial computes no values; if the default needs them, it runs untuned
            if not times_ns:
                kernels = list(dict.fromkeys(x.kernel.name for x in trial))
                # A model repeats its layers. The same configs, with the same work and time for the default, are the same search.
                key = repr(configs), tuple((x.kernel.name, x.kernel.grid, x.time_ns) for x in trial)
            times_ns[index] = trial.time_ns
            report_progress(f"tuning {', '.join(kernels)}", len(times_ns), min(len(configs), most_trials))
            if key in self._searches or len(times_ns) == most_trials:
                break
        if not times_ns:
            return 0
        if key not in self._searches:
            best = min(times_ns, key=times_ns.__getitem__)
            search = Search(
                kernels=kernels,
                trials=len(times_ns),
                default_ns=times_ns[min(times_ns)],
                best_ns=times_ns[best],
                config=str(configs[best]),
            )
            self._searches[key] = best, search
        best, self.tuned[key] = self._searches[key]
        return best


def is_surely_no_slower(searches: Sequence[Search], time_ns: float) -> bool:
    """Whether a tuned run kept every default, or was one search and nothing else.

    In any other, a faster operator may have left the cache colder for the next.
    """
    if len(searches) == 1 and searches[0]["best_ns"] == time_ns:
        return True
    return all(search["best_ns"] == search["default_ns"] for search in searches)


def default_won(time_ns: float) -> Search:
    """The record of a run whose tuned operators were slower together."""
    return Search(kernels=["the whole run"], trials=2, default_ns=time_ns, best_ns=time_ns, config="default")
