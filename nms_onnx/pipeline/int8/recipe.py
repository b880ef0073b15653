"""The scales of the chosen nodes. ONNX Runtime's quantiser does the rewriting (README.md beside this file)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from nms_onnx.core.errors import InputError, Message
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.ir.operators import FLOAT_CONVOLUTIONS
from nms_onnx.ir.quantisation import is_depthwise, weight_scales
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.runner import PassResult
from nms_onnx.pipeline.int8.calibration import Calibration
from nms_onnx.pipeline.int8.choice import COPIERS
from nms_onnx.pipeline.int8.starting import with_nodes_of
from nms_onnx.spec.targets import Target

Overrides = dict[str, list[dict[str, Any]]]  # by weight: what the quantiser is to use for each of its channels


class _Quantiser(QDQQuantizer):
    def _quantize_sharing_param_tensors(self) -> None:
        """ONNX Runtime loops for ever here if a tensor is to share a range that it has not made."""
        for name, wish in self.tensors_to_quantize.items():
            source = wish.quant_para_provider.input_name if wish.quant_para_provider else None
            if source not in self.quantized_value_map and source not in self.tensors_to_quantize:
                raise InputError(
                    Message("ONNX Runtime's quantiser cannot find a range for {!r}. Leave out {--int8}.", name)
                )
        super()._quantize_sharing_param_tensors()


def insert_quantisers(
    traced: TracedModel, chosen: Sequence[NodeProto], calibration: Calibration, device: Target
) -> PassResult:
    """The network with QuantizeLinear and DequantizeLinear around the `chosen` nodes."""
    editor = Editor(traced.proto, "int8")
    nodes = [editor.made_by[node.output[0]] for node in chosen]
    overrides: Overrides = {}
    for node in nodes:
        node.name = node.name or editor.g.fresh_name(node.op_type)  # the quantiser goes by names
        if node.op_type in FLOAT_CONVOLUTIONS:
            overrides |= _prepare_convolution(editor, node, calibration)
        elif node.op_type == "MatMul":
            matrix = editor.array(node.input[1])
            overrides |= _with_scales(editor, node, matrix, weight_scales(matrix.T, in_pairs=True), axis=1)
        else:
            for index, name in enumerate(node.input):
                if name in traced.weights and traced.types[name] == TensorProto.FLOAT:
                    _give(editor, node, index, editor.array(name))
    model = editor.finish()
    # With every type declared and this mark set, the quantiser writes no files and logs no warnings.
    model.graph.value_info.extend(
        declare_value(name, traced.types[name]) for name in traced.made_by if name in traced.types
    )
    add_infer_metadata(model)
    options: dict[str, Any] = {
        "TensorQuantOverrides": overrides,
        "ActivationSymmetric": device.symmetric_int8,
        "ForceQuantizeNoInputCheck": True,
        "OpTypesToExcludeOutputQuantization": ["MatMul"],
    }
    if device.symmetric_int8 or device.fuses_activations:  # only what a convolution reads is rounded
        options |= {"QuantizeBias": False, "OpTypesToExcludeOutputQuantization": list(FLOAT_CONVOLUTIONS)}
    ranges = {name: (np.float32(low), np.float32(high)) for name, (low, high) in calibration.ranges.items()}
    rewritten = _Quantiser(
        model,
        per_channel=True,
        reduce_range=False,  # `weight_scales` rules out saturation at less cost
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8 if device.symmetric_int8 else QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options=options,
    ).quantize_model()
    model = _read_shapes_from_integers(with_nodes_of(traced.proto, rewritten))
    return PassResult(_round_before_copying(model) if device.fuses_activations else model, inexact="it is quantised")


def _read_shapes_from_integers(model: ModelProto) -> ModelProto:
    """The quantiser gives even a Shape the float form of a tensor, which would then be computed for it alone."""
    editor = Editor(model)
    for node in editor.nodes:
        source = editor.made_by.get(node.input[0]) if node.op_type == "Shape" else None
        if source is not None and source.op_type == "DequantizeLinear":
            editor.set_input(node, 0, editor.tensor(source.input[0]))
    return editor.finish()


def _round_before_copying(model: ModelProto) -> ModelProto:
    """The quantiser also rounds what a Concat or the like gives. OpenVINO does that even where it changes nothing.

    So only those inputs are rounded whose scale or zero point is not yet the result's.
    """
    editor, readers = Editor(model), topology.readers(model.graph.node)

    def parameters(node: NodeProto) -> list[np.ndarray]:
        return [editor.array(name) for name in node.input[1:]]

    sources = topology.producers(model.graph.node)
    for node in editor.nodes:
        copier = editor.made_by.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
        if copier is None or copier.op_type not in COPIERS:
            continue
        for index, name in enumerate(copier.input if copier.op_type == "Concat" else copier.input[:1]):
            source = sources.get(name)
            if source is None or source.op_type != "DequantizeLinear" or parameters(source) != parameters(node):
                rounded = editor.tensor(name).apply("QuantizeLinear", *parameters(node))
                editor.set_input(copier, index, rounded.apply("DequantizeLinear", *parameters(node)))
        for reader in readers[node.output[0]]:
            if reader.op_type == "DequantizeLinear":
                editor.replace(reader.output[0], editor.tensor(node.input[0]))
    return editor.finish()


def _prepare_convolution(editor: Editor, node: NodeProto, calibration: Calibration) -> Overrides:
    weights, groups = editor.array(node.input[1]), topology.attributes(node).get("group", 1)
    bias = editor.array(node.input[2]) if any(node.input[2:]) else None
    axis = int(node.op_type == "ConvTranspose")
    if axis:  # kernels differ in how they order these weights, so allow for any pair
        scales = 2 * weight_scales(weights.swapaxes(0, 1), in_pairs=False)
    else:
        scales = weight_scales(weights, in_pairs=not is_depthwise(node, weights))
        # Rounding the weights shifts each channel's mean, and the bias can shift it back.
        steps = scales.reshape(-1, *[1] * (weights.ndim - 1))
        errors = (np.rint(weights / steps) * steps - weights).reshape(groups, -1, weights.shape[1], weights[0, 0].size)
        shift = np.einsum("goik,gi->go", errors, calibration.channel_means[node.input[0]].reshape(groups, -1)).ravel()
        bias = ((0 if bias is None else bias) - shift).astype(np.float32)
    del node.input[2:]
    if bias is not None:
        _give(editor, node, 2, bias)
    return _with_scales(editor, node, weights, scales, axis)


def _with_scales(editor: Editor, node: NodeProto, weights: np.ndarray, scales: np.ndarray, axis: int) -> Overrides:
    _give(editor, node, 1, weights)
    zero = np.zeros((), np.int8)
    return {node.input[1]: [{"axis": axis, "scale": np.array(scale), "zero_point": zero} for scale in scales]}


def _give(editor: Editor, node: NodeProto, index: int, values: np.ndarray) -> None:
    """A constant for `node` alone. The quantiser rounds a constant for all of its readers, and decoding may be one."""
    editor.set_input(node, index, editor.g.constant(values, editor.g.fresh_name("weights")))
