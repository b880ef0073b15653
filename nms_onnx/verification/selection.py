"""Stage two: the final outputs against the reference's selection among the graph's own candidates, exactly."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from nms_onnx.base.errors import VerificationError
from nms_onnx.host.probe import Feeds
from nms_onnx.reference.layouts import Final, lay_out
from nms_onnx.reference.preprocess import Placement
from nms_onnx.reference.selection import select
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import Tapped
from nms_onnx.verification.report import Verification

# Exp, Cos and Sin differ in their last bits between libraries, so an overlap this near the threshold may go either way.
_ROTATED_SLACK = (0, 2e-6, -2e-6, 2e-5, -2e-5)


def compare_selection(
    outputs: Feeds, images: Sequence[Tapped], settings: Settings, placement: Placement | None, report: Verification
) -> int:
    """Returns the number of detections. Images that the model flags as inexact are passed over."""
    flagged = outputs["inexact"][:, 0] != 0 if "inexact" in outputs else np.zeros(len(images), bool)
    failure = None
    for slack in _ROTATED_SLACK if images[0].boxes.shape[1] == 5 else (0,):
        kept = [_kept(image, replace(settings, iou=settings.iou + slack)) for image in images]
        finals = [_final(image, rows, placement) for image, rows in zip(images, kept, strict=True)]
        try:
            for name, expected in lay_out(finals, settings).items():
                compare_output(name, outputs.get(name), expected, 2e-3 if placement else 0, flagged)
        except VerificationError as error:
            failure = failure or error
            continue
        for image, rows in (
            each for each, skip in zip(zip(images, kept, strict=True), flagged, strict=True) if not skip
        ):
            scores = image.pairs.scores
            reached = len(scores) if len(rows) < settings.max_det else int((scores > scores[rows[-1]]).sum())
            report.candidates += len(scores)
            report.detections += len(rows)
            report.suppressed += max(0, reached - len(rows))
        return sum(map(len, kept))
    raise failure or AssertionError


def _kept(image: Tapped, settings: Settings) -> np.ndarray:
    return select(image.boxes, image.pairs._replace(box_index=np.arange(len(image.boxes))), settings).box_index


def _final(image: Tapped, rows: np.ndarray, placement: Placement | None) -> Final:
    boxes, extras = image.boxes[rows], None if image.extras is None else image.extras[rows]
    if placement:
        boxes = placement.boxes_to_source(boxes)
        extras = placement.points_to_source(extras) if extras is not None and extras.ndim == 3 else extras
    return Final(boxes, image.pairs.scores[rows], image.pairs.classes[rows], extras)


def compare_output(
    name: str, got: np.ndarray | None, expected: np.ndarray, tolerance: float, skip: np.ndarray | None = None
) -> None:
    """`tolerance` is absolute, with a thousandth of it relative. Batch entries where `skip` holds are not compared."""
    if got is None or got.shape != expected.shape or got.dtype != expected.dtype:
        found = "missing" if got is None else f"{got.dtype} {list(got.shape)}"
        raise VerificationError(f"the output {name} is {found}, but should be {expected.dtype} {list(expected.shape)}.")
    exact = not tolerance or name in ("det_scores", "det_mask_coefs")
    right = np.isclose(
        got, expected, rtol=0 if exact else tolerance / 1000, atol=0 if exact else tolerance, equal_nan=True
    )
    if skip is not None and skip.any():
        right[skip] = True
    if not right.all():
        place = tuple(np.argwhere(~right)[0].tolist())
        raise VerificationError(f"{name}{list(place)} is {got[place]:.7g}, but should be {expected[place]:.7g}.")
