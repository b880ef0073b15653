"""Camera frames against OpenCV: its colour conversions, its rotation and its test of a point in a polygon."""

import numpy as np
import pytest

from nms_onnx.reference.frames import locate_region, unpack, yuv_to_rgb
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.buffers import encode_photo
from nms_onnx.spec.frames import FORMATS, Geometry
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.tapping import with_taps
from tests.emit.test_frames import FREE, appended, feeds_for, noise
from tests.support import runner

cv2 = pytest.importorskip("cv2")

TO_RGB = {
    "nv12": cv2.COLOR_YUV2RGB_NV12,
    "nv21": cv2.COLOR_YUV2RGB_NV21,
    "i420": cv2.COLOR_YUV2RGB_I420,
    "yuyv": cv2.COLOR_YUV2RGB_YUYV,
    "grey": cv2.COLOR_GRAY2RGB,
    "bgra": cv2.COLOR_BGRA2RGB,
}
CLOCKWISE = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


@pytest.mark.parametrize("name", TO_RGB)
def test_the_reference_converts_as_opencv_does(name):
    buffer = noise(name, 38, 26, 16, 256)
    pixels = unpack(buffer, name).astype(np.float32)
    pixels = yuv_to_rgb(pixels, "bt601") if FORMATS[name].is_yuv else pixels
    np.testing.assert_allclose(pixels, cv2.cvtColor(buffer, TO_RGB[name]), atol=1)


def test_the_other_colour_spaces():
    values = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    expected = cv2.cvtColor(values[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    np.testing.assert_allclose(yuv_to_rgb(values.astype(np.float32), "jpeg"), expected, atol=1)
    bars = np.float32([[[63, 102, 240], [173, 42, 26], [32, 240, 118]]])  # red, green and blue in BT.709
    np.testing.assert_allclose(yuv_to_rgb(bars, "bt709")[0], np.eye(3) * 255, atol=1.5)


@pytest.mark.parametrize("name", TO_RGB)
def test_the_network_sees_what_opencv_would_convert_and_rotate(name):
    result = appended(frame_format=name, **FREE)
    run, record = runner(with_taps(result.model, ["images"])), result.record
    for rotation, (stored, width, height) in {
        0: (96, 96, 64),
        90: (80, 62, 40),
        180: (300, 290, 202),
        270: (704, 700, 500),
    }.items():
        buffer = noise(name, stored, height)
        photo = np.ascontiguousarray(cv2.cvtColor(buffer, TO_RGB[name])[:, :width])
        photo = cv2.rotate(photo, CLOCKWISE[rotation]) if rotation else photo
        expected, _ = preprocess(photo, record.head.preprocessing, record.input)
        np.testing.assert_allclose(run(**feeds_for(buffer, width, rotation))["images"], expected, atol=1 / 255)


def test_the_references_polygon_is_opencvs():
    region = locate_region((200, 100), (0.1, 0.1, 0.9, 0.2, 0.7, 0.9, 0.4, 0.5, 0.2, 0.9))
    points = np.random.default_rng(0).uniform(0, [200, 90], (300, 2)).astype(np.float32)
    expected = [-cv2.pointPolygonTest(region.outline, point, True) for point in points.tolist()]
    np.testing.assert_allclose(region.distance_outside(np.add(np.tile(points, 2), [-5, -9, 5, 0])), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "code"), [("i420", cv2.COLOR_RGB2YUV_I420), ("yuyv", cv2.COLOR_RGB2YUV_YUYV), ("grey", cv2.COLOR_RGB2GRAY)]
)
def test_photos_are_encoded_as_opencv_does(name, code):
    photo = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8).repeat(2, 0).repeat(2, 1)
    buffer = encode_photo(photo, Settings(input="image", frame_format=name), Geometry(rotation=90))
    expected = cv2.cvtColor(cv2.rotate(photo, cv2.ROTATE_90_COUNTERCLOCKWISE), code)
    np.testing.assert_allclose(buffer.squeeze().astype(int), expected, atol=1)
