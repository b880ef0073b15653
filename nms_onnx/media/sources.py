"""Photos from files, folders or videos, for whatever needs a sample of the user's pictures."""

from collections.abc import Iterable
from pathlib import Path

from nms_onnx.base.files import PathLike
from nms_onnx.media.photos import find_photos
from nms_onnx.media.stills import Still, stills_of
from nms_onnx.media.video import is_video

Source = Path | Still  # each has a `name` and prints as where it comes from; `read_photo` reads it

VIDEO_STILLS = 128


def find_sources(paths: PathLike | Iterable[PathLike], stills: int = VIDEO_STILLS) -> list[Source]:
    """The photos among `paths`, and about `stills` evenly spread frames that the videos among them share."""
    files = find_photos(paths)
    videos = set(filter(is_video, files))
    sources: list[Source] = []
    for file in files:
        sources += stills_of(file, -(-stills // len(videos))) if file in videos else [file]
    return sources
