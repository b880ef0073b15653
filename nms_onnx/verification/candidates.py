"""Stage one: the graph's candidates against the reference's decoding of the original model, within a tolerance."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.decode import Decoded
from nms_onnx.reference.methods import floors
from nms_onnx.reference.preprocess import Placement
from nms_onnx.reference.selection import Candidates, class_thresholds, confidence_filter, shorter_sides
from nms_onnx.spec.record import Taps
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.report import Verification


class Tolerance(NamedTuple):
    """A difference may be absolute + relative x the value's size."""

    name: str
    score: tuple[float, float]
    coordinate: tuple[float, float]
    coefficient: tuple[float, float]


FLOAT32 = Tolerance("float32", score=(2e-6, 5e-4), coordinate=(0.005, 3e-5), coefficient=(1e-3, 1e-4))
FLOAT16 = Tolerance("float16", score=(1e-3, 2e-2), coordinate=(0.5, 5e-3), coefficient=(0.02, 1e-2))


_LEAST_OUTLIERS, _OUTLIER_SHARE = 2, 0.02  # of an image's boxes; less than the coarsest level's share of them
_OUTLIER_NOTE = "a few boxes differ by an int8 step, as they do when a value on the edge of one rounds the other way"


class BoxDiffers(VerificationError):
    def __init__(self, box: int, message: str) -> None:
        super().__init__(message)
        self.box = box


class TappedCandidates(NamedTuple):
    """One image's candidates in the graph. The other arrays have a row for each."""

    pairs: Candidates
    boxes: np.ndarray
    extras: np.ndarray | None
    class_scores: np.ndarray | None = None

    def take(self, which: np.ndarray) -> "TappedCandidates":
        extras, class_scores = (None if each is None else each[which] for each in (self.extras, self.class_scores))
        return TappedCandidates(self.pairs.take(which), self.boxes[which], extras, class_scores)


def read_tapped_candidates(outputs: Feeds, taps: Taps, batch: int, settings: Settings) -> list[TappedCandidates]:
    tensors = {role: outputs[name] for role, name in taps.candidates.items()}
    mask, count = tensors.pop("mask", None), len(tensors["boxes"])
    index = np.arange(count) if mask is None else np.flatnonzero(mask)
    if len(index) != count or any(values.size % count for values in tensors.values()):
        raise VerificationError(f"{len(index)} boxes pass the gate, but the graph goes on with {count}.")
    scores = tensors["scores"].reshape(count, -1)
    per_image = (count if mask is None else mask.size) // batch
    images = []
    for image in range(batch):
        start, stop = np.searchsorted(index, [image * per_image, (image + 1) * per_image])
        rows, columns = np.nonzero(~(scores[start:stop] <= 0))
        rows = rows + start
        classes = tensors["classes"].reshape(-1)[rows] if "classes" in tensors else columns
        pairs = Candidates(index[rows] - image * per_image, classes, scores[rows, columns])
        if settings.device.caps_candidates:  # these may apply the threshold later, which stage two then checks
            late = ~(pairs.scores <= floors(classes, pairs.scores, settings))
            pairs, rows = pairs.take(late), rows[late]
        extras, class_scores = (tensors[role][rows] if role in tensors else None for role in ("extras", "class_scores"))
        images.append(TappedCandidates(pairs, tensors["boxes"][rows], extras, class_scores))
    return images


def without_padding(truth: Decoded, placement: Placement, tolerance: Tolerance) -> tuple[Decoded, np.ndarray]:
    """`truth` with no scores for the boxes that lie in the padding or just on its border, and the latter's numbers."""
    with np.errstate(all="ignore"):
        distance = placement.distance_outside(truth.boxes)
        slack = 2 * (tolerance.coordinate[0] + tolerance.coordinate[1] * np.abs(truth.boxes).max(axis=1))
    scores = np.where((distance > -slack)[:, None], np.nan, truth.scores)
    return truth._replace(scores=scores), np.flatnonzero(np.abs(distance) < slack)


def without_screened(truth: Decoded, estimates: np.ndarray, found: np.ndarray, settings: Settings) -> Decoded:
    """`truth` with no scores for the boxes whose cascade's `estimates` [N] pass no threshold, but for those `found`."""
    is_screened = estimates <= class_thresholds(settings, truth.scores.shape[1]).min()
    is_screened[found] = False
    return truth._replace(scores=np.where(is_screened[:, None], np.nan, truth.scores))


def measure_sides(truth: Decoded, placement: Placement | None) -> np.ndarray:
    """[N]: each box's shorter side, in the pixels of the results."""
    with np.errstate(all="ignore"):
        return shorter_sides(placement.boxes_to_source(truth.boxes) if placement else truth.boxes)


def without_small(
    truth: Decoded, placement: Placement | None, least: float, coordinate: tuple[float, float]
) -> tuple[Decoded, np.ndarray]:
    """As `without_padding`, for boxes with a side shorter than `least`. `coordinate` is the tolerance."""
    with np.errstate(all="ignore"):
        slack = 2 * (coordinate[0] + coordinate[1] * np.abs(truth.boxes).max(axis=1))
        spare, slack = measure_sides(truth, placement) - least, slack * (placement.scale.max() if placement else 1)
    scores = np.where((spare < slack)[:, None], np.nan, truth.scores)
    return truth._replace(scores=scores), np.flatnonzero(np.abs(spare) < slack)


def compare_candidates(
    got: TappedCandidates,
    truth: Decoded,
    settings: Settings,
    tolerance: Tolerance,
    report: Verification,
    step_tolerance: Callable[[np.ndarray], Tolerance] | None = None,
) -> None:
    """Raise VerificationError unless the graph's candidates are those of `truth`, within `tolerance`.

    In an int8 network, a value on the edge between two integers rounds either way, depending on the order of a sum.
    So a few boxes may differ by what one step does to them. `step_tolerance` gives that, for the boxes listed.
    """
    boxes, outliers = np.unique(got.pairs.box_index), list[int]()
    while True:
        try:
            _compare(*_subset(got, truth, outliers, invert=True), settings, tolerance, report)
            break
        except BoxDiffers as error:
            if step_tolerance is None or len(outliers) >= _LEAST_OUTLIERS + int(_OUTLIER_SHARE * len(boxes)):
                raise
            outliers.append(error.box)
    if step_tolerance and outliers:
        _compare(*_subset(got, truth, outliers), settings, step_tolerance(np.union1d(boxes, outliers)), copy(report))
        report.notes += [] if _OUTLIER_NOTE in report.notes else [_OUTLIER_NOTE]


def _subset(
    got: TappedCandidates, truth: Decoded, boxes: list[int], invert: bool = False
) -> tuple[TappedCandidates, Decoded]:
    """Both sides with only `boxes` or, with `invert`, without them."""
    if invert and not boxes:
        return got, truth
    rows, wanted = (np.isin(each, boxes, invert=invert) for each in (got.pairs.box_index, np.arange(len(truth.boxes))))
    return got.take(rows), truth._replace(scores=np.where(wanted[:, None], truth.scores, np.nan))


def _compare(
    got: TappedCandidates, truth: Decoded, settings: Settings, tolerance: Tolerance, report: Verification
) -> None:
    boxes, classes, scores = got.pairs
    count, class_count = truth.scores.shape
    if len(boxes) and (boxes.max() >= count or not 0 <= classes.min() <= classes.max() < class_count):
        raise VerificationError(f"a candidate lies outside the original's {count} boxes and {class_count} classes.")
    _compare_sets(got.pairs, truth, settings, tolerance)
    gap = _gap("score", boxes, scores, truth.scores[boxes, classes], tolerance.score)
    report.score_difference = max(report.score_difference, gap)
    if settings.class_scores:
        if got.class_scores is None or got.class_scores.shape[1:] != (class_count,):
            raise VerificationError(f"the graph does not keep a score for each of the {class_count} classes.")
        _gap("class scores", boxes, got.class_scores, np.fmax(truth.scores[boxes], 0), tolerance.score)
    expected = truth.boxes[boxes]
    gap = _gap("box", boxes, got.boxes[:, :4], expected[:, :4], tolerance.coordinate)
    report.box_difference = max(report.box_difference, gap)
    _gap("angle", boxes, got.boxes[:, 4:], expected[:, 4:], tolerance.coefficient)
    if truth.extras is not None and got.extras is not None:
        ours, theirs = got.extras, truth.extras[boxes]
        if theirs.ndim == 3:
            _gap("keypoint visibility", boxes, ours[..., 2:], theirs[..., 2:], tolerance.coefficient)
            gap = _gap("keypoint", boxes, ours[..., :2], theirs[..., :2], tolerance.coordinate)
        else:
            gap = _gap("mask coefficient", boxes, ours, theirs, tolerance.coefficient)
        report.extras_difference = max(report.extras_difference, gap)


def _compare_sets(got: Candidates, truth: Decoded, settings: Settings, tolerance: Tolerance) -> None:
    """A pair on one side only is excused where a score within the tolerance would explain it."""
    class_count = truth.scores.shape[1]
    wanted, thresholds = confidence_filter(truth.boxes, truth.scores, settings), class_thresholds(settings, class_count)
    ours, theirs = (pairs.box_index * class_count + pairs.classes for pairs in (got, wanted))
    for is_extra, these, those in ((True, ours, theirs), (False, theirs, ours)):
        keys = np.setdiff1d(these, those, assume_unique=True)
        boxes, classes = np.divmod(keys, class_count)
        scores = truth.scores[boxes, classes]
        slack = tolerance.score[0] + tolerance.score[1] * np.abs(scores)
        excused = np.abs(scores - thresholds[classes]) <= slack
        if not settings.multi_label:
            rivals = np.nan_to_num(truth.scores[boxes], nan=-np.inf)
            rivals[np.arange(len(boxes)), classes] = -np.inf
            lead = scores - rivals.max(axis=1, initial=-np.inf)
            if is_extra:
                excused = (excused | (scores > thresholds[classes])) & (lead >= -slack)
            else:
                rival_fails = scores - slack <= thresholds[rivals.argmax(axis=1)]
                excused |= (lead <= slack) & (np.isin(boxes, got.box_index) | rival_fails)
        excused &= np.isfinite(truth.boxes[boxes]).all(axis=1)
        if not excused.all():
            i = int(np.argmin(excused))
            raise BoxDiffers(
                boxes[i],
                f"box {boxes[i]}, class {classes[i]} {'is' if is_extra else 'is not'} a candidate in the graph, "
                f"but the original scores it {scores[i]:.6g} against a threshold of {thresholds[classes[i]]:.6g}.",
            )


def _gap(what: str, boxes: np.ndarray, got: np.ndarray, expected: np.ndarray, allowed: tuple[float, float]) -> float:
    """The largest difference, which must be within `allowed`. A row's largest value sets its size."""
    if not got.size:
        return 0.0
    got, expected = got.reshape(len(got), -1), expected.reshape(len(got), -1)
    with np.errstate(invalid="ignore"):
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        difference = np.where(same, 0, np.abs(got - expected))
        size = np.nan_to_num(np.abs(expected), posinf=0).max(axis=1, keepdims=True)
        wrong = ~(difference <= allowed[0] + allowed[1] * size)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise BoxDiffers(
            boxes[row],
            f"the {what} of box {boxes[row]} has {got[row, column]:.7g} where the original gives "
            f"{expected[row, column]:.7g}: more than the tolerance.",
        )
    return float(difference.max())
