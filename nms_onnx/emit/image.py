"""`--input image`: camera pixels to the network's input, and results back to the camera's pixels."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto

from nms_onnx.emit.decode import Decoded, move_points
from nms_onnx.emit.resampling import plan_side, resample_by_rows, resample_if_needed, resample_planes
from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor
from nms_onnx.ir.editor import declare_value
from nms_onnx.spec.head import CORE, LUMA, Fit, Preprocessing
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.targets import Target


class Placement(NamedTuple):
    """Where the frame lies in the network's input, as (x, y) in whole pixels."""

    source: tuple[Dim, Dim]
    resized: tuple[Dim, Dim]
    margin: tuple[Dim, Dim]
    padded: tuple[Dim, Dim]  # the size of that input


def declare_frames(settings: Settings, batch: int | str) -> ValueInfoProto:
    width, height = settings.frame or ("frame_width", "frame_height")
    return declare_value(IMAGE_INPUT, TensorProto.UINT8, [batch, height, width, len(settings.frame_format)])


def emit_image_input(
    g: Builder, settings: Settings, steps: Preprocessing, network: NetworkInput, is_tile: bool
) -> tuple[Tensor, Placement]:
    """The network's input, computed from `image` [B,H,W,3 or 4]."""
    image, colours = g.tensor(IMAGE_INPUT), settings.frame_format
    batch = network.batch or image.dim(0)
    placement = _place(g, settings.frame or (image.dim(2), image.dim(1)), network, steps.fit)
    across, down = (plan_side(*pair, settings.antialias) for pair in zip(*placement[:2], strict=True))
    resample = resample_by_rows if settings.device.tuned_for_cpu_kernels else resample_planes
    planes = (resample_if_needed if is_tile else resample)(image, batch, len(colours), across, down)
    planes = _in_order(planes, colours, steps.channels if network.channels == 3 else "rgb", settings.device)
    if steps.fit != "stretch":
        planes = _pad(planes, batch, placement, steps.pad, settings.device)
    width, height = placement.padded
    planes = _normalise(planes.reshape(network.batch or -1, 3, height, width), steps, network)
    if network.axes.endswith("hwc"):
        planes = planes.transpose(0, 2, 3, 1)
    return planes if network.axes[0] == "n" else planes.squeeze(0), placement


def _in_order(planes: Tensor, given: str, wanted: str, device: Target) -> Tensor:
    if given == wanted:
        return planes
    order = [given.index(colour) for colour in wanted]
    if device.arithmetic_only:
        return planes.g.concat([planes.slice(channel, channel + 1, 1) for channel in order], 1)
    return planes.take(order, 1)


def _pad(planes: Tensor, batch: Dim, placement: Placement, value: int, device: Target) -> Tensor:
    _, (new_width, new_height), (left, top), (width, height) = placement
    right, bottom = width - new_width - left, height - new_height - top
    if not device.arithmetic_only:
        return planes.pad([0, 0, top, left], [0, 0, bottom, right], float(value))
    wide = _between(planes, [batch, 3, new_height, new_width], 3, left, right, value)
    return _between(wide, [batch, 3, new_height, width], 2, top, bottom, value)


def _between(planes: Tensor, shape: list[Dim], axis: int, before: Dim, after: Dim, value: int) -> Tensor:
    """Padding of constant lengths along one axis, as a Concat, since CoreML has no Pad."""
    g = planes.g

    def border(length: Dim) -> list[Tensor]:
        sizes = g.vector(*shape[:axis], length, *shape[axis + 1 :])
        return [g.op("Expand", float(value), sizes)] if length else []

    return g.concat([*border(before), planes, *border(after)], axis)


def _place(g: Builder, source: tuple[Dim, Dim], network: NetworkInput, fit: Fit) -> Placement:
    bound = network.size
    if fit == "stretch":
        return Placement(source, bound, (0, 0), bound)

    def resized(own: int) -> Dim:
        rounded = (source[own] * (2 * bound[1 - own]) + source[1 - own]) // (source[1 - own] * 2)
        at_least_one = 0 - g.smaller(0 - rounded, -1)
        return g.smaller(at_least_one, bound[own])

    def padded(own: int) -> Dim:
        stride = network.stride
        return (resized(own) + (stride - 1)) // stride * stride if stride else bound[own]

    def margin(own: int) -> Dim:
        return (padded(own) - resized(own)) // 2 if fit == "letterbox" else 0

    return Placement(source, *((side(0), side(1)) for side in (resized, margin, padded)))


def _normalise(planes: Tensor, steps: Preprocessing, network: NetworkInput) -> Tensor:
    mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (steps.mean, steps.std))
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
    """Give negative scores to the boxes that lie in the padding, or outside the network's input altogether."""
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
    source, resized, margin = (points.g.vector(*pair).cast(FLOAT) for pair in placement[:3])
    return move_points(points, width, lambda xy: (xy - margin) * (source / resized))


def boxes_to_source(boxes: Tensor, rotated: bool, placement: Placement) -> Tensor:
    """Corners [n,4] in the frame's pixels and clipped to it, or rotated boxes [n,5] in its pixels."""
    g = boxes.g
    source, resized = g.vector(*placement.source).cast(FLOAT), g.vector(*placement.resized).cast(FLOAT)
    if not rotated:
        corners = points_to_source(boxes.reshape(-1, 2, 2), 2, placement)
        return corners.apply("Relu").apply("Min", source).reshape(-1, 4)
    scale = (source / resized).take(resized.apply("ArgMax", axis=0, keepdims=1))  # of the side that was not rounded
    centres = points_to_source(boxes.slice(0, 2, 1), 2, placement)
    return g.concat([centres, boxes.slice(2, 4, 1) * scale, boxes.slice(4, 5, 1)], 1)
