"""What photos without labels say of a way to prepare and decode them.

Real objects are found again in the mirrored photo, and junk is not. A right decoding makes the many boxes of one
object agree, where a grid that is half a cell off scatters them. And the box of an object that the photo cuts off ends
at the photo's edge, unless the anchors are too large or too small.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nms_onnx.core.console import track
from nms_onnx.importers.preprocessing.ranking import CandidateFinder
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference import greedy_nms, iou
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.head import Head

_LEAST_SCORE, _MOST_CANDIDATES = 0.1, 200
_MOST_OBJECTS = 5  # in a photo, so that one crowded photo does not outweigh the others
_SAME_OBJECT, _NEAR = 0.5, 0.3  # IoU: the usual one for a match, and a looser one for the boxes around an object
_BLANK = 16  # grey levels between a photo's lightest and darkest values
_AT_THE_EDGE = 0.015  # of the box's side, which is about how precisely a sound detector places it

# These were fitted on the trained detectors of docs/heads.md with COCO photos, so that no wrong choice was clear.
_SURE_OBJECT = 0.5**2  # the strength of one object with a score of 0.5
_TWO_SURE_OBJECTS = 2 * _SURE_OBJECT
_FULL_OF_OBJECTS = 0.8  # a strength that junk seldom reaches on most photos
_BLIND_SHARE = 0.05  # a scaling that keeps less of another's strength sees next to nothing
_FAR_STRONGER = 2  # times the other's strength, which needs no further test on photos that are full of objects
_LEAST_FOR_CORRELATION = 16  # photos
_FEW_PHOTOS_ERRORS = 8  # added standard errors, over the photos less one, since a few photos understate their spread


class _Lead(NamedTuple):
    """The least lead that counts: a share of the other's mean value, and an amount."""

    share: float
    amount: float


_LEAD_AMONG_OBJECTS = _Lead(0.1, 0.03)  # in strength, where most photos hold objects
_LEAD_AMONG_JUNK = _Lead(0.15, 0.1)  # in strength, where junk in a few photos could make the difference
_LEAD_AT_EDGES = _Lead(0.5, 0.1)  # other anchors leave under two thirds as many boxes on the edge
_LEAD_IN_AGREEMENT = _Lead(0, 0.04)  # a grid that is half a cell off costs more IoU than this


class Support(NamedTuple):
    """One value for each photo. More is better."""

    strength: np.ndarray  # the sum of the squared scores of the best objects that are found again in the mirror
    agreement: np.ndarray  # the mean IoU of each object's boxes with its best one; NaN where there is no object
    edges: np.ndarray  # how many sides of objects lie on the photo's edge, weighted by score

    @property
    def finds_objects(self) -> bool:
        return bool(self.strength.max() > _SURE_OBJECT)


def clearly_stronger(one: Support, other: Support) -> bool:
    """On photos with nothing in them, a wrong scaling can find more junk than the right one. That must not count."""
    ours, theirs = one.strength, other.strength
    if len(ours) < 2 or not one.finds_objects:
        return False
    if np.median(ours) > _FULL_OF_OBJECTS:
        return bool(ours.mean() > _FAR_STRONGER * theirs.mean()) or _leads(ours, theirs, _LEAD_AMONG_OBJECTS)
    is_blind = (ours > _TWO_SURE_OBJECTS).sum() >= 2 and theirs.sum() < _BLIND_SHARE * ours.sum()
    return bool(is_blind) or _leads(ours, theirs, _LEAD_AMONG_JUNK, errors=2 + _FEW_PHOTOS_ERRORS / (len(ours) - 1))


def clearly_better(one: Support, other: Support) -> bool:
    """Ahead in some respect, and behind in none."""

    def ahead(a: Support, b: Support) -> bool:
        at_edges = _leads(a.edges, b.edges, _LEAD_AT_EDGES)
        return clearly_stronger(a, b) or _leads(a.agreement, b.agreement, _LEAD_IN_AGREEMENT) or at_edges

    return ahead(one, other) and not ahead(other, one)


def _leads(ours: np.ndarray, theirs: np.ndarray, lead: _Lead, errors: float = 2) -> bool:
    """Whether `ours` is ahead by `lead` on average, and by more than so many standard `errors`."""
    known = np.isfinite(ours - theirs)
    gaps = (ours - theirs)[known]
    if len(gaps) < 3:
        return False
    margin = lead.share * theirs[known].mean() + lead.amount
    return bool(gaps.mean() > max(margin, errors * gaps.std(ddof=1) / _count_independent(gaps) ** 0.5))


def _count_independent(values: np.ndarray) -> float:
    """The effective sample size. A video shows one object in several frames in a row, which prove no more than one."""
    deviations = values - values.mean()
    if len(values) < _LEAST_FOR_CORRELATION or not deviations.any():
        return len(values)
    correlation = max(deviations[1:] @ deviations[:-1] / (deviations @ deviations), 0)
    return float(len(values) * (1 - correlation) / (1 + correlation))


class MirrorTest:
    def __init__(self, traced: TracedModel, photos: Sequence[Source]) -> None:
        self._finder, self._photos = CandidateFinder(traced, _LEAST_SCORE, _MOST_CANDIDATES), photos

    def support(self, heads: list[Head], count: int) -> dict[Head, Support]:
        """The support for each of `heads`, strongest first, on at most `count` evenly spread photos."""
        photos = self._photos[:: -(-len(self._photos) // count)]
        rows = [self._measure(read_photo(photo), heads) for photo in track(photos, "Trying")]
        supports = [Support(*columns) for columns in np.array(rows).transpose(1, 2, 0)]
        return dict(sorted(zip(heads, supports, strict=True), key=lambda each: -each[1].strength.mean()))

    def _measure(self, pixels: np.ndarray, heads: Sequence[Head]) -> list[tuple[float, float, float]]:
        if np.ptp(pixels[::8, ::8], axis=(0, 1)).max() < _BLANK:  # its mirror image is the same, junk included
            return [(0.0, np.nan, 0.0)] * len(heads)
        size, measures = np.array(pixels.shape[1::-1]), []
        for found, flipped in zip(*(self._finder.find(side, heads) for side in (pixels, pixels[:, ::-1])), strict=True):
            x1, y1, x2, y2 = flipped.xyxy.T
            plain = Detections(found.xyxy, found.scores, found.classes)
            mirrored = Detections(
                np.column_stack([size[0] - x2, y1, size[0] - x1, y2]), flipped.scores, flipped.classes
            )
            edges = _edges(plain, size) + _edges(mirrored, size)
            measures.append((_strength(plain, mirrored), _agreement(plain, mirrored), edges))
        return measures


def _objects(found: Detections, most: int = _MOST_OBJECTS) -> Detections:
    return found[greedy_nms(found.boxes, found.scores, found.classes, _NEAR, most)]


def _strength(plain: Detections, mirrored: Detections) -> float:
    objects, again = _objects(plain), _objects(mirrored, 4 * _MOST_OBJECTS)  # near-equal scores change places
    scores = [
        min(score, again.scores[iou(box, again.boxes) > _SAME_OBJECT].max(initial=0))
        for box, score in zip(objects.boxes, objects.scores, strict=True)
    ]
    return float(np.square(scores).sum())


def _agreement(plain: Detections, mirrored: Detections) -> float:
    boxes, scores = np.vstack([plain.boxes, mirrored.boxes]), np.concatenate([plain.scores, mirrored.scores])
    total = weight = 0.0
    for box in _objects(plain).boxes:
        overlaps = iou(box, boxes)
        near = (overlaps > _NEAR) & (overlaps < 1)
        total += overlaps[near] @ scores[near]
        weight += scores[near].sum()
    return total / weight if weight else np.nan


def _edges(found: Detections, size: np.ndarray) -> float:
    objects = _objects(found)
    sides = np.tile(np.abs(objects.boxes[:, 2:] - objects.boxes[:, :2]), 2)
    distances = (objects.boxes - [0, 0, *size]) / (_AT_THE_EDGE * sides + 1)
    return float(objects.scores @ np.exp(-(distances**2)).sum(axis=1))
