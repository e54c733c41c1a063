"""The flags that show why a run took its time. `run`, `replay`, `exec` and `model` share them."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from sim_engine.base.errors import InputError

from .options import option

if TYPE_CHECKING:
    from ..reports.steps import ModelResult
    from ..reports.views.what_if import WhatIf
    from ..results.result import BenchResult

Job = Callable[..., Any]
"""Runs a command's work. Keywords replace options of its device."""


@dataclass
class Shown:
    """What the views add to a command's output."""

    document: dict[str, Any] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Views:
    profile: Annotated[
        bool, option("--profile", None, "Show time, bytes and waits by source line, and TCM by variable.")
    ] = False
    what_if: Annotated[
        bool,
        option(
            "--what-if", None, "Simulate again, tuned and with each resource doubled, and rank the gains."
        ),
    ] = False
    workers: Annotated[
        int | None,
        option("-j --workers", "N", "Processes for --what-if. By default up to 8; 0 stays in this one."),
    ] = None
    decisions: Annotated[
        bool, option("--decisions", None, "Show the dtypes and kernel variants that were chosen, and why.")
    ] = False
    report: Annotated[
        str | None, option("--report", "FILE.html", "Write a report that opens in a browser.")
    ] = None
    trace: Annotated[str | None, option("--trace", "FILE.json[.gz]", "Write a trace for Perfetto.")] = None
    trace_pe: Annotated[str | None, option("--trace-pe", "0-3,8", "Trace only these PEs.")] = None
    trace_time: Annotated[str | None, option("--trace-time", "10us:20us", "Trace only this time.")] = None

    @property
    def need_launches(self) -> bool:
        """Apart from what-if, which can run the job again."""
        return self.profile or self.report is not None or self.trace is not None

    def __post_init__(self) -> None:
        """Refuse what cannot work, before the long work."""
        if self.workers is not None:
            from ..workers import check_workers

            check_workers(self.workers)
        if self.trace is not None:
            from ..reports.views.trace import check_trace_path
            from ..reports.views.trace_filter import TraceFilter

            check_trace_path(self.trace)
            TraceFilter.parse(self.trace_pe, self.trace_time)
        elif self.trace_pe is not None or self.trace_time is not None:
            raise InputError("--trace-pe and --trace-time filter a trace. Give --trace FILE.json too.")
        if self.report is not None:
            from ..reports.views.report import check_report_path

            check_report_path(self.report)

    def show(self, result: "BenchResult | ModelResult", job: Job | None = None) -> Shown:
        """Without a `job` to run again, what-if times the logged launches."""
        shown = Shown()
        if self.trace is not None:
            trace = result.write_trace(self.trace, self.trace_pe, self.trace_time)
            shown.document["trace"], shown.texts = asdict(trace), [str(trace)]
        what_if = _what_if(result, job, self.workers) if self.what_if else None
        if self.report is not None:
            result.write_report(self.report, what_if)
            shown.document["report"] = {"file": self.report}
            shown.texts = ["\n".join([*shown.texts, f"wrote {self.report}"])]
        tables = {"profile": result.profile() if self.profile else None, "what_if": what_if}
        shown.document |= {key: view.to_dict() for key, view in tables.items() if view}
        shown.texts[:0] = [str(view) for view in tables.values() if view]
        shown.texts[:0] = [result.decisions()] if self.decisions else []
        return shown


def _what_if(result: "BenchResult | ModelResult", job: Job | None, workers: int | None) -> "WhatIf":
    from ..reports.views.viewable import run_of

    if job is None:
        return result.what_if()
    run = run_of(result)
    is_tuned = run.about["tuning"] is not None
    again = _Rerun(job, result.time_ns, has_values=run.engine.phase2_s > 0)
    return result.what_if(again, None if is_tuned else partial(again, tune=True), workers)


@dataclass
class _Rerun:
    """The job runs for time alone, unless that fails to give the run's own time: then its path depends on values."""

    job: Job
    time_ns: float
    has_values: bool
    needs_values: bool | None = None

    def __call__(self, chip: Any, **options: Any) -> Any:
        plain = {"overrides": None, "sanitize": False, "fail_on": (), "waste": False, "keep_launches": False}
        plain |= {"debug_program": None, "explain_error": False, "keep_inputs": False}
        if self.needs_values is None:  # the first chip is the unchanged one
            with contextlib.suppress(Exception):
                timed = self.job(chip=chip, verify_data=False, **plain)
                if timed.time_ns == self.time_ns:
                    self.needs_values = False
                    return timed
            self.needs_values = self.has_values
        return self.job(chip=chip, verify_data=self.needs_values, **plain, **options)
