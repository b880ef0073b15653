"""Files that are already int8: giving them the target's form where their detections agree (docs/int8.md)."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from nms_onnx.core.errors import InputError, Message, VerificationError
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.quantisation import has_integer_layers
from nms_onnx.ir.running import Runner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.static_int8 import restate_static_int8
from nms_onnx.pipeline.int8.agreement import LEAST_AGREEMENT
from nms_onnx.reference.decode import Decoded, decode
from nms_onnx.reference.overlap import iou, probiou
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.head import COMMON_PREPROCESSING, Head
from nms_onnx.spec.record import Record
from nms_onnx.verification.original import best_rows

_MOST_PHOTOS, _GENERATED = 8, 3
_BEST_ROWS = 30  # of each picture, before NMS
_SAME_BOX = 0.5  # IoU
_SCORE_FACTOR, _SCORE_STEP = 2, 1 / 128  # by which a partner's score may be lower


def refuse_other_form(record: Record, detector: ImportedDetector, quantises_again: bool) -> None:
    """Raise InputError if our own int8 layers, which `record` describes, were made for the other CPU runtime."""
    old, new = record.settings, detector.settings
    is_int8 = record.int8 and (quantises_again or has_integer_layers(detector.network))
    if is_int8 and old.device.fuses_activations != new.device.fuses_activations:
        template = (
            "the int8 layers of {} were arranged and rounded for {--target=}, and {--target=} needs others. "
            "Start from the original model."
        )
        raise InputError(Message(template, detector.network.label, old.target, new.target))


def adapt_static_int8(detector: ImportedDetector, photos: Sequence[Source]) -> ImportedDetector:
    """The detector with another tool's static int8 layers in the target's form, unless that changes what it finds."""
    found, settings = detector.network, detector.settings
    is_wanted = settings.dequantise is None and settings.device.tuned_for_cpu_kernels
    if detector.is_int8 or not is_wanted or not has_integer_layers(found):
        return detector
    try:
        restated = restate_static_int8(found, settings.device)
        if restated is found:
            return detector
        note = _check_same_detections(found, restated, detector.head, photos)
    except (InputError, VerificationError) as error:
        note = Message("left the static int8 as it is: {}", error.problem)
        return dataclasses.replace(detector, network=found.with_note(note))
    return dataclasses.replace(detector, network=restated.with_note(note), is_int8=True)


def _check_same_detections(found: TracedModel, restated: TracedModel, head: Head, photos: Sequence[Source]) -> str:
    """A sentence on how far the networks agree. Raises VerificationError if they do so badly.

    Their best boxes are compared whatever their scores, since a generated picture holds no real object.
    """
    pictures = [read_photo(photo) for photo in photos[:_MOST_PHOTOS]]
    where = f"{len(pictures)} of your photos" if pictures else "generated pictures"
    pictures = pictures or generate_pictures(_GENERATED, found.input.size, like_photos=True)
    matches = []
    as_written = _decode_all(found, head, pictures, optimise=False)
    for old, new in zip(as_written, _decode_all(restated, head, pictures, optimise=True), strict=True):
        matches += [*_find_partners(old, new), *_find_partners(new, old)]
    if not matches:
        raise VerificationError(Message("it scores nothing in {}. Give photos with objects as {--images}.", where))
    summary = f"{sum(matches)} of the two forms' {len(matches)} best boxes in {where} agree"
    if sum(matches) < LEAST_AGREEMENT * len(matches):
        raise VerificationError(f"a faster form was tried, but only {summary}.")
    return summary


def _decode_all(network: TracedModel, head: Head, pictures: Sequence[np.ndarray], optimise: bool) -> Iterator[Decoded]:
    """Each picture's boxes and scores. With `optimise`, they come from the kernels that a user's session chooses."""
    run, batch = Runner(network, optimise), network.input.batch or 1
    for picture in pictures:
        image, placement = preprocess(picture, head.preprocessing or COMMON_PREPROCESSING, network.input)
        images = image.repeat(batch, axis=0) if batch > 1 else image
        yield decode(head, run({network.input.name: images, **other_feeds(network.proto, batch)}), placement.padded)


def _find_partners(one: Decoded, other: Decoded) -> Iterator[bool]:
    """For each of the best boxes of `one`, whether `other` has a like box and class, with a score not far lower."""
    best = best_rows(one)[:_BEST_ROWS]
    for box, score, label in zip(best.boxes, best.scores, best.classes, strict=True):
        rivals = other.boxes[other.scores[:, label] >= score / _SCORE_FACTOR - _SCORE_STEP]
        yield bool(((probiou if len(box) == 5 else iou)(box, rivals) >= _SAME_BOX).any())
