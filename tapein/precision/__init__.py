"""Precision plans: the dtypes in which each step holds, computes, sums and stores its values."""

from .plan import Plan, PlanLike
from .plan_file import load_plan
from .resolution import PrecisionResolver, StepPrecision

__all__ = ["Plan", "PlanLike", "PrecisionResolver", "StepPrecision", "load_plan"]
