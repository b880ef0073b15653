"""Scoring a photo at a time gives what faster-coco-eval gives for the whole data set."""

from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask

from nms_onnx import Detections
from nms_onnx.evaluation import average_precision
from nms_onnx.evaluation.average_precision import Scorer, summarise
from nms_onnx.evaluation.coco_matching import RIGHT, WRONG, ImageEval
from nms_onnx.evaluation.datasets.dataset import DataSet, Objects
from nms_onnx.evaluation.overlaps import BOXES, ROTATED, choose_iou_types, overlaps_of, pair_up
from nms_onnx.runtime.coco_format import coco_boxes
from nms_onnx.runtime.masks import Crop
from nms_onnx.spec.tasks import TASKS

SIDE, CLASSES = 256, 3


class Crops(list):
    size = (SIDE, SIDE)


def make_scene(rng):
    """Labels with crowds and missing points, and jittered, repeated and stray detections with tied scores."""
    count = rng.integers(6)
    boxes = np.hstack([rng.uniform(0, 100, (count, 2)), rng.uniform(10, 150, (count, 1)) * rng.uniform(0.7, 1, 2)])
    outlines = [[box[:2] + box[2:] * np.array([[0, 0], [1, 0.2], [0.8, 1], [0.1, 0.9]])] for box in boxes]
    points = boxes[:, None, :2] + boxes[:, None, 2:] * rng.random((count, 17, 2))
    visible = (rng.random((count, 17, 1)) < 0.7) * (rng.random((count, 1, 1)) < 0.8)
    categories, crowds = rng.integers(CLASSES, size=count), rng.random(count) < 0.15
    objects = Objects(
        categories, boxes, boxes[:, 2:].prod(1) * 0.8, crowds, outlines, list(np.dstack([points, visible]))
    )
    copied = rng.integers(count, size=3 * count) if count else np.zeros(0, int)
    noise = rng.uniform(0, 0.15, (len(copied), 1)) * boxes[copied, 2:3]
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])[copied] + rng.normal(size=(len(copied), 4)) * noise
    corners = corners.clip(0, SIDE).round()
    crops = Crops(Crop(x1, y1, rng.random((y2 - y1, x2 - x1)) < 0.95) for x1, y1, x2, y2 in corners.astype(int))
    classes = np.where(rng.random(len(copied)) < 0.8, categories[copied], rng.integers(CLASSES, size=len(copied)))
    keypoints = points[copied] + rng.normal(size=(len(copied), 17, 2)) * noise[..., None]
    scores = np.sort(rng.integers(1, 20, len(copied)) / 20)[::-1]
    return Detections(corners, scores, classes, None, keypoints, crops), objects


def score_with_library(scenes, kind):
    labels, results = [], []
    for image, (found, objects) in enumerate(scenes, 1):
        for category, box, area, crowd, outline, points in zip(*objects, strict=True):
            entry = {"bbox": box.tolist(), "area": area, "iscrowd": int(crowd), "num_keypoints": points[:, 2].sum()}
            entry |= {"segmentation": [outline[0].ravel().tolist()], "keypoints": points.ravel().tolist()}
            labels.append(entry | {"id": len(labels) + 1, "image_id": image, "category_id": int(category) + 1})
        for row, (box, (left, top, pixels)) in enumerate(zip(coco_boxes(found).tolist(), found.masks, strict=True)):
            full = np.zeros((SIDE, SIDE), np.uint8, order="F")
            full[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
            entry = {"bbox": box, "area": box[2] * box[3], "score": float(found.scores[row]), "image_id": image}
            entry |= {"keypoints": np.pad(found.keypoints[row], [(0, 0), (0, 1)]).ravel().tolist()}
            entry |= {"segmentation": mask.encode(full), "category_id": int(found.classes[row]) + 1}
            results.append(entry | {"id": len(results) + 1})
    listed = {"images": [{"id": i + 1, "width": SIDE, "height": SIDE} for i in range(len(scenes))]}
    listed["categories"] = [{"id": i + 1} for i in range(CLASSES)]
    scorer = COCOeval_faster(*(COCO(listed | {"annotations": each}) for each in (labels, results)), kind)
    scorer.run()
    return scorer


@pytest.mark.parametrize(("task", "kind"), [("detect", "bbox"), ("segment", "segm"), ("pose", "keypoints")])
def test_ap_equals_the_librarys_own(task, kind, monkeypatch):
    monkeypatch.setattr(average_precision, "_PHOTOS_AT_ONCE", 7)
    monkeypatch.setattr(average_precision, "_ROWS_AT_ONCE", 16)
    rng = np.random.default_rng(1)
    scenes = [make_scene(rng) for _ in range(40)]
    head = SimpleNamespace(task=TASKS[task], keypoints=SimpleNamespace(count=17))
    iou_type = choose_iou_types(head, DataSet([], [], None, has_outlines=True, keypoint_count=17))[-1]
    scorer = Scorer(iou_type, CLASSES)
    for found, objects in scenes:
        scorer.add(found, objects, overlaps_of(iou_type, found, objects))
    ours, theirs = list(astuple(summarise(scorer.table()))), 100 * score_with_library(scenes, kind).stats
    if task == "pose":
        del ours[3]  # COCO gives no figure for small people
    assert 10 < ours[0] < 90
    assert ours == pytest.approx(theirs[: len(ours)], abs=1e-6)


def test_counted_recall_equals_the_librarys():
    rng = np.random.default_rng(2)
    scenes = [make_scene(rng) for _ in range(40)]
    right = [found.classes[pair_up(BOXES, found, own).match(np.arange(len(found))) == RIGHT] for found, own in scenes]
    labels = [objects.categories[~objects.crowds] for _, objects in scenes]
    recall = np.bincount(np.concatenate(right)) / np.bincount(np.concatenate(labels))
    assert recall == pytest.approx(score_with_library(scenes, "bbox").eval["recall"][0, :, 0, -1])


def test_an_overlap_equal_to_the_threshold_counts_and_a_tie_goes_to_the_later_label():
    image = ImageEval.from_overlaps(np.array([[0.5, 0.5], [0, 0.9], [0.5, 0]]), np.zeros(2, bool))
    assert image.match(np.arange(3)).tolist() == [RIGHT, WRONG, RIGHT]


def test_a_rotated_label_is_the_rectangle_of_its_corners():
    rng = np.random.default_rng(3)
    found = Detections(rng.uniform([0, 0, 5, 5, -3], [99, 99, 40, 40, 3], (20, 5)), np.ones(20), np.arange(20))
    outlines = [[np.roll(corners[::-1], turn, axis=0)] for turn, corners in enumerate(found.corners.astype(float))]
    objects = Objects(found.classes, coco_boxes(found), np.ones(20), np.zeros(20, bool), outlines, [None] * 20)
    np.testing.assert_allclose(overlaps_of(ROTATED, found, objects), np.eye(20), atol=1e-3)
