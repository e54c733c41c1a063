"""The clock at which a launch keeps within the power limit, found before it is simulated.

It is the highest at which the launch's energy, over the least time that its busiest part allows, is within the limit.
So it is that of a chip that runs such launches for long enough to settle.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from sim_engine.base.units import PS_PER_NS
from sim_engine.ir.program import TracedKernel
from sim_engine.ir.timing import Unit
from sim_engine.profiling.activity import OFF_DIE, count_compute

from ..hardware import Hardware
from .op_costs import OpCosts
from .schedule import Schedule
from .transfers import Transfers

_LOWEST_SHARE = 0.4
_STEP = 0.005  # of the clock, about as on a GPU


def clock_share(
    kernel: TracedKernel,
    schedules: list[Schedule],
    costs: list[OpCosts],
    transfers: Transfers,
    hardware: Hardware,
) -> float:
    chip, limit_w = hardware.chip, hardware.power_limit_w
    if limit_w is None or not kernel.groups:
        return 1.0
    events: defaultdict[str, float] = defaultdict(float)
    cycles: defaultdict[int, int] = defaultdict(int)
    for group, schedule, columns in zip(kernel.groups, schedules, costs):
        totals = [x * len(group) if isinstance(x, int) else int(x.sum()) for x in columns]
        units = schedule.placement.units.tolist()
        count_compute(group, units, totals, list(hardware.unit_labels), events)
        for unit, total in zip(units, totals):
            cycles[unit] += total
    moved_bytes, (cache_bytes, memory_bytes) = transfers.total_bytes.total(), transfers.expected_bytes()
    events |= {"dma_bytes": moved_bytes, "cache_bytes": cache_bytes, "hbm_bytes": memory_bytes}
    events["noc_bytes"] = moved_bytes * hardware.noc.mean_hops

    programs = math.prod(kernel.grid)
    busiest = math.ceil(programs / chip.pe.count) / kernel.program_count  # one PE's share of the work
    compute_ps = busiest * max(
        cycles[Unit.MATRIX] * hardware.matrix.cycle_ps, cycles[Unit.VECTOR] * hardware.vector.cycle_ps
    )
    moving_ns = max(
        memory_bytes / hardware.memory.bytes_per_ns / len(kernel.chips),
        cache_bytes / hardware.cache.server_bytes_per_ns / len(kernel.chips),
        busiest * max(transfers.total_bytes.values(), default=0) / hardware.dma.server_bytes_per_ns,
    )
    on_each_chip = {event: count / len(kernel.chips) for event, count in events.items()}
    return float(settled_share(hardware, on_each_chip, compute_ps / PS_PER_NS, moving_ns))


def settled_share(hardware: Hardware, events: Mapping[str, Any], compute_ns: Any, moving_ns: Any) -> Any:
    """Of the clock, for one chip's `events` and least times. They are numbers, or arrays of candidates."""
    chip = hardware.chip
    energy_pj: dict[bool, Any] = {True: 0.0, False: 0.0}  # by whether the voltage of the die changes it
    for (_, event), price_pj in hardware.prices_pj.items():
        energy_pj[event not in OFF_DIE] = energy_pj[event not in OFF_DIE] + events.get(event, 0) * price_pj
    lowest = chip.power.min_clock_ghz / chip.clock_ghz if chip.power.min_clock_ghz else _LOWEST_SHARE
    shares = np.round(1 - _STEP * np.arange(max(int((1 - lowest) / _STEP + 1e-9), 0) + 1), 3)
    squared = chip.power.voltage(shares * chip.clock_ghz, chip.clock_ghz) ** 2
    on_die, off_die, compute, moving = (
        np.asarray(x)[..., None] for x in (energy_pj[True], energy_pj[False], compute_ns, moving_ns)
    )
    fixed_ns = chip.launch_overhead_ns + hardware.idle_latency_ns
    time_ps = (np.maximum(compute / shares, moving) + fixed_ns) * PS_PER_NS + 1
    is_within = squared * (hardware.static_w + on_die / time_ps) + off_die / time_ps <= hardware.power_limit_w
    is_within[..., -1] = True
    return shares[is_within.argmax(axis=-1)]
