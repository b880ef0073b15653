"""What `evaluate` returns."""

from dataclasses import dataclass

from nms_onnx.measure.average_precision import AveragePrecision
from nms_onnx.measure.counting import Quality


@dataclass(frozen=True)
class ClassAccuracy:
    name: str
    labels: int
    ap: dict[str, AveragePrecision]  # by what is compared: "boxes", "rotated", "masks" or "keypoints"
    quality: Quality


@dataclass(frozen=True)
class Accuracy(AveragePrecision):
    """One model's figures. `ap` and its kin are those of upright boxes."""

    name: str
    rotated: AveragePrecision | None  # these three: None unless both the model and the labels have them
    masks: AveragePrecision | None
    keypoints: AveragePrecision | None
    quality: Quality  # at the model's own thresholds
    conf: float  # its own threshold, for classes that have none of their own
    classes: tuple[ClassAccuracy, ...]
    photos: int
    folder: str  # the deepest one that holds them all
    capped: int  # photos on which it returned as many detections as it can
    inexact: int  # photos on which a gpu or npu model reached its cap of candidates or rounds
    skipped_labels: int
    notes: tuple[str, ...]  # what bears on reading the figures
    skipped: tuple[str, ...]  # why each unusable photo was left out
