"""The parts of one chip, put together."""

from functools import cached_property

from sim_engine.base.errors import InputError
from sim_engine.base.units import PS_PER_NS
from sim_engine.ir.capacity import Memory
from sim_engine.ir.ops import OPS
from sim_engine.ir.tensors import IN_HBM, IN_HOST, cluster_of, die_of
from sim_engine.ir.timing import Unit

from .chip import Chip
from .matrix_unit import MatrixUnit
from .part import Engine, MainMemory, MemoryLevel, Part, Prices, SharedPart
from .parts.atomics import Atomics
from .parts.cache import Cache
from .parts.chip_links import ChipLinks
from .parts.cluster import ClusterSram
from .parts.dies import DieLinks
from .parts.dma import Dma
from .parts.dram import Dram
from .parts.host_link import HostLink
from .parts.noc import Noc
from .parts.node_network import NodeNetwork
from .parts.on_chip_memory import OnChipMemory
from .parts.pe import Pe
from .plugins import added_part, replacement
from .vector_unit import VectorUnit


class Hardware:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.matrix = replacement(chip.parts.matrix, MatrixUnit)(chip)
        self.vector = replacement(chip.parts.vector, VectorUnit)(chip)
        self.dma, self.noc, self.dram, self.cluster = Dma(chip), Noc(chip), Dram(chip), ClusterSram(chip)
        self.die_links, self.chip_links, self.node_network = (
            DieLinks(chip),
            ChipLinks(chip),
            NodeNetwork(chip),
        )
        self.memory: MainMemory = self.dram if chip.hbm.has_dram else OnChipMemory(chip)
        added = [part for name in chip.added_parts if (part := added_part(name)(chip)).is_present]
        self.engines = [part for part in added if isinstance(part, Engine)]
        """Those besides the matrix unit, the vector unit and the DMA engine."""
        cache = self.cache = Cache(chip)
        levels = [part for part in added if isinstance(part, MemoryLevel)]
        self.caches: list[MemoryLevel] = sorted(
            (level for level in (self.cluster, cache, *levels) if level.is_cache),
            key=lambda level: (level.pes or chip.pe.count + 1, level.spec.size_mib),
        )
        """Nearest to the PEs first: those that fewer PEs share, and then the smaller."""
        optional = self.cluster, self.memory, self.die_links, self.node_network, *levels
        # Results have the first five whatever the chip, so that those of any two can be compared.
        self.shared: list[SharedPart] = [self.dma, self.noc, cache, self.dram, self.chip_links]
        self.shared += [part for part in optional if part.is_present and part not in self.shared]
        self.host_link, self.atomics = HostLink(chip), Atomics(chip)
        self.shared += self.host_link, self.atomics
        self.pe = Pe(chip)
        self.parts: list[Part] = [self.matrix, self.vector, *self.engines, self.pe, *self.shared]
        self._unit_of_op = {name: int(spec.cost.unit) for name, spec in OPS.items()}
        for unit, engine in enumerate(self.engines, len(Unit)):
            if wrong := [op for op in engine.ops if op not in OPS or OPS[op].cost.unit != Unit.VECTOR]:
                raise InputError(
                    f"the section [{engine.name}]: an engine takes over ops of the vector unit, and '{wrong[0]}' is "
                    "none. Define it with tapein.define_op."
                )
            self._unit_of_op |= dict.fromkeys(engine.ops, unit)

    def unit_of(self, op_name: str) -> int:
        """The number of the unit that runs an op: a `Unit`, or one of `engines` counting on from those."""
        return self._unit_of_op.get(op_name, int(Unit.VECTOR))

    @cached_property
    def unit_labels(self) -> dict[str, str]:
        """By name, in the order of the units' numbers."""
        return {unit.name: unit.label for unit in (self.matrix, self.vector, self.dma, *self.engines)}

    @cached_property
    def area_by_part_mm2(self) -> dict[str, float]:
        """Of one chip, with all its dies."""
        parts = {account: mm2 for part in self.parts for account, mm2 in part.area_mm2().items()}
        parts["host"] = self.chip.area.host_mm2
        return parts | {"overhead": self.chip.area.overhead * sum(parts.values())}

    @cached_property
    def prices_pj(self) -> Prices:
        return {key: price for part in self.parts for key, price in part.prices_pj().items()}

    @cached_property
    def static_w(self) -> float:
        return sum(self.area_by_part_mm2.values()) * self.chip.energy.static_w_per_mm2

    @cached_property
    def power_limit_w(self) -> float | None:
        power = self.chip.power
        return (
            power.limit_w
            or (power.w_per_mm2 and power.w_per_mm2 * sum(self.area_by_part_mm2.values()))
            or None
        )

    @cached_property
    def idle_latency_ns(self) -> float:
        """Of a read that reaches main memory."""
        on_links_ns = self.noc.passage(False, self.chip.pe.count).latency_ps / PS_PER_NS
        return float(
            on_links_ns + sum(level.spec.latency_ns for level in self.caches) + self.memory.latency_ns
        )

    def memory_at(self, index: int) -> Memory:
        """The memory that the second half of a `Place` names."""
        chip, label = self.chip, self.dram.label
        capacity_bytes, fix = int(chip.hbm.capacity_gib * 2**30), "raise hbm.capacity_gib or hbm.stacks"
        if index == IN_HBM:
            shares = self.memory.shares_of_room()
            return Memory(label, capacity_bytes if self.memory.is_dram else None, fix, shares)
        if index == IN_HOST:
            return Memory("host memory", None, "")
        if (die := die_of(index)) is not None:
            return Memory(f"{label} on die {die}", capacity_bytes // chip.dies.count, fix)
        if (cluster := cluster_of(index)) is not None:
            return Memory(
                f"SRAM in cluster {cluster}", int(chip.cluster.size_mib * 2**20), "raise cluster.size_mib"
            )
        return Memory("TCM", chip.tcm_bytes, "raise pe.tcm_kib")

    @property
    def memory_bytes(self) -> int:
        """The capacity of main memory, or of what it is spread over."""
        main = self.memory_at(IN_HBM)
        return main.capacity_bytes or sum(self.memory_at(x).capacity_bytes or 0 for x in main.spread_over)

    def improvements(self, several_chips: bool) -> dict[str, dict[str, float]]:
        """For each resource that the chip has, the settings that make it twice as good."""
        chip = self.chip
        found: dict[str, dict[str, float]] = {}
        for part in self.parts:
            if part.is_present and (several_chips or getattr(part, "is_per_chip", True)):
                found |= part.improvements()
        found["clock"] = {"clock_ghz": 2 * chip.clock_ghz}
        if self.power_limit_w and not chip.power.reference_clock_ghz:
            # Or else every clock would need less voltage than now, and the limit would seem to allow more.
            found["clock"]["power.reference_clock_ghz"] = chip.clock_ghz
        found |= {"power limit": {"power.limit_w": 2 * (self.power_limit_w or 0)}}
        found |= {"launch overhead": {"launch_overhead_ns": chip.launch_overhead_ns / 2}}
        return {name: settings for name, settings in found.items() if all(settings.values())}
