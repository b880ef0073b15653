"""One run of `nms-onnx detect`. All that can be refused is, before any file is written."""

import glob
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain, count, dropwhile
from pathlib import Path

import numpy as np

from nms_onnx.cli.detect_report import Report
from nms_onnx.cli.terminal import complain, visible
from nms_onnx.core.console import progress_bar
from nms_onnx.core.errors import InputError, with_flags
from nms_onnx.core.files import explain_write_errors, make_folder, refuse_overwrite
from nms_onnx.core.partial_output import write_keeping_partial
from nms_onnx.evaluation.datasets.results import ResultsWriter, choose_ids, holds_our_results
from nms_onnx.runtime.buffers import read_geometry
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.draw.crops import CROP_MARK, save_crops
from nms_onnx.runtime.draw.pictures import check_drawing_paths, choose_paths, save_picture, zoom_for
from nms_onnx.runtime.media.frames import Frames, may_be_live
from nms_onnx.runtime.media.listing import DRAWN_MARK, Listing, is_drawn, list_media
from nms_onnx.runtime.media.recording import Recording
from nms_onnx.runtime.media.sources import Source, file_of, pages_of
from nms_onnx.runtime.media.video import pyav
from nms_onnx.runtime.sweep import sweep

_STANDARD_OUTPUT = Path("-")


class Job:
    def __init__(
        self,
        detector: Detector,
        sources: Sequence[str],
        addresses: Mapping[str, str],
        *,
        model: Path,
        json: Path | None,
        labels: Path | None,
        draw: Path | None,
        captions: bool,
        crops: Path | None,
        frames: str | None,
        reconnect: float | None,
        rotation: int | None,
        region: str | None,
    ) -> None:
        """Each of `sources` is a path, or the label of one of `addresses`."""
        _check_split_addresses(sources, addresses)
        self.detector, self.json, self.draw, self.captions = detector, json, draw, captions
        settings, self._rotation = detector.record.settings, rotation or 0
        self._geometry = read_geometry(settings, detector.label, rotation, None, region)
        given = [Path(source) for source in sources if source not in addresses]
        listing = list_media(given) if given else Listing([], [], "")
        files = _without_earlier({*listing.photos, *listing.videos}, draw, DRAWN_MARK)
        files, self.crops = _without_earlier(files, crops, CROP_MARK), crops
        self.photos: list[Source] = []
        for photo in filter(files.__contains__, listing.photos):
            self.photos += pages_of(photo) or [photo]
        self.videos: list[Path | str] = [*filter(files.__contains__, listing.videos), *addresses]
        if self.videos:
            pyav()
            if labels:
                raise InputError(f"{labels} lists photos, and {self.videos[0]} is a video. Leave out --labels.")
        if frames is not None and not self.videos:
            raise InputError("--frames applies to videos and cameras, and these are all photos. Leave it out.")
        cameras = [video for video in self.videos if isinstance(video, str) or may_be_live(video)]
        if reconnect is not None and not cameras:
            raise InputError("--reconnect applies to cameras and streams, and these are all files. Leave it out.")
        self._frames = {
            video: Frames(
                addresses[video] if isinstance(video, str) else video,
                video if isinstance(video, str) else None,
                frames=frames,
                reconnect=reconnect if video in cameras else None,
                warn=lambda text: complain(f"warning: {visible(text)}"),
                unreadable=lambda error: self.skipped.append(with_flags(error)),
                colour_space=settings.yuv_space,
                rotation=self._rotation,
            )
            for video in self.videos
        }
        others = [model, labels] if labels else [model]
        self.drawn = choose_paths(self.photos, self.videos, given, draw) if draw else {}
        self._crop_names = choose_paths(self.photos, self.videos, given, crops) if crops else {}
        check_drawing_paths(self.drawn.values(), [*files, *others])
        if json and json != _STANDARD_OUTPUT:
            _check_results_path(json, [*others, *files], list(self.drawn.values()))
        self.ids = choose_ids(self.photos, detector, labels) if json else None
        self.report = Report(settings.max_det, listing.passed_over, quiet=json == _STANDARD_OUTPUT)
        self.skipped: list[str] = []
        self._show_results: Callable[[], object] | None = None  # gives the growing JSON file a visible name

    def run(self) -> None:
        with self._results() as results:
            self._detect_photos(results)
            for video in self.videos:
                self._detect_video(video, results)

    def _detect_photos(self, results: ResultsWriter | None) -> None:
        with closing(sweep(self.detector, self.photos, self.skipped.append, self._geometry, self._rotation)) as each:
            for photo, pixels, found in each:
                if self.draw:
                    picture = found.draw(pixels, labels=self.captions, zoom=zoom_for(pixels.shape))
                    save_picture(self.drawn[photo], picture, photo)
                    if self.draw not in self.report.written:
                        self.report.written.append(self.draw)
                self._save_crops(photo, "", found, [file_of(photo)])
                if results:
                    results.add_photo(photo, found)
                self.report.add_photo(photo, found, alone=len(self.photos) + len(self.videos) == 1)

    def _detect_video(self, video: Path | str, results: ResultsWriter | None) -> None:
        frames, recording, skipped = self._frames[video], None, len(self.skipped)
        sources = [video] if isinstance(video, Path) else []
        with ExitStack() as stack:
            if self.draw:
                path = self.drawn[video]
                make_folder(path.parent)
                recording = stack.enter_context(
                    write_keeping_partial(
                        path, Recording, self.report.written, lambda: len(self.skipped) == skipped, sources
                    )
                )
            show = stack.enter_context(progress_bar(visible(frames.label)))
            detected = self.detector.detect_frames(frames, geometry=self._geometry)
            for frame, found in stack.enter_context(closing(detected)):
                if recording:
                    picture = np.asarray(found.draw(frame.pixels, labels=self.captions))
                    with explain_write_errors(path):
                        recording.add(picture, frame.time or 0, frames.rate)
                self._save_crops(video, f"_{frame.number:06}", found, sources)
                if results:
                    live = frames.is_live or frames.takes_newest
                    results.add_frame(frames.label, frame, found, live)
                    if live and self._show_results:
                        self._show_results()
                        self._show_results = None
                self.report.add_frame(frames.label, frame, found)
                show(frame.number + 1, frames.count)

    def _save_crops(self, source: Source | str, frame: str, found: Detections, files: Sequence[Path]) -> None:
        if self.crops and len(found):
            save_crops(Path(f"{self._crop_names[source]}{frame}"), found, files)
            if self.crops not in self.report.written:
                self.report.written.append(self.crops)

    @contextmanager
    def _results(self) -> Iterator[ResultsWriter | None]:
        if self.json is None or self.ids is None:
            yield None
        elif self.json == _STANDARD_OUTPUT:
            writer = ResultsWriter(sys.stdout.buffer, self.ids, is_file=False)
            try:
                yield writer
            finally:
                writer.finish()
        else:
            if self.draw and self.json.resolve().parent.is_relative_to(self.draw.resolve()):
                make_folder(self.json.parent)
            start = partial(ResultsWriter, ids=self.ids)
            with (
                explain_write_errors(self.json),
                write_keeping_partial(self.json, start, self.report.written, lambda: not self.skipped) as writer,
                ExitStack() as links,
            ):
                self._show_results = partial(links.enter_context, _link_results(Path(writer.stream.name), self.json))
                yield writer


@contextmanager
def _link_results(hidden: Path, path: Path) -> Iterator[None]:
    """Let others read a growing `hidden` file during the block, as `path` or, if that holds anything, beside it."""
    path = path.resolve() if path.is_symlink() else path
    names = chain([path], (path.with_stem(f"{path.stem}.live-{number}") for number in count(1)))
    try:
        if path.exists() and not path.stat().st_size:
            path.unlink()
        link = next(name for name in names if not os.path.lexists(name))
        link.hardlink_to(hidden)
    except OSError:  # such as on a FAT card, which has no links
        link = hidden
    complain(f"note: writing results to {visible(link)} as they come.")
    try:
        yield
    finally:
        with suppress(OSError):
            if link != hidden and link.samefile(hidden):
                link.unlink()


def _without_earlier(files: set[Path], folder: Path | None, mark: str) -> set[Path]:
    """`files` but for the pictures with `mark` that an earlier run wrote in `folder`, unless those are all."""
    if folder is None:
        return files
    place = folder.resolve()
    return {file for file in files if not (file.resolve().is_relative_to(place) and is_drawn(file, mark))} or files


def _check_split_addresses(sources: Sequence[str], addresses: Mapping[str, str]) -> None:
    """A shell splits an address at a space in its password. The usual error for a missing file would quote the rest."""
    for source in dropwhile(lambda each: each not in addresses, sources):
        if source not in addresses and not os.path.lexists(source) and not glob.glob(source, recursive=True):  # noqa: PTH207
            raise InputError("a source after an address does not exist. Check it, or put quotes around the address.")


def _check_results_path(path: Path, inputs: Sequence[Path], drawn: Sequence[Path]) -> None:
    place = str(path.resolve()).casefold()  # some disks ignore case
    if any(Path(str(each.resolve()).casefold()).is_relative_to(place) for each in drawn):
        raise InputError(f"--json and --draw would both write {path}. Give --json another name.")
    if path.exists():
        refuse_overwrite(path, inputs)
    # `--json a.jpg` and `--json labels.json` are easy slips, since --json takes no value in other commands.
    if path.name.startswith("--"):
        raise InputError(f"--json needs a file name before {path}, such as results.json, or - to print.")
    if path.is_file() and not holds_our_results(path):
        raise InputError(f"--json would replace {path}, which is not marked as its own. Remove it, or give a new name.")
