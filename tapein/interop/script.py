"""Running a whole script that was written for a GPU."""

import importlib.util
import os
import random
import re
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from sim_engine.base.errors import InputError, TapeinError

from ..extras import EXTRA_OF, missing_package
from ..results.result import BenchResult
from ..runtime.device import Device
from . import audience
from .patches import Patches
from .triton import stand_in, stand_in_testing

_HOST_CLOCK = re.compile(rb"\b(time\.time|perf_counter|monotonic|timeit|blocked_autorange)(_ns)?\(")


@dataclass(frozen=True)
class ScriptRun:
    result: BenchResult
    script_status: int
    failure: str  # what Python would have printed on its way out
    timing_only: bool
    used_stand_in: bool
    reads_host_clock: bool = False

    @property
    def exit_status(self) -> int:
        return self.script_status or int(not self.result.ok)

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.timing_only:
            notes.append(
                "Timing only: values were computed only where the host read them, or they steered a kernel."
            )
        if self.reads_host_clock:
            notes.append(
                "The script's own clock times the simulator. For simulated time use do_bench or torch.cuda.Event."
            )
        if self.used_stand_in:
            notes.append("Triton is not installed, so tapein's stand-in took its place.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        return self.result.to_dict() | {
            "ok": not self.exit_status,
            "script_status": self.script_status,
            "timing_only": self.timing_only,
            "stand_in": self.used_stand_in,
            "notes": self.notes,
        }


def run_script(path: str, arguments: Sequence[str], device: Device) -> ScriptRun:
    """Run it as `python path arguments` would, with `device` for a GPU."""
    if not (Path(path).is_file() and os.access(path, os.R_OK)):
        raise InputError(f"{path} is not a file that can be read. Give the path of a Python script.")
    source = Path(path).read_bytes()
    reads_host_clock = bool(_HOST_CLOCK.search(source))
    with Patches() as patches, audience.everyone():
        used_stand_in = stand_in.install_if_missing(patches)
        if not all(map(importlib.util.find_spec, ("pandas", "matplotlib"))):  # Triton's report needs both
            patches.set(
                importlib.import_module("triton.testing"), "perf_report", stand_in_testing.perf_report
            )
        patches.set(sys, "argv", [path, *arguments])
        patches.set(sys, "path", [str(Path(path).resolve().parent), *sys.path])
        patches.callback(os.chdir, os.getcwd())
        _seed_generators(patches, device.seed)
        with device:
            older_threads = set(threading.enumerate())
            status, failure = _run(path)
            if not status:
                _join_threads(older_threads)
    if failure and device.timing_only and device.host_arrays.was_used:
        failure += "With --timing-only kernels write nothing to CPU tensors. If the script needs that, leave it out.\n"
    result = device.result()
    # A script may have nothing to launch, as with its --help. That is said, but is no failure.
    idle = "the script launched nothing on the chip, so nothing was timed."
    if b"@tapein.bench" in source:
        idle += f" For its bench, use: tapein run {path}"
    findings = [
        replace(x, severity="warning", message=idle) if x.kind == "no_launch" else x for x in result.findings
    ]
    result = replace(
        result, findings=findings, about=result.about | {"bench": Path(path).name, "script": path}
    )
    return ScriptRun(result, status, failure, device.timing_only, used_stand_in, reads_host_clock)


def _join_threads(older: set[threading.Thread]) -> None:
    """Python waits for a script's threads, and they may yet launch. A pool's own end only as the process does."""

    def is_awaited(thread: threading.Thread) -> bool:
        module = str(getattr(getattr(thread, "_target", None) or thread, "__module__", ""))
        return not (thread.daemon or thread in older or "concurrent.futures" in module or "loky" in module)

    while thread := next(filter(is_awaited, threading.enumerate()), None):
        thread.join()


def _seed_generators(patches: Patches, seed: int) -> None:
    """Values can steer a kernel, so a script that seeds nothing would take a different time in each run."""

    def seed_torch(torch: ModuleType) -> None:
        patches.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed % 2**64)
        importlib.import_module("tapein.interop.torch.generators").default_generator().manual_seed(
            seed % 2**64
        )

    patches.callback(random.setstate, random.getstate())
    patches.callback(np.random.set_state, np.random.get_state())
    random.seed(seed)
    np.random.seed(seed % 2**32)
    patches.on_import("torch", seed_torch)


def _run(path: str) -> tuple[int, str]:
    try:
        runpy.run_path(os.path.abspath(path), run_name="__main__")
    except SystemExit as stop:
        return (stop.code or 0, "") if isinstance(stop.code, int | None) else (1, f"{stop.code}\n")
    except TapeinError as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == os.path.abspath(path)]
        return error.exit_status, f"error: {error}\n" + (
            f"  reached from {path}:{lines[-1]}\n" if lines else ""
        )
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRA_OF:
            refusal = missing_package(Path(path).name, error.name)
            return refusal.exit_status, f"error: {refusal}\n"
        return 1, _format_exception(error)
    return 0, ""


def _format_exception(error: Exception) -> str:
    """Without the frames that started the script."""
    step = error.__traceback__
    while step and step.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        step = step.tb_next
    return "".join(traceback.format_exception(type(error), error, step))
