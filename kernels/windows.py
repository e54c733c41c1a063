"""Windows that slide over each channel of an image by itself, as in pooling and depthwise convolution.

A rule table picks one of two variants.

- `halo` loads a patch once, with the border that its windows need, and shifts it on the vector unit.
- `taps` loads what each place in the window sees. That reads no pixel twice where windows do not overlap,
  and needs almost no room however large they are.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import tapein
import tapein.language as tl
from tapein import Chip, InputError, Tensor, cdiv, next_power_of_2
from tapein.estimates import Costs, available_chip

from .steps import Step
from .streaming import (
    MOST_LANES,
    REMEMBERED_CHOICES,
    RULES,
    Arithmetic,
    Block,
    Layout,
    Work,
    ranked_blocks,
    tile_count,
    tile_transfer,
)
from .strided import Strided, lanes, locate, tile_index, tile_place
from .tiling import working_bytes

VARIANTS = ("halo", "taps")
_MOST_PATCH_SIDES = 6
_MOST_PLANS = 16
Sizes = int | Sequence[int]


class Window(NamedTuple):
    """Along one axis of the image."""

    size: int
    stride: int
    dilation: int
    before: int  # padding
    after: int
    pixels: int
    outputs: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window passes the last pixel."""
        return max((self.outputs - 1) * self.stride + self.reach - self.before - self.pixels, 0)

    def outputs_of_patch(self, side: int) -> int:
        """A patch that holds the whole axis wraps round, so that one stretch of padding serves both ends."""
        if side >= self.pixels + max(self.before, self.overhang):
            return self.outputs
        return min((side - self.reach) // self.stride + 1, self.outputs)

    def patch_sides(self) -> list[int]:
        """From the least that holds a window to one that holds the axis, or so much of it that its border is slight."""
        sides = [next_power_of_2(self.reach)]
        while self.outputs_of_patch(sides[-1]) < self.outputs and len(sides) < _MOST_PATCH_SIDES:
            sides.append(2 * sides[-1])
        return sides


class WindowPlan(NamedTuple):
    variant: str
    programs: int
    block: Block  # halo: the patch of the input. taps: the outputs, then the window's rows and columns
    step: Block  # the outputs of one tile
    tiles: int = 1  # halo: patches in each program


def _numbers(operator: str, key: str, given: Sizes, counts: tuple[int, ...], least: int) -> tuple[int, ...]:
    values = tuple(given) if isinstance(given, Sequence) else (given,)
    if len(values) not in (1, *counts) or not all(hasattr(x, "__index__") and x >= least for x in values):
        several = " or ".join(map(str, counts))
        raise InputError(
            f"{operator}: {key} must be a whole number, {least} or more, or {several} such, not {given!r}."
        )
    return tuple(map(int, values)) * (counts[-1] // len(values))


def windows_of(
    operator: str,
    x: Tensor,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool = False,
) -> tuple[Window, ...]:
    """Down the image and across it. Four paddings are top, left, bottom and right."""
    if x.ndim != 4:
        raise InputError(f"{operator} needs a tensor of [batch, channels, height, width], not {x.shape}.")
    named = {"the window's size": size, "stride": stride, "dilation": dilation}
    sizes, strides, dilations = (_numbers(operator, key, given, (2,), 1) for key, given in named.items())
    pads = _numbers(operator, "padding", padding, (2, 4), 0)
    windows = []
    for axis, pixels in enumerate(x.shape[2:]):
        window = Window(sizes[axis], strides[axis], dilations[axis], pads[axis], pads[axis + 2], pixels, 0)
        slack = pixels + window.before + window.after - window.reach
        outputs = (cdiv(slack, window.stride) if ceil_mode else slack // window.stride) + 1
        if ceil_mode and (outputs - 1) * window.stride >= pixels + window.before:
            outputs -= 1  # as in PyTorch, no window starts past the image
        if outputs < 1 or not pixels:
            raise InputError(
                f"{operator}: a window that spans {window.reach} does not fit {pixels} pixels and their padding."
            )
        windows.append(window._replace(outputs=outputs))
    return tuple(windows)


@tapein.jit
def patch_index(
    number: tl.tensor, shape: tuple[int, ...], WINDOWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> tuple[list[tl.tensor], list[tl.tensor], tl.tensor]:
    """The indices of the `number`th patch and of its outputs, and which of the outputs are its own."""
    firsts = tile_place(number, shape, STEP)
    patch = [firsts[axis] + lanes(BLOCK[axis], axis, 4) for axis in (0, 1)]
    at, own = [*patch], patch[0] >= 0
    for axis, window in zip((2, 3), WINDOWS):
        patch.append(firsts[axis] * window.stride - window.before + lanes(BLOCK[axis], axis, 4))
        output = lanes(tapein.next_power_of_2(STEP[axis]), axis, 4)
        at.append(firsts[axis] + output)
        own &= output < STEP[axis]
    return patch, at, own


@tapein.jit
def load_padded(x: Strided, at: list[tl.tensor], FILL: tl.constexpr) -> tl.tensor:
    """x[at], with FILL outside the image."""
    pointers, live = locate(x, at)
    return tl.load(pointers, live & (at[2] >= 0) & (at[3] >= 0), other=FILL)


@tapein.jit
def shifted(
    patch: tl.tensor, AXIS: tl.constexpr, TAP: tl.constexpr, WINDOW: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """For each output along AXIS, the lane of the patch that one tap of its window sees."""
    SIDE: tl.constexpr = tapein.next_power_of_2(STEP[AXIS])
    if TAP == 0 and WINDOW.stride == 1 and patch.shape[AXIS] == SIDE:
        return patch
    lane = (lanes(SIDE, AXIS, 4) * WINDOW.stride + TAP * WINDOW.dilation) & (patch.shape[AXIS] - 1)
    return tl.gather(
        patch, tl.broadcast_to(lane, (*patch.shape[:AXIS], SIDE, *patch.shape[AXIS + 1 :])), AXIS
    )


@tapein.jit
def output_index(shape: tuple[int, ...], BLOCK: tl.constexpr) -> list[tl.tensor]:
    """The indices of this program's outputs, with two more axes for the window."""
    return tile_index(tl.program_id(0), (*shape, 1, 1), (*BLOCK[:4], 1, 1))[:4]


@tapein.jit
def load_taps(
    x: Strided,
    at: list[tl.tensor],
    first: tl.tensor,
    WINDOWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FILL: tl.constexpr,
) -> tuple[tl.tensor, list[tl.tensor]]:
    """What the `first`th tile of the window sees for each output, and its rows and columns in the window."""
    taps = tile_index(first, (1, 1, 1, 1, WINDOWS[0].size, WINDOWS[1].size), (1, 1, 1, 1, *BLOCK[4:]))[4:]
    pointers, live = locate(x, at[:2])
    for axis, window, tap in zip((2, 3), WINDOWS, taps):
        pixel = at[axis] * window.stride - window.before + tap * window.dilation
        pointers += pixel * x.strides[axis]
        live &= (at[axis] < window.outputs) & (tap < window.size)
        if window.before or window.overhang:
            live &= (pixel >= 0) & (pixel < window.pixels)
    return tl.load(pointers, live, other=FILL), taps


@tapein.jit
def over_taps(reduce: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """Reduce the two axes of the window to one lane."""
    if x.shape[4:] == (1, 1):
        return x
    return reduce(tl.reshape(x, (*x.shape[:4], 1, x.shape[4] * x.shape[5])), 5, keep_dims=True)


class WindowJob(NamedTuple):
    """What the estimate needs to know of an operator."""

    costs: Costs
    out: Layout
    x: Layout
    windows: tuple[Window, ...]
    weighted: bool

    @property
    def chip(self) -> Chip:
        return self.costs.chip

    def halo(self, block: Block) -> tuple[WindowPlan, Work]:
        """The search takes the patches of each program as a fifth side of the block."""
        block, tiles = block[:4], block[4]
        chip, (down, across), planes = self.chip, self.windows, block[0] * block[1]
        step = (*block[:2], down.outputs_of_patch(block[2]), across.outputs_of_patch(block[3]))
        patch, strip = math.prod(block), planes * block[2] * next_power_of_2(step[3])
        results = strip // block[2] * next_power_of_2(step[2])
        products = down.size * across.size if self.weighted else across.size
        counts = (
            (across.size + 1, patch),
            (across.size + products, strip),
            (down.size, strip),
            (2 * down.size, results),
        )
        cycles = sum(Arithmetic(ops).cycles(chip, size) for ops, size in counts)
        cycles += Arithmetic(3 * (down.size + across.size)).cycles(chip, 1)
        seen = self.x._replace(shape=(*self.x.shape[:2], *map(min, block[2:], self.x.shape[2:])))
        transfers = [tile_transfer(chip, seen, block, tiles), tile_transfer(chip, self.out, step, tiles)]
        held = 4 * (patch + strip * (across.size + 1 if self.weighted else 2) + results)
        held += 12 * block[1] * next_power_of_2(products) * self.weighted
        held += patch * self.x.itemsize * (2 if tiles > 1 else 0)
        plan = WindowPlan("halo", cdiv(tile_count(self.out.shape, step), tiles), block, step, tiles)
        return plan, Work(plan.programs, transfers, tiles * cycles, held, tiles)

    def taps(self, block: Block) -> tuple[WindowPlan, Work]:
        chip, x, windows, size = self.chip, self.x, self.windows, math.prod(block)
        trips = tile_count([window.size for window in windows], block[4:])
        steps = [(w.stride * stride, w.dilation * stride) for w, stride in zip(windows, x.strides[2:])]
        seen = Layout(
            x.itemsize, self._window_shape, (*x.strides[:2], *(step[i] for i in (0, 1) for step in steps))
        )
        transfers = [tile_transfer(chip, seen, block, trips), tile_transfer(chip, self.out, block[:4])]
        held = size * (8 + min(trips, chip.pe.stages) * x.itemsize) + 12 * math.prod(block[:4])
        plan = WindowPlan("taps", tile_count(self.out.shape, block[:4]), block, block[:4])
        cycles = trips * Arithmetic(3 + self.weighted).cycles(chip, size)
        return plan, Work(plan.programs, transfers, cycles, held, trips)

    @property
    def _window_shape(self) -> Block:
        return (*self.out.shape, *(window.size for window in self.windows))

    def halo_ranges(self) -> list[tuple[Block, Block]]:
        """A range of batches and channels for each of the patches that are worth trying."""
        # Several patches to a program pay only where a program's place is slow to come free.
        counts = (1, 4, 16) if self.chip.pe.retire_cycles else (1,)
        options = product(*(window.patch_sides() for window in self.windows), counts)
        return [((1, 1, *x), (*self.out.shape[:2], *x)) for x in options if math.prod(x) <= MOST_LANES]

    def taps_range(self) -> tuple[Block, Block]:
        """A padded window goes one tap at a time, which keeps each mask a rectangle."""
        sizes = (1 if window.before or window.overhang else window.size for window in self.windows)
        return (1,) * 6, (*self.out.shape, *sizes)

    def context(self) -> dict[str, Any]:
        """What the rule table decides by."""
        roomy = (1, 1, *(window.patch_sides()[:2][-1] for window in self.windows))
        return {
            "overlapping": any(w.outputs > 1 and w.reach > w.stride for w in self.windows),
            "halo_fits": math.prod(roomy) <= MOST_LANES
            and self.halo((*roomy, 1))[1].held_bytes <= working_bytes(self.chip),
        }


@functools.lru_cache(maxsize=REMEMBERED_CHOICES)
def _plans(job: WindowJob, variant: str) -> list[WindowPlan]:
    ranges = job.halo_ranges() if variant == "halo" else []
    patches = ranked_blocks(job.chip, ranges, lambda block: job.halo(block)[1])[:_MOST_PLANS]
    # Room is only estimated, so taps stand by in case no patch fits.
    blocks = ranked_blocks(job.chip, [job.taps_range()], lambda block: job.taps(block)[1])
    return [job.halo(block)[0] for block in patches] + [job.taps(block)[0] for block in blocks]


def run_windows(
    step: Step,
    out: Strided,
    x: Strided,
    windows: tuple[Window, ...],
    weighted: bool,
    launch: Callable[[WindowPlan], None],
) -> None:
    """Call `launch` with the best plan of the variant that the rule table picks."""
    if not out.pointer.size:
        return
    if out.pointer.layout == x.pointer.layout:
        raise InputError(f"{step.operator}: out cannot be x, since windows read their neighbours.")
    job = WindowJob(Costs(available_chip(step.device)), Layout.of(out), Layout.of(x), windows, weighted)
    context = {"operator": step.operator, **job.context()}
    step.device.choose(
        _plans(job, step.device.rules.select(RULES, "window_variant", context, VARIANTS)), launch
    )
