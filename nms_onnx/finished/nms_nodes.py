"""Cutting a model at the inputs of one NMS node, where it returns no rows to learn from.

ONNX Runtime cannot load TensorRT's plugins, and some exports return only what the NMS operator does: indices.
"""

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto, NodeProto

from nms_onnx.finished.assembling import Part, as_rows, assemble
from nms_onnx.finished.cut import Cut
from nms_onnx.finished.feeding import feed_from_graph, find_size_inputs
from nms_onnx.finished.probing.boxes import box_form
from nms_onnx.finished.probing.flow import NMS
from nms_onnx.finished.probing.rules import OwnRules, least_score, own_iou, per_class_cap
from nms_onnx.finished.probing.scores import DenseScores, are_logits
from nms_onnx.finished.probing.trial import Trial, Unreadable
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Feeds
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor

# The plugins' own spellings of one attribute.
_CONF = ("score_threshold", "scoreThreshold")
_IOU = ("iou_threshold", "iouThreshold")
_MAX_DET = ("max_output_boxes", "keepTopK", "keep_topk")
_BACKGROUND = ("background_class", "backgroundLabelId", "background_label_id")


def find_plugin(model: ModelProto) -> NodeProto | None:
    return next((node for node in model.graph.node if "nms" in node.op_type.lower() and node.op_type != NMS), None)


def without_plugin(host: Host, plugin: NodeProto) -> Host:
    """The model that returns the plugin's boxes and scores."""
    if len(plugin.input) != 2 or None in (_attribute(plugin, _IOU), _attribute(plugin, _MAX_DET)):
        raise Unreadable(f"its {plugin.op_type} node does not take plain boxes and scores")
    early = topology.upstream(topology.producers(host.proto.graph.node), plugin.input)
    late = [node for node in host.proto.graph.node if not early.intersection(node.output)]
    if any(node.op_type in ("Add", "Sub", "Mul", "Div", "Conv", "MatMul", "Gemm") for node in late):
        raise Unreadable(f"it goes on computing after its {plugin.op_type} node")
    editor = Editor(host.proto)
    editor.set_outputs(plugin.input)
    model = editor.finish()
    used = {node.domain for node in topology.all_nodes(model)} | set(topology.STANDARD_DOMAINS)
    imports = [entry for entry in host.proto.opset_import if entry.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(imports)
    return host.with_proto(model)


def replace_plugin(trial: Trial, plugin: NodeProto) -> Cut:
    """`trial` runs the model `without_plugin`."""
    (boxes, scores), options = trial.flow.outputs, topology.attributes(plugin)
    count = trial.shape(scores)[1]
    classes = trial.size(scores) // trial.batch // count
    background = _attribute(plugin, _BACKGROUND)
    if background not in (None, -1, 0, classes - 1):
        raise Unreadable(f"its background class, {background:g}, is neither the first nor the last")
    used = range(1 if background == 0 else 0, classes - 1 if background == classes - 1 else classes)
    conf, iou, max_det = (_attribute(plugin, names) for names in (_CONF, _IOU, _MAX_DET))
    agnostic = bool(options.get("class_agnostic"))
    rules = OwnRules(conf and max(conf, 0), iou, int(max_det or 1), agnostic=agnostic, multi_label=True)
    dense = DenseScores((scores,), count, classes, columns=False, logits=bool(options.get("score_activation")))
    return _cut_at(trial, boxes, options.get("box_coding") == 1, dense, used, rules)


def replace_indices(trial: Trial) -> Cut:
    """For a model that returns all its boxes and scores, and the indices that ONNX's own NMS keeps."""
    node = trial.flow.suppressors[0]
    boxes, scores = node.input[:2]
    if trial.flow.choosers != [node] or boxes in trial.flow.labelled:
        raise Unreadable("it returns the indices of what it keeps, after more than one plain NMS")
    _, classes, count = trial.shape(scores)
    rules = OwnRules(least_score(trial), own_iou(trial), multi_label=True, per_class=per_class_cap(trial))
    dense = DenseScores((scores,), count, classes, columns=True, logits=are_logits(trial.values[scores]))
    return _cut_at(trial, boxes, bool(topology.attributes(node).get("center_point_box")), dense, range(classes), rules)


def _cut_at(trial: Trial, boxes: str, centres: bool, scores: DenseScores, used: range, rules: OwnRules) -> Cut:
    if trial.size(boxes) != trial.batch * scores.boxes * 4:
        raise Unreadable("its NMS takes a box for each class")
    experiment = trial.experiment([boxes])

    def first_image(given: Feeds) -> np.ndarray:
        return experiment(given)[boxes][0].reshape(-1, 4)

    sizes = find_size_inputs(trial, first_image, in_grid=True)
    editor = Editor(trial.host.proto, "dense")
    part = Part(as_rows(trial, editor.tensor(boxes), trial.shape(boxes), scores.boxes), first_image({}))
    form = replace(box_form(part.values, trial.network.size, in_grid=True), coding="centre" if centres else "corners")
    head = assemble(trial, editor, [part], form, scores, used, used.start)
    return Cut(editor, head, rules, feed_from_graph(trial, editor, sizes), needs_nms=True)


def _attribute(plugin: NodeProto, spellings: tuple[str, ...]) -> float | None:
    values = [value for name, value in topology.attributes(plugin).items() if name in spellings]
    return float(f"{values[0]:.7g}") if values and isinstance(values[0], int | float) else None
