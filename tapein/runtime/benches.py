"""Benches: functions that make tensors, launch kernels and say what to expect. Finding and running them."""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from hw_models.chip_file import DEFAULT_CHIP, ChipLike
from sim_engine.base.errors import InputError, TapeinError, suggest
from sim_engine.base.units import printable

from ..results.result import BenchResult
from ..tracing.debugger import NO_PROGRAM
from .device import Device
from .parameters import parameters_of, resolve_parameters
from .tuner import default_won, is_surely_no_slower
from .user_modules import forget_outdated, noting_imports

ENTRY_POINT_GROUP = "tapein.benches"
"""An entry point names a bench, or a module or package of them."""
DEVICE_OPTIONS = (
    "precision",
    "rules",
    "tune",
    "seed",
    "sanitize",
    "threads",
    "keep_inputs",
    "keep_launches",
    "fail_on",
    "waste",
    "debug_program",
    "explain_error",
)


class Bench:
    """A function that makes tensors, launches kernels and says what to expect. `@tapein.bench` makes one.

    Args:
        function: Takes the device, and then the bench's parameters.
        name: What `tapein run` calls it. By default the function's name.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        functools.update_wrapper(self, function)
        self.function, self.name = function, name or function.__name__
        if not inspect.signature(function).parameters:
            raise InputError(f"bench '{self.name}' must take the device first: def {self.name}(dev, ...).")

    @property
    def summary(self) -> str:
        """The first line of the function's docstring."""
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def defaults(self) -> dict[str, Any]:
        """Each parameter's default, or None if it has none."""
        return {
            key: None if p.default is p.empty else p.default
            for key, p in parameters_of(self.function).items()
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One bench may call another as a plain function."""
        return self.function(*args, **kwargs)

    def run_on(self, device: Device, parameters: Mapping[str, Any]) -> BenchResult:
        """Run on a device that you have made.

        Args:
            device: The device.
            parameters: Values for the bench's parameters. The rest take their defaults.
        """
        values = resolve_parameters(self.name, self.function, parameters)
        shown = {
            key: x if x is None or isinstance(x, bool | int | str) or _finite(x) else str(x)
            for key, x in values.items()
        }
        device.about |= {"bench": self.name, "parameters": shown}
        with device, noting_imports():
            self.function(device, **values)
        return device.result()

    def run_afresh(self, parameters: Mapping[str, Any], tune: bool = False, **options: Any) -> BenchResult:
        """Run on a new device.

        Args:
            parameters: Values for the bench's parameters. The rest take their defaults.
            tune: Search for faster tiles. The result is never slower than the default.
            **options: The arguments of `Device`.
        """
        if tune and options.get("debug_program") is not None:
            return self._debug_tuned(parameters, options)
        result = self.run_on(Device(tune=tune, **options), parameters)
        return self._no_slower_than_default(result, parameters, options) if tune else result

    def _no_slower_than_default(
        self, result: BenchResult, parameters: Mapping[str, Any], options: dict[str, Any]
    ) -> BenchResult:
        if is_surely_no_slower(result.about["tuning"] or (), result.time_ns):
            return result
        default = self.run_on(Device(**options), parameters)
        if result.time_ns <= default.time_ns:
            return result
        for about in (default.about, default.engine.op_log.about):
            about["tuning"] = [default_won(default.time_ns)]
        return default

    def _debug_tuned(self, parameters: Mapping[str, Any], options: dict[str, Any]) -> BenchResult:
        """The tuned run and the default compete in silence, and only the winner runs again to be shown."""
        silent = options | {"debug_program": NO_PROGRAM}
        tuned = self.run_on(Device(tune=True, **silent), parameters)
        result = self._no_slower_than_default(tuned, parameters, silent)
        self.run_on(Device(tune=result is tuned, **options), parameters)
        return result


def _finite(value: Any) -> bool:
    return isinstance(value, float) and abs(value) < float("inf")


def bench(function: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Make a function a bench, which `tapein run` can time.

    Args:
        function: Takes the device, and then parameters. Their annotations say which values they take.
        name: What `tapein run` calls it. By default the function's name.
    """
    return Bench(function, name) if function else functools.partial(Bench, name=name)


def run(
    bench: Bench | Callable[..., Any] | str,
    chip: ChipLike = DEFAULT_CHIP,
    verify_data: bool = False,
    overrides: Mapping[str, Any] | None = None,
    *,
    parameters: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> BenchResult:
    """Run a bench on a fresh device, and return its result.

    Args:
        bench: The bench itself, its name, or "FILE.py[:NAME]".
        chip: A preset's name, a chip file's path, or a `Chip`.
        verify_data: Compute the values too, and compare what `dev.expect` names.
        overrides: Chip keys to change, such as `{"pe.count": 8}`.
        parameters: The bench's parameters. Use it for one that has the name of an argument of `run` or of
            `Device`.
        **keywords: The bench's parameters, or else arguments of `Device`, such as `precision`, `tune` and
            `seed`. If both have a name, the bench gets it.
    """
    found = (
        find_bench(bench)
        if isinstance(bench, str | Path)
        else bench
        if isinstance(bench, Bench)
        else Bench(bench)
    )
    given, own = dict(parameters or {}), found.defaults
    if "parameters" in own and parameters is not None:
        given = {"parameters": parameters}
    options = {
        key: keywords.pop(key)
        for key in DEVICE_OPTIONS
        if key in keywords and (key not in own or key in given)
    }
    return found.run_afresh(
        given | keywords, chip=chip, verify_data=verify_data, overrides=overrides, **options
    )


def _benches_in(module: ModuleType) -> dict[str, Bench]:
    return {found.name: found for found in vars(module).values() if isinstance(found, Bench)}


@functools.cache
def installed_benches() -> dict[str, Bench]:
    benches: dict[str, Bench] = {}
    for entry in sorted(
        importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name
    ):
        try:
            loaded = entry.load()
            modules = [
                importlib.import_module(f"{loaded.__name__}.{found.name}")
                for found in pkgutil.iter_modules(getattr(loaded, "__path__", []))
            ]
        except Exception as error:  # one broken package must not hide the others' benches
            print(printable(f"warning: cannot load the benches of '{entry.value}': {error}"), file=sys.stderr)
            continue
        for holder in (loaded, *modules):
            benches |= {entry.name: holder} if isinstance(holder, Bench) else _benches_in(holder)
    return dict(sorted(benches.items()))


def find_bench(reference: str | Path) -> Bench:
    text = str(reference).strip()
    file, _, name = text.rpartition(":") if ".py:" in text.lower() else (text, "", "")
    if not file.lower().endswith(".py"):
        benches, key = installed_benches(), text.lower().replace("-", "_")
        if text not in benches and key not in benches:
            raise InputError(
                f"unknown bench '{text}'. {suggest(key, benches)} Your own is given as FILE.py[:NAME]."
            )
        return benches.get(text) or benches[key]
    module = import_file(Path(file))
    benches = _benches_in(module)
    own = {
        key: found for key, found in benches.items() if found.function.__module__ == module.__name__
    } or benches
    if name:
        if name not in benches:
            raise InputError(f"{file} has no bench '{name}'. {suggest(name, benches)}")
        return benches[name]
    if len(own) != 1:
        advice = (
            f"Choose one, as in {file}:{next(iter(own))}"
            if own
            else f"Mark a function with @tapein.bench, or run a whole script with: tapein exec {file}"
        )
        raise InputError(
            f"{file} has {len(own)} benches: {', '.join(own)}. {advice}."
            if own
            else f"{file} has no benches. {advice}"
        )
    return next(iter(own.values()))


def import_file(path: Path) -> ModuleType:
    """Run a user's Python file as a module, and return it.

    Args:
        path: The file. It can import its neighbours.
    """
    if not path.is_file():
        raise InputError(f"cannot read {path}: there is no such file. Check the path.")
    name = f"tapein_file_{path.stem}"
    spec = importlib.util.spec_from_loader(name, _FreshLoader(name, str(path.resolve())))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    folder = path.resolve().parent
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    forget_outdated(folder)
    try:
        with noting_imports():
            spec.loader.exec_module(module)
    except TapeinError:
        raise
    except Exception as error:
        raise InputError(describe_user_error(error) or f"{path}: {type(error).__name__}: {error}") from error
    return module


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Cached bytecode goes by whole seconds and size, so it can miss a quick edit."""

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)


def describe_user_error(error: Exception) -> str | None:
    """Describe an exception by the last line of a user's file that it passed through, or give None.

    Args:
        error: The exception, with its traceback.
    """
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    lines = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("tapein_file_")
    ]
    return f"{lines[-1]}: {type(error).__name__}: {error}" if lines else None
