"""Each preset's anchors and formula, against the numbers in its family's own configuration."""

import numpy as np
import pytest

from nms_onnx.reference.decode import decode, sigmoid
from tests import builders
from tests.importers.raw.support import found
from tests.support import runner

V3 = "10,13 16,30 33,23 30,61 62,45 59,119 116,90 156,198 373,326"
V4 = "12,16 19,36 40,28 36,75 76,55 72,146 142,110 192,243 459,401"
TINY = "10,14 23,27 37,58 81,82 135,169 344,319"
EARLY_TINY = "23,27 37,58 81,82 81,82 135,169 344,319"
P6 = "19,27 44,40 38,94 96,68 86,152 180,137 140,301 303,264 238,542 436,615 739,380 925,792"


@pytest.mark.parametrize(
    ("preset", "anchors", "strides", "scale_xy"),
    [
        ("yolov3-raw", V3, (8, 16, 32), (1, 1, 1)),
        ("yolov3-tiny-raw", TINY, (16, 32), (1, 1)),
        ("yolov3-tiny-early-raw", EARLY_TINY, (16, 32), (1, 1)),
        ("yolov4-raw", V4, (8, 16, 32), (1.2, 1.1, 1.05)),
        ("yolov4-tiny-raw", EARLY_TINY, (16, 32), (1.05, 1.05)),
        ("yolov5-tiny-raw", TINY, (16, 32), None),
        ("yolov5-p6-raw", P6, (8, 16, 32, 64), None),
        ("yolov7-raw", V4, (8, 16, 32), None),
    ],
)
def test_boxes_from_anchors(preset, anchors, strides, scale_xy):
    net = builders.Net(size=(128, 64), strides=strides)
    model = net.model([net.conv(level, builders.FEATURES, 3 * 7) for level in net.levels])
    outputs = runner(model)(images=np.random.default_rng(0).random((1, 3, 64, 128), np.float32))
    sizes = np.array([pair.split(",") for pair in anchors.split()], float).reshape(-1, 3, 1, 1, 2)
    expected = []
    for level, maps in enumerate(outputs.values()):
        values = maps.reshape(3, 7, *maps.shape[2:]).transpose(0, 2, 3, 1)
        reach = scale_xy[level] if scale_xy else 2
        cells = np.stack(np.indices(maps.shape[2:])[::-1], -1)
        centres = (sigmoid(values[..., :2]) * reach - (reach - 1) / 2 + cells) * strides[level]
        half = sizes[level] / 2 * (np.exp(values[..., 2:4]) if scale_xy else (2 * sigmoid(values[..., 2:4])) ** 2)
        expected.append(np.concatenate([centres - half, centres + half], -1).reshape(-1, 4))
    np.testing.assert_allclose(decode(found(model, preset), outputs, (128, 64)).boxes, np.vstack(expected), atol=0.01)


@pytest.mark.parametrize(
    ("preset", "points", "side", "count"), [("blazepose", 4, 224, 2254), ("blazepalm", 7, 256, 2944)]
)
def test_mediapipes_three_levels(preset, points, side, count):
    model = builders.blazeface(points=points, per_cell=(2, 2, 6), size=(side, side), strides=(8, 16, 32))
    head = found(model, None)
    outputs = runner(model)(images=np.zeros((1, 3, side, side), np.float32))
    assert (head.name, head.grid.strides, head.preprocessing.mean) == (preset, (8, 16, 32), (127.5,))
    assert len(decode(head, outputs, (side, side)).boxes) == count
