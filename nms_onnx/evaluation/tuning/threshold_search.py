"""Choosing NMS options and confidence thresholds, and testing that choice on photos that were not used to make it."""

from collections.abc import Iterator, Mapping, Sequence
from math import floor
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.console import track
from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.evaluation.class_map import ClassMap
from nms_onnx.evaluation.counting import Counts, Quality, precision_recall_f1
from nms_onnx.evaluation.tuning.candidates import CandidateBatch
from nms_onnx.evaluation.tuning.nms_options import KEYS, NmsOptions, method_and_overlap
from nms_onnx.evaluation.tuning.report import Curve
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings

FOLDS = 5  # each of which is held out in turn
ENOUGH_LABELS = 50  # for a class to get a threshold of its own
_LEAST_GAIN = 0.01  # the share of the figure that an unusual method, or thresholds by class, must each add
_PRICES = np.linspace(0.02, 0.98, 49)
_USUAL_FLOOR = 0.1  # below it lie most candidates, and seldom a good threshold


class Goal(NamedTuple):
    """The best recall at a wanted precision, the best precision at a wanted recall, or with neither, the best F1."""

    precision: float | None = None
    recall: float | None = None

    def score(self, right: np.ndarray, found: np.ndarray, labels: int) -> np.ndarray:
        """Higher is better. Where the wanted precision or recall is missed, the score is negative by that much."""
        precision, recall = right / np.maximum(found, 1), right / max(labels, 1)
        if self.precision is not None:
            return np.where(precision >= self.precision, recall, precision - self.precision)
        if self.recall is not None:
            return np.where(recall >= self.recall, precision, recall - self.recall)
        return 2 * right / np.maximum(found + labels, 1)


class _Histogram(NamedTuple):
    """Under one set of NMS options, how many detections score above each of `levels`, as [folds,groups,levels]."""

    nms: NmsOptions
    levels: np.ndarray
    right: np.ndarray
    found: np.ndarray


class _Choice(NamedTuple):
    score: float
    nms: NmsOptions
    conf: float
    group_conf: dict[int, float]


class ThresholdSearch:
    """Tries each of `all_nms`, of which the first is the model's own, at each of the confidence thresholds `levels`.

    Each category with enough labels for a threshold of its own is a group, and all the others form group 0.
    """

    def __init__(
        self,
        batches: Sequence[CandidateBatch],
        classes: ClassMap,
        base: Settings,
        all_nms: Sequence[NmsOptions],
        levels: np.ndarray,
        goal: Goal,
    ) -> None:
        self._batches, self._classes, self._base, self._levels, self.goal = batches, classes, base, levels, goal
        self.photo_count = count = batches[-1].photos.stop
        # Neighbours stay together, since a held-out frame of a video would be nearly the same as those around it.
        self._folds = np.arange(count) * min(FOLDS, count) // count
        photos = np.concatenate([batch.label_photos for batch in batches])
        categories = np.concatenate([batch.label_categories for batch in batches])
        enough = np.bincount(categories, minlength=len(classes.scored)) >= ENOUGH_LABELS
        self._groups = np.where(enough, np.cumsum(enough), 0)
        self._labels = np.zeros((self._folds.max() + 1, self._groups.max() + 1), int)
        np.add.at(self._labels, (self._folds[photos], self._groups[categories]), 1)
        first = next(self._choose_thresholds(self._make_histogram(all_nms[0], levels), slice(None)))
        if first.score > 0 and first.conf >= 1.5 * _USUAL_FLOOR:
            levels = levels[levels >= _USUAL_FLOOR]
        self._histograms = [self._make_histogram(nms, levels) for nms in track(all_nms, "Trying settings")]
        self._choices = self._rank_choices(slice(None))

    def find_best(self) -> dict[str, Any]:
        """Return the best options whose exact figures meet the goal. Blending and the cap make a histogram inexact."""
        for options in (self._as_options(choice) for choice in self._choices if choice.score >= 0):
            counts = self.count(options)
            if self.goal.score(counts.right.sum(), counts.found.sum(), counts.labels.sum()) >= 0:
                return options
        wanted = "precision" if self.goal.precision else "recall"
        closest = getattr(self.count(self._as_options(self._choices[0])).quality(), wanted) or 0
        raise InputError(
            f"no setting reaches that {wanted} on these photos. The closest is "
            f"{floor(10 * closest) / 1000:.3f}. " + Message("Ask for a lower {}.", Option(wanted))
        )

    def find_best_of_each_method(self) -> list[dict[str, Any]]:
        best: dict[tuple[str, str], _Choice] = {}
        for choice in self._choices:
            if not choice.group_conf:
                best.setdefault(method_and_overlap(choice.nms), choice)
        return list(map(self._as_options, best.values()))

    def cross_validate(self) -> Quality | None:
        """Score each fold under the options that the other folds choose. With too few photos, return None."""
        if self.photo_count < FOLDS:
            return None
        counts = Counts.zero(len(self._groups))
        for fold in range(FOLDS):
            counts += self.count(self._as_options(self._rank_choices(np.arange(FOLDS) != fold)[0]), fold)
        return counts.quality()

    def count(self, options: Mapping[str, Any], fold: int | None = None) -> Counts:
        """Count exactly what a model with `options` gets right, in one fold or in all the photos."""
        settings, counts = replace(self._base, **options), Counts.zero(len(self._groups))
        chosen = np.ones(self.photo_count, bool) if fold is None else self._folds == fold
        return sum((batch.count(settings, chosen) for batch in self._batches if chosen[batch.photos].any()), counts)

    def make_curve(self, options: Mapping[str, Any]) -> Curve:
        histogram = self._make_histogram({key: options[key] for key in KEYS if key in options}, self._levels)
        counts = zip(histogram.right.sum(axis=(0, 1)).tolist(), histogram.found.sum(axis=(0, 1)).tolist(), strict=True)
        figures = [precision_recall_f1(right, found, int(self._labels.sum())) for right, found in counts]
        return Curve(tuple(self._levels.tolist()), *zip(*figures, strict=True))

    def _as_options(self, choice: _Choice) -> dict[str, Any]:
        """Return the options of `append`, with classes by number."""
        groups = np.where(self._classes.categories < 0, 0, self._groups[self._classes.categories]).tolist()
        own = {str(number): choice.group_conf[each] for number, each in enumerate(groups) if each in choice.group_conf}
        return {"conf": choice.conf, "class_conf": own, **choice.nms}

    def _make_histogram(self, nms: NmsOptions, levels: np.ndarray) -> _Histogram:
        """A detection depends only on better ones, so one pass at the lowest level serves all levels."""
        settings = replace(self._base, **nms, conf=float(levels[0]), class_conf={})
        counts = np.zeros((2, *self._labels.shape, len(levels)), np.int32)  # of wrong and of right detections
        for batch in self._batches:
            photos, categories, scores, right = batch.detect(settings)
            passed = np.searchsorted(levels.astype(np.float32), scores) - 1  # the highest level that each exceeds
            np.add.at(counts, (right.astype(int), self._folds[photos], self._groups[categories], passed), np.int32(1))
        wrong, right = counts[..., ::-1].cumsum(axis=3, dtype=np.int32)[..., ::-1]
        return _Histogram(nms, levels, right.copy(), right + wrong)

    def _rank_choices(self, folds: np.ndarray | slice) -> list[_Choice]:
        """Rank the choices by their score on `folds`, less 1% for each complication. Earlier ones win ties."""
        usual = method_and_overlap(self._histograms[0].nms), ("greedy", "iou")

        def discount(choice: _Choice) -> float:
            complications = (method_and_overlap(choice.nms) not in usual) + bool(choice.group_conf)
            return choice.score * (1 - _LEAST_GAIN * complications) if choice.score > 0 else choice.score

        choices = [choice for histogram in self._histograms for choice in self._choose_thresholds(histogram, folds)]
        return sorted(choices, key=discount, reverse=True)

    def _choose_thresholds(self, histogram: _Histogram, folds: np.ndarray | slice) -> Iterator[_Choice]:
        """Yield the best single threshold and then, if classes cannot affect each other, the best ones by class."""
        right, found, labels = (each[folds].sum(axis=0) for each in (histogram.right, histogram.found, self._labels))
        nms, levels = histogram.nms, histogram.levels.tolist()
        scores = self.goal.score(right.sum(axis=0), found.sum(axis=0), labels.sum())
        shared = _find_middle_of_best(scores)
        yield _Choice(float(scores[shared]), nms, levels[shared], {})
        own = 1 + np.flatnonzero(labels[1:] >= ENOUGH_LABELS)  # in these folds
        classes_apart = not (nms.get("agnostic") or self._base.groups.shared or METHODS[nms["method"]].blends_boxes)
        if not (classes_apart and len(own) and np.count_nonzero(labels) > 1):
            return
        # With a price on each detection, every class can choose alone. Each price gives one set of thresholds.
        right, found = (np.vstack([each[own], each.sum(axis=0) - each[own].sum(axis=0)]) for each in (right, found))
        nearness = -1e-6 * np.abs(np.arange(len(levels)) - shared)
        chosen = (right - _PRICES[:, None, None] * found + nearness).argmax(axis=2)  # [prices,classes]; the rest last
        rows = np.arange(len(right))
        scores = self.goal.score(right[rows, chosen].sum(axis=1), found[rows, chosen].sum(axis=1), labels.sum())
        *by_class, rest = (levels[level] for level in chosen[_find_middle_of_best(scores)])
        group_conf = {group: conf for group, conf in zip(own.tolist(), by_class, strict=True) if conf != rest}
        yield _Choice(float(scores.max()), nms, rest, group_conf)


def _find_middle_of_best(scores: np.ndarray) -> int:
    """Of equally good thresholds, return the index of the one that is farthest from the worse ones."""
    best = np.flatnonzero(scores == scores.max())
    return int(best[len(best) // 2])
