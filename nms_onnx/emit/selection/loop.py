"""Greedy, soft and blending NMS as a Loop, which keeps each image's best box at every step. Memory is linear."""

from nms_onnx.emit.filter import class_floors
from nms_onnx.emit.selection.tables import Picks, Problem, Selection, blendable, with_blends
from nms_onnx.ir.builder import BOOL, FLOAT, INT64, Tensor


def by_loop(problem: Problem, ranked: Picks) -> Selection:
    g, limit = problem.g, problem.settings.max_det
    body = g.subgraph()
    inputs = {body.fresh_name("step"): INT64, body.fresh_name("go_on"): BOOL, body.fresh_name("waiting"): FLOAT}
    waiting = body.tensor(list(inputs)[2])  # [B,n] scores; 0 for those that are done with

    best = waiting.apply("ArgMax", axis=1, keepdims=1)  # [B,1]
    is_best = best.equals(g.arange(ranked.scores.dim(1)))
    overlaps = _overlaps_with(best, problem, ranked)
    if problem.method.decays_scores:
        decayed = waiting * (overlaps * overlaps * (-1 / problem.settings.sigma)).apply("Exp")
        passes = decayed > class_floors(ranked.classes, problem.thresholds, problem.sizes.classes)
        left = body.where(passes & ~is_best, decayed, 0.0)
    else:
        left = body.where((overlaps > problem.thresholds.iou) | is_best, 0.0, waiting)
    go_on = left.apply("ReduceMax", keepdims=0) > 0.0
    outputs = [(go_on, BOOL), (left, FLOAT), (waiting.take_along(best, 1), FLOAT), (best, INT64)]
    if problem.method.blends_boxes:
        gone = waiting - left
        means = (gone / gone.sum(1)).unsqueeze(1) @ blendable(problem, ranked.rows)
        outputs.append((means.squeeze(1), FLOAT))

    graph = body.as_loop_body(inputs, outputs)
    _, scores, places, *blends = g.op_outputs("Loop", len(outputs) - 1, limit, True, ranked.scores, body=graph)
    selection = problem.to_selection(ranked.at(_pad_steps(places, limit), _pad_steps(scores, limit)))
    if not blends:
        return selection
    batch, steps = problem.sizes.batch, g.arange(limit)
    rows = (steps * batch + (g.arange(batch) + 1).unsqueeze(1)) * (selection.scores > 0.0).cast(INT64)
    return with_blends(problem, selection, blends[0], rows)


def _overlaps_with(best: Tensor, problem: Problem, ranked: Picks) -> Tensor:
    """[B,n], inside the loop: of each image's best box with all of its class."""
    body, overlap = best.g, problem.overlap
    parts = [body.tensor(part.name) for part in overlap.describe(problem.boxes_of(ranked))]
    overlaps = overlap.compare([part.take_along(best, 1) for part in parts], parts)
    if problem.method.decays_scores:
        overlaps = overlap.clean(overlaps)
    if not problem.by_class:
        return overlaps
    groups = body.tensor(problem.groups_of(ranked.classes).name)
    return body.where(groups.take_along(best, 1).equals(groups), overlaps, 0.0)


def _pad_steps(steps: Tensor, count: int) -> Tensor:
    """[B,count], from what the loop's steps returned, [steps,B,1]."""
    return steps.squeeze(2).transpose(1, 0).pad([0, 0], [0, count]).slice(0, count, 1)
