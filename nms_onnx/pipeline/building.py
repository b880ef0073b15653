"""`build`: a model of suppression alone."""

from typing import Unpack

from nms_onnx.base.errors import InputError, expect
from nms_onnx.base.files import PathLike
from nms_onnx.graph.standalone import build_standalone
from nms_onnx.host.loading import Host
from nms_onnx.host.saving import check_destination
from nms_onnx.pipeline.request import Request, read_request
from nms_onnx.pipeline.results import Result
from nms_onnx.spec.keywords import BuildOptions
from nms_onnx.spec.names import NamesSource, number_classes
from nms_onnx.spec.options import flag
from nms_onnx.spec.settings import SELECTION_OPTIONS, Settings, parse_shape
from nms_onnx.verification.standalone import verify_standalone


def build(
    output: PathLike | None = None,
    *,
    names: NamesSource | None = None,
    shape: str | tuple[int, int, int] | None = None,
    settings: Settings | None = None,
    verify: bool = True,
    force: bool = False,
    **options: Unpack[BuildOptions],
) -> Result:
    """A model of NMS alone, from `boxes` [B,N,4] corners and `scores` [B,N,C]. `shape` fixes (B, N, C)."""
    expect("verify", verify, bool, "True or False")
    request = read_request(options, settings, names=names)
    if output is not None:
        check_destination(None, output, request.files, force)
    result = built(request, None if shape is None else parse_shape(shape), verify)
    return result if output is None else result.save(output, force=force)


def built(request: Request, sizes: tuple[int, int, int] | None, verify: bool) -> Result:
    if unusable := sorted(request.options.keys() - set(SELECTION_OPTIONS)):
        raise InputError(f"{flag(unusable[0])} applies to a detector, which `build` does not have. Leave it out.")
    whole = request.over()
    settings = Settings(**{key: getattr(whole, key) for key in SELECTION_OPTIONS})
    if settings.device.needs_constant_shapes and sizes is None:
        raise InputError("--target npu needs constant shapes. Give them, such as --shape 1,8400,80.")
    names = request.names.required_for(sizes[2] if sizes else request.names.likely_count) if request.names else None
    settings = number_classes(settings, names, sizes[2] if sizes else len(names or ()) or None)
    model, record = build_standalone(settings, names, sizes)
    host = Host(model, "the standalone model")
    return Result(host, record, verification=verify_standalone(host, record, sizes) if verify else None)
