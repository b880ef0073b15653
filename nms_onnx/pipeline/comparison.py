"""Running two written models on the user's photos, to judge a speed-up that may change what is detected."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nms_onnx.core.console import track
from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.core.timing import Timing, cpu_time, interleave
from nms_onnx.emit.appended import append_nms
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.pipeline.results import Result
from nms_onnx.reference.preprocess import preprocess_frame
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.preprocessor import Preprocessor, make_preprocessor
from nms_onnx.spec.fixed_camera import STATE_INPUT
from nms_onnx.spec.head import Head, Preprocessing
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.tapping import with_confidence

CONFIDENCE = 0.25
CHANCE_MISSES = 2  # among a handful of detections, this many can be lost by chance
LEAST_PHOTOS = 16
_HOLD_BACK_EVERY = 4
_LEAST_CALIBRATED = 8
_TIMED_RUNS = 12


class ComparedModel:
    """A written model that detects at the confidence of the comparison, whatever its own is."""

    def __init__(self, loaded: LoadedModel, record: Record, conf: float = CONFIDENCE) -> None:
        assert record.input is not None
        self.settings, self.conf = record.settings, conf
        self._detector = Detector(
            with_confidence(loaded.inline_weights().proto, record, conf).SerializeToString(),
            feeds=other_feeds(
                loaded.proto, record.input.batch or 1, STATE_INPUT, *make_preprocessor(record, loaded.label).input_names
            ),
            data_folder=loaded.data_folder,
        )

    def __call__(self, pixels: np.ndarray) -> Detections:
        found = self._detector.detect_upright(pixels)
        return found[found.scores > self.conf]  # --class-conf may be lower


def plain_model(original: TracedModel, record: Record, conf: float = CONFIDENCE) -> ComparedModel:
    """The `original` network with the options of a written model's `record`, and none of its speed-ups."""
    assert record.head and record.input
    model, plain_record = append_nms(replace(original, input=record.input), record.head, record.settings, None)
    return ComparedModel(original.with_proto(model), plain_record, conf)


def check_photos(option: str, network: TracedModel, head: Head, photos: Sequence[Source]) -> Preprocessing:
    """How to prepare the photos that `option` gave. Raises InputError if that is unknown, or they are too few."""
    if len(photos) < LEAST_PHOTOS:
        template = (
            "{} needs at least {} photos, to calibrate on some and check on others, but has {}. Give more that are "
            "like those the model will see."
        )
        raise InputError(Message(template, Option(option), LEAST_PHOTOS, len(photos)))
    if head.preprocessing is None:
        template = (
            "{} has to prepare photos as in training, and {} does not say how. Give {--channels}, {--mean}, {--std} "
            "and {--fit}."
        )
        raise InputError(Message(template, Option(option), network.label))
    return head.preprocessing


def count_detections(option: str, model: ComparedModel, head: Head, photos: Sequence[Source]) -> list[int]:
    """In each of the photos that `option` gave. Raises InputError if there are none at all."""
    counts = [len(model(read_as_frame(photo, model.settings))) for photo in track(photos, "Detecting")]
    if not any(counts):
        template = (
            "the {} photos of {} give no detections at confidence {}, so they can neither calibrate nor check the "
            "model. Give photos of the classes that it keeps, and check the preprocessing: {}."
        )
        raise InputError(Message(template, len(photos), Option(option), model.conf, head.preprocessing))
    return counts


class PhotoSplit(NamedTuple):
    calibration: list[Source]
    held_back: list[Source]
    unused: list[Source]  # they have no detections


def split_photos(photos: Sequence[Source], detections: Sequence[int]) -> PhotoSplit:
    """Both used parts get their share of busy photos. Each keeps the order given, in which a video reads fastest."""
    order = sorted(range(len(photos)), key=lambda index: -detections[index])
    rest = [index for place, index in enumerate(order) if place % _HOLD_BACK_EVERY]
    # Ranges are means over photos, so many empty ones would pull them below what an object needs.
    wanted = max(_LEAST_CALIBRATED, sum(detections[index] > 0 for index in rest))
    parts = rest[:wanted], order[::_HOLD_BACK_EVERY], rest[wanted:]
    return PhotoSplit(*([photos[index] for index in sorted(part)] for part in parts))


def read_as_frame(photo: Source, settings: Settings) -> np.ndarray:
    """The photo's pixels, cut to the shape of `--frame` if the model takes no other."""
    pixels = read_photo(photo)
    if settings.upright_frame is None or settings.tile:
        return pixels
    width, height = settings.upright_frame
    scale = min(pixels.shape[1] / width, pixels.shape[0] / height)
    return centre_of(pixels, (max(1, round(width * scale)), max(1, round(height * scale))))


def centre_of(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """At most `size`, as (width, height)."""
    left, top = max(0, (pixels.shape[1] - size[0]) // 2), max(0, (pixels.shape[0] - size[1]) // 2)
    return pixels[top : top + size[1], left : left + size[0]]


def network_inputs(
    network: TracedModel, steps: Preprocessing, settings: Settings, frames: Iterable[np.ndarray]
) -> Iterator[np.ndarray]:
    """What the network is given for each RGB frame: the whole or its region, and a tile if it detects in tiles."""
    plain = Preprocessor(network.input, steps, Settings(antialias=settings.antialias))
    camera = plain._replace(settings=settings)
    for pixels in frames:
        if settings.takes_plain_frames:
            yield plain.stack([plain.prepare(pixels)[0]])
        else:
            buffer = camera.prepare(pixels)[0][0]
            yield plain.stack([preprocess_frame(buffer, camera.geometry, settings, steps, network.input)[0]])
        if settings.tile:
            yield plain.stack([plain.prepare(centre_of(pixels, settings.tile))[0]])


def time_models(models: Sequence[Result], network: LoadedModel, photos: Sequence[Source]) -> list[Timing]:
    """CPU times on one thread, of models that were made from `network` and take the same input."""
    preprocessor = make_preprocessor(models[0].record, network.label)
    others = other_feeds(network.proto, preprocessor.network.batch or 1)
    loaded = (model.loaded.inline_weights() for model in models)
    detectors = (
        Detector(x.proto.SerializeToString(), threads=1, feeds=others, data_folder=x.data_folder) for x in loaded
    )
    calls = {str(number): detector.run for number, detector in enumerate(detectors)}
    spread = [photos[run * len(photos) // _TIMED_RUNS] for run in range(_TIMED_RUNS)]
    inputs = (preprocessor.prepare(read_as_frame(photo, preprocessor.settings))[0] for photo in track(spread, "Timing"))
    feeds = (preprocessor.make_feeds([each]) for each in inputs)
    return list(interleave(calls, feeds, warmup=1, clock=cpu_time).values())
