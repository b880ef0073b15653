"""Each method and overlap: cases worked by hand, then seeded boxes against the reference."""

from math import exp

import numpy as np
import onnx
import pytest

import nms_onnx
from nms_onnx.reference import resolve
from tests import builders
from tests.emit.test_standalone import awkward_boxes, expected_outputs
from tests.support import runner

# A with B and B with C have an IoU of 0.6, and A with C one of 1/3.
ROW = [[0, 0, 8, 10], [2, 0, 10, 10], [4, 0, 12, 10]]
NESTED = [[0, 0, 10, 10], [1, 1, 3, 3], [20, 0, 30, 10]]
A_ON_C, NEXT = exp(-2 / 9), exp(-0.72)
WORKED = {
    "none": ({"method": "none"}, ROW, [0.9, 0.8, 0.7], ROW),
    "soft": ({"method": "soft", "conf": 0.1}, ROW, [0.9, 0.7 * A_ON_C, 0.8 * NEXT * NEXT], [ROW[0], ROW[2], ROW[1]]),
    "soft drops what falls": ({"method": "soft"}, ROW, [0.9, 0.7 * A_ON_C], [ROW[0], ROW[2]]),
    # B is itself overlapped by as much as it overlaps C, so it leaves C alone.
    "matrix": ({"method": "matrix"}, ROW, [0.9, 0.7 * A_ON_C, 0.8 * NEXT], [ROW[0], ROW[2], ROW[1]]),
    "matrix with a small sigma": ({"method": "matrix", "sigma": 0.05}, ROW, [0.9], ROW[:1]),
    "blend": ({"method": "blend"}, ROW, [0.9, 0.7], [[1.6 / 1.7, 0, 8 + 1.6 / 1.7, 10], ROW[2]]),
    "iou keeps a box in a box": ({}, NESTED, [0.9, 0.8, 0.7], NESTED),
    "ios drops it": ({"overlap": "ios", "iou": 0.99}, NESTED, [0.9, 0.7], [NESTED[0], NESTED[2]]),
    # The DIoU of A and B is 0.6 - 4 / 200.
    "diou below": ({"overlap": "diou", "iou": 0.581}, ROW, [0.9, 0.8, 0.7], ROW),
    "diou above": ({"overlap": "diou", "iou": 0.579}, ROW, [0.9, 0.7], [ROW[0], ROW[2]]),
    "a negative diou decays nothing": ({"method": "matrix", "overlap": "diou"}, NESTED[::2], [0.9, 0.8], NESTED[::2]),
}


def targets_for(options):
    return ["cpu"] if options.get("method") == "soft" else ["cpu", "gpu", "npu"]


@pytest.mark.parametrize("name", WORKED)
def test_worked_cases(name):
    options, boxes, final_scores, final_boxes = WORKED[name]
    boxes, scores = np.float32(boxes), np.float32([0.9, 0.8, 0.7][: len(boxes)])
    results = []
    for target in targets_for(options):
        built = nms_onnx.build(target=target, shape=(1, len(boxes), 1), verify=False, **options)
        outputs = runner(built.model)(boxes=boxes[None], scores=scores[None, :, None])
        count = outputs["num_dets"].item()
        results.append((outputs["det_scores"][0, :count], outputs["det_boxes"][0, :count]))
    kept = resolve(boxes, scores, np.zeros(len(boxes), int), built.record.settings)
    for got_scores, got_boxes in [*results, (kept.scores, kept.boxes)]:
        np.testing.assert_allclose(got_scores, final_scores, rtol=1e-6)
        np.testing.assert_allclose(got_boxes, final_boxes, rtol=1e-6)


def assert_close(outputs, expected):
    assert not np.any(outputs.get("inexact", 0))
    for name, values in expected.items():
        assert outputs[name].dtype == values.dtype
        np.testing.assert_allclose(outputs[name], values, rtol=2e-5, atol=1e-6, err_msg=name)


VARIANTS = [
    {},
    {"overlap": "ios", "multi_label": True, "max_det": 7},
    {"overlap": "diou", "agnostic": True, "conf": 0.0},
    {"classes": [0, 2], "class_conf": {2: 0.6}, "layout": "packed"},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("method", ["greedy", "soft", "matrix", "blend", "none"])
def test_equals_the_reference(method, variant):
    options = {"method": method, **variant}
    if method == "none":
        options = {key: value for key, value in options.items() if key not in ("overlap", "agnostic")}
    random = np.random.default_rng(0)
    for target in targets_for(options):
        shape = (3, 40, 3) if target == "npu" else None
        cap = {} if target == "cpu" else {"candidates": 128}
        built = nms_onnx.build(target=target, shape=shape, verify=False, **options, **cap)
        onnx.checker.check_model(built.model, full_check=True)
        run = runner(built.model)
        for seed, sizes in enumerate([shape] * 4 if shape else [(1, 0, 3), (2, 1, 1), (1, 40, 1), *[(3, 40, 3)] * 3]):
            boxes, scores = awkward_boxes(seed, *sizes)
            scores[np.isinf(scores)] = 1
            if method in ("soft", "matrix"):  # rounding must not decide between decayed scores
                scores *= random.uniform(0.9, 1, scores.shape).astype(np.float32)
            assert_close(run(boxes=boxes, scores=scores), expected_outputs(boxes, scores, built.record.settings))


def crowd(count, seed=0):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 200, (2, count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(20, 60, corners.shape)], 2)
    return np.float32(boxes), random.random((2, count, 2), np.float32)


@pytest.mark.parametrize("max_det", [3, 120, 1000])
@pytest.mark.parametrize("method", ["soft", "matrix"])
def test_stopping_early_loses_nothing(method, max_det):
    """The graph and the reference both stop once the result is certain. With room for all, neither can."""
    boxes, scores = crowd(400)
    built = nms_onnx.build(method=method, conf=0.01, max_det=max_det, verify=False)
    roomy = nms_onnx.build(method=method, conf=0.01, max_det=1000, verify=False).record.settings
    expected = expected_outputs(boxes, scores, built.record.settings)
    np.testing.assert_array_equal(
        expected["det_scores"], expected_outputs(boxes, scores, roomy)["det_scores"][:, :max_det]
    )
    assert_close(runner(built.model)(boxes=boxes, scores=scores), expected)


@pytest.mark.parametrize("method", ["greedy", "soft", "matrix", "blend", "none"])
def test_a_higher_confidence_only_cuts_off_the_tail_unless_boxes_are_blended(method):
    boxes, scores = crowd(100)
    run = runner(nms_onnx.build(method=method, runtime_thresholds=True, layout="flat", verify=False).model)
    low, high = (run(boxes=boxes, scores=scores, conf_threshold=np.float32([c]))["detections"] for c in (0.1, 0.6))
    assert np.allclose(low[low[:, 5] > 0.6], high) == (method != "blend")


@pytest.mark.parametrize("method", ["greedy", "matrix", "blend", "none"])
def test_an_unflagged_result_is_exact_whatever_the_cap(method):
    boxes, scores = crowd(40)
    flags = []
    for candidates, max_det in [(5, 2), (10, 10), (20, 8), (20, 30), (39, 300), (40, 300)]:
        built = nms_onnx.build(method=method, target="gpu", candidates=candidates, max_det=max_det, verify=False)
        outputs = runner(built.model)(boxes=boxes, scores=scores)
        exact = outputs.pop("inexact")[:, 0] == 0
        expected = expected_outputs(boxes, scores, built.record.settings)
        assert_close(*({name: values[exact] for name, values in each.items()} for each in (outputs, expected)))
        flags += exact.tolist()
    assert set(flags) == {True, False}


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("pose", {"method": "blend", "input": "image"}),
        ("pose", {"method": "blend", "overlap": "diou", "target": "gpu", "candidates": 200, "layout": "packed"}),
        ("pose", {"method": "soft", "layout": "packed"}),
        ("segment", {"method": "blend", "overlap": "ios"}),
        ("segment", {"method": "none"}),
        ("obb", {"method": "soft"}),
        ("obb", {"method": "greedy", "iou": 0, "agnostic": True}),
        ("obb", {"method": "matrix", "multi_label": True}),
        ("obb", {"method": "matrix", "target": "gpu", "candidates": 200}),
    ],
    ids=str,
)
def test_each_task_verifies(task, options):
    report = nms_onnx.append(builders.yolov8(task=task, batch=None), max_det=30, **options).verification
    assert report.detections
    assert report.generated_candidates
    assert bool(report.suppressed) == (options["method"] != "none")
    assert not report.notes


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("obb", {"method": "blend"}, "cannot average rotated boxes"),
        ("obb", {"overlap": "ios"}, "upright boxes"),
        ("detect", {"method": "soft", "target": "gpu"}, "has no loops"),
    ],
)
def test_refusals(task, options, message):
    with pytest.raises(nms_onnx.InputError, match=message):
        nms_onnx.append(builders.yolov8(task=task), **options)


@pytest.mark.parametrize("candidates", [1, 2, 16])
@pytest.mark.parametrize("shape", [None, (2, 500, 3)])
def test_a_small_cap_can_be_verified(candidates, shape):
    report = nms_onnx.build(target="gpu", candidates=candidates, shape=shape).verification
    assert report.detections
    assert bool(report.suppressed) == (candidates > 1)


def test_a_threshold_that_overflows_the_cap_can_be_verified():
    report = nms_onnx.append(builders.yolov8(), method="blend", target="gpu", candidates=32, conf=0.001).verification
    assert report.inexact
    assert report.suppressed


def test_a_single_box_can_be_verified():
    assert nms_onnx.build(shape=(1, 1, 3)).verification.detections
