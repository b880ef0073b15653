"""Resizing a frame: each new pixel is the mean of bilinear samples that lie at most two old pixels apart."""

from typing import NamedTuple

import numpy as np
from onnx import helper

from nms_onnx.ir.builder import FLOAT, INT64, Builder, Dim, Tensor, is_one
from nms_onnx.ir.editor import declare_value

# The frame becomes float a band of rows at a time, which keeps 1080p in the cache and 8K out of a gigabyte.
_BANDS = 8


class Side(NamedTuple):
    """One side of a frame: its length before and after, and the samples that each new pixel averages."""

    before: Dim
    after: Dim
    samples: Dim


def plan_side(before: Dim, after: Dim, antialias: bool) -> Side:
    return Side(before, after, (before + after * 2 - 1) // (after * 2) if antialias else 1)


def resample_by_rows(image: Tensor, batch: Dim, channels: int, across: Side, down: Side) -> Tensor:
    """Float [B,C,h,w] from uint8 [B,H,W,C], for CPUs: they gather and add whole rows quicker than they run Resize."""
    if isinstance(across.before, int) and (across.before, down.before) == (across.after, down.after):
        return image.transpose(0, 3, 1, 2).cast(FLOAT)
    g, band = image.g, (down.after + (_BANDS - 1)) // _BANDS
    rows, row_weights = _taps(g, down, band * _BANDS)  # those past the last row are cut off below
    rows, row_weights = rows.reshape(_BANDS, band, -1), row_weights.reshape(_BANDS, band, 1, -1)
    columns, column_weights = _taps(g, across, across.after)
    lines, bands = image.reshape(batch, down.before, -1), []
    for number in range(_BANDS):
        shorter = row_weights.take(number) @ lines.take(rows.take(number), 1).cast(FLOAT)  # [B,band,1,W x C]
        turned = shorter.reshape(batch, band, -1).transpose(0, 2, 1).reshape(batch, across.before, -1)
        narrower = column_weights @ turned.take(columns, 1)  # [B,w,1,C x band]
        upright = narrower.reshape(batch, across.after, -1).transpose(0, 2, 1)
        bands.append(upright.reshape(batch, channels, band, across.after))
    return g.concat(bands, 2).slice(0, down.after, 2)


def resample_if_needed(image: Tensor, batch: Dim, channels: int, across: Side, down: Side) -> Tensor:
    """The same behind an If, for tiles: most have the network's size, and their model has control flow anyway."""
    g, as_it_is, resized = image.g, image.g.subgraph(), image.g.subgraph()
    # An operation joins the graph of its first operand, so the branch needs its own view of each length.
    inner = (Side(*(x if isinstance(x, int) else resized.tensor(x.name) for x in side)) for side in (across, down))
    results = (
        as_it_is.tensor(image.name).transpose(0, 3, 1, 2).cast(FLOAT),
        resample_by_rows(resized.tensor(image.name), batch, channels, *inner),
    )
    yes, no = (
        helper.make_graph(x.g.nodes, g.fresh_name("branch"), [], [declare_value(x.name, FLOAT)]) for x in results
    )
    fits = g.vector(across.before).equals(g.vector(across.after)) & g.vector(down.before).equals(g.vector(down.after))
    return g.op("If", fits, then_branch=yes, else_branch=no)


def _taps(g: Builder, side: Side, count: Dim) -> tuple[Tensor, Tensor]:
    """For `count` new pixels: the old ones that each reads [count,T], and their weights [count,1,T]."""
    before, after, samples = (g.vector(length).cast(FLOAT) for length in side)
    last = before - 1.0
    # The step must be exactly 1 where a side keeps its length, but OpenVINO's 425 / 425 is 0.99999994.
    step = (before - after * samples) / (after * samples) + 1.0
    centres = (g.arange(count * side.samples).cast(FLOAT) + 0.5) * step
    position = (centres - 0.5).apply("Relu").apply("Min", last).reshape(count, -1)
    first = position.apply("Floor")
    second, share = (first + 1.0).apply("Min", last), position - first
    weights = g.concat([1.0 - share, share], 1) / samples
    # A side that keeps its length has no share for the second pixel, and half the work.
    needed = g.vector(side.samples) * 2 - g.vector(side.before).equals(g.vector(side.after)).cast(INT64)
    return g.concat([first, second], 1).cast(INT64).slice(0, needed, 1), weights.slice(0, needed, 1).unsqueeze(1)


def resample_planes(image: Tensor, batch: Dim, channels: int, across: Side, down: Side) -> Tensor:
    """The same for accelerators, which do no more with uint8 than cast it, and have a kernel for Resize."""
    g = image.g
    unused = np.zeros(0, np.float32)  # ONNX Runtime's mobile checker takes an input that is left out for a dynamic one
    sizes = g.vector(batch, channels, down.after * down.samples, across.after * across.samples)
    planes = image.cast(FLOAT).transpose(0, 3, 1, 2).apply("Resize", unused, unused, sizes, mode="linear")
    if is_one(down.samples) and is_one(across.samples):
        return planes
    if isinstance(down.samples, int) and isinstance(across.samples, int):
        window = [down.samples, across.samples]
        return planes.apply("AveragePool", kernel_shape=window, strides=window)
    narrower = planes.reshape(batch, -1, across.after, across.samples).reduce("ReduceMean", 3, keep=False)
    shorter = narrower.reshape(batch, -1, down.samples, across.after).reduce("ReduceMean", 2, keep=False)
    return shorter.reshape(batch, channels, down.after, across.after)
