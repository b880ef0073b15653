"""A large model's weights are held beside its graph while it is worked on. Nothing of that may show in the result."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx.ir import external_weights
from nms_onnx.ir.loading import external_tensors, load
from tests import builders
from tests.support import runner

IMAGES = np.random.default_rng(0).random((1, 3, 64, 96), np.float32)
pytestmark = pytest.mark.usefixtures("always_push")


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(external_weights, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(external_weights, "LARGE_TENSOR_BYTES", 500)


def test_weights_come_back_as_they_were(all_are_large):
    model = builders.yolov8()
    host = external_weights.externalise_weights(load(model))
    assert host.proto.ByteSize() < model.ByteSize() / 2
    assert host.inline_weights().proto == model


@pytest.mark.parametrize("options", [{}, {"size": "128x96"}, {"input": "image", "tile": "64x64"}], ids=str)
def test_the_written_model_is_the_same(request, options):
    plain = nms_onnx.append(builders.yolov8(), verify=False, **options)
    request.getfixturevalue("all_are_large")
    result = nms_onnx.append(builders.yolov8(), **options)
    assert result.model == plain.model
    assert not external_tensors(result.model)


@pytest.mark.parametrize("options", [{}, {"input": "image", "tile": "64x64"}], ids=str)
def test_our_own_file_is_changed_and_verified_the_same(request, options):
    written = nms_onnx.append(builders.yolov8(), verify=False, **options)
    plain = nms_onnx.append(written, conf=0.4, verify=False)
    request.getfixturevalue("all_are_large")
    assert nms_onnx.append(written, conf=0.4).model == plain.model
    assert nms_onnx.inspect(written, conf=0.4).model == plain.model
    assert nms_onnx.verify(builders.yolov8(), written).detections


def test_an_old_opset_is_raised(all_are_large):
    net = builders.Net(opset=9, strides=(16,))
    result = nms_onnx.append(net.model([net.branch(net.levels[0], 64 + 3, bias=-1.0)]), head={"base": "yolov8-raw"})
    assert runner(result.model)(images=IMAGES)["num_dets"].all()
