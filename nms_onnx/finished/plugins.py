"""TensorRT's NMS plugins, which ONNX Runtime cannot load. Their inputs and attributes say all that is needed."""

from msgspec.structs import replace
from onnx import ModelProto, NodeProto

from nms_onnx.finished.assembling import Part, as_rows, assemble
from nms_onnx.finished.boxes import box_form
from nms_onnx.finished.feeding import feed_from_graph, find_size_inputs
from nms_onnx.finished.flow import NMS
from nms_onnx.finished.habits import Habits
from nms_onnx.finished.results import Cut
from nms_onnx.finished.scores import DenseScores
from nms_onnx.finished.trial import Trial, Unreadable
from nms_onnx.host.loading import Host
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
    flow_out = topology.upstream(topology.producers(host.proto.graph.node), plugin.input)
    late = [node for node in host.proto.graph.node if not flow_out.intersection(node.output)]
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
    count, classes = trial.shape(scores)[1], trial.size(scores) // trial.batch // trial.shape(scores)[1]
    if trial.size(boxes) != trial.batch * count * 4:
        raise Unreadable(f"its {plugin.op_type} node takes a box for each class")
    background = _attribute(plugin, _BACKGROUND)
    if background not in (None, -1, 0, classes - 1):
        raise Unreadable(f"its background class, {background}, is neither the first nor the last")
    used = range(1, classes) if background == 0 else range(classes - (background == classes - 1))

    rerun = trial.experiment([boxes])
    sizes = find_size_inputs(trial, lambda given: rerun(given)[boxes].reshape(-1, 4))
    values = rerun({})[boxes][0].reshape(count, 4)
    editor = Editor(trial.host.proto, "dense")
    part = Part(as_rows(trial, editor.tensor(boxes), trial.shape(boxes), count), values)
    dense = DenseScores((scores,), count, classes, columns=False, logits=bool(options.get("score_activation")))
    form = replace(box_form(values, in_grid=True), coding="centre" if options.get("box_coding") == 1 else "corners")
    head = assemble(trial, editor, [part], form, dense, used, used.start)
    notes = feed_from_graph(trial, editor, sizes)
    conf, iou, max_det = (_attribute(plugin, names) for names in (_CONF, _IOU, _MAX_DET))
    agnostic = bool(options.get("class_agnostic"))
    habits = Habits(conf and max(conf, 0), iou, int(max_det or 1), agnostic=agnostic, multi_label=True)
    return Cut(editor, head, habits, notes, needs_nms=True)


def _attribute(plugin: NodeProto, spellings: tuple[str, ...]) -> float | None:
    values = [value for name, value in topology.attributes(plugin).items() if name in spellings]
    return float(f"{values[0]:.7g}") if values and isinstance(values[0], int | float) else None
