"""Every node that is added for an accelerator, against what its runtimes take."""

import tomllib
from pathlib import Path

import onnx
import pytest

import nms_onnx
from tests import builders
from tests.emit.accelerated import CASES, accelerated

ALLOWED = tomllib.loads(Path(__file__).with_name("allowed_operators.toml").read_text())


def unlisted(model, runtime):
    """The (operator, type) of each added node that `runtime` is not known to take."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    inputs = {value.name for value in graph.input}
    from_data, found = set(inputs), set()
    for node in graph.node:
        reads_data = node.op_type != "Shape" and not from_data.isdisjoint(node.input)
        if reads_data:
            from_data.update(node.output)
        if not node.name.startswith("nms"):
            continue
        judged = node.input[1 if node.op_type == "Where" else 0]
        kind = onnx.TensorProto.DataType.Name(types[judged]).lower()
        listed = runtime.get(kind, "").split() if kind != "uint8" or judged in inputs else []
        if node.op_type not in listed and (reads_data or node.op_type not in runtime.get("on_sizes", "").split()):
            found.add((node.op_type, kind))
    return found


def assert_allowed(model, target):
    assert {name: found for name, runtime in ALLOWED[target].items() if (found := unlisted(model, runtime))} == {}


@pytest.mark.parametrize("target", ALLOWED)
@pytest.mark.parametrize("case", CASES)
def test_appended_nodes_are_allowed(case, target):
    assert_allowed(accelerated(case, target).model, target)


@pytest.mark.parametrize("options", [{}, {"input": "image"}], ids=str)
def test_free_sizes_are_allowed(options):
    network = builders.yolov8_raw(batch=None, size=None)
    assert_allowed(nms_onnx.append(network, target="gpu", verify=False, **options).model, "gpu")


@pytest.mark.parametrize(("target", "shape"), [("gpu", None), ("gpu", (2, 50, 3)), ("npu", (2, 50, 3))])
@pytest.mark.parametrize("options", [{}, {"method": "matrix", "class_conf": {1: 0.5}}], ids=str)
def test_standalone_nodes_are_allowed(target, shape, options):
    assert_allowed(nms_onnx.build(target=target, shape=shape, verify=False, **options).model, target)


def test_the_cpu_graph_would_not_pass():
    model = nms_onnx.append(builders.yolov8(), input="image", verify=False).model
    assert unlisted(model, ALLOWED["gpu"]["TensorRT"]) >= {("NonMaxSuppression", "float"), ("If", "bool")}
