"""Line charts of percentages, side by side."""

from collections.abc import Sequence
from math import ceil, floor, log10
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

_SMOOTHING = 3  # Pillow's lines are jagged, so they are drawn this much larger and then shrunk
_WIDTH, _HEIGHT, _MARGIN, _TEXT = (length * _SMOOTHING for length in (560, 480, 64, 15))
_INK, _GRID = "#222222", "#e4e4e4"
_STEPS = 5  # between the grid's lines

BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#8a8a8a"


class Line(NamedTuple):
    name: str
    colour: str
    x: Sequence[float | None]  # a point with None in it is left out
    y: Sequence[float | None]


class Dot(NamedTuple):
    colour: str
    x: float | None
    y: float | None
    label: str = ""
    margin: float = 0  # of error in y, drawn as a bar
    is_circled: bool = False


class Panel(NamedTuple):
    """x runs from 0 to `x_end`."""

    x_title: str
    y_title: str
    x_end: float
    lines: Sequence[Line]
    dots: Sequence[Dot]
    y_range: tuple[float, float] = (0, 100)


def round_axis(low: float, high: float) -> tuple[float, float]:
    """Return the ends of an axis that holds `low` to `high`, and whose grid lines fall on round numbers."""
    power = 10 ** floor(log10(max(high - low, 1e-3) / _STEPS))
    ends = [(step, ceil(high / step) * step) for step in (power * factor for factor in (1, 2, 4, 5, 10, 20))]
    step, end = next((step, end) for step, end in ends if end - _STEPS * step <= low)
    start = max(0, end - _STEPS * step)
    return start, start + _STEPS * step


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
    low, high = panel.y_range

    def at(x: float, y: float) -> tuple[float, float]:
        return left + (right - left) * x / panel.x_end, bottom - (bottom - top) * (y - low) / (high - low)

    for step in range(_STEPS + 1):
        x, y = panel.x_end * step / _STEPS, low + (high - low) * step / _STEPS
        pen.line([at(x, low), at(x, high)], _GRID, _SMOOTHING)
        pen.line([at(0, y), at(panel.x_end, y)], _GRID, _SMOOTHING)
        pen.text((at(x, 0)[0], bottom + _TEXT), f"{x:g}", _INK, anchor="mm")
        pen.text((left - _TEXT / 2, at(0, y)[1]), f"{y:g}", _INK, anchor="rm")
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
        if dot.x is None or dot.y is None:
            continue
        across, down = at(dot.x, dot.y)
        ends = max(low, dot.y - dot.margin), min(high, dot.y + dot.margin)
        pen.line([at(dot.x, end) for end in ends], dot.colour, _SMOOTHING)
        pen.circle((across, down), 6 * _SMOOTHING, dot.colour, "white", _SMOOTHING)
        if dot.is_circled:
            pen.circle((across, down), 10 * _SMOOTHING, None, _INK, _SMOOTHING)
        pen.text((across - _TEXT / 2, down + _TEXT / 2), dot.label, dot.colour, anchor="rt")
