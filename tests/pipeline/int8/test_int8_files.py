"""Files that are already int8: computed in float, or pushed down as they are."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nms_onnx
from nms_onnx import Detector, VerificationError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir.editor import Editor
from nms_onnx.passes import dequantise as dynamic_pass
from nms_onnx.passes.small_weights import store_as_bytes
from nms_onnx.reference.matching import count_matches
from tests import builders
from tests.pipeline.int8.quantisers import dynamic_int8, kernels_of, operators, scene_tensor, static_int8
from tests.pipeline.int8.valgrind import needs_another_cpu, run_without_vnni
from tests.support import DEMO, runner, saved, traced_network

SMALL = (96, 64)


def assert_same_objects(model, other):
    for scene in map(make_scene, range(50, 53)):
        ours, theirs = Detector(model)(scene.image), Detector(other)(scene.image)
        assert len(ours) > 2 and count_matches(ours, theirs) >= max(len(ours), len(theirs)) - 1


@pytest.fixture(scope="module")
def dynamic():
    return dynamic_int8(onnx.load(DEMO))


def test_dynamic_int8_runs_in_float_from_a_small_file(dynamic, tmp_path):
    result, as_found = nms_onnx.append(dynamic), nms_onnx.inspect(dynamic, dequantise=False)
    assert operators(as_found.model)["ConvInteger"] and not as_found.pushdown.convolutions
    assert result.pushdown.convolutions and not result.pushdown.fell_back
    assert result.model.ByteSize() < 1.2 * dynamic.ByteSize()
    assert_same_objects(result.model, as_found.model)

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    ort.InferenceSession(result.model.SerializeToString(), options)
    loaded = onnx.load(tmp_path / "loaded.onnx")
    weights = {tensor.name for tensor in loaded.graph.initializer}
    assert not operators(loaded).keys() & {"ConvInteger", "DynamicQuantizeLinear", "DequantizeLinear"}
    assert all(node.input[1] in weights for node in loaded.graph.node if node.op_type in ("Conv", "Gemm"))


def test_other_targets_keep_dynamic_int8_unless_asked():
    model = dynamic_int8(builders.yolov8())
    assert operators(nms_onnx.inspect(model, target="gpu").model)["ConvInteger"]
    assert not operators(nms_onnx.inspect(model, target="gpu", dequantise=True).model)["ConvInteger"]


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_matrix_products(weights, per_channel):
    net = builders.Net(strides=(8,))
    rows = net.rows(net.levels[0], builders.FEATURES)
    mixed = rows @ net.random.normal(0.2, 1, (builders.FEATURES, builders.FEATURES)).astype(np.float32)
    original = net.model([mixed @ rows.transpose(0, 2, 1)])
    model = dynamic_int8(original, weights, per_channel=per_channel)
    assert operators(model)["MatMulInteger"]
    in_float = traced_network(model).proto
    assert operators(in_float)["MatMul"] == 2 and not operators(in_float)["DynamicQuantizeLinear"]
    expected, found = (runner(each)(images=scene_tensor(0, SMALL))["output0"] for each in (original, in_float))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_wrong_weights_are_caught(monkeypatch):
    model = dynamic_int8(builders.yolov8())
    monkeypatch.setattr(dynamic_pass, "real_values", lambda integers, scale, zero, axis: integers * scale)
    with pytest.raises(VerificationError, match="more than rounding explains"):
        nms_onnx.inspect(model, dequantise=True)
    left = nms_onnx.inspect(model)
    assert operators(left.model)["ConvInteger"] and any("left the dynamic int8" in note for note in left.notes)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_static_int8_in_float_gets_its_dropped_activations_back(form):
    net = builders.Net(strides=(8,))
    x = net.conv(net.levels[0], 8, 8, 3, gain=2).apply("Relu")
    x = net.conv(x.apply("MaxPool", kernel_shape=[2, 2]), 8, 8, 3, gain=9).apply("Clip", 0.0, 6.0)
    original = net.model([net.conv(net.g.concat([x, x.apply("Sigmoid")], 1), 16, 4)])
    model = static_int8(original, form, SMALL, per_channel=True)
    assert not operators(model).keys() & {"Relu", "Clip"}
    assert operators(traced_network(model).proto)["QuantizeLinear"]  # not by default
    in_float = traced_network(model, dequantise=True).proto
    assert not [name for name in operators(in_float) if "Linear" in name]
    expected, found = (runner(each)(images=scene_tensor(0, SMALL))["output0"] for each in (original, in_float))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(("build", "activations"), [(builders.yolov8, "QInt8"), (builders.yolox, "QUInt8")])
def test_pushdown_goes_through_static_int8(build, activations, always_push):
    model = static_int8(build(), size=SMALL, activations=activations, per_channel=True)
    result = nms_onnx.append(model, mean=0, std=255)  # as it was calibrated
    assert result.verification.detections and not result.pushdown.fell_back
    assert len(result.pushdown.convolutions) >= 6


@pytest.mark.parametrize("seed", range(6))
def test_small_weights_keep_their_values(seed):
    random = np.random.default_rng(seed)
    shape = [(1, 1), (1, 24), (200, 1)][seed % 3]
    on_steps = (random.integers(0, 256, (200, 24)) - random.integers(256)).astype(np.float32)
    if shape == (200, 1):
        on_steps, shape = on_steps.T.copy(), (24, 1)
    on_steps *= random.uniform(1e-4, 1, shape).astype(np.float32)
    anything = random.normal(size=on_steps.shape).astype(np.float32)
    net = builders.Net()
    identity = net.g.tensor("images").reshape(-1).slice(0, 1, 0) * 0.0 + np.eye(len(on_steps), dtype=np.float32)
    small = store_as_bytes(net.model([identity @ on_steps, identity @ anything]))
    kinds = [tensor.data_type for tensor in small.graph.initializer if tuple(tensor.dims) == on_steps.shape]
    assert sorted(kinds) == [onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8]
    found = runner(small)(images=scene_tensor(0, SMALL))
    np.testing.assert_allclose(found["output0"], on_steps, rtol=3e-7)
    np.testing.assert_array_equal(found["output1"], anything)


def test_verification_forgives_one_step_in_a_few_boxes_and_nothing_more(always_push):
    model = static_int8(builders.yolov8(), size=SMALL, op_types_to_quantize=["Conv"])
    written = nms_onnx.inspect(model, conf=0.01, dequantise=False).model

    def damaged(rows, steps):
        """With a bin of a last box convolution moved by so many `steps`, in its first `rows`."""
        editor = Editor(written)
        product = next(node for node in reversed(editor.nodes) if node.op_type == "Gemm")
        divisor = next(node.input[1] for node in editor.nodes if product.output[0] in node.input)
        name, is_moved = product.output[0], np.arange(editor.array(product.input[2]).size) == 3
        values = editor.detach(name)
        first = (editor.g.arange(values.dim(0)) < rows).cast(onnx.TensorProto.FLOAT).unsqueeze(1)
        editor.replace(name, values + first * np.float32(is_moved * steps * editor.array(divisor)))
        return editor.finish()

    assert "a few boxes differ" in " ".join(nms_onnx.verify(model, damaged(1, 1)).notes)
    for rows, steps in ((1000, 1), (1, 60)):
        with pytest.raises(VerificationError, match="more than the tolerance"):
            nms_onnx.verify(model, damaged(rows, steps))


def test_signed_int8_that_is_left_as_it_is_keeps_its_kernels():
    """The other kernels would change the results by more than verification allows."""
    model = static_int8(builders.yolov8(), size=SMALL, activations="QInt8", op_types_to_quantize=["Conv"])
    assert not any("int8 SiLU" in note for note in nms_onnx.inspect(model, dequantise=False).notes)


def test_a_float_silu_between_int8_layers_is_fused(tmp_path):
    model = static_int8(builders.yolov8(), size=SMALL, op_types_to_quantize=["Conv"])
    as_found, ours = (kernels_of(nms_onnx.append(model, pushdown=each).model, tmp_path) for each in (False, True))
    assert ours["QuickGelu"] > as_found["QuickGelu"] == 0


def test_integer_outputs_without_their_scale_are_refused():
    editor = Editor(static_int8(builders.yolov5(raw=True), "QOperator", SMALL))
    dequantisers = [editor.made_by[editor.made_by[output.name].input[0]] for output in editor.outputs]
    editor.set_outputs([node.input[0] for node in dequantisers])
    with pytest.raises(nms_onnx.InputError, match="quantised integers, without the scale"):
        nms_onnx.inspect(editor.finish(), head="yolov5-raw")


@needs_another_cpu
def test_a_cpu_without_vnni_writes_the_same_file(tmp_path):
    """On that CPU, ONNX Runtime's usual kernels saturate with these weights, which the script checks first."""
    path = saved(static_int8(builders.yolov8(size=(64, 64)), size=(64, 64), per_channel=True), tmp_path / "int8.onnx")
    script = f"""
import sys, numpy as np, nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.emit.pushdown import costs
feeds = {{"images": np.ones((1, 3, 64, 64), np.float32)}}
usual, exact = (open_session({str(path)!r}, threads=1, exact_int8=each).run(None, feeds)[0] for each in (False, True))
print(np.array_equal(usual, exact))
with costs.use_costs(costs.ALWAYS_PUSH):
    result = nms_onnx.append({str(path)!r}, sys.argv[1], dequantise=False)
print(result.pushdown.applied, result.record.may_saturate)
"""
    here, there = tmp_path / "here.onnx", tmp_path / "there.onnx"
    assert subprocess.check_output([sys.executable, "-c", script, here], text=True).split() == ["True"] * 3
    assert run_without_vnni(script, there).split() == ["False", "True", "True"]
    assert here.read_bytes() == there.read_bytes()
