"""Detector, `eval`, `tune`, `bench` and int8 with models that take a camera's frames."""

import json

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.runtime.buffers import encode_photo
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.frames import Geometry
from nms_onnx.spec.settings import Settings
from tests import builders, patches
from tests.support import cli

FREE = {"frame_format": "nv12", "rotate": "free", "region": "free", "padded_rows": True}
PHOTO, BOXES = patches.photo(), patches.true_boxes(192, 128)


def nv12(photo, padding=0):
    return np.pad(encode_photo(photo, Settings(input="image", frame_format="nv12"), Geometry()), [(0, 0), (0, padding)])


def assert_finds(found, boxes=BOXES):
    np.testing.assert_allclose(found.boxes, boxes, atol=2.5)


@pytest.mark.parametrize(
    "options",
    [FREE, {"frame_format": "yuyv", "rotate": 270}, {"frame_format": "bgr", "rotate": 90, "frame": "128x192"}],
    ids=str,
)
def test_an_ordinary_photo_of_odd_size_is_upright(options):
    found = Detector(patches.appended("segment", input="image", **options))(Image.fromarray(patches.photo(191, 127)))
    assert_finds(found, patches.true_boxes(191, 127))
    assert found.masks.full().shape == (3, 127, 191)


def test_a_buffer_is_read_as_each_call_says():
    detector, sideways = Detector(patches.appended(input="image", **FREE), batch=2), nv12(np.rot90(PHOTO), 16)
    assert_finds(detector(nv12(PHOTO)))
    assert_finds(detector(Image.fromarray(np.rot90(PHOTO)), rotation=90))
    for found in detector(np.stack([sideways] * 3), rotation=90, width=128, region=(0.45, 0, 1, 1)):
        assert_finds(found, BOXES[[0, 2]])
    feeds = {
        "image": sideways[None],
        "rotation": np.int64([90]),
        "width": np.int64([128]),
        "region": np.float32([0, 0, 0.45, 1]),
    }
    (found,) = Detector(patches.appended("segment", input="image", **FREE)).run(feeds)
    np.testing.assert_allclose(found.masks.full()[0].sum(), (PHOTO[..., 0] > 0).sum(), rtol=0.1)


def test_an_array_in_the_models_own_layout_is_the_cameras():
    model = patches.appended(input="image", frame_format="bgr", rotate=90, padded_rows=True)
    padded = np.pad(np.rot90(PHOTO)[..., ::-1], [(0, 0), (0, 9), (0, 0)])
    assert_finds(Detector(model, channels="bgr")(padded, width=128))
    grey, (picture,) = (
        Detector(nms_onnx.append(builders.yolov8(), input="image", frame_format="grey", rotate=180, verify=False)),
        generate_pictures(1, (90, 60)),
    )
    assert (
        grey(np.asarray(Image.fromarray(picture).convert("L"))[::-1, ::-1]).boxes.tolist()
        == grey(picture).boxes.tolist()
        != []
    )


@pytest.mark.parametrize(
    ("options", "photo", "given", "message"),
    [
        (FREE, np.zeros((91, 100), np.uint8), {}, r"must be uint8 \[height x 3/2, width\]"),
        (FREE, np.zeros((90, 100, 1), np.uint8), {}, "must be uint8"),
        (FREE, np.zeros(9000, np.uint8), {}, "must be uint8"),
        (FREE, np.zeros((90, 100)), {}, "not float64"),
        (FREE, np.zeros((0, 100), np.uint8), {}, "has no pixels"),
        (FREE, np.zeros((90, 101), np.uint8), {}, "needs an even width"),
        (FREE, nv12(PHOTO), {"width": 191}, "needs an even width"),
        (FREE, nv12(PHOTO), {"width": 194}, "beyond the buffer's rows of 192"),
        (FREE, nv12(PHOTO), {"width": 0}, "width cannot be 0"),
        (FREE, PHOTO, {"width": 100}, "this is a photo"),
        (FREE, PHOTO, {"rotation": 45}, "rotation cannot be 45"),
        (FREE, PHOTO, {"region": (10, 10, 90, 90)}, "divide pixels by"),
        (FREE, PHOTO, {"region": (0.5, 0, 0.5, 1)}, "it is empty"),
        (FREE, PHOTO, {"region": [(0, 0), (1, 0), (0, 1)]}, "Only `append` takes a polygon"),
        ({"frame_format": "yuyv", "rotate": 270}, np.zeros((64, 192), np.uint8), {}, r"\[height, width, 2\]"),
        ({"frame_format": "yuyv", "rotate": 270}, PHOTO, {"rotation": 90}, 'with rotate="free"'),
        ({"frame_format": "nv12", "frame": "96x64"}, nv12(PHOTO), {}, "this buffer holds 192x128"),
        ({}, PHOTO, {"region": (0, 0, 1, 1)}, 'with region="free"'),
        ({}, PHOTO, {"width": 100}, "with padded_rows=True"),
    ],
)
def test_what_is_no_frame_is_refused(options, photo, given, message):
    with pytest.raises(InputError, match=message):
        Detector(patches.appended(input="image", **options), threads=1)(photo, **given)


def test_geometry_is_no_standing_feed():
    with pytest.raises(InputError, match="belongs to each frame"):
        Detector(patches.appended(input="image", **FREE), feeds={"rotation": np.int64([90])})


def test_eval_tune_and_bench_take_ordinary_photos(tmp_path):
    model = patches.saved(tmp_path / "model.onnx", input="image", rotate=90, padded_rows=True, region="0.45,0,1,1")
    Image.fromarray(PHOTO).save(tmp_path / "a.png")
    (labels := tmp_path / "labels.json").write_text(json.dumps(patches.labels(["a.png"])))
    (scored,) = nms_onnx.evaluate(model, tmp_path, labels)
    assert "it looks only in its region, so labels outside that count as missed." in scored.notes
    assert scored.ap50 == pytest.approx(200 / 3, abs=1)
    quality = nms_onnx.tune(model, tmp_path, labels).before.quality
    assert (quality.precision, quality.recall) == pytest.approx((100, 200 / 3))
    assert nms_onnx.bench(model, tmp_path, runs=1)[0].size == (96, 64)


def test_int8_is_calibrated_and_compared_on_the_region(tmp_path):
    for number, photo in enumerate(generate_pictures(16, (160, 90))):
        Image.fromarray(photo).save(tmp_path / f"{number}.bmp")
    options = {"frame_format": "nv12", "rotate": 90, "padded_rows": True, "frame": "90x160", "region": "0,0,0.6,1"}
    network = builders.yolov8()
    result = nms_onnx.append(network, input="image", int8=tmp_path, mean=0, std=255, verify=False, **options)
    assert result.record.input.size == (64, 64)
    assert result.int8.held_back.matched
    assert result.int8.agreement >= 0.8
    assert "agrees with the original" in nms_onnx.verify(network, result, images=tmp_path / "0.bmp").notes[-1]


def test_detect_takes_sideways_photos_and_draws_the_region(tmp_path, capsys):
    model, photo = patches.saved(tmp_path / "model.onnx", input="image", **FREE), tmp_path / "a.png"
    Image.fromarray(np.rot90(PHOTO)).save(photo)
    options = "--rotation", 90, "--region", "0.45,0.05,1,1", "--json", tmp_path / "a.json", "--draw", tmp_path / "drawn"
    assert cli(capsys, "detect", model, photo, *options).status == 0
    assert [each["category_name"] for each in json.loads((tmp_path / "a.json").read_text())] == ["blue", "green"]
    drawn = np.asarray(Image.open(next((tmp_path / "drawn").iterdir())))
    assert drawn[len(drawn) // 2, round(drawn.shape[1] * 86 / 192)].min() > 200  # the region's left edge, on black
    assert "--rotation cannot be 45" in cli(capsys, "detect", model, photo, "--rotation", 45).err
