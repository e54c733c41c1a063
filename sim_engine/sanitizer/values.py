"""The checks that watch Phase 2: `undefined_lane`, `cast_overflow`, `non_finite` and `colliding_lanes`.

They also see whether racing stores agree, and whether unwritten elements that were loaded are used.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from ..base.dtypes import F8E5M2, F16
from ..base.findings import Finding
from ..base.rounding import Array, encode
from ..ir.ops import OPS, apply_views
from ..ir.program import Group, Op, Site
from ..ir.tensors import Buffer
from ..ir.uses import needed_values
from ..log.entries import Launch
from ..replay.watching import Watch, Watcher
from .collisions import find_collision
from .initialization import UnwrittenLoads
from .races import Race
from .undefined_lanes import (
    CAUSES,
    LaneFlow,
    beyond_range,
    describe_overflow,
    left_undefined,
    reaches_store,
    unmasked_lanes,
)

_TESTS = np.isnan, np.isinf


class NonFinite(NamedTuple):
    """The first op behind a value that made a NaN or an infinity, and the lanes that hold what ops made."""

    op: Op
    lanes: Array


class ValueChecks(Watcher):
    """Of one launch."""

    def __init__(self, launch: Launch, races: Iterable[Race], unwritten: Sequence[UnwrittenLoads]) -> None:
        self.kernel, self.unwritten = launch.kernel, unwritten
        for loads in unwritten:
            loads.are_used = False
        self._found: dict[tuple[str, str, int], tuple[int, Finding]] = {}
        self._racing = {site for race in races if race.both_store for site in race.sites}
        self._stored: dict[tuple[Buffer, int], dict[int, tuple[int, int, Site]]] = {}
        self.disagreeing: set[frozenset[Site]] = set()

    @property
    def findings(self) -> list[Finding]:
        return [finding for _, (_, finding) in sorted(self._found.items())]

    def must_see(self, op: Op) -> bool:
        assert op.access is not None
        has_undefined_lanes = op.access.mask is not None and not op.operands
        return has_undefined_lanes or any(id(op) in loads.unwritten for loads in self.unwritten)

    def watch(self, group: Group, rows: slice) -> Watch:
        return _ProgramsWatch(self, group, rows).see

    def warn(self, kind: str, op: Op, program: int, message: str) -> None:
        key = kind, op.site.file, op.site.line
        if key not in self._found or program < self._found[key][0]:
            text = f"in program {self.kernel.describe(program)}, {message}"
            self._found[key] = program, Finding(kind, "warning", op.site.file, op.site.line, text)

    def warn_if(self, programs: Array, lanes: Array, kind: str, op: Op, message: str) -> None:
        if lanes.any():
            row = lanes.reshape(len(lanes), -1).any(axis=1).argmax()
            self.warn(kind, op, int(programs[row]), message)

    def warn_of_undefined(self, programs: Array, cause: Op, effect: str, lanes: Array) -> None:
        how, repair = CAUSES[cause.name]
        self.warn_if(programs, lanes, "undefined_lane", cause, f"{how}, and {effect}. {repair}.")

    def warn_of_overflow(self, programs: Array, cast: Op, effect: str, lanes: Array) -> None:
        self.warn_if(programs, lanes, "cast_overflow", cast, describe_overflow(cast.dtype, f", and {effect}"))

    def compare_stores(self, op: Op, program: int, elements: Array, values: Array) -> None:
        """Launches with races replay one program at a time, on one thread."""
        assert op.access is not None
        cells = self._stored.setdefault((op.access.tensor.buffer, op.dtype.itemsize), {})
        bits = np.ascontiguousarray(encode(values, op.dtype)).view(f"u{op.dtype.itemsize}")
        for element, value in zip(elements.tolist(), bits.tolist()):
            before = cells.get(element)
            if before and before[0] != value and before[1] != program:
                self.disagreeing.add(frozenset((before[2], op.site)))
                if len(self._racing) == 1:
                    return self._racing.clear()
            cells[element] = value, program, op.site

    def is_racing(self, op: Op) -> bool:
        return op.site in self._racing


class _ProgramsWatch:
    """Of programs that are replayed together. Healthy values cost a few dictionary look-ups."""

    def __init__(self, checks: ValueChecks, group: Group, rows: slice) -> None:
        self.checks, self.group, self.rows, self.count = checks, group, rows, rows.stop - rows.start
        self.programs = group.programs[rows]
        # The flows get no method of this object, since a cycle would keep every batch's lanes alive.
        self.lanes = LaneFlow(group.ops, rows, partial(checks.warn_of_undefined, self.programs))
        self.overflows = LaneFlow(group.ops, rows, partial(checks.warn_of_overflow, self.programs))
        self.unwritten = [
            (loads, LaneFlow(group.ops, rows, partial(_note_use, loads), wary=True))
            for loads in checks.unwritten
        ]
        self.origins: dict[int, tuple[NonFinite | None, NonFinite | None]] = {}  # as in `_TESTS`
        self.infinities_behind: dict[int, Op] = {}  # by the id of an op that made a NaN of them

    @cached_property
    def needed(self) -> set[int]:
        return needed_values(self.group)

    @cached_property
    def last_users(self) -> dict[int, int]:
        return {source: index for index, op in enumerate(self.group.ops) for source in op.sources}

    def see(self, index: int, op: Op, operands: list[Array], value: Array | None, flagged: bool) -> None:
        if self.lanes.undefined:
            self.lanes.follow(index, op, operands)
        may_begin = op.name in CAUSES and (op.name != "atomic" or index in self.needed)
        if may_begin and (lanes := left_undefined(op, operands, self.rows, flagged)) is not None:
            self.lanes.begin(index, op, lanes)
        if self.overflows.undefined:
            self.overflows.follow(index, op, operands)
        if (
            op.name == "cast"
            and _may_overflow(op)
            and (lanes := beyond_range(operands[0], op.dtype)) is not None
        ):
            self.overflows.begin(index, op, lanes)
        if self.unwritten:
            self._follow_unwritten(index, op, operands)
        if op.access is not None:
            if op.name != "load":
                self._see_write(op, operands[-1])
        elif value is not None:
            # Rounding to these types, and NumPy's quickest sum, overflow without raising the processor's flag.
            is_quiet = op.dtype in (F16, F8E5M2) or op.name == "sum"
            flagged = flagged or (is_quiet and not np.isfinite(value).all())
            if (flagged or self.origins) and op.dtype.is_float:
                self._trace_origins(index, op, operands, value, flagged)
        for source in op.sources if self.origins else ():  # or a long loop would keep each iteration's lanes
            if self.last_users[source] == index:
                self.origins.pop(source, None)

    def _follow_unwritten(self, index: int, op: Op, operands: list[Array]) -> None:
        for loads, flow in self.unwritten:
            if loads.are_used:
                continue
            flow.follow(index, op, operands)
            if op.access is not None and (unwritten := loads.unwritten.get(id(op))):
                elements, active = op.access.select(self.rows).lanes(self.count)
                ends = (elements * op.dtype.itemsize + byte for byte in (0, op.dtype.itemsize - 1))
                flow.begin(index, op, active & np.logical_or(*map(unwritten.contains, ends)))

    def _trace_origins(self, index: int, op: Op, operands: list[Array], value: Array, flagged: bool) -> None:
        if not (flagged or any(x.source in self.origins for x in op.operands)) or np.isfinite(value).all():
            return
        nan, infinity = (self._origin(kind, op, operands, value, flagged) for kind in (0, 1))
        self.origins[index] = nan, infinity
        if nan and nan.op is op:
            for source in op.sources:
                if source in self.origins and (given := self.origins[source][1]):
                    self.infinities_behind.setdefault(id(op), given.op)

    def _origin(
        self, kind: int, op: Op, operands: list[Array], value: Array, flagged: bool
    ) -> NonFinite | None:
        """Lane by lane, since a kernel may discard an infinity that it made and store a deliberate one."""
        test = _TESTS[kind]
        bad = np.broadcast_to(test(value), (self.count, *op.shape))
        if not bad.any():
            return None
        causes = []
        for number, operand in enumerate(op.operands):
            if operand.source in self.origins and (origin := self.origins[operand.source][kind]):
                lanes = bad & apply_views(origin.lanes, operand.views) if OPS[op.name].elementwise else bad
                if op.name == "where":
                    lanes = lanes & (operands[0] == (number == 1))
                causes.append(NonFinite(origin.op, lanes))
        if flagged:
            causes.append(NonFinite(op, _new_lanes(bad, [test(x) for x in operands], op)))
        causes = [cause for cause in causes if cause.lanes.any()]
        return NonFinite(causes[0].op, reduce(np.logical_or, (x.lanes for x in causes))) if causes else None

    def _see_write(self, op: Op, values: Array) -> None:
        assert op.access is not None
        source = op.operands[-1].source
        if op.name == "store" and op.shape and (lost := find_collision(self.group, self.rows, op, values)):
            self.checks.warn("colliding_lanes", op, int(self.programs[lost[0]]), lost[1])
        racing = op.name == "store" and self.checks.is_racing(op)
        if not (racing or source in self.origins):
            return
        access = op.access.select(self.rows)
        active = unmasked_lanes(access, self.count)
        if racing:
            lanes = access.lanes(self.count)[0][active], np.broadcast_to(values, active.shape)[active]
            self.checks.compare_stores(op, int(self.programs[0]), *lanes)
        for origin, name in zip(self.origins.get(source, ()), ("a NaN", "an infinity")):
            if origin is not None:
                message = f"this {origin.op.name} first makes {name}, which {reaches_store(op)}."
                if name == "a NaN" and (infinity := self.infinities_behind.get(id(origin.op))):
                    message += f" It is given an infinity that the {infinity.name} at line {infinity.site.line} made."
                stored = apply_views(origin.lanes, op.operands[-1].views) & active
                self.checks.warn_if(self.programs, stored, "non_finite", origin.op, message)


def _may_overflow(cast: Op) -> bool:
    return cast.dtype.kind in "iu" and cast.operands[0].dtype.is_float and not cast.attrs.get("clamps")


def _note_use(loads: UnwrittenLoads, cause: Op, effect: str, lanes: Array) -> None:
    if lanes.any():
        loads.are_used = True


def _new_lanes(bad: Array, bad_operands: list[Array], op: Op) -> Array:
    """Those that the op made, and did not merely pass on from its inputs."""
    if not OPS[op.name].elementwise:
        return bad & (not any(lanes.any() for lanes in bad_operands))
    for lanes in bad_operands:
        bad = bad & ~lanes
    return bad
