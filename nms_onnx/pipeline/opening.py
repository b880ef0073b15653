"""From any detector file to a network with raw outputs, whether or not it ends in NMS or TopK."""

from dataclasses import dataclass, field
from typing import Any

from nms_onnx.finished.opening import reopen
from nms_onnx.finished.reopened import Reopened
from nms_onnx.heads.files import is_preset
from nms_onnx.heads.matching import Finding
from nms_onnx.host.loading import Host
from nms_onnx.own.recipe import Origin
from nms_onnx.pipeline.request import Request
from nms_onnx.spec.kept import KeptSelection
from nms_onnx.spec.pairs import PAIR_KEY
from nms_onnx.spec.settings import Settings, as_defaults


@dataclass(frozen=True)
class Opened:
    host: Host
    settings: Settings
    finding: Finding | None = None  # where opening the file showed what its outputs mean
    notes: list[str] = field(default_factory=list)
    reopened: Reopened | None = None
    origin: Origin | None = None  # of a network that was taken out of one of our own files
    is_int8: bool = False  # by `--int8`, in such a file
    kept: KeptSelection | None = None


def open_detector(found: Host, request: Request) -> Opened:
    settings = request.over()
    for entry in [entry for entry in found.proto.metadata_props if entry.key == PAIR_KEY]:
        found.proto.metadata_props.remove(entry)  # the network from `split` is a detector like any other
    reopened = reopen(found, settings, request.head, request.names.likely_count if request.names else None)
    if reopened is None:
        return Opened(found, settings)
    own = reopened.settings_for(_changed(request.settings) | dict(request.options))  # refuses what cannot be honoured
    described = request.anchors is not None or not (request.head is None or is_preset(request.head))
    finding = None if described else reopened.finding
    settings = settings if request.settings else own
    return Opened(reopened.host, settings, finding, list(reopened.notes), reopened, kept=reopened.kept)


def _changed(settings: Settings | None) -> dict[str, Any]:
    usual = as_defaults(Settings())
    return {key: value for key, value in as_defaults(settings or Settings()).items() if value != usual[key]}
