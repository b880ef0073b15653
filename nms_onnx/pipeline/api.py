"""`append`, and the two commands that only look: `inspect` and `write_head`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from nms_onnx.base.errors import InputError, expect
from nms_onnx.base.files import PathLike, atomic_writer
from nms_onnx.heads.files import HeadSource
from nms_onnx.heads.starter import starter_head
from nms_onnx.host.loading import Host, Model, load, stored_record
from nms_onnx.host.parking import parked
from nms_onnx.host.saving import check_destination
from nms_onnx.passes.prepare import prepare
from nms_onnx.pipeline.analysis import analyse
from nms_onnx.pipeline.changing import changed
from nms_onnx.pipeline.finishing import finish
from nms_onnx.pipeline.opening import open_detector
from nms_onnx.pipeline.request import Photos, Request, read_request
from nms_onnx.pipeline.results import Result
from nms_onnx.spec.keywords import AppendOptions
from nms_onnx.spec.names import NamesSource
from nms_onnx.spec.settings import Settings


def append(
    model: Model,
    output: PathLike | None = None,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    int8: Photos | None = None,
    settings: Settings | None = None,
    verify: bool = True,
    force: bool = False,
    **options: Unpack[AppendOptions],
) -> Result:
    """A model that returns final detections, verified, and saved to `output` if that is given.

    `model` is a path, a ModelProto or a Result, and is left as it is. docs/options.md lists the options, such as
    `conf`, `iou` and `max_det`; an earlier result's `settings` stand in for those that are not given. Raises
    InputError for bad input and VerificationError for a wrong result, and writes nothing in either case.
    """
    expect("verify", verify, bool, "True or False")
    if images is not None and not verify:
        raise InputError("--images gives the photos to verify on, so it cannot go with --no-verify.")
    request, found = read_request(options, settings, head, anchors, names, images, int8), load(model)
    if output is not None:
        check_destination(found, output, request.files, force)
    if not request.calibration:  # the quantiser needs the weights inside the graph
        found = parked(found)
    result = _appended(found, request, verify)
    return result if output is None else result.save(output, force=force)


def inspect(
    model: Model,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    settings: Settings | None = None,
    **options: Unpack[AppendOptions],
) -> Result:
    """What `append` would do with the same options, and the evidence for it. Nothing is verified or written.

    A model that nms-onnx wrote, given with no options, is shown as it is.
    """
    request, found = read_request(options, settings, head, anchors, names, images), load(model)
    record = stored_record(found)
    if record and request == Request():
        return Result(found, record, is_preview=True)
    found = parked(found)
    return replace(_appended(found, request, verify=False), is_preview=True)


def write_head(
    model: Model,
    output: PathLike,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    **options: Unpack[AppendOptions],
) -> str:
    """Write a head file to start from, and return a sentence on how far it can be trusted. `output` must be new."""
    expect("output", output, (str, os.PathLike), "a path")
    if Path(output).exists():
        raise InputError(f"{output} exists, and may hold your edits. Remove it, or choose another name.")
    found, request = parked(load(model)), read_request(options, None, head, anchors, names)
    if stored_record(found):
        raise InputError(f"nms-onnx wrote {found.label}, so its outputs need no description. Give its original.")
    opened = open_detector(found, request)
    text, status = starter_head(prepare(opened.host, opened.settings, []), head, anchors, opened.finding)
    with atomic_writer(output) as stream:
        stream.write(text.encode())
    return f"Wrote {output}. {status}"


def _appended(found: Host, request: Request, verify: bool) -> Result:
    if record := stored_record(found):
        result = changed(found, record, request, verify)
    else:
        result = finish(analyse(open_detector(found, request), request), request, verify)
    return replace(result, host=result.host.whole())
