"""Detections as the plain values of COCO's results format."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nms_onnx.runtime.masks import Crop

if TYPE_CHECKING:
    from nms_onnx.runtime.detections import Detections

_BITS = 5  # of a number in each letter
_MORE, _FIRST_LETTER = 32, 48
_MOST_LETTERS = 7  # enough for the pixel count of any photo


def coco_boxes(found: "Detections") -> np.ndarray:
    """[N,4] left, top, width, height."""
    boxes = found.xyxy.astype(np.float64)
    return np.hstack([np.minimum(boxes[:, :2], boxes[:, 2:]), np.abs(boxes[:, 2:] - boxes[:, :2])])


def coco_entries(found: "Detections") -> Iterator[dict[str, Any]]:
    """Yield a dict for each detection, without the keys that say which photo it is from."""
    rows = zip(found.classes.tolist(), found.labels, _round(coco_boxes(found)), _round(found.scores, 5), strict=True)
    corners = found.corners
    flags = {name: True for name in ("inexact", "capped") if getattr(found, name)}
    for index, (number, name, box, score) in enumerate(rows):
        entry = {"category_id": number, "category_name": name, "bbox": box, "score": score}
        if found.rotated:
            entry["rotated_box"] = _round(found.boxes[index], 4)
            entry["segmentation"] = [_round(corners[index].ravel())]
        if found.keypoints is not None:
            points = found.keypoints[index]
            entry["keypoints"] = _round(np.pad(points, [(0, 0), (0, 3 - points.shape[1])], constant_values=1).ravel())
        if found.masks is not None:
            entry["segmentation"] = encode_rle(found.masks[index], found.masks.size)
        if found.class_scores is not None:
            entry["class_scores"] = _round(found.class_scores[index], 5)
        yield entry | flags


def _round(values: np.ndarray, digits: int = 2) -> Any:
    """Plain numbers for JSON, which has no NaN or infinity."""
    return np.nan_to_num(values).astype(np.float64).round(digits).tolist()


def run_lengths(crop: Crop, size: tuple[int, int]) -> list[int]:
    """COCO's uncompressed RLE of a mask in a photo of `size`: runs of 0 and 1 in turn, column by column."""
    width, height = size
    column, row = np.nonzero(np.diff(crop.pixels.T, axis=1, prepend=False, append=False))
    edges, times = np.unique((column + crop.left) * height + row + crop.top, return_counts=True)
    edges = edges[(times == 1) & (edges < width * height)]  # a run that goes on in the next column has no edge there
    return np.diff(edges, prepend=0, append=width * height).tolist()


def encode_rle(crop: Crop, size: tuple[int, int]) -> dict[str, Any]:
    """The form that pycocotools decodes.

    From the fourth on, a run is stored as its difference from the one before the last. Each number takes as many
    letters as it needs, low bits first, until all that is left of it is its sign.
    """
    runs = np.array(run_lengths(crop, size), np.int64)
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    shifted = numbers[:, None] >> (_BITS * np.arange(_MOST_LETTERS))
    more = (shifted < -(_MORE // 2)) | (shifted >= _MORE // 2)
    used = np.pad(more[:, :-1], [(0, 0), (1, 0)], constant_values=True)
    letters = _FIRST_LETTER + shifted % _MORE + np.where(more, _MORE, 0)
    return {"size": [size[1], size[0]], "counts": letters[used].astype(np.uint8).tobytes().decode()}
