"""Allowing for ties that a runtime breaks its own way: in its TopK, or by how it rounds a decayed score."""

import numpy as np

from nms_onnx.reference.layouts import Final
from nms_onnx.reference.matching import match_detections, nearness
from nms_onnx.reference.methods import Choose
from nms_onnx.reference.preprocess import Placement
from nms_onnx.verification.candidates import Tapped


def in_order_found(image: Tapped, found: Final, placement: Placement | None) -> Tapped:
    """The same candidates, with those behind `found` first and in its order.

    Selection sorts by score, so this moves only ties. If some order of the ties gives `found`, this one does.
    """
    boxes = placement.boxes_to_source(image.boxes) if placement else image.boxes
    partners = match_detections(found, Final(boxes, image.pairs.scores, image.pairs.classes, None), nearness(), 0)
    order = np.concatenate([partners[partners >= 0], np.setdiff1d(np.arange(len(boxes)), partners)])
    return image.take(order)


def following(image: Tapped, found: Final, placement: Placement | None, tolerance: float) -> Choose:
    """Chooses as `found` did, among those whose score is within the relative `tolerance` of the best."""
    boxes = placement.boxes_to_source(image.boxes) if placement else image.boxes

    def choose(count: int, waiting: np.ndarray, scores: np.ndarray) -> int:
        if count < len(found.scores):
            near = scores >= scores.max() * (1 - tolerance)
            tied = np.flatnonzero(near & (image.pairs.classes[waiting] == found.classes[count]))
            if len(tied):
                distances = np.abs(boxes[waiting[tied]] - found.boxes[count]).sum(axis=1)
                return int(tied[np.lexsort((np.abs(scores[tied] - found.scores[count]), distances))[0]])
        return int(scores.argmax())

    return choose
