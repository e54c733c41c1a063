"""Language models from a Hugging Face config.json; see docs/models.md."""

from .front_end import run
from .result import LanguageResult

__all__ = ["LanguageResult", "run"]
