"""Models that need no NMS: those that end in TopK, and DETR's family."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.importers.end2end.rules import Harness, repeats_boxes
from nms_onnx.reference import iou
from nms_onnx.reference.decode import sigmoid, softmax
from tests import builders
from tests.importers.end2end import endings
from tests.importers.end2end.comparing import IMAGE, assert_same_rows, detections, stacked
from tests.importers.end2end.endings import CLASSES, SIZE, Queries
from tests.support import runner, saved


@pytest.mark.parametrize("task", ["detect", "pose", "segment", "obb"])
def test_rows_equal_the_originals(task):
    model = endings.end_to_end(task)
    result = nms_onnx.append(model, multi_label=True)
    ours = detections(result)
    if task == "obb":
        ours = ours[:, [0, 1, 2, 3, 5, 6, 4]]
    assert_same_rows(ours, runner(model)(images=IMAGE)["rows"][0], conf=0.25)
    assert (result.head.task.name, result.record.settings.method, result.record.settings.max_det) == (task, "none", 40)


def test_scores_that_quantisation_rounded_away_come_back():
    rounded, plain = (nms_onnx.inspect(endings.end_to_end(step=step)) for step in (2.5, None))
    assert_same_rows(detections(rounded), detections(plain))


def test_iou_adds_suppression():
    plain, suppressed = (
        detections(nms_onnx.inspect(endings.end_to_end(), **options)) for options in ({}, {"iou": 0.3})
    )

    def worst_overlap(rows):
        return max(iou(row[:4], rows[:n][rows[:n, 5] == row[5], :4]).max(initial=0) for n, row in enumerate(rows))

    assert worst_overlap(suppressed) <= 0.3 < worst_overlap(plain)


def test_the_layers_under_the_topk_are_pushed_down_and_resized(always_push, tmp_path):
    original = saved(endings.end_to_end(), tmp_path / "original.onnx")
    result = nms_onnx.append(original, tmp_path / "finished.onnx", size="128x96")
    assert result.pushdown.convolutions
    assert result.inputs == {"images": "float32 [1,3,96,128]"}
    assert "runs only at 96x64" in " ".join(nms_onnx.verify(original, result.path).not_checked)


def test_stale_metadata_does_not_switch_nms_off():
    model = builders.yolov8()
    model.metadata_props.add(key="end2end", value="True")
    assert nms_onnx.inspect(model).record.settings.method == "greedy"


def test_a_shortlist_still_gets_nms():
    head = {"outputs": [{"fields": ["box", "classes"]}], "boxes": {"coding": "centre"}}
    for source in (head, None):
        assert nms_onnx.inspect(endings.shortlist(), head=source).record.settings.method == "greedy"


def test_cells_that_vote_for_one_box_need_nms():
    boxes = np.array([[10, 10, 50, 50], [10, 11, 50, 50], [11, 10, 50, 50]], np.float32)
    harness = Harness(None, boxes, range(1), 0, None)
    assert repeats_boxes(harness, np.array([[0.9], [0.8], [0.7]]))
    assert not repeats_boxes(harness, np.array([[0.9], [0.01], [0.01]]))


@pytest.mark.parametrize(("order", "scale_factor"), [("wh", False), ("hw", False), ("hw", True)])
def test_a_size_input_is_fed_in_its_own_order(order, scale_factor):
    model = endings.detr_with_rows(order, scale_factor)
    size = np.array([SIZE if order == "wh" else SIZE[::-1]], np.float32 if scale_factor else np.int64)
    feeds = {"size": size, "scale": np.ones((1, 2), np.float32)} if scale_factor else {"size": size}
    result = nms_onnx.append(model, multi_label=True)
    assert_same_rows(detections(result), stacked(runner(model)(images=IMAGE, **feeds)), conf=0.25)


@pytest.mark.parametrize("form", ["sigmoid", "softmax", "one table", "class ids"])
def test_queries(form):
    net = Queries([0, 0, 0, 0, 3] if form == "softmax" else [-3.5] * CLASSES, mask=form == "softmax")
    outputs = {"logits": net.logits, "boxes": net.boxes}
    feeds = {"pixel_mask": np.ones((1, 64, 64), np.int64)} if form == "softmax" else {}
    raw = runner(net.model(outputs))(images=IMAGE, **feeds)
    scores = softmax(raw["logits"][0])[:, :-1] if form == "softmax" else sigmoid(raw["logits"][0])
    middle, half = raw["boxes"][0, :, :2] * SIZE, raw["boxes"][0, :, 2:] * SIZE / 2
    expected = np.column_stack([middle - half, middle + half, scores.max(axis=1), scores.argmax(axis=1)])

    probabilities = net.logits.apply("Sigmoid")
    labels = probabilities.apply("ArgMax", axis=2, keepdims=0)
    returned = {
        "one table": [net.g.concat([net.boxes, probabilities], 2)],
        "class ids": [endings.joined(net.boxes, probabilities.max(2, keep=False), labels)],
    }
    result = nms_onnx.append(net.model(returned.get(form, [net.logits, net.boxes])), conf=0.05)
    assert_same_rows(detections(result), expected, conf=0.05)


def test_logits_that_could_be_either_are_refused_until_described():
    net = Queries([1] * CLASSES)
    model = net.model({"logits": net.logits, "boxes": net.boxes})
    with pytest.raises(InputError, match="sigmoid or a softmax"):
        nms_onnx.inspect(model)
    head = {
        "outputs": [{"fields": ["classes"], "names": ["logits"]}, {"fields": ["box"], "names": ["boxes"]}],
        "boxes": {"coding": "centre", "units": "fractions"},
        "scores": {"activation": "sigmoid"},
    }
    assert nms_onnx.append(model, head=head).record.settings.method == "none"
