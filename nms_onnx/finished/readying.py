"""Changes that let a model's last step show what it does."""

import numpy as np
from onnx import NodeProto, helper

from nms_onnx.finished.cut import left_out_note
from nms_onnx.finished.probing.flow import NMS, RESHAPES, Flow, holds_nms
from nms_onnx.host.inputs import declared_shape, required_inputs
from nms_onnx.host.loading import Host
from nms_onnx.ir.builder import END
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.repair import COARSE
from nms_onnx.spec.settings import Settings


def readied(host: Host, notes: list[str]) -> Host:
    for change in (_without_later_layers, _with_fixed_thresholds, _with_unrounded_scores, _safe_when_empty):
        host = change(host, notes)
    return host


def _without_later_layers(host: Host, notes: list[str]) -> Host:
    """Mask R-CNN runs more layers on its final boxes, for masks that we cannot return."""
    flow = Flow(host.proto)
    suppressors = [node for node in flow.nodes if holds_nms(node)]
    after = flow.downstream(suppressors[-1].output if suppressors else ())
    later = flow.downstream(after & flow.layers)
    kept = [name for name in flow.outputs if name not in later]
    if not after.intersection(kept) or kept == flow.outputs:
        return host
    editor = Editor(host.proto)
    editor.set_outputs(kept)
    notes += left_out_note([name for name in flow.outputs if name in later])
    return host.with_proto(editor.finish())


def _with_fixed_thresholds(host: Host, notes: list[str]) -> Host:
    """Where the caller feeds the NMS its cap and thresholds, our defaults take the place of those inputs."""
    flow, usual = Flow(host.proto), Settings()
    inputs = {value.name: value for value in required_inputs(host.proto)}
    fed = {}
    for node in flow.tail:
        if node.op_type == NMS:
            for name, number in zip(node.input[2:], (usual.max_det, usual.iou, usual.conf), strict=False):
                while name in flow.made_by and flow.made_by[name].op_type in RESHAPES:
                    name = flow.made_by[name].input[0]
                if name in inputs:
                    fed[name] = number
    if not fed:
        return host
    editor = Editor(host.proto)
    for name, number in fed.items():
        dtype = helper.tensor_dtype_to_np_dtype(inputs[name].type.tensor_type.elem_type)
        editor.replace(name, np.full([1 for _ in declared_shape(inputs[name])], number, dtype))
    notes.append(f"removed the inputs {', '.join(map(repr, fed))}; --runtime-thresholds adds inputs for thresholds")
    return host.with_proto(editor.finish())


def _with_unrounded_scores(host: Host, notes: list[str]) -> Host:
    """A quantiser that gives scores and pixels one scale rounds the scores away. Then the tail runs in float."""
    flow = Flow(host.proto)
    scores = flow.downstream(node.output[0] for node in flow.tail if node.op_type in ("Sigmoid", "Softmax"))
    rounders = [node for node in flow.tail if node.op_type == "QuantizeLinear" and node.input[0] in scores]
    if not rounders or not flow.choosers:
        return host
    editor = Editor(host.proto)
    step = max(_step(editor, node) for node in rounders)
    if step <= COARSE:
        return host
    unrounded = {node.output[0]: node.input[0] for node in rounders}
    for node in flow.tail:
        if node.op_type == "DequantizeLinear" and node.input[0] in unrounded:
            editor.replace(node.output[0], editor.tensor(unrounded[node.input[0]]))
    notes.append(f"quantisation had rounded its last values to steps of up to {step:.3g}; they now stay in float")
    return host.with_proto(editor.finish())


def _safe_when_empty(host: Host, notes: list[str]) -> Host:
    """torchvision reshapes its proposals to [N,-1], which stops the runtime on a frame that gives none."""
    flow = Flow(host.proto)
    if not flow.has_two_stages:
        return host
    editor = Editor(host.proto)
    proposed = flow.downstream(name for node in flow.nodes if holds_nms(node) for name in node.output) - flow.chosen
    for node in flow.tail:
        if node.op_type == "Reshape" and proposed.issuperset(node.input):
            values, shape = (editor.tensor(name) for name in node.input)
            row = values.apply("Shape").slice(1, END, 0).apply("ReduceProd")
            stated = shape.slice(1, END, 0).apply("Abs").apply("ReduceProd")
            missing = row // editor.g.where(stated.equals(0), 1, stated)
            is_lost = shape.equals(-1) & shape.slice(0, 1, 0).equals(0)
            editor.set_input(editor.made_by[node.output[0]], 1, editor.g.where(is_lost, missing, shape))
    return host.with_proto(editor.finish())


def _step(editor: Editor, rounder: NodeProto) -> float:
    return float(editor.array(rounder.input[1]).max()) if rounder.input[1] in editor.weights else 0.0
