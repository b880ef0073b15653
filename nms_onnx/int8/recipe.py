"""Which nodes become int8, with what scales. ONNX Runtime's quantiser does the rewriting (docs/int8.md)."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from nms_onnx.heads.trace import tail
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.int8.calibration import Calibration
from nms_onnx.int8.rewrites import Editor, with_nodes_of
from nms_onnx.ir import topology

CONVOLUTIONS = ("Conv", "ConvTranspose")
# These have integer kernels. Attention's MatMul and Softmax have too, but are faster in float.
_FOLLOWERS = (
    *("Add", "Mul", "Sigmoid", "Relu", "Clip", "LeakyRelu", "MaxPool", "AveragePool"),
    *("Concat", "Split", "Slice", "Gather", "Reshape", "Transpose", "Resize", "Pad"),
)
_LARGEST_WEIGHT = 127


def convolutions(probe: Probe) -> list[str]:
    """Their outputs, from the image on."""
    return [name for name, node in probe.made_by.items() if node.op_type in CONVOLUTIONS]


def choose_nodes(
    probe: Probe, dense: Collection[str] | None, target: str, widened: str | None, spared: int
) -> list[NodeProto]:
    """The `dense` convolutions but the first `spared` and the last ones, and what can stay in integers between them."""
    made_by, convolved = probe.made_by, convolutions(probe)
    last = topology.upstream(made_by, tail(probe)[0], stop=set(convolved)).intersection(convolved)
    body = (topology.upstream(made_by, last) & probe.live) - last - set(convolved[:spared])
    # A pooled map, as in squeeze-and-excitation, costs nothing in float, and its error would scale whole channels.
    body -= {name for name in body if probe.shape(name)[2:] == (1, 1)}
    chosen: list[NodeProto] = []
    integers: set[str] = set()
    for node in probe.host.proto.graph.node:
        wanted = not body.isdisjoint(node.output) and (dense is None or any(name in dense for name in node.output))
        if not wanted or node.domain not in topology.STANDARD_DOMAINS or not _is_float(probe, node):
            continue
        if node.op_type in CONVOLUTIONS:
            takes = all(name in probe.weights for name in node.input[1:] if name)
        else:  # TensorRT fuses what follows a convolution by itself
            follows = node.output[0] == widened or not integers.isdisjoint(node.input)
            takes = follows and node.op_type in _FOLLOWERS and target != "gpu"
        if takes:
            chosen.append(node)
            integers.update(node.output)
    return chosen


def _is_float(probe: Probe, node: NodeProto) -> bool:
    tensors = [name for name in (*node.input, *node.output) if name]
    computed = [name for name in tensors if name not in probe.weights]
    # A float that follows from shapes alone, such as a grid, has no calibrated range.
    return all(name in probe.types for name in tensors) and all(
        (name in probe.live) == (probe.types[name] == TensorProto.FLOAT) for name in computed
    )


def quantised(probe: Probe, chosen: Sequence[NodeProto], calibration: Calibration, target: str) -> Host:
    """A copy of the host with QuantizeLinear and DequantizeLinear around the `chosen` nodes."""
    model = topology.copy_of(probe.host.proto)
    editor, made_by = Editor(model.graph), topology.producers(model.graph.node)
    nodes = [made_by[node.output[0]] for node in chosen]
    overrides: dict[str, Any] = {}
    for node in nodes:
        node.name = node.name or editor.new_name(f"{node.output[0]}/{node.op_type}")  # the quantiser goes by names
        if node.op_type in CONVOLUTIONS:
            overrides |= _prepare_convolution(editor, node, calibration)
        else:  # the quantiser rounds a constant for all of its readers, and decoding may be one
            for index, name in enumerate(node.input):
                if name in probe.weights and probe.types[name] == TensorProto.FLOAT:
                    editor.give(node, index, editor.array(name))
    topology.prune(model.graph)
    # With every type declared and this mark set, the quantiser writes no files and logs no warnings.
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, probe.types[name], None) for name in made_by if name in probe.types
    )
    add_infer_metadata(model)
    options: dict[str, Any] = {"TensorQuantOverrides": overrides, "ForceQuantizeNoInputCheck": True}
    if target == "gpu":  # the form that ONNX Runtime documents for TensorRT
        options |= {
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": list(CONVOLUTIONS),
        }
    ranges = {name: (np.float32(low), np.float32(high)) for name, (low, high) in calibration.ranges.items()}
    rewritten = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,  # `weight_scales` rules out saturation at less cost
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8 if target == "gpu" else QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options=options,
    ).quantize_model()
    return with_nodes_of(probe.host, rewritten)


def weight_scales(weights: np.ndarray, in_pairs: bool) -> np.ndarray:
    """A scale for each output channel of `weights` [outputs,inputs,...] with which no x86 kernel saturates.

    Without VNNI, the products of two neighbouring input channels are added in 16 bits. With activations up to 255
    that is safe where the two weights add up to 128 at most, which takes less range than halving every weight.
    Depthwise kernels widen first, and so do not work `in_pairs`.
    """
    rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)  # in the order that the kernels read
    largest = np.abs(rows).max(axis=1)
    if in_pairs:
        pairs = np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), axis=1)
        largest = np.maximum(largest, np.abs(pairs).max(axis=1))
    return np.where(largest > 1e-20, largest / _LARGEST_WEIGHT, 1e-6).astype(np.float32)


def _prepare_convolution(editor: Editor, node: NodeProto, calibration: Calibration) -> dict[str, list[dict[str, Any]]]:
    """Give `node` constants of its own, and return the quantiser's overrides for its weights."""
    weights, groups = editor.array(node.input[1]), topology.attributes(node).get("group", 1)
    bias = editor.array(node.input[2]) if any(node.input[2:]) else None
    axis = int(node.op_type == "ConvTranspose")
    if axis:  # kernels differ in how they order these weights, so allow for any pair
        scales = 2 * weight_scales(weights.swapaxes(0, 1), in_pairs=False)
    else:
        scales = weight_scales(weights, in_pairs=groups == 1 or weights.shape[:2] != (groups, 1))
        # Rounding the weights shifts each channel's mean, and the bias can shift it back.
        steps = scales.reshape(-1, *[1] * (weights.ndim - 1))
        errors = (np.rint(weights / steps) * steps - weights).reshape(groups, -1, weights.shape[1], weights[0, 0].size)
        shift = np.einsum("goik,gi->go", errors, calibration.channel_means[node.input[0]].reshape(groups, -1)).ravel()
        bias = ((0 if bias is None else bias) - shift).astype(np.float32)
    editor.give(node, 1, weights)
    del node.input[2:]
    if bias is not None:
        editor.give(node, 2, bias)
    zero = np.zeros((), np.int8)
    return {node.input[1]: [{"axis": axis, "scale": np.array(scale), "zero_point": zero} for scale in scales]}
