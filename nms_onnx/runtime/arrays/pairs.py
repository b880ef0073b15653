"""Finding the pairs of boxes that overlap, without trying every pair.

The plane is cut into strips about one box high, and each box is entered in the strips that it touches, ordered by its
left edge. The boxes that start within another's width then lie together in that order.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nms_onnx.reference.overlap import measure_for

_MOST_STRIPS = 2**15  # which keeps the keys within int64
_CHUNK = 2**15  # pairs measured at a time, few enough to stay in the cache
_FARTHEST = 40.0  # the Bhattacharyya distance beyond which ProbIoU rounds to 0
_SLACK = 0.999  # for rounding in the overlaps themselves


class Pairs(NamedTuple):
    first: np.ndarray  # the lower index of each pair
    second: np.ndarray
    overlaps: np.ndarray


class Entries(NamedTuple):
    """A box in a strip, for each strip that it touches; ordered by strip, group and left edge."""

    rows: np.ndarray
    last: np.ndarray  # the last entry that starts within this one's width: itself, if no other does
    top: np.ndarray
    bottom: np.ndarray
    is_first: np.ndarray  # whether this is the box's first strip

    @property
    def cost(self) -> int:
        """How many pairs there are to look at."""
        return int((self.last - np.arange(len(self.last))).sum())

    def where(self, chosen: np.ndarray) -> "Entries":
        places = np.flatnonzero(chosen)
        taken = Entries(*(column.take(places) for column in self))
        return taken._replace(last=np.cumsum(chosen).take(taken.last) - 1)


class Neighbours:
    """Answers which of some finite boxes of the same group overlap by more than `least`."""

    def __init__(self, boxes: np.ndarray, groups: np.ndarray, overlap: str, least: float) -> None:
        self._boxes, self._least, self._measure = boxes, least, measure_for(overlap, boxes)
        low, high = _reach(np.asfortranarray(boxes, np.float64), overlap, least * _SLACK)
        (left, right), (top, bottom) = (_ranks(low[:, axis], high[:, axis]) for axis in (0, 1))
        self._edges, self._groups = (left, right, top, bottom), groups
        span = 2 * len(boxes)
        height = max(int((bottom - top).mean()), span // _MOST_STRIPS) + 1
        rows, strips = _ranges(top // height, bottom // height + 1)
        groups = np.unique(groups, return_inverse=True)[1] if groups.any() else groups
        lanes = (strips * len(boxes) + groups.take(rows)) * span
        order = (lanes + left.take(rows)).argsort()
        rows, strips, lanes = rows.take(order), strips.take(order), lanes.take(order)
        last = (lanes + left.take(rows)).searchsorted(lanes + right.take(rows)) - 1
        top, bottom = top.take(rows), bottom.take(rows)
        self.entries = Entries(rows, last, top, bottom, top >= strips * height)

    def within(self, entries: Entries) -> Iterator[Pairs]:
        everything = np.ones(len(entries.rows), bool)
        return self._starting_inside(entries, everything, everything)

    def between(self, entries: Entries, some: np.ndarray, others: np.ndarray) -> Iterator[Pairs]:
        """The pairs with one entry marked in `some` and one in `others`."""
        yield from self._starting_inside(entries, some, others)
        yield from self._starting_inside(entries, others, some)

    def around(self, box: int, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The boxes marked in `among` that may overlap `box`, and their overlaps with it."""
        left, right, top, bottom = self._edges
        meets = among & (left < right[box]) & (right > left[box]) & (top < bottom[box]) & (bottom > top[box])
        near = np.flatnonzero(meets)
        near = near[self._groups.take(near) == self._groups[box]]
        return near, self._measure(self._boxes[box], np.asfortranarray(self._boxes.take(near, axis=0)))

    def _starting_inside(self, entries: Entries, is_outer: np.ndarray, is_inner: np.ndarray) -> Iterator[Pairs]:
        outer, inner, inner_so_far = np.flatnonzero(is_outer), np.flatnonzero(is_inner), np.cumsum(is_inner)
        begin, end = inner_so_far.take(outer), inner_so_far.take(entries.last.take(outer))
        total = np.cumsum(end - begin)
        cuts = total.searchsorted(np.arange(_CHUNK, total.max(initial=0), _CHUNK)).tolist()
        for start, stop in pairwise([0, *cuts, len(outer)]):
            ours, theirs = _ranges(begin[start:stop], end[start:stop])
            ours, theirs = outer[start:stop].take(ours), inner.take(theirs)
            near = entries.is_first.take(ours) | entries.is_first.take(theirs)  # two boxes may share several strips
            near &= entries.top.take(ours) < entries.bottom.take(theirs)
            near &= entries.top.take(theirs) < entries.bottom.take(ours)
            places = np.flatnonzero(near)
            yield self._keep_overlapping(entries.rows.take(ours.take(places)), entries.rows.take(theirs.take(places)))

    def _keep_overlapping(self, one: np.ndarray, other: np.ndarray) -> Pairs:
        first, second = np.minimum(one, other), np.maximum(one, other)
        # Column by column in memory, or each step of the formula would loop over two numbers at a time.
        boxes = (np.asfortranarray(self._boxes.take(rows, axis=0)) for rows in (first, second))
        overlaps = self._measure(*boxes).astype(self._boxes.dtype, copy=False)
        enough = np.flatnonzero(overlaps > self._least)
        return Pairs(first.take(enough), second.take(enough), overlaps.take(enough))


def join_pairs(chunks: Iterator[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(*chunks, strict=True)))


def _reach(boxes: np.ndarray, overlap: str, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Corners [N,2] of upright rectangles that meet whenever two boxes overlap by more than `least`."""
    with np.errstate(all="ignore"):
        if boxes.shape[1] == 5:
            # ProbIoU's distance is at least dx² / (4 (the sum of the two variances along x)), and likewise for y.
            distance = min(-np.log(least * (2 - least)), _FARTHEST)
            cos, sin, width, height = np.cos(boxes[:, 4]), np.sin(boxes[:, 4]), boxes[:, 2], boxes[:, 3]
            spread = np.stack([np.hypot(width * cos, height * sin), np.hypot(width * sin, height * cos)], axis=1)
            half = spread * np.sqrt(distance / 3)
            return boxes[:, :2] - half, boxes[:, :2] + half
        low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
        # An IoU above t needs t / (1 + t) of the sum of the widths in common, and of the heights. DIoU is no more.
        margin = 0 if overlap == "ios" else (high / 2 - low / 2) * (2 * least / (1 + least))
        return low + margin, high - margin


def _ranks(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Edges numbered in their order, so that no stray box can stretch the strips."""
    ranks = np.empty(2 * len(low), np.int32)
    ranks[np.concatenate([low, high]).argsort()] = np.arange(len(ranks))
    one, other = ranks.reshape(2, -1)
    return np.minimum(one, other), np.maximum(one, other)


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number of each range, with the index of its range."""
    counts = stops - starts
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) + (stops - np.cumsum(counts)).take(owners)
