"""The boxes that a model has before NMS, kept from one run so that any setting can be tried without another."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.background import in_batches, map_ahead
from nms_onnx.core.sessions import open_session, run_session
from nms_onnx.evaluation.class_map import ClassMap
from nms_onnx.evaluation.coco_matching import IGNORED, RIGHT, ImageEval
from nms_onnx.evaluation.counting import Counts, check_scored, count_objects
from nms_onnx.evaluation.datasets.dataset import DataSet, Objects, Size
from nms_onnx.evaluation.models import Device, EvalModel
from nms_onnx.evaluation.overlaps import IouType, choose_iou_types, pair_up
from nms_onnx.ir.editor import Editor
from nms_onnx.reference.methods import group_numbers
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.runtime.arrays.suppression import resolve_all
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.preprocessor import Route, make_preprocessor
from nms_onnx.runtime.sweep import keep_usable, read_ahead, sweep
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.fixed_camera import one_window
from nms_onnx.verification.tapping import with_confidence

_BATCH_CANDIDATES = 2**15  # NMS needs working memory for each pair of boxes, and time for each call


class RawDetections(NamedTuple):
    """One photo's candidates. Their boxes are in the network's pixels, to which `route` leads from the photo's."""

    photo: Path
    size: Size
    candidates: Detections
    route: Route


class MatchedDetections(NamedTuple):
    """The detections of a batch that are right or wrong. Each array has one entry for each."""

    photos: np.ndarray
    categories: np.ndarray
    scores: np.ndarray
    right: np.ndarray


class CandidateBatch:
    """The candidates and labels of consecutive photos, on all of which a setting is tried in one call.

    Photos go by their number in the whole run, from `first`.
    """

    def __init__(
        self, photos: Sequence[tuple[RawDetections, Objects]], first: int, classes: ClassMap, iou_type: IouType
    ) -> None:
        self.photos = range(first, first + len(photos))
        self._categories, self._category_count, self._iou_type = classes.categories, len(classes.scored), iou_type
        found = [raw.candidates for raw, _ in photos]
        self._boxes = np.concatenate([each.boxes for each in found])
        self._scores = np.concatenate([each.scores for each in found])
        self._classes = np.concatenate([each.classes for each in found])
        self._in_padding = np.concatenate([raw.route.in_our_padding(raw.candidates.boxes) for raw, _ in photos])
        self._ends = np.cumsum([len(each) for each in found])
        labelled = [objects.categories[~objects.crowds] for _, objects in photos]
        self.label_photos = np.repeat(self.photos, [len(each) for each in labelled])
        self.label_categories = np.concatenate(labelled)
        self._labels = [(raw.route, objects) for raw, objects in photos]
        self._pairs = self._pair_up(np.arange(len(self._boxes)), self._boxes)
        # Only blended boxes are paired again, and those are upright, so the labels' outlines and points can go.
        self._labels = [(route, objects._replace(outlines=(), keypoints=())) for route, objects in self._labels]

    def detect(self, settings: Settings) -> MatchedDetections:
        """Return what a model with `settings` would, with each detection matched against the labels."""
        settings = replace(settings, method="none") if settings.tile else settings  # see `_run_model`
        photos = np.repeat(self.photos, np.diff(self._ends, prepend=0))
        thresholds = class_thresholds(settings, len(self._categories))
        rows = np.flatnonzero(self._scores > thresholds[self._classes])
        groups = photos[rows] * len(self._categories) + group_numbers(self._classes[rows], settings)
        lowest = replace(settings, conf=float(thresholds.min()))
        kept = resolve_all(self._boxes[rows], self._scores[rows], groups, lowest)
        rows = rows[kept.rows]
        order = np.flatnonzero(kept.scores > thresholds[self._classes[rows]])  # some have decayed
        order = order[np.argsort(photos[rows[order]], kind="stable")]
        owners = photos[rows[order]]
        order = order[np.arange(len(order)) - np.searchsorted(owners, owners) < settings.max_det]
        order = order[(self._categories[self._classes[rows[order]]] >= 0) & ~self._in_padding[rows[order]]]
        rows = rows[order]
        if METHODS[settings.method].blends_boxes:
            results = self._pair_up(rows, kept.boxes[order]).match(np.arange(len(rows)))
        else:
            results = self._pairs.match(rows)
        columns = photos[rows], self._categories[self._classes[rows]], kept.scores[order], results == RIGHT
        return MatchedDetections(*(column[results != IGNORED] for column in columns))

    def count(self, settings: Settings, chosen: np.ndarray) -> Counts:
        """Count as `evaluate` would, over the photos that `chosen` (bool, for the whole run) marks."""
        matched, count = self.detect(settings), self._category_count
        labels = (self.label_photos * count + self.label_categories)[chosen[self.label_photos]]
        found, is_chosen = matched.photos * count + matched.categories, chosen[matched.photos]
        photo_count = int(chosen[self.photos].sum())
        return count_objects(labels, found[is_chosen], found[is_chosen & matched.right], count, photo_count)

    def _pair_up(self, rows: np.ndarray, boxes: np.ndarray) -> ImageEval:
        """Pair the candidates `rows`, which are in their photos' order and now have `boxes`, with the labels."""
        owners, categories = np.searchsorted(self._ends, rows, side="right"), self._categories[self._classes[rows]]
        spans, images = pairwise(np.searchsorted(owners, np.arange(len(self.photos) + 1))), []
        for (route, objects), (start, stop) in zip(self._labels, spans, strict=True):
            own = boxes[start:stop]
            for placement in filter(None, reversed(route)):
                own = placement.boxes_to_source(own)
            images.append(pair_up(self._iou_type, Detections(own, np.ones(len(own)), categories[start:stop]), objects))
        return ImageEval.concatenate(images)


def collect_candidates(
    model: EvalModel, classes: ClassMap, data: DataSet, conf: float, device: Device
) -> tuple[list[CandidateBatch], list[str]]:
    """Run the model once, and return its candidates above `conf`, with the reasons why photos were left out."""
    iou_type, batches, skipped = choose_iou_types(model.head, data)[0], list[CandidateBatch](), list[str]()
    pending, size, photo_count = list[tuple[RawDetections, Objects]](), 0, 0
    for raw in _run_model(model, data.photos, conf, device, skipped):
        if (objects := classes.read_objects(data, raw.photo, raw.size, skipped)) is None:
            continue
        if size >= _BATCH_CANDIDATES:
            batches.append(CandidateBatch(pending, photo_count - len(pending), classes, iou_type))
            pending, size = [], 0
        pending.append((raw, objects))
        size += len(raw.candidates) + len(objects.boxes)
        photo_count += 1
    if pending:
        batches.append(CandidateBatch(pending, photo_count - len(pending), classes, iou_type))
    check_scored(photo_count, sum(len(batch.label_photos) for batch in batches), skipped)
    return batches, skipped


def _run_model(
    model: EvalModel, photos: Sequence[Path], conf: float, device: Device, skipped: list[str]
) -> Iterator[RawDetections]:
    """A model with tiles runs NMS both inside its loop and after it, so its final detections serve as candidates."""
    if model.record.settings.tile:
        for photo, pixels, found in sweep(model.make_detector(device, conf), photos, skipped.append):
            yield RawDetections(photo, _size(pixels), Detections(found.boxes, found.scores, found.classes), Route())
        return
    lowered = with_confidence(model.loaded.proto, model.record, conf)
    if model.record.settings.fixed_camera:  # each photo is looked at whole
        lowered = one_window(model.loaded.with_proto(lowered), model.record)[0].proto
    editor, taps = Editor(lowered), model.record.taps.candidates
    roles = [role for role in ("boxes", "scores", "classes", "mask") if role in taps]
    editor.set_outputs([taps[role] for role in roles])
    content, folder = editor.finish().SerializeToString(), model.loaded.data_folder
    session = open_session(content, data_folder=folder, exact_int8=model.record.may_saturate, **device._asdict())
    preprocessor = make_preprocessor(model.record, model.name)

    def run(batch: list[tuple[Path, np.ndarray]]) -> list[RawDetections]:
        results: list[RawDetections] = []
        for _, group in groupby(batch, lambda pair: pair[1].shape if preprocessor.settings.input == "image" else None):
            paths, pixels = zip(*group, strict=True)
            inputs, routes = zip(*map(preprocessor.prepare, pixels), strict=True)
            outputs = run_session(session, preprocessor.make_feeds(inputs), model.name)
            found = _read_candidates(model.record, conf, dict(zip(roles, outputs, strict=True)))
            results += map(RawDetections, paths, map(_size, pixels), found, routes)
        return results

    usable = keep_usable(preprocessor, model.name, read_ahead(photos, skipped.append), skipped.append)
    for results in map_ahead(run, in_batches(usable, preprocessor.network.batch or 1)):
        yield from results


def _read_candidates(record: Record, conf: float, tensors: Mapping[str, np.ndarray]) -> Iterator[Detections]:
    """Split one run's tensors by image. Their rows are the boxes that `mask` [B,N] marks or, without it, all boxes."""
    assert record.head and record.input
    boxes, images = tensors["boxes"], record.input.batch or 1
    counts = tensors["mask"].reshape(images, -1).sum(axis=1) if "mask" in tensors else [len(boxes) // images] * images
    scores = tensors["scores"].reshape(len(boxes), -1) if len(boxes) else np.zeros((0, 1))
    rows, columns = np.nonzero(scores > 0)
    classes = tensors["classes"].ravel()[rows].astype(int) if "classes" in tensors else columns
    found = Detections(boxes[rows], scores[rows, columns], classes)
    thresholds = class_thresholds(record.settings.at_confidence(conf), record.class_count)
    passing, owners = found.scores > thresholds[classes], np.searchsorted(np.cumsum(counts), rows, side="right")
    return (found[passing & (owners == image)] for image in range(images))


def _size(pixels: np.ndarray) -> Size:
    return pixels.shape[1], pixels.shape[0]
