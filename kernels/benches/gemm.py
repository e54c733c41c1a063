"""The `gemm` bench."""

import tapein
from tapein import Device, FloatName, Size

from ..gemm import gemm as launch


@tapein.bench
def gemm(
    dev: Device,
    m: Size = 512,
    n: Size = 14336,
    k: Size = 4096,
    dtype: FloatName = "bf16",
    block_m: Size | None = None,
    block_n: Size | None = None,
    block_k: Size | None = None,
) -> None:
    """c[m, n] = a[m, k] @ b[k, n]; by default the up projection of a Llama 3 8B layer."""
    a, b = dev.random((m, k), dtype, name="a"), dev.random((k, n), dtype, name="b")
    dev.expect(launch(a, b, block_m, block_n, block_k), lambda: a.numpy() @ b.numpy())
