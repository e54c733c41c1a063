"""What Phase 1 adds to a traced kernel.

Times are picoseconds from the start of the launch. They are whole numbers held in floats, so sums
are exact and a result never depends on the order of additions.
"""

from dataclasses import dataclass
from enum import IntEnum

from .rounding import Array
from .tensors import pe_name


class Unit(IntEnum):
    MATRIX = 0
    VECTOR = 1
    DMA = 2


class Limit(IntEnum):
    """What a transfer spent most of its time on."""

    LATENCY = 0
    DMA = 1
    NOC = 2
    CACHE = 3
    HBM = 4
    LINK = 5  # between chips
    SEMAPHORE = 6


@dataclass(slots=True)
class Placement:
    """Where a group's values lie on a PE, and what each op waits for. One entry per op."""

    units: Array
    addresses: Array  # from the start of the program's share of the TCM or registers
    in_registers: Array
    waits_for: list[tuple[int, ...]]  # ops that must end first: operands, hazards and reused room
    tcm_bytes: int
    register_bytes: int
    spilled_bytes: int
    stages: int


@dataclass(slots=True)
class GroupTiming:
    placement: Placement
    # One entry per program.
    pe: Array  # numbered chip after chip
    slot: Array  # which of the PE's resident programs it was
    begin_ps: Array
    # Programs by ops.
    start_ps: Array
    end_ps: Array
    work: Array  # bytes of a transfer; cycles of any other op
    hbm_bytes: Array
    limit: Array


@dataclass(slots=True, eq=False, weakref_slot=True)
class LaunchTiming:
    groups: list[GroupTiming]
    duration_ps: float
    overhead_ps: float  # before the first program starts
    pe_count: int  # on all the chips of the launch
    pes_per_chip: int
    residency: int
    tcm_slot_bytes: int
    register_slot_bytes: int
    # The roofline: sustained rates of the whole chip.
    matrix_flops_per_ns: dict[str, float]
    hbm_bytes_per_ns: float
    # Counters of the shared parts, chip after chip for all that the launch could reach.
    dma_busy_ps: Array  # per PE, in its busier direction
    cache_busy_ps: float
    channel_busy_ps: Array
    channel_bytes: Array
    link_names: list[str]  # of one chip
    link_busy_ps: Array
    link_bytes: Array
    chip_link_names: list[str]
    chip_link_busy_ps: Array
    chip_link_bytes: Array
    vector_share: float = (
        0.0  # of the vector unit's time, which the matrix unit's busy time includes as stalls
    )

    def pe_name(self, pe: int) -> str:
        return pe_name(*divmod(int(pe), self.pes_per_chip))
