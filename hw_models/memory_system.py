"""The way from a PE to memory and back: its DMA engine, NoC links, the shared cache and the HBM.

Each of these is a first-come server with a clock that says when it is next free. A transfer joins the
queue of every server on its way when it is issued, and is done one latency after the slowest has served it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sim_engine.rounding import Array
from sim_engine.timing import Limit
from sim_engine.units import PS_PER_NS

from .chip import Chip
from .dma import Transfers
from .hbm import Dram
from .noc import Network
from .shared_cache import SharedCache

HIT = 8
"""Added to a transfer's `Limit` when the cache spared it the HBM."""
_LATENCY, _DMA, _NOC, _CACHE, _HBM = (int(limit) for limit in Limit)


@dataclass(slots=True)
class Route:
    """What one kind of transfer from one PE asks of the servers, for each of its bursts."""

    servers: Array
    service_ps: Array
    stops: tuple[tuple[int, float, int], ...]  # server, picoseconds and `Limit`, of those that can be slowest
    latency_ps: float
    bursts: int
    channel_bytes: Array | float
    uses: int = 0


class _Routes(dict[int, Route]):
    def __init__(self, make: Callable[[int], Route]) -> None:
        self.make = make

    def __missing__(self, kind: int) -> Route:
        route = self[kind] = self.make(kind)
        return route


class MemorySystem:
    """The state of the shared parts during one launch."""

    def __init__(
        self, chip: Chip, network: Network, dram: Dram, cache: SharedCache | None, transfers: Transfers
    ) -> None:
        self.chip, self.network, self.dram, self.cache, self.transfers = chip, network, dram, cache, transfers
        # Servers are numbered: each PE's read and write engine, the links, the cache, then the DRAM's.
        self._first_link = 2 * chip.pe.count
        self._cache_server = self._first_link + len(network.links)
        self._first_dram = self._cache_server + 1
        self.clocks = [0.0] * (self._first_dram + dram.server_count)
        self._turning_ns = dram.turning_ns(transfers.total_bytes[False], transfers.total_bytes[True])
        self._link_ps_per_byte = chip.cycle_ps / chip.noc.link_bytes_per_cycle
        self._contended = self._contended_links()
        self._routes: dict[tuple[int, bool], _Routes] = {}
        self.fetched_bytes = [
            kind.nbytes * (1.0 if cache is None or kind.is_write else cache.shares[kind.buffer])
            for kind in transfers.kinds
        ]

    def routes(self, pe: int, hit: bool = False) -> dict[int, Route]:
        """Routes by kind of transfer, each made when it is first asked for."""
        if (pe, hit) not in self._routes:
            self._routes[pe, hit] = _Routes(lambda kind: self._make_route(pe, kind, hit))
        return self._routes[pe, hit]

    def _make_route(self, pe: int, number: int, hit: bool) -> Route:
        chip, kind = self.chip, self.transfers.kinds[number]
        engine, setup_ps = 2 * pe + kind.is_write, chip.dma.setup_cycles * chip.cycle_ps
        if not kind.nbytes:
            only = float(max(1, math.ceil(setup_ps)))
            return Route(np.array([engine]), np.array([only]), ((engine, only, _DMA),), 0.0, 1, 0.0)
        # A long transfer goes in bursts, two in flight, so that it loads the way only as fast as it moves.
        window = chip.dma.window_kib * 1024
        bursts = 1 if kind.covered_bytes <= window else math.ceil(2 * kind.covered_bytes / window)
        port_shares = None
        if kind.spread is not None:
            ports = np.arange(chip.hbm.channels) * len(self.network.port_routers) // chip.hbm.channels
            port_shares = np.bincount(ports, kind.spread.requests) / kind.spread.requests.sum()
        links, shares, hops = self.network.shares(pe, kind.is_write, port_shares)
        cycles = max(kind.covered_bytes / chip.dma.bytes_per_cycle, kind.runs * chip.dma.cycles_per_run)
        parts = [
            (np.array([engine]), np.array([setup_ps + cycles * chip.cycle_ps]), _DMA),
            (links + self._first_link, shares * (kind.covered_bytes * self._link_ps_per_byte), _NOC),
        ]
        latency_ps = 2 * hops * chip.noc.hop_cycles * chip.cycle_ps
        if self.cache is not None:
            cache_ps = kind.covered_bytes * PS_PER_NS / chip.cache.bandwidth_gb_s
            parts.append((np.array([self._cache_server]), np.array([cache_ps]), _CACHE))
            latency_ps += chip.cache.latency_ns * PS_PER_NS
        channel_bytes: Array | float = 0.0
        if not hit:
            servers, service, channel_bytes, least_ps = self._dram_demand(number)
            parts.append((servers + self._first_dram, service, _HBM))
            # The cache answers a write itself, and passes it on as fast as the HBM takes it.
            if self.cache is None or not kind.is_write:
                latency_ps += chip.hbm.latency_ns * PS_PER_NS + least_ps / bursts
        parts = [(servers, np.ceil(service / bursts), limit) for servers, service, limit in parts]
        servers, service = (np.concatenate([part[i] for part in parts]) for i in (0, 1))
        stops = self._stops(parts)
        return Route(servers, service, stops, float(math.ceil(latency_ps)), bursts, channel_bytes / bursts)

    def _dram_demand(self, number: int) -> tuple[Array, Array, Array | float, float]:
        """Servers, their picoseconds, bytes by channel, and the latency of reaching only a few channels."""
        kind, fetched = self.transfers.kinds[number], self.fetched_bytes[number]
        share, extra_ns = fetched / kind.nbytes, self._turning_ns if kind.is_write else 0.0
        if kind.spread is None:
            even_ps, least_ps = self.dram.even_demand(kind.covered_bytes, kind.runs, extra_ns)
            service = np.array([even_ps * share])
            return np.array([0]), service, fetched / self.chip.hbm.channels, (least_ps - even_ps) * share
        servers, service = self.dram.spread_demand(kind.spread, extra_ns)
        return servers, service * share, kind.spread.requests * (fetched / kind.spread.requests.sum()), 0.0

    def _stops(self, parts: list[tuple[Array, Array, int]]) -> tuple[tuple[int, float, int], ...]:
        """Memory first, so that it takes the blame for a tie."""
        engine, (links, link_ps, _), *memory = parts
        keep = self._contended[links - self._first_link]
        return tuple(
            (server, service, limit)
            for servers, services, limit in (*reversed(memory), engine, (links[keep], link_ps[keep], _NOC))
            for server, service in zip(servers.tolist(), services.tolist())
        )

    def _contended_links(self) -> Array:
        """The links that can ever be the slowest server. Leaving out the others changes no time.

        If every transfer that crosses a link spends at least as long on one other server, the memory or
        the only engine that uses the link, then that server's clock is never behind the link's.
        """
        chip = self.chip
        if not self.dram.is_hashed:
            return np.ones(len(self.network.links), bool)
        rate = chip.hbm.sustained_bytes_per_ns if self.cache is None else chip.cache.bandwidth_gb_s
        largest_share, users = self.network.even_load
        slower_than_memory = largest_share * self._link_ps_per_byte > PS_PER_NS / rate
        slower_than_engine = largest_share * chip.dma.bytes_per_cycle > chip.noc.link_bytes_per_cycle
        contended: Array = slower_than_memory & ((users > 1) | slower_than_engine)
        return contended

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

    def counters(self) -> dict[str, Array | float]:
        """The fields of `LaunchTiming` that count the shared parts."""
        busy, channel_bytes = np.zeros(len(self.clocks)), np.zeros(self.chip.hbm.channels)
        for routes in self._routes.values():
            for route in routes.values():
                busy[route.servers] += route.uses * route.service_ps
                channel_bytes += route.uses * route.channel_bytes
        link_busy_ps = busy[self._first_link : self._cache_server]
        return {
            "dma_busy_ps": busy[: self._first_link].reshape(-1, 2).max(axis=1),
            "cache_busy_ps": float(busy[self._cache_server]),
            "channel_busy_ps": self.dram.channel_busy_ps(busy[self._first_dram :]),
            "channel_bytes": channel_bytes,
            "link_busy_ps": link_busy_ps,
            "link_bytes": link_busy_ps / self._link_ps_per_byte,
        }
