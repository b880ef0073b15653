"""Overlap between boxes, for selection without the NonMaxSuppression operator. Pairs broadcast."""

from dataclasses import dataclass

from nms_onnx.ir.builder import FLOAT, Tensor

# A power of two changes no float32 ratio, and keeps float16 areas finite for sides up to 5,700 pixels.
_SHRINK = 1 / 32
_MAGNIFY = 2.0**15  # the largest power of two in float16


@dataclass(frozen=True)
class Overlap:
    name: str  # as --overlap has it
    rotated: bool
    arithmetic_only: bool  # see `Target`

    def describe(self, boxes: Tensor) -> list[Tensor]:
        """Parts [B,n] of `boxes` [B,n,4 or 5], which `compare` takes for each side of a pair."""
        if self.rotated:
            return _gaussian(boxes)
        x1, y1, x2, y2 = _columns(boxes * _SHRINK, 4)
        left, top, right, bottom = self._min(x1, x2), self._min(y1, y2), x1.apply("Max", x2), y1.apply("Max", y2)
        area = (right - left) * (bottom - top)
        if self.arithmetic_only:  # nothing intersects a box with no area, so 0 / 1 will do for 0 / 0
            area = area + (1.0 - _is_positive(area, 4))
        return [left, top, right, bottom, area]

    def compare(self, a: list[Tensor], b: list[Tensor]) -> Tensor:
        """In the operator's own order of arithmetic. DIoU can be negative, and boxes with no area can give NaN."""
        if self.rotated:
            return _probiou(a, b)
        width, height = ((self._min(a[i + 2], b[i + 2]) - a[i].apply("Max", b[i])).apply("Relu") for i in (0, 1))
        intersection = width * height
        if self.name == "ios":
            return intersection / self._min(a[4], b[4])
        iou = intersection / ((a[4] + b[4]) - intersection)
        return iou - self._distance(a, b) if self.name == "diou" else iou

    def clean(self, overlaps: Tensor) -> Tensor:
        """With 0 for NaN and for negative values."""
        return overlaps.g.where(overlaps > 0.0, overlaps, 0.0)

    def exceeds(self, overlaps: Tensor, threshold: Tensor) -> Tensor:
        """1.0 where `overlaps` are above `threshold`, else 0.0."""
        if self.arithmetic_only and not self.rotated:
            return _is_positive(overlaps - threshold, 3)
        return (overlaps > threshold).cast(FLOAT)

    def _distance(self, a: list[Tensor], b: list[Tensor]) -> Tensor:
        """(The distance between the centres / the diagonal of the box around both) squared."""
        apart = _squares(*((a[i] + a[i + 2]) * 0.5 - (b[i] + b[i + 2]) * 0.5 for i in (0, 1)))
        around = _squares(*(a[i + 2].apply("Max", b[i + 2]) - self._min(a[i], b[i]) for i in (0, 1)))
        if self.arithmetic_only:  # two boxes that are one point
            around = around + (1.0 - _is_positive(around, 4))
        return apart / around

    def _min(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * -1.0).apply("Max", b * -1.0) * -1.0 if self.arithmetic_only else a.apply("Min", b)


def _is_positive(values: Tensor, steps: int) -> Tensor:
    """1.0 or 0.0 without a comparison, for any value that is not between 0 and 2 ** (-15 x steps)."""
    for _ in range(steps):
        values = values.apply("Clip", 0.0, 1.0) * _MAGNIFY
    return values.apply("Clip", 0.0, 1.0)


def _columns(boxes: Tensor, count: int) -> list[Tensor]:
    return [boxes.slice(column, column + 1, 2).squeeze(2) for column in range(count)]


def _squares(*terms: Tensor) -> Tensor:
    return sum((term * term for term in terms[1:]), terms[0] * terms[0])


def _gaussian(boxes: Tensor) -> list[Tensor]:
    x, y, width, height, angle = _columns(boxes, 5)
    width, height = width.apply("Abs") * _SHRINK, height.apply("Abs") * _SHRINK
    return [x * _SHRINK, y * _SHRINK, width, height, angle.apply("Cos"), angle.apply("Sin")]


def _probiou(a: list[Tensor], b: list[Tensor]) -> Tensor:
    """1 minus the Hellinger distance, as sums of squared ratios: nothing cancels, and nothing overflows float16."""
    unit = a[2].apply("Max", a[3]).apply("Max", b[2].apply("Max", b[3]))
    dx, dy = (((a[i] - b[i]) / unit).apply("Clip", -8.0, 8.0) for i in (0, 1))
    w1, h1, w2, h2 = a[2] / unit, a[3] / unit, b[2] / unit, b[3] / unit
    cos, sin = a[4] * b[4] + a[5] * b[5], a[5] * b[4] - a[4] * b[5]  # of the angle between them

    # 144 times the determinant of the covariances' sum
    spread = _squares(w1 * h1, w2 * h2, w1 * h2 * cos, h1 * w2 * cos, w1 * w2 * sin, h1 * h2 * sin)
    apart = _squares(
        *(h * (dx * box[4] + dy * box[5]) for h, box in ((h1, a), (h2, b))),
        *(w * (dy * box[4] - dx * box[5]) for w, box in ((w1, a), (w2, b))),
    )
    alike = ((w1 * h1) * (w2 * h2) * 4.0 / spread).apply("Sqrt") * (apart / spread * -3.0).apply("Exp")
    return 1.0 - (1.0 - alike).apply("Abs").apply("Sqrt")
