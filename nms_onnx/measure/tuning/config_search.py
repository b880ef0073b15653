"""Letting labels choose what a file leaves open: its head among the known anchor sets, and its preprocessing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, islice, product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from nms_onnx.arrays.batched import batched_nms
from nms_onnx.base.errors import InputError
from nms_onnx.base.progress import track
from nms_onnx.datasets.dataset import DataSet, Objects
from nms_onnx.datasets.matching import match_names
from nms_onnx.heads.recognition import Finding, UnknownHead, recognise
from nms_onnx.host.inputs import other_feeds
from nms_onnx.host.probe import Probe, run
from nms_onnx.ir.topology import metadata_of
from nms_onnx.measure.coco_matching import IGNORED, RIGHT
from nms_onnx.measure.overlaps import choose_iou_types, pair_up
from nms_onnx.measure.tuning.report import ScoredConfig
from nms_onnx.media.photos import read_photo
from nms_onnx.passes.prepare import prepare
from nms_onnx.pipeline.opening import Opened
from nms_onnx.pipeline.request import Request
from nms_onnx.preprocessing.choice import KEYS, choose_preprocessing
from nms_onnx.preprocessing.forms import rescaled, usual_scalings
from nms_onnx.reference.decode import Decoded, decode
from nms_onnx.reference.preprocess import Placement
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.intake import Intake
from nms_onnx.spec.head import COMMON_PREPROCESSING, Fit, Head, Preprocessing
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.settings import Settings

# The photos seen by the end of each round, and the share of the best score that it takes to stay in.
_ROUNDS = ((3, 0.4), (8, 0.75), (24, 0.9), (64, 1.0))
_FEWEST_PHOTOS = 8
_LEAST_FIT = 0.03  # a sound detector has about 0.4
_CHANCE = 0.25  # over the root of the photos seen: the lead that preprocessing unknown in a model's family must have
_OVERLAPS = (0.5, 0.6, 0.7, 0.8, 0.9)  # the higher ones tell anchor sets apart
_LEAST_SCORE, _MOST_CANDIDATES = 0.05, 1000


@dataclass
class Config:
    """A head with its preprocessing, and its detections on the photos that it has seen."""

    head: Head
    is_known: bool  # its family is trained with this preprocessing
    photos: int = 0
    labels: int = 0
    scores: list[np.ndarray] = field(default_factory=list)
    results: list[np.ndarray] = field(default_factory=list)  # each [overlaps,detections]

    @property
    def fit(self) -> float:
        """F1 from 0 to 1 at the best confidence threshold, as a mean over the overlaps."""
        results = np.hstack(self.results)[:, np.argsort(-np.concatenate(self.scores), kind="stable")]
        right, found = np.cumsum(results == RIGHT, axis=1), np.cumsum(results != IGNORED, axis=1)
        return float((2 * right / np.maximum(found + self.labels, 1)).mean(axis=0).max(initial=0))

    @property
    def score(self) -> float:
        return self.fit * (1 if self.is_known else 1 - _CHANCE / self.photos**0.5)


def choose_config(opened: Opened, request: Request, data: DataSet) -> tuple[dict[str, Any], list[ScoredConfig]]:
    """Return options of `append` for what the file leaves open, and the configs that were compared, best first."""
    probe, unknown = prepare(opened.host, opened.settings, []), None
    try:
        findings = [opened.finding or recognise(probe, request.head, request.anchors)]
    except UnknownHead as error:
        findings, unknown = error.fitting, error
    configs = [each for finding in findings for each in _list_configs(probe, finding, opened.settings)]
    if unknown and not configs:
        raise unknown
    if len(configs) < 2 and not unknown:
        return {}, []
    given_names = request.names.for_classes(findings[0].head.scores.classes or 1) if request.names else None
    names = given_names or stored_names(metadata_of(opened.host.proto)) or ()
    best = ConfigSearch(probe, data, names).find_best(configs)
    if not unknown and best.head.preprocessing == _choose_without_labels(probe, findings[0], opened.settings):
        return {}, []
    if best.fit < _LEAST_FIT:
        raise InputError(
            f"{probe.host.label} finds none of the labelled objects, however it is read. Check that the labels are of "
            "what it detects, or describe its outputs in a file: see docs/heads.md."
        )
    options = {"head": best.head.name} if unknown else {}
    options |= {key: getattr(best.head.preprocessing, key) for key in KEYS}
    configs.sort(key=lambda each: (-each.photos, -each.score))
    return options, [ScoredConfig(c.head.name, str(c.head.preprocessing), 100 * c.fit, c.photos) for c in configs]


class ConfigSearch:
    """Scores configs on photos drawn from all over the data set. Those with equal preprocessing share each run."""

    def __init__(self, probe: Probe, data: DataSet, names: Sequence[str]) -> None:
        self._class_count, self._labelled_classes = len(names), list(match_names(data, names))
        self._probe, self._data, self._session = probe, data, probe.host.session()

    def find_best(self, configs: Sequence[Config]) -> Config:
        """Score each config on more photos in turn, and drop those that score clearly worse than the best.

        The search ends early if the best has its family's preprocessing, and no other has that or a better fit.
        """
        photos, seen = self._sample_photos(), 0
        for count, share in _ROUNDS:
            for photo, objects in track(list(islice(photos, count - seen)), "Trying ways to read it"):
                self._add_photo(configs, read_photo(photo), objects)
            if not configs[0].photos:
                raise InputError("no photo that can be read has a labelled object. Use other photos or labels.")
            best, seen = max(configs, key=lambda each: each.score), count
            configs = [each for each in configs if each.score >= share * best.score]
            others = [each for each in configs if each is not best]
            is_open = any(each.is_known or not best.is_known or each.fit > best.fit for each in others)
            if count >= _FEWEST_PHOTOS and not is_open:
                break
        return best

    def _sample_photos(self) -> Iterator[tuple[Path, Objects]]:
        """Yield the photos that have labels, in a fixed random order, with all their objects in one category."""
        for index in np.random.default_rng(0).permutation(len(self._data.photos)).tolist():
            with suppress(InputError):  # the main run reports it
                photo = self._data.photos[index]
                height, width, _ = read_photo(photo).shape
                objects = self._data.objects(photo, (width, height))
                if len(objects.boxes):
                    yield photo, objects._replace(categories=np.zeros_like(objects.categories))

    def _add_photo(self, configs: Sequence[Config], pixels: np.ndarray, objects: Objects) -> None:
        host, ordered = self._probe.host, sorted(configs, key=lambda each: str(each.head.preprocessing))
        for steps, group in groupby(ordered, lambda each: each.head.preprocessing):
            assert steps
            intake = Intake(self._probe.network, steps)
            tensor, route = intake.prepare(pixels)
            assert route.ours
            feeds = {intake.name: intake.stack([tensor]), **other_feeds(host.proto, intake.network.batch or 1)}
            outputs = run(host, self._session, feeds)
            for config in group:
                found = self._detect(decode(config.head, outputs, route.ours.padded), route.ours)
                pairs = pair_up(choose_iou_types(config.head, self._data)[0], found, objects)
                config.scores.append(found.scores)
                config.results.append(np.array([pairs.match(np.arange(len(found)), least) for least in _OVERLAPS]))
                config.labels += int(np.count_nonzero(~objects.crowds))
                config.photos += 1

    def _detect(self, decoded: Decoded, placement: Placement) -> Detections:
        """Run NMS with no regard to class, since a wrong config misplaces or misses objects whatever their names."""
        scores = decoded.scores
        if self._labelled_classes and scores.shape[1] == self._class_count:  # what nobody labelled is no mistake
            scores = scores[:, self._labelled_classes]
        scores = np.fmax.reduce(scores, axis=1, initial=0)
        rows = np.flatnonzero(scores > _LEAST_SCORE)
        rows = rows[np.argsort(-scores[rows], kind="stable")[:_MOST_CANDIDATES]]
        rows = rows[batched_nms(decoded.boxes[rows], scores[rows])]
        return Detections(placement.boxes_to_source(decoded.boxes[rows]), scores[rows], np.zeros(len(rows)))


def _list_configs(probe: Probe, finding: Finding, settings: Settings) -> Iterator[Config]:
    """Yield the head with its family's preprocessing, and then with each usual one. What the user gave holds in all."""
    known = list(finding.preprocessings)
    if chosen := _choose_without_labels(probe, finding, settings):  # the weights or the graph may point to another
        known.insert(0, chosen)
    bases = known[:1] or [replace(COMMON_PREPROCESSING, fit=fit) for fit in get_args(Fit)]
    others = [
        rescaled(replace(base, channels=channels), scaling)
        for base, channels in product(bases, ("rgb", "bgr")[: probe.network.channels])
        for scaling in usual_scalings(channels)
    ]
    seen: set[Preprocessing | None] = set()
    for form in known[:1] if finding.preprocessing_given else [*known, *others]:
        missing = {key: getattr(form, key) for key in KEYS if getattr(settings, key) is None}
        with suppress(InputError):  # such as scaled pixels for a uint8 input
            steps = choose_preprocessing(probe, finding, replace(settings, **missing)).preprocessing
            if steps not in seen:
                seen.add(steps)
                yield Config(replace(finding.head, preprocessing=steps), form in known)


def _choose_without_labels(probe: Probe, finding: Finding, settings: Settings) -> Preprocessing | None:
    with suppress(InputError):
        return choose_preprocessing(probe, finding, settings).preprocessing
    return None
