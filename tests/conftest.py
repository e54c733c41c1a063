import gc
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tapein.cli.main import main

# Hugging Face has a package named `kernels`, which transformers imports. Our folder must not hide it.
_TESTS = Path(__file__).resolve().parent
sys.path.sort(key=lambda entry: Path(entry).resolve() in (_TESTS.parent, _TESTS))


def pytest_collection_finish():
    """Collecting imports torch and its kin, whose objects would slow every later search for garbage."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Extension modules report the objects that are left at exit as leaks."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _same_in_every_run(monkeypatch):
    """No test may depend on the draws of those before it, or print progress because the host is slow."""
    monkeypatch.setattr("tapein.cli.output._QUIET_S", math.inf)
    # Bytecode goes by whole seconds and size, so it can hide a test's quick edit of a file.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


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
