"""Comparing the speed of detectors, each on the input that it expects."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, repeat
from numbers import Integral
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import replace

from nms_onnx.core import limits
from nms_onnx.core.background import in_batches
from nms_onnx.core.console import track
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.sessions import CPU, open_session, providers_named, run_session
from nms_onnx.core.timing import Timing, cpu_time, summarise_rounds, time_rounds
from nms_onnx.evaluation.clips import generate_clip, read_clip
from nms_onnx.evaluation.datasets.labels import Images
from nms_onnx.evaluation.gates import check_comparable, check_limit, is_verdict_clear, raise_regressions
from nms_onnx.evaluation.models import Device, Models, by_name
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.importers.request import Request
from nms_onnx.ir.inputs import describe_input, enforce_limits, other_feeds
from nms_onnx.ir.loading import LoadedModel, stored_record
from nms_onnx.ir.ort_format import OrtModel, load_runnable
from nms_onnx.runtime.media.photos import as_pixels
from nms_onnx.runtime.media.sources import find_sources
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.preprocessor import Preprocessor, batch_size, make_preprocessor
from nms_onnx.spec.fixed_camera import STATE_INPUT
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import parse_settings
from nms_onnx.verification.cases import stretch

Feeds = dict[str, np.ndarray]

_GENERATED_COUNT, _GENERATED_SIZE = 4, (1280, 720)
_WARMUP = 3  # rounds
_MOST_SERIES = 8  # of `runs` rounds each


@dataclass(frozen=True)
class Speed(Timing):
    """A timing, with what went into it."""

    size: tuple[int, int]  # at which the network ran: the median, where that follows the photo's shape
    resizes: bool  # it takes whole frames, so its time includes fitting them to that size
    tiled: bool  # the network ran once for each tile
    regressions: tuple[str, ...]  # against the first model, past `max_slowdown`


@dataclass(frozen=True)
class ClipSpeed(Speed):
    """The same on consecutive frames. A fixed camera's times differ widely, so `ratio` compares the means."""

    mean_ms: float


class TimedModel:
    """A model that runs exactly as it is, on `batch` photos at a time."""

    def __init__(self, name: str, loaded: LoadedModel, preprocessor: Preprocessor, batch: int, device: Device) -> None:
        self.name, self.preprocessor, self.batch, self.device = name, preprocessor, batch, device
        self._session = open_session(loaded.to_bytes(), data_folder=loaded.data_folder, **device._asdict())
        self._others = other_feeds(loaded.proto, batch, *preprocessor.input_names)
        self._state: Feeds = {}  # what a fixed camera's last run left
        self._sizes: list[tuple[int, int]] = []

    def make_feeds(self, photos: Sequence[np.ndarray]) -> Feeds:
        feeds, size = batch_for(self.preprocessor, photos[: self.batch])
        self._sizes.append(size)
        return feeds | self._others | self._state

    def run(self, feeds: Mapping[str, Feeds]) -> None:
        outputs = run_session(self._session, feeds[self.name], self.name)
        if self.preprocessor.settings.fixed_camera:
            self._state = {STATE_INPUT: outputs[-1]}

    def describe(self, timing: Timing) -> Speed:
        size, settings = sorted(self._sizes, key=np.prod)[len(self._sizes) // 2], self.preprocessor.settings
        size = self.preprocessor.network.size if settings.tile else size
        resizes, tiled = settings.input == "image", bool(settings.tile)
        return Speed(**vars(timing), size=size, resizes=resizes, tiled=tiled, regressions=())


def bench(
    models: Models,
    images: Images | None = None,
    *,
    threads: int = 1,
    batch: int | None = None,
    runs: int = 50,
    size: int | str | tuple[int, int] | None = None,
    providers: Sequence[str] | str | None = None,
    max_slowdown: float | None = None,
) -> list[Speed]:
    """Time one run of each of `models` on a batch of photos, `runs` times over. Ratios are speed over the first.

    Any ONNX detector will do, and runs as it is. `images` may be a video. Reading and preprocessing the photos is
    not timed, unless the graph itself does it. `size` applies to models of free size. With a `--fixed-camera`
    model among them, all run on consecutive frames, and their mean times are compared.

    Raises LimitExceeded if a model takes more than `max_slowdown` times as long as the first.
    """
    if not isinstance(runs, Integral) or runs < 1:
        raise InputError(Message("{--runs} cannot be {!r}: expected a whole number, 1 or more.", runs))
    asked = parse_settings({"size": size, "batch": batch})
    photos = generate_pictures(_GENERATED_COUNT, _GENERATED_SIZE) if images is None else find_sources(images)
    named = by_name(models)
    check_limit("max_slowdown", max_slowdown, 1, "a factor of 1 or more, such as 1.1 for 10% more time")
    if max_slowdown:
        check_comparable("max_slowdown", len(named))
    loaded_models = {name: load_runnable(model) for name, model in named.items()}
    preprocessors = make_preprocessors(loaded_models, asked.fixed_size)
    batch = asked.fixed_batch or max(preprocessor.network.batch or 1 for preprocessor in preprocessors.values())
    for name, preprocessor in preprocessors.items():
        enforce_limits(replace(preprocessor.network, batch=batch_size(preprocessor.network.batch, batch, name)))
    device = Device(providers, threads)
    timed = [TimedModel(name, loaded_models[name], preprocessors[name], batch, device) for name in named]
    speeds = time_models(timed, photos, runs, max_slowdown)
    if max_slowdown:
        speeds = [_judge_speed(speed, max_slowdown) for speed in speeds]
        raise_regressions(speeds)
    return speeds


def time_models(
    models: Sequence[TimedModel], photos: Sequence[Any], runs: int, max_slowdown: float | None = None
) -> list[Speed]:
    """Time `models`, which share a device, side by side. Rounds are added while a slowdown is too near to call."""
    device, is_clip = models[0].device, any(each.preprocessor.settings.fixed_camera for each in models)
    is_on_this_thread = device.threads == 1 and providers_named(device.providers) == [CPU]
    frames = _consecutive(photos) if is_clip else map(as_pixels, cycle(photos))
    clock = cpu_time if is_on_this_thread else perf_counter
    rounds = time_rounds([each.run for each in models], _make_feeds(models, frames), _WARMUP, clock)
    times = np.empty((0, len(models)))
    for _ in range(_MOST_SERIES if max_slowdown else 1):
        times = np.vstack([times, *(next(rounds) for _ in track(range(runs), "Timing"))])
        if max_slowdown and is_verdict_clear(times, max_slowdown):
            break
    timings = summarise_rounds([each.name for each in models], times)
    speeds = [model.describe(timing) for model, timing in zip(models, timings, strict=True)]
    if not is_clip:
        return speeds
    means = times.mean(axis=0).tolist()
    return [ClipSpeed(**vars(x) | {"ratio": means[0] / ms}, mean_ms=ms) for x, ms in zip(speeds, means, strict=True)]


def _judge_speed(speed: Speed, max_slowdown: float) -> Speed:
    if speed.ratio * max_slowdown >= 1:
        return speed
    template = "it takes {:.3f} times as long, over {} rounds. That is past {--max-slowdown=}."
    return dataclasses.replace(speed, regressions=(Message(template, 1 / speed.ratio, speed.runs, max_slowdown),))


def _consecutive(photos: Sequence[Any]) -> Iterator[np.ndarray]:
    """The user's frames over and over, or else a generated clip."""
    if isinstance(photos[0], np.ndarray):
        return generate_clip(photos[0])
    return chain.from_iterable(map(read_clip, repeat(photos)))


def _make_feeds(models: Sequence[TimedModel], frames: Iterator[np.ndarray]) -> Iterator[dict[str, Feeds]]:
    """Every model's feeds for one round after another, made as they are needed so that memory stays flat."""
    for pixels in in_batches(frames, max(each.batch for each in models)):
        yield {each.name: each.make_feeds(pixels) for each in models}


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
        photos = [stretch(photo, (photos[0].shape[1], photos[0].shape[0])) for photo in photos]
    inputs, routes = zip(*map(preprocessor.prepare, photos), strict=True)
    return preprocessor.make_feeds(inputs), (routes[0].graphs or routes[0].ours).padded


def _own_preprocessor(record: Record, name: str) -> Preprocessor:
    if record.input and record.head and not record.head.preprocessing:
        return Preprocessor(record.input, COMMON_PREPROCESSING)
    return make_preprocessor(record, name)


def _guess_preprocessing(loaded: LoadedModel, example: Preprocessor | None) -> Preprocessing:
    """Guess the preprocessing of a file that is not ours. It matters because time depends on how much is found."""
    known = likeliest = None
    try:
        known = None if isinstance(loaded, OrtModel) else import_detector(loaded, Request()).head.preprocessing
    except UnknownHead as unknown:
        likeliest = unknown.fitting[0].head.preprocessing if unknown.fitting else None
    except InputError:
        pass
    return known or (example and example.steps) or likeliest or COMMON_PREPROCESSING
