"""The options that a model's own selection works with, found by planting scores and watching what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from nms_onnx.finished.probing.flow import holds_nms, within
from nms_onnx.finished.probing.hoisting import cuts_rows
from nms_onnx.finished.probing.rows import OwnRows
from nms_onnx.finished.probing.trial import Trial
from nms_onnx.ir import topology
from nms_onnx.reference import iou, probiou

Planted = list[tuple[int, int, float]]  # box, class, score

CROWD = 4000  # planted scores, to see where a model stops returning rows

_NO_CAP = 100_000
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class OwnRules:
    """None where the file has no such rule, or does not show it."""

    conf: float | None = None
    iou: float | None = None  # None: it suppresses nothing
    max_det: int | None = None
    per_class: int | None = None
    agnostic: bool = False
    multi_label: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """Those of `append` that do the same."""
        options = {"conf": self.conf, "iou": self.iou, "max_det": self.max_det}
        if self.iou is not None:
            options |= {"agnostic": self.agnostic, "multi_label": self.multi_label}
        return {key: value for key, value in options.items() if value is not None}


@dataclass(frozen=True)
class Harness:
    """A model's selection, ready to have scores planted. Classes are numbered as the model returns them."""

    respond: Callable[[Planted], OwnRows]
    boxes: np.ndarray  # [N,4] corners or [N,5] rotated, in pixels
    classes: range
    survivor: int  # a box that is known to come through
    slots: int | None  # the number of rows that the model pads its result to
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def count(self, planted: Planted) -> int:
        return len(self.respond(planted).scores)

    def overlaps(self, box: int) -> np.ndarray:
        """[N]: with every other box."""
        overlaps = np.nan_to_num((probiou if self.boxes.shape[1] == 5 else iou)(self.boxes[box], self.boxes))
        overlaps[box] = 0
        return overlaps

    def some_boxes(self, count: int) -> list[int]:
        return list(self.random.permutation(len(self.boxes))[:count])


def find_rules(trial: Trial, harness: Harness) -> OwnRules:
    first, last = harness.classes[0], harness.classes[-1]
    conf = own_confidence(trial, lambda score: harness.count([(harness.survivor, first, score)]) > 0)
    one, other = _closest_pair(harness)
    threshold = own_iou(trial)
    if threshold is None and harness.count([(one, first, 0.97), (other, first, 0.95)]) == 1:
        threshold = max((value for value in thresholds(trial) if value != conf), default=conf)
    agnostic = first != last and harness.count([(one, first, 0.97), (other, last, 0.95)]) == 1
    two_classes = [(harness.survivor, first, 0.97), (harness.survivor, last, 0.95)]
    multi_label = first != last and harness.count(two_classes) == 2
    pairs = harness.random.integers((0, first), (len(harness.boxes), last + 1), (CROWD, 2))
    crowd = [(box, label, harness.random.uniform(0.9, 1)) for box, label in pairs]
    max_det = harness.slots or own_cap(trial, harness.count(crowd))
    per_class = per_class_cap(trial)
    return OwnRules(conf, threshold, max_det, per_class, agnostic, multi_label)


def repeats_boxes(harness: Harness, scores: np.ndarray) -> bool:
    """Whether several cells vote for each object, given their real `scores` [N,C], so that NMS is needed.

    The boxes that nearly equal a peak's own then add up to 1 to 6 times its score. Trained to need no NMS, or not
    trained at all, they add up to a hundredth of it.
    """
    best = np.nan_to_num(scores).max(axis=1)
    shares: list[float] = []
    while len(shares) < 5 and best.max() > 0:
        peak = int(best.argmax())
        overlaps = harness.overlaps(peak)
        shares.append(scores[overlaps > 0.9, scores[peak].argmax()].sum() / best[peak])
        best[peak] = best[overlaps > 0.4] = 0
    return bool(shares) and bool(np.median(shares) > 0.5)


def thresholds(trial: Trial) -> list[float]:
    """Every constant between 0 and 1 that the tail compares something with, largest first."""
    nodes = [inner for node in trial.flow.tail for inner in within(node)]
    names = [name for node in nodes if node.op_type in _COMPARISONS for name in node.input]
    names += [name for node in trial.flow.suppressors for name in node.input[4:]]
    return sorted({value for value in map(trial.number, names) if value is not None and 0 < value < 1}, reverse=True)


def own_confidence(trial: Trial, comes_through: Callable[[float], bool]) -> float | None:
    return next((value for value in thresholds(trial) if not comes_through(value * 0.97)), None)


def least_score(trial: Trial) -> float | None:
    """The NMS operator's own threshold, for where no score can be planted."""
    values = [trial.number(node.input[4]) for node in trial.flow.suppressors if len(node.input) > 4]
    return next((value for value in values if value is not None and 0 < value < 1), None)


def own_iou(trial: Trial) -> float | None:
    values = [trial.number(node.input[3]) if len(node.input) > 3 else 0.0 for node in trial.flow.suppressors]
    return values[-1] if values else None


def own_cap(trial: Trial, returned: int) -> int | None:
    """The most rows that the model returns: the lowest cap in its last step that lets `returned` rows through."""
    flow = trial.flow
    last = [node for node in flow.choosers if holds_nms(node)] or flow.choosers
    after = flow.downstream(name for node in last for name in node.output)
    names = [node.input[2] for node in flow.suppressors if len(node.input) > 2 and not _is_by_class(trial, node)]
    for node in flow.tail:
        if node.output[0] in after and node.op_type == "TopK":
            names += topology.upstream(flow.made_by, node.input[1:], stop=flow.live)
        elif node.output[0] in after and cuts_rows(trial, node):
            names += topology.upstream(flow.made_by, node.input[2:3], stop=flow.live)
    constants = [trial.number(name) for name in names if name not in flow.chosen]
    return min((int(cap) for cap in constants if cap and max(returned, 1) <= cap < _NO_CAP), default=None)


def _is_by_class(trial: Trial, suppressor: NodeProto) -> bool:
    return trial.shape(suppressor.input[1])[1:2] > (1,)


def per_class_cap(trial: Trial) -> int | None:
    by_class = [node for node in trial.flow.suppressors if _is_by_class(trial, node)]
    cap = trial.number(by_class[0].input[2]) if by_class and len(by_class[0].input) > 2 else None
    return None if cap is None else int(cap)


def _closest_pair(harness: Harness) -> tuple[int, int]:
    overlaps = {box: harness.overlaps(box) for box in harness.some_boxes(48)}
    box = max(overlaps, key=lambda box: overlaps[box].max())
    return box, int(overlaps[box].argmax())
