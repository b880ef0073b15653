"""Replacing what a fixed-size model computes from shapes, such as its grids, by the values themselves."""

from onnx import ModelProto, numpy_helper

from nms_onnx.host.probe import Probe


def fold_static(model: ModelProto, probe: Probe) -> None:
    """Edit a copy of the probed model so that shape inference can follow it. The nodes left unused are pruned later."""
    graph, (only_run,) = model.graph, probe.runs
    values = {name: value for name, value in only_run.values.items() if name not in probe.live}
    for node in graph.node:
        node.output[:] = [f"{name} (folded)" if name in values else name for name in node.output]
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in values.items())
