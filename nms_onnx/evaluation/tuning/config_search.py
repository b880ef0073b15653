"""Letting labels choose what a file leaves open: its head among the known anchor sets, and its preprocessing."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.console import track
from nms_onnx.core.errors import InputError
from nms_onnx.evaluation.coco_matching import IGNORED, RIGHT
from nms_onnx.evaluation.datasets.dataset import DataSet, Objects
from nms_onnx.evaluation.datasets.matching import match_names
from nms_onnx.evaluation.overlaps import choose_iou_types, pair_up
from nms_onnx.evaluation.tuning.report import ScoredConfig
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.preprocessing.choice import KEYS, choose_preprocessing
from nms_onnx.importers.preprocessing.ranking import CandidateFinder, rank_on_photos
from nms_onnx.importers.preprocessing.scalings import apply_scaling, usual_scalings
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.importers.request import Request
from nms_onnx.importers.signatures import find_family
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.runtime.arrays.batched import batched_nms
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.spec.head import COMMON_PREPROCESSING, Fit, Head, Preprocessing
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.settings import Settings

# The photos seen by the end of each round, and the share of the best score that it takes to stay in.
_ROUNDS = {3: 0.4, 8: 0.75, 24: 0.9, 64: 1.0}
_FEWEST_PHOTOS = 8
_LEAST_FIT = 0.03  # a sound detector has about 0.4
_CHANCE = 0.25  # over the root of the photos seen: the lead that preprocessing unknown in a model's family must have
_OVERLAPS = (0.5, 0.6, 0.7, 0.8, 0.9)  # the higher ones tell anchor sets apart
_LEAST_SCORE, _MOST_CANDIDATES = 0.05, 1000


@dataclass(eq=False)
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


def choose_config(found: LoadedModel, request: Request, data: DataSet) -> tuple[dict[str, Any], list[ScoredConfig]]:
    """Return options of `append` for what the file leaves open, and the configs that were compared, best first."""
    settings, unknown = request.over(), None
    try:
        detector = import_detector(found, dataclasses.replace(request, needs_preprocessing=False))
        traced, findings = detector.network, [detector.finding]
    except UnknownHead as error:
        traced, findings, unknown = error.network, error.fitting, error
    configs = [each for finding in findings for each in _list_configs(traced, finding, settings)]
    if unknown and not configs:
        raise unknown
    if len(configs) < 2 and not unknown:
        return {}, []
    given_names = request.names.for_classes(findings[0].head.scores.classes or 1) if request.names else None
    best = ConfigSearch(traced, data, given_names or stored_names(found.metadata) or ()).find_best(configs)
    if not unknown and best.head.preprocessing == _choose_without_labels(traced, findings[0], settings):
        return {}, []
    if best.fit < _LEAST_FIT:
        raise InputError(
            f"{traced.label} finds none of the labelled objects, however it is read. Check that the labels are of "
            "what it detects, or describe its outputs in a file: see docs/heads.md."
        )
    options = {"head": best.head.name} if unknown else {}
    options |= {key: getattr(best.head.preprocessing, key) for key in KEYS}
    configs.sort(key=lambda each: (-each.photos, -each.score))
    return options, [ScoredConfig(c.head.name, str(c.head.preprocessing), 100 * c.fit, c.photos) for c in configs]


class ConfigSearch:
    """Scores configs on photos drawn from all over the data set."""

    def __init__(self, traced: TracedModel, data: DataSet, names: Sequence[str]) -> None:
        self._class_count, self._labelled_classes = len(names), list(match_names(data, names))
        self._data, self._finder = data, CandidateFinder(traced, _LEAST_SCORE, _MOST_CANDIDATES)
        self._photos, self._asked = self._sample_photos(), 0

    def find_best(self, configs: list[Config]) -> Config:
        """The search ends early if the best has its family's preprocessing, and no other has that or a better fit."""
        for ranking in rank_on_photos(configs, list(_ROUNDS), self._measure, self._is_behind):
            best, *others = (each for each in ranking if not self._is_behind(each, ranking))
            is_open = any(each.is_known or not best.is_known or each.fit > best.fit for each in others)
            if self._asked >= _FEWEST_PHOTOS and not is_open:
                break
        return best

    def _measure(self, configs: list[Config], count: int) -> dict[Config, float]:
        for photo, objects in track(list(islice(self._photos, count - self._asked)), "Trying ways to read it"):
            self._add_photo(configs, read_photo(photo), objects)
        self._asked = count
        if not configs[0].photos:
            raise InputError("no photo that can be read has a labelled object. Use other photos or labels.")
        return {each: each.score for each in sorted(configs, key=lambda each: -each.score)}

    def _is_behind(self, config: Config, ranking: dict[Config, float]) -> bool:
        return ranking[config] < _ROUNDS[self._asked] * max(ranking.values())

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
        """NMS and matching ignore class, since a wrong config misplaces or misses objects whatever their names."""
        heads = [each.head for each in configs]
        # An object of a class that nobody labelled is no mistake.
        classes = self._labelled_classes if all(x.scores.classes == self._class_count for x in heads) else []
        for config, found in zip(configs, self._finder.find(pixels, heads, classes), strict=True):
            found = found[batched_nms(found.boxes, found.scores)]
            if not config.head.task.rotated:
                found = dataclasses.replace(found, boxes=found.boxes.clip(0, pixels.shape[1::-1] * 2))
            pairs = pair_up(choose_iou_types(config.head, self._data)[0], found, objects)
            config.scores.append(found.scores)
            config.results.append(np.array([pairs.match(np.arange(len(found)), least) for least in _OVERLAPS]))
            config.labels += int(np.count_nonzero(~objects.crowds))
            config.photos += 1


def _list_configs(traced: TracedModel, finding: Finding, settings: Settings) -> Iterator[Config]:
    """Yield the head with its family's preprocessing, and then with each usual one. What the user gave holds in all."""
    known = list(find_family(traced, finding).forms)
    if chosen := _choose_without_labels(traced, finding, settings):  # the weights or the graph may point to another
        known.insert(0, chosen)
    bases = known[:1] or [replace(COMMON_PREPROCESSING, fit=fit) for fit in get_args(Fit)]
    others = [
        apply_scaling(replace(base, channels=channels), scaling)
        for base, channels in product(bases, ("rgb", "bgr")[: traced.input.channels])
        for scaling in usual_scalings(channels)
    ]
    seen: set[Preprocessing | None] = set()
    for form in known[:1] if finding.preprocessing_given else [*known, *others]:
        missing = {key: getattr(form, key) for key in KEYS if getattr(settings, key) is None}
        with suppress(InputError):  # such as scaled pixels for a uint8 input
            steps = choose_preprocessing(traced, finding, replace(settings, **missing)).preprocessing
            if steps not in seen:
                seen.add(steps)
                yield Config(replace(finding.head, preprocessing=steps), form in known)


def _choose_without_labels(traced: TracedModel, finding: Finding, settings: Settings) -> Preprocessing | None:
    with suppress(InputError):
        return choose_preprocessing(traced, finding, settings).preprocessing
    return None
