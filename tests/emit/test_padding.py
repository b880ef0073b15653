"""Boxes that lie in the padding are no detections, and boxes that the frame's edge cuts are."""

from functools import cache

import numpy as np
import pytest
from onnx import numpy_helper, parser

import nms_onnx
from tests.patches import PREPROCESSING

# The network is 96x64, so this photo lies between rows 16 and 48. Boxes are cx, cy, w, h and radians, best first.
PHOTO = np.zeros((32, 96, 3), np.uint8)
OUTSIDE = [[20, 6, 10, 10, 0], [50, 57, 20, 20, 0], [102, 30, 10, 10, 0], [70, 7, 20, 20, 0]]
INSIDE = [[30, 12, 20, 20, 0], [96, 48, 10, 10, 0], [60, 16.5, 1, 1, 0], [48, 32, 200, 200, 0]]
# The first passes the corner at a distance, though its bounds reach in. The others point into the photo.
TURNED_OUTSIDE, TURNED_INSIDE = [[-6, 10, 60, 4, -0.8]], [[-6, 10, 60, 4, 0.8], [80, 10, 40, 4, 1.57]]
SCORES = np.linspace(0.9, 0.5, 11, dtype=np.float32)


def boxes_of(rotated):
    outside, inside = OUTSIDE + TURNED_OUTSIDE * rotated, INSIDE + TURNED_INSIDE * rotated
    return np.float32(outside + inside), len(outside)


@cache
def detector(rotated):
    """It returns the same boxes for any picture."""
    boxes, _ = boxes_of(rotated)
    rows = np.hstack([boxes[:, :4], SCORES[: len(boxes), None], boxes[:, 4 : 4 + rotated]])
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        fixed (float[1,3,64,96] images) => (float[1,{len(rows)},{5 + rotated}] rows) <float zero = {{0}}>
        {{
            mean = ReduceMean<keepdims = 0>(images)
            nothing = Mul(mean, zero)
            rows = Add(table, nothing)
        }}
    """)
    model.graph.initializer.append(numpy_helper.from_array(rows[None], "table"))
    head = {"outputs": [{"fields": ["box", "classes", *["angle"] * rotated]}], "boxes": {"coding": "centre"}}
    return model, head | {"scores": {"classes": 1}, "preprocessing": PREPROCESSING}


def appended(rotated, **options):
    model, head = detector(rotated)
    return nms_onnx.append(model, head=head, trim_padding=False, **options).model


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "packed"},
        {"input": "image", "frame": "96x64"},
        {"input": "image"},
        {"input": "image", "target": "gpu"},
        {"input": "image", "target": "npu", "frame": "96x32"},
        {"input": "image", "tile": "96x32"},
    ],
    ids=str,
)
def test_only_boxes_that_reach_into_the_photo_are_returned(options, rotated):
    boxes, first = boxes_of(rotated)
    found = nms_onnx.Detector(appended(rotated, **options), threads=1)(PHOTO)
    assert found.scores.tolist() == SCORES[first : len(boxes)].tolist()
    np.testing.assert_allclose(found.boxes[0], [30, -4, 20, 20, 0] if rotated else [20, 0, 40, 6], atol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_box_in_the_padding_takes_no_row_and_suppresses_nothing(target):
    """The first box overlaps the best one inside by an IoU of 0.09."""
    model = appended(False, input="image", target=target, max_det=2, iou=0.05, verify=False)
    assert nms_onnx.Detector(model, threads=1)(PHOTO).scores.tolist() == SCORES[4:6].tolist()


def test_verification_sees_a_box_from_the_padding():
    model = appended(False, input="image", verify=False)
    ramp = next(node for node in model.graph.node if node.name == "nms/decode/Clip")
    ramp.input[2] = ramp.input[1]
    with pytest.raises(nms_onnx.VerificationError, match="is a candidate in the graph"):
        nms_onnx.verify(detector(False)[0], model)
