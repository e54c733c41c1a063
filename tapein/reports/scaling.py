"""The verdict's rows for the two ways in which a larger chip is slower, whatever the mapping."""

from typing import TYPE_CHECKING

from hw_models.hardware import Hardware
from sim_engine.base.units import PS_PER_NS, format_ns, plural

if TYPE_CHECKING:
    from ..results.result import BenchResult

_MOSTLY = 0.75
_NOTICEABLE = 0.025  # of the time
_HALF_EMPTY = 0.5


def scaling_rows(result: "BenchResult") -> list[tuple[str, str]]:
    if result.chip.has_warps:
        return []
    hardware = Hardware(result.chip)
    rows = ("mesh", _port_links(result, hardware)), ("arrays", _array_depth(result, hardware))
    return [(label, text) for label, text in rows if text]


def _port_links(result: "BenchResult", hardware: Hardware) -> str:
    """What a port sends to the PEs of other columns all leaves by the link along its row."""
    chip, statistics, noc = result.chip, result.statistics, hardware.noc
    if statistics.bound != "noc" or chip.noc.topology != "mesh" or not chip.hbm.has_dram:
        return ""
    ports, cols = len(set(noc.network.port_routers)), chip.mesh_shape[1]
    share = noc.network.mean_load(False, range(chip.pes_per_die))[1]
    busy_ns = statistics.counts["hbm_read_bytes"] * share / noc.server_bytes_per_ns / chip.dies.count
    if share * ports > 1 or busy_ns < _MOSTLY * statistics.busy_ns["noc"]:
        return ""
    return (
        f"memory joins it at {plural(ports, 'router')}, and with {plural(cols, 'column')} one link carries "
        f"{share * ports:.0%} of a router's bytes; more columns load it more, so widen the links before adding PEs"
    )


def _array_depth(result: "BenchResult", hardware: Hardware) -> str:
    """A launch waits at least once for a systolic array to fill, however little of it the dots use."""
    unit, statistics = hardware.matrix, result.statistics
    cycles = unit.product_cycles(1, 1, 1) - unit.product_cycles(1, 1, 1, continues=True)
    fill_ns = float(cycles * unit.cycle_ps / PS_PER_NS)
    launches = sum(x.repeat for x in result.launches if x.statistics.counts["flops"])
    peak_flops = result.chip.matrix_flops_per_ns("f16") * statistics.busy_ns["matrix"]
    if (
        launches * fill_ns < _NOTICEABLE * result.time_ns
        or statistics.counts["flops"] >= _HALF_EMPTY * peak_flops
    ):
        return ""
    return (
        f"the dots leave most cells idle, and filling {unit.spec.rows} x {unit.spec.cols} of them takes "
        f"{format_ns(fill_ns)} in each launch; larger arrays would only take longer"
    )
