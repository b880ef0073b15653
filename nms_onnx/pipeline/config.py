"""`inspect --write-config`: the options that make a written model again from its original (docs/config.md)."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike, write_new_text
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.config import has_effect
from nms_onnx.importers.detector import Origin
from nms_onnx.importers.families import is_preset
from nms_onnx.importers.request import Photos, Request, find_photos_of
from nms_onnx.importers.roundtrip.importer import NetworkLost, strip_postprocessing
from nms_onnx.ir.loading import LoadedModel, Model, load_written
from nms_onnx.pipeline.api import standalone_shape
from nms_onnx.runtime.media.listing import as_paths
from nms_onnx.spec.groups import split_group
from nms_onnx.spec.names import spell_class, stored_names
from nms_onnx.spec.options import Topic
from nms_onnx.spec.record import POST_FILE, Record
from nms_onnx.spec.settings import OPTIONS, SPLIT_OPTIONS, Settings

# A file with NMS inside brings its own defaults for these, so they are written even where they have ours.
_ALWAYS_WRITTEN = (Topic.FILTER, Topic.OVERLAPS)
_NEEDS_PHOTOS = "A model does not record its photos. Set `images` in the config, or give --images when you use it."


def write_config(model: Model, output: PathLike, *, images: Photos | None = None) -> str:
    """Write the options of a model that nms-onnx wrote to the new file `output`, and return a sentence on its use.

    `images` are the photos that its int8 layers or its cascade were fitted on, which a model does not record.
    """
    written, record = load_written(model)
    find_photos_of("images", images)
    options = _describe_detector(written, record) if record.head else _describe_standalone(written, record)
    if images is not None and not record.head:
        raise InputError(Message("{} comes from `build`, which takes no photos. Leave out {--images}.", written.label))
    if images is not None:
        paths = [Path(os.path.relpath(path.resolve(), Path(output).resolve().parent)) for path in as_paths(images)]
        options["images"] = paths[0].as_posix() if len(paths) == 1 else [path.as_posix() for path in paths]
    command = "build" if not record.head else "split MODEL" if _is_split(written) else "append MODEL"
    status = [f"Use it with: nms-onnx {command} --config FILE -o OUT"]
    if images is None and (record.int8 or record.cascade):
        status.append(_NEEDS_PHOTOS)
    table = {key.replace("_", "-"): value for key, value in msgspec.to_builtins(options).items()}
    write_new_text(output, "".join(f"# {line}\n" for line in status) + f"\n{tomli_w.dumps(table)}")
    return "\n".join([f"Wrote {output}.", *status])


def _is_split(written: LoadedModel) -> bool:
    return len(written.files) > 1 and any(path.name == POST_FILE for path in written.files)


def _describe_standalone(written: LoadedModel, record: Record) -> dict[str, Any]:
    given = {"shape": standalone_shape(written), "names": record.network_names}
    return _list_options(record.settings, record) | {key: value for key, value in given.items() if value}


def _describe_detector(written: LoadedModel, record: Record) -> dict[str, Any]:
    assert record.head and record.input
    try:
        network, origin = strip_postprocessing(written, record)
    except NetworkLost:
        network, origin = written, Origin(record.input, record.settings.trim_padding)
    settings = msgspec.structs.replace(record.settings, trim_padding=origin.trim_padding)  # as it was given
    options = _list_options(settings, record)
    if _is_split(written):
        options = {key: value for key, value in options.items() if key in SPLIT_OPTIONS}
    options |= {key: True for key in ("int8", "cascade") if getattr(record, key)}
    if origin.int8_size:
        options["int8_size"] = _spell_size(origin.int8_size)
    # Names that the original brings are left to it, so that a retrained one keeps its own.
    if record.network_names not in (None, stored_names(network.metadata) or record.head.class_names):
        options["names"] = record.network_names
    return options | {"head": record.head.name if _is_described_by_preset(written, record) else record.head}


def _list_options(settings: Settings, record: Record) -> dict[str, Any]:
    """Those that have an effect. Classes go by name where they can, since a retrained model may number them anew."""
    values, usual = msgspec.structs.asdict(settings), Settings()
    options = {
        key: _spell_size(value) if (OPTIONS[key].metavar or "").startswith("WxH") else value
        for key, value in values.items()
        if value != getattr(usual, key) or (OPTIONS[key].topic in _ALWAYS_WRITTEN and value not in (None, (), {}))
        if has_effect(key, values)
    }
    if settings.classes:
        options["classes"] = [spell_class(number, record.names) for number in settings.classes]
    if settings.class_conf:
        options["class_conf"] = {spell_class(key, record.names): conf for key, conf in settings.class_conf.items()}
    if settings.group:
        options["group"] = [_spell_group(text, record) for text in settings.group]
    return options


def _spell_group(text: str, record: Record) -> str:
    name, members = split_group(text)
    classes = ",".join(spell_class(member.removeprefix("#"), record.network_names) for member in members)
    return f"{name}={classes}" if name else classes


def _spell_size(size: Any) -> Any:
    return "x".join(map(str, size)) if isinstance(size, tuple) else size


def _is_described_by_preset(written: LoadedModel, record: Record) -> bool:
    """Whether its family's name alone gives the same head and preprocessing, for any number of classes."""
    assert record.head
    with suppress(InputError):
        name = record.head.name
        return is_preset(name) and import_detector(written, Request(head=name)).head == record.head
    return False
