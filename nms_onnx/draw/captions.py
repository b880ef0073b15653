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


def draw_captions(picture: Image.Image, captions: Sequence[Caption], size: int) -> None:
    """Draw `captions`, given best first, in text `size` pixels high. Better ones get the better places."""
    taken = np.zeros((picture.height, picture.width), bool)
    margin, height = round(size * 0.3), round(size * 1.35)
    placed = []
    for name, score, corners, colour in captions:
        shown, font = _legible(name, size)
        text = f"{shown}  {score:.2f}"
        width = round(font.getlength(text)) + 2 * margin
        placed.append((*_claim(taken, corners, width, height), width, text, font, colour))
    pen = ImageDraw.Draw(picture)
    for left, top, width, text, font, colour in reversed(placed):
        pen.rectangle((left, top, left + width - 1, top + height - 1), colour)
        ink = "black" if np.dot(colour, LUMA) > 140 else "white"
        pen.text((left + margin, top + round(size * 1.02)), text, ink, font, anchor="ls")


def _claim(taken: np.ndarray, corners: np.ndarray, width: int, height: int) -> tuple[int, int]:
    """The (left, top) with the least overlap: just outside or inside the box's top corner, or else its bottom one."""
    by_height = np.rint(corners[np.lexsort(corners.T)]).astype(int).tolist()
    (top_x, top_y), (bottom_x, bottom_y) = by_height[0], min(by_height, key=lambda point: -point[1])
    choices = [(top_x, top_y - height), (top_x, top_y), (bottom_x, bottom_y), (bottom_x, bottom_y - height)]
    inside = [(max(min(x, taken.shape[1] - width), 0), max(min(y, taken.shape[0] - height), 0)) for x, y in choices]
    left, top = min(inside, key=lambda at: np.count_nonzero(taken[at[1] : at[1] + height, at[0] : at[0] + width]))
    taken[top : top + height, left : left + width] = True
    return left, top


@lru_cache(maxsize=1024)
def _legible(name: str, size: int) -> tuple[str, Font]:
    """`name` on one short line, and a font that has all its letters. Failing that, the letters are spelled out."""
    name = " ".join(name.split())
    if name.isprintable():
        for file in (None, *_SYSTEM_FONTS):
            with suppress(OSError):
                if _has_letters(_font(file, size), _shortened(name)):
                    return _shortened(name), _font(file, size)
    return _shortened(name.encode("unicode_escape").decode()), _font(None, size)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


@lru_cache(maxsize=16)
def _font(file: str | None, size: int) -> Font:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def _has_letters(font: Font, text: str) -> bool:
    placeholder = bytes(font.getmask("\uffff"))  # no font has this one
    return all(letter.isascii() or bytes(font.getmask(letter)) != placeholder for letter in text)
