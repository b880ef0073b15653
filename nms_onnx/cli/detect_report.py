"""What `nms-onnx detect` prints: boxes for one photo, a line for each of several, and a line for each video."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nms_onnx.cli import terminal
from nms_onnx.cli.detect import print_boxes
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.frames import Frame

_CLASSES_SHOWN = 5


@dataclass
class _VideoTally:
    frames: int = 0  # that were used
    dropped: int = 0
    seconds: float = 0
    most: Counter[str] = field(default_factory=Counter)  # of each class, in any one frame
    capped: bool = False


class Report:
    def __init__(self, max_det: int, passed_over: str, quiet: bool) -> None:
        """When `quiet`, standard output is left to the JSON."""
        self.written: list[Path] = []
        self._max_det, self._passed_over, self._quiet = max_det, passed_over, quiet
        self._only_photo: Detections | None = None
        self._photos: list[tuple[str, str, str]] = []
        self._videos: dict[str, _VideoTally] = {}
        self._seen = self._inexact = self._capped = 0

    def add_photo(self, photo: object, found: Detections, alone: bool) -> None:
        self._count(found)
        if alone and len(found):
            self._only_photo = found
        count = f"{len(found)}+" if found.capped else str(len(found))
        self._photos.append((str(photo), _in_words(_by_class(found), found.capped), count))

    def add_frame(self, video: str, frame: Frame, found: Detections) -> None:
        self._count(found)
        tally = self._videos.setdefault(video, _VideoTally())
        tally.frames, tally.dropped, tally.seconds = tally.frames + 1, frame.dropped, frame.time or 0
        tally.most |= _by_class(found)
        tally.capped |= found.capped

    def print(self) -> None:
        if not self._quiet:
            self._print_results()
        if self._passed_over:
            terminal.complain(f"note: {terminal.visible(self._passed_over)}")
        for video, tally in self._videos.items():
            if tally.dropped:
                terminal.complain(
                    f"note: dropped {tally.dropped:,} of {tally.frames + tally.dropped:,} frames of "
                    f"{terminal.visible(video)} to stay with the newest. `--frames all` uses every one."
                )
        seen = f"{self._seen:,} {'frames' if self._videos else 'photos'}"
        if self._capped:
            terminal.complain(
                f"warning: the model's cap of {self._max_det:,} detections was reached on {self._capped:,} of {seen}, "
                "so there may be more. Run `nms-onnx append` again with a higher --max-det."
            )
        if self._inexact:
            terminal.complain(
                f"warning: results are inexact on {self._inexact:,} of {seen}. "
                "Run `nms-onnx append` again with more --candidates or --rounds."
            )

    def _count(self, found: Detections) -> None:
        self._seen += 1
        self._inexact += found.inexact
        self._capped += found.capped

    def _print_results(self) -> None:
        if self._only_photo is not None:
            print_boxes(self._only_photo)
        elif self._photos:
            terminal.print_table(("photo", "found", "count"), self._photos, text_columns=2)
        if self._videos:
            rows = [
                (video, _in_words(tally.most, tally.capped), f"{tally.frames:,}", f"{tally.seconds:.1f}")
                for video, tally in self._videos.items()
            ]
            terminal.print_table(("video", "most in one frame", "frames", "seconds"), rows, text_columns=2)
        for path in self.written:
            terminal.say(f"Wrote {terminal.visible(path)}")


def _by_class(found: Detections) -> Counter[str]:
    return Counter(found.labels if found.names else [f"of class {label}" for label in found.labels])


def _in_words(counts: Counter[str], capped: bool) -> str:
    parts = [f"{count} {name}" for name, count in counts.most_common(_CLASSES_SHOWN)]
    if len(counts) > _CLASSES_SHOWN:
        parts.append("...")
    text = ", ".join(parts) or "nothing"
    return f"at least {text}" if capped else text
