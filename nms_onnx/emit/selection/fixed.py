"""Selection with constant shapes and no control flow, for the gpu and npu targets.

With candidates sorted, let M[i,j] be 1 where i comes before j and would drop it. Repeating
`keep = valid and not (keep @ M)` settles on exactly greedy NMS. The result is flagged wherever it could differ from
the reference. Truth values are 1.0 and 0.0, since CoreML and NNAPI hand every comparison back to the CPU.
"""

from typing import NamedTuple

import numpy as np

from nms_onnx.emit.filter import class_floors, total
from nms_onnx.emit.selection.matrix import decay
from nms_onnx.emit.selection.shortlist import Shortlist, count_to, first_rows, shortlist
from nms_onnx.emit.selection.tables import Problem, Selection, blendable, with_blends
from nms_onnx.ir.builder import FLOAT, INT32, Builder, Tensor
from nms_onnx.spec.methods import MATRIX
from nms_onnx.spec.targets import FLOAT16_COUNTS_TO


class _Outcome(NamedTuple):
    places: Tensor  # float [B,min(K,T)]: of the detections in the shortlist; T past the last
    scores: Tensor  # [B,T]
    doubt: Tensor  # [B,1]: at least 1 where the result may be inexact, else 0
    means: Tensor | None = None  # [B,min(K,T),width], when blending


def select_fixed(problem: Problem) -> Selection:
    g, settings, batch = problem.g, problem.settings, problem.sizes.batch
    needed = settings.candidates if problem.method.compares_boxes else settings.max_det
    best = shortlist(problem, min(settings.candidates, needed))
    count = min(settings.max_det, best.size)
    if problem.method.uses_iou:
        outcome = _greedy(problem, best, count)
    elif problem.method is MATRIX:
        outcome = _matrix(problem, best, count)
    else:
        outcome = _all(best, settings.max_det)

    def pad_rows(values: Tensor, value: float) -> Tensor:
        return values if count == settings.max_det else values.pad([0, 0], [0, settings.max_det - count], value)

    # A blank goes after each image's T entries, where the places past the last detection point.
    index = pad_rows(outcome.places, float(best.size)).cast(INT32) + first_rows(g, batch, best.size + 1)
    blank = _zero(best)

    def pick(values: Tensor, blank: Tensor) -> Tensor:
        return g.concat([values, blank], 1).reshape(-1).take(index)

    real = _at_most_one(float(best.size) - outcome.places)
    selection = Selection(
        pick(best.rows, blank.cast(INT32)),
        pick(outcome.scores, blank),
        pick(best.classes, blank.cast(INT32)),
        total(real, count).cast(INT32),
        problem.candidates.boxes,
        problem.candidates.extras,
        inexact=_at_most_one(outcome.doubt).cast(INT32),
        class_scores=problem.candidates.class_scores,
    )
    if outcome.means is None:
        return selection
    rows = count_to(g, settings.max_det) + np.int32(1) + first_rows(g, batch, count)
    return with_blends(problem, selection, outcome.means, rows * pad_rows(real, 0.0).cast(INT32))


def _all(best: Shortlist, limit: int) -> _Outcome:
    places = best.valid * _numbers(best.valid.g, best.size) + (1.0 - best.valid) * float(best.size)
    if best.overflowed is None or best.size == limit:
        return _Outcome(places, best.scores, _zero(best))
    return _Outcome(places, best.scores, best.overflowed)


def _greedy(problem: Problem, best: Shortlist, count: int) -> _Outcome:
    g, size = problem.g, best.size
    drops = problem.overlap.exceeds(_overlaps(problem, best), problem.thresholds.iou) * _rivalry(problem, best)
    keep = valid = best.valid.unsqueeze(1)  # [B,1,T]
    for _ in range(problem.settings.rounds):
        before, keep = keep, (valid - keep @ drops).apply("Relu")
    change = (keep - before).squeeze(1)
    doubt = total(change * change, size)

    # Detection k lies after as many entries as have at most k kept up to and including themselves.
    kept_so_far = keep + keep @ _is_before(g, size)  # [B,1,T]
    wanted = np.arange(1, count + 1, dtype=np.float32)[:, None]
    places = total(_at_most_one(wanted - kept_so_far), size).squeeze(2)
    if problem.method.blends_boxes:
        doubt = doubt if best.overflowed is None else best.overflowed + doubt
        return _Outcome(places, best.scores, doubt, _means(problem, best, drops, places, count))
    if best.overflowed is not None:
        room = _at_most_one(float(min(problem.settings.max_det, size + 1)) - total(keep.squeeze(1), size))
        doubt = best.overflowed * room + doubt  # in the other order, onnxsim fuses it into an invalid Gemm
    return _Outcome(places, best.scores, doubt)


def _means(problem: Problem, best: Shortlist, drops: Tensor, places: Tensor, count: int) -> Tensor:
    """Each detection's mean over itself and the candidates that it was the first to drop."""
    g = problem.g
    own = _same(places.unsqueeze(2), _numbers(g, best.size))  # [B,K,T]
    covered = own + own @ drops
    members = (covered - _is_before(g, count).transpose(1, 0) @ covered).apply("Relu")
    weights = members * best.scores.unsqueeze(1)
    unused = 1.0 - total(own, best.size)  # keeps 0 / 0 out of the padding
    return weights / (total(weights, best.size) + unused) @ blendable(problem, best.rows)


def _matrix(problem: Problem, best: Shortlist, count: int) -> _Outcome:
    g = problem.g
    overlaps = problem.overlap.clean(_overlaps(problem, best)) * _rivalry(problem, best)
    decayed = best.scores * decay(overlaps, overlaps.max(1, keep=False), problem.settings.sigma)
    scores = decayed * (decayed > class_floors(best.classes, problem.thresholds, problem.sizes.classes)).cast(FLOAT)
    final, index = scores.top(count)
    places = g.where(final > 0.0, _numbers(g, best.size).take(index), float(best.size))
    if best.left_out is None:
        return _Outcome(places, scores, _zero(best))
    last = final.slice(count - 1, count, 1) if count == problem.settings.max_det else 0.0
    return _Outcome(places, scores, (best.left_out > last).cast(FLOAT))


def _overlaps(problem: Problem, best: Shortlist) -> Tensor:
    """[B,T,T]."""
    parts = problem.overlap.describe(best.boxes)
    return problem.overlap.compare([part.unsqueeze(2) for part in parts], [part.unsqueeze(1) for part in parts])


def _rivalry(problem: Problem, best: Shortlist) -> Tensor:
    """[B,T,T] or [T,T]: whether i comes before j, and may act on it."""
    before, count = _is_before(problem.g, best.size), problem.sizes.classes
    if not problem.by_class:
        return before
    groups = problem.groups_of(best.classes, INT32)
    if problem.settings.device.arithmetic_only and isinstance(count, int) and count <= FLOAT16_COUNTS_TO:
        groups = groups.cast(FLOAT)
        return before * _same(groups.unsqueeze(2), groups.unsqueeze(1))
    return before * groups.unsqueeze(2).equals(groups.unsqueeze(1)).cast(FLOAT)


def _zero(best: Shortlist) -> Tensor:
    """[B,1]."""
    return best.valid.slice(0, 1, 1) * 0.0


def _numbers(g: Builder, count: int) -> Tensor:
    return g.constant(np.arange(count, dtype=np.float32))


def _is_before(g: Builder, count: int) -> Tensor:
    """[count,count]. Runtimes fold it into a constant, which the file then need not hold.

    onnx2tf fails at a Sub of two constants, and shuffles a constant vector that it unsqueezes.
    """
    numbers = np.arange(count, dtype=np.float32)
    return g.op("Less", numbers[:, None], numbers[None]).cast(FLOAT)


def _at_most_one(counts: Tensor) -> Tensor:
    """Whether whole numbers are above 0."""
    return counts.apply("Clip", 0.0, 1.0)


def _same(a: Tensor, b: Tensor) -> Tensor:
    """Whether whole numbers are equal."""
    difference = (a - b).apply("Clip", -1.0, 1.0)
    return 1.0 - difference * difference
