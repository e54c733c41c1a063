"""The network on chip. Each die has its own."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

from sim_engine.base.rounding import Array
from sim_engine.base.units import PS_PER_NS, plural
from sim_engine.ir.timing import PartUse

from ..keys import Amount, Count, Rate, Section, Word, key
from ..part import UM2_PER_MM2, Passage, Prices, SharedPart, speed_and_latency
from ..topology import Network, shared_network


class NocKeys(Section):
    """The network between the PEs and the memory ports."""

    topology: Annotated[Literal["mesh", "torus", "one_way_tori", "ring", "crossbar"], Word] = key(
        "mesh", "mesh, torus, one_way_tori (two, in opposite directions), ring or crossbar"
    )
    rows: Count | None = key(None, "rows of a mesh or torus; follows pe.count unless given")
    cols: Count | None = key(None, "columns of a mesh or torus; follows pe.count unless given")
    link_bytes_per_cycle: Rate = key(256, "speed of each link in each direction")
    hop_cycles: Amount = key(2, "latency of each link")


class NocEnergyKeys(Section):
    noc_pj_per_byte_hop: Amount = key(0.65, "a byte across one router and link")


class NocAreaKeys(Section):
    noc_um2_per_byte: Amount = key(250, "a link with its share of a router, for each byte of its width")


class Noc(SharedPart):
    """Each link is two servers, since data that is read and data that is written travel on separate planes."""

    name, label, Keys = "noc", "NoC", NocKeys
    is_per_die = True

    @cached_property
    def network(self) -> Network:
        """Of one die. Without DRAM, the memory is reached at the PEs that hold it."""
        chip, hbm = self.chip, self.chip.hbm
        ports = min(hbm.stacks * hbm.ports_per_stack, hbm.channels) // chip.dies.count or 1
        rows, cols = chip.mesh_shape
        edge = cols if rows == 1 else 2 * rows
        if hbm.interleave == "hashed" and self.spec.topology not in ("crossbar", "ring") and ports > edge:
            ports -= (
                ports % edge
            )  # the hash gives each router of the edge an equal share, or some rows would be the limit
        bank_pes = chip.cluster.pes if chip.cluster.is_scratchpad else 1
        places = ports if hbm.has_dram else range(0, chip.pes_per_die, bank_pes)
        return shared_network(self.spec.topology, chip.mesh_shape, chip.pes_per_die, places)

    @cached_property
    def link_ps_per_byte(self) -> float:
        return float(self.chip.cycle_ps / self.spec.link_bytes_per_cycle)

    @property
    def server_bytes_per_ns(self) -> float:
        return float(self.spec.link_bytes_per_cycle * self.chip.clock_ghz)

    def server_count(self, chip_count: int) -> int:
        return self.first_link(self.chip.dies.count, False)

    def first_link(self, die: int, is_write: bool) -> int:
        return (2 * die + is_write) * len(self.network.links)

    def latency_ps(self, hops: float) -> float:
        return float(hops * self.spec.hop_cycles * self.chip.cycle_ps)

    @cached_property
    def mean_hops(self) -> float:
        """From memory to a PE."""
        return self.network.mean_load(False, range(self.chip.pes_per_die))[2]

    def pes_for(self, programs: int) -> Sequence[int]:
        """Those that a launch uses. A few side by side would crowd their links, unless they share a cluster's SRAM."""
        if programs >= self.chip.pes_per_die or self.chip.cluster.size_mib:
            return range(min(programs, self.chip.pe.count))
        return self.network.spread(programs)

    def passage(self, is_write: bool, pes: int) -> Passage:
        on_first_die = min(pes, self.chip.pes_per_die)
        is_even = self.chip.hbm.has_dram and self.network.is_crossbar
        at_work = self.pes_for(self.chip.pes_per_die if is_even else on_first_die)
        own, busiest, hops = self.network.mean_load(is_write, at_work)
        shared = busiest * on_first_die / pes
        return Passage(own * self.link_ps_per_byte, shared * self.link_ps_per_byte, self.latency_ps(2 * hops))

    def use(self, busy_ps: Array, chip_count: int) -> PartUse:
        planes = busy_ps.reshape(chip_count * self.chip.dies.count, 2, -1)
        nbytes = planes.sum(axis=1).ravel() / self.link_ps_per_byte
        return PartUse(self.name, self.label, planes.max(axis=1).ravel(), nbytes, self.network.link_names)

    def facts(self) -> list[str]:
        spec, (rows, cols) = self.spec, self.chip.mesh_shape
        shape = "" if spec.topology in ("ring", "crossbar") else f"{rows} x {cols} "
        ports = [plural(len(self.network.port_routers), "memory port")] if self.chip.hbm.has_dram else []
        link = speed_and_latency(self.server_bytes_per_ns, self.latency_ps(1) / PS_PER_NS)
        return [shape + spec.topology.replace("_", " "), f"{link} a link", *ports]

    def area_mm2(self) -> dict[str, float]:
        area, links = self.chip.area, self.chip.dies.count * len(self.network.links)
        return {
            "noc": links
            * self.spec.link_bytes_per_cycle
            * area.noc_um2_per_byte
            / UM2_PER_MM2
            * area.process_scale
        }

    def prices_pj(self) -> Prices:
        return {("noc", "noc_bytes"): self.chip.energy.noc_pj_per_byte_hop * self.chip.energy.process_scale}

    def improvements(self) -> dict[str, dict[str, float]]:
        return {"NoC": self.doubled("link_bytes_per_cycle")}
