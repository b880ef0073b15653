"""The stages that `append` and `build` share, from gate to selection, and joining them to a model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnx import ModelProto, ValueInfoProto, helper

from nms_onnx.graph.decode import Decoded
from nms_onnx.graph.filter import Candidates, Thresholds, filter_candidates, gate
from nms_onnx.graph.reading import Rows
from nms_onnx.graph.suppress import Selection, suppress
from nms_onnx.graph.suppress_fixed import suppress_fixed
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor
from nms_onnx.spec import record as metadata
from nms_onnx.spec.settings import Settings


class Source(NamedTuple):
    """Where scored boxes come from."""

    batch: Dim
    boxes: Dim
    classes: Dim
    rotated: bool
    bound: Callable[[], Tensor]  # [B,N], at least each box's best score
    select: Callable[[Tensor], Rows]
    decode: Callable[[Rows | None], Decoded]


def emit_selection(
    source: Source, thresholds: Thresholds, settings: Settings
) -> tuple[Candidates, Selection, metadata.Taps]:
    g, rows = thresholds.conf.g, None
    if not settings.device.caps_candidates:
        with g.stage("gate"):
            rows = source.select(gate(source.bound(), thresholds))
    with g.stage("decode"):
        decoded = source.decode(rows)
    with g.stage("filter"):
        candidates = filter_candidates(decoded, thresholds, settings, source.classes)
    with g.stage("suppress"):
        if rows:
            selection = suppress(
                candidates, rows, thresholds.iou, settings, source.batch, source.classes, source.rotated
            )
        else:
            sizes = source.batch, source.boxes, source.classes
            selection = suppress_fixed(candidates, thresholds.iou, settings, *sizes, source.rotated)
    tapped = {**candidates._asdict(), "mask": rows and rows.mask}
    names = {role: tensor.name for role, tensor in tapped.items() if tensor is not None}
    stored = None if thresholds.stored is None else thresholds.stored.name
    return candidates, selection, metadata.Taps(thresholds.conf.name, thresholds.iou.name, stored, names)


def attach(
    model: ModelProto,
    g: Builder,
    outputs: list[ValueInfoProto],
    record: metadata.Record,
    entries: Mapping[str, str] = {},
) -> None:
    """Add the builder's nodes to `model`, make `outputs` its outputs, drop what is not needed and store `record`."""
    graph = model.graph
    graph.node.extend(g.nodes)
    graph.initializer.extend(g.initializers)
    if record.settings.runtime_thresholds:
        graph.input.extend(
            helper.make_tensor_value_info(name, FLOAT, [1]) for name in (record.taps.conf, record.taps.iou)
        )
    graph.ClearField("output")
    graph.output.extend(outputs)
    topology.prune(graph)
    topology.sort_nodes(graph)
    helper.set_model_props(model, {**topology.metadata_of(model), **entries, metadata.KEY: metadata.encode(record)})
