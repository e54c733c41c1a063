"""The `gemm` bench."""

from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BeforeValidator

import tapein
from tapein import Device, DTypeName, Size, Tensor, cdiv

from ..network import matrices
from ..network.narrow_weights import dequantized, quantized_values, random_quantized, random_sparse, unpruned
from ..ops.gemm.gemm import WIDENED, Int4Weights
from ..ops.gemm.gemm import gemm as launch
from ..ops.gemm.gemm_sparse import SparseWeights
from ..ops.gemm.quantize import FORMATS, Quantized, format_name
from .planned import expect_sums
from .products import epilogue_golden, latest_step, multiplied, rounded


def _operand_name(spelling: str) -> str:
    if str(spelling).lower() in FORMATS.keys() - {"fp8"}:
        raise ValueError(f"that is a format, not a dtype. Use quantize={spelling}")
    return spelling


OperandName = Annotated[DTypeName, BeforeValidator(_operand_name)]
WeightName = Annotated[str, AfterValidator(matrices.weight_dtype)]
"""A dtype, or i4 for 4-bit weights."""
FormatName = Annotated[str, AfterValidator(format_name)]
_SUM_ERROR = 2.0**-21
"""What an f32 sum may lose for each of its terms, which are at most 1."""


@tapein.bench
def gemm(
    dev: Device,
    m: Size = 512,
    n: Size = 14336,
    k: Size = 4096,
    dtype: OperandName | None = None,
    block_m: Size | None = None,
    block_n: Size | None = None,
    block_k: Size | None = None,
    num_stages: Size | None = None,
    split_k: Size | None = None,
    batch: Size | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: bool = False,
    activation: str | None = None,
    residual: bool = False,
    weight_dtype: WeightName | None = None,
    group_size: Size | None = None,
    out_dtype: DTypeName | None = None,
    quantize: FormatName | None = None,
    sparse: bool = False,
) -> None:
    """c[m, n] = a[m, k] @ b[k, n]; by default the up projection of a Llama 3 8B layer, in bf16.

    `transpose_b` stores b as [n, k], as a linear layer does. With `batch`, a and b are stacks of matrices,
    except that 4-bit weights are shared. Those have a scale for every `group_size` (128) rows.

    `quantize` (fp8, fp8_block, mxfp8, mxfp4, nvfp4, fp4 or int4) stores b as [n, k] in that format, and times a
    launch that quantises a as well. `sparse` prunes b to 2 in 4. A batch shares such weights too.
    """
    kinds = {"quantize": quantize, "sparse": sparse, "weight_dtype": weight_dtype}
    if len(chosen := [key for key, x in kinds.items() if x]) > 1:
        raise tapein.InputError(f"gemm: {' and '.join(chosen)} each say how b is stored. Give one of them.")
    dtype = dev.precision.input_dtype("gemm", dtype, "bf16")
    stack = (batch,) if batch else ()
    a = _matrix(dev, (*stack, m, k), dtype, transpose_a, "a")
    b: Tensor | Int4Weights | Quantized | SparseWeights
    if quantize:
        b = random_quantized(dev, n, k, quantize).T
    elif sparse:
        b = random_sparse(dev, _matrix(dev, (2 * cdiv(k, 4), n), dtype, transpose_b, "b"), k)
    elif weight_dtype == "i4":
        b = _int4_weights(dev, k, n, group_size or 128, transpose_b, dtype)
    else:
        b = _matrix(dev, (*stack, k, n), weight_dtype or dtype, transpose_b, "b")
    added_dtype = WIDENED.get(dtype, dtype)
    row = dev.random(n, added_dtype, name="bias") if bias else None
    skip = dev.random((*stack, m, n), added_dtype, name="residual") if residual else None
    # Integer weights stand for fractions when the activations are floats.
    scale = dev.random(n, "f32", 0.004, 0.008, "scale") if weight_dtype == "i8" != dtype else None
    c = launch(
        a,
        b,
        scale=scale,
        bias=row,
        activation=activation,
        residual=skip,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        num_stages=num_stages,
        split_k=split_k,
        precision={"output": out_dtype},
    )

    def golden() -> np.ndarray:
        if isinstance(b, Quantized):
            total = quantized_values(a.numpy(), b.format, b.input_scale) @ dequantized(b).T
        elif isinstance(b, SparseWeights):
            total = multiplied(dev, a) @ unpruned(multiplied(dev, b.kept), b)
        else:
            right = int4_values(b, latest_step(dev).math) if isinstance(b, Int4Weights) else b
            total = multiplied(dev, a) @ multiplied(dev, right)
        return epilogue_golden(total if scale is None else total * scale.numpy(), row, activation, skip, c)

    if quantize and tapein.as_dtype(c.dtype).is_float:
        # The golden quantises exactly as the kernel does. The default tolerance would excuse those roundings again.
        element = tapein.as_dtype(c.dtype)
        least_step = element.epsilon * 2.0**element.min_exponent
        dev.expect(c, golden, rtol=element.epsilon, atol=least_step + _SUM_ERROR * k)
    else:
        expect_sums(dev, c, golden)


def int4_values(weights: Int4Weights, math_dtype: str) -> np.ndarray:
    high, low = np.divmod(weights.packed.numpy(), 16)
    levels = np.stack([low, high], axis=1).reshape(-1, weights.shape[1])[: weights.k].astype(np.float32) - 8
    values: np.ndarray = (
        levels * rounded(weights.scales.numpy(), math_dtype)[np.arange(weights.k) // weights.group_size]
    )
    return values


def _matrix(dev: Device, shape: tuple[int, ...], dtype: str, transposed: bool, name: str) -> Tensor:
    if transposed:
        return dev.random((*shape[:-2], shape[-1], shape[-2]), dtype, name=name).transpose()
    return dev.random(shape, dtype, name=name)


def _int4_weights(dev: Device, k: int, n: int, group_size: int, transposed: bool, dtype: str) -> Int4Weights:
    packed = _matrix(dev, (cdiv(k, 2), n), "u8", transposed, "b")
    scales = dev.random((cdiv(k, group_size), n), dtype, 1 / 16, 1 / 8, "scales")
    return Int4Weights(packed, scales, group_size, k)
