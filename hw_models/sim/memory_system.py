"""The way from a PE to its own chip's main memory and back: its DMA engine, the caches, the NoC and the dies."""

from collections.abc import Callable, Container

import numpy as np

from sim_engine.base.rounding import Array
from sim_engine.base.units import PS_PER_NS
from sim_engine.ir.tensors import Buffer

from ..compile.transfers import Transfer, Transfers
from .fabric import Fabric
from .noc_paths import NocPaths
from .servers import Counted, Demand, Route, Servers


class _Routes(dict[int, Route]):
    def __init__(self, make: Callable[[int], Route]) -> None:
        self.make = make

    def __missing__(self, kind: int) -> Route:
        route = self[kind] = self.make(kind)
        return route


class MemorySystem:
    """The routes of one launch's transfers. PEs are numbered chip after chip.

    `all_even` says that every transfer that can meet these spreads evenly over its own chip's main memory.
    `dirty` buffers are in a write-back cache, and their writing back has been paid for.
    """

    def __init__(
        self,
        servers: Servers,
        paths: NocPaths,
        transfers: Transfers,
        all_even: bool,
        dirty: Container[Buffer],
    ) -> None:
        self.servers, self.transfers, self._paths, self._all_even = servers, transfers, paths, all_even
        self.hardware = hardware = servers.hardware
        self.chip, memory = hardware.chip, hardware.memory
        self._fabric = Fabric(servers, paths.to_shards)
        self._turning_ns = memory.turning_ns(transfers.total_bytes[False], transfers.total_bytes[True])
        self._slowdown = 1.0 if memory.is_hashed else hardware.dram.slowdown(transfers.spread_uses())
        self.bytes_per_ns = (
            memory.bytes_per_ns if memory.is_hashed else self.chip.hbm.bandwidth_gb_s / self._slowdown
        )
        self._routes: dict[tuple[int, int], _Routes] = {}
        self._memory_demands: dict[tuple[int, int, int], tuple[Demand, Array | float, float]] = {}
        self._has_port_cache = any(not level.pes for level in hardware.caches)
        # Tiles that overlap without being equal share their bytes in a cache that all PEs pass.
        self._tiles = transfers.distinct_tiles() if self._has_port_cache else {}
        self._shares = {buffer: self._share_of(buffer, sizes) for buffer, (_, sizes) in self._tiles.items()}
        self.is_write = [kind.is_write for kind in transfers.kinds]
        self.line_bytes = [
            kind.hbm_bytes * (1.0 if kind.is_write or kind.shards else self._shares.get(kind.buffer, 1.0))
            for kind in transfers.kinds
        ]
        """What each kind of transfer takes in a cache."""
        kept = self._written_shares(dirty) if self.chip.cache.write_back and self.chip.cache.size_mib else {}
        self.fetched_bytes = [
            nbytes * (kept.get(kind.buffer, 1.0) if kind.is_write and kind.buffer.homes == () else 1.0)
            for kind, nbytes in zip(transfers.kinds, self.line_bytes)
        ]
        """What it moves in main memory, unless it hits."""

    def _written_shares(self, dirty: Container[Buffer]) -> dict[Buffer, float]:
        """The share of each buffer's writes that reach the DRAM.

        A line pays for its write-back when it first gets dirty, as in a full cache, where it evicts another such.
        """
        transfers, capacity = self.transfers, self.chip.cache.size_mib * 2**20
        reach = {
            use: min(transfers.reach_bytes(*use), nbytes) for use, nbytes in transfers.moved_bytes.items()
        }
        held = sum(
            max(nbytes, reach.get((x, True), 0)) for (x, is_write), nbytes in reach.items() if not is_write
        )
        held += sum(nbytes for (x, is_write), nbytes in reach.items() if is_write and (x, False) not in reach)
        shares = {}
        for (buffer, is_write), nbytes in reach.items():
            if is_write:
                again = max(1 - nbytes * transfers.chip_count / transfers.moved_bytes[buffer, True], 0)
                is_free = buffer in dirty and held <= capacity
                shares[buffer] = 0.0 if is_free else 1 - again * min(capacity / max(nbytes, 1), 1)
        return shares

    def _share_of(self, buffer: Buffer, sizes: Array) -> float:
        return min(1.0, self.transfers.reach_bytes(buffer, False) / max(int(sizes.sum()), 1))

    @property
    def buffers_read(self) -> list[Buffer]:
        """Those that a cache at the memory ports may hold from earlier launches."""
        return list(self._tiles)

    def tiles_of(self, buffer: Buffer) -> dict[int, float]:
        """The name of each tile that is read, and the bytes that it takes in such a cache."""
        names, sizes = self._tiles[buffer]
        return dict(zip(names.tolist(), (sizes * self._shares[buffer]).tolist()))

    def routes(self, pe: int, hit_level: int | None = None) -> dict[int, Route]:
        """Routes by kind of transfer, as far as the cache that has the bytes. Each is made when first asked for."""
        depth = len(self.hardware.caches) if hit_level is None else hit_level
        if (pe, depth) not in self._routes:
            place = divmod(pe, self.chip.pe.count)
            self._routes[pe, depth] = _Routes(lambda kind: self._make_route(*place, kind, depth))
        return self._routes[pe, depth]

    def take_routes(self) -> list[Route]:
        """Those that were used. Letting go of them here spares the cycle collector from finding them."""
        tables, self._routes = self._routes, {}
        return [route for routes in tables.values() for route in routes.values()]

    def _make_route(self, home: int, pe: int, number: int, depth: int) -> Route:
        hardware, servers, kind = self.hardware, self.servers, self.transfers.kinds[number]
        engine = servers.dma_demand(home, pe, kind.is_write, kind.covered_bytes, kind.runs, kind.requests)
        if self.transfers.loads_in_flight and not kind.is_write:
            # Little's law. A thread asks for its next element when it has stored the last.
            trip_ps = (2 * hardware.idle_latency_ns - hardware.memory.latency_ns) * PS_PER_NS
            engine = (
                engine[0],
                (max(engine[1][0], kind.requests / self.transfers.loads_in_flight * trip_ps),),
                engine[2],
            )
        if not kind.nbytes:
            return Route.of([engine], 0.0)
        if kind.shards and not kind.is_in_hbm_of(home):
            return self._fabric.route(home, pe, kind, engine)
        levels, bursts = hardware.caches[: depth + 1], hardware.dma.bursts(kind.covered_bytes)
        is_miss = depth == len(hardware.caches)
        crossing, counted, latency_ps = (
            self._crossing(home, pe, kind) if is_miss or not levels[-1].pes else ([], None, 0.0)
        )
        demands: list[Demand] = []
        for level in levels:
            server = servers.first(level, home) + (pe // level.pes if level.pes else 0)
            service_ps = level.service_ps(kind.covered_bytes, kind.runs, kind.is_write)
            service_ps /= self._readers(kind) if level is hardware.cache else 1
            demands.append(((server,), (service_ps,), servers.limit[level]))
            latency_ps += level.spec.latency_ns * PS_PER_NS
        demands += [engine, *crossing]
        if kind.is_atomic and (turns := self.transfers.atomic_turns):
            atomics = hardware.atomics
            demands.append(
                ((servers.first(atomics, home),), (atomics.service_ps(turns),), servers.limit[atomics])
            )
        channel_bytes: Array | float = 0.0
        if is_miss:
            # An even spread asks the same of the memory from any PE.
            key = home, 0 if kind.spread is None else pe, number
            if key not in self._memory_demands:
                self._memory_demands[key] = self._memory_demand(home, pe, number)
            in_memory, channel_bytes, least_ps = self._memory_demands[key]
            # A cache at the ports answers a write itself, and passes it on as fast as the memory takes it.
            if not (self._has_port_cache and kind.is_write):
                # A transfer outlasts its slowest DRAM server if it reaches few channels at a time. It ends
                # sooner if that server is a bank, which goes on to close its row.
                late_ps = least_ps - max(in_memory[1])
                if late_ps < 0:
                    others_ps = max(max(demand[1], default=0) for demand in demands)
                    late_ps = min(0.0, max(least_ps, others_ps) - max(in_memory[1]))
                latency_ps += hardware.memory.latency_ns * PS_PER_NS + late_ps / bursts
            demands.insert(0, in_memory)
        return Route.of(demands, latency_ps, bursts, [(home, channel_bytes)], counted, cached=True)

    def _readers(self, kind: Transfer) -> float:
        return 1.0 if kind.is_write else self.transfers.multicast(kind.buffer)

    def _crossing(self, home: int, pe: int, kind: Transfer) -> tuple[list[Demand], Counted | None, float]:
        """The links to the memory ports and to other dies: those that queue, the rest, and the latency there and back."""
        chip, servers, noc, die_links = self.chip, self.servers, self.hardware.noc, self.hardware.die_links
        die, router = divmod(pe, chip.pes_per_die)
        first_link = servers.first(noc, home) + noc.first_link(die, kind.is_write)
        if kind.spread is None:
            path = self._paths.even(first_link, router, kind.is_write, self._all_even)
        else:
            path = self._paths.uneven(first_link, router, kind.is_write, kind.spread.requests)
        link_ps, latency_ps = (
            kind.covered_bytes * noc.link_ps_per_byte,
            2 * path.hops * chip.noc.hop_cycles * chip.cycle_ps,
        )
        demands: list[Demand] = [
            (path.queued, [share * link_ps for share in path.queued_shares], servers.limit[noc])
        ]
        if chip.dies.count > 1:
            loads, way_ps = die_links.crossing(die, kind.die_shares(chip.dies.count), kind.is_write)
            first, whole_ps = (
                servers.first(die_links, home),
                kind.covered_bytes * PS_PER_NS / die_links.server_bytes_per_ns / self._readers(kind),
            )
            demands.append(
                (
                    [first + link for link in loads],
                    [x * whole_ps for x in loads.values()],
                    servers.limit[die_links],
                )
            )
            latency_ps += 2 * way_ps
        return (
            demands,
            (path.counted, path.counted_shares, link_ps) if len(path.counted) else None,
            latency_ps,
        )

    def _memory_demand(self, home: int, pe: int, number: int) -> tuple[Demand, Array | float, float]:
        """A transfer's demand, its bytes by channel, and the least time that it takes in an idle memory."""
        memory, kind, fetched = self.hardware.memory, self.transfers.kinds[number], self.fetched_bytes[number]
        share, extra_ns = fetched / kind.nbytes, self._turning_ns if kind.is_write else 0.0
        first, limit, spread = self.servers.first(memory, home), self.servers.limit[memory], kind.spread
        if spread is None:
            even_ps, least_ps = memory.even_demand(kind.covered_bytes, kind.runs, extra_ns)
            dies, channels = self.chip.dies.count, self.chip.hbm.channels
            if dies == 1:
                return ((first,), (even_ps * share,), limit), fetched / channels, least_ps * share
            loads = kind.die_shares(dies) * dies if kind.shards else np.ones(dies)
            used = np.flatnonzero(loads)
            demand: Demand = (first + used).tolist(), (loads[used] * (even_ps * share)).tolist(), limit
            channel_bytes = loads.repeat(channels // dies) * (fetched / channels) if memory.is_dram else 0.0
            return demand, channel_bytes, max(least_ps, even_ps * loads.max()) * share
        dram = self.hardware.dram
        servers, service_ns = dram.spread_demand(spread, extra_ns)
        scale = share * self._slowdown * PS_PER_NS
        demand = (
            [*(servers + first).tolist(), first + dram.feed(pe, kind.is_write)],
            (np.append(service_ns, spread.issue_ns) * scale).tolist(),
            limit,
        )
        least_ns = max(spread.alone_ns, spread.requests.max() * (dram.request_ns + extra_ns))
        return demand, spread.requests * (fetched / spread.requests.sum()), least_ns * scale
