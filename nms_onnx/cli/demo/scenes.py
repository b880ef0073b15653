"""Seeded scenes of overlapping paper shapes, with their true boxes. Colour says nothing about class."""

import colorsys
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from nms_onnx.reference import iou

NAMES = ("circle", "square", "triangle", "star", "heart", "cross")
SIDE = 320  # of the detector's input

_RADII = (17, 58)
_PIXELS_PER_SHAPE = 9000
_MOST_OVERLAP = 0.25  # IoU of two true boxes: well below NMS's default threshold, so both can be kept
_SUPERSAMPLING = 3


@dataclass(frozen=True)
class Scene:
    """An RGB image, and each shape's box [N,4] as corners in its pixels and class [N], back to front."""

    image: Image.Image
    boxes: np.ndarray
    classes: np.ndarray


def make_scene(seed: int, side: int = SIDE, zoom: int = 1) -> Scene:
    """The square scene numbered `seed`. A larger `side` holds more shapes; `zoom` draws the same ones larger."""
    random = np.random.default_rng(seed)
    classes, outlines = _arrange(random, side)
    image = _backdrop(random, side * zoom)
    for outline in outlines:
        _paint(image, outline * zoom, _colour(random, lightness=(0.45, 0.68), saturation=(0.55, 0.9)), zoom)
    return Scene(image, np.array([_box(outline) for outline in outlines], np.float32) * zoom, np.array(classes))


def _arrange(random: np.random.Generator, side: int) -> tuple[list[int], list[np.ndarray]]:
    """Classes and outlines of shapes that may overlap, but never hide each other's centres."""
    wanted = max(1, round(side**2 / _PIXELS_PER_SHAPE * random.uniform(0.7, 1.3)))
    classes: list[int] = []
    outlines: list[np.ndarray] = []
    boxes = np.empty((0, 4))
    for _ in range(20 * wanted):
        kind, radius = int(random.integers(len(NAMES))), random.uniform(*_RADII)
        turn = np.exp(1j * random.uniform(-0.6, 0.6))
        points = _outline(NAMES[kind]) * radius * turn + complex(*random.uniform(0, side, 2))
        outline = np.stack([points.real, points.imag], axis=1)
        box = _box(outline)
        if box.min() >= 2 and box.max() <= side - 2 and _has_room(box, boxes):
            classes.append(kind)
            outlines.append(outline)
            boxes = np.vstack([boxes, box])
            if len(classes) == wanted:
                break
    return classes, outlines


def _has_room(box: np.ndarray, others: np.ndarray) -> bool:
    apart = np.abs((others[:, :2] + others[:, 2:]) - (box[:2] + box[2:])) / 2
    reach = np.maximum(others[:, 2:] - others[:, :2], box[2:] - box[:2]) / 2
    return bool((apart > 1.05 * reach).any(axis=1).all() and (iou(box, others) <= _MOST_OVERLAP).all())


def _outline(name: str) -> np.ndarray:
    """An upright shape of radius about 1, as complex points with y pointing down."""
    if name == "heart":
        t = np.linspace(0, 2 * np.pi, 72)
        height = 13 * np.cos(t) - 5 * np.cos(2 * t) - 2 * np.cos(3 * t) - np.cos(4 * t)
        return (16 * np.sin(t) ** 3 - 1j * (height + 2)) / 18
    if name == "cross":
        return np.outer([1, 1j, -1, -1j], [0.9 - 0.3j, 0.9 + 0.3j, 0.3 + 0.3j]).ravel()
    if name == "square":
        return 0.72 * np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
    radii = np.array({"circle": [0.85] * 72, "triangle": [1.1] * 3, "star": [1.05, 0.48] * 5}[name])
    return -1j * radii * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))


def _box(outline: np.ndarray) -> np.ndarray:
    return np.concatenate([outline.min(axis=0), outline.max(axis=0)])


def _colour(
    random: np.random.Generator, lightness: tuple[float, float], saturation: tuple[float, float]
) -> tuple[int, ...]:
    channels = colorsys.hls_to_rgb(random.random(), random.uniform(*lightness), random.uniform(*saturation))
    return tuple(round(255 * channel) for channel in channels)


def _backdrop(random: np.random.Generator, side: int) -> Image.Image:
    corners = np.array([_colour(random, lightness=(0.88, 0.96), saturation=(0.3, 0.7)) for _ in range(4)], np.uint8)
    return Image.fromarray(corners.reshape(2, 2, 3)).resize((side, side), Image.Resampling.BICUBIC)


def _paint(image: Image.Image, outline: np.ndarray, colour: tuple[int, ...], zoom: int) -> None:
    """Lay a shape on `image`, over a soft shadow that parts it from a neighbour of the same colour."""
    margin = 6 * zoom
    left, top = (int(value) - margin for value in outline.min(axis=0))
    width, height = (int(value) + 2 * margin for value in np.ptp(outline, axis=0))
    mask = Image.new("L", (width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    ImageDraw.Draw(mask).polygon(((outline - (left, top)) * _SUPERSAMPLING).ravel().tolist(), fill=255)
    mask = mask.reduce(_SUPERSAMPLING)
    shadow = mask.filter(ImageFilter.GaussianBlur(1.6 * zoom)).point([value * 2 // 5 for value in range(256)])
    image.paste((30, 30, 60), (left, top + zoom), shadow)
    image.paste(colour, (left, top), mask)
