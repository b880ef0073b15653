"""`--trim-padding`: when it is chosen, and that the network then sees only the frame and a little padding."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.verification.tapping import with_taps
from tests import builders
from tests.support import runner

SQUARE, FREE = {"size": (128, 128)}, {"size": None, "batch": None}
IMAGE = {"input": "image"}


@pytest.mark.parametrize(
    ("network", "options", "trimmed", "size"),
    [
        (SQUARE, IMAGE, True, (128, 128)),
        (SQUARE, IMAGE | {"size": 100}, True, (128, 128)),
        (SQUARE, IMAGE | {"frame": "400x150", "target": "npu"}, True, (128, 64)),
        (SQUARE, IMAGE | {"target": "gpu"}, False, (128, 128)),
        (SQUARE, IMAGE | {"fit": "stretch"}, False, (128, 128)),
        (SQUARE, {}, False, (128, 128)),
        (SQUARE, {"trim_padding": True}, True, (128, 128)),
        (FREE, {}, True, (640, 640)),
        (FREE, {"batch": 2}, False, (640, 640)),
        (FREE, IMAGE | {"trim_padding": False}, False, (640, 640)),
    ],
    ids=str,
)
def test_what_is_chosen(network, options, trimmed, size):
    record = nms_onnx.append(builders.yolov8(**network), verify=False, **options).record
    assert (record.settings.trim_padding, record.input.size) == (trimmed, size)
    assert record.input.stride == (32 if trimmed and "frame" not in options else None)


def test_the_network_runs_at_each_frames_shape():
    run = runner(with_taps(nms_onnx.append(builders.yolov8(**SQUARE), **IMAGE, verify=False).model, ["images"]))
    for frame, expected in [
        ((90, 160), (96, 128)),
        ((160, 40), (128, 32)),
        ((7, 7), (128, 128)),
        ((1, 900), (32, 128)),
    ]:
        assert run(image=np.zeros((1, *frame, 3), np.uint8))["images"].shape[2:] == expected


@pytest.mark.parametrize("task", ["pose", "segment", "obb"])
def test_every_way_of_trimming_gives_what_a_network_of_that_size_does(task):
    network, (photo,) = builders.yolov8(task=task, **SQUARE), generate_pictures(1, (300, 131))
    ways = [{"size": "128x64"}, {"trim_padding": True}, IMAGE, IMAGE | {"frame": "300x131"}]
    expected, *others = (
        nms_onnx.Detector(nms_onnx.append(network, max_det=5, verify=False, **options), threads=1)(photo)
        for options in ways
    )
    assert len(expected)
    for found in others:
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.02)
        if task == "pose":
            np.testing.assert_allclose(found.keypoints, expected.keypoints, atol=0.02)
        if task == "segment":
            assert (found.masks.full() != expected.masks.full()).sum() < 0.01 * expected.masks.full().sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fit": "stretch"}, "needs photos that are padded"), ({"target": "npu"}, "needs the camera's size")],
)
def test_refusals(options, message):
    with pytest.raises(nms_onnx.InputError, match=message):
        nms_onnx.append(builders.yolov8(), trim_padding=True, **options)


@pytest.mark.parametrize(
    ("name", "stride"),
    [("found/yolox_nano_legacy", None), ("models/yolov10n_int8dyn_e2e", None), ("found/yolo26n_e2e", 64)],
)
def test_models_that_lose_accuracy_are_trimmed_less(zoo, name, stride):
    assert nms_onnx.append(zoo / f"{name}.onnx", **IMAGE, verify=False).record.input.stride == stride
