"""Overlap between boxes, for suppression without the NonMaxSuppression operator. Pairs broadcast."""

from collections.abc import Callable
from typing import NamedTuple

from nms_onnx.ir.builder import Tensor

# A power of two changes no float32 ratio, and keeps float16 areas finite for sides up to 5,700 pixels.
_SHRINK = 1 / 32


class Overlap(NamedTuple):
    """`describe` turns boxes [...,4 or 5] into parts [...] that `compare` takes for each side of a pair."""

    describe: Callable[[Tensor, int], list[Tensor]]
    compare: Callable[[list[Tensor], list[Tensor]], Tensor]


def _columns(boxes: Tensor, count: int, axis: int) -> list[Tensor]:
    return [boxes.slice(column, column + 1, axis).squeeze(axis) for column in range(count)]


def _corners(boxes: Tensor, axis: int) -> list[Tensor]:
    x1, y1, x2, y2 = _columns(boxes * _SHRINK, 4, axis)
    left, top, right, bottom = x1.apply("Min", x2), y1.apply("Min", y2), x1.apply("Max", x2), y1.apply("Max", y2)
    return [left, top, right, bottom, (right - left) * (bottom - top)]


def _iou(a: list[Tensor], b: list[Tensor]) -> Tensor:
    """In the operator's own order of arithmetic. Two boxes with no area give NaN, which exceeds nothing."""
    width, height = ((a[i + 2].apply("Min", b[i + 2]) - a[i].apply("Max", b[i])).apply("Relu") for i in (0, 1))
    return width * height / ((a[4] + b[4]) - width * height)


def _gaussian(boxes: Tensor, axis: int) -> list[Tensor]:
    x, y, width, height, angle = _columns(boxes, 5, axis)
    width, height = width.apply("Abs") * _SHRINK, height.apply("Abs") * _SHRINK
    return [x * _SHRINK, y * _SHRINK, width, height, angle.apply("Cos"), angle.apply("Sin")]


def _probiou(a: list[Tensor], b: list[Tensor]) -> Tensor:
    """1 minus the Hellinger distance, as sums of squared ratios: nothing cancels, and nothing overflows float16."""
    unit = a[2].apply("Max", a[3]).apply("Max", b[2].apply("Max", b[3]))
    dx, dy = (((a[i] - b[i]) / unit).apply("Clip", -8.0, 8.0) for i in (0, 1))
    w1, h1, w2, h2 = a[2] / unit, a[3] / unit, b[2] / unit, b[3] / unit
    cos, sin = a[4] * b[4] + a[5] * b[5], a[5] * b[4] - a[4] * b[5]  # of the angle between them

    def squares(*terms: Tensor) -> Tensor:
        return sum((term * term for term in terms[1:]), terms[0] * terms[0])

    # 144 times the determinant of the covariances' sum
    spread = squares(w1 * h1, w2 * h2, w1 * h2 * cos, h1 * w2 * cos, w1 * w2 * sin, h1 * h2 * sin)
    apart = squares(
        *(h * (dx * box[4] + dy * box[5]) for h, box in ((h1, a), (h2, b))),
        *(w * (dy * box[4] - dx * box[5]) for w, box in ((w1, a), (w2, b))),
    )
    alike = ((w1 * h1) * (w2 * h2) * 4.0 / spread).apply("Sqrt") * (apart / spread * -3.0).apply("Exp")
    return 1.0 - (1.0 - alike).apply("Abs").apply("Sqrt")


IOU = Overlap(_corners, _iou)
PROBIOU = Overlap(_gaussian, _probiou)
