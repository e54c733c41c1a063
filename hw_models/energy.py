"""Estimates of a run's energy and power: counted events times the chip's prices. See docs/energy.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .area import area_by_part_mm2
from .chip import Chip

PARTS = ("matrix", "vector", "tcm", "registers", "noc", "cache", "hbm", "link", "static")
_J_PER_PJ = 1e-12
_S_PER_NS = 1e-9


@dataclass(frozen=True)
class Costs:
    """Energy and power are those of all the chips together, and area is that of one."""

    time_ns: float
    chips: int
    energy_by_part_j: dict[str, float]
    area_by_part_mm2: dict[str, float]

    @property
    def energy_j(self) -> float:
        return math.fsum(self.energy_by_part_j.values())

    @property
    def area_mm2(self) -> float:
        return math.fsum(self.area_by_part_mm2.values())

    @property
    def power_w(self) -> float:
        return average_power_w(self.energy_j, self.time_ns)

    @property
    def power_by_part_w(self) -> dict[str, float]:
        return {part: average_power_w(x, self.time_ns) for part, x in self.energy_by_part_j.items()}

    def to_dict(self) -> dict[str, Any]:
        totals = "energy_j", "power_w", "area_mm2", "chips"
        parts = "energy_by_part_j", "power_by_part_w", "area_by_part_mm2"
        return {key: getattr(self, key) for key in totals + parts}


def average_power_w(energy_j: float, time_ns: float) -> float:
    return energy_j / (time_ns * _S_PER_NS) if time_ns else 0.0


def prices_pj(chip: Chip) -> dict[tuple[str, str], float]:
    """What a part spends on one event of `sim_engine.activity`, by part and event."""
    energy, pe = chip.energy, chip.pe

    def sram_pj_per_byte(size_mib: float) -> float:
        return energy.sram_pj_per_byte + energy.sram_wire_pj_per_byte * math.sqrt(size_mib)

    tcm = sram_pj_per_byte(pe.tcm_kib / 1024)
    values = ("registers", sram_pj_per_byte(0)) if pe.register_kib else ("tcm", tcm)
    on_die = {
        ("matrix", "products_8bit"): energy.product_8bit_pj,
        ("matrix", "products_16bit"): energy.product_16bit_pj,
        ("matrix", "products_32bit"): energy.product_32bit_pj,
        ("matrix", "products_64bit"): energy.product_64bit_pj,
        ("vector", "vector_ops"): energy.vector_op_pj,
        ("vector", "special_ops"): energy.special_op_pj,
        # An input that enters an array serves a whole row or column of it.
        ("tcm", "product_bytes"): tcm * (1 / chip.matrix.rows + 1 / chip.matrix.cols),
        ("tcm", "dma_bytes"): tcm,
        (values[0], "value_bytes"): values[1],
        ("noc", "noc_byte_hops"): energy.noc_pj_per_byte_hop,
        ("cache", "cache_bytes"): sram_pj_per_byte(chip.cache.size_mib) if chip.cache.size_mib else 0.0,
    }
    return {key: price * energy.process_scale for key, price in on_die.items()} | {
        ("hbm", "hbm_bytes"): 8 * energy.hbm_pj_per_bit,
        ("link", "link_bytes"): 8 * energy.link_pj_per_bit,
    }


def estimate_costs(chip: Chip, activity: Mapping[str, float], time_ns: float, chips: int) -> Costs:
    """All the `chips` draw static power for the whole time, at work or not."""
    events = {**activity, "cache_bytes": activity["cache_busy_ns"] * chip.cache.bandwidth_gb_s}
    area, energy = area_by_part_mm2(chip), dict.fromkeys(PARTS, 0.0)
    for (part, event), price_pj in prices_pj(chip).items():
        energy[part] += events[event] * price_pj * _J_PER_PJ
    energy["static"] = chips * sum(area.values()) * chip.energy.static_w_per_mm2 * time_ns * _S_PER_NS
    return Costs(time_ns, chips, energy, area)
