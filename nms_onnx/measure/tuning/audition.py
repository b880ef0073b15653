"""How well each of several ways to read one network fits the labels of the same photos."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from nms_onnx.arrays.batched import batched_nms
from nms_onnx.base.errors import InputError
from nms_onnx.base.progress import track
from nms_onnx.datasets.dataset import DataSet, Objects
from nms_onnx.datasets.matching import match_names
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.running import Runner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.measure.counting import NOT_COUNTED, RIGHT, claim, find_fits
from nms_onnx.measure.overlaps import measures_for
from nms_onnx.media.photos import read_photo
from nms_onnx.reference.decode import Decoded, decode
from nms_onnx.reference.preprocess import Placement
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.intake import Intake
from nms_onnx.spec.head import Head

_CHANCE = 0.25  # over the root of the photos seen: the lead that preprocessing unknown in a model's family must have
_OVERLAPS = (0.5, 0.6, 0.7, 0.8, 0.9)  # the higher ones tell anchor sets apart
_LEAST_SCORE, _MOST_CANDIDATES = 0.05, 1000


@dataclass
class Entrant:
    head: Head
    is_known: bool  # its family is trained with this preprocessing
    photos: int = 0
    labels: int = 0
    scores: list[np.ndarray] = field(default_factory=list)
    verdicts: list[np.ndarray] = field(default_factory=list)  # each [overlaps,detections]

    @property
    def fit(self) -> float:
        verdicts = np.hstack(self.verdicts)[:, np.argsort(-np.concatenate(self.scores), kind="stable")]
        right, found = np.cumsum(verdicts == RIGHT, axis=1), np.cumsum(verdicts != NOT_COUNTED, axis=1)
        return float((2 * right / np.maximum(found + self.labels, 1)).mean(axis=0).max(initial=0))

    @property
    def standing(self) -> float:
        return self.fit * (1 if self.is_known else 1 - _CHANCE / self.photos**0.5)


class Audition:
    """Runs entrants on photos spread over the data set. Those that prepare photos alike share the network's runs."""

    def __init__(self, traced: TracedModel, data: DataSet, names: Sequence[str]) -> None:
        self._class_count, self._labelled = len(names), list(match_names(data, names))
        self._traced, self._data, self._session = traced, data, Runner(traced, optimise=True)
        self._photos = iter(np.random.default_rng(0).permutation(len(data.photos)).tolist())
        self._scenes: list[tuple[int, Objects]] = []

    def show(self, entrants: Sequence[Entrant], count: int) -> None:
        """Go on until each has seen `count` photos with labels, or all that there are."""
        self._find_scenes(count)
        for number in track(range(min(each.photos for each in entrants), len(self._scenes)), "Trying ways to read it"):
            index, objects = self._scenes[number]
            pixels = read_photo(self._data.photos[index])
            due = sorted(
                (each for each in entrants if each.photos == number), key=lambda each: str(each.head.preprocessing)
            )
            for steps, group in groupby(due, lambda each: each.head.preprocessing):
                assert steps
                self._show_photo(list(group), Intake(self._traced.input, steps), pixels, objects)

    def _find_scenes(self, count: int) -> None:
        while len(self._scenes) < count and (index := next(self._photos, None)) is not None:
            with suppress(InputError):  # the main run reports it
                photo = self._data.photos[index]
                height, width, _ = read_photo(photo).shape
                objects = self._data.objects(photo, (width, height))
                if len(objects.boxes):
                    self._scenes.append((index, objects._replace(categories=np.zeros_like(objects.categories))))
        if not self._scenes:
            raise InputError("no photo that can be read has a labelled object. Use other photos or labels.")

    def _show_photo(self, entrants: Sequence[Entrant], intake: Intake, pixels: np.ndarray, objects: Objects) -> None:
        loaded, (tensor, route) = self._traced, intake.prepare(pixels)
        assert route.ours
        feeds = {intake.name: intake.stack([tensor]), **other_feeds(loaded.proto, intake.network.batch or 1)}
        outputs = self._session(feeds)
        for entrant in entrants:
            decoded = decode(entrant.head, outputs, route.ours.padded)
            if self._labelled and decoded.scores.shape[1] == self._class_count:  # what nobody labelled is no mistake
                decoded = decoded._replace(scores=decoded.scores[:, self._labelled])
            found = _detections(decoded, route.ours)
            measure, everyone = measures_for(entrant.head, self._data)[0], np.arange(len(found))
            verdicts = [claim(find_fits(measure, found, objects, least), everyone, len(found)) for least in _OVERLAPS]
            entrant.scores.append(found.scores)
            entrant.verdicts.append(np.array(verdicts))
            entrant.labels += int(np.count_nonzero(~objects.crowds))
            entrant.photos += 1


def _detections(decoded: Decoded, placement: Placement) -> Detections:
    """Classes are left out: a wrong reading misplaces or misses objects, whatever their names."""
    scores = np.fmax.reduce(decoded.scores, axis=1, initial=0)
    rows = np.flatnonzero(scores > _LEAST_SCORE)
    rows = rows[np.argsort(-scores[rows], kind="stable")[:_MOST_CANDIDATES]]
    rows = rows[batched_nms(decoded.boxes[rows], scores[rows])]
    return Detections(placement.boxes_to_source(decoded.boxes[rows]), scores[rows], np.zeros(len(rows)))
