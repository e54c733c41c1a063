"""GridSample: reading an image at places that another tensor holds."""

from typing import Any

import numpy as np

import tapein
import tapein.language as tl
from tapein import Tensor

from ...steps import widened
from ...streaming import Arithmetic, stream
from ...strided import Strided, aligned, load_tile, locate, store_tile, tile_index
from .registry import Call, operator


@tapein.jit
def _pixels(place: tl.tensor, size: Any, SETTINGS: tl.constexpr) -> list[tuple[tl.tensor, Any]]:
    """Along one axis, the pixels that a place from -1 to 1 mixes, with their weights."""
    is_nearest, clamps, aligns_corners = SETTINGS
    place = place.to(tl.float32) + 1
    place = place / 2 * (size - 1) if aligns_corners else (place * size - 1) / 2
    margin = 0 if clamps else 2  # further out every pixel is padding, and an integer could overflow
    place = tl.minimum(tl.maximum(place, -margin), size - 1 + margin)
    if is_nearest:
        return [(tl.extra.libdevice.rint(place).to(tl.int64), 1.0)]
    first = tl.floor(place)
    return [(first.to(tl.int64), first + 1 - place), (first.to(tl.int64) + 1, place - first)]


@tapein.jit
def grid_sample_kernel(
    out: Strided,
    image: Strided,
    grid: tuple[Strided, Strided],
    sizes: tuple[Any, Any],
    strides: tuple[Any, Any],
    SETTINGS: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tile_index(tl.program_id(0), out.shape, BLOCK)
    corner, _ = locate(image, at)
    live, total = locate(out, at)[1], 0.0
    across = _pixels(load_tile(grid[1], at), sizes[1], SETTINGS)
    for y, y_weight in _pixels(load_tile(grid[0], at), sizes[0], SETTINGS):
        for x, x_weight in across:
            inside = live & (y >= 0) & (y < sizes[0]) & (x >= 0) & (x < sizes[1])
            pixel = tl.load(corner + y * strides[0] + x * strides[1], inside, other=0)
            total += widened(pixel, MATH) * (y_weight * x_weight)
    store_tile(out, at, total)


@operator("GridSample")
def grid_sample(
    call: Call,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    for key, value, known in (
        ("mode", mode, ("linear", "bilinear", "nearest")),
        ("padding_mode", padding_mode, ("zeros", "border")),
        ("the number of axes", x.ndim, (4,)),
    ):
        if value not in known:
            call.refuse(key, value)
    if grid.is_placeholder:
        x.device.assume(grid, np.random.default_rng(x.device.seed).uniform(-1, 1, grid.shape))
    step = call.step("resize", x)
    out = call.empty(step.output, like=x)
    corners = x.as_strided(out.shape, (*x.strides[:2], 0, 0))
    target, image, *places = aligned(out, corners, grid[:, None, ..., 1], grid[:, None, ..., 0])
    settings = mode == "nearest", padding_mode == "border", bool(align_corners)
    arguments = (
        target,
        image._replace(pointer=x),
        tuple(places),
        x.shape[2:],
        x.strides[2:],
        settings,
        step.math,
    )
    # To the estimate, the pixels lie far apart.
    pixels, taps = (
        Strided(x, target.shape, tuple(s or x.size + 4096 for s in image.strides)),
        1 if settings[0] else 4,
    )
    stream(
        x.device,
        [target, *[pixels] * taps, *places],
        Arithmetic(6 * taps),
        lambda programs, block: grid_sample_kernel[programs](*arguments, block),
        temporaries=4,
    )
    return out
