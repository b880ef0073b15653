"""Probes of small networks, and their outputs."""

import numpy as np

from nms_onnx.ir.editor import Editor
from nms_onnx.passes.sizing import write_constants
from tests.support import runner, traced_network


def simplified(model):
    """With its grids and shapes stored, as onnxslim leaves a fixed export."""
    traced = traced_network(model)
    editor = Editor(traced.proto)
    write_constants(editor, traced)
    return editor.finish()


def assert_same_outputs(model, expected, size, batch=1, tolerance=1e-4):
    name = expected.graph.input[0].name
    images = np.random.default_rng(5).random((batch, 3, *size[::-1]), np.float32)
    found = runner(model)(**{name: images})
    for output, values in runner(expected)(**{name: images}).items():
        assert (found[output].shape, found[output].dtype) == (values.shape, values.dtype), output
        np.testing.assert_allclose(found[output], values, tolerance, tolerance, err_msg=output)


def operators(model):
    return [node.op_type for node in model.graph.node]


def spoil_first_layer(editor):
    """Change every output a little, as a faulty rewrite might."""
    name = next(node for node in editor.nodes if node.op_type == "Tanh").output[0]
    editor.replace(name, editor.detach(name) * 0.8)
