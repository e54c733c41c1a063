"""Weights that stay in the TCMs from one inference to the next: as many of a network's as have room."""

import math
from collections.abc import Callable, Sequence

import tapein
from tapein import Device, Placement, Tensor, as_dtype, cdiv

from .activations import RULES

_SHARE = 0.25
"""Of each TCM. Activations and tiles need the rest."""
_PADDING = 1.02  # shards are of equal size


class ResidentWeights:
    """Weights are made as they are first needed, so room is held for the later ones from the start."""

    def __init__(self, dev: Device, total_bytes: int) -> None:
        chip = dev.chip
        self.dev = dev
        self._held: Tensor | None = None
        self._spread = tapein.sharded([tapein.tcm(pe, dev.home_chip or 0) for pe in range(chip.pe.count)])
        self._left_bytes = 0  # of each TCM
        if total_bytes:
            share_bytes = math.ceil(total_bytes * _PADDING / chip.pe.count)
            room_bytes = int(_SHARE * chip.tcm_bytes)
            context = {
                "register_kib": chip.pe.register_kib,
                "has_dram": chip.hbm.has_dram,
                "fit": share_bytes <= room_bytes,
                "percent_that_fit": min(100 * room_bytes // share_bytes, 100),
            }
            if dev.rules.select(RULES, "weights", context, choices=("tcm", "hbm")) == "tcm":
                self._hold(min(share_bytes, room_bytes))

    def _hold(self, nbytes: int) -> None:
        if self._held is not None:
            self.dev.free(self._held)
        size, self._left_bytes = nbytes * self.dev.chip.pe.count, nbytes
        self._held = self.dev.empty(size, "u8", "room_for_weights", self._spread) if size else None

    def place(
        self, shape: Sequence[int], dtype: object, make: Callable[[Sequence[int], Placement], Tensor]
    ) -> Tensor:
        """`make(shape, placement)` makes the tensor: in the room that is held, or else in main memory."""
        size, pes = math.prod(shape), self.dev.chip.pe.count
        nbytes = cdiv(size, pes) * as_dtype(dtype).itemsize
        if not 0 < nbytes <= self._left_bytes:
            return make(shape, tapein.hbm(self.dev.home_chip or 0))
        self._hold(self._left_bytes - nbytes)
        return make((cdiv(size, pes) * pes,), self._spread)[:size].reshape(tuple(shape))
