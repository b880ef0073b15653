"""Resizing a frame: each new pixel is the mean of bilinear samples that lie at most two old pixels apart."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.ir.builder import FLOAT, INT64, Builder, Dim, Tensor, is_one

# The frame becomes float a band of rows at a time, which keeps 1080p in the cache and 8K out of a gigabyte.
_BANDS = 8
_GROUP = 16  # new pixels in one row of a product, which fills the vector registers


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
    gain: float = 1.0  # multiplies the new pixels

    @property
    def wanted(self) -> Dim:
        return self.part[1] if self.part else self.after


def plan_side(before: Dim, after: Dim, antialias: bool) -> Side:
    return Side(before, after, (before + after * 2 - 1) // (after * 2) if antialias else 1)


def resample_by_rows(
    image: Tensor,
    batch: Dim,
    channels: int,
    across: Side,
    down: Side,
    band_count: int = _BANDS,
    swap: bool = False,
    order: Sequence[int] | None = None,
) -> Tensor:
    """Float [B,C,h,w] from uint8 [B,H,W,C], for CPUs: they gather and add whole rows quicker than they run Resize.

    With `swap` it is [B,C,w,h]. `order` lists the channels to return, if those are not all in their own order.
    """
    picked = list(order or range(channels))

    def keep(g: Builder) -> Tensor:
        planes = _pick(g.tensor(image.name).transpose(0, 3, 1, 2), picked, channels).cast(FLOAT) * down.gain
        return planes.transpose(0, 1, 3, 2) if swap else planes

    def resample(g: Builder) -> Tensor:
        pixels, count, columns, side = _inside(g, (image, batch, across, down))
        band = (side.wanted + (band_count - 1)) // band_count
        rows, weights = _taps(g, side, band * band_count)  # those past the last row are cut off later
        lines = pixels.reshape(count, side.storage.length if side.storage else side.before, -1)
        rows, weights = rows.reshape(band_count, band, -1), weights.reshape(band_count, band, 1, -1)
        bands = _Bands(lines, rows, weights, band_count, band, side.wanted, count, channels, picked)
        return _choose(
            g,
            _list_misfits(g, bands, columns),
            lambda inner: _narrow_by_whole_factor(_inside(inner, bands), _inside(inner, columns), swap),
            lambda inner: _narrow_by_columns(_inside(inner, bands), _inside(inner, columns), swap),
        )

    if across.storage or across.part or (isinstance(across.samples, int) and across.samples > 1):
        return resample(image.g)
    return _choose(image.g, [across.before - across.after, down.before - down.after], keep, resample)


def _choose(
    g: Builder, lengths: list[Dim], yes: Callable[[Builder], Tensor], no: Callable[[Builder], Tensor]
) -> Tensor:
    """What `yes` builds where all `lengths` are 0, and otherwise what `no` does: an If, unless that is known now."""
    unknown = [each for each in lengths if isinstance(each, Tensor)]
    if any(each for each in lengths if isinstance(each, int)):
        return no(g)
    if not unknown:
        return yes(g)
    is_zero = g.vector(*unknown).cast(FLOAT).apply("Abs").sum(0) < 0.5
    return g.branch(is_zero, yes(g.subgraph()), no(g.subgraph()))


def _pick(planes: Tensor, order: list[int], channels: int) -> Tensor:
    return planes if order == list(range(channels)) else planes.take(order, 1)


class _Bands(NamedTuple):
    """A frame, and the taps that give each band of it its new height."""

    lines: Tensor  # uint8 [B,H,W x C]
    rows: Tensor  # [bands,band,T]
    weights: Tensor  # [bands,band,1,T]
    number: int
    band: Dim
    height: Dim  # that is wanted, which the last bands may pass
    batch: Dim
    channels: int
    order: list[int]

    @property
    def last_band(self) -> Dim:
        return self.height - self.band * (self.number - 1)

    def shorten(self, number: int, columns: tuple[Dim, Dim] | None, is_cut: bool = False) -> Tensor:
        """Float [B,band,1,W x C]. Only `columns` (first, stop) become floats. If it `is_cut`, it ends at `height`."""
        rows, weights = self.rows.take(number), self.weights.take(number)
        if is_cut:
            rows, weights = rows.slice(0, self.last_band, 0), weights.slice(0, self.last_band, 0)
        pixels = self.lines.take(rows, 1)
        if columns:
            pixels = pixels.slice(columns[0] * self.channels, columns[1] * self.channels, 3)
        return weights @ pixels.cast(FLOAT)


def _inside(g: Builder, value: Any) -> Any:
    """An operation joins the graph of its first operand, so a branch needs its own view of each tensor in `value`."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_inside(g, each) for each in value)
    return g.tensor(value.name) if isinstance(value, Tensor) else value


def _list_misfits(g: Builder, bands: _Bands, across: Side) -> list[Dim]:
    """Lengths that are all 0 where each new column has its own equal run of stored ones, and no band is empty."""
    length, _, direction, shared_by, step, _ = across.storage or Storage(across.before, 0, 1, 1)
    run, least = across.after * shared_by, across.after * across.samples
    return [
        across.before - across.before // run * run,
        length * shared_by - across.before * step if across.storage else 0,
        1 - direction,
        least - g.smaller(least, across.before),
        1 - g.smaller(bands.last_band, 1),
    ]


def _narrow_by_whole_factor(bands: _Bands, across: Side, swap: bool) -> Tensor:
    """One product adds up each run of columns and makes planes of the channels, in about half the time."""
    g, batch, count = bands.lines.g, bands.batch, len(bands.order)
    factor = (across.storage.length if across.storage else across.before) // across.after
    matrix = _mixing_matrix(g, across, factor, bands.channels, bands.order)
    columns = across.part and (across.part[0] * factor, (across.part[0] + across.part[1]) * factor)
    pieces = []
    for number in range(bands.number):
        shorter = bands.shorten(number, columns, is_cut=number == bands.number - 1)
        piece = matrix.apply("Gemm", shorter.reshape(-1, factor * bands.channels), transB=1)
        if is_one(batch):
            pieces.append(piece.reshape(1, count, -1, across.wanted))
        else:
            pieces.append(piece.reshape(count, batch, -1, across.wanted).transpose(1, 0, 2, 3))
    planes = g.concat(pieces, 2)
    return planes.transpose(0, 1, 3, 2) if swap else planes


def _mixing_matrix(g: Builder, side: Side, factor: Dim, channels: int, order: list[int]) -> Tensor:
    """[len(order), factor x channels]: the weights that make one new pixel of a run of `factor` stored ones."""
    places, shares = _taps(g, side._replace(part=None), 1)
    run = shares @ _bilinear_weights((places.reshape(-1, 1) - g.arange(factor)).cast(FLOAT))
    return (run.reshape(1, -1, 1) * np.eye(channels, dtype=np.float32)[order, None]).reshape(len(order), -1)


def shrinks_by_blocks(*sides: Side) -> bool:
    """Whether all of each side shrinks by a constant whole factor."""
    return all(
        isinstance(side.before, int) and isinstance(side.after, int) and not (side.part or side.before % side.after)
        for side in sides
    )


def resample_by_blocks(image: Tensor, batch: Dim, channels: int, across: Side, down: Side, order: list[int]) -> Tensor:
    """Float [B,h,w,C] where the frame `shrinks_by_blocks`. It suits OpenVINO, which is slow at small products."""
    g, (wide, tall) = image.g, (side.before // side.after for side in (across, down))
    assert isinstance(tall, int) and isinstance(across.after, int) and isinstance(down.after, int)
    group = gcd(across.after, _GROUP)
    one_pixel = _mixing_matrix(g, across, wide, channels, order).transpose(1, 0).reshape(1, -1, 1, len(order))
    matrix = (one_pixel * np.eye(group, dtype=np.float32)[:, None, :, None]).reshape(-1, group * len(order))
    shares, lines = _mixing_matrix(g, down, tall, 1, [0]), image.reshape(batch, down.after, tall, -1)
    pieces, band = [], -(-down.after // _BANDS)
    for start in range(0, down.after, band):
        rows = lines.slice(start, start + band, 1)
        first, *others = (rows.slice(i, i + 1, 2).cast(FLOAT) * shares.take(i, 1) for i in range(tall))
        narrower = sum(others, first).reshape(-1, group * wide * channels) @ matrix
        pieces.append(narrower.reshape(batch, -1, across.after, len(order)))
    return g.concat(pieces, 1)


def _narrow_by_columns(bands: _Bands, across: Side, swap: bool) -> Tensor:
    """For any two widths. Each band is transposed, so that its columns can be gathered and added as its rows were."""
    g, batch, band, channels = bands.lines.g, bands.batch, bands.band, bands.channels
    places, shares = _taps(g, across, across.wanted)
    width, columns = across.storage.length if across.storage else across.before, None
    if across.part:
        left, right = (
            places.cast(FLOAT).reshape(-1).reduce(name, 0).cast(INT64) for name in ("ReduceMin", "ReduceMax")
        )
        places, width, columns = places - left, right + 1 - left, (left, right + 1)
    pieces = []
    for number in range(bands.number):
        turned = bands.shorten(number, columns).reshape(batch, band, -1).transpose(0, 2, 1).reshape(batch, width, -1)
        narrower = shares @ turned.take(places, 1)  # [B,w,1,C x band]
        if swap:
            pieces.append(narrower.reshape(batch, across.wanted, channels, band).transpose(0, 2, 1, 3))
        else:
            upright = narrower.reshape(batch, across.wanted, -1).transpose(0, 2, 1)
            pieces.append(upright.reshape(batch, channels, band, across.wanted))
    axis = 3 if swap else 2
    planes = g.concat(pieces, axis).slice(0, bands.height, axis) if bands.number > 1 else pieces[0]
    return _pick(planes, bands.order, channels)


def _taps(g: Builder, side: Side, count: Dim) -> tuple[Tensor, Tensor]:
    """For `count` new pixels: the places in the image that each reads [count,T], and their weights [count,1,T]."""
    before, after, samples = (g.vector(length).cast(FLOAT) for length in side[:3])
    # The step must be exactly 1 where a side keeps its length, but OpenVINO's 425 / 425 is 0.99999994.
    step = (before - after * samples) / (after * samples) + 1.0
    numbers = g.arange(count * side.samples) + (side.part[0] * side.samples if side.part else 0)
    centres = ((numbers.cast(FLOAT) + 0.5) * step - 0.5).apply("Relu").apply("Min", before - 1.0)
    positions = centres.reshape(count, -1).transpose(1, 0)  # operators are slow along so short a last axis
    places, weights = _merge(positions, g.op("Div", side.gain, samples))
    if side.storage:
        _, first, direction, shared_by, stride, offset = side.storage
        places, weights = _merge(((places * direction + first) // shared_by).cast(FLOAT), weights)
        places = places * stride + offset
    return places.transpose(1, 0), weights.transpose(1, 0).reshape(count, 1, -1)


def _merge(positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted bilinear samples [S,count] as whole places [T,count] and their weights, so that none is read twice."""
    g = positions.g
    low, high = positions.reduce("ReduceMin", 0).apply("Floor"), positions.max(0).apply("Ceil")
    run = low + g.arange((high - low).max(1).reshape(1).cast(INT64) + 1).cast(FLOAT).reshape(-1, 1)
    merged = (_bilinear_weights(positions - run.reshape(0, 1, -1)) * weights).sum(1, keep=False)
    return run.apply("Min", high).cast(INT64), merged


def _bilinear_weights(distances: Tensor) -> Tensor:
    return (1.0 - distances.apply("Abs")).apply("Relu")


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
