"""Matrix NMS for the cpu target, a block of columns at a time, so that memory is linear in the candidates.

A score only falls, and depends only on better candidates. So the loop stops once the result is full of scores that
the next candidate cannot beat.
"""

from nms_onnx.emit.filter import as_count, class_floors
from nms_onnx.emit.selection.tables import Picks, Problem, Selection
from nms_onnx.ir.builder import BOOL, END, FLOAT, INT64, Tensor

_BLOCK = 128  # columns: a usual frame needs one step, and 100,000 candidates need 50 MB for each matrix


def decay(overlaps: Tensor, largest: Tensor, sigma: float) -> Tensor:
    """[B,J] factors, from `overlaps` [B,I,J] that are 0 unless i is better than j, and each i's `largest` [B,I]."""
    penalties = overlaps * overlaps - (largest * largest).unsqueeze(2)
    return (penalties.max(1, keep=False) * (-1 / sigma)).apply("Exp")


def by_matrix(problem: Problem, ranked: Picks) -> Selection:
    g, limit = problem.g, problem.settings.max_det
    body = g.subgraph()
    kinds = {"step": INT64, "go_on": BOOL, "largest": FLOAT, "decayed": FLOAT}
    inputs = {body.fresh_name(name): kind for name, kind in kinds.items()}
    step, _, largest, decayed = map(body.tensor, inputs)  # the last two grow, after a first column of nothing
    start = step.reshape(1) * _BLOCK
    stop = start + _BLOCK

    overlaps = _block(problem, ranked, start, stop)
    largest = body.concat([largest, overlaps.max(1, keep=False)], 1)
    scores, classes = body.tensor(ranked.scores.name), body.tensor(ranked.classes.name)
    block = scores.slice(start, stop, 1) * decay(overlaps, largest.slice(1, END, 1), problem.settings.sigma)
    floors = class_floors(classes.slice(start, stop, 1), problem.thresholds, problem.sizes.classes)
    decayed = body.concat([decayed, body.where(block > floors, block, 0.0)], 1)

    upcoming = body.tensor(ranked.scores.pad([0, 0], [0, _BLOCK]).name).take(stop, 1)  # [B,1]; 0 past the end
    unfinished = (upcoming > 0.0) & (as_count(~(decayed < upcoming)) < float(limit))
    go_on = unfinished.cast(FLOAT).apply("ReduceMax", keepdims=0) > 0.0
    graph = body.as_loop_body(inputs, [(go_on, BOOL), (largest, FLOAT), (decayed, FLOAT)])

    nothing = g.zeros(problem.sizes.batch, 1)
    _, final = g.op_outputs("Loop", 2, END, True, nothing, nothing, body=graph)
    scores, places = final.slice(1, END, 1).pad([0, 0], [0, limit]).top(limit)
    return problem.to_selection(ranked.at(places * (scores > 0.0).cast(INT64), scores))


def _block(problem: Problem, ranked: Picks, start: Tensor, stop: Tensor) -> Tensor:
    """[B,stop,stop - start], inside the loop: each column's overlap with the better candidates of its class."""
    body, overlap = start.g, problem.overlap

    def as_rows(values: Tensor) -> Tensor:
        return body.tensor(values.unsqueeze(2).name).slice(0, stop, 1)

    def as_columns(values: Tensor) -> Tensor:
        return body.tensor(values.unsqueeze(1).name).slice(start, stop, 2)

    parts = overlap.describe(problem.boxes_of(ranked))
    overlaps = overlap.compare([as_rows(part) for part in parts], [as_columns(part) for part in parts])
    order = problem.g.arange(ranked.scores.dim(1)).unsqueeze(0)
    counts = as_rows(order) < as_columns(order)
    if problem.by_class:
        groups = problem.groups_of(ranked.classes)
        counts = counts & as_rows(groups).equals(as_columns(groups))
    return overlap.clean(overlaps) * counts.cast(FLOAT)
