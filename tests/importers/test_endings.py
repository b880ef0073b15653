"""The trained demo detector with other first or last nodes must give its own detections, or be refused."""

import numpy as np
import onnx
import pytest

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.importers.raw import inner_size
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor, declare_value
from tests import builders
from tests.passes.networks import spoil_first_layer
from tests.support import DEMO

PHOTO = np.asarray(make_scene(3).image)
PIXELS = {"channels": "rgb", "mean": 0, "std": 255, "fit": "letterbox"}
TO_CORNERS = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


def open_rows(model):
    """An editor of the model without its metadata, and its first output."""
    editor = Editor(model)
    editor.metadata.clear()
    return editor, editor.detach(editor.outputs[0].name)


def finish(editor, *outputs):
    editor.set_outputs([editor.g.named(tensor, f"result{number}").name for number, tensor in enumerate(outputs)])
    return editor.finish()


def demo_parts():
    """An editor of the demo detector, its corners [1,N,4] and its scores [1,C,N]."""
    editor, rows = open_rows(onnx.load(DEMO))
    return editor, rows.slice(0, 4, 1).transpose(0, 2, 1) @ TO_CORNERS, rows.slice(4, 100, 1)


def with_nms(editor, corners, scores):
    kept = editor.g.op("NonMaxSuppression", corners, scores, [50], [0.45], [0.25])
    boxes = corners.apply("GatherND", kept.take([0, 2], 1))
    return finish(editor, boxes, scores.apply("GatherND", kept), kept.take(1, 1))


def assert_finds_the_demos_objects(result, photo=PHOTO, pixels=0.05):
    ours, theirs = Detector(result)(photo), Detector(nms_onnx.inspect(DEMO, pushdown=False))(PHOTO)
    ours, theirs = ours[ours.scores > 0.6], theirs[theirs.scores > 0.6]
    assert sorted(ours.classes) == sorted(theirs.classes) != []
    scale = np.tile(np.divide(photo.shape[1::-1], PHOTO.shape[1::-1]), 2)
    assert np.abs(ours.boxes[:, None] / scale - theirs.boxes).max(axis=2).min(axis=1).max() < pixels


@pytest.mark.parametrize("has_nms", [True, False])
def test_boxes_in_the_pixels_of_an_inner_resize(has_nms):
    editor, corners, scores = demo_parts()
    name = editor.inputs[0].name
    editor.inputs[0] = declare_value("any size", FLOAT, [1, 3, "height", "width"])
    editor.g.named(editor.tensor("any size").apply("Resize", None, None, [1, 3, 320, 320], mode="linear"), name)
    model = with_nms(editor, corners, scores) if has_nms else finish(editor, corners, scores)
    result = nms_onnx.append(model, input="image", channels="rgb", mean=0, std=255, pushdown=False)
    assert (result.head.preprocessing.fit, result.record.input.size) == ("stretch", (320, 320))
    assert_finds_the_demos_objects(result, PHOTO.repeat(2, axis=1), pixels=2)


def test_a_wrong_removal_of_the_inner_resize_is_caught(monkeypatch):
    editor = Editor(builders.yolov8(size=(64, 64)))
    editor.inputs[0] = declare_value("any size", FLOAT, [1, 3, 96, 96])
    editor.g.named(editor.tensor("any size").apply("Resize", None, None, [1, 3, 64, 64]), "images")
    right = inner_size.declare_input

    def darken(editor, network):
        right(editor, network)
        spoil_first_layer(editor)

    monkeypatch.setattr(inner_size, "declare_input", darken)
    with pytest.raises(nms_onnx.VerificationError, match="the rewritten network's output"):
        nms_onnx.inspect(editor.finish())


def test_a_scale_factor_is_computed_in_the_graph():
    editor, corners, scores = demo_parts()
    editor.inputs.append(declare_value("scale_factor", FLOAT, [1, 2]))
    model = finish(editor, corners / editor.tensor("scale_factor").take([1, 0, 1, 0], 1), scores)
    result = nms_onnx.append(model, pushdown=False, **PIXELS)
    assert len(result.inputs) == 1
    assert_finds_the_demos_objects(result)


def test_rows_of_the_best_class_name_no_family():
    editor, rows = open_rows(builders.yolox(decoded=True))
    classes = rows.slice(5, 8, 2)
    best = [classes.max(2) * rows.slice(4, 5, 2), classes.apply("ArgMax", axis=2).cast(FLOAT)]
    model = finish(editor, editor.g.concat([rows.slice(0, 4, 2) @ TO_CORNERS, *best], 2))
    assert nms_onnx.inspect(model, pushdown=False).head.preprocessing is None
    with pytest.raises(InputError, match="cannot tell how"):
        nms_onnx.inspect(model, input="image")


def test_corners_by_a_product_keep_their_family():
    editor, rows = open_rows(builders.yolov5())
    scores = (rows.slice(5, 8, 2) * rows.slice(4, 5, 2)).transpose(0, 2, 1)
    model = with_nms(editor, rows.slice(0, 4, 2) @ TO_CORNERS, scores)
    for options in ({}, {"mean": 0, "std": 255}):
        steps = nms_onnx.inspect(model, input="image", pushdown=False, **options).head.preprocessing
        assert str(steps) == "RGB, (pixel - 0) / 255, letterbox, pad 114"
