"""Benches of the elementwise operators."""

import tapein
from tapein import Device, FloatName, Size

from .. import elementwise


@tapein.bench
def add(dev: Device, n: Size = 1 << 22, dtype: FloatName = "f32") -> None:
    """x + y, for vectors of n elements."""
    x, y = dev.random(n, dtype, name="x"), dev.random(n, dtype, name="y")
    dev.expect(elementwise.add(x, y), lambda: x.numpy() + y.numpy())
