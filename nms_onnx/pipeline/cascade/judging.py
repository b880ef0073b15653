"""Adding a cascade, and comparing the result with the plain model on photos that the fit has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nms_onnx.core.console import track
from nms_onnx.core.errors import Disagreement, InputError, Message, VerificationError
from nms_onnx.emit.pushdown.views import NoRule
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.pipeline.cascade.fitting import choose_probe, fit_maps
from nms_onnx.pipeline.comparison import (
    CHANCE_MISSES,
    CONFIDENCE,
    ComparedModel,
    check_photos,
    count_detections,
    network_inputs,
    plain_model,
    read_as_frame,
    split_photos,
    time_models,
)
from nms_onnx.pipeline.emission import emit_model, find_branches
from nms_onnx.pipeline.results import Result
from nms_onnx.reference.matching import match_detections, nearness
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings

LEAST_IDENTICAL = 0.99
_LEAST_DETECTIONS = 20  # in the photos held back and their mirror images
_MOST_FITTED = 32
_MARGINS = (3.5, 5.0)  # logits, for each attempt. 3.5 below a threshold of 0.25 is a score of 0.01.
_SAME_BOX, _SAME_SCORE = nearness(absolute=0.5, relative=1e-3), 0.005


@dataclass(frozen=True)
class Comparison:
    """Detections in the same photos without a cascade and with it, and those of the same class, box and score."""

    plain: int
    cascaded: int
    identical: int

    @property
    def share(self) -> float:
        return self.identical / max(self.plain, self.cascaded, 1)

    def __str__(self) -> str:
        return f"{self.identical} of {max(self.plain, self.cascaded)} detections"


@dataclass(frozen=True)
class CascadeReport:
    """Both models are complete ones, with the same options. Times are medians of one run on one CPU thread."""

    photos: int  # as given
    fitted_photos: int
    held_back_photos: int
    held_back: Comparison
    shares: tuple[float, ...]  # of each level's cells that pass a threshold of 0.25, in the photos that fitted it
    plain_ms: float
    ms: float
    speedup: float

    def lines(self) -> list[str]:
        shares = ", ".join(f"{share:.0%}" for share in self.shares)
        return [
            f"computes scores for {shares} of the cells, by level; of {self.photos} photos, {self.fitted_photos} "
            f"fitted it and {self.held_back_photos} were held back",
            f"{self.held_back} are identical in the photos held back and their mirror images",
            f"{self.speedup:.2f}x the speed without it on one thread of this CPU: {self.ms:.1f} ms against "
            f"{self.plain_ms:.1f} ms",
        ]


def add_cascade(detector: ImportedDetector, plain: Result, photos: Sequence[Source]) -> tuple[ImportedDetector, Result]:
    """The detector with a cascade, and the model of it that was judged against `plain`, which has none.

    Raises InputError where there can be none or it would save no time, and Disagreement if it loses detections.
    """
    network, head, settings = detector.network, detector.head, detector.settings
    try:
        branches = find_branches(detector)
    except NoRule as refusal:
        template = "{--cascade} cannot speed up {}, since {}. Leave it out."
        raise InputError(Message(template, network.label, refusal.args[0])) from refusal
    steps = check_photos("cascade", network, head, photos)
    judge = ComparedModel(plain.loaded, plain.record, min(settings.conf, CONFIDENCE))
    split = split_photos(photos, count_detections("cascade", judge, head, photos))
    fitted = split.calibration[:: -(-len(split.calibration) // _MOST_FITTED)]
    fits = fit_maps(network, head, branches, lambda: network_inputs(network, steps, settings, _vary(fitted, settings)))
    for margin in _MARGINS:
        choices = [choose_probe(network, branch, fits, margin) for branch in branches]
        if not any(choice.saving for choice in choices):
            template = "{--cascade} would save {} no time: on these photos, testing a cell costs what it spares."
            raise InputError(Message(template, network.label) + " Leave it out.")
        cascaded = replace(detector, cascade=tuple(choice.probe for choice in choices))
        result = emit_model(cascaded)
        comparison = compare(judge, ComparedModel(result.loaded, result.record, judge.conf), split.held_back)
        if comparison.plain < _LEAST_DETECTIONS:
            template = (
                "{--cascade} needs {} detections to be judged on, and the {} photos held back and their mirror images "
                "give {}. Give more photos with objects in them."
            )
            raise InputError(Message(template, _LEAST_DETECTIONS, len(split.held_back), comparison.plain))
        if comparison.share >= LEAST_IDENTICAL:
            break
    else:
        raise Disagreement(
            f"with a cascade, only {comparison} are the same in the photos held back, where {LEAST_IDENTICAL:.0%} is "
            "the least.",
            Message("Give more photos, of more kinds, or leave out {--cascade}."),
        )
    before, after = time_models([plain, result], network, split.held_back)
    report = CascadeReport(
        photos=len(photos),
        fitted_photos=len(fitted),
        held_back_photos=len(split.held_back),
        held_back=comparison,
        shares=tuple(choice.share for choice in choices),
        plain_ms=before.median_ms,
        ms=after.median_ms,
        speedup=after.ratio,
    )
    return cascaded, replace(result, cascade=report)


def _vary(photos: Sequence[Source], settings: Settings) -> Iterator[np.ndarray]:
    """Each photo, and then a part of it upside down and in other colours.

    The network half sees all manner of objects in those, so that photos of one scene still teach it other classes.
    """
    random = np.random.default_rng(0)
    for photo in track(photos, "Fitting"):
        pixels = read_as_frame(photo, settings)
        height, width = np.ceil(np.divide(pixels.shape[:2], random.integers(1, 4))).astype(int)
        top, left = random.integers(0, [pixels.shape[0] - height + 1, pixels.shape[1] - width + 1])
        yield pixels
        yield pixels[top : top + height, left : left + width][::-1].take(random.permutation(3), axis=2)


def check_cascade(original: TracedModel, written: LoadedModel, record: Record, photos: Sequence[Source]) -> str:
    """A sentence on what a saved model's cascade loses in `photos`. Raises VerificationError if that is too much."""
    if not photos:
        return Message("what its cascade misses was not measured. Give photos with {--images}.")
    conf = min(record.settings.conf, CONFIDENCE)
    comparison = compare(plain_model(original, record, conf), ComparedModel(written, record, conf), photos)
    if comparison.share < LEAST_IDENTICAL and comparison.plain - comparison.identical > CHANCE_MISSES:
        raise VerificationError(
            f"with its cascade, {written.label} gives only {comparison} that {original.label} does, where "
            f"{LEAST_IDENTICAL:.0%} is the least.",
            Message("Run `append` again, and give {--cascade} photos like these."),
        )
    return f"with its cascade, {comparison} are identical in the photos and their mirror images."


def compare(plain: ComparedModel, cascaded: ComparedModel, photos: Sequence[Source]) -> Comparison:
    """On `photos` and their mirror images."""
    expected = got = identical = 0
    for photo in track(photos, "Comparing"):
        pixels = read_as_frame(photo, plain.settings)
        for frame in (pixels, pixels[:, ::-1].copy()):
            theirs, ours = plain(frame), cascaded(frame)
            expected, got = expected + len(theirs), got + len(ours)
            identical += count_identical(theirs, ours)
    return Comparison(expected, got, identical)


def count_identical(expected: Detections, got: Detections) -> int:
    return int((match_detections(expected, got, _SAME_BOX, _SAME_SCORE) >= 0).sum())
