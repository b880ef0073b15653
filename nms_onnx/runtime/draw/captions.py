"""The name and score beside each drawn box: readable in any script, and out of each other's way."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nms_onnx.spec.head import LUMA

Colour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Caption = tuple[str, float, np.ndarray, Colour]  # name, score, the box's corners [4,2], colour

# Pillow's own font has little beyond ASCII. These come with Linux, macOS or Windows.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc")
_LONGEST_NAME = 32
_MOST_OF_A_BOX, _MOST_OF_THE_PICTURE = 0.25, 0.08  # that captions may cover
_MOST_KEYS, _MOST_TRIED = 20, 500


def draw_captions(picture: Image.Image, captions: Sequence[Caption], size: int) -> None:
    """Draw `captions`, given best first, in text `size` pixels high.

    Better ones get the better places. One that would hide a caption, or much of a box, is left out, so a crowd shows
    few. The best of each name is drawn wherever it does least harm, as a key to the colours.
    """
    margin, height = round(size * 0.3), round(size * 1.35)
    room = _Room(picture.size, np.array([corners for _, _, corners, _ in captions]).reshape(-1, 4, 2))
    placed, named = [], set[str]()
    for rank, (name, score, corners, colour) in enumerate(captions):
        is_key = name not in named and len(named) < _MOST_KEYS
        if not is_key and (rank >= _MOST_TRIED or room.is_full):
            continue
        shown, font = _legible(name, size)
        text = f"{shown}  {score:.2f}"
        width = _text_width(name, size) + 2 * margin
        if place := room.claim(_places(corners, width, height, picture.size), always=is_key):
            placed.append((place, text, font, colour))
            named.add(name)
    pen = ImageDraw.Draw(picture)
    for (left, top, right, bottom), text, font, colour in reversed(placed):
        pen.rectangle((left, top, right - 1, bottom - 1), colour)
        ink = "black" if np.dot(colour, LUMA) > 140 else "white"
        pen.text((left + margin, top + round(size * 1.02)), text, ink, font, anchor="ls")


class _Room:
    """What captions have covered so far: of the picture, and of each box."""

    def __init__(self, size: tuple[int, int], corners: np.ndarray) -> None:
        self._boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        self._spare = _MOST_OF_A_BOX * np.prod(self._boxes[:, 2:] - self._boxes[:, :2], axis=1)
        self._free = _MOST_OF_THE_PICTURE * size[0] * size[1]
        self._captions = np.empty((0, 4), int)

    @property
    def is_full(self) -> bool:
        return self._free <= 0

    def claim(self, places: np.ndarray, always: bool) -> list[int] | None:
        """The first of `places` [P,4] that does no harm. Failing that, and if `always`, the one that does least."""
        covered = _shared_areas(places, self._boxes)
        hidden_boxes = np.count_nonzero(covered > np.maximum(self._spare, 0), axis=1)
        hidden_text = _shared_areas(places, self._captions).sum(axis=1)
        best = np.lexsort((hidden_boxes, hidden_text))[0]
        if not always and (hidden_boxes[best] or hidden_text[best]):
            return None
        self._spare -= covered[best]
        self._free -= np.prod(places[best, 2:] - places[best, :2])
        self._captions = np.vstack([self._captions, places[best]])
        return places[best].tolist()


def _places(corners: np.ndarray, width: int, height: int, size: tuple[int, int]) -> np.ndarray:
    """[4,4] corners within the picture: just outside or inside the box's top corner, or else its bottom one."""
    by_height = np.rint(corners[np.lexsort(corners.T)]).astype(int).tolist()
    (top_x, top_y), (bottom_x, bottom_y) = by_height[0], min(by_height, key=lambda point: -point[1])
    starts = np.array([(top_x, top_y - height), (top_x, top_y), (bottom_x, bottom_y), (bottom_x, bottom_y - height)])
    starts = np.maximum(np.minimum(starts, (size[0] - width, size[1] - height)), 0)
    return np.hstack([starts, starts + np.array([width, height])])


def _shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[A,B] for corners [A,4] and [B,4]."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return np.maximum(sides, 0).prod(axis=2)


@lru_cache(maxsize=1024)
def _text_width(name: str, size: int) -> int:
    shown, font = _legible(name, size)
    return round(font.getlength(f"{shown}  0.00"))


@lru_cache(maxsize=1024)
def _legible(name: str, size: int) -> tuple[str, Font]:
    """`name` on one short line, and a font that has all its letters. Failing that, the letters are spelled out."""
    name = " ".join(name.split())
    if name.isprintable():
        for file in (None, *_SYSTEM_FONTS):
            with suppress(OSError):
                if _has_letters(_font(file, size), _shorten(name)):
                    return _shorten(name), _font(file, size)
    return _shorten(name.encode("unicode_escape").decode()), _font(None, size)


def _shorten(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


@lru_cache(maxsize=16)
def _font(file: str | None, size: int) -> Font:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def _has_letters(font: Font, text: str) -> bool:
    placeholder = bytes(font.getmask("\uffff"))  # no font has this one
    return all(letter.isascii() or bytes(font.getmask(letter)) != placeholder for letter in text)
