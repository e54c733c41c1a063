"""A mixture of experts: top-k routing, then a gated MLP for each expert on the tokens that chose it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from tapein import Chip, InputError, Tensor, as_dtype, cdiv, next_power_of_2
from tapein.estimates import available_chip

from ...arguments import check_tensors, whole_number
from .. import fused
from ..gemm.gemm import Int4Weights, multiply, resolve_step
from ..gemm.gemm_epilogue import Epilogue, output_tensor
from ..gemm.gemm_launch import KERNEL_TYPES, operand, sum_partials
from ..gemm.gemm_product import Finish, Operand, Product
from ..gemm.gemm_quantized import format_constants, quantized_like, quantized_product, with_strides
from ..gemm.gemm_tiles import TileConstraints, Tiles, rank_tiles
from ..gemm.quantize import Quantized
from ..pointwise.activations import check_activation
from .moe_kernels import moe_expert_kernel, moe_quantized_kernel
from .routing import Routing, route

Weights = Tensor | Int4Weights | Quantized
_FEW_ROWS = 16
"""So many rows cost little more than one, and spare a popular expert from reading its weights again."""
_GPU_ROWS, _GPU_COLS, _GPU_BLOCK_SCALED_COLS = 64, 64, 128
"""The tiles of the fused Triton kernel of serving engines, where nobody has tuned it for the layer's shape."""


class Glu(NamedTuple):
    """An expert's hidden value: activation(slope * gate) / slope * (up + offset), or with no gate, activation(up).

    `limit` bounds the gate from above, and `up` from both sides.
    """

    activation: str | None = "silu"
    limit: float | None = None
    slope: float = 1.0
    offset: float = 0.0


class Affine(NamedTuple):
    """What the sums of a stack of matrices are multiplied by, and what is then added. Each is [experts, n]."""

    scale: Tensor | None = None
    bias: Tensor | None = None


_PLAIN = (Affine(),) * 3


def moe(
    x: Tensor,
    router: Tensor,
    gate: Weights,
    up: Weights,
    down: Weights,
    *,
    top_k: int = 2,
    activation: str | None = "silu",
    renormalize: bool = True,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    assumed_choices: ArrayLike | None = None,
    name: str | None = None,
    precision: dict[str, Any] | None = None,
) -> Tensor:
    """A mixture of experts: each token goes through the `top_k` gated MLPs that the router favours.

    Expert e gives `(activation(x @ gate[e]) * (x @ up[e])) @ down[e]`, weighted by its probability.
    `Quantized` weights are the `.T` of [experts, n, k], and their inputs are quantised as in `gemm`.
    `Int4Weights` have the experts' matrices side by side, as in a gate of [dim, experts x hidden].

    Args:
        x: [tokens, dim].
        router: [dim, experts]. The probabilities are `softmax(x @ router)`.
        gate: [experts, dim, hidden].
        up: [experts, dim, hidden].
        down: [experts, hidden, dim].
        top_k: The experts for each token.
        activation: What to apply to the gate's result.
        renormalize: Scale the chosen probabilities so that they add up to 1, as Mixtral does.
        residual: A tensor like `x`, added to the result.
        out: A view to write the result into. By default a new tensor is made.
        assumed_choices: The routing to time when values are not computed: [tokens, top_k], or "even". By
            default it is seeded.
        name: The step's name in a precision plan and in the result.
        precision: This step's own dtypes by stage, such as `{"math": "fp8"}`. They outrank the plan.
    """
    weights = {"gate": gate, "up": up, "down": down}
    plain = {key: w for key, w in weights.items() if not isinstance(w, Int4Weights | Quantized)}
    check_tensors("moe", {"x": x, "router": router, **plain}, {"residual": residual, "out": out})
    top_k = whole_number("moe", "top_k", top_k)
    step = resolve_step("moe", x, out, name, precision)
    logits = router_logits(x, router, step)
    routing = route(logits, top_k, renormalize, assumed_choices)
    out = run_experts(x, routing, gate, up, down, step, Glu(activation), residual, out, name)
    for tensor in (logits, *routing[:4]):
        x.device.free(tensor)
    return out


def router_logits(x: Tensor, router: Tensor, step: Any) -> Tensor:
    """`step` has the dtypes of `moe`."""
    if x.ndim != 2 or router.ndim != 2 or router.shape[0] != x.shape[1] or not x.size:
        raise InputError(
            f"moe needs x[tokens, dim] and router[dim, experts], not {x.shape} and {router.shape}."
        )
    if not as_dtype(step.math).is_float:
        raise InputError(f"moe computes in floats, not in {step.math}. Set another math dtype.")
    logits = x.device.empty((len(x), router.shape[1]), "f32", "logits")
    multiply(x, router, Epilogue(logits), step, TileConstraints(split_k=None), is_minor=True)
    return logits


def run_experts(
    x: Tensor,
    routing: Routing,
    gate: Weights | None,
    up: Weights,
    down: Weights,
    step: Any,
    glu: Glu,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    name: str | None = None,
    affines: tuple[Affine, ...] = _PLAIN,
) -> Tensor:
    """The second half of `moe`, for the experts that `routing` has queues for. `affines` are of gate, up and down."""
    check_activation(glu.activation)
    dev, (top_k, tokens), experts, dim = x.device, routing.choices.shape, routing.counts.size, x.shape[1]
    shapes = [_stack_shape(w, experts) for w in (up if gate is None else gate, up, down)]
    width = shapes[1][-1]
    if gate is not None and _encoding(gate) != _encoding(up):
        raise InputError(
            "moe: gate and up must be stored alike: in one format, with one group_size, kind of scales and input_scale."
        )
    if any(isinstance(w, Quantized) and not w.is_transposed for w in (gate, up, down)):
        raise InputError("moe: quantised weights are [experts, n, k], as in linear layers. Pass their .T.")
    if not width or shapes != [(experts, dim, width)] * 2 + [(experts, width, dim)]:
        raise InputError(
            f"moe needs gate and up of shape [{experts}, {dim}, hidden] and down of shape [{experts}, hidden, {dim}], "
            f"not {shapes[0]}, {shapes[1]} and {shapes[2]}."
        )
    out = output_tensor("moe", out, x, x.shape, step.output, name or "y")
    epilogue = Epilogue(out, residual=residual).checked("moe")
    hidden = dev.empty((top_k * tokens, width), hidden_dtype(step), "hidden")
    results = dev.empty((top_k * tokens, dim), results_dtype(dev.chip, step), "results")
    if experts < routing.all_experts and isinstance(down, Quantized):
        hidden.zero_()  # the rows of other chips' pairs are quantised too
    _multiply_by_expert(x, up, gate, (affines[1], affines[0]), hidden, routing, step, glu)
    _multiply_by_expert(hidden, down, None, (affines[2],), results, routing, step, None)
    if experts == routing.all_experts:
        sum_partials(results.reshape(top_k, 1, tokens, dim), epilogue.viewed(lambda tensor: tensor[None]))
    else:
        _sum_own_results(results.reshape(top_k, tokens, dim), routing, residual, out)
    dev.free(hidden)
    dev.free(results)
    return out


def _sum_own_results(results: Tensor, routing: Routing, residual: Tensor | None, out: Tensor) -> None:
    """The pairs of other chips' experts have no results here."""
    total: fused.Value = 0.0 if residual is None else fused.load(residual)
    for rank in range(len(results)):
        expert, part = fused.load(routing.choices[rank, :, None]), results[rank]
        is_own = (expert >= routing.experts.start) & (expert < routing.experts.stop)
        total = fused.element(part, [fused.index(out.shape, axis) for axis in (0, 1)], is_own) + total
    fused.run((out, total))


def _encoding(w: Weights) -> tuple[Any, ...]:
    if isinstance(w, Quantized):
        return w.format, w.scale_dtype, w.rows_per_scale, w.input_scale
    return (w.group_size,) if isinstance(w, Int4Weights) else ()


def _stack_shape(w: Weights, experts: int) -> tuple[int, ...]:
    if isinstance(w, Int4Weights) and not w.shape[1] % experts:
        return experts, w.k, w.shape[1] // experts
    return w.shape


def _stack_argument(w: Tensor | Int4Weights, experts: int) -> tuple[Any, ...]:
    """Each tensor, and its strides along experts, rows and columns."""
    if isinstance(w, Tensor):
        return w, w.strides
    packed, scales = (x.reshape(len(x), experts, -1).permute(1, 0, 2) for x in (w.packed, w.scales))
    return packed, packed.strides, scales, scales.strides


def hidden_dtype(step: Any) -> str:
    """That of the input, except that products of 8-bit values would overflow 8 bits."""
    return str(step.input if as_dtype(step.input).itemsize > 1 else step.output)


def results_dtype(chip: Chip, step: Any) -> str:
    """Of each expert's weighted result. A GPU's libraries round it before they add them up."""
    return hidden_dtype(step) if chip.has_warps else str(step.accumulator)


def _multiply_by_expert(
    x: Tensor,
    w: Weights,
    gate: Weights | None,
    affines: tuple[Affine, ...],
    out: Tensor,
    routing: Routing,
    step: Any,
    glu: Glu | None,
) -> None:
    """With a `glu` it makes the hidden values, and without one the weighted results."""
    (experts, k, n), (top_k, tokens) = _stack_shape(w, routing.counts.size), routing.choices.shape
    dev, pairs, c = x.device, top_k * tokens, Operand(out.itemsize, out.strides)
    # Tiles cannot depend on the routing, which the host does not know. They suit a random one.
    own_pairs = math.ceil(pairs * experts / routing.all_experts)
    busy = min(math.ceil(experts * (1 - (1 - top_k / routing.all_experts) ** tokens)), own_pairs)
    typical = min(max(math.ceil(own_pairs / busy + math.sqrt(own_pairs / busy - 1)), _FEW_ROWS), tokens)
    finish = Finish(1, 0, out.itemsize % 4, sliced=False) if gate is None else Finish(5, 2, 8, sliced=False)
    matrices, scratch = 1 if gate is None else 2, []
    routed = affines, None if glu else routing.shares, out, routing.queues, routing.counts
    sizes = tokens, experts, n, k, glu
    if isinstance(w, Quantized):
        rows = quantized_like(x, w)
        product = replace(quantized_product(rows, w, c, typical, busy, finish), taps=matrices, trims=False)
        operands = (with_strides(v) if isinstance(v, Quantized) else None for v in (rows, w, gate))
        kernel, scratch = moe_quantized_kernel, rows.tensors
        arguments: tuple[Any, ...] = *operands, *routed, *sizes, *format_constants(w)
    else:
        stacks = [
            _stack_argument(v, experts) if isinstance(v, Tensor | Int4Weights) else None for v in (w, gate)
        ]
        right, group_size = operand(_stack_argument(w, experts)[0], step.math), None
        if isinstance(w, Int4Weights):
            temporary_bytes, group_size = 1 + 2 * KERNEL_TYPES[step.math].itemsize, w.group_size
            right = right._replace(vector_ops=3, temporary_bytes=temporary_bytes, packing=2)
        product = Product(
            typical,
            n,
            max(k, right.packing),
            operand(x, step.math),
            right,
            c,
            step.math,
            step.accumulator,
            busy,
        )
        product, kernel = replace(product, finish=finish, b_count=matrices), moe_expert_kernel
        types = KERNEL_TYPES[step.math], KERNEL_TYPES[step.accumulator]
        arguments = x, *stacks, *routed, x.strides, *sizes, group_size, *types

    def launch(tiles: Tiles) -> None:
        used = min(experts, pairs)
        most_row_tiles = min(used + (pairs - used) // tiles.block_m, experts * cdiv(tokens, tiles.block_m))
        kernel[(most_row_tiles * cdiv(n, tiles.block_n),)](
            *arguments, next_power_of_2(experts), *tiles[:3], num_stages=tiles.num_stages
        )

    dev.choose(_tilings(available_chip(dev), product, tokens > routing.all_experts), launch)
    for tensor in scratch:
        dev.free(tensor)


def _tilings(chip: Chip, product: Product, has_many_tokens: bool) -> Iterator[Tiles]:
    """With few tokens the weights' bytes set the time, so a GPU too takes the best tiles by estimate."""
    if chip.has_warps and has_many_tokens:
        cols = _GPU_BLOCK_SCALED_COLS if product.least_k > 2 else _GPU_COLS // product.b_count
        yield from rank_tiles(chip, product, TileConstraints(_GPU_ROWS, cols))
    yield from rank_tiles(chip, product)
