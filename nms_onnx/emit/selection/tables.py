"""What every selector is given, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

from nms_onnx.emit.filter import Candidates, Thresholds, with_blank_row
from nms_onnx.emit.groups import group_numbers
from nms_onnx.emit.overlap import Overlap
from nms_onnx.ir.builder import INT32, INT64, Builder, Dim, Tensor, is_one
from nms_onnx.spec.methods import METHODS, Method
from nms_onnx.spec.settings import Settings


class Sizes(NamedTuple):
    """What is selected from."""

    batch: Dim
    boxes: Dim  # in each image; -1 where only the tensors tell
    classes: Dim
    rotated: bool = False
    keypoints: tuple[int, int] | None = None  # how many, and the values of each, where the extras are keypoints


class Selection(NamedTuple):
    """Final detections. The first four are [B,K], best first and zero padded, but for `count`, which is [B,1].

    Rows count from 1, as `with_blank_row` numbers them. `boxes` and `extras` are tables, not yet gathered, so that
    padding stays zero when they are mapped to the frame.
    """

    rows: Tensor  # of the candidates
    scores: Tensor
    classes: Tensor  # int32
    found: Tensor  # int32
    boxes: Tensor
    extras: Tensor | None
    blended_rows: Tensor | None = None  # where `boxes`, and any keypoints, are new tables: the rows of those
    inexact: Tensor | None = None  # int32 [B,1]
    class_scores: Tensor | None = None  # a table like `extras`

    @property
    def box_rows(self) -> Tensor:
        """The rows of `boxes`, and of `extras` if they are keypoints."""
        return self.rows if self.blended_rows is None else self.blended_rows


class Picks(NamedTuple):
    """Some of each image's candidates, [B,n] each, best first. Past the last they are 0."""

    rows: Tensor
    scores: Tensor
    classes: Tensor

    def at(self, places: Tensor, scores: Tensor) -> "Picks":
        """Those at `places`, with new `scores`. Where a score is 0 its place does not matter."""
        real = (scores > 0.0).cast(INT64)
        return Picks(self.rows.take_along(places, 1) * real, scores, self.classes.take_along(places, 1) * real)


@dataclass(frozen=True)
class Problem:
    candidates: Candidates
    thresholds: Thresholds
    settings: Settings
    sizes: Sizes

    @property
    def g(self) -> Builder:
        return self.candidates.boxes.g

    @property
    def method(self) -> Method:
        return METHODS[self.settings.method]

    @property
    def overlap(self) -> Overlap:
        return Overlap(self.settings.overlap, self.sizes.rotated, self.settings.device.arithmetic_only)

    @property
    def labels(self) -> Dim:
        """How many scores a row has."""
        return self.sizes.classes if self.candidates.classes is None else 1

    @property
    def by_class(self) -> bool:
        """Whether boxes of different classes have to be kept apart."""
        return not self.settings.agnostic and not is_one(self.sizes.classes)

    def groups_of(self, classes: Tensor, kind: int = INT64) -> Tensor:
        """Numbers that are equal for `classes` that suppress each other."""
        return group_numbers(classes, self.settings.groups, self.sizes.classes, kind)

    def boxes_of(self, picks: Picks) -> Tensor:
        return with_blank_row(self.candidates.boxes).take(picks.rows)

    def to_selection(self, picks: Picks) -> Selection:
        found = (picks.scores > 0.0).cast(INT32).sum(1)
        boxes, _, _, extras, class_scores = self.candidates
        classes = picks.classes.cast(INT32)
        return Selection(picks.rows, picks.scores, classes, found, boxes, extras, class_scores=class_scores)


def blendable(problem: Problem, rows: Tensor) -> Tensor:
    """[B,n,width]: the box, then any keypoints, of `rows` [B,n]."""
    table, extras = problem.candidates.boxes, problem.candidates.extras
    if problem.sizes.keypoints and extras is not None:
        table = problem.g.concat([table, extras.reshape(0, -1)], 1)
    return with_blank_row(table).take(rows)


def with_blends(problem: Problem, selection: Selection, means: Tensor, rows: Tensor) -> Selection:
    """`means` are [...,width]. `rows` [B,K] number them from 1, once they are one table."""
    if not problem.sizes.keypoints:
        return selection._replace(boxes=means.reshape(-1, 4), blended_rows=rows)
    count, values = problem.sizes.keypoints
    width = 4 + count * values
    table = means.reshape(-1, width)
    keypoints = table.slice(4, width, 1).reshape(-1, count, values)
    return selection._replace(boxes=table.slice(0, 4, 1), extras=keypoints, blended_rows=rows)
