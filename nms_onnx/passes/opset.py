"""Raising a model's opset."""

from onnx import ModelProto, helper, version_converter

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.base.exhaustion import raise_if_out_of_memory
from nms_onnx.host.inputs import forget_output_shapes
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.runner import Rewritten, run_pass

_NEW_RESIZE_OPSET = 11


def at_opset(probe: Probe, wanted: int, notes: list[str]) -> Probe:
    """The network at opset `wanted` or later, checked to give the same outputs."""
    try:
        return run_pass(probe, lambda before: converted(before.host, wanted), notes)
    except VerificationError as error:
        raise InputError(f"cannot raise the opset: {error} {_advice(probe.host, wanted)}") from error


def converted(host: Host, wanted: int) -> Rewritten | None:
    opset = topology.opset_of(host.proto)
    if opset >= wanted:
        return None
    try:
        model: ModelProto = version_converter.convert_version(host.proto, wanted)
    except Exception as error:  # the converter's C++ errors share no base class
        raise_if_out_of_memory(error)
        raise InputError(f"cannot raise the opset: {error}. {_advice(host, wanted)}") from error
    editor = Editor(model)
    forget_output_shapes(editor)
    editor.ir_version = max(editor.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", wanted)]))
    if opset < _NEW_RESIZE_OPSET:  # it aligned corners at the top left, which the converter forgets
        for node in editor.all_nodes():
            if node.op_type == "Resize":
                editor.set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return Rewritten(editor.finish(), [f"raised the opset from {opset} to {wanted}; outputs are unchanged"])


def _advice(host: Host, wanted: int) -> str:
    return f"Export {host.label} again at opset {wanted} or later."
