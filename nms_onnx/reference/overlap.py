"""How much one box overlaps others, from 0 to 1. The two arguments broadcast, so they may also be lists of pairs.

Upright boxes are corners, and are compared in the precision given. Flipped corners are put in order. A box with no
area overlaps nothing.
"""

from collections.abc import Callable

import numpy as np

Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]


def iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union of `box` [4] with `others` [N,4]."""
    with np.errstate(all="ignore"):
        intersection, area, areas = _areas(box, others)
        return _ratio(intersection, (area + areas) - intersection)


def ios(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over the smaller area, of `box` [4] with `others` [N,4]. It is 1 for a box inside a box."""
    with np.errstate(all="ignore"):
        intersection, area, areas = _areas(box, others)
        return _ratio(intersection, np.minimum(area, areas))


def diou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Distance-IoU (Zheng et al., 2020) of `box` [4] with `others` [N,4], or 0 where that is negative.

    It is IoU less (the distance between the centres / the diagonal of the box around both) squared.
    """
    (low, high), (lows, highs) = _corners(box), _corners(others)
    with np.errstate(all="ignore"):
        apart = (low + high) / 2 - (lows + highs) / 2
        around = np.maximum(high, highs) - np.minimum(low, lows)
        penalty = _ratio((apart * apart).sum(axis=-1), (around * around).sum(axis=-1))
        return np.fmax(iou(box, others) - penalty, 0)


def probiou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """ProbIoU (Llerena et al., 2021) of `box` [5] with `others` [N,5], as cx, cy, w, h, radians.

    Each box stands for the Gaussian with its mean and covariance; the overlap is 1 minus their Hellinger distance.
    """
    box, others = box.astype(np.float64), others.astype(np.float64)
    dx, dy = others[..., 0] - box[..., 0], others[..., 1] - box[..., 1]
    with np.errstate(all="ignore"):
        xx, yy, xy = ((ours + theirs) / 2 for ours, theirs in zip(_covariance(box), _covariance(others), strict=True))
        determinant = xx * yy - xy**2
        own = np.abs(box[..., 2] * box[..., 3] * others[..., 2] * others[..., 3]) / 144  # the root of their own two
        apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant / 8
        unlike = np.log(determinant / own) / 2
        return np.nan_to_num(1 - np.sqrt(1 - np.exp(-np.maximum(apart + unlike, 0))))


def measure_for(overlap: str, boxes: np.ndarray) -> Measure:
    """The function behind `--overlap`, for `boxes` [N,4] or rotated [N,5]."""
    return probiou if boxes.shape[-1] == 5 else {"iou": iou, "ios": ios, "diou": diou}[overlap]


def rotate_extent(sides: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """[N,2]: the width and height that rectangles with `sides` [N,2] take up once rotated by `angles` [N,1]."""
    return sides * np.abs(np.cos(angles)) + sides[..., ::-1] * np.abs(np.sin(angles))


def in_own_axes(offsets: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """`offsets` [N,2] from the centres of boxes rotated by `angles` [N,1], along each box's width and height."""
    return offsets * np.cos(angles) + offsets[..., ::-1] * np.sin(angles) * (1, -1)


def _corners(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])


def _areas(box: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the intersections, of `box` and of `others`."""
    (low, high), (lows, highs) = _corners(box), _corners(others)
    sides, size, sizes = np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0), high - low, highs - lows
    return sides[..., 0] * sides[..., 1], size[..., 0] * size[..., 1], sizes[..., 0] * sizes[..., 1]


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, np.fmax(part / whole, 0), 0)


def _covariance(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    along, across = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
    return along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin
