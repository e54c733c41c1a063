"""Running a formula as a given CUDA kernel does: with its passes, its rows on each PE, and its loads in flight.

Blocks stay large, since small ones are slow to simulate. Caps on the launch give the kernel's occupancy and pace.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from tapein import cdiv, next_power_of_2

from ...streaming import Block, estimate_ns, grown_blocks
from ...tiling import working_bytes
from .estimate import Estimate
from .kernel import Plan

WARP_SIZE = 32
_PROGRAMS_PER_PE = 2  # enough to hide each other's latency
# A load that ends there, with its arithmetic and store, to one that ends at the DRAM.
_CACHE_TRIP, _L1_TRIP = 0.5, 0.25


class Threads(NamedTuple):
    """How a CUDA kernel divides its work. Each thread waits for its loads before it asks for more."""

    elements: int = 1  # of each input, that a thread loads at once
    per_row: int = 0  # the threads of a block, which has one row of a reduction. 0 where rows have no blocks
    holds_rows: bool = False  # in registers or shared memory. Otherwise each pass loads the row again


def plans_for(threads: Threads, estimate: Estimate, holds_rows: bool) -> list[tuple[float, Plan]]:
    """Best first. There are none that hold rows, unless the kernel does."""
    if holds_rows and not threads.holds_rows:
        return []
    rereads = threads.per_row and not holds_rows and sum(map(bool, estimate.passes)) > 1
    found = _with_resident_rows(threads, estimate) if rereads else estimate.plans(holds_rows)
    return [
        (math.inf if threads.holds_rows != holds_rows else time_ns, _paced(threads, estimate, plan))
        for time_ns, plan in found
    ]


def _resident_rows(threads: Threads, estimate: Estimate) -> int:
    """On one PE."""
    pe, rows = estimate.costs.chip.pe, math.prod(estimate.shape[: estimate.program.kept])
    return max(min(pe.max_warps * WARP_SIZE // threads.per_row, pe.max_programs, cdiv(rows, pe.count)), 1)


def _with_resident_rows(threads: Threads, estimate: Estimate) -> list[tuple[float, Plan]]:
    """The rows that are under way together decide whether a later pass finds its row in the cache."""
    costs, shape, kept = estimate.costs, estimate.shape, estimate.program.kept
    resident = _resident_rows(threads, estimate)
    rows = min(next_power_of_2(cdiv(resident, _PROGRAMS_PER_PE)), next_power_of_2(shape[kept - 1]))
    programs, tile = cdiv(resident, rows), (*[1] * (kept - 1), rows)
    least: Block = (*tile, *[1] * (len(shape) - kept))
    grown = grown_blocks(
        costs, least, (*tile, *shape[kept:]), lambda block: estimate.work(block, False, prefetches=False)
    )
    return [
        (
            estimate_ns(costs, work),
            Plan(estimate.program, shape, estimate.layouts, block, programs_per_pe=programs, num_stages=1),
        )
        for block, work in reversed(list(grown))
        if block == least or programs * work.held_bytes <= working_bytes(costs.chip)
    ]


def _reread_trip(threads: Threads, estimate: Estimate) -> float:
    """How long a later pass waits for a load, to the first. The rows under way stay in the nearest cache that holds them."""
    costs, row = estimate.costs, estimate.shape[estimate.program.kept :]
    itemsize = estimate.layouts[0].itemsize
    held_bytes = _resident_rows(threads, estimate) * math.prod(row) * itemsize
    if held_bytes <= costs.chip.tcm_bytes:
        return _L1_TRIP
    return _CACHE_TRIP if held_bytes * costs.chip.pe.count <= costs.cache_bytes else 1.0


def _paced(threads: Threads, estimate: Estimate, plan: Plan) -> Plan:
    """With the cap on loads that makes a PE take as many round trips to memory as the kernel's threads do."""
    shape, kept = estimate.shape, estimate.program.kept
    loaded = estimate.loaded_elements(plan.block, plan.holds_rows)
    passes = 1 if plan.holds_rows else max(sum(map(bool, estimate.passes)), 1)
    if threads.per_row:
        # Bringing a block's sums together, through shuffles and barriers, lasts about as long as a trip.
        turns = cdiv(math.prod(shape[kept:]), threads.per_row * threads.elements)
        trips = turns * (1 + (passes - 1) * _reread_trip(threads, estimate))
        trips += len(estimate.program.reductions)
        at_once = _resident_rows(threads, estimate) / (math.prod(shape[:kept]) * trips)
    else:
        at_once = (
            estimate.costs.chip.pe.max_warps * WARP_SIZE * threads.elements / (math.prod(shape) * passes)
        )
        if not estimate.streams_an_input:
            at_once /= _CACHE_TRIP
    return replace(plan, loads_in_flight=math.ceil(loaded * at_once) or None)
