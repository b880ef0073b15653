"""Cutting a model at the inputs of one NMS node, where it returns no rows to learn from.

ONNX Runtime cannot load TensorRT's plugins, and some exports return only what the NMS operator does: indices.
"""

import numpy as np
from msgspec.structs import replace
from onnx import NodeProto

from nms_onnx.core.errors import InputError
from nms_onnx.importers.end2end.assembling import Cut, Part, as_rows, assemble
from nms_onnx.importers.end2end.boxes import box_form, in_pixels
from nms_onnx.importers.end2end.rules import OwnRules, least_score, own_iou, per_class_cap
from nms_onnx.importers.end2end.scores import DenseScores, are_logits
from nms_onnx.importers.end2end.size_inputs import feed_from_graph, find_size_inputs
from nms_onnx.importers.end2end.tail import Tail, Unreadable, refusal
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import FLOAT_LAYERS
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.decode import Decoded
from nms_onnx.verification.original import best_rows

# The plugins' own spellings of one attribute.
_CONF = ("score_threshold", "scoreThreshold")
_IOU = ("iou_threshold", "iouThreshold")
_MAX_DET = ("max_output_boxes", "keepTopK", "keep_topk")
_BACKGROUND = ("background_class", "backgroundLabelId", "background_label_id")


def find_plugin(found: LoadedModel) -> NodeProto | None:
    return next((node for node in found.proto.graph.node if "nms" in node.op_type.lower()), None)


def remove_plugin(found: LoadedModel, plugin: NodeProto) -> LoadedModel:
    """The model that returns the plugin's boxes and scores. No node changes, so there is nothing to check."""
    early = topology.upstream(found.made_by, plugin.input)
    late = [node for node in found.proto.graph.node if not early.intersection(node.output)]
    if len(plugin.input) != 2 or None in (_attribute(plugin, *_IOU), _attribute(plugin, *_MAX_DET)):
        raise refusal(found.label, Unreadable(f"its {plugin.op_type} node does not take plain boxes and scores"))
    if any(node.op_type in ("Add", "Sub", "Mul", "Div", *FLOAT_LAYERS) for node in late):
        raise refusal(found.label, Unreadable(f"it goes on computing after its {plugin.op_type} node"))
    editor = Editor(found.proto)
    editor.set_outputs(plugin.input)
    model = editor.finish()
    used = {node.domain for node in topology.all_nodes(model)} | set(topology.STANDARD_DOMAINS)
    del model.opset_import[:]
    model.opset_import.extend(entry for entry in found.proto.opset_import if entry.domain in used)
    return found.with_proto(model)


def read_plugin(tail: Tail, plugin: NodeProto) -> Cut:
    """`tail` runs the model that `remove_plugin` returned."""
    boxes, scores = tail.flow.outputs
    count = tail.shape(scores)[1]
    classes = tail.size(scores) // tail.batch // count
    background = _attribute(plugin, *_BACKGROUND)
    if background not in (None, -1, 0, classes - 1):
        raise Unreadable(f"its background class, {background:g}, is neither the first nor the last")
    used = range(1 if background == 0 else 0, classes - 1 if background == classes - 1 else classes)
    conf, iou, max_det = (_attribute(plugin, *names) for names in (_CONF, _IOU, _MAX_DET))
    agnostic, logits, centres = (
        bool(_attribute(plugin, x)) for x in ("class_agnostic", "score_activation", "box_coding")
    )
    rules = OwnRules(conf and max(conf, 0), iou, int(max_det or 1), agnostic=agnostic, multi_label=True)
    dense = DenseScores((scores,), count, classes, columns=False, logits=logits)
    return _cut_at(tail, boxes, centres, dense, used, rules)


def read_indices(tail: Tail) -> Cut:
    """For a model that returns all its boxes and scores, and the indices that ONNX's own NMS keeps."""
    node = tail.flow.suppressors[0]
    boxes, scores = node.input[:2]
    if tail.flow.selection_nodes != [node] or boxes in tail.flow.labelled:
        raise Unreadable("it returns the indices of what it keeps, after more than one plain NMS")
    _, classes, count = tail.shape(scores)
    rules = OwnRules(least_score(tail), own_iou(tail), multi_label=True, per_class=per_class_cap(tail))
    dense = DenseScores((scores,), count, classes, columns=True, logits=are_logits(tail.values[scores]))
    return _cut_at(tail, boxes, bool(topology.attributes(node).get("center_point_box")), dense, range(classes), rules)


def _cut_at(tail: Tail, boxes: str, centres: bool, scores: DenseScores, used: range, rules: OwnRules) -> Cut:
    if tail.size(boxes) != tail.batch * scores.boxes * 4:
        raise Unreadable("its NMS takes a box for each class")
    experiment = tail.experiment([boxes])

    def first_image(given: Feeds) -> np.ndarray:
        return experiment(given)[boxes][0].reshape(-1, 4)

    sizes = find_size_inputs(tail, first_image, in_grid=True)
    editor = Editor(tail.loaded.proto, "dense")
    part = Part(as_rows(tail, editor.tensor(boxes), tail.shape(boxes), scores.boxes), first_image({}))
    form = replace(box_form(part.values, tail.input.size, in_grid=True), coding="centre" if centres else "corners")
    head = assemble(tail, editor, [part], form, scores, used, used.start)
    probabilities = np.where(np.isin(np.arange(scores.classes), used), scores.read(tail), 0)
    rows = best_rows(Decoded(in_pixels(part.values, form, tail.input.size), probabilities, None))
    unreadable = "that returns only indices, or holds a TensorRT plugin, which ONNX Runtime cannot run"
    return Cut(editor, head, rules, *feed_from_graph(tail, editor, sizes), True, rows, unreadable=unreadable)


def _attribute(plugin: NodeProto, *spellings: str) -> float | None:
    """A number, which YOLOv6, v7 and v9 write as a list of one."""
    value = next((value for name, value in topology.attributes(plugin).items() if name in spellings), None)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if value is not None and not isinstance(value, int | float):
        raise InputError(f"the attribute {spellings[0]} of {plugin.op_type} is {value!r}. Export it as one number.")
    return None if value is None else float(f"{value:.7g}")
