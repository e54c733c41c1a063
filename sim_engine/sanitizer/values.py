"""The checks that watch Phase 2: `undefined_lane`, `non_finite`, and whether racing stores agree."""

from collections.abc import Iterable

import numpy as np

from ..dtypes import F8E5M2, F16
from ..findings import Finding
from ..op_log import Launch
from ..ops import OPS, apply_views
from ..program import Group, Op, Site
from ..replay.watching import Watch, Watcher
from ..rounding import Array, encode
from ..tensors import Buffer
from .races import Race
from .undefined_lanes import Undefined, masked_lanes, spread, steered_programs

Origins = tuple[Op | None, Op | None]
"""The first op behind a value that made a NaN, and the first that made an infinity."""


class ValueChecks(Watcher):
    """Of one launch."""

    def __init__(self, launch: Launch, races: Iterable[Race]) -> None:
        self.kernel = launch.kernel
        self._found: dict[tuple[str, str, int], tuple[int, Finding]] = {}
        self._racing = {site for race in races if race.both_store for site in race.sites}
        self._stored: dict[tuple[Buffer, int], dict[int, tuple[int, int, Site]]] = {}
        self.disagreeing: set[frozenset[Site]] = set()

    @property
    def findings(self) -> list[Finding]:
        return [finding for _, (_, finding) in sorted(self._found.items())]

    def must_see(self, op: Op) -> bool:
        return op.access is not None and op.access.mask is not None and not op.operands

    def watch(self, group: Group, rows: slice) -> Watch:
        return _ProgramsWatch(self, group, rows).see

    def warn(self, kind: str, op: Op, program: int, message: str) -> None:
        key = kind, op.site.file, op.site.line
        if key not in self._found or program < self._found[key][0]:
            text = f"in program {self.kernel.describe(program)}, {message}"
            self._found[key] = program, Finding(kind, "warning", op.site.file, op.site.line, text)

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
        self.undefined: dict[int, Undefined] = {}
        self.origins: dict[int, Origins] = {}

    def see(self, index: int, op: Op, operands: list[Array], value: Array | None, flagged: bool) -> None:
        if self.undefined and (op.guards or op.steers):
            self._see_steering(op)
        if op.access is not None:
            if op.name != "load":
                self._see_write(op, operands[-1])
            elif not op.operands or op.operands[0].source in self.undefined:
                self._see_masked_load(index, op)
            return
        if value is None:
            return
        if self.undefined and any(x.source in self.undefined for x in op.operands):
            self._note(index, spread(op, operands, self.undefined, self.count))
        # Rounding to these types, and NumPy's quickest sum, overflow without raising the processor's flag.
        is_quiet = op.dtype in (F16, F8E5M2) or op.name == "sum"
        flagged = flagged or (is_quiet and not np.isfinite(value).all())
        if (flagged or self.origins) and op.dtype.is_float:
            self._trace_origins(index, op, operands, value, flagged)

    def _see_masked_load(self, index: int, op: Op) -> None:
        assert op.access is not None
        lanes, load = masked_lanes(op.access.select(self.rows), self.count), op
        if lanes is not None and op.operands:
            other, load = self.undefined[op.operands[0].source]
            lanes = lanes & apply_views(other, op.operands[0].views)
        if lanes is not None:
            self.undefined[index] = lanes, load

    def _see_steering(self, op: Op) -> None:
        for source in (*op.guards, *op.steers):
            if source not in self.undefined:
                continue
            lanes, load = self.undefined[source]
            if source in op.guards:
                effect = f"decides whether line {op.site.line} runs"
                lanes = lanes if lanes.ndim == 1 else lanes[:0]
            else:
                assert op.access is not None
                effect = f"steers the {op.name} at line {op.site.line}"
                lanes = steered_programs(lanes, op.access.select(self.rows))
            message = f"a masked lane of this load has no defined value, and {effect}. Give the load other=."
            self._warn_if(lanes, "undefined_lane", load, message)

    def _note(self, index: int, undefined: Undefined | None) -> None:
        if undefined is not None:
            self.undefined[index] = undefined

    def _trace_origins(self, index: int, op: Op, operands: list[Array], value: Array, flagged: bool) -> None:
        inherited = [self.origins[x.source] for x in op.operands if x.source in self.origins]
        if not (inherited or flagged) or np.isfinite(value).all():
            return
        origins = []
        for kind, test in enumerate((np.isnan, np.isinf)):
            origin = next((found[kind] for found in inherited if found[kind]), None)
            bad = test(value)
            if not bad.any():
                origin = None
            elif origin is None and flagged and _is_new(bad, [test(x) for x in operands], op):
                origin = op
            origins.append(origin)
        self.origins[index] = origins[0], origins[1]

    def _see_write(self, op: Op, values: Array) -> None:
        source = op.operands[-1]
        racing = op.name == "store" and self.checks.is_racing(op)
        if not (racing or source.source in self.undefined or source.source in self.origins):
            return
        assert op.access is not None
        access, stored = (
            op.access.select(self.rows),
            f"reaches the store to '{op.access.tensor.name}' at line {op.site.line}",
        )
        masked = masked_lanes(access, self.count)
        active = np.ones((self.count, *op.shape), bool) if masked is None else ~masked
        if racing:
            lanes = access.lanes(self.count)[0][active], np.broadcast_to(values, active.shape)[active]
            self.checks.compare_stores(op, int(self.group.programs[self.rows.start]), *lanes)
        if source.source in self.undefined:
            undefined, load = self.undefined[source.source]
            advice = f"a masked lane of this load has no defined value, and {stored}. Give the load other=."
            self._warn_if(apply_views(undefined, source.views) & active, "undefined_lane", load, advice)
        for origin, test, name in zip(
            self.origins.get(source.source, ()), (np.isnan, np.isinf), ("a NaN", "an infinity")
        ):
            if origin is not None:
                message = f"this {origin.name} first makes {name}, which {stored}."
                self._warn_if(test(values) & active, "non_finite", origin, message)

    def _warn_if(self, lanes: Array, kind: str, op: Op, message: str) -> None:
        if lanes.any():
            row = int(lanes.reshape(len(lanes), -1).any(axis=1).argmax())
            self.checks.warn(kind, op, int(self.group.programs[self.rows.start + row]), message)


def _is_new(bad: Array, bad_operands: list[Array], op: Op) -> bool:
    """Whether the op made such lanes, and did not merely pass on those of its inputs."""
    if not OPS[op.name].elementwise:
        return not any(lanes.any() for lanes in bad_operands)
    for lanes in bad_operands:
        bad = bad & ~lanes
    return bool(bad.any())
