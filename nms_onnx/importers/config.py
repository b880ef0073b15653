"""Reading `--config`: a TOML file that holds options under their own names (docs/config.md)."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nms_onnx.core.addresses import refuse_address
from nms_onnx.core.errors import InputError, Message, Option, expect
from nms_onnx.core.files import PathLike, read_text
from nms_onnx.importers.families import is_preset
from nms_onnx.importers.request import Request, read_request
from nms_onnx.spec.settings import OFF, OPTIONS, parse_settings, read_options

_FITTED = ("int8", "cascade")  # to photos. In a file, true stands for those of `images`
_PHOTOS = ("images", *_FITTED)
_KEYS = (*OPTIONS, *_PHOTOS, "int8_size", "head", "anchors", "names", "shape")
_ONLY_FLAGS = ("output", "force", "verify", "no_verify", "json", "config")


def read_configured_request(config: PathLike | None, options: Mapping[str, Any], **inputs: Any) -> Request:
    """As `read_request`, with the values of the file `config` for whatever is not given.

    `inputs` holds each other keyword that the command takes, with None where it is not given.
    """
    if config is None:
        return read_request(options, **inputs)
    stored = read_config(config)
    for key in sorted(stored.keys() - OPTIONS.keys() - inputs.keys())[:1]:
        raise InputError(f"{config} sets {key!r}, which this command does not take. Give it a config without that.")
    inputs = {key: stored.get(key) if value is None else value for key, value in inputs.items()}
    if str(inputs.get("int8")) == OFF:
        inputs |= {"int8": None, "int8_size": None}
    for key in _FITTED:
        if inputs.get(key) is True and inputs["images"] is None:
            template = "{} asks for {}, but names no photos for it. Give them with {} or {--images}, or in the file."
            raise InputError(Message(template, config, key, Option(key)))
        if inputs.get(key) is True:
            inputs[key] = inputs["images"]
    own = {key: value for key, value in stored.items() if key in OPTIONS}
    request = read_request(_override(own, read_options(options)), **inputs)
    return replace(request, files=[*request.files, config])


def read_config(path: PathLike) -> dict[str, Any]:
    """The file's values by their Python keywords. Paths in it start from its own folder."""
    expect("config", path, (str, os.PathLike), "the path of a TOML file")
    try:
        table = tomllib.loads(read_text(path, "config file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. See docs/config.md.") from error
    values = {}
    for name, value in table.items():
        key = name.replace("-", "_")
        if key in values:
            raise InputError(f"{path} sets {name!r} twice, with hyphens and with underscores. Remove one.")
        try:
            values[key] = _read_value(key, value, Path(path).parent)
        except InputError as error:
            raise InputError(Message("in {}: {}", path, error)) from error
    return values


def has_effect(key: str, options: Mapping[str, Any]) -> bool:
    """Whether the option `key` may be given beside the other `options`, which are in stored form."""
    given = {name: options[name] for name in (key, "method") if name in options}  # a stored method would give way
    others = {name: value for name, value in options.items() if name not in ("classes", "class_conf")}
    with suppress(InputError):
        return bool(parse_settings(given, others))
    return False


def _read_value(key: str, value: Any, folder: Path) -> Any:
    if key in _ONLY_FLAGS:
        raise InputError(f"{key!r} is no part of a model's settings. Give it to the command instead.")
    if key not in _KEYS:
        close = get_close_matches(key.lower(), _KEYS, 1, cutoff=0.5)
        advice = f"Did you mean {close[0].replace('_', '-')!r}?" if close else "See docs/options.md."
        raise InputError(f"there is no option {key.replace('_', '-')!r}. {advice}")
    if key in OPTIONS:
        return read_options({key: value})[key]
    if key in _FITTED and value in (True, False, OFF):
        return True if value is True else OFF
    if key in _PHOTOS:
        return tuple(_locate(key, each, folder) for each in (value if isinstance(value, list) else [value]))
    is_path = isinstance(value, str) and (key == "names" or (key == "head" and not is_preset(value)))
    return _locate(key, value, folder) if is_path else value


def _locate(key: str, path: Any, folder: Path) -> Path:
    expect(key, path, str, "a path in quotes")
    refuse_address(path)
    return folder / os.path.expanduser(path)  # noqa: PTH111  (this one never raises)


def _override(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` over `stored`, without what it has made idle, as `--method greedy` does to a file's `sigma`."""
    merged = {**stored, **given}
    try:
        parse_settings({}, merged)
    except InputError:  # the model's own settings may complete these. If not, that is reported later
        return merged
    idle = [key for key in stored.keys() - given.keys() if has_effect(key, stored) and not has_effect(key, merged)]
    return {key: value for key, value in merged.items() if key not in idle}
