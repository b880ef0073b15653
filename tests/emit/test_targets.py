"""The gpu and npu targets."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import nms_onnx
from nms_onnx.ir import topology
from tests import builders
from tests.support import runner

TASKS = ["detect", "pose", "segment", "obb"]


def chain(count):
    """Each box overlaps only the next, which takes as many rounds as there are boxes to settle."""
    boxes = np.float32(np.arange(count)[None, :, None] * np.float32([3, 0, 3, 0]) + [0, 0, 10, 10])
    return {"boxes": boxes, "scores": np.linspace(0.9, 0.5, count, dtype=np.float32).reshape(1, count, 1)}


@pytest.mark.parametrize(
    ("options", "inexact"),
    [
        ({"rounds": 20}, 0),
        ({"rounds": 4}, 1),
        ({"rounds": 20, "candidates": 19}, 1),
        ({"rounds": 20, "candidates": 20}, 0),
        ({"rounds": 20, "candidates": 12, "max_det": 6}, 0),  # it overflows, but the best six are certain
    ],
)
def test_inexact_is_set_whenever_the_result_could_differ(options, inexact):
    ours = runner(nms_onnx.build(target="gpu", verify=False, **options).model)(**chain(20))
    exact = runner(nms_onnx.build(max_det=options.get("max_det")).model)(**chain(20))
    assert ours["inexact"].tolist() == [[inexact]]
    assert inexact or np.array_equal(ours["det_boxes"], exact["det_boxes"])


def test_inexact_is_for_each_image():
    feeds = {name: np.concatenate([value, value]) for name, value in chain(20).items()}
    feeds["scores"][0, 3:] = 0
    assert runner(nms_onnx.build(target="gpu", rounds=4).model)(**feeds)["inexact"].tolist() == [[0], [1]]


NPU_MODELS = {
    **{task: (lambda task=task: builders.yolov8(task=task), {}) for task in TASKS},
    **{name: (build, {"head": name}) for name, build in builders.FAMILIES.items() if name != "yolov8"},
    "options": (builders.yolov8, {"multi_label": True, "classes": [0, 1], "runtime_thresholds": True}),
    "image": (builders.yolov8, {"input": "image", "frame": "320x180", "frame_format": "bgra", "layout": "packed"}),
    "free": (lambda: builders.yolov5(batch=None, size=None), {"batch": 2, "size": "96x64"}),
}


@pytest.mark.parametrize("name", NPU_MODELS)
def test_npu_shapes_are_all_constant(name):
    build, options = NPU_MODELS[name]
    model = nms_onnx.append(build(), target="npu", candidates=256, **options).model
    operators = {node.op_type for node in model.graph.node}
    assert operators.isdisjoint({"NonMaxSuppression", "NonZero", "If", "Loop", "Compress", "Shape"})
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    for tensor in topology.producers(graph.node):
        assert types[tensor].HasField("shape"), tensor
        assert all(dim.HasField("dim_value") for dim in types[tensor].shape.dim), tensor


def in_float16(model):
    return ReferenceEvaluator(builders.in_float16(model))  # it really computes in float16, unlike ONNX Runtime's CPU


@pytest.mark.filterwarnings("ignore:invalid value", "error:overflow")
def test_npu_arithmetic_survives_float16():
    boxes = np.float32(
        [[[0, 0, 4096, 4000], [64, 64, 4096, 4096], [8, 8, 11, 11], [8, 8, 11, 12], [3000, 0, 4000, 99]]]
    )
    scores = np.float32([0.9, 0.8, 0.7, 0.6, 0.5]).reshape(1, 5, 1)
    model = nms_onnx.build(target="npu", shape=(1, 5, 1), max_det=4).model
    kept = in_float16(model).run(["det_boxes"], {"boxes": np.float16(boxes), "scores": np.float16(scores)})[0]
    assert kept.dtype == np.float16
    assert kept[0].tolist() == [*boxes[0, [0, 2, 4]].tolist(), [0, 0, 0, 0]]


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide", "error:overflow")
def test_rotated_overlap_survives_float16():
    boxes = [[2000, 2000, 3000, 900, 0.5], [2040, 2000, 3000, 900, 0.52], [9, 9, 6, 3, 1], [9, 9, 6, 3.5, 1]]
    rows = np.float32([[*box[:4], 0.9 - i / 10, box[4]] for i, box in enumerate(boxes)])
    net = builders.Net()
    network = net.model([net.image.reshape(1, -1).slice(0, 24, 1).reshape(1, 4, 6) * 0.0 + rows])
    head = {"outputs": [{"fields": ["box", "classes", "angle"]}], "boxes": {"coding": "centre"}}
    model = nms_onnx.append(network, head=head, target="npu", max_det=3).model
    scores = in_float16(model).run(["det_scores"], {"images": np.zeros((1, 3, 64, 96), np.float16)})[0]
    assert scores[0].tolist() == pytest.approx([0.9, 0.7, 0], abs=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_gpu_gives_what_cpu_gives(task):
    network = builders.yolov8(task=task, batch=None, size=None)
    images = np.random.default_rng(0).random((3, 3, 96, 128), np.float32)
    gpu, cpu = (
        runner(nms_onnx.append(network, target=each, pushdown=False).model)(images=images) for each in ("gpu", "cpu")
    )
    assert not gpu.pop("inexact").any()
    assert cpu["num_dets"].all()
    for name, values in cpu.items():
        np.testing.assert_allclose(gpu[name], values, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        ({}, {"target": "gpu", "layout": "flat"}, "inexact"),
        ({}, {"target": "npu", "input": "image"}, "frame="),
        ({"batch": None}, {"target": "npu"}, "Add batch=1"),
        ({"size": None}, {"target": "npu"}, 'Add size="640x640"'),
        ({}, {"candidates": 100}, "no such cap"),
        ({"task": "pose"}, {"layout": "flat"}, "keypoints"),
        ({"task": "obb"}, {"fit": "stretch"}, "rotated box"),
    ],
)
def test_refusals(network, options, message):
    with pytest.raises(nms_onnx.InputError, match=message):
        nms_onnx.append(builders.yolov8(**network), **options)
