"""COCO's rule for which detections are right. AP, precision and recall, and `tune` all use it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_OVERLAP = 0.5  # the least at which a detection can be right
RIGHT, WRONG, IGNORED = 1, -1, 0


class ImageEval(NamedTuple):
    """The P pairs of a detection and a label that overlap enough to match, in one photo or in several.

    Each detection's pairs are in order of falling overlap. Of two equal ones the later label is first, as in COCO.
    """

    detections: np.ndarray  # int32 [P]
    labels: np.ndarray  # int32 [P]
    overlaps: np.ndarray  # [P]
    crowds: np.ndarray  # bool, for each label
    detection_count: int

    @classmethod
    def from_overlaps(cls, overlaps: np.ndarray, crowds: np.ndarray) -> "ImageEval":
        """Take the pairs from one photo's `overlaps` [detections,labels]."""
        rows, columns = np.nonzero(overlaps >= MIN_OVERLAP)
        order = np.lexsort((-columns, -overlaps[rows, columns]))
        rows, columns = rows[order].astype(np.int32), columns[order].astype(np.int32)
        return cls(rows, columns, overlaps[rows, columns], crowds, len(overlaps))

    @classmethod
    def concatenate(cls, images: Sequence["ImageEval"]) -> "ImageEval":
        """Join photos, so that they are matched in one call. Detections and labels are numbered straight through."""
        parts, detection_count, label_count = [], 0, 0
        for image in images:
            parts.append((image.detections + detection_count, image.labels + label_count, image.overlaps, image.crowds))
            detection_count += image.detection_count
            label_count += len(image.crowds)
        detections, labels, overlaps, crowds = map(np.concatenate, zip(*parts, strict=True))
        return cls(detections, labels, overlaps, crowds, detection_count)

    def match(self, kept: np.ndarray, threshold: float = MIN_OVERLAP, ignored: np.ndarray | None = None) -> np.ndarray:
        """Return RIGHT, WRONG or IGNORED for each of the detections `kept`, which are best first within a photo.

        Each in turn takes the free label that it overlaps most, by `threshold` or more. It takes an `ignored` label
        (bool; by default the crowds) only if there is no other, and is then ignored too. A crowd is always free.
        """
        ignored = self.crowds if ignored is None else ignored
        ranks = np.full(self.detection_count, -1)
        ranks[kept] = np.arange(len(kept))
        usable = (ranks[self.detections] >= 0) & (self.overlaps >= threshold)
        ranks, labels = ranks[self.detections[usable]], self.labels[usable]
        order = np.lexsort((ignored[labels], ranks))
        crowds, taken, matches = self.crowds.tolist(), set(), {}
        for rank, label in zip(ranks[order].tolist(), labels[order].tolist(), strict=True):
            if rank not in matches and (label not in taken or crowds[label]):
                matches[rank] = label
                taken.add(label)
        results = np.full(len(kept), WRONG, np.int8)
        results[list(matches)] = np.where(ignored[list(matches.values())], IGNORED, RIGHT)
        return results
