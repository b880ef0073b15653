"""Bringing a model as found into the regular form that later steps expect, without changing its results."""

import numpy as np
from onnx import ModelProto, helper, inliner, version_converter

from nms_onnx.base.errors import InputError
from nms_onnx.host.inputs import required_inputs
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import probe_feeds, run
from nms_onnx.ir import topology
from nms_onnx.spec.record import NetworkInput

MIN_OPSET = 11
MIN_IR_VERSION = 6
_NEW_RESIZE_OPSET = 11


def normalise(host: Host, network: NetworkInput, notes: list[str]) -> Host:
    """`host`, edited to be sorted, free of local functions and declared shapes, and at opset 11 or later."""
    model = host.proto
    if model.functions:
        try:
            model.CopyFrom(inliner.inline_local_functions(model, convert_version=True))
            notes.append("inlined the model's local functions")
        except RuntimeError:
            pass  # they still run as calls; only pushdown stops at them
    _raise_ir_version(model, MIN_IR_VERSION, notes)
    required = required_inputs(model)
    if count := len(model.graph.input) - len(required):
        notes.append(f"made {count} weights constant that were listed as inputs")
        model.graph.ClearField("input")
        model.graph.input.extend(required)
    topology.sort_nodes(model.graph)
    _forget_shapes(host)
    return raise_opset(host, network, MIN_OPSET, notes)


def raise_opset(host: Host, network: NetworkInput, wanted: int, notes: list[str]) -> Host:
    """`host` at opset `wanted` or later, checked to give the same outputs."""
    if (opset := topology.opset_of(host.proto)) >= wanted:
        return host
    advice = f"Export {host.label} again at opset {wanted} or later."
    feeds = probe_feeds(host, network, network.batch or 1, network.size)
    before = run(host, host.session(optimise=False), feeds)
    try:
        raised = host.with_proto(version_converter.convert_version(host.proto, wanted))
    except Exception as error:  # the converter's C++ errors share no base class
        raise InputError(f"cannot raise the opset: {error}. {advice}") from error
    if opset < _NEW_RESIZE_OPSET:
        _keep_old_resizing(raised)
    _forget_shapes(raised)
    for name, after in run(raised, raised.session(optimise=False), feeds).items():
        if after.shape != before[name].shape or not np.allclose(after, before[name], 1e-4, 1e-5, equal_nan=True):
            raise InputError(f"raising the opset would change the output {name!r}. {advice}")
    notes.append(f"raised the opset from {opset} to {wanted}; outputs are unchanged")
    _raise_ir_version(raised.proto, helper.find_min_ir_version_for([helper.make_opsetid("", wanted)]), notes)
    return raised


def _raise_ir_version(model: ModelProto, wanted: int, notes: list[str]) -> None:
    if model.ir_version < wanted:
        notes.append(f"raised the IR version from {model.ir_version} to {wanted}")
        model.ir_version = wanted


def _forget_shapes(host: Host) -> None:
    """Declared shapes are often stale, and runtimes trust them. The probe measures the real ones."""
    host.proto.graph.ClearField("value_info")
    for output in host.proto.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")


def _keep_old_resizing(host: Host) -> None:
    """Before opset 11, Resize and Upsample aligned corners at the top left. The converter forgets that."""
    for node in topology.all_nodes(host.proto):
        if node.op_type == "Resize":
            wanted = topology.attributes(node) | {
                "coordinate_transformation_mode": "asymmetric",
                "nearest_mode": "floor",
            }
            del node.attribute[:]
            node.attribute.extend(helper.make_attribute(key, value) for key, value in wanted.items())
