"""Reading a camera's buffer: which of its pixels the network is shown, and those pixels shrunk, upright and in colour.

Padding, cropping, mirroring and shared chroma only change which bytes the resampler reads. Colours are converted and
axes swapped once the picture is small.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto

from nms_onnx.emit.resampling import Side, Storage, plan_side, resample_by_rows, resample_planes
from nms_onnx.ir.builder import END, FLOAT, INT64, Builder, Dim, Tensor
from nms_onnx.ir.editor import declare_value
from nms_onnx.spec.frames import COLOUR_SPACES, REGION_INPUT, ROTATION_INPUT, ROTATIONS, WIDTH_INPUT, Plane, bounds_of
from nms_onnx.spec.record import IMAGE_INPUT
from nms_onnx.spec.settings import Settings

Pair = tuple[Dim, Dim]  # (x, y) in whole pixels


class Crop(NamedTuple):
    """The part of a frame that the network is shown."""

    buffer: Pair  # the size with any row padding
    picture: Pair  # and without it
    turns: Dim  # quarter turns clockwise that make the picture upright
    frame: Pair  # its size then
    origin: Pair  # in that upright frame
    size: Pair


class _Span(NamedTuple):
    """The pixels that a crop covers along one of the buffer's own axes."""

    start: Dim
    is_mirrored: Dim  # 1 where they are read from the last to the first, and otherwise 0
    side: Side

    @property
    def last(self) -> Dim:
        return self.start + self.side.before - 1

    def stored_in(self, length: Dim, shared_by: int, step: int, offset: Dim) -> Side:
        first, direction = _choose(self.is_mirrored, self.last, self.start), 1 - self.is_mirrored * 2
        return self.side._replace(storage=Storage(length, first, direction, shared_by, step, offset))


def declare_frame_inputs(settings: Settings, batch: int | str) -> list[ValueInfoProto]:
    """`image`, and the inputs that say how to read it. Those hold for the whole batch."""
    width, height = settings.frame or ("frame_width", "frame_height")
    shape = settings.format.shape("row_length" if settings.padded_rows else width, height)
    others = [
        declare_value(name, FLOAT, [4]) if name == REGION_INPUT else declare_value(name, INT64, [1])
        for name in settings.geometry_inputs
    ]
    return [declare_value(IMAGE_INPUT, TensorProto.UINT8, [batch, *shape]), *others]


def locate_crop(g: Builder, settings: Settings) -> Crop:
    """A run fails here if the inputs do not describe a frame."""
    buffer, picture = _measure(g, settings)
    turns: Dim = settings.geometry.rotation // 90
    if settings.rotate == "free":
        degrees = g.tensor(ROTATION_INPUT)
        is_known = degrees.equals(list(ROTATIONS)).cast(FLOAT).sum(0) > 0.0
        turns = _require(degrees, is_known, "rotation must be 0, 90, 180 or 270") // 90
    frame = _swap_if(turns % 2, picture)
    if settings.region is None:
        return Crop(buffer, picture, turns, frame, (0, 0), frame)
    corners = _region_corners(g, settings.geometry.region, frame)
    left, top = (g.smaller(corners[axis], frame[axis] - 1) for axis in (0, 1))
    size = at_least_one(g, corners[2] - left), at_least_one(g, corners[3] - top)
    return Crop(buffer, picture, turns, frame, (left, top), size)


def at_least_one(g: Builder, length: Dim) -> Dim:
    return 0 - g.smaller(0 - length, -1)


def _measure(g: Builder, settings: Settings) -> tuple[Pair, Pair]:
    """The size of the buffer, and of the picture in it."""
    if settings.frame and not settings.padded_rows:
        return settings.frame, settings.frame
    image, name = g.tensor(IMAGE_INPUT), settings.frame_format
    stored, height = image.dim(2), image.dim(1)
    if settings.format.depth is None:
        height = _require(height, (height % 3).equals(0), f"{name} needs an even height, and 3 rows for every 2")
        height = height // 3 * 2
    if settings.format.is_yuv:
        stored = _require(stored, (stored % 2).equals(0), f"{name} needs an even width")
    if not settings.padded_rows:
        return (stored, height), (stored, height)
    width = g.tensor(WIDTH_INPUT)
    width = _require(width, (width > 0) & ~(width > stored), "width must be from 1 to the length of the buffer's rows")
    if settings.frame:
        fixed = settings.frame[0]
        width = _require(width, width.equals(fixed), f"width must be {fixed}, since this model's frame size is fixed")
        if not settings.tile:  # the picture's size is then a constant, so the check has to hang on the buffer's
            return (stored + width - fixed, settings.frame[1]), settings.frame
    elif settings.format.is_yuv:
        width = _require(width, (width % 2).equals(0), f"width must be even for {name}")
    return (stored, height), (width, height)


def _require(values: Tensor, holds: Tensor, rule: str, count: int = 1) -> Tensor:
    """`values` [count], or a failed run unless `holds` [1]. Runtimes quote the name of the node, which is the rule.

    ONNX has no assertion, so the values are written over themselves, or out of bounds where the rule is broken.
    OpenVINO would let a Gather read out of bounds, and after an impossible Reshape its next runs go wrong.
    """
    places = (~holds).cast(INT64) * count + np.arange(count, dtype=np.int64)
    with values.g.stage(f"check: {rule}"):
        return values.apply("ScatterElements", places, values)


def _region_corners(g: Builder, fixed: tuple[float, ...] | None, frame: Pair) -> list[Dim]:
    """x1, y1, x2 and y2, each rounded to the nearest pixel."""
    if fixed is None:
        fractions = g.tensor(REGION_INPUT)
        low, high = fractions.slice(0, 2, 0), fractions.slice(2, 4, 0)
        is_sound = (low < high) & ~(low < 0.0) & ~(high > 1.0)
        rule = "region must be x1, y1, x2, y2 in fractions from 0 to 1, and not empty"
        fractions = _require(fractions, is_sound.slice(0, 1, 0) & is_sound.slice(1, 2, 0), rule, 4)
    elif isinstance(frame[0], int):
        pixels = np.array(bounds_of(fixed), np.float32) * np.array(frame * 2, np.float32)
        return [round(value) for value in pixels.tolist()]
    else:
        fractions = g.constant(np.array(bounds_of(fixed), np.float32))
    corners = (fractions * g.vector(*frame, *frame).cast(FLOAT)).apply("Round").cast(INT64)
    return [corners.slice(index, index + 1, 0) for index in range(4)]


def _choose(flag: Dim, yes: Dim, no: Dim) -> Dim:
    """`yes` where `flag` is 1, and `no` where it is 0."""
    return (yes if flag else no) if isinstance(flag, int) else flag * (yes - no) + no


def _swap_if(flag: Dim, pair: Pair) -> Pair:
    return _choose(flag, pair[1], pair[0]), _choose(flag, pair[0], pair[1])


def read_crop(
    image: Tensor,
    settings: Settings,
    batch: Dim,
    crop: Crop,
    resized: Pair,
    part: tuple[Pair, Pair] | None = None,
    samples: int = 0,
    gain: float = 1.0,
) -> Tensor:
    """Float [B,C,h,w]: the crop, upright and at the size `resized`. C is the format's channels, in its order.

    `samples` fixes how many a new pixel averages along each side. `part` is the origin and size of all that is wanted.
    On a CPU, the pixels are multiplied by `gain`.
    """
    is_swapped, is_mirrored = crop.turns % 2, (crop.turns // 2, (crop.turns + 1) // 2 % 2)
    origin, size, after = (_swap_if(is_swapped, pair) for pair in (crop.origin, crop.size, resized))
    spans = [
        _Span(_choose(mirrored, length - start - count, start), mirrored, plan_side(count, new, settings.antialias))
        for length, start, count, new, mirrored in zip(crop.picture, origin, size, after, is_mirrored, strict=True)
    ]
    if samples:
        spans = [span._replace(side=span.side._replace(samples=samples)) for span in spans]
    if part:
        parts = zip(*(_swap_if(is_swapped, pair) for pair in part), strict=True)
        spans = [span._replace(side=span.side._replace(part=each)) for span, each in zip(spans, parts, strict=True)]
    spans[1] = spans[1]._replace(side=spans[1].side._replace(gain=gain))
    read = _read_by_rows if settings.device.tuned_for_cpu_kernels else _read_with_resize
    planes = read(image, settings, batch, crop.buffer, spans, swap=settings.rotate in (90, 270, "free"))
    if isinstance(is_swapped, int):
        return planes
    yes, no = (image.g.subgraph().tensor(planes.name) for _ in range(2))
    return image.g.branch(is_swapped > 0, yes.apply("Identity"), no.transpose(0, 1, 3, 2))


def _read_by_rows(
    image: Tensor, settings: Settings, batch: Dim, buffer: Pair, spans: list[_Span], swap: bool
) -> Tensor:
    """For CPUs, where mirroring and swapping the axes cost nothing while they resample."""
    parts = []
    for plane in settings.format.planes:
        rows, across, down = _find_plane(image, plane, settings, batch, buffer, *spans)
        bands = max(plane.row_bytes(2) // plane.shared_by[1], 1)  # each about as large as one of an RGB frame's
        parts.append(resample_by_rows(rows, batch, len(plane.channels), across, down, bands, swap))
    return image.g.concat(parts, 1)


def _read_with_resize(
    image: Tensor, settings: Settings, batch: Dim, buffer: Pair, spans: list[_Span], swap: bool
) -> Tensor:
    """The same for accelerators, where every length is a constant, and the small picture is turned."""
    parts, forwards = [], [span._replace(is_mirrored=0) for span in spans]
    for plane in settings.format.planes:
        rows, across, down = _find_plane(image, plane, settings, batch, buffer, *forwards)
        parts.append(resample_planes(rows, batch, len(plane.channels), across, down))
    planes = image.g.concat(parts, 1)
    for axis, span in zip((3, 2), spans, strict=True):
        if span.is_mirrored:
            planes = planes.apply("Slice", [-1], [-END], [axis], [-1])
    return planes.transpose(0, 1, 3, 2) if swap else planes


def _find_plane(
    image: Tensor, plane: Plane, settings: Settings, batch: Dim, buffer: Pair, across: _Span, down: _Span
) -> tuple[Tensor, Side, Side]:
    """A tensor that holds the crop's part of `plane`, and its two sides, which say where in that tensor it lies."""
    g, (columns_shared, rows_shared) = image.g, plane.shared_by
    pair_bytes = plane.row_bytes(2)  # two pixels have a whole number of bytes in every plane
    rows, row_bytes = buffer[1] if settings.format.depth else buffer[1] * 3 // pair_bytes, buffer[0] * pair_bytes // 2
    first_row = plane.start and buffer[1] // 2 * plane.start
    if settings.region and settings.device.tuned_for_cpu_kernels:  # or every column would become floats
        left, right = across.start // 2, (across.last + 2) // 2
        start, stop = left * pair_bytes, g.smaller(right * pair_bytes, row_bytes)
        top, bottom = down.start // rows_shared, down.last // rows_shared + 1
        corners = g.vector(first_row + top, start), g.vector(first_row + bottom, stop)
        image = image.reshape(batch, rows, -1).apply("Slice", *corners, [1, 2])
        across, down = across._replace(start=across.start % 2), down._replace(start=down.start - top * rows_shared)
        rows, row_bytes, first_row = bottom - top, stop - start, 0
    cells = row_bytes // len(plane.channels)
    return (
        image,
        across.stored_in(cells, columns_shared, plane.step, plane.offset),
        down.stored_in(rows, rows_shared, 1, first_row),
    )


def convert_colours(planes: Tensor, settings: Settings, wanted: str, size: Pair, gain: float = 1.0) -> Tensor:
    """`planes` [B,C,h,w] of `size` (w, h), from the channels of the frame's format to `wanted`, such as "bgr".

    They hold the pixels times `gain`, as does the result.
    """
    given = settings.format.channels
    if settings.format.is_yuv:
        space = COLOUR_SPACES[settings.colour_space]
        matrix = np.linalg.inv(space.matrix)[["rgb".index(colour) for colour in wanted]]
        weights, bias = matrix[:, ["yuv".index(channel) for channel in given]], -gain * matrix @ space.black
        colours = planes.g.op("MatMul", weights.astype(np.float32), planes.reshape(0, 3, -1))
        return (colours + bias.astype(np.float32)[:, None]).apply("Clip", 0.0, 255.0 * gain).reshape(0, 3, *size[::-1])
    if given == wanted:
        return planes
    order = [0 if given == "y" else given.index(colour) for colour in wanted]
    if settings.device.arithmetic_only:
        return planes.g.concat([planes.slice(channel, channel + 1, 1) for channel in order], 1)
    return planes.take(order, 1)
