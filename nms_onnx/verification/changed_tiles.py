"""A tiled model for a fixed camera: which views it runs over a clip, and that skipping the others changes nothing."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.reference.fixed_camera import find_changed_views, find_moved, measure_blocks
from nms_onnx.reference.tiles import region_windows
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.fixed_camera import BLOCKS, POOL_ROOM, STATE_INPUT, STATE_OUTPUT, VIEW
from nms_onnx.spec.record import IMAGE_INPUT, OUTPUT_NAMES, Record
from nms_onnx.spec.tiles import SEAM_SCORES
from nms_onnx.verification.cases import ROW_PADDING, make_case
from nms_onnx.verification.checking import locate_errors
from nms_onnx.verification.fixed_camera import BLOCK_LEVELS, make_first_frame, place_case
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runtime
from nms_onnx.verification.selection import compare_output
from nms_onnx.verification.tapping import with_confidence, with_taps
from nms_onnx.verification.tiles import expose_each_run


def check_tiled_clip(
    written: LoadedModel, record: Record, photos: Sequence[Source], runtime: Runtime, report: Verification
) -> None:
    """One corner of the first tile changes. The outputs must then be those that a fresh start gives."""
    assert record.input
    settings, (picture, geometry) = record.settings, make_first_frame(record, photos)
    conf = min(settings.conf, settings.conf if report.lowest_conf is None else report.lowest_conf)
    editor = Editor(with_taps(with_confidence(written.proto, record, conf), [BLOCKS, SEAM_SCORES]))
    expose_each_run(editor, [declare_value(VIEW, TensorProto.INT64, [])])
    run = runtime.open(written.with_proto(editor.finish()))
    views = region_windows((picture.shape[1], picture.shape[0]), settings, geometry.region)
    (left, top, right, bottom), changed = views[min(1, len(views) - 1)], picture.copy()
    side = min(right - left, bottom - top) // 5 + 1
    changed[top : top + side, left : left + side] += 128
    touched = {number for number, view in enumerate(views) if max(view[0] - left, view[1] - top) < side + 2}
    seen, age, carried = None, 0, None
    for number, pixels in enumerate([picture, picture, changed, changed]):
        case = make_case("", [pixels], written, record, geometry=geometry, padding=ROW_PADDING)
        assert case.geometry
        with locate_errors(f"verification failed on frame {number} of a generated clip"):
            outputs = run(case.feeds if carried is None else case.feeds | {STATE_INPUT: carried})
            placement = place_case(case, pixels, record)
            blocks = measure_blocks(case.feeds[IMAGE_INPUT][0], case.geometry, settings, record.input, placement)
            compare_output(BLOCKS, outputs[BLOCKS], blocks.transpose(2, 0, 1).astype(np.float32), BLOCK_LEVELS)
            blocks, age = outputs[BLOCKS].transpose(1, 2, 0), age + 1
            if seen is None or age >= settings.refresh:
                seen, age = np.full_like(blocks, np.inf), 0
            moved = find_moved(blocks, seen)
            got, expected = (
                outputs[f"each {VIEW}"].ravel()[: outputs["runs"].item()].tolist(),
                find_changed_views(moved, views),
            )
            if got != expected:
                raise VerificationError(f"the loop runs the views {got}, and should run {expected}.")
            if number in (0, 2):  # a view that is skipped for too faint a change may rightly differ
                afresh = run(case.feeds) if number and touched <= set(got) else outputs
            for name in outputs.keys() & {SEAM_SCORES, *OUTPUT_NAMES}:
                compare_output(name, outputs[name], afresh[name], 0)
        has_room = len(outputs[SEAM_SCORES]) <= POOL_ROOM * settings.max_det + 1
        seen, carried = np.where(moved[..., None], blocks, seen) if has_room else None, outputs[STATE_OUTPUT]
    report.inputs += ", and a clip of 4 frames"
