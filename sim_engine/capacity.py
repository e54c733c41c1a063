"""How much of each chip's HBM, and of each PE's TCM, the live tensors take."""

from collections import Counter
from dataclasses import dataclass, field

from .errors import DoesNotFitError
from .tensors import IN_HBM, Buffer, Place, pe_name
from .units import format_bytes


@dataclass(frozen=True)
class Occupancy:
    hbm_capacity_bytes: int
    tcm_capacity_bytes: int
    used: dict[Place, int] = field(default_factory=dict)

    def adding(self, buffer: Buffer) -> "Occupancy":
        needs = _bytes_by_place(buffer)
        for (chip, pe), nbytes in needs.items():
            capacity = self.hbm_capacity_bytes if pe == IN_HBM else self.tcm_capacity_bytes
            free = capacity - self.used.get((chip, pe), 0)
            if nbytes > free:
                raise _refusal(buffer.name, (chip, pe), nbytes, free, capacity)
        return self._changed(needs, 1)

    def without(self, buffer: Buffer) -> "Occupancy":
        return self._changed(_bytes_by_place(buffer), -1)

    def _changed(self, needs: Counter[Place], sign: int) -> "Occupancy":
        used = self.used | {place: self.used.get(place, 0) + sign * nbytes for place, nbytes in needs.items()}
        return Occupancy(
            self.hbm_capacity_bytes, self.tcm_capacity_bytes, {k: v for k, v in used.items() if v}
        )

    def resident_bytes(self, chips: tuple[int, ...]) -> int:
        """Of the fullest TCM on those chips."""
        return max((n for (chip, pe), n in self.used.items() if pe != IN_HBM and chip in chips), default=0)


def _bytes_by_place(buffer: Buffer) -> Counter[Place]:
    needs: Counter[Place] = Counter()
    # A semaphore is a few counters beside the TCM, and takes none of its room.
    for shard in range(0 if buffer.is_semaphore else len(buffer.homes) or 1):
        for place in buffer.copies(shard):
            needs[place] += buffer.shard_bytes
    return needs


def _refusal(name: str, place: Place, nbytes: int, free: int, capacity: int) -> DoesNotFitError:
    need = f"tensor '{name}' needs {format_bytes(nbytes)}"
    if place[1] == IN_HBM:
        whose = f"chip {place[0]}'s" if place[0] else "the chip's"
        return DoesNotFitError(
            f"{need}, but {format_bytes(free)} of {whose} {format_bytes(capacity)} of HBM is free. "
            "Use smaller tensors, or raise hbm.capacity_gib or hbm.stacks."
        )
    return DoesNotFitError(
        f"{need} on {pe_name(*place)}, but {format_bytes(free)} of its {format_bytes(capacity)} of TCM is free. "
        "Shard it over more PEs, keep it in HBM, or raise pe.tcm_kib."
    )
