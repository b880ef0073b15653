"""Every method of suppression on arrays, with the scores and boxes that it leaves."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from nms_onnx.core.errors import InputError
from nms_onnx.reference.methods import Kept
from nms_onnx.runtime.arrays.inputs import check_arrays, check_method, comparable, numbers
from nms_onnx.runtime.arrays.pairs import Neighbours
from nms_onnx.runtime.arrays.sparse import (
    best_first,
    cluster_means,
    greedy_owners,
    matrix_scores,
    soft_scores,
    soft_scores_in_crowd,
)
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings, parse_settings

_NO_DECAY = 1e-4  # an overlap below this, times the root of sigma, changes no float32 score
_MOST_SOFT_PAIRS = 2**23  # to hold at once
_CROWD = 150  # pairs for each box, beyond which so few boxes last that measuring around those is quicker


def suppress(
    boxes: ArrayLike,
    scores: ArrayLike,
    classes: ArrayLike | None = None,
    *,
    method: Literal["greedy", "soft", "matrix", "blend", "none"] = "greedy",
    overlap: Literal["iou", "ios", "diou"] | None = None,
    iou: float | None = None,
    sigma: float | None = None,
    conf: float = 0.001,
    keypoints: ArrayLike | None = None,
) -> Kept:
    """The `rows` that are kept, best first, with their final `scores`, `boxes` and `keypoints`.

    The arrays are as for `batched_nms`, but scores lie from 0 to 1. The options are those of `append`, with the same
    results: soft and matrix lower scores, and blend averages boxes and `keypoints` [N,...]. A score must be greater
    than `conf`, before and after. There is no cap.

    >>> kept = suppress([[0, 0, 10, 10], [0, 0, 10, 8]], [0.75, 0.25], method="blend")
    >>> kept.rows.tolist(), kept.boxes.tolist()
    ([0], [[0.0, 0.0, 10.0, 9.5]])
    """
    settings = parse_settings({"method": method, "overlap": overlap, "iou": iou, "sigma": sigma, "conf": conf})
    boxes, scores, classes = check_arrays(boxes, scores, classes)
    check_method(settings.method, settings.overlap, boxes)
    if (wrong := scores[(scores < 0) | (scores > 1.001)]).size:  # a runtime's sigmoid can pass 1 by a hair
        raise InputError(f"scores must lie from 0 to 1, not at {wrong[0]:g}. Apply a sigmoid, or use batched_nms.")
    if keypoints is not None:
        keypoints = _floats(numbers("keypoints", keypoints))
        if keypoints.shape[:1] != scores.shape:
            raise InputError(
                f"keypoints must be [{len(scores)},...], one set for each box, not {list(keypoints.shape)}."
            )
    return resolve_all(_floats(boxes), _floats(scores), classes, settings, keypoints)


def resolve_all(
    boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray, settings: Settings, keypoints: np.ndarray | None = None
) -> Kept:
    """`suppress` on arrays that need no checking. It reads method, overlap, iou, sigma and conf from `settings`."""
    rows = np.flatnonzero((scores > settings.conf) & np.isfinite(boxes).all(axis=1))
    rows = rows[best_first(scores[rows])]
    boxes, scores, groups = boxes[rows], scores[rows], groups[rows]
    keypoints = None if keypoints is None else keypoints[rows]
    method, kept = METHODS[settings.method], np.arange(len(rows))
    if len(rows) and method.uses_iou:
        owners = greedy_owners(Neighbours(comparable(boxes), groups, settings.overlap, settings.iou), len(rows))
        kept = np.flatnonzero(owners == kept)
        if method.blends_boxes:
            points = None if keypoints is None else cluster_means(keypoints, scores, owners)
            return Kept(rows[kept], scores[kept], cluster_means(boxes, scores, owners), points)
    elif len(rows) and method.decays_scores:
        scores = _decay(comparable(boxes), scores, groups, settings)
        kept = best_first(scores)[: np.count_nonzero(scores > settings.conf)]
    return Kept(rows[kept], scores[kept], boxes[kept], None if keypoints is None else keypoints[kept])


def _decay(boxes: np.ndarray, scores: np.ndarray, groups: np.ndarray, settings: Settings) -> np.ndarray:
    neighbours = Neighbours(boxes, groups, settings.overlap, _NO_DECAY * settings.sigma**0.5)
    if settings.method == "matrix":
        return matrix_scores(neighbours, scores, settings.sigma)
    is_crowd = neighbours.entries.cost > min(_MOST_SOFT_PAIRS, _CROWD * len(scores))
    soft = soft_scores_in_crowd if is_crowd else soft_scores
    return soft(neighbours, scores, float(scores.dtype.type(settings.conf)), settings.sigma)


def _floats(array: np.ndarray) -> np.ndarray:
    return array.astype(np.result_type(array, np.float32), copy=False)
