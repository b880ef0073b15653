"""The model that `build` writes: NMS alone, from `boxes` [B,N,4] and `scores` [B,N,C]."""

from onnx import ModelProto, helper

from nms_onnx import __version__
from nms_onnx.emit.decode import Decoded
from nms_onnx.emit.filter import emit_thresholds
from nms_onnx.emit.outputs import emit_outputs, finish_model
from nms_onnx.emit.reading import Rows, largest, select_rows
from nms_onnx.emit.stages import Source, emit_selection
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor
from nms_onnx.spec import record as metadata
from nms_onnx.spec.settings import Settings

OPSET, IR_VERSION = 13, 7


def build_standalone(
    settings: Settings, names: tuple[str, ...] | None, shape: tuple[int, int, int] | None
) -> tuple[ModelProto, metadata.Record]:
    editor = Editor(_empty_model(), "nms")
    g = editor.g
    boxes, scores = g.tensor("boxes"), g.tensor("scores")
    batch, count, classes = shape or (scores.dim(0), scores.dim(1), scores.dim(2))
    if shape is None:
        with g.stage("input"):  # one blank box after the last, since N may be 0
            boxes, scores = (g.concat([x, g.zeros(batch, 1, x.dim(2))], 1) for x in (boxes, scores))
            count = count + 1

    def decode(rows: Rows | None) -> Decoded:
        tables = boxes.reshape(-1, 4), scores.reshape(-1, classes)
        return Decoded(*(table.take(rows.index) if rows else table for table in tables))

    removed = settings.groups.removed
    source = Source(
        batch, count, classes - removed, False, lambda: largest(scores, 2), lambda x: select_rows(x, [0]), decode
    )
    thresholds = emit_thresholds(g, settings, shape[2] - removed if shape else None)
    selection, taps = emit_selection(source, thresholds, settings)
    declared = shape or ("batch", "boxes", "classes")
    with g.stage("output"):
        returned = shape[2] - removed if shape else "merged_classes" if removed else "classes"
        outputs = emit_outputs(selection, selection.boxes, None, None, None, settings, declared[0], returned)
    editor.cut("boxes", FLOAT, [*declared[:2], 4])
    editor.cut("scores", FLOAT, declared)
    record = metadata.Record(metadata.FORMAT, __version__, settings, None, taps).with_names(
        names, shape[2] if shape else None
    )
    return finish_model(editor, outputs, record), record


def _empty_model() -> ModelProto:
    return helper.make_model(
        helper.make_graph([], "nms", [], []),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="nms-onnx",
        producer_version=__version__,
    )
