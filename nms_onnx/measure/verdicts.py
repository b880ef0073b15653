"""Which detections are right under COCO's rules, as faster-coco-eval judges them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.measure.overlaps import scoring_library

THRESHOLD_COUNT = 10  # overlaps of 0.5, 0.55, ... 0.95
SIZES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # areas: all, small, medium and large


class Contest(NamedTuple):
    """The D detections, best first, and the N labels of one class in one photo."""

    overlaps: np.ndarray  # [D,N]
    found_areas: np.ndarray  # [D]
    label_areas: np.ndarray  # [N]; negative for a label that does not count
    crowds: np.ndarray  # bool [N]


def within_sizes(areas: np.ndarray) -> np.ndarray:
    """bool [N,sizes]."""
    return (SIZES[:, 0] <= areas[:, None]) & (areas[:, None] <= SIZES[:, 1])


def judge(contests: Sequence[Contest]) -> np.ndarray:
    """int8 [detections,sizes,thresholds] over all `contests` in turn: 1 right, -1 wrong, 0 not counted.

    The library's totals need every detection of a data set in memory at once, so this takes its verdicts instead.
    Each contest goes in as a picture with one category.
    """
    library = scoring_library()
    labels: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    for picture, contest in enumerate(contests, 1):
        for area, crowd in zip(contest.label_areas.tolist(), contest.crowds.tolist(), strict=True):
            labels.append({"id": len(labels) + 1, "image_id": picture, "area": area, "iscrowd": int(crowd)})
        for rank, area in enumerate(contest.found_areas.tolist()):
            found.append({"id": len(found) + 1, "image_id": picture, "area": area, "score": 1 / (1 + rank)})

    def data_set(entries: list[dict[str, Any]]) -> Any:
        pictures = [{"id": picture} for picture in range(1, len(contests) + 1)]
        annotations = [entry | {"category_id": 1} for entry in entries]
        return library.COCO({"images": pictures, "categories": [{"id": 1}], "annotations": annotations})

    scorer = library.COCOeval_faster(data_set(labels), data_set(found), "bbox", separate_eval=True)
    scorer.params.maxDets = [len(found)]
    scorer.computeIoU = lambda picture, category: contests[picture - 1].overlaps
    scorer.evaluate()
    verdicts = np.hstack([_verdicts(each) for each in scorer._evalImgs_cpp])  # by size, and then by picture
    return verdicts.reshape(THRESHOLD_COUNT, len(SIZES), len(found)).T


def _verdicts(evaluation: Any) -> np.ndarray:
    matches, _, _, _, ignored, *_ = evaluation.__getstate__()
    verdicts = np.where(ignored, 0, np.where(matches, 1, -1))
    return verdicts.astype(np.int8).reshape(THRESHOLD_COUNT, -1)
