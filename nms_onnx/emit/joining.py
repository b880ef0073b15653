"""The last step of writing a model: its threshold inputs, its outputs and its record."""

from collections.abc import Sequence

from onnx import ModelProto, ValueInfoProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor, declared
from nms_onnx.spec import record as metadata
from nms_onnx.spec.ultralytics import hides_batch_name, ultralytics_metadata


def finish_model(editor: Editor, outputs: Sequence[ValueInfoProto], record: metadata.Record) -> ModelProto:
    """The edited model, returning only `outputs`, with `record` in its metadata."""
    if hides_batch_name(record):
        outputs[0].type.tensor_type.shape.dim[0].ClearField("dim_param")
    editor.set_outputs(outputs)
    _name_in_place(editor, {output.name for output in outputs})
    editor.metadata |= {**ultralytics_metadata(record, editor.metadata), metadata.KEY: metadata.encode(record)}
    if record.settings.runtime_thresholds:
        used = {name for node in editor.g.nodes for name in topology.reads(node)}
        editor.inputs += [declared(name, FLOAT, [1]) for name in (record.taps.conf, record.taps.iou) if name in used]
    return editor.finish()


def _name_in_place(editor: Editor, outputs: set[str]) -> None:
    """Do without the Identity that names each output, for which CoreML would take the data back from the CPU."""
    for node in list(editor.g.nodes):
        if node.op_type == "Identity" and node.output[0] in outputs:
            editor.g.nodes.remove(node)
            editor.replace(node.output[0], editor.tensor(node.input[0]))
