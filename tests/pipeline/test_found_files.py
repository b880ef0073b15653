"""Models as they are found. Each must give the detections of the clean model."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

import nms_onnx
from nms_onnx import InputError
from nms_onnx.ir import loading, topology
from nms_onnx.ir.quantisation import FloatTwins
from tests import builders
from tests.support import assert_proven, runner, saved

pytestmark = pytest.mark.usefixtures("always_push")
IMAGES = np.random.default_rng(0).random((1, 3, 64, 96), np.float32)


def assert_like_clean(result, clean=None, tolerance=1e-3, **feeds):
    assert_proven(result, pushed=False)
    expected = runner(nms_onnx.inspect(clean or builders.yolov8(), pushdown=False).model)(images=IMAGES)
    outputs = runner(result.path or result.model)(**{result.record.input.name: IMAGES}, **feeds)
    assert expected["num_dets"].all()
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[name], values, atol=tolerance, err_msg=name)


def after_output(network, make_nodes):
    """Put nodes from `inner` to the output's name after the model's first output."""
    name = network.graph.output[0].name
    topology.producers(network.graph.node)[name].output[0] = "inner"
    network.graph.node.extend(make_nodes(name))
    return network


def test_weights_listed_as_inputs():
    network = builders.yolov8()
    network.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in network.graph.initializer
    )
    result = nms_onnx.append(network)
    assert list(result.inputs) == ["images"]
    assert_like_clean(result)


@pytest.mark.parametrize("opset", [9, 10])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets_are_raised(opset, mode):
    net = builders.Net(opset=opset, strides=(16,))
    features = net.levels[0].apply("Upsample" if opset == 9 else "Resize", np.float32([1, 1, 2, 2]), mode=mode)
    network = net.model([net.branch(features, 64 + 3, bias=-1.0)])
    network.ir_version = 4
    result = nms_onnx.append(network, head={"base": "yolov8-raw"})
    assert_proven(result)
    assert (topology.opset_of(result.model), result.model.ir_version) == (11, 6)
    assert f"raised the opset from {opset} to 11" in str(result.notes)


def test_unsorted_nodes():
    network = builders.yolov8()
    nodes = list(network.graph.node)[::-1]
    network.graph.ClearField("node")
    network.graph.node.extend(nodes)
    assert_like_clean(nms_onnx.append(network))


def test_names_that_collide_with_ours():
    network = builders.yolov8()
    made = list(topology.producers(network.graph.node))
    taken = [
        "det_boxes",
        "conf_threshold",
        "nms/gate/Less",
        "nms/constant",
        "nms1/filter/Where",
        "det_boxes_1",
        "image",
    ]
    topology.rename(
        network.graph, dict(zip(made, taken, strict=False)) | {"output0": "num_dets", "images": "det_scores"}
    )
    assert_like_clean(nms_onnx.append(network, runtime_thresholds=True))
    onnx.checker.check_model(nms_onnx.append(network, input="image").model, full_check=True)


def test_a_subgraph_that_reads_the_head():
    def branch(name):
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
        return helper.make_graph([helper.make_node("Identity", ["inner"], [name])], name, [], outputs)

    network = after_output(
        builders.yolov8(),
        lambda name: [
            helper.make_node("If", ["yes"], [name], then_branch=branch("det_boxes"), else_branch=branch("b"))
        ],
    )
    network.graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
    result = nms_onnx.append(network)
    assert "no rule for If" in str(result.pushdown.stops)
    assert_like_clean(result)


def test_local_functions():
    network = builders.yolov8()
    body = [helper.make_node("Sigmoid", ["x"], ["y"])]
    network.functions.append(helper.make_function("mine", "Squash", ["x"], ["y"], body, network.opset_import))
    network.opset_import.add(domain="mine", version=1)
    for node in network.graph.node:
        if node.op_type == "Sigmoid":
            node.op_type, node.domain = "Squash", "mine"
    result = nms_onnx.append(network)
    assert result.pushdown.convolutions
    assert_like_clean(result)


def test_extra_inputs_stay_inputs():
    network = after_output(builders.yolov8(), lambda name: [helper.make_node("Mul", ["inner", "gain"], [name])])
    network.graph.input.insert(0, helper.make_tensor_value_info("gain", TensorProto.FLOAT, [1, 1]))
    assert_like_clean(nms_onnx.append(network), gain=np.ones((1, 1), np.float32))


def test_wrong_declared_shapes():
    network = builders.yolov8()
    network.graph.output[0].CopyFrom(helper.make_tensor_value_info("output0", TensorProto.FLOAT, [1, 84, 8400]))
    network.graph.value_info.append(helper.make_tensor_value_info("host/Tanh", TensorProto.FLOAT, [1, 2, 3, 4]))
    assert_like_clean(nms_onnx.append(network))


def test_a_batch_that_is_only_declared_free_is_freed():
    network = builders.yolov5()
    network.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    result = nms_onnx.append(network)
    assert result.inputs == {"images": "float32 [batch,3,64,96]"}
    assert_like_clean(result, builders.yolov5())


def test_an_uncommon_size_that_is_only_declared_free_needs_stating():
    network = builders.ultraface()
    for dim in network.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = "side"
    with pytest.raises(InputError, match="give the size that it was exported at"):
        nms_onnx.append(network)
    assert_like_clean(nms_onnx.append(network, size="96x64"), builders.ultraface())


def test_float16():
    network = builders.in_float16(builders.yolov5())
    result = nms_onnx.append(network)
    assert_proven(result)
    assert result.pushdown.convolutions
    assert result.outputs["det_boxes"].startswith("float32")
    assert result.verification.tolerance == "float16"


def quantised_output(network, scale, dequantise=True):
    network.graph.initializer.extend(
        [numpy_helper.from_array(np.float32(scale), "scale"), numpy_helper.from_array(np.uint8(0), "zero")]
    )

    def nodes(name):
        yield helper.make_node("QuantizeLinear", ["inner", "scale", "zero"], ["rounded" if dequantise else name])
        yield from [helper.make_node("DequantizeLinear", ["rounded", "scale", "zero"], [name])] * dequantise

    network.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT if dequantise else TensorProto.UINT8
    return after_output(network, nodes)


@pytest.mark.parametrize("dequantise", [True, False])
@pytest.mark.parametrize("family", ["yolov8", "yolov5"])
def test_scores_rounded_away_are_read_upstream(family, dequantise):
    build = builders.FAMILIES[family]
    result = nms_onnx.append(quantised_output(build(), 2.5, dequantise))
    assert "rounded the scores to steps of 2.5" in str(result.notes)
    assert_like_clean(result, build())


def test_a_wrong_recovery_is_caught(monkeypatch):
    monkeypatch.setattr(FloatTwins, "_clip", lambda twins, values, *_: values * 0.5)
    with pytest.raises(nms_onnx.VerificationError, match="without its rounding"):
        nms_onnx.inspect(quantised_output(builders.yolov8(), 2.5))


def test_scores_that_cannot_be_recovered_are_refused():
    net, scale = builders.Net(), [np.float32(2.5), np.uint8(0)]
    logits = net.branch(net.levels[0], 3, bias=-9.0).reshape(1, 3, -1)
    grid = net.cells(net.levels[0]).reshape(1, 2, -1) * 8.0 + logits.slice(0, 2, 1) * 0.0
    joined = net.g.concat([grid, grid * 0.0 + 30.0, logits.apply("Sigmoid") * 0.9], 1)
    network = net.model([joined.apply("QuantizeLinear", *scale).apply("DequantizeLinear", *scale)])
    with pytest.raises(InputError, match="cannot be recovered"):
        nms_onnx.append(network, head="yolov8")


@pytest.mark.parametrize(("form", "operators"), [("QOperator", ["Conv"]), ("QOperator", None), ("QDQ", None)], ids=str)
@pytest.mark.parametrize("family", ["yolov8", "yolov5", "yolox"])
def test_models_that_onnxruntime_quantised(family, form, operators, tmp_path):
    images = IMAGES * (255 if family == "yolox" else 1)
    reader = SimpleNamespace(get_next=partial(next, iter([{"images": images}]), None))
    clean = nms_onnx.inspect(builders.FAMILIES[family]())
    source = saved(onnx.shape_inference.infer_shapes(builders.FAMILIES[family]()), tmp_path / "float.onnx")
    quantize_static(
        source, tmp_path / "int8.onnx", reader, QuantFormat[form], operators, activation_type=QuantType.QUInt8
    )
    result = nms_onnx.append(tmp_path / "int8.onnx")
    assert_proven(result, pushed=False)
    assert result.head == clean.head
    best = [runner(each.model)(images=images)["det_scores"][0, 0] for each in (result, clean)]
    assert best[0] == pytest.approx(best[1], abs=0.08)
    with pytest.raises(InputError, match="does not fit"):
        nms_onnx.inspect(tmp_path / "int8.onnx", head="yolov5" if family == "yolov8" else "yolov8")


def test_one_free_side_is_fixed_and_said_so():
    network = builders.yolov8(size=None)
    network.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 64
    assert "fixed the network's size at 640x64" in str(nms_onnx.inspect(network).notes)


@pytest.fixture
def external(tmp_path):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / "model.onnx"
    onnx.save(builders.yolov8(), path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    return path


def test_external_data_becomes_one_file(external, tmp_path):
    result = nms_onnx.append(external, tmp_path / "out.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.onnx"]
    assert_like_clean(result)
    with pytest.raises(InputError, match="would replace the input"):
        nms_onnx.append(external, external.with_name("weights.bin"))


def test_a_model_too_large_for_one_file_keeps_external_data(external, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "ONE_FILE_BYTES", 8 * 4000)
    result = nms_onnx.append(external, tmp_path / "out.onnx")
    assert nms_onnx.verify(external, result.path).detections
    external.with_name("weights.bin").unlink()
    assert (tmp_path / "out.onnx.data").exists()
    assert_like_clean(result)


def test_one_channel_input(tmp_path):
    network = builders.yolov8()
    topology.rename(network.graph, {"images": "three"})
    network.graph.node.insert(0, helper.make_node("Concat", ["images"] * 3, ["three"], axis=1))
    network.graph.input[0].CopyFrom(helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 1, 64, 96]))
    assert_proven(nms_onnx.append(saved(network, tmp_path / "grey.onnx"), input="image", frame_format="bgr"))
