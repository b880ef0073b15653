"""Running a written model on one case after another, as saved and with lowered thresholds (docs/verification.md)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import InputError, Message, VerificationError
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.decode import Decoded
from nms_onnx.reference.preprocess import Placement
from nms_onnx.reference.selection import class_thresholds, merge_scores
from nms_onnx.spec.cascade import ESTIMATES
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import (
    Tolerance,
    compare_candidates,
    measure_sides,
    read_tapped_candidates,
    without_padding,
    without_screened,
    without_small,
)
from nms_onnx.verification.cases import Case, generate_candidates
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runner, Runtime
from nms_onnx.verification.selection import SelectionCheck, compare_output
from nms_onnx.verification.tapping import (
    StoredThresholds,
    from_candidates,
    lower_thresholds,
    pass_everything,
    threshold_passing,
    with_taps,
)

_SIZED_CANDIDATES = 300
_INT8_SIDE = (4.0, 0.02)  # the tolerance of a coordinate where a step of int8 may decide whether a box is too small


class _LocatedError(VerificationError):
    pass


@contextmanager
def locate_errors(where: str) -> Iterator[None]:
    """Say where a difference was found. A written model that cannot run is a difference too."""
    try:
        yield
    except (VerificationError, InputError) as error:
        raise _LocatedError(
            Message("{}{}{}", where, ", " if isinstance(error, _LocatedError) else ": ", error)
        ) from error


class Checker:
    def __init__(
        self, loaded: LoadedModel, record: Record, runtime: Runtime, tolerance: Tolerance, report: Verification
    ) -> None:
        self.record, self.tolerance, self.report = record, tolerance, report
        self.step_tolerance: Callable[[np.ndarray], Tolerance] | None = None  # see `compare_candidates`
        taps, self._drops_padding = record.taps, record.revision > 1
        self._method = METHODS[record.settings.method]
        self._iou_unproven = self._method.uses_iou  # until the graph has suppressed at another IoU too
        self._size_unproven = bool(record.settings.min_size)  # until the graph has dropped boxes by another size too
        inner = [*taps.candidates.values(), *[ESTIMATES] * bool(record.cascade)]
        if record.input and record.settings.input == "image":
            inner.append(record.input.name)
        with locate_errors("verification failed on the file itself"):
            if not {"boxes", "scores"} <= taps.candidates.keys():
                raise VerificationError("its metadata does not name the candidate tensors.")
            self._thresholds = StoredThresholds(loaded.proto, record)
            tapped = with_taps(loaded.proto, inner, self._thresholds.feeds(record.settings))
        self.written, self.runtime = loaded, runtime
        self._as_saved: Runner = runtime.open(loaded)
        self._tapped: Runner = runtime.open(loaded.with_proto(tapped))

    def run(self, case: Case, settings: Settings) -> Feeds:
        """The tapped copy's outputs under the thresholds of `settings`."""
        return self._tapped(case.feeds | self._thresholds.feeds(settings))

    def check(self, case: Case, outputs: Feeds, truth: Sequence[Decoded] | None, placement: Placement | None) -> None:
        """Check one case, given the tapped `outputs` at the recorded settings. `truth` is the original's decoding."""
        settings, report = self.record.settings, self.report
        found = self.compare(case, outputs, truth, settings, placement)
        report.detections_as_saved += found
        report.inexact += int(outputs["inexact"].sum()) if "inexact" in outputs else 0
        for name, values in self._as_saved(case.feeds).items():
            compare_output(f"{name} (untouched file)", values, outputs[name], self.tolerance.coordinate[0])
        if self._size_unproven and truth and not case.blank:
            self._check_min_size(case, truth, placement)
        # Where nothing is detected and suppressed, the run above proves nothing.
        if case.blank or (found and self.is_exercised and report.lowest_conf is not None):
            return
        for lenient in lower_thresholds(settings, self.scores(case, truth, placement)):
            before = self._evidence
            with locate_errors(f"with the thresholds lowered to conf {lenient.conf:.3g}, iou {lenient.iou:.3g}"):
                self.compare(case, self.run(case, lenient), truth, lenient, placement)
            report.lowest_conf = min(lenient.conf, 1 if report.lowest_conf is None else report.lowest_conf)
            if self._evidence > before:
                self._iou_unproven &= lenient.iou == settings.iou
                if not self._iou_unproven:
                    return

    def _check_min_size(self, case: Case, truth: Sequence[Decoded], placement: Placement | None) -> None:
        """The model's own size may drop every candidate or none, so try one that drops about half of them."""
        scores = self.scores(case, truth, placement)[0].reshape(len(truth[0].boxes), -1)
        conf, sides = threshold_passing(scores, _SIZED_CANDIDATES), measure_sides(truth[0], placement)
        sides = sides[(scores > conf).any(axis=1) & np.isfinite(sides)]
        if len(sides):
            halving = replace(pass_everything(self.record.settings), conf=conf, min_size=float(np.median(sides)))
            with locate_errors(f"with a least size of {halving.min_size:.3g}"):
                self.compare(case, self.run(case, halving), truth, halving, placement)
            self._size_unproven = False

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
                Message(
                    "verification proves nothing: no input gave a detection to compare, even with the thresholds "
                    "lowered. Give photos with {--images}, or more {--candidates} if the model has a cap."
                )
            )
        if not self.is_exercised:
            self.report.notes.append("no two boxes overlapped, so suppression itself was not exercised")
        return self.report

    def check_crowd(self, case: Case, outputs: Feeds, placement: Placement | None) -> None:
        """Check selection alone on what a network seldom gives: high scores, and more of one class than the cap."""
        settings, roles = self.record.settings, self.record.taps.candidates
        count = min(3 * settings.max_det, 3000) if not settings.device.caps_candidates else settings.candidates // 2
        like = {role: outputs[name] for role, name in roles.items()}
        made = generate_candidates(like, case.batch, class_thresholds(settings, self.record.class_count), max(count, 1))
        feeds = {roles[role]: values for role, values in made.items()}
        run = self.runtime.open(self.written.with_proto(from_candidates(self.written.proto, feeds)))
        with locate_errors("with generated candidates"):
            outputs, apart = outputs | run(case.feeds | feeds) | feeds, copy(self.report)
            images = read_tapped_candidates(outputs, self.record.taps, case.batch, settings)
            self._selection(settings, placement).compare(outputs, images, apart)
        self.report.generated_candidates = apart.candidates - self.report.candidates

    def compare(
        self,
        case: Case,
        outputs: Feeds,
        truth: Sequence[Decoded] | None,
        settings: Settings,
        placement: Placement | None,
    ) -> int:
        """Check both stages for `outputs`, which the model gave under `settings`. Returns the number of detections."""
        images = read_tapped_candidates(outputs, self.record.taps, case.batch, settings)
        for number, (image, decoded) in enumerate(zip(images, truth or (), strict=False)):
            decoded = decoded._replace(scores=merge_scores(decoded.scores, settings))
            if settings.min_size:
                allowed = _INT8_SIDE if self.step_tolerance else self.tolerance.coordinate
                decoded, borderline = without_small(decoded, placement, settings.min_size, allowed)
                image = image.take(~np.isin(image.pairs.box_index, borderline))
            if placement and self._drops_padding:
                decoded, borderline = without_padding(decoded, placement, self.tolerance)
                image = image.take(~np.isin(image.pairs.box_index, borderline))
            if self.record.cascade:
                decoded = without_screened(decoded, outputs[ESTIMATES][number], image.pairs.box_index, settings)
            with locate_errors(f"in image {number}"):
                compare_candidates(image, decoded, settings, self.tolerance, self.report, self.step_tolerance)
        self.report.images += case.batch
        return self._selection(settings, placement).compare(outputs, images, self.report)

    def _selection(self, settings: Settings, placement: Placement | None) -> SelectionCheck:
        return SelectionCheck(self.record, settings, self.tolerance, self.runtime.orders_ties, placement)

    def scores(self, case: Case, truth: Sequence[Decoded] | None, placement: Placement | None) -> list[np.ndarray]:
        """Those that would compete in each image, were there no threshold."""
        settings = pass_everything(self.record.settings)
        if truth is None:
            images = read_tapped_candidates(self.run(case, settings), self.record.taps, case.batch, settings)
            return [image.pairs.scores for image in images]
        truth = [each._replace(scores=merge_scores(each.scores, settings)) for each in truth]
        if placement and self._drops_padding:
            truth = [without_padding(each, placement, self.tolerance)[0] for each in truth]
        return [each.scores if settings.multi_label else np.fmax.reduce(each.scores, axis=1) for each in truth]
