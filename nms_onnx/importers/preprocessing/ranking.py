"""Comparing ways to read one network, each a head with its preprocessing, on photos."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.running import Runner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference.decode import decode
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.preprocessor import Preprocessor
from nms_onnx.spec.head import Head

Way = TypeVar("Way")
Score = TypeVar("Score")


def rank_on_photos(
    ways: list[Way],
    counts: Sequence[int],
    measure: Callable[[list[Way], int], dict[Way, Score]],
    is_behind: Callable[[Way, dict[Way, Score]], bool] = lambda way, ranking: False,
) -> Iterator[dict[Way, Score]]:
    """Score each way on more photos in turn, and drop those that score clearly worse than the best.

    `measure` scores ways on so many photos, and lists them best first. Each of its rankings is yielded, so that the
    caller can stop once its question is settled.
    """
    for count in counts:
        ranking = measure(ways, count)
        yield ranking
        ways = [way for way in ranking if not is_behind(way, ranking)]


class CandidateFinder:
    """Runs one network on photos, and reads its outputs under several heads."""

    def __init__(self, traced: TracedModel, least_score: float, most: int) -> None:
        self._traced, self._run = traced, Runner(traced, optimise=True)
        self._least_score, self._most = least_score, most

    def find(self, pixels: np.ndarray, heads: Sequence[Head], classes: Sequence[int] = ()) -> list[Detections]:
        """For each head, its best boxes in the photo's pixels, not clipped.

        A box has its best score among `classes`, or among all, and the class 0. Heads that prepare photos alike share
        a run.
        """
        runs, found = {}, []
        for head in heads:
            assert head.preprocessing is not None
            if head.preprocessing not in runs:
                preprocessor = Preprocessor(self._traced.input, head.preprocessing)
                tensor, route = preprocessor.prepare(pixels)
                others = other_feeds(self._traced.proto, self._traced.input.batch or 1)
                runs[head.preprocessing] = (
                    self._run({preprocessor.name: preprocessor.stack([tensor]), **others}),
                    route.ours,
                )
            outputs, placement = runs[head.preprocessing]
            assert placement is not None
            boxes, scores, _ = decode(head, outputs, placement.padded)
            scores = np.fmax.reduce(scores[:, classes or slice(None)], axis=1, initial=0) * np.isfinite(boxes).all(
                axis=1
            )
            best = np.argsort(-scores, kind="stable")[: self._most]
            best = best[scores[best] > self._least_score]
            corners = placement.points_to_source(boxes[best, :4].reshape(-1, 2, 2)).reshape(-1, 4)
            moved = placement.boxes_to_source(boxes[best]) if head.task.rotated else corners
            found.append(Detections(moved, scores[best], np.zeros(len(best))))
        return found
