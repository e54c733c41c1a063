"""The way from a PE to its own chip's memory and back: its DMA engine, NoC links, the cache and the HBM."""

from collections.abc import Callable

import numpy as np

from sim_engine.rounding import Array
from sim_engine.timing import Limit
from sim_engine.units import PS_PER_NS

from .chip import Chip
from .dma import Transfers
from .fabric import Fabric, chip_network
from .hbm import Dram
from .servers import Demand, Route, Servers
from .shared_cache import SharedCache
from .ways import Ways

HIT = 8
"""Added to a transfer's `Limit` when the cache spared it the HBM."""


class _Routes(dict[int, Route]):
    def __init__(self, make: Callable[[int], Route]) -> None:
        self.make = make

    def __missing__(self, kind: int) -> Route:
        route = self[kind] = self.make(kind)
        return route


class MemorySystem:
    """The state of the shared parts during one launch. PEs are numbered chip after chip."""

    def __init__(
        self,
        chip: Chip,
        ways: Ways,
        dram: Dram,
        caches: dict[int, SharedCache],
        transfers: Transfers,
        chip_count: int,
    ) -> None:
        self.chip, self.dram, self.caches, self.transfers = chip, dram, caches, transfers
        self._ways, self.network = ways, ways.network
        self.chip_links = chip_network(chip, chip_count)
        self.servers = Servers(chip, self.network, dram, chip_count, len(self.chip_links.links))
        self._fabric = Fabric(self.servers, self.network, self.chip_links)
        self._turning_ns = dram.turning_ns(transfers.total_bytes[False], transfers.total_bytes[True])
        self._slowdown = 1.0 if dram.is_hashed else dram.slowdown(transfers.spread_uses())
        self.hbm_bytes_per_ns = (
            chip.hbm.sustained_bytes_per_ns if dram.is_hashed else chip.hbm.bandwidth_gb_s / self._slowdown
        )
        self._all_even = dram.is_hashed and transfers.stays_home
        self._routes: dict[tuple[int, bool], _Routes] = {}
        shares = next(iter(caches.values())).shares if caches else {}
        self.fetched_bytes = [
            kind.hbm_bytes * (1.0 if kind.is_write or kind.shards else shares.get(kind.buffer, 1.0))
            for kind in transfers.kinds
        ]

    def cache_of(self, pe: int) -> SharedCache | None:
        return self.caches.get(pe // self.chip.pe.count)

    def routes(self, pe: int, hit: bool = False) -> dict[int, Route]:
        """Routes by kind of transfer, each made when it is first asked for."""
        if (pe, hit) not in self._routes:
            place = divmod(pe, self.chip.pe.count)
            self._routes[pe, hit] = _Routes(lambda kind: self._make_route(*place, kind, hit))
        return self._routes[pe, hit]

    def _make_route(self, home: int, pe: int, number: int, hit: bool) -> Route:
        chip, servers, kind = self.chip, self.servers, self.transfers.kinds[number]
        engine = servers.engine_demand(home, pe, kind.is_write, kind.covered_bytes, kind.runs)
        if not kind.nbytes:
            return servers.route([engine], 0.0)
        if kind.shards and not kind.is_in_hbm_of(home):
            return self._fabric.route(home, pe, kind, engine)
        first_link = servers.first_link(home, kind.is_write)
        if kind.spread is None:
            way = self._ways.even(first_link, pe, kind.is_write, self._all_even)
        else:
            way = self._ways.uneven(first_link, pe, kind.is_write, kind.spread.requests)
        latency_ps = 2 * way.hops * chip.noc.hop_cycles * chip.cycle_ps
        bursts = servers.bursts(kind.covered_bytes)
        demands: list[Demand] = []
        if self.caches:
            cache_ps = kind.covered_bytes * PS_PER_NS / chip.cache.bandwidth_gb_s
            demands.append(((servers.cache(home),), (cache_ps,), Limit.CACHE))
            latency_ps += chip.cache.latency_ns * PS_PER_NS
        link_ps = kind.covered_bytes * servers.link_ps_per_byte
        demands += [engine, (way.queued, [share * link_ps for share in way.queued_shares], Limit.NOC)]
        counted = (way.counted, way.counted_shares, link_ps) if len(way.counted) else None
        channel_bytes: Array | float = 0.0
        if not hit:
            in_dram, channel_bytes, least_ps = self._dram_demand(home, engine[0][0], number)
            # The cache answers a write itself, and passes it on as fast as the HBM takes it.
            if not (self.caches and kind.is_write):
                # A transfer outlasts its slowest DRAM server if it reaches few channels at a time. It ends
                # sooner if that server is a bank, which goes on to close its row.
                late_ps = least_ps - max(in_dram[1])
                if late_ps < 0:
                    others_ps = max(max(demand[1], default=0) for demand in demands)
                    late_ps = min(0.0, max(least_ps, others_ps) - max(in_dram[1]))
                latency_ps += chip.hbm.latency_ns * PS_PER_NS + late_ps / bursts
            demands.insert(0, in_dram)
        return servers.route(demands, latency_ps, bursts, [(home, channel_bytes)], counted, cached=True)

    def _dram_demand(self, home: int, engine: int, number: int) -> tuple[Demand, Array | float, float]:
        """A transfer's demand, its bytes by channel, and the least time that it takes in an idle DRAM."""
        kind, fetched = self.transfers.kinds[number], self.fetched_bytes[number]
        share, extra_ns = fetched / kind.nbytes, self._turning_ns if kind.is_write else 0.0
        first, spread = self.servers.first_dram(home), kind.spread
        if spread is None:
            even_ps, least_ps = self.dram.even_demand(kind.covered_bytes, kind.runs, extra_ns)
            return (
                ((first,), (even_ps * share,), Limit.HBM),
                fetched / self.chip.hbm.channels,
                least_ps * share,
            )
        servers, service_ns = self.dram.spread_demand(spread, extra_ns)
        scale = share * self._slowdown * PS_PER_NS
        demand = (
            [*(servers + first).tolist(), self.servers.feed(engine)],
            (np.append(service_ns, spread.issue_ns) * scale).tolist(),
            Limit.HBM,
        )
        least_ns = max(spread.alone_ns, spread.requests.max() * (self.dram.request_ns + extra_ns))
        return demand, spread.requests * (fetched / spread.requests.sum()), least_ns * scale

    def counters(self, duration_ps: float) -> dict[str, Array | float]:
        counters = self.servers.counters(
            (route for routes in self._routes.values() for route in routes.values()), duration_ps
        )
        return counters | {
            "chip_link_bytes": counters["chip_link_busy_ps"] / self._fabric.chip_link_ps_per_byte
        }
