"""Changing the thresholds and names of a format-1 model, whose dropped layers cannot be restored."""

import numpy as np
from msgspec.structs import replace
from onnx import numpy_helper

from nms_onnx import __version__
from nms_onnx.importers.request import Request
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.spec import record as metadata
from nms_onnx.spec.names import class_table, number_classes
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import OPTIONS
from nms_onnx.spec.ultralytics import ultralytics_metadata

_CHANGEABLE = ("conf", "iou", "classes", "class_conf")


def change_thresholds(written: LoadedModel, record: Record, request: Request) -> tuple[LoadedModel, Record] | None:
    """None if the request asks for more than other thresholds, classes or names."""
    assert record.head is not None
    count, background = record.head.scores.classes or 1, record.head.scores.background
    names = request.names.required_for(count, background) if request.names else record.names
    settings = number_classes(request.over(record.settings), names, count)
    differing = {key for key in OPTIONS if getattr(settings, key) != getattr(record.settings, key)}
    if request.head or request.anchors or request.calibration or request.cascade or differing - set(_CHANGEABLE):
        return None
    editor, taps = Editor(written.proto), record.taps
    table = class_table(settings, record.head.scores.classes)
    values = {taps.conf: [settings.conf], taps.iou: [settings.iou]}
    if taps.class_conf:
        values[taps.class_conf] = table or [-1] * count
    elif table is not None:
        taps = replace(taps, class_conf=_add_class_table(editor, record, table))
    editor.weights |= {
        name: numpy_helper.from_array(np.array(value, np.float32), name) for name, value in values.items()
    }
    changed = replace(record, version=__version__, settings=settings, names=names, taps=taps)
    editor.metadata |= {**ultralytics_metadata(changed, editor.metadata), metadata.KEY: metadata.encode(changed)}
    return written.with_proto(editor.finish()), changed


def _add_class_table(editor: Editor, record: Record, table: list[float]) -> str:
    """In format 1 two nodes read the confidence: the Mul of the early test, and the Greater of the exact one."""
    g, taps = editor.g, record.taps
    stored = g.constant(table, g.fresh_name("class_thresholds"))
    by_class = g.where(stored < 0.0, editor.tensor(taps.conf), stored)
    exact = by_class.take(editor.tensor(taps.candidates["classes"])) if "classes" in taps.candidates else by_class
    for node in editor.nodes:
        if taps.conf in node.input:
            limit = exact if node.op_type == "Greater" else by_class.reduce("ReduceMin", 0)
            editor.set_input(node, list(node.input).index(taps.conf), limit)
    return stored.name
