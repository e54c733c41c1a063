"""A network of PEs, dies or chips: routers and links as a networkx graph, and the links that a transfer crosses."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np

from sim_engine.base.rounding import Array

Router = tuple[int, int] | str
Leg = tuple[int, Any, Any, Any]
"""A straight part of a route: its axis (0 is down a column), its line, where it starts on that, and its hops."""
_GOLDEN = (5**0.5 - 1) / 2  # its multiples never bunch up
_ROUNDING = 1e-12  # what a running sum may leave on a link that carries nothing


class Network:
    """Routes are dimension-ordered: a shortest path along the row, then one along the column.

    `one_way_tori` are two tori on the same routers. The first runs only east, then south. The second runs only
    north, then west. A transfer to or from memory takes the shorter of the two ways.
    """

    def __init__(self, topology: str, shape: tuple[int, int], pe_count: int, ports: int | range) -> None:
        """`ports` is how many memory ports lie along the edge, or else the PEs whose routers serve as ports."""
        port_count = ports if isinstance(ports, int) else 0
        self.is_crossbar, self.is_one_way = topology == "crossbar", topology == "one_way_tori"
        self._wraps = topology != "mesh"
        self.pe_routers: list[Router]
        self.port_routers: list[Router]
        if self.is_crossbar:
            self.pe_routers = [f"pe{pe}" for pe in range(pe_count)]
            self.port_routers = [f"port{port}" for port in range(port_count)]
            self.graph = nx.star_graph(["switch", *self.pe_routers, *self.port_routers]).to_directed()
        else:
            self._shape = rows, cols = (1, pe_count) if topology == "ring" else shape
            line = nx.cycle_graph if self._wraps else nx.path_graph
            self.graph = nx.cartesian_product(line(rows), line(cols)).to_directed()
            self.graph.remove_edges_from(list(nx.selfloop_edges(self.graph)))
            self.pe_routers = [divmod(pe, cols) for pe in range(pe_count)]
            self.port_routers = _place_ports(rows, cols, port_count)
        if isinstance(ports, range):
            self.port_routers = [self.pe_routers[pe] for pe in ports]
        self.links: dict[tuple[Router, Router], int] = {edge: i for i, edge in enumerate(self.graph.edges)}
        self.link_names = [f"{_name(source)}>{_name(target)}" for source, target in self.links]
        self._routes: dict[tuple[Router, Router, bool], list[int]] = {}
        self._even_shares: dict[tuple[int, bool], tuple[Array, Array, float]] = {}
        self._mean_loads: dict[tuple[bool, tuple[int, ...]], tuple[float, float, float]] = {}

    def route(self, source: Router, target: Router, second_torus: bool = False) -> list[int]:
        """The links from one router to another, in order."""
        key = source, target, second_torus and self.is_one_way
        if key not in self._routes:
            if isinstance(source, str) or isinstance(target, str):
                routers: list[Router] = [source, "switch", target] if source != target else []
                self._routes[key] = [self.links[hop] for hop in pairwise(routers)]
            else:
                self._routes[key] = [
                    int(self._exits[axis][line, int(hops > 0), at % self._shape[axis]])
                    for axis, line, start, hops in self._legs(source, target, key[2])
                    for at in range(start, start + hops, 1 if hops > 0 else -1)
                ]
        return self._routes[key]

    def _hops(self, axis: int, source: Any, target: Any) -> Any:
        """Along a line, and negative if backward. Half way round a torus, only a line's first router goes forward."""
        if not self._wraps:
            return target - source
        size = self._shape[axis]
        ahead = (target - source) % size
        return ahead if self.is_one_way else ahead - size * (2 * ahead + (source > 0) > size)

    def _legs(self, source: Any, target: Any, second_torus: bool) -> tuple[Leg, Leg]:
        """Of a route on a grid, or of many routes if rows and columns are arrays."""
        (row, col), (last_row, last_col) = source, target
        if second_torus:
            return (0, col, row, -self._hops(0, last_row, row)), (
                1,
                last_row,
                col,
                -self._hops(1, last_col, col),
            )
        return (1, row, col, self._hops(1, col, last_col)), (0, last_col, row, self._hops(0, row, last_row))

    @cached_property
    def _exits(self) -> list[Array]:
        """For each axis, the link that leaves each router, or -1: by line, backward or forward, and place on the line."""
        rows, cols = self._shape
        down, across = np.full((cols, 2, rows), -1), np.full((rows, 2, cols), -1)
        for row, col, forward in np.ndindex(rows, cols, 2):
            here, step = (row, col), 2 * forward - 1
            down[col, forward, row] = self.links.get((here, ((row + step) % rows, col)), -1)
            across[row, forward, col] = self.links.get((here, (row, (col + step) % cols)), -1)
        return [down, across]

    def _load(self, leg: Leg, weights: Array) -> Array:
        """What many legs put on each link. Each is a step up and a step down along its line, taken twice round."""
        axis, line, start, hops = leg
        exits, size = self._exits[axis], self._shape[axis]
        up = (2 * line + (hops > 0)) * 2 * size + np.where(hops > 0, start, start + hops + 1) % size
        steps = np.bincount(up, weights, 2 * exits.size) - np.bincount(
            up + abs(hops), weights, 2 * exits.size
        )
        carried = steps.reshape(-1, 2 * size).cumsum(axis=1).reshape(-1, 2, size).sum(axis=1)
        return np.bincount(exits.ravel() + 1, carried.ravel(), len(self.links) + 1)[1:]

    @cached_property
    def _ports(self) -> Array:
        """Each port's row and column. On a crossbar, its links from and to the switch."""
        if self.is_crossbar:
            return np.array([(self.links[x, "switch"], self.links["switch", x]) for x in self.port_routers])
        return np.array(self.port_routers)

    def shares(self, pe: int, is_write: bool, port_shares: Array | None = None) -> tuple[Array, Array, float]:
        """The links between a PE and memory, the share of a transfer's bytes on each, and its mean hops.

        The bytes are spread over the memory ports as in `port_shares`, or else evenly.
        """
        if port_shares is not None:
            return self._shares(self.pe_routers[pe], is_write, port_shares)
        if (pe, is_write) not in self._even_shares:
            even = np.ones(len(self.port_routers))
            self._even_shares[pe, is_write] = self._shares(self.pe_routers[pe], is_write, even)
        return self._even_shares[pe, is_write]

    def _shares(self, home: Router, is_write: bool, weights: Array) -> tuple[Array, Array, float]:
        if isinstance(home, str):
            return self._crossbar_shares(home, is_write, weights / weights.sum())
        source, target = (home, self._ports.T) if is_write else (self._ports.T, home)
        ways = [
            self._legs(source, target, second_torus) for second_torus in (False, True)[: 1 + self.is_one_way]
        ]
        shortest = np.argmin([abs(first[3]) + abs(second[3]) for first, second in ways], axis=0)
        loads = [
            self._load(leg, weights * (shortest == way)) for way, legs in enumerate(ways) for leg in legs
        ]
        load, total = np.sum(loads, axis=0), weights.sum()
        links = np.flatnonzero(load > _ROUNDING * total)
        return links, load[links] / total, float(load[links].sum() / total)

    def _crossbar_shares(self, home: str, is_write: bool, port_shares: Array) -> tuple[Array, Array, float]:
        """What lies at the PE's own port, as on a chip with no DRAM, crosses no link."""
        is_far = self._ports[:, 0] != self.links[home, "switch"]
        own, share = (
            self.links[(home, "switch") if is_write else ("switch", home)],
            1 - port_shares[~is_far].sum(),
        )
        links, shares = (
            np.append(self._ports[is_far, int(is_write)], own),
            np.append(port_shares[is_far], share),
        )
        return links[shares > 0], shares[shares > 0], 2.0 * float(share)

    def spread(self, count: int) -> list[int]:
        """So many PEs, with equal shares of the rows and of the columns, so that no link carries more than it must."""
        total = len(self.pe_routers)
        if self.is_crossbar:
            return list(range(count))
        cols, chosen = self._shape[1], list[int]()
        rows = Counter(rank * total // count // cols for rank in range(count))
        for row, wanted in rows.items():
            width = min(cols, total - row * cols)
            # Each row's comb is shifted, by a part of the gap between its teeth.
            shift = row * _GOLDEN % 1
            chosen += (row * cols + int((tooth + shift) * width / wanted) for tooth in range(wanted))
        return chosen

    def mean_load(self, is_write: bool, pes: Sequence[int]) -> tuple[float, float, float]:
        """Of these PEs' evenly spread transfers: the share on one's busiest link, that on the busiest of all, and the hops."""
        key = is_write, tuple(pes)
        if key not in self._mean_loads:
            links, shares, hops = zip(*(self.shares(pe, is_write) for pe in pes))
            own = sum(float(x.max(initial=0)) for x in shares)
            busiest = float(np.bincount(np.concatenate(links), np.concatenate(shares)).max(initial=0))
            self._mean_loads[key] = own / len(pes), busiest / len(pes), sum(hops) / len(pes)
        return self._mean_loads[key]

    @cached_property
    def even_load(self) -> tuple[Array, Array, Array]:
        """For reads and writes, then each link, under evenly spread transfers: its largest share of one, how many
        engines use it, and whether no other link stands for it.

        The next link toward the memory stands for it if that never has a smaller share. Of links that have the same
        share of every PE's transfers, as those of all rows do when every router is a port, the first stands for all.
        """
        shape = 2, len(self.links)
        largest, users, outruns_next = np.zeros(shape), np.zeros(shape, np.int64), np.zeros(shape, bool)
        is_needed = np.zeros(shape, bool)
        for plane in 0, 1:
            next_link, kinds = self._next_toward_memory(bool(plane)), np.zeros(len(self.links), np.int64)
            for pe in range(len(self.pe_routers)):
                links, shares, _ = self.shares(pe, bool(plane))
                largest[plane, links] = np.maximum(largest[plane, links], shares)
                users[plane, links] += 1
                load = np.zeros(len(self.links) + 1)  # the last entry stands for no link
                load[links] = shares
                outruns_next[plane, links] |= shares > load[next_link[links]]
                # Links stay of one kind for as long as their shares agree.
                split = np.unique(kinds[links] + 1j * shares, return_inverse=True)[1]
                kinds[links] = kinds.max(initial=0) + 1 + split
            leading = np.flatnonzero(outruns_next[plane])
            is_needed[plane, leading[np.unique(kinds[leading], return_index=True)[1]]] = True
        return largest, users, is_needed

    def _next_toward_memory(self, is_write: bool) -> Array:
        """For each link, the one in line with it that a write crosses next, or a read before. -1 if it has none."""
        found = np.full(len(self.links), -1)
        for (source, target), link in self.links.items():
            if not (isinstance(source, str) or isinstance(target, str)):
                far, near = (source, target) if is_write else (target, source)
                beyond = 2 * near[0] - far[0], 2 * near[1] - far[1]
                found[link] = self.links.get((near, beyond) if is_write else (beyond, near), -1)
        return found


def _place_ports(rows: int, cols: int, count: int) -> list[Router]:
    """Evenly along the west and east edges, where each row carries its own port's reads."""
    if rows == 1:
        return [(0, (2 * port + 1) * cols // (2 * count)) for port in range(count)]
    edge = [(row, 0) for row in range(rows)] + [(row, cols - 1) for row in reversed(range(rows))]
    return [edge[(2 * port + 1) * len(edge) // (2 * count)] for port in range(count)]


def _name(router: Router) -> str:
    return router if isinstance(router, str) else f"{router[0]},{router[1]}"


shared_network = lru_cache(maxsize=8)(Network)


def chip_grid(chip_count: int) -> tuple[int, int]:
    """The rows and columns of a mesh or torus of chips: the squarest grid that they fill, numbered row by row.

    Args:
        chip_count: The number of chips.
    """
    rows = max(side for side in range(1, math.isqrt(chip_count) + 1) if chip_count % side == 0)
    return rows, chip_count // rows


@lru_cache(maxsize=16)
def network_between(topology: str, count: int) -> Network:
    """Chips and dies are routed as PEs are."""
    if count == 1:
        return Network("mesh", (1, 1), 1, 0)
    return Network("crossbar" if topology == "switch" else topology, chip_grid(count), count, 0)
