"""What was found in one photo."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from PIL import Image

from nms_onnx.core.errors import InputError, Message, expect
from nms_onnx.runtime.arrays.inputs import numbers
from nms_onnx.runtime.arrays.suppression import suppress
from nms_onnx.runtime.coco_format import coco_entries
from nms_onnx.runtime.draw.drawing import Marks, draw
from nms_onnx.runtime.masks import JoinedMasks, MaskList
from nms_onnx.runtime.media.photos import Photo, as_pixels, is_bgr

_OPTIONAL = {"keypoints": "f4", "class_scores": "f4", "crops": "u1"}  # arrays with a row for each detection


@dataclass(frozen=True, eq=False)
class Detections:
    """N detections in the photo's pixels, best first. Index it as an array to choose some.

    >>> found = Detections([[0, 0, 4, 4], [2, 2, 9, 9]], [0.9, 0.3], [1, 0], names=["cat", "dog"])
    >>> found[found.scores > 0.5].labels
    ['dog']
    """

    boxes: np.ndarray  # float32 [N,4] x1, y1, x2, y2; rotated: [N,5] cx, cy, w, h, radians
    scores: np.ndarray  # float32 [N]
    classes: np.ndarray  # int32 [N]
    names: Sequence[str] | None = field(default=None, repr=False)  # of all the model's classes, by number
    keypoints: np.ndarray | None = None  # float32 [N,P,2 or 3] x, y, visibility
    masks: MaskList | None = field(default=None, repr=False)
    inexact: bool = False  # a gpu or npu model reached its cap of candidates or rounds on this photo
    capped: bool = False  # the model returned as many detections as it can, so the photo may hold more
    region: np.ndarray | None = field(default=None, repr=False)  # float32 [P,2]: the corners of where the model looked
    class_scores: np.ndarray | None = field(default=None, repr=False)  # float32 [N,C]: the score of every class
    crops: np.ndarray | None = field(default=None, repr=False)  # uint8 RGB [N,H,W,3]

    def __post_init__(self) -> None:
        for name, dtype in ({"boxes": "f4", "scores": "f4", "classes": "i4"} | _OPTIONAL).items():
            if name not in _OPTIONAL or getattr(self, name) is not None:
                object.__setattr__(self, name, numbers(name, getattr(self, name)).astype(dtype))
        if self.boxes.shape == (0,):
            object.__setattr__(self, "boxes", self.boxes.reshape(0, 4))
        count = self.scores.size
        if self.boxes.shape not in ((count, 4), (count, 5)) or not self.scores.shape == self.classes.shape == (count,):
            shapes = ", ".join(str(list(array.shape)) for array in (self.boxes, self.scores, self.classes))
            raise InputError(f"boxes, scores and classes must be [N,4 or 5], [N] and [N], not {shapes}.")
        if self.keypoints is not None and self.keypoints.shape[::2] not in ((count, 2), (count, 3)):
            raise InputError(f"keypoints must be [{count},P,2 or 3], not {list(self.keypoints.shape)}.")
        if self.class_scores is not None and self.class_scores.shape[:-1] != (count,):
            raise InputError(f"class_scores must be [{count},C], not {list(self.class_scores.shape)}.")
        if self.crops is not None and (self.crops.ndim != 4 or self.crops.shape[::3] != (count, 3)):
            raise InputError(f"crops must be [{count},H,W,3], not {list(self.crops.shape)}.")
        if self.masks is not None and len(self.masks) != count:
            raise InputError(f"there are {count} boxes but {len(self.masks)} masks. Give one mask for each box.")

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Any) -> "Detections":
        which = np.atleast_1d(np.arange(len(self))[which])
        return replace(
            self,
            boxes=self.boxes[which],
            scores=self.scores[which],
            classes=self.classes[which],
            keypoints=None if self.keypoints is None else self.keypoints[which],
            masks=None if self.masks is None else self.masks.take(which),
            class_scores=None if self.class_scores is None else self.class_scores[which],
            crops=None if self.crops is None else self.crops[which],
        )

    @property
    def labels(self) -> list[str]:
        """Each detection's class name, or its class number where there is no name."""
        names = () if self.names is None else self.names
        return [names[number] if 0 <= number < len(names) else str(number) for number in self.classes.tolist()]

    @property
    def rotated(self) -> bool:
        return self.boxes.shape[1] == 5

    @property
    def corners(self) -> np.ndarray:
        """The four corners of each box, in order around it: [N,4,2]."""
        if not self.rotated:
            return self.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32) * self.boxes[:, None, 2:4] / 2
        cos, sin = np.cos(self.boxes[:, 4]), np.sin(self.boxes[:, 4])
        return self.boxes[:, None, :2] + offsets @ np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)

    @property
    def xyxy(self) -> np.ndarray:
        """Upright boxes [N,4]: `boxes` itself, or the bounds of rotated ones."""
        return np.hstack([self.corners.min(axis=1), self.corners.max(axis=1)]) if self.rotated else self.boxes

    @classmethod
    def join(cls, parts: Iterable["Detections"]) -> "Detections":
        """All of one photo's `parts`, best first, such as two models' results. Classes of the same name become one."""
        expect("parts", parts, Iterable, "a list of Detections")
        parts = list(parts)
        for part in parts:
            expect("each part", part, Detections, "a Detections")
        if not parts:
            return cls(np.empty((0, 4)), np.empty(0), np.empty(0))
        if len(kinds := {part._kind for part in parts}) > 1:
            raise InputError(
                f"cannot join {' and '.join(sorted(kinds))}. Make them alike first, such as with "
                "dataclasses.replace(found, boxes=found.xyxy, keypoints=None, masks=None, crops=None)."
            )
        names, classes = _renumber_classes([part.names for part in parts], [part.classes for part in parts])
        points = [part.keypoints for part in parts if part.keypoints is not None]
        masks = [part.masks for part in parts if part.masks is not None]
        crops = [part.crops for part in parts if part.crops is not None]
        joined = cls(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            classes,
            names,
            np.concatenate(points) if points else None,
            JoinedMasks.of(masks) if masks else None,
            inexact=any(part.inexact for part in parts),
            capped=any(part.capped for part in parts),
            class_scores=_join_class_scores(parts),
            crops=np.concatenate(crops) if crops else None,
        )
        return joined[np.argsort(-joined.scores, kind="stable")]

    def suppress(
        self,
        *,
        method: Literal["greedy", "soft", "matrix", "blend", "none"] = "greedy",
        overlap: Literal["iou", "ios", "diou"] | None = None,
        iou: float | None = None,
        sigma: float | None = None,
        conf: float = 0.001,
        agnostic: bool = False,
    ) -> "Detections":
        """These detections with their overlaps resolved again, as by `nms_onnx.suppress`. Each keeps its own mask."""
        kept = suppress(
            self.boxes,
            self.scores,
            None if agnostic else self.classes,
            method=method,
            overlap=overlap,
            iou=iou,
            sigma=sigma,
            conf=conf,
            keypoints=self.keypoints,
        )
        return replace(self[kept.rows], boxes=kept.boxes, scores=kept.scores, keypoints=kept.keypoints)

    @property
    def _kind(self) -> str:
        words = "rotated boxes" if self.rotated else "boxes"
        if self.keypoints is not None:
            words += f" with keypoints {list(self.keypoints.shape[1:])}"
        if self.crops is not None:
            words += f" with crops {list(self.crops.shape[1:])}"
        return words if self.masks is None else f"{words} with masks"

    def draw(self, photo: Photo, *, labels: bool = True, zoom: int = 1, channels: str = "rgb") -> Image.Image:
        """A copy of `photo`, `zoom` times as large, with these detections on it. `channels` is an array's order."""
        shown = self[np.isfinite(self.boxes).all(axis=1)]
        shown = shown[np.argsort(shown.scores, kind="stable")]
        names = [f"class {label}" for label in shown.labels] if shown.names is None else shown.labels
        classes, scores = shown.classes.tolist(), shown.scores.tolist()
        marks = Marks(shown.corners, shown.rotated, classes, names, scores, shown.keypoints, shown.masks, self.region)
        return draw(marks, as_pixels(photo, is_bgr(channels)), labels, zoom)

    def to_dict(self, **origin: Any) -> list[dict[str, Any]]:
        """Return the list that `nms-onnx detect --json` writes: a dict of plain values for each detection.

        Each starts with the keys in `origin`, such as `image_id=7`, since detections do not know their photo.
        """
        return [origin | entry for entry in coco_entries(self)]

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, with full-size masks. Its `data` holds names, corners and the other arrays."""
        try:
            import supervision
        except ImportError as error:
            raise InputError("to_supervision needs the supervision package. Run `pip install supervision`.") from error
        data = {"class_name": np.array(self.labels, str)}
        if self.rotated:
            data["xyxyxyxy"] = self.corners
        data |= {name: value for name in _OPTIONAL if (value := getattr(self, name)) is not None}
        return supervision.Detections(
            xyxy=self.xyxy,
            mask=None if self.masks is None else self.masks.full(),
            confidence=self.scores,
            class_id=self.classes.astype(int),
            data=data,
        )


def _join_class_scores(parts: Sequence[Detections]) -> np.ndarray | None:
    """None unless all `parts` have a score for the same classes, since one model does not score another's."""
    vectors = [part.class_scores for part in parts if part.class_scores is not None]
    kinds = {
        (own.shape[1], tuple(() if part.names is None else part.names))
        for own, part in zip(vectors, parts, strict=False)
    }
    return np.concatenate(vectors) if len(vectors) == len(parts) and len(kinds) == 1 else None


def _renumber_classes(
    names: Sequence[Sequence[str] | None], classes: Sequence[np.ndarray]
) -> tuple[Sequence[str] | None, np.ndarray]:
    """One list of names, and all the `classes` numbered by it. The first list's numbers stay, and new names follow."""
    lists = [None if own is None else list(own) for own in names]
    if all(own == lists[0] for own in lists):
        return names[0], np.concatenate(classes)
    merged, renumbered = list(lists[0] or ()), []
    for own, labels in zip(lists, classes, strict=True):
        if own is None or ((labels < 0) | (labels >= len(own))).any():
            raise InputError(
                Message(
                    "some of these detections have no class names, so their classes cannot be matched with the "
                    "others'. Append that model with {--names}, or use dataclasses.replace(found, names=[...])."
                )
            )
        if own != lists[0]:
            merged += sorted(set(own) - set(merged), key=own.index)
            known = {name: number for number, name in enumerate(merged)}
            labels = np.array([known[name] for name in own], np.int32)[labels]
        renumbered.append(labels)
    return tuple(merged), np.concatenate(renumbered)
