"""`--masks S`: each detection's mask as S x S probabilities that cover exactly its box."""

import numpy as np
from onnx import TensorProto, ValueInfoProto

from nms_onnx.emit.image import Placement
from nms_onnx.ir.builder import END, FLOAT, INT64, Builder, Dim, Tensor
from nms_onnx.ir.editor import declare_value
from nms_onnx.spec.head import Prototypes
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tasks import LEAST_EXTENT


def declare_masks(settings: Settings, batch: int | str) -> ValueInfoProto:
    return declare_value("det_masks", TensorProto.UINT8, [batch, settings.max_det, settings.masks, settings.masks])


def emit_masks(
    g: Builder, settings: Settings, prototypes: Prototypes, placement: Placement, cells: tuple[Dim, Dim]
) -> Tensor:
    """uint8 [B,K,S,S], from the outputs that are already named. `cells` is the prototypes' (width, height)."""
    assert settings.masks
    boxes, scores, coefficients = _final_rows(g, settings)
    real = (scores > 0.0).cast(FLOAT)
    count: Dim = settings.max_det
    if not settings.device.caps_candidates:  # only as many rows as the fullest image has, and never none
        count = real.sum(1).max(0).apply("Max", 1.0).reshape(1).cast(INT64)
        boxes, real, coefficients = (rows.slice(0, count, 1) for rows in (boxes, real, coefficients))
    covered = None
    if prototypes.cover == "box":
        coefficients, covered = coefficients.slice(0, -4, 2), coefficients.slice(-4, END, 2)
    logits = (coefficients @ g.tensor("mask_prototypes").reshape(0, 0, -1)).reshape(0, 0, cells[1], cells[0])
    across, down = (_weights(boxes, covered, axis, placement, cells[axis], settings.masks) for axis in (0, 1))
    probabilities = (down @ logits @ across.transpose(0, 1, 3, 2)).apply("Sigmoid")
    masks = (probabilities * (real * 255.0).reshape(0, 0, 1, 1) + 0.5).cast(TensorProto.UINT8)
    return masks if isinstance(count, int) else masks.pad([0, 0, 0, 0], [0, settings.max_det - count, 0, 0])


def _final_rows(g: Builder, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    if settings.layout == "tensors":
        return g.tensor("det_boxes"), g.tensor("det_scores"), g.tensor("det_mask_coefs")
    rows = g.tensor("detections")
    return rows.slice(0, 4, 2), rows.take(4, 2), rows.slice(6, END, 2)


def _weights(boxes: Tensor, covered: Tensor | None, axis: int, placement: Placement, cells: Dim, side: int) -> Tensor:
    """[B,n,S,cells]: how much each cell along an axis (0 is x) adds to each of a mask's samples.

    The cells cover the boxes `covered` [B,n,4] of the network's input, or else all of it.
    """
    g = boxes.g
    source, resized, margin, padded = (g.vector(pair[axis]).cast(FLOAT) for pair in placement[:4])
    length = g.vector(cells).cast(FLOAT)
    start, stop = boxes.slice(axis, axis + 1, 2), boxes.slice(axis + 2, axis + 3, 2)
    in_frame = start + (stop - start) * ((np.arange(side, dtype=np.float32) + 0.5) / side)
    if placement.crop:
        in_frame = in_frame - g.vector(placement.crop.origin[axis]).cast(FLOAT)
    in_input, extent = in_frame * (resized / source) + margin, padded
    if covered is not None:
        first, last = covered.slice(axis, axis + 1, 2), covered.slice(axis + 2, axis + 3, 2)
        in_input, extent = in_input - first, (last - first).apply("Max", LEAST_EXTENT)
    in_cells = in_input * (length / extent) - 0.5
    position = in_cells.apply("Relu").apply("Min", length - 1.0).unsqueeze(3)
    return (1.0 - (position - g.arange(cells).cast(FLOAT)).apply("Abs")).apply("Relu")
