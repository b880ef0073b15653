"""The stages that `append` and `build` share, from gate to selection."""

from collections.abc import Callable
from typing import NamedTuple

from nms_onnx.emit.decode import Decoded
from nms_onnx.emit.filter import Thresholds, best_classes, filter_candidates, filters_late, gate
from nms_onnx.emit.reading import Rows
from nms_onnx.emit.selection import Selection, Sizes, select
from nms_onnx.ir.builder import Dim, Tensor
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
    keypoints: tuple[int, int] | None = None

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.batch, self.boxes, self.classes, self.rotated, self.keypoints)


def emit_selection(source: Source, thresholds: Thresholds, settings: Settings) -> tuple[Selection, metadata.Taps]:
    g, rows = thresholds.conf.g, None
    if not settings.device.caps_candidates:
        with g.stage("gate"):
            rows = source.select(gate(source.bound(), thresholds))
    with g.stage("decode"):
        decoded = source.decode(rows)
    with g.stage("filter"):
        if filters_late(settings):
            candidates = best_classes(decoded, source.classes, 5 if source.rotated else 4)
        else:
            candidates = filter_candidates(decoded, thresholds, settings, source.classes)
    mask = None if rows is None else rows.mask
    with g.stage("suppress"):
        selection = select(candidates, mask, thresholds, settings, source.sizes)
    tapped = {**candidates._asdict(), "mask": mask}
    names = {role: tensor.name for role, tensor in tapped.items() if tensor is not None}
    stored = None if thresholds.stored is None else thresholds.stored.name
    return selection, metadata.Taps(thresholds.conf.name, thresholds.iou.name, stored, names)
