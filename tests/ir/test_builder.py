"""Builder expressions must compute what the NumPy that they read like does, at every opset."""

import numpy as np
import onnx
import pytest
from onnx import helper

from nms_onnx.ir.builder import FLOAT, INT64, Builder, is_one
from nms_onnx.ir.editor import declare_value
from tests.support import newest_opset, runner

X = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32)

EXPRESSIONS = {
    "arithmetic": (lambda x: (1.0 - x * 2.0) / 4.0 + x**2, (1 - X * 2) / 4 + X**2),
    "where": (lambda x: x.g.where((x > 0.0) & ~(x > 1.0), x, -1.0), np.where((X > 0) & (X <= 1), X, -1)),
    "sum": (lambda x: x.sum(1), X.sum(1, keepdims=True)),
    "max": (lambda x: x.max(0, keep=False), X.max(0)),
    "axes": (lambda x: x.unsqueeze(0).transpose(2, 0, 1).squeeze(1), X.T),
    "reshapes": (lambda x: x.reshape(3, 4).reshape(0, 2, 2).reshape(x.dim(1), -1), X.reshape(6, 2)),
    "slice and pad": (lambda x: x.slice(1, 3, 1).pad([0, 1], [1, 0]), np.pad(X[:, 1:3], [(0, 1), (1, 0)])),
    "top": (lambda x: x.take_along(x.top(2)[1], 1), -np.sort(-X)[:, :2]),
    "integers": (lambda x: x.g.arange(x.g.smaller(x.dim(1), 5)) % 3, np.arange(5) % 3),
    "nonzero": (lambda x: (x.take(0) > 0.0).cast(INT64).nonzero(), np.flatnonzero(X[0] > 0)),
}


@pytest.mark.parametrize("opset", [11, 13, 18, "newest"])
def test_expressions(opset):
    g = Builder(newest_opset() if opset == "newest" else opset)
    for name, (expression, _) in EXPRESSIONS.items():
        g.named(expression(g.tensor("x")).cast(FLOAT), name)
    outputs = [declare_value(name, FLOAT, expected.shape) for name, (_, expected) in EXPRESSIONS.items()]
    graph = helper.make_graph(g.nodes, "test", [declare_value("x", FLOAT, X.shape)], outputs, g.initializers)
    opsets = [helper.make_opsetid("", g.opset)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
    onnx.checker.check_model(model, full_check=True)
    for name, found in runner(model)(x=X).items():
        np.testing.assert_allclose(found, EXPRESSIONS[name][1], 1e-5, 1e-6, err_msg=name)


def test_an_operation_is_written_once_and_a_neutral_one_never():
    g = Builder(17)
    x = g.tensor("x")
    assert x * 2.0 is x * 2.0
    assert (x + 0) * 1 is x.transpose(0, 1) is x
    assert (len(g.nodes), len(g.initializers)) == (1, 1)


def test_splits_into_different_counts_are_different():
    g = Builder(17)
    assert [len(g.op_outputs("Split", count, g.tensor("x"))) for count in (2, 3)] == [2, 3]


def test_a_tensor_is_no_truth_value():
    length = Builder(17).tensor("x").dim(0)
    assert (is_one(1), is_one(length)) == (True, False)
    with pytest.raises(TypeError, match="is None"):
        bool(length)


def test_a_named_constant_is_not_shared():
    g = Builder(17)
    assert g.constant(0.5) is g.constant(0.5) is not g.constant(0.5, "threshold")
