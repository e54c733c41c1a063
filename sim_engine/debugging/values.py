"""Any intermediate value of a run, found by its line and recomputed from the log."""

import linecache
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import PurePath

import numpy as np

from ..errors import InputError, suggest
from ..memory_store import MemoryStore
from ..op_log import Launch, OpLog
from ..program import Op
from ..rounding import Array
from ..units import format_shape, plural
from .programs import ProgramLike, parse_program, program_number
from .rerun import as_shown, before_each_launch, locate, recompute

PARTS = ("value", "offsets", "mask")
_ASSIGNMENT = re.compile(r"\s*\(?([\w\s,]+?)\)?\s*(?::[^=]+)?(?:[-+*/%&|^]|//|<<|>>)?=(?!=)")
_MOST_LISTED = 40
_FOLDED = (
    "The log holds no op for index arithmetic that is folded into addresses and masks, for scalars known "
    "at launch, or for a mere change of name or shape. Ask the line of the load or store for part='offsets' "
    "or part='mask', or print the variable under --debug-program."
)


class ValueFinder:
    """Keeps the memory before the launch that was last asked about, so that more questions are quick."""

    def __init__(self, log: OpLog, is_library: Callable[[str], bool]) -> None:
        self.launches, self.log, self.is_library = log.launches, log, is_library
        self._before: tuple[Launch, MemoryStore] | None = None
        self._places = [
            {
                (op.site.file, op.site.line)
                for group in x.kernel.groups
                for op in group.ops
                if _holds_value(op)
            }
            for x in self.launches
        ]

    def find(
        self,
        line: int,
        program: ProgramLike,
        iteration: int,
        name: str | None,
        launch: int | str | None,
        file: str | None,
        part: str,
    ) -> Array:
        if part not in PARTS:
            raise InputError(f"values: unknown part '{part}'. {suggest(str(part), PARTS)}")
        for key, given in (("line", line), ("iteration", iteration)):
            if not isinstance(given, int | np.integer):
                raise InputError(f"values: {key} must be a whole number, not {given!r}.")
        numbers = self._launches_named(launch)
        file = self._file_of(line, file, numbers)
        found, number = self._first_with(program, [i for i in numbers if (file, line) in self._places[i]])
        group, row = locate(found.kernel, number)
        where = f"{file}:{line} in program {found.kernel.describe(number)} of '{found.kernel.name}'"
        indices = _choose_ops(group.ops, file, line, name, part, where)
        if not -len(indices) <= iteration < len(indices):
            raise InputError(
                f"{where} runs {plural(len(indices), 'time')}, so it has no iteration {iteration}. "
                f"Give 0 to {len(indices) - 1}, or -1 for the last."
            )
        index = indices[iteration]
        op = group.ops[index]
        if part != "value" and op.access:
            elements, active = op.access.select(slice(row, row + 1)).lanes(1)
            first = op.access.tensor.offset * op.access.tensor.dtype.itemsize // op.dtype.itemsize
            return np.array(active[0] if part == "mask" else elements[0] - first)
        return as_shown(
            recompute(found, self._memory_before(found), number, {index})[index], op.shape, op.dtype
        )

    def _launches_named(self, launch: int | str | None) -> list[int]:
        names = [x.kernel.name for x in self.launches]
        if not names:
            raise InputError("values: no kernel was launched.")
        if isinstance(launch, str) and launch not in names:
            raise InputError(f"values: no kernel '{launch}' was launched. {suggest(launch, set(names))}")
        if launch is None or isinstance(launch, str):
            return [number for number, name in enumerate(names) if launch in (None, name)]
        if not isinstance(launch, int | np.integer) or not -len(names) <= launch < len(names):
            listed = _listed(f"{number} ({name})" for number, name in enumerate(names))
            raise InputError(f"values: there is no launch {launch!r}. The launches are {listed}.")
        return [launch]

    def _file_of(self, line: int, given: str | None, numbers: list[int]) -> str:
        lines: dict[str, list[int]] = {}
        for file, number in sorted({place for i in numbers for place in self._places[i]}):
            lines.setdefault(file, []).append(number)
        if given is None:
            files = [file for file in lines if not self.is_library(file)] or list(lines)
        else:
            ending = PurePath(given).parts
            files = [file for file in lines if PurePath(file).parts[-len(ending) :] == ending]
            if not files:
                raise InputError(f"values: no kernel is in '{given}'. The files are {_listed(lines)}.")
        matching = [file for file in files if line in lines[file]]
        if len(matching) > 1:
            raise InputError(f"values: line {line} has ops in {_listed(matching)}. Choose one with file=.")
        if not matching:
            known = "".join(f"\n  {file}: {_listed(numbers)}" for file, numbers in lines.items())
            raise InputError(f"values: line {line} has no op. {_FOLDED} The lines with ops are:{known}")
        return matching[0]

    def _first_with(self, program: ProgramLike, numbers: list[int]) -> tuple[Launch, int]:
        ids = parse_program(program, "values: program")
        for launch in (self.launches[number] for number in numbers):
            if (found := program_number(ids, launch.kernel.grid, launch.kernel.chips)) is not None:
                return launch, found
        raise InputError(
            f"values: there is no program {program}. {describe_grids(self.launches[i] for i in numbers)}"
        )

    def _memory_before(self, launch: Launch) -> MemoryStore:
        if self._before is None or self._before[0] is not launch:
            store = MemoryStore()
            next(entry for entry in before_each_launch(self.log, store) if entry is launch)
            self._before = launch, store
        return self._before[1]


def describe_grids(launches: Iterable[Launch]) -> str:
    grids = dict.fromkeys(f"{format_shape(x.kernel.grid)} for '{x.kernel.name}'" for x in launches)
    return f"Ids count from 0, and the grid is {_listed(grids)}."


def _listed(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    more = len(texts) - _MOST_LISTED
    return ", ".join(texts[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def _holds_value(op: Op) -> bool:
    return op.has_value or op.name == "store"


def _choose_ops(ops: list[Op], file: str, line: int, name: str | None, part: str, where: str) -> list[int]:
    """The op that answers the question, for each time that the program runs the line."""
    on_line = [
        i for i, op in enumerate(ops) if (op.site.line, op.site.file) == (line, file) and _holds_value(op)
    ]
    if not on_line:
        lines = _listed(sorted({op.site.line for op in ops if op.site.file == file})) or "none"
        raise InputError(f"{where} is never reached, though other programs reach it. Its lines are {lines}.")
    if part != "value" and not (on_line := [i for i in on_line if ops[i].access]):
        raise InputError(f"{where} has no load, store or atomic, so it has no {part}.")
    names = dict.fromkeys(word for i in on_line for word in _names_of(ops[i]))
    if name is not None:
        if name not in names:
            raise InputError(f"{where} has no variable, op or tensor '{name}'. It has {_listed(names)}.")
        return [i for i in on_line if name in _names_of(ops[i])]
    match = _ASSIGNMENT.match(linecache.getline(file, line)) if part == "value" else None
    targets = re.findall(r"\w+", match[1]) if match else []
    for target in reversed(targets):
        if labelled := [i for i in on_line if ops[i].label == target]:
            return labelled
    if targets and _is_statement(file, line) and not any(ops[i].label for i in on_line):
        raise InputError(
            f"{where}: '{targets[-1]}' is not the result of an op of this line. {_FOLDED} "
            f"If a function returns it, ask for that function's line. name= gives the line's own ops: {_listed(names)}."
        )
    return _last_of_each_visit(ops, on_line)


def _is_statement(file: str, line: int) -> bool:
    """Whether the line begins a statement, and is not a keyword argument of one."""
    return not linecache.getline(file, line - 1).partition("#")[0].rstrip().endswith(("(", ","))


def _names_of(op: Op) -> list[str]:
    return [word for word in (op.label, op.name, op.access and op.access.tensor.name) if word]


def _last_of_each_visit(ops: list[Op], on_line: list[int]) -> list[int]:
    """A visit of a line ends with an assignment or a store, or where its first op comes round again."""
    ends, first = [], ops[on_line[0]]
    for index, following in pairwise(on_line):
        op, after = ops[index], ops[following]
        has_left = op.site is not after.site or following > index + 1 or op.name == "load"
        comes_round = after.site is first.site and after.name == first.name and has_left
        if op.label or op.writes_memory or comes_round:
            ends.append(index)
            first = after
    return [*ends, on_line[-1]]
