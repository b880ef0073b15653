"""Each preset's formula, on values worked out by hand. The graph is checked against the reference elsewhere."""

import numpy as np
import pytest
from msgspec.structs import replace

from nms_onnx.importers.families import read_forms
from nms_onnx.reference.decode import decode

LN2, LN3 = np.log(2), np.log(3)  # sigmoid(LN3) is 0.75
ONE_HOT = [np.where(np.arange(8) == side, 50, 0) for side in (1, 2, 3, 4)]


def decode_row(preset, row, values, boxes, strides=(16,), anchors=None, keypoints=None, changes=None):
    """Decode row `row` of `boxes` on a 64x32 input. `values` has that row's values for each output."""
    head = read_forms({"base": preset, **(changes or {})})[0].head
    grid = replace(head.grid, strides=strides, anchors=anchors or ())
    outputs = tuple(
        replace(each, names=(str(i),), layout="rows", shared_classes=False) for i, each in enumerate(head.outputs)
    )
    counts = {"scores": replace(head.scores, classes=1), "keypoints": replace(head.keypoints, count=keypoints)}
    arrays = {str(i): np.zeros((1, boxes, len(each)), np.float32) for i, each in enumerate(values)}
    for array, each in zip(arrays.values(), values, strict=True):
        array[0, row] = each
    found = decode(replace(head, outputs=outputs, grid=grid, **counts), arrays, (64, 32))
    extras = [] if found.extras is None else found.extras[row].ravel()
    return [*found.boxes[row], *found.scores[row], *extras]


# Row 6 of a 4x2 grid is the cell x=2, y=1. With two boxes for each cell, rows 12 and 13 are.
CASES = {
    "yolov8": ((6, [[20, 10, 8, 4, 0.9]], 8), {}, [16, 8, 24, 12, 0.9]),
    "yolov5": ((6, [[20, 10, 8, 4, 0.5, 0.8]], 8), {}, [16, 8, 24, 12, 0.4]),
    "yolov5-raw": (
        (14, [[LN3, 0, 0, LN3, 0, LN3]], 16),
        {"anchors": (((1, 1), (10, 4)),)},
        [43, 19.5, 53, 28.5, 0.375],
    ),
    "yolov8-raw": (
        (6, [[*np.concatenate([np.pad(side, (0, 8)) for side in ONE_HOT]), LN3]], 8),
        {},
        [24, -8, 88, 88, 0.75],
    ),
    "yolox": ((6, [[0.5, 0.25, LN2, 0, 0.5, 0.8]], 8), {}, [24, 12, 56, 28, 0.4]),
    "nanodet": ((6, [[0.7], np.concatenate(ONE_HOT)], 8), {}, [24, -8, 88, 88, 0.7]),
    "picodet": ((6, [[0.7], np.concatenate(ONE_HOT)], 8), {}, [24, -8, 88, 88, 0.7]),
    "fastestdet": ((6, [[0.5**5, LN3 / 2, 0, 0, LN3, 0.5**5]], 8), {}, [24, 4, 56, 28, 0.5**5]),
    "ultraface": ((6, [[0.3, 0.7], [0.25, 0.25, 0.5, 1]], 8), {}, [16, 8, 32, 32, 0.7]),
    "ultraface-priors": (
        (13, [[0.3, 0.7], [1, -1, 5 * LN2, 0]], 16),
        {"anchors": (((1, 1), (40, 40)),)},  # the prior's height is clipped to 32
        [4, 4.8, 84, 36.8, 0.7],
    ),
    "retinaface": (
        (13, [[1, -1, 5 * LN2, 0], [0.3, 0.7], [2, 1]], 16),
        {"anchors": (((1, 1), (40, 40)),), "keypoints": 1},
        [4, 0, 84, 40, 0.7, 48, 28],
    ),
    "blazeface": ((13, [[2, -2, 10, 6, 1, 3], [LN3]], 16), {"keypoints": 1}, [37, 19, 47, 25, 0.75, 41, 27]),
    "yunet": ((6, [[0.9], [0.4], [0.5, 0.25, LN2, 0], [1, -1]], 8), {"keypoints": 1}, [24, 12, 56, 28, 0.6, 48, 0]),
    "scrfd": ((13, [[0.7], [1, 0.5, 2, 1], [1, -1]], 16), {"keypoints": 1}, [16, 8, 64, 32, 0.7, 48, 0]),
    "yolov4-raw": (  # the centre reaches 1.2 cells
        (14, [[LN3, 0, 0, LN2, 0, LN3]], 16),
        {"anchors": (((1, 1), (10, 4)),)},
        [39.8, 20, 49.8, 28, 0.375],
    ),
    "yolov3-raw": ((14, [[LN3, 0, 0, LN2, 0, LN3]], 16), {"anchors": (((1, 1), (10, 4)),)}, [39, 20, 49, 28, 0.375]),
    "fastestv2": (
        (13, [[0.75, 0.5, 0.5, 0.75, 0.5, 0.8]], 16),
        {"anchors": (((1, 1), (10, 4)),)},
        [43, 19.5, 53, 28.5, 0.4],
    ),
    "nanodet-plus": ((6, [[0.7, *np.concatenate(ONE_HOT)]], 8), {}, [16, -16, 80, 80, 0.7]),
    "yolo26-raw": ((6, [[1, 2, 3, 4, LN3]], 8), {}, [24, -8, 88, 88, 0.75]),
    "centerface": (  # y comes first, and a landmark is a share of the box
        (6, [[0.7], [LN2, 0], [0.25, -0.5], [0.25, 0.5]], 8),
        {"keypoints": 1},
        [24, 12, 40, 44, 0.7, 32, 20],
    ),
    "yolov5-face-raw": (
        (14, [[LN3, 0, 0, LN3, 0, 1, -1, LN3]], 16),
        {"anchors": (((1, 1), (10, 4)),), "keypoints": 1},
        [43, 19.5, 53, 28.5, 0.375, 42, 12],
    ),
    "yolov7-face-raw": (
        (14, [[LN3, 0, 0, LN3, 0, LN3, 1, -1, LN3]], 16),
        {"anchors": (((1, 1), (10, 4)),), "keypoints": 1},
        [43, 19.5, 53, 28.5, 0.375, 56, -24, 0.75],
    ),
    "yunet-priors": (  # an IoU above 1 counts as 1
        (13, [[1, -1, 5 * LN2, 0, 2, 1], [0.36, 0.64], [1.3]], 16),
        {"anchors": (((1, 1), (40, 40)),), "keypoints": 1},
        [4, 0, 84, 40, 0.8, 48, 28],
    ),
    "faceboxes": (  # the second anchor lies at a quarter of its cell's top edge
        (13, [[1, -1, 5 * LN2, 0], [0.3, 0.7]], 16),
        {"anchors": (((1, 1), (40, 40)),), "changes": {"grid": {"shifts": [[0, 0], [-0.25, -0.5]]}}},
        [0, -8, 80, 32, 0.7],
    ),
    "damo-yolo": ((6, [[0.7], np.concatenate([np.pad(x, (0, 9)) for x in ONE_HOT])], 8), {}, [16, -16, 80, 80, 0.7]),
    "pair": ((6, [[1, 2, 3, 4], [0.7]], 8), {}, [1, 2, 3, 4, 0.7]),
}


@pytest.mark.parametrize("preset", CASES)
def test_formula(preset):
    arguments, options, expected = CASES[preset]
    assert decode_row(preset, *arguments, **options) == pytest.approx(expected, abs=1e-4)


def test_a_class_id_takes_the_score_and_boxes_are_clipped():
    changes = {"outputs": [{"fields": ["box", "objectness", "class_id"]}], "boxes": {"clip": True}}
    changes["scores"] = {"classes": 1, "background": "first"}
    assert decode_row("pair", 0, [[-5, 2, 70, 40, 0.7, 1]], 1, changes=changes) == pytest.approx([0, 2, 64, 32, 0.7])
    assert decode_row("pair", 0, [[1, 2, 3, 4, 0.7, 0]], 1, changes=changes) == [1, 2, 3, 4, 0]
