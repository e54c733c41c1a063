"""`--quantize int8`: each product with a parameter runs in int8, as under dynamic quantisation.

Weights have a scale for each output channel. Each token or image gets its own as it arrives, so nothing is calibrated.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tapein import InputError, Tensor
from tapein.interop.torch import storage

from ..network.int8 import LARGEST_CODE
from ..ops import fused
from ..ops.conv.conv_nd import Geometry, is_depthwise
from ..ops.gemm.gemm_epilogue import Epilogue
from ..ops.quantized import quantized, quantized_conv, quantized_matmul
from .building import named_tensors
from .initializers import EagerMode

aten = torch.ops.aten
_MIN_PEAK = 1e-30  # for a row of zeros


def _codes(x: Any) -> tuple[Any, Any]:
    """In f32, with the scale of each slice along the first axis."""
    scale = x.float().abs().amax(list(range(1, x.dim())), keepdim=True).clamp_min(_MIN_PEAK) / LARGEST_CODE
    return (x.float() / scale).round(), scale


def _on_chip(
    out: Tensor, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, geometry: Geometry | None
) -> None:
    dev, (rows, channels, *pixels) = x.device, x.shape
    codes = dev.empty((rows, *pixels, channels), "i8", "codes").permute(0, x.ndim - 1, *range(1, x.ndim - 1))
    steps, value = dev.empty((rows, *[1] * (x.ndim - 1)), "f32", "scales"), fused.load(x).to("f32")
    step = (
        fused.call("fmax", fused.reduce("peak", fused.call("abs", value), range(1, x.ndim)), _MIN_PEAK)
        / LARGEST_CODE
    )
    fused.run((codes, quantized(value, step, None, "i8")), (steps, step))
    by_channel = (-1, *[1] * len(pixels))
    bias = bias.reshape(by_channel) if bias is not None and geometry else bias
    epilogue = Epilogue(out, scale.reshape(by_channel), bias, left_scale=steps)
    if geometry:
        quantized_conv(codes, weight, geometry, epilogue)
    else:
        quantized_matmul(codes, weight.T, epilogue)


class Int8Products(EagerMode):
    """On the CPU the same arithmetic is spelled in torch's own ops, and is the reference."""

    def __init__(self) -> None:
        super().__init__()
        self._parameters: set[int] = set()
        self._weights: dict[
            tuple[Any, ...], tuple[Any, Any]
        ] = {}  # on the chip, made in the step that warms up
        self._count = 0

    @contextlib.contextmanager
    def applied(self, module: Any) -> Iterator[None]:
        """Attention's fused forward pass would hide its products."""
        self._parameters = {x.untyped_storage()._cdata for x in module.parameters()}
        was_enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with self:
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_enabled)
        if not self._count:
            raise InputError("it has no linear layer or convolution, so --quantize has nothing to do.")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = None
        if op in (aten.mm.default, aten.addmm.default) and not kwargs and args[-1].dim() == 2:
            found = self._product(op, args, args[-2], args[-1].T, args[0] if len(args) > 2 else None)
        elif op is aten.convolution.default and not args[6] and not is_depthwise(args[1].shape, args[8]):
            stride, padding, dilation = ([*each] * ((args[0].dim() - 2) // len(each)) for each in args[3:6])
            found = self._product(
                op, args, args[0], args[1], args[2], Geometry(stride, padding, dilation, args[8])
            )
        return op(*args, **kwargs or {}) if found is None else found

    def _product(
        self, op: Any, args: Any, x: Any, weight: Any, bias: Any, geometry: Geometry | None = None
    ) -> Any:
        """`weight` has its outputs first. None if it is no parameter."""
        key = weight.untyped_storage()._cdata, weight.storage_offset(), weight.shape, weight.stride()
        if (
            key[0] not in self._parameters
            or x.dtype != weight.dtype
            or not (x.is_floating_point() and x.numel())
        ):
            return None
        self._count += 1
        if x.is_cpu:
            left, right = (codes * scale for codes, scale in map(_codes, (x, weight)))
            wide = None if bias is None else bias.float()
            found = (
                op(left, right, wide, *args[3:])
                if geometry
                else left @ right.T + (0 if wide is None else wide)
            )
            return found.to(x.dtype)
        if key not in self._weights:
            codes, scale = _codes(weight)
            self._weights[key] = (
                codes.to(torch.int8).movedim(1, -1).contiguous().movedim(-1, 1),
                scale.flatten(),
            )
        shape = op(*(y.to("meta") if torch.is_tensor(y) else y for y in args)).shape
        is_last = x.dim() > 2 and x.stride(1) == 1 and not x.is_contiguous()
        out = x.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1) if is_last else x.new_empty(shape)
        values, session = (out, x, *self._weights[key], bias), storage.session_with(x)
        views: list[Any] = [None if y is None else storage.device_tensor(y) for y in values]
        with session.named(f"{op.name()} (int8)"):
            session.perform(session.operator, lambda: _on_chip(*views, geometry), values)  # type: ignore[call-arg]
        return out


@contextlib.contextmanager
def recorded(module: Any) -> Iterator[dict[str, np.ndarray]]:
    """The first output of the module, and of each part of it that has a matrix or filters, in the order of the run."""
    found: dict[str, np.ndarray] = {}

    def hook_of(name: str) -> Any:
        def record(part: Any, inputs: Any, outputs: Any) -> None:
            for x in [x for x in named_tensors(outputs, "").values() if x.is_floating_point()][:1]:
                found[name or "(output)"] = np.array(x.detach().cpu().float().numpy())

        return record

    hooks = [
        part.register_forward_hook(hook_of(name))
        for name, part in module.named_modules()
        if not name or any(x.dim() > 1 for x in part.parameters(recurse=False))
    ]
    try:
        yield found
    finally:
        for hook in hooks:
            hook.remove()
