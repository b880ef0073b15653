"""What verification compared, and the largest differences that it saw."""

from dataclasses import dataclass, field


@dataclass
class Verification:
    runtime: str
    inputs: str  # what it ran on
    tolerance: str
    compared_with_original: bool = True  # False where only the selection could be compared
    images: int = 0  # counted once for each threshold that they ran at
    candidates: int = 0
    detections: int = 0
    suppressed: int = 0
    generated_candidates: int = 0  # fed straight to the selection, and not counted above
    detections_as_saved: int = 0  # at the model's own thresholds
    inexact: int = 0  # images that the model flagged, at its own thresholds
    best_score: float = 0.0
    lowest_conf: float | None = None  # the lowered threshold, where one was needed
    box_difference: float = 0.0  # pixels
    score_difference: float = 0.0
    extras_difference: float = 0.0  # keypoints in pixels, or mask coefficients
    pixel_difference: float | None = None  # grey levels, with --input image
    checked: list[str] = field(default_factory=list)  # what shows that the original file was read rightly
    not_checked: list[str] = field(default_factory=list)  # and what could not be shown, with the reason
    notes: list[str] = field(default_factory=list)
