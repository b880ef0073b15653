"""DETR and its relatives, where they return a box and class scores for each query."""

import numpy as np

from nms_onnx.core.errors import InputError, Message
from nms_onnx.importers.end2end.assembling import Cut, describe_left_out
from nms_onnx.importers.end2end.boxes import box_form
from nms_onnx.importers.end2end.masks import add_query_masks, find_query_masks
from nms_onnx.importers.end2end.rules import OwnRules
from nms_onnx.importers.end2end.scores import are_logits
from nms_onnx.importers.end2end.size_inputs import feed_from_graph, find_size_inputs
from nms_onnx.importers.end2end.tail import Tail
from nms_onnx.ir.editor import Editor
from nms_onnx.spec.head import Head, Output, Scores
from nms_onnx.verification.original import read_dense

_NEGATIVE_SHARE = 0.2  # no box ends, or has a size, below 0. Four logits or raw offsets do so about half the time.
_BACKGROUND_SHARE = 0.8  # of the queries, which a "no object" column wins on a picture of nothing
_SUM_TOLERANCE = 0.02  # softmax probabilities add up to 1, but for float16 and int8 rounding


def read_queries(tail: Tail, described: bool) -> Cut | None:
    """None where the outputs hold no boxes. If the user has `described` them, the head here will not be used."""
    tables = [name for name in tail.flow.outputs if tail.holds_floats(name) and len(tail.shape(name)) == 3]
    narrow = [name for name in tables if tail.shape(name)[2] == 4]
    if len(tables) == 1 and tail.shape(tables[0])[2] > 4:
        boxes = classes = tables[0]
        outputs = [Output(("box", "classes"), names=(boxes,))]
    elif narrow and len(tables) > 1:
        boxes = min(narrow, key=lambda name: (tail.values[name] < 0).mean())  # four classes' logits are negative
        beside = [name for name in tables if name != boxes and tail.shape(name)[:2] == tail.shape(boxes)[:2]]
        if not beside:
            return None
        classes = beside[0]
        outputs = [Output(("box",), names=(boxes,)), Output(("classes",), names=(classes,))]
    else:
        return None
    rerun = tail.experiment([boxes])
    sizes = find_size_inputs(tail, lambda given: rerun(given)[boxes][0, :, :4], in_grid=False)
    corners = rerun({})[boxes][0, :, :4]
    if (corners[:, 2:] < 0).mean() > _NEGATIVE_SHARE:
        return None
    logits = tail.values[classes][0, :, 4:] if classes == boxes else tail.values[classes][0]
    scores = Scores() if described else _score_formula(tail, logits)

    editor = Editor(tail.loaded.proto, "dense")
    kept = tail.flow.outputs if described else dict.fromkeys([boxes, classes])
    editor.set_outputs(kept)
    head = Head(tuple(outputs), box_form(corners, tail.input.size, in_grid=False), scores=scores)
    left_out = [name for name in tail.flow.outputs if name not in kept]
    rows = None
    if masks := find_query_masks(tail, left_out, boxes):
        rows = read_dense(tail.experiment(list(kept))({}), head, tail.input.size)
        head = add_query_masks(tail, editor, head, masks)
        left_out.remove(masks)
    notes, removed = feed_from_graph(tail, editor, sizes)
    return Cut(editor, head, OwnRules(), describe_left_out(left_out) + notes, removed, rows=rows)


def _score_formula(tail: Tail, values: np.ndarray) -> Scores:
    """From the scores [Q,C] for a picture of nothing. There a "no object" column wins, if the model has one."""
    values, count = values.astype(np.float32), values.shape[1]
    last_wins = count > 1 and (values.argmax(axis=1) == count - 1).mean() > _BACKGROUND_SHARE
    best = np.median(values.max(axis=1))
    if not are_logits(values):
        has_background = count > 1 and np.allclose(values.sum(axis=1), 1, atol=_SUM_TOLERANCE)
        return Scores(count - 1, background="last") if has_background else Scores(count)
    if best < (-1 if last_wins else 0):
        return Scores(count, "sigmoid")
    if last_wins:
        return Scores(count - 1, "softmax", "last")
    raise InputError(
        f"cannot tell whether the class logits of {tail.loaded.label} are meant for a sigmoid or a softmax: on a "
        'picture of nothing they neither stay low nor favour a last "no object" column. '
        + Message("Describe its outputs in a file, as docs/finished-models.md shows, and give that with {--head}.")
    )
