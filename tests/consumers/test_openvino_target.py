"""`--target openvino`: its int8 form, run in OpenVINO itself."""

import onnx
import pytest

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.reference.matching import count_matches
from nms_onnx.runtime.detections import Detections
from nms_onnx.verification.runtimes import OpenVino
from tests import builders
from tests.pipeline.int8.quantisers import save_scenes, scene_tensor, static_int8
from tests.support import DEMO


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def quantised(scenes):
    return nms_onnx.append(DEMO, int8=scenes, target="openvino")


@pytest.fixture(scope="module")
def restated():
    return nms_onnx.append(static_int8(onnx.load(DEMO), activations="QInt8"), target="openvino", verify=False)


@pytest.mark.parametrize("kind", ["quantised", "restated"])
def test_int8_finds_what_float_does_with_fused_kernels(kind, require, request):
    require("openvino")
    result, engine = request.getfixturevalue(kind), OpenVino(threads=1)
    run = engine.open(result.loaded)
    outputs = run({"images": scene_tensor(100)})
    rows = (outputs[name][0, : outputs["num_dets"].item()] for name in ("det_boxes", "det_scores", "det_classes"))
    found, expected = Detections(*rows), Detector(nms_onnx.inspect(DEMO).model)(make_scene(100).image)
    assert count_matches(expected, found) >= max(len(expected), len(found)) - 1 > 5
    kernels = engine._request(result.loaded, frozenset()).get_compiled_model().get_runtime_model().get_ops()
    layers = [kernel.get_rt_info() for kernel in kernels]
    convolutions = [layer for layer in layers if layer["layerType"].astype(str) == "Convolution"]
    in_integers = [layer for layer in convolutions if layer["runtimePrecision"].astype(str) == "u8"]
    fused = [layer for layer in in_integers if "Mul" in layer["originalLayersNames"].astype(str)]
    assert len(fused) > len(convolutions) / 2


def test_our_own_int8_cannot_change_its_runtime(quantised, scenes):
    assert nms_onnx.inspect(quantised, conf=0.4).settings.target == "openvino"
    with pytest.raises(InputError, match="Start from the original"):
        nms_onnx.inspect(quantised, target="cpu")
    for_cpu = nms_onnx.inspect(static_int8(builders.yolov8(), size=(96, 64)))
    for options in ({}, {"int8": scenes}):
        with pytest.raises(InputError, match="Start from the original"):
            nms_onnx.append(for_cpu, target="openvino", **options)
    assert nms_onnx.inspect(for_cpu, target="openvino", dequantise=True).settings.target == "openvino"


def test_in_float_it_is_the_graph_for_cpu():
    options = {"layout": "flat", "method": "soft", "input": "image", "tile": (200, 200), "mean": 0, "std": 255}
    for_cpu, ours = (nms_onnx.inspect(builders.yolov8(), target=name, **options) for name in ("cpu", "openvino"))
    assert ours.model.graph == for_cpu.model.graph


def test_thresholds_that_it_could_not_be_fed_are_refused():
    with pytest.raises(InputError, match="takes for constants"):
        nms_onnx.inspect(DEMO, target="openvino", runtime_thresholds=True)
