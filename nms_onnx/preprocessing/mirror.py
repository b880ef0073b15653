"""What photos without labels say of a way to prepare and decode them.

Real objects are found again in the mirrored photo, and junk is not. A right decoding makes the many boxes of one
object agree, where a grid that is half a cell off scatters them. And the box of an object that the photo cuts off ends
at the photo's edge, unless the anchors are too large or too small.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nms_onnx.base.progress import track
from nms_onnx.host.inputs import other_feeds
from nms_onnx.host.probe import Feeds, Probe, run
from nms_onnx.media.photos import read_photo
from nms_onnx.media.sources import Source
from nms_onnx.reference import greedy_nms, iou
from nms_onnx.reference.decode import decode
from nms_onnx.reference.preprocess import Placement, preprocess
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.head import Head, Preprocessing

_LEAST_SCORE = 0.1
_MOST_CANDIDATES = 200
_MOST_OBJECTS = 5
_SAME_OBJECT, _NEAR = 0.5, 0.3  # IoU
_FULL_OF_OBJECTS = 0.8  # a strength that junk seldom reaches on most photos
_BLANK = 16  # grey levels
_AT_THE_EDGE = 0.015  # of the box's side


class Support(NamedTuple):
    """One value for each photo. More is better."""

    strength: np.ndarray  # the sum of the squared scores of the best objects that are found again in the mirror
    agreement: np.ndarray  # the mean IoU of each object's boxes with its best one; NaN where there is no object
    edges: np.ndarray  # how many sides of objects lie on the photo's edge, weighted by score

    @property
    def finds_objects(self) -> bool:
        return bool(self.strength.max() > 0.5**2)


def clearly_stronger(one: Support, other: Support) -> bool:
    """On photos with nothing in them, a wrong scaling can find more junk than the right one. That must not count."""
    ours, theirs = one.strength, other.strength
    if len(ours) < 2 or not one.finds_objects:
        return False
    if np.median(ours) > _FULL_OF_OBJECTS:
        return bool(ours.mean() > 2 * theirs.mean()) or _leads(ours, theirs, 0.1 * theirs.mean() + 0.03)
    is_blind = (ours > 0.5).sum() >= 2 and theirs.sum() < 0.05 * ours.sum()
    return bool(is_blind) or _leads(ours, theirs, 0.15 * theirs.mean() + 0.1, errors=2 + 8 / (len(ours) - 1))


def clearly_better(one: Support, other: Support) -> bool:
    """Ahead in some respect, and behind in none."""

    def ahead(a: Support, b: Support) -> bool:
        at_edges = _leads(a.edges, b.edges, 0.5 * b.edges.mean() + 0.1)
        return clearly_stronger(a, b) or _leads(a.agreement, b.agreement, 0.04) or at_edges

    return ahead(one, other) and not ahead(other, one)


def _leads(ours: np.ndarray, theirs: np.ndarray, margin: float, errors: float = 2) -> bool:
    """By `margin` on average, and by more than so many standard `errors`."""
    gaps = (ours - theirs)[np.isfinite(ours - theirs)]
    return len(gaps) >= 3 and bool(gaps.mean() > max(margin, errors * gaps.std(ddof=1) / len(gaps) ** 0.5))


class MirrorTest:
    def __init__(self, probe: Probe, photos: Sequence[Source], most: int) -> None:
        self._probe, self._session = probe, probe.host.session()
        self._photos = photos[:: -(-len(photos) // most)]

    def support(self, heads: Sequence[Head]) -> list[Support]:
        """For each of `heads`, which all state their preprocessing."""
        rows = [self._measure(read_photo(photo), heads) for photo in track(self._photos, "Trying")]
        return [Support(*columns) for columns in np.array(rows).transpose(1, 2, 0)]

    def _measure(self, pixels: np.ndarray, heads: Sequence[Head]) -> list[tuple[float, float, float]]:
        if np.ptp(pixels[::8, ::8], axis=(0, 1)).max() < _BLANK:  # its mirror image is the same, junk included
            return [(0.0, np.nan, 0.0)] * len(heads)
        runs = {}  # heads that prepare photos alike share them
        measures = []
        for head in heads:
            assert head.preprocessing is not None
            if head.preprocessing not in runs:
                runs[head.preprocessing] = [self._run(side, head.preprocessing) for side in (pixels, pixels[:, ::-1])]
            plain, flipped = (self._candidates(head, *each) for each in runs[head.preprocessing])
            size = np.array(pixels.shape[1::-1])
            mirrored = _mirrored(flipped, size[0])
            edges = _edges(plain, size) + _edges(mirrored, size)
            measures.append((_strength(plain, mirrored), _agreement(plain, mirrored), edges))
        return measures

    def _run(self, pixels: np.ndarray, steps: Preprocessing) -> tuple[Feeds, Placement]:
        host, network = self._probe.host, self._probe.network
        tensor, placement = preprocess(np.ascontiguousarray(pixels), steps, network)
        batch = network.batch or 1
        feeds = {network.name: tensor.repeat(batch, axis=0), **other_feeds(host.proto, batch)}
        return run(host, self._session, feeds), placement

    def _candidates(self, head: Head, outputs: Feeds, placement: Placement) -> Detections:
        """The best boxes, upright and in the photo's pixels. Classes are left out, since a mirror changes some."""
        decoded = decode(head, outputs, self._probe.network.size)
        scores = np.fmax.reduce(decoded.scores, axis=1, initial=0) * np.isfinite(decoded.boxes).all(axis=1)
        best = np.argsort(-scores, kind="stable")[:_MOST_CANDIDATES]
        best = best[scores[best] > _LEAST_SCORE]
        found = Detections(decoded.boxes[best], scores[best], np.zeros(len(best)))
        corners = placement.points_to_source(found.xyxy.reshape(-1, 2, 2))  # not clipped
        return Detections(corners.reshape(-1, 4), found.scores, found.classes)


def _mirrored(found: Detections, width: int) -> Detections:
    x1, y1, x2, y2 = found.boxes.T
    return Detections(np.column_stack([width - x2, y1, width - x1, y2]), found.scores, found.classes)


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
