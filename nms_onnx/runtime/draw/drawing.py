"""Drawing detections on a photo, with strokes and text in proportion to its size."""

import colorsys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError
from nms_onnx.runtime.draw.captions import Colour, draw_captions
from nms_onnx.runtime.media.listing import DRAWN_MARK

# The limbs between COCO's 17 body keypoints: face, arms, trunk, legs.
_BODY_POINTS = 17
_LIMBS = np.array(
    [
        *[(3, 1), (1, 0), (0, 2), (2, 4)],
        *[(9, 7), (7, 5), (5, 6), (6, 8), (8, 10)],
        *[(5, 11), (11, 12), (12, 6)],
        *[(11, 13), (13, 15), (12, 14), (14, 16)],
    ]
)
_MASK_OPACITY, _RIM_OPACITY = 110, 170
_CROWD = 50
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)


class Marks(NamedTuple):
    """What to draw, in the photo's pixels. The best comes last, and lies on top."""

    corners: np.ndarray  # [N,4,2]
    rotated: bool
    classes: list[int]
    names: list[str]
    scores: list[float]
    keypoints: np.ndarray | None
    masks: Iterable[tuple[int, int, np.ndarray]] | None  # left, top and bool pixels
    region: np.ndarray | None  # [P,2]


def draw(marks: Marks, photo: np.ndarray, labels: bool, zoom: int) -> Image.Image:
    picture = _canvas(photo, zoom)
    unit = max((picture.width * picture.height) ** 0.5, max(picture.size) / 3) / 560  # 1 at about 640x480
    if len(marks.corners) >= _CROWD:  # a crowd of small things gets marks to match
        unit = min(unit, zoom * float(np.median(np.ptp(marks.corners, axis=1).max(axis=1))) / 50)
    width = max(round(unit * (2.2 if labels else 1.4)), 1)
    colours = [class_colour(number) for number in marks.classes]
    reach = 4 * max(picture.size)  # Pillow's coordinates overflow far outside the picture
    corners = (marks.corners * zoom).clip(-reach, reach)
    if marks.region is not None:
        path = (np.vstack([marks.region, marks.region[:1]]) * zoom).clip(0, np.subtract(picture.size, 1))
        for stroke, ink in ((width + 2, _BLACK), (width, _WHITE)):  # which shows on any background
            ImageDraw.Draw(picture).line(path.ravel().tolist(), ink, stroke)
    for index, crop in enumerate(marks.masks or (), 1):  # a colour each, so that neighbours of one class stay apart
        _tint(picture, crop, zoom, max(width // 2, 1), class_colour(len(corners) - index))
    for outline, colour in zip(corners, colours, strict=True):
        if marks.rotated:
            _stroke(picture, np.stack([outline, np.roll(outline, 1, axis=0)], axis=1), width, colour)
        else:
            bounds = np.rint([outline.min(axis=0), outline.max(axis=0) - 1])
            ImageDraw.Draw(picture).rectangle(np.sort(bounds, axis=0).ravel().tolist(), outline=colour, width=width)
    if marks.keypoints is not None:
        for points, outline, colour in zip(marks.keypoints, corners, colours, strict=True):
            extent = float(np.ptp(outline, axis=0).max())
            _pose(picture, points, zoom, min(max(extent / 30, width), max(2.5 * width, 4)), colour)
    if labels:
        captions = zip(marks.names, marks.scores, corners, colours, strict=True)
        draw_captions(picture, list(captions)[::-1], max(round(13 * unit), 11))
    picture.info["comment"] = DRAWN_MARK  # Pillow saves this in a JPEG
    return picture


def class_colour(number: int) -> Colour:
    """A vivid colour. Steps of the golden ratio keep the hues of nearby classes far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + number * 0.618034) % 1, 0.85, 1.0 if number % 2 == 0 else 0.92)
    return round(255 * red), round(255 * green), round(255 * blue)


def _canvas(photo: np.ndarray, zoom: int) -> Image.Image:
    if not isinstance(zoom, int | np.integer) or zoom < 1:
        raise InputError(f"zoom cannot be {zoom!r}: expected a whole number from 1.")
    picture = Image.fromarray(photo)
    limits.enforce("the picture's pixel count", picture.width * picture.height * zoom**2, limits.MAX_PHOTO_PIXELS)
    return picture if zoom == 1 else picture.resize((picture.width * zoom, picture.height * zoom))


def _tint(picture: Image.Image, crop: tuple[int, int, np.ndarray], zoom: int, rim: int, colour: Colour) -> None:
    """Colour a mask, and give it a light rim."""
    left, top, pixels = crop
    if pixels.size:
        soft = Image.fromarray(pixels * np.uint8(255))
        mask = np.asarray(soft.resize((soft.width * zoom, soft.height * zoom), Image.Resampling.BILINEAR)) > 127
        padded, near, far = np.pad(mask, rim), slice(-2 * rim), slice(2 * rim, None)
        inner = padded[near, near] & padded[near, far] & padded[far, near] & padded[far, far]
        for part, ink, opacity in ((mask, colour, _MASK_OPACITY), (mask & ~inner, _WHITE, _RIM_OPACITY)):
            picture.paste(ink, (left * zoom, top * zoom), Image.fromarray(part * np.uint8(opacity)))


def _pose(picture: Image.Image, points: np.ndarray, zoom: int, dot: float, colour: Colour) -> None:
    places = points[:, :2] * zoom
    seen = ((places >= 0) & (places <= picture.size)).all(axis=1) & (points[:, 2:] > 0.5).all(axis=1)
    if len(points) == _BODY_POINTS:
        _stroke(picture, places[_LIMBS[seen[_LIMBS].all(axis=1)]], dot / 2, colour)
    dots = np.stack([places[seen]] * 2, axis=1)
    _stroke(picture, dots, dot * 1.5, colour)
    _stroke(picture, dots, dot * 0.9, _WHITE)


def _stroke(picture: Image.Image, segments: np.ndarray, width: float, colour: Sequence[int]) -> None:
    """Draw `segments` [S,2,2] with round ends. Pillow does not antialias, so draw them larger and scale down."""
    if not len(segments):
        return
    start = np.floor(segments.min(axis=(0, 1)) - width).clip(0, picture.size).astype(int)
    size = np.ceil(segments.max(axis=(0, 1)) + width).clip(0, picture.size).astype(int) - start
    if size.all():
        factor = 3 if max(picture.size) < 2000 else 1
        cover = Image.new("L", tuple((size * factor).tolist()))
        pen = ImageDraw.Draw(cover)
        for ends in ((segments - start) * factor).tolist():
            pen.line([tuple(end) for end in ends], 255, round(width * factor))
            for end in ends:
                pen.circle(end, max(width * factor / 2 - 0.5, 0.5), 255)
        picture.paste(tuple(colour), tuple(start.tolist()), cover.reduce(factor))
