"""The options that a model's own selection works with, found by planting scores and watching what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from nms_onnx.core import limits
from nms_onnx.importers.end2end.dataflow import holds_nms
from nms_onnx.importers.end2end.hoisting import cuts_rows
from nms_onnx.importers.end2end.rows import MARK_TOLERANCE
from nms_onnx.importers.end2end.tail import Tail, Unreadable
from nms_onnx.ir import topology
from nms_onnx.ir.operators import COMPARISONS
from nms_onnx.reference import confidence_filter, greedy_nms, iou, probiou
from nms_onnx.reference.matching import match_detections, nearness
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.settings import Settings

Planted = list[tuple[int, int, float]]  # box, class, score

CROWD = 4000  # planted scores, to see where a model stops returning rows

_NO_CAP = limits.MAX_DETECTIONS
_PAIR_TRIALS = 6
_LEAST_AGREEMENT = 0.9  # NMS in the file may round an overlap at the threshold the other way, or break ties otherwise
_SAME_BOX = nearness(absolute=0.1, relative=2e-3)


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

    respond: Callable[[Planted], Detections]
    boxes: np.ndarray  # [N,4] corners or [N,5] rotated, in pixels
    classes: range
    survivor: int  # a box that is known to come through
    most_rows: Callable[[Planted], tuple[int, bool]]  # with nothing suppressed; and whether it always pads to that
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def count(self, planted: Planted) -> int:
        return len(self.respond(planted))

    def overlaps(self, box: int) -> np.ndarray:
        """[N]: with every other box."""
        overlaps = np.nan_to_num((probiou if self.boxes.shape[1] == 5 else iou)(self.boxes[box], self.boxes))
        overlaps[box] = 0
        return overlaps

    def some_boxes(self, count: int) -> list[int]:
        return list(self.random.permutation(len(self.boxes))[:count])


def find_rules(tail: Tail, harness: Harness) -> OwnRules:
    first, last = harness.classes[0], harness.classes[-1]
    conf = own_confidence(tail, lambda score: harness.count([(harness.survivor, first, score)]) > 0)
    one, other = _closest_pair(harness)
    threshold = own_iou(tail)
    if threshold is None and harness.count([(one, first, 0.97), (other, first, 0.95)]) == 1:
        threshold = max((value for value in thresholds(tail) if value != conf), default=conf)
    agnostic = first != last and harness.count([(one, first, 0.97), (other, last, 0.95)]) == 1
    two_classes = [(harness.survivor, first, 0.97), (harness.survivor, last, 0.95)]
    multi_label = first != last and harness.count(two_classes) == 2
    pairs = harness.random.integers((0, first), (len(harness.boxes), last + 1), (CROWD, 2))
    crowd = [(box, label, harness.random.uniform(0.9, 1)) for box, label in pairs]
    most, is_padded = harness.most_rows(crowd)
    max_det = min(most, _NO_CAP) if is_padded else own_cap(tail, most)
    per_class = per_class_cap(tail)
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


def thresholds(tail: Tail) -> list[float]:
    """Every constant between 0 and 1 that the tail compares something with, largest first."""
    nodes = [inner for node in tail.flow.tail for inner in topology.within(node)]
    names = [name for node in nodes if node.op_type in COMPARISONS for name in node.input]
    names += [name for node in tail.flow.suppressors for name in node.input[4:]]
    return sorted({value for value in map(tail.number, names) if value is not None and 0 < value < 1}, reverse=True)


def own_confidence(tail: Tail, comes_through: Callable[[float], bool]) -> float | None:
    return next((value for value in thresholds(tail) if not comes_through(value * 0.97)), None)


def least_score(tail: Tail) -> float | None:
    """The NMS operator's own threshold, for where no score can be planted."""
    values = [tail.number(node.input[4]) for node in tail.flow.suppressors if len(node.input) > 4]
    return next((value for value in values if value is not None and 0 < value < 1), None)


def own_iou(tail: Tail) -> float | None:
    values = [tail.number(node.input[3]) if len(node.input) > 3 else 0.0 for node in tail.flow.suppressors]
    return values[-1] if values else None


def own_cap(tail: Tail, returned: int) -> int | None:
    """The most rows that the model returns, given that it `returned` so many for a crowd.

    That is the lowest cap after its NMS that lets them through, or a shortlist before it that has just that length.
    """
    flow = tail.flow
    last = [node for node in flow.selection_nodes if holds_nms(node)] or flow.selection_nodes
    after = flow.downstream(name for node in last for name in node.output)
    caps = {tail.number(x.input[2]) for x in flow.suppressors if len(x.input) > 2 and not _is_by_class(tail, x)}
    for node in (node for node in flow.tail if node.op_type == "TopK" or cuts_rows(tail, node)):
        count = node.input[1 if node.op_type == "TopK" else 2]
        numbers = set(map(tail.number, topology.upstream(flow.made_by, [count], stop=flow.live) - flow.chosen))
        caps |= numbers if node.output[0] in after else numbers & {returned}
    return min((int(cap) for cap in caps if cap and max(returned, 1) <= cap < _NO_CAP), default=None)


def _is_by_class(tail: Tail, suppressor: NodeProto) -> bool:
    return tail.shape(suppressor.input[1])[1:2] > (1,)


def per_class_cap(tail: Tail) -> int | None:
    by_class = [node for node in tail.flow.suppressors if _is_by_class(tail, node)]
    cap = tail.number(by_class[0].input[2]) if by_class and len(by_class[0].input) > 2 else None
    return None if cap is None else int(cap)


def _closest_pair(harness: Harness) -> tuple[int, int]:
    overlaps = {box: harness.overlaps(box) for box in harness.some_boxes(48)}
    box = max(overlaps, key=lambda box: overlaps[box].max())
    return box, int(overlaps[box].argmax())


def check_rules(harness: Harness, rules: OwnRules) -> None:
    """Raise Unreadable unless plain NMS with `rules` keeps what the model does, among planted pairs of boxes.

    The pairs overlap by more or less than the threshold, in one class or in two.
    """
    same, total, random = 0, 0, harness.random
    for _ in range(_PAIR_TRIALS):
        scores = np.zeros((len(harness.boxes), harness.classes.stop), np.float32)
        values = iter(random.permutation(np.arange(40, 255, 2)) / 256)
        for box in harness.some_boxes(8):
            partner = np.abs(harness.overlaps(box) - random.uniform(0.2, 1)).argmin()
            label, other = random.choice(harness.classes, 2)
            scores[box, label] = next(values)
            scores[partner, random.choice([label, label, other])] = next(values)
            scores[box, other] = next(values)
        theirs = harness.respond([(box, label, scores[box, label]) for box, label in np.argwhere(scores)])
        ours = _select(harness.boxes, scores, rules)
        same += int((match_detections(theirs, ours, _SAME_BOX, MARK_TOLERANCE) >= 0).sum())
        total += max(len(theirs), len(ours))
    if not same or total - same > max(1, (1 - _LEAST_AGREEMENT) * total):
        raise Unreadable(f"it keeps other boxes than plain NMS does ({same} of {total} are the same)")


def _select(boxes: np.ndarray, scores: np.ndarray, rules: OwnRules) -> Detections:
    found = confidence_filter(boxes, scores, Settings(conf=rules.conf or 0, multi_label=rules.multi_label))
    order = np.argsort(-found.scores, kind="stable")
    if rules.iou is not None:
        groups = np.zeros_like(found.classes) if rules.agnostic else found.classes
        order = greedy_nms(boxes[found.box_index], found.scores, groups, rules.iou)
    if rules.per_class:
        classes = found.classes[order]
        order = order[np.tril(classes[:, None] == classes).sum(axis=1) <= rules.per_class]
    kept = found.take(order[: rules.max_det])
    return Detections(boxes[kept.box_index], kept.scores, kept.classes)
