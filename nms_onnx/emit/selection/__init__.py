"""From candidates to final detections. Each selector is one module here; docs/methods.md says what they compute."""

from nms_onnx.core.errors import InputError, Message
from nms_onnx.emit.filter import Candidates, Thresholds, apply_thresholds
from nms_onnx.emit.selection.fixed import select_fixed
from nms_onnx.emit.selection.loop import by_loop
from nms_onnx.emit.selection.matrix import by_matrix
from nms_onnx.emit.selection.operator import by_operator
from nms_onnx.emit.selection.slots import by_image
from nms_onnx.emit.selection.tables import Problem, Selection, Sizes
from nms_onnx.ir.builder import Tensor
from nms_onnx.spec.methods import GREEDY, MATRIX, NONE, SOFT, refusal
from nms_onnx.spec.settings import Settings

__all__ = ["Selection", "Sizes", "check_method", "select", "select_again"]


def check_method(settings: Settings, rotated: bool) -> None:
    if reason := refusal(settings.method, settings.overlap, rotated):
        raise InputError(reason)
    if settings.method == SOFT.name and settings.device.caps_candidates:
        raise InputError(
            Message(
                "{--method soft} needs one step for each detection, and {--target=} has no loops. Use "
                "{--method matrix}, which lowers all scores in one step, or {--target cpu}.",
                settings.target,
            )
        )


def select(
    candidates: Candidates, mask: Tensor | None, thresholds: Thresholds, settings: Settings, sizes: Sizes
) -> Selection:
    """`mask` [B,N] has a one for each row of `candidates`. Only a batch on the cpu target needs it."""
    check_method(settings, sizes.rotated)
    problem = Problem(candidates, thresholds, settings, sizes)
    if settings.device.caps_candidates:
        return select_fixed(problem)
    slots = by_image(problem, mask)
    if problem.method is NONE:
        return problem.to_selection(slots.best(settings.max_det))
    if problem.method is MATRIX:
        return by_matrix(problem, slots.rank())
    shares_columns = settings.groups.shared and candidates.classes is None  # the operator keeps each column apart
    if problem.method is GREEDY and settings.overlap == "iou" and not (sizes.rotated or shares_columns):
        return by_operator(problem, slots)
    return by_loop(problem, slots.rank())


def select_again(table: Candidates, thresholds: Thresholds, settings: Settings, sizes: Sizes) -> Selection:
    """Threshold and select among one image's detections, such as those of its tiles, on the cpu target.

    `table` has at least one row, with scores and classes [n,1]. A row whose score is 0 is nothing.
    """
    scores = apply_thresholds(table.scores, table.classes, thresholds, sizes.classes)
    return select(table._replace(scores=scores), None, thresholds, settings, sizes._replace(batch=1))
