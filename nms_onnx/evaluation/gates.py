"""Limits on what a new model may lose against an old one, so that a build can fail (docs/gates.md)."""

import math
from collections.abc import Collection, Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from nms_onnx.core.errors import InputError, Message, Option, VerificationError, join_messages

if TYPE_CHECKING:
    from nms_onnx.evaluation.accuracy import Accuracy

_DOUBT = 3  # standard deviations of the number of rounds that fall on one side of their true median


class LimitExceeded(VerificationError):
    """A model is past a limit on its accuracy or its time. `report` is what the function would have returned."""

    report: Any = None

    @classmethod
    def with_report(cls, problem: str, report: Any) -> "LimitExceeded":
        error = cls(problem)
        error.report = report
        return error


def check_limit(key: str, value: object, least: float, expected: str) -> None:
    """Refuse a value of the option `key` that is given, but is no finite number of at least `least`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if value is not None and not (is_number and least <= value < math.inf):  # type: ignore[operator]
        raise InputError(Message("{} cannot be {!r}: expected {}.", Option(key), value, expected))


def check_comparable(key: str, model_count: int) -> None:
    if model_count < 2:
        raise InputError(Message("{} compares a new model with an old one. Give both, the old one first.", Option(key)))


def raise_regressions(results: Sequence[Any]) -> None:
    """Raise LimitExceeded if any of `results`, which each have a `name`, lists `regressions`."""
    lines = [Message("  {}: {}", each.name, text) for each in results for text in each.regressions]
    if lines:
        problem = Message("worse than {}:\n{}", results[0].name, join_messages("\n", lines))
        raise LimitExceeded.with_report(problem, results)


def list_accuracy_regressions(
    old: "Accuracy", new: "Accuracy", missing: Collection[str], max_drop: float | None, max_class_drop: float | None
) -> Iterator[str]:
    """Yield a sentence for each way in which `new` fails. `missing` names the classes that only `old` can return."""
    if skipped := set(new.skipped) - set(old.skipped):
        yield f"it could not be scored on {len(skipped)} of the same photos."
    yield from (f"the class {name!r} is lost: the model no longer has it." for name in sorted(missing))
    before, after = _list_aps(old), _list_aps(new)
    for kind, ap in before.items():
        if kind not in after:
            yield f"it no longer returns {kind}."
        elif max_drop is not None and ap - after[kind] > max_drop:
            yield _describe_drop(f"the AP of {kind}", ap, after[kind], Option("max_drop", max_drop))
    new_classes = {each.name: each for each in new.classes}
    for was in (each for each in old.classes if each.labels and each.name in new_classes.keys() - missing):
        now = new_classes[was.name]
        if was.quality.recall and not any(own.ap for own in now.ap.values()):
            yield f"the class {was.name!r} is lost: none of its {was.labels} labels is found at any confidence."
            continue
        for kind in (kind for kind in was.ap if kind in now.ap):
            ap, new_ap = was.ap[kind].ap or 0, now.ap[kind].ap or 0
            if max_class_drop is not None and ap - new_ap > max_class_drop:
                subject = f"the AP of {kind} for {was.name!r}, which has {was.labels} label{'s' * (was.labels > 1)},"
                yield _describe_drop(subject, ap, new_ap, Option("max_class_drop", max_class_drop))


def _list_aps(accuracy: "Accuracy") -> dict[str, float]:
    return {kind: own.ap for kind, own in accuracy.by_kind.items() if own.ap is not None}


def _describe_drop(subject: str, before: float, after: float, limit: Option) -> str:
    template = "{} fell by {:.2f} points, from {:.2f} to {:.2f}. That is past {}."
    return Message(template, subject, before - after, before, after, limit)


def is_verdict_clear(times: np.ndarray, max_slowdown: float) -> bool:
    """Whether `times` [rounds,models] put each model's median slowdown over the first clearly on one side of the limit.

    This is a sign test, so a round that other work disturbed counts as one, however long it took.
    """
    slower = (times[:, 1:] > max_slowdown * times[:, :1]).sum(axis=0)
    return bool((np.abs(2 * slower - len(times)) > _DOUBT * math.sqrt(len(times))).all())
