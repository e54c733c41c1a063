import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tapein.cli.main import main

# Hugging Face has a package named `kernels`, which transformers imports. Our folder must not hide it.
_TESTS = Path(__file__).resolve().parent
sys.path.sort(key=lambda entry: Path(entry).resolve() in (_TESTS.parent, _TESTS))


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def tapein_command(capsys, monkeypatch):
    """Runs `tapein ARGS` in this process. An exception that would be a traceback fails the test."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["tapein", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Outcome(stopped.value.code or 0, *capsys.readouterr())

    return run
