"""Stage two: the final outputs against the reference's selection among the graph's own candidates.

They must be equal. Only a value that a method computes, a decayed score or a blended box, has a tolerance.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.layouts import Final, lay_out
from nms_onnx.reference.matching import match_detections, nearness
from nms_onnx.reference.methods import Choose, Kept, highest, resolve
from nms_onnx.reference.preprocess import Placement
from nms_onnx.runtime.outputs import read_detections
from nms_onnx.runtime.preprocessor import Route
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import TappedCandidates, Tolerance
from nms_onnx.verification.report import Verification

# Exp, Cos and Sin differ in their last bits between libraries, so a value this near a threshold may go either way.
_SLACK = (2e-6, -2e-6, 2e-5, -2e-5)
_LEAST_PROBIOU = 2.0**-26  # any two Gaussians overlap, but in float32 less than this comes out as 0


class SelectionCheck(NamedTuple):
    record: Record
    settings: Settings  # the record's, or with other thresholds
    tolerance: Tolerance
    orders_ties: bool  # whether the runtime gives equal scores to the lower index
    placement: Placement | None

    def compare(self, outputs: Feeds, images: Sequence[TappedCandidates], report: Verification) -> int:
        """Returns the number of detections. Images that the model flags as inexact are passed over."""
        settings, placement = self.settings, self.placement
        flagged = outputs["inexact"][:, 0] != 0 if "inexact" in outputs else np.zeros(len(images), bool)
        found = [self._read_returned(outputs, number) for number in range(len(images))]
        if not self.orders_ties and not METHODS[settings.method].decays_scores:
            images = [in_order_found(*each, placement) for each in zip(images, found, strict=True)]
        failures = []
        for near in _nearly(settings, rotated=images[0].boxes.shape[1] == 5):
            kept = [self._kept(*each, near) for each in zip(images, found, strict=True)]
            finals = [self._final(*each) for each in zip(images, kept, found, strict=True)]
            try:
                for name, expected in lay_out(finals, settings).items():
                    compare_output(name, outputs.get(name), expected, 2e-3 if placement else 0, flagged)
            except VerificationError as error:
                failures.append(error)
                continue
            for number in np.flatnonzero(~flagged).tolist():
                _count(images[number], kept[number], settings, report)
            return sum(len(each.rows) for each in kept)
        raise failures[0]

    def _read_returned(self, outputs: Feeds, image: int) -> Final:
        found = read_detections(outputs, image, self.record, Route())
        return Final(found.boxes, found.scores, found.classes, found.keypoints)

    def _kept(self, image: TappedCandidates, found: Final, settings: Settings) -> Kept:
        choose: Choose = highest
        if METHODS[settings.method].decays_scores:
            choose = follow_choices(image, found, self.placement, self._score_tolerance())
        keypoints = image.extras if image.extras is not None and image.extras.ndim == 3 else None
        return resolve(image.boxes, image.pairs.scores, image.pairs.classes, settings, keypoints, choose)

    def _final(self, image: TappedCandidates, kept: Kept, found: Final) -> Final:
        method, (rows, scores, boxes, keypoints) = METHODS[self.settings.method], kept
        if self.placement:
            boxes = self.placement.boxes_to_source(boxes)
            keypoints = None if keypoints is None else self.placement.points_to_source(keypoints)
        if method.decays_scores:
            scores = _if_close(found.scores, scores, 0, self._score_tolerance())
        if method.blends_boxes:
            boxes = _if_close(found.boxes, boxes, *self.tolerance.coordinate)
            if keypoints is not None and found.extras is not None:
                keypoints = _if_close(found.extras, keypoints, *self.tolerance.coordinate)
        extras = image.extras[rows] if keypoints is None and image.extras is not None else keypoints
        class_scores = None if image.class_scores is None else image.class_scores[rows]
        return Final(boxes, scores, image.pairs.classes[rows], extras, class_scores)

    def _score_tolerance(self) -> float:
        """Relative. A small sigma magnifies the rounding of an overlap."""
        return self.tolerance.score[1] * max(1.0, Settings().sigma / self.settings.sigma)


def _nearly(settings: Settings, rotated: bool) -> Iterator[Settings]:
    """`settings`, and then the same with each threshold that rounding could tip moved a little."""
    yield settings
    method = METHODS[settings.method]
    if rotated and settings.iou < _LEAST_PROBIOU:
        yield replace(settings, iou=_LEAST_PROBIOU)
    for slack in _SLACK:
        if method.decays_scores:
            class_conf = {number: own * (1 + slack) for number, own in settings.class_conf.items()}
            yield replace(settings, conf=settings.conf * (1 + slack), class_conf=class_conf)
        elif method.uses_iou and rotated:
            yield replace(settings, iou=settings.iou + slack)


def _if_close(got: np.ndarray, expected: np.ndarray, absolute: float, relative: float) -> np.ndarray:
    """`expected`, with the graph's own value wherever that is within the tolerance."""
    if got.size != expected.size:
        return expected
    got = got.reshape(expected.shape)
    close = np.isclose(got, expected, rtol=relative, atol=absolute + np.finfo(np.float32).tiny)
    return np.where(close, got, expected)


def _count(image: TappedCandidates, kept: Kept, settings: Settings, report: Verification) -> None:
    scores = image.pairs.scores
    reached = len(scores)  # the candidates that came up before the result was full
    if len(kept.rows) == settings.max_det:
        reached = int((scores > kept.scores[-1]).sum() + (scores[: kept.rows[-1] + 1] == kept.scores[-1]).sum())
    untouched = int((kept.scores == scores[kept.rows]).sum())
    report.candidates += len(scores)
    report.detections += len(kept.rows)
    report.suppressed += max(0, reached - untouched)


def compare_output(
    name: str, got: np.ndarray | None, expected: np.ndarray, tolerance: float, skip: np.ndarray | None = None
) -> None:
    """`tolerance` is absolute, with a thousandth of it relative. Batch entries where `skip` holds are not compared."""
    if got is None or got.shape != expected.shape or got.dtype != expected.dtype:
        found = "missing" if got is None else f"{got.dtype} {list(got.shape)}"
        raise VerificationError(f"the output {name} is {found}, but should be {expected.dtype} {list(expected.shape)}.")
    exact = not tolerance or name in ("det_scores", "det_mask_coefs", "det_class_scores")
    right = np.isclose(
        got, expected, rtol=0 if exact else tolerance / 1000, atol=0 if exact else tolerance, equal_nan=True
    )
    if skip is not None and skip.any():
        right[skip] = True
    if not right.all():
        place = tuple(np.argwhere(~right)[0].tolist())
        raise VerificationError(f"{name}{list(place)} is {got[place]:.7g}, but should be {expected[place]:.7g}.")


def in_order_found(image: TappedCandidates, found: Final, placement: Placement | None) -> TappedCandidates:
    """The same candidates, with those behind `found` first and in its order.

    Selection sorts by score, so this moves only ties. If some order of the ties gives `found`, this one does.
    """
    boxes = placement.boxes_to_source(image.boxes) if placement else image.boxes
    partners = match_detections(found, Final(boxes, image.pairs.scores, image.pairs.classes, None), nearness(), 0)
    order = np.concatenate([partners[partners >= 0], np.setdiff1d(np.arange(len(boxes)), partners)])
    return image.take(order)


def follow_choices(image: TappedCandidates, found: Final, placement: Placement | None, tolerance: float) -> Choose:
    """Chooses as `found` did, among those whose score is within the relative `tolerance` of the best."""
    boxes = placement.boxes_to_source(image.boxes) if placement else image.boxes

    def choose(count: int, waiting: np.ndarray, scores: np.ndarray) -> int:
        if count < len(found.scores):
            near = scores >= scores.max() * (1 - tolerance)
            tied = np.flatnonzero(near & (image.pairs.classes[waiting] == found.classes[count]))
            if len(tied):
                distances = np.abs(boxes[waiting[tied]] - found.boxes[count]).sum(axis=1)
                return int(tied[np.lexsort((np.abs(scores[tied] - found.scores[count]), distances))[0]])
        return int(scores.argmax())

    return choose
