"""What a run found. Everything here is read from the op log and its replay."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from hw_models.chip import Chip
from hw_models.machine import ChipMachine
from sim_engine.engine import Engine
from sim_engine.errors import InputError
from sim_engine.files import StrPath
from sim_engine.findings import Finding
from sim_engine.op_log import OpLog
from sim_engine.statistics import Statistics, combine
from sim_engine.units import PS_PER_NS
from sim_engine.verification import Check

from .launch_results import LaunchResult, figures
from .review import Review
from .unused import find_unused_files
from .waivers import known_kinds

SCHEMA_VERSION = 1


@dataclass(frozen=True, repr=False)
class BenchResult:
    engine: Engine
    launches: list[LaunchResult]
    checks: list[Check]  # one for each `dev.expect`, when data was verified
    findings: list[Finding]
    waived: list[Finding]
    about: dict[str, Any]  # the chip, the bench, its parameters and what was assumed
    host: dict[str, float] = field(default_factory=dict)

    @property
    def time_ns(self) -> float:
        return sum(x.time_ps for x in self.launches) / PS_PER_NS

    @property
    def verified(self) -> bool | None:
        """None if nothing was compared, or nothing was launched to be judged."""
        if not self.launches or not any(check.size for check in self.checks):
            return None
        return all(check.passed for check in self.checks)

    @property
    def ok(self) -> bool:
        return self.verified is not False and not any(
            finding.severity == "error" for finding in self.findings
        )

    @cached_property
    def statistics(self) -> Statistics:
        return combine(launch.statistics for launch in self.launches)

    @property
    def flops(self) -> int:
        """Of the matrix units, without masked padding."""
        return self.statistics.counts["flops"]

    @property
    def hbm_read_bytes(self) -> int:
        return self.statistics.counts["hbm_read_bytes"]

    @property
    def hbm_write_bytes(self) -> int:
        return self.statistics.counts["hbm_write_bytes"]

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `docs/results.md` describes. Only `host` differs between equal runs."""
        return {
            "schema_version": SCHEMA_VERSION,
            "ok": self.ok,
            "verified": self.verified,
            **figures(self.statistics),
            "findings": [asdict(finding) for finding in self.findings],
            "waived": [asdict(finding) for finding in self.waived],
            "checks": [_strict_json(asdict(check)) for check in self.checks],
            "launches": [launch.to_dict() for launch in self.launches],
            **{"bench": None, "parameters": {}, "assumed": [], "ignored_options": []},
            **self.about,
            "host": self.host,
        }

    def __str__(self) -> str:
        from ..reports.verdict import format_verdict

        return format_verdict(self)

    def __repr__(self) -> str:
        return f"BenchResult(time_ns={self.time_ns}, verified={self.verified}, ok={self.ok})"


def _strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are spelled out."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def make_result(review: Review) -> BenchResult:
    engine = review.engine
    findings, waived = review.findings(list(find_unused_files(engine.op_log.about)))
    return BenchResult(
        engine,
        [*review.forgotten.values(), *map(LaunchResult, engine.op_log.launches)],
        list(engine.executor.checks),
        findings,
        waived,
        dict(engine.op_log.about),
        {"phase1_s": engine.phase1_s, "phase2_s": engine.phase2_s},
    )


def replay(path: StrPath, sanitize: bool = True, fail_on: Sequence[str] = ()) -> BenchResult:
    """Verify again from a saved log alone. Its times are the saved ones."""
    log, fail_on = OpLog.load(path), sorted(known_kinds(fail_on, "--fail-on"))
    try:
        engine = Engine(ChipMachine(Chip.model_validate(log.about["chip"])), op_log=log)
        review = Review(engine, sanitize, fail_on)
        if log.has_goldens:
            engine.replay()
        result = make_result(review)
        result.to_dict()
    except (LookupError, ValueError, TypeError, AttributeError, AssertionError, MemoryError) as error:
        raise InputError(
            f"{path} cannot be replayed: {str(error).splitlines()[0] if str(error) else 'it is damaged'}"
        ) from error
    return result
