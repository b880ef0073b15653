"""COCO's average precision, added up a photo at a time in memory that does not grow with the wrong detections."""

import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nms_onnx.datasets.dataset import Objects
from nms_onnx.datasets.results import coco_boxes
from nms_onnx.measure.overlaps import MATCH, Measure
from nms_onnx.measure.verdicts import SIZES, THRESHOLD_COUNT, Contest, judge, within_sizes
from nms_onnx.runtime.detections import Detections

_RECALLS = np.linspace(0, 1, 101)
_CONTESTS_AT_ONCE = 1024
_ROWS_AT_ONCE = 2**18

# `rank` sorts by falling score, and then by order of arrival.
_ROW = np.dtype([("rank", "u8"), ("category", "i4"), ("sizes", "?", len(SIZES))])


@dataclass(frozen=True)
class AveragePrecision:
    """In points from 0 to 100. None: no such object is labelled."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None


def summarise(table: np.ndarray) -> AveragePrecision:
    """The means over the classes of a `Scorer`'s table."""
    parts = [table[:, 0], table[:, 0, 0], table[:, 0, 5], table[:, 1], table[:, 2], table[:, 3]]
    return AveragePrecision(*(None if np.isnan(part).all() else 100 * float(np.nanmean(part)) for part in parts))


class Scorer:
    """Detections that lie on a label stay in memory. The others, nine in ten, wait in a temporary file."""

    def __init__(self, measure: Measure, category_count: int) -> None:
        self.measure = measure
        self._labels = np.zeros((category_count, len(SIZES)), int)
        self._seen = 0
        self._waiting: list[Contest] = []
        self._contenders, self._verdicts = bytearray(), bytearray()
        self._strays = tempfile.SpooledTemporaryFile(_ROWS_AT_ONCE * _ROW.itemsize)  # noqa: SIM115
        weakref.finalize(self, self._strays.close)  # for a run that ends early

    def add(self, found: Detections, objects: Objects, overlaps: np.ndarray) -> None:
        """One photo, with what `overlaps_of` gives for it. `found` is best first."""
        label_areas = np.where(objects.crowds | np.array(self.measure.lacking(objects), bool), -1, objects.areas)
        np.add.at(self._labels, objects.categories, within_sizes(label_areas))
        areas = (found.boxes if found.rotated else coco_boxes(found))[:, 2:4].prod(axis=1)
        rows, contends = self._rows(found, areas), (overlaps >= MATCH).any(axis=1)
        self._strays.write(rows[~contends].tobytes())
        for category in set(found.classes[contends].tolist()):
            these, those = contends & (found.classes == category), objects.categories == category
            self._contenders += rows[these].tobytes()
            contest = Contest(overlaps[these][:, those], areas[these], label_areas[those], objects.crowds[those])
            self._waiting.append(contest)
        if len(self._waiting) >= _CONTESTS_AT_ONCE:
            self._judge_waiting()

    def table(self) -> np.ndarray:
        """AP from 0 to 1, [categories,sizes,thresholds]; NaN where nothing is labelled. This ends the scoring."""
        self._judge_waiting()
        rows = np.frombuffer(self._contenders, _ROW)
        verdicts = np.frombuffer(self._verdicts, np.int8).reshape(-1, len(SIZES), THRESHOLD_COUNT)
        members = dict(_by_category(rows))
        ranks = {category: rows["rank"][which] for category, which in members.items()}
        strays = self._strays_before(ranks)
        table = np.where(self._labels[..., None] > 0, np.zeros(THRESHOLD_COUNT), np.nan)
        for category, which in members.items():
            for size in np.flatnonzero(self._labels[category]):
                table[category, size] = [
                    _area_under(column, strays[category][:, size], self._labels[category, size])
                    for column in verdicts[which, size].T
                ]
        return table

    def _rows(self, found: Detections, areas: np.ndarray) -> np.ndarray:
        rows = np.empty(len(found), _ROW)
        falling = ~np.ascontiguousarray(found.scores).view(np.uint32)  # positive floats sort as their bits do
        rows["rank"] = falling.astype(np.uint64) << np.uint64(32)
        rows["rank"] += np.arange(self._seen, self._seen + len(found), dtype=np.uint64)
        rows["category"], rows["sizes"] = found.classes, within_sizes(areas)
        self._seen += len(found)
        return rows

    def _judge_waiting(self) -> None:
        if self._waiting:
            self._verdicts += judge(self._waiting).tobytes()
        self._waiting = []

    def _strays_before(self, ranks: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """For each category, [contenders,sizes]: how many strays of that size outrank each contender."""
        between = {category: np.zeros((len(own) + 1, len(SIZES)), np.int32) for category, own in ranks.items()}
        with self._strays as stream:
            stream.seek(0)
            while block := stream.read(_ROWS_AT_ONCE * _ROW.itemsize):
                rows = np.frombuffer(block, _ROW)
                for category, which in _by_category(rows):
                    if category in ranks:
                        places = np.searchsorted(ranks[category], rows["rank"][which])
                        np.add.at(between[category], places, rows["sizes"][which].astype(np.int32))
        return {category: counts.cumsum(axis=0, out=counts)[:-1] for category, counts in between.items()}


def _by_category(rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each category with the indices of its rows, best first."""
    order = np.lexsort((rows["rank"], rows["category"]))
    categories, starts = np.unique(rows["category"][order], return_index=True)
    return zip(categories.tolist(), np.split(order, starts)[1:], strict=True)


def _area_under(verdicts: np.ndarray, strays: np.ndarray, labels: int) -> float:
    """The mean, over 101 levels of recall, of the best precision at that recall or more."""
    right = np.cumsum(verdicts > 0)
    precision = right / np.maximum(right + np.cumsum(verdicts < 0) + strays, 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.append(best_from_here, 0)[np.searchsorted(right / labels, _RECALLS)].mean())
