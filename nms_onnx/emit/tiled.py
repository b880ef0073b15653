"""`--tile`: the model for one tile, put in a Loop over the frame's tiles, and a second selection that merges them."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from nms_onnx.core.limits import MAX_PHOTO_SIDE
from nms_onnx.emit.changed_tiles import add_kept_rows, find_changed_tiles
from nms_onnx.emit.filter import Candidates, Thresholds, emit_thresholds
from nms_onnx.emit.frames import Crop, declare_frame_inputs, locate_crop
from nms_onnx.emit.groups import group_numbers
from nms_onnx.emit.image import stands_in_polygon
from nms_onnx.emit.masks import declare_masks
from nms_onnx.emit.outputs import emit_outputs, finish_model
from nms_onnx.emit.seams import emit_windows, move_to_frame, seam_scores, view_scores
from nms_onnx.emit.selection import Sizes, select_again
from nms_onnx.ir import topology
from nms_onnx.ir.builder import BOOL, FLOAT, INT64, Builder, Tensor
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.spec.fixed_camera import STATE_INPUT, STATE_OUTPUT, VIEW
from nms_onnx.spec.record import IMAGE_INPUT, Record
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import IN_LOOP, SEAM_SCORES, VIEW_LIMIT, VIEW_REGION, VIEW_SCORES, edge_reach, names_in_loop


def emit_tile_loop(tile_model: ModelProto, tile_record: Record, settings: Settings) -> tuple[ModelProto, Record]:
    """`tile_model` was written with `tile_settings(settings)` and a batch of one."""
    editor, head = Editor(tile_model, "tiles"), tile_record.head
    assert head
    g, position = editor.g, [value.name for value in editor.inputs].index(IMAGE_INPUT)
    replaced = {IMAGE_INPUT, VIEW_LIMIT, *tile_record.settings.geometry_inputs}
    editor.inputs = [value for value in editor.inputs if value.name not in replaced]
    editor.inputs[position:position] = declare_frame_inputs(settings, 1)
    tile_graph, thresholds, record = extract_body(editor, tile_record, settings, names_in_loop(settings))
    with g.stage("windows"):
        crop = None if settings.takes_plain_frames else locate_crop(g, settings)
        windows = _windows(g, crop, settings)
    starts, states = [np.zeros((1, 2), np.float32), *blank_rows(record)], []
    if settings.fixed_camera:
        with g.stage("changes"):
            tiles = find_changed_tiles(windows, thresholds, record, sum(start.shape[1] for start in starts))
        tables = _split(add_kept_rows(tiles, _loop(windows, crop, tile_graph, record, starts, tiles.numbers)), starts)
        editor.inputs.append(tiles.layout.declare(STATE_INPUT))
        states.append(tiles.layout.declare(STATE_OUTPUT))
    else:
        tables = _loop(windows, crop, tile_graph, record, starts)
    class_scores = tables.pop() if settings.class_scores else None
    origins, boxes, scores, classes, *extras = tables
    pool = Candidates(boxes, g.named(scores, SEAM_SCORES), classes, extras[0] if extras else None, class_scores)
    with g.stage("views"):
        by_group = pool._replace(classes=group_numbers(classes, settings.groups, record.class_count))
        scores = view_scores(by_group, origins, windows, head.task.rotated, settings.agnostic)
    with g.stage("merge"):
        scores = g.named(scores, VIEW_SCORES)
        if crop and (polygon := settings.geometry.polygon):  # only now, since a box outside may overrule its pieces
            scores = scores * stands_in_polygon(pool.boxes, head.task.rotated, polygon, crop.frame).cast(FLOAT)
        outputs = _merge(pool._replace(scores=scores), thresholds, record)
    return finish_model(editor, [*outputs, *states], record), record


def extract_body(
    editor: Editor, inner: Record, settings: Settings, renamed: dict[str, str]
) -> tuple[GraphProto, Thresholds, Record]:
    """Move the editor's model into a graph for a loop, and give the thresholds and record of the model around it.

    The weights move too, since runtimes prepare only those that lie beside their nodes. The thresholds stay outside,
    where they can be fed.
    """
    thresholds, old = emit_thresholds(editor.g, settings, inner.class_count), inner.taps
    stored = None if thresholds.stored is None else thresholds.stored.name
    taps = replace(old, conf=thresholds.conf.name, iou=thresholds.iou.name, class_conf=stored)
    shared = {old.conf: taps.conf, old.iou: taps.iou, str(old.class_conf): str(stored)}
    editor.inputs = [value for value in editor.inputs if value.name not in shared]
    fed = {value.name for value in editor.inputs}
    weights = [tensor for name, tensor in editor.weights.items() if name not in fed and name not in shared]
    graph = helper.make_graph(editor.nodes, "tile", [], [], weights)
    editor.nodes, editor.weights = [], {name: tensor for name, tensor in editor.weights.items() if name in fed}
    topology.rename(graph, renamed | shared)
    return graph, thresholds, replace(inner, settings=settings, taps=taps)


def _windows(g: Builder, crop: Crop | None, settings: Settings) -> Tensor:
    """int64 [views,4] in the upright frame's pixels. Only the region is tiled."""
    if crop is None:
        return emit_windows(g.tensor(IMAGE_INPUT).apply("Shape").take([2, 1]), settings)
    return emit_windows(g.vector(*crop.size), settings) + g.vector(*crop.origin, *crop.origin)


def _show_view(run: Tensor, windows: Tensor, crop: Crop | None, settings: Settings) -> None:
    """Name the inputs of the model for one tile, in the loop's body."""
    g, window = run.g, windows.take(run)
    if crop is None:
        pixels = g.tensor(IMAGE_INPUT).apply("Slice", window.slice(0, 2, 0), window.slice(2, 4, 0), [2, 1])
        g.named(pixels.reshape(1, 0, 0, len(settings.frame_format)), IN_LOOP[IMAGE_INPUT])
        return
    assert settings.tile
    g.named(window.cast(FLOAT) / g.vector(*crop.frame, *crop.frame).cast(FLOAT), VIEW_REGION)
    is_overview = run.equals(0) & (windows.dim(0) > 1)
    g.named(g.where(is_overview, [MAX_PHOTO_SIDE] * 2, list(settings.tile)), VIEW_LIMIT)


def _loop(
    windows: Tensor,
    crop: Crop | None,
    tile_graph: GraphProto,
    record: Record,
    starts: Sequence[np.ndarray],
    numbers: Tensor | None = None,
) -> list[Tensor]:
    """The origins and the parts of every view's detections, in tables whose blank first rows are `starts`.

    With `numbers`, only those views run, but for the first number.
    """
    g = windows.g
    kinds = [helper.np_dtype_to_tensor_dtype(start.dtype) for start in starts]
    before, after = g.subgraph(), g.subgraph()
    run, go_on = g.fresh_name("run"), g.fresh_name("go_on")
    tables = [after.tensor(g.fresh_name("so_far")) for _ in starts]
    with before.stage("cut"):
        view = before.tensor(run).reshape()  # OpenCV gives the counter two axes
        if numbers is not None:
            view = before.named(before.tensor(numbers.name).take(view + 1), VIEW)
        _show_view(view, before.tensor(windows.name), crop, record.settings)
    with after.stage("seams"):
        grown = _append_tile(tables, after.tensor(view.name), after.tensor(windows.name), record)
        goes_on = after.tensor(go_on).apply("Identity")
    body = helper.make_graph(
        [*before.nodes, *tile_graph.node, *after.nodes],
        g.fresh_name("body"),
        [declare_value(run, INT64, []), declare_value(go_on, BOOL, []), *_tables(tables, kinds)],
        [declare_value(goes_on.name, BOOL, []), *_tables(grown, kinds)],
        tile_graph.initializer,
    )
    runs = (windows.dim(0) if numbers is None else numbers.dim(0) - 1).squeeze(0)
    return g.op_outputs("Loop", len(starts), runs, True, *starts, body=body)


def _split(table: Tensor, likes: Sequence[np.ndarray]) -> list[Tensor]:
    """The columns of `table` as tensors with the widths and types of `likes`."""
    stops = np.cumsum([like.shape[1] for like in likes]).tolist()
    return [
        table.slice(stop - like.shape[1], stop, 1).cast(helper.np_dtype_to_tensor_dtype(like.dtype))
        for like, stop in zip(likes, stops, strict=True)
    ]


def blank_rows(record: Record) -> list[np.ndarray]:
    """Zeros [1,values] for each part of what `read_view` gives."""
    head, settings = record.head, record.settings
    assert head
    rows: list[np.ndarray] = [np.zeros((1, width), np.float32) for width in (head.task.box_width, 1)]
    rows.append(np.zeros((1, 1), np.int64))
    if settings.masks:
        rows.append(np.zeros((1, settings.masks**2), np.uint8))
    elif head.task.has_keypoints:
        rows.append(np.zeros((1, head.width("keypoints")), np.float32))
    if settings.class_scores:
        rows.append(np.zeros((1, record.class_count), np.float32))
    return rows


def _tables(tensors: Sequence[Tensor], kinds: Sequence[int]) -> list[ValueInfoProto]:
    return [declare_value(tensor.name, kind, [None, None]) for tensor, kind in zip(tensors, kinds, strict=True)]


def _append_tile(tables: Sequence[Tensor], run: Tensor, windows: Tensor, record: Record) -> list[Tensor]:
    """`tables` after this run. The first holds the boxes' origins, and the others the candidates."""
    g, head = run.g, record.head
    assert head and record.input
    found = read_view(g, record)
    if record.settings.takes_plain_frames:
        found = move_to_frame(found, windows.take(run), head)
    scores, origins = seam_scores(found, run, windows, edge_reach(record.settings, record.input), head.task.rotated)
    parts = [origins, *(part for part in found._replace(scores=scores) if part is not None)]
    return [g.concat(pair, 0) for pair in zip(tables, parts, strict=True)]


def read_view(g: Builder, record: Record) -> Candidates:
    """The detections of the model in the loop, each flattened to one row. If there are none, it is one blank row."""
    count = g.tensor(IN_LOOP["num_dets"]).reshape(1).cast(FLOAT).apply("Max", 1.0).cast(INT64)

    def rows(output: str) -> Tensor:
        return g.tensor(IN_LOOP[output]).slice(0, count, 1).reshape(count, -1)

    assert record.head
    extra = "det_masks" if record.head.task.has_masks else record.head.task.output
    class_scores = rows("det_class_scores") if record.settings.class_scores else None
    return Candidates(
        rows("det_boxes"),
        rows("det_scores"),
        rows("det_classes").cast(INT64),
        rows(extra) if extra else None,
        class_scores,
    )


def _merge(pool: Candidates, thresholds: Thresholds, record: Record) -> list[ValueInfoProto]:
    head, settings, classes = record.head, record.settings, record.class_count
    assert head
    masks, keypoints = pool.extras if head.task.has_masks else None, None
    pool = pool._replace(extras=None) if masks is not None else pool
    if pool.extras is not None:
        keypoints = head.keypoints.count or 0, head.keypoints.values
        pool = pool._replace(extras=pool.extras.reshape(-1, *keypoints))
    sizes = Sizes(1, -1, classes, head.task.rotated, keypoints)
    selection = select_again(pool, thresholds, settings, sizes)
    if masks is None:
        return emit_outputs(selection, selection.boxes, selection.extras, None, head, settings, 1, classes)
    assert settings.masks
    rows = selection.rows - (selection.rows > 0).cast(INT64)  # the pool's own first row is blank too
    masks.g.named(masks.take(rows).reshape(1, -1, settings.masks, settings.masks), "det_masks")
    return [
        *emit_outputs(selection, selection.boxes, None, None, None, settings, 1, classes),
        declare_masks(settings, 1),
    ]
