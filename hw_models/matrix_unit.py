"""Cycles of a dot on systolic arrays.

A product is cut into folds, each as large as the array. A fold streams its third dimension through
the array, and pays to fill and drain it.
"""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator

from sim_engine.base.dtypes import DTYPES
from sim_engine.base.formats import NARROW_BITS, SPARSE
from sim_engine.base.rounding import Array
from sim_engine.base.units import plural
from sim_engine.ir.dots import depth_of, format_of
from sim_engine.ir.program import Op, Operand

from .keys import Amount, Count, Rate, Section, Word, key
from .part import UM2_PER_MM2, Part, Prices

if TYPE_CHECKING:
    from .chip import Chip

_STATIONARY = {"is": 0, "ws": 1}
_MIN_RATE = 1e-6


def _zero_or_a_rate(value: float) -> float:
    if 0 < value < _MIN_RATE:
        raise ValueError(f"should be 0, or at least {_MIN_RATE:g}")
    return value


FormatRate = Annotated[Amount, AfterValidator(_zero_or_a_rate)]


class MatrixKeys(Section):
    """The matrix unit of each PE: `count` systolic arrays that share the folds of a dot."""

    rows: Count = key(64, "rows of one array", le=1 << 16)
    cols: Count = key(64, "columns of one array", le=1 << 16)
    count: Count = key(1, "arrays in the unit", le=1024)
    dataflow: Annotated[Literal["os", "ws", "is"], Word] = key(
        "os", "what stays in the array: os (output), ws (weight) or is (input)"
    )
    overlap_folds: bool = key(True, "whether a fold fills while the one before it drains")
    sustained: Rate = key(1.0, "share of the clock that the unit holds under load", le=1)
    skips_padding: bool = key(True, "whether masked rows and columns of a dot are free")
    vector_share: Amount = key(0, "share of the vector unit's work during which this unit stalls", le=1)
    asynchronous: bool = key(
        True, "whether it works by itself from the TCM; if not, all vector work stalls it"
    )
    operand_bytes_per_cycle: Rate = key(
        256, "if it is not asynchronous, speed of fetching operands, while it stalls"
    )
    rate_8bit: Rate = key(2.0, "products per cell per cycle on 8-bit inputs; 16-bit inputs make 1")
    rate_32bit: Rate = key(0.25, "the same on 32-bit inputs")
    most_32bit_products: Amount = key(
        0, "of a PE in a cycle, if those share issue slots with their loads; 0 for no cap"
    )
    rate_64bit: Rate = key(0.0625, "the same on 64-bit inputs")
    tf32: bool = key(False, "whether f32 dots read only 10 mantissa bits, unless a kernel asks for ieee")
    rate_tf32: Rate = key(0.5, "products per cell per cycle in tf32")
    rate_fp8: FormatRate | None = key(
        None, "the same in fp8, if it is not rate_8bit; 0 if the unit lacks the format", examples=[0]
    )
    rate_int4: FormatRate = key(0, "the same in int4; 0 if the unit lacks the format, which is then widened")
    rate_fp4: FormatRate = key(0, "the same in fp4 (e2m1) without scales")
    rate_mxfp8: FormatRate = key(0, "the same in mxfp8: fp8, with a power of two for every 32 values")
    rate_mxfp4: FormatRate = key(0, "the same in mxfp4: fp4, with a power of two for every 32 values")
    rate_nvfp4: FormatRate = key(0, "the same in nvfp4: fp4, with an e4m3 scale for every 16 values")
    sparse_2_4: bool = key(False, "whether 8-bit and 16-bit weights pruned to 2 in 4 run at twice the rate")

    @property
    def stall_share(self) -> float:
        return self.vector_share if self.asynchronous else 1.0

    def fetch_cycles(self, nbytes: Any) -> Any:
        """Of a dot's operands."""
        return 0 if self.asynchronous else _ceil(nbytes, self.operand_bytes_per_cycle)

    def native_rate(self, format: str) -> float:
        """Products of a cell in a cycle, or 0. `format` is a dtype, "tf32", or as `dots.format_of` gives it."""
        if format.endswith(SPARSE):
            dense = format.removesuffix(SPARSE)
            return 2 * self.native_rate(dense) if self.sparse_2_4 and DTYPES[dense].itemsize <= 2 else 0.0
        if format == "tf32" or format in NARROW_BITS:
            return float(getattr(self, f"rate_{format}"))
        dtype = DTYPES[format]
        if dtype.is_float and dtype.itemsize == 1 and self.rate_fp8 is not None:
            return self.rate_fp8
        return {1: self.rate_8bit, 2: 1.0, 4: self.rate_32bit, 8: self.rate_64bit}[dtype.itemsize]

    def rate(self, format: str) -> float:
        """The same, as far as it can be issued, or else the rate of the format that it is widened to."""
        if format == "f32" and self.most_32bit_products:
            return min(self.rate_32bit, self.most_32bit_products / (self.count * self.rows * self.cols))
        if rate := self.native_rate(format):
            return rate
        if format.endswith(SPARSE):
            return self.rate(format.removesuffix(SPARSE))
        return self.rate_8bit if format == "int4" else 1.0


class MatrixEnergyKeys(Section):
    product_8bit_pj: Amount = key(0.1, "one multiply-add of the matrix unit on 8-bit inputs")
    product_4bit_pj: Amount = key(0.04, "the same on 4-bit inputs")
    product_16bit_pj: Amount = key(0.72, "the same on 16-bit inputs, or in tf32")
    product_32bit_pj: Amount = key(1.69, "the same on 32-bit inputs")
    product_64bit_pj: Amount = key(6.8, "the same on 64-bit inputs")


class MatrixAreaKeys(Section):
    matrix_cell_um2: Amount = key(670, "one cell of a matrix unit's array")


class MatrixUnit(Part):
    name, label, Keys = "matrix", "matrix unit", MatrixKeys

    def __init__(self, chip: "Chip") -> None:
        super().__init__(chip)
        self.cycle_ps = chip.cycle_ps / chip.matrix.sustained

    def facts(self) -> list[str]:
        spec = self.spec
        stationary = {"os": "output", "ws": "weight", "is": "input"}[spec.dataflow]
        arrays = f"{plural(spec.count, 'array')} of {spec.rows} x {spec.cols}, {stationary} stationary"
        narrow = [name for name in NARROW_BITS if spec.native_rate(name)] + (
            ["2:4 sparsity"] if spec.sparse_2_4 else []
        )
        return [arrays, "with " + ", ".join(narrow)] if narrow else [arrays]

    def area_mm2(self) -> dict[str, float]:
        spec, area = self.spec, self.chip.area
        cells = self.chip.pe.count * spec.count * spec.rows * spec.cols
        return {"matrix": cells * area.matrix_cell_um2 / UM2_PER_MM2 * area.process_scale}

    def prices_pj(self) -> Prices:
        energy = self.chip.energy
        return {
            ("matrix", f"products_{bits}bit"): getattr(energy, f"product_{bits}bit_pj") * energy.process_scale
            for bits in (4, 8, 16, 32, 64)
        }

    def improvements(self) -> dict[str, dict[str, float]]:
        return {"matrix unit": self.doubled("count")}

    def cycles(self, ops: list[Op], index: int, previous: int | None) -> Array:
        """A column of the cycles of the dot `ops[index]`. `previous` is the dot that ran before it."""
        op = ops[index]
        rate = self.spec.rate("tf32" if op.attrs.get("tf32") else format_of(op))
        if split := op.attrs.get("split"):
            part, _, products = split.partition("x")
            rate = self.spec.rate(part) / int(products)
        accumulates = len(op.operands) > 2 and op.operands[2].source == previous
        continues = previous is not None and self._shares_stationary(ops[previous], op, accumulates)
        m, n, k = op.extents
        if not self.spec.skips_padding:
            m, n, k = (np.array([size]) for size in (*op.shape[-2:], depth_of(op)))
        fetch = self.spec.fetch_cycles(sum(math.prod(x.shape) * x.dtype.itemsize for x in op.operands[:2]))
        return self.product_cycles(m, n, k, rate, math.prod(op.shape[:-2]), continues, accumulates) + int(
            fetch
        )

    def product_cycles(
        self,
        m: Any,
        n: Any,
        k: Any,
        rate: float = 1,
        batch: int = 1,
        continues: bool = False,
        follows: bool = False,
    ) -> Any:
        """Cycles of (m x k) times (k x n), for ints or columns. A cell makes `rate` products in a cycle.

        The dot `continues` the folds of the one before, or at least `follows` it with no gap.
        """
        rows, cols = self.spec.rows, self.spec.cols
        if self.spec.dataflow == "os":
            folds, stream, fill = _ceil(m, rows) * _ceil(n, cols), _ceil(k, rate), rows + cols - 2
        else:
            across, streamed = (n, m) if self.spec.dataflow == "ws" else (m, n)
            folds = _ceil(k, rows * max(rate, 1)) * _ceil(across, cols)
            stream, fill = _ceil(streamed, min(rate, 1)), 2 * rows + cols - 2
        rounds = _ceil(folds * batch, self.spec.count)
        if continues:
            cycles = rounds * stream
        elif not self.spec.overlap_folds:
            cycles = rounds * (stream + fill)
        else:
            # The next fold's stationary operand shifts in a row a cycle, and a short stream waits for it.
            period = stream if self.spec.dataflow == "os" else np.maximum(stream, rows)
            cycles = rounds * period if follows else (rounds - 1) * period + stream + fill
        return cycles * (folds * stream > 0)

    def _shares_stationary(self, before: Op, op: Op, accumulates: bool) -> bool:
        if self.spec.dataflow == "os":
            return accumulates
        side = _STATIONARY[self.spec.dataflow]
        return _same_value(before.operands[side], op.operands[side])


def _same_value(one: Operand, other: Operand) -> bool:
    return one.source == other.source >= 0 and one.views == other.views


def _ceil(amount: Any, step: float) -> Any:
    return -(-amount // int(step)) if step == int(step) else np.ceil(amount / step).astype(np.int64)
