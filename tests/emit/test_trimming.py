"""`--trim-padding`: when it is chosen, and that the network then sees only the frame and a little padding."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.pipeline.trimming import SureDetections
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.record import KEY
from nms_onnx.verification.tapping import with_taps
from tests import builders
from tests.support import runner

SQUARE, FREE = {"size": (128, 128)}, {"size": None, "batch": None}
IMAGE = {"input": "image"}
ROOT = Path(__file__).parents[2]
DEMO = ROOT / "models" / "shapes.onnx"
UNMEASURED = {  # a head file for the demo model that does not say whether it may be trimmed
    "outputs": [{"fields": ["box", "classes"], "layout": "columns"}],
    "boxes": {"coding": "centre"},
    "preprocessing": {"channels": "rgb", "mean": [0], "std": [255], "fit": "letterbox", "pad": 114},
}
LEGACY_YOLOX = {"channels": "rgb", "mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}


@pytest.mark.parametrize(
    ("network", "options", "trimmed", "size"),
    [
        (SQUARE, IMAGE, True, (128, 128)),
        (SQUARE, IMAGE | {"size": 100}, True, (128, 128)),
        (SQUARE, IMAGE | {"frame": "400x150", "target": "npu"}, True, (128, 64)),
        (SQUARE, IMAGE | {"target": "gpu"}, False, (128, 128)),
        (SQUARE, IMAGE | {"fit": "stretch"}, False, (128, 128)),
        (SQUARE | {"task": "segment"}, IMAGE, True, (128, 128)),
        (SQUARE | {"task": "pose"}, IMAGE, False, (128, 128)),
        (SQUARE | {"task": "obb"}, IMAGE, False, (128, 128)),
        (SQUARE, IMAGE | {"head": UNMEASURED}, False, (128, 128)),
        (SQUARE, IMAGE | {"head": UNMEASURED, "trim_padding": True}, True, (128, 128)),
        (SQUARE, IMAGE | {"head": {"base": "yolov8"}}, True, (128, 128)),
        (FREE, {"head": UNMEASURED}, False, (640, 640)),
        (SQUARE, {}, False, (128, 128)),
        (SQUARE, {"trim_padding": True}, True, (128, 128)),
        (FREE, {}, True, (640, 640)),
        (FREE, {"batch": 2}, False, (640, 640)),
        (FREE, IMAGE | {"trim_padding": False}, False, (640, 640)),
    ],
    ids=str,
)
def test_what_is_chosen(network, options, trimmed, size):
    record = nms_onnx.append(builders.yolov8(**network), verify=False, **options).record
    assert (record.settings.trim_padding, record.input.size) == (trimmed, size)
    assert record.input.stride == (32 if trimmed and "frame" not in options else None)


def test_the_network_runs_at_each_frames_shape():
    run = runner(with_taps(nms_onnx.append(builders.yolov8(**SQUARE), **IMAGE, verify=False).model, ["images"]))
    for frame, expected in [
        ((90, 160), (96, 128)),
        ((160, 40), (128, 32)),
        ((7, 7), (128, 128)),
        ((1, 900), (32, 128)),
    ]:
        assert run(image=np.zeros((1, *frame, 3), np.uint8))["images"].shape[2:] == expected


@pytest.mark.parametrize("task", ["pose", "segment", "obb"])
def test_every_way_of_trimming_gives_what_a_network_of_that_size_does(task):
    network, (photo,) = builders.yolov8(task=task, **SQUARE), generate_pictures(1, (300, 131))
    ways = [{"size": "128x64"}, *({"trim_padding": True} | way for way in ({}, IMAGE, IMAGE | {"frame": "300x131"}))]
    expected, *others = (
        nms_onnx.Detector(nms_onnx.append(network, max_det=5, verify=False, **options), threads=1)(photo)
        for options in ways
    )
    assert len(expected)
    for found in others:
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.02)
        if task == "pose":
            np.testing.assert_allclose(found.keypoints, expected.keypoints, atol=0.02)
        if task == "segment":
            assert (found.masks.full() != expected.masks.full()).sum() < 0.01 * expected.masks.full().sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fit": "stretch"}, "needs photos that are padded"), ({"target": "npu"}, "needs the camera's size")],
)
def test_refusals(options, message):
    with pytest.raises(nms_onnx.InputError, match=message):
        nms_onnx.append(builders.yolov8(), trim_padding=True, **options)


def write_scenes(folder, count, height):
    for seed in range(count):
        make_scene(seed).image.crop((0, 0, 320, height)).save(folder / f"{seed}.bmp")
    return folder


@pytest.mark.parametrize(
    ("count", "height", "options", "trimmed"),
    [
        (12, 180, {}, True),
        (12, 180, {"frame": "320x180"}, True),
        (12, 180, {"trim_padding": False}, False),
        (12, 180, {"head": UNMEASURED | {"preprocessing": UNMEASURED["preprocessing"] | {"may_trim": False}}}, False),
        (1, 180, {}, False),  # too few detections
        (12, 320, {"frame": "320x320"}, False),  # a square has no padding, and so shows nothing
    ],
)
def test_photos_that_show_no_loss_allow_trimming(tmp_path, count, height, options, trimmed):
    options = IMAGE | {"head": UNMEASURED} | options
    result = nms_onnx.inspect(DEMO, images=write_scenes(tmp_path, count, height), **options)
    assert result.settings.trim_padding == trimmed
    assert nms_onnx.append(result.model, conf=0.4, verify=False).settings.trim_padding == trimmed


@pytest.mark.parametrize(
    ("counts", "no_loss"),
    [((100, 96, 92), True), ((80, 57, 57), False), ((100, 100, 80), False), ((100, 92, 92), False)],
)
def test_what_counts_as_a_loss(counts, no_loss):
    assert SureDetections(*counts).shows_no_loss == no_loss


@pytest.mark.parametrize(("name", "trimmed"), [("yolov8", True), ("blazeface", False), ("mine", False)])
def test_an_older_file_is_appended_anew_with_its_familys_default(name, trimmed):
    model = onnx.load(ROOT / "tests/fixtures/format-2/trimmed.onnx")
    (stored,) = (entry for entry in model.metadata_props if entry.key == KEY)
    stored.value = stored.value.replace('"name":"yolov8"', f'"name":"{name}"')
    assert nms_onnx.Detector(model.SerializeToString()).record.input.stride == 32
    assert nms_onnx.append(model, verify=False).settings.trim_padding == trimmed


@pytest.mark.parametrize(
    ("name", "options", "stride"),
    [
        ("found/blazeface_full_192", {}, None),
        ("found/yolox_nano_legacy", LEGACY_YOLOX, None),
        ("models/nanodet_m_320", {"head": "nanodet"}, None),
        ("models/yolov10n_int8dyn_e2e", {}, None),
        ("found/yolo26n_e2e", {}, 64),
        ("peers/yolo11n_ultralytics_nms", {}, 32),
        ("models/yunet_n_dynamic", {}, 32),
    ],
)
def test_only_families_that_lose_nothing_are_trimmed(zoo, name, options, stride):
    assert nms_onnx.append(zoo / f"{name}.onnx", **IMAGE, verify=False, **options).record.input.stride == stride


def test_photos_show_that_blazeface_needs_its_padding(zoo):
    result = nms_onnx.inspect(zoo / "found/blazeface_full_192.onnx", **IMAGE, images=zoo / "coco/images")
    assert not result.settings.trim_padding
    assert any("narrow crops" in note for note in result.notes)
