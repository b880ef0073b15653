"""Scoring models on labelled photos."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import NoneType
from typing import Any, Unpack

import numpy as np

from nms_onnx.base.errors import InputError, expect, in_callers_words
from nms_onnx.base.files import PathLike
from nms_onnx.datasets.dataset import DataSet, Objects
from nms_onnx.datasets.labels import Images, open_data_set
from nms_onnx.heads.files import HeadSource
from nms_onnx.measure.average_precision import Scorer, summarise
from nms_onnx.measure.counting import no_tally, tally
from nms_onnx.measure.labelled import ClassMap, check_scored, class_maps, class_notes, photo_labels
from nms_onnx.measure.naming import Models, by_name
from nms_onnx.measure.overlaps import measures_for, overlaps_of, scoring_library
from nms_onnx.measure.reports import Accuracy, ClassAccuracy
from nms_onnx.measure.subjects import Subject, given_options, open_subjects
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.sweep import sweep
from nms_onnx.spec.keywords import AppendOptions
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.names import NamesSource
from nms_onnx.verification.tapping import with_confidence

CONFIDENCE = 0.001  # AP rewards the low-scoring tail, which a threshold chosen for deployment cuts off


def evaluate(
    models: Models,
    images: Images | None = None,
    labels: PathLike | None = None,
    *,
    data: PathLike | None = None,
    split: str | None = None,
    max_scored: int | None = None,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    providers: Sequence[str] | str | None = None,
    threads: int | None = None,
    **options: Unpack[AppendOptions],
) -> list[Accuracy]:
    """AP, precision, recall, F1 and counting error of each of `models`, on the classes that all of them have.

    The photos are a `split` of the YOLO data set `data`, or `images` with `labels`: COCO JSON or a folder of YOLO
    files. Any detector that `append` takes will do, and `options` are those of `append`. AP counts up to
    `max_scored` detections of each class in a photo: COCO's is 100, and the default is all that the model returns.
    """
    expect("max_scored", max_scored, (int, np.integer, NoneType), "a whole number")
    if max_scored is not None and max_scored < 1:
        raise InputError(f"--max-scored cannot be {max_scored}: expected 1 or more.")
    scoring_library()
    # Everything that can be refused is, before the first model's long run.
    named, data_set = by_name(models), open_data_set(images, labels, data, split)
    subjects = open_subjects(named, given_options(head=head, anchors=anchors, names=names, **options))
    pairs = zip(subjects, class_maps(subjects, data_set), strict=True)
    return [_Trial(subject, classes, data_set, providers, threads, max_scored).run() for subject, classes in pairs]


def _best_of_each_class(found: Detections, most: int | None) -> Detections:
    if most is None or len(found) <= most:
        return found
    best = [np.flatnonzero(found.classes == number)[:most] for number in np.unique(found.classes)]
    return found[np.sort(np.concatenate(best))]


class _Trial:
    """One model's run over the photos."""

    def __init__(
        self,
        subject: Subject,
        classes: ClassMap,
        data: DataSet,
        providers: Sequence[str] | str | None,
        threads: int | None,
        max_scored: int | None,
    ) -> None:
        self.subject, self.classes, self.data, self.device = subject, classes, data, (providers, threads)
        self.settings, self.max_scored = subject.record.settings, max_scored
        self.thresholds = class_thresholds(self.settings, len(classes.places))
        self.measures = measures_for(subject.head, data)
        self.scorers = [Scorer(measure, len(data.categories)) for measure in self.measures]
        self.counts, self.events, self.skipped = no_tally(len(data.categories)), Counter[str](), list[str]()

    def run(self) -> Accuracy:
        lowered = with_confidence(self.subject.host.proto, self.subject.record, min(CONFIDENCE, self.settings.conf))
        detector = self.subject.detector(lowered, *self.device)
        for photo, pixels, found in sweep(detector, self.data.photos, self.skipped.append):
            objects = photo_labels(
                self.data, self.classes, photo, (pixels.shape[1], pixels.shape[0]), self.skipped.append
            )
            if objects is not None:
                self._add(photo, found, self._as_deployed(found, pixels), objects)
        check_scored(self.counts.photos, self.counts.labels.sum(), self.skipped)
        return self._report()

    @cached_property
    def _unchanged(self) -> Detector:
        return self.subject.detector(self.subject.host.proto, *self.device)

    def _as_deployed(self, found: Detections, pixels: np.ndarray) -> Detections:
        """The detections at the model's own thresholds. It runs again only if weaker boxes could have changed them."""
        settings = self.settings
        classes_compete = settings.class_conf and (settings.agnostic or found.capped or settings.tile)
        if classes_compete or found.inexact or METHODS[settings.method].blends_boxes:
            return self._unchanged(pixels)
        passing = found.scores > self.thresholds[found.classes]
        return replace(found[passing], capped=found.capped and bool(passing.all()))

    def _add(self, photo: Path, found: Detections, deployed: Detections, objects: Objects) -> None:
        scored = _best_of_each_class(self.classes.detections(found), self.max_scored)
        try:
            overlaps = [overlaps_of(measure, scored, objects) for measure in self.measures]
        except InputError as error:
            self.skipped.append(f"{photo}: {error}")
            return
        for scorer, own in zip(self.scorers, overlaps, strict=True):
            scorer.add(scored, objects, own)
        self.counts += tally(self.measures[0], self.classes.detections(deployed), objects, len(self.data.categories))
        self.events.update(capped=int(found.capped), inexact=int(found.inexact), full=int(deployed.capped))

    def _report(self) -> Accuracy:
        tables = {scorer.measure.name: scorer.table() for scorer in self.scorers}
        overall = {name: summarise(table) for name, table in tables.items()}
        classes = [
            ClassAccuracy(
                str(self.data.categories[place]),
                int(self.counts.labels[place]),
                {name: summarise(table[[place]]) for name, table in tables.items()},
                self.counts.quality(place),
            )
            for place in np.flatnonzero(self.counts.labels + self.counts.found).tolist()
        ]
        return Accuracy(
            **vars(overall["boxes"]),
            name=self.subject.name,
            rotated=overall.get("rotated"),
            masks=overall.get("masks"),
            keypoints=overall.get("keypoints"),
            quality=self.counts.quality(),
            conf=self.settings.conf,
            classes=tuple(classes),
            photos=self.counts.photos,
            folder=str(self.data.find_folder()),
            capped=self.events["capped"],
            inexact=self.events["inexact"],
            skipped_labels=self.data.skipped_labels,
            notes=tuple(map(in_callers_words, self._notes(overall["boxes"].ap50))),
            skipped=tuple(self.skipped),
        )

    def _notes(self, ap50: float | None) -> Iterator[str]:
        yield from self.data.notes
        yield from class_notes(self.subject, self.classes, self.data)
        yield from self.subject.notes
        extra, cap = self.subject.head.task.extra, self.settings.max_det
        if extra and len(self.measures) == 1:
            yield f"only upright boxes are scored, since the labels have no {extra} like the model's."
        kept = self.subject.record.kept
        if kept and (kept.conf or 0) > CONFIDENCE:
            yield f"it drops scores below {kept.conf:g} in a step that cannot be changed, which lowers its AP."
        if self.events["full"]:
            yield (
                f"it returns at most {cap} detections, and reached that on {self.events['full']} photos even at "
                "its own threshold, so objects were lost. Raise --max-det."
            )
        if ap50 == 0:
            yield (
                "no detection matches a label. Check that the class names are in the labels' order, and look at a "
                "photo with `nms-onnx detect --draw`."
            )
        if self.events["inexact"]:
            yield f"at confidence {CONFIDENCE} it reached --candidates or --rounds on some photos, which can lower AP."
