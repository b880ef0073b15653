"""Restating another tool's static int8 network in the form that a CPU runtime computes fastest (docs/int8.md)."""

from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto

from nms_onnx.core.errors import Message, VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.layers import last_convolutions
from nms_onnx.ir.operators import FLOAT_LAYERS, MOVERS, QUANTISERS
from nms_onnx.ir.quantisation import (
    PER_CHANNEL_OPSET,
    FloatTwins,
    dequantiser_of,
    is_depthwise,
    operand_of,
    real_constant,
    result_of,
    weight_scales,
)
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.canonicalise import raise_opset
from nms_onnx.passes.dequantise import check_same_layers, remove_int8
from nms_onnx.passes.rounded_grids import unround_coordinates
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.targets import Target

_INEXACT = "its int8 layers were restated, and were compared one by one"
_READ_INTEGERS = (*FLOAT_LAYERS, *MOVERS, "Concat")


def restate_static_int8(traced: TracedModel, device: Target) -> TracedModel:
    """The network in a faster form for `device`, or `traced` itself. Raises VerificationError if a layer differs."""
    if traced.convolves_signed_integers:  # in the QOperator format
        return remove_int8(traced)
    convolutions = [node for node in traced.made_by.values() if _convolves_integers(traced, node)]
    is_fused = any(node.op_type == "QLinearConv" for node in traced.made_by.values())
    if is_fused or not convolutions:
        return traced
    read_by = topology.readers(traced.proto.graph.node)
    rounded = sum(_is_rounded(read_by, node.output[0]) for node in convolutions)
    if 2 * rounded < len(convolutions) and not device.fuses_activations:
        return remove_int8(traced)  # as from NNCF: ONNX Runtime has no convolution from integers to floats
    if TensorProto.INT8 not in traced.types.values() and not device.fuses_activations:
        return traced  # all is unsigned, as from TensorFlow Lite, which is fast and cannot saturate
    traced = run_pass(unround_coordinates(traced), partial(raise_opset, wanted=PER_CHANNEL_OPSET))
    traced = run_pass(traced, _make_unsigned, check_same_layers)
    return run_pass(traced, _unround_activations, check_same_layers) if device.fuses_activations else traced


def _convolves_integers(traced: TracedModel, node: NodeProto) -> bool:
    return node.op_type == "Conv" and all(dequantiser_of(traced, name) for name in node.input[:2])


def _is_signed(traced: TracedModel, name: str) -> bool:
    return traced.types.get(name) == TensorProto.INT8


def _is_rounded(read_by: dict[str, list[NodeProto]], name: str) -> bool:
    """Whether a QuantizeLinear reads the tensor, directly or after a Relu or Clip."""
    return any(
        node.op_type == "QuantizeLinear" or (node.op_type in ("Relu", "Clip") and _is_rounded(read_by, node.output[0]))
        for node in read_by[name]
    )


def _make_unsigned(traced: TracedModel) -> PassResult:
    """Add 128 to signed integers and to their zero points, which keeps their values. Convolutions' weights stay signed.

    On x86, ONNX Runtime has fast kernels only for unsigned activations.
    """
    editor = Editor(traced.proto, "unsigned")
    for node in editor.nodes:
        if _convolves_integers(traced, node) and _is_signed(traced, traced.made_by[node.input[1]].input[0]):
            _prevent_saturation(editor, traced, node)
        if node.op_type not in QUANTISERS:
            continue
        name, scale, zero = result_of(node) if node.op_type == "QuantizeLinear" else operand_of(node)
        if _is_signed(traced, name):
            zeros = traced.constant(zero) if zero else np.zeros(traced.shape(scale), np.int8)
            editor.set_input(node, 2, _add_128(zeros))
            editor.set_attributes(node, output_dtype=None)
            if name in traced.weights:
                editor.set_input(node, 0, _add_128(traced.constant(name)))
    note = Message("restated its int8 layers for the fast kernels of x86; {--no-dequantise} keeps them")
    return PassResult(editor.finish(), [note], inexact=_INEXACT)


def _add_128(signed: np.ndarray | None) -> np.ndarray:
    if signed is None:
        raise VerificationError("a zero point of its integers is no constant.")
    return np.asarray(signed.astype(np.int16) + 128, np.uint8)


def _prevent_saturation(editor: Editor, traced: TracedModel, conv: NodeProto) -> None:
    """Round a channel's weights again, more coarsely, where their sums could overflow on x86 without VNNI."""
    weights, bias = (real_constant(traced, name) for name in (*conv.input, "")[1:3])
    input_scale, old_scales = (traced.constant(traced.made_by[name].input[1]) for name in conv.input[:2])
    if weights is None or input_scale is None or old_scales is None or old_scales.size not in (1, len(weights)):
        return  # they become unsigned too, and such kernels cannot overflow
    scales = np.maximum(old_scales.ravel(), weight_scales(weights, in_pairs=not is_depthwise(conv, weights)))

    def store(index: int, values: np.ndarray, steps: np.ndarray, kind: type) -> None:
        # With `session.x64quantprecision`, ONNX Runtime fails to load weights that share a zero point.
        zeros = editor.g.constant(np.zeros(len(steps), kind), editor.g.fresh_name("zeros"))
        integers = editor.g.constant(np.rint(values.T / steps).T.astype(kind), editor.g.fresh_name("weights"))
        editor.set_input(conv, index, integers.apply("DequantizeLinear", steps, zeros, axis=0))

    store(1, weights, scales, np.int8)
    if bias is not None and input_scale.size == 1:
        store(2, bias, scales * input_scale.ravel(), np.int32)


def _unround_activations(traced: TracedModel) -> PassResult | None:
    """Round only what layers and copies read, so that OpenVINO fuses each convolution with its activation."""
    read_by = topology.readers(traced.proto.graph.node)
    last = last_convolutions(traced)[0]
    body, nodes = topology.upstream(traced.made_by, last) & traced.live, []
    for node in traced.proto.graph.node:
        if node.op_type == "QuantizeLinear" and node.output[0] in body:
            back = read_by[node.output[0]]
            users = {user.op_type for each in back for user in read_by[each.output[0]]}
            if all(each.op_type == "DequantizeLinear" for each in back) and users.isdisjoint(_READ_INTEGERS):
                nodes += [node, *back]
    if not nodes:
        return None
    editor = Editor(traced.proto, "activations")
    FloatTwins(editor, traced, nodes, keeps_clipping=True)
    note = "computes its activations in float, which OpenVINO runs faster"
    return PassResult(editor.finish(), [note], inexact=_INEXACT)
