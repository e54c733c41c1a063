"""What a chip charges for dots, vector work, transfers and launches, for choosing tiles without a simulation.

Every figure is asked of the timing model's own parts, so a part that you replace or add counts here too.
Sizes may be numbers, or NumPy arrays of candidates.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hw_models.chip import Chip
from hw_models.compile.throttling import settled_share
from hw_models.hardware import Hardware
from hw_models.part import Passage
from sim_engine.base.dtypes import F32, as_dtype
from sim_engine.base.formats import NARROW_BITS, SPARSE, multiplier_bits
from sim_engine.base.units import PS_PER_NS
from sim_engine.ir.access import unique_rows
from sim_engine.ir.program import Op, Operand, Site
from sim_engine.ir.runs import window_traffic

from .runtime.device import Device

__all__ = ["Cache", "Costs", "Link", "TransferCost", "available_chip", "smooth_max"]
_ROOM_BITS = 5
_REMEMBERED = 1 << 15


def available_chip(dev: Device) -> Chip:
    """The device's chip, with only as much TCM as the resident tensors leave for programs."""
    chips = range(dev.chip_count) if dev.home_chip is None else (dev.home_chip,)
    chip, taken = dev.kernels_chip, dev.engine.occupancy.resident_bytes(chips)
    if not taken:
        return chip
    free_bytes = chip.tcm_bytes - taken
    if not chip.hbm.has_dram:
        # Every tensor changes the room. Rounding it down lets a model's layers share remembered choices.
        free_bytes -= free_bytes % (1 << max(free_bytes.bit_length() - _ROOM_BITS, 0))
    return chip.model_copy(update={"pe": chip.pe.model_copy(update={"tcm_kib": free_bytes / 1024})})


def smooth_max(*limits: Any, contention: float = 0.05, power: float = 2) -> Any:
    """The time of work under several limits at once. The defaults suit a long, pipelined loop.

    A limit that equals the largest adds `contention` of it, and a smaller one less, by that `power` of their ratio.
    """
    largest = functools.reduce(_larger, limits)
    return largest * (1 + contention * (sum((limit / largest) ** power for limit in limits) - 1))


class TransferCost(NamedTuple):
    """Nanoseconds for which one transfer occupies each part on its way."""

    own_ns: Any  # the PE's DMA engine, or its own links if they are slower
    shared_ns: Any  # the busiest of the links and caches, which all the programs share
    hbm_ns: Any  # main memory, of whatever kind
    latency_ns: Any  # from then until the bytes arrive from main memory, or a write is answered


class Cache(NamedTuple):
    size_bytes: float  # of one instance
    pes: int  # that share it
    is_at_ports: bool  # it then outlasts a launch, and serves tiles that overlap without being equal


class Link(NamedTuple):
    """From one chip to a neighbour."""

    peak_bytes_per_ns: float
    bytes_per_ns: float  # of payload
    latency_ns: float


class Costs:
    """The costs of one chip. Those of equal chips are equal, so they can key a cache of choices."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._key = chip.model_dump_json(exclude={"sources"})

    @functools.cached_property
    def hardware(self) -> Hardware:
        return Hardware(self.chip)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Costs) and self._key == other._key

    def dot_ns(self, m: Any, n: Any, k: Any, dtype: str, accumulating: bool = False) -> Any:
        """(m x k) times (k x n), in a dtype or a format. An `accumulating` dot adds to the result of the dot just before it."""
        chip, unit = self.chip, self.hardware.matrix
        format = dtype if dtype in NARROW_BITS or dtype.endswith(SPARSE) else as_dtype(dtype).name
        rate = chip.matrix.rate("tf32" if chip.matrix.tf32 and format == "f32" else format)
        continues = accumulating and chip.matrix.dataflow == "os"
        cycles = unit.product_cycles(m, n, k, rate, continues=continues, follows=accumulating)
        cycles = cycles + chip.matrix.fetch_cycles((m + n) * k * multiplier_bits(format) // 8)
        return cycles * unit.cycle_ps / PS_PER_NS

    def dot_stall_ns(self, vector_ns: Any) -> Any:
        """How long the matrix unit stands still for so much vector work."""
        return self.chip.matrix.stall_share * vector_ns

    def vector_ns(self, elements: Any, plain_ops: float = 1, special_ops: float = 0) -> Any:
        """So many elementwise ops on a block. Special ones are exp, log, roots and reciprocals."""
        plain_ns, special_ns = _each(_op_ns, self, elements)[:2]
        return plain_ops * plain_ns + special_ops * special_ns

    def lane_tree_ns(self, width: Any) -> Any:
        """What a reduction along `width` elements takes beyond a plain op."""
        plain_ns, _, reduction_ns = _each(_op_ns, self, width)
        return reduction_ns - plain_ns

    def launch_ns(self) -> float:
        """From the end of one launch to the start of the next."""
        return self.chip.launch_overhead_ns

    @property
    def dispatch_ns(self) -> float:
        """Before each program starts."""
        return self.chip.pe.dispatch_cycles / self.chip.clock_ghz

    @property
    def retire_ns(self) -> float:
        """Before a finished program's place is free for the next."""
        return self.chip.pe.retire_cycles / self.chip.clock_ghz

    @functools.cached_property
    def caches(self) -> tuple[Cache, ...]:
        """Nearest to the PEs first."""
        return tuple(
            Cache(x.spec.size_mib * 2**20, x.pes or self.chip.pe.count, not x.pes)
            for x in self.hardware.caches
        )

    @property
    def cache_bytes(self) -> float:
        """Of the largest cache at the memory ports."""
        return max((cache.size_bytes for cache in self.caches if cache.is_at_ports), default=0)

    @property
    def memory_bytes(self) -> int:
        """The capacity of main memory. With no DRAM it is that of the SRAMs which hold the tensors."""
        return self.hardware.memory_bytes

    @property
    def request_bytes(self) -> int:
        """Runs of bytes with less than this between them move as one."""
        return self.chip.hbm.request_bytes

    def transfer(
        self,
        shape: tuple[Any, ...],
        strides: tuple[int, ...],
        itemsize: float,
        is_write: bool = False,
        missed: Sequence[Any] = (),
        programs: Any = None,
    ) -> TransferCost:
        """A load or store of a block that is not empty. `strides` count elements.

        `missed` has the share of such loads that would miss each of the `caches` by itself. Unless given, all do.
        A launch of fewer `programs` than PEs crowds the first dies and clusters, and leaves the others idle.
        """
        _, length, runs = window_traffic(
            strides, list(shape), max(int(self.request_bytes // itemsize) - 1, 0)
        )
        return self.runs(length * itemsize, runs, is_write, missed, programs)

    def runs(
        self,
        run_bytes: Any,
        count: Any = 1,
        is_write: bool = False,
        missed: Sequence[Any] = (),
        programs: Any = None,
    ) -> TransferCost:
        """A `transfer` of `count` runs of consecutive bytes."""
        pes = self.chip.pe.count
        if programs is not None and self._can_be_crowded:
            pes = _smaller(_larger(programs, 1), pes)
        own_ns, latency_ns, memory_ns, shared_ns, *behind_ns = _each(
            _stops_ns, self, run_bytes, count, is_write, pes
        )
        reaching: Any = 1.0
        if missed and self.chip.cache.multicast > 1 and self.caches[0].is_at_ports:
            shared_ns = shared_ns * _larger(missed[0], 1 / self.chip.cache.multicast)
        for level, stop_ns in enumerate(behind_ns):
            reaching = _smaller(reaching, missed[level]) if missed else reaching
            shared_ns = _larger(shared_ns, reaching * stop_ns)
        return TransferCost(own_ns, shared_ns, reaching * memory_ns, latency_ns)

    def between_tcms(self, own_ns: Any, nbytes: Any) -> TransferCost:
        """A transfer that takes its PE `own_ns`, to or from a tensor that is spread over the TCMs."""
        rows, cols = self.chip.mesh_shape
        # Half of all such bytes cross the middle of the chip, which has a link each way for each row.
        across = {"crossbar": self.chip.pe.count / 4, "ring": 2}.get(self.chip.noc.topology, min(rows, cols))
        shared_ns = nbytes / (4 * across * self.push_bytes_per_ns)
        return TransferCost(own_ns, shared_ns, 0 * shared_ns, 2 * self.signal_ns((rows + cols) / 3))

    @functools.cached_property
    def _can_be_crowded(self) -> bool:
        """Whether the number of PEs at work changes any cost."""
        is_level = _passage(self, False, 1) == _passage(self, False, self.chip.pe.count)
        return not (is_level and all(cache.is_at_ports for cache in self.caches))

    def signal_ns(self, hops: Any) -> Any:
        """For a signal to reach a PE so many routers away."""
        return (self.hardware.dma.service_ps(0, 0) + hops * self.hardware.noc.latency_ps(1)) / PS_PER_NS

    @property
    def push_bytes_per_ns(self) -> float:
        """How fast one PE sends a long run of bytes over one link of the NoC."""
        return min(self.hardware.dma.server_bytes_per_ns, self.hardware.noc.server_bytes_per_ns)

    def roofline_ns(self, flops: float, format: str, nbytes: float) -> float:
        """The least time of a launch with so much work for the matrix units and for main memory."""
        least_ns = flops / self.chip.matrix_flops_per_ns(format), nbytes / self.hardware.memory.bytes_per_ns
        return self.launch_ns() + max(least_ns)

    def throttling_ns(
        self, matrix_ns: Any, memory_ns: Any, products: Any, format: str, moved_bytes: Any, sum_bytes: Any
    ) -> Any:
        """What the power limit adds to a launch that keeps a matrix unit and main memory busy for so long.

        Its PEs together load and store `moved_bytes`, and their dots read and write `sum_bytes` of sums.
        """
        hardware, bits = self.hardware, multiplier_bits(format)
        if hardware.power_limit_w is None:
            return 0.0
        events = {
            f"products_{bits}bit": products,
            "product_bytes": products * bits / 8,
            "value_bytes": sum_bytes,
            "dma_bytes": moved_bytes,
            "noc_bytes": moved_bytes * hardware.noc.mean_hops,
            "hbm_bytes": memory_ns * hardware.memory.bytes_per_ns,
        }
        slowed_ns = matrix_ns / settled_share(hardware, events, matrix_ns, memory_ns)
        return _larger(slowed_ns, memory_ns) - _larger(matrix_ns, memory_ns)

    def teams_on_a_link(self, cols: Any) -> Any:
        """If every `cols`-th PE is of one team, how many teams' multicasts share a link. A mesh's own columns share none."""
        topology, (mesh_rows, mesh_cols) = self.chip.noc.topology, self.chip.mesh_shape
        if topology in ("crossbar", "ring"):
            return 1 if topology == "crossbar" else cols
        return np.minimum(cols // np.gcd(cols, mesh_cols), mesh_rows)

    def link(self, between_nodes: bool = False) -> Link:
        part = self.hardware.node_network if between_nodes else self.hardware.chip_links
        return Link(part.spec.link_gb_s, part.server_bytes_per_ns, part.latency_ns)


@functools.lru_cache(maxsize=_REMEMBERED)
def _op_ns(costs: Costs, elements: int) -> tuple[float, ...]:
    """A plain op, a special one and a reduction."""
    block, site, unit = Operand(0, None, (), F32, (elements,)), Site("", 0), costs.hardware.vector
    ops = (
        Op("add", F32, block.shape, (block, block), {}, site),
        Op("exp", F32, block.shape, (block,), {}, site),
        Op("sum", F32, (), (block,), {"axis": 0}, site),
    )
    return tuple(unit.cycles(op) * unit.cycle_ps / PS_PER_NS for op in ops)


@functools.lru_cache(maxsize=_REMEMBERED)
def _passage(costs: Costs, is_write: bool, pes: int) -> Passage:
    """Of all the parts between the PEs and the memory ports."""
    own, shared, latency = zip(
        *(part.passage(is_write, pes) for part in costs.hardware.shared if part.is_present)
    )
    return Passage(max(own), max(shared), sum(latency))


@functools.lru_cache(maxsize=_REMEMBERED)
def _stops_ns(costs: Costs, run_bytes: float, runs: float, is_write: bool, pes: int) -> tuple[float, ...]:
    """The PE's own time, the latency, main memory's time, and that of what lies before and behind each cache."""
    hardware, nbytes, links = costs.hardware, run_bytes * runs, _passage(costs, is_write, pes)
    levels, latency_ps = hardware.caches, links.latency_ps
    stops_ps = [x.service_ps(nbytes, runs, is_write) * min((x.pes or pes) / pes, 1) for x in levels] + [0.0]
    near = sum(bool(level.pes) for level in levels)  # the links lie behind these
    stops_ps[near] = max(stops_ps[near], nbytes * links.shared_ps_per_byte)
    latency_ps += sum(level.spec.latency_ns for level in levels) * PS_PER_NS
    memory_ps, least_ps = hardware.memory.even_demand(nbytes, runs, 0.0)
    if not is_write or near == len(levels):  # a cache at the ports answers a write itself
        latency_ps += hardware.memory.latency_ns * PS_PER_NS + least_ps - memory_ps
    own_ps = max(hardware.dma.service_ps(nbytes, runs), nbytes * links.own_ps_per_byte)
    own_ps = hardware.dma.paced_ps(nbytes, own_ps, latency_ps)
    return tuple(ps / PS_PER_NS for ps in (own_ps, latency_ps, memory_ps, *stops_ps))


def _larger(one: Any, other: Any) -> Any:
    """NumPy's own is several times slower on plain numbers, which most estimates work with."""
    return np.maximum(one, other) if np.ndarray in (type(one), type(other)) else max(one, other)


def _smaller(one: Any, other: Any) -> Any:
    return -_larger(-one, -other)


def _each(ask: Callable[..., tuple[float, ...]], costs: Costs, *sizes: Any) -> Sequence[Any]:
    """Parts answer for one size at a time. For arrays of sizes, each of the answers is an array."""
    if np.ndarray not in map(type, sizes):
        return ask(costs, *sizes)
    table = np.broadcast_arrays(*sizes)
    columns = [column.ravel() for column in table]
    which = np.broadcast_to(unique_rows(columns)[1], table[0].size)
    first = np.unique(which, return_index=True)[1]
    answers = np.array([ask(costs, *row) for row in zip(*(column[first].tolist() for column in columns))])
    return list(answers.T[:, which].reshape(-1, *table[0].shape))
