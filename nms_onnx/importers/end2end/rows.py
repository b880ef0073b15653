"""Reading a model's own final detections: which column of which output is the score, the class and the box."""

from dataclasses import dataclass
from math import prod

import numpy as np

from nms_onnx.importers.end2end.boxes import in_pixels
from nms_onnx.importers.end2end.tail import Unreadable
from nms_onnx.ir.running import Feeds
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.head import Head

# Scores to plant in an experiment: far enough apart to be told after rounding to float16 or to 8 bits.
MARKS = np.arange(250, 226, -2, dtype=np.float32) / 256
MARK_TOLERANCE = 1 / 400


@dataclass(frozen=True)
class Column:
    """Column `index` of an output that has `width` values for each detection."""

    output: str
    index: int
    width: int

    def read(self, outputs: Feeds) -> np.ndarray:
        return outputs[self.output].reshape(-1, self.width)[:, self.index].astype(np.float32)


@dataclass(frozen=True)
class RowLayout:
    score: Column
    label: Column | None
    box: tuple[Column, ...]

    def read(self, outputs: Feeds) -> Detections:
        """The rows without their padding, with boxes in the model's own form."""
        scores = self.score.read(outputs)
        classes = self.label.read(outputs) if self.label else np.zeros(len(scores))
        boxes = np.stack([column.read(outputs) for column in self.box], axis=1)
        if not len(scores) == len(classes) == len(boxes):
            raise Unreadable("its outputs hold different numbers of rows")
        return Detections(boxes, scores, classes)[scores > 1e-9]

    def read_pixels(self, outputs: Feeds, head: Head, size: tuple[int, int]) -> Detections:
        """The same with corners in pixels, for an input of `size`. A rotated box has its first four values."""
        rows = self.read(outputs)
        if head.task.rotated or not len(rows):
            return rows
        return Detections(in_pixels(rows.boxes, head.boxes, size), rows.scores, rows.classes)


def columns_beside(score: Column, outputs: Feeds) -> list[Column]:
    """The other columns of every output that has a row for each score."""
    count, found = len(score.read(outputs)), []
    for name, values in outputs.items():
        if count in np.cumprod(values.shape):
            found += [Column(name, index, values.size // count) for index in range(values.size // count)]
    return [column for column in found if column != score]


def find_marked_scores(outputs: Feeds) -> list[Column]:
    """The columns that hold some of MARKS and, apart from those, only padding."""
    found = []
    for column in _all_columns(outputs):
        values = column.read(outputs)
        marked = np.abs(values[:, None] - MARKS).min(axis=1) < MARK_TOLERANCE
        if marked.any() and (marked | (values < 1e-6)).all():
            found.append(column)
    whole = {column.output for column in found if column.width == 1}
    return [column for column in found if column.width == 1 or column.output not in whole]


def likely_scores(outputs: Feeds) -> list[Column]:
    """Where no score can be planted: the columns of probabilities that fall from row to row."""
    found = []
    for column in _all_columns(outputs):
        values = column.read(outputs)
        values = values[values > 0]
        if len(np.unique(values)) > 1 and values.max() <= 1 and (np.diff(values) <= 0).all():
            found.append(column)
    return sorted(found, key=lambda column: column.width)[:1]


def class_column(score: Column, outputs: Feeds) -> Column | None:
    """Of the columns of whole numbers, the one that varies and lies nearest to the score."""
    real = score.read(outputs) > 1e-6

    def unlikeness(column: Column) -> tuple[bool, bool, float]:
        values = column.read(outputs)[real]
        beside = column.width == 1 or (column.output == score.output and abs(column.index - score.index) == 1)
        if np.ptp(values) == 0:  # a lone class may be numbered 1, while the first image is always 0
            return not beside, True, -values.max()
        return not beside, False, values.max()  # a box's index runs higher

    others = [each for each in columns_beside(score, outputs) if each.width == 1 or each.output == score.output]
    whole = [column for column in others if _are_whole(column.read(outputs)[real])]
    return min(whole, key=unlikeness, default=None)


def _are_whole(values: np.ndarray) -> bool:
    return bool((np.isfinite(values) & (values == np.rint(values))).all())


def four_in_a_row(columns: list[Column]) -> tuple[Column, ...]:
    """The first four columns that lie side by side, in an output of their own if there is one."""
    for first in sorted(columns, key=lambda column: column.width != 4):
        run = tuple(Column(first.output, first.index + step, first.width) for step in range(4))
        if set(run) <= set(columns):
            return run
    raise Unreadable("no four columns of its outputs hold boxes")


def _all_columns(outputs: Feeds) -> list[Column]:
    found = []
    for name, values in outputs.items():
        if values.dtype.kind == "f" and values.size and len([size for size in values.shape if size > 1]) <= 3:
            widths = {1, values.shape[-1]} if values.ndim > 1 and prod(values.shape) < 2**22 else {1}
            found += [Column(name, index, width) for width in sorted(widths) for index in range(width)]
    return found
