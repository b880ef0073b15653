"""Cutting a model just before its TopK or NMS, so that ours can take its place."""

import numpy as np

from nms_onnx.finished.assembling import assemble
from nms_onnx.finished.cut import Cut, left_out_note
from nms_onnx.finished.feeding import SizeInputs, feed_from_graph, find_size_inputs
from nms_onnx.finished.origins import Origins
from nms_onnx.finished.probing.boxes import box_form, in_pixels
from nms_onnx.finished.probing.checking import on_planted_pairs
from nms_onnx.finished.probing.hoisting import Table, find_tables
from nms_onnx.finished.probing.rows import OwnRows
from nms_onnx.finished.probing.rules import Harness, find_rules, repeats_boxes
from nms_onnx.finished.probing.scores import dense_scores
from nms_onnx.finished.probing.trial import Trial, Unreadable
from nms_onnx.host.probe import Feeds
from nms_onnx.ir.editor import Editor
from nms_onnx.reference.decode import sigmoid


def replace_selection(trial: Trial) -> Cut:
    tables, count, sizes = _tables_at_true_size(trial)
    scores = dense_scores(trial, count)
    origins = Origins(trial, scores, tables)
    editor = Editor(trial.host.proto, "dense")
    parts = origins.parts(editor)
    form = box_form(parts[0].values, trial.network.size, in_grid=not trial.flow.has_queries)
    head = assemble(trial, editor, parts, form, scores, origins.used, origins.classes.start)
    rotated = head.task.rotated
    notes = left_out_note(origins.unread_outputs(with_extras=head.task.extra is not None))
    notes += feed_from_graph(trial, editor, sizes)

    def read(outputs: Feeds) -> OwnRows:
        rows = origins.layout.read(outputs)
        if rotated or not len(rows.boxes):
            return rows
        return rows._replace(boxes=in_pixels(rows.boxes, form, trial.network.size))

    values = np.hstack([part.values for part in parts]) if rotated else parts[0].values
    boxes = in_pixels(values, form, trial.network.size)
    harness = Harness(
        lambda planted: read(origins.respond(planted)), boxes, origins.classes, origins.survivor, origins.slots
    )
    rules = find_rules(trial, harness)
    agreed = on_planted_pairs(harness, rules)
    if not (agreed.holds and agreed.same):
        raise Unreadable(f"it keeps other boxes than plain NMS does ({agreed.same} of {agreed.total} are the same)")
    real = scores.read(trial)[:, origins.used].astype(np.float32)
    repeats = not trial.flow.has_queries and repeats_boxes(harness, sigmoid(real) if scores.logits else real)
    return Cut(editor, head, rules, notes, rules.iou is not None or repeats, read, agreed)


def _tables_at_true_size(trial: Trial) -> tuple[list[Table], int, SizeInputs]:
    """The tables with a row for each box, once any size input is fed rightly; the number of boxes; those inputs."""
    tables = find_tables(trial)
    boxes = next((table for table in tables if table.values.ndim > 1 and table.values.shape[-1] == 4), None)
    if boxes is None:
        raise Unreadable("its boxes exist only for the rows that it picks")
    count = boxes.values.shape[0] if boxes.values.ndim == 2 else boxes.values.size // 4 // trial.batch
    in_grid = not trial.flow.has_queries
    sizes = find_size_inputs(trial, lambda given: boxes.rerun(given).reshape(-1, 4)[:count], in_grid)
    return [table._replace(values=table.rerun({})) for table in tables if count in table.values.shape], count, sizes
