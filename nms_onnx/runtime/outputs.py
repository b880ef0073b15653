"""Reading one image's detections out of a model's outputs, in any layout."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.masks import FinishedMasks, MaskList, Masks
from nms_onnx.runtime.preprocessor import Route
from nms_onnx.spec.record import Record

Arrays = Mapping[str, np.ndarray]


class _Rows(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    extras: np.ndarray | None  # keypoints or mask coefficients


def read_detections(outputs: Arrays, image: int, record: Record, route: Route) -> Detections:
    """The detections of batch entry `image`, in the pixels of the photo that `route` starts from."""
    boxes, scores, classes, extras = read_rows(outputs, image, record)
    keypoints = masks = None
    if record.head and record.head.task.has_masks:
        masks = _masks(outputs, image, record, route, boxes, extras)
    elif record.head and record.head.task.has_keypoints and extras is not None:
        if extras.size != len(scores) * record.head.width("keypoints"):
            raise InputError("the model's keypoints do not match its metadata. Run `nms-onnx append` again.")
        keypoints = extras.reshape(len(scores), record.head.keypoints.count or 0, record.head.keypoints.values)
        keypoints = route.ours.points_to_source(keypoints) if route.ours else keypoints
    inexact = "inexact" in outputs and bool(outputs["inexact"][image, 0])
    capped = len(scores) >= record.settings.max_det
    in_photo = route.ours.boxes_to_source(boxes) if route.ours else boxes
    added = read_class_scores(outputs, image, len(scores)), _read_crops(outputs, image, record, len(scores))
    found = Detections(
        in_photo, scores, classes, record.names, keypoints, masks, inexact, capped, route.outline, *added
    )
    if route.ours and len(found) and (outside := route.ours.distance_outside(boxes) > 0).any():
        return found[~outside]  # the graph cannot know of the padding that we added
    return found


def read_rows(outputs: Arrays, image: int, record: Record) -> _Rows:
    """The real rows of batch entry `image`, as the model returns them."""
    read = {"tensors": _read_tensors, "packed": _read_packed, "flat": _read_flat}[record.settings.layout]
    return read(outputs, image, record)


def read_class_scores(outputs: Arrays, image: int, count: int) -> np.ndarray | None:
    """[count,C] for the real rows of batch entry `image`, if the model returns them."""
    return outputs["det_class_scores"][image, :count] if "det_class_scores" in outputs else None


def _read_crops(outputs: Arrays, image: int, record: Record, count: int) -> np.ndarray | None:
    if "det_crops" not in outputs:
        return None
    first = sum(len(read_rows(outputs, earlier, record).scores) for earlier in range(image))
    return outputs["det_crops"][first : first + count]


def _masks(
    outputs: Arrays, image: int, record: Record, route: Route, boxes: np.ndarray, coefficients: np.ndarray | None
) -> MaskList | None:
    assert record.input
    placements = [placement for placement in route if placement]
    if "det_masks" in outputs:
        covered = route.ours.points_to_source(boxes.reshape(-1, 2, 2)).reshape(-1, 4) if route.ours else boxes
        size = placements[0].whole if placements else record.input.size
        return FinishedMasks(covered, outputs["det_masks"][image, : len(boxes)].copy(), size)
    if coefficients is None:
        return None
    boxes = route.ours.boxes_to_source(boxes) if route.ours else boxes
    network = placements[-1].padded if placements else record.input.size
    return Masks(boxes, coefficients, outputs["mask_prototypes"][image], network, placements)


def _read_tensors(outputs: Arrays, image: int, record: Record) -> _Rows:
    real = np.arange(outputs["num_dets"][image, 0])  # indexing with an array copies, which frees the padding
    extras = outputs.get("det_keypoints", outputs.get("det_mask_coefs"))
    boxes, scores, classes = (outputs[name][image, real] for name in ("det_boxes", "det_scores", "det_classes"))
    return _Rows(boxes, scores, classes, None if extras is None else extras[image, real])


def _read_packed(outputs: Arrays, image: int, record: Record) -> _Rows:
    padded = outputs["detections"][image]
    rows = padded[padded[:, 4] > 0]
    box_columns = [0, 1, 2, 3, 6] if record.head and record.head.task.rotated else [0, 1, 2, 3]
    return _Rows(rows.take(box_columns, axis=1), rows[:, 4], rows[:, 5], rows[:, 6:])


def _read_flat(outputs: Arrays, image: int, record: Record) -> _Rows:
    rows = outputs["detections"][outputs["detections"][:, 0] == image]
    return _Rows(rows[:, 1:5], rows[:, 5], rows[:, 6], None)
