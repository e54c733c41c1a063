"""A chain of small launches, for core_speed.py."""

import tapein
from tapein_kernels import add


@tapein.bench
def many_launches(dev, count: tapein.Size = 300):
    x = total = dev.random(1 << 16)
    for _ in range(count):
        total = add(total, x)
