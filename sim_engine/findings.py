"""What an analysis of the log reports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    severity: str  # "error" fails the run; "warning" does not
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.file else ""
        return f"{place}{self.severity}: {self.kind}: {self.message}"
