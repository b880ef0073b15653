"""Line charts of percentages, side by side."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

_SMOOTHING = 3  # Pillow's lines are jagged, so they are drawn this much larger and then shrunk
_WIDTH, _HEIGHT, _MARGIN, _TEXT = (length * _SMOOTHING for length in (560, 480, 64, 15))
_INK, _GRID = "#222222", "#e4e4e4"


class Line(NamedTuple):
    name: str
    colour: str
    x: Sequence[float | None]  # a point with None in it is left out
    y: Sequence[float | None]


class Dot(NamedTuple):
    colour: str
    x: float | None
    y: float | None


class Panel(NamedTuple):
    """x runs from 0 to `x_end`, and y from 0 to 100."""

    x_title: str
    y_title: str
    x_end: float
    lines: Sequence[Line]
    dots: Sequence[Dot]


def draw_panels(panels: Sequence[Panel], title: str) -> Image.Image:
    picture = Image.new("RGB", (_WIDTH * len(panels), _HEIGHT), "white")
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.load_default(_TEXT)
    pen.text((picture.width / 2, _TEXT), title, _INK, anchor="mm")
    for number, panel in enumerate(panels):
        _draw_panel(pen, panel, number * _WIDTH + _MARGIN)
    return picture.reduce(_SMOOTHING)


def _draw_panel(pen: ImageDraw.ImageDraw, panel: Panel, left: int) -> None:
    right, top, bottom = left + _WIDTH - 1.4 * _MARGIN, 1.1 * _MARGIN, _HEIGHT - 0.9 * _MARGIN

    def at(x: float, y: float) -> tuple[float, float]:
        return left + (right - left) * x / panel.x_end, bottom - (bottom - top) * y / 100

    for step in range(6):
        x, y = panel.x_end * step / 5, 20 * step
        pen.line([at(x, 0), at(x, 100)], _GRID, _SMOOTHING)
        pen.line([at(0, y), at(panel.x_end, y)], _GRID, _SMOOTHING)
        pen.text((at(x, 0)[0], bottom + _TEXT), f"{x:g}", _INK, anchor="mm")
        pen.text((left - _TEXT / 2, at(0, y)[1]), f"{y}", _INK, anchor="rm")
    pen.text(((left + right) / 2, bottom + 2.5 * _TEXT), panel.x_title, _INK, anchor="mm")
    pen.text((left - 2 * _TEXT, top - 1.4 * _TEXT), panel.y_title, _INK, anchor="lm")
    key = right
    for line in panel.lines:
        points = [at(x, y) for x, y in zip(line.x, line.y, strict=True) if x is not None and y is not None]
        if len(points) > 1:
            pen.line(points, line.colour, 2 * _SMOOTHING, joint="curve")
    for line in reversed(panel.lines):
        pen.text((key, top - 1.4 * _TEXT), line.name, line.colour, anchor="rm")
        key -= pen.textlength(line.name) + _TEXT
    for dot in panel.dots:
        if dot.x is not None and dot.y is not None:
            pen.circle(at(dot.x, dot.y), 6 * _SMOOTHING, dot.colour, "white", _SMOOTHING)
