"""The ways of resolving overlaps, and what each does to a box (docs/methods.md)."""

from dataclasses import dataclass

from nms_onnx.core.errors import Message


@dataclass(frozen=True)
class Method:
    name: str
    uses_iou: bool = False  # it drops boxes that overlap by more than the IoU threshold
    decays_scores: bool = False  # by `sigma`
    blends_boxes: bool = False  # so a result depends on boxes with lower scores too

    @property
    def compares_boxes(self) -> bool:
        return self.uses_iou or self.decays_scores


GREEDY = Method("greedy", uses_iou=True)
SOFT = Method("soft", decays_scores=True)
MATRIX = Method("matrix", decays_scores=True)
BLEND = Method("blend", uses_iou=True, blends_boxes=True)
NONE = Method("none")
METHODS = {method.name: method for method in (GREEDY, SOFT, MATRIX, BLEND, NONE)}


def refusal(method: str, overlap: str, rotated: bool) -> str | None:
    """Why this method and overlap make no sense for such boxes, or None if they do."""
    if rotated and overlap != "iou":
        return Message("{--overlap=} is defined for upright boxes, and these are rotated. Leave it out.", overlap)
    if rotated and METHODS[method].blends_boxes:
        return Message(
            "{--method blend} cannot average rotated boxes, since one box has several equally right angles. Use "
            "{--method greedy}, soft or matrix."
        )
    return None
