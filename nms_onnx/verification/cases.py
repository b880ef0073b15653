"""The inputs that a model is verified on."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from PIL import Image

from nms_onnx.core.progress import track
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.runtime.intake import Intake
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.record import NetworkInput, Record

_FRAME_SIZES = ((1403, 789), (333, 500))  # wide and tall, neither a round ratio, and one large enough to be averaged
_SMALL_BATCH = 4
_CAMERA_SIZES = ((640, 480), (704, 576), (1280, 720), (1080, 1920), (3840, 2160))
_EXTREME_SIZES = ((1, 1), (3, 2), (2, 3001), (9001, 17))
_MOST_SWEPT_PIXELS = 2**26  # in one batch


class Case(NamedTuple):
    label: str
    feeds: Feeds
    batch: int
    frames: Sequence[np.ndarray] = ()  # RGB, with --input image
    blank: bool = False


def steps_of(record: Record) -> Preprocessing:
    return (record.head and record.head.preprocessing) or COMMON_PREPROCESSING


def stretched(photo: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return photo if photo.shape[1::-1] == size else np.asarray(Image.fromarray(photo).resize(size))


def make_case(
    label: str, pixels: list[np.ndarray], written: LoadedModel, record: Record, network: NetworkInput | None = None
) -> Case:
    """RGB pictures as the input of a written model. `network` stands in for the record's, to give another size."""
    network, takes_frames = network or record.input, record.settings.input == "image"
    assert network is not None
    if takes_frames or network.stride:  # a batch has one shape
        size = record.settings.frame or (pixels[0].shape[1], pixels[0].shape[0])
        pixels = [stretched(photo, size) for photo in pixels]
    intake, batch = Intake(network, steps_of(record), record.settings), network.batch or len(pixels)
    feeds = {intake.name: intake.stack([intake.prepare(photo)[0] for photo in pixels])}
    return Case(label, feeds | other_feeds(written.proto, batch, intake.name), batch, pixels if takes_frames else [])


def swept_sizes(network: NetworkInput) -> list[tuple[int, int]]:
    """About 150 frame sizes: those of cameras, extreme ones, runs that need no resizing, and random ones."""
    width, height = network.size
    unresized = [(width, height - less) for less in range(height // 3, height * 2 // 3)[:40]]
    unresized += [(width - less, height) for less in range(width // 3, width * 2 // 3)[:40]]
    factors = 2 ** np.random.default_rng(0).uniform(-4, 2, (60, 2))
    sizes = [*_CAMERA_SIZES, *_EXTREME_SIZES, *unresized, *np.ceil(factors * network.size).astype(int).tolist()]
    return [(across, down) for across, down in sizes if across * down * (network.batch or 1) <= _MOST_SWEPT_PIXELS]


def detector_cases(
    original: TracedModel,
    written: LoadedModel,
    record: Record,
    photos: Sequence[Source],
    frame_sizes: Sequence[tuple[int, int]],
) -> Iterator[Case]:
    """The photos if there are any; then a blank frame, and generated pictures at each batch and size that is free.

    Last comes the first photo, or a generated picture, at each of `frame_sizes`.
    """
    network = record.input
    assert network is not None

    step, case = network.batch or 1, partial(make_case, written=written, record=record)
    for start in track(range(0, len(photos), step), "Verifying"):
        yield case(photos[start].name, [read_photo(path) for path in photos[start : start + step]])
    if not photos or record.settings.input == "image":
        yield case("a generated picture", generate_pictures(step, _wide_size(record, network)))
    yield case("a blank frame", [np.full((64, 64, 3), 114, np.uint8)])._replace(blank=True)
    # A large fixed batch of tensors has had many pictures already, and cannot be given anything of another shape.
    needs_more = not photos and (step < 3 or record.settings.input == "image")
    if needs_more or network.free_size or not network.batch:
        other = network
        if network.free_size and record.settings.input == "tensor":
            other = replace(network, size=original.runs[-1].size, stride=None)
        pixels = generate_pictures(network.batch or 3, _FRAME_SIZES[1], seed=1)
        if len(photos) >= len(pixels):
            pixels = [read_photo(path) for path in photos[: len(pixels)]]
        yield case(f"a batch of {len(pixels)} at {other.size[0]}x{other.size[1]}", pixels, network=other)
    for width, height in track(frame_sizes, "Trying frame sizes"):
        photo = read_photo(photos[0]) if photos else generate_pictures(1, _FRAME_SIZES[1])[0]
        yield case(f"a frame of {width}x{height}", [stretched(photo, (width, height))])


def _wide_size(record: Record, network: NetworkInput) -> tuple[int, int]:
    """A large batch of tensors gets pictures no larger than it can use, since drawing them would take the longest."""
    (width, height), side = _FRAME_SIZES[0], max(network.size)
    if record.settings.input == "image" or (network.batch or 1) <= _SMALL_BATCH or side >= width:
        return width, height
    return side, side * height // width + 1
