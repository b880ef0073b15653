"""`--input image`: camera pixels to the network's input, and results back to the camera's pixels."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from nms_onnx.emit.decode import Decoded, move_points
from nms_onnx.emit.filter import total
from nms_onnx.emit.frames import Crop, Pair, at_least_one, convert_colours, locate_crop, read_crop
from nms_onnx.emit.resampling import (
    Side,
    plan_side,
    resample_by_blocks,
    resample_by_rows,
    resample_planes,
    shrinks_by_blocks,
)
from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor
from nms_onnx.spec.fixed_camera import WINDOW
from nms_onnx.spec.head import CORE, LUMA, Fit, Preprocessing
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.targets import Target
from nms_onnx.spec.tiles import VIEW_LIMIT


class Placement(NamedTuple):
    """Where the frame lies in the network's input, as (x, y) in whole pixels."""

    source: Pair
    resized: Pair
    margin: Pair
    padded: Pair  # the size of that input
    crop: Crop | None = None  # where `source` is only a part of the frame
    polygon: tuple[float, ...] | None = None


def emit_image_input(
    g: Builder, settings: Settings, steps: Preprocessing, network: NetworkInput, is_tile: bool, is_window: bool
) -> tuple[Tensor, Placement]:
    """The network's input, computed from `image`. If it `is_window`, that is only a fixed camera's WINDOW of it."""
    image = g.tensor(IMAGE_INPUT)
    batch, crop = network.batch or image.dim(0), locate_crop(g, settings)
    placement = _place(g, crop, settings, network, steps.fit, is_tile)
    shown, part = placement, None
    if is_window:
        placement, shown, first = _narrow(g, placement)
        part = first, shown.resized
    wanted = steps.channels if network.channels == 3 else "rgb"
    # On a CPU the resampler scales the pixels as it goes, which spares a pass over them.
    gain = 1 / steps.std[0] if settings.device.tuned_for_cpu_kernels and len(set(steps.std)) == 1 else 1.0
    padding = steps.pad * gain if steps.fit != "stretch" or settings.region else None
    if settings.takes_plain_frames:
        across, down = (plan_side(*pair, settings.antialias) for pair in zip(*placement[:2], strict=True))
        if part:
            across, down = (side._replace(part=(part[0][i], part[1][i])) for i, side in enumerate((across, down)))
        planes = _resize_and_pad(image, settings, batch, across, down._replace(gain=gain), wanted, shown, padding)
    else:
        planes = read_crop(image, settings, batch, crop, placement.resized, part, gain=gain)
        planes = convert_colours(planes, settings, wanted, shown.resized, gain)
        planes = _pad(planes, batch, shown, padding, settings.device)
    width, height = placement.padded
    planes = _normalise(planes.reshape(network.batch or -1, 3, height, width), steps, network, gain)
    if network.axes.endswith("hwc"):
        planes = planes.transpose(0, 2, 3, 1)
    return planes if network.axes[0] == "n" else planes.squeeze(0), placement


def _narrow(g: Builder, placement: Placement) -> tuple[Placement, Placement, Pair]:
    """Where the frame lies in the WINDOW, where its visible part does, and that part's first resized pixel."""
    resized, margin, padded = (g.vector(*pair) for pair in placement[1:4])
    start, stop = g.tensor(WINDOW).slice(0, 2, 0), g.tensor(WINDOW).slice(2, 4, 0)
    first = g.where(start > margin, start - margin, 0)
    visible = g.where(stop - margin < resized, stop - margin, resized) - first

    def pair(xy: Tensor) -> Pair:
        return xy.slice(0, 1, 0), xy.slice(1, 2, 0)

    moved = placement._replace(margin=pair(margin - start), padded=pair(g.where(stop < padded, stop, padded) - start))
    return moved, moved._replace(resized=pair(visible), margin=pair(margin - start + first)), pair(first)


def _resize_and_pad(
    image: Tensor,
    settings: Settings,
    batch: Dim,
    across: Side,
    down: Side,
    wanted: str,
    shown: Placement,
    padding: float | None,
) -> Tensor:
    """Float [B,3,h,w] in the colours `wanted`, from a plain frame, in the way that the target runs fastest."""
    channels, order = len(settings.frame_format), [settings.frame_format.index(colour) for colour in wanted]
    if settings.target == "openvino" and shrinks_by_blocks(across, down):  # its layers take interleaved pixels
        pixels = resample_by_blocks(image, batch, channels, across, down, order)
        return _concat_borders(pixels, [batch, *shown.resized[::-1], 3], 1, shown, padding).transpose(0, 3, 1, 2)
    if settings.device.tuned_for_cpu_kernels:
        planes = resample_by_rows(image, batch, channels, across, down, order=order)
    else:
        planes = convert_colours(resample_planes(image, batch, channels, across, down), settings, wanted, shown.resized)
    return _pad(planes, batch, shown, padding, settings.device)


def _pad(planes: Tensor, batch: Dim, placement: Placement, value: float | None, device: Target) -> Tensor:
    if value is None:
        return planes
    _, (new_width, new_height), (left, top), (width, height) = placement[:4]
    if device.arithmetic_only:  # CoreML has no Pad
        return _concat_borders(planes, [batch, 3, new_height, new_width], 2, placement, value)
    return planes.pad([0, 0, top, left], [0, 0, height - new_height - top, width - new_width - left], float(value))


def _concat_borders(pixels: Tensor, shape: list[Dim], rows: int, placement: Placement, value: float | None) -> Tensor:
    """Padding of constant lengths, as Concat. `pixels` have `shape`, with their rows on that axis and columns next."""
    if value is None:
        return pixels

    def border(axis: int, length: Dim) -> list[Tensor]:
        sizes = pixels.g.vector(*shape[:axis], length, *shape[axis + 1 :])
        return [pixels.g.op("Expand", float(value), sizes)] if length else []

    for axis, margin, padded in zip((rows + 1, rows), placement.margin, placement.padded, strict=True):
        pixels = pixels.g.concat([*border(axis, margin), pixels, *border(axis, padded - shape[axis] - margin)], axis)
        shape[axis] = padded
    return pixels


def place_frame(g: Builder, settings: Settings, network: NetworkInput, fit: Fit) -> Placement:
    return _place(g, locate_crop(g, settings), settings, network, fit, False)


def _place(g: Builder, crop: Crop, settings: Settings, network: NetworkInput, fit: Fit, is_tile: bool) -> Placement:
    bound, whole = network.whole_size or network.size, crop.frame
    if is_tile and settings.region:
        limit = g.tensor(VIEW_LIMIT)
        whole = g.smaller(whole[0], limit.slice(0, 1, 0)), g.smaller(whole[1], limit.slice(1, 2, 0))

    def fitted(own: int) -> Dim:
        if fit == "stretch":
            return bound[own]
        return g.smaller(_scale(g, whole[own], bound[1 - own], whole[1 - own]), bound[own])

    def resized(own: int) -> Dim:
        return _scale(g, crop.size[own], fitted(own), whole[own]) if settings.region else fitted(own)

    def padded(own: int) -> Dim:
        stride = network.stride
        return (resized(own) + (stride - 1)) // stride * stride if stride else network.size[own]

    def margin(own: int) -> Dim:
        return (padded(own) - resized(own)) // 2 if fit == "letterbox" else 0

    content, start, size = ((side(0), side(1)) for side in (resized, margin, padded))
    return Placement(crop.size, content, start, size, crop if settings.region else None, settings.geometry.polygon)


def _scale(g: Builder, length: Dim, numerator: Dim, denominator: Dim) -> Dim:
    """The nearest whole length, in integers, since runtimes round a division of floats each in their own way."""
    return at_least_one(g, (length * (2 * numerator) + denominator) // (denominator * 2))


def _normalise(planes: Tensor, steps: Preprocessing, network: NetworkInput, gain: float) -> Tensor:
    """`planes` hold the pixels times `gain`."""
    mean, std = (np.multiply(x, gain).astype(np.float32).reshape(-1, 1, 1) for x in (steps.mean, steps.std))
    if network.channels == 1:
        planes = (planes * np.array(LUMA, np.float32).reshape(3, 1, 1)).sum(1)
    if mean.any():
        planes = planes - mean
    if (std != 1).any():
        planes = planes * (1 / std)
    if network.dtype == "uint8":
        return planes.apply("Round").cast(TensorProto.UINT8)
    return planes.cast(TensorProto.FLOAT16) if network.dtype == "float16" else planes


def drop_outside(decoded: Decoded, rotated: bool, placement: Placement) -> Decoded:
    """Give negative scores to the boxes that lie in the padding, outside the network's input, or off the polygon."""
    g, boxes = decoded.boxes.g, decoded.boxes
    size, start = (g.vector(*pair).cast(FLOAT) for pair in (placement.resized, placement.margin))
    if rotated:
        gaps = _rotated_gaps(boxes, start + size * 0.5, size * 0.5)
    else:
        near, far = (1 + CORE) / 2, (1 - CORE) / 2
        # The core's left and top, and minus its right and bottom.
        core = boxes @ np.kron([[near, -far], [far, -near]], np.eye(2)).astype(np.float32)
        gaps = core - g.concat([start + size, start * -1.0], 0)
    # CoreML and NNAPI have no comparison, so this is a steep ramp, whose top still fits in float16.
    penalty = gaps.apply("Clip", 0.0, 1.0) @ np.full((4, 1), 2.0**13, np.float32)
    if placement.crop and placement.polygon:
        in_frame = boxes_to_source(boxes, rotated, placement)
        is_inside = stands_in_polygon(in_frame, rotated, placement.polygon, placement.crop.frame)
        penalty = penalty + (1.0 - is_inside.cast(FLOAT)) * 2.0**13
    return decoded._replace(scores=decoded.scores - penalty)


def _rotated_gaps(boxes: Tensor, centre: Tensor, half: Tensor) -> Tensor:
    """[n,4]: how far each box's core is from the frame, along the frame's two axes and along its own two."""
    cos, sin = (boxes.slice(4, 5, 1).apply(name) for name in ("Cos", "Sin"))
    offset, core = boxes.slice(0, 2, 1) - centre, boxes.slice(2, 4, 1).apply("Abs") * (CORE / 2)
    turned = offset * cos + offset @ np.array([[0, -1], [1, 0]], np.float32) * sin
    along_frame = offset.apply("Abs") - half - rotate_extent(core, cos, sin)
    along_box = turned.apply("Abs") - core - rotate_extent(half.reshape(1, 2), cos, sin)
    return boxes.g.concat([along_frame, along_box], 1)


def rotate_extent(sides: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[n,2]: the width and height that rectangles with `sides` [n,2] take up once they are rotated."""
    return sides * cos.apply("Abs") + sides.take([1, 0], 1) * sin.apply("Abs")


def points_to_source(points: Tensor, width: int, placement: Placement) -> Tensor:
    """`points` [n,P,width] in the frame's pixels."""
    return move_points(points, width, lambda xy: _to_frame(_to_crop(xy, placement), placement))


def _to_crop(xy: Tensor, placement: Placement, points: int = 1) -> Tensor:
    """The last axis of `xy` holds x and y of so many `points`."""
    source, resized, margin = (_as_row(xy.g, pair * points) for pair in placement[:3])
    return (xy - margin) * (source / resized)


def _to_frame(xy: Tensor, placement: Placement, points: int = 1) -> Tensor:
    return xy + _as_row(xy.g, placement.crop.origin * points) if placement.crop else xy


def _as_row(g: Builder, lengths: tuple[Dim, ...]) -> Tensor:
    """Floats that broadcast along a last axis. Constants are [1,n], since onnx2tf would reorder a plain vector."""
    if all(isinstance(length, int) for length in lengths):
        return g.constant(np.array([lengths], np.float32))
    return g.vector(*lengths).cast(FLOAT)


def boxes_to_source(boxes: Tensor, rotated: bool, placement: Placement) -> Tensor:
    """Corners [n,4] in the frame's pixels and clipped to what was shown, or rotated boxes [n,5] in its pixels."""
    g = boxes.g
    if not rotated:  # as rows of four, since onnx2tf would swap the last two axes of [n,2,2]
        corners = _to_crop(boxes, placement, 2).apply("Relu").apply("Min", _as_row(g, placement.source * 2))
        return _to_frame(corners, placement, 2)
    source, resized = g.vector(*placement.source).cast(FLOAT), g.vector(*placement.resized).cast(FLOAT)
    scale = (source / resized).take(resized.apply("ArgMax", axis=0, keepdims=1))  # of the side that was not rounded
    centres = points_to_source(boxes.slice(0, 2, 1), 2, placement)
    return g.concat([centres, boxes.slice(2, 4, 1) * scale, boxes.slice(4, 5, 1)], 1)


def stands_in_polygon(boxes: Tensor, rotated: bool, polygon: tuple[float, ...], frame: Pair) -> Tensor:
    """bool [n,1]: whether the middle of each box's lower edge, in the pixels of `frame`, is inside `polygon`."""
    g, starts = boxes.g, np.array(polygon, np.float32).reshape(-1, 2)
    if rotated:
        cos, sin = (boxes.slice(4, 5, 1).apply(name) for name in ("Cos", "Sin"))
        points = boxes.slice(0, 2, 1) + rotate_extent(boxes.slice(2, 4, 1), cos, sin) * np.array([0, 0.5], np.float32)
    else:
        points = boxes @ np.array([[0.5, 0], [0, 0], [0.5, 0], [0, 1]], np.float32)
    points, ends = points / g.vector(*frame).cast(FLOAT), np.roll(starts, -1, axis=0)
    x, y = points.slice(0, 1, 1), points.slice(1, 2, 1).apply("Min", starts[:, 1].max(keepdims=True))
    # The winding number counts the edges to the point's right: those that run down, less those that run up.
    crossings = g.op("Less", starts[:, 1], y).cast(FLOAT) - g.op("Less", ends[:, 1], y).cast(FLOAT)
    across, down = ((ends - starts) * np.sign(ends - starts)[:, 1:]).T
    is_right = (x - starts[:, 0]) * down < (y - starts[:, 1]) * across
    return total(crossings * is_right.cast(FLOAT), len(starts)).apply("Abs") > 0.5
