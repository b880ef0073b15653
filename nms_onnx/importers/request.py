"""What a caller asks of `append`, read and checked before any model is opened."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nms_onnx.core.errors import InputError, Message, Option, expect
from nms_onnx.core.files import PathLike
from nms_onnx.importers.families import HeadSource
from nms_onnx.runtime.media.sources import Source, find_sources
from nms_onnx.spec.head import Head
from nms_onnx.spec.names import NamesSource, NumberedNames, read_numbered_names
from nms_onnx.spec.settings import OFF, Settings, as_defaults, parse_settings, parse_shape, read_options

Photos = PathLike | Iterable[PathLike]
SettingsSource = Settings | Mapping[str, Any]
Size = str | int | Sequence[int]


@dataclass(frozen=True)
class Request:
    options: Mapping[str, Any] = field(default_factory=dict)  # only those that were given
    settings: Settings | None = None  # for the options that were not, in place of the file's own
    head: HeadSource | None = None
    anchors: Any = None
    names: NumberedNames | None = None
    photos: Sequence[Source] = field(default_factory=list)
    calibration: Sequence[Source] = field(default_factory=list)
    files: Sequence[PathLike] = field(default_factory=list)  # that were read, and must not be replaced
    cascade: Sequence[Source] | None = None  # the photos to fit one on. Empty: take away the one that the file has
    verifies: bool = False  # a file of ours is checked, before it is taken apart
    needs_preprocessing: bool = True  # False where the outputs are only to be described
    int8_size: tuple[int, int] | None = None  # the network size to quantise at, where that is not the final one
    shape: tuple[int, int, int] | None = None  # of a model from `build`

    @property
    def input(self) -> str:
        return self.options.get("input") or (self.settings or Settings()).input

    @property
    def evidence(self) -> Sequence[Source]:
        """The photos that may decide what the file leaves open."""
        return self.photos or self.calibration

    def refuse_all_but(self, keys: Collection[str], why: str) -> None:
        """Raise InputError if an option other than `keys` was given. `why` completes a sentence about it."""
        for key in sorted(self.options.keys() - set(keys))[:1]:
            raise InputError(Message("{} {}.", Option(key), why))

    def over(self, stored: Settings | None = None) -> Settings:
        """The settings to use, where the file has `stored` ones or none."""
        below = self.settings or stored
        return parse_settings(self.options, as_defaults(below) if below else {})


def read_request(
    options: Mapping[str, Any],
    settings: SettingsSource | None = None,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    int8: Photos | None = None,
    cascade: Photos | None = None,
    int8_size: Size | None = None,
    shape: Any = None,
) -> Request:
    given = read_options(options)
    if head is not None:
        expect("head", head, (str, os.PathLike, Mapping, Head), "a preset's name, a path, a dict or a result's `head`")
    photos, calibration = find_photos_of("images", images), find_photos_of("int8", int8)
    fitting = None if cascade is None else [] if str(cascade) == OFF else find_photos_of("cascade", cascade)
    read = (head, names, images, int8, cascade if fitting else None, *photos, *calibration, *(fitting or ()))
    return Request(
        options=given,
        settings=None if settings is None else _read_settings(settings),
        head=head,
        anchors=anchors,
        names=None if names is None else read_numbered_names(names),
        photos=photos,
        calibration=calibration,
        files=[each for each in read if isinstance(each, str | os.PathLike)],
        cascade=fitting,
        int8_size=None if int8_size is None else _read_int8_size(int8_size, calibration),
        shape=None if shape is None else parse_shape(shape),
    )


def _read_settings(settings: SettingsSource) -> Settings:
    expect("settings", settings, (Settings, Mapping), "the `settings` of a result, or those that --json prints")
    if isinstance(settings, Settings):
        return settings
    read_options(settings)  # which names the nearest to an unknown key
    try:
        return msgspec.convert(settings, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"settings are not as --json prints them: {error}. Give changes as keywords.") from error


def _read_int8_size(size: Size, calibration: Sequence[Source]) -> tuple[int, int]:
    if not calibration:
        raise InputError(Message("{--int8-size} is the size at which {--int8} calibrates. Give that its photos."))
    with suppress(InputError):
        if sides := parse_settings({"size": size}).fixed_size:
            return sides
    raise InputError(Message("{--int8-size} cannot be {!r}: expected WIDTHxHEIGHT such as 640x640.", size))


def find_photos_of(keyword: str, paths: Photos | None) -> list[Source]:
    if paths is None:
        return []
    expect(keyword, paths, (os.PathLike, Iterable), "a folder of photos, a video or a list of paths")
    return find_sources(paths)
