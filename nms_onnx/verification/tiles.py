"""A tiled model: the model inside its loop, which is verified like any other, and the cutting and merging around it."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from nms_onnx.core.errors import VerificationError
from nms_onnx.core.limits import MAX_PHOTO_SIDE
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.frames import locate_region
from nms_onnx.reference.layouts import Final
from nms_onnx.reference.methods import group_numbers
from nms_onnx.reference.selection import Candidates, class_thresholds
from nms_onnx.reference.tiles import Window, pool_views, region_windows, seam_scores, view_scores
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.outputs import read_class_scores, read_rows
from nms_onnx.runtime.preprocessor import make_preprocessor
from nms_onnx.spec.fixed_camera import STATE_INPUT
from nms_onnx.spec.frames import REGION_INPUT, bounds_of
from nms_onnx.spec.record import IMAGE_INPUT, Record
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import (
    IN_LOOP,
    SEAM_SCORES,
    VIEW_LIMIT,
    VIEW_REGION,
    VIEW_SCORES,
    edge_reach,
    names_in_loop,
    tile_settings,
    tile_steps,
)
from nms_onnx.verification.candidates import TappedCandidates, Tolerance
from nms_onnx.verification.cases import ROW_PADDING, Case, list_geometries, make_case, stretch
from nms_onnx.verification.checking import locate_errors
from nms_onnx.verification.detector import compare_network_input
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runtime
from nms_onnx.verification.selection import SelectionCheck, compare_output
from nms_onnx.verification.tapping import with_confidence, with_taps

_OLD_MERGING = (
    "only the model for one tile was compared. This file merges its tiles by an older rule, which can count an "
    "object on a seam twice. Run `nms-onnx append` on it to bring it up to date."
)
_SCORE_ROUNDING = 1e-5
_LARGEST_SIDE = 4096
_INTEGERS = {"num_dets": TensorProto.INT32, "det_classes": TensorProto.INT32, "det_masks": TensorProto.UINT8}


def one_tile(tiled: LoadedModel, record: Record, limit: tuple[int, int] | None = None) -> tuple[LoadedModel, Record]:
    """The model that the loop runs on each tile, taken out of it. `limit` is the value of its VIEW_LIMIT."""
    editor, settings = Editor(tiled.proto), record.settings
    outputs = open_loop(editor)
    outer = (IMAGE_INPUT, REGION_INPUT) if settings.region == "free" else (IMAGE_INPUT,)
    editor.inputs = [
        value for value in editor.inputs if value.name not in (*outer, *[STATE_INPUT] * settings.fixed_camera)
    ]
    editor.cut(names_in_loop(settings)[IMAGE_INPUT], TensorProto.UINT8, [1, *settings.format.shape("width", "height")])
    if not settings.takes_plain_frames:
        editor.cut(VIEW_REGION, TensorProto.FLOAT, [4])
        editor.replace(VIEW_LIMIT, list(limit or (MAX_PHOTO_SIDE,) * 2))
    editor.set_outputs(IN_LOOP[name] for name in outputs)
    editor.rename({inside: name for name, inside in names_in_loop(settings).items()})
    return tiled.with_proto(editor.finish()), replace(record, settings=tile_settings(record.settings))


def open_loop(editor: Editor) -> list[str]:
    """Put the body of the loop that runs the network in that loop's place. Returns the outputs of the model in it."""
    loop = _loop_of(editor.nodes)
    body = _body(loop)
    editor.nodes = [*(node for node in editor.nodes if node is not loop), *body.node]
    editor.made_by = topology.producers(editor.nodes)
    editor.weights |= {tensor.name: tensor for tensor in body.initializer}
    return _tile_outputs(body)


def expose_each_run(editor: Editor, others: Sequence[ValueInfoProto] = ()) -> None:
    """Also return the outputs of the model in the loop, and `others` of its body, stacked and named "each NAME".

    The output "runs" counts them: after none, OpenVINO's stacks still hold an earlier call's.
    """
    loop, g = _loop_of(editor.nodes), editor.g.subgraph()
    so_far = g.tensor(g.fresh_name("runs"))
    _body(loop).input.append(declare_value(so_far.name, TensorProto.INT64, [1]))
    _body(loop).output.append(declare_value((so_far + 1).name, TensorProto.INT64, [1]))
    _body(loop).node.extend(g.nodes)
    loop.input.append(g.name_of([0]))
    loop.output.append("runs")
    editor.expose(["runs"])
    names = [name for name in _tile_outputs(_body(loop)) if name != "mask_prototypes"]  # whose shape may differ
    values = {name: declare_value(IN_LOOP[name], _INTEGERS.get(name, TensorProto.FLOAT)) for name in names}
    for name, value in (values | {value.name: value for value in others}).items():
        _body(loop).output.append(value)
        loop.output.append(f"each {name}")
        editor.expose([f"each {name}"])


def check_merging(
    tiled: LoadedModel,
    record: Record,
    photos: Sequence[Source],
    runtime: Runtime,
    tolerance: Tolerance,
    report: Verification,
) -> None:
    """On a frame of three by two tiles, at a threshold so low that boxes are cut, kept and merged."""
    settings = record.settings
    assert settings.tile
    if record.revision == 1:
        report.notes.append(_OLD_MERGING)
        return
    conf = min(settings.conf, settings.conf if report.lowest_conf is None else report.lowest_conf) / 4
    tiled = tiled.with_proto(with_confidence(tiled.proto, record, conf))
    frame = None if settings.takes_plain_frames else settings.frame  # only a plain frame's size is not built in
    record = replace(record, settings=replace(settings.at_confidence(conf), frame=frame))
    geometry = next(iter(list_geometries(settings)), settings.geometry)
    size = geometry.turn(frame) if frame else size_for_six_tiles(settings, geometry.region)
    photo = stretch(read_photo(photos[0]), size) if photos else generate_pictures(1, size)[0]
    case = make_case("", [photo], tiled, record, geometry=geometry, padding=ROW_PADDING)
    parts = region_windows(size, settings, geometry.region)
    with locate_errors(f"verification failed on a frame of {len(parts) - 1} tiles"):
        outputs = runtime.open(tiled.with_proto(_with_each_tile(tiled.proto)))(case.feeds)
        each = {name: outputs[f"each {name}"][:, 0] for name in IN_LOOP if f"each {name}" in outputs}
        if len(each["num_dets"]) != len(parts):
            raise VerificationError(f"the loop runs {len(each['num_dets'])} times, and should {len(parts)}.")
        for number, alone in enumerate(_run_views(tiled, record, case, size, parts, runtime, report)):
            if not np.isclose(each["det_scores"][number, 0], alone["det_scores"][0, 0], *tolerance.score[::-1]):
                raise VerificationError(f"run {number} of the loop does not look at {parts[number]}.")
        found = [
            _final(each, number, replace(record, settings=tile_settings(settings))) for number in range(len(parts))
        ]
        pool = _compare_scores(outputs, found, parts, record)
        check = SelectionCheck(record, record.settings, tolerance, runtime.orders_ties, None)
        check.compare(outputs, [_candidates(pool, record, size)], report)
        if settings.masks:
            masks = np.concatenate([each["det_masks"][number, : len(own.scores)] for number, own in enumerate(found)])
            _compare_masks(outputs, record, pool, masks)


def size_for_six_tiles(settings: Settings, region: tuple[float, ...] | None) -> tuple[int, int]:
    """The size of a frame whose `region` has three by two tiles, unless that would be very large."""
    assert settings.tile
    (width, height), (across, down) = settings.tile, tile_steps(settings)
    size = np.array([width + across + across // 5 + 1, height + down // 3 + 1])
    if region:
        corners = np.reshape(bounds_of(region), (2, 2))
        size = np.minimum(size / (corners[1] - corners[0]), np.maximum(size, _LARGEST_SIDE)).astype(int)
    return tuple((size + size % 2 * settings.format.is_yuv).tolist())


def _run_views(
    tiled: LoadedModel,
    record: Record,
    case: Case,
    size: tuple[int, int],
    parts: Sequence[Window],
    runtime: Runtime,
    report: Verification,
) -> Iterator[Feeds]:
    """The outputs of the model for one tile, run alone on each of `parts` of the case's frame, which has `size`."""
    if record.settings.fixed_camera:
        case = case._replace(feeds={name: value for name, value in case.feeds.items() if name != STATE_INPUT})
    assert record.input and case.geometry
    if record.settings.takes_plain_frames:
        run, frame = runtime.open(one_tile(tiled, record)[0]), case.feeds[IMAGE_INPUT]
        yield from (run(case.feeds | {IMAGE_INPUT: frame[:, y1:y2, x1:x2].copy()}) for x1, y1, x2, y2 in parts)
        return
    for limit, views in ((None, parts[:1] if parts[1:] else []), (record.settings.tile, parts[1:] or parts)):
        alone, name = one_tile(tiled, record, limit)[0], record.input.name
        run = runtime.open(alone.with_proto(with_taps(alone.proto, [name])))
        for view in views:
            region = np.divide(view, size * 2).astype(np.float32)
            outputs = run(case.feeds | {REGION_INPUT: region})
            if view in (views[0], views[-1]):
                shown = case._replace(geometry=case.geometry._replace(region=tuple(region.tolist())))
                compare_network_input(outputs[name], shown, record, report, limit)
            yield outputs


def look_in_tiles(
    tiled: LoadedModel,
    record: Record,
    photos: Sequence[Source],
    runtime: Runtime,
    report: Verification,
) -> None:
    """Raise the report's best score with the model as saved. Shrunk whole, a photo of small objects shows none."""
    if not photos or report.best_score > record.settings.conf:
        return
    run, preprocessor = runtime.open(tiled), make_preprocessor(record, tiled.label)
    for photo in map(read_photo, photos):
        preprocessor.check_shape(photo, tiled.label)
        outputs = run(
            preprocessor.make_feeds([preprocessor.prepare(photo)[0]])
            | other_feeds(tiled.proto, 1, *preprocessor.input_names)
        )
        scores = read_rows(outputs, 0, record).scores
        if len(scores):
            report.best_score = float(scores.max())
            return


def _loop_of(nodes: Sequence[NodeProto]) -> NodeProto:
    for node in nodes:
        if node.op_type == "Loop" and IN_LOOP["num_dets"] in topology.producers(_body(node).node):
            return node
    raise VerificationError("the loop over tiles that the metadata names is gone. Run `append` again.")


def _body(loop: NodeProto) -> GraphProto:
    return next(topology.subgraphs(loop))


def _tile_outputs(body: GraphProto) -> list[str]:
    made = topology.producers(body.node)
    return [name for name, inside in IN_LOOP.items() if inside in made and name != IMAGE_INPUT]


def _with_each_tile(model: ModelProto) -> ModelProto:
    """A copy that takes frames of any size, and also returns each run's outputs, stacked, and the pool's scores."""
    editor = Editor(model)
    expose_each_run(editor)
    frames = next(value for value in editor.inputs if value.name == IMAGE_INPUT)
    for side, name in zip(frames.type.tensor_type.shape.dim[1:3], ("height", "width"), strict=True):
        side.dim_param = name
    return with_taps(editor.finish(), [SEAM_SCORES, VIEW_SCORES])


def _compare_scores(outputs: Feeds, found: Sequence[Final], parts: Sequence[Window], record: Record) -> Final:
    """The pool with the graph's scores. Each step starts from the graph's own, since a last bit can turn a choice."""
    assert record.input
    settings = record.settings
    # A model that is handed the whole frame has moved its boxes already.
    pool, views = pool_views(found, parts if settings.takes_plain_frames else [Window(0, 0, 0, 0)] * len(parts))
    # The graph's tables start with a blank row, and have one for each view that found nothing.
    is_real = np.concatenate([[False], *(np.arange(max(len(each.scores), 1)) < len(each.scores) for each in found)])

    def compare(name: str, expected: np.ndarray) -> Final:
        column = np.zeros((len(is_real), 1), np.float32)
        column[is_real, 0] = expected
        compare_output(name, outputs[name], column, _SCORE_ROUNDING)
        return pool._replace(scores=outputs[name][is_real, 0])

    scores, cut = seam_scores(pool, views, parts, edge_reach(settings, record.input))
    by_group = compare(SEAM_SCORES, scores)._replace(classes=group_numbers(pool.classes, settings))
    return compare(VIEW_SCORES, view_scores(by_group, views, parts, cut, settings.agnostic))


def _final(each: Feeds, number: int, record: Record) -> Final:
    boxes, scores, classes, extras = read_rows(each, number, record)
    return Final(
        boxes,
        scores,
        classes,
        extras if "det_keypoints" in each else None,
        read_class_scores(each, number, len(scores)),
    )


def _candidates(pool: Final, record: Record, frame: tuple[int, int]) -> TappedCandidates:
    counts = pool.scores > class_thresholds(record.settings, record.class_count)[pool.classes]
    if polygon := record.settings.geometry.polygon:
        counts &= locate_region(frame, polygon).distance_outside(pool.boxes) <= 0
    pairs = Candidates(np.arange(len(counts)), pool.classes, pool.scores)
    return TappedCandidates(pairs, pool.boxes, pool.extras, pool.class_scores).take(counts)


def _compare_masks(outputs: Feeds, record: Record, pool: Final, masks: np.ndarray) -> None:
    boxes, got = read_rows(outputs, 0, record).boxes, outputs["det_masks"][0]
    for row, box in enumerate(boxes):
        if not any(np.array_equal(got[row], mask) for mask in masks[(pool.boxes == box).all(axis=1)]):
            raise VerificationError(f"det_masks[0, {row}] is not the mask that its tile gave for that box.")
    if got[len(boxes) :].any():
        raise VerificationError(f"det_masks is not zero after its {len(boxes)} detections.")
