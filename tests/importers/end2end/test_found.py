"""Real files that return final detections, against their own rows on a photo."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.media.photos import read_photo
from tests.importers.end2end.comparing import assert_same_rows, detections, stacked
from tests.support import runner


def both(zoo, name, feeds=None, **options):
    result = nms_onnx.inspect(zoo / name, **options)
    photo = read_photo(zoo / "coco/images/000000000139.jpg")
    image = preprocess(photo, result.head.preprocessing, result.record.input)[0]
    return result, detections(result, image), runner(zoo / name)(**{result.record.input.name: image, **(feeds or {})})


@pytest.mark.parametrize(
    ("name", "options"),
    [("found/yolo26n_e2e.onnx", {"multi_label": True}), ("peers/yolo11n_ultralytics_nms.onnx", {})],
)
def test_ultralytics(zoo, name, options):
    result, ours, theirs = both(zoo, name, **options)
    assert_same_rows(ours, theirs["output0"][0], conf=0.25, atol=0.01)
    assert result.pushdown.convolutions


def test_deim(zoo):
    _, ours, theirs = both(
        zoo, "found/deimv2_atto.onnx", {"orig_target_sizes": np.array([[320, 320]])}, multi_label=True
    )
    assert_same_rows(ours, stacked(theirs), conf=0.25, atol=0.01)


def test_tflite_ssd(zoo):
    _, ours, theirs = both(zoo, "found/ssd_mobilenet_with_nms.onnx")
    boxes, classes, scores, _ = (values[0] for values in theirs.values())
    np.testing.assert_allclose(ours[:3, :4], boxes[:3, [1, 0, 3, 2]] * 300, atol=3)
    np.testing.assert_allclose(ours[:3, 4:], np.column_stack([scores, classes])[:3], atol=0.02)


def test_yolox_starts_from_its_own_thresholds(zoo):
    result = nms_onnx.inspect(zoo / "found/yolox_with_nms.onnx")
    assert (result.record.settings.conf, result.record.settings.iou) == (0.1, 0.45)
    assert str(result.head.preprocessing) == "BGR, (pixel - 0) / 1, top-left, pad 114"


def test_mmdeploys_cap(zoo):
    result = nms_onnx.inspect(zoo / "found/rtmdet_nano_person.onnx", pushdown=False)
    assert (result.settings.conf, result.settings.iou, result.settings.max_det) == (0.05, 0.6, 100)
    assert str(result.head.preprocessing).startswith("BGR, (pixel - 103.53,116.28,123.675) / 57.375")


def test_boxes_in_the_pixels_of_an_inner_resize_reach_the_photos(zoo):
    pixels = {"channels": "bgr", "mean": 0, "std": 1}
    result = nms_onnx.inspect(zoo / "found/yolov9_resizes_itself.onnx", input="image", pushdown=False, **pixels)
    found = nms_onnx.Detector(result)(zoo / "coco/images/000000000785.jpg")
    np.testing.assert_allclose(found.boxes[found.classes == 0][0], [280, 45, 499, 391], atol=20)  # the skier's label
