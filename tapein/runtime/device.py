"""A simulated chip, on which kernels run and results are expected."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from types import TracebackType
from typing import Any, Self

from hw_models.chip import Chip
from hw_models.chip_file import DEFAULT_CHIP, ChipLike, load_chip
from hw_models.sim.machine import TIMING_MODEL_VERSION, ChipMachine
from sim_engine.base.errors import InputError
from sim_engine.base.rounding import Array
from sim_engine.debugging.programs import ProgramLike
from sim_engine.engine import Engine
from sim_engine.ir.hazards import written_buffers
from sim_engine.ir.program import TracedKernel
from sim_engine.ir.tensors import Buffer
from sim_engine.log.streams import DEFAULT_STREAM

from ..precision import PlanLike, PrecisionResolver
from ..results.launch_results import LaunchResult
from ..results.result import BenchResult, make_result
from ..results.review import Review
from ..rules import RuleSelector, RulesLike
from ..tracing.debugger import Debugger
from ..tracing.launch import LaunchSpec, Views, trace_launch
from .expecting import Expecting
from .host_arrays import HostArrays
from .launch_options import ignored_options
from .open_devices import DeviceBlock, current_device, exclusive
from .reuse import LaunchCache
from .streams import Stream, current_stream
from .tensor import Tensor
from .tentative import Output, Tentative, Trial
from .torch_state import TorchState
from .tuner import MAX_TRIALS, Candidate, Tuner


class Device(Expecting):
    """A simulated chip, or several alike. It holds tensors, runs launches and gives their result.

    Inside `with Device(...)`, kernels that are launched on NumPy arrays and torch tensors run here too.

    Args:
        chip: A preset's name, a chip file's path, or a `Chip`.
        verify_data: Compute the values too, and compare what `dev.expect` names.
        overrides: Chip keys to change, such as `{"pe.count": 8}`.
        timing_only: Do not compute values, not even for host arrays.
        sanitize: Look for faults in the kernels, such as races and accesses out of bounds.
        seed: Of `random` tensors.
        threads: Host threads for computing values.
        keep_inputs: Keep every host array's values in the log, however large, so that it can be saved and
            replayed.
        keep_launches: Keep the ops that `forget_launches` would drop, for a profile, a trace or a report.
        precision: A precision plan for the library's operators: a path or a dict.
        rules: Rule tables that override the library's: paths or a dict.
        tune: Make `choose`, and so the library's operators, search for tiles by simulated time.
        fail_on: Kinds of warning that fail the run.
        waste: Also report work that the kernels need not do.
        debug_program: The ids of a program whose values `print` and `breakpoint()` show. It implies
            `verify_data`.
        explain_error: Rank the kernels' lines by the rounding error that they add. It implies `verify_data`.
    """

    def __init__(
        self,
        chip: ChipLike = DEFAULT_CHIP,
        verify_data: bool = False,
        *,
        overrides: Mapping[str, Any] | None = None,
        timing_only: bool = False,
        sanitize: bool = True,
        seed: int = 0,
        threads: int | None = None,
        keep_inputs: bool = False,
        keep_launches: bool = False,
        precision: PlanLike | None = None,
        rules: RulesLike | None = None,
        tune: bool = False,
        fail_on: Iterable[str] | str = (),
        waste: bool = False,
        debug_program: ProgramLike | None = None,
        explain_error: bool = False,
    ) -> None:
        if debug_program is not None or explain_error:
            if timing_only:
                raise InputError("debug_program and explain_error need values. Leave out timing_only.")
            verify_data, keep_inputs = True, keep_inputs or explain_error
        if verify_data and timing_only:
            raise InputError("verify_data and timing_only contradict each other. Give one of them.")
        if not isinstance(seed, int) or seed < 0:
            raise InputError(f"the seed must be a whole number, zero or more, not {seed!r}.")
        self.chip = self.kernels_chip = load_chip(chip, overrides)
        self.verify_data, self.timing_only = verify_data, timing_only
        self.sanitize, self.seed = sanitize, seed
        self.lock = threading.RLock()
        self.machine = ChipMachine(self.chip)
        self.engine = Engine(self.machine, threads)
        self.engine.executor.keeps_history = verify_data
        self.review = Review(self.engine, sanitize, fail_on, waste)
        self.review.kept = [] if keep_launches else None
        self._explains_error = explain_error
        self._debugger: Debugger | None = None
        if debug_program is not None:
            self._debugger = Debugger(debug_program, self, self.engine.memory_store)
            self.engine.executor.watchers.append(self._debugger.watcher_for)
        self.about = self.engine.op_log.about
        self.about |= {
            "chip": self.chip.model_dump(mode="json"),
            "timing_model": TIMING_MODEL_VERSION,
            "seed": seed,
            "skipped_configs": [],
        }
        self.host_arrays = HostArrays(self.engine, timing_only, keep_inputs)
        self.precision = PrecisionResolver(precision, self._writer_of)
        self.rules = RuleSelector(rules)
        self.tune = tune
        self.trusts_estimates = False
        """Whether operators simulate the rivals of their best mapping by estimate only if that proves slow.

        A model's device does: its operators' small losses average out, and it has many to map.
        """
        self.tentative = Tentative(self)
        self.tuner = Tuner(self)
        self.chip_count = self.chip.system.chips or 1
        self._launch_cache, self._reuses_all = LaunchCache(), False
        self.torch: TorchState | None = None  # once torch has a tensor here
        self.repeat_count = 1
        self.allocator = None
        self._tensor_count = 0
        self._writers = {}
        self._deferred = []
        self._tokens: list[DeviceBlock] = []
        self.tentative.restore_on_undo(self, ("_tensor_count", "_writers", "_deferred"))
        self.tentative.restore_on_undo(self.precision, ("steps",))
        self.tentative.restore_on_undo(self.rules, ("fired",))

    def __enter__(self) -> Self:
        self._tokens.append(current_device.open(self))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        current_device.close(self._tokens.pop())

    _allocate, _view_of = exclusive(Expecting._allocate), exclusive(Expecting._view_of)
    full, random = exclusive(Expecting.full), exclusive(Expecting.random)
    tensor, free = exclusive(Expecting.tensor), exclusive(Expecting.free)

    def contents(self, buffer: Buffer) -> Array | None:
        # `expect` holds the lock while a golden is made, and that may read tensors from threads of its own.
        with nullcontext() if self._looking_back else self.lock:
            return super().contents(buffer)

    def __repr__(self) -> str:
        return f"Device('{self.chip.name}', verify_data={self.verify_data})"

    @exclusive
    def result(self) -> BenchResult:
        """The result of everything launched so far."""
        while self._deferred:
            self._deferred.pop(0).compare()
        self.about |= {
            "precision": {
                "plan": self.precision.plan.file,
                "steps": [step.to_dict() for step in self.precision.steps],
                "unused": self.precision.unused_entries(),
            },
            "rules": list(self.rules.fired.values()),
            "unused_rules": self.rules.unused_files(),
            "tuning": list(self.tuner.tuned.values()) if self.tune else None,
        }
        if self._debugger:
            self._debugger.check_found(self.engine.op_log.launches)
        return make_result(self.review, self._explains_error)

    @exclusive
    def choose(
        self, candidates: Iterable[Candidate], launch: Callable[[Candidate], Output], contenders: int = 1
    ) -> Output:
        """Launch with the best of some configs, and return what `launch` returns.

        Args:
            candidates: The configs, with the best estimate first. Those that do not fit the chip are skipped.
            launch: Takes a config, and may make tensors and launch several kernels. It may be called more
                than once, and the device forgets all that it did in every call but the last.
            contenders: How many of those that fit to simulate and compare. Tuning tries more.
        """
        return self.tuner.choose(candidates, launch, MAX_TRIALS if self.tune else contenders)

    def trial(self) -> AbstractContextManager[Trial]:
        """Time what a `with` block launches, and then forget it. The `Trial` is filled in when the block ends."""
        return self.tentative.trial()

    @contextmanager
    def repeated(self, count: int) -> Iterator[None]:
        """Make each launch in a `with` block stand for many equal ones in time and totals. It is replayed once.

        Args:
            count: How many. 0 is for work that runs beside other work: it gives its values, and takes no
                time.
        """
        if not isinstance(count, int) or count < 0:
            raise InputError(f"dev.repeated needs a whole number, zero or more, not {count!r}.")
        outer, self.repeat_count = self.repeat_count, self.repeat_count * count
        try:
            yield
        finally:
            self.repeat_count = outer

    @contextmanager
    def tf32(self, is_allowed: bool) -> Iterator[None]:
        """Set whether f32 products in a `with` block may be rounded to tf32.

        Args:
            is_allowed: If false, kernels see a chip without tf32.
        """
        outer, self.kernels_chip = self.kernels_chip, self.chip if is_allowed else self._chip_without_tf32
        try:
            yield
        finally:
            self.kernels_chip = outer

    @cached_property
    def _chip_without_tf32(self) -> Chip:
        return self.chip.model_copy(update={"matrix": self.chip.matrix.model_copy(update={"tf32": False})})

    @exclusive
    def stream(self) -> Stream:
        """A new stream. It starts after what the default stream has been given so far."""
        return Stream(self, self.engine.streams.create())

    @property
    def default_stream(self) -> Stream:
        """Where launches go outside `with stream:`. It is a queue for each chip, ordered by the tensors that they share."""
        return Stream(self, DEFAULT_STREAM)

    @exclusive
    def synchronize(self) -> None:
        """Every later launch, on any stream or chip, waits for all those so far."""
        self.engine.streams.synchronize()

    def reuse_launches(self) -> None:
        """From now on, do not trace or time again a launch that equals an earlier one but for its tensors.

        Results stay the same, provided that kernels use no tensor's address as a number, and that the
        globals that they read do not change.
        """
        self._reuses_all = True

    @exclusive
    def forget_launches(self) -> list[LaunchResult]:
        """Analyse the launches so far and drop their ops, so that a long run needs no more memory.

        Returns their figures. The result keeps those too, with equal launches added up, and all findings.
        """
        if self.tentative.in_trial or self.tentative.in_attempt:
            raise InputError("dev.forget_launches cannot be called inside dev.choose or dev.trial.")
        self.tentative.catch_up()
        if self.engine.executor.position < len(self.engine.op_log.entries):
            self.host_arrays.timing_only = True  # no later replay could make up for what is dropped
        self._writers = {
            buffer: name for buffer, name in self._writers.items() if buffer in self.engine.buffers
        }
        self._launch_cache.trim()
        return self.review.forget_launches()

    def _writer_of(self, tensor: Any) -> str | None:
        return self._writers.get(tensor.layout.buffer) if isinstance(tensor, Tensor) else None

    # What kernels need of their device.

    @exclusive
    def submit(self, spec: LaunchSpec) -> None:
        """Trace one launch, time it and log it."""
        arrays = {name: value for name, value in spec.tensors.items() if not isinstance(value, Tensor)}
        views = {
            name: replace(self._view_of(value, f"argument '{name}'"), name=_argument_name(value, name))
            for name, value in spec.tensors.items()
            if name not in arrays
        }
        self.use_chips(max(spec.chips) + 1)
        if ignored := ignored_options(self.chip).intersection(spec.options):
            self.about["ignored_options"] = sorted(ignored.union(self.about.get("ignored_options", ())))
        written: Mapping[Buffer, None] = {}
        try:
            views |= self.host_arrays.bind(arrays)
            if arrays and not self.host_arrays.timing_only:
                self.engine.replay()
            self.tentative.catch_up()
            began = time.perf_counter()
            origin = self.torch.origin(spec.name) if self.torch else None
            is_torch_op = bool(origin and origin.kernel)
            # Only a run for timing alone takes the risk that a kernel of the user's reads a global that has changed.
            may_reuse = self._reuses_all or (self.torch and self.timing_only)
            if is_torch_op or (may_reuse and not arrays and not self._debugger):
                kernel, timings = self._launch_cache.trace(spec, views, self, self.chip_count)
            else:
                kernel, timings = self.trace(spec, views), None
            self.engine.phase1_s += time.perf_counter() - began
            if not kernel.program_count:
                return
            if self.torch:
                name = self.torch.operator or kernel.name
                kernel = replace(kernel, name=name, origin=origin)
            self.host_arrays.check_writable(written_buffers(kernel))
            launch = self.engine.launch(kernel, self.repeat_count, timings, current_stream(self))
            if self._debugger and not self.tentative.in_trial and not is_torch_op:
                self._debugger.show_at_replay(launch, spec, views)
            written = written_buffers(kernel)
            self._writers |= dict.fromkeys(written, kernel.name)
        finally:
            if arrays or self.host_arrays.in_use or (self.computes and not self.tentative.in_attempt):
                self.host_arrays.finish(written)

    def trace(self, spec: LaunchSpec, views: Views) -> TracedKernel:
        if self._debugger:
            return self._debugger.trace(spec, views, self.chip_count, self.tentative.in_trial)
        return trace_launch(spec, views, self, self.chip_count)


def _argument_name(tensor: Tensor, parameter: str) -> str:
    """A tensor that its maker did not name goes by the kernel's name for it."""
    return parameter if tensor.name[0] == "t" and tensor.name[1:].isdigit() else tensor.name
