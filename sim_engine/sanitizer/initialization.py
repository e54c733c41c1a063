"""The `uninitialized_read` and `unwritten_output` checks: which bytes of each `empty` tensor are written."""

from dataclasses import dataclass, field

import numpy as np

from ..access import Access
from ..findings import Finding
from ..op_log import Allocate, Entry, Expectation, Free, HostWrite, Launch
from ..program import Site
from ..rounding import Array
from ..runs import Runs, byte_runs
from ..tensors import Buffer, TensorView
from ..uses import Use, uses_by_buffer
from .intervals import MOST_RUNS, ByteSet, Touches, name_element
from .races import gave_up


@dataclass
class _Written:
    """Writes are turned into bytes only when something asks."""

    known: ByteSet = field(default_factory=lambda: ByteSet.of([], []))
    pending: list[Use] = field(default_factory=list)
    last_store: Site | None = None

    def add(self, runs: list[Runs]) -> None:
        self.known = ByteSet.of(
            [self.known.starts, *(x.starts for x in runs)], [self.known.stops, *(x.stops for x in runs)]
        )

    def covers(self, start: int, stop: int) -> bool:
        return bool(self.known.covered_until(np.array([max(start, 0)]))[0] >= stop)


def _runs_of(tensor: TensorView) -> Runs:
    low, high = tensor.reach
    base = np.array([tensor.offset])
    return byte_runs(Access(tensor, tensor.dtype, tensor.shape, base, tensor.strides, low=low, high=high), 1)


class InitializationCheck:
    """Feed it the entries of a log in order."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._partly_written: dict[Buffer, _Written] = {}
        self._last_site = Site("", 0)

    def see(self, entry: Entry) -> None:
        if isinstance(entry, Allocate):
            if entry.buffer.nbytes and not entry.buffer.is_semaphore:
                self._partly_written[entry.buffer] = _Written()
        elif isinstance(entry, Free):
            self._partly_written.pop(entry.buffer, None)
        elif isinstance(entry, Launch):
            self._see_launch(entry)
        elif entry.tensor.size and (written := self._up_to_date(entry.tensor.buffer)):
            if isinstance(entry, HostWrite):
                written.add([_runs_of(entry.tensor)])
            elif isinstance(entry, Expectation):
                self._check_output(entry.tensor, written)

    def forget(self) -> None:
        """Let go of the findings, and of the launches whose writes have not been looked at."""
        self.findings = []
        for buffer in [buffer for buffer, written in self._partly_written.items() if written.pending]:
            self._up_to_date(buffer)

    def _up_to_date(self, buffer: Buffer) -> _Written | None:
        """None if the buffer is wholly written."""
        written = self._partly_written.get(buffer)
        if written is None:
            return None
        if sum(use.run_count() for use in written.pending) > MOST_RUNS:
            self._give_up(written.pending[0])
            return None
        if written.pending:
            written.add([use.runs() for use in written.pending])
            written.pending.clear()
        if written.covers(0, buffer.nbytes):
            del self._partly_written[buffer]
            return None
        return written

    def _give_up(self, use: Use) -> None:
        self.findings.append(gave_up(use, "unwritten elements"))
        del self._partly_written[use.access.tensor.buffer]

    def _see_launch(self, launch: Launch) -> None:
        self._last_site = next(
            (group.ops[-1].site for group in launch.kernel.groups if group.ops), self._last_site
        )
        for buffer, uses in uses_by_buffer(launch.kernel, self._partly_written).items():
            reads = [use for use in uses if use.op.name == "atomic" or use.is_needed]
            writes = [use for use in uses if use.op.writes_memory]
            if reads and (written := self._up_to_date(buffer)):
                self._check_reads(launch, reads, writes, written)
            if writes and buffer in self._partly_written:
                self._partly_written[buffer].pending += writes
                self._partly_written[buffer].last_store = writes[-1].op.site

    def _check_reads(self, launch: Launch, reads: list[Use], writes: list[Use], written: _Written) -> None:
        doubtful: dict[Site, list[Use]] = {}
        for use in reads:
            read, item = use.access, use.access.dtype.itemsize
            if not written.covers(read.low * item, min(read.high * item, read.tensor.buffer.nbytes)):
                doubtful.setdefault(use.op.site, []).append(use)
        if not writes:
            for alike in doubtful.values():
                self._check_site(launch, alike, written)
            return
        suspects = {id(use) for alike in doubtful.values() for use in alike}
        uses = sorted({id(use): use for use in (*reads, *writes)}.values(), key=lambda use: use.index)
        if not suspects:
            return
        if sum(use.run_count() for use in uses) > MOST_RUNS:
            return self._give_up(uses[0])
        touches = Touches.of(uses, launch)
        is_read = np.array([id(use) in suspects for use in uses])[touches.use]
        for byte, access in touches.pieces([written.known.starts, written.known.stops]):
            # Only the first access to a piece can find it unwritten, or else an earlier read did too.
            first = np.r_[True, byte[1:] != byte[:-1]] & is_read[access]
            stale = np.flatnonzero(first & (written.known.covered_until(byte) == byte))
            for position in stale[np.unique(touches.use[access[stale]], return_index=True)[1]].tolist():
                found = access[position]
                self._report(
                    launch, uses[touches.use[found]], int(touches.program[found]), int(byte[position])
                )

    def _check_site(self, launch: Launch, uses: list[Use], written: _Written) -> None:
        budget = MOST_RUNS
        for use in uses:
            if not len(written.known.starts):  # any lane will do, so list one program's
                lows, highs = use.access.spans(len(use.group))
                row = int(np.argmax(lows < highs))
                runs = byte_runs(use.access.select(slice(row, row + 1)), 1)
                runs = Runs(runs.starts, runs.stops, runs.rows + row)
            elif (budget := budget - use.run_count()) < 0:
                return self.findings.append(gave_up(use, "unwritten elements"))
            else:
                runs = use.runs()
            gaps: Array = written.known.covered_until(runs.starts)
            for run in np.flatnonzero(gaps < runs.stops)[:1].tolist():
                return self._report(launch, use, int(use.group.programs[runs.rows[run]]), int(gaps[run]))

    def _report(self, launch: Launch, use: Use, program: int, byte: int) -> None:
        message = (
            f"program {launch.kernel.describe(program)} reads {name_element(use.access.tensor, byte)}, which nothing "
            "has written. Write it first, or make the tensor with dev.zeros or dev.random."
        )
        self.findings.append(
            Finding("uninitialized_read", "error", use.op.site.file, use.op.site.line, message)
        )

    def _check_output(self, tensor: TensorView, written: _Written) -> None:
        runs = _runs_of(tensor)
        gaps = written.known.covered_until(runs.starts)
        missing = gaps[gaps < runs.stops]
        if len(missing):
            site = written.last_store or self._last_site
            message = (
                f"{name_element(tensor, int(missing.min()))} is checked, but no program wrote it. Look for an early "
                "return, a narrow mask or a small grid, or make the tensor with dev.zeros."
            )
            self.findings.append(Finding("unwritten_output", "error", site.file, site.line, message))
