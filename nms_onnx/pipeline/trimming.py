"""Whether the user's photos show that trimming the padding loses no detections (docs/image-input.md)."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.console import track
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.pipeline.comparison import ComparedModel, centre_of, read_as_frame
from nms_onnx.pipeline.emission import emit_model
from nms_onnx.pipeline.preparation import prepare_detector, wants_trimming
from nms_onnx.reference.matching import SURE, count_matches
from nms_onnx.reference.preprocess import place
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source

_LEAST_SURE = 30  # with fewer, a loss of one in ten could pass unseen
_LEAST_KEPT = 0.9  # about what a YOLO keeps when its photo is shifted by a few pixels
_LEAST_IN_ALL = 0.95  # counting those that are new
_MOST_PHOTOS = 64
_NARROW_SHAPES = ((9, 16), (32, 9))  # a model without --frame takes these too, whatever the shape of the photos
_LEAST_IN_NARROW = 0.8  # of the sure detections in them: YOLOs give over 0.9, and BlazeFace about 0.6


class SureDetections(NamedTuple):
    """How many sure detections a model gives with its padding, without it, and both ways."""

    padded: int
    trimmed: int
    both: int

    @property
    def shows_no_loss(self) -> bool:
        return self.both >= _LEAST_KEPT * self.padded and self.trimmed >= _LEAST_IN_ALL * self.padded


def count_sure(pairs: Iterable[tuple[Detections, Detections]]) -> SureDetections:
    """Add up `pairs`, which hold each photo's detections with the padding and without."""
    padded = trimmed = both = 0
    for pair in pairs:
        before, after = (found[found.scores > SURE] for found in pair)
        padded, trimmed, both = padded + len(before), trimmed + len(after), both + count_matches(before, after)
    return SureDetections(padded, trimmed, both)


def try_trimming(detector: ImportedDetector, photos: Sequence[Source]) -> ImportedDetector:
    """Let `photos` decide where neither the options nor the head say whether to trim. The head then stores a yes."""
    head, settings, steps = detector.head, detector.settings, detector.head.preprocessing
    if not photos or steps is None or steps.may_trim is not None or settings.trim_padding is not None:
        return detector
    if settings.region or not wants_trimming(detector.network, head, settings):  # a region has its own rule
        return detector
    allowed = dataclasses.replace(detector, head=replace(head, preprocessing=replace(steps, may_trim=True)))
    trimmed = prepare_detector(allowed)
    if not trimmed.settings.trim_padding:  # the network runs at one size only
        return detector
    no_loss, note = _compare(prepare_detector(detector), trimmed, photos[:: -(-len(photos) // _MOST_PHOTOS)])
    chosen = allowed if no_loss else detector
    return dataclasses.replace(chosen, network=chosen.network.with_note(note))


def _compare(padded: ImportedDetector, trimmed: ImportedDetector, photos: Sequence[Source]) -> tuple[bool, str]:
    """Whether the photos show no loss, and a note with the counts."""
    assert trimmed.head.preprocessing
    network, fit, square = trimmed.network.input, trimmed.head.preprocessing.fit, padded.network.input.size
    has_region = trimmed.settings.region is not None
    results = (emit_model(each) for each in (padded, trimmed))
    before, after = (ComparedModel(result.loaded, result.record) for result in results)

    def count(frames: Iterable[np.ndarray]) -> SureDetections:
        """A frame with no padding to trim shows nothing, and is left out."""
        sized = ((x, place((x.shape[1], x.shape[0]), network.size, fit, network.stride).padded) for x in frames)
        return count_sure((before(frame), after(frame)) for frame, size in sized if size != square or has_region)

    sure = count(read_as_frame(photo, trimmed.settings) for photo in track(photos, "Comparing"))
    note = (
        f"your photos give {sure.padded} detections above {SURE} with the padding and {sure.trimmed} without, "
        f"{sure.both} of them the same"
    )
    if sure.padded < _LEAST_SURE:
        return False, f"{note}; it takes {_LEAST_SURE} to tell"
    if trimmed.settings.frame or not sure.shows_no_loss:
        return sure.shows_no_loss, note
    whole = map(read_photo, track(photos, "Comparing crops"))
    narrow = count(_crop_to(pixels, shape) for pixels in whole for shape in _NARROW_SHAPES)
    note += f"; narrow crops of them give {narrow.padded} and {narrow.trimmed}"
    return narrow.trimmed >= _LEAST_IN_NARROW * narrow.padded, note


def _crop_to(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The largest middle part of `pixels` [H,W,3] whose width and height are in the ratio `shape`."""
    return centre_of(pixels, place(shape, (pixels.shape[1], pixels.shape[0]), "letterbox").resized)
