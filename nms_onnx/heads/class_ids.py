"""Models that return only each box's best score and its class number, as exports for DeepStream do."""

from msgspec.structs import replace

from nms_onnx.heads.evidence import UNCLEAR, Structure
from nms_onnx.heads.geometry import check_boxes
from nms_onnx.heads.shapes import Mismatch, Stage, describe_field
from nms_onnx.heads.trace import Trace
from nms_onnx.host.probe import Probe
from nms_onnx.spec.head import Head


def counted(head: Head, probe: Probe, trace: Trace | None) -> tuple[Head, Structure]:
    """`head` with its number of classes: where each channel beats the one before it, the last class wins."""
    if trace is None:
        raise Mismatch("scores.classes", "give it: a class number does not show how many there are", Stage.COLUMNS)
    boxes = check_boxes(head, probe, trace)
    ids, scores = trace.varied.few(head, "class_id"), trace.varied.few(head, "objectness")
    last = trace.rising.few(head, "class_id")
    if (ids % 1).any() or last.min() != last.max() or not 0 <= ids.min() <= ids.max() <= last.max():
        raise Mismatch(
            "outputs.fields", f"{describe_field(head, probe, 'class_id')} holds no class number", Stage.SCORES
        )
    if not (trace.outputs.bounded(head, "objectness").all() and (scores % 1).any()):
        raise Mismatch("outputs.fields", f"{describe_field(head, probe, 'objectness')} holds no score", Stage.SCORES)
    if head.scores.background == "none" and trace.outputs.few(head, "class_id").min() == 1:  # in a tie, the first wins
        raise Mismatch("scores.background", "the class numbers start at 1", Stage.EXTRAS)
    count = int(last.max()) + (head.scores.background == "none")
    head = replace(head, scores=replace(head.scores, classes=max(1, count)))
    return head, Structure(boxes, UNCLEAR, UNCLEAR, UNCLEAR, "none", "none")
