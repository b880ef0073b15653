"""Allowing for runtimes whose TopK returns equal scores in an order of its own."""

import numpy as np

from nms_onnx.reference.preprocess import Placement
from nms_onnx.runtime.detections import Detections
from nms_onnx.verification.candidates import Tapped


def in_order_found(image: Tapped, found: Detections, placement: Placement | None) -> Tapped:
    """The same candidates, with those behind `found` first and in its order.

    Selection sorts by score, so this moves only ties. If some order of the ties gives `found`, this one does.
    """
    boxes = placement.boxes_to_source(image.boxes) if placement else image.boxes
    waiting, first = np.ones(len(boxes), bool), []
    for box, score, label in zip(found.boxes, found.scores, found.classes, strict=True):
        tied = np.flatnonzero(waiting & (image.pairs.scores == score) & (image.pairs.classes == label))
        if len(tied):
            first.append(tied[np.abs(boxes[tied] - box).sum(axis=1).argmin()])
            waiting[first[-1]] = False
    order = np.concatenate([np.array(first, int), np.flatnonzero(waiting)])
    return Tapped(image.pairs.take(order), image.boxes[order], None if image.extras is None else image.extras[order])
