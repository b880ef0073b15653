"""Changing the thresholds and names of a format-1 model, whose dropped layers cannot be restored."""

import numpy as np
from msgspec.structs import replace
from onnx import numpy_helper

from nms_onnx import __version__
from nms_onnx.base.errors import InputError
from nms_onnx.graph.filter import class_table
from nms_onnx.host.loading import Host
from nms_onnx.ir.editor import Editor
from nms_onnx.spec import record as metadata
from nms_onnx.spec.names import Names
from nms_onnx.spec.options import flag
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import OPTIONS, Settings
from nms_onnx.spec.ultralytics import ultralytics_metadata

_CHANGEABLE = ("conf", "iou", "classes", "class_conf")


def with_thresholds(written: Host, record: Record, settings: Settings, names: Names | None) -> tuple[Host, Record]:
    """Raises InputError if `settings` differ from the record's in anything but thresholds."""
    assert record.head is not None
    for key in OPTIONS:
        if key not in _CHANGEABLE and getattr(settings, key) != getattr(record.settings, key):
            raise cannot_change(written, flag(key))
    editor, taps = Editor(written.proto), record.taps
    table = class_table(settings, record.head.scores.classes)
    values = {taps.conf: np.array([settings.conf], np.float32), taps.iou: np.array([settings.iou], np.float32)}
    if taps.class_conf:
        values[taps.class_conf] = np.full(record.head.scores.classes or 1, -1, np.float32) if table is None else table
    elif table is not None:
        taps = replace(taps, class_conf=_add_class_table(editor, record, table))
    editor.weights |= {name: numpy_helper.from_array(value, name) for name, value in values.items()}
    changed = replace(record, version=__version__, settings=settings, names=names, taps=taps)
    editor.metadata |= {**ultralytics_metadata(changed, editor.metadata), metadata.KEY: metadata.encode(changed)}
    return written.with_proto(editor.finish()), changed


def cannot_change(written: Host, what: str) -> InputError:
    return InputError(
        f"{written.label} comes from nms-onnx 0.1, which kept too little of the network to change {what}. Only its "
        "thresholds, --classes and --names can change. Start from the original model."
    )


def _add_class_table(editor: Editor, record: Record, table: np.ndarray) -> str:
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
