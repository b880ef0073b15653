"""What a caller asks of `append`, read and checked before any model is opened."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nms_onnx.core.errors import InputError, Message, Option, expect
from nms_onnx.core.files import PathLike
from nms_onnx.importers.families import HeadSource
from nms_onnx.runtime.media.sources import Source, find_sources
from nms_onnx.spec.head import Head
from nms_onnx.spec.names import NamesSource, NumberedNames, read_numbered_names
from nms_onnx.spec.settings import OFF, Settings, as_defaults, parse_settings, read_options

Photos = PathLike | Iterable[PathLike]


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
    settings: Settings | None = None,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    int8: Photos | None = None,
    cascade: Photos | None = None,
) -> Request:
    given = read_options(options)
    if settings is not None:
        expect("settings", settings, Settings, "the `settings` of a result")
    if head is not None:
        expect("head", head, (str, os.PathLike, Mapping, Head), "a preset's name, a path, a dict or a result's `head`")
    photos, calibration = find_photos_of("images", images), find_photos_of("int8", int8)
    fitting = None if cascade is None else [] if str(cascade) == OFF else find_photos_of("cascade", cascade)
    read = (head, names, images, int8, cascade if fitting else None, *photos, *calibration, *(fitting or ()))
    paths = [each for each in read if isinstance(each, str | os.PathLike)]
    class_names = None if names is None else read_numbered_names(names)
    return Request(given, settings, head, anchors, class_names, photos, calibration, paths, fitting)


def find_photos_of(keyword: str, paths: Photos | None) -> list[Source]:
    if paths is None:
        return []
    expect(keyword, paths, (os.PathLike, Iterable), "a folder of photos, a video or a list of paths")
    return find_sources(paths)
