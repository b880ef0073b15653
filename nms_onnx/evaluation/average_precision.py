"""COCO's average precision, added up a photo at a time in memory that does not grow with the wrong detections."""

import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from nms_onnx.evaluation.coco_matching import IGNORED, MIN_OVERLAP, RIGHT, WRONG, ImageEval
from nms_onnx.evaluation.datasets.dataset import Objects
from nms_onnx.evaluation.overlaps import IouType
from nms_onnx.runtime.coco_format import coco_boxes
from nms_onnx.runtime.detections import Detections

_THRESHOLDS = np.linspace(MIN_OVERLAP, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_SIZES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # areas: all, small, medium and large
_PHOTOS_AT_ONCE = 128
_ROWS_AT_ONCE = 2**18

# One detection. `rank` sorts by falling score, and then by order of arrival.
_ROW = np.dtype([("rank", "u8"), ("category", "i4"), ("sizes", "?", len(_SIZES))])


@dataclass(frozen=True)
class AveragePrecision:
    """Each figure is in points from 0 to 100, or None if no such object is labelled."""

    ap: float | None
    ap50: float | None
    ap75: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None


def summarise(table: np.ndarray) -> AveragePrecision:
    """Average a `Scorer`'s table over its categories."""
    parts = [table[:, 0], table[:, 0, 0], table[:, 0, 5], table[:, 1], table[:, 2], table[:, 3]]
    return AveragePrecision(*(None if np.isnan(part).all() else 100 * float(np.nanmean(part)) for part in parts))


class Scorer:
    """Collects photos for AP. Detections that overlap a label stay in memory, and the rest wait in a temporary file."""

    def __init__(self, iou_type: IouType, category_count: int) -> None:
        self.iou_type = iou_type
        self._label_counts = np.zeros((category_count, len(_SIZES)), int)
        self._seen = 0
        self._pending: list[tuple[ImageEval, np.ndarray, np.ndarray]] = []  # with its rows and its labels' sizes
        self._rows, self._results = bytearray(), bytearray()
        self._background = tempfile.SpooledTemporaryFile(_ROWS_AT_ONCE * _ROW.itemsize)  # noqa: SIM115
        weakref.finalize(self, self._background.close)  # for a run that ends early

    def add(self, found: Detections, objects: Objects, overlaps: np.ndarray) -> None:
        """Add one photo, with what `overlaps_of` gives for it. `found` is best first."""
        label_sizes = classify_sizes(objects.areas)
        label_sizes[objects.crowds | np.array(self.iou_type.find_missing(objects), bool)] = False
        np.add.at(self._label_counts, objects.categories, label_sizes)
        rows, on_label = self._make_rows(found), (overlaps >= MIN_OVERLAP).any(axis=1)
        self._background.write(rows[~on_label].tobytes())
        self._pending.append((ImageEval.from_overlaps(overlaps[on_label], objects.crowds), rows[on_label], label_sizes))
        if len(self._pending) >= _PHOTOS_AT_ONCE:
            self._match_pending()

    def table(self) -> np.ndarray:
        """End the scoring, and return AP from 0 to 1 as [categories,sizes,thresholds]; NaN where there is no label."""
        self._match_pending()
        rows = np.frombuffer(self._rows, _ROW)
        results = np.frombuffer(self._results, np.int8).reshape(-1, len(_SIZES), len(_THRESHOLDS))
        members = dict(_group_by_category(rows))
        background = self._count_background({category: rows["rank"][which] for category, which in members.items()})
        table = np.where(self._label_counts[..., None] > 0, np.zeros(len(_THRESHOLDS)), np.nan)
        for category, which in members.items():
            for size in np.flatnonzero(self._label_counts[category]):
                table[category, size] = [
                    _integrate_precision(column, background[category][:, size], self._label_counts[category, size])
                    for column in results[which, size].T
                ]
        return table

    def _make_rows(self, found: Detections) -> np.ndarray:
        rows = np.empty(len(found), _ROW)
        falling = ~np.ascontiguousarray(found.scores).view(np.uint32)  # positive floats sort as their bits do
        rows["rank"] = falling.astype(np.uint64) << np.uint64(32)
        rows["rank"] += np.arange(self._seen, self._seen + len(found), dtype=np.uint64)
        rows["category"] = found.classes
        rows["sizes"] = classify_detections(found)
        self._seen += len(found)
        return rows

    def _match_pending(self) -> None:
        if not self._pending:
            return
        images, row_parts, size_parts = zip(*self._pending, strict=True)
        joined, rows, label_sizes = ImageEval.concatenate(images), np.concatenate(row_parts), np.vstack(size_parts)
        results = np.empty((len(rows), len(_SIZES), len(_THRESHOLDS)), np.int8)
        for size, (step, threshold) in product(range(len(_SIZES)), enumerate(_THRESHOLDS)):
            results[:, size, step] = joined.match(np.arange(len(rows)), threshold, ~label_sizes[:, size])
        results[(results == WRONG) & ~rows["sizes"][..., None]] = IGNORED  # it is wrong only among those of its size
        self._rows += rows.tobytes()
        self._results += results.tobytes()
        self._pending = []

    def _count_background(self, ranks: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Count the detections on no label that outrank each of a category's `ranks` [N]. The counts are [N,sizes]."""
        between = {category: np.zeros((len(own) + 1, len(_SIZES)), np.int32) for category, own in ranks.items()}
        with self._background as stream:
            stream.seek(0)
            while block := stream.read(_ROWS_AT_ONCE * _ROW.itemsize):
                rows = np.frombuffer(block, _ROW)
                for category, which in _group_by_category(rows):
                    if category in ranks:
                        places = np.searchsorted(ranks[category], rows["rank"][which])
                        np.add.at(between[category], places, rows["sizes"][which].astype(np.int32))
        return {category: counts.cumsum(axis=0, out=counts)[:-1] for category, counts in between.items()}


def classify_detections(found: Detections) -> np.ndarray:
    """As `classify_sizes`, for the areas of boxes."""
    return classify_sizes((found.boxes if found.rotated else coco_boxes(found))[:, 2:4].prod(axis=1))


def classify_sizes(areas: np.ndarray) -> np.ndarray:
    """Return whether each of `areas` [N] lies in each of COCO's ranges, as bool [N,sizes]."""
    return (_SIZES[:, 0] <= areas[:, None]) & (areas[:, None] <= _SIZES[:, 1])


def _group_by_category(rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each category with the indices of its rows, best first."""
    order = np.lexsort((rows["rank"], rows["category"]))
    categories, starts = np.unique(rows["category"][order], return_index=True)
    return zip(categories.tolist(), np.split(order, starts)[1:], strict=True)


def _integrate_precision(results: np.ndarray, background: np.ndarray, label_count: int) -> float:
    """Return the mean, over 101 levels of recall, of the best precision at that recall or more."""
    right = np.cumsum(results == RIGHT)
    precision = right / np.maximum(right + np.cumsum(results == WRONG) + background, 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.append(best_from_here, 0)[np.searchsorted(right / label_count, _RECALLS)].mean())
