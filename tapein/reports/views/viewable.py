"""The views, as methods of a result. Each imports its code when it is first asked for."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from sim_engine.base.errors import InputError
from sim_engine.base.files import StrPath
from sim_engine.log.entries import Launch

from ..decisions import format_decisions
from ..summary import Summary
from .trace_filter import PeChoice, TimeChoice, TraceFilter

if TYPE_CHECKING:
    from ...results.result import BenchResult
    from .profile import Profile
    from .trace import TraceFile
    from .what_if import RunAgain, WhatIf


def run_of(viewable: Any) -> "BenchResult":
    """A model's result holds the run underneath it."""
    return getattr(viewable, "result", viewable)


class Viewable:
    """For a `BenchResult`, or for anything that holds one as `result`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def _sections(self) -> dict[str, list[object]]:
        """Of its own, by title, with which the report starts."""
        return {}

    def __str__(self) -> str:
        return str(self._summary())

    def _launches(self) -> list[Launch]:
        """As they were when the result was made: the device may have gone on since."""
        run = run_of(self)
        if run.review.kept is None and not all(x.launch for x in run.launches):
            raise InputError(
                "a view needs the ops that dev.forget_launches has dropped. "
                "Give keep_launches=True to tapein.run, tapein.model or the Device."
            )
        kept = (run.review.kept or [])[: run.about.get("forgotten_launches", 0)]
        return [*kept, *(x.launch for x in run.launches if x.launch)]

    @cached_property
    def _profile(self) -> "Profile":
        from .profile import make_profile

        return make_profile(self._launches(), run_of(self).about["chip"])

    def profile(self) -> "Profile":
        """Time, bytes and waits by source line, room by variable, and what limited prefetching."""
        return self._profile

    def decisions(self) -> str:
        """The dtypes of each step and the selection rules that fired, as `--decisions` prints them."""
        return format_decisions(run_of(self).about)

    def write_trace(
        self, path: StrPath, pes: PeChoice | None = None, time: TimeChoice | None = None
    ) -> "TraceFile":
        """Write a trace that Perfetto opens.

        Args:
            path: A name that ends in .json or .json.gz.
            pes: Keep only these PEs: numbers, or text such as "0-3,8".
            time: Keep only this window: two times in nanoseconds, or text such as "10us:20us".
        """
        from .trace import write_trace

        return write_trace(path, self._launches(), run_of(self).about, TraceFilter.parse(pes, time))

    def write_report(self, path: StrPath, what_if: "WhatIf | None" = None) -> None:
        """Write one HTML file that works offline. It needs the extra `report`.

        Args:
            path: The file's name.
            what_if: The result of `what_if`, to include in the report.
        """
        from .report import check_report_path, write_report

        check_report_path(path)
        parts = self._launches(), self.profile(), self._summary(), what_if, self._sections()
        write_report(path, run_of(self), *parts, is_model=run_of(self) is not self)

    def what_if(
        self,
        run_again: "RunAgain | None" = None,
        run_tuned: "RunAgain | None" = None,
        workers: int | None = 0,
    ) -> "WhatIf":
        """Double each resource of the chip in turn, and rank the gains.

        Args:
            run_again: Runs the job on a chip, such as `lambda chip: tapein.run("gemm", chip)`, so that tiles
                are chosen again. Without it, the logged launches are timed again as they are.
            run_tuned: Does the same with `tune=True`, to look for a better mapping too.
            workers: Processes to work in. None is one to a core, if the job is long. They need functions that
                `pickle` can send, such as `functools.partial(tapein.run, "gemm")`.
        """
        from .what_if import explore, retime, time_of

        time_on = partial(time_of, run_again) if run_again else partial(retime, self._launches())
        run = run_of(self)
        several_chips = any(x.system_chips > 1 for x in run.launches)
        uses_host = bool(run.statistics.busy_ns.get("host"))
        return explore(run.chip, time_on, several_chips, uses_host, bool(run_again), run_tuned, workers)
