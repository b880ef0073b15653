"""Other tools' static int8 files: their padding is trimmed, and their layers get a fast form."""

from dataclasses import replace

import numpy as np
import pytest

import nms_onnx
from nms_onnx import Detector
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.quantisation import weight_scales
from nms_onnx.passes import rounded_grids
from nms_onnx.passes import static_int8 as restating
from nms_onnx.pipeline.int8 import existing
from nms_onnx.pipeline.int8.starting import with_constants_folded
from nms_onnx.reference.matching import count_matches
from tests import builders
from tests.pipeline.int8.quantisers import integer_weights, kernels_of, operators, static_int8
from tests.support import DEMO, traced_network

SMALL = (96, 64)
AS_CALIBRATED = {"mean": 0, "std": 255}
LIKE_NNCF = {
    "activations": "QInt8",
    "per_channel": True,
    "op_types_to_quantize": ["Conv"],
    "extra_options": {"OpTypesToExcludeOutputQuantization": ["Conv"], "ActivationSymmetric": True},
}


def small_int8(**options):
    return static_int8(builders.yolov8(), size=SMALL, **options)


@pytest.fixture(scope="module")
def signed():
    """With its grid among the weights, so that the quantiser stores it as integers."""
    return static_int8(with_constants_folded(traced_network(DEMO)).model, activations="QInt8")


def test_a_trained_detector_is_trimmed_and_finds_the_same(signed, tmp_path):
    result = nms_onnx.append(signed, input="image", frame=(320, 150))
    assert result.record.input.size == (320, 160) and not result.pushdown.fell_back
    frame = make_scene(3).image.crop((0, 0, 320, 150))
    ours, expected = Detector(result.model)(frame), Detector(nms_onnx.inspect(DEMO).model)(frame)
    assert count_matches(expected, ours) == len(expected) == len(ours) > 2
    frame.save(tmp_path / "frame.png")
    assert "on 100%" in nms_onnx.verify(signed, result.model, images=tmp_path / "frame.png").notes[-1]


@pytest.mark.parametrize(("activations", "per_channel"), [("QInt8", False), ("QInt8", True), ("QUInt8", False)])
def test_every_convolution_gets_an_integer_kernel_that_cannot_saturate(activations, per_channel, tmp_path):
    model = small_int8(activations=activations, per_channel=per_channel)
    result = nms_onnx.inspect(model, input="image", pushdown=False, **AS_CALIBRATED)
    assert result.record.input.free_size and not result.record.may_saturate
    assert kernels_of(result.model, tmp_path)["QLinearConv"] == operators(model)["Conv"]

    def largest_pair(model):
        rows = (np.moveaxis(x, 1, -1).reshape(len(x), -1).astype(int) for x in integer_weights(model))
        return max(np.abs(np.add.reduceat(x, np.arange(0, x.shape[1], 2), axis=1)).max() for x in rows)

    assert 255 * largest_pair(result.model) < 2**15 < 255 * largest_pair(model)


@pytest.mark.parametrize("options", [LIKE_NNCF, {"form": "QOperator", "activations": "QInt8"}], ids=["nncf", "fused"])
def test_forms_without_fast_kernels_are_computed_in_float(options):
    result = nms_onnx.inspect(small_int8(**options), input="image", **AS_CALIBRATED)
    assert result.record.input.free_size and not [name for name in operators(result.model) if "Linear" in name]


@pytest.mark.parametrize("options", [{"dequantise": False}, {"target": "gpu"}], ids=str)
def test_the_layers_can_be_left_as_they_are(options):
    result = nms_onnx.inspect(small_int8(activations="QInt8"), **options)
    assert result.record.may_saturate and not result.record.int8


def test_wrong_layers_are_left_out(monkeypatch):
    monkeypatch.setattr(restating, "weight_scales", lambda weights, in_pairs: np.ones(len(weights), np.float32))
    result = nms_onnx.inspect(small_int8(activations="QInt8"))
    assert not result.record.int8 and any("more than rounding explains" in note for note in result.notes)


@pytest.mark.parametrize("factors", [[1, 1, 3, 3, 1], [1, 1, 1, 1, 0.1]], ids=["boxes", "scores"])
def test_a_form_with_other_detections_is_left_out(factors, signed, monkeypatch):
    def damage(network, device):
        editor, (name,) = Editor(network.proto), network.outputs
        by_row = np.pad(np.float32(factors), (0, network.shape(name)[1] - 5), "edge")
        editor.replace(name, editor.detach(name) * by_row[:, None])
        return replace(network, proto=editor.finish())

    monkeypatch.setattr(existing, "restate_static_int8", damage)
    result = nms_onnx.inspect(signed)
    assert not result.record.int8 and any("a faster form was tried, but only" in note for note in result.notes)


def test_a_wrong_grid_is_not_used(signed, monkeypatch):
    monkeypatch.setattr(rounded_grids, "snap_to_grid", lambda values, step: values * 1.5)
    result = nms_onnx.inspect(signed, input="image", dequantise=False)
    assert not result.record.input.free_size and any("kept the padding" in note for note in result.notes)


@pytest.mark.parametrize("cells", [10, 80, 160])
@pytest.mark.parametrize(("offset", "stride"), [(0, 1), (0.5, 1), (-0.5, 1), (0.5, 8)])
def test_a_rounded_grid_comes_back_exactly(cells, offset, stride):
    exact = (np.arange(cells, dtype=np.float32) + offset) * stride
    step = exact.max() / 255
    np.testing.assert_array_equal(rounded_grids.snap_to_grid(np.rint(exact / step) * step, step), exact)


def test_three_channels_cannot_saturate_however_they_are_paired():
    for cell in range(2):  # OpenVINO pairs the first two channels of each cell
        weights = np.zeros((1, 3, 1, 2), np.float32)
        weights[0, :2, 0, cell] = 1
        assert weight_scales(weights, in_pairs=True) == np.float32(2 / 127)
