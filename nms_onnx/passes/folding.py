"""Replacing what a network computes from shapes, such as its grids, by the values themselves."""

from nms_onnx.host.inputs import declare_batch, declare_input
from nms_onnx.host.probe import Probe, probe_feeds, run
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.runner import Rewritten
from nms_onnx.spec.record import NetworkInput


def fixed_as(network: NetworkInput, probe: Probe) -> Rewritten:
    """A free network with the axes fixed that `network` fixes. Once none is free, every shape is a constant."""
    editor = Editor(probe.host.proto, "sizes")
    declare_input(editor, network)
    if probe.network.batch is None:
        declare_batch(editor, network, [name for name in probe.other_inputs if probe.follows_batch(name)])
    if "imgsz" in editor.metadata and not network.free_size:
        editor.metadata["imgsz"] = str(list(network.size[::-1]))
    names = _from_shapes(probe)
    if names and network.batch is not None and not network.free_size:
        outputs = editor.outputs
        editor.set_outputs(names)
        shapes_only = probe.host.with_proto(editor.finish())
        values = run(shapes_only, shapes_only.session(), probe_feeds(shapes_only, network, network.batch, network.size))
        editor.set_outputs(outputs)
        for name, value in values.items():
            editor.replace(name, value)
    return Rewritten(editor.finish(), network=network)


def _from_shapes(probe: Probe) -> list[str]:
    """The tensors that follow from shapes alone, and that are read together with the image's values."""
    following: set[str] = set()
    for node in probe.host.proto.graph.node:
        if node.op_type in ("Shape", "Size") or not following.isdisjoint(topology.reads(node)):
            following.update(set(node.output) - probe.live)
    return [name for name in probe.runs[0].values if name in following]


def write_constants(editor: Editor, probe: Probe) -> None:
    """For a fixed network: store all that no pixel affects, so that shape inference can follow the graph."""
    (only_run,) = probe.runs
    for name, value in only_run.values.items():
        if name not in probe.live:
            editor.replace(name, value)
