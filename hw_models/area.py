"""An estimate of one chip's die area, by part. docs/energy.md gives the sources."""

from .chip import Chip
from .fabric import LINKS_OF_A_CHIP
from .noc import network_of

_UM2_PER_MM2 = 1e6
_KIB_PER_MIB = 1024


def area_by_part_mm2(chip: Chip) -> dict[str, float]:
    area, pes, matrix = chip.area, chip.pe.count, chip.matrix
    logic_um2 = {
        "matrix": pes * matrix.count * matrix.rows * matrix.cols * area.matrix_cell_um2,
        "vector": pes * (chip.vector.lanes + chip.vector.special_lanes) * area.vector_lane_um2,
        "dma": pes * chip.dma.bytes_per_cycle * area.dma_um2_per_byte,
        "noc": len(network_of(chip).links) * chip.noc.link_bytes_per_cycle * area.noc_um2_per_byte,
    }
    shrinking = {part: um2 / _UM2_PER_MM2 for part, um2 in logic_um2.items()} | {
        "control": pes * area.pe_control_mm2,
        "tcm": pes * chip.pe.tcm_kib / _KIB_PER_MIB * area.sram_mm2_per_mib,
        "registers": pes * chip.pe.register_kib / _KIB_PER_MIB * area.register_mm2_per_mib,
        "cache": chip.cache.size_mib * area.sram_mm2_per_mib,
    }
    # Interfaces are mostly analog, and do not shrink with the process.
    parts = {part: mm2 * area.process_scale for part, mm2 in shrinking.items()} | {
        "hbm": chip.hbm.stacks * area.hbm_stack_mm2,
        "link": LINKS_OF_A_CHIP[chip.system.topology] * chip.system.link_gb_s * area.link_mm2_per_gb_s,
        "host": area.host_mm2,
    }
    return parts | {"overhead": area.overhead * sum(parts.values())}
