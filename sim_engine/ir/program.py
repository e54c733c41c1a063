"""Tile programs: what the tracer makes, Phase 1 times and Phase 2 replays.

A group is a list of op templates shared by programs that took the same path through a kernel.
An op's value is named by its index in that list. What differs between programs is in columns.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base.dtypes import DType
from ..base.rounding import Array
from .access import Access
from .ops import View
from .tensors import Buffer

USUAL_WARPS = 8
"""What a program counts as on a GPU, if its kernel does not name its warps."""


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    """One place in a kernel's code. A loop visits it many times; two calls on a line are two sites."""

    file: str
    line: int
    stages: int | None = None  # from the `tl.range(num_stages=)` around it

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(slots=True)
class Operand:
    """An earlier op's value, or else a column of scalars known at launch, seen through `views`."""

    source: int  # -1 for a constant
    constant: Array | None
    views: tuple[View, ...]
    dtype: DType
    shape: tuple[int, ...]


@dataclass(slots=True)
class Op:
    """A template. `name` is a key of `ops.OPS`.

    A load's operand, if any, fills its masked lanes. A store's is the value. A dot has a, b and
    perhaps an accumulator.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    operands: tuple[Operand, ...]
    attrs: dict[str, Any]
    site: Site
    label: str = ""  # the kernel variable that first held the value
    access: Access | None = None
    steers: tuple[int, ...] = ()  # ops whose values went into the address or mask
    guards: tuple[int, ...] = ()  # ops whose values decided that this op runs
    steered: Array | None = None  # this op's value as the tracer saw it, if it steered anything
    extents: tuple[Array, ...] = ()  # a dot's unmasked m, n and k, as columns
    after: tuple[tuple[int, int], ...] = ()  # (program, op) that reached the same cells just before
    overflow: Site | None = None  # where integer arithmetic wrapped on its way to this op's address
    masking: tuple[int, ...] = ()  # those of `steers` that went into the mask

    @property
    def has_value(self) -> bool:
        return self.name not in ("store", "print", "assert", "signal", "wait")

    @property
    def is_sync(self) -> bool:
        """Its access names semaphore cells, and moves no data."""
        return self.name in ("signal", "wait")

    @property
    def writes_memory(self) -> bool:
        return self.name in ("store", "atomic")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.has_value else 0

    @property
    def sources(self) -> list[int]:
        return [operand.source for operand in self.operands if operand.source >= 0]


@dataclass(slots=True)
class Group:
    programs: Array  # ascending; axis 0 of the grid runs fastest, and the chip slowest
    ops: list[Op]

    def __len__(self) -> int:
        return len(self.programs)


@dataclass(frozen=True, slots=True)
class Origin:
    """The place in a torch program that made a launch."""

    module: str  # its path in the model, or ""
    phase: str  # "forward", "backward", "optimizer" or ""
    file: str  # with `line`, the nearest of the user's own code
    line: int
    kernel: str = ""  # the library's, if the launch is one of torch's ops and so has that op's name


@dataclass(slots=True)
class TracedKernel:
    """One launch of a kernel, before it is timed."""

    name: str
    grid: tuple[int, ...]
    groups: list[Group]
    constants: dict[str, Any] = field(default_factory=dict)  # constexpr arguments, for reports
    num_stages: int | None = None
    programs_per_pe: int | None = None  # a cap on residency, below the chip's own
    warps: int = 0  # of each program, if the kernel settles that on a chip that has them
    loads_in_flight: int = 0  # a cap on the elements that a PE has asked for at once
    starts_early: bool = False  # it is launched while the one before it runs, and then waits for that
    cooperative: bool = False  # programs saw each other's stores, in the order that `Op.after` records
    chips: tuple[int, ...] = (0,)  # each of them runs the whole grid
    system_chips: int = 1  # how many the links join
    pinned: bool = False  # program i runs on PE i, counting round
    conflicts: bool | None = None  # what `uses.programs_conflict` found, once it has been asked
    resident_bytes: int = 0  # of the fullest TCM, taken by tensors that live there
    undefined: tuple[tuple[str, Site, str], ...] = ()  # kind, place and message of what the tracer found
    # On a GPU: for each depth of prefetch that may be used, deepest first, that depth, the bytes of shared
    # memory that Triton would give a program, and a list of what fills them.
    shared_memory: tuple[tuple[int, int, str], ...] = ()
    reads_addresses: bool = (
        False  # it took a pointer for a number, so its trace holds for these tensors alone
    )
    origin: Origin | None = None  # in a torch program
    buffers: tuple[dict[Buffer, None], dict[Buffer, None]] | None = (
        None  # read and written, once `hazards` is asked
    )

    @property
    def is_torch_op(self) -> bool:
        """Its code is not the user's to mend, so only its arguments are checked."""
        return bool(self.origin and self.origin.kernel)

    @property
    def synchronises(self) -> bool:
        """Whether its programs may wait for each other."""
        return self.cooperative or any(op.is_sync for group in self.groups for op in group.ops)

    @property
    def program_count(self) -> int:
        return sum(len(group) for group in self.groups)

    @property
    def op_count(self) -> int:
        return sum(len(group) * len(group.ops) for group in self.groups)

    def program_id(self, program: int) -> tuple[int, ...]:
        return program_id(self.grid, program)

    def chip_of(self, program: int) -> int:
        return self.chips[program // math.prod(self.grid)]

    def describe(self, program: int) -> str:
        """A program as messages name it."""
        name = format_program(self.grid, program)
        return name if self.chips == (0,) else f"{name} of chip {self.chip_of(program)}"


def program_id(grid: tuple[int, ...], program: int) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(program % math.prod(grid), grid, order="F"))


def format_program(grid: tuple[int, ...], program: int) -> str:
    return ",".join(map(str, program_id(grid, program)))
