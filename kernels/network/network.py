"""The object that a model calls operators on. It names steps, places activations and keeps the figures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from tapein import Device, LaunchResult, Placement, Tensor
from tapein.reports.steps import ModelResult, StepResult
from tapein.results.launch_results import overall_statistics

from .activations import Activations, home_of
from .resident_weights import ResidentWeights

_FUSIBLE = ("scale", "bias", "gate", "activation", "residual")
_Ran = tuple[StepResult, list[Any]]  # a step and its launches
Output = TypeVar("Output")


class Network:
    """Runs operators as the named steps of a model.

    Args:
        dev: The device that it runs on.
        keep_log: Without it, each step's ops are dropped once analysed, so that memory stays flat.
        weight_bytes: The size of all the weights. If it is given, as many as fit stay in the TCMs.
    """

    def __init__(self, dev: Device, keep_log: bool = True, weight_bytes: int = 0) -> None:
        self.dev, self.keep_log = dev, keep_log
        self.phase = ""  # steps are listed apart for each, such as "prefill" and "decode"
        self.activations = Activations(dev)
        self._steps: dict[tuple[str, str], StepResult] = {}
        self._unsettled: list[_Ran] = []  # a later launch may overlap these, and so lengthen them
        self._on_this_chip: list[_Ran] | None = None  # inside `side_by_side`
        self._prefix = ""
        self.resident = ResidentWeights(dev, weight_bytes)
        dev.reuse_launches()
        dev.trusts_estimates = True

    def weight(
        self,
        name: str,
        shape: Sequence[int],
        dtype: object,
        values: Callable[[], ArrayLike] | None = None,
        on: Placement | None = None,
    ) -> Tensor:
        """A tensor that is never freed. `values` is called only to verify; without it they are seeded."""
        name, is_seeded = self._prefix + name, values is None or not self.dev.verify_data

        def make(shape: Sequence[int], on: Placement) -> Tensor:
            if is_seeded:
                return self.dev.random(shape, dtype, name=name, on=on)
            return self.dev.empty(shape, dtype, name, on)

        tensor = make(shape, on) if on else self.resident.place(shape, dtype, make)
        if values is not None and not is_seeded:
            tensor.write(values())
        return tensor

    def empty(self, shape: Sequence[int], dtype: object, name: str = "activation") -> Tensor:
        """An activation for steps to fill through `out=`."""
        return self.activations.allocate(tuple(shape), dtype, self._prefix + name)

    def run(
        self,
        name: str,
        operator: Callable[..., Tensor],
        /,
        *args: Any,
        fused: Sequence[str] = (),
        **kwargs: Any,
    ) -> Tensor:
        """`operator(*args, name=name, **kwargs)` as one step.

        `fused` says what its kernels do besides. By default that is its bias, activation, residual and the like.
        """
        present = (key for key in _FUSIBLE if isinstance(kwargs.get(key), Tensor | str))
        fused = fused or [kwargs[key] if key == "activation" else key for key in present]
        with self.step(name, operator.__name__, fused) as step:
            out = operator(*args, name=step.name, **kwargs)
            step.output = home_of(out)
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        # An operator may place its own result, as those that span chips do.
        return (
            out if any(x.layout.buffer is out.layout.buffer for x in given) else self.activations.adopt(out)
        )

    @contextmanager
    def step(self, name: str, operator: str, fused: Sequence[str] = ()) -> Iterator[StepResult]:
        """Whatever the block launches is one step, and the tensors that it makes are activations.

        Steps do not nest. Those of one name and phase add up.
        """
        dev, step = self.dev, StepResult(self._prefix + name, operator, self.phase, list(fused))
        first = len(dev.engine.op_log.launches)

        def allocate(shape: tuple[int, ...], dtype: object) -> Tensor:
            tensor = self.activations.allocate(shape, dtype, step.name)
            step.output = step.output or home_of(tensor)
            return tensor

        dev.allocator = allocate
        try:
            yield step
        finally:
            dev.allocator = None
        launches = dev.engine.op_log.launches[first:]
        step.add((launch.kernel.name for launch in launches), ())
        if self._on_this_chip is None:
            self._record([(step, launches)])
        else:
            self._on_this_chip.append((step, launches))

    def side_by_side(self, chips: int, work: Callable[[int], Output], first: int = 0) -> list[Output]:
        """`work(chip)` on each of `chips` chips from the `first`, at once. What follows waits for them all.

        The steps that are listed are those of the chip that takes longest.
        """
        outputs, ran = [], list[list[_Ran]]()
        try:
            for chip in range(first, first + chips):
                ran.append([])
                self._on_this_chip = ran[-1]
                with self.dev.on_chip(chip):
                    outputs.append(work(chip))
        finally:
            self._on_this_chip = None
        if chips > 1:
            self.dev.synchronize()
        self._record(max(ran, key=_time_ns, default=[]))
        return outputs

    def _record(self, ran: list[_Ran]) -> None:
        for step, _ in ran:
            self._steps.setdefault((step.phase, step.name), step)
        self._unsettled += ran
        if not self.keep_log:
            self._settle()
            self.dev.forget_launches()

    def _settle(self) -> None:
        self.dev.engine.settle()
        for step, launches in self._unsettled:
            step.add((), overall_statistics(map(LaunchResult, launches)))
            if (earlier := self._steps[step.phase, step.name]) is not step:
                earlier.merge(step)
        self._unsettled = []

    def note(self, name: str, operator: str, note: str) -> None:
        """List a step that launches nothing, and say why: "a view", "folded", "fused into conv1"."""
        name = self._prefix + name
        self._steps.setdefault((self.phase, name), StepResult(name, operator, self.phase, note=note))

    @contextmanager
    def scope(self, name: str, repeat: int = 1) -> Iterator[None]:
        """Steps and weights in the block are named "NAME.STEP". Its steps stand for `repeat` equal ones."""
        outer, self._prefix = self._prefix, f"{self._prefix}{name}."
        try:
            with self.dev.repeated(repeat):
                yield
        finally:
            self._prefix = outer

    def free(self, *tensors: Tensor) -> None:
        """These activations, with all their views, are dead. Weights and inputs are left alone."""
        self.activations.free(tensors)

    def keep_only(self, *tensors: Tensor | None) -> None:
        """Every activation is dead, except those that these are views of."""
        self.activations.keep_only(tensor for tensor in tensors if tensor is not None)

    @property
    def steps(self) -> list[StepResult]:
        self._settle()
        return list(self._steps.values())

    def result(self) -> ModelResult:
        return ModelResult(self.dev.result(), self.steps)


def _time_ns(ran: list[_Ran]) -> float:
    return sum(launch.time_ns for _, launches in ran for launch in launches)
