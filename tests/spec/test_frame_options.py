"""The options that describe a camera's frames: their spellings, their refusals, and taking them back."""

import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.spec.settings import CAMERA_OPTIONS, Settings, parse_settings
from tests import builders
from tests.support import cli, saved

TRIANGLE = (0.1, 0.2, 0.9, 0.2, 0.5, 1.0)


@pytest.mark.parametrize(
    "region", ["0.1,0.2 0.9,0.2 .5,1", "0.1,0.2;0.9,0.2;0.5,1", TRIANGLE, [(0.1, 0.2), (0.9, 0.2), (0.5, 1)]], ids=str
)
def test_a_polygon_has_several_spellings(region):
    assert parse_settings({"input": "image", "region": region}).region == TRIANGLE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_format": "nv12", "frame": "640x361"}, "nv12 needs an even width and height"),
        ({"frame_format": "yuyv", "frame": "641x360"}, r"yuyv needs an even width\."),
        ({"rotate": 45}, "expected 90, 180, 270"),
        ({"rotate": True}, "expected 90, 180, 270"),
        ({"region": "100,50,400,300"}, "divide pixels by"),
        ({"region": "0,0,nan,1"}, "fractions from 0 to 1"),
        ({"region": "0.5,0,0.5,1"}, "it is empty"),
        ({"region": "0,0 0.5,0.5 1,1"}, "lie on one line"),
        ({"region": "0,0,1"}, "three or more"),
        ({"region": ""}, "three or more"),
        ({"region": "left"}, "three or more"),
        ({"region": [0.5] * 600}, "limit of 256 points"),
        ({"colour_space": "bt601", "frame_format": "grey"}, "applies to YUV frames"),
        *[
            ({"input": "tensor", key: value}, 'Add input="image"')
            for key, value in (("rotate", 90), ("region", "free"), ("padded_rows", True))
        ],
        ({"target": "gpu", "frame_format": "nv12"}, "only at constant shapes"),
        *[
            ({"target": "npu", "frame": 64, key: value}, "needs constant")
            for key, value in (("rotate", "free"), ("region", "free"), ("padded_rows", True))
        ],
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        parse_settings({"input": "image"} | options)


def test_they_are_recorded_shown_and_taken_back(tmp_path, capsys):
    original, first, second = saved(builders.yolov8(), tmp_path / "a.onnx"), tmp_path / "b.onnx", tmp_path / "c.onnx"
    flags = "--frame-format nv21 --colour-space jpeg --padded-rows --rotate 90 --region 0,0.5 1,1 0,1 --no-verify"
    assert cli(capsys, "append", original, "-o", first, "--input", "image", *flags.split()).status == 0
    shown = cli(capsys, "inspect", first).out
    assert [
        text
        for text in ("NV21 (jpeg)", "width int64 [1]", "90 degrees", "the polygon 0,0.5 1,1 0,1")
        if text not in shown
    ] == []
    assert nms_onnx.write_triton_repository(first, tmp_path / "served").why_unbatched.startswith("one `width` would")
    flags = "--frame-format off --no-padded-rows --rotate off --region off --no-verify"
    assert cli(capsys, "append", first, "-o", second, *flags.split()).status == 0
    for result in (nms_onnx.inspect(second), nms_onnx.inspect(first, input="tensor")):
        assert len(result.inputs) == 1
        assert [key for key in CAMERA_OPTIONS if getattr(result.settings, key) != getattr(Settings(), key)] == []
    with pytest.raises(InputError, match="does not apply to `split`"):
        nms_onnx.split(original, tmp_path / "halves", rotate=90)


def test_a_networks_own_tensor_keeps_its_name():
    network = builders.yolov8()
    network.graph.output[0].name = network.graph.node[-1].output[0] = "region"
    with pytest.raises(InputError, match="has a tensor of that name"):
        nms_onnx.append(network, input="image", region="free")
