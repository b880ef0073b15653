"""The stages that `append` and `build` share, from gate to selection."""

from collections.abc import Callable
from typing import NamedTuple

from nms_onnx.emit.decode import Decoded
from nms_onnx.emit.filter import (
    Thresholds,
    best_classes,
    drop_small,
    filter_candidates,
    filters_late,
    gate,
    without_nan,
)
from nms_onnx.emit.groups import merge_scores
from nms_onnx.emit.reading import Rows
from nms_onnx.emit.selection import Selection, Sizes, select
from nms_onnx.ir.builder import Dim, Tensor
from nms_onnx.spec import record as metadata
from nms_onnx.spec.settings import Settings


class Source(NamedTuple):
    """Where scored boxes come from."""

    batch: Dim
    boxes: Dim
    classes: Dim  # after merging
    rotated: bool
    bound: Callable[[], Tensor]  # [B,N], at least each box's best score
    select: Callable[[Tensor], Rows]
    decode: Callable[[Rows | None], Decoded]
    keypoints: tuple[int, int] | None = None
    to_results: Callable[[Tensor], Tensor] = lambda boxes: boxes  # decoded boxes in the pixels of the results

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
        decoded = decoded._replace(scores=merge_scores(decoded.scores, settings.groups, source.classes))
    with g.stage("filter"):
        least = g.constant([float(settings.min_size)], g.fresh_name("min_size")) if settings.min_size else None
        if least is not None:
            in_results = source.to_results(decoded.boxes)
            decoded = decoded._replace(scores=drop_small(decoded.scores, in_results, source.rotated, least))
        if filters_late(settings):
            candidates = best_classes(decoded, source.classes, 5 if source.rotated else 4)
        else:
            candidates = filter_candidates(decoded, thresholds, settings, source.classes)
        if settings.class_scores:
            candidates = candidates._replace(class_scores=without_nan(decoded.scores))
    mask = None if rows is None else rows.mask
    with g.stage("suppress"):
        selection = select(candidates, mask, thresholds, settings, source.sizes)
    tapped = {**candidates._asdict(), "mask": mask}
    names = {role: tensor.name for role, tensor in tapped.items() if tensor is not None}
    stored, min_size = (None if tensor is None else tensor.name for tensor in (thresholds.stored, least))
    return selection, metadata.Taps(thresholds.conf.name, thresholds.iou.name, stored, names, min_size)
