"""How well each detection of a photo fits each of its labels: by box, rotated box, mask or keypoints."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError
from nms_onnx.evaluation.coco_matching import MIN_OVERLAP, ImageEval
from nms_onnx.evaluation.datasets.dataset import DataSet, Objects, Outline, RunLengths, Size
from nms_onnx.reference import probiou
from nms_onnx.runtime.coco_format import coco_boxes
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.head import Head

# How loosely each of a person's 17 points is labelled, as COCO measured it.
_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000


class IouType(NamedTuple):
    """One way to compare D detections with N labels."""

    name: str
    overlaps: Callable[[Detections, Objects, np.ndarray], np.ndarray]  # [D,N]; right only where the bool [D,N] holds
    find_missing: Callable[[Objects], Sequence[bool]] = lambda objects: [False] * len(objects.boxes)  # has no such part


def import_mask_api() -> Any:
    """Return faster-coco-eval's `mask` module, which has the interface of pycocotools.mask."""
    try:
        from faster_coco_eval import mask
    except ImportError as error:
        raise InputError(
            "comparing detections with labels needs faster-coco-eval. Run `pip install faster-coco-eval`."
        ) from error
    return mask


def choose_iou_types(head: Head, data: DataSet) -> list[IouType]:
    """Return the types that both the model and the labels have. The first decides precision and recall."""
    if head.task.rotated and data.has_outlines:
        return [ROTATED, BOXES]
    if head.task.has_masks and data.has_outlines:
        return [BOXES, MASKS]
    if head.task.has_keypoints and (count := head.keypoints.count) and count == data.keypoint_count:
        usual = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.full(count, 1 / count)
        sigmas = np.array(data.keypoint_sigmas) if data.keypoint_sigmas else usual
        similarity = partial(_keypoint_overlaps, sigmas=sigmas, area_share=data.keypoint_area_share)
        return [BOXES, IouType("keypoints", similarity, _find_missing_keypoints)]
    return [BOXES]


def overlaps_of(iou_type: IouType, found: Detections, objects: Objects) -> np.ndarray:
    """Return the overlaps [D,N], with 0 between different categories. The classes of `found` are categories too."""
    comparable = found.classes[:, None] == objects.categories
    if not comparable.any():
        return np.zeros(comparable.shape)
    return np.where(comparable, iou_type.overlaps(found, objects, comparable), 0)


def pair_up(iou_type: IouType, found: Detections, objects: Objects) -> ImageEval:
    return ImageEval.from_overlaps(overlaps_of(iou_type, found, objects), objects.crowds)


def _box_overlaps(found: Detections, objects: Objects, comparable: np.ndarray) -> np.ndarray:
    """Return the IoU or, with a crowd, the share of the detection that lies in it."""
    overlaps = import_mask_api().iou(coco_boxes(found), objects.boxes, objects.crowds.astype(int).tolist())
    return np.reshape(overlaps, comparable.shape)


def _rotated_overlaps(found: Detections, objects: Objects, comparable: np.ndarray) -> np.ndarray:
    labelled = np.array([_fit_rectangle(*each) for each in zip(objects.outlines, objects.boxes, strict=True)])
    overlaps = np.zeros(comparable.shape)
    rows, columns = np.nonzero(comparable)
    overlaps[rows, columns] = probiou(found.boxes[rows], labelled[columns])
    return np.where(objects.crowds, _box_overlaps(found, objects, comparable), overlaps)


def _fit_rectangle(outline: Outline | None, box: np.ndarray) -> list[float]:
    """Return cx, cy, w, h and radians of the smallest rectangle around an outline that lies along one of its edges."""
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
    """Return the IoU of masks. A label without an outline is compared by its box."""
    assert found.masks is not None
    overlaps, crops = _box_overlaps(found, objects, comparable), {}
    for column, outline in enumerate(objects.outlines):
        if outline is None:
            continue
        rows = np.flatnonzero(comparable[:, column] & (overlaps[:, column] > 0))
        overlaps[:, column] = 0
        if not len(rows):
            continue
        labelled = _rasterise(outline, found.masks.size)
        area, crowd = int(np.count_nonzero(labelled)), objects.crowds[column]
        for row in rows.tolist():
            x1, y1, x2, y2 = found.xyxy[row].clip(0).astype(int)
            if not crowd and np.count_nonzero(labelled[y1 : y2 + 1, x1 : x2 + 1]) < MIN_OVERLAP * area:
                continue  # a mask lies inside its box, so this one need not be built
            if row not in crops:
                crops[row] = found.masks[row]
            left, top, pixels = crops[row]
            under = labelled[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            shared = int(np.count_nonzero(pixels & under))
            own = int(np.count_nonzero(pixels))
            overlaps[row, column] = shared / max(own if crowd else own + area - shared, 1)
    return overlaps


def _rasterise(outline: Outline, size: Size) -> np.ndarray:
    """Return the outline as a bool [H,W] mask, filled as COCO's own tools fill it."""
    mask, (width, height) = import_mask_api(), size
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
    """Return COCO's keypoint similarity. For a label with no points, distances are to a box three times its size."""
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


def _find_missing_keypoints(objects: Objects) -> list[bool]:
    return [points is None or not (points[:, 2] > 0).any() for points in objects.keypoints]


BOXES = IouType("boxes", _box_overlaps)
ROTATED = IouType("rotated", _rotated_overlaps)
MASKS = IouType("masks", _mask_overlaps, lambda objects: [outline is None for outline in objects.outlines])
