"""Cutting a model just before its TopK or NMS, so that ours can take its place."""

import numpy as np

from nms_onnx.importers.end2end.assembling import Cut, assemble, left_out_note
from nms_onnx.importers.end2end.boxes import box_form, in_pixels
from nms_onnx.importers.end2end.hoisting import Table, find_tables
from nms_onnx.importers.end2end.origins import Origins
from nms_onnx.importers.end2end.rules import Harness, check_rules, find_rules, repeats_boxes
from nms_onnx.importers.end2end.scores import dense_scores
from nms_onnx.importers.end2end.size_inputs import SizeInputs, feed_from_graph, find_size_inputs
from nms_onnx.importers.end2end.tail import Tail, Unreadable
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.operators import QUANTISERS
from nms_onnx.passes.repair import COARSE_STEP
from nms_onnx.verification.original import COMPARED_ROWS, best_first, relax_selection
from nms_onnx.verification.thresholds import threshold_passing


def replace_selection(tail: Tail) -> Cut:
    tables, count, sizes = _tables_at_true_size(tail)
    scores = dense_scores(tail, count)
    origins = Origins(tail, scores, tables)
    editor, size = Editor(tail.loaded.proto, "dense"), tail.input.size
    parts = origins.parts(editor)
    form = box_form(parts[0].values, size, in_grid=not tail.flow.has_queries)
    head = assemble(tail, editor, parts, form, scores, origins.used, origins.classes.start)
    read = origins.layout.read_pixels
    boxes = in_pixels(np.hstack([part.values for part in parts]) if head.task.rotated else parts[0].values, form, size)
    harness = Harness(
        lambda planted: read(origins.respond(planted), head, size),
        boxes,
        origins.classes,
        origins.survivor,
        origins.most_rows,
    )
    rules = find_rules(tail, harness)
    check_rules(harness, rules)
    real = scores.read(tail)[:, origins.used]
    needs_nms = rules.iou is not None or (not tail.flow.has_queries and repeats_boxes(harness, real))

    relaxed = tail.editor()
    relax_selection(relaxed, tail.loaded, rules.conf, threshold_passing(real.max(axis=1), COMPARED_ROWS))
    rows = best_first(read(tail.experiment(tail.flow.outputs, editor=relaxed)({}), head, size))
    after_scores = tail.flow.downstream(scores.names)
    steps = [
        tail.number(x.input[1]) or 0 for x in tail.flow.tail if x.op_type in QUANTISERS and x.input[0] in after_scores
    ]
    notes, removed = feed_from_graph(tail, editor, sizes)
    notes = left_out_note(origins.unread_outputs(with_extras=head.task.extra is not None)) + notes
    step = max((step for step in steps if step <= COARSE_STEP), default=0)
    return Cut(editor, head, rules, notes, removed, needs_nms, rows, read, score_step=step)


def _tables_at_true_size(tail: Tail) -> tuple[list[Table], int, SizeInputs]:
    """The tables with a row for each box, once any size input is fed rightly; the number of boxes; those inputs."""
    tables = find_tables(tail)
    boxes = next((table for table in tables if table.values.ndim > 1 and table.values.shape[-1] == 4), None)
    if boxes is None:
        raise Unreadable("its boxes exist only for the rows that it picks")
    count = boxes.values.shape[0] if boxes.values.ndim == 2 else boxes.values.size // 4 // tail.batch
    in_grid = not tail.flow.has_queries
    sizes = find_size_inputs(tail, lambda given: boxes.rerun(given).reshape(-1, 4)[:count], in_grid)
    return [table._replace(values=table.rerun({})) for table in tables if count in table.values.shape], count, sizes
