"""The built graph against the reference, index for index."""

import warnings

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import nms_onnx
from nms_onnx.reference import confidence_filter, resolve
from nms_onnx.reference.layouts import Final, lay_out
from tests.support import runner

OPTIONS = [
    {},
    {"multi_label": True},
    {"agnostic": True},
    {"agnostic": True, "multi_label": True, "iou": 1.0},
    {"max_det": 5, "conf": 0.0, "iou": 0.0},
    {"max_det": 7, "multi_label": True, "layout": "packed"},
    {"classes": [0, 2], "class_conf": {2: 0.75}, "layout": "flat"},
    {"class_conf": {1: 0.125}, "multi_label": True},
]


def awkward_boxes(seed, batch, count, classes):
    """Small whole numbers and eighths, so that ties, and scores and overlaps exactly at a threshold, are common."""
    random = np.random.default_rng(seed)
    boxes = random.integers(0, 7, (batch, count, 4)).astype(np.float32)  # many are flipped or have no area
    boxes += np.arange(count, dtype=np.float32)[:, None] // 16 * 10
    scores = np.float32(random.integers(-1, 9, (batch, count, classes)) / 8)
    scores *= random.random(scores.shape) < 2 / classes
    for array in (boxes, scores):
        odd = random.random(array.shape) < 0.04 / array.shape[2]
        array[odd] = random.choice([np.nan, np.nan, np.inf, -np.inf], odd.sum())
    return boxes, scores


def expected_outputs(boxes, scores, settings):
    finals = []
    for image_boxes, image_scores in zip(boxes, scores, strict=True):
        found = confidence_filter(image_boxes, image_scores, settings)
        kept = resolve(image_boxes[found.box_index], found.scores, found.classes, settings)
        finals.append(Final(kept.boxes, kept.scores, found.classes[kept.rows], None))
    return lay_out(finals, settings)


def assert_matches(outputs, expected):
    for name, values in expected.items():
        np.testing.assert_array_equal(outputs[name], values, name, strict=True)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_equals_the_reference(options, target):
    if target == "gpu":
        options = options | {"candidates": 400, "rounds": 24, "layout": "tensors"}
    built = nms_onnx.build(**{"iou": 0.5, "target": target} | options)
    run, detections = runner(built.model), 0
    shapes = [(1, 0, 3), (2, 0, 1), (1, 1, 1), (3, 60, 1), (2, 30, 1203), *[(1, 40, 3), (4, 50, 5)] * 8]
    for seed, shape in enumerate(shapes):
        boxes, scores = awkward_boxes(seed, *shape)
        outputs, expected = run(boxes=boxes, scores=scores), expected_outputs(boxes, scores, built.record.settings)
        assert not np.any(outputs.get("inexact", 0))
        assert_matches(outputs, expected)
        detections += np.count_nonzero(next(iter(expected.values())))
    assert detections > 20


def test_overlaps_one_ulp_from_the_threshold():
    built, random = nms_onnx.build(runtime_thresholds=True), np.random.default_rng(0)
    run, scores = runner(built.model), np.float32([[[0.9], [0.8]]])
    for _ in range(200):
        boxes = (np.float32([100, 100, 300, 300]) + random.uniform(-60, 60, (1, 2, 4))).astype(np.float32)
        overlap = nms_onnx.reference.iou(boxes[0, 0], boxes[0, 1:])
        below = np.nextafter(overlap, np.float32(0))
        assert [
            run(boxes=boxes, scores=scores, iou_threshold=each)["num_dets"].item() for each in (overlap, below)
        ] == [2, 1]


def test_a_nan_does_not_hide_a_score_at_any_position():
    scores = np.zeros((1, 40 * 40, 40), np.float32)
    good, bad = np.divmod(np.arange(1600), 40)
    scores[0, np.arange(1600), bad] = np.nan
    scores[0, np.arange(1600), good] = 0.9
    boxes = np.float32(np.arange(1600)[None, :, None] * 2 + [0, 0, 1, 1])
    outputs = runner(nms_onnx.build(max_det=1600).model)(boxes=boxes, scores=scores)
    assert outputs["det_classes"][0].tolist() == good.tolist()


def test_the_cap_drops_low_scores_not_high_classes():
    boxes, scores = np.float32([[[0, 0, 1, 1]] * 4]), np.diag(np.float32([0.3, 0.4, 0.9, 0.8]))[None]
    assert runner(nms_onnx.build(max_det=2).model)(boxes=boxes, scores=scores)["det_classes"].tolist() == [[2, 3]]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_runtime_thresholds_take_effect_and_class_conf_overrides_them(target):
    built = nms_onnx.build(runtime_thresholds=True, conf=0.5, class_conf={1: 0.625}, target=target)
    run, (boxes, scores) = runner(built.model), awkward_boxes(0, 2, 80, 3)
    assert_matches(run(boxes=boxes, scores=scores), expected_outputs(boxes, scores, built.record.settings))
    for conf, iou in [(0.125, 0.1), (0.875, 0.9)]:
        outputs = run(boxes=boxes, scores=scores, conf_threshold=np.float32([conf]), iou_threshold=np.float32([iou]))
        assert_matches(outputs, expected_outputs(boxes, scores, replace(built.record.settings, conf=conf, iou=iou)))


def test_the_cases_that_ship_with_onnx():
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):
        import onnx.backend.test.case.node.nonmaxsuppression  # noqa: F401  (importing a case registers it)
    cases = [case for case in node._NodeTestCases if case.name.startswith("test_nonmaxsuppression")]
    assert len(cases) >= 9
    for case in cases:
        (boxes, scores, cap, iou, conf), (selected,) = case.data_sets[0]
        if "center_point_box" in case.name:
            boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
        built = nms_onnx.build(conf=conf.item(), iou=iou.item(), multi_label=True, layout="flat", verify=False)
        rows = runner(built.model)(boxes=boxes, scores=scores.transpose(0, 2, 1).copy())["detections"]
        for image, label in np.ndindex(scores.shape[:2]):  # the operator's cap is for each class
            ours = rows[(rows[:, 0] == image) & (rows[:, 6] == label)][: cap.item(), 1:5]
            wanted = selected[(selected[:, 0] == image) & (selected[:, 1] == label), 2]
            np.testing.assert_array_equal(ours, boxes[image, wanted], case.name)


def test_the_saved_file_is_standard(tmp_path):
    nms_onnx.build(tmp_path / "nms.onnx", names=["a", "b"], classes="b")
    onnx.checker.check_model(tmp_path / "nms.onnx", full_check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"input": "image"}, "applies to a detector"), ({"target": "npu"}, "shape="), ({"shape": "1,2"}, "BATCH,BOXES")],
)
def test_refusals(options, message):
    with pytest.raises(nms_onnx.InputError, match=message):
        nms_onnx.build(**options)
