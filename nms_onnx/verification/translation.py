"""Checking that boxes move with the picture. This needs no photos, and nothing that was read from the file.

A detector finds much the same objects in a picture that is moved by whole cells. If the box values are read rightly,
both corners of each box move as far as the picture. A wrong unit scales that move, swapped axes turn it, and a centre
and size that are read as corners move only the first corner.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nms_onnx.core.errors import VerificationError
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.synthetic import generate_pictures

_MOST_PAIRS = 8
_LONGEST_STEP = 64  # pixels, which is a whole number of cells on nearly every level of a detector
_FOLLOWED, _TWINS = 16, 3  # objects in a picture; and for each, those of the nearest scores that it may have become
_DISTINCT = 0.04  # of the range of all coordinates. Nearer boxes are one object.
_SAME_SCORE = 0.3  # relative: an object's score changes a little as it nears the picture's edge
_SAME_MOVE = 0.06  # of the move's longest coordinate, which a sound network's boxes keep to
# Objects that move alike. Fewer may do so by chance on a grid of equal boxes, and more of them the more are followed.
_LEAST_AGREEING, _LEAST_AGAINST, _LEAST_SHARE = 3, 5, 0.1


def step_for(size: tuple[int, int]) -> int:
    """How far to move a picture of `size`: a power of two, and no more than a quarter of its shorter side."""
    return min(2 ** max(min(size) // 4, 1).bit_length() // 2, _LONGEST_STEP)


def picture_pairs(size: tuple[int, int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pictures of `size` (width, height), each with the same scene moved by `step_for(size)` to the right and up."""
    (width, height), step = size, step_for(size)
    for seed in range(_MOST_PAIRS):
        (scene,) = generate_pictures(1, (width + step, height + step), seed)
        yield scene[:height, step:].copy(), scene[step:, :width].copy()


def follow_boxes(pairs: Iterable[Sequence[Detections]], step: int) -> bool:
    """Whether boxes were seen to move with the picture. False if too few could be followed from one to the other.

    `pairs` gives the candidates for `picture_pairs`, best first. Raises VerificationError if they agree on another
    move.
    """
    expected, moves = np.array([step, -step, step, -step]), np.zeros((0, _TWINS, 4))
    for earlier_pairs, (before, after) in enumerate(pairs):
        moves = np.concatenate([moves, _possible_moves(before, after)])
        options = np.vstack([expected, _misreadings(moves.reshape(-1, 4), expected)])
        gaps = np.abs(moves - options[:, None, None]).max(axis=3)  # [options, objects, twins]
        support = (gaps <= _SAME_MOVE * np.abs(options).max(axis=1)[:, None, None]).any(axis=2).sum(axis=1)
        best = support.argmax()
        if best == 0 and support[0] >= _LEAST_AGREEING:
            return True
        if earlier_pairs and support[best] >= max(_LEAST_AGAINST, 3 * support[0], _LEAST_SHARE * len(moves)):
            x1, y1, x2, y2 = options[best]
            raise VerificationError(
                f"when the picture moves by ({step}, {-step}) pixels, the corners of its boxes move by "
                f"({x1:.3g}, {y1:.3g}) and ({x2:.3g}, {y2:.3g}). So their units, order or coding are read wrongly.",
                "Describe the outputs in a head file, as docs/heads.md shows, or export the network without its own "
                "resizing and post-processing.",
            )
    return False


def _possible_moves(before: Detections, after: Detections) -> np.ndarray:
    """[n,twins,4]: the moves from each object in `before` to those in `after` of its class and score, or NaN."""
    objects, targets = _objects(before, after), _objects(after, before)
    gaps = np.abs(targets.scores / objects.scores[:, None].astype(np.float64) - 1)  # tiny scores overflow float32
    gaps[(objects.classes[:, None] != targets.classes) | (gaps > _SAME_SCORE)] = np.inf
    moves = np.full((len(objects), _TWINS, 4), np.nan)
    for row, twins in enumerate(np.argsort(gaps, axis=1)[:, :_TWINS]):
        twins = twins[np.isfinite(gaps[row, twins])]
        moves[row, : len(twins)] = targets.boxes[twins] - objects.boxes[row]
    return moves[np.isfinite(moves[:, 0, 0])]


def _objects(found: Detections, other: Detections) -> Detections:
    """The best distinct boxes, but for those that the `other` picture has in the same place, as its edges give.

    Boxes are told apart by their distance, since their overlap would depend on how they are read.
    """
    boxes, others, chosen = found.xyxy, other.xyxy, list[int]()
    radius, waiting = _DISTINCT * np.ptp(boxes) if len(found) else 0, np.ones(len(found), bool)
    while waiting.any() and len(chosen) < _FOLLOWED:
        row = int(waiting.argmax())
        in_place = np.abs(others - boxes[row]).max(axis=1) <= radius / 8
        if not np.isclose(other.scores[in_place], found.scores[row], _SAME_SCORE / 6, 0).any():
            chosen.append(row)
        waiting &= np.abs(boxes - boxes[row]).max(axis=1) > radius
    return Detections(boxes[chosen], found.scores[chosen], found.classes[chosen])


def _misreadings(moves: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Those of `moves` [n,4] that a wrong reading could give. It moves boxes along both axes, as an edge does not."""
    along_axes = np.abs(moves).reshape(-1, 2, 2).max(axis=1)
    is_wrong = np.abs(moves - expected).max(axis=1) > 2 * _SAME_MOVE * expected[0]
    return moves[is_wrong & (4 * along_axes.min(axis=1) > along_axes.max(axis=1))]
