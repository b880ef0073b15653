"""The inputs that a model is verified on."""

import math
import mmap
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from PIL import Image

from nms_onnx.core.console import track
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.preprocessor import Preprocessor
from nms_onnx.spec.frames import ROTATIONS, WIDTH_INPUT, Geometry
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput, Record
from nms_onnx.spec.settings import Settings

_FRAME_SIZES = ((1403, 789), (333, 500))  # wide and tall, neither a round ratio, and one large enough to be averaged
_REGIONS = ((0.21, 0.13, 0.83, 0.72), (0.97, 0.4, 0.99, 0.43), (0.0, 0.31, 0.55, 1.0), (0.37, 0.0, 1.0, 0.61))
ROW_PADDING = 22  # pixels
SMALL_BATCH = 4
_CAMERA_SIZES = ((640, 480), (704, 576), (1280, 720), (1080, 1920), (3840, 2160))
_EXTREME_SIZES = ((1, 1), (3, 2), (2, 3001), (9001, 17))
_MOST_SWEPT_PIXELS = 2**26  # in one batch
_MOST_SCORES = 2**23  # that are made up for one run of a standalone model, however large its input


class Case(NamedTuple):
    label: str
    feeds: Feeds
    batch: int
    geometry: Geometry | None = None  # with --input image
    blank: bool = False
    window: tuple[int, int, int, int] | None = None  # the part of its input that a fixed camera's network is shown


def steps_of(record: Record) -> Preprocessing:
    return (record.head and record.head.preprocessing) or COMMON_PREPROCESSING


def stretch(photo: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return photo if photo.shape[1::-1] == size else np.asarray(Image.fromarray(photo).resize(size))


def make_case(
    label: str,
    pixels: list[np.ndarray],
    written: LoadedModel,
    record: Record,
    network: NetworkInput | None = None,
    geometry: Geometry | None = None,
    padding: int = 0,
) -> Case:
    """Upright RGB pictures as the input of a written model. `network` stands in for the record's, to give another size.

    `geometry` has the values for what the model leaves free, and `padding` is added to each row where it allows that.
    """
    network, takes_frames = network or record.input, record.settings.input == "image"
    assert network is not None
    preprocessor = Preprocessor(network, steps_of(record), record.settings, geometry)
    if takes_frames or network.stride:  # a batch has one shape
        size = preprocessor.frame or (pixels[0].shape[1], pixels[0].shape[0])
        pixels = [stretch(photo, size) for photo in pixels]
    inputs = [preprocessor.prepare(photo)[0] for photo in pixels]
    feeds, batch, geometry = preprocessor.make_feeds(inputs), network.batch or len(pixels), preprocessor.geometry
    if record.settings.padded_rows:
        geometry = geometry._replace(width=feeds[WIDTH_INPUT].item())
        feeds[IMAGE_INPUT] = _pad_rows(feeds[IMAGE_INPUT], padding, record.settings.frame_format)
    return Case(label, feeds | other_feeds(written.proto, batch, *feeds), batch, geometry if takes_frames else None)


def _pad_rows(buffers: np.ndarray, pixels: int, frame_format: str) -> np.ndarray:
    """A batch of buffers with noise after each row. Two rows of I420's chroma share one row of its buffer."""
    noise = np.random.default_rng(0).integers(0, 256, (*buffers.shape[:2], pixels, *buffers.shape[3:]), np.uint8)
    padded = np.concatenate([buffers, noise], axis=2)
    if frame_format == "i420":
        height, half = buffers.shape[1] * 2 // 3, buffers.shape[2] // 2
        chroma = padded[:, height:]
        chroma[..., half + pixels // 2 : 2 * half + pixels // 2] = buffers[:, height:, half:]
        chroma[..., half : half + pixels // 2] = noise[:, height:, : pixels // 2]
    return padded


def list_geometries(settings: Settings) -> list[Geometry]:
    """Values for what a model leaves free: every rotation, and regions in the middle, at the edges and tiny."""
    if not settings.geometry_inputs:
        return []
    rotations = ROTATIONS[::-1] if settings.rotate == "free" else [settings.geometry.rotation] * len(_REGIONS)
    regions = _REGIONS if settings.region == "free" else [settings.geometry.region] * len(_REGIONS)
    return list(dict.fromkeys(Geometry(None, *pair) for pair in zip(rotations, regions, strict=True)))


def list_frame_sizes(network: NetworkInput) -> list[tuple[int, int]]:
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
    """The photos if there are any; then a blank frame, and generated pictures for each value that is left free.

    Last comes the first photo, or a generated picture, at each of `frame_sizes`.
    """
    network = record.input
    assert network is not None

    step, case = network.batch or 1, partial(make_case, written=written, record=record)
    for start in track(range(0, len(photos), step), "Verifying"):
        yield case(photos[start].name, [read_photo(path) for path in photos[start : start + step]])
    blank, is_large = np.full((64, 64, 3), 114, np.uint8), step > SMALL_BATCH
    if not photos or record.settings.input == "image" or is_large:
        # A large batch has room for the blank frame, and takes too long to run for that alone.
        pictures = generate_pictures(step - is_large, _wide_size(record, network))
        yield case("a generated picture", [*pictures, *[blank] * is_large])
    if record.settings.input == "image" and not (record.settings.frame or is_large):
        width, height = network.whole_size or network.size  # a whole factor has a branch of its own in the graph
        yield case("a picture of twice the network's width", generate_pictures(1, (2 * width, height // 2 * 2)))
    if not is_large:
        yield case("a blank frame", [blank])._replace(blank=True)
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
    for number, geometry in enumerate(list_geometries(record.settings)):
        pixels = generate_pictures(step, _FRAME_SIZES[number % 2], seed=2)
        label = f"a generated picture with rotation {geometry.rotation} and region {geometry.region}"
        yield case(label, pixels, geometry=geometry, padding=ROW_PADDING)
    for width, height in track(frame_sizes, "Trying frame sizes"):
        photo = read_photo(photos[0]) if photos else generate_pictures(1, _FRAME_SIZES[1])[0]
        yield case(f"a frame of {width}x{height}", [stretch(photo, (width, height))])


def _wide_size(record: Record, network: NetworkInput) -> tuple[int, int]:
    """A large batch of tensors gets pictures no larger than it can use, since drawing them would take the longest."""
    (width, height), side = _FRAME_SIZES[0], max(network.size)
    if record.settings.input == "image" or (network.batch or 1) <= SMALL_BATCH or side >= width:
        return width, height
    return side, side * height // width + 1


def generate_boxes(
    batch: int, count: int, classes: int, seed: int = 0, scored: int | None = None, crowd: int = 900
) -> dict[str, np.ndarray]:
    """Inputs for a standalone model: clustered boxes, with tied scores, NaN, and flipped and empty boxes among them.

    Only `scored` boxes of each image have scores, spread from its first to its last. There are only as many clusters
    as `crowd` boxes would fill, so that even the best few of millions overlap.
    """
    random = np.random.default_rng(seed)
    scored = min(count, scored or max(_MOST_SCORES // (batch * classes), 200))
    clusters = _cluster_centres(random, batch, scored, min(scored, crowd))
    centres, halves = clusters + random.integers(-12, 13, clusters.shape), random.integers(-2, 8, clusters.shape) * 8
    some_boxes = np.concatenate([centres - halves, centres + halves], axis=2).astype(np.float32)
    some_boxes[random.random(some_boxes.shape, np.float32) < 0.002] = np.nan
    some_scores = random.integers(0, 65, (batch, scored, classes), np.uint8) / np.float32(64)
    is_its_clusters = np.arange(classes) == clusters.sum(axis=2, keepdims=True) // 100 % classes
    chance = np.where(is_its_clusters, np.float32(0.6), np.float32(min(0.3, 1 / classes)))
    some_scores *= random.random(some_scores.shape, np.float32) < chance
    some_scores[random.random(some_scores.shape, np.float32) < 0.002] = np.nan

    places = np.linspace(0, count - 1, scored).round().astype(int)
    boxes, scores = np.zeros((batch, count, 4), np.float32), _untouched_zeros(batch, count, classes)
    boxes[:, places], scores[:, places] = some_boxes, some_scores
    return {"boxes": boxes, "scores": scores}


def _untouched_zeros(*shape: int) -> np.ndarray:
    """float32 that takes memory only where it is written. NumPy's own would take it in pages of 2 MB."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, 4 * count + 1, access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, np.float32, count).reshape(shape)


def generate_candidates(
    like: dict[str, np.ndarray], batch: int, thresholds: np.ndarray, count: int
) -> dict[str, np.ndarray]:
    """Values for the candidate tensors `like`, by role: up to `count` in each image, scored high, most in one class.

    `thresholds` has each class's.
    """
    random, gated, total = np.random.default_rng(0), "mask" in like, len(like["boxes"])
    per_image = (like["mask"].size if gated else total) // batch
    count = min(count, per_image)
    rows = count if gated else per_image
    made = {
        role: np.zeros((batch, rows, like[role].size // total), like[role].dtype) for role in like.keys() - {"mask"}
    }
    for role in sorted(made):
        made[role][:, :count] = random.random(made[role][:, :count].shape)
    # Ordinary boxes in clusters: runtimes differ over empty ones, and over overlaps exactly at the threshold.
    centres = _cluster_centres(random, batch, count, count) + random.uniform(0, 30, (batch, count, 2))
    sizes, rotated = random.uniform(30, 70, (batch, count, 2)), made["boxes"].shape[2] == 5
    made["boxes"][:, :count, :4] = np.dstack(
        [centres, sizes] if rotated else [centres - sizes / 2, centres + sizes / 2]
    )
    allowed = np.flatnonzero(np.isfinite(thresholds))
    classes = allowed[random.integers(0, len(allowed), (batch, count, 1)) * (random.random((batch, count, 1)) < 0.2)]
    floors = thresholds[classes]
    scores = floors + made["scores"][:, :count] * (1 - floors)
    is_candidate = scores > floors
    if "classes" in made:
        made["classes"][:, :count] = classes
    else:
        is_candidate &= np.arange(scores.shape[2]) == classes
    made["scores"][:, :count] = np.where(is_candidate, scores, like["scores"].min(initial=0))
    tensors = {role: values.reshape(-1, *like[role].shape[1:]) for role, values in made.items()}
    if gated:
        tensors["mask"] = np.tile(np.arange(per_image) < count, (batch, 1)).astype(np.float32)
    return tensors


def _cluster_centres(random: np.random.Generator, batch: int, count: int, crowd: int) -> np.ndarray:
    """[batch,count,2]: points of a coarse grid, which has one for every three of `crowd` boxes."""
    return random.integers(0, int((crowd / 3) ** 0.5) + 1, (batch, count, 2)) * 100
