"""Comparing the speed of detectors, each on the input that it expects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, repeat
from numbers import Integral
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image

from nms_onnx.core import limits
from nms_onnx.core.console import track
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.sessions import open_session, run_session
from nms_onnx.core.timing import Timing, interleave
from nms_onnx.evaluation.clips import generate_clip, read_clip
from nms_onnx.evaluation.datasets.labels import Images
from nms_onnx.evaluation.models import Models, by_name
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.importers.request import Request
from nms_onnx.ir.inputs import describe_input, enforce_limits, other_feeds
from nms_onnx.ir.loading import LoadedModel, load, stored_record
from nms_onnx.runtime.media.photos import as_pixels
from nms_onnx.runtime.media.sources import find_sources
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.preprocessor import Preprocessor, batch_size, make_preprocessor
from nms_onnx.spec.fixed_camera import STATE_INPUT
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import parse_settings

Feeds = dict[str, np.ndarray]

_GENERATED_COUNT, _GENERATED_SIZE = 4, (1280, 720)


@dataclass(frozen=True)
class Speed(Timing):
    """A timing, with what went into it."""

    size: tuple[int, int]  # at which the network ran: the median, where that follows the photo's shape
    resizes: bool  # it takes whole frames, so its time includes fitting them to that size
    tiled: bool  # the network ran once for each tile


@dataclass(frozen=True)
class ClipSpeed(Speed):
    """The same on consecutive frames. A fixed camera's times differ widely, so `ratio` compares the means."""

    mean_ms: float


class _TimedModel:
    def __init__(
        self,
        name: str,
        loaded: LoadedModel,
        preprocessor: Preprocessor,
        batch: int,
        providers: Sequence[str] | str | None,
        threads: int,
    ) -> None:
        self._name, self._preprocessor, self._sizes = name, preprocessor, list[tuple[int, int]]()
        model, folder = loaded.proto.SerializeToString(), loaded.data_folder
        self._session = open_session(model, providers=providers, threads=threads, data_folder=folder)
        self._others = other_feeds(loaded.proto, batch, *preprocessor.input_names)
        self._state: Feeds = {}  # what a fixed camera's last run left
        self._seconds: list[float] = []

    def feeds(self, photos: Sequence[np.ndarray]) -> Feeds:
        batch, size = batch_for(self._preprocessor, photos)
        self._sizes.append(size)
        return batch | self._others | self._state

    def run(self, feeds: Mapping[str, Feeds]) -> None:
        start = perf_counter()
        outputs = run_session(self._session, feeds[self._name], self._name)
        self._seconds.append(perf_counter() - start)
        if self._preprocessor.settings.fixed_camera:
            self._state = {STATE_INPUT: outputs[-1]}

    @property
    def mean_ms(self) -> float:
        """Without the runs that warmed it up."""
        return 1000 * fmean(self._seconds[-len(self._sizes) :])

    def speed(self, timing: Timing) -> Speed:
        size, settings = sorted(self._sizes, key=np.prod)[len(self._sizes) // 2], self._preprocessor.settings
        size = self._preprocessor.network.size if settings.tile else size
        return Speed(**vars(timing), size=size, resizes=settings.input == "image", tiled=bool(settings.tile))


def bench(
    models: Models,
    images: Images | None = None,
    *,
    threads: int = 1,
    batch: int | None = None,
    runs: int = 50,
    size: int | str | tuple[int, int] | None = None,
    providers: Sequence[str] | str | None = None,
) -> list[Speed]:
    """Time one run of each of `models` on a batch of photos, `runs` times over. Ratios are speed over the first.

    Any ONNX detector will do, and runs as it is. `images` may be a video. Reading and preprocessing the photos is
    not timed, unless the graph itself does it. `size` applies to models of free size. With a `--fixed-camera`
    model among them, all run on consecutive frames, and their mean times are compared.
    """
    if not isinstance(runs, Integral) or runs < 1:
        raise InputError(Message("{--runs} cannot be {!r}: expected a whole number, 1 or more.", runs))
    asked = parse_settings({"size": size, "batch": batch})
    photos = generate_pictures(_GENERATED_COUNT, _GENERATED_SIZE) if images is None else find_sources(images)
    named = by_name(models)
    loaded_models = {name: load(model) for name, model in named.items()}
    preprocessors = make_preprocessors(loaded_models, asked.fixed_size)
    batch = asked.fixed_batch or max(preprocessor.network.batch or 1 for preprocessor in preprocessors.values())
    for name, preprocessor in preprocessors.items():
        enforce_limits(replace(preprocessor.network, batch=batch_size(preprocessor.network.batch, batch, name)))
    entrants = {
        name: _TimedModel(name, loaded_models[name], preprocessors[name], batch, providers, threads) for name in named
    }
    is_clip = any(preprocessor.settings.fixed_camera for preprocessor in preprocessors.values())
    frames = _consecutive(photos) if is_clip else map(as_pixels, cycle(photos))
    timings = interleave({name: each.run for name, each in entrants.items()}, _rounds(entrants, frames, batch, runs))
    speeds = [entrants[name].speed(timing) for name, timing in timings.items()]
    if not is_clip:
        return speeds
    means = [each.mean_ms for each in entrants.values()]
    return [ClipSpeed(**vars(x) | {"ratio": means[0] / ms}, mean_ms=ms) for x, ms in zip(speeds, means, strict=True)]


def _consecutive(photos: Sequence[Any]) -> Iterator[np.ndarray]:
    """The user's frames over and over, or else a generated clip."""
    if isinstance(photos[0], np.ndarray):
        return generate_clip(photos[0])
    return chain.from_iterable(map(read_clip, repeat(photos)))


def _rounds(
    entrants: Mapping[str, _TimedModel], frames: Iterator[np.ndarray], batch: int, runs: int
) -> Iterator[dict[str, Feeds]]:
    """Every model's feeds for one round after another, made as they are needed so that memory stays flat."""
    for _ in track(range(runs), "Timing"):
        pixels = list(islice(frames, batch))
        yield {name: each.feeds(pixels) for name, each in entrants.items()}


def make_preprocessors(
    loaded_models: Mapping[str, LoadedModel], size: tuple[int, int] | None
) -> dict[str, Preprocessor]:
    """Return how each model takes photos: as it records, or as its family does, or else as one of ours does."""
    ours = {
        name: _own_preprocessor(record, name)
        for name, loaded in loaded_models.items()
        if (record := stored_record(loaded))
    }
    example = next(iter(ours.values()), None)
    preprocessors = {}
    for name, loaded in loaded_models.items():
        preprocessor = ours.get(name) or Preprocessor(
            describe_input(loaded.proto), _guess_preprocessing(loaded, example)
        )
        network = preprocessor.network
        if network.free_size and preprocessor.settings.input == "tensor":
            if size:  # the same pixels for all, with no padding trimmed
                network = replace(network, size=size, stride=None)
            elif example and name not in ours:
                network = replace(network, size=example.network.whole_size or example.network.size)
        if size not in (None, network.size):
            width, height = network.size
            raise InputError(
                Message(
                    "{--size} does not apply to {}, whose size is fixed at {}x{}. Leave it out.", name, width, height
                )
            )
        preprocessors[name] = preprocessor._replace(network=network)
    return preprocessors


def batch_for(preprocessor: Preprocessor, photos: Sequence[np.ndarray]) -> tuple[Feeds, tuple[int, int]]:
    """Return the model's feeds for `photos`, and the (width, height) at which its network then runs."""
    height, width = photos[0].shape[:2]
    if preprocessor.settings.input == "image":
        width, height = preprocessor.settings.frame or (width, height)
        limits.enforce("batch x frame height x width", len(photos) * width * height, limits.MAX_NETWORK_PIXELS)
    if preprocessor.settings.input == "image" or preprocessor.network.stride:  # the input's shape follows the photos'
        photos = [photo if photo.shape == photos[0].shape else _resize_like(photo, photos[0]) for photo in photos]
    inputs, routes = zip(*map(preprocessor.prepare, photos), strict=True)
    return preprocessor.make_feeds(inputs), (routes[0].graphs or routes[0].ours).padded


def _resize_like(photo: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(photo).resize(other.shape[1::-1], Image.Resampling.BILINEAR))


def _own_preprocessor(record: Record, name: str) -> Preprocessor:
    if record.input and record.head and not record.head.preprocessing:
        return Preprocessor(record.input, COMMON_PREPROCESSING)
    return make_preprocessor(record, name)


def _guess_preprocessing(loaded: LoadedModel, example: Preprocessor | None) -> Preprocessing:
    """Guess the preprocessing of a file that is not ours. It matters because time depends on how much is found."""
    known = likeliest = None
    try:
        known = import_detector(loaded, Request()).head.preprocessing
    except UnknownHead as unknown:
        likeliest = unknown.fitting[0].head.preprocessing if unknown.fitting else None
    except InputError:
        pass
    return known or (example and example.steps) or likeliest or COMMON_PREPROCESSING
