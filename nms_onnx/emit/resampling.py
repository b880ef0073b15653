"""Resizing a frame: each new pixel is the mean of bilinear samples that lie at most two old pixels apart."""

from typing import NamedTuple

import numpy as np

from nms_onnx.ir.builder import FLOAT, INT64, Builder, Dim, Tensor, is_one

# The frame becomes float a band of rows at a time, which keeps 1080p in the cache and 8K out of a gigabyte.
_BANDS = 8


class Storage(NamedTuple):
    """Pixel i of a side lies at (first + i x direction) // shared_by x step + offset, among `length` rows or cells."""

    length: Dim
    first: Dim
    direction: Dim
    shared_by: int
    step: int = 1
    offset: Dim = 0


class Side(NamedTuple):
    """One side of a frame: its length before and after, and the samples that each new pixel averages."""

    before: Dim
    after: Dim
    samples: Dim
    storage: Storage | None = None  # None: the image holds these pixels in order, and no others
    part: tuple[Dim, Dim] | None = None  # the first and the number of the new pixels, if only some are wanted

    @property
    def wanted(self) -> Dim:
        return self.part[1] if self.part else self.after


def plan_side(before: Dim, after: Dim, antialias: bool) -> Side:
    return Side(before, after, (before + after * 2 - 1) // (after * 2) if antialias else 1)


def resample_by_rows(
    image: Tensor, batch: Dim, channels: int, across: Side, down: Side, band_count: int = _BANDS, swap: bool = False
) -> Tensor:
    """Float [B,C,h,w] from uint8 [B,H,W,C], for CPUs: they gather and add whole rows quicker than they run Resize.

    With `swap` it is [B,C,w,h], which costs less.
    """
    keeps_size = isinstance(across.before, int) and (across.before, down.before) == (across.after, down.after)
    if keeps_size and not (across.storage or across.part):
        return image.transpose(0, 3, 1, 2).cast(FLOAT)
    g, band = image.g, (down.wanted + (band_count - 1)) // band_count
    rows, row_weights = _taps(g, down, band * band_count)  # those past the last row are cut off below
    rows, row_weights = rows.reshape(band_count, band, -1), row_weights.reshape(band_count, band, 1, -1)
    columns, column_weights = _taps(g, across, across.wanted)
    width, height = (side.storage.length if side.storage else side.before for side in (across, down))
    lines, bands = image.reshape(batch, height, -1), []
    if across.part:  # only the columns that it reads become floats
        left, right = (
            columns.cast(FLOAT).reshape(-1).reduce(name, 0).cast(INT64) for name in ("ReduceMin", "ReduceMax")
        )
        columns, width = columns - left, right + 1 - left
    for number in range(band_count):
        weights, pixels = row_weights.take(number), lines.take(rows.take(number), 1)
        if across.part:
            pixels = pixels.slice(left * channels, (right + 1) * channels, 3)
        shorter = weights @ pixels.cast(FLOAT)  # [B,band,1,W x C]
        turned = shorter.reshape(batch, band, -1).transpose(0, 2, 1).reshape(batch, width, -1)
        narrower = column_weights @ turned.take(columns, 1)  # [B,w,1,C x band]
        if swap:
            bands.append(narrower.reshape(batch, across.wanted, channels, band).transpose(0, 2, 1, 3))
        else:
            upright = narrower.reshape(batch, across.wanted, -1).transpose(0, 2, 1)
            bands.append(upright.reshape(batch, channels, band, across.wanted))
    axis = 3 if swap else 2
    return g.concat(bands, axis).slice(0, down.wanted, axis) if band_count > 1 else bands[0]


def resample_if_needed(image: Tensor, batch: Dim, channels: int, across: Side, down: Side) -> Tensor:
    """The same behind an If, for tiles: most have the network's size, and their model has control flow anyway."""
    g, as_it_is, resized = image.g, image.g.subgraph(), image.g.subgraph()

    def inside(side: Side) -> Side:
        """An operation joins the graph of its first operand, so the branch needs its own view of each length."""
        before, after, samples = (x if isinstance(x, int) else resized.tensor(x.name) for x in side[:3])
        return Side(before, after, samples)

    results = (
        as_it_is.tensor(image.name).transpose(0, 3, 1, 2).cast(FLOAT),
        resample_by_rows(resized.tensor(image.name), batch, channels, inside(across), inside(down)),
    )
    fits = g.vector(across.before).equals(g.vector(across.after)) & g.vector(down.before).equals(g.vector(down.after))
    return g.branch(fits, *results)


def _taps(g: Builder, side: Side, count: Dim) -> tuple[Tensor, Tensor]:
    """For `count` new pixels: the old ones that each reads [count,T], and their weights [count,1,T]."""
    before, after, samples = (g.vector(length).cast(FLOAT) for length in side[:3])
    last = before - 1.0
    # The step must be exactly 1 where a side keeps its length, but OpenVINO's 425 / 425 is 0.99999994.
    step = (before - after * samples) / (after * samples) + 1.0
    numbers = g.arange(count * side.samples) + (side.part[0] * side.samples if side.part else 0)
    centres = (numbers.cast(FLOAT) + 0.5) * step
    position = (centres - 0.5).apply("Relu").apply("Min", last).reshape(count, -1)
    first = position.apply("Floor")
    second, share = (first + 1.0).apply("Min", last), position - first
    weights = g.concat([1.0 - share, share], 1) / samples
    # A side that keeps its length has no share for the second pixel, and half the work.
    needed = g.vector(side.samples) * 2 - g.vector(side.before).equals(g.vector(side.after)).cast(INT64)
    pixels, weights = g.concat([first, second], 1).cast(INT64).slice(0, needed, 1), weights.slice(0, needed, 1)
    if side.storage:
        pixels, weights = _locate(pixels, weights, side.storage)
    return pixels, weights.unsqueeze(1)


def _locate(pixels: Tensor, weights: Tensor, storage: Storage) -> tuple[Tensor, Tensor]:
    """The same taps [count,T] as places in the image. Those that read one place become one, which saves most work."""
    g, weights = pixels.g, weights.transpose(1, 0)  # operators are slow along so short a last axis
    places = ((pixels.transpose(1, 0) * storage.direction + storage.first) // storage.shared_by).cast(FLOAT)
    low, high = places.reduce("ReduceMin", 0), places.max(0)
    run = low + g.arange((high - low).max(1).reshape(1).cast(INT64) + 1).cast(FLOAT).unsqueeze(1)
    merged = ((1.0 - (places - run.unsqueeze(1)).apply("Abs")).apply("Relu") * weights).sum(1, keep=False)
    return (run.apply("Min", high).cast(INT64) * storage.step + storage.offset).transpose(1, 0), merged.transpose(1, 0)


def resample_planes(image: Tensor, batch: Dim, channels: int, across: Side, down: Side) -> Tensor:
    """The same for accelerators, which do no more with uint8 than cast it, and have a kernel for Resize."""
    g = image.g
    sizes = g.vector(batch, channels, down.after * down.samples, across.after * across.samples)
    planes = image.cast(FLOAT)
    if across.storage and down.storage:
        planes = _unpack_side(planes.reshape(batch, down.storage.length, -1, channels), 1, down)
        planes = _unpack_side(planes, 2, across)
    unused = np.zeros(0, np.float32)  # ONNX Runtime's mobile checker takes an input that is left out for a dynamic one
    planes = planes.transpose(0, 3, 1, 2).apply("Resize", unused, unused, sizes, mode="linear")
    if is_one(down.samples) and is_one(across.samples):
        return planes
    if isinstance(down.samples, int) and isinstance(across.samples, int):
        window = [down.samples, across.samples]
        return planes.apply("AveragePool", kernel_shape=window, strides=window)
    narrower = planes.reshape(batch, -1, across.after, across.samples).reduce("ReduceMean", 3, keep=False)
    shorter = narrower.reshape(batch, -1, down.samples, across.after).reduce("ReduceMean", 2, keep=False)
    return shorter.reshape(batch, channels, down.after, across.after)


def _unpack_side(image: Tensor, axis: int, side: Side) -> Tensor:
    """`image` with just the side's pixels along `axis`, which are not mirrored. Every length is a constant."""
    assert side.storage and isinstance(side.before, int)
    length, first, _, shared_by, step, offset = side.storage
    places = np.array([(first + i) // shared_by * step + offset for i in range(side.before)], np.int32)
    if (np.diff(places) != 1).any():
        return image.take(places, axis)
    return image if len(places) == length else image.slice(int(places[0]), int(places[-1]) + 1, axis)
