"""Options of `append`. Each call verifies its result against the reference; these also check what comes out."""

import ast

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import nms_onnx
from nms_onnx.ir import topology
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.media.synthetic import generate_pictures
from tests import builders
from tests.support import assert_proven, newest_opset, runner

pytestmark = pytest.mark.usefixtures("always_push")
IMAGES = np.random.default_rng(0).random((3, 3, 64, 96), np.float32)


@pytest.mark.parametrize("opset", range(11, newest_opset() + 1))
def test_every_opset(opset):
    network = builders.yolov8(task="obb" if opset % 2 else "pose", opset=opset, batch=None)
    result = nms_onnx.append(network, input="image", class_conf={1: 0.1})
    assert_proven(result)
    assert (topology.opset_of(result.model), result.model.ir_version) == (opset, network.ir_version)
    onnx.checker.check_model(result.model, full_check=True)
    onnx.checker.check_model(nms_onnx.append(network, target="gpu", candidates=64).model, full_check=True)


@pytest.mark.parametrize("task", ["detect", "pose", "segment", "obb"])
@pytest.mark.parametrize(
    "options",
    [
        {"multi_label": True, "max_det": 20},
        {"multi_label": True, "agnostic": True, "layout": "packed"},
        {"agnostic": True, "input": "image", "frame_format": "bgra"},
        {"classes": "1,2", "class_conf": "1=0.1", "runtime_thresholds": True},
        {"target": "gpu", "multi_label": True, "candidates": 256, "input": "image", "layout": "packed"},
    ],
    ids=str,
)
def test_options_with_each_task(task, options):
    assert_proven(nms_onnx.append(builders.yolov8(task=task, batch=None), **options), pushed="target" not in options)


def test_default_outputs():
    assert nms_onnx.append(builders.yolov8(task="pose", batch=None), max_det=10).outputs == {
        "num_dets": "int32 [batch,1]",
        "det_boxes": "float32 [batch,10,4]",
        "det_scores": "float32 [batch,10]",
        "det_classes": "int32 [batch,10]",
        "det_keypoints": "float32 [batch,10,4,3]",
    }


def test_an_image_gives_the_same_anywhere_in_a_batch():
    run = runner(nms_onnx.append(builders.yolov5(batch=None)).model)
    together = run(images=IMAGES)
    assert together["num_dets"].all()
    for number, image in enumerate(IMAGES):
        for name, values in run(images=image[None]).items():
            np.testing.assert_allclose(together[name][number], values[0], atol=1e-3, err_msg=name)


@pytest.mark.parametrize("layout", ["tensors", "packed", "flat"])
def test_an_empty_frame_gives_only_zeros(layout):
    outputs = runner(nms_onnx.append(builders.yolov8(batch=None, class_bias=-12), layout=layout).model)(images=IMAGES)
    assert not any(values.any() for values in outputs.values())
    assert layout != "flat" or outputs["detections"].shape == (0, 7)


def test_layouts_hold_the_same_detections():
    tensors, packed, flat = (
        runner(nms_onnx.append(builders.yolov8(batch=None), layout=layout).model)(images=IMAGES)
        for layout in ("tensors", "packed", "flat")
    )
    rows = np.dstack([tensors["det_boxes"], tensors["det_scores"], tensors["det_classes"]])
    np.testing.assert_array_equal(packed["detections"], rows)
    expected = [[image, *row] for image, count in enumerate(tensors["num_dets"][:, 0]) for row in rows[image, :count]]
    assert flat["detections"].tolist() == expected != []


def test_packed_carries_what_ultralytics_reads():
    names = ["it's", 'a "b"', "c\n"]
    stored = topology.metadata_of(nms_onnx.append(builders.yolov8(task="pose"), layout="packed", names=names).model)
    assert [stored[key] for key in ("end2end", "task", "imgsz", "kpt_shape")] == ["True", "pose", "[64, 96]", "[4, 3]"]
    assert list(ast.literal_eval(stored["names"]).values()) == names


def test_the_host_is_left_alone_and_its_metadata_stays():
    network = builders.yolov8(names=["a", "b", "c"])
    before = network.SerializeToString()
    result = nms_onnx.append(network)
    assert network.SerializeToString() == before
    assert topology.metadata_of(network).items() < topology.metadata_of(result.model).items()
    assert result.record.names == ("a", "b", "c")


def test_no_pushdown_keeps_every_node():
    network = builders.yolov8()
    kept = topology.producers(nms_onnx.append(network, pushdown=False).model.graph.node)
    topology.prune(network.graph)
    assert all(kept[node.output[0]] == node for node in network.graph.node)


@pytest.mark.parametrize("size", [(1, 1), (97, 31), (31, 500), (96, 64), (4000, 1)])
@pytest.mark.parametrize("fit", ["letterbox", "top-left", "stretch"])
def test_image_input_gives_boxes_in_source_pixels(fit, size):
    network, steps = (
        builders.yolov8(class_bias=0),
        {"fit": fit, "channels": "bgr", "mean": "10,20,30", "std": "200,220,240"},
    )
    result = nms_onnx.append(network, input="image", trim_padding=False, verify=False, **steps)
    photo = np.full((size[1], size[0], 3), (200, 90, 30), np.uint8)  # one colour, so that resizing is exact
    tensor, placement = preprocess(photo, result.head.preprocessing, result.record.input)
    plain = runner(nms_onnx.append(network, iou=1.0, max_det=1000, verify=False, **steps).model)(images=tensor)
    expected = placement.boxes_to_source(plain["det_boxes"][0, : plain["num_dets"].item()])
    outputs = runner(result.model)(image=photo[None])
    boxes = outputs["det_boxes"][0, : outputs["num_dets"].item()]
    assert len(boxes)
    assert (boxes >= 0).all()
    assert (boxes <= size * 2).all()
    assert np.abs(boxes[:, None] - expected).max(axis=2).min(axis=1).max() < 0.1 * max(1, *placement.scale)


def test_frame_formats_agree():
    (photo,) = generate_pictures(1, (150, 77))
    alpha = np.full((77, 150, 1), 7, np.uint8)
    frames = {"rgb": photo, "bgr": photo[..., ::-1], "rgba": np.dstack([photo, alpha])}
    boxes = [
        runner(nms_onnx.append(builders.yolov8(), input="image", frame_format=name).model)(image=frame[None].copy())
        for name, frame in frames.items()
    ]
    assert boxes[0]["num_dets"].all()
    assert all(np.array_equal(each["det_boxes"], boxes[0]["det_boxes"]) for each in boxes)


@pytest.mark.parametrize("axes", ["nchw", "nhwc", "chw", "hwc"])
@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8])
def test_each_form_of_network_input(axes, kind):
    network = builders.yolov8(input_axes=axes, input_type=kind)
    assert nms_onnx.append(network).record.input.axes == axes
    result = nms_onnx.append(network, input="image")
    assert_proven(result)
    assert result.head.preprocessing.std == ((1,) if kind == TensorProto.UINT8 else (255,))


def test_the_plain_pair_needs_preprocessing_for_image_input():
    with pytest.raises(nms_onnx.InputError, match=r"channels.*mean.*std.*fit"):
        nms_onnx.append(builders.pair(), input="image")
    assert_proven(nms_onnx.append(builders.pair(), input="image", channels="rgb", mean=0, std=255, fit="stretch"))


def test_photos_without_detections_stop_an_image_model(tmp_path, photos):
    with pytest.raises(nms_onnx.InputError, match="give no detections"):
        nms_onnx.append(builders.yolov8(class_bias=-12), tmp_path / "out.onnx", input="image", images=photos)
    assert not (tmp_path / "out.onnx").exists()
