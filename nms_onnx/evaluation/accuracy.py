"""`evaluate`: scoring models on labelled photos."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import NoneType
from typing import Any, Unpack

import numpy as np

from nms_onnx.core.errors import InputError, Message, expect
from nms_onnx.core.files import PathLike
from nms_onnx.evaluation.average_precision import AveragePrecision, Scorer, summarise
from nms_onnx.evaluation.class_map import ClassMap, map_classes
from nms_onnx.evaluation.coco_matching import IGNORED, RIGHT
from nms_onnx.evaluation.counting import Counts, Quality, check_scored, count_objects
from nms_onnx.evaluation.datasets.dataset import DataSet, Objects
from nms_onnx.evaluation.datasets.labels import Images, open_data_set
from nms_onnx.evaluation.gates import check_comparable, check_limit, list_accuracy_regressions, raise_regressions
from nms_onnx.evaluation.models import Device, EvalModel, Models, by_name, drop_unset, open_models
from nms_onnx.evaluation.overlaps import choose_iou_types, import_mask_api, overlaps_of, pair_up
from nms_onnx.importers.families import HeadSource
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.sweep import sweep
from nms_onnx.spec.keywords import AppendOptions
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.names import NamesSource
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import parse_settings

AP_CONF = 0.001  # AP rewards the low-scoring tail, which a threshold chosen for deployment cuts off


@dataclass(frozen=True)
class ClassAccuracy:
    name: str
    labels: int
    ap: dict[str, AveragePrecision]  # by what is compared: "boxes", "rotated", "masks" or "keypoints"
    quality: Quality


@dataclass(frozen=True)
class Accuracy(AveragePrecision):
    """One model's figures. The inherited ones, from `ap` to `ap_large`, are those of upright boxes."""

    name: str
    rotated: AveragePrecision | None  # these three are None unless both the model and the labels have them
    masks: AveragePrecision | None
    keypoints: AveragePrecision | None
    quality: Quality  # at the model's own thresholds
    conf: float  # its own threshold, for classes that have none of their own
    classes: tuple[ClassAccuracy, ...]
    photos: int
    folder: str  # the deepest one that holds all the photos
    capped: int  # photos on which it returned as many detections as it can
    inexact: int  # photos on which a gpu or npu model reached its cap of candidates or rounds
    skipped_labels: int
    notes: tuple[str, ...]  # what bears on reading the figures
    skipped: tuple[str, ...]  # why each unusable photo was left out
    regressions: tuple[str, ...] = ()  # against the first model, past `max_drop` or `max_class_drop`

    @property
    def by_kind(self) -> dict[str, AveragePrecision]:
        """Its AP by what is compared, with the keys of a class's `ap`."""
        kinds = {"rotated": self.rotated, "boxes": self, "masks": self.masks, "keypoints": self.keypoints}
        return {kind: own for kind, own in kinds.items() if own is not None}


def evaluate(
    models: Models,
    images: Images | None = None,
    labels: PathLike | None = None,
    *,
    data: PathLike | None = None,
    split: str | None = None,
    max_scored: int | None = None,
    max_drop: float | None = None,
    max_class_drop: float | None = None,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    providers: Sequence[str] | str | None = None,
    threads: int | None = None,
    **options: Unpack[AppendOptions],
) -> list[Accuracy]:
    """Measure the AP, precision, recall, F1 and counting error of each of `models`.

    The photos are a `split` of the YOLO data set `data`, or `images` with `labels`: COCO JSON or a folder of YOLO
    files. Any detector that `append` takes will do, and `options` are those of `append`. All models are scored on
    `classes`, or else on every labelled class that any of them has. AP counts up to `max_scored` detections of each
    class in a photo: COCO's is 100, and the default is all that the model returns.

    With `max_drop` or `max_class_drop`, it raises LimitExceeded if a model has lost a class that the first has, or if
    its AP, or that of any class, is lower than the first's by more than so many points.
    """
    expect("max_scored", max_scored, (int, np.integer, NoneType), "a whole number")
    if max_scored is not None and max_scored < 1:
        raise InputError(Message("{--max-scored} cannot be {}: expected 1 or more.", max_scored))
    import_mask_api()
    # `append` would give a model back the classes that it was written without, so these only choose what is scored.
    chosen = parse_settings({"classes": options.pop("classes", None)}).classes
    named, data_set = by_name(models), open_data_set(images, labels, data, split)
    limits = drop_unset(max_drop=max_drop, max_class_drop=max_class_drop)
    for key, limit in limits.items():
        check_limit(key, limit, 0, "points of AP, which runs from 0 to 100, such as 1.5")
        check_comparable(key, len(named))
    opened = open_models(named, drop_unset(head=head, anchors=anchors, names=names, **options))
    maps, device = map_classes(opened, data_set, None if chosen == ("all",) else chosen), Device(providers, threads)
    results = [_Evaluation(*pair, data_set, device, max_scored).run() for pair in zip(opened, maps, strict=True)]
    for new in range(1, len(results)) if limits else ():
        missing = {str(data_set.categories[i]) for i in np.setdiff1d(maps[0].categories, [-1, *maps[new].categories])}
        if chosen in (None, ("all",)):
            missing |= _list_unlabelled_missing(opened[0], maps[0], opened[new])
        found = list_accuracy_regressions(results[0], results[new], missing, max_drop, max_class_drop)
        results[new] = replace(results[new], regressions=tuple(found))
    raise_regressions(results)
    return results


def _list_unlabelled_missing(old: EvalModel, classes: ClassMap, new: EvalModel) -> set[str]:
    """Return the classes of `old` that neither the labels nor `new` have. Only names can tell."""
    if not (old.record.names and new.record.names):
        return set()
    kept = {name.casefold() for name in _list_returned(new.record).values()}
    returned = _list_returned(old.record).items()
    return {name for number, name in returned if classes.categories[number] < 0 and name.casefold() not in kept}


def _list_returned(record: Record) -> dict[int, str]:
    kept = record.settings.classes
    return {number: name for number, name in enumerate(record.names or ()) if kept is None or str(number) in kept}


class _Evaluation:
    """One model's run over the photos."""

    def __init__(self, model: EvalModel, classes: ClassMap, data: DataSet, device: Device, most: int | None) -> None:
        self.model, self.classes, self.data, self.device = model, classes, data, device
        self.settings, self.max_scored = model.record.settings, most
        self.thresholds = class_thresholds(self.settings, len(classes.categories))
        self.scorers = [Scorer(each, len(data.categories)) for each in choose_iou_types(model.head, data)]
        self.counts, self.events, self.skipped = Counts.zero(len(data.categories)), Counter[str](), list[str]()

    def run(self) -> Accuracy:
        detector = self.model.make_detector(self.device, min(AP_CONF, self.settings.conf))
        for photo, pixels, found in sweep(detector, self.data.photos, self.skipped.append):
            objects = self.classes.read_objects(self.data, photo, (pixels.shape[1], pixels.shape[0]), self.skipped)
            if objects is not None:
                self._add(photo, found, self._detect_as_deployed(found, pixels), objects)
        check_scored(self.counts.photos, self.counts.labels.sum(), self.skipped)
        return self._report()

    @cached_property
    def _deployed_detector(self) -> Detector:
        return self.model.make_detector(self.device)

    def _detect_as_deployed(self, found: Detections, pixels: np.ndarray) -> Detections:
        """Return the detections at the model's own thresholds. It runs again only if weaker boxes may have mattered."""
        settings = self.settings
        classes_compete = settings.class_conf and (
            settings.agnostic or settings.groups.shared or found.capped or settings.tile
        )
        if classes_compete or found.inexact or METHODS[settings.method].blends_boxes:
            return self._deployed_detector.detect_upright(pixels)
        passing = found.scores > self.thresholds[found.classes]
        return replace(found[passing], capped=found.capped and bool(passing.all()))

    def _add(self, photo: Path, found: Detections, deployed: Detections, objects: Objects) -> None:
        scored = _keep_best_of_each_class(self.classes.select_detections(found), self.max_scored)
        try:
            overlaps = [overlaps_of(scorer.iou_type, scored, objects) for scorer in self.scorers]
        except InputError as error:
            self.skipped.append(f"{photo}: {error}")
            return
        for scorer, own in zip(self.scorers, overlaps, strict=True):
            scorer.add(scored, objects, own)
        self.events.update(capped=int(found.capped), inexact=int(found.inexact), full=int(deployed.capped))
        deployed = self.classes.select_detections(deployed)
        results = pair_up(self.scorers[0].iou_type, deployed, objects).match(np.arange(len(deployed)))
        counted, right = deployed.classes[results != IGNORED], deployed.classes[results == RIGHT]
        self.counts += count_objects(objects.categories[~objects.crowds], counted, right, len(self.data.categories), 1)

    def _report(self) -> Accuracy:
        tables = {scorer.iou_type.name: scorer.table() for scorer in self.scorers}
        overall = {name: summarise(table) for name, table in tables.items()}
        classes = [
            ClassAccuracy(
                self.classes.names[index],
                int(self.counts.labels[index]),
                {name: summarise(table[[index]]) for name, table in tables.items()},
                self.counts.quality(index),
            )
            for index in np.flatnonzero(self.counts.labels + self.counts.found).tolist()
        ]
        return Accuracy(
            **vars(overall["boxes"]),
            name=self.model.name,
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
            notes=tuple(self._list_notes(overall["boxes"].ap50)),
            skipped=tuple(self.skipped),
        )

    def _list_notes(self, ap50: float | None) -> Iterator[str]:
        yield from (*self.data.notes, *self.classes.notes, *self.model.list_notes())
        extra, kept = self.model.head.task.extra, self.model.record.kept
        if extra and len(self.scorers) == 1:
            yield f"only upright boxes are scored, since the labels have no {extra} like the model's."
        if kept and (kept.conf or 0) > AP_CONF:
            yield f"it drops scores below {kept.conf:g} in a step that cannot be changed, which lowers its AP."
        if self.events["full"]:
            yield (
                f"it returns at most {self.settings.max_det} detections, and reached that on {self.events['full']} "
                "photos even at its own threshold, so objects were lost. " + Message("Raise {--max-det}.")
            )
        if ap50 == 0:
            yield (
                "no detection matches a label. Check that the class names are in the labels' order, and look at a "
                "photo with `nms-onnx detect --draw`."
            )
        if self.events["inexact"]:
            yield Message(
                "at confidence {} it reached {--candidates} or {--rounds} on some photos, which can lower AP.", AP_CONF
            )


def _keep_best_of_each_class(found: Detections, most: int | None) -> Detections:
    if most is None or len(found) <= most:
        return found
    best = [np.flatnonzero(found.classes == number)[:most] for number in np.unique(found.classes)]
    return found[np.sort(np.concatenate(best))]
