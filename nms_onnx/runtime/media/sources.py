"""Photos from files, folders or videos, for whatever needs a sample of the user's pictures."""

from collections.abc import Iterable
from pathlib import Path

from nms_onnx.core.files import PathLike
from nms_onnx.runtime.media.listing import list_media
from nms_onnx.runtime.media.stills import Still, pages_of, stills_of

Source = Path | Still  # each has a `name` and prints as where it comes from; `read_photo` reads it

VIDEO_STILLS = 128


def file_of(source: Source) -> Path:
    return source if isinstance(source, Path) else source.path


def find_sources(paths: PathLike | Iterable[PathLike], stills: int = VIDEO_STILLS) -> list[Source]:
    """The photos and pages among `paths`, and about `stills` evenly spread frames that the videos among them share."""
    listing = list_media(paths)
    sources: list[Source] = []
    for photo in listing.photos:
        sources += pages_of(photo, stills) or [photo]
    for video in listing.videos:
        sources += stills_of(video, -(-stills // len(listing.videos)))
    return sources
