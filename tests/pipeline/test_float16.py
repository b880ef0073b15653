"""`--float16`: half the file, the same detections, and the way back."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import nms_onnx
from nms_onnx import InputError, VerificationError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.small_weights import fits_float16
from nms_onnx.pipeline import emission
from nms_onnx.reference.matching import match_detections, nearness
from tests.importers.preprocessing.test_choice import in_its_weights
from tests.support import DEMO

SCENE = np.array(make_scene(3, zoom=2).image)


def types_by_node(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [(node, types.get(node.output[0])) for node in graph.node]


def convolution_types(model):
    return {kind for node, kind in types_by_node(model) if node.op_type == "Conv"}


def assert_same_detections(one, other):
    expected, got = (nms_onnx.Detector(each, threads=1)(SCENE) for each in (one, other))
    same = (match_detections(expected, got, nearness(0.5), 0.01) >= 0).sum()
    assert same >= max(len(expected), len(got), 10) - 1  # one may lie on a threshold


@pytest.mark.parametrize("options", [{}, {"target": "gpu"}, {"target": "npu", "frame": 640}, {"tile": 320}], ids=str)
def test_it_halves_the_weights_and_can_be_taken_back(options):
    options = {"input": "image", "conf": 0.6} | options
    full = nms_onnx.append(DEMO, verify=False, **options)
    half = nms_onnx.append(DEMO, float16=True, verify="tile" not in options, **options)
    weights = sum(tensor.ByteSize() for tensor in onnx.load(DEMO).graph.initializer)
    assert full.model.ByteSize() - half.model.ByteSize() > 0.45 * weights
    assert half.outputs == full.outputs
    assert_same_detections(full, half)
    back = nms_onnx.append(half, float16=False, verify="tile" not in options)
    assert all(tensor.data_type != TensorProto.FLOAT16 for tensor in topology.all_tensors(back.model))
    assert_same_detections(full, back)


def test_only_a_gpu_computes_in_float16_and_only_the_network():
    on_gpu = nms_onnx.append(DEMO, float16=True, target="gpu", input="image", verify=False)
    assert convolution_types(on_gpu.model) >= {TensorProto.FLOAT16}
    halves = [node for node, kind in types_by_node(on_gpu.model) if kind == TensorProto.FLOAT16]
    assert not [node for node in halves if node.name.startswith("nms/") or node.op_type == "TopK"]
    assert convolution_types(nms_onnx.append(on_gpu, target="cpu").model) == {TensorProto.FLOAT}


def test_values_that_would_overflow_stay_in_float32():
    editor = Editor(onnx.load(DEMO))
    first = next(node.output[0] for node in editor.nodes if node.op_type == "Conv")
    editor.replace(first, editor.detach(first) * 30000.0 * 4.0 / 4.0 / 30000.0)
    model = nms_onnx.append(editor.finish(), float16=True, target="gpu", verify=False).model
    assert {kind for node, kind in types_by_node(model) if node.name.startswith("edit/")} == {TensorProto.FLOAT}
    assert TensorProto.FLOAT16 in convolution_types(model)


@pytest.mark.parametrize(("scale", "fits"), [(1, True), (1e-3, True), (1e-7, False), (1e6, False), (np.nan, False)])
def test_weights_outside_its_range_are_left(scale, fits):
    assert fits_float16(np.random.default_rng(0).normal(0, 1, 999).astype(np.float32) * np.float32(scale)) == fits


def test_appending_again_changes_nothing():
    half = nms_onnx.append(DEMO, float16=True, input="image", verify=False)
    assert nms_onnx.append(half, conf=0.4).model.ByteSize() == pytest.approx(half.model.ByteSize(), rel=0.01)


def test_a_copy_that_finds_other_objects_is_not_saved(monkeypatch, tmp_path):
    def damage(model):
        tensor = next(each for each in model.graph.initializer if len(each.dims) == 4)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(0.7), tensor.name))
        return model

    monkeypatch.setattr(emission, "store_as_float16", damage)
    with pytest.raises(VerificationError, match="float16 and float32 agree on only"):
        nms_onnx.append(DEMO, tmp_path / "half.onnx", float16=True)
    assert not list(tmp_path.iterdir())


def test_verify_compares_it_with_its_original():
    half = nms_onnx.append(DEMO, float16=True, verify=False)
    assert "float16 and float32 agree on" in nms_onnx.verify(DEMO, half).checked[-1]
    with pytest.raises(VerificationError, match="agree on only"):
        nms_onnx.verify(in_its_weights(onnx.load(DEMO), 0.5), half)


def test_what_it_cannot_go_with(tmp_path):
    make_scene(3).image.save(tmp_path / "scene.png")
    with pytest.raises(InputError, match=r"int8 weights are smaller still\. Give float16=False"):
        nms_onnx.append(DEMO, float16=True, int8=tmp_path)
    with pytest.raises(InputError, match="does not apply to `split`"):
        nms_onnx.split(DEMO, tmp_path, float16=True)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_yolo11n_keeps_its_ap(zoo, target):
    path, photos = zoo / "models" / "yolo11n_fp32_640.onnx", sorted((zoo / "coco" / "images").iterdir())[:32]
    models = [nms_onnx.append(path, size=320, target=target, float16=each, verify=False) for each in (False, True)]
    full, half = nms_onnx.evaluate(models, photos, zoo / "coco" / "instances.json")
    assert half.ap == pytest.approx(full.ap, abs=0.2)
    assert models[1].model.ByteSize() < 0.52 * path.stat().st_size
