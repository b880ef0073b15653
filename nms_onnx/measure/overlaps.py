"""How well each detection of a photo fits each of its labels: by box, rotated box, mask or keypoints."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.base.errors import InputError
from nms_onnx.datasets.dataset import DataSet, Objects, Outline, RunLengths, Size
from nms_onnx.datasets.results import coco_boxes
from nms_onnx.reference import probiou
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.head import Head

MATCH = 0.5  # the least overlap at which a detection can be right


class Measure(NamedTuple):
    """`overlaps(found, objects, comparable)` is [D,N], and need only be right where `comparable` [D,N] holds."""

    name: str
    overlaps: Callable[[Detections, Objects, np.ndarray], np.ndarray]
    lacking: Callable[[Objects], Sequence[bool]] = lambda objects: [False] * len(objects.boxes)  # nothing to compare


def scoring_library() -> Any:
    if not find_spec("faster_coco_eval"):
        raise InputError("comparing detections with labels needs faster-coco-eval. Run `pip install faster-coco-eval`.")
    import faster_coco_eval

    return faster_coco_eval


def measures_for(head: Head, data: DataSet) -> list[Measure]:
    """Whatever both the model and the labels have. The first decides which detections are right, for counting."""
    if head.task.rotated and data.has_outlines:
        return [ROTATED, BOXES]
    if head.task.has_masks and data.has_outlines:
        return [BOXES, MASKS]
    if head.task.has_keypoints and head.keypoints.count == data.keypoint_count:
        similarity = partial(_keypoint_overlaps, sigmas=_sigmas(data), area_share=data.keypoint_area_share)
        return [BOXES, Measure("keypoints", similarity, _without_keypoints)]
    return [BOXES]


def _box_overlaps(found: Detections, objects: Objects, comparable: np.ndarray) -> np.ndarray:
    """IoU, or with a crowd, the share of the detection that lies in it."""
    return _box_iou(coco_boxes(found), objects.boxes, objects.crowds)


def _box_iou(boxes: np.ndarray, labelled: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    from faster_coco_eval.core import mask

    return np.reshape(mask.iou(boxes, labelled, crowds.astype(int).tolist()), (len(boxes), len(labelled)))


def _rotated_overlaps(found: Detections, objects: Objects, comparable: np.ndarray) -> np.ndarray:
    labelled = np.array([_rectangle(*each) for each in zip(objects.outlines, objects.boxes, strict=True)])
    overlaps = np.zeros(comparable.shape)
    rows, columns = np.nonzero(comparable)
    overlaps[rows, columns] = probiou(found.boxes[rows], labelled[columns])
    return np.where(objects.crowds, _box_overlaps(found, objects, comparable), overlaps)


def _rectangle(outline: Outline | None, box: np.ndarray) -> list[float]:
    """The smallest rectangle around an outline that lies along one of its edges: cx, cy, w, h, radians."""
    if not isinstance(outline, list):
        return [*(box[:2] + box[2:] / 2), *box[2:], 0.0]
    points = np.vstack(outline) @ [1, 1j]  # as complex numbers, which a product turns
    angles = np.angle(points - np.roll(points, 1))[:: 1 + len(points) // 256]
    turned = points * np.exp(-1j * angles)[:, None]
    widths, heights = np.ptp(turned.real, axis=1), np.ptp(turned.imag, axis=1)
    best = np.argmin(widths * heights)
    middle = turned[best].real.min() + widths[best] / 2 + 1j * (turned[best].imag.min() + heights[best] / 2)
    centre = middle * np.exp(1j * angles[best])
    return [centre.real, centre.imag, widths[best], heights[best], angles[best]]


def _mask_overlaps(found: Detections, objects: Objects, comparable: np.ndarray) -> np.ndarray:
    """A label without an outline keeps the overlap of its box."""
    assert found.masks is not None
    overlaps, crops = _box_overlaps(found, objects, comparable), {}
    for column, outline in enumerate(objects.outlines):
        if outline is None:
            continue
        rows = np.flatnonzero(comparable[:, column] & (overlaps[:, column] > 0))
        overlaps[:, column] = 0
        if not len(rows):
            continue
        labelled = _as_mask(outline, found.masks.size)
        area, crowd = int(np.count_nonzero(labelled)), objects.crowds[column]
        for row in rows.tolist():
            x1, y1, x2, y2 = found.xyxy[row].clip(0).astype(int)
            if not crowd and np.count_nonzero(labelled[y1 : y2 + 1, x1 : x2 + 1]) < MATCH * area:
                continue  # a mask lies inside its box, so this one need not be built
            if row not in crops:
                crops[row] = found.masks[row]
            left, top, pixels = crops[row]
            under = labelled[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            shared = int(np.count_nonzero(pixels & under))
            own = int(np.count_nonzero(pixels))
            overlaps[row, column] = shared / max(own if crowd else own + area - shared, 1)
    return overlaps


def _as_mask(outline: Outline, size: Size) -> np.ndarray:
    """bool [H,W], drawn as COCO's own tools draw it."""
    from faster_coco_eval.core import mask

    width, height = size
    try:
        if not isinstance(outline, RunLengths):
            near = [polygon.clip(-max(size), 2 * max(size)).ravel().tolist() for polygon in outline]
            encoded = mask.merge(mask.frPyObjects(near, height, width))
        elif outline.size != (height, width):
            raise ValueError(f"it is {outline.size[1]}x{outline.size[0]}, but the photo is {width}x{height}")
        elif isinstance(outline.counts, str):
            encoded = {"size": [height, width], "counts": outline.counts}
        elif min(outline.counts, default=0) < 0 or sum(outline.counts) != width * height:
            raise ValueError("its `counts` do not add up to the photo's pixels")
        else:
            encoded = mask.frPyObjects({"size": [height, width], "counts": outline.counts}, height, width)
        return np.ascontiguousarray(mask.decode(encoded), bool)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"a labelled mask cannot be used: {error}. Export the labels again.") from error


def _keypoint_overlaps(
    found: Detections, objects: Objects, comparable: np.ndarray, sigmas: np.ndarray, area_share: float
) -> np.ndarray:
    """COCO's object keypoint similarity. For a label with no points, distances are to three times its box."""
    assert found.keypoints is not None
    points, overlaps = found.keypoints[..., :2], np.zeros(comparable.shape)
    for column, (labelled, box) in enumerate(zip(objects.keypoints, objects.boxes, strict=True)):
        if labelled is not None and len(labelled) == len(sigmas) and (labelled[:, 2] > 0).any():
            counted, apart = labelled[:, 2] > 0, points - labelled[:, :2]
        else:
            counted, apart = sigmas > 0, points - points.clip(box[:2] - box[2:], box[:2] + 2 * box[2:])
        spread = 8 * sigmas**2 * (objects.areas[column] * area_share + np.spacing(1))
        overlaps[:, column] = np.exp(-(apart**2).sum(axis=2) / spread)[:, counted].mean(axis=1)
    return overlaps


def _without_keypoints(objects: Objects) -> list[bool]:
    return [points is None or not (points[:, 2] > 0).any() for points in objects.keypoints]


def _sigmas(data: DataSet) -> np.ndarray:
    """How loosely each point is labelled: as the data set says, as COCO measured for its 17, or all alike."""
    if data.keypoint_sigmas:
        return np.array(data.keypoint_sigmas)
    of_people = scoring_library().core.cocoeval.Params("keypoints").kpt_oks_sigmas
    return of_people if data.keypoint_count == len(of_people) else np.full(data.keypoint_count, 1 / data.keypoint_count)


BOXES = Measure("boxes", _box_overlaps)
ROTATED = Measure("rotated", _rotated_overlaps)
MASKS = Measure("masks", _mask_overlaps, lambda objects: [outline is None for outline in objects.outlines])


def overlaps_of(measure: Measure, found: Detections, objects: Objects) -> np.ndarray:
    """[D,N], and 0 between different classes. The classes of `found` are places in the data set's categories."""
    comparable = found.classes[:, None] == objects.categories
    if not comparable.any():
        return np.zeros(comparable.shape)
    return np.where(comparable, measure.overlaps(found, objects, comparable), 0)
