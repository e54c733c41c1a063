"""The kernel library. Each operator is a plain function on device tensors; see docs/kernels.md."""

from .attention import attention
from .collectives import across_chips, allgather, allreduce, alltoall, reduce_scatter
from .conv import conv2d, grouped_pointwise_conv2d
from .cross_entropy import cross_entropy
from .depthwise import depthwise_conv2d
from .elementwise import activation, add, copy, gelu, mul, relu, repeat_channels, silu_mul
from .embedding import embedding
from .gemm import Int4Weights, gemm
from .linear_attention import linear_attention
from .moe import moe
from .multicast import multicast_gemm, resident_mlp
from .norms import layernorm, rmsnorm
from .paged_attention import paged_attention
from .pooling import pool2d
from .rope import rope
from .softmax import softmax

__all__ = [
    "Int4Weights",
    "across_chips",
    "activation",
    "add",
    "allgather",
    "allreduce",
    "alltoall",
    "attention",
    "conv2d",
    "copy",
    "cross_entropy",
    "depthwise_conv2d",
    "embedding",
    "gelu",
    "gemm",
    "grouped_pointwise_conv2d",
    "layernorm",
    "linear_attention",
    "moe",
    "mul",
    "multicast_gemm",
    "paged_attention",
    "pool2d",
    "reduce_scatter",
    "relu",
    "repeat_channels",
    "resident_mlp",
    "rmsnorm",
    "rope",
    "silu_mul",
    "softmax",
]
