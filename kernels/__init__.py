"""The kernel library. Each operator is a plain function on device tensors, and has a bench."""

from .attention import attention
from .elementwise import add
from .embedding import embedding
from .gemm import gemm
from .softmax import softmax

__all__ = ["add", "attention", "embedding", "gemm", "softmax"]
