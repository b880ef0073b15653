"""`mobile`: a written model in ONNX Runtime's .ort format, with its operators and labels (docs/phones.md)."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from nms_onnx.core.errors import InputError, Message, VerificationError, expect
from nms_onnx.core.files import PathLike, atomic_writer, make_folder, read_text, refuse_overwrite, refuse_replacing
from nms_onnx.core.sessions import open_session, run_session
from nms_onnx.importers.request import Photos, find_photos_of
from nms_onnx.importers.roundtrip.importer import RECIPE_KEY
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.ir.loading import LoadedModel, Model, load_written, stored_record
from nms_onnx.ir.ort_format import Converted, OrtModel, convert_to_ort, load_runnable
from nms_onnx.ir.running import Feeds
from nms_onnx.pipeline.api import standalone_shape
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.names_files import format_names
from nms_onnx.spec.record import Record
from nms_onnx.verification import agreement
from nms_onnx.verification.cases import generate_boxes
from nms_onnx.verification.runtimes import OnnxRuntime
from nms_onnx.verification.tapping import threshold_feeds, with_threshold_inputs

MODEL_FILE, OPERATORS_FILE, LABELS_FILE = "model.ort", "required_operators.config", "labels.txt"
_HEADING = "# Written by nms-onnx, for the option --include_ops_by_config of ONNX Runtime's build script.\n"


@dataclass(frozen=True)
class MobileModel:
    """The files that `write_mobile` wrote."""

    model: Path
    operators: Path
    labels: Path | None  # a model from `build` may not know its classes
    operator_types: tuple[str, ...]
    verified: str  # a sentence on how it agrees with the .onnx file


def write_mobile(model: Model, output: PathLike, *, images: Photos | None = None, force: bool = False) -> MobileModel:
    """Write model.ort, its list of operators and labels.txt into the folder `output`. `model` must come from nms-onnx.

    The .ort file is first compared with `model`, on `images` or on generated input. Raises VerificationError if
    they differ. Only `force` replaces a file that nms-onnx did not write.
    """
    expect("output", output, (str, os.PathLike), "the path of a folder")
    expect("force", force, bool, "True or False")
    (written, record), photos = load_written(model), find_photos_of("images", images)
    _refuse_unsuitable(written, record, photos)
    labels = format_names(record) if record.head or record.names else None
    folder = Path(output)
    _check_folder(folder, written, labels, force)
    converted = convert_to_ort(_prepare(written, record))
    verified = _verify(written, converted.model, record, photos)
    contents = {MODEL_FILE: converted.model.content, OPERATORS_FILE: (_HEADING + converted.operators).encode()}
    contents |= {LABELS_FILE: labels.encode()} if labels else {}
    make_folder(folder)
    with ExitStack() as stack:
        for name, content in contents.items():
            stream = stack.enter_context(atomic_writer(folder / name, written.files))
            stream.write(content)
            stream.flush()  # a full disk must show before any file is replaced
    paths = folder / MODEL_FILE, folder / OPERATORS_FILE, folder / LABELS_FILE if labels else None
    return MobileModel(*paths, _list_types(converted), verified)


def _refuse_unsuitable(written: LoadedModel, record: Record, photos: Sequence[Source]) -> None:
    if written.data_folder:
        raise InputError(f"{written.label} is past the .ort format's limit of 2 GB. Choose a smaller model.")
    if record.may_saturate:
        template = (
            "{} holds another tool's int8 layers, which an .ort file computes wrongly on some CPUs. Run `nms-onnx "
            "append` on the original again with {--int8} or {--dequantise True}."
        )
        raise InputError(Message(template, written.label))
    if photos and record.head is None:
        raise InputError(Message("{} comes from `build`, which takes no photos. Leave out {--images}.", written.label))


def _check_folder(folder: Path, written: LoadedModel, labels: str | None, force: bool) -> None:
    """Labels are ours if they are the new ones, or those of the model that is there. Others may hold edits."""
    earlier = None
    with suppress(InputError):
        earlier = stored_record(load_runnable(folder / MODEL_FILE))
    is_ours = {
        MODEL_FILE: lambda: earlier is not None,
        OPERATORS_FILE: lambda: _read(folder / OPERATORS_FILE).startswith(_HEADING),
    }
    if labels:
        known = [labels]
        with suppress(InputError):
            known += [format_names(earlier)] if earlier else []
        is_ours[LABELS_FILE] = lambda: _read(folder / LABELS_FILE) in known
    for name, check in is_ours.items():
        refuse_overwrite(folder / name, written.files)
        if not force:
            refuse_replacing(folder / name, check)


def _read(path: Path) -> str:
    with suppress(InputError):
        return read_text(path, "file")
    return ""


def _prepare(written: LoadedModel, record: Record) -> LoadedModel:
    """The converter folds every constant into its readers, unless that constant is also an optional input.

    So the thresholds become such inputs, for verification and `eval` to lower, and float16 weights, to stay small.
    """
    editor = Editor(with_threshold_inputs(written.proto, record))
    widened = {node.input[0] for node in editor.nodes if node.op_type == "Cast"} if record.settings.float16 else ()
    for name, tensor in editor.weights.items():
        if name in widened and tensor.data_type == TensorProto.FLOAT16:
            editor.inputs.append(declare_value(name, tensor.data_type, tensor.dims))
    editor.metadata.pop(RECIPE_KEY, None)  # `append` cannot start from an .ort file
    return written.with_proto(editor.finish())


def _verify(written: LoadedModel, converted: OrtModel, record: Record, photos: Sequence[Source]) -> str:
    session = open_session(converted.content, label=MODEL_FILE)

    def run(feeds: Feeds, conf: float) -> Feeds:
        outputs = run_session(session, feeds | threshold_feeds(converted.proto, record, conf), MODEL_FILE)
        return dict(zip(converted.outputs, outputs, strict=True))

    if record.head:
        inputs = list(agreement.make_inputs(written, record, photos))
    else:
        classes = max(len(record.network_names or ()), record.settings.groups.least_classes, 1)
        inputs = [generate_boxes(*standalone_shape(written) or (1, 200, classes))]
    expected = agreement.open_with_threshold(written, OnnxRuntime())
    is_rounded = record.int8 or any(x.data_type == TensorProto.FLOAT16 for x in written.weights.values())
    closeness = agreement.ROUNDED if is_rounded else agreement.EXACT
    found = agreement.measure_agreement(expected, run, inputs, record, closeness)
    summary = f"{found} in {agreement.describe_inputs(photos)}"
    if not found.is_good:
        raise VerificationError(
            f"the .ort and .onnx files agree on only {summary}, so nothing was written.",
            Message("Give photos with objects as {--images}, or ship the .onnx file."),
        )
    return f"the .ort and .onnx files agree on {summary}"


def _list_types(converted: Converted) -> tuple[str, ...]:
    """Each line of the list is domain;opset;Operator,Operator."""
    return tuple(sorted({name for line in converted.operators.split() for name in line.split(";")[2].split(",")}))
