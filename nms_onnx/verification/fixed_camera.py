"""A fixed-camera model: the model inside its loop, which is verified like any other, and what it keeps over a clip."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from nms_onnx.core.errors import VerificationError
from nms_onnx.core.limits import MAX_NETWORK_SIDE
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.reference.fixed_camera import State, advance, measure_blocks
from nms_onnx.reference.layouts import Final, lay_out
from nms_onnx.reference.preprocess import Placement, place_region
from nms_onnx.reference.tiles import Window, upright_bounds
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.outputs import read_class_scores, read_rows
from nms_onnx.spec.fixed_camera import (
    BLOCKS,
    CHANGE,
    STATE_INPUT,
    STATE_OUTPUT,
    WINDOW,
    cell_side,
    window_settings,
)
from nms_onnx.spec.frames import Geometry
from nms_onnx.spec.record import IMAGE_INPUT, Record
from nms_onnx.spec.tiles import IN_LOOP
from nms_onnx.verification.cases import ROW_PADDING, Case, list_geometries, make_case, steps_of, stretch
from nms_onnx.verification.checking import locate_errors
from nms_onnx.verification.detector import DetectorChecker
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runtime
from nms_onnx.verification.selection import compare_output
from nms_onnx.verification.tapping import threshold_passing, with_confidence, with_taps
from nms_onnx.verification.tiles import expose_each_run, open_loop, size_for_six_tiles

_FRAME = (854, 642)
_OBJECTS = 8  # the threshold is set so that about as many are found: enough to keep some, and to replace others
_MOST_STILL_FRAMES = 60
BLOCK_LEVELS = 1.0


def one_window(written: LoadedModel, record: Record, is_fed: bool = False) -> tuple[LoadedModel, Record]:
    """The model that the loop runs, taken out of it. It looks at the whole frame, unless its WINDOW `is_fed`."""
    editor = Editor(written.proto)
    outputs = open_loop(editor)
    editor.inputs = [value for value in editor.inputs if value.name != STATE_INPUT]
    if is_fed:
        editor.cut(WINDOW, TensorProto.INT64, [4])
    else:
        editor.replace(WINDOW, [0, 0, 2 * MAX_NETWORK_SIDE, 2 * MAX_NETWORK_SIDE])
    editor.set_outputs(IN_LOOP[name] for name in outputs)
    editor.rename({IN_LOOP[name]: name for name in outputs})
    return written.with_proto(editor.finish()), replace(record, settings=window_settings(record.settings))


def check_window(checker: DetectorChecker, written: LoadedModel, photos: Sequence[Source]) -> None:
    """`checker` is for `written`, a model whose WINDOW is fed. Its window is the frame's lower right part."""
    picture, geometry = make_first_frame(checker.record, photos)
    case = make_case("a window of a frame", [picture], written, checker.record, geometry=geometry)
    padded, cell = place_case(case, picture, checker.record).padded, cell_side(checker.input)
    window = Window(padded[0] // cell // 3 * cell, padded[1] // cell // 4 * cell, *padded)
    case = case._replace(feeds=case.feeds | {WINDOW: np.array(window, np.int64)}, window=window)
    with locate_errors(f"verification failed on {case.label}"):
        seen = checker.observe(case)
        if checker.record.settings.masks:
            checker.check_masks(case, seen)
        checker.check(case, seen.outputs, seen.truth, seen.placement)


def check_clip(
    written: LoadedModel, record: Record, photos: Sequence[Source], runtime: Runtime, report: Verification
) -> None:
    """Pass the state along a generated clip. The reference is given what the graph found in each of its windows."""
    assert record.input
    settings, (picture, geometry) = record.settings, make_first_frame(record, photos)
    conf = min(settings.conf, settings.conf if report.lowest_conf is None else report.lowest_conf) / 4
    editor = Editor(with_taps(with_confidence(written.proto, record, conf), [BLOCKS], [record.taps.conf]))
    expose_each_run(editor, [declare_value(WINDOW, TensorProto.INT64, [4])])
    run, carried = runtime.open(written.with_proto(editor.finish())), Feeds()

    def play(frames: Sequence[tuple[str, np.ndarray]], conf: float, state: State | None) -> State:
        shown = None
        for label, pixels in frames:
            if pixels is not shown:
                case = make_case("", [pixels], written, record, geometry=geometry, padding=ROW_PADDING)
                assert record.input and case.geometry
                placement, shown = place_case(case, pixels, record), pixels
                blocks = measure_blocks(case.feeds[IMAGE_INPUT][0], case.geometry, settings, record.input, placement)
            with locate_errors(f"verification failed on a generated clip, at {label}"):
                outputs = run(case.feeds | carried | {record.taps.conf: np.array([conf], np.float32)})
                compare_output(BLOCKS, outputs[BLOCKS], blocks.transpose(2, 0, 1).astype(np.float32), BLOCK_LEVELS)
                state = _follow(state, (pixels.shape, np.float32(conf)), outputs, placement, record)
            carried[STATE_INPUT] = outputs[STATE_OUTPUT]
        assert state
        return state

    first = play([("its first frame", picture)], conf, None)
    conf = max(conf, threshold_passing(first.found.scores, min(_OBJECTS, settings.max_det - 1)))
    boxes = upright_bounds(first.found.boxes[first.found.scores > conf])
    frames = list(_generate_frames(picture, boxes, settings.frame is None, settings.refresh))
    play(frames, conf, first)
    report.inputs += f", and a clip of {len(frames) + 1} frames"


def make_first_frame(record: Record, photos: Sequence[Source]) -> tuple[np.ndarray, Geometry]:
    geometry = next(iter(list_geometries(record.settings)), record.settings.geometry)
    size = size_for_six_tiles(record.settings, geometry.region) if record.settings.tile else _FRAME
    size = geometry.turn(record.settings.frame) if record.settings.frame else size
    return stretch(read_photo(photos[0]), size) if photos else generate_pictures(1, size)[0], geometry


def place_case(case: Case, pixels: np.ndarray, record: Record) -> Placement:
    assert record.input and case.geometry
    return place_region((pixels.shape[1], pixels.shape[0]), record.input, steps_of(record).fit, case.geometry.region)


def _generate_frames(
    picture: np.ndarray, boxes: np.ndarray, may_resize: bool, refresh: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Frames to follow `picture`, each with what it shows. `boxes` [N,4] are those of its detections."""
    height, width = picture.shape[:2]

    def spot(x: float, y: float) -> tuple[slice, slice]:
        return slice(int(y * height), int((y + 0.07) * height)), slice(int(x * width), int((x + 0.05) * width))

    yield "a new threshold", picture
    for left, top, right, bottom in boxes[np.argsort((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))[:2]]:
        for label, x in (("beside", right / width + 0.03), ("on", (left + right) / 2 / width)):
            picture = picture.copy()
            picture[spot(x, (top + bottom) / 2 / height)] += 128
            yield f"a change {label} a detection", picture
    for centres in ([(0.02, 0.03), (0.76, 0.62)], [(0.3, 0.25), (0.94, 0.92)]):
        picture = picture.copy()
        for centre in centres:
            picture[spot(*centre)] += 128
        yield "a change in some places", picture
    for _ in range(3):
        picture = picture.copy()
        picture[spot(0.6, 0.3)] += ceil(CHANGE * 0.4)
        yield "a slow change", picture
    yield from [("a still frame", picture)] * min(refresh, _MOST_STILL_FRAMES)
    yield "a cut", 255 - picture
    if may_resize:
        yield "a frame of another size", stretch(255 - picture, (width - 2, height))


def _follow(state: State | None, key: object, outputs: Feeds, placement: Placement, record: Record) -> State:
    """The reference's next state. Raises VerificationError unless the graph looked where it did and kept the same."""
    assert record.input
    windows = [
        Window(*window) for window in outputs[f"each {WINDOW}"].reshape(-1, 4)[: outputs["runs"].item()].tolist()
    ]
    runs = enumerate(windows)
    read = partial(_read_found, record=replace(record, settings=window_settings(record.settings)))

    def look(window: Window) -> Final:
        number, got = next(runs, (0, None))
        if got != window:
            raise VerificationError(f"the loop looks at {windows}, and should look at {window} in its turn.")
        return read({name: outputs[f"each {name}"][number] for name in IN_LOOP if f"each {name}" in outputs})

    state = advance(state, key, outputs[BLOCKS].transpose(1, 2, 0), look, placement, record.input, record.settings)
    if spare := next(runs, None):
        raise VerificationError(f"the loop looks at {spare[1]}, where it need not.")
    got = _read_found(outputs, record)
    compare_output("detections", _sort_rows(got), _sort_rows(state.found), 0)
    compare_output("det_scores", got.scores, state.found.scores, 0)
    for name, expected in lay_out(
        [got._replace(extras=None) if record.settings.masks else got], record.settings
    ).items():
        compare_output(name, outputs.get(name), expected, 0)
    if record.settings.masks and outputs["det_masks"][0, len(got.scores) :].any():
        raise VerificationError(f"det_masks is not zero after its {len(got.scores)} detections.")
    return state


def _read_found(outputs: Feeds, record: Record) -> Final:
    """One frame's or window's detections, with keypoints or finished masks as their extras."""
    assert record.head
    boxes, scores, classes, extras = read_rows(outputs, 0, record)
    if record.settings.masks:
        extras = outputs["det_masks"][0, : len(scores)]
    elif not record.head.task.has_keypoints:
        extras = None
    return Final(boxes, scores, classes, extras, read_class_scores(outputs, 0, len(scores)))


def _sort_rows(found: Final) -> np.ndarray:
    """float32 [N,values] in an order of their own, since a runtime may order equal scores as it likes."""
    parts = [part.reshape(len(part), np.prod(part.shape[1:], dtype=int)) for part in found if part is not None]
    rows = np.hstack(parts).astype(np.float32)
    return rows[np.lexsort(rows[:, :6].T)]
