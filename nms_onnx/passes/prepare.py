"""From a model as found to a regular, measured one."""

from itertools import count

from nms_onnx.base.errors import InputError
from nms_onnx.host.inputs import declare_input, describe_input, has_free_side, required_inputs
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe, probe
from nms_onnx.ir import topology
from nms_onnx.passes.normalise import normalise
from nms_onnx.passes.repair import recover_scores
from nms_onnx.spec import record as metadata
from nms_onnx.spec.settings import Settings


def prepare(found: Host, settings: Settings, notes: list[str]) -> Probe:
    """Probe a regular copy of `found`, with what `settings` fixes fixed. Each change is added to `notes`."""
    _refuse_existing_nms(found)
    host = found.copy()
    _free_our_names(host, settings, notes)
    network = describe_input(host.proto, settings.fixed_size, settings.fixed_batch)
    if settings.input == "image":
        network = describe_input(host.proto, network.size, settings.fixed_batch)
    if not network.free_size and not settings.fixed_size and has_free_side(host.proto, network):
        notes.append(f"fixed the network's size at {network.size[0]}x{network.size[1]}; --size chooses another")
    host = normalise(host, network, notes)
    declare_input(host.proto, network)
    recover_scores(host, notes)
    topology.prune(host.proto.graph)
    topology.sort_nodes(host.proto.graph)
    measured = probe(host, network, notes)
    declare_input(host.proto, measured.network)
    return measured


def _free_our_names(host: Host, settings: Settings, notes: list[str]) -> None:
    graph = host.proto.graph
    ours = {*metadata.OUTPUT_NAMES, metadata.CONF_INPUT, metadata.IOU_INPUT}
    taken = topology.all_names(graph)
    new_names = {}
    for name in taken & (ours | {metadata.IMAGE_INPUT} if settings.input == "image" else ours):
        new_names[name] = next(new for number in count(1) if (new := f"{name}_{number}") not in taken)
        if name != metadata.IMAGE_INPUT and any(value.name == name for value in required_inputs(host.proto)):
            notes.append(f"renamed the input {name!r} to {new_names[name]!r}")
    if new_names:
        topology.rename(graph, new_names)


def _refuse_existing_nms(host: Host) -> None:
    if metadata.KEY in topology.metadata_of(host.proto):
        raise InputError(f"{host.label} already has NMS: nms-onnx wrote it. Start from the original model.")
    for node in topology.all_nodes(host.proto):
        if node.op_type == "NonMaxSuppression" or "nms" in node.op_type.lower():
            raise InputError(
                f"{host.label} already has NMS: it holds a {node.op_type} node. "
                "Use it as it is, or export it without NMS."
            )
