"""The shared parts of a system, numbered as first-come servers, and what a transfer asks of them.

Each server has a clock that says when it is next free. A transfer joins the queue of every server on
its way when it is issued, and is done one latency after the slowest has served it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sim_engine.rounding import Array
from sim_engine.timing import Limit

from .chip import Chip
from .hbm import Dram
from .noc import Network

_LATENCY = int(Limit.LATENCY)

Demand = tuple[Sequence[int], Sequence[float], Limit]
"""Servers of one kind, and the picoseconds that a whole transfer takes on each."""
Counted = tuple[Array, Array, float]
"""Servers that can never be the slowest, their shares of a whole transfer, and its picoseconds on one."""


@dataclass(slots=True)
class Route:
    """What one kind of transfer from one PE asks of the servers, for each of its bursts."""

    stops: tuple[tuple[int, float, int], ...]  # server, picoseconds and `Limit`, of those that can be slowest
    counted: Counted | None
    latency_ps: float
    bursts: int
    channel_bytes: list[tuple[int, Array | float]]  # by chip, for the whole transfer
    cached: bool  # whether it passes the issuing chip's cache
    uses: int = 0

    def counted_ps(self) -> tuple[Array, Array]:
        """The servers that are not among the stops, and the picoseconds of a burst on each."""
        servers, shares, whole_ps = self.counted or (np.zeros(0, np.int64), np.zeros(0), 0.0)
        return servers, np.ceil(shares * whole_ps / self.bursts)


class Servers:
    """Chip after chip: two DMA engines and a TCM port for each PE, the NoC's two planes, the cache and the
    DRAM's servers, then under plain interleave a feed into the DRAM for each engine. Then the links between chips."""

    def __init__(self, chip: Chip, network: Network, dram: Dram, chip_count: int, chip_links: int) -> None:
        self.chip, self.dram, self.chip_count = chip, dram, chip_count
        self._first_port = 2 * chip.pe.count
        self._first_link = self._first_port + chip.pe.count
        self._link_count = len(network.links)
        self._cache = self._first_link + 2 * self._link_count
        self._first_feed = self._cache + 1 + dram.server_count
        self._per_chip = self._first_feed + (0 if dram.is_hashed else 2 * chip.pe.count)
        self.first_chip_link = self._per_chip * chip_count
        self.clocks = [0.0] * (self.first_chip_link + chip_links)
        self.link_ps_per_byte = chip.cycle_ps / chip.noc.link_bytes_per_cycle

    def engine(self, chip: int, pe: int, is_write: bool) -> int:
        return chip * self._per_chip + 2 * pe + is_write

    def tcm_port(self, chip: int, pe: int) -> int:
        return chip * self._per_chip + self._first_port + pe

    def first_link(self, chip: int, is_write: bool = False) -> int:
        """Data that is read and data that is written travel on separate planes of the NoC."""
        return chip * self._per_chip + self._first_link + is_write * self._link_count

    def cache(self, chip: int) -> int:
        return chip * self._per_chip + self._cache

    def first_dram(self, chip: int) -> int:
        return self.cache(chip) + 1

    def feed(self, engine: int) -> int:
        """It is busy until the last request of an engine's transfer has found room in a channel's queue."""
        return engine + self._first_feed

    def engine_demand(self, chip: int, pe: int, is_write: bool, covered_bytes: int, runs: int) -> Demand:
        dma = self.chip.dma
        cycles = dma.setup_cycles + max(covered_bytes / dma.bytes_per_cycle, runs * dma.cycles_per_run)
        return (self.engine(chip, pe, is_write),), (max(1, cycles * self.chip.cycle_ps),), Limit.DMA

    def bursts(self, covered_bytes: int) -> int:
        """A long transfer goes in bursts, two in flight, so that it loads the way only as fast as it moves."""
        window = self.chip.dma.window_kib * 1024
        return 1 if covered_bytes <= window else math.ceil(2 * covered_bytes / window)

    def route(
        self,
        demands: list[Demand],
        latency_ps: float,
        bursts: int = 1,
        channel_bytes: Iterable[tuple[int, Array | float]] = (),
        counted: Counted | None = None,
        cached: bool = False,
    ) -> Route:
        """The first of `demands` takes the blame for a tie."""
        stops = [
            (server, float(math.ceil(ps / bursts)), kind)
            for servers, whole_ps, limit in demands
            for kind in [int(limit)]
            for server, ps in zip(servers, whole_ps)
        ]
        return Route(tuple(stops), counted, float(math.ceil(latency_ps)), bursts, list(channel_bytes), cached)

    def serve(self, route: Route, now: float) -> tuple[float, int]:
        """Queue one burst. Returns when it is done, and its `Limit`."""
        route.uses += 1
        clocks, served, limit = self.clocks, now, _LATENCY
        for server, service, kind in route.stops:
            free = clocks[server]
            clocks[server] = free = (free if free > now else now) + service
            if free > served:
                served, limit = free, kind
        latency = route.latency_ps
        return served + latency, limit if served - now > latency else _LATENCY

    def counters(self, routes: Iterable[Route], duration_ps: float) -> dict[str, Array | float]:
        """The fields of `LaunchTiming` that count the shared parts. Their arrays run chip after chip."""
        queued, counted = [0.0] * len(self.clocks), np.zeros(len(self.clocks))
        moved: list[Array | float] = [0.0] * self.chip_count
        for route in routes:
            for server, service_ps, _ in route.stops:
                queued[server] += route.uses * service_ps
            if route.counted:
                servers, burst_ps = route.counted_ps()
                counted[servers] += route.uses * burst_ps
            for chip, nbytes in route.channel_bytes:
                moved[chip] = moved[chip] + route.uses / route.bursts * nbytes
        channel_bytes = np.array([np.broadcast_to(nbytes, self.chip.hbm.channels) for nbytes in moved])
        busy = np.minimum(
            counted + queued, duration_ps
        )  # a bank may still be closing its row when the launch ends
        chips = busy[: self.first_chip_link].reshape(self.chip_count, -1)
        engines = chips[:, : self._first_port].reshape(-1, 2).max(axis=1)
        planes = chips[:, self._first_link : self._cache].reshape(self.chip_count, 2, -1)
        return {
            "dma_busy_ps": np.maximum(engines, chips[:, self._first_port : self._first_link].ravel()),
            "cache_busy_ps": float(chips[:, self._cache].max()),
            "channel_busy_ps": np.concatenate(
                [self.dram.channel_busy_ps(x[self._cache + 1 : self._first_feed]) for x in chips]
            ),
            "channel_bytes": channel_bytes.ravel(),
            "link_busy_ps": planes.max(axis=1).ravel(),
            "link_bytes": planes.sum(axis=1).ravel() / self.link_ps_per_byte,
            "chip_link_busy_ps": busy[self.first_chip_link :],
        }
