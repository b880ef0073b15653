"""The files and pictures that the zoo derives from its models, with the values that its README gives for them."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import nms_onnx


@pytest.fixture(scope="module")
def cases(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, zoo / "make_cases.py", folder], check=True)
    return folder


def detect(model, photo, **options):
    return nms_onnx.Detector(nms_onnx.inspect(model, input="image", **options))(photo)


@pytest.mark.parametrize("name", ["plugin_with_lists", "corners_by_matmul", "scale_factor_without_nms"])
def test_other_endings_give_yolov5ns_detections(zoo, cases, name):
    found = detect(cases / f"{name}.onnx", zoo / "coco/images/000000000785.jpg", pushdown=False)
    assert found.classes.tolist() == [0, 30]  # a person and one pair of skis
    np.testing.assert_allclose(found.boxes[0], [284, 44, 488, 381], atol=1)


def test_an_ending_that_families_share_is_refused(cases):
    with pytest.raises(nms_onnx.InputError, match="does not show which family"):
        nms_onnx.inspect(cases / "best_class_imagenet.onnx", input="image")


def test_tiles_count_each_object_once(zoo, cases):
    skiers = detect(zoo / "models/yolox_nano_416.onnx", cases / "skiers.png", tile=416)
    assert Counter(skiers.classes.tolist())[0] == 105
    buses = Counter(detect(zoo / "models/yolo11n_fp32_640.onnx", cases / "buses.png", tile=640).labels)
    assert (buses["bus"], buses["truck"], buses["car"]) == (3, 0, 0)
