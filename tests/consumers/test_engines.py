"""Appended models on OpenVINO, OpenCV's dnn and onnxruntime-web, against ONNX Runtime's results."""

from functools import cache, partial

import numpy as np
import pytest

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir.loading import load
from nms_onnx.runtime.media.photos import find_photos, read_photo
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.preprocessor import make_preprocessor
from nms_onnx.verification.cases import generate_boxes
from tests.builders import ultraface, yolov5, yolov8, yolox
from tests.support import DEMO, runner

CASES = {
    "pushed down": (yolov8, {}),
    "plain": (yolov8, {"pushdown": False}),
    "free batch": (partial(yolov8, batch=None), {}),
    "free batch, plain": (partial(yolov8, batch=None), {"pushdown": False}),
    "free size": (partial(yolov8, batch=None, size=None), {}),
    "image": (yolov8, {"input": "image"}),
    "image, free batch": (partial(yolov8, batch=None), {"input": "image", "frame_format": "rgba"}),
    "image, opset 11": (partial(yolov8, opset=11), {"input": "image", "frame_format": "bgr"}),
    "opset 20": (partial(yolov8, opset=20), {}),
    "pose": (partial(yolov8, task="pose"), {}),
    "segmentation": (partial(yolov8, task="segment"), {}),
    "finished masks": (partial(yolov8, task="segment"), {"input": "image", "masks": 8}),
    "rotated": (partial(yolov8, task="obb"), {}),
    "objectness": (yolox, {}),
    "anchors first": (partial(yolov5, raw=True, batch=None), {"head": "yolov5-raw"}),
    "anchors last": (partial(ultraface, decoded=False), {"head": "ultraface-priors"}),
    "packed": (partial(yolov8, task="pose"), {"layout": "packed"}),
    "flat": (partial(yolov8, batch=None), {"layout": "flat"}),
    "multi-label": (yolov8, {"multi_label": True, "classes": [0, 2]}),
    "agnostic, capped": (yolov8, {"multi_label": True, "agnostic": True, "max_det": 3}),
    "one class": (partial(yolov8, classes=1), {}),
    "agnostic": (yolov8, {"agnostic": True}),
    "soft": (partial(yolov8, batch=None), {"method": "soft"}),
    "matrix": (partial(yolov8, batch=None), {"method": "matrix", "overlap": "diou"}),
    "blend": (partial(yolov8, task="pose"), {"method": "blend", "overlap": "ios"}),
    "none": (yolov8, {"method": "none"}),
    "gpu, blend": (partial(yolov8, task="pose"), {"method": "blend", "target": "gpu", "candidates": 200}),
    "iou 0": (yolov8, {"iou": 0}),
    "default thresholds": (yolov8, {"runtime_thresholds": True}),
    "gpu": (partial(yolov8, batch=None), {"target": "gpu"}),
    "gpu, rotated": (partial(yolov8, task="obb"), {"target": "gpu"}),
    "npu": (partial(yolov8, task="segment"), {"target": "npu", "input": "image", "frame": "192x114"}),
}


def assert_same(engine, result, inputs, tolerance=1e-3):
    """Run each of `inputs` in turn on one session, and return the number of detections in each."""
    ours, theirs, counts = runner(result.model), engine.open(load(result.model)), []
    for feeds in inputs:
        expected, got = ours(**feeds), theirs(feeds)
        for name, values in expected.items():
            assert (got[name].shape, got[name].dtype) == (values.shape, values.dtype), name
            allowed = 1 if values.dtype == np.uint8 else tolerance
            np.testing.assert_allclose(got[name].astype(float), values, 1e-5, allowed, err_msg=name)
        layout = result.record.settings.layout
        scores = expected["det_scores"] if layout == "tensors" else expected["detections"][..., 4 + (layout == "flat")]
        counts.append(np.count_nonzero(scores))
    return counts


def feeds_for(result, photos):
    preprocessor = make_preprocessor(result.record, "the model")
    return {preprocessor.name: preprocessor.stack([preprocessor.prepare(photo)[0] for photo in photos])}


@cache
def prepared(case):
    """A model whose threshold a blank frame just misses, and inputs: a picture, that frame, and other pictures."""
    build, options = CASES[case]
    append = partial(nms_onnx.append, build(), verify=False, **{"max_det": 40} | options)
    # Doubled pixels halve again exactly, however a runtime rounds. A free size takes the photo as it is.
    size, zoom = ((640, 640), 1) if case == "free size" else ((96, 57), 2)
    first, second = (photo.repeat(zoom, 0).repeat(zoom, 1) for photo in generate_pictures(2, size))
    blank = np.full_like(first, 114)
    lenient = append(conf=0.01)
    (found,) = nms_onnx.Detector(lenient.model, threads=1).run(feeds_for(lenient, [blank]))
    result = append(conf=found.scores.max() + 0.001)
    assert result.pushdown.applied == (options.get("pushdown", True) and "target" not in options)
    last = [second] if result.record.input.batch else [second, blank, first]
    return result, [feeds_for(result, each) for each in ([first], [blank], last)]


@pytest.mark.parametrize("case", CASES)
def test_some_detections_then_none_then_some(engine, always_push, case):
    some, none, more = assert_same(engine, *prepared(case))
    assert some and more and not none


def test_nms_alone(engine):
    feeds = {name: np.nan_to_num(values) for name, values in generate_boxes(2, 200, 3).items()}
    random = np.random.default_rng(0)
    feeds["boxes"][..., 2:] = feeds["boxes"][..., :2] + random.uniform(40, 90, (2, 200, 2))
    feeds["scores"] *= random.uniform(0.9, 1, (2, 200, 3))  # no ties, which OpenVINO orders its own way
    some, none = assert_same(engine, nms_onnx.build(verify=False), [feeds, feeds | {"scores": feeds["scores"] * 0}])
    assert some and not none


def test_a_single_detection(engine):
    feeds = {"boxes": np.float32([[[0, 0, 9, 9]]]), "scores": np.float32([[[0.9, 0, 0]]])}
    assert assert_same(engine, nms_onnx.build(agnostic=True, verify=False), [feeds]) == [1]


def test_a_trained_detector_on_a_frame_that_needs_interpolation(engine):
    result = nms_onnx.append(DEMO, input="image", conf=0.6, verify=False)
    feeds = {"image": np.array(make_scene(3).image.resize((517, 451)))[None]}
    expected, got = runner(result.model)(**feeds), engine.open(load(result.model))(feeds)
    assert got["num_dets"] == expected["num_dets"] > 5
    # Runtimes round the resized pixels differently, which can swap two close scores.
    gaps = np.abs(got["det_boxes"][0, :, None] - expected["det_boxes"][0]).max(axis=2)
    assert gaps.min(axis=0).max() < 2
    assert (got["det_classes"][0, gaps.argmin(axis=0)] == expected["det_classes"][0]).all()


def test_frames_that_need_no_resizing(engine):
    """In OpenVINO, 41 / 41 is less than 1, and so are 47, 55, 61 and 82 over themselves."""
    result = nms_onnx.append(yolov8(), input="image", max_det=5, verify=False)
    sizes = [(96, 41), (96, 47), (96, 61), (55, 64), (82, 64)]
    assert all(assert_same(engine, result, [{"image": generate_pictures(1, size)[0][None]} for size in sizes]))


def test_tiles(engine):
    result = nms_onnx.append(DEMO, input="image", tile=320, conf=0.6, verify=False)
    scene = np.array(make_scene(3, zoom=2).image)[None]
    frames = [{"image": frame.copy()} for frame in (scene[:, :400], np.full_like(scene, 230), scene[:, :200, :300])]
    tiled, none, single = assert_same(engine, result, frames, 0.05)
    assert tiled and single and not none


@pytest.mark.parametrize("engine", ["openvino"], indirect=True)
def test_pieces_of_large_boxes_are_dropped_there_too(engine, monkeypatch):
    monkeypatch.setattr(type(engine), "sweeps_frames", False)
    host = yolov8()
    result = nms_onnx.append(host, input="image", tile="96x64", verify=False)
    assert nms_onnx.verify(host, result.model, runtime="openvino").detections


def test_yolo11n(engine, zoo):
    result = nms_onnx.append(zoo / "models" / "yolo11n_fp32_640.onnx", verify=False)
    assert result.pushdown.applied
    photo = read_photo(find_photos(zoo / "coco")[0])
    some, none = assert_same(engine, result, [feeds_for(result, [each]) for each in (photo, photo * 0)], 0.01)
    assert some and not none


@pytest.mark.parametrize("engine", ["opencv", "wasm"], indirect=True)
def test_a_threshold_fed_at_run_time_is_never_ignored(engine, always_push):
    result, (feeds, *_) = prepared("default thresholds")
    with pytest.raises(Exception, match="conf_threshold"):
        engine.open(load(result.model))(feeds | {"conf_threshold": np.float32([0.9])})
