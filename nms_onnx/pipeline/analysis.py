"""Everything that is worked out about a model before any node is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.graph.layouts import check_layout
from nms_onnx.heads.files import HeadSource
from nms_onnx.heads.recognition import recognise
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.ir.topology import metadata_of
from nms_onnx.passes.prepare import prepare
from nms_onnx.spec.head import Head, Preprocessing
from nms_onnx.spec.names import Names, NamesSource, number_classes, read_names, stored_names
from nms_onnx.spec.options import flag
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings


@dataclass(frozen=True)
class Analysis:
    probe: Probe
    head: Head
    reasons: tuple[str, ...]
    names: Names | None
    settings: Settings  # with classes as numbers
    notes: list[str]


def analyse(
    host: Host, settings: Settings, source: HeadSource | None, anchors: Any, names: NamesSource | None
) -> Analysis:
    given_names = None if names is None else read_names(names)
    notes: list[str] = []
    probe = prepare(host, settings, notes)
    finding = recognise(probe, source, anchors)
    head = replace(finding.head, preprocessing=_preprocessing(finding.head, probe.network, settings))
    check_layout(settings, head)
    _check_target(settings, probe.network)
    class_names = _class_names(given_names, metadata_of(host.proto), head, notes)
    return Analysis(
        probe, head, finding.reasons, class_names, number_classes(settings, class_names, head.scores.classes), notes
    )


def _preprocessing(head: Head, network: NetworkInput, settings: Settings) -> Preprocessing | None:
    keys = Preprocessing.__struct_fields__
    steps = msgspec.structs.asdict(head.preprocessing) if head.preprocessing else {}
    if network.dtype == "uint8":  # such a network scales its own input
        steps |= {"mean": (0,), "std": (1,)}
    given = {key: getattr(settings, key) for key in keys if getattr(settings, key) is not None}
    steps |= given
    if missing := [flag(key) for key in keys if key not in steps and key != "pad"]:
        if given or settings.input == "image":
            raise InputError(
                f"the {head.name} head does not say how photos are prepared. Give {', '.join(missing)} as the model "
                "was trained, such as --channels rgb --mean 0 --std 255 --fit stretch."
            )
        return None
    try:
        result = msgspec.convert(steps, Preprocessing)
    except msgspec.ValidationError as error:
        raise InputError(f"cannot use --mean and --std: {error}.") from error
    if network.channels == 1 and max(len(result.mean), len(result.std)) > 1:
        raise InputError(f"{network.name!r} has one channel. Give --mean and --std as one number each.")
    if network.dtype == "uint8" and not (max(result.mean) <= 0 and (255 - min(result.mean)) / min(result.std) <= 255):
        raise InputError(f"{network.name!r} is uint8, which cannot hold {result}. Leave out --mean and --std.")
    if head.task.rotated and result.fit == "stretch":
        raise InputError("stretching does not map a rotated box back to a rectangle. Use --fit letterbox or top-left.")
    return result


def _check_target(settings: Settings, network: NetworkInput) -> None:
    free = ["--batch 1"] * (network.batch is None) + [f"--size {network.size[0]}x{network.size[1]}"] * network.free_size
    if settings.device.needs_constant_shapes and free:
        raise InputError(f"--target npu needs constant shapes, but {network.name!r} is free. Add {' '.join(free)}.")


def _class_names(given: Names | None, metadata: Mapping[str, str], head: Head, notes: list[str]) -> Names | None:
    count, background = head.scores.classes, head.scores.background
    names = given or stored_names(metadata) or (head.class_names if len(head.class_names) == count else None)
    if names and count and background != "none" and len(names) == count + 1:
        names = names[1:] if background == "first" else names[:-1]
    if names is None or len(names) == count:
        return names
    if given:
        raise InputError(f"--names gives {len(names)} names, but the model has {count} classes. Give one for each.")
    notes.append(f"left out the {len(names)} class names in the metadata, since the model has {count} classes")
    return None
