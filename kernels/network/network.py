"""The object that a model calls operators on. It names steps, places activations and keeps the figures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import ArrayLike

import tapein
from tapein import Device, LaunchResult, Placement, Tensor
from tapein.reports.steps import ModelResult, StepResult

from .activations import Activations, home_of

_FUSIBLE = ("scale", "bias", "gate", "activation", "residual")


class Network:
    """Without `keep_log`, each step's ops are dropped once analysed, so that memory stays flat."""

    def __init__(self, dev: Device, keep_log: bool = True) -> None:
        self.dev, self.keep_log = dev, keep_log
        self.phase = ""  # steps are listed apart for each, such as "prefill" and "decode"
        self.activations = Activations(dev)
        self._steps: dict[tuple[str, str], StepResult] = {}
        self._prefix = ""
        dev.reuse_launches()

    def weight(
        self,
        name: str,
        shape: Sequence[int],
        dtype: object,
        values: Callable[[], ArrayLike] | None = None,
        on: Placement | None = None,
    ) -> Tensor:
        """A tensor in HBM that is never freed. `values` is called only to verify; without it they are seeded."""
        name, on = self._prefix + name, on or tapein.hbm()
        if values is None or not self.dev.verify_data:
            return self.dev.random(shape, dtype, name=name, on=on)
        tensor = self.dev.empty(shape, dtype, name, on)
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
        if self.keep_log:
            launches = [LaunchResult(launch) for launch in dev.engine.op_log.launches[first:]]
        else:
            launches = dev.forget_launches()
        step.add((x.name for x in launches), (x.statistics for x in launches))
        if (earlier := self._steps.setdefault((step.phase, step.name), step)) is not step:
            earlier.merge(step)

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
        return list(self._steps.values())

    def result(self) -> ModelResult:
        return ModelResult(self.dev.result(), self.steps)
