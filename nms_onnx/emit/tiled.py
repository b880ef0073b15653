"""`--tile`: the model for one tile, put in a Loop over the frame's tiles, and a second selection that merges them."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from nms_onnx.emit.filter import Candidates, Thresholds, emit_thresholds
from nms_onnx.emit.image import declare_frames
from nms_onnx.emit.masks import declare_masks
from nms_onnx.emit.outputs import emit_outputs, finish_model
from nms_onnx.emit.seams import emit_windows, move_to_frame, seam_scores, view_scores
from nms_onnx.emit.selection import Sizes, select_again
from nms_onnx.ir import topology
from nms_onnx.ir.builder import BOOL, FLOAT, INT64, Builder, Tensor
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import IMAGE_INPUT, Record
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import IN_LOOP, SEAM_SCORES, VIEW_SCORES, edge_reach


def emit_tile_loop(tile_model: ModelProto, tile_record: Record, settings: Settings) -> tuple[ModelProto, Record]:
    """`tile_model` was written with `tile_settings(settings)` and a batch of one."""
    editor, head, old = Editor(tile_model, "tiles"), tile_record.head, tile_record.taps
    assert head
    g, thresholds = editor.g, emit_thresholds(editor.g, settings, head.scores.classes or 1)
    stored = None if thresholds.stored is None else thresholds.stored.name
    taps = replace(old, conf=thresholds.conf.name, iou=thresholds.iou.name, class_conf=stored)
    record = replace(tile_record, settings=settings, taps=taps)

    # The tiles and the merging read the same thresholds, which stay outside the loop where they can be fed.
    shared = {old.conf: taps.conf, old.iou: taps.iou, str(old.class_conf): str(stored)}
    editor.inputs = [
        declare_frames(settings, 1) if value.name == IMAGE_INPUT else value
        for value in editor.inputs
        if value.name not in shared
    ]
    tile_graph = _extract_graph(editor, shared)
    with g.stage("windows"):
        windows = emit_windows(g, settings)
    pool, origins = _loop(windows, tile_graph, record)
    with g.stage("views"):
        scores = view_scores(pool, origins, windows, head.task.rotated, settings.agnostic)
    with g.stage("merge"):
        outputs = _merge(pool._replace(scores=g.named(scores, VIEW_SCORES)), thresholds, head, settings)
    return finish_model(editor, outputs, record), record


def _extract_graph(editor: Editor, shared: dict[str, str]) -> GraphProto:
    """The editor's nodes and weights as a graph. Runtimes prepare only the weights that lie beside their nodes."""
    fed = {value.name for value in editor.inputs}
    weights = [tensor for name, tensor in editor.weights.items() if name not in fed and name not in shared]
    graph = helper.make_graph(editor.nodes, "tile", [], [], weights)
    editor.nodes, editor.weights = [], {name: tensor for name, tensor in editor.weights.items() if name in fed}
    topology.rename(graph, IN_LOOP | shared)
    return graph


def _loop(windows: Tensor, tile_graph: GraphProto, record: Record) -> tuple[Candidates, Tensor]:
    """Every view's detections, and their origins. Each table starts with a blank row, and so is never empty."""
    assert record.head
    g, starts = windows.g, [np.zeros((1, 2), np.float32), *_blank_rows(record.head, record.settings)]
    kinds = [helper.np_dtype_to_tensor_dtype(start.dtype) for start in starts]
    before, after = g.subgraph(), g.subgraph()
    run, go_on = g.fresh_name("run"), g.fresh_name("go_on")
    tables = [after.tensor(g.fresh_name("so_far")) for _ in starts]
    with before.stage("cut"):
        window = before.tensor(windows.name).take(before.tensor(run))
        crop = before.tensor(IMAGE_INPUT).apply("Slice", window.slice(0, 2, 0), window.slice(2, 4, 0), [2, 1])
        before.named(crop.reshape(1, 0, 0, len(record.settings.frame_format)), IN_LOOP[IMAGE_INPUT])
    with after.stage("seams"):
        grown = _append_tile(tables, after.tensor(run), after.tensor(windows.name), record)
        goes_on = after.tensor(go_on).apply("Identity")
    body = helper.make_graph(
        [*before.nodes, *tile_graph.node, *after.nodes],
        g.fresh_name("body"),
        [declare_value(run, INT64, []), declare_value(go_on, BOOL, []), *_tables(tables, kinds)],
        [declare_value(goes_on.name, BOOL, []), *_tables(grown, kinds)],
        tile_graph.initializer,
    )
    runs = windows.dim(0).squeeze(0)
    origins, boxes, scores, classes, *extras = g.op_outputs("Loop", len(starts), runs, True, *starts, body=body)
    return Candidates(boxes, g.named(scores, SEAM_SCORES), classes, extras[0] if extras else None), origins


def _blank_rows(head: Head, settings: Settings) -> list[np.ndarray]:
    rows: list[np.ndarray] = [np.zeros((1, width), np.float32) for width in (head.task.box_width, 1)]
    rows.append(np.zeros((1, 1), np.int64))
    if settings.masks:
        rows.append(np.zeros((1, settings.masks**2), np.uint8))
    elif head.task.has_keypoints:
        rows.append(np.zeros((1, head.width("keypoints")), np.float32))
    return rows


def _tables(tensors: Sequence[Tensor], kinds: Sequence[int]) -> list[ValueInfoProto]:
    return [declare_value(tensor.name, kind, [None, None]) for tensor, kind in zip(tensors, kinds, strict=True)]


def _append_tile(tables: Sequence[Tensor], run: Tensor, windows: Tensor, record: Record) -> list[Tensor]:
    """`tables` after this run. The first holds the boxes' origins, and the others the candidates."""
    g, head = run.g, record.head
    assert head and record.input
    count = g.tensor(IN_LOOP["num_dets"]).reshape(1).cast(FLOAT).apply("Max", 1.0).cast(INT64)
    found = move_to_frame(_read_tile(g, count, head), windows.take(run), head)
    scores, origins = seam_scores(found, run, windows, edge_reach(record.settings, record.input), head.task.rotated)
    return [g.concat(pair, 0) for pair in zip(tables, (origins, *found._replace(scores=scores)), strict=False)]


def _read_tile(g: Builder, count: Tensor, head: Head) -> Candidates:
    """The first `count` detections of the tile's model, each flattened to one row."""

    def rows(output: str) -> Tensor:
        return g.tensor(IN_LOOP[output]).slice(0, count, 1).reshape(count, -1)

    extra = "det_masks" if head.task.has_masks else head.task.output
    return Candidates(
        rows("det_boxes"), rows("det_scores"), rows("det_classes").cast(INT64), rows(extra) if extra else None
    )


def _merge(pool: Candidates, thresholds: Thresholds, head: Head, settings: Settings) -> list[ValueInfoProto]:
    masks, keypoints = pool.extras if head.task.has_masks else None, None
    pool = pool._replace(extras=None) if masks is not None else pool
    if pool.extras is not None:
        keypoints = head.keypoints.count or 0, head.keypoints.values
        pool = pool._replace(extras=pool.extras.reshape(-1, *keypoints))
    sizes = Sizes(1, -1, head.scores.classes or 1, head.task.rotated, keypoints)
    selection = select_again(pool, thresholds, settings, sizes)
    if masks is None:
        return emit_outputs(selection, selection.boxes, selection.extras, None, head, settings, 1)
    assert settings.masks
    rows = selection.rows - (selection.rows > 0).cast(INT64)  # the pool's own first row is blank too
    masks.g.named(masks.take(rows).reshape(1, -1, settings.masks, settings.masks), "det_masks")
    return [*emit_outputs(selection, selection.boxes, None, None, None, settings, 1), declare_masks(settings, 1)]
