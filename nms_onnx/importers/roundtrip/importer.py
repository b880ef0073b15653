"""The importer of files that nms-onnx wrote, and what those keep for it under the metadata key `nms_onnx_source`."""

import dataclasses
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
from google.protobuf.message import DecodeError
from msgspec.structs import replace
from onnx import GraphProto, helper

from nms_onnx.core.errors import InputError, Message, RunError, VerificationError
from nms_onnx.core.out_of_memory import raise_if_out_of_memory
from nms_onnx.importers.detector import ImportedDetector, Origin
from nms_onnx.importers.families import is_preset, preset_forms
from nms_onnx.importers.preprocessing.choice import KEYS, Choice
from nms_onnx.importers.raw.importer import import_raw
from nms_onnx.importers.request import Request
from nms_onnx.importers.roundtrip.removed_nodes import collect_removed, restore_network
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import input_shape, required_inputs
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.tracing import trace_model
from nms_onnx.passes.canonicalise import canonicalise
from nms_onnx.spec.head import Head, Section
from nms_onnx.spec.names import read_numbered_names
from nms_onnx.spec.record import IMAGE_INPUT, KEY, Record
from nms_onnx.spec.settings import CAMERA_OPTIONS, CROP_OPTIONS, Settings
from nms_onnx.verification.original import Original
from nms_onnx.verification.runtimes import OnnxRuntime
from nms_onnx.verification.verify import verify_appended

RECIPE_KEY = "nms_onnx_source"  # it follows the record's format number
# --layout packed sets these.
_CONSUMER_KEYS = ("task", "names", "imgsz", "stride", "batch", "channels", "kpt_shape", "head", "end2end")
_MOST_SPARE_BYTES = 2**31
_FRAME_OPTIONS = ("frame", "tile", *CAMERA_OPTIONS, *CROP_OPTIONS)


class _Recipe(Section, frozen=True):
    origin: Origin
    metadata: dict[str, str]  # the network's own values of _CONSUMER_KEYS
    spare: bytes  # a GraphProto, compressed with zlib


class NetworkLost(InputError):
    """The file comes from release 0.1, which kept too little of a network whose last layers it had pushed down."""


def import_written(written: LoadedModel, record: Record, request: Request) -> ImportedDetector:
    """The network inside our own file, with its stored head, settings and names for whatever is not given."""
    if record.head is None or record.input is None:
        raise InputError(f"{written.label} comes from `nms-onnx build`: it takes boxes and scores, and has no network.")
    with explain_foreign_edits(written):
        network, origin = strip_postprocessing(written, record)
        if request.verifies:
            traced = trace_model(network, record.input)
            is_exact = not record.settings.float16  # some of its weights come back rounded, and some do not
            verify_appended(traced, written, record, [], OnnxRuntime(), same_network=is_exact)
        else:
            network.session(optimise=False)  # which fails if a tensor that the removed nodes read is gone
    stored = replace(record.settings, trim_padding=origin.trim_padding)
    if request.options.get("input") == "tensor":
        stored = replace(stored, **{key: getattr(Settings(), key) for key in _FRAME_OPTIONS})
    settings = request.over(stored)
    if record.kept:
        record.kept.refuse_beyond(settings, request.options, written.label)
    names = request.names or (read_numbered_names(record.network_names) if record.network_names else None)
    own_head = request.head is None
    head = _with_family_trimming(record.head) if record.revision == 1 else record.head
    request = dataclasses.replace(request, head=head if own_head else request.head, names=names)
    original = Original(
        network, unreadable="that is our own file, whose network was checked against it" * bool(record.kept) or None
    )
    imported = import_raw(canonicalise(network, settings.input == "image"), original, settings, request, origin=origin)
    sources = {key: "you" if key in request.options else "the file" for key in KEYS}
    choice = Choice(imported.head.preprocessing, sources) if own_head else imported.choice
    cascade = record.cascade if request.cascade is None else None
    return dataclasses.replace(imported, choice=choice, kept=record.kept, is_int8=record.int8, cascade=cascade)


def _with_family_trimming(head: Head) -> Head:
    """Heads from before format 3 do not say that they may be trimmed, so the preset of the same name is asked."""
    if head.preprocessing is None or not is_preset(head.name):
        return head
    allowed = replace(head.preprocessing, may_trim=True)
    forms = [form.head for form in preset_forms(head.name) if form.head.task == head.task]
    is_safe = head.preprocessing.may_trim is None and any(form.preprocessing == allowed for form in forms)
    return replace(head, preprocessing=allowed) if is_safe else head


@contextmanager
def explain_foreign_edits(written: LoadedModel) -> Iterator[None]:
    """Another tool may have changed the graph and left our metadata, which then describes another model."""
    try:
        yield
    except (RunError, VerificationError, KeyError) as error:
        raise InputError(
            f"{written.label} was changed after nms-onnx wrote it, as by onnxslim or a quantiser, so its network "
            "cannot be taken out again.",
            "Start from the original model, or from the file as nms-onnx wrote it.",
        ) from error


def recipe_text(network: LoadedModel, written: LoadedModel, record: Record, origin: Origin) -> str:
    assert record.head is not None
    editor = Editor(network.proto)
    editor.set_outputs(_outputs_read(record.head))
    needed = network.proto if editor.outputs == list(network.proto.graph.output) else editor.finish()
    spare = collect_removed(network.with_proto(needed), written.proto, record.settings.runs_in_loop)
    own = {key: value for key, value in editor.metadata.items() if key in _CONSUMER_KEYS}
    return msgspec.json.encode(_Recipe(origin, own, zlib.compress(spare.SerializeToString()))).decode()


def strip_postprocessing(written: LoadedModel, record: Record) -> tuple[LoadedModel, Origin]:
    """The network inside a written model. Raises NetworkLost if that cannot be had."""
    metadata = written.metadata
    if RECIPE_KEY not in metadata:
        return _strip_format_1(written, record)
    try:
        recipe = msgspec.json.decode(metadata[RECIPE_KEY], type=_Recipe)
        spare = GraphProto.FromString(zlib.decompressobj().decompress(recipe.spare, _MOST_SPARE_BYTES))
    except (msgspec.DecodeError, zlib.error, DecodeError, RecursionError) as error:
        raise_if_out_of_memory(error)
        raise InputError(
            f"the {RECIPE_KEY} metadata of {written.label} is damaged: {error}. Start from the original model."
        ) from error
    model = restore_network(written, spare, record.settings.runs_in_loop)
    others = {key: value for key, value in metadata.items() if key not in (KEY, RECIPE_KEY, *_CONSUMER_KEYS)}
    helper.set_model_props(model, others | recipe.metadata)
    return written.with_proto(model), recipe.origin


def _strip_format_1(written: LoadedModel, record: Record) -> tuple[LoadedModel, Origin]:
    assert record.head is not None and record.input is not None
    editor, network, outputs = Editor(written.proto), record.input, _outputs_read(record.head)
    if not editor.made_by.keys() >= set(outputs):
        raise NetworkLost(
            f"{written.label} comes from nms-onnx 0.1, which kept too little of the network. "
            + Message("Only its thresholds, {--classes} and {--names} can change. Start from the original model.")
        )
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
