"""Camera frames in the graph: against the reference, against known answers, and when the inputs describe no frame."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.reference.preprocess import preprocess_frame
from nms_onnx.spec.frames import FORMATS, Geometry
from nms_onnx.verification.runtimes import OnnxRuntime, OpenVino
from nms_onnx.verification.tapping import with_taps
from tests import builders, patches
from tests.support import runner

FREE = {"rotate": "free", "region": "free", "padded_rows": True}
POLYGON = "0.1,0.1 0.9,0.2 0.7,0.9 0.4,0.5 0.2,0.9"


def noise(name, width, height, low=95, high=160):
    """A buffer whose colours, within the default bounds, are all ones that RGB can hold."""
    return np.random.default_rng(width).integers(low, high, FORMATS[name].shape(width, height), np.uint8)


def feeds_for(buffer, width, rotation=0, region=(0, 0, 1, 1)):
    values = {"width": np.int64([width]), "rotation": np.int64([rotation]), "region": np.float32(region)}
    return {"image": buffer[None], **values}


@cache
def appended(**options):
    return nms_onnx.append(builders.yolov8(opset=11), input="image", pushdown=False, verify=False, **options)


@pytest.mark.parametrize("name", ["nv12", "i420", "yuyv", "grey", "bgra"])
def test_the_graph_follows_the_reference_at_random_geometries(name):
    result, random = appended(frame_format=name, **FREE), np.random.default_rng(0)
    run, record = runner(with_taps(result.model, ["images"])), result.record
    for _ in range(25):
        width, height, spare = (2 ** random.uniform(0, 8, 3)).astype(int) * [*FORMATS[name].multiple, 2]
        region = tuple(np.sort(random.uniform(-0.2, 1.2, (2, 2)).clip([[0], [0.01]], [[0.99], [1]]), axis=0).ravel())
        geometry = Geometry(int(width), int(random.integers(4)) * 90, region)
        buffer = noise(name, int(width + spare), int(height), 0, 256)
        expected, _ = preprocess_frame(buffer, geometry, record.settings, record.head.preprocessing, record.input)
        np.testing.assert_allclose(run(**feeds_for(buffer, *geometry))["images"], expected, atol=0.1 / 255)


def test_a_region_is_shown_at_the_whole_frames_scale_and_costs_its_area():
    run, buffer = runner(with_taps(appended(frame_format="nv12", **FREE).model, ["images"])), noise("nv12", 384, 256)
    whole, part = (run(**feeds_for(buffer, 384, 0, box))["images"] for box in ((0, 0, 1, 1), (1 / 3, 0.5, 2 / 3, 1)))
    np.testing.assert_allclose(part, whole[..., 32:, 32:64], atol=1e-5, strict=True)


def test_a_network_that_was_cut_to_a_tiny_region_can_look_at_the_whole_frame_again():
    options = {"input": "image", "frame": "256x384", "rotate": 90, "pushdown": False, "verify": False}
    small = nms_onnx.append(builders.yolov8(size=(192, 128)), region="0.5,0.5,0.6,0.6", **options)
    assert (small.record.input.size, nms_onnx.inspect(small, region="off").record.input.size) == ((64, 64), (192, 128))


@pytest.mark.parametrize(
    ("family", "trim", "side"),
    [("yolov8", None, 96), ("nanodet", None, 192), ("picodet", None, 192), ("picodet", True, 128)],
)
def test_a_region_is_trimmed_only_where_that_is_safe_or_asked_for(family, trim, side):
    options = {"head": family, "input": "image", "frame": 200, "region": "0,0,0.4,0.4", "pushdown": False}
    result = nms_onnx.inspect(builders.FAMILIES[family](size=(192, 192)), trim_padding=trim, **options)
    assert result.record.input.size == (side, side)


def test_a_network_whose_boxes_are_shares_of_its_input_is_never_trimmed():
    with pytest.raises(nms_onnx.InputError, match="shares of its input"):
        nms_onnx.inspect(builders.fastestdet(), input="image", region="0,0,0.4,0.4", trim_padding=True)


@pytest.mark.parametrize("task", patches.FIELDS)
@pytest.mark.parametrize("options", [{}, {"tile": 256}, {"target": "npu", "frame": "256x384"}], ids=str)
def test_results_are_in_the_whole_upright_frames_pixels(task, options):
    """The region holds the red rectangle alone."""
    options = options | {"masks": 16} if task == "segment" and options else options
    model = patches.appended(
        task, 1, input="image", frame_format="i420", rotate=90, region="0.05,0.1,0.45,1", **options
    )
    upright, (x1, y1, x2, y2) = patches.photo(384, 256), patches.true_boxes(384, 256)[1]
    found = nms_onnx.Detector(model, threads=1)(upright)
    assert found.labels == ["red"]
    box = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1] if task == "obb" else [x1, y1, x2, y2]
    np.testing.assert_allclose(found.boxes[0, :4], box, atol=4)
    if task == "obb":
        assert found.boxes[0, 4] == patches.ANGLE
    if task == "pose":
        np.testing.assert_allclose(found.keypoints[0], [[x1, y1], [x2, y2]], atol=4)
    if task == "segment":
        mask, truth = found.masks.full()[0], upright[..., 0] > 0
        assert (mask & truth).sum() > 0.85 * (mask | truth).sum()


@pytest.mark.parametrize("options", [{}, {"tile": 192}, {"target": "npu", "frame": "192x128"}], ids=str)
@pytest.mark.parametrize(
    ("polygon", "labels"),
    [
        ("0,0 1,0 1,1 0,1", ["blue", "red", "green"]),  # green stands on the lowest edge
        ("0,0 1,0 1,0.7 0.45,0.7 0,1", ["blue"]),  # most of red lies inside, but not its feet
        ("0,0 0.75,0.8 1,0 1,1 0,1", ["red", "green"]),
    ],
)
def test_a_detection_counts_if_it_stands_in_the_polygon(polygon, labels, options):
    assert (
        nms_onnx.Detector(patches.appended("detect", 1, input="image", region=polygon, **options))(
            patches.photo()
        ).labels
        == labels
    )


@pytest.mark.parametrize("runtime", [OnnxRuntime, OpenVino])
def test_inputs_that_describe_no_frame_fail_the_run_and_name_the_rule(runtime):
    if runtime is OpenVino and not find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    result = appended(frame_format="nv12", **FREE)
    run, good = runtime().open(result.loaded), feeds_for(noise("nv12", 100, 60), 80, 270, (0.1, 0.2, 0.9, 1))
    expected = runner(result.model)(**good)
    for name, value, rule in [
        ("image", np.zeros((1, 91, 100)), "3 rows for every 2"),
        ("image", np.zeros((1, 90, 101)), "needs an even width"),
        *[("width", [width], "the buffer's rows") for width in (102, 0, -2)],
        ("width", [79], "must be even"),
        *[("rotation", [degrees], "180 or 270") for degrees in (45, 45, -90, 360)],
        *[
            ("region", box, "not empty")
            for box in ([0, 0, 50, 50], [0.5, 0, 0.5, 1], [0, -0.1, 1, 1], [0, 0, np.nan, 1])
        ],
    ]:
        with pytest.raises(InputError, match=rule):
            run(good | {name: np.asarray(value, good[name].dtype)})
    got = run(good)
    assert got["num_dets"] == expected["num_dets"] > 0
    np.testing.assert_allclose(got["det_boxes"], expected["det_boxes"], atol=0.01)


@pytest.mark.parametrize("tile", [None, 64])
def test_a_fixed_frame_takes_rows_of_any_length_but_only_its_own_width(tile):
    run = runner(patches.appended(input="image", frame="192x128", padded_rows=True, tile=tile))
    image = np.pad(patches.photo(), [(0, 0), (0, 7), (0, 0)], constant_values=200)[None]
    assert run(image=image, width=np.int64([192]))["num_dets"] >= 3
    with pytest.raises(Exception, match="width must be 192"):
        run(image=image, width=np.int64([196]))


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("segment", {"frame_format": "nv21", "colour_space": "jpeg", "masks": 8, "batch": 2, **FREE}),
        (
            "obb",
            {
                "frame_format": "yuyv",
                "colour_space": "bt709",
                "rotate": 180,
                "region": POLYGON,
                "target": "gpu",
                "frame": "150x101",
            },
        ),
        ("pose", {"frame_format": "i420", "rotate": 270, "region": POLYGON, "tile": "96x64", "frame": "120x260"}),
    ],
)
def test_combinations_are_verified(task, options):
    result = nms_onnx.append(builders.yolov8(task=task), input="image", **options)
    assert result.verification.suppressed
    assert result.verification.pixel_difference < 0.1
    assert not result.pushdown.fell_back
