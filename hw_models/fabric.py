"""The way from a PE to data that is not in its own chip's HBM: a TCM, or another chip.

A write goes to every copy of a shard, and loads each link of its tree once. A read comes from the
nearest copy. Links between chips join the NoC where the memory ports do, and bypass the caches.
"""

import math
from collections import defaultdict
from functools import lru_cache

import numpy as np

from sim_engine.tensors import IN_HBM, Place
from sim_engine.timing import Limit
from sim_engine.units import PS_PER_NS

from .chip import Chip
from .dma import Transfer
from .noc import Network
from .servers import Counted, Demand, Route, Servers

_Loads = dict[tuple[int, Limit], float]
"""Picoseconds on each server."""
LINKS_OF_A_CHIP = {"switch": 1, "ring": 2, "mesh": 4, "torus": 4}
_FAINT_LOAD = 0.1  # of a link of the NoC, when all the links to other chips are full


def chip_network(chip: Chip, chip_count: int) -> Network:
    return _chip_network(chip.system.topology, chip_count)


def chip_grid(chip_count: int) -> tuple[int, int]:
    """Rows and columns of a mesh or torus of chips: the squarest grid that they fill, numbered row by row."""
    rows = max(side for side in range(1, math.isqrt(chip_count) + 1) if chip_count % side == 0)
    return rows, chip_count // rows


@lru_cache(maxsize=8)
def _chip_network(topology: str, chip_count: int) -> Network:
    """Chips are routed as PEs are."""
    if chip_count == 1:
        return Network("mesh", (1, 1), 1, 0)
    return Network("crossbar" if topology == "switch" else topology, chip_grid(chip_count), chip_count, 0)


class Fabric:
    def __init__(self, servers: Servers, network: Network, chip_links: Network) -> None:
        self.servers, self.network, self.chip_links, self.chip = servers, network, chip_links, servers.chip
        system = self.chip.system
        self.chip_link_ps_per_byte = PS_PER_NS / (system.link_gb_s * system.link_efficiency)
        self._faint_share = _FAINT_LOAD / LINKS_OF_A_CHIP[system.topology]

    def route(self, chip: int, pe: int, kind: Transfer, engine: Demand) -> Route:
        here = chip, pe
        total: _Loads = defaultdict(float)
        latency_ps, channel_bytes, is_local = 0.0, [], True
        for shard, nbytes in kind.shards:
            copies = kind.buffer.copies(shard)
            places = (
                copies if kind.is_write else (min(copies, key=lambda place: self._distance(here, place)),)
            )
            share = nbytes / kind.nbytes
            tree: _Loads = {}
            for place in places:
                ends = (here, place) if kind.is_write else (place, here)
                way_ps = self._cross(*ends, kind.is_write, kind.covered_bytes * share, tree)
                # A write is posted, so it travels one way. A read is a request and its answer.
                latency_ps = max(
                    latency_ps, way_ps * (2 - kind.is_write) + self._reach(place, kind, share, tree)
                )
                channel_bytes += [(place[0], nbytes / self.chip.hbm.channels)] if place[1] == IN_HBM else []
                is_local = is_local and place == here
            for server, ps in tree.items():
                total[server] += ps
        demands, faint = self._demands(total, kind.buffer.is_semaphore)
        if is_local:  # the TCM's port moves the bytes, and the engine only starts it
            engine = self.servers.engine_demand(chip, pe, kind.is_write, 0, 0)
        bursts = 1 if is_local else self.servers.bursts(kind.covered_bytes)
        return self.servers.route([*demands, engine], latency_ps, bursts, channel_bytes, faint)

    def _demands(self, loads: _Loads, is_signal: bool) -> tuple[list[Demand], Counted | None]:
        """Those that queue, and those that are only counted.

        Traffic between chips fans out over all the memory ports. Most of the NoC's links get so faint a
        share that queueing on each would cost the host much and change nothing.
        """
        crossing_ps = max((ps for (_, limit), ps in loads.items() if limit is Limit.LINK), default=0.0)
        faint_ps = math.inf if is_signal and crossing_ps else crossing_ps * self._faint_share
        parts: dict[tuple[bool, Limit], dict[int, float]] = defaultdict(dict)
        for (server, limit), ps in loads.items():
            parts[limit is Limit.NOC and ps < faint_ps, limit][server] = ps
        faint = parts.pop((True, Limit.NOC), None)
        return (
            [(list(part), list(part.values()), limit) for (_, limit), part in parts.items()],
            (np.array(list(faint)), np.array(list(faint.values())), 1.0) if faint else None,
        )

    def _distance(self, here: Place, place: Place) -> tuple[int, int]:
        chips, pes = self.chip_links.pe_routers, self.network.pe_routers
        between = len(self.chip_links.route(chips[place[0]], chips[here[0]]))
        return between, len(pes) if place[1] == IN_HBM else len(
            self.network.route(pes[place[1]], pes[here[1]])
        )

    def _cross(self, source: Place, target: Place, is_write: bool, nbytes: float, tree: _Loads) -> float:
        """Put the bytes on the links from one place to another, and return the latency of the way."""
        network, cycle_ps, latency_ps = self.network, self.chip.cycle_ps, 0.0
        legs: list[tuple[int, list[int], list[float]]] = []
        if source[0] == target[0] and IN_HBM not in (source[1], target[1]):
            links = network.route(network.pe_routers[source[1]], network.pe_routers[target[1]], is_write)
            legs.append((source[0], links, [1.0] * len(links)))
        else:
            for (chip, pe), leaving in ((source, True), (target, False)):
                if pe != IN_HBM:
                    spread, shares, _ = network.shares(pe, leaving)
                    legs.append((chip, spread.tolist(), shares.tolist()))
        for chip, links, portions in legs:
            latency_ps += sum(portions) * self.chip.noc.hop_cycles * cycle_ps
            for link, portion in zip(links, portions):
                key = self.servers.first_link(chip, is_write) + link, Limit.NOC
                tree[key] = max(tree.get(key, 0.0), portion * nbytes * self.servers.link_ps_per_byte)
        chips = self.chip_links.pe_routers
        for link in self.chip_links.route(chips[source[0]], chips[target[0]]):
            tree[self.servers.first_chip_link + link, Limit.LINK] = nbytes * self.chip_link_ps_per_byte
            latency_ps += self.chip.system.link_latency_ns * PS_PER_NS
        return latency_ps

    def _reach(self, place: Place, kind: Transfer, share: float, tree: _Loads) -> float:
        """Put the bytes on the memory that holds them, and return its latency."""
        chip, servers = self.chip, self.servers
        if place[1] != IN_HBM:
            cycles = kind.covered_bytes * share / chip.pe.tcm_bytes_per_cycle
            tree[servers.tcm_port(*place), Limit.DMA] = cycles * chip.cycle_ps
            return 0.0
        busy_ps = servers.dram.even_demand(kind.covered_bytes, kind.runs, 0.0)[0] * share
        for channel in range(1 if servers.dram.is_hashed else chip.hbm.channels):
            tree[servers.first_dram(place[0]) + channel, Limit.HBM] = busy_ps
        return chip.hbm.latency_ns * PS_PER_NS
