"""The model's outputs, in the form that each kind of consumer reads (docs/outputs.md)."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import ModelProto, ValueInfoProto, helper

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message
from nms_onnx.emit.filter import with_blank_row
from nms_onnx.emit.selection import Selection
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, INT32, Tensor
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.spec import record as metadata
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tasks import DETECT
from nms_onnx.spec.ultralytics import hides_batch_name, ultralytics_metadata

Shape = list[int | str]


class OutputTensor(NamedTuple):
    tensor: Tensor
    kind: int
    shape: Shape  # after the batch axis


def check_layout(settings: Settings, head: Head) -> None:
    if settings.layout == "flat" and head.task.extra:
        raise InputError(
            Message(
                "{--layout flat} has no room for this model's {}. Use {--layout tensors} or packed.", head.task.extra
            )
        )


def emit_outputs(
    selection: Selection,
    boxes: Tensor,
    extras: Tensor | None,
    prototypes: OutputTensor | None,
    head: Head | None,
    settings: Settings,
    batch: int | str,
    classes: int | str,
) -> list[ValueInfoProto]:
    """Gather the selected rows of `boxes` and `extras`, and name the results. `classes` is how many there are."""
    g, limit = boxes.g, settings.max_det
    task = head.task if head else DETECT
    outputs = {
        "num_dets": OutputTensor(selection.found, INT32, [1]),
        "det_boxes": OutputTensor(with_blank_row(boxes).take(selection.box_rows), FLOAT, [limit, task.box_width]),
        "det_scores": OutputTensor(selection.scores, FLOAT, [limit]),
        "det_classes": OutputTensor(selection.classes, INT32, [limit]),
    }
    if head and extras is not None:
        shape: Shape = (
            [head.keypoints.count or 0, head.keypoints.values] if task.has_keypoints else [head.width("masks")]
        )
        rows = selection.box_rows if task.has_keypoints else selection.rows
        taken = with_blank_row(extras, 1 + len(shape)).take(rows)
        outputs[str(task.output)] = OutputTensor(taken, FLOAT, [limit, *shape])
    if settings.layout != "tensors":
        outputs = {"detections": _pack(outputs, head, limit)}
    flat = []
    if settings.layout == "flat":
        g.named(_flat(outputs.pop("detections").tensor, selection.scores, limit), "detections")
        flat.append(helper.make_tensor_value_info("detections", FLOAT, ["count", 7]))
    if prototypes:
        outputs["mask_prototypes"] = prototypes
    if selection.inexact is not None:
        outputs["inexact"] = OutputTensor(selection.inexact, INT32, [1])
    if selection.class_scores is not None:
        if isinstance(classes, int):
            what = Message("with {--class-scores True}, {--max-det} x the number of classes")
            limits.enforce(what, limit * classes, limits.MAX_CLASS_SCORES)
        taken = with_blank_row(selection.class_scores).take(selection.rows)
        outputs["det_class_scores"] = OutputTensor(taken, FLOAT, [limit, classes])
    return flat + [
        helper.make_tensor_value_info(g.named(tensor, name).name, kind, [batch, *shape])
        for name, (tensor, kind, shape) in outputs.items()
    ]


def _pack(outputs: dict[str, OutputTensor], head: Head | None, limit: int) -> OutputTensor:
    boxes, scores, classes, *extras = (output.tensor for output in list(outputs.values())[1:])
    rest = [extra.reshape(0, 0, -1) for extra in extras]
    if head and head.task.rotated:
        boxes, rest = boxes.slice(0, 4, 2), [boxes.slice(4, 5, 2)]
    width = (
        6 + sum(head.width(field) for field in head.fields if field in ("angle", "keypoints", "masks")) if head else 6
    )
    return OutputTensor(
        boxes.g.concat([boxes, scores.unsqueeze(2), classes.cast(FLOAT).unsqueeze(2), *rest], 2), FLOAT, [limit, width]
    )


def _flat(packed: Tensor, scores: Tensor, limit: int) -> Tensor:
    """[N,7]. The rows are picked last, so that no tensor before the output can be empty."""
    g, flat_scores = packed.g, scores.reshape(-1)
    images = (g.arange(flat_scores.dim(0)) // limit).cast(FLOAT).unsqueeze(1)
    return g.concat([images, packed.reshape(-1, 6)], 1).take(flat_scores.apply("NonZero").squeeze(0))


def finish_model(editor: Editor, outputs: Sequence[ValueInfoProto], record: metadata.Record) -> ModelProto:
    """The edited model, returning only `outputs`, with `record` in its metadata."""
    if hides_batch_name(record):
        outputs[0].type.tensor_type.shape.dim[0].ClearField("dim_param")
    editor.set_outputs(outputs)
    _name_in_place(editor, {output.name for output in outputs})
    editor.metadata |= {**ultralytics_metadata(record, editor.metadata), metadata.KEY: metadata.encode(record)}
    if record.settings.runtime_thresholds:
        used = {name for node in editor.g.nodes for name in topology.reads(node)}
        used -= {value.name for value in editor.inputs}
        editor.inputs += [
            declare_value(name, FLOAT, [1]) for name in (record.taps.conf, record.taps.iou) if name in used
        ]
    return editor.finish()


def _name_in_place(editor: Editor, outputs: set[str]) -> None:
    """Do without the Identity that names each output, for which CoreML would take the data back from the CPU."""
    for node in list(editor.g.nodes):
        if node.op_type == "Identity" and node.output[0] in outputs:
            editor.g.nodes.remove(node)
            editor.replace(node.output[0], editor.tensor(node.input[0]))
