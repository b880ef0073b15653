"""Choosing a rule and confidence thresholds from how many detections are right above each threshold."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.measure.tuning.pool import Pool
from nms_onnx.measure.tuning.rules import Rule, family
from nms_onnx.spec.methods import METHODS
from nms_onnx.spec.settings import Settings

PARTS = 5  # of the photos, each of which is held out in turn
ENOUGH_LABELS = 50  # for a class to get a threshold of its own
_WORTH_IT = 0.01  # the share of the figure that an unusual method, or thresholds by class, must each add
_PRICES = np.linspace(0.02, 0.98, 49)


class Goal(NamedTuple):
    """The best F1; or the best recall at a wanted precision; or the best precision at a wanted recall."""

    precision: float | None = None
    recall: float | None = None

    def value(self, right: np.ndarray, found: np.ndarray, labels: int) -> np.ndarray:
        """Higher is better. Negative where what is wanted is missed, by that much."""
        precision, recall = right / np.maximum(found, 1), right / max(labels, 1)
        if self.precision is not None:
            return np.where(precision >= self.precision, recall, precision - self.precision)
        if self.recall is not None:
            return np.where(recall >= self.recall, precision, recall - self.recall)
        return 2 * right / np.maximum(found + labels, 1)


class Curves(NamedTuple):
    """Under one rule, the detections above each of `levels`: [parts of the photos,groups of categories,levels]."""

    rule: Rule
    levels: np.ndarray
    right: np.ndarray
    found: np.ndarray


class Pick(NamedTuple):
    value: float  # the goal's, less what its complications must earn
    rule: Rule
    conf: float
    group_conf: dict[int, float]


class Bins(NamedTuple):
    """What is counted apart. Categories with too few labels for a threshold of their own all form group 0."""

    parts: np.ndarray  # of each photo
    groups: np.ndarray  # of each category

    @staticmethod
    def of(pool: Pool) -> "Bins":
        # Neighbours stay together, since consecutive frames of a video would vouch for each other.
        parts = np.arange(pool.photo_count) * min(PARTS, pool.photo_count) // pool.photo_count
        enough = np.bincount(pool.label_categories, minlength=pool.category_count) >= ENOUGH_LABELS
        return Bins(parts, np.where(enough, np.cumsum(enough), 0))

    def histogram(self, photos: np.ndarray, categories: np.ndarray, levels: np.ndarray | int, depth: int) -> np.ndarray:
        """[parts,groups,depth]."""
        shape = (self.parts.max() + 1, self.groups.max() + 1, depth)
        cells = np.ravel_multi_index((self.parts[photos], self.groups[categories], levels), shape)
        return np.bincount(cells, minlength=np.prod(shape)).reshape(shape)


def curves_under(rule: Rule, base: Settings, pool: Pool, levels: np.ndarray, bins: Bins) -> Curves:
    """A detection depends only on better ones, so one pass at the lowest level serves all."""
    outcome = pool.outcome(replace(base, **rule, conf=float(levels[0]), class_conf={}))
    passed = np.searchsorted(levels.astype(np.float32), outcome.scores) - 1  # the highest level that each exceeds
    counts = [
        bins.histogram(outcome.photos[which], outcome.categories[which], passed[which], len(levels))
        for which in (outcome.right, np.ones_like(outcome.right))
    ]
    return Curves(rule, levels, *(each[..., ::-1].cumsum(axis=2, dtype=np.int32)[..., ::-1] for each in counts))


def ranked_picks(sweeps: Sequence[Curves], labels: np.ndarray, used: np.ndarray, goal: Goal) -> list[Pick]:
    """Best first, by the parts that `used` (bool) marks. `labels` is [parts,groups]. The first rule wins ties."""
    picks = [
        pick._replace(value=pick.value * (1 - _WORTH_IT * _complications(pick, sweeps[0].rule)))
        for curves in sweeps
        for pick in _picks(curves, labels[used].sum(axis=0), used, goal)
    ]
    return sorted(picks, key=lambda pick: -pick.value)


def _complications(pick: Pick, own: Rule) -> int:
    unusual = family(pick.rule) not in (family(own), ("greedy", "iou"))
    return unusual + bool(pick.group_conf) if pick.value > 0 else 0


def _picks(curves: Curves, labels: np.ndarray, used: np.ndarray, goal: Goal) -> Iterator[Pick]:
    """The best single threshold and, where they can be exact, the best thresholds by class."""
    right, found, levels = curves.right[used].sum(axis=0), curves.found[used].sum(axis=0), curves.levels.tolist()
    values = goal.value(right.sum(axis=0), found.sum(axis=0), labels.sum())
    shared = _middle_of_best(values)
    yield Pick(float(values[shared]), curves.rule, levels[shared], {})
    own = 1 + np.flatnonzero(labels[1:] >= ENOUGH_LABELS)  # in the parts that are used
    classes_apart = not (curves.rule.get("agnostic") or METHODS[curves.rule["method"]].blends_boxes)
    if not (classes_apart and len(own) and np.count_nonzero(labels) > 1):
        return
    # With a price on each detection, every class can choose alone. Each price gives one set of thresholds.
    right, found = (np.vstack([each[own], each.sum(axis=0) - each[own].sum(axis=0)]) for each in (right, found))
    nearness = -1e-6 * np.abs(np.arange(len(levels)) - shared)
    chosen = (right - _PRICES[:, None, None] * found + nearness).argmax(axis=2)  # [prices,classes]; the rest last
    rows = np.arange(len(right))
    values = goal.value(right[rows, chosen].sum(axis=1), found[rows, chosen].sum(axis=1), labels.sum())
    *by_class, rest = (levels[level] for level in chosen[_middle_of_best(values)])
    group_conf = {group: conf for group, conf in zip(own.tolist(), by_class, strict=True) if conf != rest}
    yield Pick(float(values.max()), curves.rule, rest, group_conf)


def _middle_of_best(values: np.ndarray) -> int:
    """Of equally good thresholds, the one farthest from where things get worse."""
    best = np.flatnonzero(values == values.max())
    return int(best[len(best) // 2])
