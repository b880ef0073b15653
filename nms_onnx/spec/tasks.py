"""What a detector finds beside boxes, scores and classes."""

from dataclasses import dataclass

LEAST_EXTENT = 1e-3  # pixels of a box that a mask covers, so that an empty one divides nothing by 0


@dataclass(frozen=True)
class Task:
    name: str  # as exporters write it in a model's metadata
    extra: str | None = None  # what it adds, in words
    output: str | None = None  # the output that holds each detection's extra values
    rotated: bool = False
    has_keypoints: bool = False
    has_masks: bool = False

    @property
    def box_width(self) -> int:
        return 5 if self.rotated else 4


DETECT = Task("detect")
POSE = Task("pose", "keypoints", "det_keypoints", has_keypoints=True)
SEGMENT = Task("segment", "masks", "det_mask_coefs", has_masks=True)
OBB = Task("obb", "angles", rotated=True)
TASKS = {task.name: task for task in (DETECT, POSE, SEGMENT, OBB)}
