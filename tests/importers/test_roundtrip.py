"""`append` on our own files gives what a fresh append gives, with no original at hand."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.cli.demo.run import find_demo_model
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir import topology
from nms_onnx.ir.topology import metadata_of
from tests import builders
from tests.support import cli

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
PHOTO = np.asarray(make_scene(3).image)[:200]


def assert_same(changed, fresh, photo=PHOTO):
    assert (changed.settings, changed.record.names) == (fresh.settings, fresh.record.names)
    assert (changed.inputs, changed.outputs) == (fresh.inputs, fresh.outputs)
    ours, theirs = (Detector(result, threads=1)(photo) for result in (changed, fresh))
    assert ours.classes.tolist() == theirs.classes.tolist() != []
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.01)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-4)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"iou": 0.6, "classes": "star,heart"}, {"conf": 0.05, "layout": "packed", "names": list("abcdef")}),
        ({"input": "image", "layout": "packed"}, {"multi_label": True, "max_det": 3, "layout": "flat"}),
        ({"input": "image"}, {"target": "gpu", "method": "matrix"}),
        ({"input": "image", "frame": "320x200"}, {"frame": "200x320", "agnostic": True}),
        ({"input": "image", "tile": 160}, {"conf": 0.5}),
        ({"input": "image", "fixed_camera": True}, {"refresh": 5}),
        ({"target": "npu", "conf": 0.5}, {"target": "cpu", "batch": 2}),
    ],
)
def test_a_change_equals_a_fresh_append(first, then, always_push):
    written = nms_onnx.append(find_demo_model(), verify=False, **first)
    fresh = first | then | ({"classes": "3,4"} if "classes" in first else {})
    assert_same(nms_onnx.append(written, **then), nms_onnx.append(find_demo_model(), verify=False, **fresh))


def test_changes_chain_without_growing_the_file(always_push):
    result = first = nms_onnx.append(builders.yolov8(task="pose"), verify=False, classes=[0])
    assert first.pushdown.convolutions
    for conf in (0.5, 0.1):
        result = nms_onnx.append(result, conf=conf, classes="all", verify=False)
    assert_same(result, nms_onnx.append(builders.yolov8(task="pose"), conf=0.1, verify=False))
    assert result.model.ByteSize() < 1.05 * first.model.ByteSize()


def test_inspect_shows_the_stored_settings(capsys, tmp_path):
    path = nms_onnx.append(builders.yolov8(), tmp_path / "a.onnx", conf=0.37, max_det=12, verify=False).path
    assert nms_onnx.inspect(path).settings.conf == 0.37
    shown = cli(capsys, "inspect", path).out
    assert "0.37" in shown and "at most 12" in shown


def test_a_model_from_build_keeps_its_shape():
    changed = nms_onnx.append(nms_onnx.build(shape="1,50,3", iou=0.3, verify=False), max_det=5)
    assert (changed.settings.iou, changed.outputs["det_scores"]) == (0.3, "float32 [1,5]")
    assert changed.inputs["scores"] == "float32 [1,50,3]"


def test_a_file_that_another_tool_changed_is_refused(always_push):
    model = nms_onnx.append(builders.yolov8(), verify=False).model
    conf = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("conf_threshold"))
    conf.CopyFrom(numpy_helper.from_array(np.float32([0.9]), conf.name))
    with pytest.raises(InputError, match="changed after nms-onnx wrote it"):
        nms_onnx.append(model, iou=0.5)
    onnx.helper.set_model_props(model, metadata_of(model) | {"nms_onnx_source": '{"spare": 1}'})
    with pytest.raises(InputError, match="is damaged"):
        nms_onnx.append(model, iou=0.5)


@pytest.mark.parametrize("verify", [True, False])
def test_a_file_whose_tensors_another_tool_renamed_is_not_called_invalid(verify, always_push):
    model = nms_onnx.append(builders.yolov8(), verify=False).model
    inner = [name for name in topology.producers(model.graph.node) if name.startswith("host")]
    topology.rename(model.graph, {name: str(number) for number, name in enumerate(inner)})
    with pytest.raises(InputError, match="changed after nms-onnx wrote it, as by onnxslim"):
        nms_onnx.append(model, iou=0.5, verify=verify)


@pytest.mark.parametrize("off", ["off", False])
@pytest.mark.parametrize("option", [{"tile": 48}, {"frame": "320x200"}, {"masks": 8}], ids=str)
def test_an_option_can_be_taken_back(option, off):
    model, usual = builders.yolov8(task="segment" if "masks" in option else "detect"), {"input": "image", "max_det": 9}
    written = nms_onnx.inspect(model, pushdown=False, **usual, **option)
    changed = nms_onnx.inspect(written.model, max_det=9, **dict.fromkeys(option, off))
    assert_same(changed, nms_onnx.inspect(model, pushdown=False, **usual))


@pytest.mark.parametrize("file", ["appended.onnx", "pushed.onnx", "dense.onnx"])
@pytest.mark.parametrize("options", [{"conf": 0.05, "iou": 0.7}, {"classes": [1], "class_conf": {1: 0.06}}])
def test_format_1_files_take_new_thresholds(file, options):
    changed = nms_onnx.append(FORMAT_1 / file, **options)
    stored = nms_onnx.inspect(FORMAT_1 / file)
    fresh = nms_onnx.append(
        FORMAT_1 / "original.onnx", head=stored.head, names=stored.record.names, settings=stored.settings, **options
    )
    assert_same(changed, fresh, FORMAT_1 / "photo.png")


def test_a_pushed_format_1_file_refuses_other_changes():
    with pytest.raises(InputError, match="too little of the network"):
        nms_onnx.append(FORMAT_1 / "pushed.onnx", layout="packed")


def test_a_static_int8_file_keeps_no_second_copy_of_its_weights(zoo):
    original, photo = zoo / "models" / "yolov8n_qdq_320.onnx", zoo / "coco" / "images" / "000000000785.jpg"
    written = nms_onnx.append(original, verify=False)
    assert len(metadata_of(written.model)["nms_onnx_source"]) < 0.03 * original.stat().st_size
    assert_same(nms_onnx.append(written, conf=0.25, verify=False), written, photo)
