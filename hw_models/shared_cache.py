"""The cache between the NoC and the HBM: least recently used, write-through, a tile to a line.

Tiles of one buffer that overlap without being equal, such as the halos of a convolution, share their
bytes: each one fetches and holds only its share. From one launch to the next, a buffer stays warm
if all of it is still held.
"""

from collections import Counter, OrderedDict

from sim_engine.rounding import Array
from sim_engine.tensors import Buffer

from .dma import Transfers

Line = tuple[float, float, Buffer]  # when its data arrives, its bytes, and whose they are


class SharedCache:
    def __init__(self, capacity_bytes: float, warm: dict[Buffer, float] | None = None) -> None:
        self.capacity_bytes = capacity_bytes
        self.lines: OrderedDict[int | Buffer, Line] = OrderedDict(
            (buffer, (0.0, nbytes, buffer)) for buffer, nbytes in (warm or {}).items()
        )
        self.held_bytes = sum(line[1] for line in self.lines.values())
        self.shares: dict[Buffer, float] = {}

    def prepare(self, transfers: Transfers, distinct: dict[Buffer, tuple[Array, Array]]) -> None:
        """Find how far tiles overlap, and let those of warm buffers hit."""
        for buffer, (names, sizes) in distinct.items():
            low, high = transfers.reach[buffer]
            share = self.shares[buffer] = min(
                1.0, max(min(high, buffer.nbytes) - low, 0) / max(int(sizes.sum()), 1)
            )
            if buffer in self.lines:
                tiles = {
                    name: (0.0, size * share, buffer) for name, size in zip(names.tolist(), sizes.tolist())
                }
                rest = self.lines.pop(buffer)[1] - sum(line[1] for line in tiles.values())
                self.lines[buffer] = 0.0, rest, buffer
                self.lines.update(tiles)

    def insert(self, name: int, line: Line) -> None:
        replaced = self.lines.pop(name, None)
        self.lines[name] = line
        self.held_bytes += line[1] - (replaced[1] if replaced else 0)
        while self.held_bytes > self.capacity_bytes and self.lines:
            self.held_bytes -= self.lines.popitem(last=False)[1][1]

    def warm_buffers(self) -> dict[Buffer, float]:
        """The buffers that are wholly held, least recently used first."""
        held: Counter[Buffer] = Counter()
        for _, nbytes, buffer in self.lines.values():
            held[buffer] = held.pop(buffer, 0) + nbytes  # type: ignore[assignment]
        return {
            buffer: float(buffer.nbytes) for buffer, nbytes in held.items() if nbytes >= 0.999 * buffer.nbytes
        }
