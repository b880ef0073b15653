"""`--masks`. Each `append` compares det_masks with the reference; these check what that means to a user."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx.reference.masks import finish_mask
from nms_onnx.reference.preprocess import place
from nms_onnx.runtime.media.synthetic import generate_pictures
from tests import builders
from tests.support import runner

(PHOTO,) = generate_pictures(1, (301, 177))


def test_the_reference_samples_the_box_evenly():
    ramp = np.tile(np.float32([-3, -1, 1, 3]), (1, 2, 1))  # the logit at x is (x - 20) / 5
    mask = finish_mask(np.float32([10, 0, 30, 20]), np.ones(1), ramp, place((40, 20), (16, 8), "letterbox"), 2)
    assert mask.tolist() == [[69, 186], [69, 186]]  # the sigmoids of -1 and 1


@pytest.mark.parametrize(
    ("network", "options"),
    [
        ({}, {}),
        ({"opset": 11}, {"input": "image", "layout": "packed"}),
        ({"batch": None, "size": None}, {"input": "image", "size": 96}),
        ({}, {"input": "image", "frame": "250x150", "target": "npu", "candidates": 128}),
    ],
    ids=str,
)
def test_stretched_masks_match_those_from_prototypes(network, options):
    network = builders.yolov8(task="segment", **network)
    finished, plain = (
        nms_onnx.Detector(nms_onnx.append(network, max_det=12, masks=side, verify=bool(side), **options).model)(PHOTO)
        for side in (128, None)
    )
    np.testing.assert_array_equal(finished.boxes, plain.boxes)
    ours, theirs = finished[1:].masks.full(), plain[1:].masks.full()
    assert (ours & theirs).sum() > 0.97 * (ours | theirs).sum() > 0


def test_a_frame_with_nothing_gives_only_zeros():
    result = nms_onnx.append(builders.yolov8(task="segment", class_bias=-12), input="image", masks=16, max_det=5)
    assert result.outputs["det_masks"] == "uint8 [1,5,16,16]"
    assert not runner(result.model)(image=PHOTO[None])["det_masks"].any()


def test_verification_sees_a_wrong_mask():
    network = builders.yolov8(task="segment")
    model = nms_onnx.append(network, masks=16, verify=False).model
    (sigmoid,) = (node for node in model.graph.node if node.name == "nms/masks/Sigmoid")
    sigmoid.op_type = "Sin"
    with pytest.raises(nms_onnx.VerificationError, match="det_masks"):
        nms_onnx.verify(network, model)
