"""The candidates and labels of all photos side by side, so that one setting is tried on all of them at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.arrays.suppression import resolve_all
from nms_onnx.datasets.dataset import Objects
from nms_onnx.measure.counting import NOT_COUNTED, RIGHT, Fits, Tally, claim, find_fits
from nms_onnx.measure.labelled import ClassMap
from nms_onnx.measure.overlaps import Measure
from nms_onnx.measure.tuning.candidates import Sighting
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings


class Outcome(NamedTuple):
    """The detections that count, over all photos."""

    photos: np.ndarray
    categories: np.ndarray
    scores: np.ndarray
    right: np.ndarray


class Pool:
    def __init__(
        self, scenes: Sequence[tuple[Sighting, Objects]], classes: ClassMap, measure: Measure, is_final: bool
    ) -> None:
        """With `is_final`, the candidates' overlaps are resolved already."""
        self.photo_count, self.category_count = len(scenes), len(classes.scored)
        self._places, self._measure, self._is_final = classes.places, measure, is_final
        self._scenes = [(sighting.route, objects) for sighting, objects in scenes]
        found = [sighting.candidates for sighting, _ in scenes]
        self._boxes = np.concatenate([each.boxes for each in found])
        self._scores = np.concatenate([each.scores for each in found])
        self._classes = np.concatenate([each.classes for each in found])
        self._in_padding = np.concatenate([each.route.in_our_padding(each.candidates.boxes) for each, _ in scenes])
        self._photos = np.repeat(np.arange(len(scenes)), [len(each) for each in found])
        labelled = [objects.categories[~objects.crowds] for _, objects in scenes]
        self.label_photos = np.repeat(np.arange(len(scenes)), [len(each) for each in labelled])
        self.label_categories = np.concatenate(labelled)
        self._fits = self._find_fits(np.arange(len(self._boxes)), self._boxes)

    def outcome(self, settings: Settings) -> Outcome:
        """What a model with `settings` would return, each detection judged against the labels."""
        settings = replace(settings, method="none") if self._is_final else settings
        thresholds = class_thresholds(settings, len(self._places))
        rows = np.flatnonzero(self._scores > thresholds[self._classes])
        groups = self._photos[rows] * len(self._places) + (0 if settings.agnostic else self._classes[rows])
        kept = resolve_all(
            self._boxes[rows], self._scores[rows], groups, replace(settings, conf=float(thresholds.min()))
        )
        rows = rows[kept.rows]
        order = np.flatnonzero(kept.scores > thresholds[self._classes[rows]])  # some have decayed
        order = order[np.argsort(self._photos[rows[order]], kind="stable")]
        photos = self._photos[rows[order]]
        order = order[np.arange(len(order)) - np.searchsorted(photos, photos) < settings.max_det]
        order = order[(self._places[self._classes[rows[order]]] >= 0) & ~self._in_padding[rows[order]]]
        rows = rows[order]
        fits = self._find_fits(rows, kept.boxes[order]) if METHODS[settings.method].blends_boxes else self._fits
        verdicts = claim(fits, rows, len(self._boxes))
        columns = self._photos[rows], self._places[self._classes[rows]], kept.scores[order], verdicts == RIGHT
        return Outcome(*(column[verdicts != NOT_COUNTED] for column in columns))

    def tally(self, settings: Settings, chosen: np.ndarray | None = None) -> Tally:
        """As `evaluate` would count, over the photos that `chosen` (bool) marks."""
        chosen = np.ones(self.photo_count, bool) if chosen is None else chosen
        outcome, count = self.outcome(settings), self.category_count
        found, labels = chosen[outcome.photos], chosen[self.label_photos]
        categories = np.concatenate([self.label_categories[labels], outcome.categories[found]])
        photos = np.concatenate([self.label_photos[labels], outcome.photos[found]])
        cells, members = np.unique(photos * count + categories, return_inverse=True)
        surplus = np.bincount(members, np.repeat([-1, 1], [labels.sum(), found.sum()]))
        return Tally(
            labels=np.bincount(self.label_categories[labels], minlength=count),
            found=np.bincount(outcome.categories[found], minlength=count),
            right=np.bincount(outcome.categories[found & outcome.right], minlength=count),
            miscounted=np.bincount(cells % count, np.abs(surplus), minlength=count),
            photos=int(chosen.sum()),
        )

    def _find_fits(self, rows: np.ndarray, boxes: np.ndarray) -> Fits:
        """For the candidates `rows`, which are in their photos' order, with `boxes` in place of their own."""
        starts = np.searchsorted(self._photos[rows], np.arange(self.photo_count + 1))
        categories, detections, labels, earlier = self._places[self._classes[rows]], [], [], 0
        for (route, objects), start, stop in zip(self._scenes, starts, starts[1:], strict=False):
            own = boxes[start:stop]
            for placement in filter(None, reversed(route)):
                own = placement.boxes_to_source(own)
            fits = find_fits(self._measure, Detections(own, np.ones(len(own)), categories[start:stop]), objects)
            detections.append(rows[start + fits.detections])
            labels.append(np.where(fits.labels < 0, -1, earlier + fits.labels))
            earlier += len(objects.boxes)
        return Fits(np.concatenate(detections), np.concatenate(labels))
