"""`--fixed-camera`: the model for one window, put in a Loop over what changed. `reference.fixed_camera` has the rules.

Detections are kept as the rows of one table: box, score, class, any keypoints or mask, and any class scores. Its first
row is blank, so that it is never empty, and a row whose score is 0 is nothing.
"""

from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from nms_onnx.emit.changes import Grid, emit_blocks, emit_grid, find_moved, merge_windows
from nms_onnx.emit.frames import locate_crop
from nms_onnx.emit.groups import group_numbers
from nms_onnx.emit.image import place_frame
from nms_onnx.emit.masks import declare_masks
from nms_onnx.emit.outputs import emit_outputs, finish_model
from nms_onnx.emit.seams import INWARDS, intersection, upright_bounds
from nms_onnx.emit.selection import Selection
from nms_onnx.emit.state import State, StateLayout, make_key
from nms_onnx.emit.tiled import blank_rows, extract_body, read_view
from nms_onnx.ir.builder import BOOL, FLOAT, INT32, INT64, Tensor
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.spec import fixed_camera as spec
from nms_onnx.spec.record import IMAGE_INPUT, Record
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import IN_LOOP, SAME_OBJECT


class _Columns(NamedTuple):
    """Where a row holds what."""

    score: int  # the box lies before it, and the class next
    width: int

    def bounds(self, table: Tensor) -> Tensor:
        return upright_bounds(table.slice(0, self.score, 1), self.score == 5)

    def scores(self, table: Tensor) -> Tensor:
        return table.take([self.score], 1)

    def classes(self, table: Tensor) -> Tensor:
        return table.take([self.score + 1], 1)

    def keep(self, table: Tensor, flags: Tensor) -> Tensor:
        """The blank row, and those of `table` for which `flags` [n,1] hold."""
        return table.pad([1, 0], [0, 0]).take(flags.cast(FLOAT).reshape(-1).pad([1], [0], 1.0).nonzero())


def emit_camera_loop(window_model: ModelProto, window_record: Record, settings: Settings) -> tuple[ModelProto, Record]:
    """`window_model` was written with `window_settings(settings)` and a batch of one."""
    editor = Editor(window_model, "camera")
    renamed = {name: inside for name, inside in IN_LOOP.items() if name != IMAGE_INPUT}
    body, thresholds, record = extract_body(editor, window_record, settings, renamed)
    g, head, network = editor.g, record.head, record.input
    assert head and head.preprocessing and network
    columns = _Columns(head.task.box_width, sum(row.shape[1] for row in blank_rows(record)))
    width, height = (-(-side // spec.BLOCK) for side in network.whole_size or network.size)
    layout = StateLayout(width * height, settings.max_det, columns.width)

    with g.stage("changes"):
        crop = locate_crop(g, settings)
        placement = place_frame(g, settings, network, head.preprocessing.fit)
        across, down = ((side + (spec.BLOCK - 1)) // spec.BLOCK for side in placement.resized)
        blocks, key = emit_blocks(g, settings, crop, (across, down)), make_key(g, crop, thresholds)
        state = layout.read(key, blocks, settings.refresh)
        grid = emit_grid(placement, find_moved(blocks, state.blocks))
    with g.stage("windows"):
        windows, first, is_stale = _plan(grid, state, columns, record)
    last, table = _loop(windows, first, body, grid, state.table, is_stale, columns, record)
    with g.stage("output"):
        outputs, table = _emit_best(table, columns, record)
    with g.stage("state"):
        was_whole = (first > -1) & (last < 0)
        age = g.where(was_whole, 0.0, state.age + 1.0)
        layout.write(key, age, g.where(was_whole | (grid.moved > 0.0), blocks, state.blocks), table)
    editor.inputs.append(layout.declare(spec.STATE_INPUT))
    return finish_model(editor, [*outputs, layout.declare(spec.STATE_OUTPUT)], record), record


def _plan(grid: Grid, state: State, columns: _Columns, record: Record) -> tuple[Tensor, Tensor, Tensor]:
    """The windows [n,4], the number [1] of the one to start with or else -1, and which rows [m,1] are out of date.

    The loop counts down to window 1. Window 0 is the whole frame.
    """
    g, settings = state.table.g, record.settings
    assert record.input
    across, down = grid.cover(columns.bounds(state.table))
    is_stale = grid.touches_change(across, down) & (columns.scores(state.table) > 0.0)
    wanted = grid.moved + (down * is_stale.cast(FLOAT)).transpose(1, 0) @ across
    windows, cost = merge_windows(grid, wanted, spec.cell_side(record.input))
    count, is_full = windows.dim(0) - 1, state.table.dim(0) > settings.max_det
    is_dear = (cost > spec.WHOLE_SHARE) | is_full if record.input.stride else g.constant([True])
    is_whole = state.is_due | (is_dear & (count > 0))
    return windows, g.where(is_whole, 0, g.where(count > 0, count, -1)), is_stale


def _loop(
    windows: Tensor,
    first: Tensor,
    model: GraphProto,
    grid: Grid,
    old: Tensor,
    is_stale: Tensor,
    columns: _Columns,
    record: Record,
) -> list[Tensor]:
    """The number after the last window that ran, and the table of all detections."""
    g, before, after = windows.g, windows.g.subgraph(), windows.g.subgraph()
    number, table = after.tensor(g.fresh_name("number")), after.tensor(g.fresh_name("so_far"))
    before.named(before.tensor(windows.name).take(number).reshape(4), spec.WINDOW)
    with after.stage("update"):
        found = after.concat([part.cast(FLOAT) for part in read_view(after, record) if part is not None], 1)
        is_whole, whole, part = number < 1, after.subgraph(), after.subgraph()
        verdicts = _judge(part.tensor(found.name), grid.inside(part), old, is_stale, columns, record)
        verdicts = after.branch(is_whole, whole.tensor(columns.scores(found).name).apply("Sign"), verdicts)
        verdicts = verdicts.reshape(-1, 1)
        kept = table.slice(0, after.where(is_whole, 1, table.dim(0)), 0)
        grown = after.concat([kept, columns.keep(found, verdicts > 0.0)], 0)
        is_cut = verdicts.reshape(-1).reduce("ReduceMin", 0) < 0.0
        following = after.where(is_cut, 0, number - 1)
        goes_on = (is_cut | (following > 0)).squeeze(0)

    def declare(flag: str, place: Tensor, rows: Tensor) -> list[ValueInfoProto]:
        carried = declare_value(place.name, INT64, [1]), declare_value(rows.name, FLOAT, [None, columns.width])
        return [declare_value(flag, BOOL, []), *carried]

    body = helper.make_graph(
        [*before.nodes, *model.node, *after.nodes],
        g.fresh_name("body"),
        [declare_value(g.fresh_name("run"), INT64, []), *declare(g.fresh_name("go_on"), number, table)],
        declare(goes_on.name, following, grown),
        model.initializer,
    )
    start = columns.keep(old, ~is_stale)
    return g.op_outputs("Loop", 2, windows.dim(0).squeeze(0), (first > -1).squeeze(0), first, start, body=body)


def _judge(found: Tensor, grid: Grid, old: Tensor, is_stale: Tensor, columns: _Columns, record: Record) -> Tensor:
    """[n,1] for the WINDOW's rows: 1 to keep a row, 0 to drop it, and -1 if it matters but the window cuts it."""
    g, old = found.g, found.g.tensor(old.name)
    bounds, stale = columns.bounds(found), g.tensor(is_stale.name).cast(FLOAT).reshape(-1)
    ours = [bounds.take([side], 1) for side in range(4)]
    theirs = [columns.bounds(old).take(side, 1) for side in range(4)]
    both = intersection(ours, theirs)
    overlap = both / (intersection(ours, ours) + intersection(theirs, theirs) - both).apply("Max", 1e-6)
    groups = [columns.classes(table) for table in (found, old)]
    if record.settings.groups.shared:
        groups = [group_numbers(x.cast(INT64), record.settings.groups, record.class_count).cast(FLOAT) for x in groups]
    is_alike = (groups[0] - groups[1].reshape(-1)).apply("Abs") < 0.5
    rival = overlap if record.settings.agnostic else overlap * is_alike.cast(FLOAT)
    is_known = (rival * (1.0 - stale)).max(1) > (rival * stale).max(1).apply("Max", SAME_OBJECT)
    replaces = (overlap * stale).max(1) > SAME_OBJECT
    is_news = (grid.touches_change(*grid.cover(bounds)) | replaces) & ~is_known & (columns.scores(found) > 0.0)
    edges = g.tensor(spec.WINDOW).cast(FLOAT)
    is_inner = (edges - g.concat([np.zeros(2, np.float32), grid.size], 0)) * INWARDS > 0.0
    is_near = (grid.to_network(bounds) - edges) * INWARDS < spec.REACH
    is_cut = (is_near & is_inner).cast(FLOAT).max(1) > 0.0
    matters = is_news & (replaces | (columns.scores(found) > spec.SURE))
    return (is_news & ~is_cut).cast(FLOAT) - (matters & is_cut).cast(FLOAT)


def _emit_best(table: Tensor, columns: _Columns, record: Record) -> tuple[list[ValueInfoProto], Tensor]:
    """The outputs for the best rows of `table`, and a table of those alone."""
    g, head, settings, limit = table.g, record.head, record.settings, record.settings.max_det
    assert head
    scores, places = columns.scores(table).reshape(1, -1).pad([0, 0], [0, limit]).top(limit)
    is_real = (scores > 0.0).cast(INT64)
    count = is_real.sum(1).reshape(1)
    table = table.take(places.reshape(-1).slice(0, count, 0).pad([1], [0]))
    rows = is_real * np.arange(1, limit + 1)
    classes = columns.classes(table).reshape(-1).take(rows).cast(INT32)
    rest = table.pad([0, 0], [1, 0]).slice(1, limit + 2, 0)  # `emit_outputs` adds the blank row again
    boxes, extras = rest.slice(0, columns.score, 1), None
    extras_end = columns.width - record.class_count * settings.class_scores
    if head.task.has_keypoints:
        extras = rest.slice(columns.score + 2, extras_end, 1).reshape(0, -1, head.keypoints.values)
    selection = Selection(rows, scores, classes, count.reshape(1, 1).cast(INT32), boxes, extras)
    if settings.class_scores:
        selection = selection._replace(class_scores=rest.slice(extras_end, columns.width, 1))
    outputs = emit_outputs(
        selection, boxes, extras, None, None if settings.masks else head, settings, 1, record.class_count
    )
    if side := settings.masks:
        masks = table.slice(columns.score + 2, extras_end, 1).cast(TensorProto.UINT8)
        g.named(masks.take(rows).reshape(1, limit, side, side), "det_masks")
        outputs.append(declare_masks(settings, 1))
    return outputs, table
