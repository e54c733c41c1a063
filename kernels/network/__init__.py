"""The layer that models are written against; see docs/models.md."""

from tapein.reports.steps import ModelResult, StepResult

from .network import Network

__all__ = ["ModelResult", "Network", "StepResult"]
