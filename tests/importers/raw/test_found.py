"""Real files of the less common families, and real models given an odd column. These need the zoo."""

import json
import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import nms_onnx
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.ir.editor import Editor
from nms_onnx.reference import iou
from nms_onnx.reference.decode import decode
from tests.importers.raw.support import found
from tests.support import runner

PORTRAIT = "coco/images/000000001296.jpg"


def detector(model, head=None, **options):
    return nms_onnx.Detector(nms_onnx.inspect(model, head=head, **options).model, threads=1)


@pytest.mark.parametrize(
    ("name", "presets"),
    [
        ("yolov5lite_320", ["yolov5-raw", "yolov7-raw"]),
        ("fastestv2_352", ["fastestv2"]),
        ("nanodet_plus_320", ["nanodet-plus", "nanodet"]),
    ],
)
def test_the_right_preset_is_suggested_first(zoo, name, presets):
    with pytest.raises(UnknownHead) as refusal:
        found(zoo / "found" / f"{name}.onnx")
    assert [finding.head.name for finding in refusal.value.fitting] == presets


@pytest.mark.parametrize(
    ("name", "preset", "classes", "points"),
    [("yolov8n_nine_outputs", "yolov8-raw", 3, None), ("yolov5_corners_320", "yolov5", 2, 4)],
)
def test_recognised(zoo, name, preset, classes, points):
    head = found(zoo / "found" / f"{name}.onnx")
    assert (head.name, head.scores.classes, head.keypoints.count) == (preset, classes, points)


@pytest.mark.parametrize(("name", "head"), [("yolov5lite_320", "yolov5-raw"), ("fastestv2_352", "fastestv2")])
def test_most_confident_detections_match_a_label_closely(zoo, name, head):
    labels, detect = json.loads((zoo / "coco/instances.json").read_text()), detector(zoo / f"found/{name}.onnx", head)
    overlaps = []
    for photo in labels["images"][:24]:
        own = [each for each in labels["annotations"] if each["image_id"] == photo["id"]]
        truth = np.array([each["bbox"] for each in own], np.float32).reshape(-1, 4)
        truth[:, 2:] += truth[:, :2]
        result = detect(zoo / "coco/images" / photo["file_name"])
        for box, kind in zip(result.boxes[result.scores > 0.6], result.classes, strict=False):
            overlaps.append(iou(box, truth)[[each["category_id"] == kind for each in own]].max(initial=0))
    assert len(overlaps) > 15
    assert np.median(overlaps) > 0.78


@pytest.mark.parametrize("name", ["scrfd_2.5g", "centerface", "blazeface_full_192", "blazeface_back_256"])
def test_face_detectors_agree_on_the_eyes(zoo, name):
    result = detector(zoo / f"found/{name}.onnx", conf=0.5)(zoo / PORTRAIT)
    assert list(result.labels) == ["face"]
    assert iou(np.float32([138, 87, 297, 301]), result.boxes)[0] > (0.65 if "blaze" in name else 0.93)
    np.testing.assert_allclose(result.keypoints[0, :2], [[207, 174], [272, 173]], atol=6)


def test_the_palm_detector_finds_the_hand(zoo):
    result = detector(zoo / "found/palm_192.onnx", conf=0.5)(zoo / "found/hand.jpg")
    assert list(result.labels) == ["palm"]
    np.testing.assert_allclose(result.boxes[0], [333, 521, 612, 800], atol=15)


def test_ssd_offsets_equal_the_decoded_file_on_a_close_up(zoo):
    close_up = np.asarray(Image.open(zoo / PORTRAIT).crop((60, 30, 400, 330)))
    whole = detector(zoo / "models/ultraface_rfb320_decoded.onnx")(close_up)
    cut = detector(zoo / "models/ultraface_rfb320_priors.onnx", "ultraface-priors")(close_up)
    assert whole.boxes[0, 3] - whole.boxes[0, 1] > 150
    np.testing.assert_allclose(cut.boxes, whole.boxes, atol=0.05)


def test_an_untrained_class_column_does_not_halve_the_score(zoo):
    """YOLOv5n cut down to 'person', with that column near 0.5, as YOLOv7 leaves it."""
    model = onnx.load(zoo / "models/yolov5n_fp32_3heads.onnx")
    for tensor in model.graph.initializer:
        if tensor.dims[:1] == [255]:
            values = numpy_helper.to_array(tensor).reshape(3, 85, -1)[:, :6].copy()
            values[:, 5] = 0
            tensor.CopyFrom(numpy_helper.from_array(values.reshape(18, *tensor.dims[1:]), tensor.name))
    model.ClearField("metadata_props")
    result = detector(model, "yolov5-raw")(zoo / "coco/images/000000000785.jpg")
    assert result.scores[0] == pytest.approx(0.81, abs=0.02)


@pytest.mark.parametrize("name", ["yolo11n-pose_fp32_640", "yolov8n-seg_fp32_640"])
def test_a_real_model_cut_at_its_last_convolutions_decodes_as_the_whole(zoo, name):
    whole = onnx.load(zoo / f"models/{name}.onnx")
    editor = Editor(whole)
    last = [node.output[0] for node in editor.nodes if re.search(r"/cv[234]\.\d\.2/Conv$", node.name)]
    editor.set_outputs([*last, *editor.outputs[1:]])
    image = np.asarray(Image.open(zoo / PORTRAIT).resize((640, 640)), np.float32).transpose(2, 0, 1)[None] / 255
    expected, cut = (decode(found(each), runner(each)(images=image), (640, 640)) for each in (whole, editor.finish()))
    assert expected.scores.max() > 0.5
    for ours, theirs in zip(cut, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
