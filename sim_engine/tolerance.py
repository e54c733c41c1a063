"""How far a correct result may be from its golden array."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .dtypes import BF16, DTYPES, F32, F64, DType
from .program import TracedKernel
from .rounding import Array
from .tensors import Buffer

# tf32 drops bits without rounding, so its errors do not cancel: they are those of 8 rounded bits.
_EPSILONS = {name: dtype.epsilon for name, dtype in DTYPES.items()} | {"tf32": 2.0**-8}
# fp8's own epsilon would hide a dropped K tile, and a kernel that only widens fp8 values loses nothing by them.
_WIDENED_FP8 = "widened fp8"
_EPSILONS[_WIDENED_FP8] = BF16.epsilon
_SHORTEST_ROW = 16
# Scores are masked with -1e4 or less: a constant that lies far below all true values.
_HIGHEST_FILL, _FILL_GAP = -9e3, 30


@dataclass(frozen=True, slots=True)
class Lineage:
    """What a tensor's values have been through."""

    narrowest: str | None = None  # of the declared float types
    sum_length: int = 0  # additions on the longest path from an input

    def joined(self, *others: "Lineage") -> "Lineage":
        both = (self, *others)
        return Lineage(narrowest(x.narrowest for x in both), max(x.sum_length for x in both))


def narrowest(names: Iterable[str | None]) -> str | None:
    floats = {name for name in names if name and _EPSILONS[name]}
    return max(floats, key=_EPSILONS.__getitem__, default=None)


def _is_fp8(dtype: DType) -> bool:
    return dtype.is_float and dtype.itemsize == 1


def trace_lineage(kernel: TracedKernel, known: dict[Buffer, Lineage]) -> None:
    """Bring `known` up to date with a launch. A cast inside a kernel declares nothing, so it is ignored."""
    for group in kernel.groups:
        epsilons: list[tuple[float, str]] = []
        lengths: list[int] = []
        stored: dict[Buffer, Lineage] = {}
        rounds_to_fp8 = any(op.name == "cast" and _is_fp8(op.dtype) for op in group.ops)
        for op in group.ops:
            sources = op.sources
            coarsest = max((epsilons[source] for source in sources), default=(0.0, ""))
            length = max((lengths[source] for source in sources), default=0)
            if op.name == "dot":
                length += op.operands[0].shape[-1]
                coarsest = max(coarsest, (_EPSILONS["tf32"], "tf32")) if op.attrs.get("tf32") else coarsest
            elif op.name in ("sum", "cumsum", "prod", "cumprod"):
                length += op.operands[0].shape[op.attrs["axis"]]
            elif op.name in ("add", "sub", "fma"):
                length += 1
            elif op.access and not op.is_sync:
                buffer = op.access.tensor.buffer
                past = stored.get(buffer) or known.get(buffer, Lineage())
                only_widened = op.name == "load" and _is_fp8(op.dtype) and not rounds_to_fp8
                name = _WIDENED_FP8 if only_widened else op.dtype.name
                coarsest = max(coarsest, (_EPSILONS[name], name))
                if op.name != "store":
                    coarsest = max(coarsest, (_EPSILONS[past.narrowest or "bool"], past.narrowest or ""))
                    length = max(length, past.sum_length, kernel.program_count * (op.name == "atomic"))
                if op.writes_memory:
                    stored[buffer] = past.joined(Lineage(coarsest[1], length))
            epsilons.append(coarsest)
            lengths.append(length)
        known.update(stored)


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An element passes if |actual - golden| <= atol + rtol * |golden|."""

    rtol: float
    atol: float | Array  # an array gives each row its own
    basis: str


def derive_tolerance(
    golden: Array, dtype: DType, lineage: Lineage, rtol: float | None = None, atol: float | None = None
) -> Tolerance:
    """The default for a result of `dtype`, with `rtol` or `atol` in its place where given."""
    if rtol is not None and atol is not None:
        return Tolerance(rtol, atol, "as given")
    if not dtype.is_float:
        return Tolerance(rtol or 0.0, atol or 0.0, "integers are exact")
    name = narrowest((dtype.name, lineage.narrowest)) or dtype.name
    # Rounding errors in a sum grow as the root of its length. The constant covers exp and its kin.
    summing = (F64 if name == "f64" else F32).epsilon * (32 + 2 * math.sqrt(lineage.sum_length))
    narrow = _EPSILONS[name] if name not in ("f32", "f64") else 0.0
    subnormal_step = 2.0 ** (dtype.min_exponent - dtype.mantissa_bits)
    if atol is None:
        scale = _typical_size(golden, summed=lineage.sum_length > 1)
        default_atol = (1.5 * narrow + summing) * scale + subnormal_step
    basis = name + (f", sums of {lineage.sum_length}" if lineage.sum_length > 1 else "")
    return Tolerance(
        2 * narrow + summing if rtol is None else rtol, default_atol if atol is None else atol, basis
    )


def _drop_fill(sizes: Array, golden: Array) -> None:
    """A mask's fill, such as -1e9, says no more about the other elements than -inf does."""
    top = float(sizes.max())
    if -top <= _HIGHEST_FILL:
        is_fill = golden <= np.float64(-0.99 * top)
        if 0 < sizes.max(where=~is_fill, initial=0) < top / _FILL_GAP:
            sizes[is_fill] = 0


def _typical_size(golden: Array, summed: bool) -> float | Array:
    """The size of the terms behind an element that happens to be near zero: that of its neighbours."""
    if not golden.size:
        return 0.0
    sizes = np.abs(np.atleast_1d(golden), dtype=np.float64)
    sizes[~np.isfinite(sizes)] = 0
    _drop_fill(sizes, np.atleast_1d(golden))
    if not summed:
        sample = sizes.reshape(-1)[:: 1 + 2 * (sizes.size >> 17)]
        return float(np.median(sample[sample > 0])) if sample.any() else 0.0
    top = float(sizes.max()) or 1.0
    sizes /= top
    sizes *= sizes
    if golden.ndim < 2 or golden.shape[-1] < _SHORTEST_ROW:
        return top * math.sqrt(sizes.mean())
    rows = top * np.sqrt(sizes.mean(axis=-1, keepdims=True))
    return np.maximum(rows, np.median(rows))
