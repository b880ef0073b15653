"""One function for each command: load, recognise, emit, push down, verify, save."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import msgspec

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.base.files import PathLike, atomic_writer
from nms_onnx.graph.appended import append_nms
from nms_onnx.graph.standalone import build_standalone
from nms_onnx.heads.files import HeadSource
from nms_onnx.heads.recognition import recognise
from nms_onnx.heads.starter import starter_head
from nms_onnx.host.loading import Host, Model, load
from nms_onnx.host.saving import check_destination, save
from nms_onnx.ir.topology import metadata_of
from nms_onnx.media.photos import find_photos
from nms_onnx.passes.prepare import prepare
from nms_onnx.pipeline.analysis import Analysis, analyse
from nms_onnx.pipeline.results import Result
from nms_onnx.pushdown.plan import Plan, Pushdown, plan_pushdown
from nms_onnx.spec.keywords import AppendOptions, BuildOptions
from nms_onnx.spec.names import NamesSource, number_classes, read_names
from nms_onnx.spec.options import flag
from nms_onnx.spec.record import read_record
from nms_onnx.spec.settings import SELECTION_OPTIONS, Settings, parse_settings, parse_shape, read_options
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import OnnxRuntime, choose_runtime
from nms_onnx.verification.verify import verify_appended, verify_standalone

Photos = PathLike | Iterable[PathLike]


def append(
    model: Model,
    output: PathLike | None = None,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    int8: Photos | None = None,
    verify: bool = True,
    force: bool = False,
    **options: Unpack[AppendOptions],
) -> Result:
    """A model that returns final detections, verified, and saved to `output` if that is given.

    `model` is a path or a ModelProto, and is left as it is. docs/options.md lists the options, such as `conf`,
    `iou` and `max_det`. Raises InputError for bad input and VerificationError for a wrong result; nothing is written
    in either case.
    """
    settings, host = parse_settings(options), load(model)
    if images is not None and not verify:
        raise InputError("--images gives the photos to verify on, so it cannot go with --no-verify.")
    photos, calibration = ([] if each is None else find_photos(each) for each in (images, int8))
    if output is not None:
        check_destination(host, output, [*photos, *calibration, *_paths(head, names)], force)
    analysis, int8_report = analyse(host, settings, head, anchors, names), None
    if calibration:
        from nms_onnx.int8.quantise import quantise

        probe, int8_report = quantise(analysis.probe, analysis.head, analysis.settings, calibration)
        analysis = replace(analysis, probe=probe)
    plan = plan_pushdown(analysis.probe, analysis.head, analysis.settings)
    try:
        result = _appended(analysis, plan, photos if verify else None, bool(calibration))
    except VerificationError as error:
        if not plan.report.applied:
            raise
        plain = Plan(Pushdown(False, f"left out, since only the plain graph verifies: {error}"))
        result = _appended(analysis, plain, photos, bool(calibration))
    return _saved(replace(result, int8=int8_report), host, output)


def inspect(
    model: Model,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    **options: Unpack[AppendOptions],
) -> Result:
    """What `append` would do with the same options: the head and why, the outputs, and what would be pushed down."""
    read_options(options)
    return append(model, head=head, anchors=anchors, names=names, verify=False, **options)


def write_head(
    model: Model, output: PathLike, *, head: HeadSource | None = None, anchors: Any = None, **options: Any
) -> str:
    """Write a head file to start from, and return a sentence on how far it can be trusted. `output` must be new."""
    if Path(output).exists():
        raise InputError(f"{output} exists, and may hold your edits. Remove it, or choose another name.")
    options.pop("names", None)
    text, status = starter_head(prepare(load(model), parse_settings(options), []), head, anchors)
    with atomic_writer(output) as stream:
        stream.write(text.encode())
    return f"Wrote {output}. {status}"


def build(
    output: PathLike | None = None,
    *,
    names: NamesSource | None = None,
    shape: str | tuple[int, int, int] | None = None,
    verify: bool = True,
    force: bool = False,
    **options: Unpack[BuildOptions],
) -> Result:
    """A model of NMS alone, from `boxes` [B,N,4] corners and `scores` [B,N,C]. `shape` fixes (B, N, C)."""
    if unusable := sorted(read_options(options).keys() - set(SELECTION_OPTIONS)):
        raise InputError(f"{flag(unusable[0])} applies to a detector, which `build` does not have. Use `append`.")
    settings, sizes = parse_settings(options), None if shape is None else parse_shape(shape)
    class_names = None if names is None else read_names(names)
    if settings.device.needs_constant_shapes and sizes is None:
        raise InputError("--target npu needs constant shapes. Give them as --shape B,N,C, such as --shape 1,8400,80.")
    if sizes and class_names and len(class_names) != sizes[2]:
        raise InputError(f"--names gives {len(class_names)} names, but --shape has {sizes[2]} classes.")
    if output is not None:
        check_destination(None, output, _paths(names), force)
    settings = number_classes(settings, class_names, sizes[2] if sizes else len(class_names or ()) or None)
    model, record = build_standalone(settings, class_names, sizes)
    host = Host(model, "the standalone model")
    return _saved(
        Result(model, record, verification=verify_standalone(host, record, sizes) if verify else None), host, output
    )


def verify(
    original: Model,
    appended: Model,
    *,
    images: Photos | None = None,
    runtime: str = "onnxruntime",
    providers: Sequence[str] = (),
) -> Verification:
    """Compare `appended` with the NumPy reference's handling of `original`. Raises VerificationError if they differ."""
    written, engine = load(appended), choose_runtime(runtime, [providers] if isinstance(providers, str) else providers)
    record = read_record(metadata_of(written.proto), written.label)
    if record.head is None or record.input is None:
        raise InputError(f"{written.label} comes from `build`, which verifies as it writes. It has no original.")
    photos, host = [] if images is None else find_photos(images), load(original)
    probe = prepare(host, record.settings, [])
    try:
        if probe.network != record.input:
            raise InputError("their inputs differ.")
        recognise(probe, msgspec.to_builtins(record.head))
    except InputError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{written.label} was not made from {host.label}: {cause} Give its own original.") from error
    report = verify_appended(probe, written, record, photos, engine, same_network=not record.int8)
    if record.int8:
        from nms_onnx.int8.quantise import check_agreement

        report.notes.append(check_agreement(probe, written, record, photos))
    return report


def _appended(analysis: Analysis, plan: Plan, photos: list[Path] | None, int8: bool) -> Result:
    """Emit the model, and verify it unless `photos` is None."""
    probe, settings = analysis.probe, analysis.settings
    model, record = append_nms(probe, analysis.head, settings, analysis.names, plan.make_reader, int8)
    report = None
    if photos is not None:
        report = verify_appended(probe, probe.host.with_proto(model), record, photos, OnnxRuntime())
        _check_preprocessing(report, analysis, len(photos))
    return Result(model, record, None, analysis.reasons, plan.report, report, notes=tuple(analysis.notes))


def _check_preprocessing(report: Verification, analysis: Analysis, photo_count: int) -> None:
    settings = analysis.settings
    if not photo_count or report.best_score > min(settings.conf, Settings().conf):
        return
    problem = (
        f"the {photo_count} photos give no detections (best score {report.best_score:.3f}) with the assumed "
        f"preprocessing: {analysis.head.preprocessing or 'none'}"
    )
    if settings.input == "image":
        raise InputError(f"{problem}. Set --channels, --mean, --std and --fit as in training, or use other photos.")
    report.notes.append(problem)


def _paths(*sources: object) -> list[PathLike]:
    return [source for source in sources if isinstance(source, str | os.PathLike)]


def _saved(result: Result, host: Host, output: PathLike | None) -> Result:
    if output is None:
        return result
    save(host.with_proto(result.model), output)
    return replace(result, path=Path(output))
