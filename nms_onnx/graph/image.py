"""`--input image`: camera pixels to the network's input, and results back to the camera's pixels."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from nms_onnx.graph.decode import move_points
from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor
from nms_onnx.spec.head import LUMA, Fit, Preprocessing
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput
from nms_onnx.spec.settings import Settings

_LAST_DEQUANTIZE_OPSET = 25  # ONNX Runtime loads later opsets before it implements their DequantizeLinear


class Placement(NamedTuple):
    """Where the frame lies in the network's input, as (x, y) in whole pixels."""

    source: tuple[Dim, Dim]
    resized: tuple[Dim, Dim]
    margin: tuple[Dim, Dim]


def emit_image_input(g: Builder, settings: Settings, steps: Preprocessing, network: NetworkInput) -> Placement:
    """Compute the tensor `network.name` from `image` [B,H,W,3 or 4]. Pixels stay uint8 for as long as they can."""
    image, (width, height) = g.tensor(IMAGE_INPUT), network.size
    batch = network.batch or image.dim(0)
    placement = _place(g, settings.frame or (image.dim(2), image.dim(1)), network.size, steps.fit)
    (new_width, new_height), (left, top) = placement.resized, placement.margin

    unused = None if g.opset >= 13 else np.zeros(0, np.float32)
    sizes = g.vector(batch, len(settings.frame_format), new_height, new_width)
    # OpenCV resizes only the last two axes. ONNX Runtime moves this Transpose after the Resize, where it is cheaper.
    planes = image.transpose(0, 3, 1, 2).apply("Resize", unused, unused, sizes, mode="linear")
    order = [settings.frame_format.index(colour) for colour in (steps.channels if network.channels == 3 else "rgb")]
    if order != list(range(len(settings.frame_format))):
        planes = planes.take(order, 1)
    if steps.fit != "stretch":
        after = [0, 0, height - new_height - top, width - new_width - left]
        planes = planes.pad([0, 0, top, left], after, np.uint8(steps.pad))
    planes = _normalise(planes.reshape(network.batch or -1, 3, height, width), steps, network)
    if network.axes.endswith("hwc"):
        planes = planes.transpose(0, 2, 3, 1)
    g.named(planes if network.axes[0] == "n" else planes.squeeze(0), network.name)
    return placement


def _place(g: Builder, source: tuple[Dim, Dim], network: tuple[int, int], fit: Fit) -> Placement:
    if fit == "stretch":
        return Placement(source, network, (0, 0))

    def side(own: int) -> Dim:
        rounded = (source[own] * (2 * network[1 - own]) + source[1 - own]) // (source[1 - own] * 2)
        at_least_one = 0 - g.smaller(0 - rounded, -1)
        return g.smaller(at_least_one, network[own])

    width, height = side(0), side(1)
    margin = ((network[0] - width) // 2, (network[1] - height) // 2) if fit == "letterbox" else (0, 0)
    return Placement(source, (width, height), margin)


def _normalise(planes: Tensor, steps: Preprocessing, network: NetworkInput) -> Tensor:
    mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (steps.mean, steps.std))
    if network.dtype == "uint8" and network.channels == 3 and (mean == 0).all() and (std == 1).all():
        return planes
    if network.channels == 1:
        planes = (planes.cast(FLOAT) * np.array(LUMA, np.float32).reshape(3, 1, 1)).sum(1) / std
    elif std.size == 1 and planes.g.opset <= _LAST_DEQUANTIZE_OPSET:
        planes = planes.apply(
            "DequantizeLinear", np.float32(1 / std.item()), np.uint8(0)
        )  # a cast and a product in one pass
    else:
        planes = planes.cast(FLOAT) * (1 / std)
    planes = planes - mean / std if mean.any() else planes
    if network.dtype == "uint8":
        return planes.apply("Round").cast(TensorProto.UINT8)
    return planes.cast(TensorProto.FLOAT16) if network.dtype == "float16" else planes


def points_to_source(points: Tensor, width: int, placement: Placement) -> Tensor:
    """`points` [n,P,width] in the frame's pixels."""
    source, resized, margin = (points.g.vector(*pair).cast(FLOAT) for pair in placement)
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
