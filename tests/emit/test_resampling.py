"""Resizing: the reference against worked values, and the graph and Detector against the reference."""

from itertools import product

import numpy as np
import pytest
from msgspec.structs import replace

import nms_onnx
from nms_onnx.reference.preprocess import place, preprocess, preprocess_frame, resample
from nms_onnx.runtime.buffers import encode_photo
from nms_onnx.runtime.preprocessor import Preprocessor, make_preprocessor
from nms_onnx.spec.head import Preprocessing
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.tapping import with_taps
from tests import builders
from tests.support import runner

NETWORK = NetworkInput("images", "nchw", "float32", 3, 1, (96, 64), False)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)


def sizes(count):
    return [(1, 1), (96, 64), (192, 128), (193, 129), (3000, 2), *np.random.default_rng(1).integers(1, 900, (count, 2))]


def test_worked_values():
    row = np.array([0, 8, 80, 0, 0, 160], np.uint8).reshape(1, 6, 1)
    assert resample(row, (3, 1)).ravel().tolist() == [4, 40, 80]
    assert resample(row, (2, 1)).ravel().tolist() == [32, 60]  # weights of 3/8, 2/8 and 3/8
    assert resample(row, (2, 1), antialias=False).ravel().tolist() == [8, 0]


@pytest.mark.parametrize("factor", [4, 6, 12])
def test_an_even_factor_gives_the_mean_of_each_block(factor):
    photo = noise((20 * factor, 10 * factor))
    means = photo.reshape(10, factor, 20, factor, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(resample(photo, (20, 10)), means, atol=1e-3)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("options", [{}, {"antialias": False}, {"fit": "stretch"}], ids=str)
def test_the_graph_follows_the_reference(target, options):
    result = nms_onnx.append(builders.yolov8(opset=11), input="image", target=target, verify=False, **options)
    run, record = runner(with_taps(result.model, ["images"])), result.record
    for photo in map(noise, sizes(8)):
        expected, _ = preprocess(photo, record.head.preprocessing, record.input, record.settings.antialias)
        np.testing.assert_allclose(run(image=photo[None])["images"], expected, atol=0.1 / 255)


@pytest.mark.parametrize(
    "options",
    [
        {"frame_format": "bgra", "std": 58, "mean": (120, 110, 100)},
        {"std": (50, 60, 70), "antialias": False},
        {"frame_format": "nv12", "rotate": "free", "padded_rows": True},
        {"frame_format": "yuyv", "fit": "stretch"},
        {"frame_format": "i420", "region": (0, 0.5, 1, 1)},
    ],
    ids=str,
)
def test_whole_factors_follow_the_reference(options):
    """Frames that shrink by 1 to 7, with so few rows that some bands are empty, in a batch of two."""
    result = nms_onnx.append(builders.yolov8(batch=None), input="image", verify=False, **options)
    run, record = runner(with_taps(result.model, ["images"])), result.record
    preprocessor, random = make_preprocessor(record, "the model"), np.random.default_rng(0)
    for factor, rows in product((1, 2, 3, 4, 7), (2, 10, 54, 64)):
        rotation = int(random.choice([0, 90, 180, 270])) * ("rotate" in options)
        geometry = record.settings.geometry._replace(rotation=rotation)
        buffers = [
            encode_photo(noise((96 * factor, rows * factor), seed), record.settings, geometry) for seed in (0, 1)
        ]
        got = run(**preprocessor._replace(given=geometry).make_feeds([each[None] for each in buffers]))["images"]
        for image, buffer in zip(got, buffers, strict=True):
            expected, _ = preprocess_frame(buffer, geometry, record.settings, record.head.preprocessing, record.input)
            np.testing.assert_allclose(image, expected[0], atol=1e-3)


@pytest.mark.parametrize(("frame", "products"), [("96x64", 0), ("288x192", 8), ("290x192", 0)])
def test_a_fixed_frame_has_one_way_to_resize(frame, products):
    graph = nms_onnx.append(builders.yolov8(), input="image", frame=frame, verify=False).model.graph
    operators = [node.op_type for node in graph.node if node.name.startswith("nms/image")]
    assert "If" not in operators and operators.count("Gemm") == products


@pytest.mark.parametrize("frame", [(96, 64), (288, 150), (120, 256), (290, 150)])
@pytest.mark.parametrize("options", [{"frame_format": "bgra", "batch": 2}, {"fit": "stretch"}], ids=str)
def test_openvinos_form_follows_the_reference(frame, options):
    result = nms_onnx.append(builders.yolov8(), input="image", target="openvino", frame=frame, verify=False, **options)
    record, preprocessor = result.record, make_preprocessor(result.record, "the model")
    feeds = preprocessor.make_feeds([preprocessor.prepare(noise(frame))[0]])
    expected, _ = preprocess(noise(frame), record.head.preprocessing, record.input)
    np.testing.assert_allclose(
        runner(with_taps(result.model, ["images"]))(**feeds)["images"][-1], expected[0], atol=1e-4
    )


def test_accelerators_only_cast_the_frame():
    graph = nms_onnx.append(builders.yolov8(), input="image", target="npu", frame="500x300").model.graph
    assert [node.op_type for node in graph.node if "image" in node.input] == ["Cast"]


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize(
    ("steps", "network"),
    [
        (Preprocessing("bgr", (1, 2, 3), (4, 5, 6), "letterbox", 114), replace(NETWORK, stride=32)),
        (Preprocessing("rgb", (0,), (1,), "top-left"), replace(NETWORK, axes="hwc", channels=1)),
        (Preprocessing("rgb", (0,), (1,), "stretch"), replace(NETWORK, axes="nhwc", dtype="uint8")),
    ],
)
def test_detectors_preprocessing_follows_the_reference(steps, network, antialias):
    preprocessor = Preprocessor(network, steps, Settings(antialias=antialias))
    for photo in map(noise, sizes(4)):
        for view in (photo, photo[..., ::-1], photo[::-1]):
            (tensor, route), (expected, placement) = (
                preprocessor.prepare(view),
                preprocess(view, steps, network, antialias),
            )
            assert (route.ours, tensor.dtype) == (placement, expected.dtype)
            np.testing.assert_allclose(tensor, expected.astype(float), atol=1 if network.dtype == "uint8" else 0.01)


def test_padding_stops_at_the_next_multiple_of_the_stride():
    assert place((1280, 720), (640, 640), "letterbox", 32)[1:4] == ((640, 360), (0, 12), (640, 384))
    assert place((480, 640), (640, 640), "top-left", 64)[1:4] == ((480, 640), (0, 0), (512, 640))


def test_a_photo_is_not_padded_into_a_frame_and_then_padded_again():
    result = nms_onnx.append(builders.yolov8(), input="image", frame="400x100", trim_padding=False, verify=False)
    preprocessor = make_preprocessor(result.record, "the model")
    preprocessor.check_shape(noise((190, 50)), "the model")
    with pytest.raises(nms_onnx.InputError, match=r"60x80 would reach the network at 38% of the size"):
        preprocessor.check_shape(noise((60, 80)), "the model")
