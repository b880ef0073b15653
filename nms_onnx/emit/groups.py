"""`--group`: merging the scores of classes, and telling which classes compete."""

import numpy as np

from nms_onnx.emit.filter import extend_table, without_nan
from nms_onnx.ir.builder import INT32, INT64, Builder, Dim, Tensor
from nms_onnx.spec.groups import Groups


def merge_scores(scores: Tensor, groups: Groups, count: Dim) -> Tensor:
    """The network's `scores` [n,C] as [n,count], where a merged class has the best of its members' scores."""
    if not groups.merged:
        return scores
    best = [without_nan(scores.take(list(group.members), 1)).max(1) for group in groups.merged]
    own = {group.members: column for column, group in enumerate(groups.merged)}
    columns = [own.get(members, len(best) + members[0]) for members in groups.list_members(groups.least_classes + 1)]
    return scores.g.concat([*best, scores], 1).take(_continue_numbers(scores.g, columns, count, INT64), 1)


def group_numbers(classes: Tensor, groups: Groups, count: Dim, kind: int = INT64) -> Tensor:
    """Numbers that are equal for `classes` that suppress each other. Both have the element type `kind`."""
    if not groups.shared:
        return classes
    leaders = groups.list_leaders()
    return _continue_numbers(classes.g, [*leaders, len(leaders)], count, kind).take(classes)


def _continue_numbers(g: Builder, start: list[int], count: Dim, kind: int) -> Tensor:
    """[count]: the numbers `start`, and after the last of them each next whole number."""
    if isinstance(count, int):
        numbers = [*start, *range(start[-1] + 1, start[-1] + count)][:count]
        return g.constant(np.array(numbers, np.int32 if kind == INT32 else np.int64))
    offsets = g.constant([value - place for place, value in enumerate(start)])
    return (g.arange(count) + extend_table(offsets, count)).cast(kind)
