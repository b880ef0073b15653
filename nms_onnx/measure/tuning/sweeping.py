"""Trying every rule on a pool, choosing one, and testing that choice on photos that had no say in it."""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import floor
from operator import add
from typing import Any

import numpy as np
from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.base.progress import track
from nms_onnx.measure.counting import Quality, Tally
from nms_onnx.measure.labelled import ClassMap
from nms_onnx.measure.tuning.pool import Pool
from nms_onnx.measure.tuning.report import Curve
from nms_onnx.measure.tuning.rules import KEYS, Rule, family
from nms_onnx.measure.tuning.search import PARTS, Bins, Goal, Pick, curves_under, ranked_picks
from nms_onnx.spec.settings import Settings

_USUAL_FLOOR = 0.1  # below it lie most candidates, and seldom a good threshold


class Sweep:
    """The first of `rules` is the model's own, and `levels` are the confidence thresholds to choose from."""

    def __init__(
        self, pool: Pool, classes: ClassMap, base: Settings, rules: Sequence[Rule], levels: np.ndarray, goal: Goal
    ) -> None:
        self._pool, self._classes, self._base, self._levels, self.goal = pool, classes, base, levels, goal
        self._bins = Bins.of(pool)
        self._labels = self._bins.histogram(pool.label_photos, pool.label_categories, 0, 1)[..., 0]
        everything = np.ones(len(self._labels), bool)
        own = curves_under(rules[0], base, pool, levels, self._bins)
        first = next(pick for pick in ranked_picks([own], self._labels, everything, goal) if not pick.group_conf)
        if first.value > 0 and first.conf >= 1.5 * _USUAL_FLOOR:
            levels = levels[levels >= _USUAL_FLOOR]
        self._curves = [curves_under(rule, base, pool, levels, self._bins) for rule in track(rules, "Trying settings")]
        self._picks = ranked_picks(self._curves, self._labels, everything, goal)

    def best(self) -> Pick:
        """The best pick whose exact figures meet the goal: blending, and the cap, make a curve approximate."""
        for pick in self._picks:
            if pick.value >= 0 and self._value(self._tally(pick)) >= 0:
                return pick
        wanted = "precision" if self.goal.precision else "recall"
        closest = getattr(self._tally(self._picks[0]).quality(), wanted) or 0
        raise InputError(
            f"no setting reaches that {wanted} on these photos. The closest is "
            f"{floor(10 * closest) / 1000:.3f}. Ask for a lower --{wanted}."
        )

    def best_of_each_method(self) -> list[Pick]:
        best: dict[tuple[str, str], Pick] = {}
        for pick in self._picks:
            if not pick.group_conf:
                best.setdefault(family(pick.rule), pick)
        return list(best.values())

    def held_out(self) -> Quality | None:
        """Each part of the photos under the pick of the other parts."""
        if len(self._labels) < PARTS:
            return None
        tallies = []
        for part in range(PARTS):
            pick = ranked_picks(self._curves, self._labels, np.arange(PARTS) != part, self.goal)[0]
            tallies.append(self._pool.tally(self._settings(pick), self._bins.parts == part))
        return reduce(add, tallies).quality()

    def _tally(self, pick: Pick) -> Tally:
        return self._pool.tally(self._settings(pick))

    def _value(self, tally: Tally) -> float:
        return float(self.goal.value(tally.right.sum(), tally.found.sum(), tally.labels.sum()))

    def options(self, pick: Pick) -> dict[str, Any]:
        """As `append` takes them, with classes by number."""
        groups = np.where(self._classes.places < 0, 0, self._bins.groups[self._classes.places]).tolist()
        own = {str(number): pick.group_conf[group] for number, group in enumerate(groups) if group in pick.group_conf}
        return {"conf": pick.conf, "class_conf": own, **pick.rule}

    def curve(self, options: Mapping[str, Any]) -> Curve:
        rule = {key: value for key, value in options.items() if key in KEYS}
        curves = curves_under(rule, self._base, self._pool, self._levels, self._bins)
        counts = zip(curves.right.sum(axis=(0, 1)).tolist(), curves.found.sum(axis=(0, 1)).tolist(), strict=True)
        shares = [Quality.shares(right, found, int(self._labels.sum())) for right, found in counts]
        return Curve(tuple(self._levels.tolist()), *zip(*shares, strict=True))

    def _settings(self, pick: Pick) -> Settings:
        return replace(self._base, **self.options(pick))
