"""The model's outputs, in the form that each kind of consumer reads (docs/outputs.md)."""

from typing import NamedTuple

from onnx import ValueInfoProto, helper

from nms_onnx.core.errors import InputError, Message
from nms_onnx.emit.filter import with_blank_row
from nms_onnx.emit.selection import Selection
from nms_onnx.ir.builder import FLOAT, INT32, Tensor
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tasks import DETECT

Shape = list[int | str]


class Emitted(NamedTuple):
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
    prototypes: Emitted | None,
    head: Head | None,
    settings: Settings,
    batch: int | str,
) -> list[ValueInfoProto]:
    """Gather the selected rows of `boxes` and `extras`, and name the results."""
    g, limit = boxes.g, settings.max_det
    task = head.task if head else DETECT
    outputs = {
        "num_dets": Emitted(selection.found, INT32, [1]),
        "det_boxes": Emitted(with_blank_row(boxes).take(selection.box_rows), FLOAT, [limit, task.box_width]),
        "det_scores": Emitted(selection.scores, FLOAT, [limit]),
        "det_classes": Emitted(selection.classes, INT32, [limit]),
    }
    if head and extras is not None:
        shape: Shape = (
            [head.keypoints.count or 0, head.keypoints.values] if task.has_keypoints else [head.width("masks")]
        )
        rows = selection.box_rows if task.has_keypoints else selection.rows
        taken = with_blank_row(extras, 1 + len(shape)).take(rows)
        outputs[str(task.output)] = Emitted(taken, FLOAT, [limit, *shape])
    if settings.layout != "tensors":
        outputs = {"detections": _packed(outputs, head, limit)}
    if settings.layout == "flat":
        g.named(_flat(outputs["detections"].tensor, selection.scores, limit), "detections")
        return [helper.make_tensor_value_info("detections", FLOAT, ["count", 7])]
    if prototypes:
        outputs["mask_prototypes"] = prototypes
    if selection.inexact is not None:
        outputs["inexact"] = Emitted(selection.inexact, INT32, [1])
    return [
        helper.make_tensor_value_info(g.named(tensor, name).name, kind, [batch, *shape])
        for name, (tensor, kind, shape) in outputs.items()
    ]


def _packed(outputs: dict[str, Emitted], head: Head | None, limit: int) -> Emitted:
    boxes, scores, classes, *extras = (output.tensor for output in list(outputs.values())[1:])
    rest = [extra.reshape(0, 0, -1) for extra in extras]
    if head and head.task.rotated:
        boxes, rest = boxes.slice(0, 4, 2), [boxes.slice(4, 5, 2)]
    width = (
        6 + sum(head.width(field) for field in head.fields if field in ("angle", "keypoints", "masks")) if head else 6
    )
    return Emitted(
        boxes.g.concat([boxes, scores.unsqueeze(2), classes.cast(FLOAT).unsqueeze(2), *rest], 2), FLOAT, [limit, width]
    )


def _flat(packed: Tensor, scores: Tensor, limit: int) -> Tensor:
    """[N,7]. The rows are picked last, so that no tensor before the output can be empty."""
    g, flat_scores = packed.g, scores.reshape(-1)
    images = (g.arange(flat_scores.dim(0)) // limit).cast(FLOAT).unsqueeze(1)
    return g.concat([images, packed.reshape(-1, 6)], 1).take(flat_scores.apply("NonZero").squeeze(0))
