"""What a written model keeps, under the metadata key `nms_onnx_source`, so that it can be made again."""

import zlib

import msgspec
import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, helper

from nms_onnx.base.errors import InputError
from nms_onnx.base.exhaustion import raise_if_out_of_memory
from nms_onnx.host.inputs import input_shape, required_inputs
from nms_onnx.host.loading import Host
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.own.spares import restored, spare_graph
from nms_onnx.spec.head import Head, Section
from nms_onnx.spec.record import IMAGE_INPUT, KEY, NetworkInput, Record

RECIPE_KEY = "nms_onnx_source"  # it follows the record's format number
# --layout packed sets these.
_CONSUMER_KEYS = ("task", "names", "imgsz", "stride", "batch", "channels", "kpt_shape", "head", "end2end")
_MOST_SPARE_BYTES = 2**31


class Origin(Section, frozen=True):
    """What was so before nms-onnx made its own choices, which other options could change."""

    input: NetworkInput
    trim_padding: bool | None = None
    small_weights: bool = False  # the file as found stored them as bytes, so ours should too


class _Recipe(Section, frozen=True):
    origin: Origin
    metadata: dict[str, str]  # the network's own values of _CONSUMER_KEYS
    spare: bytes  # a GraphProto, compressed with zlib


def recipe_text(network: Host, written: Host, record: Record, origin: Origin) -> str:
    assert record.head is not None
    editor = Editor(network.proto)
    editor.set_outputs(_outputs_read(record.head))
    needed = network.proto if editor.outputs == list(network.proto.graph.output) else editor.finish()
    spare = spare_graph(network.with_proto(needed), written.proto, record.settings.tile is not None)
    own = {key: value for key, value in editor.metadata.items() if key in _CONSUMER_KEYS}
    return msgspec.json.encode(_Recipe(origin, own, zlib.compress(spare.SerializeToString()))).decode()


def network_of(written: Host, record: Record) -> tuple[Host, Origin] | None:
    """The network inside a written model. None for one of format 1 whose last layers were pushed down."""
    metadata = topology.metadata_of(written.proto)
    if RECIPE_KEY not in metadata:
        return _still_whole(written, record)
    try:
        recipe = msgspec.json.decode(metadata[RECIPE_KEY], type=_Recipe)
        spare = GraphProto.FromString(zlib.decompressobj().decompress(recipe.spare, _MOST_SPARE_BYTES))
    except (msgspec.DecodeError, zlib.error, DecodeError, RecursionError) as error:
        raise_if_out_of_memory(error)
        raise InputError(
            f"the {RECIPE_KEY} metadata of {written.label} is damaged: {error}. Start from the original model."
        ) from error
    model = restored(written, spare, record.settings.tile is not None)
    others = {key: value for key, value in metadata.items() if key not in (KEY, RECIPE_KEY, *_CONSUMER_KEYS)}
    helper.set_model_props(model, others | recipe.metadata)
    return written.with_proto(model), recipe.origin


def _still_whole(written: Host, record: Record) -> tuple[Host, Origin] | None:
    assert record.head is not None and record.input is not None
    editor, network, outputs = Editor(written.proto), record.input, _outputs_read(record.head)
    if not editor.made_by.keys() >= set(outputs):
        return None
    required = {value.name for value in required_inputs(written.proto)}
    editor.inputs = [value for value in editor.inputs if value.name in required]
    if record.settings.input == "image":
        editor.inputs = [value for value in editor.inputs if value.name != IMAGE_INPUT]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(network.dtype))
        editor.cut(network.name, kind, input_shape(network, network.batch or "batch", network.size))
    editor.set_outputs(outputs)
    del editor.metadata[KEY]
    editor.metadata.pop("end2end", None)
    return written.with_proto(editor.finish()), Origin(network, record.settings.trim_padding)


def _outputs_read(head: Head) -> list[str]:
    names = [name for output in head.outputs for name in output.names]
    return list(dict.fromkeys(filter(None, [*names, head.masks.prototypes])))
