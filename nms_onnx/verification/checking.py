"""Running a written model on one case after another, as saved and with lowered thresholds (docs/verification.md)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

import numpy as np
from msgspec.structs import replace
from onnx import numpy_helper

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Feeds
from nms_onnx.reference.decode import Decoded
from nms_onnx.reference.preprocess import Placement
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import Tolerance, compare_candidates, tapped_candidates
from nms_onnx.verification.cases import Case
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runner, Runtime
from nms_onnx.verification.samples import generated_candidates
from nms_onnx.verification.selection import SelectionCheck, compare_output
from nms_onnx.verification.tapping import from_candidates, stored_constant, with_taps

_LOWERED_CANDIDATES = 300


class _Located(VerificationError):
    pass


@contextmanager
def located(where: str) -> Iterator[None]:
    """Say where a difference was found. A written model that cannot run is a difference too."""
    try:
        yield
    except (VerificationError, InputError) as error:
        raise _Located(f"{where}{', ' if isinstance(error, _Located) else ': '}{error}") from error


class Checker:
    def __init__(
        self, host: Host, record: Record, runtime: Runtime, tolerance: Tolerance, report: Verification
    ) -> None:
        self.record, self.tolerance, self.report = record, tolerance, report
        taps = record.taps
        self._method = METHODS[record.settings.method]
        self._iou_unproven = self._method.uses_iou  # until the graph has suppressed at another IoU too
        thresholds = [
            name for name in (taps.conf, taps.iou if self._method.uses_iou else None, taps.class_conf) if name
        ]
        inner = [
            *taps.candidates.values(),
            *([record.input.name] if record.input and record.settings.input == "image" else []),
        ]
        with located("verification failed on the file itself"):
            if not {"boxes", "scores"} <= taps.candidates.keys():
                raise VerificationError("its metadata does not name the candidate tensors.")
            self._stored = {name: numpy_helper.to_array(stored_constant(host.proto, name)) for name in thresholds}
            self._check_constants()
            tapped = with_taps(host.proto, inner, thresholds)
        self._host, self._runtime = host, runtime
        self._as_saved: Runner = runtime.open(host)
        self._tapped: Runner = runtime.open(host.with_proto(tapped))

    def _check_constants(self) -> None:
        settings, taps = self.record.settings, self.record.taps
        expected = self._threshold_values(settings)
        if not taps.class_conf and (settings.classes or settings.class_conf):
            raise VerificationError("its settings have per-class thresholds, but its graph has none.")
        for name, values in expected.items():
            if not np.array_equal(self._stored[name], values):
                held, recorded = (
                    np.array2string(each, precision=6, threshold=12) for each in (self._stored[name], values)
                )
                raise VerificationError(
                    f"the constant {name!r} holds {held}, but the recorded settings give {recorded}."
                )

    def _threshold_values(self, settings: Settings) -> Feeds:
        taps = self.record.taps
        values = {taps.conf: np.array([settings.conf], np.float32)}
        if self._method.uses_iou:
            values[taps.iou] = np.array([settings.iou], np.float32)
        if taps.class_conf:
            values[taps.class_conf] = class_thresholds(replace(settings, conf=-1), len(self._stored[taps.class_conf]))
        return values

    def run(self, case: Case, settings: Settings) -> Feeds:
        """The tapped copy's outputs under the thresholds of `settings`."""
        return self._tapped(case.feeds | self._threshold_values(settings))

    def check(self, case: Case, outputs: Feeds, truth: Sequence[Decoded] | None, placement: Placement | None) -> None:
        """Check one case, given the tapped `outputs` at the recorded settings. `truth` is the original's decoding."""
        settings, report = self.record.settings, self.report
        found = self._compare(case, outputs, truth, settings, placement)
        report.detections_as_saved += found
        report.inexact += int(outputs["inexact"].sum()) if "inexact" in outputs else 0
        for name, values in self._as_saved(case.feeds).items():
            compare_output(f"{name} (untouched file)", values, outputs[name], self.tolerance.coordinate[0])
        # Where nothing is detected and suppressed, the run above proves nothing.
        if case.blank or (found and self.is_exercised and report.lowest_conf is not None):
            return
        for lowered in self._lowered(case, truth):
            before = self._evidence
            with located(f"with the thresholds lowered to conf {lowered.conf:.3g}, iou {lowered.iou:.3g}"):
                self._compare(case, self.run(case, lowered), truth, lowered, placement)
            report.lowest_conf = min(lowered.conf, 1 if report.lowest_conf is None else report.lowest_conf)
            if self._evidence > before:
                self._iou_unproven &= lowered.iou == settings.iou
                if not self._iou_unproven:
                    return

    @property
    def _evidence(self) -> int:
        return self.report.suppressed if self._method.compares_boxes else self.report.detections

    @property
    def is_exercised(self) -> bool:
        """Whether anything has been detected and, unless the method does not, suppressed."""
        return self._evidence > 0

    def conclude(self) -> Verification:
        if not self.report.detections:
            raise VerificationError(
                "verification proves nothing: no input gave a detection to compare, even with the thresholds lowered. "
                "Give photos with --images, or more --candidates if the model has a cap."
            )
        if not self.is_exercised:
            self.report.notes.append("no two boxes overlapped, so suppression itself was not exercised")
        return self.report

    def check_crowd(self, case: Case, outputs: Feeds, placement: Placement | None) -> None:
        """Check selection alone on what a network seldom gives: high scores, and more of one class than the cap."""
        settings, roles = self.record.settings, self.record.taps.candidates
        count = min(3 * settings.max_det, 3000) if not settings.device.caps_candidates else settings.candidates // 2
        classes = (self.record.head and self.record.head.scores.classes) or 1
        like = {role: outputs[name] for role, name in roles.items()}
        made = generated_candidates(like, case.batch, class_thresholds(settings, classes), max(count, 1))
        feeds = {roles[role]: values for role, values in made.items()}
        run = self._runtime.open(self._host.with_proto(from_candidates(self._host.proto, feeds)))
        with located("with generated candidates"):
            outputs, apart = outputs | run(case.feeds | feeds) | feeds, copy(self.report)
            images = tapped_candidates(outputs, self.record.taps, case.batch, settings)
            self._selection(settings, placement).compare(outputs, images, apart)
        self.report.generated_candidates = apart.candidates - self.report.candidates

    def _compare(
        self,
        case: Case,
        outputs: Feeds,
        truth: Sequence[Decoded] | None,
        settings: Settings,
        placement: Placement | None,
    ) -> int:
        images = tapped_candidates(outputs, self.record.taps, case.batch, settings)
        for number, (image, decoded) in enumerate(zip(images, truth or (), strict=False)):
            with located(f"in image {number}"):
                compare_candidates(image, decoded, settings, self.tolerance, self.report)
        self.report.images += case.batch
        return self._selection(settings, placement).compare(outputs, images, self.report)

    def _selection(self, settings: Settings, placement: Placement | None) -> SelectionCheck:
        return SelectionCheck(self.record, settings, self.tolerance, self._runtime.orders_ties, placement)

    def _lowered(self, case: Case, truth: Sequence[Decoded] | None) -> Iterator[Settings]:
        """Ever more lenient settings. Another IoU also shows that the graph really reads that constant."""
        settings = self.record.settings
        everything = replace(settings, conf=0.0, classes=None, class_conf={})
        if truth is None:
            images = tapped_candidates(self.run(case, everything), self.record.taps, case.batch, everything)
            scores = [image.pairs.scores for image in images]
        else:
            scores = [each.scores if settings.multi_label else np.fmax.reduce(each.scores, axis=1) for each in truth]
        if settings.device.caps_candidates:  # no image overflows
            count = min(_LOWERED_CANDIDATES, max(settings.candidates // 2, 1))
            conf = max(_threshold_passing(each, count) for each in scores)
        else:  # every image has candidates
            count = _LOWERED_CANDIDATES
            conf = min(_threshold_passing(each, count) for each in scores)
        conf = min(settings.conf, conf)
        yield settings.at_confidence(conf)
        yield replace(everything, conf=conf, iou=settings.iou / 2 if settings.iou > 0.2 else 0.4)
        yield replace(everything, conf=conf, iou=0.01)
        yield replace(everything, conf=min(_threshold_passing(each, 20 * count) for each in scores), iou=0.0)


def _threshold_passing(scores: np.ndarray, count: int) -> float:
    """A threshold that about `count` of `scores` exceed, and at least the best."""
    scores = scores[scores > 0]
    cut = np.partition(scores, -count - 1)[-count - 1] if len(scores) > count else scores.min(initial=1) / 2
    if len(scores) and cut == scores.max():
        cut = scores[scores < cut].max(initial=0)
    return min(float(cut), 1.0)
