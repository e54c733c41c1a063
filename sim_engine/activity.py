"""The events of a launch that take energy, counted from the log. Their prices belong to the chip."""

import math
from collections import Counter

from .op_log import Launch
from .ops import OPS, Cost
from .program import Group
from .units import PS_PER_NS

EVENTS = (
    "products_8bit",
    "products_16bit",
    "products_32bit",
    "products_64bit",
    "product_bytes",  # of one input of each product
    "vector_ops",
    "special_ops",
    "value_bytes",  # accumulators, and the operands and results of vector ops
    "dma_bytes",
    "noc_byte_hops",
    "cache_busy_ns",  # added up over the chips
    "hbm_bytes",
    "link_bytes",  # once for each link between chips that they cross
)


def count_activity(launch: Launch, counts: Counter[str]) -> dict[str, float]:
    """`counts` are the totals of `statistics`, for one repeat of the launch."""
    timing = launch.timing
    events: dict[str, float] = dict.fromkeys(EVENTS, 0.0)
    for group in launch.kernel.groups:
        _count_compute(group, events)
    events |= {
        "vector_ops": counts["vector_ops"] - events["special_ops"],
        "dma_bytes": counts["dma_read_bytes"] + counts["dma_write_bytes"],
        "noc_byte_hops": float(timing.link_bytes.sum()),
        "cache_busy_ns": timing.cache_busy_ps / PS_PER_NS * len(launch.kernel.chips),
        "hbm_bytes": counts["hbm_read_bytes"] + counts["hbm_write_bytes"],
        "link_bytes": float(timing.chip_link_bytes.sum()),
    }
    return {name: count * launch.repeat for name, count in events.items()}


def _count_compute(group: Group, events: dict[str, float]) -> None:
    programs = len(group)
    for op in group.ops:
        if op.access is not None:
            continue
        cost = OPS[op.name].cost
        if cost is Cost.MATRIX:
            m, n, k = op.extents
            column = m * n * k
            products = int(column.sum()) * (programs // len(column)) * math.prod(op.shape[:-2])
            itemsize = op.operands[0].dtype.itemsize
            # A tf32 multiplier is as wide as an f16 one.
            events[f"products_{16 if op.attrs.get('tf32') else 8 * itemsize}bit"] += products
            events["product_bytes"] += products * itemsize
            held = op.operands[2:]
        else:
            held = op.operands
            if cost is Cost.SPECIAL:
                events["special_ops"] += programs * math.prod(op.shape)
        read = sum(math.prod(x.shape) * x.dtype.itemsize for x in held if x.source >= 0)
        events["value_bytes"] += programs * (read + op.nbytes)
