"""DRAM: how long a transfer occupies each channel and bank. All of it is computed outside the event loop."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sim_engine.access import Access, unique_rows
from sim_engine.rounding import Array
from sim_engine.runs import byte_runs
from sim_engine.units import PS_PER_NS

from .chip import Hbm

# Patterns remembered by the address where they begin.
_MOST_REMEMBERED = 1 << 16

_Visit = tuple[float, int, int]  # when its last request leaves the queue, its requests, and its bank


@dataclass(frozen=True, eq=False)
class Spread:
    """Where one transfer falls under plain interleave. Banks are numbered channel + channels * bank."""

    requests: Array  # per channel
    visits: Array  # row openings per channel
    banks: Array  # those that are touched
    bank_ns: Array
    # With the DRAM to itself, and no refresh:
    issue_ns: float  # until its last request has found room in a queue
    alone_ns: float  # until its last data has moved


class Dram:
    """Each channel's data bus, its budget of row openings, and each bank, is a first-come server.

    A hash is taken to be ideal, so with `hashed` all channels stay level and one server stands for them.
    """

    def __init__(self, spec: Hbm) -> None:
        self.spec = spec
        self.is_hashed = spec.interleave == "hashed"
        self.server_count = 1 if self.is_hashed else spec.channels * (2 + spec.banks)
        self.request_ns = spec.request_bytes * spec.channels / spec.bandwidth_gb_s
        # Refresh takes a fixed share of every channel's time.
        self._ps_per_busy_ns = PS_PER_NS * spec.bandwidth_gb_s / spec.sustained_bytes_per_ns
        self._spreads: dict[tuple[object, ...], Spread] = {}

    def turning_ns(self, read_bytes: int, write_bytes: int) -> float:
        """What each write request of a launch adds for turning the bus. Only a mix of both turns it."""
        turns = min(read_bytes, write_bytes) / self.spec.write_batch_bytes
        return turns * self.spec.turnaround_ns * self.spec.request_bytes / max(write_bytes, 1)

    def even_demand(self, covered_bytes: float, runs: float, extra_ns: float) -> tuple[float, float]:
        """Picoseconds on every channel, and the least time that the transfer takes on those it reaches."""
        spec, run_bytes = self.spec, covered_bytes / runs
        requests = runs * -(-run_bytes // spec.request_bytes)
        visits = runs * -(-run_bytes // spec.interleave_bytes)
        opening_ns = max(spec.activate_ns, spec.row_cycle_ns / spec.banks / 2)
        total_ps = max(requests * (self.request_ns + extra_ns), visits * opening_ns) * self._ps_per_busy_ns
        return total_ps / spec.channels, total_ps / max(1.0, min(visits, spec.channels))

    def spread_demand(self, spread: Spread, extra_ns: float) -> tuple[Array, Array]:
        """The servers that a transfer occupies, and the nanoseconds on each before refresh."""
        channels = self.spec.channels
        bus_ns = spread.requests * (self.request_ns + extra_ns)
        servers = np.r_[np.arange(2 * channels), 2 * channels + spread.banks]
        service_ns = np.r_[bus_ns, spread.visits * self.spec.activate_ns, spread.bank_ns]
        return servers[service_ns > 0], service_ns[service_ns > 0]

    def slowdown(self, spreads: Iterable[tuple[Spread, int]]) -> float:
        """A launch's time over its busy time, given how often each of its spreads is used.

        Refreshes are counted from the start of the launch, so a short one may meet none.
        """
        spec, busy_ns, longest_ns = self.spec, np.zeros(self.server_count), 0.0
        for spread, uses in spreads:
            servers, service_ns = self.spread_demand(spread, 0.0)
            busy_ns[servers] += uses * service_ns
            longest_ns = max(longest_ns, spread.alone_ns)
        total_ns = max(float(busy_ns.max()), longest_ns) / spec.sustained
        if not total_ns:
            return self._ps_per_busy_ns / PS_PER_NS
        refreshes = total_ns // (spec.refresh_interval_ns - spec.refresh_ns)
        return (1 + refreshes * spec.refresh_ns / total_ns) / spec.sustained

    def channel_busy_ps(self, server_busy_ps: Array) -> Array:
        """Each channel is as busy as the busiest of its servers."""
        if self.is_hashed:
            return np.full(self.spec.channels, server_busy_ps[0])
        return server_busy_ps.reshape(-1, self.spec.channels).max(axis=0)

    def spreads(self, access: Access, count: int, is_write: bool) -> tuple[list[Spread], Array]:
        """The distinct spreads among `count` programs, and a column that says which each one has."""
        spec, item = self.spec, access.dtype.itemsize
        if not access.is_strided:
            return [self._spread(access, row, is_write) for row in range(count)], np.arange(count)
        # Banks repeat with this period, so tiles of one shape that begin a period apart fall alike.
        period = spec.interleave_bytes * spec.channels * spec.banks
        phase = (access.tensor.buffer.address + access.base * item) % period
        keys, which = unique_rows([phase, *(np.atleast_1d(end) for ends in access.extents() for end in ends)])
        rows = np.unique(which, return_index=True)[1]
        if len(self._spreads) > _MOST_REMEMBERED:
            self._spreads.clear()
        found = []
        for key, row in zip(keys, rows.tolist()):
            pattern = key, access.strides, item, is_write
            if pattern not in self._spreads:
                self._spreads[pattern] = self._spread(access, row, is_write)
            found.append(self._spreads[pattern])
        return found, which

    def _spread(self, access: Access, row: int, is_write: bool) -> Spread:
        spec, address = self.spec, access.tensor.buffer.address
        runs = byte_runs(access.select(slice(row, row + 1)), 1)
        starts, stops = runs.starts + address, runs.stops + address
        # Cut the runs where they pass from one row to the next.
        first = starts // spec.interleave_bytes
        pieces = (stops - 1) // spec.interleave_bytes - first + 1
        run = np.repeat(np.arange(len(first)), pieces)
        rows = first[run] + np.arange(len(run)) - (np.cumsum(pieces) - pieces)[run]
        low = np.maximum(starts[run], rows * spec.interleave_bytes) // spec.request_bytes
        high = (np.minimum(stops[run], (rows + 1) * spec.interleave_bytes) - 1) // spec.request_bytes
        repeats = np.r_[False, low[1:] == high[:-1]][: len(low)]
        visited, which = np.unique(rows, return_inverse=True)
        requests = np.bincount(which, high - low + 1 - repeats, len(visited))
        around_ns = spec.write_row_ns if is_write else spec.read_row_ns
        visit_ns = np.maximum(spec.row_cycle_ns, around_ns + requests * self.request_ns)
        banks, bank_of = np.unique(visited % (spec.channels * spec.banks), return_inverse=True)
        channel = visited % spec.channels
        return Spread(
            np.bincount(channel, requests, spec.channels),
            np.bincount(channel, minlength=spec.channels),
            banks,
            np.bincount(bank_of, visit_ns, len(banks)),
            *self._in_order(visited.tolist(), requests.astype(np.int64).tolist(), visit_ns.tolist()),
        )

    def _in_order(self, rows: list[int], requests: list[int], visit_ns: list[float]) -> tuple[float, float]:
        """A transfer's `issue_ns` and `alone_ns`, from its visits to rows.

        Requests are offered in order of address, so one that meets a full channel holds up all behind it,
        even those for idle channels.
        """
        spec, request_ns = self.spec, self.request_ns
        bus, opening = [0.0] * spec.channels, [0.0] * spec.channels
        bank_free: dict[int, float] = {}
        queues: dict[int, deque[_Visit]] = {}
        # A request keeps its place while its row opens, which is about half of opening and closing.
        open_ns = spec.read_row_ns / 2
        now = last = 0.0
        for row, count, busy_ns in zip(rows, requests, visit_ns):
            channel, bank = row % spec.channels, row % (spec.channels * spec.banks)
            opens = max(now, bank_free.get(bank, 0.0), opening[channel])
            opening[channel] = max(opening[channel], now) + spec.activate_ns
            bank_free[bank] = opens + busy_ns
            bus[channel] = max(bus[channel], now) + count * request_ns
            end = max(bus[channel], opens + count * request_ns)
            last = max(last, end)
            queue = queues.setdefault(channel, deque())
            queue.append((end + open_ns, count, bank))
            while len(queue) > 1 and queue[0][0] <= now:
                queue.popleft()
            now = max(now, self._has_room_at(queue))
        return min(now, last), last

    def _has_room_at(self, queue: deque[_Visit]) -> float:
        """When enough has left a channel for all of its newest visit to be queued."""
        spare = self.spec.queue_requests
        bank_room: dict[int, int] = {}
        for leaves, count, bank in reversed(queue):
            room = bank_room.get(bank, self.spec.bank_queue_requests)
            bank_room[bank] = max(room - count, 0)
            spare -= max(count - room, 0)
            if spare < 0:
                return leaves - (count + spare) * self.request_ns
        return 0.0
