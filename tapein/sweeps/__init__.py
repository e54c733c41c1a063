"""Running a workload over many chips and parameters, and choosing among them. See docs/sweeps.md."""

from .driver import sweep
from .result import SweepResult

__all__ = ["SweepResult", "sweep"]
