"""Comparing the speed of detectors, each on the input that it expects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.progress import track
from nms_onnx.core.sessions import open_session, run_session
from nms_onnx.core.timing import Timing, interleave
from nms_onnx.evaluation.bench_inputs import batch_for, intakes_for
from nms_onnx.evaluation.datasets.labels import Images
from nms_onnx.evaluation.models import Models, by_name
from nms_onnx.ir.inputs import enforce_limits, other_feeds
from nms_onnx.ir.loading import LoadedModel, load
from nms_onnx.runtime.intake import Intake, batch_size
from nms_onnx.runtime.media.photos import as_pixels
from nms_onnx.runtime.media.sources import Source, find_sources
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.settings import parse_settings

Feeds = dict[str, np.ndarray]

_GENERATED_COUNT, _GENERATED_SIZE = 4, (1280, 720)


@dataclass(frozen=True)
class Speed(Timing):
    """A timing, with what went into it."""

    size: tuple[int, int]  # at which the network ran: the median, where that follows the photo's shape
    resizes: bool  # it takes whole frames, so its time includes fitting them to that size
    tiled: bool  # the network ran once for each tile


class _Entrant:
    def __init__(
        self,
        name: str,
        loaded: LoadedModel,
        intake: Intake,
        batch: int,
        providers: Sequence[str] | str | None,
        threads: int,
    ) -> None:
        self._name, self._intake, self._sizes = name, intake, list[tuple[int, int]]()
        model, folder = loaded.proto.SerializeToString(), loaded.data_folder
        self._session = open_session(model, providers=providers, threads=threads, data_folder=folder)
        self._others = other_feeds(loaded.proto, batch) if len(self._session.get_inputs()) > 1 else {}

    def feeds(self, photos: Sequence[np.ndarray]) -> Feeds:
        batch, size = batch_for(self._intake, photos)
        self._sizes.append(size)
        return {self._intake.name: batch, **self._others}

    def run(self, feeds: Mapping[str, Feeds]) -> None:
        run_session(self._session, feeds[self._name], self._name)

    def speed(self, timing: Timing) -> Speed:
        size, settings = sorted(self._sizes, key=np.prod)[len(self._sizes) // 2], self._intake.settings
        size = self._intake.network.size if settings.tile else size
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
    not timed, unless the graph itself does it. `size` applies to models of free size.
    """
    if not isinstance(runs, Integral) or runs < 1:
        raise InputError(Message("{--runs} cannot be {!r}: expected a whole number, 1 or more.", runs))
    asked = parse_settings({"size": size, "batch": batch})
    photos = generate_pictures(_GENERATED_COUNT, _GENERATED_SIZE) if images is None else find_sources(images)
    named = by_name(models)
    loaded_models = {name: load(model) for name, model in named.items()}
    intakes = intakes_for(loaded_models, asked.fixed_size)
    batch = asked.fixed_batch or max(intake.network.batch or 1 for intake in intakes.values())
    for name, intake in intakes.items():
        enforce_limits(replace(intake.network, batch=batch_size(intake.network.batch, batch, name)))
    entrants = {name: _Entrant(name, loaded_models[name], intakes[name], batch, providers, threads) for name in named}
    timings = interleave({name: each.run for name, each in entrants.items()}, _rounds(entrants, photos, batch, runs))
    return [entrants[name].speed(timing) for name, timing in timings.items()]


def _rounds(
    entrants: Mapping[str, _Entrant], photos: Sequence[Source | np.ndarray], batch: int, runs: int
) -> Iterator[dict[str, Feeds]]:
    """Every model's feeds for one round after another, made as they are needed so that memory stays flat."""
    for number in track(range(runs), "Timing"):
        pixels = [as_pixels(photos[(number * batch + offset) % len(photos)]) for offset in range(batch)]
        yield {name: each.feeds(pixels) for name, each in entrants.items()}
