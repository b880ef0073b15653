"""Bringing any network into the form that the quantiser starts from: plain float32, with every constant a weight."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.sessions import CPU, reason
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.quantisation import PER_CHANNEL_OPSET, operand_of, rounding_of
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.canonicalise import raise_opset
from nms_onnx.passes.dequantise import remove_int8
from nms_onnx.passes.runner import PassResult, run_pass

_HALF = TensorProto.FLOAT16
_INTEGER_OPERATORS = ("Quantize", "DynamicQuantize", "QLinear", "QGemm", "ConvInteger", "MatMulInteger")


def prepare_for_quantiser(traced: TracedModel) -> TracedModel:
    traced = remove_int8(traced)
    for node in topology.all_nodes(traced.proto):
        if node.op_type.startswith(_INTEGER_OPERATORS):
            raise InputError(
                f"{traced.label} is quantised in a form that cannot be undone: it holds a {node.op_type} node. "
                + Message("Leave out {--int8}, or start from the float model.")
            )
    traced = run_pass(traced, with_plain_scaling)
    traced = run_pass(traced, in_float32)
    traced = run_pass(traced, partial(raise_opset, wanted=PER_CHANNEL_OPSET))
    return run_pass(traced, with_constants_folded)


def with_plain_scaling(traced: TracedModel) -> PassResult | None:
    """A DequantizeLinear of uint8 pixels as arithmetic. The quantiser would take its result for one of its own."""
    nodes = [node for node in traced.made_by.values() if node.op_type == "DequantizeLinear"]
    if not nodes:
        return None
    editor = Editor(traced.proto, "scaling")
    for node in nodes:
        rounding = rounding_of(traced, operand_of(node))
        if rounding is not None and traced.types.get(node.output[0]) == FLOAT:
            values = editor.tensor(node.input[0]).cast(FLOAT)
            editor.replace(node.output[0], (values - float(rounding.zero)) * rounding.step)
    return PassResult(editor.finish())


def in_float32(traced: TracedModel) -> PassResult | None:
    """A float16 network computed in float32. Its inputs keep their type."""
    if _HALF not in traced.types.values():
        return None
    editor = Editor(traced.proto, "float32")
    for name, tensor in traced.weights.items():
        if tensor.data_type == _HALF:
            editor.replace(name, editor.array(name).astype(np.float32))
    halves = {value.name for value in editor.inputs if value.type.tensor_type.elem_type == _HALF}
    for node in editor.all_nodes():
        for key, value in topology.attributes(node).items():
            if key in ("to", "dtype") and value == _HALF:
                editor.set_attributes(node, **{key: FLOAT})
            elif isinstance(value, TensorProto) and value.data_type == _HALF:
                wide = numpy_helper.from_array(numpy_helper.to_array(value).astype(np.float32))
                editor.set_attributes(node, **{key: wide})
        for index, name in enumerate(node.input):
            if name in halves:
                editor.set_input(node, index, editor.tensor(name).cast(FLOAT))
    for output in editor.outputs:
        if output.type.tensor_type.elem_type == _HALF:
            output.type.tensor_type.elem_type = FLOAT
    return PassResult(editor.finish(), ["what is not int8 is computed in float32 instead of float16"])


def with_constants_folded(traced: TracedModel) -> PassResult:
    """Batch normalisation, scales and shifts go inside the convolutions. ONNX Runtime does the work."""
    with TemporaryDirectory(prefix="nms-onnx-") as folder:
        options = ort.SessionOptions()
        options.log_severity_level = 4  # fatal errors only
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard operators only
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        try:
            ort.InferenceSession(traced.proto.SerializeToString(), options, providers=[CPU])
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(
                Message(
                    "cannot simplify {} for {--int8}: {}\nCheck that {} has room for a copy of the model.",
                    traced.label,
                    reason(error),
                    Path(folder).parent,
                )
            ) from error
        return PassResult(with_nodes_of(traced.proto, onnx.load(options.optimized_model_filepath)))


def with_nodes_of(model: onnx.ModelProto, rewritten: onnx.ModelProto) -> onnx.ModelProto:
    """`model` computing as `rewritten` does, without the metadata and imports that tools leave behind."""
    editor = Editor(model)
    editor.nodes = list(rewritten.graph.node)
    editor.weights = {tensor.name: tensor for tensor in rewritten.graph.initializer}
    return editor.finish()
