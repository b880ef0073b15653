"""How much accuracy a faster model loses, and whether the photos can show that.

A model's scores are points as [1+GROUPS,figures]. The figures are for all objects, for each of SIZES, and for each
class. The first row is over all the photos, and each other leaves out one group of them, for the jackknife.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.evaluation.accuracy import AP_CONF
from nms_onnx.evaluation.average_precision import Scorer, classify_detections, classify_sizes, summarise
from nms_onnx.evaluation.class_map import map_classes
from nms_onnx.evaluation.counting import check_scored
from nms_onnx.evaluation.datasets.dataset import DataSet
from nms_onnx.evaluation.models import Device, EvalModel
from nms_onnx.evaluation.overlaps import choose_iou_types, overlaps_of
from nms_onnx.reference.matching import count_matches
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.sweep import sweep

SIZES = ("small", "medium", "large")
GROUPS = 8  # of neighbouring photos, since a video's frames are not independent
LEAST_OBJECTS = 10  # a size or a class with fewer gets no figure
_STUDENT_T = 2.365  # for 95% confidence, with GROUPS - 1 degrees of freedom


@dataclass(frozen=True)
class Figure:
    """One model's accuracy on some of the objects, in points from 0 to 100."""

    name: str  # "all", a size or a class
    value: float
    change: float  # from the original
    margin: float  # of the change, at 95% confidence

    @property
    def is_clear(self) -> bool:
        """Whether the photos show a change at all."""
        return abs(self.change) > self.margin


def measure_margins(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the margin of error [figures] of the difference between two models' scores, by the grouped jackknife."""
    return _STUDENT_T * np.sqrt(GROUPS - 1) * (scores - others)[1:].std(axis=0)


class Scoring:
    """Scores models on the same photos as the `original`."""

    measure: str
    notes: tuple[str, ...] = ()

    def __init__(self, original: EvalModel, photos: Sequence[Source], names: Sequence[str], device: Device) -> None:
        self.photos, self.device, self.skipped = photos, device, list[str]()
        self.scored: set[Source] = set()  # the photos that could be used
        self._names = ["all", *SIZES, *names]
        self._groups = {photo: place * GROUPS // len(photos) for place, photo in enumerate(photos)}
        self.original = self.score(original)

    def score(self, model: EvalModel) -> np.ndarray:
        raise NotImplementedError

    def compare(self, scores: np.ndarray) -> tuple[Figure, tuple[Figure, ...], tuple[Figure, ...]]:
        """Return the figure for all objects, and those of the sizes and the classes that have enough objects."""
        columns = scores[0], scores[0] - self.original[0], measure_margins(scores, self.original)
        overall, *rest = map(Figure, self._names, *(column.tolist() for column in columns))
        parts = rest[: len(SIZES)], rest[len(SIZES) :]
        by_size, by_class = (tuple(each for each in part if not np.isnan(each.margin)) for part in parts)
        if np.isnan(overall.margin):
            raise InputError("so few of the photos have objects that no models can be told apart. Give more photos.")
        return overall, by_size, by_class

    def _add_photo(self, photo: Source) -> list[int]:
        """Count this photo as scored, and return the rows of the scores that it goes into."""
        self.scored.add(photo)
        return [row for row in range(1 + GROUPS) if row != 1 + self._groups[photo]]


class AgreementScoring(Scoring):
    """Without labels. Each size and class has the share of the original's detections that are found again."""

    measure = "agreement"

    def __init__(self, original: EvalModel, photos: Sequence[Source], device: Device) -> None:
        self._expected: dict[Source, Detections] = {}
        self._class_count = original.record.class_count
        names = original.record.names or [f"class {number}" for number in range(self._class_count)]
        super().__init__(original, photos, names, device)

    def score(self, model: EvalModel) -> np.ndarray:
        counts = np.zeros((2, 1 + GROUPS, len(self._names)))  # detections that have a partner, and all of them
        detector = model.make_detector(self.device)
        for photo, _, found in sweep(detector, self.photos, self.skipped.append):
            expected = self._expected.setdefault(photo, replace(found, masks=None))  # the original is scored first
            rows = self._add_photo(photo)
            for figure, matched, total in self._count(expected, found):
                counts[:, rows, figure] += [[matched], [total]]
        if not self.scored:
            check_scored(0, 0, self.skipped)
        if not counts[1].any():
            template = "{} detects nothing in these photos, so there is nothing to keep. Use others, or lower {--conf}."
            raise InputError(Message(template, model.name))
        with np.errstate(invalid="ignore"):
            return _hide_rare(100 * counts[0] / counts[1], counts[1, 0])

    def _count(self, expected: Detections, found: Detections) -> Iterator[tuple[int, int, int]]:
        yield 0, 2 * count_matches(expected, found), len(expected) + len(found)
        members = np.hstack([classify_detections(expected), expected.classes[:, None] == range(self._class_count)])
        for figure in (1 + np.flatnonzero(members[:, 1:].any(axis=0))).tolist():
            wanted = expected[members[:, figure]]
            yield figure, count_matches(wanted, found), len(wanted)


class LabelScoring(Scoring):
    """AP, as `evaluate` measures it for boxes, or for rotated boxes."""

    measure = "AP"

    def __init__(self, original: EvalModel, data: DataSet, device: Device) -> None:
        self._data, (self._classes,) = data, map_classes([original], data)
        self.notes = (*data.notes, *self._classes.notes)
        super().__init__(original, data.photos, self._classes.names, device)

    def score(self, model: EvalModel) -> np.ndarray:
        data, iou_type = self._data, choose_iou_types(model.head, self._data)[0]
        scorers = [Scorer(iou_type, len(data.categories)) for _ in range(1 + GROUPS)]
        labels = np.zeros(len(self._names))
        detector = model.make_detector(self.device, min(AP_CONF, model.record.settings.conf))
        for photo, pixels, found in sweep(detector, data.photos, self.skipped.append):
            objects = self._classes.read_objects(data, photo, (pixels.shape[1], pixels.shape[0]), self.skipped)
            if objects is None:
                continue
            found = self._classes.select_detections(found)
            overlaps = overlaps_of(iou_type, found, objects)
            for row in self._add_photo(photo):
                scorers[row].add(found, objects, overlaps)
            members = classify_sizes(objects.areas), objects.categories[:, None] == range(len(data.categories))
            labels += np.hstack(members)[~objects.crowds].sum(axis=0)
        check_scored(len(self.scored), int(labels[0]), self.skipped)
        return _hide_rare(np.array([_list_aps(scorer.table()) for scorer in scorers], float), labels)


def _list_aps(table: np.ndarray) -> list[float | None]:
    overall = summarise(table)
    return [overall.ap, overall.ap_small, overall.ap_medium, overall.ap_large, *100 * table[:, 0].mean(axis=1)]


def _hide_rare(scores: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return `scores` with NaN for each size and class that has too few `objects` [figures]."""
    scores[:, 1:][:, objects[1:] < LEAST_OBJECTS] = np.nan
    return scores
