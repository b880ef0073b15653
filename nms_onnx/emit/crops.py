"""`--crops`: each detection cut from the full-size frame, after everything else. `reference.crops` has the rules.

Where every crop lies is worked out for all of them at once. A Loop then reads only the bytes under each one. An upright
crop is a weighted sum of rows and then of columns. A rotated one is sampled from a patch that is made in the same way.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from onnx import GraphProto, ModelProto, TensorProto, helper

from nms_onnx.emit.frames import Crop, convert_colours, locate_crop
from nms_onnx.emit.outputs import finish_model
from nms_onnx.ir.builder import BOOL, END, FLOAT, INT64, Builder, Dim, Tensor
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.spec import crops as spec
from nms_onnx.spec.frames import COLOUR_SPACES, Plane
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import IMAGE_INPUT, Record
from nms_onnx.spec.settings import Settings

_QUARTER_TURN = np.array([[0, 1], [-1, 0]], np.float32)  # (x, y) times this is turned clockwise on the screen


class _Pose(NamedTuple):
    """Where crops lie in the upright frame. Each is (x, y) [N,2], in the frame's pixels."""

    centre: Tensor
    across: Tensor  # from one of a crop's pixels to the next in its row
    down: Tensor


class _Spans(NamedTuple):
    """The evenly spaced spans of the frame that a patch's pixels average. Each is (x, y) [N,2]."""

    start: Tensor
    step: Tensor
    width: Tensor
    total: Tensor  # the number of spans


class _Taps(NamedTuple):
    """What each new pixel reads along one of the buffer's axes, with room for the largest of N patches."""

    pixels: Tensor  # [N,T,n]
    weights: Tensor  # [N,n,1,T]
    needed: Tensor  # int64 [N,2]: each patch's own n and T


def add_crops(model: ModelProto, record: Record, settings: Settings) -> tuple[ModelProto, Record]:
    """`model`, which was written without crops, with the output `det_crops`."""
    assert settings.crops and record.head
    editor, shape = Editor(model, "crops"), [*settings.crops[::-1], 3]
    g, head, record = editor.g, record.head, replace(record, settings=settings)
    images, rows, is_real = _read_rows(g, settings, head)
    some, none = g.subgraph(), g.subgraph()
    with some.stage("cut"):
        crops = _cut_all(some.tensor(images.name), some.tensor(rows.name), is_real, settings, head)
    nothing = none.zeros(0, *shape).cast(TensorProto.UINT8)

    def branch(result: Tensor) -> GraphProto:
        declared = declare_value(result.name, TensorProto.UINT8, [None, *shape])
        return helper.make_graph(result.g.nodes, g.fresh_name("branch"), [], [declared])

    g.named(g.op("If", is_real.sum(0) > 0.0, then_branch=branch(crops), else_branch=branch(nothing)), "det_crops")
    outputs = [*editor.outputs, declare_value("det_crops", TensorProto.UINT8, ["count", *shape])]
    return finish_model(editor, outputs, record), record


def _read_rows(g: Builder, settings: Settings, head: Head) -> tuple[Tensor, Tensor, Tensor]:
    """For all M rows of the outputs: the image [M], the box or, to align, the keypoints [M,values], and 1 if real."""
    if settings.layout == "flat":  # it may have no rows, and empty tensors crash some runtimes
        rows = g.concat([g.tensor("detections"), np.zeros((1, 7), np.float32)], 0)
        return rows.take(0, 1).cast(INT64), rows.slice(1, 5, 1), (rows.take(5, 1) > 0.0).cast(FLOAT)
    if settings.layout == "tensors":
        rows, scores = g.tensor("det_keypoints" if settings.align else "det_boxes"), g.tensor("det_scores")
    else:
        packed = g.tensor("detections")
        rows = packed.slice(6, END, 2) if settings.align else packed.take([0, 1, 2, 3, *[6] * head.task.rotated], 2)
        scores = packed.take(4, 2)
    is_real = (scores > 0.0).cast(FLOAT).reshape(-1)
    return g.arange(is_real.dim(0)) // settings.max_det, rows.reshape(is_real.dim(0), -1), is_real


def _cut_all(images: Tensor, rows: Tensor, is_real: Tensor, settings: Settings, head: Head) -> Tensor:
    """uint8 [N,H,W,3] for the N real rows, of which there is at least one."""
    assert settings.crops
    g, size, body = rows.g, settings.crops, rows.g.subgraph()
    real = g.tensor(is_real.name).nonzero()
    pose, frame = (
        _find_pose(rows.take(real), settings, head),
        locate_crop(g, replace(settings, frame=None, region=None)),
    )
    number, go_on = body.tensor(g.fresh_name("number")), body.tensor(g.fresh_name("go_on"))
    spans = _patch_spans(pose, frame, settings) if is_slanted(settings, head) else _crop_spans(pose, settings)
    planes = _read_patch(number, images.take(real), spans, frame, settings)
    if is_slanted(settings, head):
        heights = np.column_stack([np.arange(size[1]) - (size[1] - 1) / 2, np.ones(size[1])]).astype(np.float32)
        grid = body.op("MatMul", heights, _pick(_grid_lines(pose, spans, size[0]), number))
        planes = planes.apply("GridSample", grid.reshape(1, size[1], size[0], 2))
    if settings.format.is_yuv:
        planes = planes + _black(settings, settings.format.channels).reshape(3, 1, 1)
    pixels = (convert_colours(planes, settings, "rgb", size) + 0.5).cast(TensorProto.UINT8)
    crop, goes_on = pixels.reshape(3, size[1], size[0]).transpose(1, 2, 0), go_on.apply("Identity")
    graph = helper.make_graph(
        body.nodes,
        g.fresh_name("body"),
        [declare_value(number.name, INT64, []), declare_value(go_on.name, BOOL, [])],
        [declare_value(goes_on.name, BOOL, []), declare_value(crop.name, TensorProto.UINT8, [size[1], size[0], 3])],
    )
    return g.op("Loop", real.dim(0).squeeze(0), True, body=graph)


def is_slanted(settings: Settings, head: Head) -> bool:
    """Whether a crop's sides may lie at an angle to the frame's, which takes the GridSample operator."""
    return bool(settings.crops and (settings.align or head.task.rotated))


def _pick(table: Tensor, number: Tensor) -> Tensor:
    """Inside the loop: this crop's entry of `table` [N,...]."""
    return number.g.op("Gather", table, number)


def _find_pose(rows: Tensor, settings: Settings, head: Head) -> _Pose:
    assert settings.crops
    g, (width, height) = rows.g, settings.crops
    if settings.align:
        pose = _fit_template(rows, spec.list_template(settings.align, settings.crops), settings.crops, head)
    elif head.task.rotated:
        direction = g.concat([rows.slice(4, 5, 1).apply(name) for name in ("Cos", "Sin")], 1)
        across, down = rows.slice(2, 3, 1) / float(width), rows.slice(3, 4, 1) / float(height)
        pose = _Pose(rows.slice(0, 2, 1), direction * across, direction @ _QUARTER_TURN * down)
    else:
        low, high = rows.slice(0, 2, 1), rows.slice(2, 4, 1)
        pose = _Pose((low + high) * 0.5, (high - low) * [1 / width, 0.0], (high - low) * [0.0, 1 / height])
    zoom = 1 + 2 * float(settings.crop_margin)
    table = g.concat([pose.centre, pose.across * zoom, pose.down * zoom], 1)
    table = g.where(table.apply("Abs").sum(1) < spec.FARTHEST, table, [-9.0, -9.0, 0.0, 0.0, 0.0, 0.0])
    return _Pose(*(table.slice(start, start + 2, 1) for start in (0, 2, 4)))


def _fit_template(rows: Tensor, template: list[tuple[float, float]], size: tuple[int, int], head: Head) -> _Pose:
    """The inverse of the similarity that takes the keypoints nearest to `template`, by least squares."""
    g, count, wanted = rows.g, len(template), np.array(template, np.float32)
    xs, ys = (rows.take(np.arange(count) * head.keypoints.values + axis, 1) for axis in (0, 1))
    mean = g.concat([xs.sum(1), ys.sum(1)], 1) / float(count)
    xs, ys, offsets = xs - mean.slice(0, 1, 1), ys - mean.slice(1, 2, 1), wanted - wanted.mean(axis=0)
    products = xs @ (offsets * np.array([1, -1], np.float32)) + ys @ offsets[:, ::-1].copy()  # dot and cross
    across = products * ((xs * xs + ys * ys).sum(1) / (products * products).sum(1))
    down, (x, y) = across @ _QUARTER_TURN, (np.subtract(size, 1) / 2 - wanted.mean(axis=0)).tolist()
    return _Pose(mean + 0.5 + across * x + down * y, across, down)


def _crop_spans(pose: _Pose, settings: Settings) -> _Spans:
    """For an upright crop, which is its own patch."""
    step, count = pose.across + pose.down, np.array(settings.crops, np.float32)
    width = step.apply("Abs").apply("Clip", 1.0, float(spec.WIDEST_MEAN if settings.antialias else 1))
    return _Spans(pose.centre - step * ((count - 1) / 2) - width * 0.5, step, width, step * 0.0 + count)


def _patch_spans(pose: _Pose, frame: Crop, settings: Settings) -> _Spans:
    """For a slanted crop: the frame's blocks that lie under it, each of which is no larger than one of its pixels."""
    assert settings.crops
    scale = (pose.across * pose.across + pose.down * pose.down) ** 0.5 * spec.BLOCK_SLACK
    side = scale.apply("Floor").apply("Clip", 1.0, float(spec.WIDEST_MEAN if settings.antialias else 1))
    half = pose.across.apply("Abs") * (settings.crops[0] / 2) + pose.down.apply("Abs") * (settings.crops[1] / 2)
    highest = ((side.g.vector(*frame.frame).cast(FLOAT) - 0.5) / side).apply("Floor")
    first, last = (
        edge.apply("Floor").apply("Relu").apply("Min", highest)
        for edge in ((pose.centre - half) / side - 0.5, (pose.centre + half) / side + 0.5)
    )
    return _Spans(first * side, side, side, last - first + 1.0)


def _grid_lines(pose: _Pose, spans: _Spans, width: int) -> Tensor:
    """[N,2,W x 2], as GridSample counts a patch: the way from each row of a crop to the next, and its middle row."""
    half, columns = spans.total * spans.step * 0.5, np.arange(width, dtype=np.float32)[:, None]
    centre, across, down = ((x / half).unsqueeze(1) for x in (pose.centre - spans.start - half, *pose[1:]))
    lines = [down * np.ones_like(columns), centre + across * (columns - np.float32((width - 1) / 2))]
    return half.g.concat(lines, 1).reshape(0, 2, -1)


def _read_patch(number: Tensor, images: Tensor, spans: _Spans, frame: Crop, settings: Settings) -> Tensor:
    """Inside the loop: float [1,C,h,w], upright, in the channels of the frame's format, and 0 for black."""
    g, body = images.g, number.g
    is_swapped, is_mirrored = frame.turns % 2, (frame.turns // 2, (frame.turns + 1) // 2 % 2)
    across, down = (
        _find_taps(_Spans(*(x.take(g.vector(own), 1) for x in spans)), length, mirrored)
        for own, length, mirrored in zip((is_swapped, 1 - is_swapped), frame.picture, is_mirrored, strict=True)
    )
    parts = [_read_plane(number, images, plane, across, down, frame, settings) for plane in settings.format.planes]
    planes = body.concat(parts, 1)
    if isinstance(is_swapped, int):
        return planes.transpose(0, 1, 3, 2) if is_swapped else planes
    yes, no = (body.subgraph().tensor(planes.name) for _ in range(2))
    return body.branch(is_swapped > 0, yes.transpose(0, 1, 3, 2), no.apply("Identity"))


def _find_taps(spans: _Spans, length: Dim, is_mirrored: Dim) -> _Taps:
    """`spans` are [N,1], along one axis. A pixel's weight is the share of a span that it covers."""
    g = spans.start.g
    end, mirrored = (g.vector(value).cast(FLOAT) for value in (length, is_mirrored))

    def count_to_most(counts: Tensor) -> Tensor:
        return g.arange(counts.max(0).reshape(1).cast(INT64)).cast(FLOAT)

    starts = spans.start + spans.step * count_to_most(spans.total).apply("Min", spans.total - 1.0)  # [N,n]
    low, high = (x.apply("Relu").apply("Min", end).unsqueeze(1) for x in (starts, starts + spans.width))
    reach = (high.apply("Ceil") - low.apply("Floor")).max(2, keep=False).apply("Max", 1.0)
    pixels = low.apply("Floor") + count_to_most(reach).unsqueeze(1)
    weights = ((pixels + 1.0).apply("Min", high) - pixels.apply("Max", low)).apply("Relu") / spans.width.unsqueeze(2)
    pixels = pixels.apply("Min", (high.apply("Ceil") - 1.0).apply("Relu"))  # those without weight read nothing new
    pixels = pixels * (1.0 - mirrored * 2.0) + mirrored * (end - 1.0)
    return _Taps(pixels, weights.transpose(0, 2, 1).unsqueeze(2), g.concat([spans.total, reach], 1).cast(INT64))


def _read_plane(
    number: Tensor, images: Tensor, plane: Plane, across: _Taps, down: _Taps, frame: Crop, settings: Settings
) -> Tensor:
    """Inside the loop: float [1,C,h,w] for one plane's channels, along the buffer's own axes."""
    g, body, channels = images.g, number.g, len(plane.channels)
    first_row = g.vector(frame.buffer[1] // 2 * plane.start).cast(FLOAT)
    rows, top, bottom = _relative((down.pixels * (1 / plane.shared_by[1])).apply("Floor") + first_row)
    cells = (across.pixels * (1 / plane.shared_by[0])).apply("Floor") * float(plane.step) + float(plane.offset)
    columns, left, right = _relative(cells)
    images, row_bytes = images.unsqueeze(1), frame.buffer[0] * plane.row_bytes(2) // 2
    corners = g.concat([images, top, left * channels], 1), g.concat([images + 1, bottom, right * channels], 1)
    lines = g.tensor(IMAGE_INPUT).reshape(0, -1, row_bytes)
    under = body.op("Slice", lines, *(_pick(corner, number) for corner in corners))

    def own(table: Tensor, taps: _Taps) -> Tensor:
        return _pick(table, number).apply("Slice", [0, 0], _pick(taps.needed, number), [0, -1])

    values = under.take(own(rows, down), 1).cast(FLOAT)  # [1,h,T,bytes]
    shorter = own(down.weights, down) @ values
    turned = shorter.reshape(1, 0, -1).transpose(0, 2, 1).reshape(_pick(right - left, number), -1)
    narrower = own(across.weights, across) @ turned.take(own(columns, across))  # [w,1,C x h]
    shapes = g.concat([images * 0 + [1, channels], down.needed.slice(0, 1, 1), across.needed.slice(0, 1, 1)], 1)
    planes = narrower.reshape(0, -1).transpose(1, 0).apply("Reshape", _pick(shapes, number))
    if not settings.format.is_yuv:
        return planes
    heights, widths = (own(taps.weights, taps).sum(2, keep=False) for taps in (down, across))
    return planes - heights @ widths.transpose(1, 0) * _black(settings, plane.channels).reshape(-1, 1, 1)


def _relative(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From float `places` [N,T,n]: int64 [N,n,T] that count from each patch's first, and [N,1] its start and stop."""
    flat = places.reshape(0, -1)
    start, stop = flat.reduce("ReduceMin", 1), flat.max(1) + 1.0
    return (places - start.unsqueeze(2)).transpose(0, 2, 1).cast(INT64), start.cast(INT64), stop.cast(INT64)


def _black(settings: Settings, channels: str) -> np.ndarray:
    return np.array([COLOUR_SPACES[settings.colour_space].black["yuv".index(x)] for x in channels], np.float32)
