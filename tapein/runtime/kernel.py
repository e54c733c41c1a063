"""`@tapein.jit` kernels, and how a launch's arguments become the kernel's values."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, overload

import numpy as np

from sim_engine.errors import InputError, suggest
from sim_engine.program import TracedKernel
from sim_engine.tensors import TensorView

from .. import language
from ..language import types
from ..language.function import KernelFunction, translate
from ..language.semantics import Block, scalar
from ..tracing.tracer import active_tracer
from .device import Device, current_device
from .host_arrays import is_host_array
from .tensor import Tensor

GPU_OPTIONS = frozenset(
    (
        *("num_warps", "num_ctas", "maxnreg", "enable_fp_fusion", "enable_reflect_ftz", "launch_pdl"),
        *("launch_cooperative_grid", "debug", "sanitize_overflow", "matrix_instr_nonkdim", "waves_per_eu"),
        *("kpack", "grf_mode", "extern_libs", "ir_override", "stream", "ptx_options", "ptx_version"),
        *("num_buffers_warp_spec", "num_consumer_groups", "reg_dec_producer", "reg_inc_consumer"),
        *("cluster_dims", "schedule_hint", "allow_flush_denorm", "instrumentation_mode"),
    )
)
"""Launch options that mean nothing on a simulated chip. They are accepted, and named in the result."""
_SCHEDULE_OPTIONS = ("num_stages", "programs_per_pe")
_PLACEMENT_OPTIONS = ("chips", "pinned")

Grid = Sequence[int] | int | Callable[[dict[str, Any]], Any]

_trial_times_ns: ContextVar[list[float] | None] = ContextVar("trial_times_ns", default=None)


@contextlib.contextmanager
def timed_trials() -> Iterator[list[float]]:
    """Launches in this block are only timed, and leave no trace. The list gets their nanoseconds."""
    times_ns: list[float] = []
    token = _trial_times_ns.set(times_ns)
    try:
        yield times_ns
    finally:
        _trial_times_ns.reset(token)


class Kernel(KernelFunction):
    """Launch with `kernel[grid](*args)`. The grid is up to three sizes, or a function of the arguments.

    Two options shape the schedule. `num_stages` gives each load in a loop that many buffers, and
    `programs_per_pe` caps how many programs share a PE.
    """

    def __init__(self, fn: Callable[..., Any], do_not_specialize: Sequence[str | int] = ()) -> None:
        super().__init__(fn)
        self.signature = inspect.signature(fn)
        self.arg_names = list(self.signature.parameters)
        self.constexprs = {
            name for name, p in self.signature.parameters.items() if "constexpr" in str(p.annotation)
        }
        self.unspecialized = {self.arg_names[x] if isinstance(x, int) else x for x in do_not_specialize or ()}

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Grid, /, *args: Any, **kwargs: Any) -> None:
        self.submit(grid, args, kwargs)

    def run(self, /, *args: Any, grid: Grid, warmup: bool = False, **kwargs: Any) -> Any:
        """A launch as Triton spells it, which is how `autotune` and `heuristics` make theirs."""
        if not warmup:
            self.submit(grid, args, kwargs)

    def time_ns(self, grid: Grid, /, *args: Any, **kwargs: Any) -> float:
        """How long the launch would take. It changes no data, and leaves nothing in the result."""
        return self.submit(grid, args, kwargs, trial=True)

    def submit(
        self, grid: Grid, args: Sequence[Any], kwargs: Mapping[str, Any], trial: bool = False
    ) -> float:
        name = self.fn.__name__
        arguments, options = self._bind(args, kwargs)
        tensors = dict(item for key, value in arguments.items() for item in _tensors_in(key, value))
        device = device_for(name, tensors)
        sizes = _checked_grid(name, grid(arguments | options) if callable(grid) else grid)
        stages, programs_per_pe = (
            _positive_option(key, (arguments | options).get(key), key in options) for key in _SCHEDULE_OPTIONS
        )

        def trace(views: dict[str, TensorView]) -> TracedKernel:
            def body() -> None:
                values = {key: self._value(key, key, value, views) for key, value in arguments.items()}
                bound = inspect.BoundArguments(self.signature, values)
                self.bound_to(active_tracer().launch)(*bound.args, **bound.kwargs)

            kernel = device.trace(name, sizes, body, options.get("chips"), bool(options.get("pinned")))
            kernel.num_stages, kernel.programs_per_pe = stages, programs_per_pe
            kernel.constants = {
                key: _shown(arguments[key]) for key in self.arg_names if key in self.constexprs
            }
            return kernel

        if not trial and (times_ns := _trial_times_ns.get()) is not None:
            times_ns.append(device.submit(tensors, trace, True))
            return times_ns[-1]
        if not trial and (ignored := GPU_OPTIONS.intersection(options)):
            device.about["ignored_options"] = sorted(ignored.union(device.about.get("ignored_options", ())))
        return device.submit(
            tensors, trace, trial, lambda: (self, sizes, _described((*arguments.values(), options)))
        )

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        name = self.fn.__name__
        options = {key: value for key, value in kwargs.items() if key not in self.signature.parameters}
        for key in options:
            if key not in GPU_OPTIONS and key not in _SCHEDULE_OPTIONS + _PLACEMENT_OPTIONS:
                raise InputError(f"kernel '{name}' has no parameter '{key}'. {suggest(key, self.arg_names)}")
        try:
            bound = self.signature.bind(
                *args, **{key: value for key, value in kwargs.items() if key not in options}
            )
        except TypeError as error:
            raise InputError(
                f"kernel '{name}': {error}. Its parameters are {', '.join(self.arg_names)}."
            ) from None
        bound.apply_defaults()
        return dict(bound.arguments), options

    def _value(self, parameter: str, path: str, value: Any, views: dict[str, TensorView]) -> Any:
        """An argument as the kernel sees it. `path` names it within a tuple."""
        if path in views:
            view = views[path]
            offset = active_tracer().constant(0, types.int64.element)
            return Block(
                offset, types.pointer_type(value.dtype if _is_reinterpreted(value) else view.dtype), view
            )
        if _is_descriptor(value):
            return language.make_tensor_descriptor(
                self._value(parameter, f"{path}.base", value.base, views),
                [scalar(int(size), types.int32) for size in value.shape],
                [*(scalar(int(step), types.int64) for step in value.strides[:-1]), value.strides[-1]],
                list(value.block_shape),
                padding_option=getattr(value, "padding", "zero"),
            )
        if isinstance(value, tuple | list):
            items = [self._value(parameter, f"{path}[{i}]", item, views) for i, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        number = value.item() if isinstance(value, np.generic) else value
        if parameter in self.constexprs or not isinstance(number, int | float):
            return translate(number)
        if isinstance(number, bool):
            return scalar(number, types.int1)
        if isinstance(number, int) and number == 1 and parameter not in self.unspecialized:
            return 1
        return scalar(
            int(number) if isinstance(number, int) else number,
            self._declared.get(parameter) or _argument_type(number),
        )

    @functools.cached_property
    def _declared(self) -> dict[str, types.dtype]:
        """The parameters that are annotated with a scalar type, such as `n: tl.int64`."""
        declared = {}
        for name, parameter in self.signature.parameters.items():
            spelling = str(parameter.annotation).rpartition(".")[2]
            if spelling[-1:].isdigit():  # every type has a width, and refusing a name is slow
                with contextlib.suppress(InputError):
                    declared[name] = types.to_type(spelling)
        return declared


def _described(value: Any) -> Any:
    """Equal for arguments that trace alike. Tensors are compared by the device."""
    if isinstance(value, tuple | list | dict):
        return tuple(map(_described, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Tensor):
        return Tensor
    return (type(value), value) if isinstance(value, int | str | KernelFunction) else repr(value)


def _argument_type(number: int | float) -> types.dtype:
    if isinstance(number, float):
        return types.float32
    return types.int32 if -(2**31) <= number < 2**31 else types.int64 if number < 2**63 else types.uint64


def _is_descriptor(value: Any) -> bool:
    """A `TensorDescriptor` made on the host."""
    return hasattr(value, "block_shape") and hasattr(value, "base")


def _is_reinterpreted(value: Any) -> bool:
    """What `triton.reinterpret` returns."""
    return any(kind.__name__ == "TensorWrapper" for kind in type(value).__mro__)


def _tensors_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if value is None or isinstance(value, int | float | str):
        return
    if isinstance(value, Tensor) or is_host_array(value):
        yield path, value
    elif _is_descriptor(value):
        yield from _tensors_in(f"{path}.base", value.base)
    elif _is_reinterpreted(value):
        yield from _tensors_in(path, value.base)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors_in(f"{path}[{index}]", item)


def device_for(name: str, arguments: Mapping[str, Any]) -> Device:
    """That of the first device tensor among a launch's arguments, or else the open one."""
    device = (
        next((x.device for x in arguments.values() if isinstance(x, Tensor)), None) or current_device.get()
    )
    if device is None:
        raise InputError(
            f"kernel '{name}' has no device to run on. Launch it inside 'with tapein.Device() as dev:'."
        )
    return device


def _checked_grid(name: str, grid: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid if isinstance(grid, Sequence) else (grid,)))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise InputError(
            f"kernel '{name}': the grid must be one to three whole numbers, zero or more, not {grid!r}."
        )
    return sizes


def _positive_option(key: str, value: Any, is_option: bool) -> int | None:
    if value is None or not (is_option or isinstance(value, int)):
        return None
    if not isinstance(value, int | np.integer) or value < (key != "num_stages"):
        raise InputError(f"{key} must be a positive whole number, not {value!r}.")
    return max(int(value), 1)  # Triton's num_stages=0 means no pipelining, as 1 does


def _shown(value: Any) -> Any:
    value = types.unwrap(value)
    value = value.item() if isinstance(value, np.generic) else value
    if (
        value is None
        or isinstance(value, bool | int | str)
        or (isinstance(value, float) and np.isfinite(value))
    ):
        return value
    return getattr(value, "__name__", None) or str(value)


@overload
def jit(fn: Callable[..., Any], /) -> Kernel: ...
@overload
def jit(
    *, do_not_specialize: Sequence[str | int] = (), **options: Any
) -> Callable[[Callable[..., Any]], Kernel]: ...
def jit(
    fn: Callable[..., Any] | None = None, /, *, do_not_specialize: Sequence[str | int] = (), **options: Any
) -> Any:
    """Make a function a kernel. Triton's other options for `jit` are accepted, and change nothing."""
    if fn is None:
        return functools.partial(Kernel, do_not_specialize=do_not_specialize)
    return Kernel(fn, do_not_specialize)
