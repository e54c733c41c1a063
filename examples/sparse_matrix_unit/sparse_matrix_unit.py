"""A matrix unit of your own. After `pip install` of this folder, `--chip sparse_npu.toml` uses it."""

from typing import Any

from hw_models.matrix_unit import MatrixUnit


class SparseMatrixUnit(MatrixUnit):
    """Takes weights pruned to two in every four along k, and skips the zeros. Only time changes, not values."""

    def product_cycles(self, m: Any, n: Any, k: Any, *args: Any, **kwargs: Any) -> Any:
        return super().product_cycles(m, n, 2 * -(-k // 4), *args, **kwargs)
